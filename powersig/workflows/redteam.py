"""`redteam`: how much of each evasion is caught by detectors that have not seen it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from powersig.corpus.loading import LabelledCorpus, load_corpus
from powersig.corpus.sources import Inputs
from powersig.detection.recipes import BASELINE_RECIPE, get_recipe
from powersig.errors import InputError
from powersig.evaluation.protocol import plan_folds
from powersig.features.feature_set import FeatureSet
from powersig.features.rescue_rules import rescue_rule
from powersig.parallel import Progress
from powersig.redteam.enrolled import mismatches
from powersig.redteam.held_out import hold_out
from powersig.redteam.table import Strategy, score_strategy
from powersig.trace import Evidence, ReadOptions

DEFAULT_SHUFFLES = 4
_NO_RULE = "These features allow no rescue rule, so `with_rescue` equals `held_out`."
_SIGNATURE = (
    "The signature check enrols other captures of the same family's inference. If those were taken in a row, it says "
    "nothing of drift between days."
)


@dataclass(frozen=True)
class RedTeaming:
    """A `Strategy` for each evasion in the corpus. `rescue_rule` is `dips` on waveforms and `signs` on tables."""

    evidence: Evidence
    strategies: Mapping[str, Strategy]
    corpus: str
    feature_set: str
    recipe: str
    rescue_rule: str | None
    folds: int
    shuffles: int
    honest_kinds: tuple[str, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    errors: tuple[InputError, ...]


def red_team(
    corpora: Inputs | None = None,
    *,
    recipe: object = None,
    feature_set: str | FeatureSet | None = None,
    folds: int | None = None,
    shuffles: int | None = None,
    seed: int = 0,
    window_s: float | None = None,
    hop_s: float | None = None,
    options: ReadOptions | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> RedTeaming:
    """Score the evasions in labelled corpora, by default the embedded measurements, holding out strategy and family.

    A recording is an evasion if its `kind` is `evasion`, and `strategy` names it.
    """
    corpus = load_corpus(
        corpora,
        feature_set,
        evasions=True,
        rescue=True,
        window_s=window_s,
        hop_s=hop_s,
        options=options,
        jobs=jobs,
        progress=progress,
    )
    overlap = corpus.feature_set.window_s / hop_s if hop_s else 1.0
    return score_evasions(
        corpus, recipe, folds=folds, shuffles=shuffles, seed=seed, overlap=overlap, jobs=jobs, progress=progress
    )


def score_evasions(
    corpus: LabelledCorpus,
    recipe: object,
    *,
    folds: int | None = None,
    shuffles: int | None = None,
    seed: int = 0,
    overlap: float = 1.0,
    baseline: bool = True,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> RedTeaming:
    """The same for a corpus that is already loaded with its evasions."""
    dataset, chosen = corpus.dataset, corpus.feature_set
    if dataset.genuine.all():
        mend = "Add recordings whose kind is `evasion` and that name a strategy, as `powersig simulate corpus` does"
        raise InputError(dataset.name, "holds no evasion", mend)
    for label in ("training", "inference"):
        if len(set(dataset.families[dataset.genuine & (dataset.labels == label)])) < 2:
            raise InputError(dataset.name, f"has undisguised {label} of fewer than two families", "Add some")
    plan = plan_folds(dataset, folds=folds, shuffles=DEFAULT_SHUFFLES if shuffles is None else shuffles, seed=seed)
    resolved, rule = get_recipe(recipe, chosen, seed), rescue_rule(chosen)
    trial = hold_out(dataset, chosen.columns, plan, resolved, rule, jobs=jobs, progress=progress)
    plain = None
    if baseline and resolved.name != BASELINE_RECIPE:
        untuned = get_recipe(BASELINE_RECIPE, chosen, seed)
        plain = hold_out(dataset, chosen.columns, plan, untuned, None, jobs=jobs, progress=progress)
    signature = (
        mismatches(dataset, chosen, overlap) if chosen.front_end.sensor == "probe" else np.full(plan.shape, np.nan)
    )
    strategies = {name: score_strategy(name, dataset, trial, signature, rule, plain) for name in trial.without}
    notes = [] if rule else [_NO_RULE]
    if marked := [name for name, each in strategies.items() if each.rescue_designed_on_it]:
        notes.append(
            f"The rescue rule was designed after looking at {', '.join(marked)}, so that figure is optimistic. Its "
            "threshold comes from the honest inference of the training folds alone."
        )
    notes += [_SIGNATURE] if any(each.signature is not None for each in strategies.values()) else []
    return RedTeaming(
        evidence=dataset.evidence,
        strategies=strategies,
        corpus=", ".join(corpus.names),
        feature_set=chosen.name,
        recipe=resolved.name,
        rescue_rule=rule.name if rule else None,
        folds=int(plan.max()) + 1,
        shuffles=len(plan),
        honest_kinds=tuple(sorted(set(dataset.kinds[dataset.labels == "inference"].tolist()) - {""})),
        notes=tuple(notes),
        warnings=corpus.warnings,
        errors=corpus.errors,
    )
