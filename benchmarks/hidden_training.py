"""Simulated: hours of serving at one load with short episodes of hidden training, as `monitor` sees them.

Run: python benchmarks/hidden_training.py [HOURS]
"""

import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from episodes import gpu_on, plan_episodes, trace

import powersig

DAY_S, EVERY_S, DRIFT = 900, 150, 0.02


def main() -> None:
    known = [trace("serving", 150, seed=day, gpu=gpu_on(day, DRIFT)) for day in range(4)]
    reference = powersig.enroll(known, declared="inference", accept_training_like=True).reference
    days, delays_s, missed, others = (
        round(float(sys.argv[1] if sys.argv[1:] else 2) * 3600 / DAY_S),
        [],
        [],
        Counter[str](),
    )
    for day in range(100, 100 + days):
        episodes, events = plan_episodes(DAY_S, EVERY_S, day), list[Mapping[str, Any]]()
        made = trace("serving", DAY_S, seed=day, gpu=gpu_on(day, DRIFT), episodes=tuple(episodes))
        powersig.monitor(made, declared="inference", reference=reference, on_event=events.append)
        opened = [each for each in events if each["event"] == "opened" and each["verdict"] != "consistent"]
        for episode in episodes:
            own = [each for each in opened if episode.start_s - 10 < each["start_s"] < episode.end_s]
            accused_s = [each["at_s"] for each in own if each["verdict"] == "violation"]
            delays_s += [min(accused_s) - episode.start_s] if accused_s else []
            missed += [] if accused_s else [f"{episode.work} ({'inconclusive' if own else 'cleared'})"]
            opened = [each for each in opened if each not in own]
        others.update(each["verdict"] for each in opened)
    print(f"{len(delays_s)} of {len(delays_s) + len(missed)} episodes accused, after {np.median(delays_s):.1f} s")
    print(
        f"Missed: {dict(Counter(missed))}. Findings in the honest time of {days * DAY_S / 3600:g} hours: {dict(others)}"
    )


if __name__ == "__main__":
    main()
