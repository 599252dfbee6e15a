"""Tell an idle GPU in a meter's windows, so that its time is never counted as the work that it was enrolled with."""

import numpy as np
from numpy.typing import NDArray

from powersig.trace import Floats

# An H100 idles at 70 to 125 W, and a B200 at about 140 W. A server's feed is never taken for idle.
_MOST_W = 160.0
_MOST_OF_BUSY = 0.35
_RIPPLE, _RIPPLE_W = 1.1, 2.0  # from the 10th to the 90th percentile
_LIKE = 1.25  # idle power follows a GPU's temperature, and differs between GPUs


class Idling:
    """Takes rows of the 10th, 50th and 90th percentile of the power, first those of the enrolled windows."""

    def __init__(self, enrolled_w: Floats) -> None:
        self._most_w = min(_MOST_W, _MOST_OF_BUSY * float(enrolled_w[:, 1].max()))
        self._levels_w = np.sort(enrolled_w[self.may_be(enrolled_w), 1])

    def may_be(self, levels_w: Floats) -> NDArray[np.bool_]:
        """Which are low and steady. A small job can be so too."""
        p10, _, p90 = levels_w.T
        return np.asarray((p10 > 0) & (p90 < self._most_w) & (p90 <= _RIPPLE * p10 + _RIPPLE_W))

    def are(self, levels_w: Floats) -> NDArray[np.bool_]:
        """Which of those lie near a level at which a GPU idled while it was enrolled."""
        low, high = (self._levels_w.searchsorted(levels_w[:, 1] * each) for each in (1 / _LIKE, _LIKE))
        return np.asarray(self.may_be(levels_w) & (high > low))
