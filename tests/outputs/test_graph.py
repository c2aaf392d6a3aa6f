"""Under torch.compile the graph shows the readers."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from helpers.models import DEVICE, step
from helpers.readers import NEED_FP32, ROUND, Reading, rows
from helpers.results import assert_same
from normsurgery import apply_low_precision_norm
from normsurgery.backends.on_triton.launch import recording

BF16, FP32 = torch.bfloat16, torch.float32
pytestmark = pytest.mark.both_stacks("it changes Dynamo's graph")
_WIDE = (
    "the caller",
    "add",
    "code in another `with`",
    "type_as",
    "many readers",
    "indexing",
    "pad",
    "einsum",
)
WIDE = {name: NEED_FP32[name] for name in _WIDE}
NARROW = {
    name: ROUND[name]
    for name in ("linear", "three products", "views and a convolution", "pieces", "attention")
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def collecting(graphs):
    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    return backend


def compiled_step(model, x):
    """The results, and the dtype of each output that a kernel wrote."""
    graphs = []
    with recording() as launches:
        results = step(torch.compile(model, backend=collecting(graphs), fullgraph=True), x, dtype=BF16)
    assert len(graphs) == 1 and "either" not in graphs[0].code
    return results, [launch.operands["y_ptr"].dtype for launch in launches if "y_ptr" in launch.operands]


def in_fp32_stream(read, norm=None):
    """So that stock returns fp32 on a CPU too."""
    model = Reading(read, norm)
    model.first.forward = lambda x: x * 2
    return model


@pytest.mark.each_value_once
@pytest.mark.parametrize("reader", [*WIDE, *(f"only {name}" for name in NARROW)])
def test_the_first_call_already_has_the_right_dtype(reader, kernels):
    is_narrow = reader.startswith("only ")
    stock = in_fp32_stream(NARROW[reader[5:]] if is_narrow else WIDE[reader])
    results, written = compiled_step(apply_low_precision_norm(copy.deepcopy(stock), backend="triton"), rows())
    expected = step(stock, rows(), dtype=BF16)
    assert written == [BF16 if is_narrow else FP32] and results[0].dtype == expected[0].dtype
    assert_same(results, expected, 6e-3)


class Rms(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(16))

    def forward(self, x):
        return self.weight * (x * (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


@pytest.mark.parametrize(("reader", "dtype"), [(ROUND["linear"], BF16), (NEED_FP32["add"], FP32)])
def test_a_class_of_the_users_inside_a_checkpoint(reader, dtype, kernels):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x, use_reentrant=False)

    stock = Checkpointed(in_fp32_stream(reader, Rms()))
    results, written = compiled_step(apply_low_precision_norm(copy.deepcopy(stock), backend="triton"), rows())
    assert set(written) == {dtype}
    assert_same(results, step(stock, rows(), dtype=BF16), 6e-3)


def test_a_view_gets_stocks_layout(kernels):
    stock = in_fp32_stream(lambda m, h, x: m.linear(h.view(2, -1, 16)), nn.InstanceNorm2d(8, affine=True))
    x = torch.randn(2, 8, 4, 4, device=DEVICE).contiguous(memory_format=torch.channels_last)
    model = apply_low_precision_norm(copy.deepcopy(stock), backend="triton", instancenorm=True)
    assert_same(compiled_step(model, x)[0], step(stock, x, dtype=BF16), 6e-3)
