"""Put a causal language model or an image classifier on a device where it fits, running only installed code.

Its inputs are made up. Forward passes and token decode on them are workloads of their own, and are decoys.
"""

import copy
import inspect
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from itertools import chain, product
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers

from powersig.errors import InputError
from powersig.formats.files import excerpt
from powersig.simulation.jobs.networks import LORA_RANK
from powersig.simulation.jobs.steps import ANSWER_TOKENS
from powersig.simulation.tracing.subjects import CACHE_NAMES, IMAGE_SIDE, active_experts, is_linear_layer, layers_of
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


def no_hub_kernels() -> Any:
    """Some models fetch and run a kernel at their first forward pass, if the `kernels` package is installed."""
    return patch.dict(os.environ, USE_HUB_KERNELS="0")


@contextmanager
def _loading(name: str) -> Iterator[None]:
    transformers.logging.set_verbosity_error()
    try:
        yield
    except (KeyError, OSError, ValueError) as error:
        mend = "Name a causal language model or image classifier of transformers; --from-config needs no weights"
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


def load_network(name: str, config: Any, device: Any, *, is_random: bool) -> Any:
    """A random one on the meta device takes no memory."""
    auto = transformers.AutoModelForImageClassification if takes_pictures(config) else transformers.AutoModelForCausalLM
    if is_random:
        with _loading(name), device:
            return auto.from_config(copy.deepcopy(config), dtype=dtype_for(device), trust_remote_code=False)
    for own in (config, config.get_text_config()):
        if quantised := getattr(own, "quantization_config", None):
            if (method := quantised.get("quant_method")) not in _DEQUANTISED:
                cause = f"is quantised by {excerpt(str(method))}, which needs kernels from elsewhere"
                raise InputError(name, cause, "Name its unquantised release, or give --from-config")
            own.quantization_config = quantised | {"dequantize": True}
    with _loading(name):
        return auto.from_pretrained(name, config=config, dtype=dtype_for(device), trust_remote_code=False).to(device)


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


def checked_memory(job: RealJob, config: Any, device: Any) -> MemoryNeed:
    """What a job needs. If that is over its `memory_gb`, or else what is free, refuse it and name the least mend."""
    skeleton = load_network(str(job.hf_model), config, torch.device("meta"), is_random=True)
    need, room_gb = memory_need(skeleton, job), job.memory_gb or free_gb(device)
    if not room_gb or need.peak_gb <= room_gb:
        return need
    cause = (
        f"needs about {need.peak_gb:.3g} GB for {job.workload}, and the GPU has {room_gb:.3g} GB free (weights "
        f"{need.weights_gb:.3g}, gradients {need.gradients_gb:.3g}, optimizer {need.optimizer_gb:.3g}, activations "
        f"{need.activations_gb:.3g})"
    )
    mend = "Take a smaller model, batch or sequence"
    for kind, again in product((job.optimizer, "fused", "paged"), (job.checkpoint, True)):
        if (peak_gb := memory_need(skeleton, replace(job, optimizer=kind, checkpoint=again)).peak_gb) <= room_gb:
            options = f" --optimizer {kind}" * (kind != job.optimizer) + " --checkpoint" * (again > job.checkpoint)
            mend = f"With{options} it needs {peak_gb:.3g} GB"
            break
    raise InputError(job.hf_model or job.workload, cause, f"{mend}; --memory-gb overrules this estimate")


