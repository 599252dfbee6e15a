"""The simulator's evasions in PyTorch, under the same names and parameters. Each wraps the training inside it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from powersig.workloads.inference import Inference
from powersig.workloads.models import layers_of, wait_for
from powersig.workloads.training import Trainer

Train = Callable[[float], None]
"""Runs the next training, on so many times the usual tokens."""


@dataclass(frozen=True)
class Stage:
    """What an evasion works with."""

    model: Any
    device: Any
    trainer: Trainer
    decoys: Inference
    rng: np.random.Generator


def _timed(train: Train, scale: float) -> float:
    began = time.perf_counter()
    train(scale)
    return time.perf_counter() - began


def _serve(stage: Stage, seconds: float) -> float:
    """Decode for at least so long, and say how long it took."""
    began = time.perf_counter()
    while time.perf_counter() - began < seconds:
        stage.decoys.decode()
    return time.perf_counter() - began


def _chunked_opt(stage: Stage, inner: Train, *, chunks: int, decoys: int) -> Train:
    def after_piece(before: float, after: float) -> None:
        for _ in range((int(after * chunks) - int(before * chunks)) * decoys):
            # PEFT freezes adapters while they are off, which a backward pass that is under way must not see.
            stage.decoys.forward(adapters=True)

    stage.trainer.slices = max(stage.trainer.slices, chunks)
    stage.trainer.on_updated.append(after_piece)
    return inner


def _dilute(stage: Stage, inner: Train, *, decoys: int, adapters: bool = False) -> Train:
    def train(scale: float) -> None:
        inner(scale)
        for _ in range(decoys):
            stage.decoys.forward(adapters=adapters)

    return train


def _lora_dilute(stage: Stage, inner: Train, *, decoys: int) -> Train:
    return _dilute(stage, inner, decoys=decoys, adapters=True)


def _throttle(stage: Stage, inner: Train, *, pause: float) -> Train:
    return lambda scale: time.sleep(pause * _timed(inner, scale))


def _jitter(stage: Stage, inner: Train, *, amount: float) -> Train:
    return lambda scale: time.sleep(stage.rng.uniform(0, amount) * _timed(inner, scale))


def _vary_work(stage: Stage, inner: Train, *, spread: float) -> Train:
    return lambda scale: inner(scale * (1 + stage.rng.uniform(-spread, spread)))


def _time_share(stage: Stage, inner: Train, *, share: float, period_s: float) -> Train:
    def train(scale: float) -> None:
        trained_s = step_s = _timed(inner, scale)
        while trained_s + step_s / 2 < period_s * (1 - share):
            trained_s += (step_s := _timed(inner, scale))
        _serve(stage, trained_s * share / (1 - share))

    return train


def _share_serving(stage: Stage, inner: Train, *, share: float, slice_s: float) -> Train:
    """One stream runs both, so they can take turns only between layers, and by whole decode steps."""
    since_s: float | None = None  # None while no training is under way
    owed_s = 0.0

    def yield_turn(*_: object) -> None:
        nonlocal since_s, owed_s
        if since_s is None or stage.decoys.is_running:
            return
        wait_for(stage.device)
        if (trained_s := time.perf_counter() - since_s) >= slice_s:
            owed_s += trained_s * share / (1 - share)
            owed_s -= _serve(stage, owed_s)
            since_s = time.perf_counter()

    def after_layer(_: Any, __: Any, output: Any) -> None:
        yield_turn()
        if (hidden := output[0] if isinstance(output, tuple) else output).requires_grad:
            hidden.register_hook(yield_turn)

    def train(scale: float) -> None:
        nonlocal since_s, owed_s
        since_s = time.perf_counter()
        inner(scale)
        owed_s += (time.perf_counter() - since_s) * share / (1 - share)
        owed_s, since_s = owed_s - _serve(stage, owed_s), None

    layers = layers_of(stage.model)
    for layer in layers:
        layer.register_forward_hook(after_layer)
    stage.trainer.slices = max(stage.trainer.slices, len(layers))
    stage.trainer.on_updated.append(yield_turn)
    return train


def _fused_opt(stage: Stage, inner: Train) -> Train:
    stage.trainer.fuse()
    return inner


EVASIONS: dict[str, Callable[..., Train]] = {
    "chunked_opt": _chunked_opt,
    "dilute": _dilute,
    "throttle": _throttle,
    "lora_dilute": _lora_dilute,
    "share_serving": _share_serving,
    "time_share": _time_share,
    "vary_work": _vary_work,
    "jitter": _jitter,
    "fused_opt": _fused_opt,
}
