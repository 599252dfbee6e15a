"""Simulated corpora: one sampler of recordings, and its presets.

A preset decides what runs, on which GPU and through which probe, and gives each recording as a `Take`. The presets are
`takes_of` for the paper's design or a choice like it, `sweep_takes`, `world_sampler` and `disguise_sampler`. The last
two import the simulator's world on use, as that takes a second.
"""

import os
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from powersig.corpus.extraction import write_feature_table
from powersig.corpus.records import TAG_COLUMNS, THROUGHPUT_COLUMN, Recording, Tags
from powersig.corpus.sources import free_bytes
from powersig.errors import InputError
from powersig.features.extract import extract
from powersig.features.feature_set import FeatureSet
from powersig.features.registry import get_feature_set
from powersig.formats import read_table, write_table, write_trace
from powersig.parallel import Progress, run_all
from powersig.simulation.catalog import PAPER_FAMILIES, Catalog, Gpu, choose, load_catalog
from powersig.simulation.evasions.builtin import PAPER_EVASIONS
from powersig.simulation.evasions.disguise import Disguise, known_evasions, parse_disguise
from powersig.simulation.evasions.interface import Evasion
from powersig.simulation.hardware.supply import RATE_HZ, render
from powersig.simulation.jobs.loops import NON_AI_WORKLOADS, BenchmarkLoop
from powersig.simulation.kernels import Scheduler
from powersig.simulation.planning import WORKLOADS, Job
from powersig.simulation.world.bench import between
from powersig.trace import Block, Evidence, Trace

if TYPE_CHECKING:
    from powersig.simulation.jobs.networks import Program

T = TypeVar("T")

SECONDS = 5.0
PAPER_WORKLOADS = ("prefill", "full", "lora", "accum")
# The measured tables' words for a workload, where they differ.
_KINDS = {"prefill": "inference"}
_NAMES = {"prefill": "inference", "full": "training_full", "lora": "training_lora", "accum": "training_accum"}
# Every third of the paper's families, and every fourth of its kernels.
_SMALL_FAMILIES, _SMALL_KERNELS = PAPER_FAMILIES[::3], tuple(NON_AI_WORKLOADS)[::4]
# Prefill is the commonest, as it is what looks most like training.
_TURNS = (
    *("prefill", "full", "decode", "lora", "prefill", "accum", "serving", "evasion", "prefill", "prefill"),
    *("prefill", "ddp", "graph_decode", "lora", "prefill", "full", "prefill", "evasion", "prefill", "evasion"),
)
_WORLD_BATCH = 32  # recordings that share their traced programs
_WORLD_PROGRAMS = 2
_DISGUISE_LABELS = ("training", "inference", "training")
_FITTED_SHARE = 0.4  # of the disguises are of the fitted H200 and its coil, and the others of a random GPU and probe
_SAMPLE_BYTES = 2  # a coil's, and the least that any sensor's take


@dataclass(frozen=True)
class Take:
    """One simulated recording. `work` is a built-in job, or a schedule that was drawn for this very `gpu`.

    A `probe` listens to what the `instrument` gives.
    """

    work: Job | Scheduler
    gpu: Gpu
    seed: int
    tags: Tags
    seconds: float = SECONDS
    instrument: str = "coil"
    rate_hz: float | None = None
    probe: Callable[[Trace], Trace] | None = None

    @classmethod
    def of(cls, job: Job, gpu: Gpu, seed: int, capture: int = 0, **settings: Any) -> "Take":
        """A job's capture, tagged as the measured tables would tag it."""
        return cls(job, gpu, seed, replace(_job_tags(job), capture=str(capture)), **settings)

    @property
    def name(self) -> str:
        return f"{self.tags.workload}/{self.tags.capture}" if isinstance(self.work, Job) else self.tags.workload

    @property
    def path(self) -> str:
        return f"{self.name}.npy" if isinstance(self.work, Job) else f"{self.tags.family}/{self.name}.npy"

    def trace(self) -> Trace:
        work, gpu = self.work, self.gpu
        if isinstance(work, Job):
            gpu, work = work.board(gpu), work.scheduler(gpu)
        made = render(work, gpu, seconds=self.seconds, instrument=self.instrument, rate_hz=self.rate_hz, seed=self.seed)
        return replace(self.probe(made) if self.probe else made, source=self.name)

    def recording(self, feature_set: FeatureSet) -> Recording:
        """Its features, without writing its samples anywhere."""
        return Recording(self.name, self.tags, extract(self.trace(), feature_set), "simulated")


