"""`simulate`: make a recording of a workload, of your own model or of a real kernel timeline."""

import os
from dataclasses import dataclass, field, replace

from powersig.corpus.simulated import compact
from powersig.errors import InputError
from powersig.formats import write_trace
from powersig.simulation.catalog import load_catalog
from powersig.simulation.evasions.disguise import Disguise
from powersig.simulation.evasions.interface import Evasion
from powersig.simulation.hardware.supply import render
from powersig.simulation.planning import WORKLOADS, plan_work
from powersig.trace import Evidence, Sensor, Trace


@dataclass(frozen=True)
class Simulation:
    """What was simulated. `trace` streams its samples, whether or not they were written to `path`.

    A timeline has no `label` or `family`. It is `looped` if it was too short, and `steps` of it are repeated.
    `learning` says how a disguise changes what is learnt.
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
    learning: tuple[str, ...] = ()


def simulate(
    workload: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    family: str | None = None,
    model: object = None,
    evasion: str | os.PathLike[str] | Evasion | Disguise | None = None,
    batch: int | None = None,
    sequence: int | None = None,
    pause_s: float | None = None,
    request_rate_hz: float | None = None,
    prompt_tokens: int | None = None,
    answer_tokens: int | None = None,
    gpu: str = "h200",
    catalog: str | os.PathLike[str] | None = None,
    sensor: str = "coil",
    seconds: float | None = None,
    rate_hz: float | None = None,
    seed: int = 0,
) -> Simulation:
    """Simulate what a sensor (coil, clamp or meter) would record of a built-in workload or a timeline file.

    `catalog` names a TOML file with further models and GPUs. `seconds` defaults to 5, or to all of a longer timeline.
    `evasion` disguises training: `dilute`, `dilute:decoys=4+jitter`, a file of such a disguise, or an `Evasion`.
    On inference it makes a control.
    The GPU idles for `pause_s` before every step of a model. `serving` takes `request_rate_hz`, and the mean lengths
    `prompt_tokens` and `answer_tokens`.

    `model` is your own, in place of a `family`, and needs the torch extra: a Hugging Face config, its file or its
    folder; a pair of a `torch.nn.Module` and example inputs; `file.py:name` for either; or what `trace_config` or
    `trace_model` returned. It runs as prefill, decode, full, accum or lora.
    """
    known, name = load_catalog(catalog), os.fspath(workload)
    board = known.gpu(gpu)
    if out is not None and name not in WORKLOADS and os.path.realpath(out) == os.path.realpath(name):
        raise InputError(out, "is the timeline itself", "Write to another file")
    options = {"family": family, "model": model, "evasion": evasion, "batch": batch, "sequence": sequence}
    traffic = {"request_rate_hz": request_rate_hz, "prompt_tokens": prompt_tokens, "answer_tokens": answer_tokens}
    work = plan_work(name, {**options, **traffic, "pause_s": pause_s}, known, board, seconds)
    seconds = work.seconds if seconds is None else seconds
    trace = render(
        work.scheduler,
        work.gpu,
        seconds=seconds,
        instrument=sensor,
        rate_hz=rate_hz,
        seed=seed,
        source=work.workload,
        recorded=name not in WORKLOADS,
    )
    trace = replace(trace, origin=f"simulated: {work.title}, {gpu}, seed {seed}")
    if out is not None:
        write_trace(compact(trace), out)
    return Simulation(
        path=None if out is None else os.fspath(out),
        workload=work.workload,
        label=work.label,
        family=work.family,
        evasion=work.evasion,
        throughput_kept=work.throughput_kept,
        gpu=gpu,
        sensor=trace.sensor,
        unit=trace.unit,
        rate_hz=trace.rate_hz,
        seconds=seconds,
        samples=round(seconds * trace.rate_hz),
        seed=seed,
        looped=work.steps is not None,
        steps=work.steps,
        evidence="simulated",
        warnings=work.warnings,
        trace=trace,
        learning=work.learning,
    )
