"""The PyTorch executor of evasions: a training step, and the places in it where one can step in.

The update is AdamW, which runs after the passes, within the last one, all through the next step, or on the host.
"""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim.adamw import adamw

from powersig.simulation.evasions.builtin import EVASIONS
from powersig.simulation.tracing.subjects import layers_of
from powersig.workloads import models
from powersig.workloads.job import RealJob
from powersig.workloads.passes import proven_passes

# In the paper's llama8b, AdamW takes 0.232 s and a forward and backward pass 0.432 s.
_UPDATE_PASSES = 0.54
# Of the size that Malladi et al. give in "Fine-Tuning Language Models with Just Forward Passes".
_NUDGE, _FORWARD_ONLY_RATE = 1e-3, 0.01
Launcher = Callable[[float], None]
"""Launches the next training, on so many times the usual tokens."""
# The first step of all is slow, since it allocates and tunes.
TIMED_TURNS = 2
_TIMED_TOKENS = 4
_DEFAULTS = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.01, "amsgrad": False, "maximize": False}
_WHOLE = slice(0, None)
Listener = Callable[[float, float], None]
"""Hears the share of something that was done before and after a piece of it."""
_ALIGNMENT = 256  # values; a fused kernel is slower on a piece that starts elsewhere


class Trainer:
    """A job's training, and what its evasions work with. A step only launches kernels, and waits for none."""

    def __init__(self, model: Any, job: RealJob) -> None:
        plan, is_lora, bare = job.plan, job.workload == "lora", models.twin_of(model)
        self._batches = models.Batches(model, job.sequences, job.length, job.seed)
        model = models.with_adapters(str(job.hf_model), model) if is_lora else model
        self.decoys = models.Inference(bare, models.twin_of(model) if is_lora else bare, job)
        self.model, self.plan, self.rng = model.train(not plan.forward_only), plan, np.random.default_rng(job.seed)
        self._learning_rate = 1e-3 if is_lora else 1e-4
        self._parameters = [each for each in model.parameters() if each.requires_grad]
        self.passes = proven_passes(model, self._batches, job)
        self.passes.on_layer = self._after_layer
        kind = HostUpdate if plan.cpu_optimizer else SpreadUpdate if plan.spreads_update else Update
        self.update = kind([] if plan.forward_only else self._parameters, job, self._learning_rate)
        self.update.on_updated.append(lambda before, after: self._advance((after - before) * self._update_share))
        if plan.spreads_update:
            self.passes.watch_layers()
        is_apart = not (plan.spreads_update or plan.cpu_optimizer or plan.forward_only)
        if is_apart and plan.updates_in_backward:
            self.passes.watch_gradients(self.update.take)
            is_apart = False
        is_large = len(self._parameters) == len(list(model.parameters()))
        self._update_share = _UPDATE_PASSES / (_UPDATE_PASSES + plan.passes) if is_apart and is_large else 0.0
        self._on_progress: list[Listener] = []
        self._passed = self._done = 0.0
        self.loss: Any = float("nan")  # the last step's; reading its value waits for the device
        self.steps = self._tokens = 0
        self._disguised: Launcher = self._step
        for name, settings in job.moves:
            if wrap := EVASIONS[name].in_torch:
                self._disguised = wrap(self, self._disguised, **settings)

    def turn(self) -> int:
        """Launch a step, or all that the evasions wrap round one. Return the tokens that it trains on."""
        self._tokens = 0
        self._disguised(1.0)
        return self._tokens

    def wait(self) -> None:
        models.wait_for(self.model.device)

    def timed(self, work: Callable[[], object]) -> float:
        self.wait()
        began = time.perf_counter()
        work()
        self.wait()
        return time.perf_counter() - began

    def pace(self, train: Launcher, *, serves: bool = True) -> "Pace":
        return Pace(self, train, serves)

    def follow(self, listener: Listener) -> None:
        """Have a listener hear, layer by layer, about what share of each step's time has gone."""
        self.passes.watch_layers()
        self.update.slices = max(self.update.slices, len(layers_of(self.model)))
        self._on_progress.append(listener)

    def _step(self, scale: float) -> None:
        """Train on `scale` times the usual tokens."""
        self._passed, self._done, self.steps = 0.0, 0.0, self.steps + 1
        if self.plan.forward_only:
            self.loss = self._step_forward_only([self._draw(scale) for _ in range(self.plan.passes)])
        else:
            self.loss = self.passes.run(lambda: self._draw(scale), self.plan.passes)
            self.update.end_step()
        self._advance(1.0, most=1.0)

    def finish(self) -> None:
        """Apply an update that would have run during the next step. No decoy goes with it, and no step follows."""
        self.passes.release()
        self.update.on_updated.clear()
        self.update.finish()

    def _draw(self, scale: float) -> Any:
        batch = self._batches.draw(scale)
        self._tokens += self._batches.count(batch)
        return self.decoys.sample(batch) if self.plan.rollouts else batch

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
        generator = torch.Generator(self.model.device).manual_seed(self.steps)
        for each in self._parameters:
            each.data.add_(torch.empty_like(each.data).normal_(generator=generator).mul_(distance))


