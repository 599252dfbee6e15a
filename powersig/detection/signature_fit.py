"""Fit a signature to recordings of declared work. docs/enroll.md gives the reasons.

Distances are cross-validated by day or recording. The covariance is shrunk toward its diagonal and toward a prior.
The limit is Student's one-sided prediction bound for a further log distance, the textbook bound for a normal sample.
Outliers are found by the median and the median absolute deviation (MAD). The constants are powersig's own, and were
chosen on the measured H200 rows, the real 1 Hz logs and simulated serving that docs/enroll.md names.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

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

_MAX_EXAMPLES = 1000  # bounds the file and the time per window
_MAX_FOLDS = 10
# The windows of one day or recording share its drift, so for the limit's doubt they count as no more than these.
_WINDOWS_PER_UNIT = 3
# Recordings whose medians lie this many spreads apart show different workloads.
_APART = 8.0
_OTHER_LOAD = 3.0  # and this many, different loads; a simulated day's drift moves them by one or two
# A window is a stray if its log distance is this many robust deviations above the median.
_STRAY_DEVIATIONS = 4.0
# Held-out differences have a length of about 1. If a quarter of them are this long, the folds are not alike.
_GAP_LENGTH, _LEAST_FOR_GAPS = 2.5, 6
# However alike the enrolled runs are, later ones in the real logs stray to this many times the usual distance.
_LEAST_RARE = 2.0
_WINSOR_DEVIATIONS = 3.0
_LEAST_DEVIATION = 0.25
_MAD_TO_DEVIATION = 1.4826  # of a normal distribution
_TINY = 1e-6


@dataclass(frozen=True)
class Prior:
    """What is assumed of a workload until its own recordings say more. It weighs as much as `weight` windows.

    `scale` is the deviation of each column between captures. The others describe the logarithm of a further capture's
    distance. `gain` is how far all columns move together between one sensor or GPU and its like.
    """

    scale: Floats
    log_mean: float
    log_deviation: float
    weight: float
    gain: Floats | None = None


def signature_columns(feature_set: FeatureSet) -> tuple[Column, ...]:
    """A classifier's columns but for the lag of the rhythm, which jumps between multiples of the period."""
    return tuple(column for column in feature_set.columns if not column.name.endswith("_lag_s"))


def borrowed_spread(measured: Dataset, feature_set: FeatureSet, without: Sequence[str] = ()) -> Prior | None:
    """The spread between captures of the honest inference in a corpus, leaving out some families."""
    used = ((measured.labels == "inference") & ~np.isin(measured.families, list(without)))[measured.owners]
    rows = column_values(signature_columns(feature_set), measured.features, measured.values[used])
    return _pooled_prior(rows, measured.workloads[measured.owners][used])


def _pooled_prior(rows: Floats, workloads: Texts) -> Prior | None:
    """Pool the spread between the captures of each workload. None unless two workloads have several."""
    groups = [group for name in np.unique(workloads) if len(group := rows[workloads == name]) > 1]
    if len(groups) < 2:
        return None
    # A row less the mean of the other rows of its workload.
    left_out = np.vstack([(group - group.mean(axis=0)) * len(group) / (len(group) - 1) for group in groups])
    scale = np.maximum(np.sqrt((left_out**2).mean(axis=0)), _TINY)
    logs = np.log(lengths(left_out, np.diag(1 / scale)) + _TINY)
    return Prior(scale, float(logs.mean()), float(logs.std(ddof=1)), len(groups))


@dataclass(frozen=True)
class Sample:
    """Windows to enrol: rows of the columns in order of time, and the recording that each is from.

    `units` are what is held out together, days or else recordings. `overlap` is a window's length over the hop.
    """

    rows: Floats
    recordings: Indices
    units: Indices
    overlap: float

    def part(self, chosen: Mask) -> "Sample":
        return Sample(self.rows[chosen], self.recordings[chosen], self.units[chosen], self.overlap)

    @property
    def independent(self) -> float:
        """How many windows there would be without overlap."""
        counts = np.unique(self.recordings, return_counts=True)[1]
        return float((1 + (counts - 1) / self.overlap).sum())


