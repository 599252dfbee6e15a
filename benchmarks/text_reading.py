"""Speed and memory of reading CSV, against pandas.read_csv on the same file in the same run.

A usual file has a million rows, where PicoScope's text export stops. The long one has ten times as many.
A node's log has a row for each of 8 GPUs every second, so ten million rows are two weeks. All its GPUs are read.

Run: python benchmarks/text_reading.py [ROWS] (needs 1 GB of temporary disk; Linux or macOS)
"""

import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from powersig.formats import open_traces

# The best of several runs, since a busy machine slows either side at random.
REPEATS = 9
BATCH = 100_000
# Each layout is a header, a row, and the arguments that pandas needs for it.
LAYOUTS = {
    "time and value": ("time_s,current_a\n", "%.7f,%.5f\n", {}),
    # Numbers of varying length, as pandas and spreadsheets write them.
    "free format": ("time_s,current_a\n", "%.12g,%.6g\n", {}),
    "with comments": ("time_s,current_a\n", "%.7f,%.5f\n", {"comment": "#"}),
    "PicoScope, German": (
        "Zeit;Kanal A\r\n(s);(V)\r\n\r\n",
        "%.8f;%.8f\r\n",
        {"sep": ";", "decimal": ",", "skiprows": [1, 2]},
    ),
    "nvidia-smi": ("timestamp, pstate, power.draw.instant [W]\n", "%s, P0, %.2f W\n", {}),
    "nvidia-smi, 8 GPUs": ("timestamp, index, power.draw.instant [W]\n", "%s, %.2f W\n", {}),
}
# A child's peak starts from its parent's size, so a small process in between starts it.
RELAY = "import subprocess, sys; subprocess.run(sys.argv[1:], check=True)"


def write(path: Path, layout: str, rows: int) -> None:
    header, row, arguments = LAYOUTS[layout]
    rng = np.random.default_rng(0)
    with path.open("w", newline="") as stream:
        stream.write(header)
        for first in range(0, rows, BATCH):
            numbers = np.arange(first, min(first + BATCH, rows))
            times, values = numbers / 1e6, rng.normal(size=len(numbers))
            if layout.startswith("nvidia-smi"):
                is_node = layout.endswith("GPUs")
                ticks_ms = numbers // 8 * 1000 + rng.integers(0, 40, len(numbers)) if is_node else 100 * numbers
                stamps = np.datetime_as_string(np.datetime64("2025-01-01", "ms") + ticks_ms)
                times, values = np.char.replace(np.char.replace(stamps, "-", "/"), "T", " "), 400 + 20 * values
                times = np.char.add(times, np.take([f", {gpu}" for gpu in range(8)], numbers % 8)) if is_node else times
            lines = [row % pair for pair in zip(times.tolist(), values.tolist(), strict=True)]
            if "comment" in arguments:
                lines[299::300] = ["# a remark\n" + line for line in lines[299::300]]
            text = "".join(lines)
            stream.write(text.replace(".", arguments.get("decimal", ".")))


def stream_all(path: Path) -> int:
    return sum(len(block.samples) for trace in open_traces(path) for block in trace.blocks())


def pandas_to_numbers(path: Path) -> tuple[object, object]:
    """Finish the job on an nvidia-smi log, whose stamps and watts `read_csv` leaves as text."""
    frame = pd.read_csv(path)
    stamps = pd.to_datetime(frame.iloc[:, 0], format="%Y/%m/%d %H:%M:%S.%f")
    return stamps, frame.iloc[:, 2].str.removesuffix(" W").astype(float)


def seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def peak_megabytes(path: Path) -> float:
    command = [sys.executable, "-c", RELAY, sys.executable, __file__, "--peak", str(path)]
    return float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def measure(path: Path, layout: str, rows: int) -> str:
    write(path, layout, rows // 10)
    usual_mb = peak_megabytes(path)
    write(path, layout, rows)
    assert stream_all(path) == rows
    pairs = [
        (seconds(lambda: pd.read_csv(path, **LAYOUTS[layout][2])), seconds(lambda: stream_all(path)))
        for _ in range(REPEATS)
    ]
    theirs, ours = (min(column) for column in zip(*pairs, strict=True))
    times = f"{path.stat().st_size / 1e6:6.0f}{theirs:10.2f}{ours:12.2f}{theirs / ours:8.0%}"
    line = f"{layout:18}{times}{usual_mb:15.0f}{peak_megabytes(path):6.0f}"
    if layout.startswith("nvidia-smi"):
        finished = seconds(lambda: pandas_to_numbers(path))
        line += f"\n{'  as numbers':24}{finished:10.2f}{ours:12.2f}{finished / ours:8.0%}"
    return line


def main() -> None:
    if sys.argv[1:2] == ["--peak"]:
        stream_all(Path(sys.argv[2]))
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024))
        return
    rows = int(sys.argv[1]) if sys.argv[1:] else 10_000_000
    print(f"{f'{rows:,} rows':18}    MB  pandas s  powersig s   speed  peak MB: 1/10   all")
    with tempfile.TemporaryDirectory() as folder:
        for layout in LAYOUTS:
            print(measure(Path(folder, "recording.csv"), layout, rows), flush=True)


if __name__ == "__main__":
    main()
