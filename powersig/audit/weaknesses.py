"""What is weak about a reference, and what to record next. `enroll` says both, and every report repeats them."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from scipy.sparse.csgraph import minimum_spanning_tree

from powersig.audit.decision.fitting import Sample
from powersig.audit.decision.rules import Rules
from powersig.audit.reference import Enrolled, Origin, Reference
from powersig.corpus.records import Recording
from powersig.detection.scorers import squared_distances
from powersig.features.extract import WindowFeatures
from powersig.formats.files import listing

_MOST_GAPS = 6
_ENOUGH_DAYS = 3


def set_aside(recordings: Sequence[Recording], usable: Sequence[Sequence[WindowFeatures]], idle: int) -> list[str]:
    total, notes = sum(len(each.windows) for each in recordings), []
    if idle:
        notes.append(f"{idle} windows of noise alone were set aside: idle time is judged apart, and sets no limit")
    if others := total - idle - sum(map(len, usable)):
        notes.append(f"{others} of {total} windows were set aside as unhealthy, too short or partly idle")
    if lost := [Path(each.source).name for each, kept in zip(recordings, usable, strict=True) if not kept]:
        notes.append(f"nothing was enrolled from {listing(lost, 5)}")
    return notes


def weaknesses(reference: Reference) -> Iterator[str]:
    workloads, passing = reference.workloads, reference.known_training_passing
    for share, chosen in (
        ("it", [each for each in workloads if each.passes_for_training == 1]),
        ("that part of it", [each for each in workloads if 0 < each.passes_for_training < 1]),
    ):
        if chosen:
            what = _named(chosen) if share == "it" else f"part of {_named(chosen)}"
            yield f"known training ({listing(passing, 3)}) cannot be told from {what}, so {share} clears nothing"
    if not reference.known_training and any(each.label != "training" for each in workloads):
        yield "no training was tried on it, so training that draws like power may pass. Record some for --training"
    if reference.training_like_accepted is None:
        yield "no classifier suits these features, so the recordings were not screened for training"
    if reference.signature.units is not None:
        yield "these readings have no fixed scale, so theirs was measured on the first recordings that were enrolled"
    if undated := [each for each in workloads if each.days < _ENOUGH_DAYS]:
        yield (
            f"drift is unmeasured for {_named(undated)}, and honest work on another day may not be cleared. Enrol "
            "three days or more, and name them in a manifest's `day` column"
        )
    if strays := [each for each in workloads if each.strays]:
        yield (
            f"some windows of {_named(strays)} are unlike all other recordings, {sum(e.strays for e in strays)} in all. "
            "They were left out, so the same behaviour will not be cleared; if it is honest, record more of it"
        )


def advice(reference: Reference, sample: Sample, rules: Rules) -> Iterator[str]:
    """What to record next: the widest gaps between loads first."""
    gaps = sorted(_gaps(reference, sample, rules), key=lambda each: -each[0])
    for _, one, other in gaps[:_MOST_GAPS]:
        shared = [name for name in one.load if name in other.load and one.load != other.load]
        between = ", ".join(
            f"{name} {float(f'{math.sqrt(one.load[name] * other.load[name]):.2g}'):g}" for name in shared
        )
        yield (
            f"the loads between {_with_load(one)} and {_with_load(other)} are thin, and may not be cleared. "
            f"Record {between or 'a load halfway'}"
        )
    workloads = reference.workloads
    if not gaps and len({tuple(sorted(origin.load.items())) for each in workloads for origin in each.origins}) == 1:
        yield (
            "only the loads that these recordings show are covered. If request rates, batches or lengths will vary, "
            "record the lightest load, the heaviest and some between, under one `workload` in a manifest"
        )
    runs = [len({origin.run for origin in each.origins}) for each in workloads]
    enough = 2 if math.isinf(rules.repeats) else rules.repeats
    if few := [each for each, count in zip(workloads, runs, strict=True) if count < enough]:
        yield f"record {_named(few)} again: it takes {enough:g} runs to show how runs differ"
    if undated := [each for each in workloads if each.days < _ENOUGH_DAYS]:
        yield f"record {_named(undated)} on other days, until there are three"


def _gaps(reference: Reference, sample: Sample, rules: Rules) -> Iterator[tuple[float, Origin, Origin]]:
    """The neighbouring recordings of a workload that lie more than the near limit apart, with their distance."""
    points, first = sample.scale.coordinates(sample.examples.rows), 0
    for workload in reference.workloads:
        numbers = range(first, first := first + workload.recordings)
        medians = np.array([np.median(points[sample.examples.recording == each], axis=0) for each in numbers])
        tree = minimum_spanning_tree(np.sqrt(squared_distances(medians, medians)) + 1e-6).tocoo()
        for one, other, apart in zip(tree.row, tree.col, tree.data, strict=True):
            if apart > rules.fixed.near:
                yield apart, workload.origins[min(one, other)], workload.origins[max(one, other)]


def _named(workloads: Sequence[Enrolled]) -> str:
    return listing((each.name for each in workloads), 5)


def _with_load(origin: Origin) -> str:
    load = ", ".join(f"{name} {value:g}" for name, value in origin.load.items())
    return f"{origin.source} ({load})" if load else origin.source
