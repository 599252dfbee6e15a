"""Read labelled corpora into arrays of windows, ready to fit and score."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from powersig.corpus.columns import with_table_columns
from powersig.corpus.extraction import choose_feature_set, extract_sources
from powersig.corpus.records import TAG_COLUMNS, THROUGHPUT_COLUMN, Recording
from powersig.corpus.sources import EMBEDDED_TABLES, Inputs, InputSource, open_sources, protect_inputs
from powersig.errors import InputError
from powersig.features.extract import WindowFeatures, healthy_share
from powersig.features.feature_set import Column, FeatureChoice, FeatureSet, column_values, features_of
from powersig.features.joined import join_sets, members, with_all_columns
from powersig.features.registry import BUILT_IN_NAMES, get_feature_set, stored_feature_set
from powersig.features.rescue_rules import DIPS_SUFFIX, rescue_rule, with_dips
from powersig.features.structure import without_structure
from powersig.parallel import Progress
from powersig.trace import Evidence, Floats, ReadOptions, combine_evidence

Texts = NDArray[np.str_]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]
# Given the sources and the set that was chosen for them: the set to compute, and the columns to keep of it.
Purpose: TypeAlias = Callable[[Sequence[InputSource], FeatureSet], tuple[FeatureSet, tuple[Column, ...]]]

_TEXTS = ("sources", "labels", "families", "workloads", "kinds", "evidences", "strategies")
_BY_RECORDING = (*_TEXTS, "throughputs", "healthy_shares")
_TELLING_VALUES = 4  # two windows with this many fractional features do not agree in all of them by chance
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
    noise_only: Mask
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

    def select(self, chosen: Mask) -> "Dataset":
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
    def genuine(self) -> Mask:
        """Mark the recordings that are no evasion."""
        return np.asarray(self.strategies == "")

    def windows(self) -> list[Indices]:
        """The rows of each recording."""
        return np.split(np.argsort(self.owners, kind="stable"), np.cumsum(np.bincount(self.owners))[:-1])

    def digest(self) -> str:
        """A SHA-256 of the values, labels and families, which does not depend on where the files lie."""
        tags = "\n".join(np.char.add(np.char.add(self.labels, ","), self.families)[self.owners])
        return hashlib.sha256(self.values.astype("<f8").tobytes() + tags.encode()).hexdigest()


@dataclass(frozen=True)
class LabelledCorpus:
    """A corpus that is ready to fit or score, with the base names of its parts and the dataset's recordings."""

    dataset: Dataset
    feature_set: FeatureSet
    names: tuple[str, ...]
    warnings: tuple[str, ...]
    errors: tuple[InputError, ...]
    recordings: Sequence[Recording] = ()


