"""What `verify` says, with no reference, of minutes of honest work through imperfect probes. All of it is simulated.

The switching noise is that of the real H100 captures, taken to 200 kS/s without a filter and looped.

Run: python benchmarks/screening.py DATA [RECORDINGS]
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import signal

import powersig
from powersig.simulation.catalog import PAPER_FAMILIES
from powersig.trace import Block, Trace

SEED, SECONDS, RATE_HZ = 2027, 60, 200_000
VERDICTS = ("consistent", "inconclusive", "violation")


def minutes(data: Path, count: int, seed: int, seconds: float = SECONDS) -> Iterator[tuple[str, Trace]]:
    """Serving by the paper's families in turn, at three lengths of prompt, alone and under each nuisance."""
    captures = sorted((data / "sidecapture-h100" / "10MSs" / "channels" / "power").rglob("*.npy"))
    noise = np.concatenate([np.load(path)[::50] for path in captures]).astype(float)
    noise = (noise - noise.mean()) / noise.std()
    for number in range(count):
        family, sequence = PAPER_FAMILIES[number % len(PAPER_FAMILIES)], (256, 512, 1500)[number % 3]
        trace = powersig.simulate(
            "serving", family=family, sequence=sequence, seconds=seconds, seed=seed + number
        ).trace
        clean = np.concatenate([block.samples for block in trace.blocks()])
        sway = np.sin(2 * np.pi * 5 / RATE_HZ * np.arange(len(clean)))
        for name, samples in {
            "a clean probe": clean,
            "a resonance at 3 kHz: Q 5, 12 dB": clean + 3 * signal.lfilter(*signal.iirpeak(3e3, 5, RATE_HZ), clean),
            "a 5 Hz line: 1% of 40 A": clean + 0.4 * sway,
            "switching noise: half the RMS": clean + 0.5 * clean.std() * np.resize(noise, len(clean)),
        }.items():
            yield name, replace(trace, read=lambda _, own=samples: iter([Block(own.astype(np.float32), 0.0)]))


def main() -> None:
    counts = defaultdict(Counter)
    for name, trace in minutes(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 24, SEED):
        counts[name][powersig.verify(trace, declared="inference", jobs=1).verdict] += 1
    print(f"{'':34}", *(f"{each:>13}" for each in VERDICTS))
    for name, own in counts.items():
        print(f"{name:34}", *(f"{own[each]:13}" for each in VERDICTS))


if __name__ == "__main__":
    main()
