"""Language models as people write them for themselves, outside any library."""

# PyTorch is optional, so its classes have no types here.
# mypy: allow-subclassing-any

import math
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from powersig.simulation.programs.tracer import Subject, integers
from powersig.simulation.programs.zoo.sizes import Stack, between, draw_stack, pick


def draw(family: str, rng: np.random.Generator) -> Subject:
    textbook = family == "textbook_lm"
    stack = draw_stack(rng, (256, 2560), 12 if family == "looped_moe" else 48)
    length = between(rng, 64, 1024 if textbook else 4096, step=32)
    vocabulary = pick(rng, 256, 10000, 10000, 32000, 50304)
    if textbook:
        return textbook_lm(stack, between(rng, 2.6 * stack.width, 4 * stack.width, step=64), vocabulary, length)
    experts = pick(rng, 4, 8) if family == "looped_moe" else 0
    norm, dropout = pick(rng, nn.LayerNorm, nn.RMSNorm), pick(rng, 0.0, 0.0, 0.1)
    blocks = [
        _Block(
            stack.width,
            norm,
            _FusedAttention(stack, dropout),
            _Experts(stack.width, experts) if experts else _mlp(stack.width, dropout),
        )
        for _ in range(stack.layers)
    ]
    return _subject(_Model(vocabulary, stack.width, blocks, norm, length), length, functional.cross_entropy)


def textbook_lm(stack: Stack, inner: int, vocabulary: int, length: int) -> Subject:
    """A Llama-like model with every formula spelt out in elementary operators, as a course asks for."""
    blocks = [
        _Block(stack.width, _PlainNorm, _PlainAttention(stack, length), _Gated(stack.width, inner))
        for _ in range(stack.layers)
    ]
    return _subject(_Model(vocabulary, stack.width, blocks, _PlainNorm, 0), length, _plain_cross_entropy)


def _subject(model: Any, length: int, loss: Any) -> Subject:
    # Such models keep no cache: they generate by running the whole text again, which is their inference pass.
    def run(batch: int) -> Any:
        return model(integers(batch, length))

    return Subject(model, length, run, lambda batch: loss(run(batch).flatten(0, 1), integers(batch * length)))


def _plain_cross_entropy(logits: Any, targets: Any) -> Any:
    shifted = logits - logits.max(-1, keepdim=True).values
    return (shifted.exp().sum(-1, keepdim=True).log() - shifted.gather(-1, targets[:, None])).mean()


def _mlp(width: int, dropout: float) -> Any:
    return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.Dropout(dropout))


class _Model(nn.Module):
    def __init__(self, vocabulary: int, width: int, blocks: list[Any], norm: Any, positions: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(torch.empty(positions, width)) if positions else None
        self.blocks = nn.Sequential(*blocks)
        self.norm = norm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens: Any) -> Any:
        x = self.embedding(tokens)
        return self.head(self.norm(self.blocks(x if self.positions is None else x + self.positions)))


class _Block(nn.Module):
    def __init__(self, width: int, norm: Any, attention: Any, feed_forward: Any) -> None:
        super().__init__()
        self.first, self.attention, self.second, self.feed_forward = norm(width), attention, norm(width), feed_forward

    def forward(self, x: Any) -> Any:
        x = x + self.attention(self.first(x))
        return x + self.feed_forward(self.second(x))


class _FusedAttention(nn.Module):
    def __init__(self, stack: Stack, dropout: float) -> None:
        super().__init__()
        self.heads = stack.heads
        self.joint = nn.Linear(stack.width, 3 * stack.width)
        self.out = nn.Sequential(nn.Linear(stack.width, stack.width), nn.Dropout(dropout))

    def forward(self, x: Any) -> Any:
        parts = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in self.joint(x).chunk(3, -1))
        return self.out(functional.scaled_dot_product_attention(*parts, is_causal=True).transpose(1, 2).flatten(2))


class _PlainNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.empty(width))

    def forward(self, x: Any) -> Any:
        return self.gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5))


class _PlainAttention(nn.Module):
    def __init__(self, stack: Stack, length: int) -> None:
        super().__init__()
        self.heads = stack.heads
        self.query, self.key, self.value, self.out = (nn.Linear(stack.width, stack.width, bias=False) for _ in range(4))
        self.cos, self.sin = torch.empty(2, length, stack.width // stack.heads // 2)

    def _rotated(self, x: Any) -> Any:
        even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
        return torch.stack([self.cos * even - self.sin * odd, self.sin * even + self.cos * odd], -1).flatten(-2)

    def forward(self, x: Any) -> Any:
        q, k, v = (f(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for f in (self.query, self.key, self.value))
        order = torch.arange(x.shape[1], device=x.device)
        scores = self._rotated(q) @ self._rotated(k).mT / math.sqrt(q.shape[-1])
        scores = torch.where(order[:, None] >= order, scores, -math.inf)
        weights = (scores - scores.max(-1, keepdim=True).values).exp()
        return self.out((weights / weights.sum(-1, keepdim=True) @ v).transpose(1, 2).flatten(2))


class _Gated(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(width, inner, bias=False) for _ in range(2))
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, x: Any) -> Any:
        gate = self.gate(x)
        return self.down(gate * torch.sigmoid(gate) * self.up(x))


class _Experts(nn.Module):
    """Two experts to a token, one expert after another. Each gets an even share, since the router has no values."""

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, count, bias=False)
        self.experts = nn.ModuleList(_Gated(width, 2 * width) for _ in range(count))

    def forward(self, x: Any) -> Any:
        rows = x.flatten(0, 1)
        weights, chosen = self.router(rows).softmax(-1).topk(2)
        result = torch.zeros_like(rows)
        for expert, slots in zip(self.experts, chosen.flatten().argsort().chunk(len(self.experts)), strict=True):
            mine = slots // 2
            result.index_add_(0, mine, expert(rows[mine]) * weights.flatten()[slots, None])
        return result.view_as(x)
