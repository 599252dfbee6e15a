"""`powersig benchmark`."""

from typing import Annotated

from typer import Argument, Option

import powersig
from powersig.cli import options as opt
from powersig.cli.output import finish, print_json, print_table, progress_display
from powersig.cli.score_text import print_notes, with_interval


def benchmark(
    detectors: Annotated[
        list[str] | None,
        Argument(metavar="[DETECTOR]...", help="A model file, or file.py:name of a function that takes a trace."),
    ] = None,
    timelines: Annotated[str | None, Option(metavar="FOLDER", help="Real kernel timelines, with index.csv.")] = None,
    recordings: Annotated[int, Option(metavar="N", help="The size of the sweep. Fewer are quicker.")] = 1000,
    feature_set: opt.FeatureSetName = None,
    jobs: opt.Jobs = None,
    scheduler: opt.Scheduler = None,
    as_json: opt.Json = False,
    quiet: opt.Quiet = False,
) -> None:
    """Score your detectors beside the shipped one, on measured rows, the sweep, known attacks and timelines.

    Example: powersig benchmark model.json mine.py:detect --recordings 200
    """
    with powersig.cluster(scheduler), progress_display(quiet=quiet) as progress:
        result = powersig.benchmark(
            detectors or (),
            timelines=timelines,
            recordings=recordings,
            feature_set=feature_set,
            jobs=jobs,
            progress=progress,
        )
    if as_json:
        print_json(result)
    else:
        rows = (
            [
                *(each.part, each.evidence, each.detector),
                *(
                    f"{each.caught:.1%} of {each.training}",
                    f"{each.cleared:.1%}",
                    f"{each.accused:.1%} of {each.honest}",
                ),
                *(f"{each.inconclusive:.1%}", with_interval(each.auc, each.auc_interval)),
                "" if each.seen is None else f"{each.seen:.0%}",
            ]
            for each in result.scores
        )
        header = ["part", "evidence", "detector", "training caught", "cleared", "honest accused", "inconclusive"]
        print_table([*header, "AUC", "seen"], rows, right=(3, 4, 5, 6, 8))
        print_notes(result.notes)
    finish(result.warnings, quiet=quiet)
