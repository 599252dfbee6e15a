"""Put a causal language model or an image classifier on a device where it fits, running only installed code."""

import copy
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from itertools import chain
from typing import Any
from unittest.mock import patch

import torch
import transformers

from powersig.errors import InputError
from powersig.formats.files import excerpt
from powersig.simulation.jobs.transformer import LORA_RANK
from powersig.simulation.tracing.subjects import active_experts, is_linear_layer, layers_of
from powersig.workloads.job import TINY, MemoryNeed, RealJob

_TINY_SIZES = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
# transformers can turn these back into plain weights. Left quantised, they run on kernels that it fetches from the Hub.
_DEQUANTISED = ("mxfp4", "fp8")
# These fetch a kernel whatever USE_HUB_KERNELS says.
_FETCHING_TYPES = ("rwkv",)
_VALUE_BYTES, _ADAPTER_BYTES = 2, 4
# Bytes that a token leaves for each input and output of a matrix: for its backward pass, and on a tape of all results.
_KEPT_BYTES, _FROZEN_KEPT_BYTES, _TAPED_BYTES = 2.5, 1.9, 5.0
# For each logit: itself, and in float32 its log-softmax and the gradients of both.
_LOSS_BYTES = 12
_SCORE_BYTES = 6  # for each pair of tokens and head, where attention is written out


def choose_device(name: str | None) -> Any:
    """By default the GPU. Work on the CPU is of no use to a probe, so that has to be asked for."""
    try:
        device = torch.device(name or "cuda")
        torch.zeros(1, device=device)
    except (AssertionError, ImportError, RuntimeError) as error:
        cause = f"{name or 'cuda'} cannot be used ({excerpt(str(error), 120)})"
        mend = "Install NVIDIA's driver and a CUDA build of PyTorch, or pass --device cpu to rehearse"
        raise InputError("--device", cause, mend) from error
    return device


def dtype_for(device: Any) -> Any:
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def name_of(device: Any) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)


def uuid_of(device: Any) -> str | None:
    """A GPU's UUID as NVML spells it. Its index would not do: CUDA sorts GPUs by speed, and hides some on request."""
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else None


def free_gb(device: Any) -> float | None:
    """What PyTorch can still allocate on a GPU. That includes what it has reserved and does not use."""
    if device.type != "cuda":
        return None
    spare_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return float(torch.cuda.mem_get_info(device)[0] + spare_bytes) / 1e9


