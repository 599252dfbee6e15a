"""Logs of several GPUs, their dates and their notes, alike from a finished file and from one that is followed."""

import gzip
import os
import threading
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from powersig.errors import InputError
from powersig.formats import open_trace, opening, write_trace
from powersig.formats.opening import follow_devices
from powersig.formats.text import rows
from powersig.trace import Block, Note, ReadOptions, trace_from_array
from tests.formats.helpers import drain
from tests.formats.test_telemetry import SEVERAL, START, log, watts

SMI = log(*SEVERAL["index"], gpus=3)
AT = [START + timedelta(seconds=n) for n in range(40)]
POWER = 'DCGM_FI_DEV_POWER_USAGE{{Hostname=""{host}"", gpu=""{gpu}"", instance=""10.0.0.1:9400""{more}}}'


def kinds(trace):
    return [note.kind for note in trace.notes]


def series(gpu, host="a", more="", metric="POWER_USAGE"):
    return '"' + POWER.format(host=host, gpu=gpu, more=more).replace("POWER_USAGE", metric) + '"'


def wide(columns):
    lines = [["Time", *(name for name, _ in columns)]]
    lines += [[f"{at:%Y-%m-%d %H:%M:%S}", *(cells[n] for _, cells in columns)] for n, at in enumerate(AT)]
    return "".join(",".join(map(str, cells)) + "\n" for cells in lines)


def one_after_another(columns, header="Series,Time,Value"):
    lines = [f"{name},{at.isoformat()},{x}\n" for name, cells in columns for at, x in zip(AT, cells, strict=True) if x]
    return header + "\n" + "".join(lines)


PLAIN = [(series(1), watts(1)), (series(0, metric="GPU_TEMP"), [60] * 40), (series(0), watts(0))]
SLICES = [(series(gpu, more=f', GPU_I_ID=""{part}""'), watts(gpu)) for gpu in (0, 1) for part in (3, 4)]
PODS = [
    (series(0, more=', pod=""x""'), watts(0)[:20] + [""] * 20),
    (series(0, more=', pod=""y""'), [""] * 20 + watts(0)[20:]),
    (series(1), watts(1)),
]
LEGENDS = [("GPU 1", watts(1)), ("GPU 0", watts(0))]
ROCM = "GPU[{gpu}]\t\t: Temperature (Sensor edge) (C): 45.0\nGPU[{gpu}]\t\t: Average Graphics Package Power (W): {w}"
TWO_GPUS = {
    **{name: log(*form, gpus=2) for name, form in SEVERAL.items()},
    **{
        f"{name}, {shape.__name__}": shape(columns)
        for name, columns in {"labels": PLAIN, "slices": SLICES, "pods": PODS, "legends": LEGENDS}.items()
        for shape in (wide, one_after_another)
    },
    "W&B": wide(
        [(f"r - system/gpu.{n}.power{end}", watts(n)) for n in (1, 0) for end in ("Percent", "Watts", "Watts__MAX")]
    ),
    "a total": wide([("total_power_w", watts(5)), ("gpu0_power_w", watts(0)), ("gpu1_power_w", watts(1))]),
    "rows of slices": log("ts,gpu,GPU_I_ID,power_w", "{unix},{gpu},3,{w}\n{unix},{gpu},4,{w}", gpus=2),
    "unnamed slices": log("ts,gpu,power_w", "{unix},{gpu},{w}\n{unix},{gpu},{w}", gpus=2),
    "a metric column": log("ts,metric,gpu,value", "{unix},temp,{gpu},60\n{unix},power_w,{gpu},{w}", gpus=2),
    "rocm-smi": log("=== ROCm System Management Interface ===", ROCM, gpus=2),
    "rocm-smi, stamped": log("", "{at:%Y-%m-%d %H:%M:%S} GPU[{gpu}] : Socket Power (W): {w}", gpus=2),
    "rocm-smi as CSV": log("", "device,Current Socket Graphics Package Power (W)\ncard{gpu},{w}\n", gpus=2),
}


