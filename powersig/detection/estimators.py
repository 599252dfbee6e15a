"""powersig's classifiers, as scikit-learn estimators.

In `fit`, `groups` names each row's family. `weights` bear on `KernelLogistic` and on calibration. The others count
rows, as the methods that they stand for do.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn import config_context
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, has_fit_parameter, validate_data

from powersig.corpus.dataset import Indices
from powersig.detection.calibration import fit_sharpness, held_out_scores
from powersig.detection.export import kernel_scorer, to_scorer
from powersig.detection.kernel_logistic import fit_kernel_logistic
from powersig.detection.scorers import Cascade, Scaled, Scorer, Weighted, softmax
from powersig.trace import Floats

# An exact support vector machine takes quadratic time or more. On this many rows it takes about a second.
_BASELINE_ROWS = 5000


def fit_scorer(
    estimator: Any,
    rows: Floats,
    labels: NDArray[Any],
    groups: NDArray[Any] | None = None,
    weights: Floats | None = None,
) -> Scorer:
    """Fit a copy of any classifier, with the families if it takes them, as a search over its settings does."""
    if isinstance(estimator, _ScoringClassifier):
        own: Scorer = clone(estimator).fit(rows, labels, groups, weights).scorer_
        return own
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

    def fit(
        self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None, weights: ArrayLike | None = None
    ) -> Self:
        rows, labels = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(labels)
        self.classes_, classes = np.unique(labels, return_inverse=True)
        if not 2 <= len(self.classes_) <= 3:
            raise ValueError(f"two or three classes are needed, and y has {len(self.classes_)} class(es)")
        groups = np.arange(len(rows)) if groups is None else np.asarray(groups)
        weights = np.ones(len(rows)) if weights is None else np.asarray(weights, float)
        self.scorer_ = self._fit(rows, classes, groups, weights)
        return self

    def _fit(self, rows: Floats, classes: Indices, groups: NDArray[Any], weights: Floats) -> Scorer:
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
    """First AI or not, then training or inference, each by a copy of `estimator`. Two classes need one stage.

    `second`, if given, takes the second question instead.
    """

    def __init__(self, estimator: Any, split: object = "non-ai", balanced: bool = False, second: Any = None) -> None:
        self.estimator = estimator
        self.balanced = balanced
        self.split = split
        self.second = second

    def _fit(self, rows: Floats, classes: Indices, groups: NDArray[Any], weights: Floats) -> Scorer:
        later = self.estimator if self.second is None else self.second
        if len(self.classes_) == 2:
            only = self.estimator if self.split in self.classes_.tolist() else later
            return fit_scorer(only, rows, classes, groups, weights)
        split = list(self.classes_).index(self.split)
        rest = classes != split
        first = fit_scorer(self.estimator, rows, (~rest).astype(int), groups, weights)
        sides = (classes[rest] == classes[rest].max()).astype(int)
        second = fit_scorer(later, rows[rest], sides, groups[rest], weights[rest])
        return Cascade(split, first, second, self.balanced)


class Calibrated(_ScoringClassifier):
    """Any classifier, with its confidence scaled to what it achieves on held-out families. No label changes."""

    def __init__(self, estimator: Any, random_state: int = 0) -> None:
        self.estimator = estimator
        self.random_state = random_state

    def _fit(self, rows: Floats, classes: Indices, groups: NDArray[Any], weights: Floats) -> Scorer:
        def fit(chosen: NDArray[np.bool_]) -> Scorer:
            labels = self.classes_[classes[chosen]]
            return fit_scorer(self.estimator, rows[chosen], labels, groups[chosen], weights[chosen])

        scores = held_out_scores(fit, rows, classes, groups, self.random_state)
        sharpness, _ = fit_sharpness(scores, classes, groups, weights)
        return Weighted(np.array([sharpness]), (fit(np.ones(len(rows), bool)),))


class KernelLogistic(_ScoringClassifier):
    """Class-balanced kernel logistic regression for two classes.

    A view is a list of input positions. Each has an equal say in how far apart two rows are, however few its inputs.
    """

    def __init__(self, views: Sequence[Sequence[int]] = (), random_state: int = 0) -> None:
        self.views = views
        self.random_state = random_state

    def _fit(self, rows: Floats, classes: Indices, groups: NDArray[Any], weights: Floats) -> Scorer:
        if len(self.classes_) > 2:
            raise ValueError("two classes are needed; wrap it in TwoStage for three")
        every = np.arange(rows.shape[1])
        shares = np.mean([np.isin(every, view) / len(view) for view in self.views or [range(len(every))]], axis=0)
        return fit_kernel_logistic(rows, classes, weights, shares, np.random.default_rng(self.random_state))


class Baseline(_ScoringClassifier):
    """One scaled, class-balanced, untuned support vector machine. Of a large corpus it gets a sample of each class."""

    def __init__(self, random_state: int = 0) -> None:
        self.random_state = random_state

    def _fit(self, rows: Floats, classes: Indices, groups: NDArray[Any], weights: Floats) -> Scorer:
        if len(rows) > _BASELINE_ROWS:
            order, each = np.random.default_rng(self.random_state).permutation(len(rows)), len(self.classes_)
            chosen = np.concatenate([order[classes[order] == n][: _BASELINE_ROWS // each] for n in range(each)])
            rows, classes = rows[chosen], classes[chosen]
        return fit_scorer(make_pipeline(StandardScaler(), SVC(class_weight="balanced")), rows, classes)


class Committee(_ScoringClassifier):
    """Class-balanced support vector machines, two for each view, weighted by how they do on held-out families.

    A view is a list of input positions; all inputs together always make one. With a dozen families to learn from, a
    machine on a few inputs that belong together generalises better than one on all, but which few depends on the
    question. Picking the one best member would chase a single hard family, so each weighs by its inverse squared loss.
    That weighting and the two settings of each machine were chosen by trial on the embedded measurements.
    """

    def __init__(self, views: Sequence[Sequence[int]] = (), random_state: int = 0) -> None:
        self.views = views
        self.random_state = random_state

    def _fit(self, rows: Floats, classes: Indices, groups: NDArray[Any], weights: Floats) -> Scorer:
        fits = [
            partial(_fit_machine, rows, classes, np.array(view), penalty, width)
            for view in (range(rows.shape[1]), *self.views)
            for penalty, width in ((3.0, 1.0), (10.0, 0.3))  # a local machine and a smooth one
        ]
        # Checking the same rows again for each of some fifty small fits would take most of the time.
        with config_context(assume_finite=True, skip_parameter_validation=True):
            scores = np.array([held_out_scores(fit, rows, classes, groups, self.random_state) for fit in fits])
            members = tuple(fit(np.ones(len(rows), bool)) for fit in fits)
        votes = np.array([fit_sharpness(each, classes, groups)[1] for each in scores]) ** -2.0
        votes /= votes.sum()
        sharpness, _ = fit_sharpness(np.tensordot(votes, scores, 1), classes, groups)
        return Weighted(sharpness * votes, members)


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
