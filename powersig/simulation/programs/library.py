"""How to build and run a model of the transformers library, given its config."""

import copy
import math
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
import transformers

from powersig.errors import InputError
from powersig.simulation.programs.tracer import Subject, floats, integers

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
_IMAGE_SIDE = 224
# A convolutional network has no patches. Its tokens are counted as a vision transformer's would be.
PATCH_SIDE = 16


def task_of(config: Any) -> str:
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
    return "experts" if _has_experts(config) else "decoder"


def _has_experts(config: Any) -> bool:
    text = config.get_text_config()
    return any(getattr(text, key, None) for key in ("num_local_experts", "num_experts", "n_routed_experts"))


def build(auto_class: str, config: Any, *, eager: bool = False, dtype: Any = torch.float32) -> Any:
    """The model, with fused attention unless it has none or `eager` is asked for."""
    config = copy.deepcopy(config)
    for key in config.to_dict():
        # Layers that are skipped at random would make every pass another program.
        if key.endswith("layerdrop"):
            setattr(config, key, 0.0)
    options = {"attn_implementation": "eager" if eager else None, "dtype": dtype}
    if _has_experts(config):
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
    size = side or getattr(config, "image_size", _IMAGE_SIDE)
    sides = (size, size) if isinstance(size, int) else tuple(size)
    frames = (config.num_frames,) if video else ()
    patch = getattr(config, "patch_size", None)
    tokens = math.prod((*frames, *sides)) // (patch if isinstance(patch, int) else PATCH_SIDE) ** 2
    shape = (*frames, config.num_channels, *sides)
    return labelled(model, max(tokens, 1), lambda batch: {"pixel_values": floats(batch, *shape)}, ())


def _cache(output: Any) -> dict[str, Any]:
    """The arguments that continue from an output. The cache's name differs between models and between releases."""
    name = next(key for key in output if key in ("cache", "past_key_values", "cache_params"))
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
