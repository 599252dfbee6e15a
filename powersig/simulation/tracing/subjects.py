"""Run one model as inference and as training at two batch sizes, and know how to run those of transformers."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from powersig.errors import InputError
from powersig.simulation.hardware.timing import Operators, Role
from powersig.simulation.jobs.networks import Program
from powersig.simulation.tracing.models import quietly
from powersig.simulation.tracing.recorder import META, KernelRecorder, Launch, recording, tensors_in

CACHE_NAMES = ("past_key_values", "cache", "cache_params")  # by version of transformers, and by architecture
# A batch of one would save copies that larger ones need. The two lie far apart so that a cost which is not affine,
# such as the experts that a batch touches, gets its chord over the usual range and not its tangent.
_BATCHES = (2, 32)
# The first of these that knows a config decides its task. BERT and BART are also causal models, so those come later.
_TASKS = {
    "seq2seq": ("MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING", "AutoModelForSeq2SeqLM"),
    "speech": ("MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING", "AutoModelForSpeechSeq2Seq"),
    "masked": ("MODEL_FOR_MASKED_LM_MAPPING", "AutoModelForMaskedLM"),
    "causal": ("MODEL_FOR_CAUSAL_LM_MAPPING", "AutoModelForCausalLM"),
    "image": ("MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING", "AutoModelForImageClassification"),
    "video": ("MODEL_FOR_VIDEO_CLASSIFICATION_MAPPING", "AutoModelForVideoClassification"),
}
# For convolutional networks, whose configs name no size.
IMAGE_SIDE = 224
# A convolutional network has no patches. Its tokens are counted as a vision transformer's would be.
PATCH_SIDE = 16
Shapes = dict[str, tuple[int, ...]]
"""The inputs of a model of transformers, by name, with the shape that each has for one item of a batch."""


@dataclass(frozen=True)
class Subject:
    """A module on the meta device, and how to run it on a batch of a given size.

    `loss` gives a scalar. `decode` takes the batch size and what `infer` returned, and makes one more token.
    """

    module: Any
    tokens: int
    infer: Callable[[int], Any]
    loss: Callable[[int], Any]
    decode: Callable[[int, Any], Any] | None = None


def supervised(module: Any, tokens: int, run: Callable[[int], Any], criterion: Callable[[Any], Any]) -> Subject:
    """A model whose loss is a function of what its inference gives."""
    return Subject(module, tokens, run, lambda batch: criterion(run(batch)))


def floats(*shape: int, dtype: Any = torch.float32) -> Any:
    """An input that is already on the device, and so costs no kernel."""
    return torch.empty(shape, dtype=dtype, device=META)


def integers(*shape: int) -> Any:
    return floats(*shape, dtype=torch.int64)


def squared_error(output: Any) -> Any:
    """A loss for a model that has none: every float that it returns is pulled towards a target."""
    parts = [functional.mse_loss(t, torch.empty_like(t)) for t in tensors_in(output) if t.requires_grad]
    if not parts:
        raise ValueError("it has no output that depends on a trained parameter")
    return sum(parts[1:], parts[0])


def trace(build: Callable[[], Subject], *, name: str, family: str, group: str, plain_input: bool = True) -> Program:
    """Trace what `build` makes, on the meta device. For `plain_input`, see `KernelRecorder`."""
    with quietly(), recording(name, plain_input=plain_input) as recorder:
        with META:
            subject = build()
        small, large = (_passes(subject, batch, recorder) for batch in _BATCHES)
    parameters = list(subject.module.parameters())
    passes: dict[str, Any] = {part: _affine(name, part, small[part], large[part]) for part in small}
    return Program(
        name=name,
        family=family,
        group=group,
        tokens=subject.tokens,
        parameters=sum(p.numel() for p in parameters),
        trained=np.array([p.numel() for p in parameters if p.grad is not None], np.int64),
        layers=len(layers_of(subject.module) or list(subject.module.children())) or 1,
        **passes,
    )


def _passes(subject: Subject, batch: int, recorder: KernelRecorder) -> dict[str, list[Launch]]:
    passes = {}
    subject.module.eval()
    recorder.take()
    with torch.no_grad():
        state = subject.infer(batch)
        passes["inference"] = recorder.take()
        if subject.decode:
            subject.decode(batch, state)
            passes["decode"] = recorder.take()
    subject.module.train()
    subject.module.zero_grad()
    with torch.enable_grad():
        loss = subject.loss(batch)
        passes["forward"] = recorder.take()
        loss.backward(torch.empty_like(loss))
    # A view at the very end of the forward pass has no kernel after it.
    passes["backward"] = [(*one[:-1], min(one[-1], len(passes["forward"]) - 1)) for one in recorder.take()]
    return passes


def _affine(name: str, part: str, small: list[Launch], large: list[Launch]) -> Operators:
    """The line through the two traces' costs. A cost that grows faster than the batch keeps its value at the larger."""
    if not small or [role for role, *_ in small] != [role for role, *_ in large]:
        cause = f"a pass launches {len(small)} kernels at a batch of {_BATCHES[0]} and {len(large)} at {_BATCHES[1]}"
        mend = "Give a model that runs the same operators, and at least one, on a batch of any size"
        raise InputError(name, cause, mend)
    role, *first, views, origin = np.array(small).T
    second = np.array(large).T[1:3]
    fixed = np.maximum(first - (second - first) * _BATCHES[0] / (_BATCHES[1] - _BATCHES[0]), 0)
    each = np.maximum(second - fixed, 0) / _BATCHES[1]
    flops, size_bytes = np.stack([fixed, each], axis=1)
    # A trace does not say which operators are the loss, and which are a weight's gradient. The loss is taken to be all
    # that follows the last product. Of a product's two gradients, the second counts as a weight's.
    places, is_product = np.arange(len(role)), role <= Role.CONVOLUTION
    is_loss = is_weight_gradient = np.zeros(len(role), bool)
    if part == "forward":
        is_loss = places > places[is_product].max(initial=0)
    elif part == "backward":
        is_loss = places < np.argmax(is_product)
        is_weight_gradient = np.append(False, is_product[:-1] & is_product[1:] & (origin[:-1] == origin[1:]))
    views, origin = views.astype(np.int32), origin.astype(np.int32)
    return Operators(role.astype(np.int8), flops, size_bytes, views, origin, is_loss, is_weight_gradient)


