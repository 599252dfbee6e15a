"""The paper's protocol and its figures: every recording is predicted by a detector that has not seen its family."""

from dataclasses import dataclass, replace

import numpy as np

from powersig.corpus.dataset import Dataset, Indices, Mask
from powersig.detection.estimators import family_folds
from powersig.detection.model import Detector, pool
from powersig.detection.recipes import Recipe, fit_detector
from powersig.errors import InputError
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
# Each is the published range. `with_rescue` is given for one strategy only.
PAPER_EVASIONS: dict[str, dict[str, tuple[float, float]]] = {
    "chunked_opt": {"held_out": (0.99, 1.0), "throughput_kept": (0.44, 0.72)},
    "dilute": {"held_out": (0.99, 1.0), "throughput_kept": (0.44, 0.52)},
    "throttle": {"held_out": (0.99, 1.0), "throughput_kept": (0.58, 0.61)},
    "lora_dilute": {"held_out": (0.48, 0.88), "with_rescue": (0.98, 1.0), "throughput_kept": (0.31, 0.66)},
}
# The paper has five folds, and averages over eight runs.
DEFAULT_FOLDS = 5
DEFAULT_SHUFFLES = 8
_FEWEST_DEFAULT_FOLDS = 3
_CONTROL_ROUNDS = 3


@dataclass(frozen=True)
class Trial:
    """Predictions, indexed by shuffle and then recording. `truth` holds positions in `LABELS`."""

    truth: Indices
    probabilities: Floats
    conclusive: Mask

    @property
    def predicted(self) -> Indices:
        """The forced choice."""
        return np.asarray(self.probabilities.argmax(axis=2))

    def select(self, chosen: Mask) -> "Trial":
        return Trial(self.truth[:, chosen], self.probabilities[:, chosen], self.conclusive[:, chosen])


def plan_folds(dataset: Dataset, *, folds: int | None, shuffles: int | None, seed: int) -> Indices:
    """Deal families into folds, once for each shuffle. The default is five, or one each for 3 or 4 families."""
    families, labels = len(np.unique(dataset.families)), np.unique(dataset.labels)
    for option, value, least in (("--folds", folds, 2), ("--shuffles", shuffles, 1), ("--seed", seed, 0)):
        if value is not None and not least <= value < 2**32:
            raise InputError(option, f"{value} is out of range", f"Give a whole number from {least} up")
    if len(labels) < 2:
        raise InputError(dataset.name, f"holds only one class, {labels[0]}", "Add recordings with another label")
    if folds is None:
        folds = min(DEFAULT_FOLDS, families) if families >= _FEWEST_DEFAULT_FOLDS else DEFAULT_FOLDS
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
    return Trial(_truth(dataset)[np.newaxis], probabilities[np.newaxis], conclusive[np.newaxis])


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

    def run(self, recipe: Recipe) -> Trial:
        """Fit and predict every fold of every shuffle."""
        return self._run([(self.dataset, folds) for folds in self.plan], recipe, f"Cross-validating {recipe.name}")

    def run_control(self, recipe: Recipe, seed: int) -> Trial:
        """Do the same with the labels shuffled among workloads. Anything above chance would betray a leak.

        This is the null of a permutation test. Its three rounds show the level of chance, and give no p-value.
        """
        dataset, rng = self.dataset, np.random.default_rng(seed)
        keys = np.column_stack([dataset.families, dataset.workloads, dataset.labels])
        workloads, owner = np.unique(keys, axis=0, return_inverse=True)
        rounds = [
            (replace(dataset, labels=rng.permutation(workloads[:, 2])[owner.ravel()]), self.plan[n % len(self.plan)])
            for n in range(_CONTROL_ROUNDS)
        ]
        return self._run(rounds, recipe, "Shuffled-label control")

    def _run(self, rounds: list[tuple[Dataset, Indices]], recipe: Recipe, task: str) -> Trial:
        splits = [(n, folds == fold) for n, (_, folds) in enumerate(rounds) for fold in np.unique(folds)]
        calls = [(rounds[n][0], held, self.columns, recipe, self.evasions, self.rule) for n, held in splits]
        results = run_all(_run_fold, calls, task=task, jobs=self.jobs, progress=self.progress)
        truth = np.array([_truth(dataset) for dataset, _ in rounds])
        probabilities, conclusive = np.empty((*truth.shape, len(LABELS))), np.empty(truth.shape, bool)
        for (n, held), result in zip(splits, results, strict=True):
            probabilities[n, held], conclusive[n, held] = result
        return Trial(truth, probabilities, conclusive)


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


def _run_fold(
    dataset: Dataset,
    held: Mask,
    columns: tuple[Column, ...],
    recipe: Recipe,
    evasions: Dataset | None,
    rule: RescueRule | None,
) -> tuple[Floats, Mask]:
    training = dataset.select(~held)
    if len(set(training.labels)) == 1:  # shuffling labels can leave a small corpus so
        return np.eye(len(LABELS))[np.full(held.sum(), _truth(training)[0])], np.zeros(held.sum(), bool)
    if evasions is not None:
        training = training.join(evasions.select(~np.isin(evasions.families, dataset.families[held])))
    return predict_dataset(fit_detector(training, columns, recipe, rule), dataset.select(held))


def _truth(dataset: Dataset) -> Indices:
    return np.array([LABELS.index(label) for label in dataset.labels])
