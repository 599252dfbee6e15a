"""The bound on a share, against SciPy's."""

import pytest
from scipy.special import betaincinv

from powersig.evaluation.metrics import upper_bound


@pytest.mark.parametrize("count", [1, 2, 13, 400, 1_000_000])
@pytest.mark.parametrize("share", [0, 0.01, 0.37, 0.9, 0.999])
def test_the_bound_is_the_beta_quantile(count, share):
    errors = share * count
    assert upper_bound(errors, count) == pytest.approx(betaincinv(errors + 1, count - errors, 0.95), rel=1e-6)