@dataclass(frozen=True)
class Fit:
    """A pattern and, for each window, its held-out distance as a multiple of the limit, and if it was left out.

    `borrowed` is the share of the limit that rests on the prior. `kept` numbers the windows that became examples.
    """

    pattern: Pattern
    held_out: Floats
    strays: Mask
    borrowed: float
    kept: Indices


def group_recordings(
    sample: Sample, names: Sequence[str], prior: Prior, joined: Sequence[int] = (), bridged: Sequence[bool] = ()
) -> Indices:
    """Give each window the number of its workload, by single linkage. `names` holds that of each recording.

    Recordings of one name belong together only if they are alike, so that a mislabelled one cannot widen a limit.
    The first recordings stay together where their numbers in `joined` are the same. One that can be `bridged` stands
    alone unless another has its very load: held out, it would show the gap between loads, and not how runs differ.
    """
    present, recording = np.unique(sample.recordings, return_inverse=True)
    parts = [sample.rows[recording == n] for n in range(len(present))]
    medians = np.array([np.median(part, axis=0) for part in parts])
    variances = np.array([robust_scale(part - np.median(part, axis=0)) ** 2 for part in parts]) + _least(prior) ** 2
    named = np.array(names)[present]
    # The steadier of two recordings sets the scale, or a restless one would link everything.
    squares = np.array(
        [
            ((medians - median) ** 2 / np.minimum(variances, variance)).mean(axis=1)
            for median, variance in zip(medians, variances, strict=True)
        ]
    )
    squares[(named[:, None] != named) | np.eye(len(named), dtype=bool)] = np.inf
    alone = np.flatnonzero(bridged)[squares.min(axis=1)[np.flatnonzero(bridged)] > _OTHER_LOAD**2]
    links = squares < _APART**2
    links[alone], links[:, alone] = False, False
    links[: len(joined), : len(joined)] = np.equal.outer(joined, joined)
    return np.asarray(connected_components(links, directed=False)[1][recording])


def fit_pattern(name: str, sample: Sample, prior: Prior, false_alarm_rate: float, sign_rate: float) -> Fit:
    """Fit one workload. The rates are the shares of honest windows that may lie beyond the limit, and be rare."""
    rows, folds = sample.rows, _folds(sample)
    own = sample.independent - 1
    borrowed = prior.weight / (prior.weight + own)
    strays, logs = np.zeros(len(rows), bool), np.full(len(rows), prior.log_mean, float)
    whitening: Floats = np.diag(1 / prior.scale)
    if len(rows) > 1:
        strays = find_strays(sample, prior)
        differences = _held_out(rows, folds, ~strays, _rough_whitening(rows, prior))
        for fold in np.unique(folds):
            held = folds == fold
            # With two folds, the other one's differences are those of this one, mirrored.
            others = differences[~held & ~strays] if folds.max() > 1 else _within(rows[~held & ~strays])
            whitening = _whitening(others, max(sample.part(~held).independent - 1, 0), prior)
            found = residuals(rows[held], _thinned(rows[~held & ~strays]), whitening)
            logs[held] = np.log(lengths(found, whitening) + _TINY)
        whitening = _whitening(differences[~strays] if folds.max() > 1 else _within(rows[~strays]), own, prior)
        if own >= _LEAST_FOR_GAPS and np.quantile(logs[~strays], 0.75) > np.log(_GAP_LENGTH):
            # Each fold is another load. A limit that spanned the gaps would reach as far in every other direction too.
            whitening = _whitening(differences[~strays], own, prior)
            logs = np.log(lengths(differences, whitening) + _TINY)
    kept = np.maximum(logs[~strays], prior.log_mean - 3 * prior.log_deviation)  # copies must not tighten it
    # Nor must a phase that only one recording has widen it: that is covered by its own examples.
    scatter = max(float(robust_scale(kept - np.median(kept))), prior.log_deviation)
    kept = np.minimum(kept, max(np.median(kept), prior.log_mean) + _WINSOR_DEVIATIONS * scatter)
    mean = borrowed * prior.log_mean + (1 - borrowed) * kept.mean()
    # Many windows of a few days understate how far the next day lies, so the assumed deviation is also the least.
    variance = max(prior.log_deviation**2, (1 - borrowed) * float(((kept - mean) ** 2).mean()))
    count = prior.weight + min(own, _WINDOWS_PER_UNIT * (len(np.unique(sample.units)) - 1))

    def bound(rate: float) -> float:
        predicted = mean + stdtrit(count - 1, 1 - rate) * np.sqrt(variance * (1 + 1 / count))
        return float(np.exp(max(predicted, np.quantile(kept, 1 - rate))))

    limit, chosen = bound(false_alarm_rate), _thinned(np.flatnonzero(~strays))
    rare = max(bound(sign_rate), _LEAST_RARE * float(np.exp(mean)))
    pattern = Pattern(name, rows[chosen], whitening, limit, rare / limit)
    return Fit(pattern, np.exp(logs) / limit, strays, borrowed, chosen)


