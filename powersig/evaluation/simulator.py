"""Hold the simulator to measured rows and to real kernel timelines, and fit its constants to the rows.

The check of rows goes feature by feature, and by fitting a classifier to one side and scoring the other. Every constant
that is fitted is physical, and shared by all workloads.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from scipy.optimize import least_squares

from powersig.corpus.dataset import Dataset, LabelledCorpus, build_dataset
from powersig.corpus.records import Recording, Tags
from powersig.corpus.simulated import PAPER_WORKLOADS, Sampler, Take, job_for, plan_jobs, takes_of
from powersig.corpus.sources import EMBEDDED_TABLES, ListedTimeline
from powersig.detection.classification import classify_recording
from powersig.detection.estimators import family_folds
from powersig.detection.model import Model
from powersig.detection.recipes import fit_detector, get_recipe
from powersig.errors import InputError
from powersig.evaluation.protocol import Trial, fixed_trial
from powersig.evaluation.scoring import Score, score_trial
from powersig.features.extract import extract
from powersig.features.feature_set import FeatureSet, column_values
from powersig.features.survey import SURVEY
from powersig.formats.files import atomic_write
from powersig.parallel import Progress, run_all
from powersig.simulation.catalog import PAPER_FAMILIES, Catalog, Gpu, load_catalog, starting_gpu
from powersig.simulation.hardware.supply import render
from powersig.simulation.jobs.loops import NON_AI_WORKLOADS
from powersig.simulation.kernels import Kind, Schedule
from powersig.simulation.planning import WORKLOADS
from powersig.simulation.timelines.files import Events, read_events
from powersig.simulation.timelines.replay import Replay, replay_of
from powersig.trace import INCONCLUSIVE, LABELS, Floats, Trace

CAPTURES = 3
_LONGEST_REPLAY_S = 60.0
_OUTCOMES = ("right", INCONCLUSIVE, "wrong")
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
class FittedSimulator:
    """The fitted constants, and the mean distance of a simulated feature from its measured one, in deviations.

    `held_out` scores a simulation-only classifier on families that its constants were not fitted to.
    """

    constants: dict[str, float]
    distance_before: float
    distance_after: float
    corpus: str
    held_out: Score | None = None
    warnings: tuple[str, ...] = ()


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
            features=tuple(_match_features(measured, simulated)),
            simulated_to_measured=score_trial(_transfer(simulated, measured)),
            measured_to_simulated=dict(_score_kinds(_transfer(measured, simulated))),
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
        fitted = partial(fit_constants, start, self.catalog, rounds=rounds, jobs=self.jobs, progress=self.progress)
        whole = replace(fitted(measured), warnings=warnings)
        if out is not None:  # before the held-out fits, which take as long again
            lines = "".join(f"{name} = {value}\n" for name, value in whole.constants.items())
            with atomic_write(out) as stream:
                stream.write(f'# Written by `powersig simulator fit`.\n[gpus."{self.gpu}"]\n{lines}'.encode())
        if not hold_out:
            return whole
        # Each half of the families is scored by a classifier that learnt only from a simulation of the other half.
        half = family_folds(measured.families, measured.labels, 2, np.random.default_rng(0)) == 0
        gpus = (replace(start, **fitted(measured.select(seen)).constants) for seen in (half, ~half))
        first, second = (_transfer(self._simulated(gpu, 0), measured) for gpu in gpus)
        probabilities = np.where(half[:, None], second.probabilities, first.probabilities)
        trial = Trial(measured, probabilities, np.where(half, second.conclusive, first.conclusive))
        return replace(whole, held_out=score_trial(trial))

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


def _transfer(source: Dataset, target: Dataset) -> Trial:
    """Fit the default recipe to one dataset, and predict another."""
    return fixed_trial(fit_detector(source, SURVEY.columns, get_recipe(None, SURVEY, 0)), target)


def _match_features(measured: Dataset, simulated: Dataset) -> Iterator[FeatureMatch]:
    """Pair up the workloads that both datasets hold."""
    real, made = _workload_means(measured, measured.values), _workload_means(simulated, simulated.values)
    for kind in dict.fromkeys(simulated.kinds.tolist()):
        if families := tuple(family for family, own in real if own == kind and (family, kind) in made):
            sides = (np.transpose([means[family, kind] for family in families]).tolist() for means in (real, made))
            for feature, ours, theirs in zip(measured.features, *sides, strict=True):
                medians = float(np.median(ours)), float(np.median(theirs))
                yield FeatureMatch(kind, feature, *medians, families, tuple(ours), tuple(theirs))


def _workload_means(dataset: Dataset, rows: Floats) -> dict[tuple[str, str], Floats]:
    """The mean of the rows of each family and kind, in their sorted order."""
    families, kinds = dataset.families[dataset.owners], dataset.kinds[dataset.owners]
    pairs = sorted(set(zip(families.tolist(), kinds.tolist(), strict=True)))
    return {(family, kind): rows[(families == family) & (kinds == kind)].mean(axis=0) for family, kind in pairs}


def _score_kinds(trial: Trial) -> Iterator[tuple[str, KindScore]]:
    for kind in dict.fromkeys(trial.dataset.kinds.tolist()):
        own = trial.select(trial.dataset.kinds == kind)
        right = own.predicted == own.truth
        yield kind, KindScore(float(right.mean()), float(np.mean(~own.conclusive)), len(own.truth))


def _simulated_columns(gpu: Gpu, takes: Sequence[Take]) -> Floats:
    """A row of `COLUMNS` for each take. Zeros where it has no features, which counts as far off."""
    windows = (replace(take, gpu=gpu).recording(SURVEY).windows[0] for take in takes)
    values = [[window.features.get(name, np.nan) for name in SURVEY.names] for window in windows]
    return np.nan_to_num(column_values(COLUMNS, SURVEY.names, np.array(values)))


def fit_constants(
    start: Gpu, catalog: Catalog, dataset: Dataset, *, rounds: int, jobs: int | None, progress: Progress | None = None
) -> FittedSimulator:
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
        found = run_all(_simulated_columns, calls, task=f"Round {done + 1}", jobs=jobs, progress=progress)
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
    solver = {"bounds": (-reach, reach), "loss": "soft_l1", "f_scale": 0.7, "max_nfev": rounds + 1}
    best = least_squares(lambda logs: errors([logs])[0], origin, slopes, **solver).x
    before, after = (float(np.abs(known[point.tobytes()]).mean()) for point in (origin, best))
    rounded = {name: float(f"{value:.3g}") for name, value in constants(best).items()}
    return FittedSimulator(rounded, before, after, dataset.name)


@dataclass(frozen=True)
class Replayed:
    """What a model says of one replayed timeline. `outcome` is right, inconclusive, wrong or unscored.

    `steps` counts those that are looped. The `probabilities` are None where no window could be read.
    """

    name: str
    label: str
    called: str
    outcome: str
    looped: bool
    span_s: float
    reason: str
    statistics: Mapping[str, float]
    probabilities: Mapping[str, float | None] = field(default_factory=dict)
    repository: str = ""
    steps: int | None = None
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class ScheduleMatch:
    """One statistic of one label's schedules: its 10th, 50th and 90th percentile over real and synthetic ones."""

    label: str
    statistic: str
    real: tuple[float, ...]
    synthetic: tuple[float, ...]


