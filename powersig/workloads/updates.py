"""AdamW, and where it runs: after the passes, within the last one, all through the next step, or on the host."""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
from torch.optim.adamw import adamw

from powersig.workloads.job import RealJob

_DEFAULTS: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.01}
_WHOLE = slice(0, None)
Listener = Callable[[float, float], None]
"""Hears the share of something that was done before and after a piece of it."""
_ALIGNMENT = 256  # values; a fused kernel is slower on a piece that starts elsewhere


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
        self._kind, self._learning_rate = kind, learning_rate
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
        is_fused = self._kind != "foreach"
        # A fused kernel reads the step's number on the device. `full` puts it there without waiting.
        where = pieces[0].weights.device if is_fused else "cpu"
        numbers = [self._steps[each.owner] - 1.0 for each in pieces]
        is_shared = len(set(numbers)) == 1
        adamw(
            [each.weights.view(-1)[each.part] for each in pieces],
            [each.gradient.reshape(-1)[each.part] for each in pieces],
            [first for first, _ in moments],
            [second for _, second in moments],
            [],
            list(
                torch.full((len(pieces),), numbers[0], device=where) if is_shared else torch.tensor(numbers).to(where)
            ),
            foreach=not is_fused,
            fused=is_fused,
            lr=self._learning_rate,
            amsgrad=False,
            maximize=False,
            **_DEFAULTS,
        )


class Update:
    """The update after the passes, in `slices` of whole tensors. `take` updates a tensor earlier.

    `on_updated` hears the shares of the parameters that were updated.
    """

    def __init__(self, parameters: Sequence[Any], optimizer: AdamW) -> None:
        self._parameters, self._optimizer = parameters, optimizer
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

    def __init__(self, parameters: Sequence[Any], optimizer: AdamW) -> None:
        super().__init__(parameters, optimizer)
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

    def __init__(self, parameters: Sequence[Any], optimizer: AdamW, *, is_late: bool) -> None:
        super().__init__(parameters, optimizer)
        self._is_late, self._thread = is_late, ThreadPoolExecutor(1)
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


def update_for(job: RealJob, parameters: Sequence[Any], learning_rate: float) -> Update:
    if job.plan.cpu_optimizer:
        return HostUpdate(parameters, AdamW("fused", learning_rate), is_late=job.is_late)
    return (SpreadUpdate if job.plan.spreads_update else Update)(parameters, AdamW(job.optimizer_used, learning_rate))
