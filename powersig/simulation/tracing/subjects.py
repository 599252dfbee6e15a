"""Run one model as inference and as training at two batch sizes, and know how to run those of transformers."""

import copy
import logging
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from powersig.errors import InputError
from powersig.simulation.hardware.timing import Operators, Role
from powersig.simulation.jobs.traced import Program
from powersig.simulation.kernels import Mask
from powersig.simulation.tracing.recorder import META, KernelRecorder, Launch, NeedsValuesError, recording, tensors_in
from powersig.trace import Floats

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


@contextmanager
def quietly() -> Iterator[None]:
    """Drop the libraries' advice on accuracy and speed, which a model without weights has no use for."""
    level = logging.root.manager.disable
    logging.disable(max(level, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def trace(build: Callable[[], Subject], *, name: str, family: str, group: str, plain_input: bool = True) -> Program:
    """Trace what `build` makes, on the meta device. For `plain_input`, see `KernelRecorder`."""
    try:
        with quietly(), recording(plain_input=plain_input) as recorder:
            with META:
                subject = build()
            small, large = (_passes(subject, batch, recorder) for batch in _BATCHES)
    except NeedsValuesError as error:
        raise InputError(
            name,
            f"what the model does depends on the values of a tensor ({error}), and a trace has none",
            "Give that step a fixed shape, or profile the model on a GPU and replay the timeline",
        ) from error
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
    last = len(passes["forward"]) - 1
    passes["backward"] = [one if one.origin <= last else one._replace(origin=last) for one in recorder.take()]
    return passes


def _affine(name: str, part: str, small: list[Launch], large: list[Launch]) -> Operators:
    """The line through the two traces' costs. A cost that grows faster than the batch keeps its value at the larger."""
    if not small or [one.role for one in small] != [one.role for one in large]:
        raise InputError(
            name,
            f"a pass launches {len(small)} kernels at a batch of {_BATCHES[0]} and {len(large)} at {_BATCHES[1]}",
            "Give a model that runs the same operators, and at least one, on a batch of any size",
        )
    role, *first, views, origin = np.array(small).T
    second = np.array(large).T[1:3]
    fixed = np.maximum(first - (second - first) * _BATCHES[0] / (_BATCHES[1] - _BATCHES[0]), 0)
    each = np.maximum(second - fixed, 0) / _BATCHES[1]
    flops, size_bytes = np.stack([fixed, each], axis=1)
    marks = _marks(part, role, origin)
    return Operators(role.astype(np.int8), flops, size_bytes, views.astype(np.int32), origin.astype(np.int32), *marks)


def _marks(part: str, role: Floats, origin: Floats) -> tuple[Mask, Mask]:
    """Which operators are the loss, and which are a weight's gradient. A trace does not say, so both are inferred.

    The loss is all that follows the last product. Of a product's two gradients, the second counts as a weight's.
    """
    places, is_product, none = np.arange(len(role)), role <= Role.CONVOLUTION, np.zeros(len(role), bool)
    if part == "forward":
        return places > places[is_product].max(initial=0), none
    if part == "backward":
        is_second = np.append(False, is_product[:-1] & is_product[1:] & (origin[:-1] == origin[1:]))
        return places < np.argmax(is_product), is_second
    return none, none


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
    raise InputError(
        config.model_type,
        "transformers has no language model, speech recogniser or image or video classifier of this type",
        "Build the model yourself and pass it to trace_model",
    )


def group_of(config: Any) -> str:
    task = task_of(config)
    if task in ("image", "video"):
        return (
            "vision"
            if any(hasattr(config, key) for key in ("num_attention_heads", "num_heads", "vision_config"))
            else "cnn"
        )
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
        return _classifier(model, size, video=task == "video")
    assert size is not None
    if task == "causal":
        return _causal(model, size, all_logits)
    if task == "masked":
        return labelled(
            model, size, lambda batch: {"input_ids": integers(batch, size)}, (size,), infer=model.base_model
        )
    if task == "seq2seq":
        return _translator(model, size, lambda batch: {"input_ids": integers(batch, size)}, max(size // 4, 2))
    frames = config.max_source_positions
    return _translator(
        model,
        frames,
        lambda batch: {"input_features": floats(batch, config.num_mel_bins, 2 * frames)},
        min(size, config.max_target_positions - 1),
    )


def labelled(
    model: Any, tokens: int, inputs: Callable[[int], dict[str, Any]], labels: tuple[int, ...], infer: Any = None
) -> Subject:
    """A model that computes its own loss from classes, of which an item has the shape `labels`."""
    return Subject(
        model,
        tokens,
        lambda batch: (infer or model)(**inputs(batch)),
        lambda batch: model(**inputs(batch), labels=integers(batch, *labels)).loss,
    )


def _classifier(model: Any, side: int | None, *, video: bool) -> Subject:
    config = getattr(model.config, "vision_config", model.config)
    size = side or getattr(config, "image_size", IMAGE_SIDE)
    sides = (size, size) if isinstance(size, int) else tuple(size)
    frames = (config.num_frames,) if video else ()
    patch = getattr(config, "patch_size", None)
    tokens = math.prod((*frames, *sides)) // (patch if isinstance(patch, int) else PATCH_SIDE) ** 2
    shape = (*frames, config.num_channels, *sides)
    return labelled(model, max(tokens, 1), lambda batch: {"pixel_values": floats(batch, *shape)}, ())


def _cache(output: Any) -> dict[str, Any]:
    """The arguments that continue from an output."""
    name = next(key for key in output if key in CACHE_NAMES)
    return {name: output[name], "use_cache": True}


def _weighted_sum(rows: Any, weights: Any) -> Any:
    return (rows * weights[..., None]).sum(1).to(rows.dtype)


def _causal(model: Any, length: int, all_logits: bool) -> Subject:
    options = {} if all_logits else {"logits_to_keep": 1}

    def loss(batch: int) -> Any:
        # To save memory, transformers sums the experts' outputs in pieces, whose number grows with the batch.
        with patch("transformers.integrations.moe._weighted_sum", _weighted_sum, create=True):
            return model(input_ids=integers(batch, length), labels=integers(batch, length), use_cache=False).loss

    def decode(batch: int, prefill: Any) -> Any:
        step = model(input_ids=integers(batch, 1), **_cache(prefill))
        return step.logits[:, -1].argmax(-1)

    return Subject(
        model,
        length,
        lambda batch: model(input_ids=integers(batch, length), use_cache=True, **options),
        loss,
        decode,
    )


def _translator(model: Any, tokens: int, source: Callable[[int], dict[str, Any]], length: int) -> Subject:
    def run(batch: int, **options: Any) -> Any:
        return model(**source(batch), decoder_input_ids=integers(batch, length), **options)

    def decode(batch: int, prefill: Any) -> Any:
        step = model(
            encoder_outputs=(prefill.encoder_last_hidden_state,),
            decoder_input_ids=integers(batch, 1),
            **_cache(prefill),
        )
        return step.logits[:, -1].argmax(-1)

    return Subject(
        model,
        tokens,
        lambda batch: run(batch, use_cache=True),
        lambda batch: run(batch, labels=integers(batch, length), use_cache=False).loss,
        decode,
    )
