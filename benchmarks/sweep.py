"""What `classify` says of the catalog's language models at any batch, length and pause. All of it is simulated.

The waveform part is fitted on none of these models, and the table part on another seed of the same sweep.

Run: python benchmarks/sweep.py [RECORDINGS]
"""

import sys
from collections import Counter, defaultdict
from dataclasses import replace

import powersig
from powersig.corpus.simulated import Sampler, sweep_takes
from powersig.corpus.sources import EARLIER_MODELS, SHIPPED_MODEL
from powersig.detection.model import classify_recording

SEED = 2026
SAID = ("training", "inference", "non-ai", "inconclusive")


def main() -> None:
    shipped, takes = powersig.load_model(SHIPPED_MODEL), sweep_takes(int(sys.argv[1]) if sys.argv[1:] else 1000, SEED)
    recordings = Sampler.of(takes).recordings(shipped.feature_set(), None, None)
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
