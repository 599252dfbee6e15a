"""What a rescue rule looks at: signs of updates hidden among forward passes. docs/models.md gives the reasons."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from powersig.dsp.front_end import Window, relative_envelope
from powersig.dsp.numerics import welch
from powersig.features.feature_set import Column, Extended, FeatureSet
from powersig.features.segmentation import find_dips
from powersig.features.survey import LOW_BANDS, SUB_BANDS_HZ

DIPS_SUFFIX = "+dips"
DIP_NAMES = ("dip_longest_ms", "dip_share_below_10khz")
_LOOKED_AT = ("lora_dilute",)
_GATE_SHARE = 0.5
# Every measured language model has an envelope autocorrelation of 0.24 or more, and noise reaches about 0.1.
_GATE_RHYTHM = 0.2


@dataclass(frozen=True)
class RescueSign:
    """A column, and whether hidden training raises it (1) or lowers it (-1)."""

    column: Column
    direction: int


@dataclass(frozen=True)
class RescueCondition:
    """A rule speaks only where the `columns` add up to more than `floor`."""

    columns: tuple[Column, ...]
    floor: float


@dataclass(frozen=True)
class RescueRule:
    """`designed_on` names the strategies whose recordings were looked at when the signs were chosen."""

    name: str
    signs: tuple[RescueSign, ...]
    gates: tuple[RescueCondition, ...]
    designed_on: tuple[str, ...]

    @property
    def columns(self) -> tuple[Column, ...]:
        return (*(sign.column for sign in self.signs), *(column for gate in self.gates for column in gate.columns))


def _plain(name: str) -> Column:
    return Column(name, (name,))


def _signs_rule(envelope: str, bands: tuple[str, ...]) -> RescueRule:
    """Forward passes alone repeat exactly, several times a second. A training step among them shows in four ways.

    It comes round more slowly than a pass, so the envelope gains power below the rate of passes. No one lag fits both
    kinds of pass, so the autocorrelation's peak falls. The one rhythm of the layers loses its share of the envelope.
    And each change between forward pass, backward pass and update is a step in the load, with power below 100 Hz.
    """
    signs = (
        RescueSign(Column("slow swings", (f"{envelope}_frac_0p5_2hz",), "log", over=(f"{envelope}_frac_2_10hz",)), 1),
        RescueSign(_plain(f"{envelope}_ac_peak"), -1),
        RescueSign(Column("layer rhythm", (f"{envelope}_frac_150_250hz",), "log"), -1),
        RescueSign(Column("load steps", bands[:1], "log", over=bands), 1),
    )
    below_10khz = RescueCondition(tuple(Column(band, (band,), over=bands) for band in bands[:-1]), _GATE_SHARE)
    rhythmic = RescueCondition((_plain(f"{envelope}_ac_peak"),), _GATE_RHYTHM)
    return RescueRule("signs", signs, (below_10khz, rhythmic), _LOOKED_AT)


_LONGEST_DIP, _LOW_SHARE = map(_plain, DIP_NAMES)
_BEST_FIRST = (
    RescueRule("dips", (RescueSign(_LONGEST_DIP, 1),), (RescueCondition((_LOW_SHARE,), _GATE_SHARE),), _LOOKED_AT),
    # Both sets' bands from 34 Hz up. Only the last lies above 10 kHz.
    _signs_rule("env", LOW_BANDS),
    _signs_rule("sub_env", tuple(SUB_BANDS_HZ)[1:]),
)


def rescue_rule(feature_set: FeatureSet, at_hand: Sequence[str] = ()) -> RescueRule | None:
    """The best rule that a set has the features for, or that those of them allow which are `at_hand`."""
    names = set(at_hand or feature_set.names)
    return next((rule for rule in _BEST_FIRST if all({*c.times, *c.over} <= names for c in rule.columns)), None)


def with_dips(feature_set: FeatureSet) -> FeatureSet:
    """A probe's set with the two numbers that the dip test needs. Classifiers get the same columns as before."""
    if feature_set.front_end.sensor != "probe" or feature_set.name.endswith(DIPS_SUFFIX):
        return feature_set
    names, compute = (*feature_set.names, *DIP_NAMES), Extended(feature_set.compute, _dip_features)
    return replace(feature_set, name=feature_set.name + DIPS_SUFFIX, names=names, compute=compute)


def _dip_features(window: Window) -> dict[str, float]:
    assert window.samples is not None
    longest_s = max((dip.duration_s for dip in find_dips(relative_envelope(window))), default=0.0)
    low_share = welch(window.samples, window.rate_hz, 4096).share(0, 10e3)
    return dict(zip(DIP_NAMES, (1e3 * longest_s, low_share), strict=True))
