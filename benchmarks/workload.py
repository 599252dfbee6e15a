"""A made-up trace with the size, type and rough shape of one from the paper's dataset."""

from pathlib import Path

import numpy as np
from scipy.signal import lfilter

RATE_HZ = 9_765_625


def write_trace(path: Path, *, seconds: int) -> None:
    """Write float16 noise that is loud and quiet by turns, over a noise floor and a regulator's line."""
    rng = np.random.default_rng(0)
    time_s = np.arange(RATE_HZ) / RATE_HZ
    loudness = np.where(time_s % 0.5 < 0.33, 1, 0.13)
    floor = 0.002 * np.sin(2 * np.pi * 504e3 * time_s)
    with path.open("wb") as stream:
        header = {"descr": "<f2", "fortran_order": False, "shape": (seconds * RATE_HZ,)}
        np.lib.format.write_array_header_1_0(stream, header)
        for _ in range(seconds):
            work = lfilter([0.007], [1, -0.998], rng.standard_normal(RATE_HZ)) * loudness
            stream.write((work + floor + 0.002 * rng.standard_normal(RATE_HZ)).astype("<f2").tobytes())
