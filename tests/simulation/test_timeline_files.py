"""Timelines as PyTorch's profiler and Nsight Systems write them, with the faults that people report."""

import gzip
import json
import shlex
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from powersig import InputError
from powersig.simulation.kernels import Kind
from powersig.simulation.timelines import files
from powersig.simulation.timelines.files import read_events, write_events
from powersig.simulation.timelines.replay import kind_of
from tests.signals import read_rows

KERNELS = [(5e12 + 1000 * n, 800, ("gemm<a, b>", "elementwise")[n % 2], 0, 7) for n in range(20)]
NSYS = "Start (ns),Duration (ns),CorrId,Device,Ctx,Strm,Name"


def profile(path, kernels):
    spans = [
        {"ph": "X", "cat": "kernel", "name": name, "ts": ts, "dur": dur, "args": {"device": gpu, "stream": stream}}
        for ts, dur, name, gpu, stream in kernels
    ]
    path.write_text(json.dumps({"traceEvents": spans}))
    return path


def report(path, kernels, header=NSYS, per_us=1000):
    def cell(time_us):
        return "" if time_us is None else time_us * per_us

    rows = [f'{cell(ts)},{cell(dur)},1,H200 ({gpu}),1,{stream},"{name}"\n' for ts, dur, name, gpu, stream in kernels]
    path.write_text(
        f"Processing [r.sqlite] with [/opt/nsys/cuda_gpu_trace.py]...\n{header}\n{''.join(rows)}\n", "utf-8"
    )
    return path


def database(path, kernels, *statements):
    times = "start INTEGER, end INTEGER, deviceId INTEGER, contextId INTEGER, streamId INTEGER"
    with closing(sqlite3.connect(path)) as made, made:
        made.execute("CREATE TABLE StringIds (id INTEGER PRIMARY KEY, value TEXT NOT NULL)")
        made.execute(f"CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL ({times}, demangledName INTEGER, shortName INTEGER)")
        for number, (ts, dur, name, gpu, stream) in enumerate(kernels):
            start, end = (None, None) if None in (ts, dur) else (int(ts * 1000), int((ts + dur) * 1000))
            made.execute("INSERT INTO StringIds VALUES (?, ?)", (number, name))
            row = (start, end, gpu, stream, number)
            made.execute("INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL VALUES (?, ?, ?, 1, ?, ?, -1)", row)
        for statement in statements:
            made.execute(statement.format(times=times))
    return path


every_format = pytest.mark.parametrize("write", [profile, report, database])


def assert_clean(events):
    assert events.names == tuple(each[2] for each in KERNELS)
    np.testing.assert_allclose(events.end_s, np.arange(20) * 1e-3 + 8e-4, atol=1e-8)


@pytest.mark.parametrize(
    ("file", "span_s", "warning"),
    [
        ("kernel_overrun_a.json", 0.0393, "outlast"),
        ("zero_stamps_a.json", 0.0198, "20 of its 40"),
        ("backslash_a.json", 0.0198, "looped"),
        ("nsys_trace_a.csv", 0.0198, "looped"),
    ],
)
def test_a_sites_timelines_have_their_right_outcomes(run, data, tmp_path, file, span_s, warning):
    (row,) = (each for each in read_rows(data / "site-logs/expected.csv") if each["file"] == file)
    command, *options = shlex.split(row["options"])
    done = run(command, data / "site-logs" / file, *options, "--out", tmp_path / "t.npy")
    assert (done.code, f"spans {span_s} s" in done.err, warning in done.err) == (0, True, True)


@every_format
def test_every_format_gives_the_same_events_in_any_order(tmp_path, write):
    events = read_events(write(tmp_path / "t ?#%", KERNELS[::-1]))
    assert_clean(events)
    assert events.warnings == ()


@every_format
@pytest.mark.parametrize("times", [(0, 0), (0, 800), (0, 5e12), (None, 800), (5e12 + 10, None), (5e12 + 10, -1)])
def test_kernels_without_times_are_left_out_and_counted(tmp_path, write, times):
    events = read_events(write(tmp_path / "t", [*KERNELS, *[(*times, "lost", 0, 7)] * 3]))
    assert_clean(events)
    assert "3 of its 23" in events.warnings[0]


@every_format
def test_a_timeline_of_nothing_but_such_kernels_is_refused(tmp_path, write):
    with pytest.raises(InputError, match="no start"):
        read_events(write(tmp_path / "t", [(0, 0, "lost", 0, 7)] * 2))


@every_format
@pytest.mark.parametrize("place", [0, 6, 18])
def test_a_kernel_that_overruns_its_stream_is_cut_and_makes_no_gpu_the_busiest(tmp_path, write, place):
    kernels = [*KERNELS, (5e12, 9e6, "other", 1, 7), (5e12 + 50, 10, "other", 1, 7)]
    kernels[place] = (kernels[place][0], 1.5e6, *kernels[place][2:])
    events = read_events(write(tmp_path / "t", kernels))
    assert (events.end_s.max(), events.end_s[place]) == pytest.approx((0.0198, (place + 1) * 1e-3))
    assert ("2 GPUs" in events.warnings[0], "claims 1.5 s" in events.warnings[1]) == (True, True)


