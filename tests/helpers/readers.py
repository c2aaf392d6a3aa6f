"""Ways to read a norm's output. Each takes the model, the output `h` and the norm's input `x`."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from helpers.models import DEVICE, randomised


class Reading(nn.Module):
    def __init__(self, read, norm=None):
        super().__init__()
        self.first, self.norm, self.linear = nn.Linear(16, 16), norm or nn.LayerNorm(16), nn.Linear(16, 16)
        self.attention, self.read = nn.MultiheadAttention(16, 2), read
        randomised(self)

    def forward(self, x):
        x = self.first(x)
        return self.read(self, self.norm(x), x)


def rows():
    return torch.randn(2, 8, 16, generator=torch.Generator().manual_seed(1)).to(DEVICE)


class _Replay(torch.autograd.Function):
    """A home-made checkpoint, which repeats its layer without autocast."""

    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer, ctx.x = layer, x
        return layer(x)

    @staticmethod
    def backward(ctx, dy):
        x = ctx.x.detach().requires_grad_()
        with torch.enable_grad():
            ctx.layer(x).backward(dy)
        return None, x.grad


def _without_autocast(m, h, x):
    with torch.autocast(DEVICE, enabled=False):
        return m.linear(h.float()).log_softmax(-1)


def _assigned(m, h, x):
    table = torch.zeros(3, 8, 16, device=DEVICE)
    table[torch.tensor([0, 2])] = h
    return table


def _added_in_place(m, h, x):
    x += m.linear(h)
    return x


def _changed_after_a_cast(m, h, x):
    return m.linear(h.bfloat16().mul_(3)) + m.linear(h)


def _scripted_sum(a: torch.Tensor, b: torch.Tensor):
    return a + b


NEED_FP32 = {
    "the caller": lambda m, h, x: h,
    "add": lambda m, h, x: h + m.linear(h),
    "linear": _without_autocast,
    "masked_scatter": lambda m, h, x: torch.zeros(h.shape, device=DEVICE).masked_scatter(x > -99, h),
    "setitem": _assigned,
    "fft_fft": lambda m, h, x: torch.fft.fft(h).real + m.linear(h),
    "cpu": lambda m, h, x: m.linear(h) * float(h.detach().cpu().numpy().std()),
    "_Replay": lambda m, h, x: _Replay.apply(m.linear, h),
    "square": lambda m, h, x: m.linear(h) + h.square(),
    "dtype": lambda m, h, x: m.linear(h) + torch.linspace(0, 1, 16, device=DEVICE).to(h.dtype),
    "type_as": lambda m, h, x: m.linear(h) + torch.linspace(0, 1, 16, device=DEVICE).type_as(h),
    "mul": _changed_after_a_cast,
    "sum": lambda m, h, x: m.linear(h) + F.pad(h.transpose(1, 2), (1, 1)).sum(),
    "pad": lambda m, h, x: m.linear(F.pad(h, (0, 0, 1, 1), value=0.3)),
}
ROUND = {
    "linear": lambda m, h, x: m.linear(h),
    "three products": lambda m, h, x: (
        m.linear(h) + h @ m.first.weight + torch.einsum("btc,dc->btd", h, m.linear.weight)
    ),
    "views and a convolution": lambda m, h, x: F.conv1d(
        h.view(h.shape).transpose(1, 2), m.linear.weight[..., None]
    ),
    "a pad and a join": lambda m, h, x: m.linear(
        torch.cat([F.pad(h, (0, 0, 1, 1)), x[:, :1], h[:, -1:].clone()], 1)
    ),
    "a cast": lambda m, h, x: h.to(x.dtype) * x,
    "widened first": lambda m, h, x: m.linear(h.float().contiguous()),
    "attention": lambda m, h, x: F.scaled_dot_product_attention(h[None], h[None], h[None]),
    "torch's attention layer": lambda m, h, x: m.attention(h, h, h)[0],
    "dropout and resampling": lambda m, h, x: m.linear(F.interpolate(F.dropout(h, 0.0)[None], (4, 16))),
    "the input changed in place": _added_in_place,
}
# Models that an audit has to cope with.
OWN_CASTS = {
    "a cast to 16 bits": lambda m, h, x: m.linear(h.bfloat16()),
    "a reentrant checkpoint": lambda m, h, x: checkpoint(m.linear, h, use_reentrant=True),
    "the input changed in place": _added_in_place,
}


def through_torchscript(m, h, x):
    return torch.jit.script(_scripted_sum)(h, m.linear(h))
