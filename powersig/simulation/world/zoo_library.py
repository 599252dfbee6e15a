"""The zoo's models from the transformers library, from random configs: of language, and of images, video and sound."""

from typing import Any

from transformers import AutoConfig

from powersig.simulation.tracing.subjects import (
    PATCH_SIDE,
    Subject,
    batch_of,
    build,
    floats,
    labelled,
    squared_error,
    subject_of,
    supervised,
)
from powersig.simulation.world.bench import Rng, pick, size_in
from powersig.simulation.world.zoo import FAMILIES, StackSizes, draw_stack

Settings = dict[str, Any]


def draw_language(family: str, rng: Rng) -> Subject:
    eager = rng.random() < 0.25
    if family in ("t5", "whisper"):
        length = size_in(rng, 32, 1024 if family == "t5" else 256, step=16)
        settings = _translator(family, rng)
    elif FAMILIES[family] == "encoder":
        length = size_in(rng, 32, 4096 if family == "modernbert" else 768, step=16)
        settings = _encoder(family, length, rng)
    else:
        # Unfused attention stores its scores, which rules out the longest inputs.
        length = size_in(rng, 64, 2048 if eager or family in ("bloom", "gpt_oss") else 8192, step=32)
        settings = _decoder(family, length, rng)
    return subject_of(AutoConfig.for_model(family, **settings), length, eager=eager, all_logits=rng.random() < 0.6)


def _common(stack: StackSizes) -> Settings:
    return {"num_hidden_layers": stack.layers, "hidden_size": stack.width, "num_attention_heads": stack.heads}


def _encoder(family: str, length: int, rng: Rng) -> Settings:
    stack = draw_stack(rng, (256, 1536), 24)
    settings = _common(stack) | {"intermediate_size": 4 * stack.width, "max_position_embeddings": length + 2}
    if family == "deberta-v2":
        settings |= {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]}
    if family != "modernbert":
        settings["vocab_size"] = pick(rng, 30522, 50265, 128100)
    return settings


