"""Denoisers. Inference is one step of sampling, and training predicts the noise that was added to a picture."""

# PyTorch is optional, so its classes have no types here.
# mypy: allow-subclassing-any

from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from powersig.simulation.programs.tracer import Subject, floats
from powersig.simulation.programs.zoo.sizes import Stack, between, draw_stack, pick

_TIME_WIDTH = 256
_LATENT_CHANNELS = 4
_PATCH_VALUES = 64


def draw(family: str, rng: np.random.Generator) -> Subject:
    shape: tuple[int, ...]
    if family == "diffusion_unet":
        side = between(rng, 32, 128, step=8)
        base = pick(rng, 64, 128, 192, 320)
        widths = [base * times for times in pick(rng, (1, 2, 2), (1, 2, 4), (1, 2, 2, 2), (1, 2, 4, 4))]
        model = _UNet(widths, pick(rng, 1, 2), plain_levels=pick(rng, 0, 1, 2), words=pick(rng, 0, 77))
        tokens, shape = side**2, (_LATENT_CHANNELS, side, side)
    else:
        joint = family == "mmdit"
        stack = draw_stack(rng, (768, 3072) if joint else (384, 2048), 28, largest=6e9)
        tokens = between(rng, 16 if joint else 8, 64, step=4) ** 2
        single = pick(rng, 0, 2 * stack.layers // 3) if joint else stack.layers
        model = _Transformer(stack, single, words=pick(rng, 77, 256, 512) if joint else 0)
        shape = (tokens, _PATCH_VALUES)

    def step(batch: int) -> Any:
        noisy = floats(batch, *shape)
        return noisy - 0.1 * model(noisy, floats(batch, _TIME_WIDTH))

    def loss(batch: int) -> Any:
        noise = torch.randn_like(floats(batch, *shape))
        return functional.mse_loss(model(0.8 * floats(batch, *shape) + 0.6 * noise, floats(batch, _TIME_WIDTH)), noise)

    return Subject(model, tokens, step, loss)


def _mlp(inputs: int, inner: int, outputs: int) -> Any:
    return nn.Sequential(nn.Linear(inputs, inner), nn.GELU(), nn.Linear(inner, outputs))


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int, *, normed: bool = False) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.norm = nn.RMSNorm(width // heads) if normed else nn.Identity()

    def project(self, x: Any, source: Any) -> list[Any]:
        q, k, v = (t.unflatten(-1, (self.heads, -1)) for t in (self.query(x), self.key(source), self.value(source)))
        return [self.norm(q), self.norm(k), v]

    def forward(self, x: Any, source: Any) -> Any:
        return self.out(_attend(self.project(x, source)))


def _attend(parts: list[Any]) -> Any:
    return functional.scaled_dot_product_attention(*(t.transpose(1, 2) for t in parts)).transpose(1, 2).flatten(2)


class _Stream(nn.Module):
    """The weights that one kind of token has in a block. The time step shifts, scales and gates both halves."""

    def __init__(self, stack: Stack, *, normed: bool) -> None:
        super().__init__()
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(stack.width, 6 * stack.width))
        self.norm = nn.LayerNorm(stack.width, elementwise_affine=False)
        self.attention = _Attention(stack.width, stack.heads, normed=normed)
        self.mlp = _mlp(stack.width, 4 * stack.width, stack.width)

    def before(self, x: Any, time: Any) -> tuple[list[Any], list[Any]]:
        shift, scale, *rest = self.modulation(time)[:, None].chunk(6, -1)
        x = self.norm(x) * (1 + scale) + shift
        return self.attention.project(x, x), rest

    def after(self, x: Any, attended: Any, rest: list[Any]) -> Any:
        first_gate, shift, scale, second_gate = rest
        x = x + first_gate * self.attention.out(attended)
        return x + second_gate * self.mlp(self.norm(x) * (1 + scale) + shift)


