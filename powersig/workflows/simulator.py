"""`simulator check`, `simulator fit` and `simulator timelines`: hold the simulator to real measurements."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from powersig.corpus.dataset import Dataset
from powersig.corpus.embedded import EMBEDDED_TABLES
from powersig.corpus.loading import load_corpus
from powersig.corpus.records import parse_label
from powersig.corpus.simulated import plan_jobs
from powersig.corpus.sources import Inputs
from powersig.detection.choice import ModelChoice, open_model
from powersig.detection.folds import family_folds
from powersig.errors import InputError
from powersig.evaluation import simulator_check as check
from powersig.evaluation.protocol import Trial, fixed_trial
from powersig.evaluation.scoring import Score, score_trial
from powersig.evaluation.simulator_fit import SimulatorFit, fit_constants
from powersig.evaluation.timeline_check import TimelineCheck, replay_timeline, sum_up
from powersig.features.survey import SURVEY
from powersig.formats import read_table
from powersig.formats.atomic import atomic_write
from powersig.parallel import Progress, run_all
from powersig.simulation.catalog import Catalog, load_catalog, starting_gpu
from powersig.simulation.jobs import WORKLOADS

PathName = str | os.PathLike[str]
CAPTURES = 3
ROUNDS = 6
_REPOSITORY = "source_repo"
_IN_SAMPLE = (
    "In-sample: the built-in constants were fitted to llm-corpus.csv. `powersig simulator fit --hold-out` scores "
    "families that the constants have not seen."
)


def _measured(
    corpora: Inputs | None, catalog: Catalog, out: PathName | None, jobs: int | None, progress: Progress | None
) -> tuple[Dataset, Dataset, tuple[str, ...]]:
    """A corpus, the part of it that can be simulated, and the warnings."""
    given = EMBEDDED_TABLES[0] if corpora is None else corpora
    corpus = load_corpus(
        given, SURVEY, outputs=[out], window_s=None, hop_s=None, options=None, jobs=jobs, progress=progress
    )
    if corpus.errors:
        raise corpus.errors[0]
    dataset = replace(corpus.dataset, name=", ".join(corpus.names))
    if dataset.evidence != "measured":
        raise InputError(dataset.name, "holds simulated recordings", "Give measured ones alone")
    known = check.simulable(catalog, dataset)
    if len(known.labels) == 0:
        mend = "Give a `kind` column (inference, full, accum, lora or kernel), and add your models with --catalog"
        raise InputError(dataset.name, "holds no workload that the simulator knows", mend)
    unknown = len(dataset.labels) - len(known.labels)
    return (
        dataset,
        known,
        (*corpus.warnings, *([f"{unknown} recordings have no simulated counterpart"] if unknown else [])),
    )


def check_simulator(
    corpora: Inputs | None = None,
    *,
    plot: PathName | None = None,
    gpu: str = "h200",
    catalog: PathName | None = None,
    seed: int = 0,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> check.SimulatorCheck:
    """Compare simulated with measured features, by default of llm-corpus.csv, and classify each by the other."""
    known = load_catalog(catalog)
    measured, _, warnings = _measured(corpora, known, plot, jobs, progress)
    if len(set(measured.labels)) < 2:
        raise InputError(measured.name, "holds only one class", "Add recordings with another label")
    if seed < 0:
        raise InputError("--seed", f"{seed} is negative", "Give a whole number from 0 up")
    simulated = check.paper_design(known, known.gpu(gpu), captures=CAPTURES, seed=seed, jobs=jobs, progress=progress)
    result = check.SimulatorCheck(
        corpus=measured.name,
        gpu=gpu,
        features=check.match_features(measured, simulated),
        simulated_to_measured=score_trial(measured, fixed_trial(check.default_detector(simulated), measured)),
        measured_to_simulated=check.score_kinds(check.default_detector(measured), simulated),
        notes=(_IN_SAMPLE,) if corpora is None or EMBEDDED_TABLES[0].name in measured.name else (),
        warnings=warnings,
    )
    if plot is not None:
        from powersig.report.figures import save_figure
        from powersig.report.simulator_plot import plot_features

        save_figure(plot_features(result), plot)
    return result


@dataclass(frozen=True, kw_only=True)
class FittedSimulator(SimulatorFit):
    """A fit to all families. `held_out` scores a simulation-only classifier on families that its constants missed."""

    corpus: str
    held_out: Score | None
    warnings: tuple[str, ...]


def fit_simulator(
    corpora: Inputs | None = None,
    *,
    out: PathName | None = None,
    hold_out: bool = False,
    rounds: int = ROUNDS,
    gpu: str = "h200",
    catalog: PathName | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> FittedSimulator:
    """Fit a GPU's constants to measured rows, by default llm-corpus.csv, and write them to `out` as a catalog.

    The built-in H200 starts from its first guesses, never from its fitted values. With `hold_out`, the fit is also run
    on each half of the families and scored on the other, which takes as long again.
    """
    if rounds < 1:
        raise InputError("--rounds", f"{rounds} is too few", "Give 1 or more")
    known = load_catalog(catalog)
    start = starting_gpu() if known.gpu(gpu) == load_catalog().gpu("h200") else known.gpu(gpu)
    _, measured, warnings = _measured(corpora, known, out, jobs, progress)
    if out is not None and catalog is not None and os.path.realpath(out) == os.path.realpath(catalog):
        raise InputError(out, "is the catalog itself", "Write to another file, and copy the constants over")
    if hold_out and len(set(measured.families)) < 2:
        raise InputError(measured.name, "has one family, so none can be held out", "Leave out --hold-out")

    def fitted(part: Dataset) -> SimulatorFit:
        return fit_constants(start, known, part, rounds=rounds, jobs=jobs, progress=progress)

    whole = fitted(measured)
    if out is not None:
        lines = [f"{name} = {value}" for name, value in whole.constants.items()]
        with atomic_write(out) as stream:
            stream.write("\n".join(["# Written by `powersig simulator fit`.", f'[gpus."{gpu}"]', *lines, ""]).encode())
    held_out = None
    if hold_out:
        half = family_folds(measured.families, measured.labels, 2, np.random.default_rng(0)) == 0
        trials = []
        for seen in (half, ~half):
            board = replace(start, **fitted(measured.select(seen)).constants)
            simulated = check.paper_design(known, board, captures=CAPTURES, seed=0, jobs=jobs, progress=progress)
            trials.append(fixed_trial(check.default_detector(simulated), measured))
        first, second = trials
        probabilities = np.where(half[:, None], second.probabilities, first.probabilities)
        held_out = score_trial(
            measured, Trial(first.truth, probabilities, np.where(half, second.conclusive, first.conclusive))
        )
    return FittedSimulator(**vars(whole), corpus=measured.name, held_out=held_out, warnings=warnings)


def check_timelines(
    folder: PathName,
    *,
    model: ModelChoice = None,
    repositories: Sequence[str] | None = None,
    except_repositories: Sequence[str] | None = None,
    gpu: str = "h200",
    catalog: PathName | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> TimelineCheck:
    """Replay and classify the timelines that a folder's index.csv lists by `name` and `label`.

    Each is the file NAME, NAME.csv or NAME.json, gzipped or not. One with any other label is listed and not scored.
    `repositories` keeps, and `except_repositories` leaves out, those whose `source_repo` it names.
    """
    known, index = load_catalog(catalog), Path(folder, "index.csv")
    loaded, feature_set = open_model(model, None)
    table = read_table(index, key_columns={"name", "label"})
    if table is None or not table.rows or not {"name", "label"} <= set(table.columns):
        raise InputError(index, "does not list timelines", "Give it the columns name and label")
    calls = []
    rows = list(table.rows)
    listed = sorted({row.get(_REPOSITORY, "") for row in rows} - {""})
    for option, named, keeps in (
        ("--repositories", repositories, True),
        ("--except-repositories", except_repositories, False),
    ):
        if named is None:
            continue
        # A misspelt name would otherwise score the very timelines that were to stay unseen.
        if unknown := [name for name in named if name not in listed]:
            mend = f"Choose from {', '.join(listed)}" if listed else f"Give it a {_REPOSITORY} column"
            raise InputError(option, f"{index} lists no repository {unknown[0]!r}", mend)
        rows = [row for row in rows if (row.get(_REPOSITORY) in named) == keeps]
        if not rows:
            raise InputError(option, "leaves no timeline", "Name other repositories")
    for row in rows:
        paths = [
            Path(folder, row["name"] + suffix).absolute() for suffix in ("", ".csv", ".csv.gz", ".json", ".json.gz")
        ]
        path = next((path for path in paths if path.is_file()), paths[0])
        label, repository = parse_label(row["label"]), row.get(_REPOSITORY, "")
        calls.append((path, row["name"], label, loaded, feature_set, known.gpu(gpu), repository))
    replayed = run_all(replay_timeline, calls, task="Replaying", jobs=jobs, progress=progress)
    return sum_up(replayed, plan_jobs(known, WORKLOADS, list(known.models), known.gpu(gpu))[0], known.gpu(gpu))
