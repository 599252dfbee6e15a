"""A corpus of the simulated world: which families it holds, and their recordings."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from powersig.corpus.records import Tags
from powersig.simulation.catalog import load_catalog
from powersig.simulation.jobs import render
from powersig.simulation.non_ai import NON_AI_WORKLOADS
from powersig.simulation.programs.program import Program
from powersig.simulation.programs.zoo import FAMILIES, draw_program
from powersig.simulation.world.bench import draw_probe
from powersig.simulation.world.hpc import HPC_CODES
from powersig.simulation.world.work import SHAPE_STYLES, other_work, shape_work, traced_work
from powersig.trace import Trace

SECONDS = 5.0
# The families of each part, and its share of the recordings.
_PARTS = ((FAMILIES, 0.514), (SHAPE_STYLES, 0.34), (HPC_CODES, 0.12), (NON_AI_WORKLOADS, 0.026))
_LOT = 32  # recordings that share their traced programs
_PROGRAMS = 2
_AI_LABELS = ("training", "inference")


@dataclass(frozen=True)
class Lot:
    """Some recordings of one family. They depend on these fields alone, not on what else is in the corpus."""

    family: str
    number: int
    count: int
    seed: int

    def takes(self, programs: Sequence[Program] = ()) -> Iterator[tuple[Tags, Trace]]:
        """Each program runs as training and as inference in turn. It is traced here, unless `programs` are given."""
        key, h200 = [self.seed, zlib.crc32(self.family.encode()), self.number], load_catalog().gpu("h200")
        if self.family in FAMILIES and not programs:
            count = min(_PROGRAMS, -(-self.count // 2))
            programs = [draw_program(self.family, np.random.default_rng([*key, 0, n])) for n in range(count)]
        for n in range(self.count):
            rng, label = np.random.default_rng([*key, 1, n]), _AI_LABELS[n % 2]
            if programs:
                first = n // 2 % len(programs)
                work = traced_work([*programs[first:], *programs[:first]], label, h200, rng)
            elif self.family in SHAPE_STYLES:
                work = shape_work(self.family, label, h200, rng)
            else:
                work = other_work(self.family, h200, rng)
            name = f"{self.family}_{self.number}_{n}"
            current = render(
                work.scheduler, work.gpu, seconds=SECONDS, instrument="clamp", seed=int(rng.integers(1 << 62))
            )
            trace = replace(draw_probe(rng).listen(current), source=name)
            yield Tags(name, "0", work.label, self.family, work.kind, work.strategy), trace


def plan_world(recordings: int, seed: int) -> list[Lot]:
    """Deal the recordings to the families in pairs, so that each model gets both labels."""
    families = [family for part, _ in _PARTS for family in part]
    shares = np.concatenate([np.full(len(part), share / len(part)) for part, share in _PARTS])
    ends = np.minimum(2 * np.round(np.cumsum(shares) * (recordings + 1) / 2).astype(int), recordings)
    return [
        Lot(family, first // _LOT, min(_LOT, count - first), seed)
        for family, count in zip(families, np.diff(ends, prepend=0).tolist(), strict=True)
        for first in range(0, count, _LOT)
    ]
