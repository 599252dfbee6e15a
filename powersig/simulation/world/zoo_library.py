"""The zoo's models from the transformers library, from random configs: of language, and of images, video and sound."""

from typing import Any

import numpy as np
from transformers import AutoConfig

from powersig.simulation.tracing.subjects import (
    PATCH_SIDE,
    Subject,
    build,
    floats,
    integers,
    labelled,
    squared_error,
    subject_of,
)
from powersig.simulation.world.zoo import StackSizes, draw_stack, pick, size_in

_ENCODERS = ("bert", "roberta", "deberta-v2", "modernbert")
_EXPERTS = ("mixtral", "qwen2_moe", "gpt_oss")
_EAGER_SHARE = 0.25


def _draw_language(family: str, rng: np.random.Generator) -> Subject:
    eager = rng.random() < _EAGER_SHARE
    if family in _ENCODERS:
        length = size_in(rng, 32, 4096 if family == "modernbert" else 768, step=16)
        options = _encoder(family, length, rng)
    elif family in ("t5", "whisper"):
        length = size_in(rng, 32, 1024 if family == "t5" else 256, step=16)
        options = _translator(family, rng)
    else:
        # Unfused attention stores its scores, which rules out the longest inputs.
        length = size_in(rng, 64, 2048 if eager or family in ("bloom", "gpt_oss") else 8192, step=32)
        options = _decoder(family, length, rng)
    return subject_of(AutoConfig.for_model(family, **options), length, eager=eager, all_logits=rng.random() < 0.6)


def _common(stack: StackSizes) -> dict[str, Any]:
    return {"num_hidden_layers": stack.layers, "hidden_size": stack.width, "num_attention_heads": stack.heads}


def _encoder(family: str, length: int, rng: np.random.Generator) -> dict[str, Any]:
    stack = draw_stack(rng, (256, 1536), 24)
    options = _common(stack) | {"intermediate_size": 4 * stack.width, "max_position_embeddings": length + 2}
    if family == "deberta-v2":
        options |= {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]}
    if family != "modernbert":
        options["vocab_size"] = pick(rng, 30522, 50265, 128100)
    return options


def _translator(family: str, rng: np.random.Generator) -> dict[str, Any]:
    stack = draw_stack(rng, (384, 2048 if family == "t5" else 1280), 24)
    if family == "t5":
        return {
            "d_model": stack.width,
            "d_kv": stack.width // stack.heads,
            "d_ff": pick(rng, 3, 4) * stack.width,
            "num_layers": stack.layers,
            "num_heads": stack.heads,
            "feed_forward_proj": pick(rng, "relu", "gated-gelu"),
        }
    sizes = {"layers": stack.layers, "attention_heads": stack.heads, "ffn_dim": 4 * stack.width}
    return {"d_model": stack.width} | {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sizes.items()}


def _decoder(family: str, length: int, rng: np.random.Generator) -> dict[str, Any]:
    # Half of the draws are of the sizes that fill a data-centre GPU.
    widths = (512, 4096) if family in _EXPERTS else pick(rng, (256, 2048), (2048, 6144))
    stack = draw_stack(rng, widths, 64)
    options = _common(stack) | {"vocab_size": pick(rng, 32000, 50304, 50304, 128256, 151936, 256000)}
    options |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if family == "bloom":
        return options
    options["max_position_embeddings"] = length + 1
    if family == "gpt2":
        return options
    if family == "opt":
        return options | {"ffn_dim": 4 * stack.width, "word_embed_proj_dim": stack.width}
    if family == "gpt_neox":
        return options | {"intermediate_size": 4 * stack.width}
    sharing = pick(rng, *(count for count in (1, 2, 4, 8) if stack.heads % count == 0))
    options |= {
        "intermediate_size": size_in(rng, 2.6 * stack.width, 4 * stack.width, step=64),
        "num_key_value_heads": stack.heads // sharing,
        "head_dim": stack.width // stack.heads,
        "tie_word_embeddings": stack.width <= 2048,
    }
    return options | (_experts(family, stack, rng) if family in _EXPERTS else {})


