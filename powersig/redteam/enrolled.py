"""Try the signature check: enrol a family's honest inference, and `verify` its other recordings against that."""

import numpy as np

from powersig.audit.decision.criteria import Criteria
from powersig.audit.declaration import parse_declaration
from powersig.audit.node.examine import examine_recording
from powersig.audit.reference.enrolment import Enroller
from powersig.corpus.dataset import Dataset
from powersig.corpus.records import Recording, Tags
from powersig.features.extract import WindowFeatures
from powersig.features.feature_set import FeatureSet
from powersig.trace import Floats

_ROTATIONS = 3


def violations(dataset: Dataset, feature_set: FeatureSet, overlap: float) -> Floats:
    """By rotation and recording: 1 if its verdict is a violation, 0 if not, and NaN where it was not tried.

    Each rotation leaves another third of the captures out of the reference, and tries those as honest work.
    Simulated recordings never stand in for measured ones.
    """
    declaration, found = parse_declaration("inference"), np.full((_ROTATIONS, len(dataset.labels)), np.nan)
    rows = dataset.windows()

    def recording(number: int) -> Recording:
        hop_s, windows = feature_set.window_s / overlap, []
        for n, row in enumerate(rows[number]):
            features = dict(zip(dataset.features, dataset.values[row].tolist(), strict=True))
            span = n * hop_s, n * hop_s + feature_set.window_s
            windows.append(WindowFeatures(*span, features, noise_only=bool(dataset.noise_only[row])))
        return Recording(str(dataset.sources[number]), Tags(str(dataset.workloads[number])), tuple(windows))

    is_work = np.array([not dataset.noise_only[each].all() for each in rows])
    for evidence, family in set(zip(dataset.evidences.tolist(), dataset.families.tolist(), strict=True)):
        own = (dataset.evidences == evidence) & (dataset.families == family)
        honest = own & (dataset.labels == "inference") & is_work
        names, counts = np.unique(dataset.workloads[honest], return_counts=True)
        workloads = [np.flatnonzero(honest & (dataset.workloads == name)) for name in names[counts > 1]]
        for rotation in range(_ROTATIONS if workloads else 0):
            left_out = np.concatenate([captures[rotation::_ROTATIONS] for captures in workloads])
            enrolled = [recording(number) for number in np.setdiff1d(np.concatenate(workloads), left_out)]
            reference = Enroller(declaration, feature_set, None).enrol(enrolled, family)
            criteria = Criteria(declaration, feature_set, None, reference)
            for number in (*left_out, *np.flatnonzero(own & ~dataset.genuine)):
                found[rotation, number] = examine_recording(recording(number), criteria).verdict == "violation"
    return found
