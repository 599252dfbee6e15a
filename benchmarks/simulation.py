"""The time to simulate 5 s at 200 kS/s, as a multiple of the time that its `survey` features take.

Run: python benchmarks/simulation.py
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
from timing import best_times

import powersig


def compare(workload: str) -> tuple[float, float]:
    def simulate() -> np.ndarray:
        return powersig.simulate(workload).trace.samples()

    trace = powersig.trace_from_array(simulate(), rate_hz=200_000)
    tasks = {"simulate": simulate, "features": lambda: powersig.extract_features(trace, feature_set="survey")}
    times = best_times(tasks, rounds=25)
    return times["simulate"], times["features"]


def main() -> None:
    print("workload    simulating ms   features ms   ratio")
    for workload in ("prefill", "full", "accum", "lora", "ddp", "decode", "serving", "cumsum", "matmul_bf16"):
        simulating, features = compare(workload)
        print(f"{workload:12}{simulating * 1e3:13.1f}{features * 1e3:14.1f}{simulating / features:8.2f}")


if __name__ == "__main__":
    main()
