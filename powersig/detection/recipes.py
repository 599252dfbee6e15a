"""The ways of fitting a detector to a dataset, by name, and a researcher's own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from sklearn.ensemble import RandomForestClassifier

from powersig.corpus.dataset import Dataset, Indices, Mask, Texts
from powersig.detection.boosted import fit_boosted
from powersig.detection.estimators import Baseline, Calibrated, KernelLogistic, TwoStage, fit_scorer
from powersig.detection.model import Detector
from powersig.detection.novelty import fit_neighbourhood
from powersig.detection.rules import GateRule, LabelRule, NoiseRule, ThresholdRule, fit_rescue, in_order
from powersig.detection.scorers import ClassScorer, Gated, Linear, Weighted
from powersig.errors import InputError
from powersig.features.feature_set import Column, FeatureSet, column_values
from powersig.features.rescue_rules import RescueRule
from powersig.interop import is_reference, load_reference
from powersig.trace import Floats

WAVEFORM_RECIPE = "boosted"
DEFAULT_RECIPE = "kernel"
BASELINE_RECIPE = "baseline"
# Generating tokens is inference that looks nothing like prefill: decode is as steady as a benchmark loop, and serving
# comes in bursts as training does. Fitted as one class with prefill, they blur both of its borders.
SEPARATE_KINDS = ("decode", "generate", "graph_decode", "serving")
# Decode from a captured graph cannot be told from a sort loop. Its gate would mislabel such measured work, so it may
# only make another label inconclusive.
DOUBTFUL_KINDS = ("graph_decode",)
# An evasion passes for honest work if a classifier that knows no evasion catches less of it than this. It has no
# derivation, and was settled while looking at the measured rows, as the next was.
_CAUGHT_SHARE = 0.75
# Simulated work needs little weight where no measured work lies. At 0.1 it already cleared measured diluted LoRA.
_SIMULATED_SHARE = 0.03
# Simulated loops lie next to measured prefill of small batches, and calling that non-AI accuses it too. Chosen on the
# measured rows.
_MIXED_THRESHOLDS = {"non-ai": 0.75}
_BATCH_ROWS = 4096
# A label with fewer measured workloads than this is known too poorly to do without simulation, which fills the gap.
# The number is a judgement, and no estimate: the embedded measurements have 13 workloads of their rarest label.
_ENOUGH_WORKLOADS = 8
# A gate weighs its two sides alike, so one for a handful of accused workloads would withhold far more than it saves.
_FEWEST_ACCUSED = 30
# How many times the usual odds a gate needs: to withhold an accusation, and to overrule measurement on simulation's
# word. Both were chosen on the measured rows; docs/redteam.md shows the trade.
_DOUBT_ODDS = 5.0
_SIMULATED_ODDS = 30.0

Columns = tuple[Column, ...]


@dataclass(frozen=True)
class Recipe:
    name: str
    fit: Callable[[Dataset, Columns, RescueRule | None], Detector]


def fit_detector(dataset: Dataset, columns: Columns, recipe: Recipe, rule: RescueRule | None = None) -> Detector:
    """Fit the classifier, its calibration, the novelty check and the rules. Nothing outside `dataset` reaches any.

    Evasions in the dataset harden the classifier. They join the training class, as in the paper.
    """
    try:
        return recipe.fit(dataset, columns, rule)
    except Exception as error:
        if recipe.name in RECIPES:
            raise
        cause = f"cannot be fitted ({type(error).__name__}: {' '.join(str(error).split()):.300})"
        raise InputError(recipe.name, cause, "Name a scikit-learn classifier with valid settings") from error


def get_recipe(choice: object, feature_set: FeatureSet, seed: int) -> Recipe:
    """Resolve a recipe's name, a scikit-learn classifier, a function that returns one, or a reference to either."""
    choice = DEFAULT_RECIPE if choice is None else choice
    name = choice if isinstance(choice, str) else None
    if name in RECIPES:
        return RECIPES[name](feature_set, seed)
    if name is not None:
        if not is_reference(name):
            mend = f"Choose {', '.join(RECIPES)}, or name your own estimator as file.py:attribute"
            raise InputError("--recipe", f"there is no recipe called {name!r}", mend)
        choice = load_reference(name)
    if isinstance(choice, type) or (callable(choice) and not hasattr(choice, "fit")):
        try:
            choice = choice()
        except TypeError as error:
            raise InputError(name or "--recipe", f"cannot be called ({error})", "Name an estimator") from error
    if not all(hasattr(choice, method) for method in ("fit", "predict", "get_params")):
        raise InputError(name or "--recipe", f"is a {type(choice).__name__}", "Name a scikit-learn classifier")
    name = name.replace("\\", "/").rpartition("/")[2] if name else type(choice).__name__
    return _plain(name, Calibrated(choice, seed))


def _plain(name: str, estimator: Any) -> Recipe:
    """The recipe that fits one classifier to all of a dataset."""
    return Recipe(name, partial(_fit_plain, estimator))


