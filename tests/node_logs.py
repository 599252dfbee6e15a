"""Logs of whole nodes as nvidia-smi writes them, filled with real runs or with made-up readings."""

import json
from datetime import UTC, datetime, timedelta
from functools import cache

import numpy as np

import powersig
from tests.signals import read_rows

BEGAN = datetime(2026, 3, 1, 8, tzinfo=UTC)


@cache
def real_run(data, workload, capture):
    """The busy stretch of one of the runs in meter-runs."""
    (row,) = (
        row
        for row in read_rows(data / "meter-runs/manifest.csv")
        if (row["workload"], row["capture"]) == (workload, str(capture))
    )
    options = powersig.ReadOptions(rate_hz=1, start_s=float(row["start_s"]), end_s=float(row["end_s"]))
    trace = powersig.open_trace(data / "meter-runs" / row["path"], options)
    return np.concatenate([block.samples for block in trace.blocks()])


def readings(level_w, seconds, seed, noise_w=5):
    return np.random.default_rng(seed).normal(level_w, noise_w, seconds).round(2)


def as_meter(values, name="meter", rate_hz=1):
    return powersig.trace_from_array(values, rate_hz=rate_hz, unit="W", source=name)


@cache
def steady_reference(level_w=300):
    traces = [as_meter(readings(level_w, 900, seed), f"known{seed}") for seed in range(1000, 1004)]
    return powersig.enroll(traces, declared="inference").reference


def steady_gpus(count, seconds, seed=0):
    return [readings(300, seconds, 100 * seed + gpu) for gpu in range(count)]


def write_log(path, gpus, began=BEGAN, *, zone=UTC, rate_hz=1, in_columns=False):
    """`gpus` holds the readings of each. A GPU has no line where it has NaN, or once its readings have ended."""
    lines = ["timestamp, index, power.draw [W]"]
    if in_columns:
        lines = [",".join(["timestamp", *(f"gpu{index}_power_w" for index in range(len(gpus)))])]
    for step in range(max(map(len, gpus))):
        stamp = f"{(began + timedelta(seconds=step / rate_hz)).astimezone(zone):%Y/%m/%d %H:%M:%S.%f}"[:-3]
        if in_columns:
            lines.append(",".join([stamp, *(f"{own[step]:.2f}" for own in gpus)]))
        else:
            have = ((index, own[step]) for index, own in enumerate(gpus) if step < len(own))
            lines += (f"{stamp}, {index}, {value:.2f} W" for index, value in have if value == value)
    path.write_text("\n".join(lines) + "\n")
    return path


def declaration(path, seconds=None, began=BEGAN, **more):
    """A file that declares inference, for so many seconds from `began`."""
    period = {"start": began.isoformat(), "end": (began + timedelta(seconds=seconds)).isoformat()} if seconds else {}
    path.write_text(json.dumps({"labels": ["inference"], **period, **more}))
    return path


def seconds_from(began, date):
    moment = datetime.fromisoformat(date)
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - began).total_seconds()
