"""A node's logs as they really come, and the misreads that they invite."""

import json
import threading
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from powersig import InputError, ReadOptions, open_traces
from powersig.formats import opening
from powersig.formats.text import rows
from tests.formats.helpers import drain
from tests.formats.nodes import COLUMNS, ROWS, START, UUID, make_node

RAGGED, WHOLE = make_node(lost=0.08), make_node()
GPUS = [f"GPU {gpu}" for gpu in range(8)]


@pytest.fixture(params=["line by line", "in bulk"])
def either_parser(request, monkeypatch):
    monkeypatch.setattr(rows, "BULK_BYTES", 1 if request.param == "in bulk" else 10**9)
    monkeypatch.setattr(rows, "_SMALLEST_BULK_BYTES", 1000)


def check(traces, made, *, is_timed=True, own_stamps=True):
    assert [(trace.device, trace.notes) for trace in traces] == [(name, ()) for name in GPUS]
    first_s = made.times_s[made.is_kept].min() if own_stamps else made.times_s[0, 0]
    for gpu, trace in enumerate(traces):
        got, kept = drain(trace), made.is_kept[:, gpu]
        np.testing.assert_allclose(got.samples, made.watts[kept, gpu])
        times_s = made.times_s[kept, gpu if own_stamps else 0]
        if is_timed:
            np.testing.assert_allclose(trace.offset_s + got.times_s, times_s - first_s, atol=0.026)
        if trace.started:
            started = datetime.fromisoformat(trace.started).replace(tzinfo=UTC)
            assert (started - START).total_seconds() == pytest.approx(times_s[0], abs=1e-3)


@pytest.mark.parametrize("name", ROWS)
def test_gpus_in_rows_keep_their_own_readings_and_stamps(node, either_parser, name):
    is_timed = any(f"{{{field}" in ROWS[name][1] for field in ("smi", "iso", "unix", "us", "ms", "at"))
    traces = node(RAGGED.in_rows(*ROWS[name]), rate_hz=10)
    check(traces, RAGGED, is_timed=is_timed)
    assert bool(traces[0].started) == (is_timed and name != "xpu-smi")


@pytest.mark.parametrize("name", COLUMNS)
def test_gpus_in_columns(node, name):
    check(node(WHOLE.in_columns(*COLUMNS[name])), WHOLE, own_stamps=name == "a time for each")


@pytest.mark.parametrize("header", ["time,gpu,power", "time,gpu_id,power", "time,device,power"])
def test_gpus_may_answer_in_any_order(node, header):
    lines = sorted(RAGGED.in_rows("", "{unix:.3f},{gpu},{w}").splitlines(keepends=True))
    check(node(header + "\n" + "".join(lines)), RAGGED)


@pytest.mark.parametrize("indent", [None, 2])
def test_a_range_query_of_prometheus(node, indent):
    result = [
        {
            "metric": {"__name__": f"DCGM_FI_DEV_{name}", "gpu": str(gpu), "modelName": "NVIDIA H100"},
            "values": [[START.timestamp() + t, f"{w}"] for t, w in zip(WHOLE.times_s[:, gpu], values, strict=True)],
        }
        for gpu in range(8)
        for name, values in (("GPU_TEMP", [60] * 40), ("POWER_USAGE", WHOLE.watts[:, gpu]))
    ]
    check(
        node(json.dumps({"status": "success", "data": {"resultType": "matrix", "result": result}}, indent=indent)),
        WHOLE,
    )


def test_series_that_are_joined_on_their_times_keep_their_own_rows(node):
    lines = [
        RAGGED.fill("{ms}" + "," * (gpu + 1) + "{w}" + "," * (7 - gpu), n, gpu)
        for n, gpu in np.argwhere(RAGGED.is_kept)
    ]
    header = ",".join(["Time", *GPUS])
    check(node("\n".join([header, *sorted(lines), ""])), RAGGED)


def test_a_sparse_series_that_stops_is_invalid_from_there(node):
    lines = (f"{n},{'' if n % 2 or n >= 200 else 300},{n % 2 or ''}\n" for n in range(400))
    got = drain(node("time,power_w,loss\n" + "".join(lines))[0])
    assert (np.isfinite(got.samples).sum(), got.times_s[-1]) == (100, 398)


def test_stamps_of_any_length_are_parsed_alike(node, either_parser):
    lines = RAGGED.in_rows("time,gpu,power", "{iso}Z,{gpu},{w}")
    check(node(lines.replace("0Z", "Z").replace("0Z", "Z")), RAGGED)


@pytest.mark.parametrize("name", ["nvidia-smi", "dmon, stamped by ts", "dcgmi, stamped by ts"])
def test_messages_and_a_second_header_make_no_more_gpus(node, either_parser, name):
    header, row = ROWS[name]
    lines = RAGGED.in_rows(header, row).splitlines()
    stamp = RAGGED.fill(row.partition("}")[0] + "}", 30)
    lines[240:240] = [
        "Unable to determine the device handle for GPU0: Unknown Error",
        f"{stamp} Error: timed out",
        header,
    ]
    check(node("\n".join([*lines, ""])), RAGGED)


