"""`simulator check`, `simulator fit` and `simulator timelines`: hold the simulator to real measurements."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from powersig.corpus.dataset import Dataset
from powersig.corpus.embedded import EMBEDDED_TABLES
from powersig.corpus.loading import load_corpus
from powersig.corpus.simulated import plan_jobs
from powersig.corpus.sources import Inputs
from powersig.corpus.timeline_index import list_timelines
from powersig.detection.choice import ModelChoice, open_model
from powersig.errors import InputError
from powersig.evaluation import simulator_check as check
from powersig.evaluation.scoring import Score
from powersig.evaluation.simulator_fit import SimulatorFit, fit_constants, save_constants
from powersig.evaluation.timeline_check import TimelineCheck, replay_timeline, sum_up
from powersig.features.survey import SURVEY
from powersig.parallel import Progress, run_all
from powersig.simulation.catalog import Catalog, load_catalog, starting_gpu
from powersig.simulation.jobs import WORKLOADS

PathName = str | os.PathLike[str]
CAPTURES = 3
ROUNDS = 6
_IN_SAMPLE = (
    "In-sample: the built-in constants were fitted to llm-corpus.csv. `powersig simulator fit --hold-out` scores "
    "families that the constants have not seen."
)


def _measured(
    corpora: Inputs | None, catalog: Catalog, out: PathName | None, jobs: int | None, progress: Progress | None
) -> tuple[Dataset, Dataset, tuple[str, ...]]:
    given = EMBEDDED_TABLES[0] if corpora is None else corpora
    return check.measured_rows(load_corpus(given, SURVEY, outputs=[out], jobs=jobs, progress=progress), catalog)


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
    notes = (_IN_SAMPLE,) if corpora is None or EMBEDDED_TABLES[0].name in measured.name else ()
    result = replace(check.compare_with_measured(measured, simulated, gpu), notes=notes, warnings=warnings)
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

    def simulate_like(part: Dataset) -> Dataset:
        board = replace(start, **fitted(part).constants)
        return check.paper_design(known, board, captures=CAPTURES, seed=0, jobs=jobs, progress=progress)

    whole = fitted(measured)
    if out is not None:
        save_constants(whole, gpu, out)
    held_out = check.score_held_out(measured, simulate_like) if hold_out else None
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
    """Simulate and classify the timelines that a folder's index.csv lists by `name` and `label`.

    Each is the file NAME, NAME.csv or NAME.json, gzipped or not. One with any other label is listed and not scored.
    `repositories` keeps, and `except_repositories` leaves out, those whose `source_repo` it names.
    """
    known, (loaded, feature_set) = load_catalog(catalog), open_model(model, None)
    listed = list_timelines(Path(folder), repositories, except_repositories)
    calls = [
        (each.path, each.name, each.label, loaded, feature_set, known.gpu(gpu), each.repository) for each in listed
    ]
    replayed = run_all(replay_timeline, calls, task="Simulating", jobs=jobs, progress=progress)
    return sum_up(replayed, plan_jobs(known, WORKLOADS, list(known.models), known.gpu(gpu))[0], known.gpu(gpu))
