"""Hold the simulator to measured rows, and fit its constants to them.

The check goes feature by feature, and by fitting a classifier to one and scoring the other. Every constant that is
fitted is physical, and shared by all workloads.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import least_squares

from powersig.corpus.dataset import Dataset, LabelledCorpus, build_dataset
from powersig.corpus.simulated import PAPER_WORKLOADS, Sampler, Take, job_for, plan_jobs, takes_of
from powersig.corpus.sources import EMBEDDED_TABLES
from powersig.detection.estimators import family_folds
from powersig.detection.model import Detector
from powersig.detection.recipes import fit_detector, get_recipe
from powersig.errors import InputError
from powersig.evaluation.protocol import Trial, fixed_trial
from powersig.evaluation.scoring import Score, score_trial
from powersig.features.feature_set import column_values
from powersig.features.survey import SURVEY
from powersig.formats.files import atomic_write
from powersig.parallel import Progress, run_all
from powersig.simulation.catalog import PAPER_FAMILIES, Catalog, Gpu, load_catalog, starting_gpu
from powersig.simulation.jobs.loops import NON_AI_WORKLOADS
from powersig.trace import Floats

CAPTURES = 3
_IN_SAMPLE = (
    "In-sample: the built-in constants were fitted to llm-corpus.csv. `powersig simulator fit --hold-out` scores "
    "families that the constants have not seen."
)
# Each with the factor by which it may move from its start.
FITTED = {
    "attention_load": 1.35,
    "arithmetic_load": 1.45,
    "memory_load": 1.7,
    "latency_load": 2,
    **dict.fromkeys(("launch_s", "paging_s", "gap_s", "supply_hz", "supply_q", "bulk_gain", "sensor_noise_a"), 3),
    **dict.fromkeys(("step_pause_s", "sync_pause_s", "sync_every_s", "supply_zero_hz", "bulk_hz"), 5),
    **dict.fromkeys(("ramp_s", "matrix_tail_s", "memory_tail_s", "matrix_ripple", "memory_ripple"), 10),
    **dict.fromkeys(("clock_wander", "background_load"), 10),
}
# The lag jumps between multiples of the period, which no slope can follow.
COLUMNS = tuple(column for column in SURVEY.columns if column.name != "env_ac_peak_lag_s")
_NUDGE = 0.15  # large, because a layer's rhythm beats against the 2 ms frames and makes the loss rough
_PULL = 1.5  # towards the start: a factor of e costs as much as one feature that is off by 1.5 deviations


@dataclass(frozen=True)
class FeatureMatch:
    """One feature in one kind of work: its mean for each workload, measured and simulated, in the same order."""

    kind: str
    feature: str
    measured_median: float
    simulated_median: float
    workloads: tuple[str, ...]
    measured: tuple[float, ...]
    simulated: tuple[float, ...]


@dataclass(frozen=True)
class KindScore:
    """Shares of one kind's recordings: labelled correctly in a forced choice, and called inconclusive."""

    right: float
    inconclusive: float
    recordings: int


@dataclass(frozen=True)
class SimulatorCheck:
    """`simulated_to_measured` scores a classifier that was fitted on simulation alone; the next goes the other way."""

    corpus: str
    gpu: str
    features: tuple[FeatureMatch, ...]
    simulated_to_measured: Score
    measured_to_simulated: Mapping[str, KindScore]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class SimulatorFit:
    """The fitted constants, and the mean distance of a simulated feature from its measured one, in deviations."""

    constants: dict[str, float]
    distance_before: float
    distance_after: float


