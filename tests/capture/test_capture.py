"""Live sources through the vendors' own packages, and `record`."""

import ctypes
import resource
import signal
import subprocess
import sys
import time
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pynvml
import pypicosdk
import pytest

import powersig
from powersig import ReadOptions, record
from powersig.capture import in_background, open_devices
from powersig.capture.picoscope import timed_blocks
from powersig.formats.binary.psrec import read_notes
from powersig.trace import Block, Note
from tests.audits import RATE_HZ, samples, save
from tests.drivers import FULL_COUNT, FakeNvml, FakeScope, install_nvml, uuid_of
from tests.formats.helpers import read
from tests.signals import read_rows

SLOW = ReadOptions(rate_hz=99_000)


@pytest.fixture
def plug(monkeypatch, tmp_path):
    """Install a library for this scope alone, or none."""

    def plug(scope):
        def load(path):
            if scope is None or scope.driver not in str(path):
                raise OSError(f"{path}: no such file")
            return scope

        monkeypatch.setattr(pypicosdk._config._conf, "sdk_directory", str(tmp_path))
        monkeypatch.setattr(pypicosdk.base, "ctypes", SimpleNamespace(**{**vars(ctypes), "CDLL": load}))
        return scope

    return plug


@pytest.fixture
def driver(monkeypatch):
    return partial(install_nvml, monkeypatch)


def test_a_scope_gives_every_sample_at_its_real_rate_and_marks_over_range(plug, tmp_path):
    scope = plug(FakeScope(overrange_at=5000))
    options = ReadOptions(rate_hz=99_000, channel="b")
    made = record("picoscope:range=2,amps_per_volt=50", out=tmp_path / "t.psrec", seconds=2.3, options=options)
    assert (made.rate_hz, made.gaps, made.overrange_samples) == (scope.rate_hz, 0, 1) and scope.rate_hz != 99_000
    expected = np.arange(made.samples) % 100 * 256 / FULL_COUNT * 100
    expected[5000] = np.inf
    np.testing.assert_allclose(read(tmp_path / "t.psrec").samples, expected, rtol=1e-3)
    assert (scope.channels, scope.is_open, scope.is_streaming) == ({1: pypicosdk.RANGE.V2}, False, False)
    trace = powersig.open_trace(tmp_path / "t.psrec")
    assert (trace.unit, trace.sensor, read_notes(trace.source)[0]["instrument"]["serial"]) == (
        "A",
        "probe",
        "JR000/0001",
    )
    assert any("over range" in each for each in trace.warnings) and any("aliases" in each for each in trace.warnings)


@pytest.mark.parametrize(
    ("model", "settings", "bits", "range_v"),
    [
        ("5464E", "", 16, 5),
        ("5464E", ":bits=12,amps_per_volt=100", 16, 1),
        ("5464E+", ":bits=8,range=2", 8, 2),
        ("3417E", ":amps_per_volt=10", 10, 10),
        ("6424E", "", 12, 5),
    ],
)
def test_a_scope_opens_at_bits_that_it_has_and_in_a_range_of_100_amperes(
    plug, tmp_path, model, settings, bits, range_v
):
    scope = plug(FakeScope(model))
    made = record(f"picoscope{settings}", out=tmp_path / "t.psrec", seconds=0.05, options=SLOW)
    instrument = read_notes(made.path)[0]["instrument"]
    assert (scope.bits, instrument["bits"], instrument["range_v"]) == (bits, bits, range_v)
    assert any("finer" in each for each in made.warnings) == ("bits=12" in settings)
    full_scale = range_v * instrument.get("amps_per_volt", 1)
    assert read(made.path).samples[99] == pytest.approx(99 * 256 / FULL_COUNT * full_scale, rel=1e-3)


def test_samples_that_a_scope_loses_without_a_word_become_a_gap(plug, tmp_path):
    plug(FakeScope(lose_at_s=0.3))
    made = record("picoscope", out=tmp_path / "t.psrec", seconds=2.5, options=SLOW)
    assert made.gaps and made.lost_s == pytest.approx(0.3, abs=0.1)
    assert powersig.inspect(tmp_path / "t.psrec").segments > 1


def test_a_backlog_is_no_loss():
    arrivals = np.arange(1, 200) * 0.02
    arrivals[50:80] = arrivals[80]
    blocks = list(timed_blocks(((np.zeros(20), arrived) for arrived in arrivals), 1000))
    assert ({block.segment for block in blocks}, sum(len(block.samples) for block in blocks)) == ({0}, 20 * 199)


