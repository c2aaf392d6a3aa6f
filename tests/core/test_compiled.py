"""torch.compile: one graph, with the same contract."""

import copy

import pytest
import torch
from torch import nn

import compiled_bytes
from helpers.models import DEVICE, KINDS, autocast, randomised, small_images, small_net, step
from helpers.results import assert_identical, assert_same
from normsurgery import apply_low_precision_norm, functional
from normsurgery.kernel_tools.workloads import Workload, with_gradients

BF16, FP32 = torch.bfloat16, torch.float32


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.slow
def test_inductor_with_dynamic_shapes_compiles_once(backend):
    model = apply_low_precision_norm(small_net(), backend=backend)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for batch in (7, 9, 11):
        with torch._dynamo.config.patch(error_on_recompile=batch > 7):
            assert_same(step(compiled, small_images(batch)), step(model, small_images(batch)))


@pytest.mark.both_stacks("Dynamo 2.7 traces less")
def test_the_kernels_run_inside_the_graph(kernels):
    """A guard that mistook compiling for exporting would silently run stock norms."""
    compiled = torch.compile(
        apply_low_precision_norm(small_net(), backend="triton"), fullgraph=True, backend="aot_eager"
    )
    step(compiled, small_images())
    assert {"group_forward", "group_backward", "row_forward", "row_backward"} <= set(kernels)


@pytest.mark.each_value_once
@pytest.mark.parametrize(
    ("options", "limit"), [({}, 2.1), ({"save_format": "int8"}, 1.15)], ids=["half", "int8"]
)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_dtype_and_memory_contract_under_inductor(kind, options, limit):
    workload = Workload(
        kind, (4, 8, 256), 2, "silu" if kind == "groupnorm" else None, dtype=FP32, autocast=BF16
    )
    tensors = workload.random_tensors(DEVICE, mean=30)
    function, over = getattr(functional, kind.replace("norm", "_norm")), 2 if kind == "groupnorm" else [256]
    extra = {"activation": "silu"} if kind == "groupnorm" else {}

    def norm(x, *parameters):
        with autocast():
            return function(x, over, *parameters, eps=1e-5, **extra, **options)

    y = torch.compile(norm, fullgraph=True, dynamic=True)(*tensors.leaves())
    parameters = sum(p.nbytes for p in tensors.leaves()[1:])
    assert (
        y.dtype == BF16 and (sum(t.nbytes for t in y.grad_fn.saved_tensors) - parameters) / y.numel() < limit
    )
    assert_same(with_gradients(y, tensors), with_gradients(norm(*tensors.leaves()), tensors), 2e-3)


@pytest.mark.long
@pytest.mark.slow
def test_leaving_a_row_norm_to_inductor_moves_fewer_bytes():
    (fused, kept), (opaque, _) = (
        compiled_bytes.bytes_per_element(functional.layer_norm, FP32, b) for b in ("auto", "torch")
    )
    assert 0 < fused < opaque and kept < 2.1


def test_channels_last_survives(backend):
    model = apply_low_precision_norm(
        randomised(nn.Sequential(nn.GroupNorm(1, 3), nn.GELU())), backend=backend, output_dtype="autocast"
    )
    x = small_images().contiguous(memory_format=torch.channels_last)
    found = step(torch.compile(model, fullgraph=True), x, dtype=BF16)
    assert found[0].stride() == x.stride()
    assert_same(found, step(model, x, dtype=BF16))


@pytest.mark.each_value_once
@pytest.mark.parametrize("save_format", ["half", "int8", "fp8"])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.slow
def test_inductor_may_change_the_layout_of_what_a_convolutional_model_saves(channels_last, save_format):
    layers = (
        nn.Conv2d(3, 64, 3, padding=1),
        nn.GroupNorm(4, 64),
        nn.SiLU(),
        nn.Conv2d(64, 64, 1),
        nn.GroupNorm(2, 64),
    )
    model = apply_low_precision_norm(randomised(nn.Sequential(*layers)), save_format=save_format)
    x = torch.randn(2, 3, 10, 12, device=DEVICE)
    x = x.contiguous(memory_format=torch.channels_last) if channels_last else x
    # A wrong layout would pair codes with the scales of other blocks, and be far further off.
    assert_same(
        step(torch.compile(model, fullgraph=True), x), step(model, x), 2e-5 if save_format == "half" else 5e-3
    )


