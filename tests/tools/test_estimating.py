"""`estimate`: its counts against real allocations and CUDA's own rules, and what it leaves behind."""

import contextlib
import copy
import functools
import inspect
import json
import pickle
import random

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from helpers.models import DEVICE
from normsurgery import NormSpec, NormSurgeryWarning, OptionError, apply_low_precision_norm, register_norm
from normsurgery import estimate as with_progress
from normsurgery._compat import FUSES_RMS_NORM
from normsurgery.cli import main
from normsurgery.tools import baselines
from normsurgery.tools.estimating.faking import Faking
from normsurgery.tools.estimating.methods import OURS, added_options, with_memory_options
from normsurgery.tools.memory import Allocations, live_bytes

estimate = functools.partial(with_progress, progress=False)
METHODS = {method: added_options(method) for method in with_memory_options(OURS, ())}


def convolutions():
    layers = [m for _ in range(2) for m in (nn.GroupNorm(4, 16), nn.SiLU(), nn.Conv2d(16, 16, 3, padding=1))]
    return nn.Sequential(nn.Conv2d(3, 16, 1), *layers), torch.randn(4, 3, 32, 32)


class Block(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.mix, self.up, self.down = nn.Linear(width, width), nn.Linear(width, 96), nn.Linear(96, width)

    def forward(self, x):
        x = x + self.mix(self.first(x))
        return x + self.down(functional.gelu(self.up(self.second(x))))


def rows():
    return nn.Sequential(nn.Linear(8, 64), Block(), Block()), torch.randn(4, 128, 8)


def loss_on(x):
    return lambda model: model(x).float().square().mean()


def real_step(model, x, dtype):
    with Allocations() as allocations:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=dtype is not None):
            loss = loss_on(x)(model)
        kept = allocations.alive()
        loss.backward()
    model.zero_grad()
    return kept, allocations.peak


@pytest.mark.parametrize("dtype", [torch.bfloat16, None])
@pytest.mark.parametrize("build", [convolutions, rows])
def test_stock_against_real_allocations(build, dtype):
    model, x = build()
    report = estimate(model, loss_on(x), dtype, save_format="fp8", recompute_output=True)
    with baselines.running_as(model, baselines.stock_autocast):
        kept, peak = real_step(model, x, dtype)
    assert report.kept_bytes["stock"] == kept and report.peak_bytes["stock"] == pytest.approx(peak, rel=0.001)
    assert list(report.kept_bytes) == ["stock", "normsurgery"]


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.parametrize("build", [convolutions, rows])
def test_each_method_against_the_real_allocations_of_the_kernels(build, kernels):
    model, x = (part.to(DEVICE) for part in build())
    x = x[:2]
    report = estimate(model, loss_on(x))
    for method, options in METHODS.items():
        kept, peak = real_step(
            apply_low_precision_norm(model, backend="triton", **options), x, torch.bfloat16
        )
        assert report.kept_bytes[method] == pytest.approx(kept, rel=0.001), method
        assert report.peak_bytes[method] == pytest.approx(peak, rel=0.03), method  # partial sums are left out


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_against_max_memory_allocated(kernels):
    model, x = rows()[0].cuda(), torch.randn(64, 4096, 8, device="cuda")
    report = estimate(model, loss_on(x))
    for method, options in {"stock": {"enabled": False}, **METHODS}.items():
        apply_low_precision_norm(model, **options)
        for _ in range(2):  # the first allocates cuBLAS's workspace
            model.zero_grad()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            with torch.autocast("cuda", torch.bfloat16):
                loss = loss_on(x)(model)
            kept = torch.cuda.memory_allocated() - before
            loss.backward()
            del loss
        assert report.kept_bytes[method] == pytest.approx(kept, rel=0.02), method
        assert report.peak_bytes[method] == pytest.approx(torch.cuda.max_memory_allocated() - before, rel=0.1)


