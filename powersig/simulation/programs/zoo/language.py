"""The language models of the transformers library, from random configs."""

from typing import Any

import numpy as np
from transformers import AutoConfig

from powersig.simulation.programs.library import subject_of
from powersig.simulation.programs.tracer import Subject
from powersig.simulation.programs.zoo.sizes import Stack, between, draw_stack, pick

_ENCODERS = ("bert", "roberta", "deberta-v2", "modernbert")
_EXPERTS = ("mixtral", "qwen2_moe", "gpt_oss")
_EAGER_SHARE = 0.25


def draw(family: str, rng: np.random.Generator) -> Subject:
    eager = rng.random() < _EAGER_SHARE
    if family in _ENCODERS:
        length = between(rng, 32, 4096 if family == "modernbert" else 768, step=16)
        options = _encoder(family, length, rng)
    elif family in ("t5", "whisper"):
        length = between(rng, 32, 1024 if family == "t5" else 256, step=16)
        options = _translator(family, rng)
    else:
        # Unfused attention stores its scores, which rules out the longest inputs.
        length = between(rng, 64, 2048 if eager or family in ("bloom", "gpt_oss") else 8192, step=32)
        options = _decoder(family, length, rng)
    return subject_of(AutoConfig.for_model(family, **options), length, eager=eager, all_logits=rng.random() < 0.6)


def _common(stack: Stack) -> dict[str, Any]:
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
        "intermediate_size": between(rng, 2.6 * stack.width, 4 * stack.width, step=64),
        "num_key_value_heads": stack.heads // sharing,
        "head_dim": stack.width // stack.heads,
        "tie_word_embeddings": stack.width <= 2048,
    }
    return options | (_experts(family, stack, rng) if family in _EXPERTS else {})


def _experts(family: str, stack: Stack, rng: np.random.Generator) -> dict[str, Any]:
    count, active = pick(rng, (4, 1), (8, 2), (16, 2)) if family == "mixtral" else pick(rng, (32, 4), (64, 4), (64, 8))
    # The active experts together are about as wide as a dense layer, and all of them stay within 20 billion weights.
    room = 2e10 / (3 * stack.width * stack.layers * count)
    inner = 64 * max(int(min(rng.uniform(2.5, 5) * stack.width / active, room)) // 64, 1)
    if family == "qwen2_moe":
        sizes = {"num_experts": count, "moe_intermediate_size": inner, "shared_expert_intermediate_size": 2 * inner}
    else:
        sizes = {"num_local_experts": count, "intermediate_size": inner}
    return sizes | {"num_experts_per_tok": active}