@pytest.mark.parametrize("space", ["\u00a0", "\u202f"])
@pytest.mark.parametrize("lines", [slice(None), slice(22, 23), slice(20, 21)])
def test_no_break_spaces_in_a_log_are_spaces(node, space, lines):
    rows = "".join(f"GPU[{gpu}]\t\t: Average Graphics Package Power (W): 30{gpu}.0\n" for gpu in (0, 1))
    text = "".join(f"Sun Mar  1 10:00:{n:02} AM UTC 2026\n=== Power ===\n{rows}" for n in range(20)).split("\n")
    text[lines] = [line.replace(" ", space) for line in text[lines]]
    found = [(list(drain(trace).samples), trace.rate_hz, trace.warnings) for trace in node("\n".join(text))]
    assert found == [([300] * 20, 1, ()), ([301] * 20, 1, ())]


@pytest.mark.parametrize("name", TWO_GPUS)
def test_every_gpu_is_read_in_order_and_the_rest_are_named(node, name):
    traces = node(TWO_GPUS[name], rate_hz=1)
    assert [(trace.device, list(drain(trace).samples), trace.notes) for trace in traces] == [
        (f"GPU {gpu}", watts(gpu), ()) for gpu in (0, 1)
    ]
    assert traces[0].unit == "W" or "legends" in name
    (second,) = node(TWO_GPUS[name], rate_hz=1, channel="GPU 1")
    assert (second.device, list(drain(second).samples)) == ("GPU 1", watts(1))
    assert [(note.kind, note.devices) for note in second.notes] == [("left-out", ("GPU 0",))]
    first = open_trace(second.source, ReadOptions(rate_hz=1))
    assert [(note.kind, note.devices) for note in first.notes] == [("left-out", ("GPU 1",))]


@pytest.mark.parametrize(
    ("content", "devices"),
    [
        (log("ts,index,power_w", "{unix},3,{w}"), ["GPU 3"]),
        (log("ts,power_w", "{unix},{w}"), [""]),
        (log("ts,host,power_w", "{unix},n{gpu},{w}", gpus=2), ["n0", "n1"]),
        (log("ts,host,gpu,power_w", "{unix},n10,0,{w}\n{unix},n2,0,{w}"), ["n2 GPU 0", "n10 GPU 0"]),
        (wide([(series(0, "b"), watts(0)), (series(0, "a"), watts(1))]), ["a GPU 0", "b GPU 0"]),
        (wide([("PSU A (W)", watts(0)), ("PSU B (W)", watts(1))]), ["PSU A (W)", "PSU B (W)"]),
        (wide([("GPU 0", watts(0)), ("GPU 0", watts(1))]), ["GPU 0 (1)", "GPU 0 (2)"]),
        (log(*SEVERAL["index"], gpus=12, count=3), [f"GPU {gpu}" for gpu in range(12)]),
    ],
    ids=range(8),
)
def test_devices_are_named(node, content, devices):
    assert [trace.device for trace in node(content)] == devices


@pytest.mark.parametrize("blank", ["", "[N/A]", "oops"])
def test_a_gpu_with_no_readings_spoils_no_other(node, blank):
    in_rows = log("ts,gpu,power_w", f"{{unix}},0,{blank}\n{{unix}},1,{{w}}\n{{unix}},2,{blank}")
    in_columns = wide([(f"gpu{gpu}_w", watts(0) if gpu == 1 else [blank] * 40) for gpu in range(3)])
    for content in (in_rows, in_columns) if blank != "oops" else ():
        traces = node(content)
        assert [int(np.isnan(drain(trace).samples).sum()) for trace in traces] == [40, 0, 40]
        assert open_trace(traces[0].source).device == "GPU 1"
    mostly = log("ts,gpu,power_w", "{unix},{gpu},{w}", gpus=2, count=300).replace(",1,3", f",1,{blank}x")
    assert list(drain(node(mostly)[0]).samples) == watts(0, 300)


