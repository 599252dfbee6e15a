"""A trained model: a detector, what it needs of a recording, and its card."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from powersig.detection.codec import SINCE_VERSION_2
from powersig.detection.detector import Detector
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet
from powersig.features.registry import FEATURE_SETS
from powersig.features.structure import with_structure, without_structure
from powersig.features.versions import in_version
from powersig.trace import Evidence, Floats, Sensor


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
        found = given or FEATURE_SETS.get(self.feature_set)
        wanted = f"needs the features {self.feature_set!r}, version {self.version}"
        if found is None:
            raise InputError(whose, f"{wanted}, which are not built in", "Name them with --set file.py:attribute")
        found = in_version(without_structure(found), self.version)
        if replace(Needs.of(found), window_s=self.window_s) != self or not set(features) <= set(found.names):
            cause = f"{wanted}, not {found.name!r}, version {found.version}"
            raise InputError(whose, cause, "Use the feature set and the powersig that it was made with")
        return found.with_window(self.window_s)


@dataclass(frozen=True)
class WaveformPart:
    """A second detector, on the `structure` features that only a waveform gives. Its fields are those of a `Model`."""

    detector: Detector
    evidence: Evidence
    families: tuple[str, ...]
    samples: Floats


@dataclass(frozen=True)
class Model:
    """`families` are those it was trained on. `samples` are a few rows of `detector.features`, for a self-check.

    With a `waveform` part, that judges recordings, and `detector` is left the tables that lack its features.
    """

    detector: Detector
    needs: Needs
    evidence: Evidence
    families: tuple[str, ...]
    samples: Floats
    card: Mapping[str, Any]
    waveform: WaveformPart | None = field(default=None, metadata=SINCE_VERSION_2)

    def __repr__(self) -> str:
        return f"<Model of {self.needs.feature_set} features, {len(self.families)} families, {self.evidence} evidence>"

    def feature_set(self, given: FeatureSet | None = None) -> FeatureSet:
        """The set to compute for this model."""
        return self.extended(self.needs.resolve(given, self.detector.features, "the model"))

    def extended(self, feature_set: FeatureSet) -> FeatureSet:
        """A set that suits `detector`, with what the waveform part needs too."""
        return with_structure(feature_set) if self.waveform else feature_set

    def part_for(self, features: Collection[str] | None = None) -> "Model":
        """The part that judges windows with these features, by default a recording's, as a model of its own."""
        part = self.waveform
        if part is None:
            return self
        if features is not None and not set(part.detector.features) <= set(features):
            return replace(self, waveform=None)
        return Model(part.detector, self.needs, part.evidence, part.families, part.samples, self.card["waveform"])
