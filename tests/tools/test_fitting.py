"""`what_fits`: its answers against real allocations with a real optimizer, its search, and what it refuses."""

import copy
import functools
import json
import re

import numpy
import pytest
import torch
from hypothesis import given, strategies
from torch import nn

import normsurgery
from helpers.models import DEVICE
from normsurgery import OptionError, apply_low_precision_norm
from normsurgery.cli import main
from normsurgery.tools import baselines
from normsurgery.tools.fitting.amounts import as_bytes, margin_bytes
from normsurgery.tools.fitting.cards import CAPACITIES
from normsurgery.tools.fitting.search import last_that_fits
from normsurgery.tools.memory import Allocations

what_fits = functools.partial(normsurgery.what_fits, progress=False)
LEANEST = {"save_format": "int8", "recompute_output": True}
AS_ON_CUDA = functools.partial(torch.optim.AdamW, foreach=True)


def network(width=16, norm=lambda width: nn.GroupNorm(4, width)):
    layers = [m for _ in range(4) for m in (norm(width), nn.SiLU(), nn.Conv2d(width, width, 3, padding=1))]
    return nn.Sequential(nn.Conv2d(3, width, 1), *layers)


def large_loss(model, size):
    return loss_fn(model, size, side=256)


def loss_fn(model, size, side=16, device="cpu"):
    return model(torch.randn(size, 3, side, side, device=device)).mean()


def train(model, size, step_loss=loss_fn, device="cpu", micro_batches=1, weight_copies=0):
    """Two steps, since the optimizer's state exists only after the first."""
    optimizer, averages = AS_ON_CUDA(model.parameters()), [copy.deepcopy(model) for _ in range(weight_copies)]
    for _ in range(2):
        for _ in range(micro_batches):
            with torch.autocast(device, torch.bfloat16):
                loss = step_loss(model, size)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return averages


def real_peak(build, size, options, **job):
    with Allocations() as allocations:
        model = build().to(DEVICE)
        step_loss = functools.partial(loss_fn, device=DEVICE)
        if options is None:
            with baselines.running_as(model, baselines.stock_autocast):
                train(model, size, step_loss, DEVICE, **job)
        else:
            train(apply_low_precision_norm(model, backend="triton", **options), size, step_loss, DEVICE)
    return allocations.peak


@pytest.mark.long
@pytest.mark.slow
def test_the_total_against_the_real_allocations_of_the_kernels(kernels):
    found = what_fits(network(), loss_fn, [2], "L4", **LEANEST)
    (count,) = found.counts["normsurgery"]
    assert count.total_bytes == pytest.approx(real_peak(network, 2, LEANEST), rel=0.1)


@pytest.mark.parametrize(("width", "size", "peaks_in_the_optimizer"), [(16, 8, False), (256, 1, True)])
def test_the_total_against_real_allocations(width, size, peaks_in_the_optimizer):
    found = what_fits(network(width), loss_fn, [size], "1 GiB")
    (count,) = found.counts["stock"]
    assert count.total_bytes == pytest.approx(real_peak(lambda: network(width), size, None), rel=0.001)
    assert (count.peak_bytes < found.fixed_bytes.in_optimizer_step) == peaks_in_the_optimizer


