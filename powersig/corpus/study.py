"""The corpus that `reproduce` scores: features for two recipes at each of the paper's rates.

They come from recordings, or from the folder that `fetch` fills while it has each original.
"""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from powersig.corpus.cache import decode_recording, encode_recording
from powersig.corpus.dataset import LabelledCorpus, base_names, build_dataset, columns_with_rescue, load_corpus
from powersig.corpus.rates import extract_at_rates, read_at_rates, suits_probe_sets
from powersig.corpus.records import TAG_COLUMNS, Entry, Recording, open_each, tags_from_name
from powersig.corpus.sources import open_sources
from powersig.corpus.tables import write_feature_table
from powersig.dsp.copies import decimated
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet
from powersig.features.paper import PAPER
from powersig.features.rescue_rules import with_dips
from powersig.features.survey import SUB20K, SURVEY, SURVEY_1, ZERO_BIN_FEATURES
from powersig.formats import write_table, write_trace
from powersig.formats.files import atomic_write, reading
from powersig.parallel import Progress
from powersig.trace import ReadOptions, Trace

FORMAT = "powersig-fetched"
VERSION = 1
H200_RATE_HZ = 9_765_625.0
# The paper gives only the ends of its decimation study. Steps of four lead from one to the other.
_RATES_HZ = tuple(H200_RATE_HZ / 4**step for step in range(5))


def study_sets(rate_hz: float, survey: FeatureSet = SURVEY) -> list[tuple[float, FeatureSet]]:
    """`survey` at a recording's own rate, and the paper's set and powersig's at that and at each lower rate."""
    lower = [(each, chosen) for each in _RATES_HZ if each < 0.99 * rate_hz for chosen in (PAPER, SUB20K)]
    return [(rate_hz, survey), (rate_hz, with_dips(PAPER)), (rate_hz, with_dips(SUB20K)), *lower]


@dataclass(frozen=True)
class FetchedTrace:
    """What is left of one original: the rate of its copy, and its `study_sets` at its own rate."""

    copy_rate_hz: float
    rate_hz: float
    recordings: list[Recording]
    survey_version: int


@dataclass(frozen=True)
class _FeaturesFile:
    """The parts of a file in `features/` that are read back."""

    format_version: int
    rate_hz: float
    copy_rate_hz: float
    sets: list[str]
    features: list[dict[str, Any]]


@dataclass(frozen=True)
class FetchedFolder:
    """A slower copy of each trace, the features of its original, and a manifest.

    A trace is done once its file in `features/` is there, which is written last.
    """

    path: Path

    @property
    def originals(self) -> Path:
        return self.path / "originals"

    def done(self) -> list[tuple[str, int]]:
        """The label and the capture of each trace that is done."""
        marks = (each for each in self.path.glob("features/*/*.json") if each.stem.isdecimal())
        found = sorted((each.parent.name, int(each.stem)) for each in marks)
        return [each for each in found if self.copy_of(*each).is_file()]

    def copy_of(self, label: str, capture: int) -> Path:
        return self.path / "traces" / label / f"{capture}.npy"

    def _entry(self, label: str, capture: int) -> Entry:
        path = str(self.copy_of(label, capture))
        return Entry(path, path, tags=replace(tags_from_name(label), capture=str(capture)))

    def keep(self, label: str, capture: int, original: Trace, rate_hz: float, sha256: str | None) -> None:
        sets = study_sets(original.rate_hz)
        recordings = extract_at_rates(self._entry(label, capture), original, sets=sets)
        (copy,) = decimated(original, [min(rate_hz, original.rate_hz)])
        # The originals are float16 too, and it halves the disk that is needed.
        blocks = [replace(block, samples=block.samples.astype(np.float16)) for block in copy.blocks()]
        origin = f"{label}, capture {capture}"
        write_trace(replace(copy, read=lambda _: blocks, origin=origin), self.copy_of(label, capture))
        body = {"format": FORMAT, "format_version": VERSION, "sha256": sha256, "rate_hz": original.rate_hz}
        body |= {"copy_rate_hz": rate_hz, "sets": _describe(original.rate_hz)}
        with atomic_write(self.path / "features" / label / f"{capture}.json") as stream:
            stream.write(json.dumps({**body, "features": list(map(encode_recording, recordings))}).encode())

    def read(self, label: str, capture: int) -> FetchedTrace:
        path = self.path / "features" / label / f"{capture}.json"
        try:
            with reading(path):
                body = msgspec.convert(json.loads(path.read_bytes()), _FeaturesFile)
            versions = [each.version for each in (SURVEY, SURVEY_1) if body.sets == _describe(body.rate_hz, each)]
            if body.format_version > VERSION or not versions:
                raise InputError(path, "was written by a powersig with other features", "Use that one, or fetch anew")
            recordings = [decode_recording(each, self._entry(label, capture)) for each in body.features]
            return FetchedTrace(body.copy_rate_hz, body.rate_hz, recordings, versions[0])
        except (LookupError, TypeError, ValueError, msgspec.ValidationError) as error:
            raise InputError(path, "is damaged", "Delete it, and run `powersig fetch` again") from error

    def write_index(self, done: Sequence[tuple[str, int]]) -> None:
        """manifest.csv makes the folder a corpus, and paper.csv holds the paper's features at the full rate."""
        entries = [self._entry(*each) for each in done]
        rows = ({"path": Path(e.source).relative_to(self.path).as_posix(), **e.tags.columns()} for e in entries)
        write_table(self.path / "manifest.csv", ["path", *TAG_COLUMNS], rows)
        write_feature_table(self.path / "paper.csv", [self.read(*each).recordings[1] for each in done], PAPER)