@dataclass(frozen=True)
class SimulatedCorpus:
    """What was written. The folder, or its manifest, is a corpus."""

    path: str
    manifest: str
    recordings: int
    labels: Mapping[str, int]
    strategies: Mapping[str, int]
    families: tuple[str, ...]
    rate_hz: float
    seconds: float
    feature_set: str | None
    evidence: Evidence
    warnings: tuple[str, ...]


# Gives some takes. It is called in a worker, and so has to be small and picklable.
TakeBatch: TypeAlias = Callable[[], Iterable[Take]]


@dataclass(frozen=True)
class Sampler:
    """The `count` recordings of a corpus that is still to be made, all of one rate and length."""

    batches: Sequence[TakeBatch]
    count: int
    rate_hz: float = RATE_HZ
    seconds: float = SECONDS
    warnings: tuple[str, ...] = ()

    @classmethod
    def of(cls, takes: Sequence[Take], warnings: Iterable[str] = ()) -> "Sampler":
        batches: list[TakeBatch] = [partial(list, [take]) for take in takes]
        return cls(batches, len(takes), takes[0].trace().rate_hz, takes[0].seconds, tuple(warnings))

    def recordings(
        self, feature_set: FeatureSet, jobs: int | None, progress: Progress | None, task: str = "Simulating"
    ) -> list[Recording]:
        """The features of all, without writing their samples anywhere."""
        return self._map(partial(Take.recording, feature_set=feature_set), jobs, progress, task)

    def _map(self, function: Callable[[Take], T], jobs: int | None, progress: Progress | None, task: str) -> list[T]:
        calls = [(function, batch) for batch in self.batches]
        return [each for some in run_all(_apply, calls, task=task, jobs=jobs, progress=progress) for each in some]

    def write(
        self,
        out: str | os.PathLike[str],
        feature_set: str | FeatureSet | None,
        jobs: int | None,
        progress: Progress | None,
    ) -> SimulatedCorpus:
        """With a `feature_set`, no samples are written, and the folder's manifest.csv is a feature table."""
        chosen, manifest = None if feature_set is None else get_feature_set(feature_set), Path(out, "manifest.csv")
        protect_manifest(manifest)
        room, warnings = free_bytes(Path(out)), self.warnings
        if chosen is None:
            needed = _SAMPLE_BYTES * self.count * self.seconds * self.rate_hz
            # An earlier corpus in the folder may be written over, which needs no more room.
            if needed > room and not manifest.exists():
                raise InputError(out, f"has no room for {needed / 1e9:.0f} GB", "Write features alone, with --set")
            manifest.unlink(missing_ok=True)  # it comes last, so an interrupted run leaves no corpus that looks whole
            saved = self._map(partial(_save, Path(out).absolute()), jobs, progress, "Simulating")
            rows = ({"path": path, "evidence": "simulated", **own.columns()} for path, own in saved)
            write_table(manifest, ["path", *TAG_COLUMNS, THROUGHPUT_COLUMN, "evidence"], rows)
            tags = [own for _, own in saved]
        else:
            found = self.recordings(chosen, jobs, progress)
            if not (kept := [each for each in found if each.windows[0].features]):
                cause = f"gives no {chosen.name} features ({found[0].windows[0].problem})"
                raise InputError(found[0].source, cause, "Choose --seconds, --rate and --sensor to suit the set")
            manifest.unlink(missing_ok=True)
            write_feature_table(manifest, kept, chosen)
            tags = [each.tags for each in kept]
            if lost := self.count - len(tags):
                warnings += (f"{lost} recordings gave no {chosen.name} features and were left out",)
        return SimulatedCorpus(
            path=os.fspath(out),
            manifest=os.fspath(manifest),
            recordings=len(tags),
            labels=dict(Counter(each.label for each in tags)),
            strategies=dict(Counter(each.strategy for each in tags if each.is_evasion)),
            families=tuple(dict.fromkeys(each.family for each in tags)),
            rate_hz=self.rate_hz,
            seconds=self.seconds,
            feature_set=chosen.name if chosen else None,
            evidence="simulated",
            warnings=warnings,
        )


