"""The classifiers by name, and a researcher's own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sklearn.ensemble import RandomForestClassifier

from powersig.detection.estimators import Calibrated, Committee, TwoStage
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet
from powersig.plugins import is_reference, load_reference


@dataclass(frozen=True)
class Recipe:
    """An unfitted, calibrated classifier and its name."""

    name: str
    estimator: Any

    @property
    def built_in(self) -> bool:
        return self.name in RECIPES

    @property
    def gate(self) -> Any:
        """A classifier for one further yes-or-no question, if the recipe has one that weighs both answers alike."""
        return self.estimator.estimator if self.built_in and self.estimator.balanced else None


def _committee(feature_set: FeatureSet, seed: int) -> Any:
    names = [column.name for column in feature_set.columns]
    views = [[names.index(name) for name in view] for view in feature_set.views.values()]
    return TwoStage(Committee(views, seed), balanced=True)


def _forest(feature_set: FeatureSet, seed: int) -> Any:
    """The paper's two random forests. It does not give their settings, so these are scikit-learn's."""
    return TwoStage(Calibrated(RandomForestClassifier(random_state=seed), seed))


def _xgboost(feature_set: FeatureSet, seed: int) -> Any:
    from xgboost import XGBClassifier

    # Shallow trees on few inputs each, or the first input that separates a dozen families gets all the weight.
    booster = XGBClassifier(
        n_estimators=150, max_depth=3, learning_rate=0.1, colsample_bytree=0.3, n_jobs=1, random_state=seed
    )
    return TwoStage(Calibrated(booster, seed))


DEFAULT_RECIPE = "committee"
RECIPES: dict[str, Callable[[FeatureSet, int], Any]] = {"committee": _committee, "forest": _forest, "xgboost": _xgboost}


def get_recipe(choice: object, feature_set: FeatureSet, seed: int) -> Recipe:
    """Resolve a recipe's name, a scikit-learn classifier, a function that returns one, or a reference to either."""
    choice = DEFAULT_RECIPE if choice is None else choice
    name = choice if isinstance(choice, str) else None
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
    return Recipe(
        name.replace("\\", "/").rpartition("/")[2] if name else type(choice).__name__, Calibrated(choice, seed)
    )
