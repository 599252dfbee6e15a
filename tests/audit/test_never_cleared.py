"""No recording that is cut, or has a hole, is ever cleared: in any format, by any route."""

import gzip
import json
import struct
from dataclasses import replace
from functools import partial

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import soundfile
from nptdms import ChannelObject, TdmsWriter

import powersig
from powersig import InputError, ReadOptions
from powersig.formats import write_trace
from powersig.formats.binary import binary_formats
from powersig.formats.binary.psrec import RecordingWriter
from powersig.trace import Block

SECONDS = 600
TIMES_S = np.arange(SECONDS, dtype=float)
HOLE = (TIMES_S >= 400) & (TIMES_S < 500)
WRITTEN = [".npz", ".npy", ".wav", ".csv", ".csv.gz"]


def serving(seed):
    return np.random.default_rng(seed).normal(300, 8, SECONDS).round()


def metered(watts, name="made"):
    return powersig.trace_from_array(watts, rate_hz=1, unit="W", source=name)


def text(times_s, watts):
    return "time_s,power_w\n" + "".join(f"{time_s:g},{each:.1f}\n" for time_s, each in zip(times_s, watts, strict=True))


def hdf5(path, times_s, watts):
    with h5py.File(path, "w") as file:
        file.attrs["rate_hz"] = 1
        dataset = file.create_dataset("power_w", (SECONDS,), float, chunks=(100,), fillvalue=300)
        dataset[times_s.astype(int)] = watts


def tdms(path, times_s, watts):
    with TdmsWriter(path) as writer:
        for first in range(0, len(watts), 100):
            start = np.datetime64("2026-03-01", "us") + int(times_s[first] * 1e6)
            stated = {"wf_increment": 1.0, "wf_samples": 100, "wf_start_time": start}
            writer.write_segment([ChannelObject("run", "power_w", watts[first : first + 100], stated)])


def lecroy(path, _, watts):
    head = bytearray(b"WAVEDESC".ljust(346, b"\0"))
    struct.pack_into("<2H7I", head, 32, 1, 1, 346, 0, 0, 0, 0, 0, 2 * len(watts))
    for kind, offset, value in (("<I", 116, len(watts)), ("<f", 156, 1), ("<f", 176, 1), ("c", 196, b"W")):
        struct.pack_into(kind, head, offset, value)
    path.write_bytes(head + watts.astype("<i2").tobytes())


def psrec(path, times_s, watts):
    writer = RecordingWriter(path, metered(watts))
    for first in range(0, len(watts), 100):
        writer.append(Block(watts[first : first + 100], times_s[first]))
    writer.close({"samples": SECONDS})


def sidecapture(path, _, watts):
    record = path.parents[3] / "records" / path.parent.name / f"{path.stem}.json"
    record.parent.mkdir(parents=True)
    record.write_text(json.dumps({"channels": {"power": {"sample_rate_hz": 1, "unit": "W", "shape": [SECONDS]}}}))
    np.save(path, watts)


def own(path, times_s, watts):
    runs = np.split(np.arange(len(watts)), np.flatnonzero(np.diff(times_s) > 1) + 1)
    blocks = [Block(watts[run], times_s[run[0]], segment) for segment, run in enumerate(runs)]
    write_trace(replace(metered(watts), read=lambda _: blocks), path)


def mat(path, times_s, watts, **options):
    scipy.io.savemat(path, {"power_w": watts, "time_s": times_s}, **options)


# Each file's maker, and whether its format can tell that rows were missing when it was written.
FORMATS = {
    "a.csv": (lambda path, *rows: path.write_text(text(*rows)), True),
    "utf-16.csv": (lambda path, *rows: path.write_text(text(*rows), "utf-16"), True),
    "a.csv.gz": (lambda path, *rows: path.write_bytes(gzip.compress(text(*rows).encode())), True),
    "a.npy": (lambda path, _, watts: np.save(path, watts), False),
    "timed.npy": (lambda path, *rows: np.save(path, np.rec.fromarrays(rows, names="time_s,power_w")), True),
    "a.npz": (lambda path, times_s, watts: np.savez(path, time_s=times_s, power_w=watts), True),
    "4.mat": (partial(mat, format="4"), True),
    "5.mat": (mat, True),
    "7.mat": (partial(mat, do_compression=True), True),
    "a.wav": (lambda path, _, watts: soundfile.write(path, watts, 1, "FLOAT"), False),
    "a.rf64": (lambda path, _, watts: soundfile.write(path, watts, 1, "FLOAT"), False),
    "a.parquet": (lambda path, *rows: pq.write_table(pa.table(rows, ["time_s", "power_w"]), path), True),
    "a.h5": (hdf5, True),
    "a.tdms": (tdms, True),
    "a.trc": (lecroy, False),
    "a.psrec": (psrec, True),
    "channels/power/shard_000000/capture_000000000.npy": (sidecapture, True),
    "a.raw": (lambda path, _, watts: watts.astype("<f4").tofile(path), False),
    **{f"own{suffix}": (own, True) for suffix in WRITTEN},
}


