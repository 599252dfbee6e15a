"""Everything that reaches the terminal. Results go to stdout; progress, warnings and errors go to stderr."""

import json
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import typer

from powersig.cli import EXIT_BAD_INPUT, EXIT_CLOSED_PIPE
from powersig.interop import plain
from powersig.parallel import Progress

_MAX_WARNINGS = 20
_LOG_EVERY_S = 5.0


def printable(text: object) -> str:
    """Escape control characters: names and cards come from strangers' files and must not drive the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], str(text))


def write_line(line: str) -> bool:
    """Write to standard output, and say whether anyone still reads it."""
    try:
        typer.echo(line)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again as it ends
        return False
    return True


def _print(line: str) -> None:
    if not write_line(line):
        raise typer.Exit(EXIT_CLOSED_PIPE)  # typer's own choice, 1, would read as a violation


def say(text: object = "") -> None:
    _print(printable(text))


def print_json(result: Any) -> None:
    _print(json.dumps(plain(result), indent=2, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, right: Iterable[int] = ()) -> None:
    """Print aligned columns, those in `right` to the right. Nothing is wrapped or cut, so it can be piped."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths, right = [max(map(len, column)) for column in zip(*lines, strict=True)], set(right)
    for number, line in enumerate(lines):
        cells = (cell.rjust(widths[n]) if n in right else cell.ljust(widths[n]) for n, cell in enumerate(line))
        _print(typer.style("  ".join(cells).rstrip(), bold=number == 0))


def print_error(error: object) -> None:
    typer.echo(typer.style("error: ", fg="red", bold=True) + printable(error), err=True)


def finish(warnings: Sequence[str], errors: Sequence[Exception] = (), *, quiet: bool) -> None:
    """Report a command's warnings and the inputs that failed, and exit 2 if there are any of those."""
    shown = [] if quiet else list(warnings)
    if len(shown) > _MAX_WARNINGS and sys.stderr.isatty():
        shown[_MAX_WARNINGS:] = [f"and {len(shown) - _MAX_WARNINGS} more; send stderr to a file to get them all"]
    for warning in shown:
        typer.echo(typer.style("warning: ", fg="yellow") + printable(warning), err=True)
    for error in errors:
        print_error(error)
    if errors:
        raise typer.Exit(EXIT_BAD_INPUT)


@contextmanager
def progress_display(*, quiet: bool) -> Iterator[Progress | None]:
    """Show progress as bars on a terminal, and elsewhere as a line every few seconds."""
    if quiet:
        yield None
    elif sys.stderr.isatty():
        with _progress_bars() as show:
            yield show
    else:
        last = time.monotonic()

        def log(task: str, done: int, total: int) -> None:
            nonlocal last
            if time.monotonic() - last >= _LOG_EVERY_S:
                last = time.monotonic()
                typer.echo(printable(f"{task}: {done} of {total}"), err=True)

        yield log


@contextmanager
def _progress_bars() -> Iterator[Progress]:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
    )
    tasks: dict[str, progress.TaskID] = {}
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bars:

        def show(task: str, done: int, total: int) -> None:
            if task not in tasks:
                tasks[task] = bars.add_task(printable(task))
            bars.update(tasks[task], completed=done, total=total)

        yield show
