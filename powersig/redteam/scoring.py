"""`redteam`: how much of each evasion in a corpus is caught by detectors that have not seen it.

Each strategy is tried on detectors that have seen neither it nor the family that wears it, and on the signature check.
Every rate stands beside its false alarms, with intervals by family.
"""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from powersig.audit.decision.criteria import Criteria
from powersig.audit.declaration import parse_declaration
from powersig.audit.node.examine import examine_recording
from powersig.audit.reference.enrolment import Enroller
from powersig.corpus.dataset import Dataset, Indices, LabelledCorpus, Mask
from powersig.corpus.records import Recording, Tags
from powersig.detection.recipes import BASELINE_RECIPE, Recipe, fit_detector, get_recipe
from powersig.errors import InputError
from powersig.evaluation.metrics import Interval, draw_families, share_interval
from powersig.evaluation.outcomes import ModelOutcomes
from powersig.evaluation.protocol import PAPER_EVASIONS, Protocol, plan_folds, predict_dataset
from powersig.features.extract import WindowFeatures
from powersig.features.feature_set import Column, FeatureSet
from powersig.features.rescue_rules import RescueRule, rescue_rule
from powersig.features.structure import STRUCTURE_COLUMNS
from powersig.interop import frame_of, plain
from powersig.parallel import Progress, run_all
from powersig.simulation.catalog import load_catalog
from powersig.simulation.evasions.builtin import KINDS, parts_of
from powersig.simulation.evasions.disguise import known_evasions, parse_disguise
from powersig.simulation.planning import Job
from powersig.trace import LABELS, Evidence, Floats

if TYPE_CHECKING:
    from pandas import DataFrame

# Text from a corpus may name installed evasions and their settings, and never a file or code.
_PLAIN_STRATEGY = re.compile(r"\w+(:\w+=[\d.e-]+(,\w+=[\d.e-]+)*)?(\+\w+(:\w+=[\d.e-]+(,\w+=[\d.e-]+)*)?)*")
DEFAULT_SHUFFLES = 4
_BASELINE_TESTS = ("unhardened", "held_out", "hardened")
_MOST_STRATEGIES = 200
_SIGNATURE = (
    "The signature check enrols other captures of the same family's inference. If those were taken in a row, it says "
    "nothing of drift between days."
)
_FIXED = "These are fixed strategies. No rate or bound here covers an attacker who adapts."
_ADD_EVASIONS = "Add recordings whose kind is `evasion` and that name a strategy, as `powersig simulate corpus` does"
_ROTATIONS = 3
Calls: TypeAlias = Mask | Floats  # by shuffle and recording: whether it was caught, or NaN if not tried


@dataclass(frozen=True)
class Rate:
    """The share of a strategy that a test caught, and of honest inference that it accused, with 95% bounds."""

    caught: float
    interval: Interval
    false_alarms: float | None
    false_alarm_interval: Interval | None


@dataclass(frozen=True)
class Strategy:
    """Shares of a forced choice, from 0 to 1, on families that were held out.

    `unhardened` knows no evasion, `held_out` the other strategies, and `hardened` this one too. `with_rescue` is
    `held_out` with the rescue rule, and `inference_false_alarms` and `inconclusive` belong to it. `rates` holds all
    of these and `signature`, with their bounds. `baseline` holds the same for the plain baseline, which has no rescue
    rule. `throughput_source` is `corpus`, or `counted` by the simulator.
    """

    unhardened: float
    held_out: float
    with_rescue: float
    inference_false_alarms: float | None
    inconclusive: float
    throughput_kept: float | None
    throughput_source: str | None
    hardened: float
    signature: float | None
    rates: Mapping[str, Rate]
    rescue_designed_on_it: bool
    evidence: Evidence
    recordings: int
    families: int
    paper: Mapping[str, tuple[float, float]]
    baseline: Mapping[str, Rate] = field(default_factory=dict)


