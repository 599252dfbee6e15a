"""The folder that `fetch` fills: a slower copy of each trace, the features of its original, and a manifest."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from powersig.corpus.codec import decode_recording, encode_recording
from powersig.corpus.feature_table import write_feature_table
from powersig.corpus.multirate import extract_at_rates
from powersig.corpus.records import TAG_COLUMNS, Entry, Recording
from powersig.corpus.stores import tags_from_name
from powersig.corpus.study import study_sets
from powersig.dsp.decimation import decimated
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet
from powersig.features.paper import PAPER
from powersig.features.survey import SURVEY, SURVEY_1
from powersig.formats import write_table, write_trace
from powersig.formats.atomic import atomic_write
from powersig.formats.faults import reading
from powersig.trace import Trace

FORMAT = "powersig-fetched"
VERSION = 1


@dataclass(frozen=True)
class Kept:
    """What is left of one original: the rate of its copy, and its `study_sets` at its own rate."""

    copy_rate_hz: float
    rate_hz: float
    recordings: list[Recording]
    survey_version: int = SURVEY.version


@dataclass(frozen=True)
class _Stored:
    """The parts of a file in `features/` that are read back."""

    format_version: int
    rate_hz: float
    copy_rate_hz: float
    sets: list[str]
    features: list[dict[str, Any]]


@dataclass(frozen=True)
class FetchedFolder:
    """A trace is done once its file in `features/` is there, which is written last."""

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
        write_trace(
            replace(copy, read=lambda _: blocks, origin=f"{label}, capture {capture}"), self.copy_of(label, capture)
        )
        body = {"format": FORMAT, "format_version": VERSION, "sha256": sha256, "rate_hz": original.rate_hz}
        body |= {"copy_rate_hz": rate_hz, "sets": _describe(original.rate_hz)}
        with atomic_write(self.path / "features" / label / f"{capture}.json") as stream:
            stream.write(json.dumps({**body, "features": list(map(encode_recording, recordings))}).encode())

    def read(self, label: str, capture: int) -> Kept:
        path = self.path / "features" / label / f"{capture}.json"
        try:
            with reading(path):
                body = msgspec.convert(json.loads(path.read_bytes()), _Stored)
            versions = [each.version for each in (SURVEY, SURVEY_1) if body.sets == _describe(body.rate_hz, each)]
            if body.format_version > VERSION or not versions:
                raise InputError(path, "was written by a powersig with other features", "Use that one, or fetch anew")
            recordings = [decode_recording(each, self._entry(label, capture)) for each in body.features]
            return Kept(body.copy_rate_hz, body.rate_hz, recordings, versions[0])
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
