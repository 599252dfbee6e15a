"""`simulator check`, `simulator fit` and `simulator timelines`: hold the simulator to real measurements."""

import os
from collections.abc import Sequence
from pathlib import Path

from powersig.corpus.dataset import load_corpus
from powersig.corpus.sources import EMBEDDED_TABLES, Inputs, list_timelines
from powersig.detection.model_file import ModelChoice, open_model
from powersig.errors import InputError
from powersig.evaluation.simulator import FittedSimulator, SimulatorCheck, SimulatorStudy, TimelineCheck, replay_all
from powersig.features.survey import SURVEY
from powersig.parallel import Progress
from powersig.simulation.catalog import load_catalog

PathName = str | os.PathLike[str]
ROUNDS = 6


def _study(
    corpora: Inputs | None,
    catalog: PathName | None,
    gpu: str,
    out: PathName | None,
    jobs: int | None,
    progress: Progress | None,
) -> SimulatorStudy:
    known, given = load_catalog(catalog), EMBEDDED_TABLES[0] if corpora is None else corpora
    known.gpu(gpu)  # a wrong name is refused before any recording is read
    return SimulatorStudy(
        load_corpus(given, SURVEY, outputs=[out], jobs=jobs, progress=progress), known, gpu, jobs, progress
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
) -> SimulatorCheck:
    """Compare simulated with measured features, by default of llm-corpus.csv, and classify each by the other."""
    if seed < 0:
        raise InputError("--seed", f"{seed} is negative", "Give a whole number from 0 up")
    result = _study(corpora, catalog, gpu, plot, jobs, progress).check(seed)
    if plot is not None:
        from powersig.report.figures import save_figure
        from powersig.report.studies import plot_features

        save_figure(plot_features(result), plot)
    return result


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
    if out is not None and catalog is not None and os.path.realpath(out) == os.path.realpath(catalog):
        raise InputError(out, "is the catalog itself", "Write to another file, and copy the constants over")
    return _study(corpora, catalog, gpu, out, jobs, progress).fit(rounds, out, hold_out=hold_out)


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

    Each is the file NAME, NAME.csv or NAME.json, gzipped or not, or NAME.sqlite. Any other label is not scored.
    `repositories` keeps, and `except_repositories` leaves out, those whose `source_repo` it names.
    """
    known, (loaded, feature_set) = load_catalog(catalog), open_model(model, None)
    listed = list_timelines(Path(folder), repositories, except_repositories)
    return replay_all(listed, loaded, feature_set, known, known.gpu(gpu), jobs=jobs, progress=progress)
