"""A trained model: a detector, what it needs of a recording, and its card."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from powersig.detection.detector import Detector
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet
from powersig.features.registry import FEATURE_SETS
from powersig.trace import Evidence, Floats, Sensor


@dataclass(frozen=True)
class Needs:
    """The features that a model was trained on."""

    feature_set: str
    version: int
    sensor: Sensor
    window_s: float


@dataclass(frozen=True)
class Model:
    """`families` are those it was trained on. `samples` are a few rows of `detector.features`, for a self-check."""

    detector: Detector
    needs: Needs
    evidence: Evidence
    families: tuple[str, ...]
    samples: Floats
    card: Mapping[str, Any]

    def feature_set(self, given: FeatureSet | None = None) -> FeatureSet:
        """The set to compute for this model. A researcher's own has to be `given`: a model file never names code."""
        needs = self.needs
        found = given or FEATURE_SETS.get(needs.feature_set)
        wanted = f"needs the features {needs.feature_set!r}, version {needs.version}"
        if found is None:
            raise InputError("the model", f"{wanted}, which are not built in", "Name them with --set file.py:attribute")
        same = (found.name, found.version, found.front_end.sensor) == (needs.feature_set, needs.version, needs.sensor)
        if not same or not set(self.detector.features) <= set(found.names):
            cause = f"{wanted}, not {found.name!r}, version {found.version}"
            raise InputError("the model", cause, "Use the feature set and the powersig that it was trained with")
        return found.with_window(needs.window_s)