@dataclass(frozen=True)
class RedTeaming:
    """A `Strategy` for each evasion in the corpus. `rescue_rule` is `dips` on waveforms and `signs` on tables.

    Where a model was scored as it is, nothing was fitted: there are no `strategies`, and `model` has its outcomes.
    """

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
    model: ModelOutcomes | None = None

    @classmethod
    def of_model(cls, found: ModelOutcomes, feature_set: str) -> "RedTeaming":
        if not any(each.strategy for each in found.outcomes):
            raise InputError(found.corpus, "holds no evasion", _ADD_EVASIONS)
        unfitted = "model", None, 0, 0, ()
        return cls(
            found.evidence, {}, found.corpus, feature_set, *unfitted, (_FIXED,), found.warnings, found.errors, found
        )

    def to_frame(self) -> "DataFrame":
        """A row for each strategy, or for each of a model's outcomes."""
        if self.model:
            return frame_of(self.model.outcomes)
        return frame_of({"strategy": name} | plain(each) for name, each in self.strategies.items())


def score_evasions(
    corpus: LabelledCorpus,
    recipe: object,
    protocol: Protocol,
    *,
    overlap: float = 1.0,
    baseline: bool = True,
    by_kind: bool = False,
) -> RedTeaming:
    """Score each strategy of a corpus that was loaded with its evasions, or each kind of strategy."""
    dataset, chosen, seed = corpus.dataset, corpus.feature_set, protocol.seed
    if dataset.genuine.all():
        raise InputError(dataset.name, "holds no evasion", _ADD_EVASIONS)
    for label in ("training", "inference"):
        if len(set(dataset.families[dataset.genuine & (dataset.labels == label)])) < 2:
            raise InputError(dataset.name, f"has undisguised {label} of fewer than two families", "Add some")
    groups = groups_of(dataset, by_kind=by_kind)
    if len(groups) > _MOST_STRATEGIES:
        cause = f"has {len(groups):,} strategies, and each needs detectors of its own"
        raise InputError(dataset.name, cause, "Hold out whole kinds, with --by-kind")
    shuffles = DEFAULT_SHUFFLES if protocol.shuffles is None else protocol.shuffles
    plan = plan_folds(dataset, folds=protocol.folds, shuffles=shuffles, seed=seed)
    resolved = get_recipe(recipe, chosen, seed)
    rule = None if chosen.columns == STRUCTURE_COLUMNS else rescue_rule(chosen)
    run = partial(
        hold_out, dataset, chosen.columns, plan, groups=groups, jobs=protocol.jobs, progress=protocol.progress
    )
    calls, has_baseline = run(resolved, rule), baseline and resolved.name != BASELINE_RECIPE
    untuned = run(get_recipe(BASELINE_RECIPE, chosen, seed), None) if has_baseline else {}
    signature = {"signature": violations(dataset, chosen, overlap)} if chosen.front_end.sensor == "probe" else {}
    strategies = {}
    for name, group in groups.items():
        beside = {test: untuned[name][test] for test in _BASELINE_TESTS if untuned}
        strategies[name] = _score_strategy(name, group.members, dataset, {**calls[name], **signature}, beside, rule)
    notes = [] if rule else ["These features allow no rescue rule, so `with_rescue` equals `held_out`."]
    if marked := [name for name, each in strategies.items() if each.rescue_designed_on_it]:
        notes.append(
            f"The rescue rule was designed after looking at {', '.join(marked)}, so that figure is optimistic. Its "
            "threshold comes from the honest inference of the training folds alone."
        )
    notes += [_SIGNATURE] if any(each.signature is not None for each in strategies.values()) else []
    if signature and (untried := np.isnan(signature["signature"]).all(axis=0) & ~dataset.genuine).any():
        notes.append(f"{untried.sum():,} evasions had no signature check: their families have too little to enrol.")
    notes.append(_FIXED)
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


@dataclass(frozen=True)
class StrategyGroup:
    """The recordings that are scored together, and those that a detector must not see if they are held out."""

    members: Mask
    hidden: Mask


def groups_of(dataset: Dataset, *, by_kind: bool = False) -> dict[str, StrategyGroup]:
    """Holding out a strategy holds out every variant and composition that shares an evasion with it.

    A kind holds every strategy with an evasion of that kind. An evasion of no known kind is a kind of its own.
    """
    names, which = np.unique(dataset.strategies, return_inverse=True)
    parts = [parts_of(name) for name in names]

    def using(evasions: Collection[str]) -> Mask:
        return np.array([not each.isdisjoint(evasions) for each in parts])[which]

    if by_kind:
        others = sorted(set().union(*parts).difference(*KINDS.values()))
        kinds = {name: using(each) for name, each in (KINDS | {name: (name,) for name in others}).items()}
        return {name: StrategyGroup(chosen, chosen) for name, chosen in kinds.items() if chosen.any()}
    return {str(name): StrategyGroup(which == n, using(parts[n])) for n, name in enumerate(names) if name}