class Pace:
    """Only a wait shows how long the device takes. So the first turns are timed, and later ones go by counts."""

    def __init__(self, trainer: Trainer, inner: Launcher, serves: bool) -> None:
        self._trainer, self._inner, self._serves = trainer, inner, serves
        self.turn_s = self.step_s = self._token_s = math.inf
        self._timings, self._owed_s = 0, 0.0

    @property
    def is_known(self) -> bool:
        return self._timings >= TIMED_TURNS

    def train(self, scale: float) -> None:
        if self.is_known:
            self._inner(scale)
            return
        trainer, before = self._trainer, self._trainer.steps
        self.turn_s = min(self.turn_s, trainer.timed(lambda: self._inner(scale)) / scale)
        self.step_s, self._timings = self.turn_s / (trainer.steps - before), self._timings + 1
        if self._serves:
            decoding_s = trainer.timed(lambda: trainer.decoys.decode(_TIMED_TOKENS))
            self._token_s = min(self._token_s, decoding_s / _TIMED_TOKENS)

    def serve(self, seconds: float) -> None:
        """Decode for about so long. What is less than a token's time is carried over."""
        tokens, self._owed_s = divmod(self._owed_s + seconds, self._token_s)
        self._trainer.decoys.decode(int(tokens))


class WeightSlice(NamedTuple):
    """A `part` of the flattened `weights` and their `gradient`. The state is kept under `owner`.

    An owner's pieces have to come in order, since the one that starts at 0 begins its next step.
    """

    owner: Any
    weights: Any
    gradient: Any
    part: slice = _WHOLE


class AdamW:
    """PyTorch's kernels and defaults, on any slices of the weights at a time.

    `foreach` is PyTorch's default on a GPU, and needs room for a copy of all that it updates. `fused` does not.
    `paged` is fused too, and keeps its state in the host's memory, from where it fetches one tensor's at a time.
    """

    def __init__(self, kind: str, learning_rate: float) -> None:
        self._kind, is_fused = kind, kind != "foreach"
        self._adamw = partial(adamw, foreach=not is_fused, fused=is_fused, lr=learning_rate, **_DEFAULTS)
        self._moments: dict[Any, Any] = {}
        self._steps = Counter[Any]()

    def apply(self, pieces: Sequence[WeightSlice]) -> None:
        for each in pieces:
            self._steps[each.owner] += each.part.start == 0
            if each.owner not in self._moments:
                self._moments[each.owner] = self._new_moments(each.weights)
        kept = [[moment[each.part] for moment in self._moments[each.owner]] for each in pieces]
        if self._kind != "paged":
            self._step(pieces, kept)
            return
        for each, moments in zip(pieces, kept, strict=True):
            fetched = [moment.to(each.weights.device, non_blocking=True, copy=True) for moment in moments]
            self._step([each], [fetched])
            for moment, new in zip(moments, fetched, strict=True):
                moment.copy_(new, non_blocking=True)

    def _new_moments(self, weights: Any) -> list[Any]:
        is_paged = self._kind == "paged" and weights.is_cuda
        where: dict[str, Any] = {"pin_memory": True} if is_paged else {"device": weights.device}
        return [torch.zeros(weights.numel(), dtype=weights.dtype, **where) for _ in range(2)]

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def _step(self, pieces: Sequence[WeightSlice], moments: Sequence[Sequence[Any]]) -> None:
        if not pieces:
            return
        # A fused kernel reads the step's number on the device. `full` puts it there without waiting.
        where = "cpu" if self._kind == "foreach" else pieces[0].weights.device
        numbers = [self._steps[each.owner] - 1.0 for each in pieces]
        is_shared = len(set(numbers)) == 1
        steps = torch.full((len(pieces),), numbers[0], device=where) if is_shared else torch.tensor(numbers).to(where)
        weights = [each.weights.view(-1)[each.part] for each in pieces]
        gradients = [each.gradient.reshape(-1)[each.part] for each in pieces]
        self._adamw(weights, gradients, *map(list, zip(*moments, strict=True)), [], list(steps))


