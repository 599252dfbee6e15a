"""Made-up inputs for commands.py. Each is written once into the working folder, at a `size` of 1 or 10."""

import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute, csv
from workload import RATE_HZ, write_trace

import powersig
from powersig.corpus.sources import EMBEDDED_TABLES

GPUS, DAY_S, JOBS = 8, 86_400, 12
ROWS_AT_ONCE = 100_000


def joined(*columns: object) -> bytes:
    """Join texts and Arrow's arrays row by row."""
    rows = compute.binary_join_element_wise(
        *(each if isinstance(each, str) else each.cast("string") for each in columns), ""
    )
    return rows.buffers()[2].to_pybytes()[: compute.sum(compute.binary_length(rows)).as_py()]


def write_node(path: str, watts: np.ndarray, rate_hz: int, rng: np.random.Generator) -> str:
    """In nvidia-smi's layout, with polls that are up to a tenth late."""
    with Path(path).open("wb") as stream:
        stream.write(b"timestamp, index, power.draw [W]\n")
        for first in range(0, len(watts), ROWS_AT_ONCE):
            count, gpus = (part := watts[first : first + ROWS_AT_ONCE]).shape
            polls_ms = (1000 * np.arange(first, first + count) + rng.integers(100, size=count)) // rate_hz
            stamps = pa.array(np.datetime64("2026-03-01", "ms") + (polls_ms[:, None] + 3 * np.arange(gpus)).ravel())
            dates = compute.replace_substring(stamps.cast("string"), "-", "/")
            readings = pa.array(part.ravel()).cast(pa.decimal128(8, 2), safe=False)
            stream.write(joined(dates, ", ", pa.array(np.tile(np.arange(gpus), count)), ", ", readings, " W\n"))
    return path


def job(number: int, count: int, rate_hz: int, rng: np.random.Generator) -> np.ndarray:
    """Watts with a level, a rhythm and a noise of their own. Job 0 is steady, and job -1 is idle."""
    if number <= 0:
        return rng.normal(*((62, 0.3) if number else (300, 5)), count)
    level, period_s, depth, noise = np.random.default_rng(number).uniform((150, 3, 0, 3), (650, 20, 0.1, 9))
    return level * (1 + depth * np.sin(2 * np.pi * np.arange(count) / rate_hz / period_s)) + rng.normal(0, noise, count)


