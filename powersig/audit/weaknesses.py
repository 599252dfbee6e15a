"""What is weak about a reference. `enroll` warns of it, and every report repeats it."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from powersig.audit.loads import Gap
from powersig.audit.reference import Enrolled, Reference
from powersig.corpus.records import Recording
from powersig.features.extract import WindowFeatures
from powersig.formats.faults import listing


def set_aside(recordings: Sequence[Recording], usable: Sequence[Sequence[WindowFeatures]], idle: int) -> list[str]:
    total, notes = sum(len(each.windows) for each in recordings), []
    if idle:
        notes.append(f"{idle} windows of noise alone were set aside: idle time is judged apart, and sets no limit")
    if others := total - idle - sum(map(len, usable)):
        notes.append(f"{others} of {total} windows were set aside as unhealthy, too short or partly idle")
    if lost := [Path(each.source).name for each, kept in zip(recordings, usable, strict=True) if not kept]:
        notes.append(f"nothing was enrolled from {listing(lost, 5)}")
    return notes


def weaknesses(reference: Reference, gaps: Sequence[Gap], *, is_measured: bool) -> list[str]:
    def named(chosen: list[Enrolled]) -> str:
        return listing((each.name for each in chosen), 5)

    notes, workloads = [], reference.workloads
    if reference.training_like_accepted is None:
        notes.append("no classifier suits these features, so the recordings were not screened for training")
    if thin := [each for each in workloads if each.borrowed > 0.5]:
        spread = "the spread between consecutive captures of measured H200 inference" if is_measured else "a guess"
        notes.append(f"there is little of {named(thin)}, so the limit mostly borrows {spread}")
    if undated := [each for each in workloads if each.days < 3]:
        notes.append(
            f"drift is unmeasured for {named(undated)}, and honest work on another day may mismatch. Enrol three days "
            "or more, and name them in a manifest's `day` column"
        )
    if len(workloads) > 1 and (alone := [each for each in workloads if each.recordings == 1]):
        who = named(alone) if len(alone) == 1 else f"each of {named(alone)}"
        notes.append(f"{who} is unlike every other recording and was enrolled as a workload of its own")
    if strays := [each for each in workloads if each.strays]:
        notes.append(
            f"{sum(each.strays for each in strays)} windows of {named(strays)} are unlike all its other recordings. "
            "They were left out, so the same behaviour will mismatch; if it is honest, record more of it"
        )
    if bridged := sum(each.is_bridged for each in gaps):
        notes.append(f"the loads in {bridged} gaps between recordings are interpolated, and are checked more loosely")
    if reference.sequential and (earlier := [each for each in workloads if not each.usual]):
        notes.append(f"evidence does not add up over time for {named(earlier)}, which an earlier release enrolled")
    if passing := reference.known_training_passing:
        notes.append(
            f"the reference is too loose: {len(passing)} of {reference.known_training} known training workloads would "
            f"match it ({listing(passing, 3)})"
        )
    return notes


def recording_advice(reference: Reference) -> Iterator[str]:
    """What to record next, apart from other loads."""
    workloads = reference.workloads
    for wanted, chosen in (
        ("more of {}: there is too little for a limit of its own", [e for e in workloads if e.borrowed > 0.5]),
        ("{} again: one recording cannot show how runs differ", [e for e in workloads if e.recordings == 1]),
        ("{} on other days, until there are three", [e for e in workloads if e.days < 3]),
        ("{} once more, so that evidence can add up for it", [e for e in workloads if not e.usual]),
    ):
        if chosen:
            yield "record " + wanted.format(listing(dict.fromkeys(each.name for each in chosen), 5))
