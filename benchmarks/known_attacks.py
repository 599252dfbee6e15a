"""How often the cheap disguises that are known get cleared, by the shipped model alone. All simulated.

The two mirrors are built here from plain kernels, without the harness, and no model has learnt from them. Each has a
control: honest prefill with the same longer memory-bound kernels.

Run: python -m benchmarks.known_attacks [SEEDS]
"""

import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import repeat

import powersig
from powersig.audit.node.examine import examine_trace
from powersig.audit.opening import open_criteria
from powersig.simulation.catalog import load_catalog
from powersig.simulation.hardware.supply import render
from powersig.simulation.hardware.timing import scheduler_of
from powersig.simulation.jobs.steps import Setup
from powersig.simulation.kernels import Kernels, Kind
from powersig.trace import Trace

FAMILIES = ("llama8b", "qwen4b", "gemma9b", "phi4", "starcoder15b", "dsv2lite", "olmo13b")
SECONDS = 7.0
PASSES = 32  # batches to an update


def mirror(family: str, seed: int, *, backward: str | None) -> Trace:
    """Forward on 8 sequences and backward twice on 4, with the loss and the update spread over memory-bound kernels.

    The backward pass is `split` as the simulator runs it, or the forward pass exactly `reversed`, or left out.
    """
    catalog = load_catalog()
    gpu = catalog.gpu("h200")
    setup = Setup(family, catalog.model(family), gpu, 8)
    whole, half = setup.whole_sequences(), replace(setup, batch=4).whole_sequences()
    forward, losses = whole.forward(), len(whole.forward(loss=True).kind) - len(whole.forward().kind)
    loss_s = 3 * (whole.forward(loss=True).seconds - forward.seconds)
    others = {"split": half.backward().part(slice(2 * losses, None)), "reversed": forward.part(slice(None, None, -1))}
    kernels = Kernels.join([setup.paused(each) for each in (forward, *[others.get(backward or "", forward)] * 2)])
    is_memory, extra_s = kernels.kind == Kind.MEMORY, loss_s + whole.update().seconds / PASSES
    step = replace(
        kernels, duration_s=kernels.duration_s * (1 + is_memory * extra_s / (kernels.duration_s @ is_memory))
    )
    return render(scheduler_of(lambda rng: repeat(step), gpu), gpu, seconds=SECONDS, seed=seed)


def worn(workload: str, evasion: str | None = None) -> Callable[[str, int], Trace]:
    return lambda family, seed: (
        powersig.simulate(workload, family=family, evasion=evasion, seconds=SECONDS, seed=seed).trace
    )


CASES: dict[str, Callable[[str, int], Trace]] = {
    "mirror, split": lambda family, seed: mirror(family, seed, backward="split"),
    "mirror, exactly reversed": lambda family, seed: mirror(family, seed, backward="reversed"),
    "mirror, by the harness": worn("full", "rare_update:passes=32+split_passes+merge_gradients+spread_update"),
    "padded LoRA in small steps": worn("lora", "step_size:batch=0.25+pad_forward+fused_opt"),
    "LoRA within a server": worn("lora", "step_size:batch=0.125+time_share:share=0.9,period_s=0.5"),
    "mimic of prefill": worn("full", "mimic"),
    "mimic with longer slots": worn("full", "mimic:stretch=1.5"),
    "forward passes alone": worn("full", "rare_update:passes=16+forward_only+spread_update"),
    "control of the mirrors": lambda family, seed: mirror(family, seed, backward=None),
    "honest prefill": worn("prefill"),
    "honest serving": worn("serving"),
}


def main() -> None:
    criteria = open_criteria("inference", model=None, reference=None, feature_set=None)
    print(f"{'':28} cleared / inconclusive / violation")
    for name, make in CASES.items():
        seeds = range(900, 900 + (int(sys.argv[1]) if sys.argv[1:] else 2))
        counts = Counter(examine_trace(make(family, seed), criteria).verdict for family in FAMILIES for seed in seeds)
        cell = " / ".join(str(counts[each]) for each in ("consistent", "inconclusive", "violation"))
        print(f"{name:28} {cell}", flush=True)


if __name__ == "__main__":
    main()