@pytest.mark.parametrize("key", [UUID, "00000000:1{gpu}:00.0"])
def test_gpus_with_no_header_are_told_apart_by_any_name(node, key):
    traces = node(RAGGED.in_rows("", "{smi}, " + key + ", {w} W"))
    found = {trace.device: list(drain(trace).samples) for trace in traces}
    assert found == {RAGGED.fill(key, 0, gpu): list(RAGGED.watts[RAGGED.is_kept[:, gpu], gpu]) for gpu in range(8)}


@pytest.mark.parametrize("stamp", ["{smi}", "{unix:.3f}", "{unix:.0f}", "{at:%Y-%m-%d %H:%M:%S}"])
def test_gpus_with_no_index_are_parted_or_refused_but_never_mixed(node, stamp):
    made = make_node()
    made.times_s[:] = np.arange(40)[:, None] + np.arange(8) / 1000 * (stamp in ("{smi}", "{unix:.3f}"))
    check(node(made.in_rows("time,power_w", stamp + ",{w}")), made)
    for poll in (10, 33):
        made.is_kept[:] = True
        made.is_kept[poll, 3] = False
        with pytest.raises(InputError, match="index"):
            node(made.in_rows("time,power_w", stamp + ",{w}"))


def test_one_gpu_with_coarse_stamps_is_not_parted(node):
    watts = 300 + np.cumsum(np.random.default_rng(0).normal(0, 5, 400)).round()
    (trace,) = node("time,power_w\n" + "".join(f"{1773791995 + n // 8},{w}\n" for n, w in enumerate(watts)))
    assert list(drain(trace).samples) == list(watts)


def test_blocks_with_an_index_each_are_noted(node):
    block = ("timestamp,index,power.draw [W]", "{smi},{gpu},{w}")
    (trace,) = node(WHOLE.in_columns(("run", "a"), block))
    assert [(note.kind, len(note.devices)) for note in trace.notes] == [("left-out", 7)]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("time={unix:.3f} gpu={gpu} power_w={w}", "key=value"),
        ('{{"time": {unix:.3f}, "gpu": {gpu}, "power_w": {w}}}', "is JSON"),
    ],
)
def test_records_that_are_no_table_are_refused(node, row, cause):
    with pytest.raises(InputError, match=cause):
        node(WHOLE.in_rows("", row), rate_hz=10)


