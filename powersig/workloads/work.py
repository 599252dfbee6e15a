"""Set a workload up as something that can be run turn after turn."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from powersig.workloads.evasions import EVASIONS, Stage, Train
from powersig.workloads.inference import Inference
from powersig.workloads.kernels import KERNELS, Data
from powersig.workloads.models import Tokens, load_language_model, wait_for
from powersig.workloads.training import Trainer

PASSES = {"full": 1, "lora": 1, "accum": 4}
INFERENCE = ("prefill", "decode")
WORKLOADS = (*INFERENCE, *PASSES, *KERNELS)
_LAUNCHES = 10


@dataclass(frozen=True)
class Work:
    """`turn` runs a step, or all that an evasion wraps round one. It returns the useful tokens: never a decoy's."""

    turn: Callable[[], int]
    device: Any
    model: Any = None
    trainer: Trainer | None = None


def kernel_work(name: str, device: Any, seed: int) -> Work:
    torch.manual_seed(seed)
    data = Data(device)

    def turn() -> int:
        for _ in range(_LAUNCHES):
            KERNELS[name](data)
        wait_for(device)
        return 0

    return Work(turn, device)


def model_work(
    workload: str,
    moves: Sequence[tuple[str, Mapping[str, float]]],
    *,
    name: str,
    from_config: bool,
    batch: int,
    sequence: int,
    device: Any,
    seed: int,
) -> Work:
    """`moves` are evasions with their settings, the innermost first."""
    torch.manual_seed(seed)
    model = load_language_model(name, from_config=from_config, lora=workload == "lora", device=device).eval()
    inference = Inference(model, Tokens(model, device, batch, sequence, seed + 1))
    if workload in INFERENCE:
        return Work(inference.forward if workload == "prefill" else inference.decode, device, model)
    learning_rate = 1e-3 if workload == "lora" else 1e-4
    trainer = Trainer(model, Tokens(model, device, batch, sequence, seed), PASSES[workload], learning_rate)
    stage = Stage(model, device, trainer, inference, np.random.default_rng(seed))
    train: Train = trainer.step
    for evasion, settings in moves:
        train = EVASIONS[evasion](stage, train, **settings)

    def turn() -> int:
        before = trainer.trained_tokens
        train(1.0)
        return trainer.trained_tokens - before

    return Work(turn, device, model, trainer)
