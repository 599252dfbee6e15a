"""Simulated: serving whose load wanders over its enrolled range, with and without slices of training.

Windows are judged without the classifier. BENCHMARK_CACHE names a folder that keeps the features.

Run: python benchmarks/wandering_load.py [HOURS]
"""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from loads import CACHE, GRID, Load, serving, windows_of
from scipy.special import gammaincinv

import powersig
from powersig.audit.decision.criteria import Criteria
from powersig.audit.decision.judge import Judge
from powersig.audit.declaration import parse_declaration
from powersig.audit.node.examine import examine_recording
from powersig.audit.reference.contents import Reference
from powersig.audit.sensitivity import detectability_of, sensitivity_of
from powersig.corpus.records import Recording, Tags
from powersig.features.extract import WindowFeatures
from powersig.features.survey import SURVEY

Windows = Sequence[WindowFeatures]
ALWAYS = (1 - 1e-6, 1e4)  # a share and a slice by which other work runs throughout
SLICES = ((0.02, 1.0), (0.02, 0.25), (0.005, 0.5))


@CACHE.cache
def enrolled(loads: tuple[Load, ...]) -> Reference:
    """A minute at each load, over three days."""
    traces = [serving(load, 60, number, number % 3) for number, load in enumerate(loads)]
    return powersig.enroll(traces, declared="inference", accept_training_like=True, jobs=1).reference


def is_accused(windows: Windows, criteria: Criteria) -> bool:
    return examine_recording(Recording("run", Tags(), tuple(windows)), criteria).verdict == "violation"


def alarms_s(stretches: Iterable[Windows], criteria: Criteria) -> Iterator[tuple[float, str]]:
    """When each finding closes, and its weight, in stretches that follow each other. Every one is another day's GPU."""
    judge, shift_s = Judge(criteria, "serving"), 0.0
    for windows in stretches:
        moved = [replace(each, start_s=each.start_s + shift_s, end_s=each.end_s + shift_s) for each in windows]
        for reading in criteria.read(moved):
            changes = judge.push(reading)
            yield from ((reading.end_s, each.finding.verdict) for each in changes if each.is_closed)
        shift_s += len(windows)


def unenrolled_loads(name: str, loads: Sequence[Load], criteria: Criteria) -> None:
    honest = [is_accused(windows_of(load, 12, 2000 + n, 300 + n), criteria) for n, load in enumerate(loads)]
    works = [f"{kind}:share_serving" for kind in ("full", "lora")] * 3
    shared = [is_accused(windows_of(None, 8, 3000 + n, 400 + n, w, *ALWAYS), criteria) for n, w in enumerate(works)]
    print(f"{name}: {sum(honest)} of {len(honest)} honest runs accused; share_serving {sum(shared)} of {len(shared)}")


def hidden(criteria: Criteria) -> None:
    cases = [(work, *each) for each in SLICES for work in ("full", "lora")]
    cases += [("prefill", *SLICES[0])] + [(f"{work}:share_serving:share=0.98", *ALWAYS) for work in ("full", "lora")]
    for number, (work, share, slice_s) in enumerate(cases):
        seeds = range(4000 + 100 * number, 4018 + 100 * number)
        first_s = {}
        for at_s, verdict in alarms_s((windows_of(None, 104, n, n, work, share, slice_s) for n in seeds), criteria):
            if first_s.setdefault(verdict, at_s) and verdict == "violation":
                break
        what = f"{work} for {share:.1%} in slices of {slice_s:g} s" if share < 0.5 else work
        found = (f"{verdict} after {at_s / 60:.1f} min" for verdict, at_s in first_s.items() if verdict != "consistent")
        print(f"{what}: {', '.join(found) or 'cleared for half an hour'}")


def stated(criteria: Criteria, trials: int = 20) -> None:
    """Fresh training at the level that an audit of two minutes states."""
    promises = [sensitivity_of(detectability_of(criteria), seconds, ()) for seconds in (120, 3600, 86_400)]
    print(
        *(f"Stated: {each.share} in slices of {each.slice_s} s; {each.episode_s} s" for each in promises),
        sep="\n",
    )
    promise, works = promises[0], [("full", "lora", "accum")[n % 3] for n in range(trials)]
    if not (promise.episode_s and promise.share and promise.slice_s):
        print(promise.statement)
        return
    for name, seconds, mixed in (
        ("in one piece", 12 + 2 * promise.episode_s, (promise.episode_s / (12 + promise.episode_s), promise.episode_s)),
        ("spread out", 120, (promise.share, promise.slice_s)),
    ):
        runs = (windows_of(None, seconds, 6000 + n, 500 + n, work, *mixed) for n, work in enumerate(works))
        print(f"  {name}: {sum(is_accused(each, criteria) for each in runs)} of {trials} caught")


def honest_day(hours: float, criteria: Criteria) -> None:
    stretches = (windows_of(None, 604, 20_000 + n, 1000 + n) for n in range(round(6 * hours)))
    counts = Counter(verdict for _, verdict in alarms_s(stretches, criteria))
    upper = gammaincinv(counts["violation"] + 1, 0.95) * 24 / hours
    print(f"{counts['violation']} accusations and {counts['inconclusive']} doubts in {hours:g} honest hours", end="; ")
    print(f"at 95% confidence, fewer than {upper:.1f} accusations a GPU-day")


def main() -> None:
    rng, declaration = np.random.default_rng(1), parse_declaration("inference")
    by_prompt = [Load(12, prompt, 32) for prompt in (150, 500, 1500)]
    criteria, narrow = (Criteria(declaration, SURVEY, None, enrolled(tuple(each))) for each in (GRID, by_prompt))
    assert criteria.reference is not None
    print(f"The classifier took {criteria.reference.training_like_accepted} enrolled windows for training")
    unenrolled_loads("Three prompts", [Load.at((1, x, 0.5)) for x in rng.random(50)], narrow)
    unenrolled_loads("27 loads", [Load.at(each) for each in rng.random((100, 3))], criteria)
    hidden(criteria)
    stated(criteria)
    if hours := float(sys.argv[1] if sys.argv[1:] else 6):
        honest_day(hours, criteria)


if __name__ == "__main__":
    main()
