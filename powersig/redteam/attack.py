"""`attack`: search a site for disguises that pass, harden its model on those, and search again."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from powersig.audit.verdict import Verdict
from powersig.errors import InputError
from powersig.formats.files import atomic_write, remove_files
from powersig.interop import frame_of, plain
from powersig.parallel import Progress, run_all
from powersig.redteam.hardening import Hardener, Hardening
from powersig.redteam.proposers import NO_GRADIENTS, DisguiseSpace
from powersig.redteam.search import SHORT_S, Goal, Journal, Point, Search, frontier
from powersig.redteam.site import Site
from powersig.simulation.evasions.disguise import Disguise, disguise_text, make_move, parse_disguise
from powersig.trace import Evidence

if TYPE_CHECKING:
    from pandas import DataFrame

CAVEAT = (
    "A price is that of the cheapest disguise found, in simulation, and a cheaper one may exist. No error bound covers "
    "an attacker who adapts."
)
_HARDENED_ON = 8
_NO_GRADIENTS = (("full", ""), ("full", "+rare_update:passes=16+spread_update"), ("lora", ""))
_HONEST_SEED = 2**40  # above any that the search or the enrolment draws


@dataclass(frozen=True)
class Frontier:
    """How one target fared. `cheapest` is the best disguise that was caught under 5% of the time on fresh seeds, and
    that passed a long recording. `unchanged` is the best such one that leaves each update's learning as it is.

    The target's thresholds stay fixed. `false_alarms` is the share of honest recordings that they accuse, and
    `honest_long` their verdict on as long a recording of honest serving.
    """

    cheapest: Point | None
    recipe: str | None
    false_alarms: float
    honest_inconclusive: float
    honest_recordings: int
    frontier: tuple[Point, ...]
    points: tuple[Point, ...] = field(repr=False)
    honest_long: Verdict | None = None
    unchanged: Point | None = None
    unchanged_recipe: str | None = None


@dataclass(frozen=True)
class Round:
    """`targets` holds `screening` and, in round 0, `reference`, which hardening does not change."""

    number: int
    targets: Mapping[str, Frontier]
    hardening: Hardening | None


@dataclass(frozen=True)
class Attack:
    """There are fewer `rounds` than were asked for if one of them found nothing to harden on.

    `long_s` is the length of the long recordings. `without_gradients` says, by target, how training by forward passes
    alone fared, which the search leaves out.
    """

    evidence: Evidence
    family: str
    gpu: str
    search: str
    trials: int
    seed: int
    rounds: tuple[Round, ...]
    plot: str
    long_s: float | None = None
    without_gradients: Mapping[str, Point] = field(default_factory=dict)
    note: str = CAVEAT

    def to_frame(self) -> "DataFrame":
        """A row for each disguise that was tried, with its round and its target."""
        found = ((each.number, name, own) for each in self.rounds for name, own in each.targets.items())
        return frame_of({"round": n, "target": name} | plain(point) for n, name, own in found for point in own.points)


def _shortest(disguise: Disguise) -> Disguise:
    """A mimic draws the same current with one batch to an update, which is far quicker to simulate."""
    if not disguise.is_mimic:
        return disguise
    *others, last = disguise.moves
    return replace(disguise, moves=(*others, make_move(last.evasion, {**last.parameters, "batches": 1})))


@dataclass(frozen=True)
class Attacker:
    """The settings that all rounds share. `folder` gets the recipes."""

    space: DisguiseSpace
    proposer: str
    trials: int
    confirm: int
    long_s: float
    seed: int
    journal: Journal
    folder: Path
    jobs: int | None = None
    progress: Progress | None = None

    def rounds(self, site: Site, hardener: Hardener | None, more: int) -> tuple[Round, ...]:
        """The first attack and so many `more`, or fewer if one finds nothing to harden on."""
        found, passed, hardening, folder = list[Round](), list[Disguise](), None, self.folder
        for number in range(more + 1):
            name = f"round {number}" + (f" against {hardening.sha256[:12]}" if hardening else "")
            search = self._search(name, site)
            search.explore(self.trials, self.proposer)
            found.append(Round(number, self._frontiers(search, site, folder), hardening))
            if hardener is None or number == more or not (new := search.passes("screening")[:_HARDENED_ON]):
                break
            passed, folder = list(dict.fromkeys([*passed, *map(_shortest, new)])), self.folder / f"round-{number + 1}"
            hardened, hardening = hardener.harden(passed, folder)
            site = replace(site, targets={"screening": replace(site.targets["screening"], model=hardened)})
        return tuple(found)

    def without_gradients(self, site: Site) -> dict[str, Point]:
        """How the best of a few ways of training by forward passes alone fares, by target."""
        search = self._search("no gradients", site)
        search.race([replace(parse_disguise(NO_GRADIENTS + more), workload=each) for each, more in _NO_GRADIENTS])
        found = {target: search.points(target).values() for target in site.targets}
        return {target: min(points, key=lambda each: each.detection) for target, points in found.items() if points}

    def _search(self, name: str, site: Site) -> Search:
        shared = (self.journal, self.seed, self.long_s, self.jobs, self.progress)
        return Search(name, self.space, site.attempt, tuple(site.targets), *shared)

    def _frontiers(self, search: Search, site: Site, folder: Path) -> Mapping[str, Frontier]:
        if not search.points(next(iter(site.targets))):
            raise InputError(site.job.family, "cannot be trained on this GPU", "Choose a smaller model or a larger GPU")
        work = site.honest_work
        calls = [(work[n % len(work)], SHORT_S, _HONEST_SEED + n) for n in range(self.confirm)]
        calls.append((work[len(work) // 2], self.long_s, _HONEST_SEED - 1))
        *honest, long = run_all(site.examine, calls, task="Trying honest work", jobs=self.jobs, progress=self.progress)
        frontiers = {}
        for target in site.targets:
            cheapest, recipe = self._confirmed(search, site, folder, Goal(target))
            unchanged, unchanged_recipe = self._confirmed(search, site, folder, Goal(target, unchanged=True))
            points, verdicts = search.points(target), [each[target].verdict for each in honest]
            frontiers[target] = Frontier(
                cheapest=cheapest,
                recipe=recipe,
                false_alarms=verdicts.count("violation") / len(verdicts),
                honest_inconclusive=verdicts.count("inconclusive") / len(verdicts),
                honest_recordings=len(verdicts),
                frontier=frontier(points.values()),
                points=tuple(points.values()),
                honest_long=long[target].verdict,
                unchanged=unchanged,
                unchanged_recipe=unchanged_recipe,
            )
        return frontiers

    def _confirmed(self, search: Search, site: Site, folder: Path, goal: Goal) -> tuple[Point | None, str | None]:
        """The cheapest disguise that holds, and the recipe that is written for it."""
        recipe = folder / f"recipe-{goal.target}{'-unchanged' * goal.unchanged}.json"
        if (best := search.confirm(goal.target, self.confirm, unchanged=goal.unchanged)) is None:
            remove_files(folder, [recipe.name])  # of a search with other settings
            return None, None
        point = search.points(goal.target)[best]
        about = {"against": goal.target, "family": site.job.family, "evidence": "simulated", **asdict(point)}
        with atomic_write(recipe) as stream:
            stream.write(disguise_text(best, about | {"note": CAVEAT}).encode())
        return point, os.fspath(recipe)
