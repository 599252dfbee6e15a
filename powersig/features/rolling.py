"""A cheaper way to the `survey` features of windows that overlap."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial

from powersig.dsp import digest
from powersig.dsp.front_end import Conditioner, FrontEnd, Window
from powersig.features.envelope import describe_envelope, envelope_names
from powersig.features.feature_set import FeatureSet
from powersig.features.structure import STRUCTURE_SUFFIX, with_structure, without_structure
from powersig.features.survey import BANDS_HZ, LOW_BANDS, POINTS, SURVEY, Survey
from powersig.trace import Trace

_BELOW_20_KHZ = (*envelope_names("env"), *LOW_BANDS)


def rolled(
    feature_set: FeatureSet, needed: Collection[str]
) -> tuple[FeatureSet, Callable[[Trace, FrontEnd], Conditioner] | None]:
    """A set that has the `needed` features and any of `structure`, and the conditioner that it has to be fed by.

    Without its five features above 20 kHz, `survey` can share the rest of the work between windows. Its numbers then
    agree with the plain ones to about 1e-4. Any other set comes back as it is.
    """
    plain = without_structure(feature_set)
    length = round(plain.window_s * plain.front_end.rate_hz)
    fits = plain.front_end == SURVEY.front_end and length >= POINTS and length % digest.FRAME == 0
    if not (isinstance(plain.compute, Survey) and fits and set(needed) <= set(_BELOW_20_KHZ)):
        return feature_set, None
    plain = replace(plain, names=_BELOW_20_KHZ, compute=_FromDigest(plain.compute), columns=(), views={})
    is_structured = feature_set.name.endswith(STRUCTURE_SUFFIX)
    return with_structure(plain) if is_structured else plain, partial(digest.DigestingConditioner, length=length)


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
