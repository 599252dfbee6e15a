"""Say, from a model's shape alone, how much of a GPU's memory a job needs.

Weights, gradients and the optimizer's state are counted exactly. Activations are an estimate, after Korthikanti et al.,
"Reducing Activation Recomputation in Large Transformer Models": they grow with the widths of each layer's matrices.
The factors are of the tensors that Llama's code keeps in bfloat16. Those of pictures are not counted.
"""

from dataclasses import replace
from typing import Any

from powersig.errors import InputError
from powersig.workloads.job import Job, Plan, plan_of
from powersig.workloads.models import LORA_RANK, active_experts, layers_of, lora_targets, takes_pictures
from powersig.workloads.result import MemoryNeed

_VALUE_BYTES, _ADAPTER_BYTES = 2, 4
# Bytes that a token leaves for each input and output of a matrix: for its backward pass, and on a tape of all results.
_KEPT_BYTES, _FROZEN_KEPT_BYTES, _TAPED_BYTES = 2.5, 1.9, 5.0
# For each logit: itself, and in float32 its log-softmax and the gradients of both.
_LOSS_BYTES = 12
_SCORE_BYTES = 6  # for each pair of tokens and head, where attention is written out


def memory_need(skeleton: Any, job: Job) -> MemoryNeed:
    """`skeleton` is the model without adapters, and may be on the meta device."""
    plan, sizes = plan_of(job), [each.numel() for each in skeleton.parameters()]
    adapted = list(lora_targets(skeleton).values()) if job.workload == "lora" else []
    adapters = _ADAPTER_BYTES * LORA_RANK * sum(sum(each.weight.shape) for each in adapted)
    weights, learns = _VALUE_BYTES * sum(sizes) + adapters, job.trains and not plan.forward_only
    trained = (adapters or weights) if learns else 0
    largest = min(_VALUE_BYTES * max(sizes), trained)
    state, scratch = _optimizer_bytes(plan, trained, largest)
    is_summed = plan.passes * plan.forward_parts * plan.backward_parts > 1 or plan.interleaved_layers > 0
    is_brief = plan.updates_in_backward and not (is_summed or plan.is_late or plan.updates_on_host)
    gradients = largest if is_brief else trained
    activations = 0.0 if takes_pictures(skeleton.config) else _activation_bytes(skeleton, job, plan, adapted, learns)
    peak = weights + state + max(activations + gradients * is_summed, gradients + scratch)
    return MemoryNeed(sum(sizes), *(each / 1e9 for each in (weights, gradients, state + scratch, activations, peak)))


def _optimizer_bytes(plan: Plan, trained: int, largest: int) -> tuple[int, int]:
    """What it holds all the time, and what it adds while it runs."""
    if plan.updates_on_host:
        return 0, 0
    moments = 0 if plan.optimizer == "paged" else 2 * trained
    if plan.spreads_update:  # a second set of weights, and the last step's gradients
        return moments + 2 * trained, 0
    at_once = largest if plan.updates_in_backward else trained
    return moments, {"foreach": at_once, "fused": 0, "paged": 2 * largest}[plan.optimizer]


def _activation_bytes(skeleton: Any, job: Job, plan: Plan, adapted: list[Any], learns: bool) -> float:
    config, layers = skeleton.config.get_text_config(), layers_of(skeleton)
    vocabulary, width = skeleton.get_input_embeddings().weight.shape
    # The experts of a layer are stacked in one tensor, and a token meets only some of them.
    widths = sum(
        sum(each.shape[-2:]) * (active_experts(config) if each.ndim == 3 else 1)
        for layer in layers
        for name, each in layer.named_parameters()
        if each.ndim > 1 and not name.endswith("bias")
    )
    is_eager = config._attn_implementation == "eager"
    scores = _SCORE_BYTES * getattr(config, "num_attention_heads", 0) * plan.length * len(layers) * is_eager
    tokens = plan.sequences * plan.length
    if not learns:
        cache = 2 * _VALUE_BYTES * width * len(layers) * (job.workload == "decode")
        logits = vocabulary * (_LOSS_BYTES - 2 if job.trains else _VALUE_BYTES)
        return float(tokens * (max((_KEPT_BYTES * widths + scores) / max(len(layers), 1), logits) + cache))
    # Each adapter keeps its input in float32.
    casts = _ADAPTER_BYTES * sum(getattr(each, "in_features", each.weight.shape[0]) for each in adapted)
    kept = (_FROZEN_KEPT_BYTES if adapted else _KEPT_BYTES) * widths + casts + scores
    if plan.is_cut_unevenly:
        kept += (_TAPED_BYTES - _KEPT_BYTES) * widths * (3 if adapted else 1)
    elif count := min(plan.checkpoint_layers, len(layers)):
        # The loss has been freed when the first layers run again.
        inputs = _VALUE_BYTES * width * len(layers) / count
        return float(tokens * (inputs + max(kept * count / len(layers), _LOSS_BYTES * vocabulary)))
    return float(tokens * (kept + _LOSS_BYTES * vocabulary))


def require_memory(skeleton: Any, job: Job, free_gb: float) -> None:
    """Refuse a job that will not fit, and name the least change with which it would."""
    need = memory_need(skeleton, job)
    if need.peak_gb <= free_gb:
        return
    changes = {
        f"{f'--optimizer {kind}' * (kind != job.optimizer)} {'--checkpoint' * (again > job.checkpoint)}".strip(): (
            memory_need(skeleton, replace(job, optimizer=kind, checkpoint=again)).peak_gb
        )
        for kind in dict.fromkeys((job.optimizer, "fused", "paged"))
        for again in (job.checkpoint, True)
    }
    cause = (
        f"needs about {need.peak_gb:.3g} GB for {job.workload}, and the GPU has {free_gb:.3g} GB free (weights "
        f"{need.weights_gb:.3g}, gradients {need.gradients_gb:.3g}, optimizer {need.optimizer_gb:.3g}, activations "
        f"{need.activations_gb:.3g})"
    )
    fitting = [f"{options} needs {peak_gb:.3g} GB" for options, peak_gb in changes.items() if peak_gb <= free_gb]
    mend = f"With {fitting[0].replace(' needs', ' it needs')}" if fitting else "Take a smaller model, batch or sequence"
    raise InputError(job.hf_model or job.workload, cause, f"{mend}; --memory-gb overrules this estimate")
