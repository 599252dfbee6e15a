"""Hold the simulator to real measurements."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from powersig.api import Names, PathName, check_output, check_range, documented
from powersig.parallel import Progress

if TYPE_CHECKING:
    from powersig.corpus.sources import Inputs
    from powersig.detection.model_file import ModelChoice
    from powersig.evaluation.simulator import FittedSimulator, SimulatorCheck, SimulatorStudy, TimelineCheck

_MEASURED = """
corpora : path, DataFrame or list
    Measured recordings or rows. Default: llm-corpus.csv.
"""


def _study(
    corpora: Inputs | None,
    catalog: PathName | None,
    gpu: str,
    out: PathName | None,
    jobs: int | None,
    progress: Progress | None,
) -> SimulatorStudy:
    from powersig.corpus.dataset import load_corpus
    from powersig.corpus.sources import EMBEDDED_TABLES
    from powersig.evaluation.simulator import SimulatorStudy
    from powersig.features.survey import SURVEY
    from powersig.simulation.catalog import load_catalog

    known, given = load_catalog(catalog), EMBEDDED_TABLES[0] if corpora is None else corpora
    known.gpu(gpu)  # a wrong name is refused before any recording is read
    return SimulatorStudy(
        load_corpus(given, SURVEY, outputs=[out], jobs=jobs, progress=progress), known, gpu, jobs, progress
    )


@documented(_MEASURED)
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
    """Set simulated beside measured features, kind by kind, and classify each by a model fitted on the other.

    Parameters
    ----------
    plot : file
        Draw the features, as .png, .svg or .pdf.

    Examples
    --------
    >>> powersig.check_simulator(plot="simulator.png").simulated_to_measured.macro_f1  # doctest: +SKIP
    """
    check_output(plot, catalog)
    check_range("--seed", seed, 0)
    result = _study(corpora, catalog, gpu, plot, jobs, progress).check(seed)
    if plot is not None:
        from powersig.report.figures import save_figure
        from powersig.report.studies import plot_features

        save_figure(plot_features(result), plot)
    return result


@documented(_MEASURED)
def fit_simulator(
    corpora: Inputs | None = None,
    *,
    out: PathName | None = None,
    hold_out: bool = False,
    rounds: int = 6,
    gpu: str = "h200",
    catalog: PathName | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> FittedSimulator:
    """Fit a GPU's constants in the simulator to measured rows. This takes some minutes.

    The built-in H200 starts from its first guesses, never from its fitted values.

    Parameters
    ----------
    out : file
        Write the constants as a catalog, in TOML.
    hold_out : bool
        Also fit each half of the families, and score the other. That takes as long again.
    rounds : int
        Steps of the least-squares search.

    Examples
    --------
    >>> powersig.fit_simulator(out="fitted.toml").distance_after  # doctest: +SKIP
    """
    check_range("--rounds", rounds, 1)
    check_output(out, catalog)
    return _study(corpora, catalog, gpu, out, jobs, progress).fit(rounds, out, hold_out=hold_out)


@documented()
def check_timelines(
    folder: PathName,
    *,
    model: ModelChoice = None,
    repositories: Names = None,
    except_repositories: Names = None,
    gpu: str = "h200",
    catalog: PathName | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> TimelineCheck:
    """Simulate and classify real kernel timelines, and set the simulator's own schedules beside them.

    Parameters
    ----------
    folder : path
        Timelines, with an index.csv of `name` and `label`.
        Each is NAME, NAME.csv or NAME.json, gzipped or not, or NAME.sqlite. An unknown label is not scored.
    repositories, except_repositories : list of str
        Keep only, or leave out, the timelines whose `source_repo` is one of these.

    Examples
    --------
    >>> powersig.check_timelines("profiles").totals  # doctest: +SKIP
    """
    from powersig.corpus.sources import list_timelines
    from powersig.detection.model_file import open_model
    from powersig.evaluation.simulator import replay_all
    from powersig.simulation.catalog import load_catalog

    known, (loaded, feature_set) = load_catalog(catalog), open_model(model, None)
    listed = list_timelines(Path(folder), repositories, except_repositories)
    return replay_all(listed, loaded, feature_set, known, known.gpu(gpu), jobs=jobs, progress=progress)
