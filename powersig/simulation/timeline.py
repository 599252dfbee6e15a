"""Real kernel timelines as schedules: a PyTorch profiler trace, or a CSV of start_us, duration_us and name."""

import gzip
import json
import math
import os
import re
import zlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from powersig.errors import InputError
from powersig.formats import read_table
from powersig.simulation.schedule import Kind, Phase, Schedule

MAX_JSON_BYTES = 1 << 30
_GPU_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset")
_FORMS = "Give a PyTorch profiler trace (JSON) or a CSV with the columns start_us, duration_us and name"

# A profile holds no counters, so a kernel's name has to tell its kind. The first match counts.
_KIND_PATTERNS = (
    (Kind.TRANSFER, r"nccl|rccl|memcpy.*(htod|dtoh|ptop|h2d|d2h|host)|cross_device_reduce|all_?reduce"),
    (Kind.ATTENTION, r"flash|fmha|attention|attn|sdpa"),
    (Kind.MEMORY, r"gemv|nchwtonhwc|nhwctonchw|splitkreduce"),
    (
        Kind.MATRIX,
        r"gemm|cutlass|xmma|cijk_|nvjet|matmul|conv(?!er)|winograd|[wd]grad|s\d+cudnn|scudnn|wmma|tensorop|^bmm",
    ),
    (Kind.LATENCY, r"embedding|index|gather|scatter|atomic|histogram"),
    (
        Kind.MEMORY,
        r"elementwise|reduce|norm|softmax|copy|memcpy|memset|fill|cat|pool|bn_|multi_tensor|triton|transpos|sort|scan"
        r"|act|silu|gelu|rotary|rope|cache|upsample|dropout|at::native|axpy|stencil|laplac",
    ),
)


@dataclass(frozen=True)
class Timeline:
    """A timeline with its overlapping kernels flattened. `kernels` counts those in the file."""

    schedule: Schedule
    kernels: int
    warnings: tuple[str, ...]


@cache
def kind_of(name: str) -> Kind:
    """Guess a kernel's kind from its name. An unknown kernel is taken for general arithmetic."""
    lowered = name.lower()
    return next((kind for kind, pattern in _KIND_PATTERNS if re.search(pattern, lowered)), Kind.ARITHMETIC)


def read_timeline(path: str | os.PathLike[str]) -> Timeline:
    """Read the GPU events of a timeline file, gzipped or not."""
    events, warnings = _profiler_events(path) or _table_events(path)
    if not any(duration_us > 0 for _, duration_us, _ in events):
        mend = "Profile with ProfilerActivity.CUDA, while the GPU is working"
        raise InputError(path, "holds no GPU events", mend)
    start_us, duration_us = (np.array([event[n] for event in events]) for n in (0, 1))
    start_us -= start_us.min()
    kinds = np.array([kind_of(name) for *_, name in events])
    return Timeline(_flatten(start_us * 1e-6, (start_us + duration_us) * 1e-6, kinds), len(events), warnings)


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


def _flatten(start_s: np.ndarray, end_s: np.ndarray, kinds: np.ndarray) -> Schedule:
    """Make one sequence of several streams. Where kernels overlap, the kind with the highest load counts."""
    times = np.unique(np.concatenate([start_s, end_s]))
    winner = np.full(len(times) - 1, len(Kind))
    for kind in reversed(Kind):
        own = kinds == kind
        running = np.sort(start_s[own]).searchsorted(times[:-1], "right") - np.sort(end_s[own]).searchsorted(
            times[:-1], "right"
        )
        winner[running > 0] = kind
    # A kernel is not cut in two by the start or end of a lighter one beside it.
    edges = np.zeros(len(times), bool)
    edges[[0, -1]] = True
    edges[1:-1] = winner[1:] != winner[:-1]
    for kind in Kind:
        at = times.searchsorted(start_s[kinds == kind]).clip(max=len(winner) - 1)
        edges[at[winner[at] == kind]] = True
    marks = np.flatnonzero(edges)
    busy = winner[marks[:-1]] < len(Kind)
    starts, ends, kept = times[marks[:-1]][busy], times[marks[1:]][busy], winner[marks[:-1]][busy]
    gap_s = starts - np.concatenate([starts[:1], ends[:-1]])
    return Schedule(kept.astype(np.int8), np.full(len(kept), Phase.OTHER, np.int8), ends - starts, gap_s)