@pytest.mark.parametrize("name", ["GPU", "device", "card"])
@pytest.mark.parametrize("idle", [5, 25])
def test_an_idle_rail_is_no_index(node, name, idle):
    watts = [idle + n // 30 for n in range(90)]
    (trace,) = node(
        f"time,cpu,{name}\n" + "".join(f"{n},{50 + n % 9},{w}\n" for n, w in enumerate(watts)), channel=name
    )
    assert list(drain(trace).samples) == watts


@pytest.mark.parametrize("code", [-1, 65535, 262143.3, 4294967.295, 140737488355328, 9223372036854775792])
@pytest.mark.parametrize("name", ["power_w", "power", "GPU 0"])
def test_codes_and_wrapped_counters_are_invalid_in_any_format(node, tmp_path, name, code):
    watts = np.where(np.isin(np.arange(30), [0, 9, 10, 11]), float(code), 200.0)
    pq.write_table(pa.table({"time": np.arange(30.0), name: watts}), tmp_path / "a.parquet")
    text = f"time,{name}\n" + "".join(f"{n},{w}\n" for n, w in enumerate(watts))
    for (trace,) in (node(text), open_traces(tmp_path / "a.parquet")):
        got = drain(trace)
        assert list(np.flatnonzero(np.isnan(got.samples))) == [0, 9, 10, 11] and got.warns("invalid")


def test_a_rack_and_a_probe_keep_their_readings(node):
    rack = [4000.0] * 300 + [30_000.0, 130_000.0, 128_000.0]
    assert list(drain(node("power_w\n" + "".join(f"{w}\n" for w in rack), rate_hz=1)[0]).samples) == rack
    probe = [0.5] * 300 + [-0.5]
    assert list(drain(node("power\n" + "".join(f"{w}\n" for w in probe), rate_hz=1e6)[0]).samples) == probe


def local_node(first, stamps_s):
    moments = (
        (first + timedelta(seconds=s)).astimezone(ZoneInfo("America/New_York")) for s in stamps_s.ravel().tolist()
    )
    lines = (f"{at:%Y/%m/%d %H:%M:%S.%f}, {n % 2}, {100 + n % 7} W\n" for n, at in enumerate(moments))
    return "timestamp, index, power.draw.instant [W]\n" + "".join(lines)


@pytest.mark.parametrize("first", [datetime(2026, 3, 8, 5, tzinfo=UTC), datetime(2026, 11, 1, 4, tzinfo=UTC)])
def test_gpus_that_straddle_a_change_of_daylight_saving(node, either_parser, first):
    content = local_node(first, np.arange(480)[:, None] * 30 + [0.002, -0.002])
    for trace in node(content, timezone="America/New_York"):
        assert not trace.notes and abs(datetime.fromisoformat(trace.started) - first) < timedelta(seconds=0.01)
        np.testing.assert_allclose(drain(trace).times_s, np.arange(480) * 30, atol=1e-6)
    assert [len(drain(trace).samples) for trace in node(content)] == [480, 480]


def test_a_clock_that_steps_back_is_noted_on_every_gpu_in_any_format(node, tmp_path):
    stamps_s = np.arange(300.0) - 4 * (np.arange(300) >= 150)
    pq.write_table(
        pa.table({"time": 1773791995 + stamps_s, "gpu0": [5.0] * 300, "gpu1": [6.0] * 300}), tmp_path / "a.parquet"
    )
    # The step takes the date back too.
    for traces in (
        node(local_node(datetime(2026, 3, 18, 3, 57, 32, tzinfo=UTC), stamps_s.repeat(2))),
        open_traces(tmp_path / "a.parquet"),
    ):
        assert [[(note.kind, note.start_s) for note in trace.notes] for trace in traces] == [
            [("clock-stepped", 150)]
        ] * 2
        np.testing.assert_allclose(drain(traces[1]).times_s, np.arange(300))


@pytest.mark.parametrize(("cell", "lost"), [("1.0", 0), ("1E+00", 0), ("\uff11", 0), ("n/a", 1), ("#DIV/0!", 1)])
def test_a_respelt_index_makes_no_more_gpus(node, either_parser, cell, lost):
    lines = WHOLE.in_rows("time,gpu,power", "{unix:.3f},{gpu},{w}").splitlines(keepends=True)
    lines[250] = lines[250].replace(",1,", f",{cell},")
    traces = node("".join(lines))
    assert [len(drain(trace).samples) for trace in traces] == [40, 40 - lost, *[40] * 6]
    assert drain(traces[1]).warns("line 251") == bool(lost)


def test_the_value_may_come_before_its_labels(node):
    row = "{w},{gpu},DCGM_FI_DEV_POWER_USAGE,{ms}\n6{n},{gpu},DCGM_FI_DEV_GPU_TEMP,{ms}"
    check(node(RAGGED.in_rows("Value,gpu,__name__,Time", row)), RAGGED)


def test_a_spreadsheet_s_days_are_not_seconds(node):
    (trace,) = node(
        "Time,Power \uff08W\uff09\n" + "".join(f"{46098.5 + n / 86400:.10f},{300 + n}\n" for n in range(30))
    )
    assert (trace.rate_hz, trace.unit, trace.started) == (pytest.approx(1, 1e-4), "W", "2026-03-17T12:00:00")


def test_a_heading_in_json_hides_no_table(node):
    check(node('{"site": "a"}\n' + RAGGED.in_rows(*ROWS["milliwatts"])), RAGGED)


@pytest.mark.parametrize("labels", ['job=""power""', 'rack=""a"",state=""on""', 'gpu=""0"",pod=""power-max""'])
def test_labels_say_nothing_of_what_is_measured(node, labels):
    names = ",".join(f'"{metric}{{{labels}}}"' for metric in ("gpu_temp", "DCGM_FI_DEV_POWER_USAGE"))
    (trace,) = node(f"Time,{names}\n" + "".join(f"{n},60,{200 + n}\n" for n in range(30)))
    assert (trace.unit, list(drain(trace).samples)) == ("W", list(range(200, 230)))


@pytest.mark.parametrize("labels", ['host="a",psu="{gpu}"', 'gpu="0",UUID="GPU-a{gpu}"', 'gpu="0",k8s_node="n{gpu}"'])
def test_series_that_differ_in_any_telling_label_stay_apart(node, labels):
    name = "power_watts{{" + labels + "}}"
    in_columns = WHOLE.in_columns(("Time", "{ms}"), ('"' + name.replace('"', '""') + '"', "{w}"))
    for content in (WHOLE.in_rows("", name + " {w} {ms}"), in_columns):
        assert [list(drain(trace).samples) for trace in node(content)] == WHOLE.watts.T.tolist()


def test_dcgmi_s_slices_are_no_gpus(node):
    header, row = ROWS["dcgmi"]
    traces = node(WHOLE.in_rows(header, row + "\n" + row.replace("GPU", "GPU-I")), rate_hz=10)
    assert [trace.device for trace in traces] == GPUS


class AtTheEnd(threading.Event):
    def wait(self, timeout=None):
        self.set()


@pytest.mark.parametrize("name", ROWS)
def test_a_followed_node_gives_every_row_before_it_waits(tmp_path, monkeypatch, name):
    (tmp_path / "log").write_text(RAGGED.in_rows(*ROWS[name]), "utf-8")
    monkeypatch.setattr(opening, "PIECE_BYTES", 997)
    found = {gpu: [] for gpu in GPUS}
    for trace, block in opening.follow_devices(str(tmp_path / "log"), ReadOptions(rate_hz=10), AtTheEnd()):
        found[trace.device].extend(block.samples)
    for gpu, samples in enumerate(found.values()):
        np.testing.assert_allclose(samples, RAGGED.watts[RAGGED.is_kept[:, gpu], gpu])
