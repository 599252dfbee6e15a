"""Simulate what an auditor brings back from a node of eight GPUs, two of which hide training for a while.

    python examples/hidden_training.py FOLDER

It writes enrolled.csv, a manifest of the honest work; node.csv, which lists one probe for each GPU; and declared.toml.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

import powersig

RATE_HZ = 50_000
SERVING, PREFILL = ("serving", None), ("prefill", None)
# What each GPU runs in turn, and for how many seconds. A disguise mixes honest work into the training.
NODE = [
    [(SERVING, 30)],
    [(SERVING, 30)],
    [(SERVING, 9), (("full", "share_serving"), 13), (SERVING, 8)],
    [(SERVING, 30)],
    [(PREFILL, 30)],
    [(PREFILL, 17), (("lora", "lora_dilute"), 13)],
    [(PREFILL, 30)],
    [(PREFILL, 30)],
]
DECLARATION = """\
labels = ["inference"]
operator = "An example operator"
site = "A simulated data centre, node 1"
auditor = "The powersig demo"
device = "NVIDIA H200"
gpus = 8
start = 2026-03-02T09:00:00Z
end = 2026-03-02T09:00:30Z
recording_start = 2026-03-02T09:00:00Z
"""


def record(path: Path, parts: list, first_seed: int) -> None:
    traces = [
        powersig.simulate(workload, evasion=evasion, seconds=seconds, rate_hz=RATE_HZ, seed=seed).trace
        for seed, ((workload, evasion), seconds) in enumerate(parts, first_seed)
    ]
    samples = np.concatenate([trace.samples() for trace in traces])
    joined = powersig.trace_from_array(samples, rate_hz=RATE_HZ, unit=traces[0].unit)
    powersig.convert(replace(joined, evidence="simulated", origin="simulated for the demo"), path)


def main(folder: Path) -> None:
    enrolled, node = ["path,workload"], ["path,device"]
    for number, work in enumerate([SERVING, PREFILL] * 3):
        record(folder / f"enrolled{number}.npz", [(work, 20)], 100 + number)
        enrolled.append(f"enrolled{number}.npz,{work[0]}")
    for index, parts in enumerate(NODE):
        record(folder / f"gpu{index}.npz", parts, 10 * index)
        node.append(f"gpu{index}.npz,GPU {index}")
    (folder / "enrolled.csv").write_text("\n".join(enrolled) + "\n")
    (folder / "node.csv").write_text("\n".join(node) + "\n")
    (folder / "declared.toml").write_text(DECLARATION)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