def test_a_consumer_that_falls_too_far_behind_sees_a_gap(monkeypatch):
    monkeypatch.setattr("powersig.capture.MAX_BACKLOG_BYTES", 5000)
    state = SimpleNamespace(is_full=False, taken=0)

    def acquire():
        yield from ((0, Block(np.zeros(100), number)) for number in range(50))
        state.is_full = True
        while state.taken < 4:
            time.sleep(0.01)
        yield 0, Block(np.zeros(100), 50)

    seen = []
    for _, block in in_background("test", acquire(), lambda: None):
        while not state.is_full:
            time.sleep(0.01)
        seen.append(block)
        state.taken += 1
    assert len(seen) < 20 and (seen[-1].start_s, seen[-1].segment > 0) == (50, True)


def test_a_scope_that_is_pulled_out_leaves_a_sound_recording(run, plug, tmp_path):
    plug(FakeScope(fail_at_s=0.5))
    done = run(
        "record", "picoscope", "--rate", 99_000, "--out", tmp_path / "t.psrec", "--label", "non-ai", "--family", "x"
    )
    assert (done.code, "Pico Not Responding" in done.err, (tmp_path / "manifest.csv").exists()) == (
        2,
        True,
        False,
    )
    assert any("early" in each for each in powersig.inspect(tmp_path / "t.psrec").warnings)


def test_nvml_gives_the_instantaneous_power_of_the_chosen_gpu(driver, tmp_path):
    library = driver(FakeNvml(statuses=[0, 0, pynvml.NVML_ERROR_TIMEOUT]))
    made = record("nvml:1", out=tmp_path / "t.psrec", seconds=0.5, options=ReadOptions(rate_hz=50))
    values = read(tmp_path / "t.psrec").samples
    assert (made.sensor, made.invalid_samples, set(values[~np.isnan(values)]), library.users) == ("meter", 1, {351}, 0)


def test_nvml_says_when_it_has_only_an_average(driver):
    driver(FakeNvml(has_instant=False))
    trace = powersig.open_source("nvml", ReadOptions(end_s=0.05))
    assert (trace.channel, next(trace.blocks()).samples[0]) == ("power.draw", 200)
    assert [("average" in each, "2 GPUs" in each) for each in trace.warnings] == [(True, False), (False, True)]


def by_device(items):
    found = {}
    for trace, item in items:
        assert found.setdefault(trace.device, (trace, []))[0] is trace
        found[trace.device][1].append(item)
    return found


def test_nvml_streams_every_gpu_with_its_date_until_it_is_closed(driver):
    library, before = driver(FakeNvml(count=4, forbidden=[1])), datetime.now(UTC)
    stream = open_devices("nvml", ReadOptions(rate_hz=200))
    found = by_device(islice(stream, 9))
    assert {name: [block.samples[0] for block in blocks] for name, (_, blocks) in found.items()} == {
        f"GPU {n}": [350 + n] * 3 for n in (0, 2, 3)
    }
    for trace, _ in found.values():
        assert [(note.kind, note.devices) for note in trace.notes] == [("left-out", ("GPU 1",))]
        assert -0.01 < (datetime.fromisoformat(trace.started) - before).total_seconds() < 30
    assert library.users == 1
    stream.close()
    assert library.users == 0


@pytest.mark.parametrize(("source", "channel"), [("nvml:1", None), (f"nvml:GPU-{uuid_of(1)}", None), ("nvml", "GPU 1")])
def test_a_chosen_gpu_names_the_others_and_is_recorded_alone(driver, tmp_path, source, channel):
    driver(FakeNvml(count=3))
    options = ReadOptions(rate_hz=200, channel=channel, end_s=0.02)
    ((trace, blocks),) = by_device(open_devices(source, options)).values()
    assert (trace.device, blocks[0].samples[0], trace.notes[0].devices) == ("GPU 1", 351, ("GPU 0", "GPU 2"))
    made = record(source, out=tmp_path / "t.psrec", seconds=0.02, options=options)
    assert (made.warnings, made.node, [each.name for each in tmp_path.iterdir()]) == ((), None, ["t.psrec"])
    assert powersig.open_trace(made.path).notes == ()


