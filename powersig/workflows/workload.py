"""`workload`: really run the paper's work, or an evasion, in PyTorch."""

import math
import os
import threading
import time
from collections.abc import Callable
from dataclasses import astuple, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from powersig.errors import InputError
from powersig.formats import write_table
from powersig.formats.faults import excerpt, import_extra
from powersig.simulation.catalog import choose
from powersig.simulation.disguise import Disguise, Move, parse_disguise

if TYPE_CHECKING:
    from powersig.workloads.work import Work

DEFAULT_SECONDS = 30.0


@dataclass(frozen=True)
class Turn:
    """A step, or all that an evasion wraps round one. Times count from the end of the warm-up."""

    start_s: float
    seconds: float
    tokens: int
    loss: float | None


@dataclass(frozen=True)
class WorkloadRun:
    """Measured after the warm-up. `tokens_per_s` counts what was trained on or served, and no decoy.

    `evasion` is what did run, and `not_run` says why any other part of it did not. `network` is the PyTorch model.
    """

    workload: str
    evasion: str | None
    model: str | None
    device: str
    turns: int
    seconds: float
    median_turn_s: float | None
    tokens_per_s: float | None
    first_loss: float | None
    last_loss: float | None
    not_run: tuple[str, ...]
    log: tuple[Turn, ...] = field(repr=False)
    network: Any = field(repr=False, compare=False)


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
) -> WorkloadRun:
    """Run `prefill`, `decode`, `full`, `accum`, `lora` or a non-AI kernel until `seconds`, `turns` or `stop`.

    `hf_model` names a causal language model: on the Hugging Face Hub, a folder, a config.json, or `tiny`. With
    `from_config` its weights are random. `evasion` is as for `simulate`. `log` gets a row for each turn, and
    `timeline` a profile of three more. `on_warm` is called when the warm-up is over.
    """
    limits = {"--batch": batch, "--sequence": sequence - 1, "--seconds": seconds, "--turns": turns}
    for option, value in (*limits.items(), ("--warmup", warmup_s + 1e-9), ("--seed", seed + 1)):
        if value is not None and not value > 0:
            raise InputError(option, "is too low", "Give a larger number")
    disguise = Disguise(()) if evasion is None else parse_disguise(evasion)
    for module in ("torch", "transformers", *["peft"] * (workload == "lora")):
        import_extra(Path("workload"), module, extra="torch")
    import torch

    from powersig.workloads import models
    from powersig.workloads import timeline as timelines
    from powersig.workloads import work as works

    moves, not_run = split_runnable(disguise)
    check_workload(workload, disguise, hf_model)
    try:
        chosen = models.choose_device(device)
        if hf_model is None:
            work = works.kernel_work(workload, chosen, seed)
        else:
            settings = [(move.name, move.parameters) for move in moves]
            work = works.model_work(
                workload,
                settings,
                name=hf_model,
                from_config=from_config,
                batch=batch,
                sequence=sequence,
                device=chosen,
                seed=seed,
            )
        stop = stop or threading.Event()
        _run(work, warmup_s, math.inf, stop)
        if on_warm:
            on_warm()
        done = _run(work, seconds or (math.inf if turns else DEFAULT_SECONDS), turns or math.inf, stop)
        if log is not None:
            write_table(log, [each.name for each in fields(Turn)], map(astuple, done))
        if timeline is not None:
            timelines.save_timeline(work, timeline)
    except torch.OutOfMemoryError as error:
        cause = f"does not fit the GPU's memory ({excerpt(str(error), 100)})"
        raise InputError(hf_model or workload, cause, "Lower --batch or --sequence, or take a smaller model") from error
    total_s = done[-1].start_s + done[-1].seconds if done else 0.0
    return WorkloadRun(
        workload=workload,
        evasion="+".join(map(str, moves)) or None,
        model=hf_model,
        device=torch.cuda.get_device_name(chosen) if chosen.type == "cuda" else str(chosen),
        turns=len(done),
        seconds=total_s,
        median_turn_s=sorted(each.seconds for each in done)[len(done) // 2] if done else None,
        tokens_per_s=sum(each.tokens for each in done) / total_s if done and hf_model else None,
        first_loss=done[0].loss if done else None,
        last_loss=done[-1].loss if done else None,
        not_run=not_run,
        log=tuple(done),
        network=work.model,
    )


def split_runnable(disguise: Disguise) -> tuple[list[Move], tuple[str, ...]]:
    """The moves that exist in PyTorch, and why each other one cannot be run."""
    from powersig.workloads.evasions import EVASIONS

    def why(move: Move) -> str:
        if cap := move.evasion.cap_parameter:
            return (
                f"{move}: powersig changes no setting of a GPU; set it with `nvidia-smi -pl {move.parameters[cap]:.0f}`"
            )
        return f"{move}: it exists only in the simulator"

    return [m for m in disguise.moves if m.name in EVASIONS], tuple(
        why(m) for m in disguise.moves if m.name not in EVASIONS
    )


def check_workload(workload: str, disguise: Disguise, hf_model: str | None) -> None:
    from powersig.workloads.work import INFERENCE, PASSES, WORKLOADS

    choose(dict.fromkeys(WORKLOADS), workload, "WORKLOAD", "workload")
    if (workload in (*INFERENCE, *PASSES)) != (hf_model is not None):
        if hf_model is None:
            raise InputError(workload, "needs a language model", "Name one with --hf-model, or `tiny` to rehearse")
        raise InputError("--hf-model", f"does not apply to {workload}", "Leave it out")
    suited = [disguise.workload] if disguise.workload else list(PASSES)
    if disguise.moves and workload not in suited:
        raise InputError("--evasion", f"does not apply to {workload}", f"Run it on {' or '.join(suited)}")


def _run(work: "Work", seconds: float, turns: float, stop: threading.Event) -> list[Turn]:
    done: list[Turn] = []
    began = time.perf_counter()
    while (
        (start_s := time.perf_counter() - began if done else 0.0) < seconds and len(done) < turns and not stop.is_set()
    ):
        tokens = work.turn()
        done.append(
            Turn(start_s, time.perf_counter() - began - start_s, tokens, work.trainer.loss if work.trainer else None)
        )
    return done
