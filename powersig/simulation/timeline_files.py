"""Read the GPU events of a real timeline: from PyTorch's profiler, from Nsight Systems, or from a table."""

import os
from pathlib import Path

from powersig.errors import InputError
from powersig.formats.atomic import first_bytes
from powersig.simulation.timeline_events import Events, events_of
from powersig.simulation.timeline_profiler import profiler_timeline
from powersig.simulation.timeline_sqlite import SIGNATURE, sqlite_timeline
from powersig.simulation.timeline_tables import table_timeline

__all__ = ["Events", "read_events"]

_FORMS = (
    "Give a PyTorch profiler trace (JSON), Nsight Systems' cuda_gpu_trace CSV or SQLite export, "
    "or a CSV with the columns start_us, duration_us and name"
)


def read_events(path: str | os.PathLike[str]) -> Events:
    """Read a timeline file. Text may be gzipped."""
    file = Path(path)
    if file.suffix.lower() in (".nsys-rep", ".qdrep"):
        mend = f"Run `nsys export --type sqlite {file.name}`, and give the result"
        raise InputError(path, "is in Nsight Systems' closed format", mend)
    is_database = first_bytes(file, len(SIGNATURE)) == SIGNATURE
    timeline = sqlite_timeline(file) if is_database else profiler_timeline(file) or table_timeline(file)
    if timeline is None:
        raise InputError(path, "is not a timeline", _FORMS)
    return events_of(timeline)
