"""Simulated recordings and small tables for the tests of the audit commands."""

from functools import cache

import numpy as np

import powersig
from powersig.corpus.sources import EMBEDDED_TABLES
from powersig.formats import write_trace
from tests.signals import read_rows

RATE_HZ = 50_000
MEASURED = read_rows(EMBEDDED_TABLES[0])


@cache
def samples(work, seconds, seed=0):
    """`WORKLOAD` or `WORKLOAD:EVASION`."""
    workload, _, evasion = work.partition(":")
    made = powersig.simulate(workload, evasion=evasion or None, seconds=seconds, rate_hz=RATE_HZ, seed=seed)
    return np.concatenate([block.samples for block in made.trace.blocks()]).astype(np.float32)


def joined(*parts, seed=50):
    """Samples of each (work, seconds) in turn, none of them seen elsewhere."""
    return np.concatenate([samples(work, seconds, seed + number) for number, (work, seconds) in enumerate(parts)])


def as_trace(values, name="array"):
    return powersig.trace_from_array(values, rate_hz=RATE_HZ, unit="A", source=name)


def save(values, path):
    write_trace(as_trace(values), path)
    return path


def kinds(result, verdict=None):
    return {each.kind for each in result.findings if verdict in (None, each.verdict)}
