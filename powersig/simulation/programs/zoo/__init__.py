"""Architectures, each drawn at random over the sizes that people run. See docs/tracing.md."""

import importlib
from dataclasses import replace

import numpy as np

from powersig.errors import InputError
from powersig.simulation.programs.models import require_torch
from powersig.simulation.programs.program import Program

# By module and group. Each module has `draw(family, rng) -> Subject`, and is imported on use, since it needs PyTorch.
_SHELVES = {
    ("language", "decoder"): "llama qwen3 gemma2 phi3 olmo2 gpt2 gpt_neox opt bloom",
    ("language", "experts"): "mixtral qwen2_moe gpt_oss",
    ("language", "encoder"): "bert roberta deberta-v2 modernbert t5 whisper",
    ("handwritten", "decoder"): "textbook_lm nanogpt",
    ("handwritten", "experts"): "looped_moe",
    ("perception", "encoder"): "wav2vec2",
    ("perception", "vision"): "vit swin clip timesformer segformer",
    ("perception", "cnn"): "resnet_basic resnet_bottleneck convnext mobilenet regnet efficientnet",
    ("convolutional", "cnn"): "vgg densenet unet super_resolution",
    ("diffusion", "diffusion"): "diffusion_unet dit mmdit",
    ("tabular", "recommender"): "dlrm dcn two_tower mlp",
}
_MODULES = {family: module for (module, _), families in _SHELVES.items() for family in families.split()}
FAMILIES: dict[str, str] = {family: group for (_, group), families in _SHELVES.items() for family in families.split()}

_WITHOUT_BLOCKS = frozenset(["cnn", "recommender"])
_LORA_SHARE = 0.25


def draw_program(family: str, rng: np.random.Generator) -> Program:
    """One model of `family`, of random size, traced. A quarter of the transformers carry LoRA adapters.

    Inference runs through the adapters too, so that they do not give the label away.
    """
    if family not in FAMILIES:
        raise InputError(family, "there is no such family of architectures", f"Choose one of {', '.join(FAMILIES)}")
    require_torch("transformers")
    from powersig.simulation.programs.adapters import add_adapters
    from powersig.simulation.programs.tracer import Subject, trace

    shelf = importlib.import_module(f"{__name__}.{_MODULES[family]}")
    lora = FAMILIES[family] not in _WITHOUT_BLOCKS and rng.random() < _LORA_SHARE

    def build() -> Subject:
        subject: Subject = shelf.draw(family, rng)
        if lora:
            rank, dropout = int(rng.choice([4, 8, 16, 32, 64])), float(rng.choice([0.0, 0.05]))
            add_adapters(subject.module, rank=rank, attention_only=rng.random() < 0.5, dropout=dropout)
        return subject

    program = trace(build, name=family, family=family, group=FAMILIES[family])
    size = f"{round(program.parameters / 1e6, 1):g}m-{program.tokens}t{'-lora' if lora else ''}"
    return replace(program, name=f"{family}-{size}-{rng.bytes(3).hex()}")
