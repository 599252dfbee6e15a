"""`record`: write a live source to a file, by itself or while a command runs."""

import os
import shlex
import shutil
import subprocess
import threading
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from powersig import __version__
from powersig.capture import connect
from powersig.capture.recorder import Tally, record_source
from powersig.corpus.manifest import manifest_rows, write_manifest
from powersig.corpus.records import parse_label
from powersig.errors import InputError
from powersig.formats.locks import locked_folder
from powersig.formats.psrec import SUFFIX
from powersig.parallel import Progress
from powersig.trace import LABELS, Evidence, ReadOptions, Sensor

_GRACE_S = 5.0
_STDERR = 2


@dataclass(frozen=True)
class Recorded:
    """What is in the file. `manifest` is set if a row was added. `errors` say why it ended early or got no row."""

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


def record(
    source: str,
    *,
    out: str | os.PathLike[str],
    seconds: float | None = None,
    command: Sequence[str] = (),
    manifest: str | os.PathLike[str] | None = None,
    tags: Mapping[str, str] | None = None,
    warmup_s: float = 0.0,
    options: ReadOptions | None = None,
    stop: threading.Event | None = None,
    progress: Progress | None = None,
) -> Recorded:
    """Record `picoscope`, `nvml` or `replay:FILE` for some `seconds`, while a `command` runs, or until `stop`.

    With `tags`, which need a label and a family, a row goes into `manifest`, by default manifest.csv beside `out`.
    The row leaves out the first `warmup_s`. There is none if the command fails or is stopped. The command's output
    goes to standard error. It is never cut short by `seconds`, only by `stop`.
    """
    path, tags, stop = Path(out), _checked_tags(tags or {}, manifest), stop or threading.Event()
    if path.suffix != SUFFIX or os.path.lexists(path):
        cause = "exists, and a recording is never overwritten" if path.suffix == SUFFIX else "has another suffix"
        raise InputError(out, cause, f"Name a new file that ends in {SUFFIX}; `powersig convert` makes other formats")
    if (seconds is not None and not seconds > warmup_s) or warmup_s < 0:
        raise InputError("--seconds", "leaves nothing after the warm-up", "Give a time above 0 and above --warmup")
    if command and shutil.which(command[0]) is None:
        raise InputError(command[0], "is not a program that can be run", "Check its name and PATH")
    listing = Path(manifest or path.parent / "manifest.csv") if tags else None
    if listing:
        manifest_rows(listing)
    child: list[subprocess.Popen[bytes]] = []

    def goes_on(tally: Tally) -> bool:
        if command and not child:  # only now, so that its start is in the recording
            try:
                child.append(subprocess.Popen(command, stdout=_STDERR))
            except OSError as error:
                raise InputError(command[0], f"cannot be started ({error.strerror})", "Check the command") from error
        if progress and seconds:
            progress("Recording", int(tally.seconds), int(seconds))
        return not stop.is_set() and not (child and child[0].poll() is not None)

    with closing(connect(source, replace(options or ReadOptions(), start_s=None, end_s=seconds))) as opened:
        try:
            notes = {"powersig_version": __version__, "tags": tags, "command": list(command)}
            tally = record_source(opened, path, notes, goes_on)
            while child and child[0].poll() is None and not tally.error and not stop.wait(0.05):
                pass
        finally:
            exit_code = _end(child[0]) if child else None
    errors = [tally.error] if tally.error else []
    if command and (exit_code or stop.is_set()) and not errors:
        cause = "was stopped" if stop.is_set() else f"failed with exit code {exit_code}"
        errors.append(InputError(shlex.join(command), cause, f"{out} is kept, and is in no manifest"))
    if listing and not errors and tally.seconds <= warmup_s:
        errors.append(InputError(out, "ended within the warm-up, so it is in no manifest", "Record for longer"))
    if listing and not errors:
        row = {"path": Path(os.path.relpath(path, listing.parent)).as_posix(), **tags, "day": tally.started[:10]}
        with locked_folder(listing.parent, wait=True):
            write_manifest(listing, [*manifest_rows(listing), row | ({"start_s": str(warmup_s)} if warmup_s else {})])
    trace, counts = opened.trace, {name: value for name, value in vars(tally).items() if name != "error"}
    return Recorded(
        path=os.fspath(out),
        source=source,
        sensor=trace.sensor,
        evidence=trace.evidence,
        rate_hz=trace.rate_hz,
        **counts,
        exit_code=exit_code,
        manifest=os.fspath(listing) if listing and not errors else None,
        warnings=(*trace.warnings, *replace(tally, error=None).warnings()),
        errors=tuple(errors),
    )


def _checked_tags(given: Mapping[str, str], manifest: object) -> dict[str, str]:
    tags = {name: parse_label(value) if name == "label" else value for name, value in given.items() if value}
    if (tags or manifest) and (tags.get("label") not in LABELS or "family" not in tags):
        raise InputError(
            "--label", "and --family are needed for a manifest's row", f"Give both; labels are {', '.join(LABELS)}"
        )
    return tags | ({"kind": "evasion"} if "strategy" in tags and "kind" not in tags else {})


def _end(child: subprocess.Popen[bytes]) -> int:
    child.terminate()  # this does nothing to one that has ended
    with suppress(subprocess.TimeoutExpired):
        return child.wait(_GRACE_S)
    child.kill()
    return child.wait()
