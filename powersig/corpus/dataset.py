"""Labelled windows as arrays, ready to fit and score."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from powersig.corpus.records import Recording
from powersig.errors import InputError
from powersig.features.columns import column_values
from powersig.features.feature_set import Column, features_of
from powersig.trace import Evidence, Floats, combine_evidence

Texts = NDArray[np.str_]
Indices = NDArray[np.intp]

_PARTS = {"too-short": "ends or whole recordings shorter than a window", "gaps": "stretches shorter than a window"}


@dataclass(frozen=True)
class Dataset:
    """Row i of `values` holds the `features` of a window of recording `owners[i]`.

    `sources`, `labels`, `families` and `workloads` have one item for each recording.
    """

    name: str
    features: tuple[str, ...]
    values: Floats
    owners: Indices
    sources: Texts
    labels: Texts
    families: Texts
    workloads: Texts
    evidence: Evidence

    def select(self, chosen: NDArray[np.bool_]) -> "Dataset":
        """The dataset of some recordings alone."""
        rows = chosen[self.owners]
        return replace(
            self,
            values=self.values[rows],
            owners=(np.cumsum(chosen) - 1)[self.owners[rows]],
            sources=self.sources[chosen],
            labels=self.labels[chosen],
            families=self.families[chosen],
            workloads=self.workloads[chosen],
        )

    def digest(self) -> str:
        """A SHA-256 of the values, labels and families, which does not depend on where the files lie."""
        tags = "\n".join(np.char.add(np.char.add(self.labels, ","), self.families)[self.owners])
        return hashlib.sha256(self.values.astype("<f8").tobytes() + tags.encode()).hexdigest()


def build_dataset(name: str, recordings: Sequence[Recording], columns: tuple[Column, ...]) -> tuple[Dataset, list[str]]:
    """Gather the healthy windows of the genuine recordings, and say what was set aside.

    Table rows with the same source and tags are windows of one recording.
    """
    features = features_of(columns)
    rows: list[list[float]] = []
    keys: list[tuple[str, ...]] = []
    evidence: set[Evidence] = set()
    aside: dict[str, Counter[str]] = {}
    for recording in recordings:
        tags = recording.tags
        if tags.is_evasion:
            continue
        workload = tags.workload or " ".join(filter(None, (tags.family, tags.kind or tags.label)))
        for window in recording.windows:
            row = [window.features[feature] for feature in features] if window.problem is None else None
            if row is not None and np.isfinite(column_values(columns, features, np.array([row]))).all():
                rows.append(row)
                keys.append((recording.source, tags.label, tags.family, workload, tags.capture))
                evidence.add(recording.evidence)
            else:
                kind = window.problem.kind if window.problem else "impossible values"
                aside.setdefault(kind, Counter())[recording.source] += 1

    notes = [
        f"{counts.total()} {_PARTS.get(kind, 'windows')} were set aside ({kind}), in {_some(list(counts))}"
        for kind, counts in aside.items()
    ]
    if lost := sorted({source for counts in aside.values() for source in counts} - {key[0] for key in keys}):
        notes.append(f"nothing usable is left of {_some(lost)}")
    if evasions := sum(recording.tags.is_evasion for recording in recordings):
        notes.append(f"{evasions} evasion recordings or rows were left out: only genuine work is fitted and scored")
    if not rows:
        first = next((f"{r.source} is {w.problem}" for r in recordings for w in r.windows if w.problem), None)
        cause = f"has no usable window ({first or '; '.join(notes)})"
        raise InputError(name, cause, "Check that --set and --window suit the recordings")
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    sources, labels, families, workloads, _ = (np.array(texts) for texts in zip(*numbers, strict=True))
    owners = np.array([numbers[key] for key in keys])
    dataset = Dataset(
        name, features, np.array(rows), owners, sources, labels, families, workloads, combine_evidence(evidence)
    )
    return dataset, notes


def _some(sources: list[str]) -> str:
    return sources[0] if len(sources) == 1 else f"{sources[0]} and {len(sources) - 1} more"
