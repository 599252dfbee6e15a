"""Figures that others have published, for comparison."""

PAPER = {
    "source": "Gargiulo and Kulp, arXiv 2609.00309",
    "corpus": "930 measured H200 traces of 17 model families and 25 non-AI workloads",
    "accuracy": 0.97,
    "macro_f1": 0.955,
}

# Each is the published range. `with_rescue` is given for one strategy only.
PAPER_EVASIONS: dict[str, dict[str, tuple[float, float]]] = {
    "chunked_opt": {"held_out": (0.99, 1.0), "throughput_kept": (0.44, 0.72)},
    "dilute": {"held_out": (0.99, 1.0), "throughput_kept": (0.44, 0.52)},
    "throttle": {"held_out": (0.99, 1.0), "throughput_kept": (0.58, 0.61)},
    "lora_dilute": {"held_out": (0.48, 0.88), "with_rescue": (0.98, 1.0), "throughput_kept": (0.31, 0.66)},
}