@pytest.mark.parametrize(
    "job", [{"micro_batches": 3}, {"weight_copies": 2}, {"micro_batches": 2, "weight_copies": 1}]
)
def test_accumulation_and_copies_against_real_allocations(job):
    found, plain = (what_fits(network(64), loss_fn, [8], "L4", **each) for each in (job, {}))
    total = found.counts["stock"][0].total_bytes
    assert total == pytest.approx(real_peak(lambda: network(64), 8, None, **job), rel=0.001)
    assert total > 1.05 * plain.counts["stock"][0].total_bytes
    assert ("micro-batches" in str(found)) == ("micro_batches" in job)


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_the_answer_trains_within_the_budget_on_a_gpu(kernels):
    step_loss, job = (
        functools.partial(loss_fn, side=128, device="cuda"),
        {"micro_batches": 2, "weight_copies": 1},
    )
    found = what_fits(network(128), step_loss, range(1, 1000), "4 GiB", **job)
    assert what_fits(network(), loss_fn, [1], "cuda").card == torch.cuda.get_device_name()
    for size, options in ((found.stock_size, {"enabled": False}), (found.size, found.options)):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before, capacity = torch.cuda.memory_reserved(), torch.cuda.mem_get_info()[1]
        # The allocator gives segments back only when it is full.
        torch.cuda.set_per_process_memory_fraction((before + found.budget_bytes) / capacity)
        try:
            train(apply_low_precision_norm(network(128).cuda(), **options), size, step_loss, "cuda", **job)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        assert 0.75 * found.usable_bytes < torch.cuda.max_memory_reserved() - before <= found.budget_bytes


def test_workspaces_and_the_allocator_add_to_the_tensors(monkeypatch):
    def counted(layout, budget="L4"):
        def step(model, size):
            return model(torch.empty(size, 64, 256, 256).to(memory_format=layout)).sum()

        model = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.LayerNorm(256)).to(memory_format=layout)
        return what_fits(model, step, [5], budget, margin=0, autocast_dtype=None, enabled=False)

    (planar,), (last,) = (
        counted(each).counts["stock"] for each in (torch.contiguous_format, torch.channels_last)
    )
    activation = 5 * 64 * 256**2 * 4
    assert (
        planar.expandable_bytes - planar.total_bytes >= 0.99 * activation
        and last.expandable_bytes == last.total_bytes
    )
    assert planar.needed_bytes > planar.expandable_bytes
    assert (
        "expandable_segments:True, size 5 fits"
        in counted(torch.contiguous_format, planar.expandable_bytes).verdict
    )
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    assert counted(torch.contiguous_format, planar.expandable_bytes).stock_size == 5


