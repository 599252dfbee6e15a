"""The detector for large corpora of waveforms: boosted trees, and a threshold that a label has to reach."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from powersig.corpus.dataset import Dataset, Mask, Texts
from powersig.detection.export import to_scorer
from powersig.detection.model import Detector
from powersig.detection.novelty import Neighbourhood
from powersig.detection.rules import GateRule, NoiseRule, ThresholdRule, in_order
from powersig.detection.scorers import Cascade, ClassScorer, Gated, Trees, squared_distances
from powersig.features.feature_set import Column, column_values
from powersig.features.rescue_rules import RescueRule
from powersig.trace import Floats

# Chosen on held-out simulated families and half of the real timelines, so that each label is given to a few percent
# of other work. Inference needs most, as training that shows no structure passes for it.
THRESHOLDS = {"training": 0.8, "inference": 0.9, "non-ai": 0.85}
# Non-AI work gets half the prior odds of the other labels, or steady decode would too often be in doubt.
_OTHER_ODDS = 0.5
_TREES, _EASY_TREES, _GATE_TREES = 900, 500, 500
# A gate withholds another label at these odds for a disguise, and below them leaves honest work near a threshold alone.
# Looking like a disguise is a weak ground to accuse, so its odds add to those of training only after division by the
# second number. Both are a judgement.
_DOUBT_ODDS, _ACCUSING_ODDS = 0.25, 16.0
_IGNORED = 1024.0  # a scale at which a column adds nothing to a distance
_EXAMPLES = 96  # of each label, for novelty and for explanations. They are a third of a model's file


def fit_boosted(seed: int, dataset: Dataset, columns: tuple[Column, ...], rule: RescueRule | None) -> Detector:
    """First AI or not, then training or inference. Evasions count as training, and it takes no rescue rule."""
    rows, labels = column_values(columns, dataset.features, dataset.values), dataset.labels[dataset.owners]
    names, is_ai = np.unique(labels).tolist(), labels != "non-ai"
    scorer: ClassScorer
    if len(names) == 2:
        scorer = boost(rows, labels == names[1], _TREES, seed)
    else:
        first = boost(rows, ~is_ai, _EASY_TREES, seed)
        first = replace(first, bias=first.bias + np.log([1, _OTHER_ODDS]))
        second = boost(rows[is_ai], labels[is_ai] == "training", _TREES, seed)
        scorer = Cascade(names.index("non-ai"), first, second, balanced=True)
    kinds = np.char.add(np.char.add(dataset.families, " "), dataset.kinds)[dataset.owners]
    rng = np.random.default_rng(seed)
    known = tuple(
        _neighbourhood(name, rows[labels == name], kinds[labels == name], rows.std(axis=0), rng) for name in names
    )
    rules = in_order(ThresholdRule(tuple(THRESHOLDS[name] for name in names)), NoiseRule())
    return Detector(tuple(names), columns, scorer, known, rules)


def with_gate(
    detector: Detector,
    columns: tuple[Column, ...],
    disguised: Floats,
    honest: Floats,
    seed: int,
    handicaps: Iterable[float],
) -> Iterator[Detector]:
    """Teach a fitted detector a further form of training, without its corpus. Both are rows of `columns`.

    It yields one detector for each of the `handicaps`, by which the gate's odds are divided.
    """
    wider, target = _widened(detector, columns, honest), np.array([detector.labels.index("training")])
    rows = np.vstack([disguised, honest])[:, [columns.index(column) for column in wider.columns]]
    if wider is detector:  # its own examples stand for the other work that it knows
        others = (near.examples * near.scale for near in detector.neighbourhoods if near.label != "training")
        rows = np.vstack([rows, *others])
    gate = boost(rows, np.arange(len(rows)) < len(disguised), _GATE_TREES, seed)

    def scaled(factor: float) -> Trees:
        return replace(gate, bias=gate.bias + np.log([1, factor]))

    for handicap in handicaps:
        doubt = GateRule("in disguise", "training", scaled(len(detector.labels) / (_DOUBT_ODDS * handicap)))
        scorer = Gated(wider.scorer, (scaled(1 / (_ACCUSING_ODDS * handicap)),), target)
        yield replace(wider, scorer=scorer, rules=in_order(*wider.rules, doubt))


def _widened(detector: Detector, columns: tuple[Column, ...], honest: Floats) -> Detector:
    """The same detector with further columns after its own, which its trees and its novelty check ignore.

    Its examples get the median of honest work there, which is what an explanation puts in a trait's place.
    """
    if not (new := [n for n, column in enumerate(columns) if column not in detector.columns]):
        return detector
    usual = np.median(honest[:, new], axis=0).round(2) / _IGNORED
    known = tuple(
        replace(
            near,
            scale=np.append(near.scale, np.full(len(new), _IGNORED)),
            examples=np.hstack([near.examples, np.tile(usual, (len(near.examples), 1))]),
        )
        for near in detector.neighbourhoods
    )
    return replace(detector, columns=(*detector.columns, *(columns[n] for n in new)), neighbourhoods=known)


def boost(rows: Floats, marked: Mask, trees: int, seed: int) -> Trees:
    """Both sides weigh alike. Each split sees few columns, so that no single trait of the simulator decides."""
    from xgboost import XGBClassifier

    booster = XGBClassifier(
        n_estimators=trees,
        max_depth=5,
        learning_rate=0.06,
        subsample=0.8,
        colsample_bytree=0.2,
        colsample_bynode=0.5,
        min_child_weight=min(4, len(rows) / 200),
        max_bin=64,
        n_jobs=1,
        random_state=seed,
    )
    booster.fit(rows, marked, sample_weight=(len(rows) / 2 / np.bincount(marked))[marked.astype(int)])
    found = to_scorer(booster, rows)
    assert isinstance(found, Trees)
    # Four decimals change no answer that matters, and halve the file that `classify` has to read.
    leaves, places = np.unique(found.leaves.round(4), axis=0, return_inverse=True)
    right = np.where(found.left < 0, places.ravel()[np.minimum(found.right, len(places) - 1)], found.right)
    # XGBoost splits at a value of the data, and just below it a value that recurs exactly stays on its side.
    return replace(found, thresholds=np.floor(found.thresholds * 1e4) / 1e4, right=right, leaves=leaves)


def _neighbourhood(label: str, rows: Floats, names: Texts, spread: Floats, rng: np.random.Generator) -> Neighbourhood:
    """A sample of a label's rows. Only what lies farther from it than all but a hundredth of them is unfamiliar."""
    scale, chosen = np.maximum(spread.round(4), 1e-3), rng.permutation(len(rows))[:_EXAMPLES]
    examples = (rows[chosen] / scale).round(2)
    distances = squared_distances(rows / scale, examples)
    distances[chosen, np.arange(len(chosen))] = np.inf
    limit = float(np.quantile(np.sqrt(np.minimum(distances.min(axis=1), 1e6)), 0.99))
    return Neighbourhood(label, scale, examples, tuple(names[chosen].tolist()), max(limit, rows.shape[1] ** 0.5))
