"""What the gate for paused inference saves and costs at several odds, with families held out.

The fit has both measured tables and the simulated sweep, with their evasions.

Run: python benchmarks/pause_odds.py
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from powersig.corpus.dataset import load_corpus
from powersig.detection.model import Detector
from powersig.detection.recipes import fit_detector, get_recipe
from powersig.detection.rules import GateRule
from powersig.detection.scorers import Linear, Weighted
from powersig.evaluation.protocol import plan_folds, predict_dataset
from powersig.trace import LABELS

TRACES = Path(__file__).parent.parent / "traces"
TABLES = ("llm-corpus.csv", "small-model-corpus.csv", "simulated-sweep")
STRATEGIES = ("chunked_opt", "dilute", "throttle")
FITTED_ODDS, ODDS = 15, (np.inf, 30, 15, 6, 1)


def at_odds(detector: Detector, odds: float) -> Detector:
    (paused,) = (each for each in detector.rules if isinstance(each, GateRule) and each.kind.startswith("with pauses"))
    shift = Linear(np.zeros((1, len(detector.columns))), np.log([FITTED_ODDS / min(odds, 1e300)]))
    shifted = replace(paused, gate=Weighted(np.ones(2), (paused.gate, shift)))
    return replace(detector, rules=tuple(shifted if each is paused else each for each in detector.rules))


def main() -> None:
    corpus = load_corpus([TRACES / name for name in TABLES], None, evasions=True)
    rows, recipe = corpus.dataset, get_recipe(None, corpus.feature_set, 0)
    (folds,) = plan_folds(rows, folds=5, shuffles=1, seed=0)
    said = np.empty((len(ODDS), len(folds)), object)
    for held in (folds == fold for fold in range(5)):
        detector = fit_detector(rows.select(~held), corpus.feature_set.columns, recipe, None)
        for number, odds in enumerate(ODDS):
            probabilities, conclusive = predict_dataset(at_odds(detector, odds), rows.select(held))
            said[number, held] = np.where(conclusive, np.array(LABELS)[probabilities.argmax(axis=1)], "inconclusive")
    is_measured = rows.evidences == "measured"
    prefill, evasions = ~is_measured & (rows.kinds == "inference"), is_measured & np.isin(rows.strategies, STRATEGIES)
    print(f"{prefill.sum()} simulated runs of honest prefill, and {evasions.sum()} measured evasions")
    print("odds  prefill accused  evasions caught  evasions cleared")
    for odds, own in zip(ODDS, said, strict=True):
        accused, caught = (np.mean(own[each] == "training") for each in (prefill, evasions))
        print(f"{odds:4}{accused:17.1%}{caught:17.1%}{np.isin(own[evasions], ('inference', 'non-ai')).mean():18.1%}")


if __name__ == "__main__":
    main()