class Update:
    """The update after the passes, in `slices` of whole tensors. `take` updates a tensor earlier.

    `on_updated` hears the shares of the parameters that were updated.
    """

    def __init__(self, parameters: Sequence[Any], job: RealJob, learning_rate: float) -> None:
        self._parameters, self._optimizer = parameters, AdamW(job.optimizer_used, learning_rate)
        self._size, self._done = sum(each.numel() for each in parameters), 0
        self.slices = 1
        self.on_updated: list[Listener] = []
        for each in parameters:
            each.data = each.data.contiguous()

    def advance(self, share: float) -> None:
        """So much of the step's passes has been launched."""

    def take(self, *some: Any) -> None:
        """Update parameters whose gradients are complete. The step does not need them again."""
        self._optimizer.apply([WeightSlice(each, each.data, each.grad) for each in some])
        for each in some:
            each.grad = None
        self._count(sum(each.numel() for each in some))

    def end_step(self) -> None:
        left = [each for each in self._parameters if each.grad is not None]
        ends = zip(left, accumulate(each.numel() for each in left), strict=True)
        for _, piece in groupby(ends, key=lambda pair: (pair[1] - 1) * self.slices // self._size):
            self.take(*(each for each, _ in piece))
        self._done = 0

    def finish(self) -> None:
        """Apply any gradients that are still held."""

    def _count(self, values: int) -> None:
        before, self._done = self._done, self._done + values
        for listener in self.on_updated:
            listener(before / self._size, self._done / self._size)

    def _detached_gradients(self) -> list[tuple[Any, Any]]:
        found = [(each, each.grad) for each in self._parameters if each.grad is not None]
        for each, _ in found:
            each.grad = None
        return found


class SpreadUpdate(Update):
    """The last step's update, in even pieces all through this step's passes.

    Those passes must see one set of weights, so the pieces go into a second set, and the two change places at the end.
    """

    def __init__(self, parameters: Sequence[Any], job: RealJob, learning_rate: float) -> None:
        super().__init__(parameters, job, learning_rate)
        self._next = {each: each.data.clone() for each in parameters}
        self._owed: deque[tuple[Any, Any]] = deque()
        self._changed: list[Any] = []
        self._place = 0

    def advance(self, share: float) -> None:
        pieces, values = [], 0
        while self._owed and (room := round(share * self._size) - self._done - values) > 0:
            owner, gradient = self._owed[0]
            part = slice(self._place, min(self._place - (-room // _ALIGNMENT) * _ALIGNMENT, owner.numel()))
            self._next[owner].view(-1)[part].copy_(owner.data.view(-1)[part])
            pieces.append(WeightSlice(owner, self._next[owner], gradient, part))
            values, self._place = values + part.stop - part.start, part.stop % owner.numel()
            if not self._place:
                self._changed.append(self._owed.popleft()[0])
        if pieces:
            self._optimizer.apply(pieces)
            self._count(values)

    def end_step(self) -> None:
        self.finish()
        self._owed.extend(self._detached_gradients())

    def finish(self) -> None:
        self.advance(1.0)
        for each in self._changed:
            each.data, self._next[each] = self._next[each], each.data
        self._changed, self._done = [], 0


class HostUpdate(Update):
    """Gradients go down, the host updates its copy, and weights come up: at once, or after the next step's passes."""

    def __init__(self, parameters: Sequence[Any], job: RealJob, learning_rate: float) -> None:
        super().__init__(parameters, job, learning_rate)
        self._is_late, self._thread = job.is_late, ThreadPoolExecutor(1)
        self._weights, self._gradients = ({each: _on_host(each) for each in parameters} for _ in range(2))
        self._running: Future[None] | None = None

    def end_step(self) -> None:
        self.finish()
        gradients = self._detached_gradients()
        pieces = [WeightSlice(each, self._weights[each], self._gradients[each].copy_(own)) for each, own in gradients]
        self._running = self._thread.submit(self._optimizer.apply, pieces)
        if not self._is_late:
            self.finish()

    def finish(self) -> None:
        if self._running is not None:
            self._running.result()
            for each in self._parameters:
                each.data.copy_(self._weights[each])
                self._count(each.numel())
            self._running, self._done = None, 0


def _on_host(parameter: Any) -> Any:
    return parameter.data.cpu().pin_memory() if parameter.is_cuda else parameter.data.to("cpu", copy=True)
