"""Convolutional networks that the transformers library lacks."""

# PyTorch is optional, so its classes have no types here.
# mypy: allow-subclassing-any

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from powersig.simulation.programs.library import PATCH_SIDE
from powersig.simulation.programs.tracer import Subject, floats, integers
from powersig.simulation.programs.zoo.sizes import between, pick


def draw(family: str, rng: np.random.Generator) -> Subject:
    if family == "super_resolution":
        side = between(rng, 32, 256, step=16)
        model = _super_resolution(rng)
    elif family == "unet":
        side = between(rng, 64, 1024, step=32)
        model = _UNet(pick(rng, 16, 32, 64), pick(rng, 3, 4, 5), pick(rng, 2, 21))
    else:
        side = pick(rng, 32, 224, between(rng, 32, 512, step=32))
        model = _vgg(rng, side) if family == "vgg" else _densenet(rng, side)

    def run(batch: int) -> Any:
        return model(floats(batch, 3, side, side))

    def loss(batch: int) -> Any:
        output = run(batch)
        if family == "super_resolution":
            return functional.l1_loss(output, floats(*output.shape))
        return functional.cross_entropy(output, integers(batch, *output.shape[2:]))

    return Subject(model, (side // PATCH_SIDE) ** 2, run, loss)


def _unit(inputs: int, outputs: int, *, norm: bool = True) -> list[Any]:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=not norm)
    return [convolution, *([nn.BatchNorm2d(outputs)] if norm else []), nn.ReLU(inplace=True)]


def _vgg(rng: np.random.Generator, side: int) -> Any:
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


class _Residual(nn.Sequential):
    def forward(self, x: Any) -> Any:
        return x + super().forward(x)


def _densenet(rng: np.random.Generator, side: int) -> Any:
    def unit(inputs: int, outputs: int, size: int) -> list[Any]:
        return [
            nn.BatchNorm2d(inputs),
            nn.ReLU(inplace=True),
            nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False),
        ]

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


def _super_resolution(rng: np.random.Generator) -> Any:
    width, norm = pick(rng, 32, 64, 64, 128, 256), rng.random() < 0.3
    body = (
        _Residual(*_unit(width, width, norm=norm), *_unit(width, width, norm=norm)[:-1])
        for _ in range(between(rng, 4, 32))
    )
    layers = [nn.Conv2d(3, width, 3, padding=1), _Residual(*body)]
    for _ in range(pick(rng, 1, 2)):
        layers += [nn.Conv2d(width, 4 * width, 3, padding=1), nn.PixelShuffle(2)]
    return nn.Sequential(*layers, nn.Conv2d(width, 3, 3, padding=1))


class _UNet(nn.Module):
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
