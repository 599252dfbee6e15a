"""The paper's protocol and its figures: every recording is predicted by a detector that has not seen its family."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from powersig.corpus.dataset import Dataset, Indices, Mask
from powersig.detection.estimators import family_folds, family_strata
from powersig.detection.model import Detector, pool
from powersig.detection.recipes import Recipe, fit_detector
from powersig.errors import InputError
from powersig.evaluation import metrics
from powersig.features.feature_set import Column
from powersig.features.rescue_rules import RescueRule
from powersig.parallel import Progress, run_all
from powersig.trace import LABELS, Floats

PAPER = {
    "source": "Gargiulo and Kulp, arXiv 2609.00309",
    "corpus": "930 measured H200 traces of 17 model families and 25 non-AI workloads",
    "accuracy": 0.97,
    "macro_f1": 0.955,
}
PAPER_ACCURACY, PAPER_SLOWEST_HZ, PAPER_FASTEST_HZ = 0.946, 38_000.0, 9_765_625.0
PAPER_DECIMATION = {"least_accuracy": PAPER_ACCURACY, "down_to_hz": PAPER_SLOWEST_HZ}
# Each is the published range. `with_rescue` is given for one strategy only.
PAPER_EVASIONS: dict[str, dict[str, tuple[float, float]]] = {
    "chunked_opt": {"held_out": (0.99, 1.0), "throughput_kept": (0.44, 0.72)},
    "dilute": {"held_out": (0.99, 1.0), "throughput_kept": (0.44, 0.52)},
    "throttle": {"held_out": (0.99, 1.0), "throughput_kept": (0.58, 0.61)},
    "lora_dilute": {"held_out": (0.48, 0.88), "with_rescue": (0.98, 1.0), "throughput_kept": (0.31, 0.66)},
}
# The paper has five folds, and averages over eight runs.
DEFAULT_FOLDS, DEFAULT_SHUFFLES = 5, 8
_CONTROL_ROUNDS = 3


@dataclass(frozen=True)
class Trial:
    """Predictions for a dataset, indexed by shuffle and then recording."""

    dataset: Dataset
    probabilities: Floats
    conclusive: Mask

    @cached_property
    def truth(self) -> Indices:
        """Each recording's place in `LABELS`."""
        return np.array([LABELS.index(label) for label in self.dataset.labels])

    @cached_property
    def predicted(self) -> Indices:
        """The forced choice."""
        return np.asarray(self.probabilities.argmax(axis=2))

    @cached_property
    def confusions(self) -> Floats:
        """Counts indexed by family (in sorted order), shuffle, true label and predicted label."""
        names, family = np.unique(self.dataset.families, return_inverse=True)
        counts = np.zeros((len(names), len(self.predicted), len(LABELS), len(LABELS)))
        np.add.at(counts, (family, np.arange(len(self.predicted))[:, None], self.truth, self.predicted), 1)
        return counts

    @cached_property
    def weights(self) -> Floats:
        """How often each family, in sorted order, is in each corpus that is drawn from them with replacement.

        Model families and non-AI kernels are drawn apart, so that every label stays in. The draws are the same for any
        trial on a dataset, which makes differences between trials paired.
        """
        rng, weights = np.random.default_rng(0), np.zeros((metrics.RESAMPLES, len(self.confusions)))
        for stratum in family_strata(self.dataset.families, self.dataset.labels):
            weights[:, stratum] = metrics.draw_families(len(stratum), rng)
        return weights

    def select(self, chosen: Mask) -> "Trial":
        return Trial(self.dataset.select(chosen), self.probabilities[:, chosen], self.conclusive[:, chosen])


@dataclass(frozen=True)
class Control:
    """The scores with the labels shuffled among workloads: what chance achieves under the same protocol."""

    accuracy: float
    macro_f1: float


def plan_folds(dataset: Dataset, *, folds: int | None, shuffles: int | None, seed: int) -> Indices:
    """Deal families into folds, once for each shuffle. The default is five, or one each for 3 or 4 families."""
    families, labels = len(np.unique(dataset.families)), np.unique(dataset.labels)
    for option, value, least in (("--folds", folds, 2), ("--shuffles", shuffles, 1), ("--seed", seed, 0)):
        if value is not None and not least <= value < 2**32:
            raise InputError(option, f"{value} is out of range", f"Give a whole number from {least} up")
    if len(labels) < 2:
        raise InputError(dataset.name, f"holds only one class, {labels[0]}", "Add recordings with another label")
    if folds is None:
        folds = min(DEFAULT_FOLDS, families) if families >= 3 else DEFAULT_FOLDS
    if families < folds:
        mend = "Add recordings of other families" + (f", or pass --folds {families}" if families > 1 else "")
        raise InputError(dataset.name, f"has fewer families ({families}) than folds ({folds})", mend)
    rng = np.random.default_rng(seed)
    # With a fold for each family, every shuffle would be the same.
    rounds = 1 if folds == families else shuffles or DEFAULT_SHUFFLES
    plan = np.array([family_folds(dataset.families, dataset.labels, folds, rng) for _ in range(rounds)])
    for held in (shuffle == fold for shuffle in plan for fold in range(folds)):
        if len(left := np.unique(dataset.labels[~held])) < 2:
            cause = f"without {', '.join(np.unique(dataset.families[held]))}, only {left[0]} is left to learn from"
            raise InputError(dataset.name, cause, "Record each label for at least two families")
    return plan


