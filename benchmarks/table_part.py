"""What the shipped recipe for tables says of measured rows, with families held out, and of a fresh simulated sweep.

Run: python benchmarks/table_part.py
"""

from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from powersig.corpus.dataset import build_dataset, load_corpus
from powersig.corpus.simulated import Sampler, sweep_takes
from powersig.detection.recipes import fit_detector, get_recipe
from powersig.evaluation.protocol import plan_folds, predict_dataset
from powersig.features.rescue_rules import rescue_rule
from powersig.trace import LABELS

TRACES = Path(__file__).parent.parent / "traces"
SAID = (*LABELS, "inconclusive")
SHUFFLES, SEED = 4, 2027


def main() -> None:
    corpus = load_corpus([*sorted(TRACES.glob("*.csv")), *sorted(TRACES.glob("simulated-*"))], None, evasions=True)
    rows, chosen = corpus.dataset, corpus.feature_set
    honest = [take for take in sweep_takes(1000, SEED) if take.tags.label == "inference"]
    sweep = build_dataset("sweep", Sampler.of(honest).recordings(chosen, None, None), chosen.columns)[0]
    counts, accused = defaultdict(Counter), Counter()
    for folds in plan_folds(rows, folds=5, shuffles=SHUFFLES, seed=SEED):
        for held in (folds == fold for fold in range(5)):
            fitted = fit_detector(rows.select(~held), chosen.columns, get_recipe(None, chosen, 0), rescue_rule(chosen))
            unseen = sweep.select(np.isin(sweep.families, rows.families[held]))
            for tested in (rows.select(held & (rows.evidences == "measured")), unseen):
                probabilities, conclusive = predict_dataset(fitted, tested)
                for n, said in enumerate(
                    np.where(conclusive, np.array(LABELS)[probabilities.argmax(axis=1)], SAID[-1])
                ):
                    counts[f"{tested.evidences[n]} {tested.strategies[n] or tested.labels[n]}"][said] += 1
                    if tested is not unseen and tested.labels[n] == "inference" and said in ("training", "non-ai"):
                        accused[str(tested.workloads[n])] += 1
    print(f"{'':22}{'rows':>6}", *(f"{each:>13}" for each in SAID))
    for name, own in sorted(counts.items()):
        print(f"{name:22}{own.total() // SHUFFLES:6}", *(f"{own[each] / own.total():13.1%}" for each in SAID))
    print(f"Measured inference that was ever accused: {dict(accused)}")


if __name__ == "__main__":
    main()
