"""What is kept about one norm from call to call. None of it changes what a call returns."""

from __future__ import annotations

import collections
from typing import Any

from normsurgery.options import ComputeOptions


class Record:
    def __init__(self) -> None:
        self.stock_outputs: dict[tuple, Any] = {}  # what the stock code returns for each kind of call
        self.own_code_reason = ""  # how a real call has shown that its class is not the norm that it seemed
        self.readers: dict[tuple, Any] = {}  # what the source says of its output, for each place in the code
        self.has_added = False  # a sum before a GroupNorm is fused only if its shapes turn out to fit
        # Whether the model changes the norm's input in place before backward. None until a step has shown it.
        self.input_is_changed: bool | None = None
        self.watched_inputs: collections.deque[Any] = collections.deque(maxlen=16)
        self.rebuilds: dict[tuple, Any] = {}  # how the rebuilds of its output compared with the real one


def record_of(options: ComputeOptions) -> Record:
    """Surgery gives each norm options of its own, and a copy of them starts without a record."""
    return vars(options).get("record") or vars(options).setdefault("record", Record())
