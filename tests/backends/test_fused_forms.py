"""What the functions fuse around a norm: activations, scale and shift, a residual, and rows along dimension 1."""

import pytest
import torch
from torch.nn import functional as stock

from helpers.models import DEVICE, autocast
from helpers.results import assert_accurate, assert_identical, assert_same, run
from normsurgery import functional, recomputing
from normsurgery.backends.on_torch import pieces
from normsurgery.backends.on_triton.launch import recording
from normsurgery.backends.plans import Chip, Tuning
from normsurgery.backends.settings import override
from normsurgery.kernel_tools.accuracy import reference
from normsurgery.kernel_tools.workloads import Consumer, Workload, kept_by, output_of, with_gradients
from normsurgery.spec.activations import ACTIVATIONS
from normsurgery.tools.memory import live_bytes

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ADALN = Workload("layernorm", (3, 11, 96), affine=False, modulated=True)
SUMMED = Workload("rmsnorm", (2, 9, 64), residual=True)
PLANAR = Workload("rmsnorm", (2, 96, 2, 4, 5), activation="silu", channels_first=True)
SCALE_SHIFT = Workload("groupnorm", (2, 8, 6, 8), 2, "silu", modulated=True)
EVERYTHING = Workload(
    "layernorm", (2, 40, 4, 6), 1, "mish", modulated=True, residual=True, channels_first=True
)
FORMS = [ADALN, SUMMED, PLANAR, SCALE_SHIFT, EVERYTHING]
each_form = pytest.mark.parametrize("workload", FORMS, ids=str)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(
    "workload", [Workload("layernorm", (5, 48)), Workload("groupnorm", (2, 4, 24), 4)], ids=str
)
def test_each_activation_far_into_its_tails(workload, activation, backend):
    workload = workload.but(activation=activation, dtype=FP32)
    tensors = workload.random_tensors(DEVICE)
    assert_accurate(workload, tensors, backend=backend)
    tensors.weight.detach().mul_(60)
    assert_accurate(workload, tensors, backend=backend)


@pytest.mark.long_if("triton.*20500")
@pytest.mark.parametrize(
    "workload",
    [
        *FORMS,
        *(form.but(dtype=FP32, autocast=FP16) for form in FORMS),
        ADALN.but(kind="rmsnorm", affine=True, dtype=FP16),
        ADALN.but(shape=(1, 7, 40), affine=True),
        ADALN.but(shape=(5, 24)),
        ADALN.but(shape=(2, 3, 2, 4, 6), row_dims=2, affine=True, activation="relu"),
        ADALN.but(shape=(2, 2, 8200), activation="gelu", residual=True),
        SUMMED.but(kind="layernorm", shape=(1, 20500)),
        PLANAR.but(channels_last=True),
        PLANAR.but(shape=(3, 3, 5, 7), kind="layernorm"),
        PLANAR.but(shape=(2, 24, 1, 1)),
        PLANAR.but(shape=(1, 2056, 3)),
        EVERYTHING.but(channels_last=True),
        SCALE_SHIFT.but(affine=False, channels_last=True),
        SCALE_SHIFT.but(shape=(2, 16, 7, 9)),
    ],
    ids=str,
)
def test_against_float64(workload, backend):
    tensors = workload.random_tensors(DEVICE, mean=3)
    y, *_ = assert_accurate(workload, tensors, backend=backend)
    assert all(a == b or size == 1 for a, b, size in zip(y.stride(), tensors.x.stride(), y.shape))


@pytest.mark.parametrize(
    ("workload", "tuning"),
    [
        (ADALN.but(shape=(2, 40, 64)), Tuning()),
        (PLANAR.but(shape=(2, 32, 200)), Tuning()),
        (SCALE_SHIFT.but(shape=(2, 8, 18, 19)), Tuning(resident_elements=64)),
        (
            SCALE_SHIFT.but(shape=(2, 16, 32, 32), channels_last=True),
            Tuning(resident_elements=64, merge_launch_bytes=0),
        ),
    ],
    ids=lambda value: str(value) if isinstance(value, Workload) else "",
)
def test_several_programs_and_pieces_for_each_sample(workload, tuning, backend, monkeypatch):
    monkeypatch.setattr(pieces, "CPU_PIECE" if DEVICE == "cpu" else "DEVICE_PIECE", 700)
    with override(chip=Chip(sms=4), tuning=tuning):
        assert_accurate(workload, backend=backend)