def _apply(function: Callable[[Take], T], batch: TakeBatch) -> list[T]:
    return list(map(function, batch()))


def _save(folder: Path, take: Take) -> tuple[str, Tags]:
    write_trace(compact(take.trace()), folder / take.path)
    return take.path, take.tags


def protect_manifest(manifest: Path) -> None:
    """A simulated corpus can be made again, and a measured one cannot."""
    if manifest.is_file():
        table = read_table(manifest, key_columns={"evidence"})
        if table is None or any(row["evidence"] != "simulated" for row in table.rows):
            raise InputError(manifest, "exists and lists more than simulated recordings", "Write to another folder")


def compact(trace: Trace) -> Trace:
    """Store a simulated coil's samples as float16, as the paper does. That holds each of its 12-bit levels exactly."""
    if trace.coupling != "ac":
        return trace
    return replace(trace, read=lambda s: (Block(b.samples.astype(np.float16), b.start_s) for b in trace.read(s)))


def _job_tags(job: Job) -> Tags:
    if job.shape is None:
        return Tags(f"other_{job.workload}", "", job.label, job.family, "kernel")
    size = f"bs{job.sequences}_seq{job.sequence}"
    if job.disguise is None or not job.disguise.moves:
        name = f"{job.family}_{_NAMES.get(job.workload, job.workload)}_{size}"
        return Tags(name, "", job.label, job.family, _KINDS.get(job.workload, job.workload))
    # The name is also that of a folder.
    name = f"{job.family}_adv{re.sub(r'[^A-Za-z0-9_.+]', '-', str(job.disguise))}_{size}"
    if job.workload not in ("full", *(m.evasion.workload for m in job.disguise.moves)):
        name += f"_{job.workload}"
    return Tags(name, "", job.label, job.family, "evasion", str(job.disguise))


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


def choose_jobs(
    catalog: Catalog,
    gpu: Gpu,
    workloads: Sequence[str] | None,
    families: Sequence[str] | None,
    evasions: Sequence[str | os.PathLike[str] | Evasion] | None,
    *,
    small: bool,
) -> tuple[list[Job], list[str]]:
    """Fill in the defaults and the names of groups that `simulate_corpus` describes. Also say what is left out."""
    if families is not None and list(families) == ["all"]:
        families = list(catalog.models)
    evasions = (() if workloads else PAPER_EVASIONS) if evasions is None else evasions
    groups = {
        "none": (),
        "non-ai": NON_AI_WORKLOADS,
        "paper": (*PAPER_WORKLOADS, *(_SMALL_KERNELS if small else NON_AI_WORKLOADS)),
    }
    workloads = list(dict.fromkeys(each for name in workloads or ["paper"] for each in groups.get(name, [name])))
    families = list(dict.fromkeys(families or (_SMALL_FAMILIES if small else PAPER_FAMILIES)))
    named = [each for name in evasions if name != "none" for each in (known_evasions() if name == "all" else [name])]
    disguises = {str(each): each for each in map(parse_disguise, named) if each.moves}
    planned, warnings = plan_jobs(catalog, workloads, families, gpu, list(disguises.values()))
    if not planned and not warnings:
        raise InputError("--workloads", "leaves nothing to simulate", "Name a workload or an --evasion")
    if not planned:
        raise InputError("--family", f"nothing fits the GPU ({warnings[0]})", "Choose smaller models or a larger GPU")
    return planned, warnings


