"""`survey+structure`: the survey, and numbers for what only a backward pass does. docs/features.md lists them.

Training differs from inference in its order of work, not in its spectrum or its pauses. A second, slower rhythm of
layers answers the first, in reverse. Nothing here depends on gain, sign or offset, or on content above 14 kHz. The
constants are powersig's own, chosen on simulated recordings.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from powersig.dsp.front_end import Window
from powersig.features.feature_set import Column, Extended, FeatureSet
from powersig.features.structure import octaves, rhythm, step

STRUCTURE_SUFFIX = "+structure"
_SHORTEST_S = 2.5  # the longest frames need this much
_SUMMARIES = ("least", "mean", "most", "finest", "in_step")
_IN_STEP = 16  # that summary is of the frames of which about so many fill a step
_BY_SCALE = (*octaves.TEXTURE_SCALE_NAMES, *rhythm.RHYTHM_SCALE_NAMES)

STRUCTURE_NAMES = (
    *octaves.TEXTURE_NAMES,
    *(f"{name}_{summary}" for name in _BY_SCALE for summary in _SUMMARIES),
    *rhythm.PASSES_NAMES,
    *step.STEP_NAMES,
    *octaves.PULSES_NAMES,
    *rhythm.DIRECTION_NAMES,
)
STRUCTURE_COLUMNS = tuple(Column(name, (name,), "asinh") for name in STRUCTURE_NAMES)
_COLUMN_SET = frozenset(STRUCTURE_COLUMNS)


def structure_features(window: Window) -> dict[str, float]:
    """Compute `STRUCTURE_NAMES`."""
    assert window.samples is not None
    if len(window.samples) < _SHORTEST_S * window.rate_hz:
        return dict.fromkeys(STRUCTURE_NAMES, math.nan)
    pyramid = octaves.Octaves.of(window.samples, window.rate_hz)
    rhythms = [rhythm.find_rhythms(pyramid, scale) for scale in rhythm.RHYTHM_SCALES]
    period_s, of_step = step.describe_step(pyramid)
    in_step = period_s * octaves.RATE_HZ / _IN_STEP
    values = [
        *octaves.describe_texture(pyramid),
        *_summarise({2**scale: octaves.describe_scale(pyramid, scale) for scale in octaves.TEXTURE_SCALES}, in_step),
        *_summarise({rhythm.FRAME << each.scale: each.summary() for each in rhythms}, in_step),
        *rhythm.describe_passes(pyramid, rhythms),
        *of_step,
        *octaves.describe_pulses(pyramid),
        *rhythm.describe_direction(pyramid, rhythms),
    ]
    return dict(zip(STRUCTURE_NAMES, map(float, values), strict=True))


def _summarise(by_frame: Mapping[int, Sequence[float]], wanted: float) -> list[float]:
    """A layer lasts from a tenth of a millisecond to a second. These summaries are much the same at any such pace."""
    rows = np.array(list(by_frame.values()))
    nearest = int(np.abs(np.log(np.array(list(by_frame)) / wanted)).argmin())
    summaries = [rows.min(axis=0), rows.mean(axis=0), rows.max(axis=0), rows[0], rows[nearest]]
    return list(np.array(summaries).T.ravel().tolist())


def with_structure(feature_set: FeatureSet) -> FeatureSet:
    """A probe's set with these numbers too. Its columns stay as they are, so references and recipes do not get them."""
    if without_structure(feature_set) is not feature_set:
        return feature_set
    names, compute = (*feature_set.names, *STRUCTURE_NAMES), Extended(feature_set.compute, structure_features)
    return replace(feature_set, name=feature_set.name + STRUCTURE_SUFFIX, names=names, compute=compute)


def without_structure(feature_set: FeatureSet) -> FeatureSet:
    """Undo `with_structure`."""
    if not isinstance(feature_set.compute, Extended) or feature_set.compute.more is not structure_features:
        return feature_set
    name, names = feature_set.name.removesuffix(STRUCTURE_SUFFIX), feature_set.names[: -len(STRUCTURE_NAMES)]
    columns = tuple(column for column in feature_set.columns if column not in _COLUMN_SET)
    return replace(feature_set, name=name, names=names, columns=columns, compute=feature_set.compute.own)
