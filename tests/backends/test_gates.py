"""Gates, groups of a row, and a scale and a shift for every element."""

import pytest
import torch
from torch.nn import functional as stock

from helpers.models import DEVICE
from helpers.results import assert_accurate, assert_identical, assert_same, run
from helpers.selection import long
from normsurgery import functional, recomputing
from normsurgery.backends.on_torch import pieces
from normsurgery.backends.on_triton.launch import recording
from normsurgery.backends.plans import Chip
from normsurgery.backends.settings import override
from normsurgery.kernel_tools.workloads import Consumer, Workload, kept_by, with_gradients
from normsurgery.tools.memory import live_bytes

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
AFTER = Workload("rmsnorm", (2, 9, 64), gate="silu")
FIRST = Workload("rmsnorm", (2, 5, 3, 32), gate="silu", gate_first=True, row_groups=True)
PER_TOKEN = Workload("layernorm", (2, 7, 96), modulated=True, per_token=True)
FORMS = [AFTER, FIRST, PER_TOKEN]
each_form = pytest.mark.parametrize("workload", FORMS, ids=str)


@pytest.mark.parametrize(
    "workload",
    [
        *FORMS,
        *(form.but(dtype=FP32, autocast=FP16) for form in FORMS),
        AFTER.but(kind="layernorm", gate="sigmoid", dtype=FP32),
        AFTER.but(shape=(1, 3, 13)),
        AFTER.but(shape=(2, 3, 4, 16), row_dims=2),
        AFTER.but(shape=(3, 4, 40), row_groups=True, kind="layernorm"),
        FIRST.but(kind="layernorm", gate="sigmoid", row_groups=False, dtype=FP32),
        FIRST.but(gate=None, gate_first=False, kind="layernorm"),
        FIRST.but(shape=(1, 2, 8200), row_groups=False),
        PER_TOKEN.but(affine=False, kind="rmsnorm"),
        *long(FIRST.but(shape=(1, 2, 20504), kind="layernorm"), PER_TOKEN.but(shape=(1, 2, 20504))),
    ],
    ids=str,
)
def test_against_float64(workload, backend):
    assert_accurate(workload, workload.random_tensors(DEVICE, mean=3), backend=backend)


@pytest.mark.parametrize("workload", [AFTER.but(shape=(2, 150, 64)), FIRST.but(shape=(70, 3, 32))], ids=str)
def test_several_programs_and_pieces(workload, backend, monkeypatch):
    monkeypatch.setattr(pieces, "CPU_PIECE" if DEVICE == "cpu" else "DEVICE_PIECE", 70)
    with override(chip=Chip(sms=2)):
        assert_accurate(workload, backend=backend)


@each_form
def test_slices_are_read_in_place_by_one_launch_each_way(workload):
    tensors = workload.random_tensors(DEVICE)
    gate = tensors.scale if workload.per_token else tensors.gate
    with recording() as launches:
        run(workload, tensors, backend="triton")
    assert [launch.name for launch in launches] == ["row_forward", "row_backward", "merge_sums"]
    assert not gate.is_contiguous()
    assert {launch.operands["gate_ptr"].data_ptr() for launch in launches[:2]} == {gate.data_ptr()}


@pytest.mark.parametrize(
    "moved",
    [
        lambda t: t.mT.contiguous().mT,
        lambda t: stock.pad(t, (1, 2))[..., 1:-2],
        lambda t: torch.stack([t, t], 1)[:, 0],
        lambda t: t[:1].expand_as(t),
        lambda t: torch._neg_view(-t),
        lambda t: t.float(),
    ],
    ids=["transposed", "misaligned", "uneven", "expanded", "negated", "wider"],
)
def test_a_gate_in_any_layout(moved, backend):
    tensors = AFTER.random_tensors(DEVICE)
    gate = moved(tensors.gate.detach()).requires_grad_()
    assert_accurate(AFTER, tensors._replace(gate=gate), backend=backend)


@each_form
@pytest.mark.parametrize("trained", ["x", "weight", "gate"])
def test_only_one_operand_needs_a_gradient(workload, trained, backend):
    tensors = workload.random_tensors(DEVICE)
    trained = "shift" if workload.per_token and trained == "gate" else trained
    for name, tensor in tensors._asdict().items():
        if tensor is not None:
            tensor.requires_grad_(name == trained)
    assert len(assert_accurate(workload, tensors, backend=backend)) == 2


@each_form
@pytest.mark.parametrize("save_format", ["half", "int8"])
def test_storage_and_rebuilding(workload, save_format, backend):
    tensors = workload.random_tensors(DEVICE)
    y, *_ = assert_accurate(workload, tensors, backend=backend, save_format=save_format)
    with recomputing():
        stored = workload.ours(tensors, backend=backend, recompute_output=True, save_format=save_format)
        (rebuilt,) = kept_by(Consumer.apply(stored))
    assert torch.equal(y, stored) and rebuilt.data_ptr() != stored.data_ptr()
    assert_same([rebuilt], [y], 0 if save_format == "half" else 0.02)


@each_form
def test_nothing_is_kept_beyond_the_inputs(workload, backend):
    tensors = workload.random_tensors(DEVICE)
    y, alive = live_bytes(lambda: workload.ours(tensors, backend=backend))
    assert alive - y.nbytes <= 0.13 * y.numel()