@contextlib.contextmanager
def on_fake_cuda():
    """Without a GPU, `torch.autocast("cuda")` turns itself off."""
    if DEVICE != "cuda" and not hasattr(torch._C, "_ensureCUDADeviceGuardSet"):
        pytest.skip("without a GPU, this torch aborts on a fake CUDA tensor that needs a gradient")
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_dtype("cuda", torch.bfloat16)
    torch.set_autocast_enabled("cuda", True)
    try:
        with FakeTensorMode():
            yield
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", before)
        torch.clear_autocast_cache()


UNARY = "acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan sqrt sigmoid sum mean".split()
STEPS = {
    **{name: getattr(torch, name) for name in UNARY},
    "power": lambda x: x**2 + 2**x,
    "square": lambda x: x.square(),
    "divided by": lambda x: 1 / x,
    "softplus": functional.softplus,
    "softmax": lambda x: x.softmax(-1),
    "softmax in 16 bits": lambda x: functional.softmax(x, -1, dtype=torch.bfloat16),
    "log_softmax": lambda x: functional.log_softmax(x, 1),
    "cumsum": lambda x: x.cumsum(-1),
    "logsumexp": lambda x: x.logsumexp(-1),
    "cumprod": lambda x: x.cumprod(-1),
    "renorm": lambda x: x.renorm(2, 0, 1),
    "dist": lambda x: torch.dist(x, x),
    "pdist": lambda x: torch.pdist(x.flatten(1)),
    "cosine_similarity": lambda x: functional.cosine_similarity(x, x),
    "vector_norm": lambda x: torch.linalg.vector_norm(x, dim=1),
    "linalg.norm": lambda x: torch.linalg.norm(x, dim=1),
    "adaptive_avg_pool3d": lambda x: functional.adaptive_avg_pool3d(x, 2),
    "normalize": functional.normalize,
    "norm": lambda x: x.norm(dim=1),
    "layer_norm": lambda x: functional.layer_norm(x, [16]),
    "group_norm": lambda x: functional.group_norm(x, 2),
    "channels-last group_norm": lambda x: functional.group_norm(x.permute(0, 3, 1, 2), 2).flatten(),
    "instance_norm": functional.instance_norm,
    "rms_norm": lambda x: functional.rms_norm(x, [16]),
    "nearest": lambda x: functional.interpolate(x, scale_factor=2.0),
    "nearest-exact": lambda x: functional.interpolate(x, scale_factor=2.0, mode="nearest-exact"),
    "bilinear": lambda x: functional.interpolate(x, scale_factor=2.0, mode="bilinear"),
    "replicate": lambda x: functional.pad(x, [1] * 6, mode="replicate"),
    "reflect": lambda x: functional.pad(x, [1] * 4, mode="reflect"),
    "avg_pool3d": lambda x: functional.avg_pool3d(x, 2),
    "max_pool3d": lambda x: functional.max_pool3d(x, 2),
    "dropout": lambda x: functional.dropout(x, 0.1),
    "mse_loss": lambda x: functional.mse_loss(x, x * 2),
    "cross_entropy": lambda x: functional.cross_entropy(x.flatten(0, 2), x.new_zeros(256, dtype=torch.long)),
    "matmul": lambda x: x.float() @ x,
    "einsum": lambda x: torch.einsum("abcd,abcd->abcd", x.float(), x),
    "mv": lambda x: torch.mv(x.float().flatten(1), x[0].flatten()),
    "addcmul": lambda x: torch.addcmul(x, x, x.float()),
    "addcmul in 16 bits": lambda x: torch.addcmul(x, x, x),
    "atan2": lambda x: torch.atan2(x, x.float()),
    "grid_sample": lambda x: functional.grid_sample(x, x[..., :2] * 1, align_corners=False),
    "grid_sample on a wide grid": lambda x: functional.grid_sample(
        x, x[..., :2].float(), align_corners=False
    ),
}


def saved_by(step, device):
    """The result's dtype, and the bytes that are saved. Nothing is unpacked, so no graph needs a real device."""
    x = torch.empty(2, 8, 16, 16, dtype=torch.bfloat16, device=device, requires_grad=True)
    y, alive = live_bytes(lambda: step(x))
    return y.dtype, alive


