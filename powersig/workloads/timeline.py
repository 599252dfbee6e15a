"""Profile a few turns, and save them as a timeline that `simulate` reads."""

import os
import shutil
import tempfile
from bisect import bisect_right
from pathlib import Path

from torch import profiler

from powersig.formats import write_table
from powersig.formats.atomic import atomic_write
from powersig.workloads.work import Work

_TURNS = 3
_MARK = "ProfilerStep#"


def save_timeline(work: Work, path: str | os.PathLike[str]) -> None:
    """On a GPU this is the profiler's own trace. A CPU has no kernels, so its operators stand in, as a table.

    Each turn is marked as a step. Found by their names alone, a disguise's decoys would pass for the steps.
    """
    is_gpu = work.device.type == "cuda"
    activities = [profiler.ProfilerActivity.CPU, *[profiler.ProfilerActivity.CUDA] * is_gpu]
    with profiler.profile(activities=activities) as run:
        for number in range(_TURNS):
            with profiler.record_function(f"{_MARK}{number}"):
                work.turn()
    if is_gpu:
        with tempfile.TemporaryDirectory() as folder, atomic_write(path) as stream:
            run.export_chrome_trace(str(Path(folder, "trace.json")))
            with Path(folder, "trace.json").open("rb") as exported:
                shutil.copyfileobj(exported, stream)
        return
    # The profiler's own tree of events takes far longer to build than the turns take.
    events = [(e.start_ns(), e.end_ns(), e.name()) for e in run.profiler.kineto_results.events()]
    marks_ns = sorted(start_ns for start_ns, _, name in events if name.startswith(_MARK))
    rows, free_ns = [], 0
    for start_ns, end_ns, name in sorted(events, key=lambda event: (event[0], -event[1])):
        if name.startswith("aten::") and start_ns >= free_ns:
            step, free_ns = bisect_right(marks_ns, start_ns), end_ns
            rows.append([(start_ns - marks_ns[0]) / 1e3, (end_ns - start_ns) / 1e3, 0, step, name])
    write_table(path, ["start_us", "duration_us", "stream", "step", "name"], rows)
