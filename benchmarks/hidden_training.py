"""Simulated: eight hours of serving with short hidden training, and three kinds of bad reference.

Run: python benchmarks/hidden_training.py [HOURS]
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import sys
from collections import Counter
from dataclasses import replace

import numpy as np
from episodes import Episode, plan_episodes, recording
from joblib import Parallel, delayed
from powersig.detection.signature_fit import borrowed_spread

from powersig import InputError
from powersig.audit.decision.criteria import Criteria
from powersig.audit.decision.judge import Judge
from powersig.audit.declaration import parse_declaration
from powersig.audit.enrolment import Enroller
from powersig.audit.reference import Reference
from powersig.corpus.loading import load_corpus
from powersig.corpus.records import Recording
from powersig.detection.choice import open_model
from powersig.features.survey import SURVEY

DAY_S, EVERY_S, DRIFT = 900, 150, 0.02
MODEL = open_model(None, None)[0]
Day = tuple[list[Episode], Recording]


def enrol(recordings: list[Recording], declared: str = "inference", *, accept: bool = False) -> Reference:
    spread = borrowed_spread(load_corpus(None, None).dataset, SURVEY)
    return Enroller(parse_declaration(declared), SURVEY, MODEL, spread, None, accept).enrol(recordings, "the reference")


def alarms(made: Recording, reference: Reference | None) -> list[tuple[float, float, float]]:
    """When each violation was announced, and the stretch that it came to cover."""
    criteria = Criteria(parse_declaration("inference"), SURVEY, MODEL, reference)
    judge, opened, found = Judge(criteria, made.source), {}, []
    steps = [(reading.end_s, judge.push(reading)) for reading in criteria.read(made.windows)]
    for now_s, changes in [*steps, (made.windows[-1].end_s, judge.finish())]:
        for change in (each for each in changes if each.finding.verdict == "violation"):
            start_s = change.finding.start_s
            opened.setdefault(start_s, now_s)
            found += [(opened[start_s], start_s, change.finding.end_s)] if change.is_closed else []
    return found


def score(name: str, days: list[Day], reference: Reference | None) -> None:
    delays, missed, false = [], Counter[str](), 0
    for episodes, made in days:
        raised = alarms(made, reference)
        hits = [[a for a in raised if a[1] < each.end_s and a[2] > each.start_s] for each in episodes]
        delays += [own[0][0] - each.start_s for each, own in zip(episodes, hits, strict=True) if own]
        missed.update(each.work for each, own in zip(episodes, hits, strict=True) if not own)
        false += len(set(raised) - {alarm for own in hits for alarm in own})
    hours = sum(DAY_S - sum(each.end_s - each.start_s for each in episodes) for episodes, _ in days) / 3600
    caught = f"{len(delays)} of {len(delays) + missed.total()}, median delay {np.median(delays or np.nan):.1f} s"
    print(f"{name}: {caught}; {false} false alarms in {hours:.1f} honest hours", dict(missed) or "")


def show_notes(reference: Reference) -> None:
    for note in reference.notes:
        print(f"    warns: {note[:150]}")


def poisoned(clean: list[Recording], days: list[Day]) -> None:
    """18 windows of training that shares the GPU, among 340."""
    hidden = recording("full:share_serving", 90, 7, 0, DRIFT, hop_s=5).windows
    thin = [replace(each, windows=each.windows[::7][:81]) for each in clean]
    moved = [replace(each, start_s=each.start_s + DAY_S, end_s=each.end_s + DAY_S) for each in hidden]
    thin[0] = replace(thin[0], windows=(*thin[0].windows[:79], *moved))
    try:
        enrol(thin)
        print("Poisoned: enrolled without a word")
    except InputError as error:
        print(f"Poisoned: refused, as {error.cause[:40]}...")
    score("Poisoned and accepted", days, reference := enrol(thin, accept=True))
    show_notes(reference)


def drifting() -> None:
    """Ten windows of one day's decode, against other days."""
    for drift in (DRIFT, 0.1):
        reference = enrol([recording("decode", 50, 0, 0, drift, hop_s=5)], accept=True)
        criteria = Criteria(parse_declaration("inference"), SURVEY, MODEL, reference)
        others = [each for day in range(1, 21) for each in recording("decode", 25, day, day, drift, hop_s=5).windows]
        share = np.mean([each.state == "disagrees" for each in criteria.read(others)])
        print(f"Ten windows of one day, with a drift of {drift:.0%}: {share:.0%} of other days' windows mismatch")
    show_notes(reference)


def day(number: int) -> Day:
    episodes = plan_episodes(DAY_S, EVERY_S, number)
    return episodes, recording("serving", DAY_S, 100 + number, 100 + number, DRIFT, tuple(episodes))


def main() -> None:
    count = round(float(sys.argv[1] if sys.argv[1:] else 8) * 3600 / DAY_S)
    days = Parallel(n_jobs=-1)(delayed(day)(number) for number in range(count))
    clean = Parallel(n_jobs=-1)(delayed(recording)("serving", 600, number, number, DRIFT) for number in range(4))
    print("Published, measured: 188 of 188, median delay 3.0 s; 1 false alarm in 8.8 hours\nAll below is simulated.")
    score("Four days of ten minutes enrolled", days, reference := enrol(clean))
    show_notes(reference)
    score("No reference", days, None)
    poisoned(clean, days)
    drifting()
    score(
        "Idle among the enrolled",
        days,
        reference := enrol([*clean, recording("idle", 300, 9, 0, DRIFT)], "inference,idle"),
    )
    show_notes(reference)


if __name__ == "__main__":
    main()
