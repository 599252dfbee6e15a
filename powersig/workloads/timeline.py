"""Profile a few turns, and save them as a timeline that `simulate` reads."""

import os
import tempfile
from pathlib import Path

from torch import profiler

from powersig.formats import write_table
from powersig.formats.atomic import atomic_write
from powersig.workloads.work import Work

_TURNS = 3


def save_timeline(work: Work, path: str | os.PathLike[str]) -> None:
    """On a GPU this is the profiler's own trace. A CPU has no kernels, so its operators stand in, as a table."""
    is_gpu = work.device.type == "cuda"
    with profiler.profile(
        activities=[profiler.ProfilerActivity.CPU, *[profiler.ProfilerActivity.CUDA] * is_gpu]
    ) as run:
        for _ in range(_TURNS):
            work.turn()
    if is_gpu:
        with tempfile.TemporaryDirectory() as folder, atomic_write(path) as stream:
            run.export_chrome_trace(str(Path(folder, "trace.json")))
            stream.write(Path(folder, "trace.json").read_bytes())
        return
    outermost = (
        each
        for each in run.events() or ()
        if each.name.startswith("aten::") and not (each.cpu_parent and each.cpu_parent.name.startswith("aten::"))
    )
    rows = ([each.time_range.start, each.time_range.elapsed_us(), 0, each.name] for each in outermost)
    write_table(path, ["start_us", "duration_us", "stream", "name"], rows)