def _folds(sample: Sample) -> Indices:
    """Hold out units, or failing that recordings, or failing that quarters of the time."""
    for parts in (sample.units, sample.recordings):
        numbers = np.unique(parts, return_inverse=True)[1]
        if numbers.max() > 0:
            return np.asarray(numbers % _MAX_FOLDS)
    return np.unique(np.arange(len(sample.rows)) * 4 // len(sample.rows), return_inverse=True)[1]


def _within(rows: Floats) -> Floats:
    return np.asarray(rows - rows.mean(axis=0))


def robust_scale(differences: Floats) -> Floats:
    """The standard deviation of each column of centred values, from their median size."""
    return np.asarray(_MAD_TO_DEVIATION * np.median(np.abs(differences), axis=0))


def _least(prior: Prior) -> Floats:
    return prior.scale if prior.gain is None else np.hypot(prior.scale, prior.gain)


def _rough_whitening(rows: Floats, prior: Prior) -> Floats:
    return np.diag(1 / np.hypot(robust_scale(rows - np.median(rows, axis=0)), _least(prior)))


def _held_out(rows: Floats, folds: Indices, usable: Mask, whitening: Floats) -> Floats:
    differences = np.empty_like(rows)
    for held in (folds == fold for fold in np.unique(folds)):
        differences[held] = residuals(rows[held], _thinned(rows[~held & usable]), whitening)
    return differences


def find_strays(sample: Sample, prior: Prior) -> Mask:
    """Mark the windows that no other fold comes near. Medians keep them from hiding each other."""
    rows, folds = sample.rows, _folds(sample)
    differences = _held_out(rows, folds, np.ones(len(rows), bool), _rough_whitening(rows, prior))
    logs = np.log(lengths(differences, np.diag(1 / np.hypot(robust_scale(differences), _least(prior)))) + _TINY)
    centre = max(float(np.median(logs)), prior.log_mean)
    deviation = max(float(robust_scale(logs - np.median(logs))), _LEAST_DEVIATION)
    strays = logs > centre + _STRAY_DEVIATIONS * deviation
    return np.asarray(strays & (len(np.unique(folds[~strays])) > 1))


def _whitening(differences: Floats, independent: float, prior: Prior) -> Floats:
    """Whiten by the differences' own covariance, as far as their number supports it, and by the assumed one."""
    own, columns = differences.T @ differences / len(differences), differences.shape[1]
    trust, correlated = independent / (independent + prior.weight), independent / (independent + columns)
    covariance = trust * (correlated * own + (1 - correlated) * np.diag(np.diag(own)))
    covariance += np.diag(prior.scale**2) * max(1 - trust, 0.25)
    return whitening_of(covariance if prior.gain is None else covariance + np.outer(prior.gain, prior.gain))


def whitening_of(covariance: Floats) -> Floats:
    """The matrix by which differences of that covariance get unit variance."""
    return np.asarray(np.linalg.inv(np.linalg.cholesky(covariance)).T)


def _thinned(rows: NDArray[Any]) -> NDArray[Any]:
    return rows[:: -(-len(rows) // _MAX_EXAMPLES)]