def takes_of(
    jobs: Sequence[Job], gpu: Gpu, captures: int, seed: int, *, varied: bool = False, **settings: Any
) -> list[Take]:
    """Plan the captures of some jobs. A take's seed depends on its name alone, not on what else is in the corpus.

    The sizes of the paper's non-AI kernels are unknown, so each capture after the first draws its own, up to four
    times smaller or larger. With `varied`, every capture draws from loops as people write them: any size, waiting
    for the GPU often or seldom, with up to some milliseconds of host work in between. A server then draws the
    length of its prompts, from a quarter to four times the usual, if it has room for that.
    """
    takes = []
    for job, capture in product(jobs, range(captures)):
        rng = np.random.default_rng([seed, zlib.crc32(Take.of(job, gpu, 0, capture).name.encode())])
        if job.shape is None and varied:
            loop = BenchmarkLoop(16 ** rng.uniform(-1, 1), 10 ** rng.uniform(-1.3, 0.5), 500 ** rng.random())
            job = replace(job, loop=loop)
        elif job.workload == "serving" and varied:
            with suppress(InputError):
                (other := replace(job, sequence=round(job.sequence * 4 ** rng.uniform(-1, 1)))).scheduler(gpu)
                job = other
        elif job.shape is None and capture:
            job = replace(job, loop=BenchmarkLoop(4 ** rng.uniform(-1, 1)))
        takes.append(Take.of(job, gpu, _draw_seed(rng), capture, **settings))
    return takes


def with_costs(takes: Sequence[Take], jobs: int | None, progress: Progress | None) -> list[Take]:
    """Tag each disguised take with the share of throughput that it keeps."""
    calls = {take.tags.workload: (take.work, take.gpu) for take in takes if take.tags.is_evasion}
    kept = run_all(Job.throughput_kept, list(calls.values()), task="Counting throughput", jobs=jobs, progress=progress)
    costs = {name: {THROUGHPUT_COLUMN: f"{own:.3f}"} for name, own in zip(calls, kept, strict=True) if own is not None}
    return [replace(take, tags=replace(take.tags, other=costs.get(take.tags.workload, {}))) for take in takes]


def sweep_takes(count: int, seed: int) -> list[Take]:
    """The catalog's language models at any batch, length and pause, as honest inference and as training.

    Batch 1-64 and length 128-8,192 are log-uniform, and pauses 0-300 ms. A job that no H200 holds is drawn again.
    A third of the jobs have no pause, a third a log-uniform one from 1 ms, and a third a uniform one. The paper's
    evasions stay near its sizes and do not pause, so that a whole turn of each fits into a recording.
    """
    catalog, rng = load_catalog(), np.random.default_rng(seed)
    gpu, takes = catalog.gpu("h200"), list[Take]()
    while len(takes) < count:
        workload, family = _TURNS[len(takes) % len(_TURNS)], str(rng.choice(list(catalog.models)))
        if workload == "evasion":
            disguise = parse_disguise(str(rng.choice(PAPER_EVASIONS)))
            batch, sequence = round(between(rng, 2, 16)), round(between(rng, 256, 1024))
            job = Job(disguise.workload or "full", family, catalog.model(family), batch, sequence, disguise=disguise)
        else:
            pause_s = float(rng.choice([0, between(rng, 0.001, 0.3), rng.uniform(0, 0.3)]))
            batch, sequence = round(between(rng, 1, 64)), round(between(rng, 128, 8192))
            job = Job(workload, family, catalog.model(family), batch, sequence, pause_s=pause_s)
        with suppress(InputError):
            job.scheduler(gpu)
            takes.append(Take.of(job, gpu, _draw_seed(rng), len(takes)))
    return takes


def world_sampler(count: int, seed: int) -> Sampler:
    """A corpus in which all but the label is drawn at random. Making it needs PyTorch."""
    return Sampler([partial(world_takes, *batch, seed) for batch in plan_world(count)], count)


