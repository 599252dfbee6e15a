"""Simulated: one reference for the GPUs of a node at 10 Hz. Given a folder of real logs, those too.

Each GPU has its own gain, warms up, and is polled unevenly for a value that changes about ten times a second.

Run: python benchmarks/fast_meters.py [POWER_LOGS]
"""

import sys
from pathlib import Path

import numpy as np
from episodes import Episode, gpu_on, trace

import powersig
from powersig.trace import Floats, Trace

RATE_HZ, GPUS, SECONDS, TRAINS_AT_S = 10, 8, 150, 80.0


def logged(number: int, seconds: float, hidden: str = "") -> Trace:
    episodes = (Episode(hidden, TRAINS_AT_S, seconds),) if hidden else ()
    made = trace("serving", seconds, seed=number, gpu=gpu_on(number, 0.02), episodes=episodes, meter_hz=RATE_HZ)
    power_w, rng = made.samples(), np.random.default_rng(number)
    steps = np.arange(len(power_w))
    polled = np.clip(np.rint(steps + rng.normal(0, 0.3, len(steps))), 0, steps[-1]).astype(np.intp)
    values: Floats = power_w[polled] * rng.uniform(0.96, 1.04) * (1 - 0.03 * np.exp(-steps / RATE_HZ / 60))
    return powersig.trace_from_array(values.round(2), rate_hz=RATE_HZ, unit="W", source=f"GPU {number}")


def node() -> None:
    reference = powersig.enroll([logged(100, 300)], declared="inference").reference
    honest = [powersig.verify(logged(n, SECONDS), declared="inference", reference=reference) for n in range(GPUS)]
    print(f"Enrolled on one GPU: {sum(each.verdict == 'violation' for each in honest)} of {GPUS} others accused")
    for number, work in enumerate(("full", "lora", "full:share_serving")):
        events: list[dict[str, object]] = []
        hiding = logged(200 + number, SECONDS, work)
        powersig.monitor(hiding, declared="inference", reference=reference, on_event=events.append)
        opened = (each for each in events if each["event"] == "opened" and each["verdict"] == "violation")
        print(f"  {work}:", next((f"caught after {each['at_s'] - TRAINS_AT_S:.0f} s" for each in opened), "missed"))


def real(folder: Path) -> None:
    """Three runs of about 52 s at 20 Hz, each the third in turn, against another GPU's non-AI load."""
    runs = sorted(folder.glob("mertside*/*stable-diffusion*"))
    others = sorted(folder.glob("JimZeyuYang*/*square-wave*nvidia-smi*"))
    for third in runs:
        try:
            reference = powersig.enroll([each for each in runs if each != third], declared="inference").reference
        except powersig.InputError as error:
            print(f"Measured, without {third.name}: {error.cause}")
            continue
        verdicts = [powersig.verify(e, declared="inference", reference=reference).verdict for e in (third, *others)]
        print(f"Measured, {reference.needs.feature_set}: {third.name} is {verdicts[0]}; other work {verdicts[1:]}")


if __name__ == "__main__":
    node()
    if sys.argv[1:]:
        real(Path(sys.argv[1]))
