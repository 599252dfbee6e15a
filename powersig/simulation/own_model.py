"""Turn whatever a user gives as their own model into a traced program. Only this needs the torch extra."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from powersig.errors import InputError
from powersig.plugins import is_reference, load_reference
from powersig.simulation.programs.models import require_torch, trace_config, trace_model
from powersig.simulation.programs.program import Program
from powersig.simulation.specs import Gpu

DEFAULT_BATCH = 8
_FORMS = "Give a config of transformers or its path, or a pair of a torch.nn.Module and example inputs"


@dataclass(frozen=True)
class OwnModel:
    """`batch` is that of the example inputs, where there are some."""

    program: Program
    batch: int = DEFAULT_BATCH


def trace_own(model: object, *, sequence: int | None, lora: bool) -> OwnModel:
    """Trace a config or its path, a tuple of a module, its inputs and perhaps a loss, or `file.py:name` for either."""
    if isinstance(model, str) and is_reference(model) and not os.path.lexists(model):
        require_torch()
        model = load_reference(model)
    if isinstance(model, str | os.PathLike) and os.fspath(model).endswith(".py"):
        raise InputError(model, "is code, and no config", f"Name the model in it, as {os.fspath(model)}:model")
    if isinstance(model, str | os.PathLike) or hasattr(model, "model_type"):
        return OwnModel(trace_config(model, sequence=sequence or 512, lora=lora))
    if not isinstance(model, Program) and not (isinstance(model, tuple) and len(model) in (2, 3)):
        raise InputError("--model", f"a {type(model).__name__} alone cannot be traced", _FORMS)
    if sequence is not None:
        raise InputError("--sequence", "does not apply to a model that has inputs of its own", "Leave it out")
    own = OwnModel(model) if isinstance(model, Program) else _trace_module(*model)
    if lora and own.program.trained.sum() >= own.program.parameters:
        mend = "Add adapters and freeze the rest, as peft does, or simulate full"
        raise InputError(own.program.name, "has no frozen parameter, so its training is not LoRA", mend)
    return own


def _trace_module(module: Any, inputs: Any, loss: Callable[[Any], Any] | None = None) -> OwnModel:
    name = type(module).__name__
    if callable(inputs):
        return OwnModel(trace_model(module, inputs, name=name, loss=loss))
    require_torch()
    import torch
    from torch.utils._pytree import tree_leaves, tree_map_only

    batches = {leaf.shape[0] for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor) and leaf.ndim}
    if len(batches) != 1 or 0 in batches:
        mend = "Give tensors whose first dimension is the batch, or a function from a batch size to the inputs"
        raise InputError(name, "the example inputs show no one batch size", mend)

    def resized(batch: int) -> Any:
        def resize(tensor: Any) -> Any:
            return tensor.new_empty((batch, *tensor.shape[1:]), device="meta") if tensor.ndim else tensor

        return tree_map_only(torch.Tensor, resize, inputs)

    return OwnModel(trace_model(module, resized, name=name, loss=loss), batches.pop())


def require_memory(program: Program, workload: str, gpu: Gpu, *, trains: bool) -> None:
    """Weights take 2 bytes each, and a trained one at least 4 more for its gradient and an 8-bit optimizer."""
    needed_gb = (2 * program.parameters + 4 * trains * int(program.trained.sum())) / 1e9
    if needed_gb > gpu.memory_gb:
        cause = f"needs at least {needed_gb:,.0f} GB for {workload}, and the GPU has {gpu.memory_gb:g} GB"
        raise InputError(program.name, cause, "Choose a smaller model or a larger GPU")
