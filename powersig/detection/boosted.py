"""The recipe for large corpora of waveforms, and the gate that teaches it disguises. Both are boosted trees."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from msgspec import structs

from powersig.corpus.dataset import Dataset, Mask
from powersig.detection.estimators import (
    to_scorer,
)
from powersig.detection.model import Detector
from powersig.detection.novelty import sample_neighbourhood
from powersig.detection.rules import GateRule, NoiseRule, ThresholdRule, in_order
from powersig.detection.scorers import Cascade, ClassScorer, Gated, Trees
from powersig.features.feature_set import Column, column_values
from powersig.features.rescue_rules import RescueRule
from powersig.trace import Floats

# Chosen on held-out simulated families and the real timelines, so that each label is given to a few percent
# of other work. Inference needs most, as training that shows no structure passes for it.
_BOOSTED_THRESHOLDS = {"training": 0.75, "inference": 0.9, "non-ai": 0.85}
# Non-AI work gets half the prior odds of the other labels, or steady decode would too often be in doubt.
_OTHER_ODDS = 0.5
_TREES, _EASY_TREES, _GATE_TREES = 600, 350, 320
_LEARNING, _FASTEST = 40.0, 0.12  # the rate times the number of trees, and the highest rate
# A family with this many times the median family's rows is fitted apart. Left in, the world's many language models
# lowered the AUC on real timelines.
_CROWDING = 3
_CROWD_ODDS = {"inference": 6.0, "training": 1.0}  # serving is by far the commonest work
# A gate withholds another label at these odds for a disguise, and below them leaves honest work near a threshold alone.
# Looking like a disguise is a weak ground to accuse, so its odds add to those of training only after division by the
# second number. Both are a judgement.
_DISGUISE_ODDS, _ACCUSING_ODDS = 0.25, 16.0
_IGNORED = 1024.0  # a scale at which a column adds nothing to a distance


def fit_boosted(seed: int, dataset: Dataset, columns: tuple[Column, ...], rule: RescueRule | None) -> Detector:
    """Boosted trees in two stages, and a threshold for each label. It takes no rescue rule.

    Families that would crowd out the variety of the others stay out of the second stage, and get a gate for each label.
    """
    rows, labels = column_values(columns, dataset.features, dataset.values), dataset.labels[dataset.owners]
    names, is_ai = np.unique(labels).tolist(), labels != "non-ai"
    scorer: ClassScorer
    if len(names) == 2:
        scorer = boost(rows, labels == names[1], _TREES, seed)
    else:
        _, family, sizes = np.unique(dataset.families[dataset.owners][is_ai], return_inverse=True, return_counts=True)
        crowds = is_ai.copy()
        crowds[is_ai] = sizes[family] > _CROWDING * np.median(sizes)
        crowds &= len(set(labels[crowds])) == len(set(labels[is_ai & ~crowds])) == 2
        first = boost(rows, ~is_ai, _EASY_TREES, seed).times_odds(_OTHER_ODDS)
        second = boost(rows[is_ai & ~crowds], labels[is_ai & ~crowds] == "training", _TREES, seed)
        scorer = Cascade(names.index("non-ai"), first, second, balanced=True)
        for label, odds in _CROWD_ODDS.items() if crowds.any() else ():
            used = crowds | (labels != label)
            gate = boost(rows[used], labels[used] == label, _GATE_TREES, seed).times_odds(odds)
            scorer = Gated(scorer, (gate,), np.array([names.index(label)]))
    kinds = np.char.add(np.char.add(dataset.families, " "), dataset.kinds)[dataset.owners]
    rng, spread, known = np.random.default_rng(seed), rows.std(axis=0), []
    for name in names:
        own = labels == name
        known.append(sample_neighbourhood(name, rows[own], kinds[own], spread, rng.permutation(int(own.sum()))))
    rules = in_order(ThresholdRule(tuple(_BOOSTED_THRESHOLDS[name] for name in names)), NoiseRule())
    return Detector(tuple(names), columns, scorer, tuple(known), rules)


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
    for handicap in handicaps:
        doubt = GateRule("in disguise", "training", gate.times_odds(len(detector.labels) / (_DISGUISE_ODDS * handicap)))
        scorer = Gated(wider.scorer, (gate.times_odds(1 / (_ACCUSING_ODDS * handicap)),), target)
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
        learning_rate=min(_LEARNING / trees, _FASTEST),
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
    return structs.replace(found, thresholds=np.floor(found.thresholds * 1e4) / 1e4, right=right, leaves=leaves)
