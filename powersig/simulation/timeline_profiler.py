"""A trace of PyTorch's profiler, in Chrome's JSON format."""

import json
import math
import re
from contextlib import closing
from pathlib import Path
from typing import Any

from powersig.errors import InputError
from powersig.formats.faults import reading
from powersig.formats.text.source import NotTextError, text_chunks
from powersig.simulation.timeline_events import Event, Timeline, mended
from powersig.trace import Note

MAX_JSON_BYTES = 1 << 30
_GPU_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset")
_LAUNCH_CATEGORIES = ("cuda_runtime", "cuda_driver", "runtime")
_STEP_MARK = re.compile(r"ProfilerStep#\d+")
_START = re.compile(rb'\s*(\{|\[\s*[{\]"]|\[\s*\Z)')
# PyTorch writes paths as they are, so on Windows a backslash often begins no escape.
_BACKSLASH = re.compile(rb'\\(["\\/bfnrt]|u[0-9a-fA-F]{4})?')
_MEND = "Export it again with the profiler's export_chrome_trace"


def profiler_timeline(path: Path) -> Timeline | None:
    """None if the file is not JSON."""
    remarks = list[str | Note]()
    if (data := _json_text(path, remarks)) is None:
        return None
    if any(isinstance(each, Note) and each.kind == "cut-short" for each in remarks):
        raise InputError(path, "is damaged: its compressed data is cut short", _MEND)
    try:
        document = json.loads(_BACKSLASH.sub(lambda found: found[0] if found[1] else rb"\\", data), strict=False)
        if isinstance(document, dict) and "model_type" in document:
            raise InputError(path, "is a model's config, and no timeline", "Name a workload, and give it with --model")
        listed = document["traceEvents"] if isinstance(document, dict) else document
        spans = [each for each in listed if each.get("ph") == "X" or _category(each) in _GPU_CATEGORIES]
        return _timeline(path, spans, tuple(each.detail if isinstance(each, Note) else each for each in remarks))
    except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise InputError(path, f"is damaged, or no profiler trace ({type(error).__name__}: {error})", _MEND) from error


def _json_text(path: Path, remarks: list[str | Note]) -> bytearray | None:
    with reading(path), closing(text_chunks(path, remarks, by_line=False)) as chunks:
        try:
            data = bytearray(next(chunks, b""))
        except NotTextError:
            return None
        if not _START.match(data):
            return None
        for chunk in chunks:
            data += chunk
            if len(data) > MAX_JSON_BYTES:
                raise InputError(path, f"holds over {MAX_JSON_BYTES >> 20} MB of JSON", "Profile fewer steps")
    return data


def _timeline(path: Path, spans: list[Any], warnings: tuple[str, ...]) -> Timeline:
    """Pick one GPU's events out of a profile, and place them among its step marks.

    The host's marks come first, and an event counts at the time of its launch. The marks on the GPU's own track leave
    out what nested annotations launch, such as the optimizer, so they serve only where no launch was recorded.
    """
    on_gpus, launches_us, marks = [], {}, []
    for span in spans:
        category, arguments = _category(span), span.get("args", {})
        if category in _GPU_CATEGORIES:
            on_gpus.append(span)
        elif category in _LAUNCH_CATEGORIES and "correlation" in arguments:
            launches_us[arguments["correlation"]] = float(span["ts"])
        elif _STEP_MARK.fullmatch(str(span.get("name"))):
            marks.append(span)
    events, warnings, _ = mended(path, [_event(span, launches_us) for span in on_gpus], warnings)
    tracks = {span.get("pid") for span in on_gpus if _device(span) == events[0].device}
    on_gpu = [mark for mark in marks if mark.get("cat") == "gpu_user_annotation" and mark.get("pid") in tracks]
    on_host = [mark for mark in marks if mark.get("cat") != "gpu_user_annotation"]
    if on_host and any(each.mark_us > -math.inf for each in events):
        return Timeline(events, warnings, _bounds_us(on_host))
    marks_us = (*_bounds_us(on_gpu or on_host)[:-1], math.inf) if on_gpu or on_host else ()
    return Timeline([each._replace(mark_us=each.start_us) for each in events], warnings, marks_us)


def _category(span: Any) -> str:
    return str(span.get("cat")).strip().lower()


def _device(span: Any) -> str:
    return str(span.get("args", {}).get("device", span.get("pid")))


def _event(span: Any, launches_us: dict[Any, float]) -> Event:
    arguments = span.get("args", {})
    start_us, duration_us = (math.nan if span.get(key) in (None, "") else float(span[key]) for key in ("ts", "dur"))
    stream, launch_us = arguments.get("stream", span.get("tid")), launches_us.get(arguments.get("correlation"))
    name = str(span.get("name", ""))
    return Event(start_us, duration_us, name, _device(span), stream, -math.inf if launch_us is None else launch_us)


def _bounds_us(marks: list[Any]) -> tuple[float, ...]:
    """The start of each step and the end of the last. A step has one mark for each stream that it uses."""
    starts_us = {mark["name"]: float(mark["ts"]) for mark in sorted(marks, key=lambda mark: -float(mark["ts"]))}
    return *sorted(starts_us.values()), max(float(mark["ts"]) + float(mark["dur"]) for mark in marks)
