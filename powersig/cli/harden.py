"""`powersig harden`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import powersig
from powersig.cli import options as opt
from powersig.cli.output import finish, print_json, print_table, progress_display, say

if TYPE_CHECKING:
    from powersig.redteam.hardening import Guard


def harden(
    corpora: Annotated[list[str], Argument(metavar="CORPUS...", help="Disguised training, and work that is not.")],
    guard: Annotated[
        list[str], Option(metavar="CORPUS", help="Honest work that must fare nearly as before. Repeat it for more.")
    ],
    out: Annotated[str, Option(metavar="MODEL", help="Where to write the hardened model.")],
    model: opt.ModelFile = None,
    seed: Annotated[int, Option(metavar="N", help="Seed of the fit.")] = 0,
    jobs: opt.Jobs = None,
    scheduler: opt.Scheduler = None,
    as_json: opt.Json = False,
    quiet: opt.Quiet = False,
) -> None:
    """Teach a model's part for recordings some disguises, as far as honest work can bear it.

    Example: powersig harden disguises world --guard sweep --out model.json
    """
    with powersig.cluster(scheduler), progress_display(quiet=quiet) as progress:
        result = powersig.harden(corpora, guards=guard, out=out, model=model, seed=seed, jobs=jobs, progress=progress)
    if as_json:
        print_json(result.model.card["waveform"])
    else:
        say(f"Wrote {out}. To spare honest work, the odds of its new gate are divided by {result.handicap:g}.")
        print_guards(result.guards)
    finish(result.warnings, result.errors, quiet=quiet)


def print_guards(guards: Iterable[Guard]) -> None:
    heads = ["held-out honest work", "recordings", "accused before", "now", "labelled rightly before", "now"]
    rows = (
        [
            each.corpus,
            each.recordings,
            *(f"{n:.1%}" for n in (each.accused_before, each.accused_after, each.cleared_before, each.cleared_after)),
        ]
        for each in guards
    )
    print_table(heads, rows, right=(1, 2, 3, 4, 5))