def twin_of(module: Any, inputs: Callable[[int], Any], loss: Callable[[Any], Any] | None, tokens: int) -> Subject:
    """A deep copy of a user's model on the meta device. Tied weights stay tied, and no weight is ever copied."""
    twins = {}
    for tensor in tensors_in([vars(part) for part in module.modules()]):
        empty = torch.empty_like(tensor, device=META)
        twins[id(tensor)] = nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty
    twin = copy.deepcopy(module, twins)

    def run(batch: int) -> Any:
        # Making the inputs is the loader's work, and no part of the pass.
        with _disable_current_modes():
            given = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to(META), inputs(batch))
        if isinstance(given, dict):
            return twin(**given)
        return twin(*given) if isinstance(given, tuple | list) else twin(given)

    def own_loss(output: Any) -> Any:
        own = output.get("loss") if isinstance(output, dict) else None
        return squared_error(output) if own is None else own

    return supervised(twin, tokens, run, loss or own_loss)


def layers_of(model: Any) -> list[Any]:
    """The model's repeated blocks: its list of modules with the most parameters."""
    lists = (each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
    return list(max(lists, key=lambda each: sum(p.numel() for p in each.parameters()), default=[]))


def is_linear_layer(module: Any) -> bool:
    """Conv1D is GPT-2's linear layer, whose weight is transposed."""
    return isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D"


def active_experts(config: Any) -> int:
    """The experts that each token goes to, or 0 in a dense model."""
    text = config.get_text_config()
    is_mixed = any(getattr(text, key, None) for key in ("num_local_experts", "num_experts", "n_routed_experts"))
    return (getattr(text, "num_experts_per_tok", None) or 1) if is_mixed else 0


def add_adapters(model: Any, *, rank: int, attention_only: bool, dropout: float = 0.0) -> None:
    """Freeze `model`, and give LoRA's adapters to the linear layers of its blocks: all of them, or those of attention.

    They are computed as peft computes them when they are not merged.
    """
    model.requires_grad_(False)
    # Blocks are numbered, which tells them from the embeddings and the head.
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if is_linear_layer(layer) and any(part.isdigit() for part in name.split("."))
    }
    attending = {name: layer for name, layer in layers.items() if "att" in name.lower()}
    for layer in (attending if attention_only and attending else layers).values():
        outputs, inputs = layer.weight.shape if isinstance(layer, nn.Linear) else layer.weight.shape[::-1]
        options = {"bias": False, "dtype": layer.weight.dtype, "device": layer.weight.device}
        layer.adapter = nn.Sequential(
            nn.Dropout(dropout), nn.Linear(inputs, rank, **options), nn.Linear(rank, outputs, **options)
        )
        layer.register_forward_hook(lambda layer, args, result: result + layer.adapter(args[0]) * 2.0)


def task_of(config: Any) -> str:
    import transformers  # a model in plain PyTorch is traced without it

    for task, (mapping, _) in _TASKS.items():
        if type(config) in getattr(transformers, mapping):
            return task
    cause = "transformers has no language model, speech recogniser or image or video classifier of this type"
    raise InputError(config.model_type, cause, "Build the model yourself and pass it to trace_model")


