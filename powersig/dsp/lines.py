"""Tell the lines of mains hum from a workload's own.

Hum only adds to the signal. Work that repeats at some rate also gets louder and quieter at that rate, and it has
further lines between those of the mains. So a line counts as hum only as far as it stands above the noise, above its
neighbours, and above what a line in the loudness would explain. The constants are powersig's own, and
docs/features.md says what they were tried on.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from powersig.trace import Floats

HARMONICS = np.arange(1, 25)  # those that decide: all lie well below the Nyquist rate of 4 kS/s
_NEAR, _RING = 4, 20  # in bins of the window: what a line spreads over, and where the noise beside it is measured
NOISE_PEAK = 6  # the largest of a few hundred bins of noise, over their mean
_TRANSFER_MARGIN = 10  # a workload's lines scatter this much about what their lines in the loudness predict
# Steps in time with the mains beat at a depth of 12% or more, and what subtracting leaves of hum at up to 6%.
_BEAT_PROMINENCE, _BEAT_DEPTH = 3, 0.08
_SHARP, _SHARP_DEPTH = 12, 0.02  # a line in the loudness, over the median beside it, and its least depth
_COMB_TEETH, _COMB_MARGIN = 6, 2  # by chance, one or two of the harmonics meet such a line
SURE = 1.5
LOW = 7  # a few lines above this harmonic are far more often a layer rhythm or a loop of kernels than hum


@dataclass(frozen=True)
class Lines:
    """Squared amplitudes of a window's harmonics, and of what lies about them.

    `around` has a row of the spectrum for each harmonic, with that in its middle and half the mains frequency to either
    side. `loudness` has such rows of the relative loudness, for the `HARMONICS`. `away` is each column's distance from
    the middle, in bins of the window.
    """

    power: Floats
    around: Floats
    loudness: Floats
    away: Floats

    def noise(self) -> Floats:
        """The mean of the noise beside each line, from its median."""
        ring = np.sort(self.around[:, (self.away > _NEAR) & (self.away <= _RING)], axis=1)
        return np.asarray(ring[:, ring.shape[1] // 2] / math.log(2) + 1e-30)

    def spread(self) -> Floats:
        """What lies right beside each line, beyond anything that lies further off."""
        near = self.away <= _NEAR
        return np.asarray(np.maximum(self.around[:, near].sum(axis=1) - 3 * self.around[:, ~near].max(axis=1), 0))

    def in_step(self) -> NDArray[np.bool_]:
        """Mark the multiples of any rate at which the loudness plainly beats: there the work itself has lines."""
        beat, prominence = self._beat()
        beating = HARMONICS[(prominence > _BEAT_PROMINENCE) & (beat > _BEAT_DEPTH**2)]
        harmonics = np.arange(1, len(self.power) + 1)
        return np.asarray(harmonics % np.gcd.reduce(beating) == 0 if len(beating) else harmonics < 0)

    def rough_ceiling(self, sidebands: float) -> Floats:
        """The most that noise or the work could have put on each of the `HARMONICS`, while the hum is still in.

        Weighting copies a line to either side, at up to `sidebands` times its amplitude. Hum beats in the loudness too,
        so that explains no more than the highest neighbour.
        """
        sides = np.maximum(np.sqrt(self._sides()) - sidebands * np.sqrt(self.power), 0) ** 2
        explained = np.minimum(self._explained(), sides.max(axis=0))
        return np.asarray(np.max([NOISE_PEAK * self.noise(), sides.min(axis=0), explained], axis=0))

    def ceiling(self, unweighted: Floats) -> Floats:
        """The same once the lines have been subtracted. `unweighted` is `around` with all time counted alike."""
        sides, (beat, prominence) = self._sides(), self._beat()
        # Where a neighbour beats more, the work has no more on this line than on that one.
        explained = np.where(prominence > 1, self._explained(), np.minimum(self._explained(), sides.max(axis=0)))
        explained *= np.where(prominence > _BEAT_PROMINENCE, _BEAT_PROMINENCE, 1)
        # Steps of a whole number of cycles make the weights periodic too, and weighting then hides the neighbours.
        is_sharp = (beat > _SHARP * np.median(self.loudness, axis=1)) & (beat > _SHARP_DEPTH**2)
        comb = (is_sharp | (is_sharp.sum() >= _COMB_TEETH)) * _COMB_MARGIN * unweighted.max(axis=1)
        noise = NOISE_PEAK * self.noise()[: len(HARMONICS)]
        return np.asarray(np.max([noise, sides.min(axis=0), explained, comb], axis=0))

    def _sides(self) -> Floats:
        """The highest neighbour below and above each of the `HARMONICS`. A comb has teeth on both sides."""
        far = self.around[: len(HARMONICS), self.away > _NEAR]
        return np.array([side.max(axis=1) for side in np.array_split(far, 2, axis=1)])

    def _explained(self) -> Floats:
        """What each line in the loudness predicts, at the ratio that waveform and loudness have beside it."""
        far = self.away > _NEAR
        transfer = self.around[: len(HARMONICS), far].sum(axis=1) / (self.loudness[:, far].sum(axis=1) + 1e-30)
        return np.asarray(_TRANSFER_MARGIN * transfer * self._beat()[0])

    def _beat(self) -> tuple[Floats, Floats]:
        """The loudness's line at each harmonic, as it is and over the highest of its neighbours."""
        beat = self.loudness[:, self.away <= 1].max(axis=1)
        return beat, beat / (self.loudness[:, self.away > _NEAR].max(axis=1) + 1e-30)


def evidence(standing: Floats) -> float:
    """How far lines of some `standing` speak for hum: by what they exceed `SURE`, in a pattern that hum has."""
    excess = np.maximum(standing - SURE, 0)
    lines = HARMONICS[excess > 0]
    is_buzz = len(lines) >= 4 and np.gcd.reduce(lines) <= 2
    # No one high line may make the case.
    return float(excess[:LOW].sum() + is_buzz * np.minimum(excess[LOW:], 1.5).sum())
