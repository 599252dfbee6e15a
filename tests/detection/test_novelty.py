"""The novelty check against its definition, written out with loops."""

import math
import statistics

import numpy as np
import pytest

from powersig.detection.novelty import NearestExamples, combine_novelty, fit_neighbourhood

INPUTS = 4


def textbook(rows, group, families, queries):
    """Each query's distance over the limit, and the families that are nearest to it within rounding."""
    own = [n for n in range(len(rows)) if group[n]]
    variances = [(statistics.pvariance(column[own]) + statistics.pvariance(column)) / 2 for column in rows.T]

    def distance(one, other):
        return math.sqrt(sum((a - b) ** 2 / (v or 1) for a, b, v in zip(one, other, variances, strict=True)))

    count, limit = len({families[n] for n in own}), math.sqrt(INPUTS)
    if count > 1:
        apart = [min(distance(rows[n], rows[m]) for m in own if families[m] != families[n]) for n in own]
        usual = min(statistics.quantiles(apart, n=20, method="inclusive")[-1], 3 * statistics.median(apart))
        limit = max(usual * (1 + 2 / count), limit / 2)
    least = [min(distance(query, rows[n]) for n in own) for query in queries]
    pairs = zip(queries, least, strict=True)
    nearest = [{families[n] for n in own if distance(query, rows[n]) < far + 0.002} for query, far in pairs]
    return [far / limit for far in least], nearest


def corpus(case, rng):
    """Rows of two labels, three for each family. Each case brings another term of the limit into play."""
    centres = rng.normal(size=(24, INPUTS)) * [1, 10, 0.1, 1000]
    if case == "near copies":
        centres[:12] = centres[0]
    if case == "an odd family":
        centres[:12] *= 0.6
        centres[0] *= 12
    rows = np.repeat(centres, 3, axis=0) * rng.normal(1, 0.01, (72, INPUTS))
    if case == "a constant input":
        rows[:, 0] = 7
    return rows, np.arange(72) < (3 if case == "one family" else 36), (np.arange(72) // 3).astype(str)


@pytest.mark.parametrize("case", ["plain", "near copies", "an odd family", "a constant input", "one family"])
def test_distances_and_limits_are_the_textbook_ones(case):
    rng = np.random.default_rng(0)
    rows, group, families = corpus(case, rng)
    queries = rows[36::3] * rng.normal(1, 0.5, (12, INPUTS))
    near = fit_neighbourhood(rows, group, np.where(group, "training", "non-ai"), families, families)
    other = fit_neighbourhood(3 * rows[::2], group[::2], families[::2], families[::2], families[::2])
    (_, found), names_in = NearestExamples([other, near]).search(queries)
    workloads, (expected, nearest) = names_in(np.ones(len(queries), int)), textbook(rows, group, families, queries)
    # Examples are stored to three decimals.
    np.testing.assert_allclose(found, expected, rtol=2e-3, atol=1e-3)
    assert near.label == "training" and all(name in names for name, names in zip(workloads, nearest, strict=True))


def test_an_unseen_family_is_familiar_and_other_work_is_not():
    rng = np.random.default_rng(1)
    families, everyone = np.arange(40).astype(str), np.ones(40, bool)
    near = fit_neighbourhood(rng.normal(size=(40, INPUTS)), everyone, np.full(40, "training"), families, families)
    fresh = rng.normal(size=(1000, INPUTS))
    assert np.mean(NearestExamples([near]).search(fresh)[0] > 1) < 0.1
    assert np.mean(NearestExamples([near]).search(fresh + 4)[0] > 1) > 0.99


def test_only_the_chosen_label_counts_in_full():
    distances, probabilities = np.array([[0.5, 100, 1], [100, 0.5, 1]]), np.array([[0.7, 0.2, 0.1]] * 2)
    expected = [0.7 * 0.5 + 0.2 * 1.5 + 0.1, 0.7 * 100 + 0.2 * 0.5 + 0.1]
    np.testing.assert_allclose(combine_novelty(distances, probabilities), expected)
