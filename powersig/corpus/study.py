"""The features that `reproduce` needs of each recording, which `fetch` computes while it has the original."""

from powersig.features.feature_set import FeatureSet
from powersig.features.paper import PAPER
from powersig.features.rescue_rules import with_dips
from powersig.features.sub20k import SUB20K
from powersig.features.survey import SURVEY

H200_RATE_HZ = 9_765_625.0
# The paper gives only the ends of its decimation study. Steps of four lead from one to the other.
_RATES_HZ = tuple(H200_RATE_HZ / 4**step for step in range(5))


def study_sets(rate_hz: float, survey: FeatureSet = SURVEY) -> list[tuple[float, FeatureSet]]:
    """`survey` at a recording's own rate, and the paper's set and powersig's at that and at each lower rate."""
    lower = [(each, chosen) for each in _RATES_HZ if each < 0.99 * rate_hz for chosen in (PAPER, SUB20K)]
    return [(rate_hz, survey), (rate_hz, with_dips(PAPER)), (rate_hz, with_dips(SUB20K)), *lower]
