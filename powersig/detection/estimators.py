"""powersig's classifiers, as scikit-learn estimators. `groups` in `fit` names each row's family."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn import config_context
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.svm import SVC
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, has_fit_parameter, validate_data

from powersig.corpus.dataset import Indices
from powersig.detection.calibration import fit_sharpness, held_out_scores
from powersig.detection.export import kernel_scorer, to_scorer
from powersig.detection.scorers import Cascade, Scaled, Scorer, Weighted, softmax
from powersig.trace import Floats


def fit_scorer(estimator: Any, rows: Floats, labels: NDArray[Any], groups: NDArray[Any] | None = None) -> Scorer:
    """Fit a copy of any classifier, with the families if it takes them, as a search over its settings does."""
    takes_groups = has_fit_parameter(estimator, "groups") or isinstance(estimator, GridSearchCV | RandomizedSearchCV)
    extra = {"groups": groups} if takes_groups else {}
    fitted = clone(estimator)
    try:
        fitted.fit(rows, labels, **extra)
    except ValueError:
        fitted = clone(estimator)  # XGBoost, also inside a pipeline, takes only 0, 1 and 2 for labels
        fitted.fit(rows, np.unique(labels, return_inverse=True)[1], **extra)
    return to_scorer(fitted, rows)


class _ScoringClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A classifier whose fitted state is `scorer_`, so that it predicts exactly as its model file will."""

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        rows, labels = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(labels)
        self.classes_, classes = np.unique(labels, return_inverse=True)
        if not 2 <= len(self.classes_) <= 3:
            raise ValueError(f"two or three classes are needed, and y has {len(self.classes_)} class(es)")
        self.scorer_ = self._fit(rows, classes, np.arange(len(rows)) if groups is None else np.asarray(groups))
        return self

    def _fit(self, rows: Floats, classes: Indices, groups: NDArray[Any]) -> Scorer:
        raise NotImplementedError

    def _scores(self, X: ArrayLike) -> Floats:
        check_is_fitted(self)
        return self.scorer_.scores(validate_data(self, X, dtype=np.float64, reset=False))

    def decision_function(self, X: ArrayLike) -> Floats:
        scores = self._scores(X)
        return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores

    def predict_proba(self, X: ArrayLike) -> Floats:
        return softmax(self._scores(X))

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        best = self._scores(X).argmax(axis=1)
        return np.asarray(self.classes_[best])


class TwoStage(_ScoringClassifier):
    """First AI or not, then training or inference, each by a copy of `estimator`. Two classes need one stage."""

    def __init__(self, estimator: Any, split: object = "non-ai", balanced: bool = False) -> None:
        self.estimator = estimator
        self.balanced = balanced
        self.split = split

    def _fit(self, rows: Floats, classes: Indices, groups: NDArray[Any]) -> Scorer:
        if len(self.classes_) == 2:
            return fit_scorer(self.estimator, rows, classes, groups)
        split = list(self.classes_).index(self.split)
        rest = classes != split
        first = fit_scorer(self.estimator, rows, (~rest).astype(int), groups)
        second = fit_scorer(
            self.estimator, rows[rest], (classes[rest] == classes[rest].max()).astype(int), groups[rest]
        )
        return Cascade(split, first, second, self.balanced)


class Calibrated(_ScoringClassifier):
    """Any classifier, with its confidence scaled to what it achieves on held-out families. No label changes."""

    def __init__(self, estimator: Any, random_state: int = 0) -> None:
        self.estimator = estimator
        self.random_state = random_state

    def _fit(self, rows: Floats, classes: Indices, groups: NDArray[Any]) -> Scorer:
        def fit(chosen: NDArray[np.bool_]) -> Scorer:
            return fit_scorer(self.estimator, rows[chosen], self.classes_[classes[chosen]], groups[chosen])

        sharpness, _ = fit_sharpness(held_out_scores(fit, rows, classes, groups, self.random_state), classes, groups)
        return Weighted(np.array([sharpness]), (fit(np.ones(len(rows), bool)),))


class Committee(_ScoringClassifier):
    """Class-balanced support vector machines, two for each view, weighted by how they do on held-out families.

    A view is a list of input positions; all inputs together always make one. With a dozen families to learn from, a
    machine on a few inputs that belong together generalises better than one on all, but which few depends on the
    question. Picking the one best member would chase a single hard family, so each weighs by its inverse squared loss.
    """

    def __init__(self, views: Sequence[Sequence[int]] = (), random_state: int = 0) -> None:
        self.views = views
        self.random_state = random_state

    def _fit(self, rows: Floats, classes: Indices, groups: NDArray[Any]) -> Scorer:
        fits = [
            partial(_fit_machine, rows, classes, np.array(view), penalty, width)
            for view in (range(rows.shape[1]), *self.views)
            for penalty, width in ((3.0, 1.0), (10.0, 0.3))  # a local machine and a smooth one
        ]
        # Checking the same rows again for each of some fifty small fits would take most of the time.
        with config_context(assume_finite=True, skip_parameter_validation=True):
            scores = np.array([held_out_scores(fit, rows, classes, groups, self.random_state) for fit in fits])
            members = tuple(fit(np.ones(len(rows), bool)) for fit in fits)
        weights = np.array([fit_sharpness(each, classes, groups)[1] for each in scores]) ** -2.0
        weights /= weights.sum()
        sharpness, _ = fit_sharpness(np.tensordot(weights, scores, 1), classes, groups)
        return Weighted(sharpness * weights, members)


def _fit_machine(
    rows: Floats, classes: Indices, view: Indices, penalty: float, width: float, chosen: NDArray[np.bool_]
) -> Scorer:
    rows = rows[chosen][:, view]
    centre, scale = rows.mean(axis=0), rows.std(axis=0)
    scale[scale < 1e-12] = 1
    # The same as class_weight="balanced", whose checks of the labels take longer than the fit.
    counts = np.bincount(classes[chosen])
    weights = len(rows) / (len(counts) * counts[classes[chosen]])
    machine = SVC(C=penalty, gamma=width / len(view)).fit((rows - centre) / scale, classes[chosen], weights)
    return Scaled(view, centre, scale, kernel_scorer(machine))