@dataclass(frozen=True, kw_only=True)
class FittedSimulator(SimulatorFit):
    """A fit to all families. `held_out` scores a simulation-only classifier on families that its constants missed."""

    corpus: str
    held_out: Score | None
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class SimulatorStudy:
    """A corpus, and the GPU of a catalog that is to match it."""

    corpus: LabelledCorpus
    catalog: Catalog
    gpu: str
    jobs: int | None
    progress: Progress | None

    def check(self, seed: int) -> SimulatorCheck:
        measured, _, warnings = self._measured()
        if len(set(measured.labels)) < 2:
            raise InputError(measured.name, "holds only one class", "Add recordings with another label")
        simulated = self._simulated(self.catalog.gpu(self.gpu), seed)
        return SimulatorCheck(
            corpus=measured.name,
            gpu=self.gpu,
            features=match_features(measured, simulated),
            simulated_to_measured=score_trial(measured, fixed_trial(default_detector(simulated), measured)),
            measured_to_simulated=score_kinds(default_detector(measured), simulated),
            notes=(_IN_SAMPLE,) if EMBEDDED_TABLES[0].name in measured.name else (),
            warnings=warnings,
        )

    def fit(self, rounds: int, out: str | os.PathLike[str] | None, *, hold_out: bool) -> FittedSimulator:
        """The built-in H200 starts from its first guesses, since its fitted values have seen every family."""
        own = self.catalog.gpu(self.gpu)
        start = starting_gpu() if own == load_catalog().gpu("h200") else own
        _, measured, warnings = self._measured()
        if hold_out and len(set(measured.families)) < 2:
            raise InputError(measured.name, "has one family, so none can be held out", "Leave out --hold-out")

        def fitted(part: Dataset) -> SimulatorFit:
            return fit_constants(start, self.catalog, part, rounds=rounds, jobs=self.jobs, progress=self.progress)

        def simulate_like(part: Dataset) -> Dataset:
            return self._simulated(replace(start, **fitted(part).constants), 0)

        whole = fitted(measured)
        if out is not None:  # before the held-out fits, which take as long again
            lines = "".join(f"{name} = {value}\n" for name, value in whole.constants.items())
            with atomic_write(out) as stream:
                stream.write(f'# Written by `powersig simulator fit`.\n[gpus."{self.gpu}"]\n{lines}'.encode())
        held_out = score_held_out(measured, simulate_like) if hold_out else None
        return FittedSimulator(**vars(whole), corpus=measured.name, held_out=held_out, warnings=warnings)

    def _measured(self) -> tuple[Dataset, Dataset, tuple[str, ...]]:
        """The corpus, which has to be whole and measured throughout, the part that can be simulated, and warnings."""
        if self.corpus.errors:
            raise self.corpus.errors[0]
        dataset = replace(self.corpus.dataset, name=", ".join(self.corpus.names))
        if dataset.evidence != "measured":
            raise InputError(dataset.name, "holds simulated recordings", "Give measured ones alone")
        pairs = zip(dataset.families.tolist(), dataset.kinds.tolist(), strict=True)
        known = np.array([job_for(self.catalog, family, kind) is not None for family, kind in pairs])
        if not known.any():
            mend = "Give a `kind` column (inference, full, accum, lora or kernel), and add your models with --catalog"
            raise InputError(dataset.name, "holds no workload that the simulator knows", mend)
        left_out = [] if known.all() else [f"{(~known).sum()} recordings have no simulated counterpart"]
        return dataset, dataset.select(known), (*self.corpus.warnings, *left_out)

    def _simulated(self, gpu: Gpu, seed: int) -> Dataset:
        """The survey features of the paper's 17 families and 25 kernels."""
        planned, _ = plan_jobs(self.catalog, (*PAPER_WORKLOADS, *NON_AI_WORKLOADS), PAPER_FAMILIES, gpu)
        recordings = Sampler.of(takes_of(planned, gpu, CAPTURES, seed)).recordings(SURVEY, self.jobs, self.progress)
        return build_dataset("the simulated corpus", recordings, SURVEY.columns)[0]


def default_detector(dataset: Dataset) -> Detector:
    return fit_detector(dataset, SURVEY.columns, get_recipe(None, SURVEY, 0))


def score_held_out(measured: Dataset, simulate_like: Callable[[Dataset], Dataset]) -> Score:
    """Score each half of the families by a classifier that learnt only from a simulation of the other half."""
    half = family_folds(measured.families, measured.labels, 2, np.random.default_rng(0)) == 0
    first, second = (
        fixed_trial(default_detector(simulate_like(measured.select(seen))), measured) for seen in (half, ~half)
    )
    probabilities = np.where(half[:, None], second.probabilities, first.probabilities)
    return score_trial(measured, Trial(first.truth, probabilities, np.where(half, second.conclusive, first.conclusive)))


def match_features(measured: Dataset, simulated: Dataset) -> tuple[FeatureMatch, ...]:
    """Pair up the workloads that both datasets hold."""
    real, made, matches = _workload_means(measured, measured.values), _workload_means(simulated, simulated.values), []
    for kind in dict.fromkeys(simulated.kinds.tolist()):
        if families := tuple(family for family, own in real if own == kind and (family, kind) in made):
            sides = (np.transpose([means[family, kind] for family in families]).tolist() for means in (real, made))
            for feature, ours, theirs in zip(measured.features, *sides, strict=True):
                medians = float(np.median(ours)), float(np.median(theirs))
                matches.append(FeatureMatch(kind, feature, *medians, families, tuple(ours), tuple(theirs)))
    return tuple(matches)


