import numpy as np
import pytest
import soundfile

import powersig
from powersig.errors import InputError
from powersig.trace import Block, ReadOptions, Trace
from tests.formats.helpers import read
from tests.node_logs import steady_gpus, steady_reference, write_log

RATE_HZ = 800_000


def probe(*segments):
    blocks = [
        Block(samples[n : n + 250_001].astype(np.float32), 100 * number + n / RATE_HZ, number)
        for number, samples in enumerate(segments)
        for n in range(0, len(samples), 250_001)
    ]
    return Trace("/somewhere/made.mat", "test", RATE_HZ, lambda _: blocks, unit="A", evidence="simulated")


def tone(frequency_hz, times_s):
    return np.sin(2 * np.pi * frequency_hz * times_s)


def test_a_copy_keeps_the_band_the_gaps_and_the_facts(tmp_path):
    times_s = np.arange(400_000) / RATE_HZ
    samples = 5 + tone(1000, times_s) + tone(260_000, times_s)
    made = powersig.convert(probe(samples, samples), tmp_path / "a.npz")
    got = read(tmp_path / "a.npz")
    assert (got.trace.rate_hz, got.segments, got.trace.unit, got.trace.evidence) == (200_000, 2, "A", "simulated")
    assert got.trace.origin == made.origin == "made.mat, resampled from 800000 S/s"
    np.testing.assert_allclose(got.samples[100_100:-100], 5 + tone(1000, got.times_s[100_100:-100]), atol=1e-3)


@pytest.mark.parametrize(
    ("spoil", "problems"),
    [
        (lambda x: x, ()),
        (lambda x: np.where(np.arange(len(x)) == 99, np.nan, x), ()),
        (lambda x: x.clip(-2.5, 2.5), ("clipped",)),
        (lambda x: np.where(x > 2, np.inf, x), ("clipped",)),
        (lambda x: np.where(x > 3, np.nan, x), ("non-finite",)),
        (lambda x: np.where(np.arange(len(x)) > 1_000_000, 0.1, x), ("non-finite",)),
    ],
)
def test_a_copy_is_as_healthy_as_its_original(tmp_path, spoil, problems):
    original = probe(spoil(np.random.default_rng(0).normal(size=5 * RATE_HZ)))
    powersig.convert(original, tmp_path / "a.npy")
    assert powersig.inspect(tmp_path / "a.npy").problems == problems
    assert bool(powersig.inspect(original).problems) == bool(problems)


@pytest.mark.parametrize("rate_hz", [200_000, 38_001, 100])
def test_invalid_samples_stay_where_they_were(tmp_path, rate_hz):
    samples = np.random.default_rng(0).normal(size=RATE_HZ // 2)
    samples[160_000:240_000] = np.nan
    powersig.convert(probe(samples, samples), tmp_path / "a.npz", to_rate_hz=rate_hz)
    got = read(tmp_path / "a.npz")
    invalid = np.isnan(got.samples)
    assert invalid.mean() == pytest.approx(0.2, abs=0.002)
    assert np.abs(got.times_s[invalid] % 100 - 0.25).max() <= 0.05 + 1 / rate_hz


def test_a_wav_plays_at_the_true_pitch(tmp_path):
    samples = 40 * tone(440, np.arange(RATE_HZ) / RATE_HZ)
    samples[9] = np.nan
    powersig.convert(probe(samples), tmp_path / "a.wav")
    assert [note.kind for note in powersig.open_trace(tmp_path / "a.wav").notes] == ["lost-samples"]
    sound, rate_hz = soundfile.read(tmp_path / "a.wav")
    assert (rate_hz, np.abs(np.fft.rfft(sound)).argmax()) == (48_000, 440) and 0.5 < np.abs(sound).max() <= 1


def test_a_meter_is_copied_or_averaged(tmp_path, run):
    (tmp_path / "a.csv").write_text("time_s,power_w\n" + "".join(f"{n / 10},{n // 10}\n" for n in range(100)))
    done = run("convert", tmp_path / "a.csv", "--out", tmp_path / "b.csv", "--json")
    assert done.json["samples"] == 100
    powersig.convert(tmp_path / "b.csv", tmp_path / "c.npz", to_rate_hz=1, options=ReadOptions(start_s=2))
    got = read(tmp_path / "c.npz")
    assert (list(got.samples), got.trace.unit) == (list(range(2, 10)), "W")
    assert got.trace.origin.startswith("a.csv, 2 to 10 s")


@pytest.mark.parametrize(
    ("out", "rate_hz", "cause"),
    [("a.csv", None, "is the input"), ("b.mp3", None, "format"), ("b.npz", 99, "lower"), ("b.wav", None, "to hear")],
)
def test_refusals(tmp_path, out, rate_hz, cause):
    (tmp_path / "a.csv").write_text("time_s,power_w\n0,1\n1,2\n")
    with pytest.raises(InputError, match=cause):
        powersig.convert(tmp_path / "a.csv", tmp_path / out, to_rate_hz=rate_hz)
    assert [path.name for path in tmp_path.iterdir()] == ["a.csv"]


def test_a_copy_of_a_node_keeps_every_gpu_or_is_refused(tmp_path):
    gpus = steady_gpus(3, 900)
    gpus[1][300:700] += 200
    gpus[2][:100] = gpus[2][500:505] = np.nan
    log, copy = write_log(tmp_path / "node.csv", gpus), tmp_path / "node.npz"
    assert powersig.convert(log, copy).devices == ("GPU 0", "GPU 1", "GPU 2")
    ours, theirs = (
        [(t.device, t.started, t.offset_s, t.notes, *t.samples(), *t.times_s()) for t in powersig.open_traces(path)]
        for path in (copy, log)
    )
    assert ours == theirs
    result = powersig.verify(copy, declared="inference", reference=steady_reference())
    assert [each.device for each in result.devices if each.verdict == "violation"] == ["GPU 1"]
    for channel, device in ((None, "GPU 0"), ("1", "GPU 1"), ("gpu2", "GPU 2")):
        trace = powersig.open_trace(copy, powersig.ReadOptions(channel=channel))
        assert (trace.device, [len(note.devices) for note in trace.notes]) == (device, [2])
    for name in ("copy.csv", "copy.npy"):
        with pytest.raises(powersig.InputError, match="--channel"):
            powersig.convert(log, tmp_path / name)
        assert powersig.convert(log, tmp_path / name, options=powersig.ReadOptions(channel="1")).device == "GPU 1"