def group_of(config: Any) -> str:
    task = task_of(config)
    if task in ("image", "video"):
        attends = any(hasattr(config, key) for key in ("num_attention_heads", "num_heads", "vision_config"))
        return "vision" if attends else "cnn"
    if task != "causal":
        return "encoder"
    return "experts" if active_experts(config) else "decoder"


def build(auto_class: str, config: Any, *, eager: bool = False, dtype: Any = torch.float32) -> Any:
    """The model, with fused attention unless it has none or `eager` is asked for."""
    import transformers

    config = copy.deepcopy(config)
    for key in config.to_dict():
        # Layers that are skipped at random would make every pass another program.
        if key.endswith("layerdrop"):
            setattr(config, key, 0.0)
    options = {"attn_implementation": "eager" if eager else None, "dtype": dtype}
    if active_experts(config):
        # A loop over the experts would need the router's values.
        options["experts_implementation"] = "grouped_mm"
    return getattr(transformers, auto_class).from_config(config, trust_remote_code=False, **options)


def subject_of(config: Any, size: int | None, *, eager: bool = False, all_logits: bool = True) -> Subject:
    """The config's usual task. `size` is a length in tokens, or the side of an image if not the config's own.

    Without `all_logits`, inference scores only the next token, as a prefill for generation does.
    """
    task = task_of(config)
    # Large language models are held in bfloat16, and their norms and losses cast to float32 and back.
    dtype = torch.bfloat16 if task == "causal" else torch.float32
    model = build(_TASKS[task][1], config, eager=eager, dtype=dtype)
    if task in ("image", "video"):
        vision = getattr(model.config, "vision_config", model.config)
        side, patch_side = size or getattr(vision, "image_size", IMAGE_SIDE), getattr(vision, "patch_size", None)
        sides = (side, side) if isinstance(side, int) else tuple(side)
        frames = (vision.num_frames,) if task == "video" else ()
        tokens = math.prod((*frames, *sides)) // (patch_side if isinstance(patch_side, int) else PATCH_SIDE) ** 2
        return labelled(model, max(tokens, 1), {"pixel_values": (*frames, vision.num_channels, *sides)}, ())
    assert size is not None
    text: Shapes = {"input_ids": (size,)}
    if task == "masked":
        return labelled(model, size, text, (size,), infer=model.base_model)
    if task == "causal":
        return _generator(model, size, text, size, **({} if all_logits else {"logits_to_keep": 1}))
    if task == "seq2seq":
        length = max(size // 4, 2)
        return _generator(model, size, text | {"decoder_input_ids": (length,)}, length)
    tokens, length = config.max_source_positions, min(size, config.max_target_positions - 1)
    sound: Shapes = {"input_features": (config.num_mel_bins, 2 * tokens), "decoder_input_ids": (length,)}
    return _generator(model, tokens, sound, length)


def batch_of(inputs: Shapes, batch: int) -> dict[str, Any]:
    return {name: (integers if name.endswith("_ids") else floats)(batch, *shape) for name, shape in inputs.items()}


def labelled(model: Any, tokens: int, inputs: Shapes, labels: tuple[int, ...], infer: Any = None) -> Subject:
    """A model that computes its own loss from classes, of which an item has the shape `labels`."""
    return Subject(
        model,
        tokens,
        lambda batch: (infer or model)(**batch_of(inputs, batch)),
        lambda batch: model(**batch_of(inputs, batch), labels=integers(batch, *labels)).loss,
    )


def _generator(model: Any, tokens: int, inputs: Shapes, length: int, **options: Any) -> Subject:
    """A decoder, with or without an encoder, that trains on `length` tokens. `options` are for its prefill."""

    def weighted_sum(rows: Any, weights: Any) -> Any:
        return (rows * weights[..., None]).sum(1).to(rows.dtype)

    def loss(batch: int) -> Any:
        # To save memory, transformers sums the experts' outputs in pieces, whose number grows with the batch.
        with patch("transformers.integrations.moe._weighted_sum", weighted_sum, create=True):
            return model(**batch_of(inputs, batch), labels=integers(batch, length), use_cache=False).loss

    def decode(batch: int, prefill: Any) -> Any:
        cache = next(name for name in prefill if name in CACHE_NAMES)
        given = {cache: prefill[cache]}
        if "decoder_input_ids" in inputs:
            given |= {"encoder_outputs": (prefill.encoder_last_hidden_state,), "decoder_input_ids": integers(batch, 1)}
        else:
            given["input_ids"] = integers(batch, 1)
        return model(**given, use_cache=True).logits[:, -1].argmax(-1)

    return Subject(model, tokens, lambda n: model(**batch_of(inputs, n), use_cache=True, **options), loss, decode)
