"""Fit a signature to recordings of declared work. docs/verify.md gives the method and the reasons."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.sparse.csgraph import connected_components
from scipy.special import stdtrit

from powersig.corpus.dataset import Dataset, Indices, Texts
from powersig.detection.signature import Pattern, lengths, residuals
from powersig.features.columns import column_values
from powersig.features.feature_set import Column, FeatureSet
from powersig.trace import Floats

Mask = NDArray[np.bool_]

PROBE_FALSE_ALARM_RATE = 1e-4
_MAX_EXAMPLES = 1000
_MAX_FOLDS = 10
# The windows of one day or recording share its drift, so for the limit's doubt they count as no more than these.
_WINDOWS_PER_UNIT = 3
# Recordings whose medians lie this many spreads apart show different workloads.
_APART = 8.0
# A window is a stray if its log distance is this many robust deviations above the median.
_STRAY_DEVIATIONS = 4.0
_LEAST_DEVIATION = 0.25
_MAD_TO_DEVIATION = 1.4826
_TINY = 1e-6


@dataclass(frozen=True)
class Spread:
    """What is assumed of a workload until its own recordings say more. It weighs as much as `weight` windows.

    `scale` is the deviation of each column between captures. The others describe the logarithm of a further capture's
    distance.
    """

    scale: Floats
    log_mean: float
    log_deviation: float
    weight: float


def signature_columns(feature_set: FeatureSet) -> tuple[Column, ...]:
    """A classifier's columns but for the lag of the rhythm, which jumps between multiples of the period."""
    return tuple(column for column in feature_set.columns if not column.name.endswith("_lag_s"))


def borrowed_spread(measured: Dataset, feature_set: FeatureSet, without: Sequence[str] = ()) -> Spread | None:
    """The spread between captures of the honest inference in a corpus, leaving out some families."""
    used = ((measured.labels == "inference") & ~np.isin(measured.families, list(without)))[measured.owners]
    rows = column_values(signature_columns(feature_set), measured.features, measured.values[used])
    return _pool_spread(rows, measured.workloads[measured.owners][used])


def _pool_spread(rows: Floats, workloads: Texts) -> Spread | None:
    """Pool the spread between the captures of each workload. None unless two workloads have several."""
    groups = [group for name in np.unique(workloads) if len(group := rows[workloads == name]) > 1]
    if len(groups) < 2:
        return None
    # A row less the mean of the other rows of its workload.
    left_out = np.vstack([(group - group.mean(axis=0)) * len(group) / (len(group) - 1) for group in groups])
    scale = np.maximum(np.sqrt((left_out**2).mean(axis=0)), _TINY)
    logs = np.log(lengths(left_out, np.diag(1 / scale)) + _TINY)
    return Spread(scale, float(logs.mean()), float(logs.std(ddof=1)), len(groups))


@dataclass(frozen=True)
class Material:
    """Windows to enrol: rows of the columns in order of time, and the recording that each is from.

    `units` are what is held out together, days or else recordings. `overlap` is a window's length over the hop.
    """

    rows: Floats
    recordings: Indices
    units: Indices
    overlap: float

    def part(self, chosen: Mask) -> "Material":
        return Material(self.rows[chosen], self.recordings[chosen], self.units[chosen], self.overlap)

    @property
    def independent(self) -> float:
        """How many windows there would be without overlap."""
        counts = np.unique(self.recordings, return_counts=True)[1]
        return float((1 + (counts - 1) / self.overlap).sum())


@dataclass(frozen=True)
class Fit:
    """A pattern and, for each window, its held-out distance as a multiple of the limit, and if it was left out.

    `borrowed` is the share of the limit that rests on the assumed spread.
    """

    pattern: Pattern
    held_out: Floats
    strays: Mask
    borrowed: float


def group_recordings(material: Material, names: Sequence[str], assumed: Spread) -> Indices:
    """Give each window the number of its workload. `names` holds that of each recording, or an empty text.

    Recordings of one name belong together only if they are alike, so that a mislabelled one cannot widen a limit.
    """
    present, recording = np.unique(material.recordings, return_inverse=True)
    parts = [material.rows[recording == n] for n in range(len(present))]
    medians = np.array([np.median(part, axis=0) for part in parts])
    variances = np.array([_robust_scale(part - np.median(part, axis=0)) ** 2 for part in parts]) + assumed.scale**2
    named = np.array(names)[present]
    # The steadier of two recordings sets the scale, or a restless one would link everything.
    near = [
        ((medians - median) ** 2 / np.minimum(variances, variance)).mean(axis=1) < _APART**2
        for median, variance in zip(medians, variances, strict=True)
    ]
    return np.asarray(connected_components(np.array(near) & (named[:, None] == named), directed=False)[1][recording])


