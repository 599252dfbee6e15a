"""What a feature set asks of the front end, and the windows that it gets."""

from dataclasses import dataclass
from typing import Protocol

from powersig.dsp.health import Problem
from powersig.dsp.resample import LowPass
from powersig.trace import Block, Floats, Sensor


@dataclass(frozen=True)
class FrontEnd:
    """The sensor kind and the rate at which windows are delivered, whatever the rate of the recording.

    For probes, `low_pass` narrows the band below the Nyquist rate, and `excerpt_s` asks for raw excerpts of at least
    that length, for features above it.
    """

    sensor: Sensor
    rate_hz: float
    low_pass: LowPass | None = None
    excerpt_s: float = 0.0


@dataclass(frozen=True)
class Window:
    """A stretch of a recording with no gap in it.

    A probe's samples have zero mean and unit variance, and a meter's keep their level. `samples` is None where there
    is nothing to compute on; `problem` then says why. A window with both is clipped or full of hum. `notes` name
    repairs. `excerpts` are evenly spread runs of the raw samples, one to a row, on the same scale as `samples`.
    `noise_only` is no fault, as an idle GPU gives it too, though never such as is `coloured`.
    `raw_rate_hz` is how fast the samples behind it came.
    """

    start_s: float
    end_s: float
    samples: Floats | None = None
    rate_hz: float = 0.0
    problem: Problem | None = None
    notes: tuple[str, ...] = ()
    excerpts: Floats | None = None
    raw_rate_hz: float = 0.0
    noise_only: bool = False
    coloured: bool = False


class Conditioner(Protocol):
    """Brings one segment to the front end's rate, and checks the windows cut from the result."""

    rate_hz: float

    def push(self, block: Block) -> Floats:
        """Take the next block and return the samples that are ready."""

    def finish(self) -> Floats:
        """Return the remaining samples."""

    def window(self, samples: Floats, first: int, start_s: float) -> Window:
        """Make a window of output samples that begin at position `first`. Positions never go back."""
