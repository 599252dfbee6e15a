"""`workload`: really run the paper's work, or an evasion, in PyTorch."""

import math
import os
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from powersig.corpus.campaign import NO_DISGUISE, checked_job, require_positive, split_runnable
from powersig.interop import import_extra
from powersig.simulation.evasions.disguise import Disguise, parse_disguise
from powersig.workloads.job import RealJob, WorkloadRun

DEFAULT_SECONDS = 30.0


def run_workload(
    workload: str,
    *,
    hf_model: str | None = None,
    from_config: bool = False,
    evasion: str | os.PathLike[str] | Disguise | None = None,
    batch: int = 8,
    sequence: int = 512,
    seconds: float | None = None,
    turns: int | None = None,
    warmup_s: float = 0.0,
    device: str | None = None,
    seed: int = 0,
    log: str | os.PathLike[str] | None = None,
    timeline: str | os.PathLike[str] | None = None,
    on_warm: Callable[[], None] | None = None,
    stop: threading.Event | None = None,
    optimizer: str = "foreach",
    checkpoint: bool = False,
    memory_gb: float | None = None,
    dry_run: bool = False,
) -> WorkloadRun:
    """Run `prefill`, `decode`, `full`, `accum`, `lora` or a non-AI kernel until `seconds`, `turns` or `stop`.

    `hf_model` names a causal language model or an image classifier: on the Hugging Face Hub, a folder, a config.json,
    or `tiny`. With `from_config` its weights are random. `evasion` is as for `simulate`. `log` gets a row for each
    turn, and `timeline` a profile of three more. `on_warm` is called when the warm-up is over.

    `optimizer` is `foreach`, `fused` or `paged`. The last two and `checkpoint` save memory. A job that will not fit the
    GPU's free memory, or `memory_gb`, is refused before any weight is loaded. `dry_run` stops after that check.
    """
    require_positive({"--seconds": seconds, "--turns": turns})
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
            seconds=seconds or (math.inf if turns else DEFAULT_SECONDS),
            turns=turns or math.inf,
            is_stopped=(stop or threading.Event()).is_set,
            on_warm=lambda _: on_warm() if on_warm else None,
            log=log,
            timeline=timeline,
        )
    real, not_run = split_runnable(disguise)
    return replace(run, evasion=str(real) or None, not_run=not_run)
