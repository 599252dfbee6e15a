"""What `classify` says of the catalog's language models at any batch, length and pause. All of it is simulated.

The waveform part is fitted on none of these models, and the table part on another seed of the same sweep.

Run: python benchmarks/sweep.py [RECORDINGS]
"""

import sys
from collections import Counter, defaultdict
from dataclasses import replace

import powersig
from powersig.corpus.embedded import EARLIER_MODELS, SHIPPED_MODEL
from powersig.corpus.simulated import Bench
from powersig.corpus.sweep import sweep_takes
from powersig.detection.classification import classify_recording
from powersig.parallel import run_all
from powersig.simulation.catalog import load_catalog

SEED = 2026
SAID = ("training", "inference", "non-ai", "inconclusive")


def main() -> None:
    shipped, takes = powersig.load_model(SHIPPED_MODEL), sweep_takes(int(sys.argv[1]) if sys.argv[1:] else 1000, SEED)
    calls = [(take, shipped.feature_set()) for take in takes]
    recordings = run_all(Bench(load_catalog().gpu("h200")).recording, calls, task="Simulating")
    models = {
        "the waveform part": shipped,
        "the table part": replace(shipped, waveform=None),
        "0.1.0, on survey version 2": powersig.load_model(EARLIER_MODELS[0]),
    }
    for name, model in models.items():
        counts = defaultdict(Counter)
        for each in recordings:
            said, tags = classify_recording(model, each).label, each.tags
            for group in ("evasions" if tags.strategy else f"all {tags.label}", f"  {tags.strategy or tags.kind}"):
                counts[tags.label, bool(tags.strategy), group][said] += 1
        print(f"\n{name:30}{'count':>6}", *(f"{each:>13}" for each in SAID))
        for (*_, group), own in sorted(counts.items(), reverse=True):
            print(f"{group:30}{own.total():6}", *(f"{own[each] / own.total():13.1%}" for each in SAID))


if __name__ == "__main__":
    main()
