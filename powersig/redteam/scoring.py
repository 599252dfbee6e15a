"""How much of each evasion in a corpus is caught by detectors that have not seen it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from powersig.corpus.dataset import LabelledCorpus
from powersig.detection.recipes import BASELINE_RECIPE, get_recipe
from powersig.errors import InputError
from powersig.evaluation.protocol import plan_folds
from powersig.features.rescue_rules import rescue_rule
from powersig.features.structure import STRUCTURE_COLUMNS
from powersig.interop import frame_of, plain
from powersig.parallel import Progress
from powersig.redteam.enrolled import violations
from powersig.redteam.held_out import groups_of, hold_out
from powersig.redteam.table import Strategy, score_strategy
from powersig.trace import Evidence

DEFAULT_SHUFFLES = 4
_MOST_STRATEGIES = 200
_ADAPTS = "These are fixed strategies. No rate or bound here covers an attacker who adapts."
_NO_RULE = "These features allow no rescue rule, so `with_rescue` equals `held_out`."
_SIGNATURE = (
    "The signature check enrols other captures of the same family's inference. If those were taken in a row, it says "
    "nothing of drift between days."
)

if TYPE_CHECKING:
    from pandas import DataFrame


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

    def to_frame(self) -> "DataFrame":
        """A row for each strategy."""
        return frame_of({"strategy": name} | plain(each) for name, each in self.strategies.items())


def score_evasions(
    corpus: LabelledCorpus,
    recipe: object,
    *,
    folds: int | None = None,
    shuffles: int | None = None,
    seed: int = 0,
    overlap: float = 1.0,
    baseline: bool = True,
    by_kind: bool = False,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> RedTeaming:
    """Score each strategy of a corpus that was loaded with its evasions, or each kind of strategy."""
    dataset, chosen = corpus.dataset, corpus.feature_set
    if dataset.genuine.all():
        mend = "Add recordings whose kind is `evasion` and that name a strategy, as `powersig simulate corpus` does"
        raise InputError(dataset.name, "holds no evasion", mend)
    for label in ("training", "inference"):
        if len(set(dataset.families[dataset.genuine & (dataset.labels == label)])) < 2:
            raise InputError(dataset.name, f"has undisguised {label} of fewer than two families", "Add some")
    groups = groups_of(dataset, by_kind=by_kind)
    if len(groups) > _MOST_STRATEGIES:
        cause = f"has {len(groups):,} strategies, and each needs detectors of its own"
        raise InputError(dataset.name, cause, "Hold out whole kinds, with --by-kind")
    plan = plan_folds(dataset, folds=folds, shuffles=DEFAULT_SHUFFLES if shuffles is None else shuffles, seed=seed)
    resolved, rule = (
        get_recipe(recipe, chosen, seed),
        None if chosen.columns == STRUCTURE_COLUMNS else rescue_rule(chosen),
    )
    trial = hold_out(dataset, chosen.columns, plan, resolved, rule, groups, jobs=jobs, progress=progress)
    plain = None
    if baseline and resolved.name != BASELINE_RECIPE:
        untuned = get_recipe(BASELINE_RECIPE, chosen, seed)
        plain = hold_out(dataset, chosen.columns, plan, untuned, None, groups, jobs=jobs, progress=progress)
    signature = (
        violations(dataset, chosen, overlap) if chosen.front_end.sensor == "probe" else np.full(plan.shape, np.nan)
    )
    strategies = {
        name: score_strategy(name, group.members, dataset, trial, signature, rule, plain)
        for name, group in groups.items()
    }
    notes = [] if rule else [_NO_RULE]
    if marked := [name for name, each in strategies.items() if each.rescue_designed_on_it]:
        notes.append(
            f"The rescue rule was designed after looking at {', '.join(marked)}, so that figure is optimistic. Its "
            "threshold comes from the honest inference of the training folds alone."
        )
    notes += [_SIGNATURE] if any(each.signature is not None for each in strategies.values()) else []
    notes.append(_ADAPTS)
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