def rewrite(change):
    def spoil(path, make):
        make(path, TIMES_S, serving(0))
        path.write_bytes(change(path.read_bytes()))

    return spoil


# The odd numbers put each cut inside a sample or a line. What is left is long enough for a verdict.
DAMAGE = {
    "whole": rewrite(lambda content: content),
    "cut": rewrite(lambda content: content[: len(content) * 3 // 4 // 8 * 8 + 3]),
    "bytes lost": rewrite(lambda content: content[: len(content) // 2] + content[len(content) // 2 + 401 :]),
    "rows lost": lambda path, make: make(path, TIMES_S[~HOLE], serving(0)[~HOLE]),
    "invalid": lambda path, make: make(path, TIMES_S, np.where(HOLE, np.nan, serving(0))),
}
CASES = [
    (name, damage)
    for name, (_, shows_lost_rows) in FORMATS.items()
    for damage in DAMAGE
    # Invalid samples are the same in any container, so one of each kind is enough.
    if {"rows lost": shows_lost_rows, "invalid": name in ("a.csv", "a.wav", "a.parquet", "a.psrec")}.get(damage, True)
]


@pytest.fixture(scope="module")
def site():
    traces = [metered(serving(seed), f"serving{seed}") for seed in range(1, 7)]
    return {"reference": powersig.enroll(traces, declared="inference", jobs=1).reference, "declared": "inference"}


def options_for(name):
    return ReadOptions(rate_hz=1, sensor="meter", dtype="float32" if name == "a.raw" else None)


def verdicts(path, options, site):
    """The answer by each route. A file may be refused, but a copy that was written has to be readable."""

    def unless_refused(route):
        try:
            return route()
        except InputError:
            return "refused"

    found = {
        "verify": unless_refused(lambda: powersig.verify(path, options=options, jobs=1, **site).verdict),
        "monitor": unless_refused(lambda: powersig.monitor(path, options=options, follow=False, **site).verdict),
    }
    for suffix in WRITTEN:
        copy = path.with_name(f"copy{suffix}")
        # `convert` writes no WAV that is too slow to hear, so that one is made by the call that it would use.
        write = partial(powersig.convert, path, copy, options=options)
        if suffix == ".wav":
            write = lambda copy=copy: write_trace(powersig.open_trace(path, options), copy)  # noqa: E731
        is_refused = unless_refused(write) == "refused"
        found[suffix] = "refused" if is_refused else powersig.verify(copy, jobs=1, **site).verdict
    return found


@pytest.mark.parametrize(("name", "damage"), CASES)
def test_only_a_whole_recording_is_consistent(tmp_path, site, name, damage):
    (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    DAMAGE[damage](path, FORMATS[name][0])
    found = verdicts(path, options_for(name), site)
    assert {route for route, verdict in found.items() if (verdict == "consistent") != (damage == "whole")} == set()


def test_every_format_is_in_the_table(tmp_path):
    found = set()
    for number, (name, (make, _)) in enumerate(FORMATS.items()):
        (path := tmp_path / str(number) / name).parent.mkdir(parents=True)
        make(path, TIMES_S, serving(0))
        found.add(powersig.open_trace(path, options_for(name)).format)
    assert found == {*binary_formats(), "text", "raw", "sidecapture"}


@pytest.mark.parametrize("name", ["a.csv", "a.raw", "a.tdms"])
@pytest.mark.parametrize(("seconds", "verdict"), [(SECONDS, "consistent"), (500, "inconclusive")])
def test_a_declared_period_catches_a_cut_that_leaves_a_valid_file(tmp_path, site, name, seconds, verdict):
    FORMATS[name][0](path := tmp_path / name, TIMES_S[:seconds], serving(0)[:seconds])
    (declared := tmp_path / "declared.toml").write_text(
        'labels = ["inference"]\nstart = 2026-03-01T00:00:00Z\nend = 2026-03-01T00:10:00Z\n'
        "recording_start = 2026-03-01T00:00:00Z\n"
    )
    assert not powersig.open_trace(path, options_for(name)).notes
    assert set(verdicts(path, options_for(name), site | {"declared": declared}).values()) == {verdict}