@pytest.mark.both_stacks("each torch has its own autocast rules")
@pytest.mark.parametrize("name", STEPS)
def test_each_rule_against_fake_cuda_tensors_under_cudas_own_autocast(name):
    with on_fake_cuda():
        dtype, alive = saved_by(STEPS[name], "cuda")
    with Faking().running(nn.Identity()), torch.autocast("cpu", torch.bfloat16):
        assert saved_by(STEPS[name], "cpu") == (dtype, pytest.approx(alive, rel=0.02))


@pytest.mark.parametrize("build", [convolutions, rows])
def test_a_model_against_fake_cuda_tensors_under_cudas_own_autocast(build):
    model, x = build()
    report = estimate(model, loss_on(x))
    for method, options in {"stock": {"enabled": False}, **METHODS}.items():
        twin = apply_low_precision_norm(copy.deepcopy(model), **options)

        def forward(twin, x):
            loss = loss_on(x)(twin)
            torch.clear_autocast_cache()
            return loss

        with on_fake_cuda():
            for module in twin.modules():
                for name, parameter in module.named_parameters(recurse=False):
                    setattr(module, name, nn.Parameter(torch.empty(parameter.shape, device="cuda")))
            alive = live_bytes(functools.partial(forward, twin, torch.empty(x.shape, device="cuda")))[1]
        assert report.kept_bytes[method] == pytest.approx(alive, rel=0.001), method


def test_attention_keeps_no_matrix_even_with_dropout_and_inside_torchs_own_layer():
    layer = nn.TransformerEncoderLayer(64, 4, 64, dropout=0.1, batch_first=True)
    short, long = (estimate(layer, loss_on(torch.empty(2, n, 64, device="meta"))) for n in (4096, 8192))
    for method, kept in long.kept_bytes.items():
        assert kept == pytest.approx(2 * short.kept_bytes[method], rel=0.01)
    assert long.peak_bytes["stock"] < 2 * 4 * 8192**2 / 4


def test_attention_keeps_its_matrix_where_the_last_stride_is_not_1():
    def kept(arrange):
        def loss_fn(model):
            x = arrange(model(torch.empty(1, 1, 16, 2048)).transpose(2, 3))
            return functional.scaled_dot_product_attention(x, x, x).sum()

        return estimate(nn.LayerNorm(2048), loss_fn).kept_bytes["stock"]

    assert kept(lambda x: x) > 2 * 2048**2 > 10 * kept(torch.Tensor.contiguous)


