"""Load a causal language model or an image classifier, with no code from anywhere but the installed libraries."""

import copy
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import chain
from typing import Any
from unittest.mock import patch

import torch
import transformers

from powersig.errors import InputError
from powersig.formats.faults import excerpt
from powersig.workloads import devices
from powersig.workloads.job import TINY

LORA_RANK = 16
_TINY_SIZES = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
# transformers can turn these back into plain weights. Left quantised, they run on kernels that it fetches from the Hub.
_DEQUANTISED = ("mxfp4", "fp8")
# These fetch a kernel whatever USE_HUB_KERNELS says.
_FETCHING_TYPES = ("rwkv",)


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
        dtype = devices.dtype_for(device)
        return _auto_class(config).from_config(copy.deepcopy(config), dtype=dtype, trust_remote_code=False)


def trained_model(name: str, config: Any, device: Any) -> Any:
    for own in (config, config.get_text_config()):
        if quantised := getattr(own, "quantization_config", None):
            if (method := quantised.get("quant_method")) not in _DEQUANTISED:
                cause = f"is quantised by {excerpt(str(method))}, which needs kernels from elsewhere"
                raise InputError(name, cause, "Name its unquantised release, or give --from-config")
            own.quantization_config = quantised | {"dequantize": True}
    with _loading(name):
        dtype = devices.dtype_for(device)
        return _auto_class(config).from_pretrained(name, config=config, dtype=dtype, trust_remote_code=False).to(device)


def layers_of(model: Any) -> list[Any]:
    """The model's repeated blocks: its list of modules with the most parameters."""
    lists = (each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
    return list(max(lists, key=lambda each: sum(p.numel() for p in each.parameters()), default=[]))


def is_linear(module: Any) -> bool:
    """Conv1D is GPT-2's linear layer, whose weight is transposed."""
    return isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D"


def active_experts(config: Any) -> int:
    """The experts that each token goes to, or 0 in a dense model."""
    text = config.get_text_config()
    is_mixed = any(getattr(text, key, None) for key in ("num_local_experts", "num_experts", "n_routed_experts"))
    return (getattr(text, "num_experts_per_tok", None) or 1) if is_mixed else 0


def lora_targets(model: Any) -> dict[str, Any]:
    """As in the simulator: every linear layer of the blocks, and only those of attention where there are experts."""
    inner = {module for layer in layers_of(model) for module in layer.modules()}
    linear = {name: module for name, module in model.named_modules() if module in inner and is_linear(module)}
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