def _describe(rate_hz: float, survey: FeatureSet = SURVEY) -> list[str]:
    return [f"{each.name} v{each.version} at {own_hz:.10g}" for own_hz, each in study_sets(rate_hz, survey)]


@dataclass(frozen=True)
class StudyCorpus:
    """`by_rate` holds the corpus for the paper's recipe and for powersig's, fastest first. A table has no rate.

    `survey` holds the features that can be compared with the embedded rows, and `notes` the limits of that.
    """

    by_rate: dict[float | None, tuple[LabelledCorpus, LabelledCorpus]]
    survey: Sequence[Recording]
    notes: tuple[str, ...] = ()


def open_study(
    corpus: str | os.PathLike[str] | None, options: ReadOptions, jobs: int | None, progress: Progress | None
) -> StudyCorpus:
    """A folder that `fetch` filled has the features of its originals. Other recordings are decimated here."""
    if corpus is not None and (done := (folder := FetchedFolder(Path(corpus))).done()):
        kept = [folder.read(*each) for each in done]
        if len(rates := {each.rate_hz for each in kept}) > 1:
            raise InputError(corpus, "holds originals of several rates", "Fetch it anew")
        study = _assemble(os.fspath(corpus), study_sets(rates.pop()), [each.recordings for each in kept], ())
        if earlier := sum(each.survey_version != SURVEY.version for each in kept):
            note = (
                f"{earlier} of {len(kept)} traces were fetched with survey version 1, which leaves 0 Hz out of "
                f"{', '.join(ZERO_BIN_FEATURES)}. Those differ from the embedded rows; no score depends on them."
            )
            return replace(study, notes=(note,))
        return study
    entries = () if corpus is None else open_sources(corpus, options, labelled=True)[0].entries
    if corpus is None or (rate_hz := _common_rate(entries)) is None:
        found = load_corpus(corpus, None, evasions=True, rescue=True, options=options, jobs=jobs, progress=progress)
        return StudyCorpus({None: (found, found)}, ())
    sets = study_sets(rate_hz)
    return _assemble(os.fspath(corpus), sets, *read_at_rates(entries, sets, jobs=jobs, progress=progress))


def _assemble(
    name: str,
    sets: Sequence[tuple[float, FeatureSet]],
    read: Sequence[Sequence[Recording]],
    errors: tuple[InputError, ...],
) -> StudyCorpus:
    def labelled(place: int) -> LabelledCorpus:
        chosen, recordings = sets[place][1], [each[place] for each in read]
        dataset, notes = build_dataset(name, recordings, columns_with_rescue(chosen), evasions=True)
        warnings = (*(f"{each.source}: {warning}" for each in recordings for warning in each.warnings), *notes)
        return LabelledCorpus(dataset, chosen, base_names([name]), warnings, errors)

    by_rate: dict[float | None, tuple[LabelledCorpus, LabelledCorpus]]
    by_rate = {sets[place][0]: (labelled(place), labelled(place + 1)) for place in range(1, len(sets), 2)}
    return StudyCorpus(by_rate, [each[0] for each in read])


def _common_rate(entries: Sequence[Entry]) -> float | None:
    """The rate of the slowest recording. None unless all are a probe's."""
    rates = [trace.rate_hz if suits_probe_sets(trace, trace.rate_hz) else 0 for trace in open_each(entries)]
    return min(rates, default=0) or None
