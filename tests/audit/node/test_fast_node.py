"""A node at 10 Hz, with what real logs have: idle GPUs, stalls, and rows that are staggered."""

import numpy as np
import pytest

import powersig
from powersig import InputError, ReadOptions, verify
from tests.audits import kinds
from tests.node_logs import declaration, write_log
from tests.signals import write_rows

IN_UTC = ReadOptions(timezone="UTC")


def gpu(seed, *parts):
    """Made-up watts for each (work, seconds) in turn."""
    rng, made = np.random.default_rng(seed), []
    for work, seconds in parts:
        noise, is_busy = rng.normal(size=10 * seconds), np.arange(10 * seconds) % 17 < 14
        works = {"idle": 70 + 0.1 * noise, "warm": 77 + 0.1 * noise, "serve": 420 + 12 * noise}
        made.append(works.get(work, np.where(is_busy, 640, 200) + 10 * noise))
    return np.concatenate(made)


def node(path, *gpus):
    return write_log(path, gpus, rate_hz=10)


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    """Of serving alone, and of serving and training with idle before and after."""
    folder, rows = tmp_path_factory.mktemp("fast"), []
    for work, label in (("serve", "inference"), ("train", "training")):
        gpus = (gpu(n, ("idle", 40), (work, 120), ("idle", 40)) for n in range(4 * len(rows), 4 * len(rows) + 4))
        rows.append({"path": node(folder / f"{work}.csv", *gpus), "workload": work, "label": label})
    both = powersig.enroll(write_rows(folder / "m.csv", rows), declared="inference,training,idle").reference
    alone = node(folder / "alone.csv", *(gpu(10 + n, ("serve", 120)) for n in range(4)))
    return powersig.enroll(alone, declared="inference").reference, both


def test_idle_that_was_enrolled_with_a_job_is_not_counted_as_that_job(tmp_path, references):
    log = node(tmp_path / "n.csv", gpu(20, ("idle", 120)), gpu(21, ("warm", 120)), gpu(22, ("serve", 60), ("idle", 60)))
    declared = declaration(tmp_path / "d.json", labels=["inference", "idle"], budget={"training": 0.01})
    result = verify(log, declared=declared, reference=references[1])
    assert (result.verdict, result.usage["training"].gpu_hours) == ("consistent", 0)
    assert result.usage["idle"].gpu_hours * 3600 == pytest.approx(300, abs=2)


def test_idle_that_was_never_enrolled_is_neither_accused_nor_cleared(tmp_path, references):
    log = node(tmp_path / "n.csv", gpu(20, ("idle", 120)))
    found = [verify(log, declared=each, reference=references[0]).verdict for each in ("inference,idle", "inference")]
    assert found == ["inconclusive"] * 2


@pytest.mark.parametrize("parts", [[("serve", 36), ("train", 24)], [("serve", 40), ("train", 10), ("serve", 40)]])
def test_training_too_brief_for_an_alarm_is_not_cleared(tmp_path, references, parts):
    result = verify(node(tmp_path / "n.csv", gpu(30, *parts)), declared="inference", reference=references[0])
    assert result.verdict != "consistent"


@pytest.mark.parametrize("stall_s, kind", [(2, None), (3, "stall"), (5, "stall"), (12, "gaps")])
def test_a_stall_costs_only_its_own_seconds(tmp_path, references, stall_s, kind):
    values = gpu(40, ("serve", 120))
    values[60 : 60 + 10 * stall_s] = np.nan  # what comes before it is too short for a window
    given = {"declared": declaration(tmp_path / "d.json", 120), "reference": references[0], "options": IN_UTC}
    result, lost_s = verify(node(tmp_path / "n.csv", values), **given), stall_s * bool(kind)
    assert (result.verdict == "consistent", kinds(result) - {"period-not-covered"}) == (stall_s < 10, {kind} - {None})
    assert result.time.used_s == pytest.approx(120 - lost_s, abs=0.2)
    assert result.usage["training"].high * 3600 == pytest.approx(lost_s, abs=0.2)
    assert powersig.monitor(tmp_path / "n.csv", follow=False, **given).verdict == result.verdict


def test_a_logger_that_keeps_stalling_is_not_cleared(tmp_path, references):
    values = np.where(np.arange(3000) % 200 < 140, gpu(41, ("serve", 300)), np.nan)
    result = verify(node(tmp_path / "n.csv", values), declared="inference", reference=references[0])
    assert (result.verdict, result.time.used_s) == ("inconclusive", pytest.approx(210, abs=1))


@pytest.mark.parametrize("period_s, verdict", [(58, "consistent"), (75, "violation")])
def test_training_counts_only_if_it_reaches_into_the_period(tmp_path, references, period_s, verdict):
    log, declared = (
        node(tmp_path / "n.csv", gpu(50, ("serve", 62), ("train", 60))),
        declaration(tmp_path / "d.json", period_s),
    )
    assert verify(log, declared=declared, reference=references[0], options=IN_UTC).verdict == verdict


def test_samples_in_place_of_the_log_are_a_mistake_and_no_forgery(tmp_path, references, keys):
    path, signed = node(tmp_path / "n.csv", gpu(60, ("serve", 40))), {"key": keys[0].private_key}
    powersig.monitor(path, declared="inference", reference=references[0], log=tmp_path / "log", follow=False, **signed)
    powersig.report_log(tmp_path / "log", tmp_path / "report", **signed)
    with pytest.raises(InputError, match="has to be the log"):
        powersig.check(tmp_path / "report", public_key=keys[0].public_key, recording=path)
