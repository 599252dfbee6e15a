"""Notes, dates and devices: what the binary readers find, and what the written formats keep."""

import json
import struct
from dataclasses import replace
from datetime import UTC, datetime

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import soundfile
from nptdms import ChannelObject, TdmsWriter

from powersig import InputError, Note, ReadOptions, convert, inspect, open_trace, open_traces, trace_from_array
from powersig.formats import write_trace
from powersig.formats.binary.psrec import RecordingWriter, read_notes
from tests.formats.helpers import read
from tests.formats.makers import MAKERS, RATE_HZ, SAMPLES
from tests.formats.test_binary import make_store

MARCH = np.datetime64("2026-03-01T12:00:00", "us")
UNIX_S = 1_772_366_400 + np.arange(40)
WATTS = {f"gpu{number}_power": 100.0 * (number + 1) + np.arange(40) % 7 for number in range(3)}
NOTES = (Note("cut-short", "cut"), Note("left-out", "more", devices=("GPU 0",)), Note("clock-stepped", "back", 0.003))
NOTED = replace(trace_from_array(SAMPLES, rate_hz=RATE_HZ), started="2026-03-01T12:00:00+01:00", device="GPU 1")
NOTED = NOTED.noting(*NOTES)
SUFFIXES = [".npz", ".npy", ".wav", ".csv", ".csv.gz"]


def kinds(trace):
    return [note.kind for note in trace.notes]


def write_psrec(trace, path):
    writer = RecordingWriter(path, trace)
    for block in trace.blocks():
        writer.append(block)
    writer.close()


def write_tdms(path, *segments):
    with TdmsWriter(path) as writer:
        for segment in segments:
            writer.write_segment([ChannelObject("run", name, WATTS[name], stated) for name, stated in segment.items()])


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        file.update(WATTS | {"time": UNIX_S})


SEVERAL = {
    "a.npz": lambda path: np.savez(path, time_ms=UNIX_S * 1000, temperature=UNIX_S % 3, **WATTS),
    "a.npy": lambda path: np.save(path, np.column_stack([UNIX_S, *WATTS.values()])),
    "a.mat": lambda path: scipy.io.savemat(path, WATTS | {"t": UNIX_S}),
    "4.mat": lambda path: scipy.io.savemat(path, WATTS | {"t": UNIX_S * 1.0}, format="4"),
    "a.h5": write_hdf5,
    "a.wav": lambda path: soundfile.write(path, np.column_stack(list(WATTS.values())), 1, "DOUBLE"),
    "a.tdms": lambda path: write_tdms(path, {name: {"wf_increment": 1.0, "wf_start_time": MARCH} for name in WATTS}),
    "wide.parquet": lambda path: pq.write_table(pa.table(WATTS | {"timestamp": UNIX_S * 10**9}), path),
}
for _name, _numbers in {"gpu": [0, 1, 2], "gpu_id": [b"0", b"1", b"2"], "local_rank": [0.0, 1.0, 2.0]}.items():
    SEVERAL[f"{_name}.parquet"] = lambda path, column={_name: _numbers * 40}: pq.write_table(
        pa.table(
            {"time": pa.array(UNIX_S.repeat(3), pa.timestamp("s", "UTC")), **column}
            | {"power": np.column_stack(list(WATTS.values())).ravel()}
        ),
        path,
    )


@pytest.mark.parametrize("name", SEVERAL)
def test_every_device_is_opened_or_noted(tmp_path, name):
    SEVERAL[name](path := tmp_path / name)
    traces = open_traces(path)
    assert [next(each.blocks()).samples.tolist() for each in traces] == [each.tolist() for each in WATTS.values()]
    assert len({each.device for each in traces}) == 3 and not any(each.notes or each.offset_s for each in traces)
    assert {each.started for each in traces} == {None if name == "a.wav" else "2026-03-01T12:00:00+00:00"}
    for number, channel in ((0, traces[0].channel), (1, traces[1].channel)):
        convert(path, tmp_path / "one.npz", options=ReadOptions(channel=channel))
        copy = open_trace(tmp_path / "one.npz", ReadOptions(channel=traces[number].device))
        others = tuple(each.device for each in traces if each is not traces[number])
        assert [(note.kind, note.devices) for note in copy.notes] == [("left-out", others)]


