"""A trained model: its classifiers, the features that they need, and their joint predictions."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from powersig.corpus.dataset import Indices, Mask, Texts, healthy_values
from powersig.corpus.sources import InputSource
from powersig.detection.novelty import NearestExamples, Neighbourhood, combine_novelty
from powersig.detection.rules import LabelRule, Rescue, ScoredWindows
from powersig.detection.scorers import ClassScorer, softmax
from powersig.dsp.health import Problem
from powersig.errors import InputError
from powersig.features.extract import WindowFeatures
from powersig.features.feature_set import Column, FeatureSet, column_values, features_of
from powersig.features.joined import with_all_columns
from powersig.features.registry import in_version, stored_feature_set
from powersig.features.structure import with_structure, without_structure
from powersig.trace import LABELS, Evidence, Floats, Sensor

WAVEFORM, TABLE, BOTH = "waveform", "table", "both"
_BATCH_ROWS = 256
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Predictions:
    """For each window: probabilities in the order of `LABELS`, novelty (above 1 is unfamiliar), the nearest workload.

    A window with impossible feature values has infinite novelty and NaN for probabilities. `doubts` holds None, or
    a reason not to stand by a window's label. `is_measured` marks those that lie near measured examples of it, in a
    corpus that is partly simulated. `parts` names the parts of a model that gave each answer, if it has two.
    """

    probabilities: Floats
    novelty: Floats
    nearest: Texts
    doubts: NDArray[np.object_]
    is_measured: Mask
    parts: Texts

    @property
    def familiar(self) -> Mask:
        return np.asarray((self.novelty <= 1) & ~self.doubts.astype(bool))


def _jointly(waveform: Predictions, table: Predictions, is_measured: Mask) -> Predictions:
    """The waveform part answers, unless the table part contradicts it.

    Where the table part has measured a window's like, it stands in for a waveform part that has never seen it, and
    backs one that leans to training. It is too easily passed to back a lean to any other label.
    """
    first, second = waveform.probabilities.argmax(axis=1), table.probabilities.argmax(axis=1)
    has_seen, training = table.familiar & is_measured & np.isfinite(waveform.novelty), LABELS.index("training")
    stands_in = has_seen & (waveform.novelty > 1)
    backs = has_seen & (second == training) & (waveform.probabilities[:, training] > 0.5)
    both = (waveform.familiar & table.familiar) | backs
    own: dict[str, Any] = {name: values.copy() for name, values in vars(waveform).items()}
    own["doubts"][backs] = None
    for n in np.flatnonzero(both & (first != second)):
        detail = f"the waveform part says {LABELS[first[n]]}, and the table part {LABELS[second[n]]}"
        own["doubts"][n] = Problem("ambiguous", detail)
        own["probabilities"][n] = (waveform.probabilities[n] + table.probabilities[n]) / 2
    for name, values in vars(table).items():
        own[name] = np.where(stands_in[:, np.newaxis] if values.ndim > 1 else stands_in, values, own[name])
    return Predictions(**own | {"parts": np.where(stands_in, TABLE, np.where(both, BOTH, WAVEFORM))})


def pool(predictions: Predictions, windows: Indices, healthy_share: float) -> tuple[Floats, bool]:
    """Judge a recording by its healthy windows, which cover a share of it: its probabilities, and whether they count.

    They count if at least half of the recording is healthy and familiar, and are then the mean over those windows.
    Otherwise they are the mean over all healthy ones, a forced choice.
    """
    familiar = windows[predictions.familiar[windows]]
    conclusive = len(familiar) > 0 and healthy_share * len(familiar) / len(windows) >= 0.499
    used = familiar if conclusive else windows[np.isfinite(predictions.novelty[windows])]
    return (predictions.probabilities[used].mean(axis=0) if len(used) else np.full(len(LABELS), np.nan)), conclusive


@dataclass(frozen=True)
class Detector:
    """A classifier, its novelty check, and the `rules` that may override its label.

    The `scorer`'s classes follow the order of `labels`, the labels that the corpus held. The first of the
    `neighbourhoods` with the label inference is that of forward passes.
    """

    labels: tuple[str, ...]
    columns: tuple[Column, ...]
    scorer: ClassScorer
    neighbourhoods: tuple[Neighbourhood, ...]
    rules: tuple[LabelRule, ...] = ()

    @property
    def rescue(self) -> Rescue | None:
        return next((rule for rule in self.rules if isinstance(rule, Rescue)), None)

    def without_rescue(self) -> "Detector":
        return replace(self, rules=tuple(rule for rule in self.rules if not isinstance(rule, Rescue)))

    @property
    def all_columns(self) -> tuple[Column, ...]:
        """Those of the classifier and of the rules."""
        return (*self.columns, *(self.rescue.rule.columns if self.rescue else ()))

    @cached_property
    def features(self) -> tuple[str, ...]:
        return features_of(self.all_columns)

    def predict(self, features: Sequence[str], values: Floats, noise_only: ArrayLike = False) -> Predictions:
        """Judge windows, given as rows of the named features."""
        rows, count = column_values(self.columns, features, values), len(values)
        probabilities, novelty = np.full((count, len(LABELS)), np.nan), np.full(count, np.inf)
        nearest, doubts = np.full(count, "", object), np.full(count, None, object)
        is_measured = np.zeros(count, bool)
        noise = np.broadcast_to(np.asarray(noise_only, bool), count)
        possible = np.flatnonzero(np.isfinite(rows).all(axis=1))
        probabilities[possible] = 0
        for first in range(0, len(possible), _BATCH_ROWS):
            batch = possible[first : first + _BATCH_ROWS]
            own = _with_exact_ties(softmax(self.scorer.scores(rows[batch])))
            novelty[batch], nearest[batch], forward_passes, measured = self._neighbours(rows[batch], own)
            given = (features, values[batch], rows[batch], noise[batch])
            windows = ScoredWindows(self.labels, *given, own, novelty[batch], forward_passes, doubts[batch])
            for rule in self.rules:
                windows = rule.apply(windows)
            probabilities[batch[:, None], [LABELS.index(label) for label in self.labels]] = windows.probabilities
            doubts[batch] = windows.doubts
            is_measured[batch] = measured[windows.probabilities.argmax(axis=1), np.arange(len(batch))]
        return Predictions(probabilities, novelty, nearest.astype(str), doubts, is_measured, np.full(count, ""))

    @cached_property
    def _examples(self) -> NearestExamples:
        return NearestExamples(self.neighbourhoods)

    def _neighbours(self, rows: Floats, probabilities: Floats) -> tuple[Floats, list[str], Mask, Mask]:
        """Each row's novelty, the nearest workload of its likeliest label, and whether that is of forward passes. And
        for each label, the rows that are near measured examples of it."""
        distances, workloads = self._examples.search(rows)
        owners = np.array([near.label for near in self.neighbourhoods])
        # By label, neighbourhood and row. A label is as near as the nearest of its neighbourhoods.
        by_label = np.where((np.array(self.labels)[:, None] == owners)[:, :, None], distances, np.inf)
        closest = by_label[probabilities.argmax(axis=1), :, np.arange(len(rows))].argmin(axis=1)
        return (
            combine_novelty(by_label.min(axis=1).T, probabilities),
            workloads(closest),
            (closest[:, np.newaxis] == np.flatnonzero(owners == "inference")[:1]).any(axis=1),
            np.asarray((by_label[:, [near.is_measured for near in self.neighbourhoods]] <= 1).any(axis=1)),
        )


def _with_exact_ties(probabilities: Floats) -> Floats:
    """A forest's even vote leaves two labels apart only by rounding, which varies with the processor. Once they are
    equal, the earlier label wins on all of them."""
    top = probabilities.max(axis=1, keepdims=True)
    return np.where(probabilities > top - _ROUNDING, top, probabilities)


@dataclass(frozen=True)
class Needs:
    """The features that a model or a reference was made from."""

    feature_set: str
    version: int
    sensor: Sensor
    window_s: float

    @classmethod
    def of(cls, feature_set: FeatureSet) -> "Needs":
        feature_set = without_structure(feature_set)  # no signature uses it, and a model adds it for its own part
        return cls(feature_set.name, feature_set.version, feature_set.front_end.sensor, float(feature_set.window_s))

    def resolve(self, given: FeatureSet | None, features: Collection[str], whose: str) -> FeatureSet:
        """The set to compute, in this version. A researcher's own has to be `given`: a file never names code."""
        found = given or stored_feature_set(self.feature_set, features)
        if found and found.name == self.feature_set:
            found = with_all_columns(found)
        wanted = f"needs the features {self.feature_set!r}, version {self.version}"
        if found is None:
            raise InputError(whose, f"{wanted}, which are not built in", "Name them with --set file.py:attribute")
        found = in_version(without_structure(found), self.version)
        if replace(Needs.of(found), window_s=self.window_s) != self or not set(features) <= set(found.names):
            cause = f"{wanted}, not {found.name!r}, version {found.version}"
            raise InputError(whose, cause, "Use the feature set and the powersig that it was made with")
        return found.with_window(self.window_s)


