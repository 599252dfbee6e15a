"""Labelled windows as arrays, ready to fit and score."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from powersig.corpus.records import TAG_COLUMNS, THROUGHPUT_COLUMN, Recording
from powersig.errors import InputError
from powersig.features.columns import column_values
from powersig.features.extract import WindowFeatures, healthy_share
from powersig.features.feature_set import Column, features_of
from powersig.trace import Evidence, Floats, combine_evidence

Texts = NDArray[np.str_]
Indices = NDArray[np.intp]

_TEXTS = ("sources", "labels", "families", "workloads", "kinds", "evidences", "strategies")
_BY_RECORDING = (*_TEXTS, "throughputs", "healthy_shares")
_PARTS = {"too-short": "ends or whole recordings shorter than a window", "gaps": "stretches shorter than a window"}


@dataclass(frozen=True)
class Dataset:
    """Row i of `values` holds the `features` of a window of recording `owners[i]`.

    The arrays from `sources` to `healthy_shares` have one item for each recording. `unusable` counts the recordings
    that were left out for want of a healthy window. `strategies` is empty for genuine work, and `throughputs` NaN
    where the corpus does not say what share of the honest run's speed an evasion keeps.
    """

    name: str
    features: tuple[str, ...]
    values: Floats
    noise_only: NDArray[np.bool_]
    owners: Indices
    sources: Texts
    labels: Texts
    families: Texts
    workloads: Texts
    kinds: Texts
    evidences: Texts
    strategies: Texts
    throughputs: Floats
    healthy_shares: Floats
    unusable: int = 0

    @property
    def evidence(self) -> Evidence:
        return combine_evidence(self.evidences.tolist())

    def select(self, chosen: NDArray[np.bool_]) -> "Dataset":
        """The dataset of some recordings alone."""
        rows = chosen[self.owners]
        return replace(
            self,
            values=self.values[rows],
            noise_only=self.noise_only[rows],
            owners=(np.cumsum(chosen) - 1)[self.owners[rows]],
            **{name: getattr(self, name)[chosen] for name in _BY_RECORDING},
        )

    def join(self, other: "Dataset") -> "Dataset":
        """These recordings and then another dataset's, which has the same features."""
        shifted = replace(other, owners=other.owners + len(self.labels))
        names = ("values", "noise_only", "owners", *_BY_RECORDING)
        joined: dict[str, Any] = {name: np.concatenate([getattr(self, name), getattr(shifted, name)]) for name in names}
        return replace(self, **joined)

    @property
    def genuine(self) -> NDArray[np.bool_]:
        """Mark the recordings that are no evasion."""
        return np.asarray(self.strategies == "")

    def windows(self) -> list[Indices]:
        """The rows of each recording."""
        return np.split(np.argsort(self.owners, kind="stable"), np.cumsum(np.bincount(self.owners))[:-1])

    def digest(self) -> str:
        """A SHA-256 of the values, labels and families, which does not depend on where the files lie."""
        tags = "\n".join(np.char.add(np.char.add(self.labels, ","), self.families)[self.owners])
        return hashlib.sha256(self.values.astype("<f8").tobytes() + tags.encode()).hexdigest()


