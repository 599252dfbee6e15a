"""Copies of one trace at several lower rates, from a single pass over its samples."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import numpy as np

from powersig.dsp.front_end import FrontEnd
from powersig.dsp.half import all_finite, widen
from powersig.dsp.meter import MeterConditioner
from powersig.dsp.resample import Resampler
from powersig.trace import Block, Floats, Trace

# Up to here a reading is a mean over its interval, as a meter's is. Above, it has passed an anti-alias filter.
METER_TOP_HZ = 100.0


def is_own_rate(trace: Trace, rate_hz: float) -> bool:
    """Whether a rate is the trace's but for rounding: nobody types 9765625, and polling is never quite on time."""
    return math.isclose(rate_hz, trace.rate_hz, rel_tol=1e-3 if trace.sensor == "probe" else 0.05)


def is_averaged(trace: Trace, rate_hz: float) -> bool:
    """A meter's readings are always averaged, as they may be unevenly spaced."""
    return trace.sensor == "meter" or rate_hz <= METER_TOP_HZ


class _Means:
    """The mean of evenly spaced samples over each interval. `MeterConditioner` would time each of millions."""

    def __init__(self, samples_per_mean: float) -> None:
        self._length = samples_per_mean
        self._position = self._closed = self._open_count = 0
        self._open_sum = 0.0

    def push(self, samples: Floats) -> Floats:
        numbers = np.arange(self._closed + 1, (self._position + len(samples)) / self._length + 1)
        edges = np.rint(numbers * self._length).astype(np.intp) - self._position
        # An interval is closed once a sample lies beyond it, so the first part of a block may be empty.
        edges = np.concatenate([[0], edges[edges < len(samples)]])
        counts = np.diff(edges, append=len(samples))
        sums = np.where(counts, np.add.reduceat(widen(samples), edges, dtype=np.float64), 0)
        sums[0] += self._open_sum
        counts[0] += self._open_count
        self._position, self._closed = self._position + len(samples), self._closed + len(edges) - 1
        self._open_sum, self._open_count = float(sums[-1]), int(counts[-1])
        return np.asarray(sums[:-1] / counts[:-1])

    def finish(self) -> Floats:
        return np.array([self._open_sum / self._open_count] if self._open_count > self._length / 2 else [])


class _Decimator:
    """Brings one segment to a lower rate. Both methods return the blocks that are ready."""

    def __init__(self, trace: Trace, rate_hz: float, first: Block) -> None:
        self._stage: MeterConditioner | _Means | Resampler
        if trace.sensor == "meter":
            self._stage = MeterConditioner(trace, FrontEnd("meter", rate_hz))
        elif is_averaged(trace, rate_hz):
            self._stage = _Means(max(trace.rate_hz / rate_hz, 1))
        else:
            self._stage = Resampler(trace.rate_hz, rate_hz)
        self._rate_hz, self._origin_s, self._segment, self._sent = rate_hz, first.start_s, first.segment, 0

    def push(self, block: Block) -> list[Block]:
        stage = self._stage
        return self._timed(stage.push(block) if isinstance(stage, MeterConditioner) else stage.push(block.samples))

    def finish(self) -> list[Block]:
        return self._timed(self._stage.finish())

    def _timed(self, samples: Floats) -> list[Block]:
        start_s = self._origin_s + self._sent / self._rate_hz
        self._sent += len(samples)
        return [Block(samples, start_s, self._segment)] if len(samples) else []


def decimated(trace: Trace, rates_hz: Sequence[float | None]) -> list[Trace]:
    """One trace for each rate, where None leaves the samples as they are. Each can be read only once.

    What one copy has read and another has not is kept, so read them abreast. A probe's invalid samples are filled in
    before filtering, and clipping does not survive it: judge health on the unchanged copy.
    """
    queues: list[deque[Block]] = [deque() for _ in rates_hz]
    rates_hz = [None if r and is_own_rate(trace, r) and not is_averaged(trace, r) else r for r in rates_hz]

    def deal() -> Iterator[bool]:
        for _, blocks in groupby(trace.blocks(), key=lambda block: block.segment):
            decimators: dict[int, _Decimator] | None = None
            for block in blocks:
                if decimators is None:
                    decimators = {n: _Decimator(trace, r, block) for n, r in enumerate(rates_hz) if r}
                filled = _filled(block) if trace.sensor == "probe" and decimators else block
                for n, queue in enumerate(queues):
                    queue.extend(decimators[n].push(filled) if n in decimators else [block])
                yield True
            for n, decimator in (decimators or {}).items():
                queues[n].extend(decimator.finish())

    dealer = deal()

    def read(queue: deque[Block], start_s: float) -> Iterator[Block]:
        more = True
        while more or queue:
            if queue:
                yield queue.popleft()
            else:
                more = next(dealer, False)

    return [
        replace(trace, rate_hz=rate_hz or trace.rate_hz, read=partial(read, queue), start_s=0.0, end_s=math.inf)
        for rate_hz, queue in zip(rates_hz, queues, strict=True)
    ]


def _filled(block: Block) -> Block:
    if all_finite(block.samples):
        return block
    # Holding the last valid sample keeps a clipped peak a peak.
    valid = np.isfinite(block.samples)
    latest = np.maximum.accumulate(np.where(valid, np.arange(len(valid)), valid.argmax()))
    return replace(block, samples=block.samples[latest] if valid.any() else np.zeros_like(block.samples))