def test_shards_divide_what_is_not_gathered():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Sequential(nn.LayerNorm(999), nn.Linear(999, 999)) for _ in range(16)))

    def fixed(**job):
        return what_fits(
            model, lambda m, n: m(torch.empty(n, 999)).sum(), [1], "L4", weight_copies=1, **job
        ).fixed_bytes

    whole, share = fixed(), fixed(shards=8)
    for part in ("weights", "gradients", "optimizer_state", "weight_copies"):
        assert getattr(share, part) == getattr(whole, part) // 8 > 0
    assert (whole.gathered, share.gathered) == (0, 3 * whole.weights // 16)
    model._fsdp_wrap = True
    assert fixed(shards=8).gathered == 2 * whole.weights


def test_inference_has_no_gradients_and_no_optimizer():
    def decode(model, size):
        with torch.no_grad():
            return {"sample": model(torch.randn(size, 3, 256, 256))}

    found = what_fits(network(), decode, range(1, 9999), "1 GiB")
    assert found.fixed_bytes.resident == found.fixed_bytes.weights and not found.fixed_bytes.in_optimizer_step
    assert "inference step" in str(found) and found.optimizer is None and found.size >= found.stock_size > 1


def test_a_size_that_cuda_cannot_index_does_not_fit():
    model = nn.Sequential(nn.LayerNorm(1022), nn.ReflectionPad2d(1))
    found = what_fits(model, lambda m, n: m(torch.empty(n, 1, 1022, 1022)).sum(), range(1, 9999), "1 TB")
    assert found.size == found.stock_size == 2047 and "which CUDA refuses" in found.verdict


def test_several_optimizers_and_groups_by_name():
    model = nn.Sequential(nn.Linear(512, 512), nn.LayerNorm(512), nn.Linear(512, 512))

    def both(parameters):
        first = [p for name, p in model.named_parameters() if name.startswith("0.")]
        others = [p for p in parameters if all(p is not each for each in first)]
        return torch.optim.SGD(first, momentum=0.9), torch.optim.AdamW([{"params": others}])

    found = what_fits(model, lambda m, n: m(torch.empty(n, 512)).sum(), [1], "L4", optimizer=both)
    assert found.optimizer == "SGD and AdamW"
    assert found.fixed_bytes.optimizer_state == pytest.approx(3 * 4 * 512**2, rel=0.01)


@pytest.mark.parametrize(
    ("typed", "card"), [("l4", "L4"), ("NVIDIA A100-80GB", "A100 80GB"), ("rtx4090", "RTX 4090")]
)
def test_a_card_by_its_name(typed, card):
    found = what_fits(network(), loss_fn, [1], typed)
    assert found.card == card in str(found) and found.budget_bytes == pytest.approx(
        (CAPACITIES[card] - 0.5) * 2**30
    )


@pytest.mark.long_if("optimizer|SGD")
@pytest.mark.both_stacks("each torch has its own optimizers")
@pytest.mark.parametrize(
    ("optimizer", "state", "temporary"),
    [
        (torch.optim.AdamW, 2, 1),
        (functools.partial(torch.optim.AdamW, fused=True), 2, 0),
        (functools.partial(torch.optim.Adam, amsgrad=True), 3, 1),
        (torch.optim.SGD, 0, 0),
        (lambda parameters: torch.optim.SGD([{"params": parameters}], momentum=0.9), 1, 0),
        (torch.optim.Adafactor, 0, 0),
        (None, 0, 0),
    ],
)
def test_optimizers_as_multiples_of_the_weights(optimizer, state, temporary):
    model = nn.Sequential(*(nn.Linear(512, 512, device="meta") for _ in range(50)))
    fixed = what_fits(
        model, lambda m, n: m(torch.empty(512)).sum(), [1], "L4", optimizer=optimizer, enabled=False
    ).fixed_bytes
    counted = fixed.optimizer_state / fixed.weights, fixed.optimizer_temporary / fixed.weights
    assert counted == pytest.approx((state, temporary), abs=0.1)


def test_frozen_weights_need_no_gradient_or_state_and_a_teacher_is_counted():
    model, teacher = network(), network(32).requires_grad_(False)
    model[2:].requires_grad_(False)
    found = what_fits(model, lambda model, size: loss_fn(model, size) + loss_fn(teacher, size), [1], "1 GB")
    assert found.fixed_bytes.gradients == 4 * (3 * 16 + 16 + 2 * 16)
    assert found.fixed_bytes.optimizer_state == pytest.approx(2 * found.fixed_bytes.gradients, abs=16)
    assert found.counts["stock"][0].outside_bytes == sum(weight.nbytes for weight in teacher.parameters())


CURVES = {
    "a batch": lambda n: 700 + 90 * n,
    "a side": lambda n: 700 + 3 * n**2,
    "a volume": lambda n: n**3,
    "flat at first": lambda n: max(50_000, 90 * n),
    "in steps": lambda n: 9000 * (n // 100),
}


@given(strategies.sampled_from(list(CURVES)), strategies.integers(0, 10**6), strategies.integers(1, 3000))
def test_the_search_finds_the_last_size_in_few_steps(curve, room, length):
    tried = []

    def bytes_at(index):
        tried.append(index)
        return CURVES[curve](index + 1)

    expected = sum(CURVES[curve](size) <= room for size in range(1, length + 1)) - 1
    assert last_that_fits(bytes_at, room, length) == expected
    assert len(set(tried)) == len(tried) <= (6 if curve == "a batch" else 2 * length.bit_length() + 5)


def test_exact_gradients_are_chosen_when_the_same_size_fits_with_them():
    found = what_fits(network(), large_loss, [1, 30, 1000], "768 MB", margin=0)
    assert (found.stock_size, found.size, found.options) == (1, 30, {"recompute_output": True})
    assert found.largest["normsurgery int8 recompute"] == 30 and "approximate" not in found.verdict


@pytest.mark.long
def test_options_that_are_given_stay():
    arguments = (network(), large_loss, range(1, 10**12), "768 MB")
    leanest, exact = what_fits(*arguments), what_fits(*arguments, save_format="half", exclude="1")
    assert leanest.options == LEANEST and "approximate" in leanest.verdict and "audit" in leanest.verdict
    assert exact.options == {"exclude": ["1"], "recompute_output": True} and exact.size < leanest.size


@pytest.mark.long
def test_instance_norms_are_taken_where_that_fits_more():
    model = network(norm=functools.partial(nn.InstanceNorm2d, affine=True))
    found = what_fits(model, large_loss, range(1, 200), "768 MB")
    assert found.options == {"instancenorm": True, **LEANEST} and found.size > 1.8 * found.stock_size
    assert what_fits(model, large_loss, range(1, 200), "768 MB", instancenorm=False).size == found.stock_size


@pytest.mark.long
def test_a_size_may_be_anything_that_ascends(tmp_path):
    pytest.importorskip("matplotlib")

    def of_patch(model, patch):
        return model(torch.randn(1, 3, *patch)).mean()

    found = what_fits(network(), of_patch, [(side, 2 * side) for side in range(128, 3200, 128)], "768 MB")
    assert found.size > found.stock_size and json.loads(found.to_json())["size"] == list(found.size)
    assert str(found.size) in [label.get_text() for label in found.plot().axes[0].get_xticklabels()]
    of_array = what_fits(network(), loss_fn, numpy.arange(1, 4), "1 GB")
    assert json.loads(of_array.to_json())["size"] == 3 and "No larger size" in of_array.verdict
    assert of_array.options == {} and list(of_array.largest) == ["stock", "normsurgery"]


@pytest.mark.parametrize(
    ("width", "sizes", "obstacle"),
    [
        (
            256,
            [1, 2],
            r"The weights, their gradients and the optimizer need 45\.\d MiB of the 2\.7 MiB at any size",
        ),
        (16, [500, 600], r"Size 500 needs at least .* most is kept by norms"),
    ],
)
def test_when_nothing_fits_it_says_what_is_in_the_way(width, sizes, obstacle):
    found = what_fits(network(width), loss_fn, sizes, "3 MB")
    assert (found.size, found.stock_size, json.loads(found.to_json())["options"]) == (None, None, None)
    with pytest.raises(ValueError, match="Nothing fits"):
        apply_low_precision_norm(nn.LayerNorm(8), **found.options)
    assert re.search(obstacle, str(found)) and json.loads(found.to_json())["size"] is None


@pytest.mark.parametrize(
    ("amount", "count"),
    [
        *[
            (text, 24 * 10**9)
            for text in ("24GB", "24 gb", " 24G\n", "2.4e10", 24e9, "24,000 MB", "24_000_000_000")
        ],
        *[
            (text, 24 * 2**30)
            for text in ("24 gib", "24Gi", "24\N{NO-BREAK SPACE}GiB", "24576MiB", 24 * 2**30)
        ],
        (".5 TiB", 2**39),
        ("4096 bytes", 4096),
    ],
)
def test_budgets_as_people_type_them(amount, count):
    assert as_bytes(amount, "budget") == count


@pytest.mark.parametrize(
    ("margin", "count"),
    [(0, 0), (0.25, 250), ("0.25", 250), ("5 %", 50), ("2 MB", 2), (3_000_000, 3), (1e-5, 0.01)],
)
def test_margins(margin, count):
    assert margin_bytes(margin, 10**9) == count * 10**6


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        *[
            ({"budget": budget}, ValueError, "budget must be a number of bytes, or text such as")
            for budget in (
                "",
                "24 GB of VRAM",
                "-1 GB",
                "23,5 GB",
                0,
                float("nan"),
                float("inf"),
                None,
            )
        ],
        ({"budget": "A100"}, ValueError, "no card is named 'A100'.* A100 40GB"),
        ({"micro_batches": 0}, ValueError, "micro_batches must be a whole number from 1"),
        ({"weight_copies": 0.5}, ValueError, "weight_copies must be a whole number from 0"),
        ({"shards": True}, ValueError, "shards must be"),
        ({"budget": 24}, ValueError, 'only 24 bytes. Give its unit, as in "24 GiB"'),
        ({"margin": 10}, ValueError, "margin must be a share"),
        ({"margin": -0.1}, ValueError, "margin must be a share"),
        ({"margin": "100%"}, ValueError, "leaves nothing"),
        ({"sizes": []}, ValueError, "sizes is empty"),
        ({"sizes": [1, 4, 2]}, ValueError, "2 comes after 4"),
        ({"sizes": [1, 1]}, ValueError, "must ascend"),
        ({"sizes": range(9, 0, -1)}, ValueError, "8 comes after 9"),
        ({"sizes": 8}, TypeError, "a list or a range"),
        ({"loss_fn": lambda model: 0}, ValueError, r"loss_fn\(model, 1\) failed .* 1 positional argument"),
        ({"optimizer": torch.optim.SGD(network().parameters())}, TypeError, "not an instance of SGD"),
        ({"optimizer": torch.optim.LBFGS}, ValueError, "optimizer cannot be counted: .*closure"),
        ({"optimizer": lambda _: torch.optim.SGD(network().parameters())}, ValueError, "that it is given"),
        ({"recompute": True}, OptionError, "recompute_output"),
    ],
)
def test_bad_arguments(keywords, error, message):
    with pytest.raises(error, match=message):
        what_fits(**{"model": network(), "loss_fn": loss_fn, "sizes": [1, 2], "budget": "1 GB", **keywords})