def _kernel(feature_set: FeatureSet, seed: int) -> Recipe:
    """Two machines on the spectrum and the depths of modulation. The slow steps get a further say in both.

    A dozen families are too few to learn which columns matter: left to all of them, a machine learns the families. A
    set without those views gets every column all the same. The steps get half of the say on training, and a third on
    whether the work is AI at all, where they tell a throttled run from a loop of short bursts.
    """
    names = [column.name for column in feature_set.columns]
    # The envelope's flatness differs between versions of the survey, and says little that its band shares do not.
    every = [name for name in names if not name.endswith("env_spec_flatness")] or names
    physical, steps = (feature_set.views.get(view, every) for view in ("spectrum and depth", "steps"))

    def machine(*views: Sequence[str]) -> Calibrated:
        return Calibrated(KernelLogistic([[names.index(name) for name in view] for view in views], seed), seed)

    first = machine(physical, physical, steps)
    usual, broad = (TwoStage(first, each) for each in (machine(physical, steps), machine(every)))
    return Recipe(
        DEFAULT_RECIPE, partial(_fit_kernel, usual, None if physical == steps == every else broad, machine(every))
    )


def _forest(feature_set: FeatureSet, seed: int) -> Recipe:
    """The paper's two random forests. It does not give their settings, so these are scikit-learn's."""
    forest = Calibrated(RandomForestClassifier(random_state=seed), seed)
    return _plain("forest", TwoStage(forest, forest))


def _xgboost(feature_set: FeatureSet, seed: int) -> Recipe:
    from xgboost import XGBClassifier

    # Shallow trees on few inputs each, or the first input that separates a dozen families gets all the weight.
    booster = XGBClassifier(
        n_estimators=150, max_depth=3, learning_rate=0.1, colsample_bytree=0.3, n_jobs=1, random_state=seed
    )
    return _plain("xgboost", TwoStage(Calibrated(booster, seed), Calibrated(booster, seed)))


RECIPES: dict[str, Callable[[FeatureSet, int], Recipe]] = {
    DEFAULT_RECIPE: _kernel,
    BASELINE_RECIPE: lambda _, seed: _plain(BASELINE_RECIPE, Baseline(seed)),
    "forest": _forest,
    "xgboost": _xgboost,
    WAVEFORM_RECIPE: lambda _, seed: Recipe(WAVEFORM_RECIPE, partial(fit_boosted, seed)),
}


def _fit_plain(estimator: Any, dataset: Dataset, columns: Columns, rule: RescueRule | None) -> Detector:
    return _detector(dataset, columns, _fit(estimator, dataset, columns), (), rule)


def _fit_kernel(
    usual: Any, broad: Any, gate: Any, dataset: Dataset, columns: Columns, rule: RescueRule | None
) -> Detector:
    """Fit the `usual` classifier, or any `broad` one if an evasion passes for honest work with that, and the gates.

    A gate is a yes-or-no classifier for one form of inference that the main one cannot hold, with its odds divided by a
    cost ratio. The arrangement is powersig's own, and its constants were set by trial, not derived.
    """

    def fit_gate(form: Mask, against: Mask) -> ClassScorer:
        """Simulation gets an equal say on the side `against`, or the gate would learn to recognise the simulator."""
        return _fit(gate, dataset.select(form | against), columns, form[form | against].astype(int), simulated_share=1)

    def at_odds(fitted: ClassScorer, odds: float) -> ClassScorer:
        return Weighted(np.ones(2), (fitted, Linear(np.zeros((1, len(columns))), -np.log([odds]))))

    separate, others = _separate(dataset), dataset.labels != "inference"
    main, has_measured = dataset.select(~separate), "measured" in dataset.evidences
    scorer = _fit(broad if broad is not None and _misses_an_evasion(usual, main, columns) else usual, main, columns)
    doubtful, rules = separate & np.isin(dataset.kinds, DOUBTFUL_KINDS), []
    if (tokens := separate & ~doubtful).any():
        found = fit_gate(tokens, others)
        # A gate that rests on simulation overrules measurement only where it is very sure, and else casts doubt.
        if has_measured and "measured" not in dataset.evidences[tokens]:
            rules.append(GateRule("generating tokens", "inference", at_odds(found, _DOUBT_ODDS)))
            found = at_odds(found, _SIMULATED_ODDS)
        scorer = Gated(scorer, (found,), np.flatnonzero(np.unique(dataset.labels) == "inference"))
    for kind in np.unique(dataset.kinds[doubtful]).tolist():
        rules.append(GateRule(kind, "inference", fit_gate(doubtful & (dataset.kinds == kind), ~doubtful)))
    # Measured inference is of few sizes and never pauses, so the classifier takes a pause or a long kernel for a step
    # of training. Simulation is too unsure a ground to clear such a window, but enough not to accuse it.
    accused = np.bincount(dataset.owners, _says_training(scorer, dataset, columns)) > np.bincount(dataset.owners) / 2
    accused &= ~others & (dataset.evidences != "measured")
    if has_measured and len(set(dataset.workloads[accused])) >= _FEWEST_ACCUSED:
        paused = at_odds(fit_gate(accused, others), _DOUBT_ODDS)
        rules.append(GateRule("with pauses, or at another batch or length", "inference", paused))
    return _detector(dataset, columns, scorer, rules, rule)