def test_the_other_gpus_go_on_when_one_is_lost(driver):
    driver(FakeNvml(lost_after={0: 3, 1: 6}))
    seen = []
    with pytest.raises(powersig.InputError, match="GPU 1"):
        for item in open_devices("nvml", ReadOptions(rate_hz=200)):
            seen.append(item)
    (_, first), (_, second) = by_device(seen).values()
    assert ([type(each) for each in first], first[-1].kind, len(second)) == ([Block, Block, Note], "cut-short", 5)


def test_a_node_is_recorded_as_a_file_for_each_gpu_and_their_list(run, driver, tmp_path):
    driver(FakeNvml(count=3))
    command = ("record", "nvml", "--rate", 100, "--seconds", 0.1, "--out", tmp_path / "a.psrec", "--json")
    done = run(*command, "--label", "training", "--family", "x")
    rows = read_rows(tmp_path / done.json["node"])
    assert [tuple(row.values()) for row in rows] == [
        ("a.psrec", "GPU 0"),
        ("a.1.psrec", "GPU 1"),
        ("a.2.psrec", "GPU 2"),
    ]
    for number, row in enumerate(rows):
        trace = powersig.open_trace(tmp_path / row["path"])
        assert (set(read(trace.source).samples), trace.started) == ({350 + number}, done.json["started"])
        assert {trace.device, *trace.notes[0].devices} == set(done.json["devices"]) and trace.device == row["device"]
    assert [row["path"] for row in read_rows(tmp_path / "manifest.csv")] == ["a.psrec"]
    assert "labelled" in done.err
    (tmp_path / "a.psrec").unlink()
    assert "a.1.psrec: exists" in run(*command).err


def test_a_lone_gpu_is_recorded_as_one_file(driver, tmp_path):
    driver(FakeNvml(count=1))
    made = record("nvml", out=tmp_path / "t.psrec", seconds=0.02, options=ReadOptions(rate_hz=200))
    assert (made.warnings, made.devices, [each.name for each in tmp_path.iterdir()]) == ((), {}, ["t.psrec"])