@dataclass(frozen=True)
class Model:
    """A trained classifier, as `train` and `load_model` give it.

    Parameters
    ----------
    detector : Detector
        The classifier, its novelty check and its rules.
    needs : Needs
        The feature set, its version, the sensor and the window.
    evidence : {"measured", "simulated", "mixed"}
        What it was fitted on.
    families : tuple of str
        The families that it was fitted on.
    samples : numpy.ndarray
        A few rows of `detector.features`, for the check on loading.
    card : mapping
        Its corpus, recipe and held-out error rates.
    waveform : Model, optional
        A second model, which judges beside the first wherever there are the `structure` features of a waveform.

    Examples
    --------
    >>> import powersig
    >>> powersig.load_model().evidence
    'mixed'
    """

    detector: Detector
    needs: Needs
    evidence: Evidence
    families: tuple[str, ...]
    samples: Floats
    card: Mapping[str, Any]
    waveform: "Model | None" = None

    def __repr__(self) -> str:
        return f"<Model of {self.needs.feature_set} features, {len(self.families)} families, {self.evidence} evidence>"

    def feature_set(self, given: FeatureSet | None = None) -> FeatureSet:
        """The set to compute for this model."""
        return self.extended(self.needs.resolve(given, self.detector.features, "the model"))

    def extended(self, feature_set: FeatureSet) -> FeatureSet:
        """A set that suits `detector`, with what the waveform part needs too."""
        return with_structure(feature_set) if self.waveform else feature_set

    def with_waveform(self, part: "Model") -> "Model":
        """This model with another as its waveform part, whose card becomes the card's `waveform`."""
        return replace(self, waveform=replace(part, needs=self.needs), card={**self.card, "waveform": part.card})

    def predict(self, features: Sequence[str], values: Floats, noise_only: ArrayLike = False) -> Predictions:
        """Judge windows, given as rows of the named features, by every part that those suit."""
        said = self.detector.predict(features, values, noise_only)
        if (part := self.part_for(features)) is not self.waveform:
            return said
        is_measured = said.is_measured | (self.evidence == "measured")
        return _jointly(part.detector.predict(features, values, noise_only), said, is_measured)

    def predict_windows(self, windows: Sequence[WindowFeatures]) -> Predictions:
        """One with a problem counts as having impossible values."""
        part = self.part_for(*(each.features for each in windows))
        names = tuple(dict.fromkeys((*self.detector.features, *part.detector.features)))
        return self.predict(names, healthy_values(windows, names), [each.noise_only for each in windows])

    def part_for(self, *offered: Collection[str]) -> "Model":
        """The classifier that leads on some windows or tables, given the features of each. By default, a recording's.

        A window with no features is not judged, and so has no say.
        """
        if self.waveform is None:
            return self
        fewest = min(filter(None, offered), key=len, default=None)
        suits = fewest is None or set(fewest).issuperset(self.waveform.detector.features)
        return self.waveform if suits else replace(self, waveform=None)


def part_for_sources(model: Model, sources: Sequence[InputSource]) -> Model:
    """The classifier that leads on all of some inputs."""
    return model.part_for(*(each.table.columns for each in sources if each.table))


def inputs_of(
    model: Model, sources: Sequence[InputSource], chosen: FeatureSet
) -> tuple[FeatureSet, tuple[Column, ...]]:
    """The set to compute, and the columns to keep of it, if a model is to be scored on some sources."""
    part, chosen = part_for_sources(model, sources), in_version(chosen, model.needs.version)
    columns = tuple(dict.fromkeys((*model.detector.all_columns, *part.detector.all_columns)))
    return chosen if part is model.waveform else without_structure(chosen), columns