@each_form
@pytest.mark.parametrize("save_format", ["half", "int8", "fp8"])
def test_storage_and_rebuilding(workload, save_format, backend):
    tensors = workload.random_tensors(DEVICE)
    y, *_ = assert_accurate(workload, tensors, backend=backend, save_format=save_format)
    with recomputing():
        again = output_of(workload.ours(tensors, backend=backend, recompute_output=True))
        stored = output_of(
            workload.ours(tensors, backend=backend, recompute_output=True, save_format=save_format)
        )
        (rebuilt,) = kept_by(Consumer.apply(stored))
    assert torch.equal(y, again) and rebuilt.data_ptr() != stored.data_ptr()
    assert_same([rebuilt], [y], {"half": 0, "int8": 0.02, "fp8": 0.06}[save_format])


@each_form
def test_backward_keeps_one_activation(workload, backend):
    tensors = workload.random_tensors(DEVICE)
    kept = live_bytes(lambda: workload.ours(tensors, backend=backend))[1]
    assert kept / tensors.x.nbytes < 1 + workload.residual + 0.7


@each_form
@pytest.mark.parametrize("changes", [{}, {"autocast": FP16}])
def test_second_derivatives(workload, changes, backend):
    workload = workload.but(dtype=FP32, **changes)

    def penalty(norm, tensors):
        result = norm(tensors)
        loss = sum(t.to(tensors.x.dtype).sin().sum() for t in (result if workload.residual else [result]))
        gradients = torch.autograd.grad(loss, tensors.leaves(), create_graph=True)
        return torch.autograd.grad(sum(g.to(loss.dtype).square().mean() for g in gradients), tensors.leaves())

    tensors = workload.random_tensors(DEVICE)
    found = penalty(lambda given: workload.ours(given, backend=backend), tensors)
    assert_same(found, penalty(workload.stock, tensors.to(torch.float64)), 0.02 if changes else 1e-4)


@pytest.mark.each_value_once
@pytest.mark.slow
@each_form
@pytest.mark.parametrize("options", [{}, {"save_format": "int8"}], ids=str)
def test_compiled_in_one_graph(workload, options):
    torch.compiler.reset()
    workload = workload.but(dtype=FP32)
    tensors, function = workload.random_tensors(DEVICE), public(workload, **options)
    result = torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=True)(*tensors)
    assert_same(
        with_gradients(result, tensors),
        with_gradients(function(*tensors), tensors),
        5e-3 if options else 1e-5,
    )


def public(workload, **options):
    function, over = (
        getattr(functional, workload.kind.replace("norm", "_norm")),
        workload.call().groups_or_shape,
    )
    options |= {"activation": workload.activation, "eps": workload.eps}
    options |= {"channels_first": True} if workload.channels_first else {}

    def norm(x, weight, bias, dy, scale, shift, residual, of_sum, gate, add):
        more = {name: t for name, t in (("bias", bias), ("residual", residual)) if t is not None}
        return function(x, over, weight, scale=scale, shift=shift, **more, **options)

    return norm


@each_form
def test_transforms_float64_and_export(workload):
    tensors = workload.random_tensors(DEVICE).to(torch.float64)
    norm, right = public(workload), reference(workload.but(dtype=torch.float64), tensors, torch.float64)
    assert_same(with_gradients(norm(*tensors), tensors), right, 1e-12)
    assert_same(
        [torch.func.vmap(lambda x: output_of(norm(x, *tensors[1:])))(tensors.x[None])[0]], right[:1], 1e-12
    )
    frozen = [t if t is None else t.detach() for t in tensors]
    traced = torch.jit.trace(lambda x: output_of(norm(x, *frozen[1:])), frozen[0])
    assert_same([traced(frozen[0])], right[:1], 1e-12)
    assert "_norm" in str(traced.graph)


@each_form
def test_empty_input(workload):
    workload = workload.but(shape=(0, *workload.shape[1:]))
    tensors = workload.random_tensors(DEVICE)
    y, *gradients = with_gradients(public(workload)(*tensors), tensors)
    assert y.shape == workload.shape and not any(gradient.any() for gradient in gradients)


@each_form
@pytest.mark.parametrize("spoilt", ["x", "dy"])
def test_an_overflow_reaches_the_gradients(workload, spoilt, backend):
    tensors = workload.random_tensors(DEVICE)
    getattr(tensors, spoilt).detach().view(-1)[7] = torch.inf
    assert not run(workload, tensors, backend=backend)[1].isfinite().all()


@each_form
def test_misaligned_storage_and_other_strides(workload, backend):
    def moved(t):
        shifted = (
            t.new_empty(t.numel() + 1)[1:].view(t.shape) if t.dim() > 2 else t.new_empty(t.shape[::-1]).t()
        )
        return shifted.copy_(t.detach()).requires_grad_(t.requires_grad)

    tensors = workload.random_tensors(DEVICE)
    assert_accurate(workload, tensors._make(t if t is None else moved(t) for t in tensors), backend=backend)