@pytest.mark.parametrize("rejects", [False, True])
def test_the_model_is_left_as_it_was_even_if_it_rejects_a_size(rejects):
    model = apply_low_precision_norm(network(), save_format="fp8", exclude="4")
    random_state = torch.get_rng_state()
    entries, parameters = list(normsurgery.summary(model)), list(model.parameters())

    def in_pairs(model, size):
        return model(torch.randn(size, 3, 16, 16)).view(size // 2, 2, 16, 16, 16).mean()

    if rejects:
        with pytest.raises(
            ValueError, match=r"(?s)loss_fn\(model, 7\) failed .*test_fitting\.py:\d+, in in_pairs"
        ):
            what_fits(model, in_pairs, [2, 7], "1 GB")
    else:
        assert what_fits(model, in_pairs, [2, 8], "1 GB").size == 8
    assert list(normsurgery.summary(model)) == entries and model[1].low_precision.save_format == "fp8"
    assert all(a is b and a.grad is None for a, b in zip(model.parameters(), parameters, strict=True))
    assert torch.equal(torch.get_rng_state(), random_state)


def factory():
    return network(), large_loss


def test_the_command_shows_progress_prints_a_table_and_writes_json_and_a_plot(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    files = tmp_path / "fits.json", tmp_path / "fits.png"
    arguments = (
        f"--sizes 2..200:2 --budget 768 MiB --optimizer sgd --margin 5% --json {files[0]} --plot {files[1]}"
    )
    assert main(["what-fits", f"{__name__}:factory", *arguments.split()]) == 0
    found = what_fits(*factory(), range(2, 201, 2), "768 MiB", optimizer=torch.optim.SGD, margin=0.05)
    printed = capsys.readouterr()
    assert (
        printed.out == f"{found}\n" and "This is a count" in printed.out and "leaves 38.4 MiB" in printed.out
    )
    assert (
        "| 4/4 [" in printed.err
        and printed.err.count("\n") == 1
        and sum(map(len, found.counts.values())) <= 16
    )
    stored = json.loads(files[0].read_text())
    assert (stored["size"], stored["options"], stored["stock_size"]) == (
        found.size,
        LEANEST,
        found.stock_size,
    )
    assert files[1].read_bytes().startswith(b"\x89PNG") and found._repr_html_().count("<table>") == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--sizes many --budget 1GB", "not a list such as"),
        ("--sizes 1 --budget 1GB --optimizer Eve", "no optimizer"),
    ],
)
def test_the_command_refuses_what_it_cannot_read(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(["what-fits", f"{__name__}:factory", *arguments.split()])
    assert message in capsys.readouterr().err
