"""The comparison of the simulator with a small model on a real H200."""

from itertools import islice, repeat

import numpy as np
import pytest

from benchmarks.h200_serving import SHAPE, SLICE_S, compare, report, step_statistics, time_sliced
from powersig.simulation.kernels import Schedule


def test_processes_take_turns_of_one_slice():
    def process(kind):
        kernels = Schedule(np.full(1, kind, np.int8), np.zeros(1, np.int8), np.full(1, SLICE_S / 8), np.zeros(1))
        return lambda rng: repeat(kernels.repeated(400))

    for turn in islice(time_sliced([process(0), process(3)])(None), 5, 10):
        assert turn.kind.tolist() == sorted(turn.kind)
        assert [turn.duration_s[turn.kind == kind].sum() for kind in (0, 3)] == pytest.approx([SLICE_S] * 2, rel=0.13)


def test_the_dips_of_a_step_are_counted():
    found = step_statistics(np.tile([1.0] * 8 + [0.1] * 2, 50))
    assert list(found.values()) == pytest.approx([0.2, 50, 0.1, 1], rel=0.01)


def test_every_workload_stands_beside_its_measurement(data):
    comparisons = compare(data / "h200-serving", sizes=((16, 1024),))
    assert round(SHAPE.parameters / 1e6) == 168
    assert (len(comparisons), len({each.workload for each in comparisons})) == (25, 5)
    assert np.isfinite([(each.measured[1], each.simulated[1]) for each in comparisons]).all()
    assert report(comparisons).count("disagrees") == sum(not each.covered for each in comparisons)
