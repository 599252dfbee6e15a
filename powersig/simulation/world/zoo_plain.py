"""The zoo's models in plain PyTorch: language models, convolutional networks, denoisers and recommenders."""

# PyTorch is optional, so its classes have no types here.
# mypy: allow-subclassing-any

import math
from collections.abc import Iterable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from powersig.simulation.tracing.subjects import PATCH_SIDE, Subject, floats, integers, supervised
from powersig.simulation.world.bench import Rng, pick, size_in
from powersig.simulation.world.zoo import StackSizes, draw_stack

_TIME_WIDTH = 256
_LATENT_CHANNELS = 4
_PATCH_VALUES = 64
_DENSE_FEATURES = 13


class _Residual(nn.Sequential):
    def forward(self, x: Any) -> Any:
        return x + super().forward(x)


def _mlp(inputs: int, inner: int, outputs: int) -> Any:
    return nn.Sequential(nn.Linear(inputs, inner), nn.GELU(), nn.Linear(inner, outputs))


def _attend(parts: Iterable[Any], *, causal: bool = False) -> Any:
    """Fused attention of query, key and value, which have their tokens before their heads."""
    attended = functional.scaled_dot_product_attention(*(t.transpose(1, 2) for t in parts), is_causal=causal)
    return attended.transpose(1, 2).flatten(2)


def _cross_entropy(scores: Any) -> Any:
    return functional.cross_entropy(scores, integers(len(scores), *scores.shape[2:]))


def draw_handwritten(family: str, rng: Rng) -> Subject:
    """Language models as people write them for themselves, outside any library."""
    textbook = family == "textbook_lm"
    stack = draw_stack(rng, (256, 2560), 12 if family == "looped_moe" else 48)
    length = size_in(rng, 64, 1024 if textbook else 4096, step=32)
    vocabulary = pick(rng, 256, 10000, 10000, 32000, 50304)
    if textbook:
        return textbook_lm(stack, size_in(rng, 2.6 * stack.width, 4 * stack.width, step=64), vocabulary, length)
    experts = pick(rng, 4, 8) if family == "looped_moe" else 0
    norm, dropout = pick(rng, nn.LayerNorm, nn.RMSNorm), pick(rng, 0.0, 0.0, 0.1)
    blocks = []
    for _ in range(stack.layers):
        dense = nn.Sequential(*_mlp(stack.width, 4 * stack.width, stack.width), nn.Dropout(dropout))
        blocks.append((_FusedAttention(stack, dropout), _Experts(stack.width, experts) if experts else dense))
    model = _Decoder(vocabulary, stack.width, blocks, norm, positions=length)
    return supervised(model, length, lambda n: model(integers(n, length)), lambda y: _cross_entropy(y.flatten(0, 1)))


def textbook_lm(stack: StackSizes, inner: int, vocabulary: int, length: int) -> Subject:
    """A Llama-like model with every formula spelt out in elementary operators, as a course asks for."""
    blocks = [(_PlainAttention(stack, length), _Gated(stack.width, inner)) for _ in range(stack.layers)]
    model = _Decoder(vocabulary, stack.width, blocks, _PlainNorm, positions=0)

    def cross_entropy(logits: Any) -> Any:
        logits, targets = logits.flatten(0, 1), integers(len(logits) * length)
        shifted = logits - logits.max(-1, keepdim=True).values
        return (shifted.exp().sum(-1, keepdim=True).log() - shifted.gather(-1, targets[:, None])).mean()

    return supervised(model, length, lambda batch: model(integers(batch, length)), cross_entropy)


class _Decoder(nn.Module):
    """Such models keep no cache: they generate by running the whole text again, which is their inference pass."""

    def __init__(self, vocabulary: int, width: int, blocks: list[tuple[Any, Any]], norm: Any, positions: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(torch.empty(positions, width)) if positions else None
        self.blocks = nn.Sequential()
        for number, halves in enumerate(blocks):
            for name, half in zip(("attention", "feed_forward"), halves, strict=True):
                self.blocks.add_module(f"{name}{number}", _Residual(norm(width), half))
        self.norm = norm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens: Any) -> Any:
        x = self.embedding(tokens)
        return self.head(self.norm(self.blocks(x if self.positions is None else x + self.positions)))


class _FusedAttention(nn.Module):
    def __init__(self, stack: StackSizes, dropout: float) -> None:
        super().__init__()
        self.heads = stack.heads
        self.joint = nn.Linear(stack.width, 3 * stack.width)
        self.out = nn.Sequential(nn.Linear(stack.width, stack.width), nn.Dropout(dropout))

    def forward(self, x: Any) -> Any:
        return self.out(_attend((t.unflatten(-1, (self.heads, -1)) for t in self.joint(x).chunk(3, -1)), causal=True))


