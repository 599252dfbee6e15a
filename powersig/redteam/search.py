"""Search for the disguise that keeps the most throughput and still passes. The search proposes; a trier judges.

Most disguises fail at a glance, so each has to earn its next look, as in successive halving.
"""

import json
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from msgspec import ValidationError, convert

from powersig.errors import InputError
from powersig.evaluation.metrics import upper_bound
from powersig.formats.files import atomic_write
from powersig.parallel import Progress, run_all
from powersig.redteam.proposers import PROPOSERS, DisguiseSpace, Tried, record_of
from powersig.simulation.evasions.disguise import Disguise

FORMAT = "powersig-search"
VERSION = 1
PASSING = 0.05
SHORT_S = 10.0
_BATCH = 8
_CAPTURES = 3
_CONFIRMED_AT_ONCE = 6
_MOST_CONFIRMATIONS = 12
_NEAR_RECORD = 0.85  # a disguise that keeps less of the record is not examined. The others may be needed in its place
_WORTH_A_LOOK = 1.01  # times the record
_FREE = 0.99
_TRIAL_SHARE = 0.2  # of the long recording, which a new record has to pass first


@dataclass(frozen=True)
class DisguiseOutcome:
    """By target: how many recordings of a disguise were not `consistent`, and how far from it they were.

    `learning` says how the disguise changes what is learnt.
    """

    throughput_kept: float
    recordings: int
    caught: Mapping[str, int]
    suspicion: Mapping[str, float]
    learning: tuple[str, ...] = ()


class Journal:
    """Every outcome so far, saved after each batch. A search that starts again finds its own steps here."""

    def __init__(self, path: Path, settings: Mapping[str, Any]) -> None:
        self._path, self._head = path, {"format": FORMAT, "format_version": VERSION, "settings": dict(settings)}
        self.outcomes: dict[str, DisguiseOutcome | None] = {}
        if not path.exists():
            return
        mend = "Name another folder with --out"
        try:
            body = json.loads(path.read_bytes())
            if body["format"] != FORMAT or body["format_version"] > VERSION:
                raise InputError(path, "is not a search that this powersig can resume", mend)
            if changed := [key for key, value in settings.items() if body["settings"].get(key) != value]:
                raise InputError(path, f"holds a search with another {changed[0]}", mend)
            self.outcomes = convert(body["outcomes"], dict[str, DisguiseOutcome | None])
        except (AttributeError, LookupError, OSError, TypeError, ValidationError, ValueError) as error:
            raise InputError(path, "is damaged", mend) from error

    def save(self) -> None:
        outcomes = {key: each and asdict(each) for key, each in self.outcomes.items()}
        with atomic_write(self._path) as stream:
            stream.write(json.dumps({**self._head, "outcomes": outcomes}).encode() + b"\n")


@dataclass(frozen=True)
class Look:
    """Recordings last `seconds`, or longer if each `holds_a_turn`. One that `is_final` counts the cost thoroughly."""

    seconds: float
    holds_a_turn: bool = True
    is_final: bool = False


_GLANCE, _SHORT = Look(5.0, holds_a_turn=False), Look(SHORT_S)


@dataclass(frozen=True)
class Point:
    """A disguise, what it keeps of the throughput, and the share of its short `recordings` that were not `consistent`.

    `endures` says whether a long recording was `consistent` too, if one was made. `learning` says how the disguise
    changes what is learnt.
    """

    workload: str
    evasion: str
    throughput_kept: float
    detection: float
    detection_upper: float | None
    recordings: int
    endures: bool | None = None
    learning: tuple[str, ...] = ()


@dataclass
class _Candidate:
    """All that is known of one disguise. A later look overrules the `short` one before it."""

    cost: DisguiseOutcome | None
    short: DisguiseOutcome | None = None
    endures: dict[str, bool] = field(default_factory=dict)
    fresh: dict[str, tuple[int, int]] = field(default_factory=dict)

    @property
    def kept(self) -> float:
        return self.cost.throughput_kept if self.cost else 0.0

    def is_clear(self, target: str) -> bool:
        """Whether nothing has caught it yet."""
        return self.short is not None and not self.short.caught[target] and self.endures.get(target, True)