@every_format
def test_a_long_kernel_on_a_stream_of_its_own_and_an_early_start_are_real(tmp_path, write):
    events = read_events(write(tmp_path / "t", [*KERNELS, (5e12, 30_000, "nccl", 0, 9), (5e12 + 300, 600, "b", 0, 7)]))
    assert (events.end_s[:3], events.warnings) == (pytest.approx([8e-4, 0.03, 9e-4]), ())


@pytest.mark.parametrize(
    ("header", "per_us"),
    [
        ("Start(sec),Duration(sec),CorrId,Device,Ctx,Strm,Name", 1e-6),
        ("Start (\u03bcs),Duration (\u03bcs),CorrId,Device,Ctx,Strm,Name", 1),
        ("Kernel Start (ms),Kernel Dur (ms),TID,DevId,PID,GridXYZ,Kernel Name", 1e-3),
    ],
)
def test_a_report_is_read_in_the_unit_of_its_header(tmp_path, header, per_us):
    assert_clean(read_events(report(tmp_path / "t.csv", KERNELS, header, per_us)))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "Time (%),Total Time (ns),Instances,Name\n100,800,1,gemm\n", "summary"),
        ("t.csv", "Start (ns),Duration (ns),Name,Result,CorrID,Pid,Tid\n1,80,cudaMalloc,0,1,2,2\n", "host"),
        ("t.csv", "Start,Duration,Name\n1,800,gemm\n", "unit"),
        ("t.csv", "Start (ns),Duration (ns),Strm\n1,800,7\n", "column.*name"),
        ("t.nsys-rep", "NVIDIA Tegra Profiler Report", "nsys export --type sqlite t.nsys-rep"),
        ("t.sqlite", "SQLite format 3\0" + "x" * 500, "SQLite"),
    ],
)
def test_nsights_other_files_are_named_for_what_they_are(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        read_events(tmp_path / name)


def test_a_database_gives_its_copies_and_says_that_graphs_hide_their_kernels(tmp_path):
    tables = {
        "MEMCPY": "1000, 2000, 0, 1, 7, 1",
        "MEMSET": "3000, 4000, 0, 1, 7, 0",
        "GRAPH_TRACE": "5000, 9000, 0, 1, 7, 0",
    }
    statements = [
        statement
        for kind, row in tables.items()
        for statement in (
            f"CREATE TABLE CUPTI_ACTIVITY_KIND_{kind} ({{times}}, copyKind INTEGER)",
            f"INSERT INTO CUPTI_ACTIVITY_KIND_{kind} VALUES ({row})",
        )
    ]
    events = read_events(database(tmp_path / "t.sqlite", [], *statements))
    assert list(map(kind_of, events.names)) == [Kind.TRANSFER, Kind.MEMORY, Kind.ARITHMETIC]
    assert "--cuda-graph-trace=node" in events.warnings[0]


def test_a_database_past_the_limit_is_refused_and_no_view_in_it_is_run(tmp_path, monkeypatch):
    counting = "WITH RECURSIVE n(x) AS (SELECT 1 UNION SELECT x + 1 FROM n) SELECT x FROM n"
    endless = f"CREATE VIEW CUPTI_ACTIVITY_KIND_MEMSET AS {counting}"
    path = database(tmp_path / "t.sqlite", KERNELS, endless)
    assert_clean(read_events(path))
    monkeypatch.setattr(files, "MAX_ROWS", 19)
    with pytest.raises(InputError, match="19 rows"):
        read_events(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_profile_from_windows_is_read_in_any_encoding_and_on_one_long_line(tmp_path, encoding):
    text = profile(tmp_path / "t", KERNELS).read_text()
    paths = r'{"traceName": "C:\users\Jörg\new\t.json", "fine": "a\\\"b\u00e9",' + f'"padding": "{"x" * 1000}",' * 5000
    (tmp_path / "t.gz").write_bytes(gzip.compress((paths + text[1:]).encode(encoding), 1))
    assert_clean(read_events(tmp_path / "t.gz"))


def test_the_compact_table_keeps_a_profiles_times_and_steps(data, tmp_path):
    raw = read_events(data / "timelines/kineto/a100-training.json.gz")
    write_events(tmp_path / "t.csv.gz", raw)
    kept, (first, *_, stop) = read_events(tmp_path / "t.csv.gz"), raw.marked_steps
    assert (kept.names, kept.marked_steps) == (raw.names[first:stop], tuple(n - first for n in raw.marked_steps))
    np.testing.assert_allclose(kept.end_s, raw.end_s[first:stop] - raw.start_s[first], atol=2e-9)
