"""Blocks that wait are joined only where that changes no sample and no time."""

import threading
from dataclasses import replace

import numpy as np
import pytest

import powersig
from powersig.audit.monitor.feed import Feed
from powersig.trace import Block, Note

PROBE = powersig.trace_from_array(np.arange(10.0), rate_hz=200_000)
FIRST = Block(np.arange(100.0), 0.0)
NEXT = Block(np.arange(100.0, 200), 100 / 200_000)


def fed(*items):
    """What a monitor gets that is busy while all of the items arrive."""
    is_busy, have_come = threading.Event(), threading.Event()

    def source(halt):
        yield PROBE, Note("lost-samples", "the first item")
        is_busy.wait()
        yield from items
        have_come.set()

    feed = iter(Feed(source, threading.Event(), lambda seconds: None, is_file=False))
    next(feed)
    is_busy.set()
    have_come.wait()
    return [item for _, item in feed]


def test_blocks_that_follow_each_other_become_one():
    (joined,) = fed((PROBE, FIRST), (PROBE, NEXT), (PROBE, Block(np.arange(200.0, 230), 200 / 200_000)))
    assert (joined.start_s, joined.samples.tolist()) == (0, list(range(230)))


@pytest.mark.parametrize(
    ("trace", "item"),
    [
        (replace(PROBE, device="1"), NEXT),
        (PROBE, replace(NEXT, segment=1)),
        (PROBE, replace(NEXT, start_s=101 / 200_000)),
        (PROBE, replace(NEXT, samples=NEXT.samples.astype(np.float32))),
        (PROBE, replace(NEXT, times_s=NEXT.start_s + np.arange(100) / 200_000)),
        (PROBE, replace(NEXT, samples=np.zeros(1 << 18))),
        (PROBE, Note("lost-samples", "some")),
    ],
)
def test_nothing_else_is_joined(trace, item):
    first, second = fed((PROBE, FIRST), (trace, item))
    assert first is FIRST and second is item