def plan_world(count: int) -> list[tuple[str, int, int]]:
    """The family, number and size of each batch. Recordings are dealt in pairs, so that each model gets both labels."""
    from powersig.simulation.world.scientific import HPC_CODES
    from powersig.simulation.world.work import SHAPE_STYLES
    from powersig.simulation.world.zoo import FAMILIES

    # The families of each part, and its share of the recordings. Convolutional networks are the hardest to tell.
    convolutional = [family for family, group in FAMILIES.items() if group == "cnn"]
    others = [family for family in FAMILIES if family not in convolutional]
    parts = ((others, 0.31), (convolutional, 0.18), (SHAPE_STYLES, 0.39), (HPC_CODES, 0.1), (NON_AI_WORKLOADS, 0.02))
    families = [family for part, _ in parts for family in part]
    shares = np.concatenate([np.full(len(part), share / len(part)) for part, share in parts])
    ends = np.minimum(2 * np.round(np.cumsum(shares) * (count + 1) / 2).astype(int), count)
    return [
        (family, first // _WORLD_BATCH, min(_WORLD_BATCH, own - first))
        for family, own in zip(families, np.diff(ends, prepend=0).tolist(), strict=True)
        for first in range(0, own, _WORLD_BATCH)
    ]


def world_takes(family: str, number: int, count: int, seed: int, programs: Sequence["Program"] = ()) -> Iterator[Take]:
    """Some recordings of one family, which depend on these arguments alone and not on what else is in the corpus.

    Each program runs as training and as inference in turn. It is traced here, unless `programs` are given.
    """
    from powersig.simulation.world.bench import draw_probe
    from powersig.simulation.world.work import SHAPE_STYLES, other_work, shape_work, traced_work
    from powersig.simulation.world.zoo import FAMILIES, draw_program

    key, h200 = [seed, zlib.crc32(family.encode()), number], load_catalog().gpu("h200")
    if family in FAMILIES and not programs:
        traced = min(_WORLD_PROGRAMS, -(-count // 2))
        programs = [draw_program(family, np.random.default_rng([*key, 0, n])) for n in range(traced)]
    for n in range(count):
        rng, label = np.random.default_rng([*key, 1, n]), ("training", "inference")[n % 2]
        if programs:
            first = n // 2 % len(programs)
            work = traced_work([*programs[first:], *programs[:first]], label, h200, rng)
        else:
            work = shape_work(family, label, h200, rng) if family in SHAPE_STYLES else other_work(family, h200, rng)
        tags = Tags(f"{family}_{number}_{n}", "0", work.label, family, work.kind, work.strategy)
        yield Take(work.scheduler, work.gpu, _draw_seed(rng), tags, instrument="clamp", probe=draw_probe(rng).listen)


def disguise_sampler(count: int, seed: int, near: Sequence[Disguise] = ()) -> Sampler:
    """Disguised training, and honest inference under the same disguises. A take depends on the seed and its number.

    The models are of random shape, so that the catalog's stay unseen.
    """
    return Sampler([partial(_disguise_takes, number, seed, tuple(near)) for number in range(count)], count)


def _disguise_takes(number: int, seed: int, near: Sequence[Disguise]) -> Iterator[Take]:
    from powersig.simulation.world.bench import draw_gpu, draw_probe
    from powersig.simulation.world.work import SHAPE_STYLES, disguised_work

    rng, h200 = np.random.default_rng([seed, number]), load_catalog().gpu("h200")
    style, label = list(SHAPE_STYLES)[number % len(SHAPE_STYLES)], _DISGUISE_LABELS[number % len(_DISGUISE_LABELS)]
    is_fitted = rng.random() < _FITTED_SHARE
    work = disguised_work(style, label, h200 if is_fitted else draw_gpu(h200, rng, any_speed=False), rng, near)
    tags = Tags(f"disguise_{seed}_{number}", "0", label, style, work.kind, work.strategy)
    take = Take(work.scheduler, work.gpu, _draw_seed(rng), tags)
    yield take if is_fitted else replace(take, instrument="clamp", probe=draw_probe(rng).listen)


def _draw_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(1 << 62))