@dataclass(frozen=True)
class TimelineCheck:
    """The timelines are real and the current is simulated. `outcomes[label][outcome]` counts timelines.

    `totals[outcome]` counts them over all labels. `auc` is that of training against the rest: see `training_auc`.
    """

    timelines: tuple[Replayed, ...]
    outcomes: Mapping[str, Mapping[str, int]]
    schedules: tuple[ScheduleMatch, ...]
    evidence: str = "simulated"
    totals: Mapping[str, int] = field(default_factory=dict)
    auc: float | None = None


def schedule_statistics(schedule: Schedule) -> dict[str, float]:
    """What can be compared between schedules of different models on different GPUs."""
    busy_s = float(schedule.duration_s.sum())
    return {
        "busy_share": busy_s / schedule.span_s,
        "matrix_share": float(schedule.duration_s[schedule.kind <= Kind.ATTENTION].sum()) / busy_s,
        "median_kernel_us": float(np.median(schedule.duration_s)) * 1e6,
        "median_gap_us": float(np.median(schedule.gap_s)) * 1e6,
        "kernels_per_ms": len(schedule.kind) / schedule.span_s / 1e3,
    }


def render_timeline(events: Events, least_s: float, gpu: Gpu) -> tuple[Trace, Replay]:
    """What a coil would record of a timeline, which is looped if it is too short."""
    seconds = max(min(float(events.end_s.max()) - 0.001, _LONGEST_REPLAY_S), least_s)
    replay = replay_of(events, seconds)
    return render(replay.scheduler, gpu, seconds=seconds, recorded=True), replay


