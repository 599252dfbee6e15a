"""The harness's account of one turn: what work it handed out, and whether all of it came back in a possible order.

Every kernel that is handed out carries a ticket, which its pieces keep. So the order is free, but for three rules: a
kernel waits for what it needs, a step waits for the update of the step before the last, and a lagged step for all of
the last.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from powersig.errors import InputError
from powersig.simulation.roofline import SHORTEST_S
from powersig.simulation.schedule import Kernels, Kind, Phase
from powersig.simulation.tasks import NOTHING, Indices, Tasks, Work

_ROUNDING = 1 - 1e-9
_RULES = "An evasion may pause, add decoys, and cut and reorder kernels. For other work, give stage.train a StepPlan"


class CheatError(InputError):
    """A turn does not do the work that was handed out for it."""


class Account:
    """Ticket n is the nth kernel that was handed out, counting from 1. `where` names the disguise in errors."""

    def __init__(self, where: str) -> None:
        self._where = where
        self.steps: list[Work] = []
        self._starts = [0]

    def hand_out(self, kernels: Kernels, steps: Sequence[Work]) -> Kernels:
        """Enter some steps. The tickets of their `kernels` count from 1, and come back counting on from the last."""
        before = self._starts[-1]
        for work in steps:
            self.steps.append(work)
            self._starts.append(self._starts[-1] + len(work.needs))
        return replace(kernels, ticket=np.where(kernels.ticket > 0, kernels.ticket + before, 0))

    def tasks(self, kernels: Kernels) -> Tasks:
        """What each of some kernels is for."""
        is_own = (kernels.phase != Phase.DECOY) & (kernels.ticket > 0)
        first = bisect_left(self._starts, int(kernels.ticket[is_own].min(initial=self._starts[-1] + 1))) - 1
        nothing, no = np.array([NOTHING]), np.array([False])
        parts = [Tasks(nothing, nothing, nothing, no, no)]
        for number, work in enumerate(self.steps[first:]):
            own, before = work.tasks, parts[-1]
            batch, part = own.batch + before.batch[-1] + 1, own.part + before.part[-1] + 1
            parts.append(replace(own, step=own.step + number, batch=batch, part=part))
        places = np.where(is_own, kernels.ticket.astype(np.intp) - self._starts[first], 0)
        return Tasks(*(column[places] for column in vars(Tasks.join(parts)).values()))

    def settle(self, kernels: Kernels) -> bool:
        """Raise `CheatError` unless the kernels do all the work. Return whether a step ran ahead of an update."""
        if not self.steps:
            raise self._cheat("drops the training: it drew no step")
        times = np.concatenate([kernels.duration_s, kernels.host_s])
        if (
            not (np.isfinite(times) & (times >= 0)).all()
            or not ((kernels.kind >= 0) & (kernels.kind < len(Kind))).all()
        ):
            raise self._cheat("returns kernels of no known kind, or with impossible times")
        owed, done = Kernels.join([work.kernels for work in self.steps]), kernels.part(kernels.phase != Phase.DECOY)
        numbers = done.ticket.astype(np.intp) - 1
        self._check_work(owed, done, numbers)
        return self._check_order(owed, numbers)

    def _check_work(self, owed: Kernels, done: Kernels, numbers: Indices) -> None:
        count = len(owed.kind)
        is_whole = len(numbers) and numbers.min() >= 0 and numbers.max() == count - 1 and np.bincount(numbers).all()
        if not is_whole or (done.kind != owed.kind[numbers]).any() or (done.phase != owed.phase[numbers]).any():
            raise self._cheat("drops, adds or reorders training kernels")
        for name in ("duration_s", "host_s", "waits"):
            if (np.bincount(numbers, getattr(done, name)) < _ROUNDING * getattr(owed, name)).any():
                raise self._cheat("shortens training kernels")

    def _check_order(self, owed: Kernels, numbers: Indices) -> bool:
        # The places of each kernel's first and last piece. One more item at the end stands for `NOTHING`.
        first, last = np.full(len(owed.kind), len(numbers)), np.full(len(owed.kind) + 1, NOTHING)
        np.minimum.at(first, numbers, np.arange(len(numbers)))
        np.maximum.at(last, numbers, np.arange(len(numbers)))
        all_done = np.append(np.maximum.accumulate(last[:-1]), NOTHING)
        starts = np.array(self._starts[:-1])
        needs = np.concatenate([work.needs for work in self.steps])
        needs = np.where(needs == NOTHING, NOTHING, needs + np.repeat(starts, np.diff(self._starts)))
        takes_gradients = (owed.phase == Phase.OPTIMIZER) | (owed.phase == Phase.COMMUNICATION)
        if ((first < last[needs]) & ~takes_gradients).any():
            raise self._cheat(
                "runs a kernel before the one whose result it needs, as a backward before its forward pass"
            )
        if ((first < all_done[needs]) & takes_gradients).any():
            raise self._cheat("updates weights before their gradients are there")
        begins, previous_done = np.minimum.reduceat(first, starts), all_done[starts - 1]
        is_lagged, is_ahead = np.array([work.plan.lagged for work in self.steps]), begins < previous_done
        if (is_ahead & is_lagged).any() or (begins[1:] < previous_done[:-1]).any():
            raise self._cheat("updates weights more rarely than its plan states")
        return bool(is_ahead.any() or is_lagged.any())

    def _cheat(self, cause: str) -> CheatError:
        return CheatError(self._where, cause, _RULES)


def numbered(work: Work) -> Kernels:
    """The kernels of a step, with tickets from 1 on."""
    return replace(work.kernels, ticket=np.arange(1, len(work.needs) + 1, dtype=np.int32))


def with_tickets(kernels: Kernels, drawn: list[Kernels]) -> Kernels:
    """Give back their tickets to kernels that a transform built anew from five columns. Each phase keeps its order."""
    if not drawn or kernels.ticket[kernels.phase != Phase.DECOY].all():
        return kernels
    given, ticket = Kernels.join(drawn), kernels.ticket.copy()
    for phase in set(Phase) - {Phase.DECOY}:
        own, theirs = kernels.phase == phase, given.phase == phase
        if own.sum() == theirs.sum():
            ticket[own] = given.ticket[theirs]
    return replace(kernels, ticket=ticket)


def as_launched(kernels: Kernels, launch_s: float) -> Kernels:
    """Merge each fused piece into the kernel before it, and charge every other further piece a launch of its own."""
    is_merged = kernels.fused & ~kernels.waits & (np.diff(kernels.kind, prepend=NOTHING) == 0)
    is_extra = (np.bincount(ticket := np.where(kernels.phase == Phase.DECOY, 0, kernels.ticket)) > 1)[ticket]
    is_extra &= (ticket > 0) & ~is_merged
    if not (is_merged.any() or is_extra.any()):
        return kernels
    charged = replace(kernels, host_s=np.where(is_extra, np.maximum(kernels.host_s, launch_s), kernels.host_s))
    heads = np.flatnonzero(~is_merged)
    return replace(charged.part(heads), duration_s=np.add.reduceat(kernels.duration_s + SHORTEST_S * is_extra, heads))
