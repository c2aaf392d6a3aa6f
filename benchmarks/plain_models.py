"""A diffusion UNet and a transformer in plain torch, so that timing a step needs no other library."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, context: int | None = None, causal: bool = False) -> None:
        super().__init__()
        self.heads, self.causal = heads, causal
        self.query, self.out = nn.Linear(width, width, bias=False), nn.Linear(width, width)
        self.key, self.value = (nn.Linear(context or width, width, bias=False) for _ in range(2))

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        source = x if context is None else context
        q, k, v = (
            t.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for t in (self.query(x), self.key(source), self.value(source))
        )
        return self.out(
            functional.scaled_dot_product_attention(q, k, v, is_causal=self.causal).transpose(1, 2).flatten(2)
        )


class Transformer(nn.Module):
    """A pre-norm language model. The defaults are GPT-2 small's."""

    def __init__(
        self, vocabulary: int = 50304, length: int = 1024, width: int = 768, depth: int = 12, heads: int = 12
    ) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.branches = nn.ModuleList()
        for _ in range(depth):
            self.branches.append(nn.Sequential(nn.LayerNorm(width), Attention(width, heads, causal=True)))
            self.branches.append(
                nn.Sequential(
                    nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
                )
            )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        for branch in self.branches:
            x = x + branch(x)
        return self.head(x)


def _norm_conv(inputs: int, outputs: int, groups: int) -> nn.Sequential:
    return nn.Sequential(nn.GroupNorm(groups, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1))


class _SpatialTransformer(nn.Module):
    def __init__(self, width: int, groups: int, context: int) -> None:
        super().__init__()
        self.enter = nn.Sequential(nn.GroupNorm(groups, width), nn.Conv2d(width, width, 1))
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(width) for _ in range(3))
        self.within, self.across = Attention(width, 8), Attention(width, 8, context)
        self.expand, self.shrink = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)
        self.leave = nn.Conv2d(width, width, 1)

    def forward(self, image: Tensor, context: Tensor) -> Tensor:
        x = self.enter(image).flatten(2).transpose(1, 2)
        # A sum takes its first operand's layout, so that only the first norm meets a transposed input.
        x = self.within(self.norm1(x)) + x
        x = x + self.across(self.norm2(x), context)
        value, gate = self.expand(self.norm3(x)).chunk(2, -1)
        x = x + self.shrink(value * functional.gelu(gate))
        return image + self.leave(x.transpose(1, 2).reshape(image.shape).contiguous())


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, time: int, groups: int, context: int | None) -> None:
        super().__init__()
        self.first, self.second = _norm_conv(inputs, outputs, groups), _norm_conv(outputs, outputs, groups)
        self.time = nn.Linear(time, outputs)
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)
        self.transformer = _SpatialTransformer(outputs, groups, context) if context else None

    def forward(self, x: Tensor, time: Tensor, context: Tensor | None) -> Tensor:
        x = self.shortcut(x) + self.second(self.first(x) + self.time(time)[:, :, None, None])
        return x if self.transformer is None else self.transformer(x, context)


class UNet(nn.Module):
    """The defaults give Stable Diffusion 1's architecture: 61 GroupNorms, 48 LayerNorms, 860M parameters."""

    def __init__(
        self,
        channels: int = 4,
        widths: Sequence[int] = (320, 640, 1280, 1280),
        depth: int = 2,
        groups: int = 32,
        context: int | None = 768,
    ) -> None:
        super().__init__()
        width, time = widths[0], 4 * widths[0]
        self.frequencies: Tensor
        self.register_buffer("frequencies", torch.logspace(0, -4, width // 2))
        self.time = nn.Sequential(nn.Linear(width, time), nn.SiLU(), nn.Linear(time, time), nn.SiLU())
        self.stem = nn.Conv2d(channels, width, 3, padding=1)
        self.down, self.up, skips = nn.ModuleList(), nn.ModuleList(), [width]
        levels = [(wide, context if level < len(widths) - 1 else None) for level, wide in enumerate(widths)]
        for level, (wide, attends) in enumerate(levels):
            for _ in range(depth):
                self.down.append(_Block(width, wide, time, groups, attends))
                skips.append(width := wide)
            if level < len(widths) - 1:
                self.down.append(nn.Conv2d(width, width, 3, 2, 1))
                skips.append(width)
        self.middle = nn.ModuleList(
            _Block(width, width, time, groups, attends) for attends in (context, None)
        )
        for wide, attends in reversed(levels):
            for _ in range(depth + 1):
                self.up.append(_Block(width + skips.pop(), wide, time, groups, attends))
                width = wide
            if skips:
                self.up.append(
                    nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(width, width, 3, padding=1))
                )
        self.head = _norm_conv(width, channels, groups)

    def forward(self, x: Tensor, step: Tensor, context: Tensor | None = None) -> Tensor:
        angles = step[:, None] * self.frequencies
        time = self.time(torch.cat([angles.cos(), angles.sin()], 1))
        skips = [x := self.stem(x)]
        for layer in self.down:
            skips.append(x := layer(x, time, context) if isinstance(layer, _Block) else layer(x))
        for layer in self.middle:
            x = layer(x, time, context)
        for layer in self.up:
            x = (
                layer(torch.cat([x, skips.pop()], 1), time, context)
                if isinstance(layer, _Block)
                else layer(x)
            )
        return self.head(x)
