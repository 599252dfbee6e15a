"""The judge's running totals: Page's cumulative sum (CUSUM), by which windows add up to an alarm, and that of time."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from powersig.audit.decision.rules import SumRule
from powersig.audit.decision.scale import Mask
from powersig.audit.verdict import Reading
from powersig.dsp.compiled import compiled
from powersig.trace import Floats

AGREES, DISAGREES, GAPS = "agrees", "disagrees", "gaps"
# Windows are cut on a grid of samples, so neighbours can miss each other by a few of them.
_SLACK = 1e-3
T = TypeVar("T")


@dataclass(slots=True)
class Stretch:
    """Some windows in order of time, summed up in constant memory. None is ever changed.

    `labels` and `causes` count the classifier's labels and the readings' details. `examples` has, of each label, the
    window that is most like training.
    """

    first: Reading
    last: Reading
    worst: Reading
    count: int
    labels: Mapping[str | None, int]
    causes: Mapping[str, int]
    examples: Mapping[str | None, Reading]
    picks: tuple[Reading, Reading]

    @classmethod
    def of(cls, reading: Reading) -> "Stretch":
        counts = {reading.label: 1}, {reading.detail: 1}
        return cls(reading, reading, reading, 1, *counts, {reading.label: reading}, (reading, reading))

    @property
    def typical(self) -> Reading:
        """A window from near the middle. Those at either end hold some of the work around it."""
        return self.picks[0]

    def after(self, earlier: "Stretch | None") -> "Stretch":
        """This with an earlier one before it."""
        if earlier is None:
            return self
        count, examples = earlier.count + self.count, earlier.examples
        for label, reading in self.examples.items():
            if label not in examples or (reading.training or 0) > (examples[label].training or 0):
                examples = {**examples, label: reading}
        has_doubled = count.bit_length() > earlier.count.bit_length()
        picks = (earlier.picks[1], self.last) if has_doubled else earlier.picks
        worst = self.worst if self.worst.score > earlier.worst.score else earlier.worst
        counts = _added(earlier.labels, self.labels), _added(earlier.causes, self.causes)
        return Stretch(earlier.first, self.last, worst, count, *counts, examples, picks)


def _added(counts: Mapping[T, int], more: Mapping[T, int]) -> dict[T, int]:
    """The sum of two `Counter`s takes ten times as long."""
    total = dict(counts)
    for key, count in more.items():
        total[key] = total.get(key, 0) + count
    return total


class Alarm:
    """The `level` rises by each window's weight, and leaks where that is 0. A shallow copy keeps its state.

    Once the level reaches the threshold, `raised` holds the windows that filled it. More join only if they fill it
    again, so an odd honest window soon after does not stretch a finding. The alarm ends when the level is back at 0.
    """

    def __init__(self, rule: SumRule, least_windows: int) -> None:
        self._rule, self._least_windows = rule, least_windows
        self.level = self._total = 0.0
        self.raised: Stretch | None = None
        self._pending: Stretch | None = None
        self._all: Stretch | None = None
        self._was_raised = False

    def __copy__(self) -> "Alarm":
        """Every odd window takes three, and the default is slow."""
        made = Alarm.__new__(Alarm)
        made.__dict__ = self.__dict__.copy()
        return made

    @property
    def since_s(self) -> float:
        """The start of the first window that still counts."""
        held = self.raised or self._pending
        return held.first.start_s if held else math.inf

    def push(self, own: Stretch, weight: float) -> Stretch | None:
        """Take a window, and give the alarm's stretch if that has just ended. An infinite weight raises it at once."""
        rule = self._rule
        if not weight:
            return self.leak(1)
        weight = rule.threshold if math.isinf(weight) else min(weight, rule.cap)
        self._pending, self.level, self._total = own.after(self._pending), self.level + weight, self._total + weight
        self._all = None if self._was_raised else own.after(self._all)
        if self.level >= rule.threshold:
            self.raised, self._pending = self._pending.after(self.raised), None
            self.level, self._was_raised = rule.threshold, True
        return None

    def leak(self, count: int) -> Stretch | None:
        """The same for so many windows of no weight."""
        self.level -= count * self._rule.leak
        return self.end() if self.level < 1e-9 else None

    def end(self) -> Stretch | None:
        """Start afresh, and give the stretch that was raised, if any."""
        ended, self.raised, self._pending, self.level = self.raised, None, None, 0.0
        return ended

    def give_way(self) -> Stretch | None:
        """End, as a graver alarm speaks for this time. Its windows then no longer count at the recording's end."""
        self._was_raised = True
        return self.end()

    def finish(self, judged: int) -> Stretch | None:
        """A recording too short to fill the sum raises it if most of its `judged` windows added to it."""
        whole = None if self._was_raised else self._all
        is_most = whole and 2 * whole.count > judged >= self._least_windows and self._total >= self._rule.at_end
        return self.end() or (whole if is_most else None)


