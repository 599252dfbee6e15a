"""Made-up signals and corpora for the tests. They have the rough shape of real ones and prove nothing about GPUs."""

import csv
from dataclasses import replace

import numpy as np
from scipy.signal import butter, sosfilt

from powersig import trace_from_array
from powersig.features.extract import extract
from powersig.features.registry import get_feature_set
from powersig.trace import Block


def work(label="training", *, rate_hz=200_000, seconds=5.0, seed=0, period_s=0.6):
    """Band-limited noise: loud and quiet by turns for training, steady for inference, steady and shrill for non-AI."""
    rng = np.random.default_rng(seed)
    time_s = np.arange(round(rate_hz * seconds)) / rate_hz
    band_hz = (4000, 12_000) if label == "non-ai" else (100, 3000)
    noise = sosfilt(butter(2, band_hz, "bandpass", fs=rate_hz, output="sos"), rng.standard_normal(len(time_s)))
    loudness = np.where(time_s % period_s < 0.65 * period_s, 1, 0.13) if label == "training" else 1
    return noise / noise.std() * loudness + 0.01 * rng.standard_normal(len(time_s))


def tone(frequency_hz, rate_hz, count):
    """A sine of unit power."""
    return np.sqrt(2) * np.sin(2 * np.pi * frequency_hz * np.arange(count) / rate_hz + 1)


def in_blocks(samples, rate_hz, size, **fields):
    """A trace that arrives in blocks of a given size."""
    blocks = [Block(samples[n : n + size], n / rate_hz) for n in range(0, len(samples), size)]
    return replace(trace_from_array(samples, rate_hz=rate_hz), read=lambda _: blocks, **fields)


def features(samples, rate_hz, name, *, block=1 << 18, window_s=None, **fields):
    """The features of the first window."""
    feature_set = get_feature_set(name).with_window(window_s)
    return extract(in_blocks(samples, rate_hz, block, **fields), feature_set)[0].features


def read_rows(path):
    with path.open(newline="") as stream:
        return list(csv.DictReader(stream))


def write_rows(path, rows, **dialect):
    with path.open("w", newline="") as stream:
        writer = csv.DictWriter(stream, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_corpus(folder, *, families=3, rate_hz=40_000):
    """Recordings of all three labels with their manifest."""
    rows = []
    for number in range(families):
        for label in ("training", "inference", "non-ai"):
            name = f"{label}-{number}.npy"
            np.save(folder / name, work(label, rate_hz=rate_hz, seed=len(rows), period_s=0.5 + 0.1 * number))
            family = f"kernel{number}" if label == "non-ai" else f"model{number}"
            rows.append({"path": name, "label": label, "family": family, "rate_hz": rate_hz, "site": "lab"})
    return write_rows(folder / "manifest.csv", rows)
