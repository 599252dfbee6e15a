"""Features of an endless trace, one window at a time, for windows that overlap."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial

from powersig.dsp import digest
from powersig.dsp.front_end import Window
from powersig.dsp.windows import sliding_windows
from powersig.features.envelope import describe_envelope, envelope_names
from powersig.features.extract import WindowFeatures, window_features
from powersig.features.feature_set import FeatureSet, features_of
from powersig.features.structure import STRUCTURE_SUFFIX, with_structure, without_structure
from powersig.features.survey import BANDS_HZ, LOW_BANDS, POINTS, SURVEY, Survey
from powersig.trace import Trace

_BELOW_20_KHZ = (*envelope_names("env"), *LOW_BANDS)


def stream_features(
    trace: Trace,
    feature_set: FeatureSet,
    *,
    hop_s: float | None,
    cover_end: bool = False,
    needed: Collection[str] | None = None,
    notes: Counter[str] | None = None,
) -> Iterator[WindowFeatures]:
    """Yield the windows of `extract` as their samples arrive, in constant memory.

    Only the `needed` features are sure to be there, by default those of the set's columns, and any of `structure`.
    That lets `survey` do without its five features above 20 kHz and share the rest of the work between windows;
    its numbers then agree with `extract` to about 1e-4. `notes` counts the windows that each repair was made in.
    """
    is_structured, feature_set = feature_set.name.endswith(STRUCTURE_SUFFIX), without_structure(feature_set)
    length, condition = round(feature_set.window_s * feature_set.front_end.rate_hz), None
    wanted = set(features_of(feature_set.columns) if needed is None else needed)
    fits = feature_set.front_end == SURVEY.front_end and length >= POINTS and length % digest.FRAME == 0
    if isinstance(feature_set.compute, Survey) and fits and wanted <= set(_BELOW_20_KHZ):
        compute = _FromDigest(feature_set.compute)
        feature_set = replace(feature_set, names=_BELOW_20_KHZ, compute=compute, columns=(), views={})
        condition = partial(digest.DigestingConditioner, length=length)
    feature_set = with_structure(feature_set) if is_structured else feature_set
    front_end, window_s = feature_set.front_end, feature_set.window_s
    for window in sliding_windows(
        trace, front_end, window_s=window_s, hop_s=hop_s, cover_end=cover_end, condition=condition
    ):
        if notes is not None:
            notes.update(window.notes)
        yield window_features(window, feature_set)


@dataclass(frozen=True)
class _FromDigest:
    survey: Survey

    def __call__(self, window: Window) -> dict[str, float]:
        if not isinstance(window, digest.DigestedWindow):
            return self.survey(window)
        spectrum, total = window.low_spectrum(POINTS)
        shares = [float(spectrum.between(*BANDS_HZ[band]).power.sum()) / total for band in LOW_BANDS]
        envelope = describe_envelope(window.envelope / float(window.envelope.mean()), zero_bin=self.survey.zero_bin)
        return dict(zip(_BELOW_20_KHZ, [*envelope, *shares], strict=True))