def load_corpus(
    corpora: Inputs | None,
    feature_set: FeatureChoice | None,
    *,
    purpose: Purpose | None = None,
    evasions: bool = False,
    outputs: Sequence[str | os.PathLike[str] | None] = (),
    rescue: bool = False,
    structure: bool = False,
    window_s: float | None = None,
    hop_s: float | None = None,
    options: ReadOptions | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> LabelledCorpus:
    """Read labelled corpora, by default the embedded measurements, for fitting or for another `purpose`.

    With `rescue`, the dataset also gets the features of the best rescue rule that the corpus allows. With
    `structure`, those features of `survey+structure` are columns too, and not kept for a waveform part.
    """
    chosen = None if feature_set is None else get_feature_set(feature_set)
    given = EMBEDDED_TABLES if corpora is None else corpora
    sources = open_sources(given, options or ReadOptions(), feature_set=chosen, labelled=True)
    for out in filter(None, outputs):
        protect_inputs(out, sources)
    chosen, unused = with_table_columns(sources, chosen)
    chosen = choose_feature_set(sources, chosen, window_s)
    chosen = with_all_columns(chosen) if structure else chosen
    wants_dips = rescue and not any(source.table for source in sources) and DIPS_SUFFIX not in chosen.name
    if wants_dips and stored_feature_set(chosen.name, chosen.names):
        first, *others = members(chosen)
        chosen = join_sets([with_dips(without_structure(first)), *others])
    columns = columns_with_rescue(chosen) if rescue else chosen.columns
    if purpose:
        chosen, columns = purpose(sources, chosen)
    found = extract_sources(
        sources, chosen, needed=features_of(columns), hop_s=hop_s, strict_tables=True, jobs=jobs, progress=progress
    )
    if not found.recordings:
        raise found.errors[0]
    names = base_names(source.name for source in sources)
    name = ", ".join(names if corpora is None else (source.name for source in sources))
    dataset, set_aside, kept = _gather(name, found.recordings, columns, evasions)
    refuse_copies(kept)
    return LabelledCorpus(dataset, chosen, names, (*found.warnings, *set_aside, *unused), found.errors, kept)


def columns_with_rescue(feature_set: FeatureSet) -> tuple[Column, ...]:
    """A set's own columns, and those of its rescue rule if it has one."""
    rule = rescue_rule(feature_set)
    return (*feature_set.columns, *(rule.columns if rule else ()))


def base_names(paths: Iterable[str]) -> tuple[str, ...]:
    """What results call some corpora. It does not depend on where they lie."""
    return tuple(Path(path).resolve().name for path in paths)


def healthy_values(windows: Sequence[WindowFeatures], features: Sequence[str]) -> Floats:
    """A row of the named features for each window. That of a window with a problem is NaN."""
    rows = [[np.nan if window.problem else window.features[name] for name in features] for window in windows]
    return np.array(rows, float).reshape(-1, len(features))


def build_dataset(
    name: str, recordings: Sequence[Recording], columns: tuple[Column, ...], *, evasions: bool = False
) -> tuple[Dataset, list[str]]:
    """Gather the healthy windows of the genuine recordings, or with `evasions` of all, and say what was set aside."""
    return _gather(name, recordings, columns, evasions)[:2]


def _gather(
    name: str, recordings: Sequence[Recording], columns: tuple[Column, ...], evasions: bool
) -> tuple[Dataset, list[str], list[Recording]]:
    joined = join_rows([each for each in recordings if evasions or not each.tags.is_evasion])
    features, windows = features_of(columns), [window for each in joined for window in each.windows]
    owners = np.array([number for number, each in enumerate(joined) for _ in each.windows], np.intp)
    values = healthy_values(windows, features)
    usable = np.asarray(np.isfinite(column_values(columns, features, values)).all(axis=1))
    is_kept = np.isin(np.arange(len(joined)), owners[usable])
    kept, lost = list(compress(joined, is_kept)), list(compress(joined, ~is_kept))
    described = [_describe(each) for each in kept]

    aside = defaultdict(list)
    for window, owner in zip(compress(windows, ~usable), owners[~usable], strict=True):
        aside[window.problem.kind if window.problem else "impossible values"].append(joined[owner])
    notes = [
        f"{len(own)} {_PARTS.get(kind, 'windows')} were set aside ({kind}), in {_some(own)}"
        for kind, own in aside.items()
    ]
    if lost:
        notes.append(f"nothing usable is left of {_some(lost)}")
    left_out = Counter(each.tags.evasion for each in recordings if each.tags.is_evasion)
    if left_out and not evasions:
        what = f"{left_out.total()} evasion recordings or rows ({', '.join(left_out)})"
        notes.append(f"{what} were left out: only genuine work is fitted and scored")
    if len(lost) > len(kept) or not kept:
        cause = "; ".join(notes) if not lost else f"{lost[0].source} is {lost[0].windows[0].problem}"
        mend = "Check that --set and --window suit the recordings, and that all come from one kind of sensor"
        raise InputError(name, f"only {len(kept)} recordings have a usable window ({cause})", mend)

    by_recording: Any = dict(zip(_BY_RECORDING, map(np.array, zip(*described, strict=True)), strict=True))
    noise_only = np.array([window.noise_only for window in windows])[usable]
    owners = (np.cumsum(is_kept) - 1)[owners[usable]]
    dataset = Dataset(name, features, values[usable], noise_only, owners, **by_recording, unusable=len(lost))
    return dataset, notes, kept


def _describe(recording: Recording) -> tuple[object, ...]:
    """A recording's item in each array of `_BY_RECORDING`."""
    source, tags, strategy = recording.source, recording.tags, recording.tags.evasion
    if strategy and tags.label != "training":
        raise InputError(source, f"is an evasion labelled {tags.label}", "Label it training")
    workload = tags.workload or " ".join(filter(None, (tags.family, strategy or tags.kind or tags.label)))
    shares = _throughput(recording) if strategy else np.nan, healthy_share(recording.windows)
    return source, tags.label, tags.family, workload, tags.kind, recording.evidence, strategy, *shares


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


def refuse_copies(recordings: Iterable[Recording]) -> None:
    """Refuse a window that stands in two recordings. It would count twice, or be tested on after being learnt.

    The built-in features decide where there are any, as a copy may have been given own columns afresh. A few whole
    numbers can agree by chance, so those are a copy only under the same name.
    """
    seen: dict[tuple[bytes, str], Recording] = {}
    for each in recordings:
        for features in (window.features for window in each.windows if not window.problem):
            built_in = [value for name, value in features.items() if name in BUILT_IN_NAMES]
            row = np.array(built_in if len(built_in) >= _TELLING_VALUES else [*features.values()]).clip(-1e30, 1e30)
            name = f"{each.tags.workload} {each.tags.capture}" if each.tags.capture else each.source
            key = row.astype(np.float32).tobytes(), "" if np.count_nonzero(row % 1) >= _TELLING_VALUES else name
            if (first := seen.setdefault(key, each)) is not each:
                families = dict.fromkeys((first.tags.family, each.tags.family))
                harm = f"leaks between the families {' and '.join(families)}" if len(families) > 1 else "counts twice"
                raise InputError(each.source, f"is a duplicate of {first.source}, and so {harm}", "Give each only once")


def _some(recordings: Iterable[Recording]) -> str:
    first, *more = dict.fromkeys(each.source for each in recordings)
    return f"{first} and {len(more)} more" if more else first