def _replay(listed: ListedTimeline, model: Model, feature_set: FeatureSet, gpu: Gpu) -> Replayed:
    """Render a timeline through a coil, for a window at least, and classify it."""
    name, label = listed.name, listed.label
    trace, replay = render_timeline(events := read_events(listed.path), feature_set.window_s, gpu)
    said = classify_recording(model, Recording(name, Tags(), extract(trace, feature_set, cover_end=True)))
    outcome = INCONCLUSIVE if said.label == INCONCLUSIVE else "right" if said.label == label else "wrong"
    return Replayed(
        name=name,
        label=label,
        called=said.label,
        outcome=outcome if label in LABELS else "unscored",
        looped=replay.steps is not None,
        span_s=float(events.end_s.max()),
        reason=said.reason,
        statistics=schedule_statistics(replay.schedule),
        probabilities=said.probabilities,
        repository=listed.repository,
        steps=replay.steps,
        warnings=events.warnings,
    )


def replay_all(
    listed: Sequence[ListedTimeline],
    model: Model,
    feature_set: FeatureSet,
    catalog: Catalog,
    gpu: Gpu,
    *,
    jobs: int | None,
    progress: Progress | None,
) -> TimelineCheck:
    """Classify each timeline, and set them beside the schedules of the catalog's models."""
    calls = [(each, model, feature_set, gpu) for each in listed]
    replayed = run_all(_replay, calls, task="Simulating", jobs=jobs, progress=progress)
    own_jobs, _ = plan_jobs(catalog, WORKLOADS, list(catalog.models), gpu)
    rng, outcomes, matches = np.random.default_rng(0), {}, []
    for label in LABELS:
        if not (real := [each for each in replayed if each.label == label]):
            continue
        outcomes[label] = {name: sum(each.outcome == name for each in real) for name in _OUTCOMES}
        streams = (job.scheduler(gpu)(rng) for job in own_jobs if job.label == label and job.workload != "idle")
        # The first stretch starts within a step, and the second is whole.
        synthetic = [schedule_statistics([next(stream), next(stream)][1]) for stream in streams]
        for name in real[0].statistics:
            sides = [each.statistics[name] for each in real], [each[name] for each in synthetic]
            spreads = (tuple(np.percentile(values, (10, 50, 90)).tolist()) for values in sides)
            matches.append(ScheduleMatch(label, name, *spreads))
    totals = {name: sum(each.outcome == name for each in replayed) for name in _OUTCOMES}
    return TimelineCheck(tuple(replayed), outcomes, tuple(matches), totals=totals, auc=training_auc(replayed))


def training_auc(timelines: Sequence[Replayed]) -> float | None:
    """The chance that training gets a higher probability of training than other work does, a tie counting half.

    This is the Mann-Whitney statistic over all pairs of scored timelines, inconclusive ones too, and None without a
    pair. A timeline with no probability ties with every other, so that abstaining cannot raise the figure.
    """
    scored = [each for each in timelines if each.label in LABELS]
    scores = np.array([each.probabilities.get("training") for each in scored], float)
    trains = np.array([each.label == "training" for each in scored], bool)
    leads = np.subtract.outer(scores[trains], scores[~trains])
    return float(np.mean(np.sign(np.nan_to_num(leads)) + 1) / 2) if leads.size else None
