"""`phases`: features of a step's structure, from the band below 20 kHz. docs/phases.md defines each."""

from powersig.dsp.front_end import Window
from powersig.dsp.spectrum import FRAME_S
from powersig.features.dips import loudness
from powersig.features.envelope import relative_envelope
from powersig.features.feature_set import FeatureSet, Scale, plain_columns
from powersig.features.segmentation import Segmentation, segment
from powersig.features.spectrogram import octave_spectrogram, spectrogram_statistics
from powersig.features.statistics import percentiles
from powersig.features.sub20k import SUB20K

_OCTAVES = ("63hz", "125hz", "250hz", "500hz", "1khz", "2khz", "4khz", "8khz")
_DIPS = ("phase_dips_hz", "phase_dip_share", "phase_dip_longest_ms", "phase_floor")
_CADENCE = ("phase_step_ms", "phase_step_wander", "phase_step_regularity")
_LAYERS = ("phase_layer_ms", "phase_layer_clarity")
_PASSES = ("phase_second_share", "phase_layer_ratio", "phase_backward_share", "phase_update_share")
_SHARES = tuple(f"phase_share_{octave}" for octave in _OCTAVES)
_SWINGS = (*(f"phase_swing_{octave}" for octave in _OCTAVES), "phase_shape_swing", "phase_shape_flux")
_NAMES = (*_DIPS, *_CADENCE, *_LAYERS, *_PASSES, *_SHARES, *_SWINGS)

# What is absent counts as 0, which a logarithm would set far from everything else.
_SCALES: dict[str, Scale] = {
    **dict.fromkeys((*_DIPS[:3], *_CADENCE, *_LAYERS, *_PASSES), "linear"),
    **dict.fromkeys(("phase_dips_hz", "phase_dip_longest_ms", "phase_step_ms", "phase_layer_ms"), "asinh"),
    "phase_layer_ratio": "log",
}


def _structure(found: Segmentation, floor: float, window_s: float) -> list[float]:
    durations_s = [dip.duration_s for dip in found.dips]
    dips = [len(durations_s) / window_s, sum(durations_s) / window_s, 1e3 * max(durations_s, default=0), floor]
    cadence, rhythm = found.cadence, found.rhythm
    steps = [1e3 * cadence.period_s, cadence.wander, cadence.regularity]
    ratio = rhythm.backward_s / rhythm.forward_s if rhythm.forward_s else 1.0
    shares = [
        sum(each.end_s - each.start_s for each in found.stretches if each.phase == phase) / window_s
        for phase in ("backward", "update")
    ]
    return [*dips, *steps, 1e3 * rhythm.period_s, rhythm.clarity, rhythm.second_share, ratio, *shares]


def _compute(window: Window) -> dict[str, float]:
    assert window.samples is not None
    relative = loudness(relative_envelope(window))
    structure = _structure(segment(window), percentiles(relative, (1,))[0], len(relative) * FRAME_S)
    spectral = spectrogram_statistics(octave_spectrogram(window.samples, window.rate_hz))
    return dict(zip(_NAMES, [*structure, *spectral], strict=True))


PHASES = FeatureSet(
    name="phases",
    version=1,
    front_end=SUB20K.front_end,
    window_s=5.0,
    names=_NAMES,
    compute=_compute,
    columns=plain_columns(_NAMES, _SCALES),
    views={
        "spectrum": _SHARES,
        "spectrogram": (*_SHARES, *_SWINGS),
        "steps": (*_DIPS, *_CADENCE),
        "passes": (*_PASSES, "phase_dip_share", "phase_dip_longest_ms"),
    },
    notes=(
        "The thresholds of the phases features were chosen on simulated traces. How well they find the passes and "
        "updates of a real GPU is unmeasured.",
    ),
)