def _misses_an_evasion(estimator: Any, dataset: Dataset, columns: Columns) -> bool:
    genuine = dataset.genuine
    if genuine.all() or set(dataset.labels[genuine]) != set(dataset.labels):
        return False
    caught = _says_training(_fit(estimator, dataset.select(genuine), columns), dataset, columns)
    strategy = number_groups(dataset.strategies, dataset.evidences)[dataset.owners]
    return bool((np.bincount(strategy, caught | genuine[dataset.owners]) < _CAUGHT_SHARE * np.bincount(strategy)).any())


def _detector(
    dataset: Dataset, columns: Columns, scorer: ClassScorer, gates: Sequence[GateRule], rule: RescueRule | None
) -> Detector:
    """Give a fitted classifier its novelty check and its rules."""
    rows, separate = column_values(columns, dataset.features, dataset.values), _separate(dataset)
    labels, families, workloads = (t[dataset.owners] for t in (dataset.labels, dataset.families, dataset.workloads))
    # In this order, the first neighbourhood of inference is that of forward passes, and measured if any are.
    forms = np.where(separate, dataset.kinds, dataset.strategies)
    groups = number_groups(forms, dataset.labels, dataset.evidences)[dataset.owners]
    known = tuple(fit_neighbourhood(rows, groups == n, labels, families, workloads) for n in range(groups.max() + 1))
    honest = groups == groups[(labels == "inference") & ~separate[dataset.owners]].min(initial=len(groups))
    names, rules = tuple(np.unique(labels).tolist()), list[LabelRule | None](gates)
    if dataset.evidence == "mixed":
        rules.append(ThresholdRule(tuple(_MIXED_THRESHOLDS.get(name, 0.0) for name in names)))
    if not dataset.noise_only[labels != "non-ai"].any():  # unless the corpus itself shows such AI
        rules.append(NoiseRule())
    if rule and "training" in names:
        rules.append(fit_rescue(rule, dataset.features, dataset.values[honest], families[honest]))
    return Detector(names, columns, scorer, known, in_order(*rules))


def _separate(dataset: Dataset) -> Mask:
    """Mark the recordings of `SEPARATE_KINDS`, unless they are all the inference there is."""
    separate = np.isin(dataset.kinds, SEPARATE_KINDS) & (dataset.labels == "inference")
    return np.asarray(separate & ("inference" in dataset.labels[~separate]))


def _fit(
    estimator: Any, dataset: Dataset, columns: Columns, classes: Any = None, simulated_share: float = _SIMULATED_SHARE
) -> ClassScorer:
    """Fit a classifier to the `classes` of the recordings, by default their labels."""
    rows, weights = column_values(columns, dataset.features, dataset.values), row_weights(dataset, simulated_share)
    classes = dataset.labels if classes is None else classes
    return fit_scorer(estimator, rows, classes[dataset.owners], dataset.families[dataset.owners], weights)


def _says_training(scorer: ClassScorer, dataset: Dataset, columns: Columns) -> Mask:
    """Mark the windows that a scorer calls training. It has to know the same labels as the dataset."""
    rows = column_values(columns, dataset.features, dataset.values)
    best = [scorer.scores(rows[n : n + _BATCH_ROWS]).argmax(axis=1) for n in range(0, len(rows), _BATCH_ROWS)]
    return np.asarray(np.unique(dataset.labels)[np.concatenate(best)] == "training")


def row_weights(dataset: Dataset, simulated_share: float) -> Floats:
    """Weigh each workload as 1, however many near copies of it there are, as is usual for clustered data.

    Within a label that has measured work, all simulated work together weighs at most `simulated_share` of it. That cap
    is powersig's own.
    """
    workload = number_groups(dataset.workloads, dataset.families, dataset.labels, dataset.evidences)[dataset.owners]
    weights = 1 / np.bincount(workload)[workload]
    labels, measured = dataset.labels[dataset.owners], (dataset.evidences == "measured")[dataset.owners]
    for label in np.unique(labels[measured]):
        real, made = weights[(labels == label) & measured].sum(), (labels == label) & ~measured
        allowed = max(simulated_share * real, _ENOUGH_WORKLOADS - real)
        weights[made] *= allowed / max(weights[made].sum(), allowed)
    return np.asarray(weights)


def number_groups(*tags: Texts) -> Indices:
    """Number the distinct combinations of some tags, in their sorted order."""
    numbers = np.zeros(len(tags[0]), np.intp)
    for tag in tags:
        values, own = np.unique(tag, return_inverse=True)
        numbers = np.unique(numbers * len(values) + own, return_inverse=True)[1]
    return numbers
