from dataclasses import dataclass

import numpy as np

from powersig.formats import open_trace
from powersig.trace import ReadOptions, Trace


@dataclass
class Reading:
    trace: Trace
    samples: np.ndarray
    times_s: np.ndarray
    segments: int
    uneven: bool

    def warns(self, words):
        return any(words in warning for warning in self.trace.warnings)


def drain(trace):
    blocks = list(trace.blocks())
    assert all(len(block.samples) and block.samples.dtype.kind == "f" for block in blocks)
    times = [
        block.start_s + np.arange(len(block.samples)) / trace.rate_hz if block.times_s is None else block.times_s
        for block in blocks
    ]
    samples = np.concatenate([block.samples for block in blocks])
    segments = len({block.segment for block in blocks})
    return Reading(trace, samples, np.concatenate(times), segments, blocks[0].times_s is not None)


def read(path, **options):
    return drain(open_trace(path, ReadOptions(**options)))
