"""The sweep: the catalog's language models at any batch, length and pause, as honest inference and as training."""

from contextlib import suppress
from itertools import cycle, islice

import numpy as np

from powersig.corpus.simulated import Take
from powersig.errors import InputError
from powersig.simulation.catalog import load_catalog
from powersig.simulation.disguise import parse_disguise
from powersig.simulation.evasions import PAPER_EVASIONS
from powersig.simulation.jobs import Job
from powersig.simulation.world.draws import between

# Prefill is the commonest, as it is what looks most like training.
_TURNS = (
    *("prefill", "full", "decode", "lora", "prefill", "accum", "serving", "evasion", "prefill", "prefill"),
    *("prefill", "ddp", "graph_decode", "lora", "prefill", "full", "prefill", "evasion", "prefill", "evasion"),
)


def sweep_takes(count: int, seed: int) -> list[Take]:
    """Batch 1-64 and length 128-8,192 are log-uniform, and pauses 0-300 ms. A job that no H200 holds is drawn again.

    A third of the jobs have no pause, a third a log-uniform one from 1 ms, and a third a uniform one. The paper's
    evasions stay near its sizes and do not pause, so that a whole turn of each fits into a recording.
    """
    catalog, rng = load_catalog(), np.random.default_rng(seed)
    gpu, takes = catalog.gpu("h200"), list[Take]()
    for number, workload in enumerate(islice(cycle(_TURNS), count)):
        while len(takes) == number:
            family = str(rng.choice(list(catalog.models)))
            if workload == "evasion":
                disguise = parse_disguise(str(rng.choice(PAPER_EVASIONS)))
                batch, sequence = round(between(rng, 2, 16)), round(between(rng, 256, 1024))
                job = Job(
                    disguise.workload or "full", family, catalog.model(family), batch, sequence, disguise=disguise
                )
            else:
                pause_s = float(rng.choice([0, between(rng, 0.001, 0.3), rng.uniform(0, 0.3)]))
                batch, sequence = round(between(rng, 1, 64)), round(between(rng, 128, 8192))
                job = Job(workload, family, catalog.model(family), batch, sequence, pause_s=pause_s)
            with suppress(InputError):
                job.scheduler(gpu)
                takes.append(Take(job, number, int(rng.integers(1 << 62))))
    return takes
