"""Simulated corpora: which jobs they hold, and their recordings or features."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from powersig.corpus.records import THROUGHPUT_COLUMN, Recording, Tags
from powersig.errors import InputError
from powersig.features.extract import extract
from powersig.features.feature_set import FeatureSet
from powersig.simulation.catalog import Catalog, choose
from powersig.simulation.disguise import Disguise
from powersig.simulation.jobs import WORKLOADS, Job, render
from powersig.simulation.non_ai import NON_AI_WORKLOADS, Loop
from powersig.simulation.specs import Gpu
from powersig.trace import Block, Trace

PAPER_WORKLOADS = ("prefill", "full", "lora", "accum")
# The measured tables' words for a workload, where they differ.
_KINDS = {"prefill": "inference"}
_NAMES = {"prefill": "inference", "full": "training_full", "lora": "training_lora", "accum": "training_accum"}


@dataclass(frozen=True)
class Take:
    """One simulated recording."""

    job: Job
    capture: int
    seed: int
    throughput_kept: float | None = None

    @property
    def tags(self) -> Tags:
        job = self.job
        if job.shape is None:
            return Tags(f"other_{job.workload}", str(self.capture), job.label, job.family, "kernel")
        if job.disguise is not None and job.disguise.moves:
            strategy = str(job.disguise)
            # The name is also that of a folder.
            name = f"{job.family}_adv{re.sub(r'[^A-Za-z0-9_.+]', '-', strategy)}_bs{job.sequences}_seq{job.sequence}"
            name += (
                f"_{job.workload}"
                if job.workload not in ("full", *(m.evasion.workload for m in job.disguise.moves))
                else ""
            )
            cost = {} if self.throughput_kept is None else {THROUGHPUT_COLUMN: f"{self.throughput_kept:.3f}"}
            return Tags(name, str(self.capture), job.label, job.family, "evasion", strategy, cost)
        name = f"{job.family}_{_NAMES.get(job.workload, job.workload)}_bs{job.sequences}_seq{job.sequence}"
        return Tags(name, str(self.capture), job.label, job.family, _KINDS.get(job.workload, job.workload))

    @property
    def name(self) -> str:
        return f"{self.tags.workload}/{self.capture}"


@dataclass(frozen=True)
class Bench:
    """What is the same for every recording of a corpus."""

    gpu: Gpu
    seconds: float = 5.0
    instrument: str = "coil"
    rate_hz: float | None = None

    def trace(self, take: Take) -> Trace:
        return render(
            take.job.scheduler(self.gpu),
            take.job.board(self.gpu),
            seconds=self.seconds,
            instrument=self.instrument,
            rate_hz=self.rate_hz,
            seed=take.seed,
            source=take.name,
        )

    def recording(self, take: Take, feature_set: FeatureSet) -> Recording:
        """The features of a take, without writing its samples anywhere."""
        return Recording(take.name, take.tags, extract(self.trace(take), feature_set).windows, "simulated")


def compact(trace: Trace) -> Trace:
    """Store a simulated coil's samples as float16, as the paper does. That holds each of its 12-bit levels exactly."""
    if trace.coupling != "ac":
        return trace
    return replace(trace, read=lambda s: (Block(b.samples.astype(np.float16), b.start_s) for b in trace.read(s)))


def job_for(catalog: Catalog, family: str, kind: str) -> Job | None:
    """The job that matches a measured row's family and kind, if the simulator has one."""
    if kind == "kernel":
        return Job(family, family) if family in NON_AI_WORKLOADS else None
    workload = {kind: workload for workload, kind in _KINDS.items()}.get(kind, kind)
    known = family in catalog.models and workload in PAPER_WORKLOADS
    return Job(workload, family, catalog.models[family]) if known else None


def plan_jobs(
    catalog: Catalog, workloads: Sequence[str], families: Sequence[str], gpu: Gpu, disguises: Sequence[Disguise] = ()
) -> tuple[list[Job], list[str]]:
    """Cross the model workloads with the families and add the non-AI ones. Also say which do not fit the GPU.

    Each disguise is worn by full fine-tuning, unless it needs another workload.
    """
    jobs, skipped = [], []
    plain = [(workload, None) for workload in workloads]
    for workload, disguise in (*plain, *((each.workload or "full", each) for each in disguises)):
        choose(dict.fromkeys(WORKLOADS), workload, "--workload", "workload")
        if workload in NON_AI_WORKLOADS:
            jobs.append(Job(workload, workload))
            continue
        for job in [Job(workload, family, catalog.model(family), disguise=disguise) for family in families]:
            try:
                job.scheduler(gpu)
                jobs.append(job)
            except InputError as error:
                skipped.append(f"{error.source} is left out: it {error.cause}")
    return jobs, skipped


def takes_of(jobs: Sequence[Job], captures: int, seed: int, *, varied: bool = False) -> list[Take]:
    """Plan the captures of some jobs. A take's seed depends on its name alone, not on what else is in the corpus.

    The sizes of the paper's non-AI kernels are unknown, so each capture after the first draws its own, up to four
    times smaller or larger. With `varied`, every capture draws from loops as people write them: any size, waiting
    for the GPU often or seldom, with up to some milliseconds of host work in between.
    """
    takes = []
    for job in jobs:
        for capture in range(captures):
            take = Take(job, capture, 0)
            rng = np.random.default_rng([seed, zlib.crc32(take.name.encode())])
            sized = job
            if job.shape is None and varied:
                sized = replace(
                    job, loop=Loop(16 ** rng.uniform(-1, 1), 10 ** rng.uniform(-1.3, 0.5), 500 ** rng.random())
                )
            elif job.shape is None and capture:
                sized = replace(job, loop=Loop(4 ** rng.uniform(-1, 1)))
            takes.append(Take(sized, capture, int(rng.integers(1 << 62))))
    return takes