class Islands(nn.Module):
    """Upstream Wan has the second of these."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)

    @torch.autocast("cuda", enabled=False)
    def decorated(self, x):
        return self.linear(x)

    def forward(self, x):
        assert torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda") == torch.bfloat16
        with torch.autocast("cuda", enabled=False):
            assert self.linear(x).dtype == torch.float32
        with torch.amp.autocast("cuda", dtype=torch.float32):
            assert self.linear(self.norm(x).bfloat16()).dtype == torch.float32
        with torch.autocast("cuda", torch.float16):
            assert (x @ x.T).dtype == torch.float16
        assert self.decorated(x).dtype == torch.float32 and self.linear(x).dtype == torch.bfloat16
        return self.norm(self.linear(x))


@pytest.mark.both_stacks("each torch has its own autocast class")
def test_regions_of_cudas_autocast_act_as_on_a_gpu():
    assert estimate(Islands(), loss_on(torch.randn(4, 8))).norms[0].on_kernels == 2


@pytest.mark.parametrize(
    ("loss_fn", "dtype", "message"),
    [
        (lambda norm, x: norm(x.bfloat16()).sum(), None, "native_layer_norm refuses a mix"),
        (lambda norm, x: (norm(x) @ x.T.bfloat16()).sum(), None, "a mix|dtype"),
        (
            lambda norm, x: functional.binary_cross_entropy(norm(x).sigmoid(), x),
            torch.bfloat16,
            "with logits",
        ),
    ],
)
def test_a_step_that_a_gpu_refuses_gets_no_count(loss_fn, dtype, message):
    with pytest.raises(RuntimeError, match=message):
        estimate(nn.LayerNorm(8), lambda norm: loss_fn(norm, torch.rand(4, 8)), dtype)


def test_an_option_that_is_given_stays_in_the_best_options():
    model, x = convolutions()
    report = estimate(model, loss_on(x), save_format="half")
    assert report.best_options == {"save_format": "half", "recompute_output": True}


@pytest.mark.both_stacks("each torch has its own autocast rules")
def test_a_bf16_rms_norm_gains_nothing_where_cuda_fuses_it():
    model = nn.Sequential(nn.Linear(1024, 1024), nn.RMSNorm(1024), nn.Linear(1024, 1024)).bfloat16()
    report = estimate(model, loss_on(torch.empty(4096, 1024, dtype=torch.bfloat16)), None)
    assert (report.kept_bytes["stock"] == report.kept_bytes["normsurgery"]) == FUSES_RMS_NORM
    assert report.verdict.startswith("Not worth it" if FUSES_RMS_NORM else "Worth it")


def test_the_bytes_that_a_norm_and_its_neighbours_move():
    model, x = (
        nn.Sequential(nn.Conv2d(8, 64, 1), nn.GroupNorm(4, 64), nn.SiLU(), nn.Conv2d(64, 8, 1)),
        (8, 8, 64, 64),
    )
    report = estimate(model, loss_on(torch.empty(x)))
    per_element = {method: moved / (8 * 64**3) for method, moved in report.moved_bytes.items()}
    # Forward: widen 6, norm 8, SiLU 8, narrow 6. Backward: widen 6, SiLU 12, norm 12, narrow 6.
    assert per_element["stock"] == pytest.approx(64, rel=0.001)
    assert per_element["normsurgery"] == pytest.approx(10, rel=0.001)
    assert per_element["normsurgery recompute"] == pytest.approx(14, rel=0.001)
    assert report.is_worthwhile and report.verdict.startswith("Worth it") and report.other_moved_bytes > 0


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.layers, self.reentrant = rows()[0], reentrant

    def forward(self, x):
        x = self.layers[0](x)
        for block in self.layers[1:]:
            x = checkpoint(block, x, use_reentrant=self.reentrant)
        return x


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    model, x = Checkpointed(reentrant), rows()[1]
    report = estimate(model, loss_on(x))
    with baselines.running_as(model, baselines.stock_autocast):
        kept, peak = real_step(model, x, torch.bfloat16)
    assert report.kept_bytes["stock"] == pytest.approx(kept, rel=0.05)  # a real one keeps the random state
    assert report.peak_bytes["stock"] == pytest.approx(peak, rel=0.02)
    assert report.kept_bytes["normsurgery"] == report.kept_bytes["stock"]
    assert report.peak_bytes["normsurgery"] < report.peak_bytes["stock"]
    assert [(norm.on_kernels, norm.fell_back) for norm in report.norms] == [(1, 0)] * 4


def test_frozen_weights_and_no_grad():
    model, x = rows()
    trained = estimate(model, loss_on(x))
    inferred = estimate(model, torch.no_grad()(lambda model: model(x)))
    assert set(inferred.kept_bytes.values()) == {4 * 128 * 64 * 2}
    assert (
        0
        < inferred.later_peak_bytes["normsurgery"]
        < inferred.peak_bytes["stock"]
        < trained.peak_bytes["stock"]
    )
    model[1:].requires_grad_(False)
    with baselines.running_as(model, baselines.stock_autocast):
        kept = real_step(model, x, torch.bfloat16)[0]
    assert estimate(model, loss_on(x)).kept_bytes["stock"] == kept < trained.kept_bytes["stock"]


@pytest.mark.long
def test_the_devices_of_model_and_batch_do_not_matter():
    model, x = convolutions()
    expected = estimate(model, loss_on(x)).to_json()
    on_meta = copy.deepcopy(model).to("meta")
    for loss_fn in (
        loss_on(x),
        loss_on(x.to("meta")),
        lambda model: loss_on(x.cuda())(model),
        lambda model: loss_on(x.to("cuda:1", non_blocking=True))(model),
    ):
        assert estimate(on_meta, loss_fn).to_json() == expected
    with torch.device("meta"):
        assert estimate(apply_low_precision_norm(model, save_format="fp8"), loss_on(x)).to_json() == expected
    made_inside = estimate(model, lambda model: loss_on(torch.randn(x.shape, device="cuda"))(model))
    assert made_inside.kept_bytes == json.loads(expected)["kept_bytes"]


class OwnNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(8))

    def forward(self, x):
        return self.weight * functional.rms_norm(x, [8], eps=1e-6)


register_norm(OwnNorm, lambda norm: NormSpec("rmsnorm", 1e-6, norm.weight))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.twice, self.left, self.idle, self.wide = (nn.LayerNorm(8) for _ in range(4))
        self.own, self.wide = OwnNorm(), self.wide.double()

    def forward(self, x):
        x = functional.silu(self.twice(x))
        x = self.twice(x) * self.left(x) * self.own(x) * self.own(x.bfloat16()) * self.wide(x.double())
        for _ in range(3):
            x = functional.layer_norm(x, [8])  # out of reach, since it is float64
        return x


def line_with(cls, text):
    lines, first = inspect.getsourcelines(cls)
    return f"{__file__}:{first + next(i for i, line in enumerate(lines) if text in line)}"


def test_the_calls_of_each_norm():
    report = estimate(Mixed(), loss_on(torch.randn(4, 8)), None, exclude="left")
    norms = {norm.name: norm for norm in report.norms}
    assert {name: (n.on_kernels, n.fused, n.fell_back) for name, n in norms.items()} == {
        "twice": (2, 1, 0),
        "left": (0, 0, 1),
        "idle": (0, 0, 0),
        "wide": (0, 0, 1),
        "own": (2, 0, 0),
        "layer_norm()": (0, 0, 3),
    }
    assert "excluded" in norms["left"].reason and "float64" in norms["wide"].reason
    assert "never calls it" in str(report)
    (site,) = report.functional_calls
    assert (site.function, site.line, site.calls) == ("layer_norm", line_with(Mixed, "out of reach"), 3)


def test_a_residual_sum_counts_as_fused_as_on_a_gpu():
    model, x = rows()
    assert [norm.fused for norm in estimate(model, loss_on(x)).norms] == [0, 1, 0, 1]
    assert not any(norm.fused for norm in estimate(model, loss_on(x), backend="torch").norms)


def test_a_model_without_norms_and_the_warnings_that_surgery_would_give():
    report = estimate(nn.Linear(8, 8), loss_on(torch.randn(4, 8)))
    assert report.verdict.startswith("Not worth it") and "No norm in Linear" in report.notes[0]
    model, x = Checkpointed(False), rows()[1]
    assert "checkpointing" in estimate(model, loss_on(x), recompute_output=True).notes[0]
    with pytest.warns(NormSurgeryWarning, match="checkpointing"):  # it was not used up
        apply_low_precision_norm(model, recompute_output=True)(x)


class Stateful(nn.Module):
    def __init__(self, fails=False):
        super().__init__()
        self.norm, self.batch_norm, self.fails = nn.LayerNorm(8), nn.BatchNorm1d(8), fails
        self.history, self.cache, self.table = [], type("Cache", (), {})(), None

    def forward(self, x):
        self.table = torch.arange(8, device=x.device) if self.table is None else self.table
        self.history.append(x)
        self.cache.last = x
        self.register_buffer("seen", x, persistent=False)
        x = self.batch_norm(functional.dropout(self.norm(x)) + self.table) * random.random()
        if self.fails and x.sum() > 0:  # needs values
            return -x
        return x


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize("fails", [False, True])
def test_the_model_is_left_as_it_was(fails, swapped):
    model, x = Stateful(fails), torch.randn(4, 8, requires_grad=True)
    holder = type("Scheduler", (), {"table": torch.ones(8)})()
    if swapped:
        apply_low_precision_norm(model, save_format="int8", recompute_output=True)
    model.norm.weight.grad = gradient = torch.ones(8)

    def state():
        modules = [
            (type(m), list(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks))
            for m in model.modules()
        ]
        tensors = [id(t) for t in (*model.parameters(), *model.buffers(), holder.table)]
        values = pickle.dumps([t.tolist() for t in model.state_dict().values()])
        return modules, tensors, values, torch.get_rng_state().tolist(), random.getstate()

    def loss_fn(model):
        holder.table = holder.table.to("cuda")
        return (model.norm(x) * model(x) * holder.table).sum()

    before = state()
    with pytest.raises(ValueError) if fails else contextlib.nullcontext():
        estimate(model, loss_fn)
    assert state() == before and model.norm.weight.grad is gradient and x.grad is None
    assert model.history == [] and not vars(model.cache) and model.table is None
    assert not model._non_persistent_buffers_set and type(model(x)) is torch.Tensor
    assert not swapped or model.norm.low_precision.save_format == "int8"


def test_a_forward_that_depends_on_values_gets_an_error_that_names_the_line():
    with pytest.raises(ValueError, match="needs a tensor's values") as caught:
        estimate(Stateful(fails=True), loss_on(torch.randn(4, 8)))
    assert line_with(Stateful, "needs values") in str(caught.value) and "x.sum() > 0" in str(caught.value)


@pytest.mark.parametrize(
    "read",
    [
        lambda y: y.max().item(),
        lambda y: y[y > 0],
        lambda y: y.tolist(),
        lambda y: y.detach().float().numpy(),
        torch.unique,
    ],
)
def test_other_ways_to_depend_on_values(read):
    with pytest.raises(ValueError, match=r"test_estimating\.py:\d+, in .*needs a tensor's values"):
        estimate(nn.LayerNorm(8), lambda model: read(model(torch.randn(4, 8))))


@pytest.mark.parametrize(
    ("model", "loss_fn", "keywords", "error", "message"),
    [
        ("model", sum, {}, TypeError, "torch.nn.Module"),
        (nn.LayerNorm(8), 3, {}, TypeError, "loss_fn must be a function"),
        (
            nn.LayerNorm(8),
            lambda m: m(torch.ones(2, 8)),
            {},
            TypeError,
            "scalar tensor, not a tensor of shape",
        ),
        (nn.LayerNorm(8), lambda m: None, {}, TypeError, "scalar tensor, not NoneType"),
        (nn.LayerNorm(8), sum, {"autocast_dtype": "bf16"}, ValueError, "torch.float16 or None"),
        (nn.LayerNorm(8), sum, {"recompute": True}, OptionError, "recompute_output"),
        (nn.DataParallel(nn.LayerNorm(8)), sum, {}, ValueError, "before wrapping the model in DataParallel"),
        (nn.LazyLinear(8), sum, {}, ValueError, "lazy module"),
    ],
)
def test_bad_arguments(model, loss_fn, keywords, error, message):
    with pytest.raises(error, match=message):
        estimate(model, loss_fn, **keywords)


def volumes():
    """As nnU-Net's stages are."""
    layers = []
    for _ in range(8):
        layers += nn.Conv3d(8, 8, 3, padding=1), nn.InstanceNorm3d(8, affine=True), nn.LeakyReLU(inplace=True)
    return nn.Sequential(*layers), torch.randn(2, 8, 16, 16, 16)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::normsurgery.NormSurgeryWarning")
