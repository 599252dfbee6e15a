"""Make real recordings: run work on a GPU, and record what an instrument sees of it."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from powersig.api import Names, PathName, check_output, documented
from powersig.errors import InputError
from powersig.interop import import_extra
from powersig.parallel import Progress
from powersig.trace import ReadOptions

if TYPE_CHECKING:
    from powersig.capture.recorder import Recorded
    from powersig.corpus.campaign import Campaign
    from powersig.corpus.profile import GpuProfile
    from powersig.simulation.evasions.disguise import Disguise
    from powersig.workloads.job import WorkloadRun

_WORKLOAD_S = 30.0


@documented()
def record(
    source: str,
    *,
    out: PathName,
    seconds: float | None = None,
    command: Sequence[str] = (),
    manifest: PathName | None = None,
    tags: Mapping[str, str] | None = None,
    warmup_s: float = 0.0,
    options: ReadOptions | None = None,
    stop: threading.Event | None = None,
    progress: Progress | None = None,
) -> Recorded:
    """Record a live source, by itself or while a command runs.

    Of several GPUs the first goes to `out` and the others beside it. The result's `node` lists them for `verify`.

    Parameters
    ----------
    source : str
        picoscope, picoscope:SETTINGS, nvml (all GPUs), nvml:INDEX or replay:FILE.
    out : file
        A new file that ends in .psrec.
    seconds : float
        Default: until the command ends, or it is stopped. A command is never cut short by this.
    command : list of str
        Record while this runs. Its output goes to standard error.
    manifest : file
        Gets a row for a labelled recording, unless its command fails or is stopped. Default: manifest.csv beside it.
    tags : dict
        That row's label and family, and any of workload, kind and strategy.
    warmup_s : float
        That row leaves out so much of the start.

    Examples
    --------
    >>> source = "replay:" + powersig.simulate("full", seconds=1, out="full.npz").path
    >>> powersig.record(source, out="again.psrec", seconds=0.25).seconds
    0.25
    """
    from powersig.capture.recorder import record_node
    from powersig.corpus.sources import add_to_manifest, checked_tags, manifest_rows

    tags, listing = checked_tags(tags or {}, manifest), Path(manifest or Path(out).parent / "manifest.csv")
    if (seconds is not None and not seconds > warmup_s) or warmup_s < 0:
        raise InputError("--seconds", "leaves nothing after the warm-up", "Give a time above 0 and above --warmup")
    if tags:
        manifest_rows(listing)
    options = replace(options or ReadOptions(), start_s=None, end_s=seconds)
    made = record_node(source, out, options, command, tags, stop or threading.Event(), progress)
    return made if made.errors or not tags else add_to_manifest(made, listing, tags, warmup_s)


@documented()
def run_workload(
    workload: str,
    *,
    hf_model: str | None = None,
    from_config: bool = False,
    evasion: PathName | Disguise | None = None,
    batch: int = 8,
    sequence: int = 512,
    seconds: float | None = None,
    turns: int | None = None,
    warmup_s: float = 0.0,
    device: str | None = None,
    seed: int = 0,
    log: PathName | None = None,
    timeline: PathName | None = None,
    on_warm: Callable[[], None] | None = None,
    stop: threading.Event | None = None,
    optimizer: str = "foreach",
    checkpoint: bool = False,
    memory_gb: float | None = None,
    dry_run: bool = False,
) -> WorkloadRun:
    """Really run a workload or an evasion in PyTorch, and measure its useful tokens per second.

    Parameters
    ----------
    workload : str
        prefill, decode, full, accum, lora, or a non-AI name.
    hf_model : str
        A language model or an image classifier: on the Hugging Face Hub, a folder, a config.json, or tiny.
    from_config : bool
        Use random weights, and download none.
    seconds : float
        Default: 30, unless `turns` is given.
    turns : int
        Steps, each with all that an evasion adds.
    warmup_s : float
        Run two turns and then so long, before anything is counted.
    log : file
        Write each turn's time, tokens and loss, as CSV.
    timeline : file
        Save a profile of three more turns, which `simulate` reads.
    on_warm : callable
        Called when the warm-up is over.
    optimizer : {foreach, fused, paged}
        AdamW at 10, 8 or 4 bytes a parameter.
    checkpoint : bool
        Compute activations again, and keep few.
    memory_gb : float
        Refuse a job that needs more, before any weight is loaded. Default: the GPU's free memory.
    dry_run : bool
        Only say how much of a GPU's memory it needs.

    Examples
    --------
    >>> powersig.run_workload("lora", hf_model="Qwen/Qwen3-4B", from_config=True).tokens_per_s  # doctest: +SKIP
    """
    from powersig.corpus.campaign import NO_DISGUISE, checked_job, require_positive, split_runnable
    from powersig.simulation.evasions.disguise import parse_disguise
    from powersig.workloads.job import RealJob

    require_positive({"--seconds": seconds, "--turns": turns})
    check_output(log)
    check_output(timeline)
    disguise = NO_DISGUISE if evasion is None else parse_disguise(evasion)
    job = RealJob(workload, hf_model, from_config, (), batch, sequence, optimizer, checkpoint, memory_gb, device, seed)
    job = checked_job(replace(job, warmup_s=warmup_s), disguise)
    for module in ("torch", "transformers", *["peft"] * (workload == "lora")):
        import_extra(Path("workload"), module, extra="torch")
    from powersig.workloads.run import plan_job, run_job

    if dry_run:
        run = plan_job(job)
    else:
        run = run_job(
            job,
            seconds=seconds or (math.inf if turns else _WORKLOAD_S),
            turns=turns or math.inf,
            is_stopped=(stop or threading.Event()).is_set,
            on_warm=lambda _: on_warm() if on_warm else None,
            log=log,
            timeline=timeline,
        )
    real, not_run = split_runnable(disguise)
    return replace(run, evasion=str(real) or None, not_run=not_run)


@documented()
def run_campaign(
    file: PathName, *, out: PathName, stop: threading.Event | None = None, progress: Progress | None = None
) -> Campaign:
    """Record a labelled corpus: run each workload in shuffled order, warm it up and capture it. Run again to resume.

    Parameters
    ----------
    file : path
        A TOML file of the source, the families, the workloads and the captures. It may grow between runs.
    out : folder
        The corpus to make or to go on with. It can be used after each capture.

    Examples
    --------
    >>> powersig.run_campaign("campaign.toml", out="corpus").recorded  # doctest: +SKIP
    """
    from powersig.corpus.campaign import read_campaign, record_campaign

    return record_campaign(read_campaign(file), Path(out), stop or threading.Event(), progress)


@documented()
def profile_gpu(
    *,
    out: PathName,
    architectures: Names = None,
    minutes: float = 9.0,
    seconds: float = 5.0,
    device: str | None = None,
    stop: threading.Event | None = None,
    progress: Progress | None = None,
    power_seconds: float = 60.0,
    timeout_s: float = 90.0,
) -> GpuProfile:
    """Take kernel timelines, throughput and NVML power of inference, training and disguises, with no probe or download.

    Parameters
    ----------
    out : folder
        The timelines to make or to go on with. They can be scored at any stage.
    architectures : list of str
        Only these. Default: all 20.
    minutes : float
        End by about then. Run again until none is left.
    seconds : float
        Measure each run's throughput and power so long.
    device : str
        Default: cuda. cpu rehearses on shrunk models, with no power.
    power_seconds : float
        The length of each long run, whose power is for `enroll`. 0 leaves them out.
    timeout_s : float
        A run fails if it takes so much longer than it is measured for.

    Examples
    --------
    >>> powersig.profile_gpu(out="profiles").left  # doctest: +SKIP
    """
    from powersig.corpus import profile as design
    from powersig.corpus.campaign import require_positive
    from powersig.formats.files import locked_folder

    deadline, folder, is_rehearsal = time.monotonic() + 60 * minutes, Path(out), device == "cpu"
    require_positive({"--minutes": minutes, "--seconds": seconds, "--timeout": timeout_s})
    require_positive({"--power-seconds": power_seconds or None})
    if seconds > 30 * minutes:
        raise InputError("--seconds", "leaves no time to load a model", "Give at most half of --minutes")
    runs = design.plan_runs(folder, architectures, device, seconds, power_seconds)
    import_extra(Path("profile"), "transformers", extra="torch")
    with locked_folder(folder):
        design.check_folder(folder, is_rehearsal=is_rehearsal)
        design.write_configs(folder, design.architectures(architectures, is_rehearsal=is_rehearsal))
        return design.ProfileRunner(folder, timeout_s, deadline, stop or threading.Event()).take(runs, progress)
