"""Whether something has to see each operator, and so would miss what a kernel does."""

from __future__ import annotations

import torch
from torch.autograd import forward_ad

_MAKE_FX, _FAKE = torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE


def is_transforming() -> bool:
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_under_make_fx() -> bool:
    if torch._C._len_torch_dispatch_stack() and torch._C._get_dispatch_mode(_MAKE_FX) is not None:
        return True
    return torch._ops._get_dispatch_mode_pre_dispatch(_MAKE_FX) is not None


def is_faking() -> bool:
    """Whether new tensors are fake, even if the arguments are real."""
    return torch._C._len_torch_dispatch_stack() > 0 and torch._C._get_dispatch_mode(_FAKE) is not None
