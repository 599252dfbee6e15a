"""Only a noise floor is taken for an idle GPU."""

import numpy as np
import pytest

import powersig
from tests.audits import RATE_HZ, as_trace, kinds, samples


def simulated(work, **options):
    made = powersig.simulate(work, seconds=6, **{"rate_hz": RATE_HZ} | options).trace
    return np.concatenate([block.samples for block in made.blocks()])


def summed(work, count):
    return sum(np.roll(samples(work, 20, 1 + n % 3), 37_771 * n)[: 6 * RATE_HZ] for n in range(count))


def scrambled(work):
    """The spectrum of some work with random phases, which is what ever more GPUs on one feed tend to."""
    spectrum = np.fft.rfft(samples(work, 20, 1)[: 6 * RATE_HZ])
    return np.fft.irfft(spectrum * np.exp(2j * np.pi * np.random.default_rng(0).random(len(spectrum))))


@pytest.fixture
def attested(tmp_path):
    (path := tmp_path / "d.toml").write_text('labels = ["idle"]\nattached = "the seal was whole"\n')
    return path


@pytest.mark.parametrize(
    "make",
    [
        lambda: simulated("serving", batch=128),
        lambda: summed("serving", 8),
        lambda: summed("prefill", 8),
        lambda: summed("serving", 64),
        lambda: scrambled("serving"),
        lambda: scrambled("prefill"),
    ],
)
def test_busy_gpus_are_never_taken_for_noise(attested, make):
    result = powersig.verify(as_trace(make()), declared=attested)
    assert result.verdict != "consistent"
    assert not {"idle", "idle-or-detached"} & kinds(result)


@pytest.mark.parametrize("options", [{"rate_hz": 38_000}, {"rate_hz": 200_000}, {"sensor": "clamp"}])
def test_an_idle_gpu_still_is(attested, options):
    result = powersig.verify(powersig.simulate("idle", seconds=6, **options).trace, declared=attested)
    assert (result.verdict, "idle" in kinds(result)) == ("consistent", True)
