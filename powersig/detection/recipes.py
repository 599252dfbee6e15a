"""The classifiers by name, and a researcher's own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from sklearn.ensemble import RandomForestClassifier

from powersig.corpus.dataset import Dataset
from powersig.detection.boosted import fit_boosted
from powersig.detection.detector import Detector
from powersig.detection.estimators import Baseline, Calibrated, Committee, KernelLogistic, TwoStage
from powersig.errors import InputError
from powersig.features.feature_set import Column, FeatureSet
from powersig.plugins import is_reference, load_reference


@dataclass(frozen=True)
class Recipe:
    """An unfitted classifier and its name.

    `broad`, if any, takes the place of `estimator` where an evasion passes for honest work with it. `gate`,
    if any, answers one further yes-or-no question and weighs both answers alike. A recipe with `fit` makes the whole
    detector itself.
    """

    name: str
    estimator: Any
    broad: Any = None
    gate: Any = None
    fit: Callable[[Dataset, tuple[Column, ...]], Detector] | None = None

    @property
    def built_in(self) -> bool:
        return self.name in RECIPES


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
    usual, broad = (TwoStage(first, second=each) for each in (machine(physical, steps), machine(every)))
    return Recipe(DEFAULT_RECIPE, usual, None if physical == steps == every else broad, machine(every))


def _baseline(feature_set: FeatureSet, seed: int) -> Recipe:
    return Recipe(BASELINE_RECIPE, Baseline(seed))


def _committee(feature_set: FeatureSet, seed: int) -> Recipe:
    names = [column.name for column in feature_set.columns]
    views = [[names.index(name) for name in view] for view in feature_set.views.values()]
    return Recipe("committee", TwoStage(Committee(views, seed), balanced=True), gate=Committee(views, seed))


def _forest(feature_set: FeatureSet, seed: int) -> Recipe:
    """The paper's two random forests. It does not give their settings, so these are scikit-learn's."""
    return Recipe("forest", TwoStage(Calibrated(RandomForestClassifier(random_state=seed), seed)))


def _xgboost(feature_set: FeatureSet, seed: int) -> Recipe:
    from xgboost import XGBClassifier

    # Shallow trees on few inputs each, or the first input that separates a dozen families gets all the weight.
    booster = XGBClassifier(
        n_estimators=150, max_depth=3, learning_rate=0.1, colsample_bytree=0.3, n_jobs=1, random_state=seed
    )
    return Recipe("xgboost", TwoStage(Calibrated(booster, seed)))


def _boosted(feature_set: FeatureSet, seed: int) -> Recipe:
    return Recipe(WAVEFORM_RECIPE, None, fit=partial(fit_boosted, seed=seed))


WAVEFORM_RECIPE = "boosted"
DEFAULT_RECIPE = "kernel"
BASELINE_RECIPE = "baseline"
RECIPES: dict[str, Callable[[FeatureSet, int], Recipe]] = {
    DEFAULT_RECIPE: _kernel,
    BASELINE_RECIPE: _baseline,
    "committee": _committee,
    "forest": _forest,
    "xgboost": _xgboost,
    WAVEFORM_RECIPE: _boosted,
}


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
    return Recipe(
        name.replace("\\", "/").rpartition("/")[2] if name else type(choice).__name__, Calibrated(choice, seed)
    )