class Batches:
    """Tensors of sequences or pictures, from a generator of their own, so that nothing else random changes them.

    Tokens follow Zipf's law, as text does. That is enough for the loss to fall and experts to vary. Pictures are noise,
    whose class follows from its first pixel.
    """

    def __init__(self, model: Any, batch: int, sequence: int, seed: int) -> None:
        self._config, self._dtype, self.batch, self._sequence = model.config, model.dtype, batch, sequence
        self.generator, self.is_text = torch.Generator(model.device).manual_seed(seed), not takes_pictures(model.config)
        self.longest = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1 << 30
        if self.is_text:
            self._weights = 1 / torch.arange(1, model.get_input_embeddings().num_embeddings + 1, device=model.device)
            if sequence > self.longest:
                raise InputError("--sequence", f"{sequence} is more than the model takes", f"Give up to {self.longest}")

    def draw(self, scale: float = 1.0) -> Any:
        """The next batch, of `scale` times the usual size."""
        if self.is_text:
            count = self.batch * min(max(round(self._sequence * scale), 2), self.longest)
            return torch.multinomial(self._weights, count, True, generator=self.generator).view(self.batch, -1)
        side = getattr(self._config, "image_size", IMAGE_SIDE)
        shape = (max(round(self.batch * scale), 1), self._config.num_channels, *np.broadcast_to(side, 2))
        return torch.rand(shape, generator=self.generator, device=self.generator.device, dtype=self._dtype)

    def inputs(self, batch: Any) -> dict[str, Any]:
        """The model's arguments, without labels."""
        return {"input_ids": batch, "use_cache": False} if self.is_text else {"pixel_values": batch}

    def labels(self, batch: Any) -> Any:
        classes = self._config.num_labels
        return batch if self.is_text else (batch[:, 0, 0, 0].float() * classes).long().clamp(max=classes - 1)

    def loss(self, logits: Any, batch: Any) -> Any:
        """What the model itself makes of its logits when it is given the labels."""
        if not self.is_text:
            return torch.nn.functional.cross_entropy(logits, self.labels(batch))
        following = torch.nn.functional.pad(batch[:, 1:], (0, 1), value=-100)
        return torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), following.flatten())

    def count(self, batch: Any) -> int:
        """Its tokens, or its pictures."""
        return int(batch.numel()) if self.is_text else len(batch)


class Inference:
    """It only launches kernels: it waits for none, switches no mode, and draws no random number of the training's.

    `bare` and `adapted` are the model without and with LoRA's adapters, both in evaluation mode.
    """

    def __init__(self, bare: Any, adapted: Any, job: RealJob) -> None:
        self._bare, self._adapted, self._batches = bare, adapted, Batches(bare, job.batch, job.sequence, job.seed + 1)
        takes = inspect.signature(bare.forward).parameters
        self._cache_name = next((name for name in CACHE_NAMES if name in takes), CACHE_NAMES[0])
        self._cache: Any = None
        self._latest: Any = None
        self._left = 0

    def forward(self, *, adapters: bool = False) -> int:
        """One pass over whole prompts. Returns the tokens that it took in."""
        prompts = self._batches.draw()
        with torch.no_grad():
            (self._adapted if adapters else self._bare)(**self._batches.inputs(prompts))
        return self._batches.count(prompts)

    def decode(self, tokens: int = 1) -> int:
        """So many more tokens for each sequence. When the answers are complete, new prompts come in."""
        for _ in range(tokens):
            if not self._left:
                longest = self._batches.longest
                self._cache, self._latest = None, self._batches.draw()[:, : max(longest - ANSWER_TOKENS, 1)]
                self._left = min(ANSWER_TOKENS, longest - self._latest.shape[1])
            logits, self._cache = self._next(self._latest, self._cache)
            self._latest, self._left = logits.argmax(dim=-1, keepdim=True), self._left - 1
        return tokens * self._batches.batch

    def sample(self, like: Any) -> Any:
        """The model's own continuation of each sequence's first token, to the same length."""
        generator, drawn, cache = self._batches.generator, [like[:, :1]], None
        while len(drawn) < like.shape[-1]:
            logits, cache = self._next(drawn[-1], cache)
            drawn.append(torch.multinomial(logits.float().softmax(-1), 1, generator=generator))
        return torch.cat(drawn, 1)

    def _next(self, latest: Any, cache: Any) -> tuple[Any, Any]:
        if self._batches.is_text:
            with torch.no_grad():
                output = self._adapted(input_ids=latest, use_cache=True, **{self._cache_name: cache})
            if caches := [each for name in CACHE_NAMES if (each := getattr(output, name, None)) is not None]:
                return output.logits[:, -1], caches[0]
        raise InputError(self._bare.config.model_type, "generates no tokens", "Leave out decode, and cover by it")