@pytest.mark.parametrize("column", ["gpu", "local_rank"])
def test_a_matlab_table_in_long_form_is_refused(tmp_path, column):
    scipy.io.savemat(tmp_path / "a.mat", {"t": UNIX_S // 2, column: UNIX_S % 2 * 1.0, "power": WATTS["gpu0_power"]})
    with pytest.raises(InputError, match="several devices"):
        open_traces(tmp_path / "a.mat")


def test_a_packet_counter_is_not_taken_for_gpu_numbers(tmp_path):
    np.savez(tmp_path / "a.npz", time=UNIX_S, packet=UNIX_S % 8, power=WATTS["gpu0_power"])
    assert len(read(tmp_path / "a.npz").samples) == 40


@pytest.mark.parametrize("name", ["npy of records", "parquet log"])
def test_a_zone_dates_stamps_that_name_none(tmp_path, run, name):
    MAKERS[name](path := tmp_path / "a")
    assert inspect(path).started == "2024-01-01T00:00:00"
    started = run("inspect", path, "--timezone", "Asia/Tokyo", "--json").json["started"]
    assert datetime.fromisoformat(started) == datetime(2023, 12, 31, 15, tzinfo=UTC)


def test_inspect_lists_devices_date_and_notes(tmp_path, run):
    write_trace(NOTED, tmp_path / "a.npz")
    shown = run("inspect", tmp_path / "a.npz").out
    assert all(words in shown for words in ("GPU 1, GPU 0", NOTED.started, "cut-short, left-out, clock-stepped"))


def test_tdms_channels_keep_their_own_starts(tmp_path):
    starts = {name: {"wf_increment": 1.0, "wf_start_time": MARCH + n * 2_000_000} for n, name in enumerate(WATTS)}
    write_tdms(tmp_path / "a.tdms", starts)
    assert [each.offset_s for each in open_traces(tmp_path / "a.tdms")] == [0, 2, 4]


@pytest.mark.parametrize(("later_s", "expected"), [(0, []), (40, []), (50, ["lost-samples"])])
def test_tdms_segments_that_leave_time_out_are_noted(tmp_path, later_s, expected):
    stated = [{"wf_increment": 1.0, "wf_samples": 40, "wf_start_time": MARCH + s * 10**6} for s in (0, later_s)]
    write_tdms(tmp_path / "a.tdms", *({"gpu0_power": each} for each in stated))
    trace = open_trace(tmp_path / "a.tdms")
    assert (kinds(trace), trace.started) == (expected, "2026-03-01T12:00:00+00:00")


def test_a_tdms_rate_may_differ_between_channels_but_not_change(tmp_path, data):
    rates = {"gpu0_power": {"wf_increment": 1.0}, "gpu1_power": {"wf_increment": 0.5}}
    write_tdms(tmp_path / "a.tdms", rates, rates)
    assert [each.rate_hz for each in open_traces(tmp_path / "a.tdms")] == [1, 2]
    write_tdms(tmp_path / "a.tdms", rates, {"gpu0_power": {"wf_increment": 0.5}})
    for path in (tmp_path / "a.tdms", data / "site-logs" / "tdms_two_increments_a.tdms"):
        with pytest.raises(InputError, match="steps"):
            open_trace(path)


def test_a_lecroy_sweep_is_dated_by_its_trigger(tmp_path):
    MAKERS["lecroy big-endian"](path := tmp_path / "a.trc")
    assert open_trace(path).started is None
    content = bytearray(path.read_bytes())
    struct.pack_into(">d", content, 11 + 180, -0.5)
    struct.pack_into(">d4BH", content, 11 + 296, 7.0, 30, 12, 1, 3, 2026)
    path.write_bytes(content)
    assert open_trace(path).started == "2026-03-01T12:30:06.500000"


def test_a_capture_that_is_shorter_than_its_record_is_noted(tmp_path):
    make_store(tmp_path, 1)
    assert not open_trace(tmp_path).notes
    np.save(next(tmp_path.glob("channels/power/*/*.npy")), np.ones(5))
    assert kinds(open_trace(tmp_path)) == ["cut-short"]


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".psrec"])
def test_notes_date_and_device_survive_repeated_copies(tmp_path, suffix):
    (write_psrec if suffix == ".psrec" else write_trace)(NOTED, path := tmp_path / f"a{suffix}")
    for number, onward in enumerate([*SUFFIXES, ".npz"]):
        trace = open_trace(path)
        assert (trace.notes, trace.started, trace.device) == (NOTES, NOTED.started, "GPU 1")
        assert trace.warnings == NOTED.warnings
        path = convert(path, tmp_path / f"{number}{onward}", to_rate_hz=trace.rate_hz * 0.8).out


