"""Keep training out of a reference: whatever is enrolled will pass every later audit."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from powersig.audit.declaration import IDLE
from powersig.corpus.records import Recording
from powersig.detection.model import Model
from powersig.errors import InputError
from powersig.features.extract import WindowFeatures
from powersig.formats.files import listing

# A classifier misjudges about this share of varied, honest serving. The published poisoning took 5% of the windows.
_TOLERATED = 0.01
_ACCEPT = "Leave those recordings out, or pass --accept-training-like if you know what ran; every report will say so"


@dataclass(frozen=True)
class Screened:
    """The `windows` to enrol of each recording. `accepted` of them look like undeclared training; None if nothing could
    tell. `training_like` counts, for each recording, those that the classifier takes for training."""

    windows: list[list[WindowFeatures]]
    accepted: int | None
    training_like: list[int]
    notes: tuple[str, ...] = ()


def screen(
    recordings: Sequence[Recording],
    usable: list[list[WindowFeatures]],
    declared: Sequence[str],
    model: Model | None,
    name: str,
    *,
    accept: bool,
) -> Screened:
    """Stop at windows that look like undeclared training, unless they are accepted or are few enough to leave out."""
    for each in recordings:
        if each.tags.label not in ("", "training", *declared, *(["non-ai"] if IDLE in declared else [])):
            cause = f"is labelled {each.tags.label}, which is not declared"
            raise InputError(each.source, cause, "Leave it out, or add that label to --declared")
    windows = list(chain(*usable))
    if not windows:
        return Screened(usable, 0, [])
    owners = np.repeat(np.arange(len(usable)), [len(each) for each in usable])
    suspect = labelled = np.array([each.tags.label == "training" for each in recordings])[owners]
    if model:
        detector = model.part_for(*(window.features for window in windows)).detector
        values = np.array([[window.features[feature] for feature in detector.features] for window in windows])
        # The forced choice counts: training that is hidden among serving is often unfamiliar too.
        suspect = labelled | (detector.predict(detector.features, values).probabilities.argmax(axis=1) == 0)
    counts = np.bincount(owners[suspect], minlength=len(usable)).tolist()
    if "training" in declared:
        return Screened(usable, 0, counts)
    if accept or not suspect.any():
        return Screened(usable, sum(counts) if model or suspect.any() else None, counts)
    firsts = np.flatnonzero(suspect)[np.unique(owners[suspect], return_index=True)[1]]
    where = listing((f"{recordings[owners[n]].source[-45:]} from {windows[n].start_s:g} s" for n in firsts), 5)
    found = f"{suspect.sum()} of {len(windows)} windows look like training ({where})"
    kept = [list(each) for each in usable]
    for number in np.flatnonzero(suspect) if suspect.mean() <= _TOLERATED else ():
        odd, own = windows[number], kept[owners[number]]
        own[:] = [each for each in own if each.end_s <= odd.start_s or each.start_s >= odd.end_s]
    if suspect.mean() > _TOLERATED or labelled.any() or not all(kept):
        raise InputError(name, found, _ACCEPT)
    return Screened(kept, 0, [0] * len(kept), (f"{found}. They were left out, with those that overlap them",))
