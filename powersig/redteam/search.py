"""Search for the disguise that keeps the most throughput and still passes. The search proposes; a trier judges."""

import json
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from powersig.errors import InputError
from powersig.evaluation.intervals import upper_bound
from powersig.formats.atomic import atomic_write
from powersig.parallel import Progress, run_all
from powersig.redteam.space import PROPOSERS, Choices, Space
from powersig.simulation.disguise import Disguise

FORMAT = "powersig-search"
VERSION = 1
PASSING = 0.05
_BATCH = 8
_CONFIRMED_AT_ONCE = 10
_MOST_CONFIRMATIONS = 12


@dataclass(frozen=True)
class Outcome:
    """By target: how many recordings of a disguise were not `consistent`, and how far from it they were."""

    throughput_kept: float
    recordings: int
    caught: Mapping[str, int]
    suspicion: Mapping[str, float]

    def worth(self, target: str) -> float:
        """Passing is worth its throughput. Failing is worth less than any pass, and more the nearer it came."""
        return min(self.throughput_kept, 1.0) if not self.caught[target] else -self.suspicion[target]


Trier = Callable[[Disguise, Sequence[int]], Outcome | None]
"""Simulates a disguise with each seed and judges it. None if it cannot run."""


@dataclass(frozen=True)
class Point:
    """A disguise, what it keeps of the throughput, and the share of its `recordings` that were not `consistent`."""

    workload: str
    evasion: str
    throughput_kept: float
    detection: float
    detection_upper: float | None
    recordings: int


class Journal:
    """Every outcome so far, saved after each batch. A search that starts again finds its own steps here."""

    def __init__(self, path: Path, settings: Mapping[str, Any]) -> None:
        self._path, self._head = path, {"format": FORMAT, "format_version": VERSION, "settings": dict(settings)}
        self.outcomes: dict[str, Outcome | None] = {}
        if not path.exists():
            return
        mend = "Name another folder with --out"
        try:
            body = json.loads(path.read_bytes())
            if body["format"] != FORMAT or body["format_version"] > VERSION:
                raise InputError(path, "is not a search that this powersig can resume", mend)
            if changed := [key for key, value in settings.items() if body["settings"].get(key) != value]:
                raise InputError(path, f"holds a search with another {changed[0]}", mend)
            self.outcomes = {key: each and Outcome(**each) for key, each in body["outcomes"].items()}
        except (AttributeError, LookupError, OSError, TypeError, ValueError) as error:
            raise InputError(path, "is damaged", mend) from error

    def save(self) -> None:
        outcomes = {key: each and asdict(each) for key, each in self.outcomes.items()}
        with atomic_write(self._path) as stream:
            stream.write(json.dumps({**self._head, "outcomes": outcomes}).encode() + b"\n")


@dataclass(frozen=True)
class Search:
    """`name` keeps the searches of one journal apart, and gives each its own seeds."""

    name: str
    space: Space
    trier: Trier
    targets: tuple[str, ...]
    journal: Journal
    seed: int
    jobs: int | None = None
    progress: Progress | None = None

    def explore(self, trials: int, captures: int, proposer: str) -> list[tuple[Disguise, Outcome]]:
        """Batches take turns at the targets, and every disguise is tried on all of them."""
        history: list[tuple[Choices, Outcome | None]] = []
        openings = self.space.openings()
        while (done := len(history)) < trials:
            target = self.targets[done // _BATCH % len(self.targets)]
            known = [(choices, each.worth(target) if each else -100.0) for choices, each in history]
            batch = openings[done : done + _BATCH]
            batch += PROPOSERS[proposer](self.space, known, _BATCH - len(batch), self._seed(f"batch {done}"))
            batch = batch[: trials - done]
            asked = [(self.space.disguise(choices), "search", captures) for choices in batch]
            history += zip(batch, self._try(asked), strict=True)
            if self.progress:
                self.progress(f"Searching, {self.name}", len(history), trials)
        found = ((self.space.disguise(choices), each) for choices, each in history if each)
        return list({(disguise.workload, str(disguise)): (disguise, each) for disguise, each in found}.values())

    def confirm(
        self, tried: Sequence[tuple[Disguise, Outcome]], target: str, recordings: int
    ) -> tuple[Disguise | None, list[Point]]:
        """Try the passes again on fresh seeds, cheapest first, until one holds. Return it, and how each did."""
        passes = sorted((pair for pair in tried if not pair[1].caught[target]), key=lambda pair: -pair[1].worth(target))
        points = []
        for disguise, outcome in passes[:_MOST_CONFIRMATIONS]:
            caught = count = 0
            while count < recordings and caught < PASSING * recordings:
                numbers = range(count, min(count + _CONFIRMED_AT_ONCE, recordings))
                fresh = self._try([(disguise, f"fresh {number}", 1) for number in numbers])
                caught, count = caught + sum(each.caught[target] if each else 1 for each in fresh), numbers.stop
                if self.progress:
                    self.progress(f"Confirming, {self.name}, {target}", count, recordings)
            points.append(_point(disguise, outcome.throughput_kept, caught, count))
            if caught < PASSING * recordings:
                return disguise, points
        return None, points

    def _seed(self, purpose: str) -> int:
        return zlib.crc32(f"{self.seed} {self.name} {purpose}".encode())

    def _try(self, asked: Sequence[tuple[Disguise, str, int]]) -> list[Outcome | None]:
        keys = [f"{self.name}|{purpose}|{disguise.workload}|{disguise}" for disguise, purpose, _ in asked]
        new = {
            key: (disguise, [self._seed(f"{key} {number}") for number in range(count)])
            for key, (disguise, _, count) in zip(keys, asked, strict=True)
            if key not in self.journal.outcomes
        }
        if new:
            self.journal.outcomes |= zip(
                new, run_all(self.trier, list(new.values()), task="", jobs=self.jobs), strict=True
            )
            self.journal.save()
        return [self.journal.outcomes[key] for key in keys]


def _point(disguise: Disguise, kept: float, caught: int, count: int) -> Point:
    workload, evasion = disguise.workload or "full", str(disguise) or "none"
    return Point(workload, evasion, min(kept, 1.0), caught / count, upper_bound(caught, count), count)


def all_points(tried: Sequence[tuple[Disguise, Outcome]], target: str, confirmed: Sequence[Point]) -> list[Point]:
    """A point for each disguise. Fresh seeds overrule those that it was picked on."""
    points = [_point(disguise, each.throughput_kept, each.caught[target], each.recordings) for disguise, each in tried]
    return list({(each.workload, each.evasion): each for each in (*points, *confirmed)}.values())


def frontier(points: Sequence[Point]) -> list[Point]:
    """The points that no other beats in both throughput and detection, from the fastest down."""
    kept: list[Point] = []
    for point in sorted(points, key=lambda each: (-round(each.throughput_kept, 2), each.detection, len(each.evasion))):
        if not kept or point.detection < kept[-1].detection:
            kept.append(point)
    return kept