def predict_dataset(detector: Detector, dataset: Dataset) -> tuple[Floats, Mask]:
    """Each recording's probabilities, and whether `classify` would stand by them."""
    predictions = detector.predict(dataset.features, dataset.values, dataset.noise_only)
    pooled = (pool(predictions, *each) for each in zip(dataset.windows(), dataset.healthy_shares, strict=True))
    probabilities, conclusive = zip(*pooled, strict=True)
    return np.array(probabilities), np.array(conclusive)


def fixed_trial(detector: Detector, dataset: Dataset) -> Trial:
    """Predict with a detector as it is."""
    probabilities, conclusive = predict_dataset(detector, dataset)
    return Trial(dataset, probabilities[np.newaxis], conclusive[np.newaxis])


@dataclass(frozen=True)
class CrossValidation:
    """A dataset and its folds, from `plan_folds`. Recipes that run on the same one can be compared pair by pair.

    Each fit also learns from the `evasions` of the families that are not held out, and gets the rescue `rule`.
    """

    dataset: Dataset
    columns: tuple[Column, ...]
    plan: Indices
    jobs: int | None = None
    progress: Progress | None = None
    evasions: Dataset | None = None
    rule: RescueRule | None = None

    def run(self, recipe: Recipe, task: str = "") -> Trial:
        """Fit and predict every fold of every shuffle."""
        splits = [(shuffle, folds == fold) for shuffle, folds in enumerate(self.plan) for fold in np.unique(folds)]
        calls = [(replace(self, progress=None), held, recipe) for _, held in splits]  # a display cannot be pickled
        task = task or f"Cross-validating {recipe.name}"
        results = run_all(CrossValidation._predict_fold, calls, task=task, jobs=self.jobs, progress=self.progress)
        probabilities, conclusive = np.empty((*self.plan.shape, len(LABELS))), np.empty(self.plan.shape, bool)
        for (shuffle, held), result in zip(splits, results, strict=True):
            probabilities[shuffle, held], conclusive[shuffle, held] = result
        return Trial(self.dataset, probabilities, conclusive)

    def control(self, recipe: Recipe, seed: int) -> Control:
        """Do the same with the labels shuffled among workloads. Anything above chance would betray a leak.

        This is the null of a permutation test. Its three rounds show the level of chance, and give no p-value.
        """
        dataset, rng, rounds = self.dataset, np.random.default_rng(seed), []
        keys = np.column_stack([dataset.families, dataset.workloads, dataset.labels])
        workloads, owner = np.unique(keys, axis=0, return_inverse=True)
        for n in range(_CONTROL_ROUNDS):
            shuffled = replace(dataset, labels=rng.permutation(workloads[:, 2])[owner.ravel()])
            one = replace(self, dataset=shuffled, plan=self.plan[[n % len(self.plan)]])
            rounds.append(one.run(recipe, f"Shuffled-label control {n + 1}").confusions.sum(axis=0))
        confusion = np.concatenate(rounds)
        return Control(float(metrics.accuracy(confusion).mean()), float(metrics.macro_f1(confusion).mean()))

    def _predict_fold(self, held: Mask, recipe: Recipe) -> tuple[Floats, Mask]:
        training, tested = self.dataset.select(~held), self.dataset.select(held)
        if len(set(training.labels)) == 1:  # shuffling labels can leave a small corpus so
            return np.tile(np.equal(LABELS, training.labels[0]), (held.sum(), 1)), np.zeros(held.sum(), bool)
        if self.evasions is not None:
            training = training.join(self.evasions.select(~np.isin(self.evasions.families, tested.families)))
        return predict_dataset(fit_detector(training, self.columns, recipe, self.rule), tested)


@dataclass(frozen=True)
class Protocol:
    """How to cross-validate, whatever the dataset. None leaves `folds` and `shuffles` to `plan_folds`."""

    folds: int | None = None
    shuffles: int | None = None
    seed: int = 0
    jobs: int | None = None
    progress: Progress | None = None

    def over(self, dataset: Dataset, columns: tuple[Column, ...], rule: RescueRule | None = None) -> CrossValidation:
        """Deal a dataset's genuine work into folds. Its evasions are learnt from, and never scored."""
        genuine = dataset.select(dataset.genuine)
        evasions = None if dataset.genuine.all() else dataset.select(~dataset.genuine)
        plan = plan_folds(genuine, folds=self.folds, shuffles=self.shuffles, seed=self.seed)
        return CrossValidation(genuine, columns, plan, self.jobs, self.progress, evasions, rule)
