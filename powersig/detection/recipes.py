"""The ways of fitting a detector to a dataset, by name, and a researcher's own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.ensemble import RandomForestClassifier

from powersig.corpus.dataset import Dataset, Indices, Mask, Texts
from powersig.detection.boosted import fit_boosted
from powersig.detection.estimators import (
    Fit,
    fit_baseline,
    fit_calibrated,
    fit_kernel,
    fit_library,
    fit_mean,
    fit_stages,
)
from powersig.detection.model import Detector
from powersig.detection.novelty import fit_neighbourhood
from powersig.detection.rules import GateRule, LabelRule, NoiseRule, ThresholdRule, fit_rescue, in_order
from powersig.detection.scorers import ClassScorer, Gated, Linear, Weighted
from powersig.errors import InputError
from powersig.features.feature_set import Column, FeatureSet, column_values
from powersig.features.rescue_rules import RescueRule
from powersig.interop import is_reference, load_reference
from powersig.trace import LABELS, Floats

Columns = tuple[Column, ...]
DetectorFit = Callable[[Dataset, Columns, RescueRule | None], Detector]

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
_BATCH_ROWS = 4096
# A label with fewer measured workloads than this is known too poorly to do without simulation, which fills the gap.
# The number is a judgement, and no estimate: the embedded measurements have 13 workloads of their rarest label.
_ENOUGH_WORKLOADS = 8
# A gate weighs its two sides alike, so one for a handful of accused workloads would withhold far more than it saves.
_FEWEST_ACCUSED = 12
# The odds of a pause at which an accusation is withheld, and the say of simulated training in that gate beside measured
# training. With no say, the gate would learn to recognise the simulator. Both were chosen on the measured rows.
_PAUSE_ODDS, _SIMULATED_SAY = 0.55, 0.3
_PAUSED = "with pauses, or at another batch or length"
# How many times the usual odds a gate needs: to withhold an accusation, and to overrule measurement on simulation's
# word. Both were chosen on the measured rows.
_DOUBT_ODDS = 5.0
_SIMULATED_ODDS = 30.0
# Diluted LoRA of an unseen family can get a probability of inference of two thirds, so clearing takes far more. A few
# families cannot show so much, and calibration caps their confidence: they need 1 - `_FEW_DOUBT` / (families + 1).
_CLEARING, _FEW_DOUBT = 0.9, 1.5
# Fitted on two to six measured families, a classifier leans to training on 20 to 40% of the others' inference, and
# gives about a third of that this probability. From ten families on, it seldom leans so.
_ACCUSING, _ENOUGH_FAMILIES = 0.6, 8


@dataclass(frozen=True)
class Recipe:
    name: str
    fit: DetectorFit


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
    if isinstance(choice, Recipe):
        return choice
    if name in RECIPES:
        return Recipe(name, RECIPES[name](feature_set, seed))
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
    return Recipe(name, partial(_fit_plain, partial(fit_calibrated, partial(fit_library, choice), seed)))


def _kernel(feature_set: FeatureSet, seed: int) -> DetectorFit:
    """Two machines, which lean on the spectrum and the depths of modulation.

    A dozen families are too few to learn which columns tell training from inference: left to all of them, a machine
    learns the families. So the slow steps get half of the say there. Non-AI work is too varied for one view, so that
    stage averages two machines. A hardened fit gives the steps a third of the say there instead, as they tell a
    throttled run from a loop of short bursts. A set without those views gets every column throughout.
    """
    names = [column.name for column in feature_set.columns]
    # The envelope's flatness differs between versions of the survey, and says little that its band shares do not.
    every = [name for name in names if not name.endswith("env_spec_flatness")] or names
    physical, steps = (feature_set.views.get(view, every) for view in ("spectrum and depth", "steps"))

    def kernel(*views: Sequence[str]) -> Fit:
        return partial(fit_kernel, [[names.index(name) for name in view] for view in views], seed)

    def machine(*views: Sequence[str]) -> Fit:
        return partial(fit_calibrated, kernel(*views), seed)

    def fit(dataset: Dataset, columns: Columns, rule: RescueRule | None) -> Detector:
        averaged = partial(fit_calibrated, partial(fit_mean, (kernel(physical), kernel(every))), seed)
        first = averaged if dataset.genuine.all() else machine(physical, physical, steps)
        broad = None if physical == steps == every else partial(fit_stages, first, machine(every))
        usual = partial(fit_stages, first, machine(physical, steps))
        return _fit_gated(usual, broad, machine(every, every, steps), dataset, columns, rule)

    return fit


def _two_stages(estimator: Any, seed: int) -> DetectorFit:
    stage = partial(fit_calibrated, partial(fit_library, estimator), seed)
    return partial(_fit_plain, partial(fit_stages, stage, stage))


def plain_forests(seed: int) -> Recipe:
    """The `forest` recipe with its votes as they are. Calibration changes no label, and takes five more fits."""
    stage = partial(fit_library, RandomForestClassifier(random_state=seed))
    return Recipe("forest", partial(_fit_plain, partial(fit_stages, stage, stage)))


def _xgboost(feature_set: FeatureSet, seed: int) -> DetectorFit:
    from xgboost import XGBClassifier

    # Shallow trees on few inputs each, or the first input that separates a dozen families gets all the weight.
    settings = {"n_estimators": 150, "max_depth": 3, "learning_rate": 0.1, "colsample_bytree": 0.3}
    return _two_stages(XGBClassifier(**settings, n_jobs=1, random_state=seed), seed)


RECIPES: dict[str, Callable[[FeatureSet, int], DetectorFit]] = {
    DEFAULT_RECIPE: _kernel,
    BASELINE_RECIPE: lambda _, seed: partial(_fit_plain, partial(fit_baseline, seed)),
    # The paper's two random forests. It does not give their settings, so these are scikit-learn's.
    "forest": lambda _, seed: _two_stages(RandomForestClassifier(random_state=seed), seed),
    "xgboost": _xgboost,
    WAVEFORM_RECIPE: lambda _, seed: partial(fit_boosted, seed),
}


def _fit_plain(fit: Fit, dataset: Dataset, columns: Columns, rule: RescueRule | None) -> Detector:
    return _detector(dataset, columns, _fit(fit, dataset, columns), (), rule)


def _fit_gated(
    usual: Fit, broad: Fit | None, gate: Fit, dataset: Dataset, columns: Columns, rule: RescueRule | None
) -> Detector:
    """Fit the `usual` classifier, or any `broad` one if an evasion passes for honest work with that, and the gates.

    A gate is a yes-or-no classifier for one form of inference that the main one cannot hold, with its odds divided by a
    cost ratio. The arrangement is powersig's own, and its constants were set by trial, not derived.
    """

    def fit_gate(form: Mask, against: Mask, simulated_say: float = 1.0) -> ClassScorer:
        return _fit(gate, dataset.select(form | against), columns, form[form | against].astype(int), simulated_say)

    def at_odds(fitted: ClassScorer, odds: float) -> ClassScorer:
        return Weighted(np.ones(2), (fitted, Linear(np.zeros((1, len(columns))), -np.log([odds]))))

    separate, others = _separate(dataset), dataset.labels != "inference"
    main, has_measured = dataset.select(~separate), "measured" in dataset.evidences
    scorer = _fit(broad if broad and _misses_an_evasion(usual, main, columns) else usual, main, columns)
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
    detector = _detector(dataset, columns, scorer, rules, rule)
    # Measured inference is of few sizes and never pauses, so the classifier takes a pause or a long kernel for a step
    # of training. Simulation is too unsure a ground to clear such a window, but enough not to accuse it.
    honest, gates = ~others & (dataset.evidences != "measured"), []
    if has_measured and honest.any():
        said = detector.predict(dataset.features, dataset.values)
        for label in np.unique(dataset.labels[others]).tolist():
            says = (said.novelty <= 1) & (said.probabilities.argmax(axis=1) == LABELS.index(label))
            accused = honest & (np.bincount(dataset.owners, says) > np.bincount(dataset.owners) / 2)
            if len(set(dataset.workloads[accused])) >= _FEWEST_ACCUSED:
                found = fit_gate(accused, dataset.labels == label, _SIMULATED_SAY)
                gates.append(GateRule(_PAUSED, "inference", at_odds(found, _PAUSE_ODDS / len(detector.labels)), label))
    return replace(detector, rules=in_order(*detector.rules, *gates))


def _misses_an_evasion(fit: Fit, dataset: Dataset, columns: Columns) -> bool:
    genuine = dataset.genuine
    if genuine.all() or set(dataset.labels[genuine]) != set(dataset.labels):
        return False
    caught = _says_training(_fit(fit, dataset.select(genuine), columns), dataset, columns)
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
    if dataset.evidence == "mixed":
        measured = groups[(dataset.evidences == "measured")[dataset.owners]]
        known = tuple(replace(near, is_measured=bool(n in measured)) for n, near in enumerate(known))
    honest = groups == groups[(labels == "inference") & ~separate[dataset.owners]].min(initial=len(groups))
    names, rules = tuple(np.unique(labels).tolist()), list[LabelRule | None](gates)
    count = len(set(families[labels != "non-ai"]))
    clearing, accusing = round(min(_CLEARING, 1 - _FEW_DOUBT / (count + 1)), 2), _ACCUSING * (count < _ENOUGH_FAMILIES)
    rules.append(ThresholdRule(tuple(accusing if name == "training" else clearing for name in names)))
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
    fit: Fit, dataset: Dataset, columns: Columns, classes: Any = None, simulated_share: float = _SIMULATED_SHARE
) -> ClassScorer:
    """Fit a classifier to the `classes` of the recordings, by default their labels."""
    rows, weights = column_values(columns, dataset.features, dataset.values), row_weights(dataset, simulated_share)
    classes = dataset.labels if classes is None else classes
    if not 2 <= (count := len(np.unique(classes))) <= 3:
        raise ValueError(f"two or three classes are needed, and there are {count}")
    return fit(rows, classes[dataset.owners], dataset.families[dataset.owners], weights)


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
