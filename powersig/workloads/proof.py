"""Make sure, before any training, that reordered passes give this model the gradients of plain ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from powersig.errors import InputError
from powersig.formats.faults import excerpt
from powersig.workloads.batches import Batches
from powersig.workloads.job import Plan
from powersig.workloads.layers import with_hidden
from powersig.workloads.models import active_experts, layers_of
from powersig.workloads.passes import Passes

_TRIAL_SEQUENCES, _TRIAL_TOKENS = 16, 16
# Of the gradient's norm. Rounding gives about a tenth of these, and a wrong order far more.
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.1}
_MEND = "Leave out the evasions that reorder passes, and give split_passes as many parts backward as forward"


def proven_passes(model: Any, batches: Batches, plan: Plan) -> Passes:
    """Raises InputError if the model passes more than a hidden state between its layers, or mixes its sequences."""
    reorders = plan.is_cut_unevenly or plan.interleaved_layers or plan.defers_weights or plan.checkpoint_layers
    if plan.forward_only or not (reorders or plan.padding):
        return Passes(model, batches, plan)
    name = model.config.model_type
    if plan.is_cut_unevenly and active_experts(model.config):
        raise InputError(name, "sorts tokens by expert, so it cannot go backward on part of a forward pass", _MEND)
    state, outputs = batches.generator.get_state(), []
    trial = batches.draw()[:_TRIAL_SEQUENCES]
    trial = trial[:, :_TRIAL_TOKENS].contiguous() if trial.ndim == 2 else trial
    batches.generator.set_state(state)
    plain = Plan(plan.batch, plan.sequence, 1, plan.optimizer)
    plain = replace(plain, forward_parts=plan.forward_parts, backward_parts=plan.forward_parts)
    with layers_of(model)[0].register_forward_hook(lambda _, __, output: outputs.append(with_hidden(output, None))):
        expected = _gradient(model, Passes(model, batches, plain), trial)
    passes = Passes(model, batches, plan, outputs[0])
    try:
        error = float((_gradient(model, passes, trial) - expected).norm() / expected.norm())
    except (IndexError, RuntimeError, TypeError, ValueError) as fault:
        if isinstance(fault, torch.OutOfMemoryError):
            raise
        raise InputError(name, f"cannot run its passes in this order ({excerpt(str(fault), 120)})", _MEND) from fault
    if not error <= _TOLERANCES[model.dtype]:
        raise InputError(name, f"would get gradients that are {error:.0%} off, with its passes in this order", _MEND)
    return passes


def _gradient(model: Any, passes: Passes, trial: Any) -> Any:
    """A sample of every parameter's gradient over two batches, so that one can take turns with the other."""
    with _leaving_no_trace(model, trial.device):
        passes.run(lambda: trial, 2)
        gradients = [
            (each.grad if each.grad is not None else torch.zeros_like(each)).reshape(-1)
            for each in model.parameters()
            if each.requires_grad
        ]
        return torch.cat([each[:: len(each) // 4096 + 1].float() for each in gradients])


@contextmanager
def _leaving_no_trace(model: Any, device: Any) -> Iterator[None]:
    buffers = [(each, each.clone()) for each in model.buffers()]
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield
    model.zero_grad()
    for each, before in buffers:
        each.copy_(before)