@compiled
def are_quiet(weights: Floats, agree: Mask, alarming: Floats, levels: Floats, rules: Floats) -> Mask:
    """Which windows lie in a stretch over which some sums rise from 0 and leak back to it, with no consequence.

    `weights` are the most that each window can add to each sum, from the `levels` on. The rows of `rules` are theirs.
    A stretch has a consequence if a sum can reach its threshold, or if `alarming` adds up to 1 between two windows that
    agree. The first stretch has begun earlier and the last may go on, so they are never quiet.
    """
    found, first, is_loud, episode = np.zeros(len(agree), np.bool_), 0, True, 0.0
    for n in range(len(agree)):
        episode = alarming[n] + (0 if agree[n] else episode)
        is_loud, is_empty = is_loud or episode >= 1, agree[n]
        for own in range(len(levels)):
            cap, leak, threshold, weight = rules[own, 0], rules[own, 1], rules[own, 2], weights[own, n]
            gain = -leak if agree[n] else threshold if math.isinf(weight) else min(weight, cap)
            levels[own] = min(max(levels[own] + gain, 0), threshold)
            is_loud, is_empty = is_loud or levels[own] >= threshold, is_empty and levels[own] == 0
        if is_empty:
            found[first : n + 1], first, is_loud = not is_loud, n + 1, False
    return found


@dataclass
class Coverage:
    """Time that is all of one `kind`: agrees, disagrees, or why it was not judged. `before` is the kind before it."""

    kind: str
    detail: str
    start_s: float
    end_s: float
    before: str | None


class Ledger:
    """Accounts for every moment of a recording, by the best of the overlapping windows that cover it.

    Windows come in the order of their starts, so the time before the latest start is settled.
    Each method gives a pair whenever the kind changes: the stretch that ended and the one that began. One is None at
    either end of the recording.
    """

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._reach: dict[str, Reading] = {}
        self._open: Coverage | None = None
        self._settled_s: float | None = None

    def push(self, reading: Reading, count: int = 1) -> Iterable[tuple[Coverage | None, Coverage | None]]:
        """Take a reading, or the last of `count` that were judged and each overlap the one before, which agrees."""
        if count > 1:
            self._reach[AGREES] = reading
        stretch, now_s, until_s = self._open, self._settled_s, reading.start_s
        changes: Iterable[tuple[Coverage | None, Coverage | None]] = ()
        if stretch and stretch.kind == AGREES and now_s is not None and now_s < until_s <= self._reach[AGREES].end_s:
            self.seconds[AGREES] += until_s - now_s  # as for nearly all of a day's windows
            stretch.end_s = self._settled_s = until_s
        else:
            changes = list(self._settle(until_s, _SLACK * (reading.end_s - until_s)))
        self._reach[reading.kind if reading.state == "unjudged" else reading.state] = reading
        return changes

    def finish(self) -> Iterator[tuple[Coverage | None, Coverage | None]]:
        if self._reach:
            yield from self._settle(max(each.end_s for each in self._reach.values()), 0)
        if self._open:
            yield self._open, None

    def _settle(self, until_s: float, slack_s: float) -> Iterator[tuple[Coverage | None, Coverage | None]]:
        now_s = until_s if self._settled_s is None else self._settled_s
        while now_s < until_s:
            for kind in (AGREES, DISAGREES, *self._reach):
                if (reading := self._reach.get(kind)) and reading.end_s > now_s:
                    break
            else:
                kind, reading = GAPS, None
            stop_s = reading.end_s if reading and reading.end_s < until_s - slack_s else until_s
            if self._open is None or (self._open.kind != kind and stop_s - now_s > slack_s):
                detail = reading.detail if reading else "there are no samples for this time"
                ended = self._open
                self._open = Coverage(kind, detail, now_s, stop_s, ended.kind if ended else None)
                yield ended, self._open
            self._open.end_s = stop_s
            self.seconds[self._open.kind] += stop_s - now_s
            now_s = stop_s
        self._settled_s = now_s