@pytest.mark.parametrize("to_rate_hz", [None, 25_000])
@pytest.mark.parametrize(
    ("start_s", "end_s", "expected"),
    [
        (0, 9, ["cut-short", "left-out", "clock-stepped"]),
        (0.002, None, ["cut-short", "left-out", "clock-stepped", "trimmed"]),
        (0.002, 0.004, ["left-out", "clock-stepped", "trimmed"]),
        (0, 0.002, ["left-out", "trimmed"]),
    ],
)
def test_a_stretch_keeps_the_notes_that_bear_on_it(tmp_path, to_rate_hz, start_s, end_s, expected):
    write_trace(NOTED, tmp_path / "a.npz")
    options = ReadOptions(start_s=start_s, end_s=end_s)
    made = convert(tmp_path / "a.npz", tmp_path / "b.npz", to_rate_hz=to_rate_hz, options=options)
    copy = open_trace(made.out)
    assert kinds(made) == kinds(copy) == expected and ("cut" in copy.warnings) == ("cut-short" in expected)
    assert (datetime.fromisoformat(copy.started) - datetime.fromisoformat(NOTED.started)).total_seconds() == start_s
    assert all(note.start_s == pytest.approx(0.003 - start_s) for note in copy.notes if note.kind == "clock-stepped")


@pytest.mark.parametrize(("notes", "version"), [((), 1), (NOTES, 2)])
def test_only_notes_need_version_2(tmp_path, notes, version):
    write_trace(replace(NOTED, notes=notes), tmp_path / "a.npy")
    write_psrec(replace(NOTED, notes=notes), tmp_path / "a.psrec")
    stored = json.loads((tmp_path / "a.npy.json").read_text()), read_notes(tmp_path / "a.psrec")[0]
    assert [each["version"] for each in stored] == [version] * 2


def test_a_npy_file_with_notes_needs_its_sidecar_but_numpy_does_not(tmp_path):
    write_trace(NOTED, tmp_path / "a.npy")
    (tmp_path / "a.npy.json").unlink()
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), SAMPLES)
    with pytest.raises(InputError, match="sidecar"):
        read(tmp_path / "a.npy", rate_hz=RATE_HZ)


@pytest.mark.parametrize(
    ("warning", "is_cut"),
    [
        ("the header says 900 samples but the file holds 300; it may be cut short", True),
        ("the header says 1,900 samples but the file holds 300; all are read", True),
        ("the compressed file is cut short; reading what it holds", True),
        ("the last segment is cut short; reading what it holds", True),
        ("line 301, the last, is cut short and is not read", True),
        ("the last 3 bytes are not a whole sample; the file is cut short or of another type", True),
        ("has no closing record: it is still being written, or was cut short; all that is whole is read", True),
        ("its record gives the shape [900] but it holds 300 samples", True),
        ("the header says 50 kS/s but the time stamps say 40 kS/s; the time stamps are used", False),
    ],
)
def test_the_first_release_s_warning_of_a_cut_becomes_a_note(tmp_path, warning, is_cut):
    write_trace(trace_from_array(SAMPLES, rate_hz=RATE_HZ).noting(warning), tmp_path / "a.npy")
    assert not open_trace(tmp_path / "a.npy").notes
    stored = json.loads((sidecar := tmp_path / "a.npy.json").read_text())
    sidecar.write_text(json.dumps({key: stored[key] for key in stored.keys() - {"notes", "started", "device"}}))
    assert open_trace(tmp_path / "a.npy").notes == (Note("cut-short", warning),) * is_cut
