import numpy as np
import pytest
from matplotlib.image import imread

import powersig
from powersig.errors import InputError
from powersig.report.trace_plots import overview_of
from powersig.trace import Block, ReadOptions, Trace
from tests.node_logs import steady_gpus, write_log

RATE_HZ = 50_000


def probe(samples):
    blocks = [Block(samples[n : n + 30_001], n / RATE_HZ) for n in range(0, len(samples), 30_001)]
    return Trace("made", "test", RATE_HZ, lambda _: blocks, unit="A")


def noise(seconds):
    return np.random.default_rng(0).normal(size=round(seconds * RATE_HZ))


def test_the_json_contract(tmp_path, run):
    (tmp_path / "a.csv").write_text("Time (ms),I (mA)\n0,\n1,500\n2,-Infinity\n3,-250\n90,750\n", "utf-8")
    done = run("inspect", tmp_path / "a.csv", "--json")
    found = done.json
    expected = {"samples": 5, "channel": "I (mA)", "unit": "A", "first": 0.5, "min": -0.25, "max": 0.75}
    expected |= {"invalid_samples": 1, "overrange_samples": 1, "segments": 2, "rate_hz": pytest.approx(1000)}
    assert {key: found[key] for key in expected} == expected
    assert done.code == 0 and found["warnings"][0] in done.err
    assert "2 segments" in run("inspect", tmp_path / "a.csv", "--quiet").out


def test_bad_input_exits_2_with_one_line(tmp_path, run):
    done = run("inspect", tmp_path / "absent.csv")
    assert (done.code, done.out, done.err.count("\n")) == (2, "", 1) and "absent.csv" in done.err


@pytest.mark.parametrize(
    ("samples", "problems"),
    [
        (noise(6), ()),
        (noise(1), ("too-short",)),
        (noise(6).clip(-1, 1), ("clipped",)),
        (noise(0.1).clip(-1, 1), ("too-short", "clipped")),
        (np.ones(300_000), ("flat",)),
        (np.ones(99), ("too-short", "flat")),
        (np.full(99, np.nan), ("too-short", "non-finite")),
        (noise(6) + 9 * np.sin(2 * np.pi * 50 * np.arange(300_000) / RATE_HZ), ("mains-hum",)),
    ],
)
def test_health_problems_are_listed(samples, problems):
    found = powersig.inspect(probe(samples))
    assert found.problems == problems and len(found.warnings) == len(problems)


def test_a_stretch_past_the_end_is_refused(tmp_path):
    np.save(tmp_path / "a.npy", noise(0.1))
    with pytest.raises(InputError, match="--start"):
        powersig.inspect(tmp_path / "a.npy", options=ReadOptions(rate_hz=RATE_HZ, start_s=9))


def test_the_overview_keeps_spikes_levels_and_lines():
    samples = np.sin(2 * np.pi * 5000 * np.arange(200_000) / RATE_HZ) * np.repeat([1, 3], 100_000)
    samples[50_000] = 40
    view = overview_of(probe(samples), (0, 4), len(samples))
    assert view.waveform.time_s[view.waveform.high.argmax()] == pytest.approx(1, abs=0.003)
    np.testing.assert_allclose(view.envelope.high[[0, -1]], np.array([1, 3]) / np.sqrt(2))
    assert view.spectrum.frequency_hz[view.spectrum.power.argmax()] == pytest.approx(5000, abs=2)


@pytest.mark.parametrize("samples", [noise(1).astype(np.float16), np.ones(1), np.full(99, np.nan)])
def test_any_trace_can_be_drawn(tmp_path, samples):
    powersig.inspect(probe(samples), plot=tmp_path / "a.png")
    assert imread(tmp_path / "a.png").std() > 0


def test_every_gpu_of_a_log_is_shown(tmp_path, run):
    gpus = [*steady_gpus(2, 200), np.full(200, 77.0)]
    log = write_log(tmp_path / "node.csv", gpus)
    found = powersig.inspect(log)
    shown = [(each.device, each.problems) for each in (found, *found.others)]
    assert shown == [("GPU 0", ()), ("GPU 1", ()), ("GPU 2", ("flat",))] and not found.others[0].others
    assert len(found.devices) == 3 and "left-out" not in [note.kind for note in found.notes]
    assert len(set(found.warnings)) == len(found.warnings) and found.warnings[-1].startswith("GPU 2")
    (row,) = (line for line in run("inspect", log).out.splitlines() if line.startswith("GPU 2"))
    assert "flat" in row and "77" in row
    chosen = powersig.inspect(log, options=ReadOptions(channel="1"))
    assert (chosen.device, chosen.others) == ("GPU 1", ())


def test_a_gpu_with_no_samples_in_the_stretch_is_named(tmp_path):
    rows = (f"{n},{gpu},{300 + n % 7}\n" for n in range(200) for gpu in range(n >= 100, 2))
    (tmp_path / "a.csv").write_text("time_s,gpu,power_w\n" + "".join(rows), "utf-8")
    found = powersig.inspect(tmp_path / "a.csv", options=ReadOptions(start_s=120))
    assert (found.device, found.devices) == ("GPU 1", ("GPU 1", "GPU 0")) and "GPU 0" in found.warnings[-1]
