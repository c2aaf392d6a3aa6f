"""Work grows with a model's size, not with its square. Python's events are counted, since a time would be noisy."""

import sys

import pytest
from torch import nn

from normsurgery import apply_low_precision_norm, summary


def events(function):
    count = 0

    def note(*event):
        nonlocal count
        count += 1
        return note

    before = sys.gettrace()
    sys.settrace(note)
    try:
        function()
    finally:
        sys.settrace(before)
    return count


def excluding_half(size, folder):
    model = nn.ModuleList(nn.LayerNorm(2) for _ in range(size))
    return lambda: apply_low_precision_norm(model, exclude=[str(index) for index in range(0, size, 2)])


def summarising(size, folder):
    model = nn.Sequential(*(module for _ in range(size) for module in (nn.GroupNorm(1, 2), nn.SiLU())))
    return lambda: summary(apply_low_precision_norm(model))


class Indexed(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(2) for _ in range(size))
        self.acts = nn.ModuleList(nn.SiLU() for _ in range(size))

    def forward(self, x):
        for i in range(len(self.norms)):
            x = x + self.acts[i](self.norms[i](x))
        return x


def indexing_lists(size, folder):
    model = Indexed(size)
    return lambda: summary(apply_low_precision_norm(model))


def merging(size, folder):
    pytest.importorskip("charset_normalizer")
    from normsurgery import load_recipe

    merges = "".join(f"<<: {{key{index}: 1}}\n" for index in range(4 * size))
    (folder / "train.yaml").write_text(merges + "algorithms: {low_precision_norm: {}}\n")
    return lambda: load_recipe(folder / "train.yaml")


@pytest.mark.parametrize("task", [excluding_half, summarising, indexing_lists, merging])
def test_twice_the_size_is_twice_the_work(task, tmp_path):
    assert events(task(200, tmp_path)) < 2.1 * events(task(100, tmp_path))