def fit_pattern(name: str, material: Material, assumed: Spread, false_alarm_rate: float) -> Fit:
    """Fit one workload. The limit is Student's prediction bound on the logarithm of the held-out distances."""
    rows, folds = material.rows, _folds(material)
    own = material.independent - 1
    borrowed = assumed.weight / (assumed.weight + own)
    strays, logs = np.zeros(len(rows), bool), np.full(len(rows), assumed.log_mean)
    whitening: Floats = np.diag(1 / assumed.scale)
    if len(rows) > 1:
        strays = _strays(rows, folds, assumed)
        differences = _held_out(rows, folds, ~strays, _rough_whitening(rows, assumed))
        for fold in np.unique(folds):
            held = folds == fold
            # With two folds, the other one's differences are those of this one, mirrored.
            others = differences[~held & ~strays] if folds.max() > 1 else _within(rows[~held & ~strays])
            whitening = _whitening(others, max(material.part(~held).independent - 1, 0), assumed)
            found = residuals(rows[held], _thinned(rows[~held & ~strays]), whitening)
            logs[held] = np.log(lengths(found, whitening) + _TINY)
        whitening = _whitening(differences[~strays] if folds.max() > 1 else _within(rows[~strays]), own, assumed)
    kept = np.maximum(logs[~strays], assumed.log_mean - 3 * assumed.log_deviation)  # copies must not tighten it
    mean = borrowed * assumed.log_mean + (1 - borrowed) * kept.mean()
    # Many windows of a few days understate how far the next day lies, so the assumed deviation is also the least.
    variance = max(assumed.log_deviation**2, (1 - borrowed) * float(((kept - mean) ** 2).mean()))
    count = assumed.weight + min(own, _WINDOWS_PER_UNIT * (len(np.unique(material.units)) - 1))
    bound = mean + stdtrit(count - 1, 1 - false_alarm_rate) * np.sqrt(variance * (1 + 1 / count))
    limit = float(np.exp(max(bound, np.quantile(kept, 1 - false_alarm_rate))))
    pattern = Pattern(name, _thinned(rows[~strays]), whitening, limit)
    return Fit(pattern, np.exp(logs) / limit, strays, borrowed)


def _folds(material: Material) -> Indices:
    """Hold out units, or failing that recordings, or failing that quarters of the time."""
    for parts in (material.units, material.recordings):
        numbers = np.unique(parts, return_inverse=True)[1]
        if numbers.max() > 0:
            return np.asarray(numbers % _MAX_FOLDS)
    return np.unique(np.arange(len(material.rows)) * 4 // len(material.rows), return_inverse=True)[1]


def _within(rows: Floats) -> Floats:
    return np.asarray(rows - rows.mean(axis=0))


def _robust_scale(differences: Floats) -> Floats:
    return np.asarray(_MAD_TO_DEVIATION * np.median(np.abs(differences), axis=0))


def _rough_whitening(rows: Floats, assumed: Spread) -> Floats:
    return np.diag(1 / np.hypot(_robust_scale(rows - np.median(rows, axis=0)), assumed.scale))


def _held_out(rows: Floats, folds: Indices, usable: Mask, whitening: Floats) -> Floats:
    differences = np.empty_like(rows)
    for held in (folds == fold for fold in np.unique(folds)):
        differences[held] = residuals(rows[held], _thinned(rows[~held & usable]), whitening)
    return differences


def _strays(rows: Floats, folds: Indices, assumed: Spread) -> Mask:
    """Mark the windows that no other fold comes near. Medians keep them from hiding each other."""
    differences = _held_out(rows, folds, np.ones(len(rows), bool), _rough_whitening(rows, assumed))
    logs = np.log(lengths(differences, np.diag(1 / np.hypot(_robust_scale(differences), assumed.scale))) + _TINY)
    centre = max(float(np.median(logs)), assumed.log_mean)
    deviation = max(float(_robust_scale(logs - np.median(logs))), _LEAST_DEVIATION)
    strays = logs > centre + _STRAY_DEVIATIONS * deviation
    return np.asarray(strays & (len(np.unique(folds[~strays])) > 1))


def _whitening(differences: Floats, independent: float, assumed: Spread) -> Floats:
    """Whiten by the differences' own covariance, as far as their number supports it, and by the assumed one."""
    own, columns = differences.T @ differences / len(differences), differences.shape[1]
    trust, correlated = independent / (independent + assumed.weight), independent / (independent + columns)
    covariance = trust * (correlated * own + (1 - correlated) * np.diag(np.diag(own)))
    covariance += np.diag(assumed.scale**2) * max(1 - trust, 0.25)
    return np.asarray(np.linalg.inv(np.linalg.cholesky(covariance)).T)


def _thinned(rows: Floats) -> Floats:
    return rows[:: -(-len(rows) // _MAX_EXAMPLES)]