def test_a_late_gpu_has_its_own_offset_and_date(node):
    late = node(SMI + "2024/03/01 00:00:29.500, 7, NVIDIA H100, 5.00 W\n")[-1]
    assert (late.device, late.offset_s, late.started) == ("GPU 7", 39.5, "2024-03-01T00:00:29.500000")
    assert late.rate_hz == pytest.approx(1)


def stamped(stamps, header="time,power_w"):
    return header + "\n" + "".join(f"{stamp},{100 + n % 7}\n" for n, stamp in enumerate(stamps))


@pytest.mark.parametrize(
    ("form", "zone", "started"),
    [
        ("%Y/%m/%d %H:%M:%S", None, "2026-03-04T09:20:00"),
        ("%Y/%m/%d %H:%M:%S", "Europe/Berlin", "2026-03-04T08:20:00+00:00"),
        ("%Y-%m-%dT%H:%M:%S-05:00", "Europe/Berlin", "2026-03-04T14:20:00+00:00"),
        ("%a %b %d %H:%M:%S UTC %Y", None, "2026-03-04T09:20:00+00:00"),
        ("%a %b %d %H:%M:%S CET %Y", None, "2026-03-04T08:20:00+00:00"),
        ("%d.%m.%Y %H:%M:%S", None, "2026-03-04T09:20:00"),
        ("17/%m/%Y %H:%M:%S", None, "2026-03-17T09:20:00"),
        ("17726160%S000", "Asia/Tokyo", "2026-03-04T09:20:00+00:00"),
        ("%d/%m/%Y %H:%M:%S", "UTC", None),
        ("%b %d %H:%M:%S", "UTC", None),
        ("%H:%M:%S", "UTC", None),
    ],
)
def test_a_log_is_dated_only_where_it_tells(node, form, zone, started):
    (trace,) = node(stamped(f"{datetime(2026, 3, 4, 9, 20, n):{form}}" for n in range(9)), timezone=zone)
    assert (trace.started, trace.rate_hz) == (started, 1)
    assert any("month first" in warning for warning in trace.warnings) == form.startswith("%d/")


def test_a_header_can_date_the_samples(node):
    assert node("# Start time: 2026-03-04 09:20:00Z\n" + stamped(range(9)))[0].started == "2026-03-04T09:20:00+00:00"


@pytest.mark.parametrize("first", [datetime(2025, 2, 28), datetime(2024, 2, 28), datetime(2025, 12, 31)])
@pytest.mark.parametrize("form", ["%b %d %H:%M:%S", "%m/%d %H:%M:%S"])
def test_stamps_with_no_year_run_on(node, first, form):
    (trace,) = node(stamped(f"{first + timedelta(hours=n):{form}}" for n in range(60)))
    np.testing.assert_allclose(drain(trace).times_s, np.arange(60) * 3600)


def local(first, count=1500, step_s=10):
    moments = (first + timedelta(seconds=n * step_s) for n in range(count))
    return stamped(f"{at.astimezone(ZoneInfo('Europe/Berlin')):%Y/%m/%d %H:%M:%S}" for at in moments)


@pytest.mark.parametrize("bulk_bytes", [1, 10**9])
@pytest.mark.parametrize("day", [(3, 28), (10, 24)])
def test_daylight_saving_is_no_gap_and_no_overlap(node, monkeypatch, day, bulk_bytes):
    monkeypatch.setattr(rows, "BULK_BYTES", bulk_bytes)
    first = datetime(2026, *day, 23, tzinfo=UTC)
    (trace,) = node(local(first), timezone="Europe/Berlin")
    assert (trace.started, trace.warnings) == (first.isoformat(), ())
    np.testing.assert_allclose(drain(trace).times_s, np.arange(1500) * 10)


STEPPED = stamped(f"{at - timedelta(seconds=7 * (n >= 30)):%Y-%m-%d %H:%M:%S}" for n, at in enumerate(AT))


