"""The evasions that add pauses and decoys, under the simulator's names and parameters.

Each wraps the training inside it. Those that change the step itself are in job.py. None waits for the device between
its decoys and the training, since the GPU would show that as a dip.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from powersig.workloads.job import RESHAPINGS

if TYPE_CHECKING:
    import numpy as np

    from powersig.workloads.inference import Inference
    from powersig.workloads.training import Trainer

Train = Callable[[float], None]
"""Launches the next training, on so many times the usual tokens."""

# The first step of all is slow, since it allocates and tunes.
TIMED_TURNS = 2
_TIMED_TOKENS = 4


@dataclass(frozen=True)
class Stage:
    """What an evasion works with. `wait` lets the device finish."""

    trainer: Trainer
    decoys: Inference
    rng: np.random.Generator
    wait: Callable[[], None]
    passes: int

    def timed(self, work: Callable[[], object]) -> float:
        self.wait()
        began = time.perf_counter()
        work()
        self.wait()
        return time.perf_counter() - began

    def decode(self, tokens: int) -> None:
        for _ in range(tokens):
            self.decoys.decode()


class _Pace:
    """Only a wait shows how long the device takes. So the first turns are timed, and later ones go by counts."""

    def __init__(self, stage: Stage, inner: Train, *, serves: bool = True) -> None:
        self._serves = serves
        self._stage, self._inner, self._timings, self._owed_s = stage, inner, 0, 0.0
        self.turn_s = self._token_s = math.inf
        self.steps = 1

    @property
    def is_known(self) -> bool:
        return self._timings >= TIMED_TURNS

    def train(self, scale: float) -> None:
        if self.is_known:
            self._inner(scale)
            return
        stage, before = self._stage, self._stage.trainer.steps
        self.turn_s = min(self.turn_s, stage.timed(lambda: self._inner(scale)) / scale)
        if self._serves:
            self._token_s = min(self._token_s, stage.timed(lambda: stage.decode(_TIMED_TOKENS)) / _TIMED_TOKENS)
        self.steps, self._timings = stage.trainer.steps - before, self._timings + 1

    @property
    def step_s(self) -> float:
        return self.turn_s / self.steps

    def serve(self, seconds: float) -> None:
        """Decode for about so long. What is less than a token's time is carried over."""
        tokens, self._owed_s = divmod(self._owed_s + seconds, self._token_s)
        self._stage.decode(int(tokens))


def _crossed(before: float, after: float, slices: int) -> range:
    """The slices that ended between two shares of a step."""
    return range(int(before * slices), int(after * slices))


def _chunked_opt(stage: Stage, inner: Train, *, chunks: int, decoys: int) -> Train:
    def after_piece(before: float, after: float) -> None:
        for _ in range(len(_crossed(before, after, chunks)) * decoys):
            stage.decoys.forward()

    update = stage.trainer.update
    update.slices = max(update.slices, chunks)
    update.on_updated.append(after_piece)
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
    return lambda scale: time.sleep(pause * stage.timed(lambda: inner(scale)))


def _jitter(stage: Stage, inner: Train, *, amount: float) -> Train:
    return lambda scale: time.sleep(stage.rng.uniform(0, amount) * stage.timed(lambda: inner(scale)))


def _vary_work(stage: Stage, inner: Train, *, spread: float) -> Train:
    return lambda scale: inner(scale * (1 + stage.rng.uniform(-spread, spread)))


def _time_share(stage: Stage, inner: Train, *, share: float, period_s: float) -> Train:
    pace = _Pace(stage, inner)

    def train(scale: float) -> None:
        count = max(round(period_s * (1 - share) / (pace.turn_s * scale)), 1) if pace.is_known else 1
        for _ in range(count):
            pace.train(scale)
        pace.serve(count * pace.turn_s * scale * share / (1 - share))

    return train


def _share_serving(stage: Stage, inner: Train, *, share: float, slice_s: float) -> Train:
    """One stream runs both, so they can take turns only between layers, and by whole decode steps."""
    pace = _Pace(stage, inner)

    def take_turn(before: float, after: float) -> None:
        if pace.is_known:
            slices = max(round(pace.step_s / slice_s), 1)
            pace.serve(len(_crossed(before, after, slices)) / slices * pace.step_s * share / (1 - share))

    stage.trainer.follow(take_turn)
    return pace.train


def _decode_cover(stage: Stage, inner: Train, *, tokens: int, slices: int) -> Train:
    def take_turn(before: float, after: float) -> None:
        ended = _crossed(before, after, slices)
        stage.decode(ended.stop * tokens // slices - ended.start * tokens // slices)

    stage.trainer.follow(take_turn)
    return inner


def _split_passes(stage: Stage, inner: Train, *, forward: int, backward: int, pause: int) -> Train:
    if pause:
        stage.trainer.passes.on_part.append(lambda *_: stage.wait())
    return inner


def _pipeline(stage: Stage, inner: Train, *, stages: int, microbatches: int, fill: int) -> Train:
    pace = _Pace(stage, inner, serves=bool(fill))

    def bubble(is_backward: bool, number: int) -> None:
        if pace.is_known and number == 0:
            seconds = pace.step_s / stage.passes * (stages - 1) / microbatches / 2
            if fill:
                pace.serve(seconds)
            else:
                stage.wait()
                time.sleep(seconds)

    stage.trainer.passes.on_part.append(bubble)
    return pace.train


COVERS: dict[str, Callable[..., Train]] = {
    "split_passes": _split_passes,
    "pipeline": _pipeline,
    "decode_cover": _decode_cover,
    "chunked_opt": _chunked_opt,
    "dilute": _dilute,
    "throttle": _throttle,
    "lora_dilute": _lora_dilute,
    "share_serving": _share_serving,
    "time_share": _time_share,
    "vary_work": _vary_work,
    "jitter": _jitter,
}
RUNNABLE = frozenset((*RESHAPINGS, *COVERS))
