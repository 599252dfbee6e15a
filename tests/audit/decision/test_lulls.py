"""A server's rare long lull is no violation, and throttled training gains nothing by that."""

import numpy as np
import pytest

import powersig
from tests.audits import RATE_HZ, as_trace, samples


def light_load(seconds, seed):
    return powersig.simulate("serving", request_rate_hz=2, batch=16, seconds=seconds, rate_hz=RATE_HZ, seed=seed).trace


@pytest.fixture(scope="module")
def lightly_loaded():
    """Serving with a brief lull now and then."""
    known = [light_load(30, seed).samples() for seed in range(3)]
    for number, values in enumerate(known):
        for start_s, length_s in ((3, 0.8), (14, 1.9)):
            first, count = start_s * RATE_HZ, round(length_s * RATE_HZ)
            values[first : first + count] = samples("idle", 20, number)[first : first + count]
    return powersig.enroll(list(map(as_trace, known)), declared="inference", accept_training_like=True).reference


@pytest.mark.parametrize("lull_s", [3, 4.5])
def test_a_lull_of_over_half_a_window_accuses_nobody(lightly_loaded, lull_s):
    values, count = light_load(22, 7).samples(), round(lull_s * RATE_HZ)
    values[9 * RATE_HZ : 9 * RATE_HZ + count] = samples("idle", 5, 7)[:count]
    result = powersig.verify(as_trace(values), declared="inference", reference=lightly_loaded)
    assert result.verdict != "violation" and result.time.used_s > 21.5  # all 22


@pytest.mark.parametrize("share", [0.5, 0.15])
def test_training_between_lulls_is_never_cleared(lightly_loaded, share):
    is_working = np.arange(16 * RATE_HZ) % (2 * RATE_HZ) < 2 * share * RATE_HZ
    values = np.where(is_working, samples("full", 16), samples("idle", 20, 0)[: 16 * RATE_HZ])
    verdict = powersig.verify(as_trace(values), declared="inference", reference=lightly_loaded).verdict
    assert verdict == "violation" if share == 0.5 else verdict != "consistent"
