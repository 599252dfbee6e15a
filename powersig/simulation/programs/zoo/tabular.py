"""Recommenders, and the plain multilayer perceptron. An item is one example, so their batches run to thousands."""

# PyTorch is optional, so its classes have no types here.
# mypy: allow-subclassing-any

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from powersig.simulation.programs.tracer import Subject, floats, integers
from powersig.simulation.programs.zoo.sizes import between, pick

_DENSE_FEATURES = 13


def draw(family: str, rng: np.random.Generator) -> Subject:
    hidden = [between(rng, 128, 8192 if family == "mlp" else 2048, step=64)] * between(
        rng, 2, 16 if family == "mlp" else 6
    )
    if family == "mlp":
        inputs = between(rng, 16, 4096)
        layers = _mlp([inputs, *hidden], norm=rng.random() < 0.3, dropout=pick(rng, 0.0, 0.2))
        mlp = nn.Sequential(layers, nn.Linear(hidden[-1], pick(rng, 2, 10, 1000)))
        return Subject(
            mlp,
            1,
            lambda batch: mlp(floats(batch, inputs)),
            lambda batch: functional.cross_entropy(mlp(floats(batch, inputs)), integers(batch)),
        )
    model: Any = {"dlrm": _Dlrm, "dcn": _CrossNetwork, "two_tower": _TwoTowers}[family](rng, hidden)
    return Subject(
        model, 1, model, lambda batch: functional.binary_cross_entropy_with_logits(model(batch), floats(batch, 1))
    )


def _mlp(widths: list[int], *, norm: bool = False, dropout: float = 0.0) -> Any:
    layers = []
    for inputs, outputs in pairwise(widths):
        layers += [
            nn.Linear(inputs, outputs),
            *([nn.BatchNorm1d(outputs)] if norm else []),
            nn.ReLU(),
            nn.Dropout(dropout),
        ]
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


class _Tables(nn.Module):
    """A vector for each categorical feature: from one kernel for all of them, or from one each."""

    def __init__(self, rng: np.random.Generator) -> None:
        super().__init__()
        self.count, self.width, self.bag = between(rng, 4, 64), pick(rng, 16, 32, 64, 128), between(rng, 1, 64)
        kernels, rows = pick(rng, 1, self.count), self.count * between(rng, 1e4, 2e6)
        self.tables = nn.ParameterList(torch.empty(rows // kernels, self.width) for _ in range(kernels))

    def forward(self, batch: int) -> Any:
        features = self.count // len(self.tables)
        found = [_Lookup.apply(table, integers(batch * features, self.bag)) for table in self.tables]
        return torch.cat([vectors.view(batch, features, -1) for vectors in found], 1)


class _Dlrm(nn.Module):
    def __init__(self, rng: np.random.Generator, hidden: list[int]) -> None:
        super().__init__()
        self.tables = _Tables(rng)
        self.pairs = self.tables.count * (self.tables.count + 1) // 2
        self.bottom = _mlp([_DENSE_FEATURES, 512, 256, self.tables.width])
        self.top = nn.Sequential(_mlp([self.pairs + self.tables.width, *hidden]), nn.Linear(hidden[-1], 1))

    def forward(self, batch: int) -> Any:
        dense = self.bottom(floats(batch, _DENSE_FEATURES))
        vectors = torch.cat([dense[:, None], self.tables(batch)], 1)
        products = (vectors @ vectors.mT)[:, integers(self.pairs), integers(self.pairs)]
        return self.top(torch.cat([dense, products], 1))


class _CrossNetwork(nn.Module):
    def __init__(self, rng: np.random.Generator, hidden: list[int]) -> None:
        super().__init__()
        self.tables = _Tables(rng)
        width, rank = self.tables.count * self.tables.width, pick(rng, 64, 256, 512)
        self.crosses = nn.ModuleList(
            nn.Sequential(nn.Linear(width, rank, bias=False), nn.Linear(rank, width)) for _ in range(between(rng, 2, 6))
        )
        self.top = nn.Sequential(_mlp([width, *hidden], norm=rng.random() < 0.5), nn.Linear(hidden[-1], 1))

    def forward(self, batch: int) -> Any:
        x = first = self.tables(batch).flatten(1)
        for cross in self.crosses:
            x = first * cross(x) + x
        return self.top(x)


class _TwoTowers(nn.Module):
    def __init__(self, rng: np.random.Generator, hidden: list[int]) -> None:
        super().__init__()
        self.towers = nn.ModuleList(
            nn.Sequential(
                tables, nn.Flatten(), _mlp([tables.count * tables.width, *hidden]), nn.Linear(hidden[-1], 128)
            )
            for tables in (_Tables(rng), _Tables(rng))
        )

    def forward(self, batch: int) -> Any:
        user, item = (functional.normalize(tower(batch)) for tower in self.towers)
        return (user * item).sum(-1, keepdim=True)
