"""`attack`: search for the cheapest disguise that `verify` calls consistent."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path

from powersig import __version__
from powersig.corpus.sources import Inputs
from powersig.detection.choice import ModelChoice
from powersig.errors import InputError
from powersig.formats.atomic import atomic_write
from powersig.parallel import Progress, run_all
from powersig.redteam.result import Attack, Frontier, Round
from powersig.redteam.search import Journal, Search, all_points, frontier
from powersig.redteam.space import PROPOSERS, Space
from powersig.simulation.catalog import choose, load_catalog
from powersig.simulation.disguise import Disguise, get_evasion, known_evasions, recipe_text
from powersig.simulation.evasions import Evasion
from powersig.simulation.jobs import Job
from powersig.simulation.planning import DEFAULT_FAMILY
from powersig.workflows.attack_bench import HONEST_WORKLOADS, Site
from powersig.workflows.attack_hardening import Hardener
from powersig.workflows.criteria import ReferenceChoice, bind, open_criteria
from powersig.workflows.enroll import enroll

_CAPTURES = 3
_ENROLLED, _ENROLLED_S = 4, 60.0
_HARDENED_ON = 4


def attack(
    out: str | os.PathLike[str],
    *,
    model: ModelChoice = None,
    reference: ReferenceChoice = None,
    family: str | None = None,
    evasions: Sequence[str | Evasion] | None = None,
    trials: int = 200,
    confirm: int = 60,
    search: str | None = None,
    rounds: int = 0,
    corpora: Inputs | None = None,
    gpu: str = "h200",
    catalog: str | os.PathLike[str] | None = None,
    seed: int = 0,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Attack:
    """Attack a model, and a reference, with simulated training that is declared as inference.

    Without a `reference`, one is enrolled from the family's simulated prefill, decode and serving. `trials` disguises
    are tried, by `optuna` if it is installed or else at `random`, and the best on `confirm` fresh seeds. Each of the
    `rounds` hardens the model on what passed and attacks it again; a model of your own needs its `corpora` for that.
    The folder `out` gets the recipes, the plot and the journal from which an interrupted search resumes.
    """
    for option, value, least in (("--trials", trials, 1), ("--confirm", confirm, 1), ("--rounds", rounds, 0)):
        if value < least:
            raise InputError(option, f"{value} is too low", f"Give a whole number from {least} up")
    search = search or ("optuna" if find_spec("optuna") else "random")
    choose(PROPOSERS, search, "--search", "search")
    folder, known, family = Path(out), load_catalog(catalog), family or DEFAULT_FAMILY
    chosen = known_evasions().values() if not evasions else map(get_evasion, evasions)
    space = Space({each.name: each for each in chosen})
    screening = open_criteria("inference", model=model, reference=None, feature_set=None)
    assert screening.model is not None
    site = Site(Job("prefill", family, known.model(family)), known.gpu(gpu), {})
    hardener = Hardener(screening.model, model is None, corpora, site, known, seed, jobs, progress) if rounds else None
    enrolled = _enrol(site, model, seed) if reference is None else reference
    checking = open_criteria("inference", model=model, reference=enrolled, feature_set=None)
    if "meter" in (screening.sensor, checking.sensor):
        raise InputError(
            "attack", "simulates a current probe, and was given a meter's model or reference", "Give a probe's"
        )
    settings = {
        "model": bind(screening, model, None).model,
        "reference": reference and bind(checking, model, reference).reference,
    }
    settings |= {"family": repr(site.job), "gpu": repr(site.gpu), "seed": str(seed), "powersig": __version__}
    journal = Journal(folder / "search.json", settings)

    site, found = replace(site, targets={"screening": screening, "reference": checking}), []
    passed: list[Disguise] = []
    hardening = None
    for number in range(rounds + 1):
        name = f"round {number}" + (f" against {hardening.sha256[:12]}" if hardening else "")
        searcher = Search(name, space, site.attempt, tuple(site.targets), journal, seed, jobs, progress)
        attempt = _Attempt(searcher, site, folder / f"round-{number}" if number else folder, confirm)
        found.append(Round(number, attempt.run(trials, search), hardening))
        if hardener is None or number == rounds or not attempt.passed:
            break
        passed += attempt.passed
        hardened, hardening = hardener.harden(passed, folder / f"round-{number + 1}")
        site = replace(site, targets={"screening": replace(screening, model=hardened)})
    result = Attack("simulated", family, gpu, search, trials, seed, tuple(found), os.fspath(folder / "frontier.png"))
    _save(result, folder)
    return result


def _enrol(site: Site, model: ModelChoice, seed: int) -> ReferenceChoice:
    traces = [
        replace(
            site.trace(replace(site.job, workload=workload), _ENROLLED_S, abs(seed) * 100 + number), source=workload
        )
        for workload in HONEST_WORKLOADS
        for number in range(_ENROLLED)
    ]
    return enroll(traces, declared="inference", model=model, accept_training_like=True).reference


@dataclass
class _Attempt:
    """One round. `passed` gathers what the next one hardens on."""

    search: Search
    site: Site
    folder: Path
    confirm: int
    passed: list[Disguise] = field(default_factory=list)

    def run(self, trials: int, proposer: str) -> Mapping[str, Frontier]:
        search, site = self.search, self.site
        tried = search.explore(trials, _CAPTURES, proposer)
        if not tried:
            raise InputError(site.job.family, "cannot be trained on this GPU", "Choose a smaller model or a larger GPU")
        # These seeds are above any that the search or the enrolment draws.
        calls = [(HONEST_WORKLOADS[n % len(HONEST_WORKLOADS)], 2**40 + n) for n in range(self.confirm)]
        honest = run_all(site.honest, calls, task="Trying honest work", jobs=search.jobs, progress=search.progress)
        frontiers = {}
        for target in site.targets:
            best, confirmed = search.confirm(tried, target, self.confirm)
            points, recipe = all_points(tried, target, confirmed), self.folder / f"recipe-{target}.json"
            if best is not None:
                about = {"against": target, "family": site.job.family, "evidence": "simulated", **asdict(confirmed[-1])}
                with atomic_write(recipe) as stream:
                    stream.write(recipe_text(best, about).encode())
            verdicts = [each[target].verdict for each in honest]
            frontiers[target] = Frontier(
                cheapest=confirmed[-1] if best is not None else None,
                recipe=os.fspath(recipe) if best is not None else None,
                false_alarms=verdicts.count("violation") / len(verdicts),
                honest_inconclusive=verdicts.count("inconclusive") / len(verdicts),
                honest_recordings=len(verdicts),
                frontier=tuple(frontier(points)),
                points=tuple(points),
            )
        passes = [pair for pair in tried if not pair[1].caught["screening"]]
        self.passed = [pair[0] for pair in sorted(passes, key=lambda pair: -pair[1].throughput_kept)[:_HARDENED_ON]]
        return frontiers


def _save(result: Attack, folder: Path) -> None:
    from powersig.report.figures import save_figure  # matplotlib is slow to import
    from powersig.report.frontier_plot import plot_frontiers

    save_figure(plot_frontiers(result), folder / "frontier.png")
