"""A streamed recursive filter, several times as fast as SciPy's `lfilter`, which takes most of a second to import."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from powersig.dsp.loops import compiled
from powersig.trace import Floats

ROW = 40


@lru_cache(maxsize=16)
def _matrices(above: tuple[float, ...], below: tuple[float, ...]) -> tuple[NDArray[Any], ...]:
    """What a row adds to itself and to the states, what the states add to it, the poles, and their decay in a row."""
    poles = np.roots(below).astype(complex)
    poles = poles[np.argsort(np.abs(poles))]
    apart = np.prod(1 - poles / poles[:, None] + np.eye(len(poles)), axis=1)
    residues = np.polyval(above[::-1], 1 / poles) / below[0] / apart
    powers = poles ** np.arange(ROW + 1)[:, None]
    impulse = np.append(above[0] / below[0], (powers[1:ROW] @ residues).real)
    within = np.triu(impulse[np.arange(ROW) - np.arange(ROW)[:, None]]).astype(np.float32)
    # Complex numbers lie in memory as pairs of real ones, so the large products can stay real.
    into_state = np.ascontiguousarray(powers[-2::-1], np.complex64).view(np.float32)
    from_state = np.ascontiguousarray(np.conj(residues * powers[1:]), np.complex64).view(np.float32).T.copy()
    return within, into_state, from_state, powers[1], powers[-1]


class RecursiveFilter:
    """The filter `above / below`, for float32 blocks whose length is a multiple of `ROW`.

    Within a row of samples the filter is a matrix product. Only one state for each pole has to be carried from row to
    row. It starts as if the input had always been `level`. Its poles must be distinct, and no fewer than its zeros.
    """

    def __init__(self, above: ArrayLike, below: ArrayLike, level: float = 0.0) -> None:
        coefficients = (tuple(np.asarray(each, float).tolist()) for each in (above, below))
        self._within, self._into_state, self._from_state, poles, self._decay = _matrices(*coefficients)
        self._state = level / (1 - poles)

    def __call__(self, samples: Floats) -> Floats:
        rows = samples.reshape(-1, ROW)
        states = np.empty((len(rows) + 1, len(self._decay)), np.complex64)
        np.matmul(rows, self._into_state, out=states[1:].view(np.float32))
        states[0] = self._state
        _carry(
            states.view(np.float32).ravel(),
            len(rows),
            len(self._decay),
            self._decay.view(float),
            self._state.view(float),
        )
        self._state = states[-1].astype(complex)
        out = rows @ self._within
        out += states[:-1].view(np.float32) @ self._from_state
        return np.asarray(out.ravel())


@compiled
def _carry(states: Floats, rows: int, poles: int, decays: Floats, latest: Floats) -> None:
    """Add to each row's states what is left of those before. All are complex, as pairs."""
    for row in range(rows):
        for pole in range(poles):
            at = 2 * pole
            place = (row + 1) * len(decays) + at
            real = states[place] + (decays[at] * latest[at] - decays[at + 1] * latest[at + 1])
            imaginary = states[place + 1] + (decays[at] * latest[at + 1] + decays[at + 1] * latest[at])
            states[place] = real
            states[place + 1] = imaginary
            latest[at] = real
            latest[at + 1] = imaginary
