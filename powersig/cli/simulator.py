"""`powersig simulator check`, `fit` and `timelines`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

import powersig
from powersig.cli import options as opt
from powersig.cli.output import finish, print_json, print_table, progress_display, say
from powersig.cli.score_text import print_labels, print_notes, with_interval

if TYPE_CHECKING:
    from powersig.evaluation.scoring import Score
    from powersig.evaluation.simulator import TimelineCheck

app = Typer(no_args_is_help=True, help="Hold the simulator to real measurements.")

Measured = Annotated[
    list[str] | None, Argument(metavar="[CORPUS]...", help="Measured recordings or rows. Default: llm-corpus.csv.")
]


@app.command()
def check(
    corpora: Measured = None,
    plot: Annotated[str | None, Option(metavar="FILE", help="Draw the features, as .png, .svg or .pdf.")] = None,
    gpu: opt.GpuName = "h200",
    catalog: opt.CatalogFile = None,
    seed: opt.Seed = 0,
    jobs: opt.Jobs = None,
    as_json: opt.Json = False,
    quiet: opt.Quiet = False,
) -> None:
    """Set simulated beside measured features, kind by kind, and classify each by a model fitted on the other.

    Example: powersig simulator check --plot simulator.png
    """
    with progress_display(quiet=quiet) as progress:
        result = powersig.check_simulator(
            corpora or None, plot=plot, gpu=gpu, catalog=catalog, seed=seed, jobs=jobs, progress=progress
        )
    if as_json:
        print_json(result)
    else:
        cells: dict[str, list[str]] = {}
        for match in result.features:
            cells.setdefault(match.feature, []).append(f"{match.measured_median:.2g} | {match.simulated_median:.2g}")
        kinds = dict.fromkeys(match.kind for match in result.features)
        print_table(["median, measured | simulated", *kinds], ([name, *row] for name, row in cells.items()))
        _print_score(f"Fitted on simulation alone, scored on {result.corpus}", result.simulated_to_measured)
        say()
        say(f"Fitted on {result.corpus} alone, scored on simulation:")
        rows = (
            [kind, s.recordings, f"{s.right:.0%}", f"{s.inconclusive:.0%}"]
            for kind, s in result.measured_to_simulated.items()
        )
        print_table(["kind", "recordings", "right if forced", "inconclusive"], rows, right=(1, 2, 3))
        print_notes(result.notes)
    finish(result.warnings, quiet=quiet)


@app.command()
def fit(
    corpora: Measured = None,
    out: Annotated[str | None, Option(metavar="TOML", help="Write the constants as a catalog.")] = None,
    hold_out: Annotated[
        bool, Option("--hold-out", help="Also fit each half of the families, and score the other.")
    ] = False,
    rounds: Annotated[int, Option(metavar="N", help="Steps of the least-squares search.")] = 6,
    gpu: opt.GpuName = "h200",
    catalog: opt.CatalogFile = None,
    jobs: opt.Jobs = None,
    as_json: opt.Json = False,
    quiet: opt.Quiet = False,
) -> None:
    """Fit the simulator's constants to measured rows. This takes some minutes.

    Example: powersig simulator fit --hold-out --out fitted.toml
    """
    with progress_display(quiet=quiet) as progress:
        result = powersig.fit_simulator(
            corpora or None,
            out=out,
            hold_out=hold_out,
            rounds=rounds,
            gpu=gpu,
            catalog=catalog,
            jobs=jobs,
            progress=progress,
        )
    if as_json:
        print_json(result)
    else:
        print_table(["constant", "value"], result.constants.items())
        say()
        before, after = result.distance_before, result.distance_after
        say(f"Mean distance from {result.corpus}, in standard deviations: {before:.2f} at the start, {after:.2f} now")
        if result.held_out:
            _print_score("Fitted on simulation alone, scored on families that the constants never saw", result.held_out)
    finish(result.warnings, quiet=quiet)


@app.command()
def timelines(
    folder: Annotated[str, Argument(metavar="FOLDER", help="Timelines, with an index.csv of `name` and `label`.")],
    model: opt.ModelFile = None,
    repositories: Annotated[
        str | None, Option(metavar="LIST", help="Only the timelines whose `source_repo` is one of these.")
    ] = None,
    except_repositories: Annotated[str | None, Option(metavar="LIST", help="Only the others.")] = None,
    gpu: opt.GpuName = "h200",
    catalog: opt.CatalogFile = None,
    jobs: opt.Jobs = None,
    as_json: opt.Json = False,
    quiet: opt.Quiet = False,
) -> None:
    """Simulate and classify real kernel timelines, and set the simulator's own schedules beside them.

    Example: powersig simulator timelines profiles/
    """
    with progress_display(quiet=quiet) as progress:
        result = powersig.check_timelines(
            folder,
            model=model,
            repositories=opt.split_list(repositories),
            except_repositories=opt.split_list(except_repositories),
            gpu=gpu,
            catalog=catalog,
            jobs=jobs,
            progress=progress,
        )
    if as_json:
        print_json(result)
    else:
        _print_timelines(result)
    finish([f"{each.name}: {warning}" for each in result.timelines for warning in each.warnings], quiet=quiet)


def _print_timelines(result: TimelineCheck) -> None:
    rows = (
        [t.name, t.label, f"{t.span_s:.3g} s", t.steps or "", _chance(t.probabilities["training"]), t.called, t.outcome]
        for t in result.timelines
    )
    print_table(["timeline", "is", "span", "looped steps", "P(training)", "called", "outcome"], rows, right=(2, 3, 4))
    say()
    counts = ([label, *outcomes.values()] for label, outcomes in {**result.outcomes, "all": result.totals}.items())
    print_table(["real timelines, simulated current", "right", "inconclusive", "wrong"], counts, right=(1, 2, 3))
    say()
    if result.auc is not None:
        say(f"AUC of training against the rest: {result.auc:.2f} (real timelines, simulated current)")
        say()
    spreads = (
        [
            match.label,
            match.statistic,
            *(f"{mid:.3g} ({low:.2g}-{high:.3g})" for low, mid, high in (match.real, match.synthetic)),
        ]
        for match in result.schedules
    )
    print_table(["schedules", "median (10th-90th percentile)", "real", "synthetic"], spreads)


def _chance(probability: float | None) -> str:
    return "" if probability is None else f"{probability:.2f}"


def _print_score(title: str, score: Score) -> None:
    say()
    say(
        f"{title}: macro-F1 {with_interval(score.macro_f1, score.intervals['macro_f1'])}, accuracy {score.accuracy:.3f}"
    )
    print_labels(score.recall, score.false_alarms, score.intervals, score.confusion)
