"""Hide training from a detector: score evasions, search for new ones, and harden against them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from powersig import __version__
from powersig.api import PathName, check_output, check_range, documented
from powersig.api.research import refuse_with_model
from powersig.errors import InputError
from powersig.parallel import Progress, check_jobs
from powersig.trace import ReadOptions

if TYPE_CHECKING:
    from powersig.audit.opening import ReferenceChoice
    from powersig.corpus.sources import Inputs
    from powersig.detection.model import Model
    from powersig.detection.model_file import ModelChoice
    from powersig.features.feature_set import FeatureChoice
    from powersig.redteam.attack import Attack
    from powersig.redteam.hardening import Guard
    from powersig.redteam.scoring import RedTeaming
    from powersig.simulation.evasions.interface import Evasion


@documented()
def red_team(
    corpora: Inputs | None = None,
    *,
    model: ModelChoice = None,
    recipe: object = None,
    feature_set: FeatureChoice | None = None,
    by_kind: bool = False,
    waveforms: bool = False,
    folds: int | None = None,
    shuffles: int | None = None,
    seed: int = 0,
    window_s: float | None = None,
    hop_s: float | None = None,
    options: ReadOptions | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> RedTeaming:
    """Score each evasion in a corpus on detectors that have seen neither the strategy nor the family.

    A recording is an evasion if its `kind` is `evasion`, and `strategy` names it.

    Parameters
    ----------
    model : file or Model
        Score this model as it is, or `shipped`, and fit nothing.
    by_kind : bool
        Hold out whole kinds of strategy, such as cover.
    waveforms : bool
        Score what `train` would fit as a waveform part: boosted trees on the structure features.

    Examples
    --------
    >>> sorted(powersig.red_team(recipe="baseline", folds=2, shuffles=1, jobs=1).strategies)
    ['chunked_opt', 'dilute', 'lora_dilute', 'throttle']
    """
    from powersig.corpus.dataset import load_corpus
    from powersig.corpus.sources import EMBEDDED_TABLES, open_sources
    from powersig.detection.model_file import open_model
    from powersig.detection.recipes import WAVEFORM_RECIPE
    from powersig.evaluation.outcomes import count_outcomes
    from powersig.evaluation.protocol import Protocol
    from powersig.evaluation.training import WAVEFORM_SET
    from powersig.redteam.scoring import RedTeaming, score_evasions

    if model is not None:
        refuse_with_model(
            recipe=recipe, folds=folds, shuffles=shuffles, window=window_s, by_kind=by_kind, waveforms=waveforms
        )
        loaded, chosen = open_model(model, feature_set)
        given = EMBEDDED_TABLES if corpora is None else corpora
        sources = open_sources(given, options or ReadOptions(), feature_set=chosen, labelled=True)
        found = count_outcomes(loaded, chosen, sources, hop_s=hop_s, jobs=jobs, progress=progress)
        return RedTeaming.of_model(found, chosen.name)
    if waveforms:
        if feature_set is not None:
            raise InputError("--set", "does not go with --waveforms, which has its own features", "Leave it out")
        recipe, feature_set = WAVEFORM_RECIPE if recipe is None else recipe, WAVEFORM_SET
    corpus = load_corpus(
        corpora,
        feature_set,
        evasions=True,
        rescue=not waveforms,
        structure=True,
        window_s=window_s,
        hop_s=hop_s,
        options=options,
        jobs=jobs,
        progress=progress,
    )
    overlap = corpus.feature_set.window_s / hop_s if hop_s else 1.0
    protocol = Protocol(folds, shuffles, seed, jobs, progress)
    return score_evasions(corpus, recipe, protocol, overlap=overlap, by_kind=by_kind)


@documented()
def attack(
    out: PathName,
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
    catalog: PathName | None = None,
    seed: int = 0,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Attack:
    """Search, in simulation, for the cheapest disguise that `verify` calls consistent. Run it again to resume.

    Parameters
    ----------
    out : folder
        For the recipes, the plot, and the journal to resume from.
    reference : file or Reference
        Default: one of the family's simulated prefill, and of its serving at nine loads.
    evasions : str or Evasion, in a list
        Search only this one, or those in a FILE.py, or all the usual ones with `all`.
    trials : int
        Disguises to try for each target.
    confirm : int
        Fresh short recordings that the best disguise has to pass.
    long_s : float
        The one long recording that it has to pass. Default: 5 times `confirm`.
    target : {screening, reference}
        Attack only this one.
    search : {evolve, optuna, random}
        Default: evolve.
    rounds : int
        Harden on what passed and attack again, so many times.
    corpora : path or list
        What a `model` with no waveform part was trained on, for `rounds`.

    Examples
    --------
    >>> powersig.attack("attack", target="screening", evasions=["dilute"], trials=1, confirm=1, jobs=1).plot
    'attack/frontier.png'
    """
    from powersig.api.audit import enroll
    from powersig.audit.opening import open_criteria
    from powersig.audit.signing.bindings import bind
    from powersig.redteam.attack import Attack, Attacker
    from powersig.redteam.hardening import Hardener
    from powersig.redteam.proposers import DEFAULT_PROPOSER, PROPOSERS, space_of
    from powersig.redteam.search import SHORT_S, Journal
    from powersig.redteam.site import Site
    from powersig.report.figures import save_figure
    from powersig.report.studies import plot_frontiers
    from powersig.simulation.catalog import choose, load_catalog
    from powersig.simulation.planning import DEFAULT_FAMILY, Job

    check_range("--trials", trials, 1)
    check_range("--confirm", confirm, 1)
    check_range("--rounds", rounds, 0)
    check_range("--long", long_s, SHORT_S, 86_400)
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
    save_figure(plot_frontiers(result), Path(result.plot))
    return result


@dataclass(frozen=True)
class Hardened:
    """The model with its gate, whose odds are divided by `handicap`, and what that costs each guarding corpus."""

    model: Model
    handicap: float
    guards: tuple[Guard, ...]
    warnings: tuple[str, ...]
    errors: tuple[InputError, ...]


@documented()
def harden(
    corpora: Inputs,
    *,
    guards: Sequence[PathName],
    out: PathName | None = None,
    model: ModelChoice = None,
    seed: int = 0,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Hardened:
    """Teach a model's part for recordings some disguises, as far as honest work can bear it.

    A gate learns the evasions against all else in the corpora that is not training. It is weakened until it costs each
    guard at most half a point of accusations and four points of right labels.

    Parameters
    ----------
    corpora : path or list
        Disguised training, and work that is not: recordings, or tables of `survey+structure`.
    guards : path, in a list
        A corpus of honest work that must fare nearly as before.
    out : file
        Where to write the hardened model.

    Examples
    --------
    >>> powersig.harden(["disguises", "world"], guards=["sweep"], out="model.json").handicap  # doctest: +SKIP
    """
    from powersig.corpus.dataset import load_corpus
    from powersig.detection.model_file import open_model, save_model
    from powersig.evaluation.training import WAVEFORM_SET
    from powersig.redteam.hardening import add_gate

    loaded, chosen = open_model(model, None)
    if loaded.waveform is None:
        raise InputError("--model", "has no part for recordings", "Fit it again, with `powersig train --harden`")
    if not guards:
        raise InputError("--guard", "is missing", "Name a corpus of honest work, as `powersig simulate sweep` makes")
    check_range("--seed", seed, 0, 2**32 - 1)
    check_output(out, kind="model")
    load = partial(load_corpus, evasions=True, window_s=chosen.window_s, outputs=[out], jobs=jobs, progress=progress)
    lesson, *guarding = found = [load(each, WAVEFORM_SET) for each in (corpora, *guards)]
    datasets = [replace(each.dataset, name=each.names[0]) for each in guarding]
    gating = add_gate(loaded, lesson.dataset, WAVEFORM_SET.columns, datasets, seed)
    if gating.handicap is None:
        cause = "gives no gate that spares the honest work of the guards"
        raise InputError(lesson.dataset.name, cause, "Add honest work like theirs to it")
    if out is not None:
        save_model(gating.model, out)
    warnings, errors = (w for each in found for w in each.warnings), (e for each in found for e in each.errors)
    return Hardened(gating.model, gating.handicap, gating.guards, tuple(warnings), tuple(errors))
