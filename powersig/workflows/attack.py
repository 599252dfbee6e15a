"""`attack`: search for the cheapest disguise that `verify` calls consistent."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from powersig import __version__
from powersig.audit.opening import ReferenceChoice, open_criteria
from powersig.audit.signing.bindings import bind
from powersig.corpus.sources import Inputs
from powersig.detection.model_file import ModelChoice
from powersig.errors import InputError
from powersig.parallel import Progress, check_jobs
from powersig.redteam.attack import Attack, Attacker
from powersig.redteam.hardening import Hardener
from powersig.redteam.proposers import DEFAULT_PROPOSER, PROPOSERS, space_of
from powersig.redteam.search import SHORT_S, Journal
from powersig.redteam.site import Site
from powersig.simulation.catalog import choose, load_catalog
from powersig.simulation.evasions.interface import Evasion
from powersig.simulation.planning import DEFAULT_FAMILY, Job
from powersig.workflows.enroll import enroll

_LONGEST_S = 86_400


def attack(
    out: str | os.PathLike[str],
    *,
    model: ModelChoice = None,
    reference: ReferenceChoice = None,
    family: str | None = None,
    evasions: Sequence[str | Evasion] | None = None,
    trials: int = 200,
    confirm: int = 60,
    long_s: float | None = None,
    target: str | None = None,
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

    Without a `reference`, one is enrolled from the family's simulated prefill, decode and serving. A `target`,
    `screening` or `reference`, leaves out the other. `trials` disguises are tried for each, by `evolve`, `optuna` or
    at `random`. The best has to pass `confirm` fresh short recordings, and one of `long_s`, by default half as long as
    those together. `evasions` may name a `file.py` for all that it defines, and `all` for the usual ones.

    Each of the `rounds` hardens the model on what passed and attacks it again; a model with no waveform part needs its
    `corpora` for that. The folder `out` gets the recipes, the plot and the journal from which a search resumes.
    """
    for option, value, least in (("--trials", trials, 1), ("--confirm", confirm, 1), ("--rounds", rounds, 0)):
        if value < least:
            raise InputError(option, f"{value} is too low", f"Give a whole number from {least} up")
    if long_s is not None and not SHORT_S <= long_s <= _LONGEST_S:
        raise InputError("--long", f"{long_s:g} is out of range", f"Give {SHORT_S:g} to {_LONGEST_S:,} seconds")
    choose(dict.fromkeys(("screening", "reference")), target or "screening", "--target", "target")
    if (target == "reference" and rounds) or (target == "screening" and reference is not None):
        raise InputError(
            "--rounds" if rounds else "--reference", f"does not go with --target {target}", "Leave one out"
        )
    choose(PROPOSERS, search := search or DEFAULT_PROPOSER, "--search", "search")
    check_jobs(jobs)
    folder, known, family, space = Path(out), load_catalog(catalog), family or DEFAULT_FAMILY, space_of(evasions)
    site = Site(Job("prefill", family, known.model(family)), known.gpu(gpu), {})
    targets = {"screening": open_criteria("inference", model=model, reference=None, feature_set=None)}
    if reference is not None:
        targets["reference"] = open_criteria("inference", model=model, reference=reference, feature_set=None)
    if any(each.sensor == "meter" for each in targets.values()):
        cause = "simulates a current probe, and was given a meter's model or reference"
        raise InputError("attack", cause, "Give a probe's")
    screening = targets["screening"]
    assert screening.model is not None
    hardener = Hardener(screening.model, corpora, site, known, seed, jobs, progress) if rounds else None
    settings = {
        "model": bind(screening, model, None).model,
        "reference": reference and bind(targets["reference"], model, reference).reference,
    }
    settings |= {"family": repr(site.job), "gpu": repr(site.gpu), "seed": str(seed), "powersig": __version__}
    journal = Journal(folder / "search.json", settings | {"target": target})
    if reference is None and target != "screening":
        enrolled = enroll(site.enrolment(seed), declared="inference", model=model, accept_training_like=True, jobs=jobs)
        targets["reference"] = open_criteria("inference", model=model, reference=enrolled.reference, feature_set=None)

    site = replace(site, targets={target: targets[target]} if target else targets)
    long_s = max(confirm / 2, 1) * SHORT_S if long_s is None else long_s
    attacker = Attacker(space, search, trials, confirm, long_s, seed, journal, folder, jobs, progress)
    found, free = attacker.rounds(site, hardener, rounds), {} if evasions else attacker.without_gradients(site)
    result = Attack("simulated", family, gpu, search, trials, seed, found, str(folder / "frontier.png"), long_s, free)
    _plot(result)
    return result


def _plot(result: Attack) -> None:
    from powersig.report.figures import save_figure  # matplotlib is slow to import
    from powersig.report.studies import plot_frontiers

    save_figure(plot_frontiers(result), Path(result.plot))