@cache
def node(size: int, seconds: int, rate_hz: int = 1, is_varied: bool = False) -> str:
    """Steady work, in which two GPUs do something else for a while. Or else each GPU changes its job about every hour,
    and is idle for one in ten, and one in twenty was never enrolled."""
    rng, count = np.random.default_rng(size), size * seconds * rate_hz
    watts = np.column_stack([job(0, count, rate_hz, rng) for _ in range(GPUS)])
    watts[count // 3 : count // 3 + count // 50, 2:4] += 250
    for own in watts.T if is_varied else ():
        for part in np.split(own, np.sort(rng.integers(count, size=size * seconds // 3600))):
            number = rng.choice([-1, 1000, rng.integers(JOBS)], p=[0.1, 0.05, 0.85])
            part[:] = job(number, len(part), rate_hz, rng)
    return write_node(f"node-{size}-{seconds}-{rate_hz}-{is_varied}.csv", watts, rate_hz, rng)


@cache
def plain_node(days: int) -> str:
    """Steady work, as bare numbers with Unix times."""
    polls, path = np.arange(days * DAY_S), f"node-plain-{days}.csv"
    watts = job(0, GPUS * len(polls), 1, np.random.default_rng(days)).round(2)
    columns = {"time": 1_772_323_200 + polls.repeat(GPUS), "gpu": np.tile(np.arange(GPUS), len(polls)), "watts": watts}
    csv.write_csv(pa.table(columns), path)
    return path


@cache
def workloads(count: int, rate_hz: int = 1, runs: int = 2) -> str:
    """A manifest of some runs of each job, of about 30 windows each."""
    rng, rows, name = np.random.default_rng(count), ["path,workload"], f"jobs-{count}-{rate_hz}-{runs}"
    for number, run in np.ndindex(count, runs):
        watts = job(number, 600 if rate_hz == 1 else 1500, rate_hz, rng)
        rows.append(f"{write_node(f'{name}-{number}-{run}.csv', watts[:, None], rate_hz, rng)},job{number}")
    Path(f"{name}.csv").write_text("\n".join(rows) + "\n")
    return f"{name}.csv"


@cache
def reference(rate_hz: int = 1, is_varied: bool = False) -> str:
    idle = powersig.trace_from_array(job(-1, 1000, rate_hz, np.random.default_rng(0)), rate_hz=rate_hz, unit="W")
    known = [workloads(JOBS, rate_hz, 4), idle] if is_varied else workloads(1, rate_hz, 18)
    powersig.enroll(known, declared="inference,idle", out=(out := f"reference-{rate_hz}-{is_varied}.json"), jobs=1)
    return out


@cache
def waveform_csv(size: int, layout: str) -> str:
    """As an oscilloscope exports it: plain, with comments or with decimal commas."""
    numbers, path = np.arange(300_000 * size), Path(f"{layout}-{size}.csv")
    times_s = pa.array(numbers / 1e6).cast(pa.decimal128(9, 6), safe=False)
    values = pa.array(np.random.default_rng(size).normal(size=len(numbers))).cast(pa.decimal128(9, 5), safe=False)
    ends = pa.array(["\n", "\n# a remark\n"]).take((numbers % 300 == 299) * int(layout == "comments"))
    text = b"time_s,current_a\n" + joined(times_s, ",", values, ends)
    path.write_bytes(text.translate(bytes.maketrans(b",.", b";,")) if layout == "commas" else text)
    return str(path)


@cache
def paper_trace(size: int) -> str:
    """Of 5 s, or the same ten times over."""
    path = Path(f"paper-{size}.npy")
    if size == 1:
        write_trace(path, seconds=5)
    else:
        first = np.load(paper_trace(1))
        np.lib.format.open_memmap(path, "w+", first.dtype, (size * 5 * RATE_HZ,)).reshape(size, -1)[:] = first
    return str(path)


@cache
def probe(size: int, workload: str = "prefill", seed: int = 0) -> str:
    return str(powersig.simulate(workload, seconds=10 * size, seed=seed, out=f"{workload}-{size}-{seed}.npy").path)


@cache
def probe_reference() -> str:
    known = [probe(1, seed=seed) for seed in (1, 2, 3)]
    powersig.enroll(known, declared="inference", accept_training_like=True, out="probe.json", jobs=1)
    return "probe.json"


@cache
def table(size: int) -> str:
    """One measured row of each H200 workload, copied with a little noise."""
    rows = pd.concat([pd.read_csv(EMBEDDED_TABLES[0])[::3]] * size)
    features = rows.columns[rows.columns.str.match("env_|wav_")]
    rows[features] *= np.random.default_rng(0).lognormal(0, 0.02, rows[features].shape)
    rows.assign(capture=np.arange(len(rows))).to_csv(path := f"table-{size}.csv", index=False)
    return path


@cache
def corpus(size: int) -> str:
    kinds, families = ["prefill", "full", "sort", "cumsum"], ["phi4", "yi9b"]
    powersig.simulate_corpus(
        f"corpus-{size}", workloads=kinds, families=families, captures=size, rate_hz=50_000, jobs=1
    )
    return f"corpus-{size}"


@cache
def nodes(size: int) -> list[str]:
    rng = np.random.default_rng(0)
    return [write_node(f"fleet-{size}-{n}.csv", rng.normal(300, 5, (3600, GPUS)), 1, rng) for n in range(2 * size)]


@cache
def key() -> str:
    return powersig.keygen("auditor.key").private_key


@cache
def signed_report(size: int) -> str:
    given = {"declared": "inference", "reference": reference(), "key": key(), "jobs": 1}
    powersig.verify(node(size, DAY_S // 10), report=f"signed-{size}", **given)
    return f"signed-{size}"


@cache
def monitor_log(size: int) -> str:
    powersig.monitor(node(size, 3600), declared="inference", reference=reference(), log=f"{size}.log", follow=False)
    return f"{size}.log"


def fresh(name: str) -> str:
    """A name for an output, with nothing there that a command could take up again."""
    shutil.rmtree(name, ignore_errors=True)
    Path(name).unlink(missing_ok=True)
    return name