@pytest.mark.both_stacks("Dynamo 2.7 traces less")
def test_recompute_has_no_graph_break_and_the_same_results():
    model = apply_low_precision_norm(small_net(), backend="torch")
    compiled = torch.compile(
        apply_low_precision_norm(copy.deepcopy(model), backend="torch", recompute_output=True),
        fullgraph=True,
        backend="aot_eager",
    )
    assert_identical(step(compiled, small_images(), dtype=BF16), step(model, small_images(), dtype=BF16))


def test_surgery_after_compiling(kernels):
    compiled = torch.compile(small_net(), fullgraph=True, backend="aot_eager")
    expected = step(compiled, small_images())
    apply_low_precision_norm(compiled, backend="triton", exclude="7")
    assert_same(step(compiled, small_images()), expected)


@pytest.mark.long
@pytest.mark.slow
def test_library_models_have_no_graph_break():
    diffusers, timm, transformers = map(pytest.importorskip, ("diffusers", "timm", "transformers"))
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    config = transformers.GemmaConfig(
        vocab_size=9,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=8,
        use_cache=False,
    )
    for model, inputs in (
        (
            diffusers.UNet2DModel(block_out_channels=[8], layers_per_block=1, norm_num_groups=2, **blocks),
            (small_images(), torch.ones(4, device=DEVICE)),
        ),
        (nn.Sequential(timm.layers.GroupNormAct(3, 1), timm.layers.LayerNorm2d(3)), (small_images(),)),
        (transformers.GemmaModel(config), (torch.arange(6, device=DEVICE)[None],)),
    ):
        expected = step(randomised(model), *inputs)
        assert_same(
            step(
                torch.compile(apply_low_precision_norm(model), fullgraph=True, backend="aot_eager"), *inputs
            ),
            expected,
        )


@pytest.mark.parametrize(
    ("workload", "save_format"),
    [
        (Workload("groupnorm", (2, 8, 3, 5), 2, "silu", channels_last=True), "half"),
        (Workload("groupnorm", (2, 8, 40), 2), "fp8"),
        (Workload("layernorm", (2, 3, 40), dtype=FP32, autocast=BF16), "half"),
        (Workload("rmsnorm", (3, 64)), "int8"),
    ],
    ids=str,
)
def test_opcheck(workload, save_format, backend):
    tensors, operators = workload.random_tensors(DEVICE), torch.ops.normsurgery
    options = (backend, *workload.spec(tensors, save_format=save_format))
    y, *_ = operators.norm(*tensors.inputs, *tensors.parameters, *options)
    saved = [t if t is None else t.detach() for t in y.grad_fn.saved_tensors]
    frozen = tensors.map(torch.Tensor.detach)
    for operator, arguments in (
        (operators.norm, (*tensors.inputs, *tensors.parameters)),
        (operators.forward, (*frozen.inputs, *frozen.parameters)),
        (operators.backward, (*saved, tensors.dy, None)),
        (operators.rebuild, saved),
    ):
        assert (
            list(torch.library.opcheck(operator.default, (*arguments, *options)).values()) == ["SUCCESS"] * 4
        )


@pytest.mark.both_stacks("Dynamo 2.7 traces less")
@pytest.mark.parametrize("recompute_output", [False, True])
def test_an_eager_backward_inside_a_compiled_function_stays_eager(recompute_output, backend):
    model = apply_low_precision_norm(small_net(), backend=backend, recompute_output=recompute_output)
    graphs, parameters = [], list(model.parameters())
    expected = torch.autograd.grad(model(small_images()).sum(), parameters)
    backward = torch.compile(
        lambda loss: loss.backward(), backend=lambda graph, _: graphs.append(graph) or graph
    )
    backward(model(small_images()).sum())
    assert not graphs
    assert_identical([p.grad for p in parameters], expected)


def test_a_compiled_norm_still_works_after_a_bad_call():
    norm = apply_low_precision_norm(randomised(nn.GroupNorm(2, 8)))
    compiled, x = torch.compile(norm, backend="aot_eager"), torch.randn(2, 8, 3, device=DEVICE)
    with pytest.raises(ValueError, match="7 channels"):
        compiled(x[:, :7])
    assert_same(step(compiled, x), step(norm, x))


@pytest.mark.long_if("int8")
@pytest.mark.each_value_once
@pytest.mark.both_stacks("Dynamo 2.7 traces less")
@pytest.mark.parametrize("options", [{}, {"save_format": "int8"}], ids=str)
def test_compiled_autograd_traces_an_eager_forwards_backward_in_one_graph(options, backend):
    model = apply_low_precision_norm(small_net(), backend=backend, **options)
    expected = torch.autograd.grad(model(small_images()).square().sum(), list(model.parameters()))
    loss = model(small_images()).square().sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
        loss.backward()
    assert_same([p.grad for p in model.parameters()], expected)
