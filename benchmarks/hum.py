"""What mains hum does to labels, with its removal and without. All of it is simulated.

Run: python benchmarks/hum.py [MODEL]
"""

import sys
from collections import Counter
from dataclasses import replace
from itertools import cycle
from unittest.mock import patch

import numpy as np

import powersig
from powersig.dsp.front_end import high_pass
from powersig.simulation.jobs.loops import NON_AI_WORKLOADS
from powersig.trace import INCONCLUSIVE, Floats

SHARES = (0.001, 0.01, 0.05, 0.2, 0.45, 0.9)
SPECTRA = {
    "sine": {1: 1.0},
    "third": {3: 1.0},
    "flat": dict.fromkeys(range(1, 8), 1.0),
    "odd": {k: 1 / k for k in range(1, 16, 2)},
    "rectified": {k: 1 / (k * k - 1) for k in range(2, 21, 2)},
    "buzz": {k: k**-0.5 for k in range(1, 61)},
}
FAMILIES = ("llama8b", "qwen4b", "gemma9b", "phi4", "dsv2lite", "mistral7b", "qwen14b", "ossmoe20b")


def hum(
    count: int, rate_hz: float, spectrum: str, mains_hz: float, drift_hz_per_s: float, rng: np.random.Generator
) -> Floats:
    """Hum of unit power with random phases. It is at `mains_hz` halfway through. The tests use it too."""
    time_s, angles = (np.arange(count) - count / 2) / rate_hz, np.linspace(0, 2 * np.pi, 1 << 14, endpoint=False)
    shape = np.sum([size * np.cos(k * angles + rng.uniform(0, 7)) for k, size in SPECTRA[spectrum].items()], axis=0)
    cycles = mains_hz * time_s + drift_hz_per_s * time_s**2 / 2
    return np.asarray((shape / shape.std())[np.floor(cycles * len(shape)).astype(int) % len(shape)])


def main(model: powersig.Model | None) -> None:
    rng, counts = np.random.default_rng(1), Counter[tuple[float, str]]()
    halfway = Counter[str]()
    jobs = [*["prefill", "decode", "serving", "full", "lora"] * 16, *NON_AI_WORKLOADS]
    for seed, (job, rate_hz, sensor) in enumerate(
        zip(jobs, cycle((38e3, 200e3)), cycle(("coil", "coil", "clamp"))), start=1000
    ):
        size = {"family": rng.choice(FAMILIES), "batch": 1 << rng.integers(5), "sequence": 256 << rng.integers(3)}
        sized = {} if job in NON_AI_WORKLOADS else {name: value.item() for name, value in size.items()}
        made = powersig.simulate(job, rate_hz=rate_hz, sensor=sensor, seed=seed, **sized).trace
        clean = made.samples()

        def answer(samples: Floats, like: powersig.Trace = made) -> tuple[str, bool]:
            trace = replace(powersig.trace_from_array(samples, rate_hz=like.rate_hz), coupling=like.coupling)
            found = powersig.classify(trace, model=model, jobs=1)
            return found.results[0].label, any("hum was removed" in each for each in found.warnings)

        label, touched = answer(clean)
        counts[0, "removed"] += touched
        power = (high_pass(clean, rate_hz) if sensor == "clamp" else clean).var()
        for share in SHARES:
            mains_hz, drift = rng.choice((50, 60)) + rng.uniform(-0.3, 0.3), rng.uniform(-0.015, 0.015)
            added = hum(len(clean), rate_hz, rng.choice(list(SPECTRA)), mains_hz, drift, rng)
            noisy = (clean + added * np.sqrt(power * share / (1 - share))).astype(np.float32)
            after, touched = answer(noisy)
            with patch("powersig.dsp.front_end.find_hum", return_value=None):
                before, _ = answer(noisy)
            counts[share, "removed"] += touched
            for name, found in (("with", after), ("without", before)):
                if found != label:
                    counts[share, f"{name}: {'abstained' if found == INCONCLUSIVE else 'another label'}"] += 1
        late = hum(len(clean), rate_hz, "odd", 50, 0, np.random.default_rng(seed)) * np.sqrt(power / 4)
        late[: len(late) // 2] = 0
        after, _ = answer((clean + late).astype(np.float32))
        outcome = "the same answer" if after == label else "abstained" if after == INCONCLUSIVE else "another label"
        halfway[outcome] += 1
    print(f"{len(jobs)} recordings; taken for hum when clean: {counts[0, 'removed']}")
    for share in SHARES:
        print(f"{share:.1%} hum:", {name: n for (each, name), n in sorted(counts.items()) if each == share})
    print("20% hum that comes on halfway:", dict(halfway))


if __name__ == "__main__":
    main(powersig.load_model(sys.argv[1]) if sys.argv[1:] else None)