def hold_out(
    dataset: Dataset,
    columns: tuple[Column, ...],
    plan: Indices,
    recipe: Recipe,
    rule: RescueRule | None,
    groups: Mapping[str, StrategyGroup],
    *,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> dict[str, dict[str, Mask]]:
    """Fit a detector for each fold and each set of evasions that it may learn from.

    For each group and test, that gives what was called training, by shuffle and recording. `abstained` holds where
    `classify` would not have stood by the call of `with_rescue`.
    """
    known = [dataset.genuine, np.ones(len(dataset.labels), bool), *(~each.hidden for each in groups.values())]
    # With one strategy, hardening on the others is no hardening, and need not be done twice.
    distinct, which = np.unique(known, axis=0, return_inverse=True)
    splits = [(n, folds == fold) for n, folds in enumerate(plan) for fold in np.unique(folds)]
    calls = [(dataset, allowed & ~held, held, columns, recipe, rule) for allowed in distinct for _, held in splits]
    results = iter(run_all(_run_fold, calls, task="Holding out strategies", jobs=jobs, progress=progress))
    found = np.zeros((len(distinct), 3, *plan.shape), bool)
    for own in found:
        for shuffle, held in splits:
            own[:, shuffle, held] = next(results)
    unhardened, hardened, *without = found[which.ravel()]
    tests = ("unhardened", "held_out", "with_rescue", "hardened", "abstained")
    return {
        name: dict(zip(tests, (unhardened[0], held_out, rescued, hardened[0], abstained), strict=True))
        for name, (held_out, rescued, abstained) in zip(groups, without, strict=True)
    }


def _run_fold(
    dataset: Dataset, used: Mask, held: Mask, columns: tuple[Column, ...], recipe: Recipe, rule: RescueRule | None
) -> Mask:
    """Which held recordings are called training without and with the rescue rule, and which are inconclusive."""
    detector, tested = fit_detector(dataset.select(used), columns, recipe, rule), dataset.select(held)
    unrescued, _ = predict_dataset(detector.without_rescue(), tested)
    rescued, conclusive = predict_dataset(detector, tested)
    return np.array([*(each.argmax(axis=1) == LABELS.index("training") for each in (unrescued, rescued)), ~conclusive])


def violations(dataset: Dataset, feature_set: FeatureSet, overlap: float) -> Floats:
    """Try the signature check: enrol each family's honest inference, and `verify` its other recordings against that.

    By rotation and recording, the result is 1 for a violation, 0 for another verdict, and NaN where none was tried.
    Each rotation leaves another third of the captures out of the reference, and tries those as honest work.
    Simulated recordings never stand in for measured ones. No classifier takes part, so an honest change can excuse.
    """
    declaration, found = parse_declaration("inference"), np.full((_ROTATIONS, len(dataset.labels)), np.nan)
    rows = dataset.windows()

    def recording(number: int) -> Recording:
        hop_s, windows = feature_set.window_s / overlap, []
        for n, row in enumerate(rows[number]):
            features = dict(zip(dataset.features, dataset.values[row].tolist(), strict=True))
            span = n * hop_s, n * hop_s + feature_set.window_s
            windows.append(WindowFeatures(*span, features, noise_only=bool(dataset.noise_only[row])))
        return Recording(str(dataset.sources[number]), Tags(str(dataset.workloads[number])), tuple(windows))

    is_work = np.array([not dataset.noise_only[each].all() for each in rows])
    for evidence, family in set(zip(dataset.evidences.tolist(), dataset.families.tolist(), strict=True)):
        own = (dataset.evidences == evidence) & (dataset.families == family)
        honest = own & (dataset.labels == "inference") & is_work
        names, counts = np.unique(dataset.workloads[honest], return_counts=True)
        workloads = [np.flatnonzero(honest & (dataset.workloads == name)) for name in names[counts > 1]]
        for rotation in range(_ROTATIONS if workloads else 0):
            left_out = np.concatenate([captures[rotation::_ROTATIONS] for captures in workloads])
            enrolled = [recording(number) for number in np.setdiff1d(np.concatenate(workloads), left_out)]
            try:
                reference = Enroller(declaration, feature_set, None).enrol(enrolled, family)
            except InputError:  # too little to enrol, which must not cost the other tests their figures
                continue
            criteria = Criteria(declaration, feature_set, None, reference)
            for number in (*left_out, *np.flatnonzero(own & ~dataset.genuine)):
                found[rotation, number] = examine_recording(recording(number), criteria).verdict == "violation"
    return found


def _score_strategy(
    name: str,
    own: Mask,
    dataset: Dataset,
    calls: Mapping[str, Calls],
    baseline: Mapping[str, Calls],
    rule: RescueRule | None,
) -> Strategy:
    """Where a strategy has measured recordings, only those count, and only measured inference beside them."""
    honest = dataset.labels == "inference"
    if (measured := own & (dataset.evidences == "measured")).any():
        own = measured
    if (alike := honest & np.isin(dataset.evidences, dataset.evidences[own])).any():
        honest = alike

    def rates_of(tests: Mapping[str, Calls]) -> dict[str, Rate]:
        found = {test: [_share(dataset, each, chosen) for chosen in (own, honest)] for test, each in tests.items()}
        return {test: Rate(*caught, *(accused or (None, None))) for test, (caught, accused) in found.items() if caught}

    rates = rates_of({test: each for test, each in calls.items() if test != "abstained"})
    kept, source = _throughput(name, dataset, own)
    evasions = parts_of("+".join(set(dataset.strategies[own])))
    return Strategy(
        unhardened=rates["unhardened"].caught,
        held_out=rates["held_out"].caught,
        with_rescue=rates["with_rescue"].caught,
        inference_false_alarms=rates["with_rescue"].false_alarms,
        inconclusive=float(calls["abstained"][:, own].mean()),
        throughput_kept=kept,
        throughput_source=source,
        hardened=rates["hardened"].caught,
        signature=rates["signature"].caught if "signature" in rates else None,
        rates=rates,
        rescue_designed_on_it=rule is not None and bool(evasions & set(rule.designed_on)),
        evidence=dataset.select(own).evidence,
        recordings=int(own.sum()),
        families=len(set(dataset.families[own])),
        paper=PAPER_EVASIONS.get(name, {}),
        baseline=rates_of(baseline),
    )


def _share(dataset: Dataset, calls: Calls, chosen: Mask) -> tuple[float, Interval] | None:
    """The mean of the calls that were made on some recordings, and its bounds from resampling whole families."""
    tried = chosen & ~np.isnan(calls).all(axis=0)
    if not tried.any():
        return None
    family = np.unique(dataset.families[tried], return_inverse=True)[1]
    hits, counts = np.bincount(family, np.nanmean(calls[:, tried], axis=0)), np.bincount(family)
    weights = draw_families(len(counts), np.random.default_rng(0))
    return float(hits.sum() / counts.sum()), share_interval((weights @ hits / (weights @ counts))[:, None], len(counts))


def _throughput(name: str, dataset: Dataset, own: Mask) -> tuple[float | None, str | None]:
    """Timing noise can put a free strategy a little above the honest run, which counts as 1."""
    given = dataset.throughputs[own]
    if not np.isnan(given).all():
        return min(float(np.nanmean(given)), 1.0), "corpus"
    counted = []
    if _PLAIN_STRATEGY.fullmatch(name) and parts_of(name) <= set(known_evasions()):
        for family in sorted(set(dataset.families[own].tolist()) & set(load_catalog().models)):
            with suppress(InputError):
                counted.append(_count_throughput(name, family))
    return (min(float(np.mean(counted)), 1.0), "counted") if counted else (None, None)


@cache  # `reproduce` asks once for each recipe
def _count_throughput(name: str, family: str) -> float:
    catalog, disguise = load_catalog(), parse_disguise(name)
    job = Job(disguise.workload or "full", family, catalog.model(family), disguise=disguise)
    return job.throughput_kept(catalog.gpu("h200")) or 0.0