def _workload_means(dataset: Dataset, rows: Floats) -> dict[tuple[str, str], Floats]:
    """The mean of the rows of each family and kind, in their sorted order."""
    families, kinds = dataset.families[dataset.owners], dataset.kinds[dataset.owners]
    pairs = sorted(set(zip(families.tolist(), kinds.tolist(), strict=True)))
    return {(family, kind): rows[(families == family) & (kinds == kind)].mean(axis=0) for family, kind in pairs}


def score_kinds(detector: Detector, dataset: Dataset) -> dict[str, KindScore]:
    """Score a detector on each kind of work."""
    trial = fixed_trial(detector, dataset)
    right, conclusive = (trial.predicted == trial.truth)[0], trial.conclusive[0]
    own = {kind: dataset.kinds == kind for kind in dict.fromkeys(dataset.kinds.tolist())}
    return {
        kind: KindScore(float(right[m].mean()), float(np.mean(~conclusive[m])), int(m.sum())) for kind, m in own.items()
    }


def simulated_columns(gpu: Gpu, takes: Sequence[Take]) -> Floats:
    """A row of `COLUMNS` for each take. Zeros where it has no features, which counts as far off."""
    windows = (replace(take, gpu=gpu).recording(SURVEY).windows[0] for take in takes)
    values = [[window.features.get(name, np.nan) for name in SURVEY.names] for window in windows]
    return np.nan_to_num(column_values(COLUMNS, SURVEY.names, np.array(values)))


def fit_constants(
    start: Gpu,
    catalog: Catalog,
    dataset: Dataset,
    *,
    rounds: int,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> SimulatorFit:
    """Robust least squares on the logarithms of the constants. The simulator must know all of the dataset's work.

    Every try uses the same seeds, so that differences come from the constants. SciPy's trust-region
    solver minimises a soft L1 loss, with slopes from finite differences and a ridge towards the start. The loss's
    scale (0.7 deviations), the ridge, the step and the bounds were chosen by trial on the embedded measurements.
    """
    means = _workload_means(dataset, column_values(COLUMNS, dataset.features, dataset.values))
    takes = takes_of([job for family, kind in means if (job := job_for(catalog, family, kind))], start, 1, 0)
    measured = np.array(list(means.values()))
    # Deviations within a kind of work: those across kinds would excuse errors as large as the gap between labels.
    kinds = np.array([take.tags.kind for take in takes])
    centred = measured - np.array([measured[kinds == kind].mean(axis=0) for kind in kinds])
    deviation = np.sqrt((centred**2).mean(axis=0)) + 0.05
    known: dict[bytes, Floats] = {}
    done = 0

    def constants(logs: Floats) -> dict[str, float]:
        return {name: getattr(start, name) * float(np.exp(log)) for name, log in zip(FITTED, logs, strict=True)}

    def errors(points: list[Floats]) -> list[Floats]:
        new = [point for point in points if point.tobytes() not in known]
        calls = [(replace(start, **constants(point)), takes) for point in new]
        found = run_all(simulated_columns, calls, task=f"Round {done + 1}", jobs=jobs, progress=progress)
        for point, rows in zip(new, found, strict=True):
            known[point.tobytes()] = ((rows - measured) / deviation).ravel()
        return [np.concatenate([known[point.tobytes()], _PULL * point]) for point in points]

    def slopes(logs: Floats) -> Floats:
        nonlocal done
        steps = np.where(logs > 0, -_NUDGE, _NUDGE)
        here, *moved = errors([logs, *(logs + step for step in np.diag(steps))])
        done += 1
        return np.asarray((np.array(moved) - here).T / steps)

    reach, origin = np.log(list(FITTED.values())), np.zeros(len(FITTED))
    best = least_squares(
        lambda logs: errors([logs])[0],
        origin,
        slopes,
        (-reach, reach),
        loss="soft_l1",
        f_scale=0.7,
        max_nfev=rounds + 1,
    ).x
    before, after = (float(np.abs(known[point.tobytes()]).mean()) for point in (origin, best))
    return SimulatorFit({name: float(f"{value:.3g}") for name, value in constants(best).items()}, before, after)