@pytest.mark.parametrize("workload", [PLANAR, PLANAR.but(channels_last=True)], ids=str)
def test_rows_along_dimension_1_are_read_in_place(workload):
    tensors = workload.random_tensors(DEVICE)
    with recording() as launches:
        run(workload, tensors, backend="triton")
    assert launches[0].operands["x_ptr"].data_ptr() == tensors.x.data_ptr()
    assert launches[1].operands["dy_ptr"].data_ptr() == tensors.dy.data_ptr()


@pytest.mark.parametrize("given", [("scale",), ("shift",), ("scale", "shift")])
@pytest.mark.parametrize("shape", [(3, 8), (3, 1, 8), (1, 8), (3, 1, 1)])
def test_the_shapes_of_scale_and_shift(given, shape, backend):
    x, weight = torch.randn(3, 5, 8, device=DEVICE), torch.randn(8, device=DEVICE, requires_grad=True)
    values = {name: torch.randn(shape, device=DEVICE, requires_grad=True) for name in given}
    scale, shift = (
        values[name].view(shape[0], 1, -1) if name in values else 0 for name in ("scale", "shift")
    )
    found = (
        functional.layer_norm(x, 8, weight, backend=backend, **values),
        stock.layer_norm(x, [8], weight) * (1 + scale) + shift,
    )
    assert_same(*([y, *torch.autograd.grad(y.sin().sum(), [weight, *values.values()])] for y in found))


@pytest.mark.parametrize("dtypes", [(BF16, FP32), (FP32, BF16), (BF16, FP16), (BF16, BF16)], ids=str)
@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)], ids=str)
def test_a_residual_of_any_dtype_with_either_result_unused(dtypes, used, backend):
    leaves = [torch.randn(4, 32, device=DEVICE, dtype=dtype, requires_grad=True) for dtype in dtypes]
    with autocast():
        fused, total = (
            functional.rms_norm(leaves[0], 32, residual=leaves[1], backend=backend),
            leaves[0] + leaves[1],
        )
        apart = functional.rms_norm(total, 32, backend=backend), total
    assert_identical(fused, apart)
    assert [t.dtype for t in fused] == [t.dtype for t in apart]
    assert_same(
        *(
            torch.autograd.grad(sum(each[i].float().sin().sum() for i in used), leaves)
            for each in (fused, apart)
        ),
        0.01,
    )


@pytest.mark.parametrize("trained", ["x", "weight", "residual"])
def test_a_sum_needs_a_gradient_only_if_its_terms_do(trained, backend):
    tensors = SUMMED.random_tensors(DEVICE)
    for name in {"x", "weight", "residual"} - {trained}:
        getattr(tensors, name).requires_grad_(False)
    y, total = SUMMED.ours(tensors, backend=backend)
    assert total.requires_grad == (trained != "weight")
    assert_same(
        *(
            torch.autograd.grad(each, tensors.leaves(), tensors.dy.to(each.dtype))
            for each in (y, SUMMED.stock(tensors)[0])
        ),
        0.01,
    )


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"scale": torch.ones(1, 3, 8)}, ValueError, "one value for each sample and channel"),
        ({"shift": torch.ones(3, 8)}, ValueError, r"shape \(2, 8\)"),
        ({"scale": 0.5}, TypeError, "scale must be a floating-point tensor"),
        ({"scale": torch.ones(2, 8, device="meta")}, ValueError, "scale is on meta"),
        ({"scale": torch.ones(2, 8), "weight": torch.ones(1)}, ValueError, "weight must have shape"),
        ({"residual": torch.ones(3, 8)}, ValueError, "residual must have the input's shape"),
        ({"residual": 1}, TypeError, "residual must be a floating-point tensor"),
        ({"channels_first": True}, ValueError, "is not dimension 1"),
        ({"activation": "swish", "shift": torch.ones(2, 8)}, ValueError, "activation cannot be 'swish'"),
        (
            {"activation": "leaky_relu", "negative_slope": "0.1"},
            ValueError,
            "negative_slope must be a number",
        ),
    ],
)
def test_wrong_arguments(keywords, error, message):
    with pytest.raises(error, match=message):
        functional.layer_norm(torch.randn(2, 3, 8), 8, **keywords)


@pytest.mark.parametrize("bias", [3.0, 5.0, 10.0, -10.0])
@pytest.mark.parametrize("kind", ["layernorm", "groupnorm"])
def test_the_gradient_of_gelu_tanh_where_its_cdf_is_nearly_1(kind, bias, backend):
    workload = Workload(kind, (4, 8, 64), 2, "gelu_tanh", dtype=FP32)
    tensors = workload.random_tensors(DEVICE)
    tensors.bias.detach().fill_(bias)
    found, exact, by_torch = (
        run(workload, tensors, backend=backend),
        *(reference(workload, tensors, dtype) for dtype in (torch.float64, FP32)),
    )
    assert (found[1] - exact[1]).abs().max() <= 3 * (by_torch[1] - exact[1]).abs().max()
