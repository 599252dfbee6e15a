"""Record all devices of a source, by themselves or while a command runs: a file for each, and a list of the files."""

import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from powersig.capture.command import Command
from powersig.capture.recorder import Tally, record_source
from powersig.capture.registry import connect
from powersig.errors import InputError
from powersig.formats import write_table
from powersig.formats.psrec import SUFFIX
from powersig.parallel import Progress
from powersig.trace import Evidence, ReadOptions, Sensor

_NEW_FILE = f"Name a new file that ends in {SUFFIX}; `powersig convert` makes other formats"


@dataclass(frozen=True)
class Recorded:
    """What is in the file. `manifest` is set if a row was added. `errors` say why it ended early or got no row.

    Of several devices, `path` and the counts are the first one's. `devices` then gives each one's file, and `node` is
    the manifest that lists them.
    """

    path: str
    source: str
    sensor: Sensor
    evidence: Evidence
    rate_hz: float
    started: str
    samples: int
    seconds: float
    gaps: int
    lost_s: float
    overrange_samples: int
    invalid_samples: int
    size_bytes: int
    exit_code: int | None
    manifest: str | None
    warnings: tuple[str, ...]
    errors: tuple[InputError, ...]
    devices: Mapping[str, str] = field(default_factory=dict)
    node: str | None = None


def record_node(
    text: str,
    out: str | os.PathLike[str],
    options: ReadOptions,
    words: Sequence[str],
    tags: Mapping[str, str],
    stop: threading.Event,
    progress: Progress | None,
) -> Recorded:
    """The first device goes to `out`, say a.psrec. Any others go to a.1.psrec and so on, and a.node.csv lists all."""
    first, command = Path(out), Command(words)
    if first.suffix != SUFFIX:
        raise InputError(out, "has another suffix", _NEW_FILE)
    _refuse_existing([first])

    def goes_on(tally: Tally) -> bool:
        if progress and options.end_s:
            progress("Recording", int(tally.seconds), int(options.end_s))
        return command.is_running() and not stop.is_set()

    with closing(connect(text, options, every=True)) as source, closing(command):
        paths = [first, *(first.with_suffix(f".{place}{SUFFIX}") for place in range(1, len(source.traces)))]
        devices = {trace.device: path for trace, path in zip(source.traces, paths, strict=True)}
        node = first.with_suffix(".node.csv") if len(paths) > 1 else None
        if node:
            _refuse_existing([*paths, node])
            # Before the samples, so that a crash leaves the list too.
            write_table(node, ["path", "device"], [[path.name, device] for device, path in devices.items()])
        try:
            tallies = record_source(source, paths, {"tags": tags, "command": command.words}, goes_on)
        finally:
            if node and not any(path.exists() for path in paths):
                node.unlink()
        if not all(tally.error for tally in tallies):
            command.wait(stop)
    faults = dict.fromkeys(tally.error for tally in tallies if tally.error)
    failure = command.failure(stop, f"{out} is kept, and is in no manifest")
    warnings = [
        f"{trace.device}: {warning}" if node else warning
        for trace, tally in zip(source.traces, tallies, strict=True)
        for warning in (*trace.warnings, *replace(tally, error=None).warnings())
    ]
    return Recorded(
        path=os.fspath(out),
        source=text,
        sensor=source.traces[0].sensor,
        evidence=source.traces[0].evidence,
        rate_hz=source.traces[0].rate_hz,
        **{name: value for name, value in vars(tallies[0]).items() if name != "error"},
        exit_code=command.exit_code,
        manifest=None,
        warnings=tuple(warnings),
        errors=tuple(faults) or ((failure,) if failure else ()),
        devices={device: os.fspath(path) for device, path in devices.items() if node},
        node=os.fspath(node) if node else None,
    )


def _refuse_existing(paths: Sequence[Path]) -> None:
    for path in filter(os.path.lexists, paths):
        raise InputError(path, "exists, and a recording is never overwritten", _NEW_FILE)