class _Transformer(nn.Module):
    """Blocks in which picture and text have their own weights and attend together, then `single` shared blocks."""

    def __init__(self, stack: Stack, single: int, words: int) -> None:
        super().__init__()
        self.words, self.width = words, stack.width
        self.embedding, self.head = nn.Linear(_PATCH_VALUES, stack.width), nn.Linear(stack.width, _PATCH_VALUES)
        self.time = _mlp(_TIME_WIDTH, stack.width, stack.width)
        self.joint = nn.ModuleList(
            nn.ModuleList(_Stream(stack, normed=True) for _ in range(2)) for _ in range(stack.layers - single)
        )
        self.single = nn.ModuleList(_Stream(stack, normed=bool(words)) for _ in range(single))

    def forward(self, patches: Any, time: Any) -> Any:
        x, time, text = self.embedding(patches), self.time(time), floats(len(patches), self.words, self.width)
        tokens = x.shape[1]
        for of_picture, of_text in self.joint:
            (picture_parts, picture_rest), (text_parts, text_rest) = (
                of_picture.before(x, time),
                of_text.before(text, time),
            )
            attended = _attend([torch.cat(pair, 1) for pair in zip(picture_parts, text_parts, strict=True)])
            x = of_picture.after(x, attended[:, :tokens], picture_rest)
            text = of_text.after(text, attended[:, tokens:], text_rest)
        if self.words:
            x = torch.cat([x, text], 1)
        for stream in self.single:
            parts, rest = stream.before(x, time)
            x = stream.after(x, _attend(parts), rest)
        return self.head(x[:, :tokens])


class _Stage(nn.Module):
    """A residual block, and perhaps attention over the pixels and then over a prompt."""

    def __init__(self, inputs: int, width: int, *, attends: bool, words: int) -> None:
        super().__init__()
        self.words = words
        self.first, self.second = (
            nn.Sequential(nn.GroupNorm(32, size), nn.SiLU(), nn.Conv2d(size, width, 3, padding=1))
            for size in (inputs, width)
        )
        self.time = nn.Sequential(nn.SiLU(), nn.Linear(_TIME_WIDTH, width))
        self.skip = nn.Identity() if inputs == width else nn.Conv2d(inputs, width, 1)
        self.norm: Any = nn.LayerNorm(width) if attends else None
        self.attention = _Attention(width, width // 64) if attends else None
        self.cross_attention: Any = _Attention(width, width // 64) if attends and words else None
        self.mlp: Any = _mlp(width, 4 * width, width) if attends and words else None

    def forward(self, x: Any, time: Any) -> Any:
        x = self.skip(x) + self.second(self.first(x) + self.time(time)[:, :, None, None])
        if self.attention is None:
            return x
        pixels = x.flatten(2).mT
        normed = self.norm(pixels)
        pixels = self.attention(normed, normed) + pixels
        if self.words:
            pixels = pixels + self.cross_attention(self.norm(pixels), floats(len(x), self.words, x.shape[1]))
            pixels = pixels + self.mlp(self.norm(pixels))
        return pixels.mT.reshape(x.shape).contiguous()


class _UNet(nn.Module):
    def __init__(self, widths: list[int], depth: int, plain_levels: int, words: int) -> None:
        super().__init__()
        self.depth = depth
        self.time = _mlp(_TIME_WIDTH, 4 * _TIME_WIDTH, _TIME_WIDTH)
        self.stem = nn.Conv2d(_LATENT_CHANNELS, widths[0], 3, padding=1)
        self.head = nn.Conv2d(widths[0], _LATENT_CHANNELS, 3, padding=1)
        self.down, self.up, width = nn.ModuleList(), nn.ModuleList(), widths[0]
        levels = [level for level in range(len(widths)) for _ in range(depth)]
        for level in levels:
            self.down.append(_Stage(width, width := widths[level], attends=level >= plain_levels, words=words))
        self.middle = _Stage(width, width, attends=True, words=words)
        for level in reversed(levels):
            self.up.append(
                _Stage(width + widths[level], width := widths[level], attends=level >= plain_levels, words=words)
            )

    def forward(self, x: Any, time: Any) -> Any:
        x, time, skips = self.stem(x), self.time(time), []
        for index, stage in enumerate(self.down):
            x = stage(functional.avg_pool2d(x, 2) if index and index % self.depth == 0 else x, time)
            skips.append(x)
        x = self.middle(x, time)
        for stage, skip in zip(self.up, reversed(skips), strict=True):
            x = x if x.shape[-1] == skip.shape[-1] else functional.interpolate(x, scale_factor=2.0)
            x = stage(torch.cat([x, skip], 1), time)
        return self.head(x)
