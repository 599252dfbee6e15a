"""The terminal. Results go to stdout; progress, warnings and errors go to stderr; and Ctrl-C comes back."""

import json
import os
import re
import shutil
import signal
import sys
import textwrap
import threading
import time
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from itertools import zip_longest
from typing import Any, TextIO, cast

import typer

from powersig.interop import plain
from powersig.parallel import Progress

EXIT_BAD_INPUT = 2
EXIT_INTERNAL_ERROR = 4
EXIT_CLOSED_PIPE = 141  # as a shell reports SIGPIPE
_MAX_WARNINGS = 20
_LOG_EVERY_S = 5.0
COLUMNS = 80
# Fillers and variation selectors count as letters and marks, and show as nothing.
_UNSEEN = re.compile("[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]")


def printable(text: object) -> str:
    """Escape what drives a terminal, reorders text or hides: names and cards come from strangers' files."""

    def shown(found: re.Match[str]) -> str:
        is_seen = found[0].isprintable() or unicodedata.category(found[0]) == "Zs"
        return found[0] if is_seen and not _UNSEEN.match(found[0]) else ascii(found[0])[1:-1]

    return re.sub("[^ -~]", shown, str(text))


class _EscapingStream:
    """Stands for a stream, so that the warnings and logs of libraries are `printable` too."""

    def __init__(self, stream: Any) -> None:
        self.flush, self.fileno, self._write = stream.flush, stream.fileno, stream.write
        self.encoding, self.isatty = stream.encoding, lambda: False

    def write(self, text: str) -> Any:
        return self._write("\n".join(map(printable, text.split("\n"))))


def escaped_stderr() -> Any:
    """Within this block, nothing that Python writes to standard error can drive the terminal."""
    return redirect_stderr(cast(TextIO, _EscapingStream(sys.stderr)))


def width_of(text: str) -> int:
    """The columns that a text takes, at most. A Chinese character takes two."""
    return len(text) if text.isascii() else sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in text)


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


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], *, right: Collection[int] = (), below: Iterable[str] = ()
) -> None:
    """Print aligned columns, those in `right` to the right. No row is wrapped or cut, so it can be piped.

    `below` has a text for each row, which follows it indented and wrapped.
    """
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(width_of, column)) for column in zip(*lines, strict=True)]
    for line, text in zip_longest(lines, ("", *below), fillvalue=""):
        pads = (" " * (width - width_of(cell)) for width, cell in zip(widths, line, strict=True))
        row = "  ".join(pad + line[n] if n in right else line[n] + pad for n, pad in enumerate(pads)).rstrip()
        _print("\n".join([typer.style(row, bold=line is lines[0]), *wrapped(text, COLUMNS, "  ")]))


def wrapped(text: str, columns: int, indent: str = "") -> list[str]:
    text = printable(text)
    width = columns if width_of(text) == len(text) else columns // 2
    return textwrap.wrap(text, width, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        say("", *wrapped(note, min(shutil.get_terminal_size((100, 24)).columns, 100)))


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
    with progress.Progress(*columns, console=console.Console(file=sys.stderr), transient=True) as bars:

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
