"""How the time to fit a detector grows with its corpus: gathering rows, classifier, calibration and novelty check.

The rows are the measured ones, evasions included, copied with a little noise. Each copy is a workload of its own.

Run: python benchmarks/fitting.py (needs about 1.5 GB of memory)
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import time
from dataclasses import replace

import numpy as np

from powersig.corpus.dataset import build_dataset
from powersig.corpus.extraction import embedded_rows
from powersig.corpus.records import Recording
from powersig.detection.recipes import BASELINE_RECIPE, DEFAULT_RECIPE, fit_detector, get_recipe
from powersig.features.survey import SURVEY

SIZES = (1_000, 10_000, 100_000)


def copies(originals: list[Recording], count: int, rng: np.random.Generator) -> list[Recording]:
    made = []
    for number in range(count):
        recording = originals[number % len(originals)]
        window = recording.windows[0]
        values = np.array(list(window.features.values())) * rng.lognormal(0, 0.1, len(window.features))
        window = replace(window, features=dict(zip(window.features, values.tolist(), strict=True)))
        tags = replace(recording.tags, workload=f"copy{number}")
        made.append(replace(recording, source=tags.workload, tags=tags, windows=(window,)))
    return made


def seconds_to_fit(recipe: str, recordings: list[Recording]) -> float:
    """Processor time, which other programs on the machine hardly change."""
    start = time.process_time()
    dataset, _ = build_dataset("copies", recordings, SURVEY.columns, evasions=True)
    fit_detector(dataset, SURVEY.columns, get_recipe(recipe, SURVEY, 0))
    return time.process_time() - start


def main() -> None:
    recordings = copies(embedded_rows(), SIZES[-1], np.random.default_rng(0))
    for recipe in (DEFAULT_RECIPE, BASELINE_RECIPE):
        times = [seconds_to_fit(recipe, recordings[:size]) for size in SIZES]
        for size, seconds in zip(SIZES, times, strict=True):
            ratio = seconds / size / (times[0] / SIZES[0])
            print(f"{recipe:8} {size:7,} rows: {seconds:6.1f} s, {ratio:.2f} times the time per row of {SIZES[0]:,}")


if __name__ == "__main__":
    main()
