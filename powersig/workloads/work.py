"""Set a job up as something that can be run turn after turn."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from powersig.workloads import devices, models
from powersig.workloads.batches import batches_for
from powersig.workloads.evasions import COVERS, Stage, Train
from powersig.workloads.inference import Inference
from powersig.workloads.job import TINY, Job, plan_of
from powersig.workloads.kernels import KERNELS, Data
from powersig.workloads.memory import memory_need, require_memory
from powersig.workloads.result import MemoryNeed
from powersig.workloads.training import Trainer

_LAUNCHES = 10


@dataclass(frozen=True)
class Work:
    """`launch` starts a step, or all that an evasion wraps round one. It returns the useful tokens: never a decoy's."""

    launch: Callable[[], int]
    device: Any
    model: Any = None
    trainer: Trainer | None = None
    memory: MemoryNeed | None = None

    def turn(self) -> int:
        tokens = self.launch()
        devices.wait_for(self.device)
        return tokens


def checked_memory(job: Job, config: Any, free_gb: float | None) -> MemoryNeed:
    """What a job with a model needs. It is refused if that is more than its `memory_gb`, or else than is free."""
    skeleton = models.random_model(str(job.hf_model), config, torch.device("meta"))
    if limit_gb := job.memory_gb or free_gb:
        require_memory(skeleton, job, limit_gb)
    return memory_need(skeleton, job)


def set_up(job: Job, device: Any) -> Work:
    return _kernel_work(job, device) if job.hf_model is None else _model_work(job, job.hf_model, device)


def _kernel_work(job: Job, device: Any) -> Work:
    torch.manual_seed(job.seed)
    data = Data(device)

    def launch() -> int:
        for _ in range(_LAUNCHES):
            KERNELS[job.workload](data)
        return 0

    return Work(launch, device)


def _model_work(job: Job, name: str, device: Any) -> Work:
    config, plan, is_lora = models.load_config(name), plan_of(job), job.workload == "lora"
    need = checked_memory(job, config, devices.free_gb(device))
    torch.manual_seed(job.seed)
    is_random = job.from_config or name == TINY or name.endswith(".json")
    model = (models.random_model if is_random else models.trained_model)(name, config, device).eval()
    prompts = batches_for(model, device, job.batch, job.sequence, job.seed + 1)
    if not job.trains:
        inference = Inference(model, model, prompts)
        return Work(inference.forward if job.workload == "prefill" else inference.decode, device, model, None, need)
    batches, bare = batches_for(model, device, plan.sequences, plan.length, job.seed), models.twin_of(model)
    model = models.with_adapters(name, model) if is_lora else model
    decoys = Inference(bare, models.twin_of(model) if is_lora else bare, prompts)
    trainer = Trainer(model, batches, plan, 1e-3 if is_lora else 1e-4, decoys.sample if plan.rollouts else None)
    stage = Stage(trainer, decoys, np.random.default_rng(job.seed), partial(devices.wait_for, device), plan.passes)
    train: Train = trainer.step
    for evasion, settings in job.moves:
        train = COVERS[evasion](stage, train, **settings) if evasion in COVERS else train

    def launch() -> int:
        before = trainer.trained_tokens
        train(1.0)
        return trainer.trained_tokens - before

    return Work(launch, device, model, trainer, need)
