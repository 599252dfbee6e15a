"""Attack a site, harden its model on what passed, and attack again."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from powersig.errors import InputError
from powersig.formats.files import atomic_write
from powersig.parallel import Progress, run_all
from powersig.redteam.hardening import Hardener
from powersig.redteam.journal import Journal
from powersig.redteam.result import CAVEAT, Frontier, Round
from powersig.redteam.search import SHORT_S, Point, Search, frontier
from powersig.redteam.site import HONEST_WORKLOADS, Site
from powersig.redteam.space import NO_GRADIENTS, Space
from powersig.simulation.evasions.disguise import Disguise, disguise_text, parse_disguise

_HARDENED_ON = 8
_NO_GRADIENTS = (("full", ""), ("full", "+rare_update:passes=16+spread_update"), ("lora", ""))
_HONEST_SEED = 2**40  # above any that the search or the enrolment draws


@dataclass(frozen=True)
class Attacker:
    """The settings that all rounds share. `folder` gets the recipes."""

    space: Space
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
        found, passed, hardening = list[Round](), list[Disguise](), None
        for number in range(more + 1):
            name = f"round {number}" + (f" against {hardening.sha256[:12]}" if hardening else "")
            search = self._search(name, site)
            search.explore(self.trials, self.proposer)
            found.append(Round(number, self._frontiers(search, site, self._folder(number)), hardening))
            if hardener is None or number == more or not (new := search.passes("screening")[:_HARDENED_ON]):
                break
            passed += new
            hardened, hardening = hardener.harden(passed, self._folder(number + 1))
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

    def _folder(self, number: int) -> Path:
        return self.folder / f"round-{number}" if number else self.folder

    def _frontiers(self, search: Search, site: Site, folder: Path) -> Mapping[str, Frontier]:
        if not search.points(next(iter(site.targets))):
            raise InputError(site.job.family, "cannot be trained on this GPU", "Choose a smaller model or a larger GPU")
        calls = [(HONEST_WORKLOADS[n % len(HONEST_WORKLOADS)], SHORT_S, _HONEST_SEED + n) for n in range(self.confirm)]
        calls.append(("serving", self.long_s, _HONEST_SEED - 1))
        *honest, long = run_all(site.honest, calls, task="Trying honest work", jobs=self.jobs, progress=self.progress)
        frontiers = {}
        for target in site.targets:
            best, recipe = search.confirm(target, self.confirm), folder / f"recipe-{target}.json"
            points, verdicts = search.points(target), [each[target] for each in honest]
            if best is None:
                recipe.unlink(missing_ok=True)  # of a search with other settings
            else:
                about = {"against": target, "family": site.job.family, "evidence": "simulated", **asdict(points[best])}
                with atomic_write(recipe) as stream:
                    stream.write(disguise_text(best, about | {"note": CAVEAT}).encode())
            frontiers[target] = Frontier(
                cheapest=None if best is None else points[best],
                recipe=None if best is None else os.fspath(recipe),
                false_alarms=verdicts.count("violation") / len(verdicts),
                honest_inconclusive=verdicts.count("inconclusive") / len(verdicts),
                honest_recordings=len(verdicts),
                frontier=tuple(frontier(list(points.values()))),
                points=tuple(points.values()),
                honest_long=long[target],
            )
        return frontiers
