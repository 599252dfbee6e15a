"""Read the GPU events of a real timeline: a PyTorch profiler trace, or a CSV of start_us, duration_us and name."""

import gzip
import json
import math
import os
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from powersig.errors import InputError
from powersig.formats import read_table
from powersig.trace import Floats

MAX_JSON_BYTES = 1 << 30
_GPU_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset")
_LAUNCH_CATEGORIES = ("cuda_runtime", "cuda_driver", "runtime")
_STEP_MARK = re.compile(r"ProfilerStep#\d+")
_FORMS = "Give a PyTorch profiler trace (JSON) or a CSV with the columns start_us, duration_us and name"


@dataclass(frozen=True)
class Events:
    """Kernels and copies in the order of their start, which counts from the first.

    Where the profiler marked steps, `marked_steps` has the first event of each and the one after the last, and
    `marked_s` is the host's time for a lone step.
    """

    start_s: Floats
    end_s: Floats
    names: tuple[str, ...]
    warnings: tuple[str, ...]
    marked_steps: tuple[int, ...] = ()
    marked_s: float = 0.0


class _Event(NamedTuple):
    """`mark_us` is its time on the clock of the step marks. It is -inf if it was launched before the profile began."""

    start_us: float
    duration_us: float
    name: str
    mark_us: float = -math.inf


class _Timeline(NamedTuple):
    """`marks_us` has the start of each marked step, and the end of the last."""

    events: list[_Event]
    warnings: tuple[str, ...]
    marks_us: tuple[float, ...] = ()


def read_events(path: str | os.PathLike[str]) -> Events:
    """Read a timeline file, gzipped or not."""
    events, warnings, marks_us = _profiler_events(path) or _table_events(path)
    if not any(event.duration_us >= 0.001 for event in events):
        raise InputError(path, "holds no GPU events", "Profile with ProfilerActivity.CUDA, while the GPU is working")
    events.sort()
    # A profiler often catches one stray kernel long before the work. Looped, that pause would be most of the trace.
    if len(events) > 100 and (pause_us := events[1][0] - sum(events[0][:2])) > 10 * (events[-1][0] - events[1][0]) > 0:
        warnings += (f"its first event lies {pause_us / 1e6:.3g} s before the others and is left out",)
        del events[0]
    starts, durations, names, times_us = zip(*events, strict=True)
    start_s = (np.array(starts) - starts[0]) * 1e-6
    end_s = start_s + np.array(durations) * 1e-6
    edges = _marked_steps(np.array(times_us), marks_us)
    marked_s = (marks_us[-1] - marks_us[0]) * 1e-6 if edges and len(marks_us) == 2 and marks_us[-1] < math.inf else 0.0
    return Events(start_s, end_s, names, warnings, edges, marked_s)


def _marked_steps(times_us: Floats, marks_us: tuple[float, ...]) -> tuple[int, ...]:
    """A step begins with the first event that belongs to it."""
    edges = np.unique(np.maximum.accumulate(times_us).searchsorted(marks_us))
    if len(edges) < 2:
        return ()
    # Profiling may begin or end within a marked step.
    counts = np.diff(edges)
    whole = np.flatnonzero(2 * counts >= np.median(counts))
    return tuple(edges[whole[0] : whole[-1] + 2].tolist())


def _profiler_events(path: str | os.PathLike[str]) -> _Timeline | None:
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
        if isinstance(document, dict) and "model_type" in document:
            raise InputError(path, "is a model's config, and no timeline", "Name a workload, and give it with --model")
        listed = document["traceEvents"] if isinstance(document, dict) else document
        return _busiest_gpu([event for event in listed if event.get("ph") == "X"])
    except OSError as error:
        raise InputError(path, f"cannot be read ({error.strerror or error})", _FORMS) from error
    except (AttributeError, EOFError, KeyError, RecursionError, TypeError, ValueError, zlib.error) as error:
        raise InputError(path, f"is damaged, or no profiler trace ({type(error).__name__}: {error})", _FORMS) from error


def _busiest_gpu(spans: list[Any]) -> _Timeline:
    """Pick one GPU's events out of a profile, and place them among its step marks.

    The host's marks come first, and an event counts at the time of its launch. The marks on the GPU's own track leave
    out what nested annotations launch, such as the optimizer, so they serve only where no launch was recorded.
    """
    by_device: dict[str, list[Any]] = {}
    launches_us, marks = {}, []
    for span in spans:
        category, arguments = str(span.get("cat")).lower(), span.get("args", {})
        if category in _GPU_CATEGORIES:
            by_device.setdefault(str(arguments.get("device", span.get("pid"))), []).append(span)
        elif category in _LAUNCH_CATEGORIES and "correlation" in arguments:
            launches_us[arguments["correlation"]] = float(span["ts"])
        elif _STEP_MARK.fullmatch(str(span.get("name"))):
            marks.append(span)
    busiest = max(by_device, key=lambda device: sum(float(span["dur"]) for span in by_device[device]), default="")
    warnings = (f"holds {len(by_device)} GPUs; device {busiest}, the busiest, is used",) if len(by_device) > 1 else ()
    own = by_device.get(busiest, [])
    events = [_event(span["ts"], span["dur"], span.get("name", "")) for span in own]
    times_us = [launches_us.get(span.get("args", {}).get("correlation"), -math.inf) for span in own]
    tracks = {span.get("pid") for span in own}
    on_gpu = [mark for mark in marks if mark.get("cat") == "gpu_user_annotation" and mark.get("pid") in tracks]
    on_host = [mark for mark in marks if mark.get("cat") != "gpu_user_annotation"]
    if on_host and max(times_us, default=-math.inf) > -math.inf:
        marks_us = _bounds_us(on_host)
    else:
        times_us = [event.start_us for event in events]
        marks_us = (*_bounds_us(on_gpu or on_host)[:-1], math.inf) if on_gpu or on_host else ()
    return _Timeline([event._replace(mark_us=t) for event, t in zip(events, times_us, strict=True)], warnings, marks_us)


def _bounds_us(marks: list[Any]) -> tuple[float, ...]:
    """The start of each step and the end of the last. A step has one mark for each stream that it uses."""
    starts_us = {mark["name"]: float(mark["ts"]) for mark in sorted(marks, key=lambda mark: -float(mark["ts"]))}
    return *sorted(starts_us.values()), max(float(mark["ts"]) + float(mark["dur"]) for mark in marks)


def _table_events(path: str | os.PathLike[str]) -> _Timeline:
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
    return _Timeline(events, table.warnings)


def _event(start_us: float | None, duration_us: float | None, name: object) -> _Event:
    if (
        start_us is None
        or duration_us is None
        or not (math.isfinite(float(start_us)) and 0 <= float(duration_us) < math.inf)
    ):
        raise ValueError("an event has an impossible time")
    return _Event(float(start_us), float(duration_us), str(name))
