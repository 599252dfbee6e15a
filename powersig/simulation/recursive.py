"""A streamed recursive filter, several times as fast as SciPy's `lfilter`, which would take half of a simulation."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import linalg, signal

from powersig.trace import Floats

ROW = 40


@lru_cache(maxsize=16)
def _matrices(above: tuple[float, ...], below: tuple[float, ...]) -> tuple[NDArray[Any], ...]:
    """What a row adds to itself and to the states, what the states add to it, the poles, and their decay in a row."""
    residues, poles, _ = signal.residuez(above, below, tol=1e-12)
    powers = poles.astype(complex) ** np.arange(ROW + 1)[:, None]
    within = np.triu(linalg.toeplitz(signal.lfilter(above, below, signal.unit_impulse(ROW)))).astype(np.float32)
    # Complex numbers lie in memory as pairs of real ones, so the large products can stay real.
    into_state = np.ascontiguousarray(powers[-2::-1], np.complex64).view(np.float32)
    from_state = np.ascontiguousarray(np.conj(residues * powers[1:]), np.complex64).view(np.float32).T.copy()
    return within, into_state, from_state, powers[1], powers[-1]


class RecursiveFilter:
    """The filter `above / below`, with distinct poles, for float32 blocks whose length is a multiple of `ROW`.

    Within a row of samples the filter is a matrix product. Only one state for each pole has to be carried from row to
    row. It starts as if the input had always been `level`.
    """

    def __init__(self, above: ArrayLike, below: ArrayLike, level: float = 0.0) -> None:
        coefficients = (tuple(np.asarray(each, float).tolist()) for each in (above, below))
        self._within, self._into_state, self._from_state, poles, self._decay = _matrices(*coefficients)
        self._state = level / (1 - poles)

    def __call__(self, samples: Floats) -> Floats:
        rows = samples.reshape(-1, ROW)
        added = (rows @ self._into_state).view(np.complex64)
        states = np.empty((len(rows) + 1, len(self._decay)), np.complex64)
        states[0] = self._state
        for n, decay in enumerate(self._decay):
            states[1:, n] = signal.lfilter([1], [1, -decay], added[:, n], zi=[decay * self._state[n]])[0]
        self._state = states[-1]
        out = rows @ self._within
        out += states[:-1].view(np.float32) @ self._from_state
        return np.asarray(out.ravel())