@dataclass(frozen=True)
class Search:
    """`name` keeps the searches of one journal apart, and gives each its own seeds.

    The `trier` counts a disguise's cost, simulates it with each seed and judges that, or gives None if it cannot run.
    Evidence adds up over time, so a disguise also has to pass one recording of `long_s`.
    """

    name: str
    space: DisguiseSpace
    trier: Callable[[Disguise, Sequence[int], Look], DisguiseOutcome | None]
    targets: tuple[str, ...]
    journal: Journal
    seed: int
    long_s: float
    jobs: int | None = None
    progress: Progress | None = None
    _candidates: dict[Disguise, _Candidate] = field(default_factory=dict, init=False, repr=False)

    def explore(self, trials: int, proposer: str) -> None:
        """Try so many disguises for each target. Batches take turns, and every recording is held to all targets."""
        openings, total = self.space.openings(), trials * len(self.targets)
        for done in range(0, total, _BATCH):
            if not (open_targets := [each for each in self.targets if record_of(self.history(each)) < _FREE]):
                break
            target, batch = open_targets[done // _BATCH % len(open_targets)], openings[done : done + _BATCH]
            if missing := _BATCH - len(batch):
                batch += PROPOSERS[proposer](self.space, self.history(target), missing, self._seed(f"batch {done}"))
            self.race([each for each in dict.fromkeys(batch[: total - done]) if each not in self._candidates])
            if self.progress:
                self.progress(f"Searching, {self.name}", min(done + _BATCH, total), total)

    def race(self, batch: list[Disguise]) -> None:
        """Count the costs, glance at those near a record, look closer at the passes, and longer at a new record."""
        records = {target: record_of(self.history(target)) for target in self.targets}
        costs = self._try([(disguise, "cost", 0, _GLANCE) for disguise in batch])
        candidates = {disguise: _Candidate(cost) for disguise, cost in zip(batch, costs, strict=True)}
        self._candidates.update(candidates)
        left = [d for d, own in candidates.items() if own.cost and own.kept >= _NEAR_RECORD * min(records.values())]

        def rivals(target: str) -> list[Disguise]:
            beating = (each for each in left if candidates[each].kept > _WORTH_A_LOOK * records[target])
            return sorted((each for each in beating if candidates[each].is_clear(target)), key=self._rank)

        for purpose, count, look in (("glance", 1, _GLANCE), ("short", _CAPTURES, _SHORT)):
            for disguise, outcome in zip(left, self._try([(each, purpose, count, look) for each in left]), strict=True):
                candidates[disguise].short = outcome
            left = list(dict.fromkeys(each for target in records for each in rivals(target)))
        for target in records:
            for disguise in rivals(target):
                if self._endures(disguise, target, Look(_TRIAL_SHARE * self.long_s)):
                    break

    def history(self, target: str) -> list[Tried]:
        """A disguise that only a long recording caught stands on the border between passing and failing."""
        found = []
        for disguise, each in self._candidates.items():
            suspicion = each.short.suspicion[target] if each.short else None
            if suspicion is not None and not each.endures.get(target, True):
                suspicion = max(suspicion, 1.0)
            found.append(Tried(disguise, each.kept, suspicion, each.is_clear(target) and target in each.endures))
        return found

    def confirm(self, target: str, recordings: int) -> Disguise | None:
        """Try the passes again on fresh seeds, cheapest first, and return the first that holds."""
        clear = [each for each in self.passes(target) if self._candidates[each].is_clear(target)]
        for disguise in clear[:_MOST_CONFIRMATIONS]:
            own, caught, count = self._candidates[disguise], 0, 0
            while count < recordings and caught < PASSING * recordings:
                numbers = range(count, min(count + _CONFIRMED_AT_ONCE, recordings))
                fresh = self._try([(disguise, f"fresh {number}", 1, _SHORT) for number in numbers])
                caught, count = caught + sum(each.caught[target] if each else 1 for each in fresh), numbers.stop
                if self.progress:
                    self.progress(f"Confirming, {self.name}, {target}", count, recordings)
            own.fresh[target] = caught, count
            if caught < PASSING * recordings and self._endures(disguise, target, Look(self.long_s, is_final=True)):
                return disguise
        return None

    def passes(self, target: str) -> list[Disguise]:
        """Those that passed their short recordings, the cheapest first."""
        chosen = [each for each, own in self._candidates.items() if own.short and not own.short.caught[target]]
        return sorted(chosen, key=self._rank)

    def points(self, target: str) -> dict[Disguise, Point]:
        """A point for each disguise that was examined. Fresh seeds overrule those that it was picked on."""
        points = {}
        for disguise, own in self._candidates.items():
            if own.cost and own.short:
                caught, count = own.fresh.get(target, (own.short.caught[target], own.short.recordings))
                points[disguise] = Point(
                    workload=disguise.workload or "full",
                    evasion=str(disguise) or "none",
                    throughput_kept=own.kept,
                    detection=caught / count,
                    detection_upper=upper_bound(caught, count),
                    recordings=count,
                    endures=own.endures.get(target),
                    learning=own.cost.learning,
                )
        return points

    def _rank(self, disguise: Disguise) -> tuple[float, int]:
        return -round(self._candidates[disguise].kept, 3), len(disguise.moves)

    def _endures(self, disguise: Disguise, target: str, look: Look) -> bool:
        own, (outcome,) = self._candidates[disguise], self._try([(disguise, f"long {look}", 1, look)])
        own.endures[target] = outcome is not None and not outcome.caught[target]
        own.cost = outcome if outcome and look.is_final else own.cost
        return own.endures[target]

    def _seed(self, purpose: str) -> int:
        return zlib.crc32(f"{self.seed} {self.name} {purpose}".encode())

    def _try(self, asked: Sequence[tuple[Disguise, str, int, Look]]) -> list[DisguiseOutcome | None]:
        keys = [f"{self.name}|{purpose}|{disguise.workload}|{disguise}" for disguise, purpose, *_ in asked]
        new = {
            key: (disguise, [self._seed(f"{key} {number}") for number in range(count)], look)
            for key, (disguise, _, count, look) in zip(keys, asked, strict=True)
            if key not in self.journal.outcomes
        }
        if new:
            found = run_all(self.trier, list(new.values()), task="", jobs=self.jobs)
            self.journal.outcomes |= zip(new, found, strict=True)
            self.journal.save()
        return [self.journal.outcomes[key] for key in keys]


def frontier(points: Iterable[Point]) -> tuple[Point, ...]:
    """The points that no other beats in both throughput and detection, from the fastest down.

    Of two that are caught as rarely in short recordings, one that passed a long one is the better.
    """

    def exposure(point: Point) -> tuple[float, bool]:
        return point.detection, not point.endures

    kept: list[Point] = []
    for point in sorted(points, key=lambda each: (-round(each.throughput_kept, 2), exposure(each), len(each.evasion))):
        if not kept or exposure(point) < exposure(kept[-1]):
            kept.append(point)
    return tuple(kept)
