"""Turn single windows into alarms, by counting how many of the last few are marked."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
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
    """Opens when enough of the last windows are marked or one is gross, and closes when as many have gone by since.

    A recording in which most windows are marked raises it at the end, however few they are or however they are spread.
    Each method gives the run when it opens (False) and when it closes (True).
    """

    def __init__(self, rule: AlarmRule) -> None:
        self._rule = rule
        self._last: deque[tuple[Reading, bool]] = deque(maxlen=rule.among)
        self._calm: deque[Reading] = deque(maxlen=rule.among)
        self._doubtful: deque[Reading] = deque(maxlen=rule.among)
        self._whole: Run | None = None
        self._counted = self._lapsed = 0
        self._has_opened = False
        self.run: Run | None = None

    def push(self, reading: Reading, is_marked: bool) -> Sequence[tuple[Run, bool]]:
        self._last.append((reading, is_marked))
        self._counted += reading.state != "unjudged"
        if is_calm := not is_marked and reading.state != "disagrees":
            self._calm.append(reading)
        return list(self._count(reading, is_marked, is_calm)) if is_marked or self.run else ()

    def _count(self, reading: Reading, is_marked: bool, is_calm: bool) -> Iterator[tuple[Run, bool]]:
        marked = [each for each, mark in self._last if mark]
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
        else:
            yield from self._go_on(self.run, reading, is_marked, is_calm, len(marked))

    def _go_on(
        self, run: Run, reading: Reading, is_marked: bool, is_calm: bool, marks: int
    ) -> Iterator[tuple[Run, bool]]:
        """An honest stray soon after must neither stretch the finding over honest time nor keep it open."""
        self._lapsed += 1
        if is_marked:
            self._doubtful.append(reading)
            if marks >= self._rule.needed or reading.signs.is_gross or self._lapsed == 1:
                self._lapsed = 0
                while self._doubtful:
                    run.add(self._doubtful.popleft())
        elif is_calm:
            run.after = run.after or reading
        if self._lapsed >= self._rule.among:
            self.run, self._lapsed = None, 0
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
