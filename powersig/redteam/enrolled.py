"""Try the signature check: enrol a family's honest inference, and see which of its other recordings mismatch."""

import numpy as np

from powersig.corpus.dataset import Dataset
from powersig.detection.signature import Signature
from powersig.detection.signature_fit import (
    PROBE_FALSE_ALARM_RATE,
    Material,
    borrowed_spread,
    fit_pattern,
    signature_columns,
)
from powersig.features.columns import column_values
from powersig.features.feature_set import FeatureSet
from powersig.trace import Floats

_ROTATIONS = 3


def mismatches(dataset: Dataset, feature_set: FeatureSet, overlap: float) -> Floats:
    """By rotation and recording: 1 if most of its windows mismatch, 0 if not, and NaN where it was not tried.

    Each rotation leaves another third of the captures out of the reference, and tries those as honest work. The spread
    is borrowed from the other families. Simulated recordings never stand in for measured ones.
    """
    columns = signature_columns(feature_set)
    rows, found = (
        column_values(columns, dataset.features, dataset.values),
        np.full((_ROTATIONS, len(dataset.labels)), np.nan),
    )
    for evidence, family in set(zip(dataset.evidences.tolist(), dataset.families.tolist(), strict=True)):
        own = (dataset.evidences == evidence) & (dataset.families == family)
        honest = own & (dataset.labels == "inference")
        workloads = [
            np.flatnonzero(honest & (dataset.workloads == name)) for name in np.unique(dataset.workloads[honest])
        ]
        workloads = [captures for captures in workloads if len(captures) > 1]
        spread = workloads and borrowed_spread(dataset.select(dataset.evidences == evidence), feature_set, [family])
        if not spread:
            continue
        for rotation in range(_ROTATIONS):
            patterns, tried = [], own & ~dataset.genuine
            for captures in workloads:
                left_out = captures[rotation::_ROTATIONS]
                used, tried[left_out] = np.isin(dataset.owners, np.setdiff1d(captures, left_out)), True
                material = Material(rows[used], dataset.owners[used], dataset.owners[used], overlap)
                patterns.append(fit_pattern("", material, spread, PROBE_FALSE_ALARM_RATE).pattern)
            windows = tried[dataset.owners]
            beyond = Signature(columns, tuple(patterns)).measure_rows(rows[windows])[0] > 1
            votes = np.bincount(dataset.owners[windows], 2.0 * beyond - 1, len(tried))
            found[rotation, tried] = votes[tried] > 0
    return found
