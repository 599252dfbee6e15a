"""Properties of any node, drawn from a seed: its layout changes nothing, and leaving readings out does."""

from datetime import timedelta
from itertools import pairwise

import numpy as np
import pytest

from powersig import ReadOptions, verify
from tests.node_logs import BEGAN, declaration, readings, steady_reference, write_log

SECONDS = 900


def audited(folder, logs, gpus):
    declared = declaration(folder / "declared.json", SECONDS, gpus=gpus)
    return verify(logs, declared=declared, reference=steady_reference(), options=ReadOptions(timezone="UTC"), jobs=1)


def honest(rng):
    return [readings(300, SECONDS, rng.integers(10**4, 10**9)) for _ in range(rng.integers(2, 5))]


def laid_out(folder, gpus, rng):
    """Cut at random into files that may overlap, each in rows or columns, and shuffled."""
    cuts, logs = [0, *sorted(rng.choice(np.arange(10, SECONDS, 10), rng.integers(5), replace=False)), SECONDS], []
    for number, (start, stop) in enumerate(pairwise(cuts)):
        first = int(max(start - rng.choice([0, 0, 7]), 0))
        parts, in_columns = [each[first:stop] for each in gpus], rng.random() < 0.5 and not np.isnan(gpus).any()
        logs.append(write_log(folder / f"{number}.csv", parts, BEGAN + timedelta(seconds=first), in_columns=in_columns))
    return list(rng.permutation(logs))


def outline(result):
    hours = [round(each.gpu_hours * 3600) for device in result.devices for each in device.usage.values()]
    return result.verdict, [(each.device, each.verdict) for each in result.devices], hours


@pytest.mark.parametrize("seed", range(25))
def test_the_layout_changes_neither_devices_nor_hours_nor_verdict(tmp_path, seed):
    gpus = honest(rng := np.random.default_rng(seed))
    if seed % 2:
        start = rng.integers(SECONDS - 200)
        gpus[rng.integers(len(gpus))][start : start + 200] += 250
    whole = audited(tmp_path, [write_log(tmp_path / "whole.csv", gpus)], len(gpus))
    assert whole.verdict == ("violation" if seed % 2 else "consistent")
    assert outline(audited(tmp_path, laid_out(tmp_path, gpus, rng), len(gpus))) == outline(whole)


@pytest.mark.parametrize("seed", range(35))
def test_withholding_more_than_a_stall_is_never_consistent(tmp_path, seed):
    gpus, steps = honest(rng := np.random.default_rng(seed)), np.arange(SECONDS)
    length = round(12 * 40 ** rng.random())
    withheld = [
        steps < length,
        steps >= SECONDS - length,
        np.abs(steps - rng.integers(300, 600)) <= length / 2,
        steps % rng.integers(20, 60) < rng.integers(3, 9),
        steps % rng.integers(2, 5) > 0,
        steps % rng.integers(4, 25) == 0,
        steps >= 0,
    ][seed % 7]
    for each in gpus[: 1 if seed % 7 == 6 else rng.integers(1, len(gpus) + 1)]:
        each[withheld] = np.nan
    assert audited(tmp_path, [write_log(tmp_path / "node.csv", gpus)], len(gpus)).verdict != "consistent"
