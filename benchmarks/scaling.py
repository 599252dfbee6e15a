"""The cost of the paper's dataset: one trace against Welch's method, and a second run from the cache.

Run: python benchmarks/scaling.py (needs 0.2 GB of temporary disk; Linux or macOS)
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["POWERSIG_CACHE"] = "off"

import tempfile
import time
from pathlib import Path

import numpy as np
from scipy.signal import welch
from timing import best_times, process_cost
from workload import RATE_HZ, write_trace

import powersig
from powersig.corpus.rates import FetchedFolder

TRACES = 1610


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path, options = Path(folder, "trace.npy"), powersig.ReadOptions(rate_hz=RATE_HZ)
        write_trace(path, seconds=5)
        original = powersig.open_trace(path, options)
        tasks = {
            "scipy.signal.welch": lambda: welch(np.load(path).astype(np.float32), RATE_HZ, nperseg=1 << 16),
            "paper features": lambda: powersig.extract_features(path, feature_set="paper", options=options),
            "all that fetch keeps": lambda: FetchedFolder(Path(folder)).keep("other_sort", 0, original, 200e3, None),
        }
        times = best_times(tasks, rounds=4)
        print(f"One core{'':16}s   times Welch's speed   minutes for {TRACES}")
        for name, seconds in times.items():
            print(f"{name:21}{seconds:5.2f}{times['scipy.signal.welch'] / seconds:21.1f}{seconds * TRACES / 60:19.0f}")

        command = ("features", "--set", "paper", "--jobs", 1, "--rate", RATE_HZ, "--out", Path(folder, "table.csv"))
        for number in range(100):
            Path(folder, f"{number}.npy").hardlink_to(path)
        # Each gets a stretch of its own, or the copies would be served from the cache in the first run too.
        Path(folder, "manifest.csv").write_text("path,end_s\n" + "".join(f"{n}.npy,{10 + n}\n" for n in range(100)))
        os.environ["POWERSIG_CACHE"] = str(Path(folder, "cache"))
        time.sleep(2.5)  # the cache distrusts the times of a file that has only just been written
        first, second = (process_cost("-m", "powersig", *command, Path(folder, "manifest.csv"))[0] for _ in range(2))
        print(f"With the cache: {first:.1f} s, and then {second:.1f} s, which is {first / second:.0f} times as fast")


if __name__ == "__main__":
    main()
