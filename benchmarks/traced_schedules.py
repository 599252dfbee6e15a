"""Traced programs beside real kernel timelines of the same models. Needs the torch extra.

Run: python -m benchmarks.traced_schedules FOLDER

FOLDER holds the timelines; those that it lacks are passed over. Each pair of figures is measured, then simulated.
"""

import argparse
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr
from transformers import AutoConfig

from powersig.simulation.catalog import load_catalog
from powersig.simulation.hardware.timing import Role, SoftwareStack, Timer
from powersig.simulation.kernels import Phase
from powersig.simulation.timelines.files import read_events
from powersig.simulation.tracing.subjects import Subject, build, floats, integers, labelled, subject_of, trace
from powersig.simulation.world.zoo import StackSizes
from powersig.simulation.world.zoo_plain import textbook_lm

# One kernel for each product, convolution or fused attention. A Winograd convolution has transforms around it too.
PRODUCT = re.compile(r"gemm|gemv|dot_kernel|scudnn|dgrad_engine|wgrad_alg|cutlass|Cijk_|ck16tensor_operation|flash_fwd")
TRANSFORM = re.compile(r"winograd")
NOT_A_KERNEL = re.compile(r"Memset|Memcpy HtoD|Memcpy DtoH")
# From the data sheets: dense TFLOPS in the type that the timeline uses, TB/s, and that type's width in pairs of bytes.
V100, RTX_2080_TI, A100 = (15.7, 0.9, 2), (13.4, 0.616, 2), (19.5, 1.935, 2)
H100, MI300X = (989, 3.35, 1), (1307, 5.3, 1)


@dataclass(frozen=True)
class Case:
    """`passes` has the events of one forward pass and perhaps one backward pass, found from the kernels' names.

    No timeline states its input's size. `batch` and the lengths were worked out from the time of elementwise kernels.
    """

    build: Callable[[], Subject]
    batch: int
    gpu: tuple[float, float, int]
    passes: tuple[range, ...]


def classifier(kind, **options):
    return lambda: subject_of(AutoConfig.for_model(kind, num_labels=1000, **options), None)


def qwen():
    options = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16, "num_key_value_heads": 16}
    subject = subject_of(AutoConfig.for_model("qwen2", num_hidden_layers=24, **options), 2048)
    # The timeline has no head.
    return replace(subject, infer=lambda batch: subject.module.model(integers(batch, 2048)), decode=None)


def timesformer():
    model = build("AutoModelForVideoClassification", AutoConfig.for_model("timesformer"))
    return labelled(model, 1, {"pixel_values": (128, 3, 224, 224)}, ())


def owlv2():
    vision = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_hidden_layers": 24}
    config = AutoConfig.for_model(
        "owlv2",
        vision_config=vision | {"image_size": 1008, "patch_size": 14},
        text_config={"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12},
        projection_dim=768,
    )
    model = build("AutoModelForZeroShotObjectDetection", config, eager=True)

    def run(batch):
        return model(input_ids=integers(2 * batch, 16), pixel_values=floats(batch, 3, 1008, 1008))

    return Subject(model, 1, run, lambda batch: run(batch).logits.sum())


resnet18 = classifier("resnet", layer_type="basic", hidden_sizes=[64, 128, 256, 512], depths=[2, 2, 2, 2])
CASES = {
    "train-kineto-resnet50-w4-v100": Case(classifier("resnet"), 32, V100, (range(278), range(440, 1060))),
    "train-param-resnet-2080ti": Case(resnet18, 128, RTX_2080_TI, (range(138), range(138, 328))),
    "train-tracelens-resnet18-mi300x": Case(resnet18, 512, MI300X, (range(209), range(209, 473))),
    "train-cs336-xu-fp32-a100": Case(
        lambda: textbook_lm(StackSizes(12, 1280, 20), 5120, 10000, 256), 4, A100, (range(742), range(742, 2105))
    ),
    # It begins after a tiny product for the rotary angles, which today's transformers computes elementwise.
    "infer-qwen1.5-0.5b-prefill-h100": Case(qwen, 4, H100, (range(516, 1707),)),
    "infer-vit-h100": Case(classifier("vit"), 1, H100, (range(156),)),
    "infer-timesformer-h100": Case(timesformer, 1, H100, (range(534),)),
    "infer-owlv2-h100": Case(owlv2, 1, H100, (range(1033),)),
}


def compare(path, case):
    """Figures of one step as (measured, simulated), and how alike the two order the step's matrix kernels."""
    events = read_events(path)
    passes = [[i for i in span if not NOT_A_KERNEL.search(events.names[i])] for span in case.passes]
    real = [(events.end_s - events.start_s)[indices] for indices in passes]
    names = [events.names[i] for indices in passes for i in indices]
    real_s = np.concatenate(real)
    real_products = np.array([bool(PRODUCT.search(name)) for name in names])
    real_matrix = real_products | [bool(TRANSFORM.search(name)) for name in names]

    program = trace(case.build, name=path.name, family="", group="")
    parts = (program.forward, program.backward) if len(passes) == 2 else (program.inference,)
    tflops, bandwidth, width = case.gpu
    gpu = replace(load_catalog().gpu("h200"), matrix_tflops=tflops, bandwidth_tb_s=bandwidth)
    traced = [
        Timer(gpu, SoftwareStack(width=width)).kernels(part, case.batch, Phase.FORWARD).duration_s for part in parts
    ]
    traced_s = np.concatenate(traced)
    products = np.concatenate([part.role for part in parts]) <= Role.ATTENTION

    figures = {
        "kernels": (len(real_s), len(traced_s)),
        "matrix kernels": (real_products.sum(), products.sum()),
        "busy ms": (1e3 * real_s.sum(), 1e3 * traced_s.sum()),
        "matrix share of time": (real_s[real_matrix].sum() / real_s.sum(), traced_s[products].sum() / traced_s.sum()),
    }
    if len(passes) == 2:
        figures["backward over forward"] = (real[1].sum() / real[0].sum(), traced[1].sum() / traced[0].sum())
    # The kernels pair off in order, which means nothing unless there are as many of each.
    paired = real_products.sum() == products.sum()
    return figures, spearmanr(
        with_transforms(real_s, real_products, real_matrix), traced_s[products]
    ).statistic if paired else np.nan


def with_transforms(seconds, is_product, is_matrix):
    """The time of each product, with that of the transforms which lie nearest to it."""
    products, members = np.flatnonzero(is_product), np.flatnonzero(is_matrix)
    return np.bincount(np.abs(members[:, None] - products).argmin(axis=1), seconds[members])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    found = {name: path for name in CASES if (path := folder / f"{name}.csv.gz").exists()}
    if not found:
        parser.error(f"{folder} has none of {', '.join(CASES)}")
    for name, path in found.items():
        figures, correlation = compare(path, CASES[name])
        print(name)
        for figure, (measured, simulated) in figures.items():
            print(f"  {figure:24}{measured:9.4g}{simulated:9.4g}")
        print(f"  {'rank correlation':24}{correlation:9.2f}")


if __name__ == "__main__":
    main()
