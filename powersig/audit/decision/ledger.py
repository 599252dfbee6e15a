"""Account for every moment of a recording, by the best of the overlapping windows that cover it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from powersig.audit.verdict import Reading

AGREES, DISAGREES, GAPS = "agrees", "disagrees", "gaps"
# Windows are cut on a grid of samples, so neighbours can miss each other by a few of them.
_SLACK = 1e-3


@dataclass
class Coverage:
    """Time that is all of one `kind`: agrees, disagrees, or why it was not judged. `before` is the kind before it."""

    kind: str
    detail: str
    start_s: float
    end_s: float
    before: str | None


class Ledger:
    """Windows come in the order of their starts, so the time before the latest start is settled.

    Each method gives a pair whenever the kind changes: the stretch that ended and the one that began. One is None at
    either end of the recording.
    """

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._reach: dict[str, Reading] = {}
        self._open: Coverage | None = None
        self._settled_s: float | None = None

    def push(self, reading: Reading) -> Iterable[tuple[Coverage | None, Coverage | None]]:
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
            covering = [kind for kind, reading in self._reach.items() if reading.end_s > now_s]
            kind = min(covering, key=lambda each: (each != AGREES, each != DISAGREES), default=GAPS)
            reading = self._reach[kind] if covering else None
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