def test_the_best_options_take_instance_norms_and_give_the_lowest_peak():
    model, x = volumes()
    report = estimate(model, loss_on(x))
    assert report.best_options == {"instancenorm": True, "save_format": "int8", "recompute_output": True}
    assert report.verdict.startswith("Worth it with other options") and "normsurgery.audit" in report.verdict
    chosen = estimate(model, loss_on(x), **report.best_options)
    assert chosen.peak_bytes[OURS] == min(report.peak_bytes.values()) < 0.6 * report.peak_bytes["stock"]
    assert json.loads(report.to_json())["best_options"] == report.best_options
    assert report.kept_by_layer["stock"]["LeakyReLU"] == 8 * x.numel() * 2


def test_between_equal_peaks_the_best_options_keep_gradients_exact():
    """The peak is when the large weight's gradient is made, and by then no norm keeps anything."""
    model = nn.Sequential(nn.Linear(4096, 64), nn.LayerNorm(64), nn.Linear(64, 1))
    report = estimate(model, loss_on(torch.randn(4, 4096)), backend="triton")
    assert report.peak_bytes["normsurgery int8"] == report.peak_bytes[OURS] == min(report.peak_bytes.values())
    assert report.best_options == {"backend": "triton"} and "approximate" not in report.verdict


def test_what_is_kept_is_split_by_kind_of_layer():
    model, x = rows()
    report = estimate(model, loss_on(x))
    assert {
        method: sum(sizes.values()) for method, sizes in report.kept_by_layer.items()
    } == report.kept_bytes
    stock, ours = report.kept_by_layer["stock"], report.kept_by_layer[OURS]
    tokens, statistics = 4 * 128, 2 * 4
    # Stock autocast widens the input of each of the four norms. The GELU is a function that each block calls.
    assert stock["norms"] == 4 * tokens * (64 * 4 + statistics)
    assert ours["norms"] == 4 * tokens * (64 * 2 + statistics)
    assert stock["Block"] == ours["Block"] == 2 * tokens * 96 * 2
    assert "kept after forward, by" in str(report)


