"""How much each window of a corpus counts in a fit.

A window's weight is the inverse of the size of its cluster, the workload, as is usual for clustered data. The cap on
simulated work is powersig's own.
"""

import numpy as np

from powersig.corpus.dataset import Dataset, Indices, Texts
from powersig.trace import Floats

# A label with fewer measured workloads than this is known too poorly to do without simulation, which fills the gap.
# The number is a judgement, and no estimate: the embedded measurements have 13 workloads of their rarest label.
_ENOUGH_WORKLOADS = 8


def number_groups(*tags: Texts) -> Indices:
    """Number the distinct combinations of some tags, in their sorted order."""
    numbers = np.zeros(len(tags[0]), np.intp)
    for tag in tags:
        values, own = np.unique(tag, return_inverse=True)
        numbers = np.unique(numbers * len(values) + own, return_inverse=True)[1]
    return numbers


def row_weights(dataset: Dataset, simulated_share: float) -> Floats:
    """Weigh each workload as 1, however many near copies of it there are.

    Within a label that has measured work, all simulated work together weighs at most `simulated_share` of it.
    """
    workload = number_groups(dataset.workloads, dataset.families, dataset.labels, dataset.evidences)[dataset.owners]
    weights = 1 / np.bincount(workload)[workload]
    labels, measured = dataset.labels[dataset.owners], (dataset.evidences == "measured")[dataset.owners]
    for label in np.unique(labels[measured]):
        real, made = weights[(labels == label) & measured].sum(), (labels == label) & ~measured
        allowed = max(simulated_share * real, _ENOUGH_WORKLOADS - real)
        weights[made] *= allowed / max(weights[made].sum(), allowed)
    return np.asarray(weights)
