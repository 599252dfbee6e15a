"""The PyTorch executor of evasions: a training step, and the places in it where one can step in."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from powersig.simulation.tracing.subjects import layers_of
from powersig.workloads.inference import Batches, Inference
from powersig.workloads.job import RealJob
from powersig.workloads.passes import proven_passes
from powersig.workloads.updates import Listener, update_for

# In the paper's llama8b, AdamW takes 0.232 s and a forward and backward pass 0.432 s.
_UPDATE_PASSES = 0.54
# Of the size that Malladi et al. give in "Fine-Tuning Language Models with Just Forward Passes".
_NUDGE, _FORWARD_ONLY_RATE = 1e-3, 0.01
Launcher = Callable[[float], None]
"""Launches the next training, on so many times the usual tokens."""
# The first step of all is slow, since it allocates and tunes.
TIMED_TURNS = 2
_TIMED_TOKENS = 4


class Trainer:
    """A step only launches kernels, and waits for none. `rewrite` turns each batch into the one to learn from."""

    def __init__(
        self, model: Any, batches: Batches, job: RealJob, learning_rate: float, rewrite: Callable[[Any], Any] | None
    ) -> None:
        plan = job.plan
        self._model, self._batches, self._rewrite = model.train(not plan.forward_only), batches, rewrite
        self._plan, self._learning_rate = plan, learning_rate
        self._parameters = [each for each in model.parameters() if each.requires_grad]
        self.passes = proven_passes(model, batches, job)
        self.passes.on_layer = self._after_layer
        self.update = update_for(job, [] if plan.forward_only else self._parameters, learning_rate)
        self.update.on_updated.append(lambda before, after: self._advance((after - before) * self._update_share))
        if plan.spreads_update:
            self.passes.watch_layers()
        is_apart = not (plan.spreads_update or plan.cpu_optimizer or plan.forward_only)
        if is_apart and plan.updates_in_backward:
            self.passes.on_gradient, is_apart = self.update.take, False
            self.passes.watch_gradients()
        is_large = len(self._parameters) == len(list(model.parameters()))
        self._update_share = _UPDATE_PASSES / (_UPDATE_PASSES + plan.passes) if is_apart and is_large else 0.0
        self._on_progress: list[Listener] = []
        self._passed = self._done = 0.0
        self._loss: Any = float("nan")
        self.steps = self.trained_tokens = 0

    @property
    def loss(self) -> float:
        """The last step's. Reading it waits for the device."""
        return float(self._loss)

    def follow(self, listener: Listener) -> None:
        """Have a listener hear, layer by layer, about what share of each step's time has gone."""
        self.passes.watch_layers()
        self.update.slices = max(self.update.slices, len(layers_of(self._model)))
        self._on_progress.append(listener)

    def step(self, scale: float = 1.0) -> None:
        """Train on `scale` times the usual tokens."""
        self._passed, self._done, self.steps = 0.0, 0.0, self.steps + 1
        if self._plan.forward_only:
            self._loss = self._step_forward_only([self._draw(scale) for _ in range(self._plan.passes)])
        else:
            self._loss = self.passes.run(lambda: self._draw(scale), self._plan.passes)
            self.update.end_step()
        self._advance(1.0, most=1.0)

    def finish(self) -> None:
        """Apply an update that would have run during the next step. No decoy goes with it."""
        self.update.on_updated.clear()
        self.update.finish()

    def _draw(self, scale: float) -> Any:
        batch = self._batches.draw(scale)
        self.trained_tokens += self._batches.count(batch)
        return self._rewrite(batch) if self._rewrite else batch

    def _after_layer(self, share: float) -> None:
        self._passed += share
        self.update.advance(self._passed)
        self._advance(share * (1 - self._update_share))

    def _advance(self, share: float, most: float = 1 - 1e-6) -> None:
        before, self._done = self._done, max(min(self._done + share, most), self._done)
        for listener in self._on_progress:
            listener(before, self._done)

    def _step_forward_only(self, batches: list[Any]) -> Any:
        """Descend along one random direction, by the slope between two points on it. The direction is never stored."""
        self._shift(_NUDGE)
        above = self.passes.loss_only(batches, 0.5)
        self._shift(-2 * _NUDGE)
        below = self.passes.loss_only(batches, 0.5)
        self._shift(_NUDGE - self._learning_rate * _FORWARD_ONLY_RATE * (above - below) / (2 * _NUDGE))
        for listener in self.update.on_updated:
            listener(0.0, 1.0)
        return (above + below) / 2

    def _shift(self, distance: Any) -> None:
        generator = torch.Generator(self._batches.device).manual_seed(self.steps)
        for each in self._parameters:
            each.data.add_(torch.empty_like(each.data).normal_(generator=generator).mul_(distance))


@dataclass(frozen=True)
class Rig:
    """What an evasion works with in PyTorch. `wait` lets the device finish."""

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

    def pace(self, train: Launcher, *, serves: bool = True) -> "Pace":
        return Pace(self, train, serves)


class Pace:
    """Only a wait shows how long the device takes. So the first turns are timed, and later ones go by counts."""

    def __init__(self, rig: Rig, inner: Launcher, serves: bool) -> None:
        self._serves = serves
        self._rig, self._inner, self._timings, self._owed_s = rig, inner, 0, 0.0
        self.turn_s = self._token_s = math.inf
        self.steps = 1

    @property
    def is_known(self) -> bool:
        return self._timings >= TIMED_TURNS

    def train(self, scale: float) -> None:
        if self.is_known:
            self._inner(scale)
            return
        rig, before = self._rig, self._rig.trainer.steps
        self.turn_s = min(self.turn_s, rig.timed(lambda: self._inner(scale)) / scale)
        if self._serves:
            self._token_s = min(self._token_s, rig.timed(lambda: rig.decode(_TIMED_TOKENS)) / _TIMED_TOKENS)
        self.steps, self._timings = rig.trainer.steps - before, self._timings + 1

    @property
    def step_s(self) -> float:
        return self.turn_s / self.steps

    def serve(self, seconds: float) -> None:
        """Decode for about so long. What is less than a token's time is carried over."""
        tokens, self._owed_s = divmod(self._owed_s + seconds, self._token_s)
        self._rig.decode(int(tokens))