@pytest.mark.long
def test_a_compiled_model_is_counted_as_eager():
    model, x = rows()
    assert estimate(torch.compile(model), loss_on(x)).kept_bytes == estimate(model, loss_on(x)).kept_bytes


def factory():
    model, x = convolutions()
    return model, loss_on(x)


def test_the_command_prints_a_table_and_writes_json_and_a_plot(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    files = tmp_path / "new/estimate.json", tmp_path / "estimate.png"
    arguments = ["--dtype", "none", "--json", str(files[0]), "--plot", str(files[1])]
    assert main(["estimate", f"{__name__}:factory", *arguments]) == 0
    report, printed = estimate(*factory(), None), capsys.readouterr().out
    assert (
        printed == f"{report}\n"
        and printed.endswith(f"{report.verdict}\n")
        and "Counted, not timed" in printed
    )
    stored = json.loads(files[0].read_text())
    assert (
        stored["format"] == 1
        and stored["peak_bytes"] == report.peak_bytes
        and stored["autocast_dtype"] is None
    )
    assert files[1].read_bytes().startswith(b"\x89PNG") and report._repr_html_().count("<table>") == 3


@pytest.mark.long
@pytest.mark.slow
def test_lora_on_frozen_weights_with_and_without_checkpointing():
    pytest.importorskip("peft")
    import real_models
    import where_it_pays

    model, loss_fn = real_models.vit(8)
    full = estimate(model, loss_fn)
    lora = estimate(model, loss_fn, where_it_pays.with_lora(model))
    model.set_grad_checkpointing(False)
    unchecked = estimate(model, loss_fn)
    assert [norm.on_kernels for norm in lora.norms] == [1] * 25
    assert lora.kept_bytes["stock"] < unchecked.kept_bytes["stock"] / 5
    # The peak holds no gradients of frozen weights.
    assert lora.peak_bytes["stock"] < full.weight_bytes < full.peak_bytes["stock"]
    assert lora.memory_saving() < unchecked.memory_saving()


def test_the_verdict_says_where_16_bit_outputs_would_pay():
    def verdict(layer, **options):
        model = nn.Sequential(*[part for _ in range(4) for part in (nn.LayerNorm(64), layer())])
        return estimate(model, loss_on(torch.empty(4096, 64, device="meta")), **options).verdict

    assert 'output_dtype="autocast"' in verdict(nn.Tanh) and verdict(nn.Tanh).endswith("normsurgery.audit.")
    assert "output_dtype" not in verdict(lambda: nn.Linear(64, 64)) + verdict(nn.Tanh, output_dtype="auto")
