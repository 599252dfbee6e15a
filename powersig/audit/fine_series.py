"""What training is mixed into: a meter's readings at its features' rate, or a probe's envelope in frames of 2 ms."""

from collections.abc import Iterator

import numpy as np

from powersig.dsp.front_end import MeterConditioner
from powersig.dsp.half import widen
from powersig.dsp.spectrum import FRAME_S, envelope, frames
from powersig.features.feature_set import FeatureSet
from powersig.trace import Block, Floats, Trace


class FineSeries:
    """The first `most` values of a trace. It is filled by passing the trace's blocks through `tap`."""

    def __init__(self, trace: Trace, feature_set: FeatureSet, most: int) -> None:
        self._front_end, self._room = feature_set.front_end, most
        self._pooled = max(int(trace.rate_hz / self._front_end.rate_hz), 1)
        self._frame = max(round(trace.rate_hz / self._pooled * FRAME_S), 2) * self._pooled
        self.rate_hz = self._front_end.rate_hz if self._front_end.sensor == "meter" else trace.rate_hz / self._frame
        self._segments: list[tuple[float, Floats]] = []

    def tap(self, trace: Trace, blocks: Iterator[Block]) -> Iterator[Block]:
        segments: list[tuple[float, list[Floats]]] = []
        number, bins, left = None, None, np.empty(0, np.float32)
        for block in blocks:
            if self._room > 0:
                if block.segment != number:
                    number, left = block.segment, left[:0]
                    bins = MeterConditioner(trace, self._front_end) if self._front_end.sensor == "meter" else None
                    segments.append((block.start_s, []))
                with np.errstate(all="ignore"):
                    if bins:
                        values = bins.push(block)
                    else:
                        samples = np.concatenate([left, widen(block.samples)])
                        used = len(samples) // self._frame * self._frame
                        values, left = self._envelope(samples[:used]), samples[used:]
                    segments[-1][1].append(values.astype(np.float32))
                self._room -= len(values)
            yield block
        self._segments = [(start_s, np.concatenate(parts)) for start_s, parts in segments]

    def take(self, start_s: float, count: int) -> Floats | None:
        """So many values from a time on, if all are there and valid. A value or two may be missing at the end."""
        for first_s, values in self._segments:
            first = round((start_s - first_s) * self.rate_hz)
            if 0 <= first <= len(values) - count + 2 and len(values) >= count:
                part = values[min(first, len(values) - count) :][:count].astype(np.float64)
                return part if np.isfinite(part).all() else None
        return None

    def _envelope(self, samples: Floats) -> Floats:
        """A fast probe's samples are pooled first, as the features do not see the regulator's line either."""
        pooled = frames(samples, self._pooled).mean(axis=1) if self._pooled > 1 else samples
        return envelope(pooled, self._frame / self._pooled / FRAME_S)
