"""How many streams one core monitors in real time at a 1 s hop, with a reference, the classifier and a signed log.

Run: python benchmarks/monitoring.py
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from timing import best_times

import powersig
from powersig.features.extract import Extractor, Windowing
from powersig.features.survey import SURVEY
from powersig.trace import Block


def held(rate_hz: float, seconds: float, seed: int, sensor: str = "coil", workload: str = "serving") -> powersig.Trace:
    """Simulated work in memory, in blocks of a tenth of a second as a live source gives them."""
    made = powersig.simulate(workload, rate_hz=rate_hz, seconds=seconds, seed=seed, sensor=sensor).trace
    kind = np.float16 if sensor == "coil" and rate_hz > 1e6 else np.float32
    samples, size = made.samples().astype(kind), round(rate_hz / 10)
    blocks = [Block(samples[first : first + size], first / rate_hz) for first in range(0, len(samples), size)]
    return replace(made, read=lambda _: blocks)


def main() -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    # The classifier takes about one in 300 of these windows for training, and they are known to be none.
    reference = powersig.enroll(
        [held(200e3, 200, seed) for seed in range(3)], declared="inference", accept_training_like=True
    ).reference
    streams = {
        "200 kS/s": (held(200e3, 300, 9), 300),
        "200 kS/s, DC-coupled": (held(200e3, 300, 9, "clamp"), 300),
        "9.77 MS/s": (held(9_765_625, 30, 9), 30),
    }
    with tempfile.TemporaryDirectory() as folder:
        given = {
            "reference": reference,
            "log": Path(folder, "log"),
            "key": powersig.keygen(Path(folder, "key")).private_key,
        }
        tasks = {
            name: lambda t=trace: powersig.monitor(t, declared="inference", **given)
            for name, (trace, _) in streams.items()
        }
        # The classifier sees every window without a reference, and every one that mismatches.
        streams["200 kS/s, with no reference"] = streams["200 kS/s, all mismatching"] = (None, 60)
        honest, training = held(200e3, 60, 9), held(200e3, 60, 9, workload="full")
        tasks["200 kS/s, with no reference"] = lambda: powersig.monitor(honest, declared="inference")
        tasks["200 kS/s, all mismatching"] = lambda: powersig.monitor(
            training, declared="inference", reference=reference
        )
        for name, seconds in best_times(tasks, rounds=3).items():
            print(f"{name}: {streams[name][1] / seconds:.0f} times real time")
    tasks = {
        "shared": lambda: list(Extractor(honest, Windowing(SURVEY, hop_s=1, needed=()))),
        "apart": lambda: tuple(Extractor(honest, Windowing(SURVEY, hop_s=1))),
    }
    times = best_times(tasks, rounds=3)
    print(f"Sharing work between windows makes the features {times['apart'] / times['shared']:.1f} times as fast")


if __name__ == "__main__":
    main()