def _experts(family: str, stack: StackSizes, rng: np.random.Generator) -> dict[str, Any]:
    count, active = pick(rng, (4, 1), (8, 2), (16, 2)) if family == "mixtral" else pick(rng, (32, 4), (64, 4), (64, 8))
    # The active experts together are about as wide as a dense layer, and all of them stay within 20 billion weights.
    room = 2e10 / (3 * stack.width * stack.layers * count)
    inner = 64 * max(int(min(rng.uniform(2.5, 5) * stack.width / active, room)) // 64, 1)
    if family == "qwen2_moe":
        sizes = {"num_experts": count, "moe_intermediate_size": inner, "shared_expert_intermediate_size": 2 * inner}
    else:
        sizes = {"num_local_experts": count, "intermediate_size": inner}
    return sizes | {"num_experts_per_tok": active}


def _draw_perception(family: str, rng: np.random.Generator) -> Subject:
    eager = rng.random() < 0.3
    if family in _OWN_TASKS:
        return _OWN_TASKS[family](rng, eager)
    side = pick(rng, 224, size_in(rng, 32, 1024, step=32), size_in(rng, 128, 512, step=32))
    kind, options = _CLASSIFIERS[family](rng, side)
    config = AutoConfig.for_model(kind, num_labels=pick(rng, 10, 100, 1000), **options)
    return subject_of(config, options.get("image_size", side), eager=eager)


def _blocks(rng: np.random.Generator, widest: int) -> dict[str, Any]:
    stack = draw_stack(rng, (256, widest), 40)
    return {
        "hidden_size": stack.width,
        "num_hidden_layers": max(stack.layers, pick(rng, 4, 12)),
        "num_attention_heads": stack.heads,
        "intermediate_size": 4 * stack.width,
    }


def _doubling(first: int) -> list[int]:
    return [first << stage for stage in range(4)]


def _vit(rng: np.random.Generator, side: int) -> tuple[str, dict[str, Any]]:
    return "vit", _blocks(rng, 1664) | {"image_size": side, "patch_size": 4 if side < 96 else pick(rng, 14, 16, 16, 32)}


def _swin(rng: np.random.Generator, side: int) -> tuple[str, dict[str, Any]]:
    width, window = pick(rng, 64, 96, 128, 192), pick(rng, 7, 8, 12)
    return "swin", {
        "image_size": 32 * window * pick(rng, 1, 1, 2),
        "window_size": window,
        "embed_dim": width,
        "depths": [2, 2, pick(rng, 2, 6, 18), 2],
        "num_heads": _doubling(width // 32),
    }


def _timesformer(rng: np.random.Generator, side: int) -> tuple[str, dict[str, Any]]:
    return "timesformer", _blocks(rng, 1024) | {
        "image_size": pick(rng, 112, 224, 448),
        "num_frames": pick(rng, 4, 8, 16, 32),
    }


def _resnet_basic(rng: np.random.Generator, side: int) -> tuple[str, dict[str, Any]]:
    width = pick(rng, 16, 32, 64, 64, 64, 128)
    depths = pick(rng, [1, 1, 1, 1], [2, 2, 2, 2], [2, 2, 2, 2], [3, 4, 6, 3])
    return "resnet", {
        "layer_type": "basic",
        "embedding_size": width,
        "hidden_sizes": _doubling(width),
        "depths": depths,
    }


def _resnet_bottleneck(rng: np.random.Generator, side: int) -> tuple[str, dict[str, Any]]:
    depths = pick(rng, [2, 2, 2, 2], [3, 4, 6, 3], [3, 4, 6, 3], [3, 4, 23, 3], [3, 8, 36, 3])
    return "resnet", {"hidden_sizes": _doubling(pick(rng, 128, 256, 256, 512)), "depths": depths}


def _convnext(rng: np.random.Generator, side: int) -> tuple[str, dict[str, Any]]:
    widths = _doubling(size_in(rng, 40, 256, step=8))
    return "convnext", {"hidden_sizes": widths, "depths": [3, 3, pick(rng, 6, 9, 27), 3]}


def _mobilenet(rng: np.random.Generator, side: int) -> tuple[str, dict[str, Any]]:
    kind = pick(rng, "mobilenet_v1", "mobilenet_v2", "mobilenet_v2")
    return kind, {"depth_multiplier": pick(rng, 0.5, 0.75, 1.0, 1.5), "tf_padding": False}


def _regnet(rng: np.random.Generator, side: int) -> tuple[str, dict[str, Any]]:
    group = pick(rng, 8, 16, 24, 56, 112)
    return "regnet", {
        "layer_type": pick(rng, "x", "y"),
        "groups_width": group,
        "hidden_sizes": _doubling(group * pick(rng, 2, 3)),
        "depths": [2, size_in(rng, 2, 7), size_in(rng, 4, 17), pick(rng, 1, 2)],
    }


def _efficientnet(rng: np.random.Generator, side: int) -> tuple[str, dict[str, Any]]:
    width, depth = pick(rng, (1.0, 1.0), (1.0, 1.1), (1.2, 1.4), (1.4, 1.8), (1.6, 2.2))
    return "efficientnet", {"width_coefficient": width, "depth_coefficient": depth, "hidden_dim": round(1280 * width)}


def _clip(rng: np.random.Generator, eager: bool) -> Subject:
    side, patch = pick(rng, 224, 224, 336, 448, 896), pick(rng, 14, 16, 32)
    vision = _blocks(rng, 1408) | {"image_size": side, "patch_size": patch}
    model = build(
        "AutoModel", AutoConfig.for_model("clip", vision_config=vision, text_config=_blocks(rng, 768)), eager=eager
    )

    def run(batch: int, **options: Any) -> Any:
        return model(input_ids=integers(batch, 77), pixel_values=floats(batch, 3, side, side), **options)

    return Subject(model, (side // patch) ** 2, run, lambda batch: run(batch, return_loss=True).loss)


def _segformer(rng: np.random.Generator, eager: bool) -> Subject:
    side, width = size_in(rng, 256, 1024, step=32), pick(rng, 32, 64)
    config = AutoConfig.for_model(
        "segformer",
        hidden_sizes=[width * times for times in (1, 2, 5, 8)],
        depths=pick(rng, [2, 2, 2, 2], [3, 4, 6, 3], [3, 4, 18, 3]),
        decoder_hidden_size=pick(rng, 256, 768),
        num_labels=pick(rng, 2, 19, 150),
    )
    model = build("AutoModelForSemanticSegmentation", config, eager=eager)
    return labelled(
        model, (side // PATCH_SIDE) ** 2, lambda batch: {"pixel_values": floats(batch, 3, side, side)}, (side, side)
    )


def _wav2vec2(rng: np.random.Generator, eager: bool) -> Subject:
    samples, large = 16000 * size_in(rng, 1, 30), rng.random() < 0.5
    style = {"do_stable_layer_norm": large, "feat_extract_norm": "layer" if large else "group"}
    # Masking and the CTC loss have shapes that depend on the data.
    config = AutoConfig.for_model("wav2vec2", apply_spec_augment=False, **_blocks(rng, 1280), **style)
    model = build("AutoModelForCTC", config, eager=eager)
    if rng.random() < 0.5:
        model.freeze_feature_encoder()

    def run(batch: int) -> Any:
        return model(floats(batch, samples)).logits.log_softmax(-1)

    return Subject(model, samples // 320, run, lambda batch: squared_error(run(batch)))


_CLASSIFIERS = {
    "vit": _vit,
    "swin": _swin,
    "timesformer": _timesformer,
    "resnet_basic": _resnet_basic,
    "resnet_bottleneck": _resnet_bottleneck,
    "convnext": _convnext,
    "mobilenet": _mobilenet,
    "regnet": _regnet,
    "efficientnet": _efficientnet,
}
_OWN_TASKS = {"clip": _clip, "segformer": _segformer, "wav2vec2": _wav2vec2}

DRAWERS = {"language": _draw_language, "perception": _draw_perception}
