"""Hold the simulator to measured rows: feature by feature, and by fitting a classifier to one and scoring the other."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from powersig.corpus.dataset import Dataset, build_dataset
from powersig.corpus.loading import LabelledCorpus
from powersig.corpus.simulated import PAPER_WORKLOADS, Bench, job_for, plan_jobs, takes_of
from powersig.detection.detector import Detector
from powersig.detection.fitting import fit_detector
from powersig.detection.folds import family_folds
from powersig.detection.recipes import get_recipe
from powersig.errors import InputError
from powersig.evaluation.protocol import Trial, fixed_trial
from powersig.evaluation.scoring import Score, score_trial
from powersig.features.survey import SURVEY
from powersig.parallel import Progress, run_all
from powersig.simulation.catalog import PAPER_FAMILIES, Catalog
from powersig.simulation.non_ai import NON_AI_WORKLOADS
from powersig.simulation.specs import Gpu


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


def paper_design(
    catalog: Catalog, gpu: Gpu, *, captures: int, seed: int, jobs: int | None, progress: Progress | None
) -> Dataset:
    """The survey features of the paper's 17 families and 25 kernels, simulated."""
    planned, _ = plan_jobs(catalog, (*PAPER_WORKLOADS, *NON_AI_WORKLOADS), PAPER_FAMILIES, gpu)
    calls = [(take, SURVEY) for take in takes_of(planned, captures, seed)]
    recordings = run_all(Bench(gpu).recording, calls, task="Simulating", jobs=jobs, progress=progress)
    return build_dataset("the simulated corpus", recordings, SURVEY.columns)[0]


def default_detector(dataset: Dataset) -> Detector:
    return fit_detector(dataset, SURVEY.columns, get_recipe(None, SURVEY, 0))


def simulable(catalog: Catalog, measured: Dataset) -> Dataset:
    """The measured recordings of workloads that the simulator knows."""
    pairs = zip(measured.families.tolist(), measured.kinds.tolist(), strict=True)
    return measured.select(np.array([job_for(catalog, family, kind) is not None for family, kind in pairs]))


def measured_rows(corpus: LabelledCorpus, catalog: Catalog) -> tuple[Dataset, Dataset, tuple[str, ...]]:
    """A corpus that was read whole and is measured throughout, the part of it that can be simulated, and warnings."""
    if corpus.errors:
        raise corpus.errors[0]
    dataset = replace(corpus.dataset, name=", ".join(corpus.names))
    if dataset.evidence != "measured":
        raise InputError(dataset.name, "holds simulated recordings", "Give measured ones alone")
    known = simulable(catalog, dataset)
    if len(known.labels) == 0:
        mend = "Give a `kind` column (inference, full, accum, lora or kernel), and add your models with --catalog"
        raise InputError(dataset.name, "holds no workload that the simulator knows", mend)
    unknown = len(dataset.labels) - len(known.labels)
    left_out = [f"{unknown} recordings have no simulated counterpart"] if unknown else []
    return dataset, known, (*corpus.warnings, *left_out)


def compare_with_measured(measured: Dataset, simulated: Dataset, gpu: str) -> SimulatorCheck:
    """Match their features, and classify each by the other."""
    return SimulatorCheck(
        corpus=measured.name,
        gpu=gpu,
        features=match_features(measured, simulated),
        simulated_to_measured=score_trial(measured, fixed_trial(default_detector(simulated), measured)),
        measured_to_simulated=score_kinds(default_detector(measured), simulated),
        notes=(),
        warnings=(),
    )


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
    matches = []
    for kind in dict.fromkeys(simulated.kinds.tolist()):
        families = sorted(
            set(measured.families[measured.kinds == kind].tolist())
            & set(simulated.families[simulated.kinds == kind].tolist())
        )
        if not families:
            continue
        real, made = (
            np.array(
                [
                    each.values[((each.kinds == kind) & (each.families == family))[each.owners]].mean(axis=0)
                    for family in families
                ]
            )
            for each in (measured, simulated)
        )
        for feature, ours, theirs in zip(measured.features, real.T, made.T, strict=True):
            medians = float(np.median(ours)), float(np.median(theirs))
            matches.append(
                FeatureMatch(kind, feature, *medians, tuple(families), tuple(ours.tolist()), tuple(theirs.tolist()))
            )
    return tuple(matches)


def score_kinds(detector: Detector, dataset: Dataset) -> dict[str, KindScore]:
    """Score a detector on each kind of work."""
    trial = fixed_trial(detector, dataset)
    right, conclusive = (trial.predicted == trial.truth)[0], trial.conclusive[0]
    own = {kind: dataset.kinds == kind for kind in dict.fromkeys(dataset.kinds.tolist())}
    return {
        kind: KindScore(float(right[m].mean()), float(np.mean(~conclusive[m])), int(m.sum())) for kind, m in own.items()
    }