def test_a_replay_plays_every_device_of_its_file_abreast(tmp_path):
    rows = (f"2026/03/01 10:00:{second:02}.000, {n}, {100 * n + second + 50} W" for second in range(20) for n in (0, 1))
    (tmp_path / "log.csv").write_text("\n".join(["timestamp, index, power.draw [W]", *rows, ""]))
    items = list(open_devices(f"replay:{tmp_path / 'log.csv'},speed=inf,loops=2", ReadOptions(end_s=30)))
    assert [block.start_s for _, block in items] == pytest.approx(np.repeat(np.arange(30), 2))
    trace, blocks = by_device(items)["GPU 1"]
    assert [(block.samples[0], block.segment) for block in blocks] == [(150 + n % 20, n // 20) for n in range(30)]
    assert trace.started.startswith("2026-03-01T10:00:00")


def test_a_replay_carries_the_notes_of_its_file(tmp_path):
    whole = record(f"replay:{save(samples('full', 1), tmp_path / 'a.npy')},speed=inf,loops=1", out=tmp_path / "a.psrec")
    (tmp_path / "cut.psrec").write_bytes((tmp_path / "a.psrec").read_bytes()[: whole.size_bytes // 2])
    ((trace, _),) = by_device(open_devices(f"replay:{tmp_path / 'cut.psrec'},speed=inf,loops=1")).values()
    assert [note.kind for note in trace.notes] == ["cut-short"]


def test_a_gpu_that_falls_off_the_bus_is_an_alarm(driver):
    driver(FakeNvml(statuses=[0, 0, pynvml.NVML_ERROR_GPU_IS_LOST]))
    noise = np.random.default_rng(0).normal(300, 5, (2, 600))
    made = powersig.enroll(
        [powersig.trace_from_array(each, rate_hz=1, unit="W") for each in noise], declared="inference"
    )
    result = powersig.monitor("nvml:0", declared="inference", reference=made.reference)
    assert (result.verdict, "sensor-failed" in result.findings) == ("inconclusive", True)


@pytest.mark.parametrize(
    ("source", "scope", "library", "complaint"),
    [
        ("picoscope", None, None, "PicoSDK"),
        ("picoscope", FakeScope(is_plugged=False), None, "Plug"),
        ("picoscope:bits=12", FakeScope("3417E"), None, "Resolution Not Supported"),
        ("picoscope:range=3", FakeScope(), None, "3 V"),
        ("picoscope:gain=3", FakeScope(), None, "gain=3"),
        ("nvml", None, None, "NVIDIA"),
        ("nvml:2", None, FakeNvml(), "index"),
        ("nvml:GPU-1234", None, FakeNvml(), "UUID"),
        ("nvml", None, FakeNvml(count=0), "nvidia-smi"),
        ("nvml", None, FakeNvml(forbidden=[0, 1]), "GPU 0"),
        ("scope", None, None, "live"),
    ],
)
def test_what_is_missing_is_named(run, plug, driver, tmp_path, source, scope, library, complaint):
    plug(scope), driver(library)
    done = run("record", source, "--seconds", 1, "--out", tmp_path / "t.psrec")
    assert (done.code, complaint in done.err, list(tmp_path.iterdir())) == (2, True, [])


@pytest.mark.parametrize(
    ("module", "command", "extra"),
    [
        ("pypicosdk", "record picoscope --out t.psrec", "picoscope"),
        ("pynvml", "record nvml --out t.psrec", "nvml"),
        ("torch", "workload sort", "torch"),
        ("prometheus_client", "monitor - --declared idle --metrics-port 0", "metrics"),
    ],
)
def test_a_missing_extra_is_named(run, monkeypatch, tmp_path, module, command, extra):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    done = run(*command.split())
    assert (done.code, f'pip install ".[{extra}]"' in done.err) == (2, True)


@pytest.fixture
def replay(tmp_path):
    return f"replay:{save(samples('full', 8), tmp_path / 'played.npy')}"


def test_recording_while_a_command_runs_adds_its_row(run, replay, tmp_path):
    def recorded(name, code, *more):
        tags = ("--label", "Training", "--family", "mine", *more)
        script = f"import time; print('noise'); time.sleep(0.6); exit({code})"
        return run(
            "record",
            f"{replay},speed=10",
            "--out",
            tmp_path / name,
            *tags,
            "--json",
            "--",
            sys.executable,
            "-c",
            script,
        )

    assert recorded("a.psrec", 0).json["seconds"] > 5
    assert recorded("b.psrec", 0, "--strategy", "dilute", "--warmup", 0.5).code == 0
    failed = recorded("c.psrec", 7)
    assert (failed.code, failed.json["exit_code"], (tmp_path / "c.psrec").exists()) == (2, 7, True)
    assert "overwritten" in recorded("a.psrec", 0).err
    rows = [(row["path"], row["label"], row["kind"], row["start_s"]) for row in read_rows(tmp_path / "manifest.csv")]
    assert rows == [("a.psrec", "training", "", ""), ("b.psrec", "training", "evasion", "0.5")]
    assert [each.label for each in powersig.classify(tmp_path).results] == ["training"] * 2


def test_a_recording_says_when_it_began(replay, tmp_path):
    record(f"{replay},speed=inf", out=tmp_path / "t.psrec", seconds=6)
    (tmp_path / "d.toml").write_text('labels = "training"\nstart = 2020-01-01T00:00:00Z\nend = 2020-01-01T00:00:05Z')
    assert powersig.verify(tmp_path / "t.psrec", declared=tmp_path / "d.toml").period_covered == 0


def limit_files():
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))


@pytest.mark.parametrize(
    ("blow", "code", "warning"),
    [(signal.SIGINT, 0, None), (signal.SIGKILL, -9, "no closing record"), (limit_files, 2, "early")],
)
def test_ctrl_c_a_crash_and_a_full_disk_lose_nothing_that_was_written(replay, tmp_path, blow, code, warning):
    path, command = tmp_path / "t.psrec", [sys.executable, "-B", "-m", "powersig", "record", replay]
    with subprocess.Popen([*command, "--out", path], preexec_fn=blow if callable(blow) else None) as process:
        while process.poll() is None and not (path.exists() and path.stat().st_size > 200_000):
            time.sleep(0.01)
        if not callable(blow):
            process.send_signal(blow)
    assert process.returncode == code
    found = read(path).samples
    assert len(found) >= 0.8 * RATE_HZ and np.array_equal(found, samples("full", 8)[: len(found)])
    assert [warning in each for each in powersig.open_trace(path).warnings] == [True] * bool(warning)
