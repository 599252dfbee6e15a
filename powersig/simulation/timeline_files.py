"""Read the GPU events of a real timeline: a PyTorch profiler trace, or a CSV of start_us, duration_us and name."""

import gzip
import json
import math
import os
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from powersig.errors import InputError
from powersig.formats import read_table
from powersig.trace import Floats

MAX_JSON_BYTES = 1 << 30
_GPU_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset")
_FORMS = "Give a PyTorch profiler trace (JSON) or a CSV with the columns start_us, duration_us and name"


@dataclass(frozen=True)
class Events:
    """Kernels and copies in the order of their start, which counts from the first."""

    start_s: Floats
    end_s: Floats
    names: tuple[str, ...]
    warnings: tuple[str, ...]


def read_events(path: str | os.PathLike[str]) -> Events:
    """Read a timeline file, gzipped or not."""
    events, warnings = _profiler_events(path) or _table_events(path)
    if not any(duration_us >= 0.001 for _, duration_us, _ in events):
        raise InputError(path, "holds no GPU events", "Profile with ProfilerActivity.CUDA, while the GPU is working")
    events.sort()
    # A profiler often catches one stray kernel long before the work. Looped, that pause would be most of the trace.
    if len(events) > 100 and (pause_us := events[1][0] - sum(events[0][:2])) > 10 * (events[-1][0] - events[1][0]) > 0:
        warnings += (f"its first event lies {pause_us / 1e6:.3g} s before the others and is left out",)
        del events[0]
    starts, durations, names = zip(*events, strict=True)
    start_s = (np.array(starts) - starts[0]) * 1e-6
    return Events(start_s, start_s + np.array(durations) * 1e-6, names, warnings)


_Events = tuple[list[tuple[float, float, str]], tuple[str, ...]]


def _profiler_events(path: str | os.PathLike[str]) -> _Events | None:
    try:
        with Path(path).open("rb") as stream:
            packed = stream.read(2) == b"\x1f\x8b"
        with gzip.open(path) if packed else Path(path).open("rb") as stream:
            head = stream.read(4096)
            if head.removeprefix(b"\xef\xbb\xbf").lstrip()[:1] not in (b"{", b"["):
                return None
            data = head + b"".join(stream.read(1 << 24) for _ in range(MAX_JSON_BYTES >> 24))
            if stream.read(1):
                raise InputError(path, f"holds over {MAX_JSON_BYTES >> 20} MB of JSON", "Profile fewer steps")
        document = json.loads(data.decode("utf-8-sig", "replace"), strict=False)
        listed = document["traceEvents"] if isinstance(document, dict) else document
        by_device: dict[str, list[tuple[float, float, str]]] = {}
        for event in listed:
            if event.get("ph") == "X" and str(event.get("cat")).lower() in _GPU_CATEGORIES:
                device = str(event.get("args", {}).get("device", event.get("pid")))
                by_device.setdefault(device, []).append(_event(event["ts"], event["dur"], event.get("name", "")))
    except OSError as error:
        raise InputError(path, f"cannot be read ({error.strerror or error})", _FORMS) from error
    except (AttributeError, EOFError, KeyError, RecursionError, TypeError, ValueError, zlib.error) as error:
        raise InputError(path, f"is damaged, or no profiler trace ({type(error).__name__}: {error})", _FORMS) from error
    busiest = max(by_device, key=lambda device: sum(event[1] for event in by_device[device]), default="")
    warnings = (f"holds {len(by_device)} GPUs; device {busiest}, the busiest, is used",) if len(by_device) > 1 else ()
    return by_device.get(busiest, []), warnings


def _table_events(path: str | os.PathLike[str]) -> _Events:
    table = read_table(path, key_columns={"start_us", "duration_us"})
    if table is None or not {"start_us", "duration_us", "name"} <= set(table.columns):
        raise InputError(path, "is not a timeline", _FORMS)
    events = []
    for index, row in enumerate(table.rows):
        try:
            events.append(_event(table.number(index, "start_us"), table.number(index, "duration_us"), row["name"]))
        except (TypeError, ValueError) as error:
            cause = f"line {table.lines[index]} has no start or no duration"
            raise InputError(path, cause, "Give both in microseconds, the duration 0 or more") from error
    return events, table.warnings


def _event(start_us: float | None, duration_us: float | None, name: object) -> tuple[float, float, str]:
    if (
        start_us is None
        or duration_us is None
        or not (math.isfinite(float(start_us)) and 0 <= float(duration_us) < math.inf)
    ):
        raise ValueError("an event has an impossible time")
    return float(start_us), float(duration_us), str(name)