class _PlainNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.empty(width))

    def forward(self, x: Any) -> Any:
        return self.gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5))


class _PlainAttention(nn.Module):
    def __init__(self, stack: StackSizes, length: int) -> None:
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


def draw_convolutional(family: str, rng: Rng) -> Subject:
    """Convolutional networks that the transformers library lacks."""
    if family == "super_resolution":
        side = size_in(rng, 32, 256, step=16)
        model = _super_resolution(rng)
    elif family == "unet":
        side = size_in(rng, 64, 1024, step=32)
        model = _SegmentingUNet(pick(rng, 16, 32, 64), pick(rng, 3, 4, 5), pick(rng, 2, 21))
    else:
        side = pick(rng, 32, 224, size_in(rng, 32, 512, step=32))
        model = _vgg(rng, side) if family == "vgg" else _densenet(rng, side)

    def loss(y: Any) -> Any:
        return functional.l1_loss(y, floats(*y.shape)) if family == "super_resolution" else _cross_entropy(y)

    return supervised(model, (side // PATCH_SIDE) ** 2, lambda batch: model(floats(batch, 3, side, side)), loss)


def _unit(inputs: int, outputs: int, *, norm: bool = True) -> list[Any]:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=not norm)
    return [convolution, *([nn.BatchNorm2d(outputs)] if norm else []), nn.ReLU(inplace=True)]


def _vgg(rng: Rng, side: int) -> Any:
    base, norm, layers, width = pick(rng, 16, 32, 64, 64), rng.random() < 0.5, [], 3
    depths = pick(rng, (1, 1), (1, 1, 1), (1, 1, 2, 2, 2), (2, 2, 3, 3, 3), (2, 2, 4, 4, 4))
    for stage, depth in enumerate(depths):
        for _ in range(depth):
            layers += _unit(width, width := base << min(stage, 3), norm=norm)
        layers.append(nn.MaxPool2d(2))
    grid, hidden = min(side >> len(depths), 7), pick(rng, 8, 64) * base
    layers += [nn.AdaptiveAvgPool2d(grid), nn.Flatten()]
    for inputs in (width * grid**2, hidden):
        layers += [nn.Linear(inputs, hidden), nn.ReLU(inplace=True), nn.Dropout()]
    return nn.Sequential(*layers, nn.Linear(hidden, pick(rng, 10, 1000)))


class _Joined(nn.Sequential):
    def forward(self, x: Any) -> Any:
        return torch.cat([x, super().forward(x)], 1)


def _densenet(rng: Rng, side: int) -> Any:
    def unit(inputs: int, outputs: int, size: int) -> list[Any]:
        convolution = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False)
        return [nn.BatchNorm2d(inputs), nn.ReLU(inplace=True), convolution]

    growth = pick(rng, 12, 24, 32, 48)
    width = 2 * growth
    stem = [nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    layers = stem if side > 64 else _unit(3, width)
    for stage, depth in enumerate(pick(rng, (6, 6, 6), (16, 16, 16), (6, 12, 24, 16), (6, 12, 32, 32))):
        if stage:
            layers += [*unit(width, width := width // 2, 1), nn.AvgPool2d(2)]
        for _ in range(depth):
            layers.append(_Joined(*unit(width, 4 * growth, 1), *unit(4 * growth, growth, 3)))
            width += growth
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, pick(rng, 10, 1000)))


def _super_resolution(rng: Rng) -> Any:
    width, norm = pick(rng, 32, 64, 64, 128, 256), rng.random() < 0.3
    unit = partial(_unit, width, width, norm=norm)
    body = [_Residual(*unit(), *unit()[:-1]) for _ in range(size_in(rng, 4, 32))]
    layers = [nn.Conv2d(3, width, 3, padding=1), _Residual(*body)]
    for _ in range(pick(rng, 1, 2)):
        layers += [nn.Conv2d(width, 4 * width, 3, padding=1), nn.PixelShuffle(2)]
    return nn.Sequential(*layers, nn.Conv2d(width, 3, 3, padding=1))


class _SegmentingUNet(nn.Module):
    def __init__(self, base: int, levels: int, classes: int) -> None:
        super().__init__()
        widths = [base << level for level in range(levels)]
        rising = list(pairwise(reversed(widths)))
        self.down = nn.ModuleList(nn.Sequential(*_unit(a, b), *_unit(b, b)) for a, b in pairwise([3, *widths]))
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(a, b, 2, 2) for a, b in rising)
        self.up = nn.ModuleList(nn.Sequential(*_unit(a, b), *_unit(b, b)) for a, b in rising)
        self.head = nn.Conv2d(base, classes, 1)

    def forward(self, x: Any) -> Any:
        skips: list[Any] = []
        for stage in self.down:
            skips.append(stage(functional.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for enlarge, stage in zip(self.enlarge, self.up, strict=True):
            x = stage(torch.cat([skips.pop(), enlarge(x)], 1))
        return self.head(x)


def draw_diffusion(family: str, rng: Rng) -> Subject:
    """Inference is one step of sampling, and training predicts the noise that was added to a picture."""
    shape: tuple[int, ...]
    if family == "diffusion_unet":
        side = size_in(rng, 32, 128, step=8)
        base = pick(rng, 64, 128, 192, 320)
        widths = [base * times for times in pick(rng, (1, 2, 2), (1, 2, 4), (1, 2, 2, 2), (1, 2, 4, 4))]
        model = _DenoisingUNet(widths, pick(rng, 1, 2), plain_levels=pick(rng, 0, 1, 2), words=pick(rng, 0, 77))
        tokens, shape = side**2, (_LATENT_CHANNELS, side, side)
    else:
        joint = family == "mmdit"
        stack = draw_stack(rng, (768, 3072) if joint else (384, 2048), 28, largest=6e9)
        tokens = size_in(rng, 16 if joint else 8, 64, step=4) ** 2
        single = pick(rng, 0, 2 * stack.layers // 3) if joint else stack.layers
        model = _DiffusionTransformer(stack, single, words=pick(rng, 77, 256, 512) if joint else 0)
        shape = (tokens, _PATCH_VALUES)

    def step(batch: int) -> Any:
        noisy = floats(batch, *shape)
        return noisy - 0.1 * model(noisy, floats(batch, _TIME_WIDTH))

    def loss(batch: int) -> Any:
        noise = torch.randn_like(floats(batch, *shape))
        return functional.mse_loss(model(0.8 * floats(batch, *shape) + 0.6 * noise, floats(batch, _TIME_WIDTH)), noise)

    return Subject(model, tokens, step, loss)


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


class _TokenStream(nn.Module):
    """The weights that one kind of token has in a block. The time step shifts, scales and gates both halves."""

    def __init__(self, stack: StackSizes, *, normed: bool) -> None:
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


class _DiffusionTransformer(nn.Module):
    """Blocks in which picture and text have their own weights and attend together, then `single` shared blocks."""

    def __init__(self, stack: StackSizes, single: int, words: int) -> None:
        super().__init__()
        self.words, self.width = words, stack.width
        self.embedding, self.head = nn.Linear(_PATCH_VALUES, stack.width), nn.Linear(stack.width, _PATCH_VALUES)
        self.time = _mlp(_TIME_WIDTH, stack.width, stack.width)
        self.joint = nn.ModuleList(
            nn.ModuleList(_TokenStream(stack, normed=True) for _ in range(2)) for _ in range(stack.layers - single)
        )
        self.single = nn.ModuleList(_TokenStream(stack, normed=bool(words)) for _ in range(single))

    def forward(self, patches: Any, time: Any) -> Any:
        x, time, text = self.embedding(patches), self.time(time), floats(len(patches), self.words, self.width)
        tokens = x.shape[1]
        for of_picture, of_text in self.joint:
            picture_parts, picture_rest = of_picture.before(x, time)
            text_parts, text_rest = of_text.before(text, time)
            attended = _attend([torch.cat(pair, 1) for pair in zip(picture_parts, text_parts, strict=True)])
            x = of_picture.after(x, attended[:, :tokens], picture_rest)
            text = of_text.after(text, attended[:, tokens:], text_rest)
        if self.words:
            x = torch.cat([x, text], 1)
        for stream in self.single:
            parts, rest = stream.before(x, time)
            x = stream.after(x, _attend(parts), rest)
        return self.head(x[:, :tokens])


class _UNetStage(nn.Module):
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


class _DenoisingUNet(nn.Module):
    def __init__(self, widths: list[int], depth: int, plain_levels: int, words: int) -> None:
        super().__init__()
        self.depth = depth
        self.time = _mlp(_TIME_WIDTH, 4 * _TIME_WIDTH, _TIME_WIDTH)
        self.stem = nn.Conv2d(_LATENT_CHANNELS, widths[0], 3, padding=1)
        self.head = nn.Conv2d(widths[0], _LATENT_CHANNELS, 3, padding=1)
        self.down, self.up, width = nn.ModuleList(), nn.ModuleList(), widths[0]
        stages = [(own, level >= plain_levels) for level, own in enumerate(widths) for _ in range(depth)]
        for own, attends in stages:
            self.down.append(_UNetStage(width, width := own, attends=attends, words=words))
        self.middle = _UNetStage(width, width, attends=True, words=words)
        for own, attends in reversed(stages):
            self.up.append(_UNetStage(width + own, width := own, attends=attends, words=words))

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


def draw_tabular(family: str, rng: Rng) -> Subject:
    """Recommenders, and the multilayer perceptron. An item is one example, so their batches run to thousands."""
    widest, deepest = (8192, 16) if family == "mlp" else (2048, 6)
    hidden = [size_in(rng, 128, widest, step=64)] * size_in(rng, 2, deepest)
    if family == "mlp":
        inputs = size_in(rng, 16, 4096)
        layers = _perceptron([inputs, *hidden], norm=rng.random() < 0.3, dropout=pick(rng, 0.0, 0.2))
        mlp = nn.Sequential(layers, nn.Linear(hidden[-1], pick(rng, 2, 10, 1000)))
        return supervised(mlp, 1, lambda batch: mlp(floats(batch, inputs)), _cross_entropy)
    model: Any = {"dlrm": _Dlrm, "dcn": _CrossNetwork, "two_tower": _TwoTowers}[family](rng, hidden)
    return supervised(model, 1, model, lambda y: functional.binary_cross_entropy_with_logits(y, floats(*y.shape)))


def _perceptron(widths: list[int], *, norm: bool = False, dropout: float = 0.0) -> Any:
    layers = []
    for inputs, outputs in pairwise(widths):
        norms = [nn.BatchNorm1d(outputs)] if norm else []
        layers += [nn.Linear(inputs, outputs), *norms, nn.ReLU(), nn.Dropout(dropout)]
    return nn.Sequential(*layers)


class _Lookup(torch.autograd.Function):
    """Sums of rows, which the backward pass updates in place as FBGEMM does: no optimizer sweeps such a table."""

    @staticmethod
    def forward(context: Any, table: Any, rows: Any) -> Any:
        context.state = table.detach(), rows
        return functional.embedding_bag(rows, table.detach(), mode="sum")

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        table, rows = context.state
        table.index_add_(0, rows.flatten().sort().values, floats(rows.numel(), table.shape[1]))
        return None, None


class _EmbeddingTables(nn.Module):
    """A vector for each categorical feature: from one kernel for all of them, or from one each."""

    def __init__(self, rng: Rng) -> None:
        super().__init__()
        self.count, self.width, self.bag = size_in(rng, 4, 64), pick(rng, 16, 32, 64, 128), size_in(rng, 1, 64)
        kernels, rows = pick(rng, 1, self.count), self.count * size_in(rng, 1e4, 2e6)
        self.tables = nn.ParameterList(torch.empty(rows // kernels, self.width) for _ in range(kernels))

    def forward(self, batch: int) -> Any:
        features = self.count // len(self.tables)
        found = [_Lookup.apply(table, integers(batch * features, self.bag)) for table in self.tables]
        return torch.cat([vectors.view(batch, features, -1) for vectors in found], 1)


class _Dlrm(nn.Module):
    def __init__(self, rng: Rng, hidden: list[int]) -> None:
        super().__init__()
        self.tables = _EmbeddingTables(rng)
        self.pairs = self.tables.count * (self.tables.count + 1) // 2
        self.bottom = _perceptron([_DENSE_FEATURES, 512, 256, self.tables.width])
        self.top = nn.Sequential(_perceptron([self.pairs + self.tables.width, *hidden]), nn.Linear(hidden[-1], 1))

    def forward(self, batch: int) -> Any:
        dense = self.bottom(floats(batch, _DENSE_FEATURES))
        vectors = torch.cat([dense[:, None], self.tables(batch)], 1)
        products = (vectors @ vectors.mT)[:, integers(self.pairs), integers(self.pairs)]
        return self.top(torch.cat([dense, products], 1))


class _CrossNetwork(nn.Module):
    def __init__(self, rng: Rng, hidden: list[int]) -> None:
        super().__init__()
        self.tables = _EmbeddingTables(rng)
        width, rank = self.tables.count * self.tables.width, pick(rng, 64, 256, 512)
        self.crosses = nn.ModuleList(
            nn.Sequential(nn.Linear(width, rank, bias=False), nn.Linear(rank, width)) for _ in range(size_in(rng, 2, 6))
        )
        self.top = nn.Sequential(_perceptron([width, *hidden], norm=rng.random() < 0.5), nn.Linear(hidden[-1], 1))

    def forward(self, batch: int) -> Any:
        x = first = self.tables(batch).flatten(1)
        for cross in self.crosses:
            x = first * cross(x) + x
        return self.top(x)


class _TwoTowers(nn.Module):
    def __init__(self, rng: Rng, hidden: list[int]) -> None:
        super().__init__()
        self.towers = nn.ModuleList()
        for tables in (_EmbeddingTables(rng), _EmbeddingTables(rng)):
            layers = _perceptron([tables.count * tables.width, *hidden])
            self.towers.append(nn.Sequential(tables, nn.Flatten(), layers, nn.Linear(hidden[-1], 128)))

    def forward(self, batch: int) -> Any:
        user, item = (functional.normalize(tower(batch)) for tower in self.towers)
        return (user * item).sum(-1, keepdim=True)