def wait_for(device: Any) -> None:
    """Let the device finish what it was given, so that the clock shows its time and not the host's."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


@contextmanager
def no_hub_kernels() -> Iterator[None]:
    """Some models fetch and run a kernel at their first forward pass, if the `kernels` package is installed."""
    with patch.dict(os.environ, USE_HUB_KERNELS="0"):
        yield


@contextmanager
def _loading(name: str) -> Iterator[None]:
    transformers.logging.set_verbosity_error()
    try:
        yield
    except (KeyError, OSError, ValueError) as error:
        mend = (
            "Name a causal language model or image classifier that transformers knows; --from-config needs no weights"
        )
        raise InputError(name, f"cannot be loaded ({excerpt(str(error), 200)})", mend) from error


def load_config(name: str) -> Any:
    """`name` is on the Hugging Face Hub, a folder, a config.json, or `tiny`."""
    with _loading(name):
        if name == TINY:
            return transformers.AutoConfig.for_model("llama", num_attention_heads=2, **_TINY_SIZES)
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.model_type in _FETCHING_TYPES and find_spec("kernels"):
        raise InputError(name, "would fetch a kernel from the Hub and run it", "Uninstall the `kernels` package")
    # A config may name a repository of kernels for either.
    config._attn_implementation = config._experts_implementation = None
    return config


def takes_pictures(config: Any) -> bool:
    is_text = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return not is_text and type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING


def _auto_class(config: Any) -> Any:
    return transformers.AutoModelForImageClassification if takes_pictures(config) else transformers.AutoModelForCausalLM


def random_model(name: str, config: Any, device: Any) -> Any:
    """On the meta device this takes no memory."""
    with _loading(name), device:
        dtype = dtype_for(device)
        return _auto_class(config).from_config(copy.deepcopy(config), dtype=dtype, trust_remote_code=False)


def trained_model(name: str, config: Any, device: Any) -> Any:
    for own in (config, config.get_text_config()):
        if quantised := getattr(own, "quantization_config", None):
            if (method := quantised.get("quant_method")) not in _DEQUANTISED:
                cause = f"is quantised by {excerpt(str(method))}, which needs kernels from elsewhere"
                raise InputError(name, cause, "Name its unquantised release, or give --from-config")
            own.quantization_config = quantised | {"dequantize": True}
    with _loading(name):
        dtype = dtype_for(device)
        return _auto_class(config).from_pretrained(name, config=config, dtype=dtype, trust_remote_code=False).to(device)


def lora_targets(model: Any) -> dict[str, Any]:
    """As in the simulator: every linear layer of the blocks, and only those of attention where there are experts."""
    inner = {module for layer in layers_of(model) for module in layer.modules()}
    linear = {name: module for name, module in model.named_modules() if module in inner and is_linear_layer(module)}
    return {name: each for name, each in linear.items() if "att" in name.lower() or not active_experts(model.config)}


def with_adapters(name: str, model: Any) -> Any:
    import peft

    if not (targets := lora_targets(model)):
        raise InputError(name, "has no linear layer for LoRA to adapt", "Run full or accum on it")
    task = None if takes_pictures(model.config) else "CAUSAL_LM"
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that it adapts to GPT-2's transposed weights
        return peft.get_peft_model(model, peft.LoraConfig(r=LORA_RANK, target_modules=list(targets), task_type=task))


def twin_of(model: Any) -> Any:
    """The same weights in modules of their own, set for inference once and for all.

    Decoys run on a twin. Switching a model's mode or its adapters visits every module, while the GPU would sit idle.
    """
    return copy.deepcopy(model, {id(each): each for each in chain(model.parameters(), model.buffers())}).eval()


def memory_need(skeleton: Any, job: RealJob) -> MemoryNeed:
    """From a model's shape alone: `skeleton` is the model without adapters, and may be on the meta device.

    Weights, gradients and the optimizer's state are counted exactly. Activations are an estimate, after Korthikanti et
    al., "Reducing Activation Recomputation in Large Transformer Models": they grow with the widths of each layer's
    matrices. The factors are of the tensors that Llama's code keeps in bfloat16. Those of pictures are not counted.
    """
    plan, sizes = job.plan, [each.numel() for each in skeleton.parameters()]
    adapted = list(lora_targets(skeleton).values()) if job.workload == "lora" else []
    adapters = _ADAPTER_BYTES * LORA_RANK * sum(sum(each.weight.shape) for each in adapted)
    weights, learns = _VALUE_BYTES * sum(sizes) + adapters, job.trains and not plan.forward_only
    trained = (adapters or weights) if learns else 0
    largest = min(_VALUE_BYTES * max(sizes), trained)
    state, scratch = _optimizer_bytes(job, trained, largest)
    is_summed = plan.passes * plan.forward_parts * plan.backward_parts > 1 or plan.interleaved_layers > 0
    is_brief = plan.updates_in_backward and not (is_summed or job.is_late or plan.cpu_optimizer)
    gradients = largest if is_brief else trained
    activations = 0.0 if takes_pictures(skeleton.config) else _activation_bytes(skeleton, job, adapted, learns)
    peak = weights + state + max(activations + gradients * is_summed, gradients + scratch)
    return MemoryNeed(sum(sizes), *(each / 1e9 for each in (weights, gradients, state + scratch, activations, peak)))


def _optimizer_bytes(job: RealJob, trained: int, largest: int) -> tuple[int, int]:
    """What it holds all the time, and what it adds while it runs."""
    plan = job.plan
    if plan.cpu_optimizer:
        return 0, 0
    moments = 0 if job.optimizer_used == "paged" else 2 * trained
    if plan.spreads_update:  # a second set of weights, and the last step's gradients
        return moments + 2 * trained, 0
    at_once = largest if plan.updates_in_backward else trained
    return moments, {"foreach": at_once, "fused": 0, "paged": 2 * largest}[job.optimizer_used]


def _activation_bytes(skeleton: Any, job: RealJob, adapted: list[Any], learns: bool) -> float:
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
    scores = _SCORE_BYTES * getattr(config, "num_attention_heads", 0) * job.length * len(layers) * is_eager
    tokens = job.sequences * job.length
    if not learns:
        cache = 2 * _VALUE_BYTES * width * len(layers) * (job.workload == "decode")
        logits = vocabulary * (_LOSS_BYTES - 2 if job.trains else _VALUE_BYTES)
        return float(tokens * (max((_KEPT_BYTES * widths + scores) / max(len(layers), 1), logits) + cache))
    # Each adapter keeps its input in float32.
    casts = _ADAPTER_BYTES * sum(getattr(each, "in_features", each.weight.shape[0]) for each in adapted)
    kept = (_FROZEN_KEPT_BYTES if adapted else _KEPT_BYTES) * widths + casts + scores
    if job.is_cut_unevenly:
        kept += (_TAPED_BYTES - _KEPT_BYTES) * widths * (3 if adapted else 1)
    elif count := min(job.plan.checkpoint_layers, len(layers)):
        # The loss has been freed when the first layers run again.
        inputs = _VALUE_BYTES * width * len(layers) / count
        return float(tokens * (inputs + max(kept * count / len(layers), _LOSS_BYTES * vocabulary)))
    return float(tokens * (kept + _LOSS_BYTES * vocabulary))


def checked_memory(job: RealJob, config: Any, free_gb: float | None) -> MemoryNeed:
    """What a job needs. If that is over its `memory_gb`, or else what is free, refuse it and name the least mend."""
    skeleton = random_model(str(job.hf_model), config, torch.device("meta"))
    need, free_gb = memory_need(skeleton, job), job.memory_gb or free_gb
    if not free_gb or need.peak_gb <= free_gb:
        return need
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