def test_a_clock_that_is_set_back_is_noted_and_time_goes_on(node):
    for content, at_s in ((STEPPED, 30), (local(datetime(2026, 10, 24, 23, tzinfo=UTC)), 7200)):
        (trace,) = node(content)
        assert [(note.kind, note.start_s) for note in trace.notes] == [("clock-stepped", at_s)]
        assert np.ptp(np.diff(drain(trace).times_s)) < 1e-6


@pytest.mark.parametrize("moments", [AT[::-1], AT * 2, AT + [at - timedelta(days=1) for at in AT]], ids=range(3))
def test_other_disorder_is_refused(node, moments):
    with pytest.raises(InputError, match="backwards"):
        node(stamped(at.isoformat() for at in moments))


BARE = log("", "{w} W")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (SMI[:-1], []),
        (SMI[:-4], ["cut-short"]),
        (SMI[:-30], ["cut-short"]),
        (log("ts,power_w,limit", "{unix},{w},700.00 W")[:-5], ["cut-short"]),
        (gzip.compress(SMI.encode())[:-9], ["cut-short"]),
        ("# samples: 41\n" + BARE, ["cut-short"]),
        (BARE + "Unable to determine the device handle\n" + BARE, ["lost-samples"]),
        (SMI.replace("\n2024/03/01 00:00:09.000", "\nUnable to go on\n2024/03/01 00:00:09.000"), []),
    ],
    ids=range(8),
)
def test_damage_is_noted_on_every_device(node, content, expected):
    assert all(sorted({*kinds(trace)}) == expected for trace in node(content, rate_hz=1))


@pytest.mark.parametrize("lost", [slice(-9, None), slice(20, 22)])
def test_rows_removed_from_a_written_file_show(tmp_path, node, lost):
    write_trace(trace_from_array(watts(0), rate_hz=1, unit="W"), tmp_path / "own.csv")
    lines = (tmp_path / "own.csv").read_text().splitlines(keepends=True)
    del lines[lost]
    assert kinds(node("".join(lines))[0]) == ["cut-short"]


@pytest.mark.parametrize("value", ["-3.5", "3.7e12", "2147483632", "140737488355328"])
def test_impossible_power_is_invalid(node, value):
    got = drain(node(log("ts,power_w", "{unix},{w}").replace(",120.0", f",{value}"))[0])
    assert list(np.flatnonzero(np.isnan(got.samples))) == [20] and got.warns("line 22")


def test_power_that_swings_about_zero_is_kept(node):
    assert drain(node("t,power_w\n" + "".join(f"{n},{(-1) ** n * n}\n" for n in range(40)))[0]).samples.min() == -39


FOLLOWED = {
    "GPUs": SMI,
    "UTF-16": SMI.replace("\n", "\r\n").encode("utf-16"),
    "a late GPU": SMI + "".join(f"2024/03/01 00:00:3{n}.000, 7, NVIDIA H100, 5{n}.00 W\n" for n in range(5)),
    "a gap and a cut": stamped(at.isoformat() for at in AT + [at + timedelta(hours=1) for at in AT])[:-9],
    "a stepped clock": STEPPED,
    "coarse stamps": stamped(f"{at:%Y-%m-%d %H:%M:%S}" for at in AT for _ in range(4)),
    "no times": "# rate: 1 Hz\n" + BARE + "Unknown Error\n" + BARE,
    "columns": wide(PLAIN),
    "series": one_after_another(PLAIN),
    "slices": TWO_GPUS["unnamed slices"],
}


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs a named pipe")
@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, {}) for name in FOLLOWED), ("GPUs", {"start_s": 4.5, "end_s": 35.5, "timezone": "Asia/Tokyo"})],
)
def test_a_pipe_gives_what_the_finished_file_does(node, tmp_path, monkeypatch, name, options):
    expected = node(FOLLOWED[name], **options)
    monkeypatch.setattr(opening, "PIECE_BYTES", 101)
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=pipe.write_bytes, args=[(tmp_path / "log.csv").read_bytes()])
    writer.start()
    items = list(follow_devices(str(pipe), ReadOptions(**options), threading.Event()))
    writer.join()
    assert {trace.device for trace, _ in items} == {trace.device for trace in expected}
    for whole in expected:
        (trace,) = {trace for trace, _ in items if trace.device == whole.device}
        blocks = [item for owner, item in items if owner is trace and isinstance(item, Block)]
        notes = [*trace.notes, *(item for owner, item in items if owner is trace and isinstance(item, Note))]
        got, want = drain(replace(trace, read=lambda _, blocks=blocks: blocks)), drain(whole)
        np.testing.assert_array_equal(got.samples, want.samples)
        np.testing.assert_allclose(got.times_s, want.times_s, atol=0.8 if name == "coarse stamps" else 1e-6)
        assert (got.segments, trace.started, trace.offset_s) == (want.segments, whole.started, whole.offset_s)
        assert notes == list(whole.notes)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs a named pipe")
