"""AdamW with PyTorch's kernels and defaults, on any pieces of the weights at a time."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.optim.adamw import adamw

_DEFAULTS: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.01}
_WHOLE = slice(0, None)


class Piece(NamedTuple):
    """A `part` of the flattened `weights` and their `gradient`. The state is kept under `owner`.

    An owner's pieces have to come in order, since the one that starts at 0 begins its next step.
    """

    owner: Any
    weights: Any
    gradient: Any
    part: slice = _WHOLE


class AdamW:
    """`foreach` is PyTorch's default on a GPU, and needs room for a copy of all that it updates. `fused` does not.

    `paged` is fused too, and keeps its state in the host's memory, from where it fetches one tensor's at a time.
    """

    def __init__(self, kind: str, learning_rate: float) -> None:
        self._kind, self._learning_rate = kind, learning_rate
        self._moments: dict[Any, Any] = {}
        self._steps = Counter[Any]()

    def apply(self, pieces: Sequence[Piece]) -> None:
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
    def _step(self, pieces: Sequence[Piece], moments: Sequence[Sequence[Any]]) -> None:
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
