"""Hold the simulator and a model to real kernel timelines."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from powersig.corpus.records import Recording, Tags
from powersig.corpus.simulated import plan_jobs
from powersig.corpus.tables import ListedTimeline
from powersig.detection.classification import classify_recording
from powersig.detection.model import Model
from powersig.features.extract import extract
from powersig.features.feature_set import FeatureSet
from powersig.parallel import Progress, run_all
from powersig.simulation.catalog import Catalog, Gpu
from powersig.simulation.hardware.sensors import render
from powersig.simulation.kernels import Kind, Schedule
from powersig.simulation.planning import WORKLOADS, Job
from powersig.simulation.timelines.files import Events, read_events
from powersig.simulation.timelines.replay import Replay, replay_of
from powersig.trace import INCONCLUSIVE, LABELS, Trace

_LONGEST_S = 60.0
_OUTCOMES = ("right", INCONCLUSIVE, "wrong")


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
    seconds = max(min(float(events.end_s.max()) - 0.001, _LONGEST_S), least_s)
    replay = replay_of(events, seconds)
    return render(replay.scheduler, gpu, seconds=seconds, recorded=True), replay


def _replay(listed: ListedTimeline, model: Model, feature_set: FeatureSet, gpu: Gpu) -> Replayed:
    """Render a timeline through a coil, for a window at least, and classify it."""
    name, label = listed.name, listed.label
    trace, replay = render_timeline(events := read_events(listed.path), feature_set.window_s, gpu)
    said = classify_recording(model, Recording(name, Tags(), extract(trace, feature_set, cover_end=True).windows))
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
    return sum_up(replayed, plan_jobs(catalog, WORKLOADS, list(catalog.models), gpu)[0], gpu)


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


def sum_up(timelines: Sequence[Replayed], jobs: Sequence[Job], gpu: Gpu) -> TimelineCheck:
    """Count the outcomes, and set the timelines' statistics beside those of the simulator's own jobs."""
    rng = np.random.default_rng(0)
    outcomes, matches = {}, []
    for label in LABELS:
        real = [each for each in timelines if each.label == label]
        if not real:
            continue
        outcomes[label] = {name: sum(each.outcome == name for each in real) for name in _OUTCOMES}
        streams = (job.scheduler(gpu)(rng) for job in jobs if job.label == label and job.workload != "idle")
        # The first stretch starts within a step, and the second is whole.
        synthetic = [schedule_statistics([next(stream), next(stream)][1]) for stream in streams]
        for name in real[0].statistics:
            ours, theirs = ([each[name] for each in group] for group in ([r.statistics for r in real], synthetic))
            spreads = (tuple(np.percentile(values, (10, 50, 90)).tolist()) for values in (ours, theirs))
            matches.append(ScheduleMatch(label, name, *spreads))
    totals = {name: sum(each.outcome == name for each in timelines) for name in _OUTCOMES}
    return TimelineCheck(tuple(timelines), outcomes, tuple(matches), totals=totals, auc=training_auc(timelines))
