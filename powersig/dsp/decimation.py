"""Copies of one trace at several lower rates, from a single pass over its samples."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import numpy as np

from powersig.dsp.front_end import FrontEnd
from powersig.dsp.half import all_finite
from powersig.dsp.meter import MeterConditioner
from powersig.dsp.resample import Resampler
from powersig.trace import Block, Floats, Trace

# Up to here a reading is a mean over its interval, as a meter's is. Above, it has passed an anti-alias filter.
METER_TOP_HZ = 100.0
# Averaging takes far longer than filtering, and what lies above this hardly moves a mean over 10 ms or more.
_BEFORE_AVERAGING_HZ = 10_000.0


def is_own_rate(trace: Trace, rate_hz: float) -> bool:
    """Whether a rate is the trace's but for rounding: nobody types 9765625, and polling is never quite on time."""
    return math.isclose(rate_hz, trace.rate_hz, rel_tol=1e-3 if trace.sensor == "probe" else 0.05)


def is_averaged(trace: Trace, rate_hz: float) -> bool:
    """A meter's readings are always averaged, as they may be unevenly spaced."""
    return trace.sensor == "meter" or rate_hz <= METER_TOP_HZ


class _Decimator:
    """Brings one segment to a lower rate."""

    def __init__(self, trace: Trace, rate_hz: float, origin_s: float) -> None:
        averaged = is_averaged(trace, rate_hz)
        middle_hz = min(trace.rate_hz, _BEFORE_AVERAGING_HZ) if averaged else rate_hz
        self._filter = Resampler(trace.rate_hz, middle_hz) if trace.sensor == "probe" else None
        self._middle = replace(trace, rate_hz=middle_hz) if self._filter else trace
        self._means = MeterConditioner(self._middle, FrontEnd("meter", rate_hz)) if averaged else None
        self._rate_hz, self._origin_s = rate_hz, origin_s
        self._filtered = self._sent = 0

    def push(self, block: Block) -> tuple[Floats, float]:
        """Return the samples that are ready, and the time of the first."""
        if self._filter is None and self._means is not None:
            return self._timed(self._means.push(block))
        assert self._filter is not None
        return self._timed(self._average(self._filter.push(block.samples)))

    def finish(self) -> tuple[Floats, float]:
        rest = self._average(self._filter.finish()) if self._filter else np.empty(0)
        return self._timed(np.concatenate([rest, self._means.finish()]) if self._means else rest)

    def _average(self, samples: Floats) -> Floats:
        if self._means is None or not len(samples):
            return samples
        self._filtered += len(samples)
        return self._means.push(Block(samples, (self._filtered - len(samples)) / self._middle.rate_hz))

    def _timed(self, samples: Floats) -> tuple[Floats, float]:
        self._sent += len(samples)
        return samples, self._origin_s + (self._sent - len(samples)) / self._rate_hz


def decimated(trace: Trace, rates_hz: Sequence[float | None]) -> list[Trace]:
    """One trace for each rate, where None leaves the samples as they are. Each can be read only once.

    What one copy has read and another has not is kept, so read them abreast. A probe's invalid samples are filled in
    before filtering, and clipping does not survive it: judge health on the unchanged copy.
    """
    queues: list[deque[Block]] = [deque() for _ in rates_hz]
    rates_hz = [None if r and is_own_rate(trace, r) and not is_averaged(trace, r) else r for r in rates_hz]

    def deal() -> Iterator[bool]:
        for segment, blocks in groupby(trace.blocks(), key=lambda block: block.segment):
            decimators: dict[int, _Decimator] | None = None
            for block in blocks:
                if decimators is None:
                    decimators = {n: _Decimator(trace, r, block.start_s) for n, r in enumerate(rates_hz) if r}
                filled = _filled(block) if trace.sensor == "probe" and decimators else block
                for n, queue in enumerate(queues):
                    queue.extend(_blocks(*decimators[n].push(filled), segment) if n in decimators else [block])
                yield True
            for n, decimator in (decimators or {}).items():
                queues[n].extend(_blocks(*decimator.finish(), segment))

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


def _blocks(samples: Floats, start_s: float, segment: int) -> list[Block]:
    return [Block(samples, start_s, segment)] if len(samples) else []


def _filled(block: Block) -> Block:
    if all_finite(block.samples):
        return block
    valid = np.isfinite(block.samples)
    level = block.samples[valid].mean(dtype=np.float64) if valid.any() else 0.0
    return replace(block, samples=np.where(valid, block.samples, block.samples.dtype.type(level)))