@each_form
def test_a_gate_that_a_hook_hands_back_dense(workload, backend):
    tensors = workload.random_tensors(DEVICE)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda tensor: tensor):
        hooked = run(workload, tensors, backend=backend)
    assert_identical(hooked, run(workload, tensors, backend=backend))


def test_a_gate_from_inference_mode(backend):
    tensors = AFTER.but(dtype=FP32).random_tensors(DEVICE)
    with torch.inference_mode():
        gate = tensors.gate.clone()
    found = run(AFTER, tensors._replace(gate=gate), backend=backend)
    assert_same(found, with_gradients(AFTER.stock(tensors), tensors)[:3])


@each_form
@pytest.mark.parametrize("changes", [{}, {"autocast": FP16}])
def test_second_derivatives(workload, changes, backend):
    workload = workload.but(dtype=FP32, **changes)

    def penalty(norm, tensors):
        loss = norm(tensors).to(tensors.x.dtype).sin().sum()
        gradients = torch.autograd.grad(loss, tensors.leaves(), create_graph=True)
        return torch.autograd.grad(sum(g.to(loss.dtype).square().mean() for g in gradients), tensors.leaves())

    tensors = workload.random_tensors(DEVICE)
    found = penalty(lambda given: workload.ours(given, backend=backend), tensors)
    assert_same(found, penalty(workload.stock, tensors.to(torch.float64)), 0.02 if changes else 1e-4)


def by_hand(x, weight, gate=None, gate_activation="silu", gate_first=False, num_groups=1, **more):
    x = x + more.get("residual", 0)
    factor = 1 if gate is None else getattr(stock, gate_activation)(gate)
    groups = (x * factor if gate_first else x).unflatten(-1, (num_groups, -1))
    y = (groups * (groups.square().mean(-1, keepdim=True) + 1e-5).rsqrt()).flatten(-2) * weight
    y = (y if gate_first else y * factor) * (1 + more.get("scale", 0)) + more.get("shift", 0)
    return stock.silu(y) if "activation" in more else y


ELEMENTS, SAMPLES = (2, 5, 32), (2, 1, 32)
KEYWORDS = [
    {"gate": ELEMENTS},
    {"gate": ELEMENTS, "gate_activation": "sigmoid", "gate_first": True, "num_groups": 2},
    {"gate": ELEMENTS, "residual": ELEMENTS, "shift": ELEMENTS, "gate_first": True},
    {"gate": ELEMENTS, "scale": SAMPLES, "shift": SAMPLES, "activation": "silu"},
    {"gate": ELEMENTS, "scale": ELEMENTS},
    {"scale": ELEMENTS, "shift": ELEMENTS},
    {"scale": ELEMENTS, "shift": SAMPLES},
    {"scale": SAMPLES, "shift": ELEMENTS},
    {"num_groups": 4, "scale": SAMPLES, "residual": ELEMENTS},
]


class Norm(torch.nn.Module):
    def __init__(self, settings):
        super().__init__()
        self.settings = settings

    def forward(self, x, weight, tensors):
        result = functional.rms_norm(x, 32, weight, 1e-5, **tensors, **self.settings)
        return result[0] if "residual" in tensors else result


def compare(keywords, convert, **options):
    def leaf(shape):
        return torch.randn(shape, device=DEVICE, requires_grad=True)

    tensors = {name: leaf(value) for name, value in keywords.items() if isinstance(value, tuple)}
    settings = {name: value for name, value in keywords.items() if name not in tensors}
    given = leaf(ELEMENTS), leaf(32), tensors
    results = convert(Norm(settings | options), given)(*given), by_hand(*given[:2], **tensors, **settings)
    assert_same(*([y, *torch.autograd.grad(y.sin().sum(), [*given[:2], *tensors.values()])] for y in results))


@pytest.mark.parametrize("keywords", KEYWORDS, ids=str)
def test_the_keywords_compose(keywords, backend):
    compare(keywords, lambda norm, given: norm, backend=backend)


@pytest.mark.both_stacks("Dynamo 2.7 traces less")
@pytest.mark.parametrize("keywords", [KEYWORDS[1], KEYWORDS[5]], ids=str)
def test_compiled_in_one_graph_and_exported_as_stock(keywords):
    def exported(norm, given):
        program = torch.export.export(norm, given, strict=False)
        assert "normsurgery" not in str(program.graph)
        return program.module()

    torch.compiler.reset()
    compare(keywords, lambda norm, given: torch.compile(norm, backend="aot_eager", fullgraph=True))
    compare(keywords, exported)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"gate": torch.ones(2, 8)}, ValueError, r"gate must have the input's shape \(2, 3, 8\)"),
        ({"gate": 1}, TypeError, "gate must be a floating-point tensor"),
        ({"gate": torch.ones(2, 3, 8), "gate_activation": "sigmod"}, ValueError, "Did you mean 'sigmoid'"),
        ({"num_groups": 3}, ValueError, "divides 8, not 3"),
        ({"num_groups": 2, "weight": torch.ones(4)}, ValueError, r"weight must have shape \(8,\)"),
        ({"scale": torch.ones(1, 3, 8)}, ValueError, "also takes the input's own shape"),
    ],
)
def test_wrong_arguments(keywords, error, message):
    with pytest.raises(error, match=message):
        functional.layer_norm(torch.randn(2, 3, 8), 8, **keywords)