def build_dataset(
    name: str, recordings: Sequence[Recording], columns: tuple[Column, ...], *, evasions: bool = False
) -> tuple[Dataset, list[str]]:
    """Gather the healthy windows of the genuine recordings, or with `evasions` of all, and say what was set aside."""
    features = features_of(columns)
    noise_only: list[bool] = []
    owners: list[int] = []
    described: list[tuple[str, ...]] = []
    shares: list[float] = []
    throughputs: list[float] = []
    lost: list[Recording] = []
    aside: dict[str, Counter[str]] = {}
    joined = join_rows([each for each in recordings if evasions or not each.tags.is_evasion])
    healthy = [[w.features[name] for name in features] for each in joined for w in each.windows if w.problem is None]
    values = np.array(healthy, float).reshape(-1, len(features))
    possible = np.isfinite(column_values(columns, features, values)).all(axis=1)
    in_turn = iter(np.ravel(possible))
    for recording in joined:
        tags, before = recording.tags, len(noise_only)
        for window in recording.windows:
            if window.problem is None and next(in_turn):
                noise_only.append(window.noise_only)
            else:
                kind = window.problem.kind if window.problem else "impossible values"
                aside.setdefault(kind, Counter())[recording.source] += 1
        if len(noise_only) == before:
            lost.append(recording)
            continue
        owners += [len(described)] * (len(noise_only) - before)
        strategy = (tags.strategy or "unnamed") if tags.is_evasion else ""
        if strategy and tags.label != "training":
            raise InputError(recording.source, f"is an evasion labelled {tags.label}", "Label it training")
        workload = tags.workload or " ".join(filter(None, (tags.family, strategy or tags.kind or tags.label)))
        described.append((recording.source, tags.label, tags.family, workload, tags.kind, recording.evidence, strategy))
        throughputs.append(_throughput(recording) if strategy else np.nan)
        shares.append(healthy_share(recording.windows))

    notes = [
        f"{counts.total()} {_PARTS.get(kind, 'windows')} were set aside ({kind}), in {_some(list(counts))}"
        for kind, counts in aside.items()
    ]
    if lost:
        notes.append(f"nothing usable is left of {_some([recording.source for recording in lost])}")
    left_out = Counter(each.tags.strategy or "unnamed" for each in recordings if each.tags.is_evasion)
    if left_out and not evasions:
        what = f"{left_out.total()} evasion recordings or rows ({', '.join(left_out)})"
        notes.append(f"{what} were left out: only genuine work is fitted and scored")
    if len(lost) > len(described) or not noise_only:
        cause = "; ".join(notes) if not lost else f"{lost[0].source} is {lost[0].windows[0].problem}"
        mend = "Check that --set and --window suit the recordings, and that all come from one kind of sensor"
        raise InputError(name, f"only {len(described)} recordings have a usable window ({cause})", mend)
    dataset = Dataset(
        name,
        features,
        values[possible],
        np.array(noise_only),
        np.array(owners),
        **dict(zip(_TEXTS, map(np.array, zip(*described, strict=True)), strict=True)),
        throughputs=np.array(throughputs),
        healthy_shares=np.array(shares),
        unusable=len(lost),
    )
    return dataset, notes + _copies(dataset)


def _throughput(recording: Recording) -> float:
    text = recording.tags.other.get(THROUGHPUT_COLUMN, "")
    try:
        share = float(text or "nan")
    except ValueError:
        share = -1
    # A little over 1 happens: a disguise can be as fast as the honest run.
    if share < 0 or share > 2:
        raise InputError(recording.source, f"{text!r} does not suit {THROUGHPUT_COLUMN}", "Give a share, such as 0.45")
    return share


def join_rows(recordings: list[Recording]) -> list[Recording]:
    """Table rows with the same source and tags are windows of one recording, if they start at different times."""
    parts: list[tuple[Recording, list[WindowFeatures]]] = []
    latest: dict[tuple[str, ...], tuple[list[WindowFeatures], set[float]]] = {}
    for each in recordings:
        key, start_s = (each.source, *(getattr(each.tags, name) for name in TAG_COLUMNS)), each.windows[0].start_s
        if each.sensor is not None or key not in latest or start_s in latest[key][1]:
            latest[key] = ([], set())
            parts.append((each, latest[key][0]))
        latest[key][0].extend(each.windows)
        latest[key][1].add(start_s)
    return [replace(first, windows=tuple(windows)) for first, windows in parts]


def _copies(dataset: Dataset) -> list[str]:
    """Warn of a window that stands in two families, since it would be tested on after being learnt."""
    seen: dict[bytes, str] = {}
    for row, family in zip(dataset.values, dataset.families[dataset.owners].tolist(), strict=True):
        if (first := seen.setdefault(row.tobytes(), family)) != family:
            return [
                f"the families {first} and {family} hold the same window, which leaks between folds and inflates scores"
            ]
    return []


def _some(sources: list[str]) -> str:
    return sources[0] if len(sources) == 1 else f"{sources[0]} and {len(sources) - 1} more"
