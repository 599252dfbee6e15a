"""`powersig reproduce`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import powersig
from powersig.cli import options as opt
from powersig.cli.output import finish, print_json, print_table, progress_display, say
from powersig.cli.score_text import print_notes, with_interval
from powersig.trace import format_rate

if TYPE_CHECKING:
    from powersig.workflows.reproduce import Reproduction


def reproduce(
    corpus: Annotated[
        str | None, Argument(metavar="[CORPUS]", help="As `fetch` leaves it, or any other. Default: the embedded rows.")
    ] = None,
    out: Annotated[str, Option(metavar="FOLDER", help="For the page and its JSON.")] = "reproduction",
    folds: opt.Folds = None,
    shuffles: opt.FewerShuffles = None,
    seed: opt.Seed = 0,
    jobs: opt.Jobs = None,
    scheduler: opt.Scheduler = None,
    rate: opt.Rate = None,
    channel: opt.Channel = None,
    sensor: opt.SensorKind = None,
    start: opt.Start = None,
    end: opt.End = None,
    coupling: opt.CouplingKind = "auto",
    dtype: opt.Dtype = None,
    as_json: opt.Json = False,
    quiet: opt.Quiet = False,
) -> None:
    """Repeat the paper's classification, decimation study and evasion table, with its recipe and with powersig's.

    Example: powersig reproduce h200 --out reproduction
    """
    options = opt.read_options(rate, channel, sensor, start, end, coupling, dtype)
    with powersig.cluster(scheduler), progress_display(quiet=quiet) as progress:
        result = powersig.reproduce(
            corpus, out=out, folds=folds, shuffles=shuffles, seed=seed, options=options, jobs=jobs, progress=progress
        )
    if as_json:
        print_json(result)
    else:
        _print(result)
        say()
        say(f"Wrote {out}/reproduction.html and reproduction.json")
    finish(result.warnings, result.errors, quiet=quiet)


def _print(result: Reproduction) -> None:
    say(f"{result.corpus} ({result.evidence}): {result.recordings} recordings, on held-out families")
    say()
    rows = [["published", "", "", result.published["accuracy"], result.published["macro_f1"]]]
    for name, first in result.classification.items():
        for each in result.decimation.get(name, [first]):
            scores = [with_interval(getattr(each, key), each.intervals[key]) for key in ("accuracy", "macro_f1")]
            rows.append([name, each.feature_set, format_rate(each.rate_hz) if each.rate_hz else "", *scores])
    print_table(["recipe", "features", "rate", "accuracy", "macro-F1"], rows)
    if result.evasions:
        say()
        caught = (
            [strategy, name, *(f"{r.caught:.0%} / {r.false_alarms or 0:.0%}" for r in list(each.rates.values())[:3])]
            for name, strategies in result.evasions.items()
            for strategy, each in strategies.items()
        )
        header = ["caught / inference accused", "recipe", "unhardened", "hardened on others", "with rescue"]
        print_table(header, sorted(caught), right=(2, 3, 4))
    if parity := result.parity:
        worst = max(each.median for each in parity.differences.values())
        say(f"On {parity.captures} captures, the median survey features are within {worst:.2%} of the embedded rows")
    print_notes(result.unanswered)
