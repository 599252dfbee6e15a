"""A corpus of disguised training, and of honest inference under the same disguises."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from powersig.corpus.records import Tags
from powersig.corpus.simulated_folder import Design
from powersig.corpus.world import SECONDS
from powersig.simulation.catalog import load_catalog
from powersig.simulation.disguise import Disguise
from powersig.simulation.jobs import render
from powersig.simulation.supply import RATE_HZ
from powersig.simulation.world.bench import draw_gpu, draw_probe
from powersig.simulation.world.disguised import disguised_work
from powersig.simulation.world.work import SHAPE_STYLES
from powersig.trace import Trace

_LABELS = ("training", "inference", "training")
_FITTED_SHARE = 0.4  # of the recordings are of the fitted H200 and its coil, and the others of a random GPU and probe


def disguise_design(recordings: int, seed: int, near: Sequence[Disguise] = ()) -> Design:
    """Models of random shape, so that the catalog's stay unseen. A recording depends on the seed and its number."""
    makers = [partial(_make, seed, number, tuple(near)) for number in range(recordings)]
    return Design(makers, recordings, RATE_HZ, SECONDS, "{0.family}/{0.workload}.npy")


def _make(seed: int, number: int, near: Sequence[Disguise]) -> list[tuple[Tags, Trace]]:
    rng, h200 = np.random.default_rng([seed, number]), load_catalog().gpu("h200")
    style, label = list(SHAPE_STYLES)[number % len(SHAPE_STYLES)], _LABELS[number % len(_LABELS)]
    is_fitted, name = rng.random() < _FITTED_SHARE, f"disguise_{seed}_{number}"
    work = disguised_work(style, label, h200 if is_fitted else draw_gpu(h200, rng, any_speed=False), rng, near)
    instrument = "coil" if is_fitted else "clamp"
    trace = render(work.scheduler, work.gpu, seconds=SECONDS, instrument=instrument, seed=int(rng.integers(1 << 62)))
    trace = trace if is_fitted else draw_probe(rng).listen(trace)
    return [(Tags(name, "0", label, style, work.kind, work.strategy), replace(trace, source=name))]
