"""Speed on one paper-size trace, on one core, against what a researcher writes today.

Run: python benchmarks/speed.py
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["POWERSIG_CACHE"] = "off"

import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import baseline
from timing import best_times
from workload import RATE_HZ, write_trace

import powersig


def read_only(path: Path) -> None:
    buffer = bytearray(1 << 19)
    with path.open("rb", buffering=0) as stream:
        while stream.readinto(buffer):
            pass


def main() -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as folder:
        path, forest = Path(folder, "trace.npy"), Path(folder, "forest.joblib")
        write_trace(path, seconds=5)
        baseline.save_forest(forest)

        def features(name: str) -> dict[str, float]:
            found = powersig.extract_features(path, feature_set=name, options=powersig.ReadOptions(rate_hz=RATE_HZ))
            return dict(found.rows[0].features)

        ours, theirs = features("survey"), baseline.features(path)
        worst = max(theirs, key=lambda name: abs(ours[name] / theirs[name] - 1))
        print(f"Largest difference from the baseline's features: {abs(ours[worst] / theirs[worst] - 1):.2%} in {worst}")

        tasks: dict[str, Callable[[], object]] = {"baseline": lambda: baseline.features(path)}
        tasks |= {name: lambda name=name: features(name) for name in ("survey", "sub20k", "paper")}

        def first_time() -> None:
            os.environ["POWERSIG_CACHE"] = tempfile.mkdtemp(dir=folder)
            features("survey")
            os.environ["POWERSIG_CACHE"] = "off"

        tasks["survey, to cache"] = first_time
        times = best_times(tasks | {"reading": lambda: read_only(path)}, rounds=9)
        print("\nFile to features       ms   times the baseline's speed   times the cost of reading")
        for name, seconds in times.items():
            print(f"{name:16}{seconds * 1e3:9.1f}{times['baseline'] / seconds:29.1f}{seconds / times['reading']:28.1f}")

        commands = {
            "baseline": [sys.executable, baseline.__file__, path, forest],
            "classify": [sys.executable, "-m", "powersig", "classify", path, "--rate", str(RATE_HZ)],
        }
        runs = {name: lambda c=c: subprocess.run(c, check=True, capture_output=True) for name, c in commands.items()}
        times = best_times(runs, rounds=5)
        print("\nWhole process          ms   times the baseline's speed")
        for name, seconds in times.items():
            print(f"{name:16}{seconds * 1e3:9.1f}{times['baseline'] / seconds:29.1f}")


if __name__ == "__main__":
    main()
