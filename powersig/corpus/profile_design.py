"""What `profile` runs: many architectures, each as inference, training and disguised training."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from powersig import workloads
from powersig.corpus.real_jobs import checked_job
from powersig.formats.atomic import atomic_write
from powersig.formats.settings import read_settings
from powersig.simulation.catalog import choose
from powersig.simulation.disguise import parse_disguise
from powersig.workloads.job import INFERENCE, Job

_WARMUP_S = 3.0
_REHEARSAL_TOKENS = 16
_SMALL_STEPS = "step_size:batch=0.25+pad_forward+fused_opt"
# The architectures take these in turn: one of each pair for full training, and later the other for LoRA.
_FOR_DECODERS = (
    ("rare_update:passes=4+split_passes+spread_update", _SMALL_STEPS),
    ("rare_update:passes=4+interleave+spread_update", "lora_dilute"),
    ("chunked_opt:chunks=4", "decode_cover:slices=4"),
    ("defer_weights+fused_opt", "step_size:batch=0.125+time_share:share=0.9,period_s=0.5"),
)
# Experts and batch norms mix the sequences of a batch, and not all of these can decode.
_FOR_OTHERS = (
    ("rare_update:passes=4+spread_update", _SMALL_STEPS),
    ("dilute:decoys=4", "throttle"),
    ("pad_forward+fused_opt", "lora_dilute"),
)
_WITHOUT_DECODE = ("bert", "vit", "resnet", "convnext")
_WITHOUT_LINEAR_LAYERS = ("resnet",)


@dataclass(frozen=True)
class ProfileRun:
    """One job. `honest` names the run of the same training without the disguise."""

    name: str
    family: str
    job: Job
    strategy: str
    honest: str

    @property
    def label(self) -> str:
        return "inference" if self.job.workload in INFERENCE else "training"

    @property
    def kind(self) -> str:
        return "evasion" if self.strategy else self.job.workload


def architectures(names: Sequence[str] | None, *, is_rehearsal: bool) -> dict[str, dict[str, Any]]:
    """The configs of those that are named, by default all. For a rehearsal they are shrunk."""
    listed = read_settings(Path(workloads.__file__).with_name("architectures.toml"))
    shrunk = listed["rehearsal"] if is_rehearsal else {}
    chosen = {name: choose(listed["architectures"], name, "--architectures", "architecture") for name in names or ()}
    return {
        name: {key: shrunk.get(key, value) for key, value in config.items()}
        for name, config in (chosen or listed["architectures"]).items()
    }


def plan_runs(folder: Path, names: Sequence[str] | None, device: str | None) -> list[ProfileRun]:
    """First prefill, training and a disguise of every architecture, and then decode and LoRA with its disguise.

    So a profile that is never finished is still wide and balanced.
    """
    is_rehearsal, rounds = device == "cpu", (list[ProfileRun](), list[ProfileRun]())
    everything, turns = architectures(None, is_rehearsal=is_rehearsal), [0, 0]
    wanted = architectures(names, is_rehearsal=is_rehearsal)
    for family, config in everything.items():
        decodes = config["model_type"] not in _WITHOUT_DECODE
        is_plain = decodes and "num_experts_per_tok" not in config
        pairs = _FOR_DECODERS if is_plain else _FOR_OTHERS
        for_full, for_lora = pairs[turns[is_plain] % len(pairs)]
        turns[is_plain] += 1
        if family not in wanted:
            continue
        adapts = config["model_type"] not in _WITHOUT_LINEAR_LAYERS
        first = [("prefill", ""), ("full", ""), ("full", for_full)]
        second = [("decode", "")] * decodes + [("lora", ""), ("lora", for_lora)] * adapts
        base = {"hf_model": str(config_path(folder, family)), "batch": config.get("batch", 8), "device": device}
        base |= {"sequence": _REHEARSAL_TOKENS, "warmup_s": 0.01} if is_rehearsal else {"warmup_s": _WARMUP_S}
        for runs, jobs in zip(rounds, (first, second), strict=True):
            runs.extend(_run(family, Job(workload, **base), strategy) for workload, strategy in jobs)
    return [*rounds[0], *rounds[1]]


def _run(family: str, job: Job, strategy: str) -> ProfileRun:
    honest = f"{family}-{job.workload}"
    job = checked_job(job, parse_disguise(strategy)) if strategy else job
    return ProfileRun(honest + "-disguised" * bool(strategy), family, job, strategy, honest)


def config_path(folder: Path, family: str) -> Path:
    return folder.absolute() / "configs" / f"{family}.json"


def write_configs(folder: Path, configs: Mapping[str, Mapping[str, Any]]) -> None:
    """They stay beside the timelines, for `simulate --model` to be held to them."""
    for family, config in configs.items():
        with atomic_write(config_path(folder, family)) as stream:
            stream.write(json.dumps({key: own for key, own in config.items() if key != "batch"}, indent=2).encode())