def test_a_followed_gpu_that_was_polled_once_has_the_pace_of_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "PIECE_BYTES", 101)
    os.mkfifo(pipe := tmp_path / "pipe")
    content = SMI + "2024/03/01 00:00:29.500, 7, NVIDIA H100, 5.00 W\n"
    threading.Thread(target=pipe.write_text, args=[content], daemon=True).start()
    rates_hz = {trace.device: trace.rate_hz for trace, _ in follow_devices(str(pipe), ReadOptions(), threading.Event())}
    assert rates_hz["GPU 7"] == pytest.approx(1)


def test_a_stop_ends_a_growing_file_with_no_cut(tmp_path):
    (tmp_path / "log.csv").write_text(SMI + "2024/03/01 00:0")
    stop, items = threading.Event(), []
    for _, item in follow_devices(str(tmp_path / "log.csv"), ReadOptions(), stop):
        items.append(item)
        stop.set()
    assert sum(len(block.samples) for block in items) == 120
    assert list(follow_devices(str(tmp_path / "log.csv"), ReadOptions(), stop)) == []


@pytest.mark.parametrize("label", ["job", "instance", "pod"])
def test_series_of_one_index_that_differ_are_never_merged(node, label):
    names = [f'"DCGM_FI_DEV_POWER_USAGE{{Hostname=""x"",{label}=""{each}"",gpu=""0""}}"' for each in "ab"]
    text = (
        "\n".join([",".join(["Time", *names]), *(f"{1_750_000_000 + n},{100 + n},{500 + n}" for n in range(40))]) + "\n"
    )
    if label == "pod":
        with pytest.raises(InputError, match="different readings"):
            node(text)
    else:
        assert [each.samples()[0] for each in node(text)] == [100, 500]


@pytest.mark.parametrize("column", ["machine", "ip"])
def test_other_words_for_a_host(node, column):
    rows = (f"{1_750_000_000 + n},{host},0,{w + n}\n" for n in range(40) for host, w in (("a", 100), ("b", 500)))
    assert [each.samples()[0] for each in node(f"timestamp,{column},gpu,power_w\n" + "".join(rows))] == [100, 500]


@pytest.mark.parametrize("lost", [0, 100])
def test_a_piped_file_of_powersigs_own_is_cut_short_only_if_it_is(tmp_path, lost):
    write_trace(trace_from_array(np.arange(200_000.0) % 97, rate_hz=50_000), tmp_path / "own.csv")
    lines = (tmp_path / "own.csv").read_bytes().splitlines(keepends=True)
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[b"".join(lines[: len(lines) - lost])], daemon=True).start()
    items = list(follow_devices(str(pipe), ReadOptions(), threading.Event()))
    assert sum(len(item.samples) for _, item in items if isinstance(item, Block)) == 200_000 - lost
    notes = [*items[0][0].notes, *(item for _, item in items if isinstance(item, Note))]
    assert ["holds 199,900" in note.detail for note in notes] == [True] * bool(lost)
