"""What is kept about one norm from call to call. None of it changes what a call returns."""

from __future__ import annotations

import collections
from typing import Any


class Record:
    def __init__(self) -> None:
        self.name = ""  # in the model, for warnings
        self.stock_outputs: dict[tuple, Any] = {}  # what the stock code returns for each kind of call
        self.own_code_reason = ""  # how a real call has shown that its class is not the norm that it seemed
        self.readers: dict[tuple, Any] = {}  # what the source says of its output, for each place in the code
        self.has_added = False  # a sum before a GroupNorm is fused only if its shapes turn out to fit
        # Whether the model changes the norm's input in place before backward. None until a step has shown it.
        self.input_is_changed: bool | None = None
        self.watched_inputs: collections.deque[Any] = collections.deque(maxlen=16)
        self.calls: dict[tuple, Any] = {}  # what has been worked out for each kind of call
        self.rebuilds: dict[tuple, Any] = {}  # how the rebuilds of its output compared with the real one
