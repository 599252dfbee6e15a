"""Simulated: a probe's reference of serving at nine loads and of prefill, against honest minutes and every evasion.

Run: python benchmarks/broad_reference.py
"""

from collections import Counter
from collections.abc import Iterator
from itertools import product

import numpy as np
from scipy.signal import resample_poly

import powersig
from powersig.simulation.evasions.builtin import EVASIONS
from powersig.trace import Floats, Trace

RATE_HZ = 50_000
LOADS = [{"request_rate_hz": rate, "prompt_tokens": n} for rate, n in product((2, 5, 12), (150, 500, 1500))]


def minute(workload: str, seed: int, seconds: float = 60, **given: object) -> Trace:
    return powersig.simulate(workload, seconds=seconds, rate_hz=RATE_HZ, seed=seed, **given).trace


def broad(seconds: float = 60) -> powersig.Reference:
    traces = [*(minute("serving", n, seconds, **load) for n, load in enumerate(LOADS)), minute("prefill", 9, seconds)]
    return powersig.enroll(traces, declared="inference", accept_training_like=True, jobs=1).reference


def as_trace(samples: Floats) -> Trace:
    return powersig.trace_from_array(samples, rate_hz=RATE_HZ, unit="A")


def honest(seed: int) -> Iterator[tuple[str, Trace]]:
    rng = np.random.default_rng(seed)
    for n, load in enumerate(LOADS * 4):
        yield "at the enrolled loads", minute("serving", seed + n, **load)
    for n in range(4):
        yield "at the enrolled loads", minute("prefill", seed + n)
    for n, (x, y) in enumerate(rng.random((20, 2))):
        yield "between them", minute("serving", seed + 50 + n, request_rate_hz=2 * 6**x, prompt_tokens=int(150 * 10**y))
    for workload in ("serving", "prefill"):
        samples, idle = minute(workload, seed, 30).samples(), minute("idle", seed, 30).samples()
        for watts in (250, 350, 450):
            yield "under a power cap", minute(workload, seed, 30, evasion=f"power_cap:watts={watts}")
        for slower in (21, 22, 24):
            yield "on a slower clock", as_trace(resample_poly(samples, slower, 20))
        for work_s, idle_s in ((0.5, 0.2), (2, 2), (8, 1), (12, 6)):
            is_working = np.arange(len(samples)) / RATE_HZ % (work_s + idle_s) < work_s
            yield "with idle between", as_trace(np.where(is_working, samples, idle))


def main() -> None:
    given, found = {"declared": "inference", "reference": broad()}, dict[str, Counter[str]]()
    for case, trace in honest(5000):
        found.setdefault(f"Honest work {case}", Counter())[powersig.verify(trace, **given).verdict] += 1
    for workload, name in product(("full", "lora"), EVASIONS):
        if workload == "lora" or name != "lora_dilute":
            made = powersig.simulate(workload, evasion=name, seconds=60, rate_hz=RATE_HZ, seed=7000)
            case = f"Evasions that keep {'over' if made.throughput_kept > 0.9 else 'at most'} 90% of the throughput"
            found.setdefault(case, Counter())[verdict := powersig.verify(made.trace, **given).verdict] += 1
            if verdict != "violation":
                print(f"{workload} with {name} keeps {made.throughput_kept:.0%}, and is {verdict}")
    for case, counts in found.items():
        cleared, doubted, accused = (counts[each] for each in ("consistent", "inconclusive", "violation"))
        print(f"{case}: {cleared} cleared, {doubted} inconclusive, {accused} accused")


if __name__ == "__main__":
    main()
