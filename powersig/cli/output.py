"""The terminal. Results go to stdout; progress, warnings and errors go to stderr; and Ctrl-C comes back."""

import json
import os
import re
import signal
import sys
import textwrap
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import typer

from powersig.interop import plain
from powersig.parallel import Progress

EXIT_BAD_INPUT = 2
EXIT_INTERNAL_ERROR = 4
EXIT_CLOSED_PIPE = 141  # as a shell reports SIGPIPE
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
        raise typer.Exit(EXIT_CLOSED_PIPE)


def say(*lines: object) -> None:
    """Print some lines, or an empty one."""
    _print("\n".join(map(printable, lines)))


def print_json(result: Any) -> None:
    _print(json.dumps(plain(result), indent=2, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, right: Iterable[int] = ()) -> None:
    """Print aligned columns, those in `right` to the right. Nothing is wrapped or cut, so it can be piped."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths, right = [max(map(len, column)) for column in zip(*lines, strict=True)], set(right)
    for number, line in enumerate(lines):
        cells = (cell.rjust(widths[n]) if n in right else cell.ljust(widths[n]) for n, cell in enumerate(line))
        _print(typer.style("  ".join(cells).rstrip(), bold=number == 0))


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        say("", *textwrap.wrap(note, 100))


def print_error(error: object) -> None:
    typer.echo(typer.style("error: ", fg="red", bold=True) + printable(error), err=True)


def finish(warnings: Sequence[str], errors: Sequence[Exception], exit_code: int, *, quiet: bool) -> None:
    """Report a command's warnings and the inputs that failed, and exit: with 2 if there are any of those."""
    shown = [] if quiet else list(warnings)
    if len(shown) > _MAX_WARNINGS and sys.stderr.isatty():
        shown[_MAX_WARNINGS:] = [f"and {len(shown) - _MAX_WARNINGS} more; send stderr to a file to get them all"]
    for warning in shown:
        typer.echo(typer.style("warning: ", fg="yellow") + printable(warning), err=True)
    for error in errors:
        print_error(error)
    raise typer.Exit(EXIT_BAD_INPUT if errors else exit_code)


@contextmanager
def progress_display() -> Iterator[Progress]:
    """Show progress as bars on a terminal, and elsewhere as a line every few seconds."""
    last = time.monotonic()

    def log(task: str, done: int, total: int) -> None:
        nonlocal last
        if time.monotonic() - last >= _LOG_EVERY_S:
            last = time.monotonic()
            typer.echo(printable(f"{task}: {done} of {total}"), err=True)

    if not sys.stderr.isatty():
        yield log
        return
    from rich import console, progress

    text, tasks = progress.TextColumn("{task.description}", markup=False), {}
    columns = text, progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bars:

        def show(task: str, done: int, total: int) -> None:
            if task not in tasks:
                tasks[task] = bars.add_task(printable(task))
            bars.update(tasks[task], completed=done, total=total)

        yield show


@contextmanager
def stop_on_signals(stop: threading.Event) -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM sets the event, so that no record is cut. A second one acts as it usually does."""

    def restore() -> None:
        for each, handler in usual.items():
            signal.signal(each, handler)

    def on_signal(*_: object) -> None:
        restore()
        # The main thread may hold the event's lock at this very moment.
        threading.Thread(target=stop.set).start()

    usual = {each: signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)}
    for each in usual:
        signal.signal(each, on_signal)
    try:
        yield stop
    finally:
        restore()
