"""A model of a corpus that lacks much."""

import pandas as pd
import pytest

import powersig
from powersig.corpus.sources import EMBEDDED_TABLES

QUICK = {"folds": 2, "shuffles": 1, "jobs": 1}


@pytest.fixture(scope="module")
def rows():
    return pd.read_csv(EMBEDDED_TABLES[0]).query("kind != 'evasion'")


def test_the_card_says_what_the_corpus_lacks(rows):
    whole, without = (powersig.train(each, **QUICK).model.card for each in (rows, rows.query("label != 'non-ai'")))
    assert "serving" in " ".join(whole["notes"])
    assert ["non-ai" in " ".join(card["notes"]) for card in (whole, without)] == [False, True]


def test_three_families_seldom_accuse_the_honest_work_of_others(rows):
    models, others = (rows.query(f"label == '{label}'").family.unique() for label in ("training", "non-ai"))
    said = []
    for first in range(0, 12, 3):
        is_known = rows.family.isin([*models[first : first + 3], *others[first : first + 3]])
        model = powersig.train(rows[is_known], **QUICK).model
        said.append(powersig.classify(rows[~is_known], model=model, jobs=1).to_frame())
    said = pd.concat(said, ignore_index=True)
    accused = (said.label == "training").groupby(said["tags.label"]).mean()
    assert accused["inference"] <= 0.15 and accused["non-ai"] <= 0.02 and accused["training"] >= 0.6
