"""Turn single windows into alarms, by counting how many of the last few are marked."""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from powersig.audit.alarm_rule import AlarmRule
from powersig.audit.verdict import Reading


@dataclass
class Run:
    """The marked windows of one alarm, summed up. `before` and `after` are its nearest calm neighbours, if any."""

    first: Reading
    last: Reading
    worst: Reading
    before: Reading | None
    after: Reading | None = None
    labels: Counter[str | None] = field(default_factory=Counter)
    examples: dict[str | None, Reading] = field(default_factory=dict)  # of each label, the most like training
    gross: Reading | None = None  # the latest that is
    _picks: list[Reading] = field(default_factory=list)

    @property
    def typical(self) -> Reading:
        """A window from near the middle. Those at either end hold some of the work around it."""
        middle = self._picks[-2] if len(self._picks) > 1 else self.first
        return middle if middle.signs.is_gross else self.gross or middle

    def add(self, reading: Reading) -> None:
        self.last, self.after = reading, None
        self.gross = reading if reading.signs.is_gross else self.gross
        if (self.labels.total() + 1).bit_count() == 1:  # the 1st, 2nd, 4th and so on
            self._picks = [*self._picks[-1:], reading]
        self.worst = max(self.worst, reading, key=lambda each: each.score)
        self.labels[reading.label] += 1
        self.examples[reading.label] = max(
            self.examples.get(reading.label, reading), reading, key=lambda each: each.training or 0
        )


class Alarm:
    """Opens when enough of the last windows are marked or one is gross, and closes when none of them is marked.

    A recording in which most windows are marked raises it at the end, however few they are or however they are spread.
    Each method yields the run when it opens (False) and when it closes (True).
    """

    def __init__(self, rule: AlarmRule) -> None:
        self._rule = rule
        self._last: deque[tuple[Reading, bool]] = deque(maxlen=rule.among)
        self._calm: deque[Reading] = deque(maxlen=rule.among)
        self._doubtful: deque[Reading] = deque(maxlen=rule.among)
        self._whole: Run | None = None
        self._counted = self._calm_for = 0
        self._has_opened = False
        self.run: Run | None = None

    def push(self, reading: Reading, is_marked: bool) -> Iterator[tuple[Run, bool]]:
        self._last.append((reading, is_marked))
        self._counted += reading.state != "unjudged"
        self._calm_for = 0 if is_marked else self._calm_for + 1
        marked = [each for each, mark in self._last if mark] if self._calm_for < self._rule.among else []
        if is_calm := not is_marked and reading.state != "disagrees":
            self._calm.append(reading)
        if is_marked:
            self._whole = self._whole or Run(reading, reading, reading, None)
            self._whole.add(reading)
        if self.run is None:
            if is_marked and reading.signs.is_gross and len(marked) < self._rule.needed:
                marked = [each for each, _ in takewhile(lambda pair: pair[1], reversed(self._last))][::-1]
            if is_marked and (len(marked) >= self._rule.needed or reading.signs.is_gross):
                first = marked[0]
                earlier = [each for each in self._calm if each.start_s < first.start_s]
                self.run, self._has_opened = Run(first, first, first, earlier[-1] if earlier else None), True
                for each in marked:
                    self.run.add(each)
                yield self.run, False
        elif is_marked:
            # An honest stray soon after must not stretch the finding over honest time.
            self._doubtful.append(reading)
            if len(marked) >= self._rule.needed or reading.signs.is_gross or self._last[-2][0] is self.run.last:
                while self._doubtful:
                    self.run.add(self._doubtful.popleft())
        else:
            self.run.after = self.run.after or (reading if is_calm else None)
            if not marked:
                run, self.run = self.run, None
                self._doubtful.clear()
                yield run, True

    def finish(self) -> Iterator[tuple[Run, bool]]:
        whole = self._whole
        is_most = whole and 2 * whole.labels.total() > self._counted >= self._rule.least_windows
        if whole and is_most and not self._has_opened:
            self.run = whole
            yield whole, False
        if self.run:
            run, self.run = self.run, None
            yield run, True
