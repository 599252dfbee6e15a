"""The sweep: the catalog's language models at any batch, length and pause, as honest inference and as training."""

from contextlib import suppress
from itertools import cycle, islice

import numpy as np

from powersig.corpus.simulated import Take
from powersig.errors import InputError
from powersig.simulation.catalog import load_catalog
from powersig.simulation.jobs import Job
from powersig.simulation.world.draws import between

SWEEP_WORKLOADS = ("prefill", "full", "decode", "lora", "prefill", "accum", "serving", "lora", "graph_decode", "ddp")


def sweep_takes(count: int, seed: int) -> list[Take]:
    """Batch 1-64 and length 128-8,192 are log-uniform, and pauses 0-300 ms. A job that no H200 holds is drawn again.

    A third of the jobs have no pause, a third a log-uniform one from 1 ms, and a third a uniform one.
    """
    catalog, rng = load_catalog(), np.random.default_rng(seed)
    gpu, takes = catalog.gpu("h200"), list[Take]()
    for number, workload in enumerate(islice(cycle(SWEEP_WORKLOADS), count)):
        while len(takes) == number:
            family = str(rng.choice(list(catalog.models)))
            pause_s = float(rng.choice([0, between(rng, 0.001, 0.3), rng.uniform(0, 0.3)]))
            batch, sequence = round(between(rng, 1, 64)), round(between(rng, 128, 8192))
            job = Job(workload, family, catalog.model(family), batch, sequence, pause_s=pause_s)
            with suppress(InputError):
                job.scheduler(gpu)
                takes.append(Take(job, number, int(rng.integers(1 << 62))))
    return takes
