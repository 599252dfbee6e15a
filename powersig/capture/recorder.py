"""Record all devices of a live source, by themselves or while a command runs: a file for each, and what went wrong."""

import os
import shlex
import shutil
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from powersig import __version__
from powersig.capture import LiveSource, connect, utc_text
from powersig.dsp.numerics import all_finite
from powersig.errors import InputError
from powersig.formats import write_table
from powersig.formats.binary.psrec import SUFFIX, RecordingWriter
from powersig.parallel import Progress
from powersig.trace import Block, Evidence, Note, ReadOptions, Sensor, Trace

_GRACE_S, _POLL_S = 5.0, 0.05
_STDERR = 2
_NEW_FILE = f"Name a new file that ends in {SUFFIX}; `powersig convert` makes other formats"


class DeviceFile:
    """One device's recording, which appears with its first block, and the counts that `Recorded` gives of it."""

    def __init__(self, path: Path, trace: Trace, notes: Mapping[str, Any]) -> None:
        self._path, self._trace, self._notes = path, trace, notes
        self._writer: RecordingWriter | None = None
        self.started, self.seconds, self.lost_s, self._segment = "", 0.0, 0.0, 0
        self.samples = self.gaps = self.overrange_samples = self.invalid_samples = self.size_bytes = 0
        self.error: InputError | None = None  # what ended it early

    def warnings(self) -> list[str]:
        found = [f"the samples break off {self.gaps} times, and {self.lost_s:.3g} s are lost"] if self.gaps else []
        found += [f"{self.overrange_samples:,} samples were over range"] if self.overrange_samples else []
        return found + ([f"{self.invalid_samples:,} readings failed"] if self.invalid_samples else [])

    def append(self, block: Block, began: float) -> None:
        if self._writer is None:
            self.started = utc_text(began + self._trace.offset_s)
            trace = replace(self._trace, started=self.started, offset_s=0.0)
            self._writer = RecordingWriter(self._path, trace, {**self._notes, "started": self.started})
        try:
            self._writer.append(block)
        except OSError as error:
            mend = "Free some space; the samples up to here can be read"
            raise InputError(self._path, f"cannot be written ({error.strerror})", mend) from error
        if block.segment != self._segment:
            self._segment, self.gaps = block.segment, self.gaps + 1
            self.lost_s += max(block.start_s - self.seconds, 0)
        if not all_finite(block.samples):
            self.overrange_samples += int(np.isinf(block.samples).sum())
            self.invalid_samples += int(np.isnan(block.samples).sum())
        self.samples, self.seconds = self.samples + len(block.samples), self._trace.end_of(block)

    def close(self) -> None:
        if self._writer is not None:
            early = [f"the recording ended early: {self.error.cause}"] if self.error else []
            self._writer.close({"samples": self.samples, "warnings": self.warnings() + early})
            self.size_bytes = self._writer.size_bytes


def record_source(
    source: LiveSource, paths: Sequence[Path], notes: Mapping[str, Any], goes_on: Callable[[DeviceFile], bool]
) -> list[DeviceFile]:
    """Write each device to its path until the source ends or `goes_on`, which is asked after each block, says no.

    Once there are samples, a failing source, a full disk and Ctrl-C all leave sound files with all that came before.
    """
    files = []
    for path, trace, instrument in zip(paths, source.traces, source.instruments, strict=True):
        # So that an audit of this one's file alone does not pass for one of the node.
        if others := tuple(each.device for each in source.traces if each is not trace):
            detail = f"holds {trace.device} alone; {', '.join(others)} went into files beside it"
            trace = trace.noting(Note("left-out", detail, devices=others))
        files.append(DeviceFile(path, trace, {"powersig_version": __version__, **notes, "instrument": instrument}))
    began: float | None = None
    with ExitStack() as stack:
        for file in files:
            stack.callback(file.close)
        try:
            for place, item in stack.enter_context(closing(source.stream())):
                began = began or source.began(place, item)
                if isinstance(item, InputError):
                    files[place].error = item
                    continue
                files[place].append(item, began)
                if not goes_on(files[place]):
                    break
        except InputError as error:
            if not any(file.samples for file in files):
                raise
            for file in files:
                file.error = file.error or error
    if not any(file.samples for file in files):
        raise InputError(source.traces[0].source, "gave no samples", "Check the source and --seconds")
    return files


class _RecordedCommand:
    """A user's command. It starts when first asked after, so that its start is recorded. An empty one never ends."""

    def __init__(self, words: Sequence[str]) -> None:
        if words and shutil.which(words[0]) is None:
            raise InputError(words[0], "is not a program that can be run", "Check its name and PATH")
        self.words = list(words)
        self.exit_code: int | None = None
        self._process: subprocess.Popen[bytes] | None = None

    def is_running(self) -> bool:
        if self.words and self._process is None:
            try:
                self._process = subprocess.Popen(self.words, stdout=_STDERR)
            except OSError as error:
                raise InputError(self.words[0], f"cannot be started ({error.strerror})", "Check the command") from error
        return self._process is None or self._process.poll() is None

    def close(self) -> None:
        if self._process is not None:
            self._process.terminate()  # this does nothing to one that has ended
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_GRACE_S)
            self._process.kill()
            self.exit_code = self._process.wait()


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
    first, command = Path(out), _RecordedCommand(words)
    if first.suffix != SUFFIX:
        raise InputError(out, "has another suffix", _NEW_FILE)

    def goes_on(file: DeviceFile) -> bool:
        if progress and options.end_s:
            progress("Recording", int(file.seconds), int(options.end_s))
        return command.is_running() and not stop.is_set()

    with closing(connect(text, options, every=True)) as source, closing(command):
        paths = [first, *(first.with_suffix(f".{place}{SUFFIX}") for place in range(1, len(source.traces)))]
        devices = {trace.device: path for trace, path in zip(source.traces, paths, strict=True)}
        node = first.with_suffix(".node.csv") if len(paths) > 1 else None
        for path in filter(os.path.lexists, [*paths, node] if node else paths):
            raise InputError(path, "exists, and a recording is never overwritten", _NEW_FILE)
        if node:
            # Before the samples, so that a crash leaves the list too.
            write_table(node, ["path", "device"], [[path.name, device] for device, path in devices.items()])
        try:
            files = record_source(source, paths, {"tags": tags, "command": command.words}, goes_on)
        finally:
            if node and not any(path.exists() for path in paths):
                node.unlink()
        while words and not all(file.error for file in files) and command.is_running() and not stop.is_set():
            stop.wait(_POLL_S)
    errors = tuple(dict.fromkeys(file.error for file in files if file.error))
    if not errors and words and (command.exit_code or stop.is_set()):
        cause = "was stopped" if stop.is_set() else f"failed with exit code {command.exit_code}"
        errors = (InputError(shlex.join(words), cause, f"{out} is kept, and is in no manifest"),)
    warnings = [
        f"{trace.device}: {warning}" if node else warning
        for trace, file in zip(source.traces, files, strict=True)
        for warning in (*trace.warnings, *file.warnings())
    ]
    known: dict[str, Any] = vars(source.traces[0]) | vars(files[0]) | {"path": os.fspath(out), "manifest": None}
    known |= {"exit_code": command.exit_code, "warnings": tuple(warnings), "errors": errors}
    known |= {"node": node and os.fspath(node), "devices": {name: os.fspath(p) for name, p in devices.items() if node}}
    return Recorded(**{each.name: known[each.name] for each in fields(Recorded)})