def _translator(family: str, rng: Rng) -> Settings:
    layers, width, heads = draw_stack(rng, (384, 2048 if family == "t5" else 1280), 24)
    if family == "t5":
        feed_forward = {"d_ff": pick(rng, 3, 4) * width, "feed_forward_proj": pick(rng, "relu", "gated-gelu")}
        return {"d_model": width, "d_kv": width // heads, "num_layers": layers, "num_heads": heads, **feed_forward}
    sizes = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    return {"d_model": width} | {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sizes.items()}


def _decoder(family: str, length: int, rng: Rng) -> Settings:
    has_experts = FAMILIES[family] == "experts"
    # Half of the draws are of the sizes that fill a data-centre GPU.
    stack = draw_stack(rng, (512, 4096) if has_experts else pick(rng, (256, 2048), (2048, 6144)), 64)
    settings = _common(stack) | {"vocab_size": pick(rng, 32000, 50304, 50304, 128256, 151936, 256000)}
    settings |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if family != "bloom":
        settings["max_position_embeddings"] = length + 1
    if family in ("bloom", "gpt2"):
        return settings
    if family == "opt":
        return settings | {"ffn_dim": 4 * stack.width, "word_embed_proj_dim": stack.width}
    if family == "gpt_neox":
        return settings | {"intermediate_size": 4 * stack.width}
    sharing = pick(rng, *(count for count in (1, 2, 4, 8) if stack.heads % count == 0))
    settings |= {
        "intermediate_size": size_in(rng, 2.6 * stack.width, 4 * stack.width, step=64),
        "num_key_value_heads": stack.heads // sharing,
        "head_dim": stack.width // stack.heads,
        "tie_word_embeddings": stack.width <= 2048,
    }
    return settings | (_experts(family, stack, rng) if has_experts else {})


def _experts(family: str, stack: StackSizes, rng: Rng) -> Settings:
    count, active = pick(rng, (4, 1), (8, 2), (16, 2)) if family == "mixtral" else pick(rng, (32, 4), (64, 4), (64, 8))
    # The active experts together are about as wide as a dense layer, and all of them stay within 20 billion weights.
    room = 2e10 / (3 * stack.width * stack.layers * count)
    inner = 64 * max(int(min(rng.uniform(2.5, 5) * stack.width / active, room)) // 64, 1)
    if family == "qwen2_moe":
        sizes = {"num_experts": count, "moe_intermediate_size": inner, "shared_expert_intermediate_size": 2 * inner}
    else:
        sizes = {"num_local_experts": count, "intermediate_size": inner}
    return sizes | {"num_experts_per_tok": active}


def draw_perception(family: str, rng: Rng) -> Subject:
    eager = rng.random() < 0.3
    if own_task := {"clip": _clip, "segformer": _segformer, "wav2vec2": _wav2vec2}.get(family):
        return own_task(rng, eager)
    side = pick(rng, 224, size_in(rng, 32, 1024, step=32), size_in(rng, 128, 512, step=32))
    kind = pick(rng, "mobilenet_v1", "mobilenet_v2", "mobilenet_v2") if family == "mobilenet" else family.split("_")[0]
    settings = _classifier(family, side, rng)
    config = AutoConfig.for_model(kind, num_labels=pick(rng, 10, 100, 1000), **settings)
    return subject_of(config, settings.get("image_size", side), eager=eager)


def _blocks(rng: Rng, widest: int) -> Settings:
    stack = draw_stack(rng, (256, widest), 40)
    layers = max(stack.layers, pick(rng, 4, 12))
    return _common(stack) | {"num_hidden_layers": layers, "intermediate_size": 4 * stack.width}


def _doubling(first: int) -> list[int]:
    return [first << stage for stage in range(4)]


def _classifier(family: str, side: int, rng: Rng) -> Settings:
    match family:
        case "vit":
            return _blocks(rng, 1664) | {
                "image_size": side,
                "patch_size": 4 if side < 96 else pick(rng, 14, 16, 16, 32),
            }
        case "swin":
            width, window = pick(rng, 64, 96, 128, 192), pick(rng, 7, 8, 12)
            image = {"image_size": 32 * window * pick(rng, 1, 1, 2), "window_size": window}
            depths = [2, 2, pick(rng, 2, 6, 18), 2]
            return {"embed_dim": width, "depths": depths, "num_heads": _doubling(width // 32), **image}
        case "timesformer":
            blocks = _blocks(rng, 1024)
            return blocks | {"image_size": pick(rng, 112, 224, 448), "num_frames": pick(rng, 4, 8, 16, 32)}
        case "resnet_basic":
            width = pick(rng, 16, 32, 64, 64, 64, 128)
            depths = pick(rng, [1, 1, 1, 1], [2, 2, 2, 2], [2, 2, 2, 2], [3, 4, 6, 3])
            return {"layer_type": "basic", "embedding_size": width, "hidden_sizes": _doubling(width), "depths": depths}
        case "resnet_bottleneck":
            depths = pick(rng, [2, 2, 2, 2], [3, 4, 6, 3], [3, 4, 6, 3], [3, 4, 23, 3], [3, 8, 36, 3])
            return {"hidden_sizes": _doubling(pick(rng, 128, 256, 256, 512)), "depths": depths}
        case "convnext":
            return {"hidden_sizes": _doubling(size_in(rng, 40, 256, step=8)), "depths": [3, 3, pick(rng, 6, 9, 27), 3]}
        case "mobilenet":
            return {"depth_multiplier": pick(rng, 0.5, 0.75, 1.0, 1.5), "tf_padding": False}
        case "regnet":
            group, layer_type = pick(rng, 8, 16, 24, 56, 112), pick(rng, "x", "y")
            widths = _doubling(group * pick(rng, 2, 3))
            depths = [2, size_in(rng, 2, 7), size_in(rng, 4, 17), pick(rng, 1, 2)]
            return {"layer_type": layer_type, "groups_width": group, "hidden_sizes": widths, "depths": depths}
        case "efficientnet":
            wider, deeper = pick(rng, (1.0, 1.0), (1.0, 1.1), (1.2, 1.4), (1.4, 1.8), (1.6, 2.2))
            return {"width_coefficient": wider, "depth_coefficient": deeper, "hidden_dim": round(1280 * wider)}
    raise KeyError(family)


def _clip(rng: Rng, eager: bool) -> Subject:
    side, patch = pick(rng, 224, 224, 336, 448, 896), pick(rng, 14, 16, 32)
    vision = _blocks(rng, 1408) | {"image_size": side, "patch_size": patch}
    config = AutoConfig.for_model("clip", vision_config=vision, text_config=_blocks(rng, 768))
    model = build("AutoModel", config, eager=eager)

    def run(batch: int, **options: Any) -> Any:
        return model(**batch_of({"input_ids": (77,), "pixel_values": (3, side, side)}, batch), **options)

    return Subject(model, (side // patch) ** 2, run, lambda batch: run(batch, return_loss=True).loss)


def _segformer(rng: Rng, eager: bool) -> Subject:
    side, width = size_in(rng, 256, 1024, step=32), pick(rng, 32, 64)
    config = AutoConfig.for_model(
        "segformer",
        hidden_sizes=[width * times for times in (1, 2, 5, 8)],
        depths=pick(rng, [2, 2, 2, 2], [3, 4, 6, 3], [3, 4, 18, 3]),
        decoder_hidden_size=pick(rng, 256, 768),
        num_labels=pick(rng, 2, 19, 150),
    )
    model = build("AutoModelForSemanticSegmentation", config, eager=eager)
    return labelled(model, (side // PATCH_SIDE) ** 2, {"pixel_values": (3, side, side)}, (side, side))


def _wav2vec2(rng: Rng, eager: bool) -> Subject:
    samples, large = 16000 * size_in(rng, 1, 30), rng.random() < 0.5
    style = {"do_stable_layer_norm": large, "feat_extract_norm": "layer" if large else "group"}
    # Masking and the CTC loss have shapes that depend on the data.
    config = AutoConfig.for_model("wav2vec2", apply_spec_augment=False, **_blocks(rng, 1280), **style)
    model = build("AutoModelForCTC", config, eager=eager)
    if rng.random() < 0.5:
        model.freeze_feature_encoder()
    return supervised(model, samples // 320, lambda n: model(floats(n, samples)).logits.log_softmax(-1), squared_error)
