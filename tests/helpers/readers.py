"""Ways to read a norm's output. Each takes the model, the output `h` and the norm's input `x`."""

import contextlib
import linecache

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


_ALSO_IN_TEXT = contextlib, F


def written(*lines):
    """A reader whose source can be read, as that of a notebook's cell can. The last line is its result."""
    text = "def read(m, h, x):\n" + "".join(f"    {line}\n" for line in (*lines[:-1], f"return {lines[-1]}"))
    name, variables = f"<reader {hash(text)}>", {}
    linecache.cache[name] = len(text), None, text.splitlines(True), name
    exec(compile(text, name, "exec"), globals(), variables)
    return variables["read"]


def _through(layer, *args, **kwargs):
    if "old_name" in kwargs:
        kwargs["new_name"] = kwargs.pop("old_name")
    try:
        return layer(*args, **kwargs)
    finally:
        assert len(args) < 2


# Each is named as `summary` names it, but for what follows a colon.
NEED_FP32 = {
    "the caller": written("h"),
    "the caller: in one branch": written("h if x.dim() > 1 else m.linear(h)"),
    "the caller: after a view": written("m.linear(h)", "h.flatten(1).contiguous()"),
    "add": written("h + m.linear(h)"),
    "add: in a handler": written("try: 1 / 0; h = m.linear(h)", "except ZeroDivisionError: x = x + h", "x"),
    "code in another `with`: that swallows an error": written(
        "with contextlib.suppress(Exception): h = m.linear(h, 1)", "h + 1"
    ),
    "add: on the next trip": written("a = b = x", "for _ in range(3): x = x + a; a = b; b = h", "x"),
    "add: in place": written("h += 1", "m.linear(h)"),
    "code in another `with`": _without_autocast,
    "masked_scatter": written("torch.zeros(h.shape, device=DEVICE).masked_scatter(x > -99, h)"),
    "code that keeps it": _assigned,
    "code that keeps it: in an attribute": written("m.kept = h", "m.linear(m.kept) + m.kept"),
    "append": written("kept = []", "kept.append(h)", "m.linear(h) + kept[0]"),
    "fft_fft": written("torch.fft.fft(h).real + m.linear(h)"),
    "detach": written("m.linear(h) * float(h.detach().cpu().numpy().std())"),
    "apply": written("_Replay.apply(m.linear, h)"),
    "square": written("m.linear(h) + h.square()"),
    "dtype": written("m.linear(h) + torch.linspace(0, 1, 16, device=DEVICE).to(h.dtype)"),
    "type_as": written("m.linear(h) + torch.linspace(0, 1, 16, device=DEVICE).type_as(h)"),
    "many readers: a cast is changed in place": _changed_after_a_cast,
    "many readers": written(" + ".join(["m.linear(h)"] * 5)),
    "a loop": written("for _ in range(9): x = x + m.linear(h)", "x"),
    "sum": written("m.linear(h) + F.pad(h.transpose(1, 2), (1, 1)).sum()"),
    "pad": written("m.linear(F.pad(h, (0, 0, 1, 1), value=0.3))"),
    "pad: of the edge": written("m.linear(F.pad(h, (0, 0, 40, 40), 'replicate'))"),
    "indexing": written("m.linear(h[[0, 1] * 256])"),
    "index_select": written("m.linear(h.index_select(0, torch.zeros(256, dtype=int, device=DEVICE)))"),
    "expand": written("m.linear(h.expand(256, -1, -1, -1))"),
    "interpolate": written(
        "m.linear(F.interpolate(h.unsqueeze(0), (4, 16), mode='bicubic', antialias=True))"
    ),
    "dropout": written("torch.manual_seed(0)", "m.linear(F.dropout(h, 0.5, m.training))"),
    "einsum": written("torch.einsum('btc,d->btd', h, m.linear.bias)"),
    "a nested function": written("later = lambda: h", "m.linear(h) + later()"),
    "code that cannot be followed": written("sum([m.linear(h) for _ in range(9)])"),
    "code that sets linear": written("y = m.first(h)", "m.linear = m.linear", "y + m.linear(h)"),
    "train": written("m.train()", "m.linear(h)"),
    "layer: a function through a wrapper": written("_through(torch.nn.Tanh.forward, m, input=h)"),
    "<lambda>": lambda m, h, x: m.linear(h),
}
ROUND = {
    "linear": written("m.linear(h)"),
    "three products": written(
        "m.linear(h) + h @ m.first.weight + torch.einsum('btc,dc->btd', h, m.linear.weight)"
    ),
    "three in each branch": written(
        "if x.dim() > 1: return m.linear(h) + m.first(h) + m.first(h)",
        "m.first(h) + m.linear(h) + m.linear(h)",
    ),
    "views and a convolution": written(
        "F.conv1d(h.view(h.shape).transpose(1, 2), m.linear.weight[..., None])"
    ),
    "a pad and a join": written("m.linear(torch.cat([F.pad(h, (0, 0, 1, 1)), x[:, :1], h.clone()], 1))"),
    "pieces": written("a, b = h.chunk(2, 1)", "a @ m.linear.weight + b @ m.first.weight"),
    "a cast": written("y = x.tanh()", "h.to(torch.bfloat16) * y"),
    "widened first": written("m.linear(h.float().contiguous())"),
    "attention": written("h = h.unsqueeze(0)", "F.scaled_dot_product_attention(h, h, h)"),
    "torch's attention layer": written("m.attention(h, h, h)[0]"),
    "dropout that is off": written("m.linear(F.dropout(F.dropout(h, 0.0), 0.5, training=False))"),
    "questions": written("assert h is not None and len(h) == h.shape[0]", "m.linear(h).to(h.device)"),
    "a keyword through a wrapper": written("layer = m.linear", "_through(layer, input=h)"),
    "the input changed in place": _added_in_place,
}
# Models that an audit has to cope with.
OWN_CASTS = {
    "a cast to 16 bits": lambda m, h, x: m.linear(h.bfloat16()),
    "a reentrant checkpoint": lambda m, h, x: checkpoint(m.linear, h, use_reentrant=True),
    "the input changed in place": _added_in_place,
}
