"""Page's cumulative sum (CUSUM), by which single windows add up to an alarm."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from powersig.audit.decision.rules import SumRule
from powersig.audit.verdict import Reading


@dataclass(frozen=True)
class Stretch:
    """Some windows in order of time, summed up in constant memory.

    `labels` and `causes` count the classifier's labels and the readings' details. `examples` has, of each label, the
    window that is most like training.
    """

    first: Reading
    last: Reading
    worst: Reading
    count: int
    labels: Counter[str | None]
    causes: Counter[str]
    examples: Mapping[str | None, Reading]
    picks: tuple[Reading, Reading]

    @classmethod
    def of(cls, reading: Reading) -> "Stretch":
        counts = Counter([reading.label]), Counter([reading.detail])
        return cls(reading, reading, reading, 1, *counts, {reading.label: reading}, (reading, reading))

    @property
    def typical(self) -> Reading:
        """A window from near the middle. Those at either end hold some of the work around it."""
        return self.picks[0]

    def after(self, earlier: "Stretch | None") -> "Stretch":
        """This with an earlier one before it."""
        if earlier is None:
            return self
        count, examples = earlier.count + self.count, dict(earlier.examples)
        for label, reading in self.examples.items():
            examples[label] = max(examples.get(label, reading), reading, key=lambda each: each.training or 0)
        has_doubled = count.bit_length() > earlier.count.bit_length()
        picks = (earlier.picks[1], self.last) if has_doubled else earlier.picks
        worst = max(earlier.worst, self.worst, key=lambda each: each.score)
        counts = earlier.labels + self.labels, earlier.causes + self.causes
        return Stretch(earlier.first, self.last, worst, count, *counts, examples, picks)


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

    @property
    def since_s(self) -> float:
        """The start of the first window that still counts."""
        held = self.raised or self._pending
        return held.first.start_s if held else math.inf

    def push(self, reading: Reading, weight: float) -> Stretch | None:
        """Take a window, and give the alarm's stretch if that has just ended. An infinite weight raises it at once."""
        rule = self._rule
        if not weight:
            self.level = max(self.level - rule.leak, 0.0)
            return self.end() if self.level < 1e-9 else None
        weight, own = rule.threshold if math.isinf(weight) else min(weight, rule.cap), Stretch.of(reading)
        self._pending, self.level, self._total = own.after(self._pending), self.level + weight, self._total + weight
        self._all = None if self._was_raised else own.after(self._all)
        if self.level >= rule.threshold:
            self.raised, self._pending = self._pending.after(self.raised), None
            self.level, self._was_raised = rule.threshold, True
        return None

    def end(self) -> Stretch | None:
        """Start afresh, and give the stretch that was raised, if any."""
        ended, self.raised, self._pending, self.level = self.raised, None, None, 0.0
        return ended

    def finish(self, judged: int) -> Stretch | None:
        """A recording too short to fill the sum raises it if most of its `judged` windows added to it."""
        whole = None if self._was_raised else self._all
        is_most = whole and 2 * whole.count > judged >= self._least_windows and self._total >= self._rule.at_end
        return self.end() or (whole if is_most else None)
