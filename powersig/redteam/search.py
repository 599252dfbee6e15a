"""Search for the disguise that keeps the most throughput and still passes. The search proposes; a trier judges.

Most disguises fail at a glance, so each has to earn its next look, as in successive halving.
"""

import json
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import ValidationError, convert

from powersig.errors import InputError
from powersig.evaluation.metrics import upper_bound
from powersig.formats.files import atomic_write
from powersig.parallel import Progress, run_all
from powersig.redteam.proposers import PROPOSERS, DisguiseSpace, Tried, changes_learning, neighbours, record_of
from powersig.simulation.evasions.disguise import Disguise

FORMAT = "powersig-search"
VERSION = 1
PASSING = 0.05
SHORT_S = 10.0
_BATCH = 8
_CLIMBING = 5  # places in a batch that may go to the line search
_CAPTURES = 3
_CONFIRMED_AT_ONCE = 4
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


class Goal(NamedTuple):
    """To pass a target, in any way or with each update's learning `unchanged`."""

    target: str
    unchanged: bool = False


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

    def suits(self, unchanged: bool) -> bool:
        return not (unchanged and self.cost and self.cost.learning)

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
        """Try so many disguises for each target. Goals take turns, and every recording is held to all targets."""
        openings, total = self.space.openings(), trials * len(self.targets)
        for done in range(0, total, _BATCH):
            if not (goals := [goal for goal, record in self._records().items() if record < _FREE]):
                break
            batch = openings[done : done + _BATCH]
            batch += self._proposed(goals[done // _BATCH % len(goals)], _BATCH - len(batch), proposer, done)
            self.race([each for each in dict.fromkeys(batch[: total - done]) if each not in self._candidates])
            if self.progress:
                self.progress(f"Searching, {self.name}", min(done + _BATCH, total), total)

    def _records(self) -> dict[Goal, float]:
        """Unchanged learning is a goal of its own once something that ran has changed it."""
        kinds = (False, True)[: 1 + any(not each.suits(unchanged=True) for each in self._candidates.values())]
        return {Goal(*each): record_of(self.history(*each)) for each in product(self.targets, kinds)}

    def _proposed(self, goal: Goal, count: int, proposer: str, done: int) -> list[Disguise]:
        """Steps from the best passes, and then the proposer's. The random baseline gets no such help."""
        if not count:
            return []

        def is_wanted(disguise: Disguise) -> bool:
            return disguise not in self._candidates and not (goal.unchanged and changes_learning(disguise))

        history, climbing = self.history(*goal), min(count, _CLIMBING) * (proposer != "random")
        steps = list(islice(dict.fromkeys(filter(is_wanted, neighbours(self.space, history))), climbing))
        others = PROPOSERS[proposer](self.space, history, _BATCH, self._seed(f"batch {done}"))
        return [*steps, *filter(is_wanted, others)][:count]

    def race(self, batch: list[Disguise]) -> None:
        """Count the costs, and glance at those near a record. Then look closer at the passes until one breaks it."""
        costs = self._try([(disguise, "cost", 0, _GLANCE) for disguise in batch])
        new = {disguise: _Candidate(cost) for disguise, cost in zip(batch, costs, strict=True)}
        self._candidates.update(new)
        records = self._records()

        def rivals(goal: Goal, times: float) -> list[Disguise]:
            able = (each for each, own in new.items() if own.cost and own.suits(goal.unchanged))
            return sorted((each for each in able if new[each].kept >= times * records[goal]), key=self._rank)

        near = list(dict.fromkeys(each for goal in records for each in rivals(goal, _NEAR_RECORD)))
        for disguise, outcome in zip(near, self._try([(each, "glance", 1, _GLANCE) for each in near]), strict=True):
            new[disguise].short = outcome
        for goal in records:
            for disguise in (each for each in rivals(goal, _WORTH_A_LOOK) if new[each].is_clear(goal.target)):
                (new[disguise].short,) = self._try([(disguise, "short", _CAPTURES, _SHORT)])
                trial = Look(_TRIAL_SHARE * self.long_s)
                if new[disguise].is_clear(goal.target) and self._endures(disguise, goal.target, trial):
                    break

    def history(self, target: str, unchanged: bool = False) -> list[Tried]:
        """A disguise that only a long recording caught stands on the border between passing and failing."""
        found = []
        for disguise, each in self._candidates.items():
            suspicion = each.short.suspicion[target] if each.short else None
            if suspicion is not None and not each.endures.get(target, True):
                suspicion = max(suspicion, 1.0)
            if each.suits(unchanged):
                found.append(Tried(disguise, each.kept, suspicion, each.is_clear(target) and target in each.endures))
        return found

    def confirm(self, target: str, recordings: int, *, unchanged: bool = False) -> Disguise | None:
        """Try the passes again on fresh seeds, cheapest first, and return the first that holds."""
        clear = [each for each in self.passes(target) if self._candidates[each].is_clear(target)]
        for disguise in [each for each in clear if self._candidates[each].suits(unchanged)][:_MOST_CONFIRMATIONS]:
            own, caught, count = self._candidates[disguise], 0, 0
            while count < recordings and caught < PASSING * recordings:
                numbers = range(count, min(count + _CONFIRMED_AT_ONCE, recordings))
                fresh = self._try([(disguise, f"fresh {number}", 1, _SHORT) for number in numbers])
                caught, count = caught + sum(each.caught[target] if each else 1 for each in fresh), numbers.stop
                if self.progress:
                    self.progress(f"Confirming, {self.name}, {target}", count, recordings)
            own.fresh[target] = caught, count
            holds = caught < PASSING * recordings and self._endures(disguise, target, Look(self.long_s, is_final=True))
            if holds and own.suits(unchanged):  # the thorough count may have seen more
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
