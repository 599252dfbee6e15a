"""`classify`: label recordings with a model."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from powersig.corpus.extraction import extract_sources
from powersig.corpus.sources import Inputs, is_frame, open_sources
from powersig.detection.model import Classification, by_label, classify_recording
from powersig.detection.model_file import ModelChoice, open_model
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet
from powersig.interop import frame_of
from powersig.parallel import Progress
from powersig.trace import INCONCLUSIVE, Evidence, ReadOptions

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True)
class Classifications:
    """A result for each recording or table row, in order. `evidence` is what the model rests on.

    An input that could not be read is in `errors`, and among the results as `inconclusive` with its `error` set.
    """

    results: tuple[Classification, ...]
    evidence: Evidence
    warnings: tuple[str, ...]
    errors: tuple[InputError, ...]
    _index: Any = field(default=None, repr=False, compare=False)

    def to_frame(self) -> "DataFrame":
        """A row for each result, in order. If the input was one DataFrame, this has its index."""
        frame = frame_of(self.results, Classification, without=("windows",))
        return frame if self._index is None else frame.set_axis(self._index)


def classify(
    inputs: Inputs,
    *,
    model: ModelChoice = None,
    feature_set: str | FeatureSet | None = None,
    hop_s: float | None = None,
    options: ReadOptions | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Classifications:
    """Say of each input whether it shows training, inference or non-AI work, or why that cannot be told.

    `inputs` are paths of recordings or corpora, traces, or DataFrames. `model` defaults to the shipped one.
    `feature_set` is needed only for a model that was trained on a researcher's own. A bad model raises
    `InputError`; a bad file does not.
    """
    loaded, chosen = open_model(model, feature_set)
    sources = open_sources(inputs, options or ReadOptions(), feature_set=chosen)
    found = extract_sources(
        sources, chosen, needed=loaded.detector.features, hop_s=hop_s, cover_end=True, jobs=jobs, progress=progress
    )
    results = tuple(
        Classification(
            each.source, INCONCLUSIVE, by_label(), f"not read: {each.cause}", loaded.evidence, error=str(each)
        )
        if isinstance(each, InputError)
        else classify_recording(loaded, each)
        for each in found.outcomes
    )
    index = inputs.index if is_frame(inputs) and len(inputs) == len(results) else None
    warnings = found.warnings if sources else ("there were no inputs",)
    return Classifications(results, loaded.evidence, warnings, found.errors, index)
