"""`simulate`: make a recording of a workload or of a real kernel timeline."""

import math
import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from powersig.corpus.simulated import compact
from powersig.errors import InputError
from powersig.formats import write_trace
from powersig.simulation.catalog import Catalog, load_catalog
from powersig.simulation.disguise import Disguise, parse_disguise
from powersig.simulation.evasions import Evasion
from powersig.simulation.jobs import WORKLOADS, Job, render
from powersig.simulation.language_model import TRAINING_WORKLOADS
from powersig.simulation.non_ai import NON_AI_WORKLOADS
from powersig.simulation.replay import replay_of
from powersig.simulation.timeline_files import read_events
from powersig.trace import Evidence, Sensor, Trace

DEFAULT_SECONDS = 5.0
DEFAULT_FAMILY = "llama8b"
_LONGEST_WHOLE_S = 3600.0
_MAX_TOKENS = 1 << 24


@dataclass(frozen=True)
class Simulation:
    """What was simulated. `trace` streams its samples, whether or not they were written to `path`.

    A timeline has no `label` or `family`. It is `looped` if it was too short, and `steps` of it are repeated.
    """

    path: str | None
    workload: str
    label: str | None
    family: str | None
    evasion: str | None
    throughput_kept: float | None
    gpu: str
    sensor: Sensor
    unit: str
    rate_hz: float
    seconds: float
    samples: int
    seed: int
    looped: bool
    steps: int | None
    evidence: Evidence
    warnings: tuple[str, ...]
    trace: Trace = field(repr=False, compare=False)


def simulate(
    workload: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    family: str | None = None,
    evasion: str | os.PathLike[str] | Evasion | Disguise | None = None,
    batch: int | None = None,
    sequence: int | None = None,
    gpu: str = "h200",
    catalog: str | os.PathLike[str] | None = None,
    sensor: str = "coil",
    seconds: float | None = None,
    rate_hz: float | None = None,
    seed: int = 0,
) -> Simulation:
    """Simulate what a sensor (coil, clamp or meter) would record of a built-in workload or a timeline file.

    `catalog` names a TOML file with further models and GPUs. `seconds` defaults to 5, or to all of a longer timeline.
    `evasion` disguises training: `dilute`, `dilute:decoys=4+jitter`, a recipe file or an `Evasion` of your own.
    """
    known, name = load_catalog(catalog), os.fspath(workload)
    board = known.gpu(gpu)
    job, steps, warnings = None, None, tuple[str, ...]()
    if name not in WORKLOADS and not os.path.lexists(name):
        raise InputError(
            name, "is neither a workload nor a file", f"Choose from {', '.join(WORKLOADS)}, or name a timeline"
        )
    if name not in WORKLOADS or name in NON_AI_WORKLOADS:
        for option, value in (("--family", family), ("--batch", batch), ("--sequence", sequence)):
            if value is not None:
                raise InputError(option, f"does not apply to {name}, which runs no model of powersig's", "Leave it out")
    disguise = None if evasion is None else parse_disguise(evasion)
    if disguise is not None:
        if name not in TRAINING_WORKLOADS:
            raise InputError("--evasion", f"does not apply to {name}", f"Disguise {', '.join(TRAINING_WORKLOADS)}")
        if disguise.workload not in (None, name):
            warnings += (f"{evasion} is a disguise for {disguise.workload}, which is simulated in place of {name}",)
            name = disguise.workload or name
    if name in WORKLOADS:
        job = replace(_job(known, name, family or DEFAULT_FAMILY, batch, sequence), disguise=disguise)
        scheduler, seconds = job.scheduler(board), DEFAULT_SECONDS if seconds is None else seconds
    else:
        if out is not None and os.path.realpath(out) == os.path.realpath(name):
            raise InputError(out, "is the timeline itself", "Write to another file")
        events = read_events(name)
        span_s = float(events.end_s.max())
        if seconds is None:
            if span_s > _LONGEST_WHOLE_S:
                raise InputError(
                    name, f"spans {span_s:,.0f} s", "Check that its times are microseconds, or give --seconds"
                )
            seconds = max(math.floor(span_s * 1000) / 1000, DEFAULT_SECONDS)
        replay = replay_of(events, seconds)
        scheduler, steps, warnings = replay.scheduler, replay.steps, tuple(f"{name}: {w}" for w in events.warnings)
        if steps is not None:
            what = f"its {steps} whole steps are" if steps > 1 else "it is taken for one step and"
            warnings += (f"{name}: spans {span_s:.3g} s, so {what} looped; real work is less regular",)
    kept, board = (job.throughput_kept(board), job.board(board)) if job else (None, board)
    trace = render(
        scheduler, board, seconds=seconds, instrument=sensor, rate_hz=rate_hz, seed=seed, source=name, recorded=not job
    )
    what = f"{job.family} {name}" if job and job.shape else Path(name).name + (", looped" if steps else "")
    what += f" under {disguise}" if disguise and disguise.moves else ""
    trace = replace(trace, origin=f"simulated: {what}, {gpu}, seed {seed}")
    if out is not None:
        write_trace(compact(trace), out)
    return Simulation(
        path=None if out is None else os.fspath(out),
        workload=name,
        label=job.label if job else None,
        family=job.family if job else None,
        evasion=None if disguise is None else str(disguise),
        throughput_kept=kept,
        gpu=gpu,
        sensor=trace.sensor,
        unit=trace.unit,
        rate_hz=trace.rate_hz,
        seconds=seconds,
        samples=round(seconds * trace.rate_hz),
        seed=seed,
        looped=steps is not None,
        steps=steps,
        evidence="simulated",
        warnings=warnings,
        trace=trace,
    )


def _job(catalog: Catalog, workload: str, family: str, batch: int | None, sequence: int | None) -> Job:
    if workload in NON_AI_WORKLOADS:
        return Job(workload, workload)
    for option, value in (("--batch", batch), ("--sequence", sequence)):
        if value is not None and not 1 <= value <= _MAX_TOKENS:
            raise InputError(option, f"{value} is out of range", f"Give 1 to {_MAX_TOKENS:,}")
    return Job(workload, family, catalog.model(family), batch, sequence or Job.sequence)
