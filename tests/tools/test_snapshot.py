"""The tools leave each attribute of a model as it was, whatever container it is."""

import collections
import copy
import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

from normsurgery import audit, estimate, what_fits


@dataclasses.dataclass(slots=True)
class Slotted:
    calls: int = 0


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(8), nn.Linear(8, 8)
        self.state = {
            "counter": collections.Counter(calls=3),
            "default": collections.defaultdict(list, seen=[1]),
            "ordered": collections.OrderedDict(first=1, second=2),
            "recent": collections.deque([1, 2], maxlen=2),
            "set": {1},
            "slotted": Slotted(),
        }
        self.counter, self.steps, self.array = self.state["counter"], 0, np.zeros(2)

    def forward(self, x):
        self.counter.update(["calls", "new"])
        self.state["default"]["seen"].append(2)
        self.state["default"]["new"].append(2)
        self.state["ordered"].move_to_end("first")
        self.state["recent"].append(3)
        self.state["set"].add(2)
        self.state["slotted"].calls += 1
        self.steps += 1
        self.array += 1
        return self.linear(self.norm(x))


def loss_fn(model, size=4):
    return model(torch.ones(size, 8).cumsum(1)).float().square().mean()


TOOLS = {
    "estimate": lambda model: estimate(model, loss_fn, progress=False),
    "audit": lambda model: audit(model, loss_fn, progress=False),
    "what_fits": lambda model: what_fits(model, loss_fn, [4], "1 GiB", progress=False),
}


@pytest.mark.parametrize("tool", TOOLS)
def test_containers_that_forward_changes_come_back_as_the_same_objects(tool):
    model = Counting()
    objects, values = dict(model.state), copy.deepcopy(model.state)
    TOOLS[tool](model)
    assert model.state == values and all(model.state[name] is objects[name] for name in objects)
    assert model.counter is objects["counter"] and model.steps == 0 and not model.array.any()
