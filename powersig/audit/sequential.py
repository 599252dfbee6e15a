"""Evidence that adds up: weigh brief signs of other work, and alarm when they outrun what honest work gives.

The test is Page's cumulative sum (CUSUM) of log likelihood ratios, for a Poisson process of signs. Honest work gives r
of them an hour, with strengths s above 1 that have the Pareto tail s ** -5. Hidden work adds 4 r / 3, with the tail
s ** -1.5. So a sign weighs ln(1 + 0.4 s ** 3.5), and the level leaks 4 r / 3 in each hour that is judged. Every climb
begins at a sign, and by Ville's inequality false alarms at a level h come at most (r + 4 r / 3) exp(-h) times an
hour. That sets h from the budget. The tails are powersig's own, chosen on the inference runs of the real 1 Hz logs.

Overlapping windows show one stretch several times, so a sign is a stretch and never a window. Drift lifts all windows
alike, so a stretch is measured against those on both sides of it, and against the last few dozen.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

from powersig.audit.alarms import Run
from powersig.audit.verdict import Reading

FALSE_ALARMS_PER_DAY = 0.01
SIDE = 12
"""The windows on either side that a stretch is held against. A sign is known that many hops after it began."""
_ADDED, _HONEST_TAIL, _HIDDEN_TAIL = 4 / 3, 5.0, 1.5
# No tail is trusted further than this, so it takes four signs or more. Weighing less keeps the bound.
_HEAVIEST = 3.0
# The lower quartile of twelve windows scatters by about this much, which is no drift.
_SCATTER = 1.15
# The quartile of this many windows is steady. Where it has drifted up, the real logs' tails have grown faster still.
_LATELY, _TAIL_DRIFT = 60, 2
# Of two windows, the stronger counts as at most this many times the weaker: one odd window is no stretch.
_UNEVEN = 2.0
# A warm-up, a pause and unjudged time have no rarity. Windows this near them are up to so many times as rare as others.
_NEAR, _AT_AN_EDGE = 2, 2.5


@dataclass(frozen=True)
class SequentialTest:
    """At most `false_alarms_per_day` for each GPU, as long as honest work gives no more than `signs_per_hour`.

    Signs are `spacing_s` or more apart. `usual` is the lower quartile of the held-out windows' rarity.
    """

    false_alarms_per_day: float
    signs_per_hour: float
    spacing_s: float
    usual: float

    @property
    def leak_per_s(self) -> float:
        return _ADDED * self.signs_per_hour / 3600

    @property
    def threshold(self) -> float:
        return math.log(max(24 * (1 + _ADDED) * self.signs_per_hour / self.false_alarms_per_day, math.e))


def strength_of(scores: Sequence[float]) -> float:
    """Of the best three windows in a row: the geometric mean of the two highest scores. Above 1 it is a sign."""
    pairs = (sorted(scores[n : n + 3])[-2:] for n in range(len(scores) - 1))
    return max((math.sqrt(low * min(high, _UNEVEN * low)) for low, high in pairs if low > 0), default=0.0)


def weight_of(strength: float) -> float:
    """The log likelihood ratio of a sign."""
    ratio = _ADDED * _HIDDEN_TAIL / _HONEST_TAIL * min(strength, 100) ** (_HONEST_TAIL - _HIDDEN_TAIL)
    return min(math.log1p(ratio), _HEAVIEST) if strength > 1 else 0.0


class Cusum:
    """Takes one device's readings in order, in constant memory. `level` is what an earlier run left.

    A sign for which `is_explained` holds is not counted. Each method gives the signs that a full level accuses.
    `weights` are the starts and the weights of the latest signs.
    """

    def __init__(
        self, test: SequentialTest, hop_s: float, is_explained: Callable[[Run], bool], level: float = 0.0
    ) -> None:
        self._test, self._leak, self._is_explained = test, test.leak_per_s * hop_s, is_explained
        self._recent: deque[Reading] = deque(maxlen=2 * SIDE + 1)
        self._lately: deque[float] = deque(maxlen=_LATELY)
        self._due: deque[int] = deque()
        self._held: deque[Run] = deque(maxlen=100)
        self._pushed, self._judged, self._leaked, self._level = 0, 0, 0, level
        self.weights: deque[tuple[float, float]] = deque(maxlen=1000)

    def level_at(self, moment_s: float) -> float:
        """The level without the signs from a moment on, which a run that is taken up there will find again."""
        return max(self._drained() - sum(weight for start_s, weight in self.weights if start_s >= moment_s), 0.0)

    def push(self, reading: Reading) -> Sequence[Run]:
        self._recent.append(reading)
        self._lately.append(reading.signs.rarity)
        if reading.signs.rarity > 1 or reading.signs.lean > 1:
            self._due.append(self._pushed)
        self._pushed += 1
        self._judged += reading.state != "unjudged"
        return list(self._decide()) if self._due and self._due[0] + SIDE < self._pushed else ()

    def finish(self) -> Iterator[Run]:
        while self._due:
            yield from self._decide()

    def _drained(self) -> float:
        self._level, self._leaked = max(self._level - (self._judged - self._leaked) * self._leak, 0.0), self._judged
        return self._level

    def _decide(self) -> Iterator[Run]:
        place = len(self._recent) - (self._pushed - self._due.popleft())
        if self.weights and self._recent[place].start_s < self.weights[-1][0] + self._test.spacing_s:
            return
        run, weight = self._stretch(list(self._recent), place)
        if run is None or self._is_explained(run):
            return
        if not self._drained():
            self._held.clear()
        self.weights.append((run.first.start_s, weight))
        self._held.append(run)
        self._level += weight
        if self._level >= self._test.threshold:
            self._level = self._test.threshold - _HEAVIEST / 2  # so that one slight sign more accuses nobody
            while self._held:
                yield self._held.popleft()

    def _stretch(self, recent: list[Reading], place: int) -> tuple[Run | None, float]:
        """The marked windows from one on, with gaps of at most one, and their weight."""
        rarities = [each.signs.rarity for each in recent]
        sides = (sorted(side) for side in (rarities[:place], rarities[place + 1 :]) if len(side) >= SIDE // 2)
        drift = max((side[len(side) // 4] for side in sides), default=0.0) / (_SCATTER * self._test.usual)
        if len(lately := sorted(filter(None, self._lately))) > 2 * SIDE:
            drift = max(drift, (lately[len(lately) // 4] / self._test.usual) ** _TAIL_DRIFT)
        scales = (_AT_AN_EDGE if 0 in rarities[max(n - _NEAR, 0) : n + _NEAR + 1] else 1 for n in range(len(recent)))
        scores = [max(e.signs.rarity / max(drift, s), e.signs.lean) for e, s in zip(recent, scales, strict=True)]
        own = list(takewhile(lambda n: max(scores[n : n + 2]) > 1, range(place, len(recent))))
        if scores[place] <= 1 or not (weight := weight_of(strength_of(scores[max(place - 1, 0) : own[-1] + 2]))):
            return None, 0.0
        calm = [n for n, each in enumerate(recent) if scores[n] <= 1 and each.state != "disagrees"]
        first = recent[place]
        run = Run(first, first, first, next((recent[n] for n in calm[::-1] if n < place), None))
        for number in own:
            run.add(recent[number])
        run.after = next((recent[n] for n in calm if n > own[-1]), None)
        return run, weight
