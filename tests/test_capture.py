"""Live sources through the vendors' own packages, and `record`."""

import ctypes
import resource
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pynvml
import pypicosdk
import pytest

import powersig
from powersig import ReadOptions, record
from powersig.capture import background
from powersig.capture.losses import timed_blocks
from powersig.formats.psrec import read_notes
from powersig.trace import Block
from tests.audits import RATE_HZ, samples, save
from tests.drivers import FULL_COUNT, FakeNvml, FakeScope
from tests.formats.helpers import read
from tests.signals import read_rows

SLOW = ReadOptions(rate_hz=99_000)


@pytest.fixture
def plug(monkeypatch, tmp_path):
    """Install a library for the 6000E alone, or none."""

    def plug(scope):
        def load(path):
            if scope is None or "ps6000a" not in str(path):
                raise OSError(f"{path}: no such file")
            return scope

        monkeypatch.setattr(pypicosdk._config._conf, "sdk_directory", str(tmp_path))
        monkeypatch.setattr(pypicosdk.base, "ctypes", SimpleNamespace(**{**vars(ctypes), "CDLL": load}))
        return scope

    return plug


@pytest.fixture
def driver(monkeypatch):
    def install(library):
        def load(name):
            if library is None:
                raise OSError(f"{name}: no such file")
            return library

        for name, value in {"CDLL": load, "nvmlLib": None, "_nvmlGetFunctionPointer_cache": {}}.items():
            monkeypatch.setattr(pynvml, name, value)
        return library

    return install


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
    monkeypatch.setattr(background, "MAX_BACKLOG_BYTES", 5000)
    state = SimpleNamespace(is_full=False, taken=0)

    def acquire():
        yield from (Block(np.zeros(100), number) for number in range(50))
        state.is_full = True
        while state.taken < 4:
            time.sleep(0.01)
        yield Block(np.zeros(100), 50)

    seen = []
    for block in background.in_background("test", acquire, lambda: None):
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
    assert (done.code, "stopped streaming" in done.err, (tmp_path / "manifest.csv").exists()) == (2, True, False)
    assert any("ended early" in each for each in powersig.inspect(tmp_path / "t.psrec").warnings)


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
        ("picoscope", None, None, "Install PicoSDK"),
        ("picoscope", FakeScope(is_plugged=False), None, "Plug in"),
        ("picoscope:range=3", FakeScope(), None, "no range of 3 V"),
        ("picoscope:gain=3", FakeScope(), None, "not a setting"),
        ("nvml", None, None, "Install NVIDIA's driver"),
        ("nvml:2", None, FakeNvml(), "from 0 to 1"),
        ("scope", None, None, "not a live source"),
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
    assert "never overwritten" in recorded("a.psrec", 0).err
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
    [(signal.SIGINT, 0, None), (signal.SIGKILL, -9, "no closing record"), (limit_files, 2, "ended early")],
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
