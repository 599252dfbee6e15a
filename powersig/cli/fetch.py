"""`powersig fetch`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

import powersig
from powersig.cli import options as opt
from powersig.cli.output import finish, print_json, progress_display, say

if TYPE_CHECKING:
    from powersig.corpus.fetch import Fetch


def fetch(
    dataset: Annotated[str, typer.Argument(metavar="DATASET", help="h200, the paper's public dataset.")],
    out: Annotated[str | None, typer.Option(metavar="FOLDER", help="Default: the dataset's name.")] = None,
    family: Annotated[str | None, typer.Option(metavar="LIST", help="Model families and non-AI kernels.")] = None,
    kind: Annotated[
        str | None, typer.Option(metavar="LIST", help="Labels, full, lora, accum, evasion, or strategies.")
    ] = None,
    captures: Annotated[int | None, typer.Option(metavar="N", help="Of each workload. Default: all ten.")] = None,
    rate: Annotated[float, typer.Option(metavar="HZ", help="The rate of the copies that are kept.")] = 200_000,
    keep_originals: Annotated[bool, typer.Option("--keep-originals", help="157 GB for all of them.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what it would take.")] = False,
    endpoint: Annotated[str | None, typer.Option(metavar="URL", help="A mirror of the Hugging Face Hub.")] = None,
    jobs: opt.Jobs = None,
    as_json: opt.Json = False,
    quiet: opt.Quiet = False,
) -> None:
    """Download the paper's dataset trace by trace, and keep a small corpus of it. Run it again to resume.

    Example: powersig fetch h200 --captures 3
    """

    def announce(plan: Fetch) -> None:
        if not as_json:
            say(_sizes(plan))
        elif not quiet:
            typer.echo(_sizes(plan), err=True)

    with progress_display(quiet=quiet) as progress:
        result = powersig.fetch(
            dataset,
            out=out or dataset,
            families=opt.split_list(family),
            kinds=opt.split_list(kind),
            captures=captures,
            rate_hz=rate,
            keep_originals=keep_originals,
            dry_run=dry_run,
            endpoint=endpoint,
            on_plan=announce,
            jobs=jobs,
            progress=progress,
        )
    if as_json:
        print_json(result)
    elif not dry_run:
        say(f"Fetched {result.fetched} traces. Next: powersig reproduce {result.folder} --out reproduction")
    finish(result.warnings, result.errors, quiet=quiet)


def _sizes(plan: Fetch) -> str:
    download, disk, free = (f"{size / 1e9:,.1f} GB" for size in (plan.download_bytes, plan.disk_bytes, plan.free_bytes))
    selected = f"{plan.traces} traces of {plan.labels} workloads, {plan.missing} of them still to fetch"
    return f"{selected}: {download} to download, and {disk} of disk, of which {free} are free"
