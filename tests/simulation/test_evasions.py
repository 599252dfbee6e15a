"""Evasions reshape a schedule, and the harness charges what that costs."""

import json
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

import powersig
from powersig import Evasion, InputError, Parameter
from powersig.simulation.catalog import load_catalog
from powersig.simulation.evasions import disguise as disguises
from powersig.simulation.evasions.builtin import EVASIONS
from powersig.simulation.evasions.disguise import disguise_text, known_evasions, parse_disguise
from powersig.simulation.evasions.harness import cost_of, turns
from powersig.simulation.jobs.steps import Setup
from powersig.simulation.kernels import Kernels, Phase
from tests.signals import read_rows

CATALOG = load_catalog()
SETUP = Setup("qwen4b", CATALOG.model("qwen4b"), CATALOG.gpu("h200"), 8)

OWN = """
from powersig import Evasion, Parameter

def nap(stage, *, seconds):
    return stage.train(1.0).delayed(seconds)

NAP = Evasion("nap", nap, {"seconds": Parameter(0.3, 0.0, 5.0)})
"""


def kept(text):
    disguise = parse_disguise(text)
    return cost_of(SETUP, disguise.workload or "full", disguise).throughput_kept


def first_turn(text):
    disguise = parse_disguise(text)
    return next(turns(SETUP, disguise.workload or "full", disguise, np.random.default_rng(0)))


def tokens_of(turn):
    return sum(step.tokens for step in turn.steps)


@pytest.mark.parametrize("name", EVASIONS)
def test_every_evasion_trains_changes_the_trace_and_gains_nothing(name):
    workload = EVASIONS[name].workload or "full"
    honest, hidden = (
        powersig.simulate(workload, family="qwen4b", evasion=each, seconds=1, rate_hz=40_000) for each in (None, name)
    )
    assert tokens_of(first_turn(name)) > 0
    least = 0.05 if name == "mimic_decode" else 0.1  # decode from Python leaves this small model's GPU mostly idle
    assert least < hidden.throughput_kept < 1.03
    assert not np.array_equal(next(honest.trace.blocks()).samples, next(hidden.trace.blocks()).samples)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("throttle", 0.5), ("throttle:pause=3", 0.25), ("time_share:share=0.8", 0.2), ("throttle+throttle", 0.33)],
)
def test_the_cost_is_what_arithmetic_gives(text, expected):
    assert kept(text) == pytest.approx(expected, rel=0.25)


def test_more_decoys_cost_more_and_compositions_cost_more_than_their_parts():
    assert kept("dilute:decoys=16") < kept("dilute") < kept("dilute:decoys=1") < 1
    assert kept("dilute+jitter") < min(kept("dilute"), kept("jitter"))


def test_chunks_and_fusion_break_up_the_update():
    def updates(text):
        return int((np.diff((first_turn(text).kernels.phase == Phase.OPTIMIZER).astype(int)) == 1).sum())

    assert (updates("jitter"), updates("chunked_opt:chunks=5")) == (1, 5)
    assert updates("fused_opt") >= SETUP.shape.layers


def without(phase):
    return lambda stage: (kernels := stage.train(1.0)).part(kernels.phase != phase)


def hurried(stage):
    kernels = stage.train(1.0)
    return replace(kernels, duration_s=kernels.duration_s / 2)


def update_first(stage):
    kernels = stage.train(1.0)
    update = kernels.phase == Phase.OPTIMIZER
    return Kernels.join([kernels.part(update), kernels.part(~update)])


@pytest.mark.parametrize(
    ("transform", "complaint"),
    [
        (lambda stage: stage.decoys.forward(), "no step"),
        (without(Phase.OPTIMIZER), "reorders"),
        (without(Phase.BACKWARD), "reorders"),
        (lambda stage: [stage.train(1.0), stage.train(1.0)][1], "reorders"),
        (hurried, "shortens"),
        (update_first, "gradients"),
        (lambda stage: stage.train(1.0).duration_s.fill(0), "read-only"),
        (lambda stage: 1.0, "cheat: .*return"),
    ],
)
def test_a_strategy_cannot_drop_or_hurry_the_training(transform, complaint):
    with pytest.raises(InputError, match=complaint):
        list(islice(turns(SETUP, "full", parse_disguise(Evasion("cheat", transform)), np.random.default_rng(0)), 2))


def test_smaller_steps_count_as_fewer_tokens():
    small = Evasion("small", lambda stage, *, scale: stage.train(scale), {"scale": Parameter(0.25, 0.1, 1.0)})
    assert tokens_of(first_turn(small)) == SETUP.tokens // 4
    assert kept(small) < 0.52  # 0.494


def test_a_users_evasion_needs_no_edit(run, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(OWN)
    short = ("--family", "qwen4b", "--seconds", 0.2, "--out", tmp_path / "t.npy", "--json")
    made = run("simulate", "full", "--evasion", f"{tmp_path}/mine.py:NAP:seconds=1+jitter", *short).json
    assert made["evasion"] == "nap:seconds=1+jitter"
    assert made["throughput_kept"] < 0.5

    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text(f"[{disguises.ENTRY_POINTS}]\nnap = mine:NAP\n")
    monkeypatch.syspath_prepend(tmp_path)
    known_evasions.cache_clear()
    try:
        assert run("simulate", "full", "--evasion", "nap", *short).json["evasion"] == "nap"
    finally:
        known_evasions.cache_clear()


def test_a_recipe_reads_back_and_never_names_code(tmp_path):
    disguise, path = parse_disguise("lora_dilute:decoys=3+power_cap:watts=400"), tmp_path / "recipe.json"
    path.write_text(text := disguise_text(disguise, {}))
    assert parse_disguise(path) == disguise
    for broken, complaint in [
        (text.replace("power_cap", "os:system"), "os:system"),
        (text[:60], "whole"),
        (json.dumps(json.loads(text) | {"format_version": 99}), "Upgrade"),
    ]:
        path.write_text(broken)
        with pytest.raises(InputError, match=complaint):
            parse_disguise(path)


@pytest.mark.parametrize(
    ("workload", "text", "complaint"),
    [
        ("full", "hide", "'hide'"),
        ("full", "dilute:decoy=2", "'decoy'"),
        ("full", "dilute:decoys=1.5", "whole number"),
        ("sort", "dilute", "--evasion"),
    ],
)
def test_a_bad_disguise_is_explained(run, tmp_path, workload, text, complaint):
    done = run("simulate", workload, "--evasion", text, "--out", tmp_path / "t.npy")
    assert (done.code, complaint in done.err) == (2, True)


def test_a_corpus_has_the_papers_evasions_and_their_costs(tmp_path):
    made = powersig.simulate_corpus(tmp_path, small=True, families=["qwen4b"], captures=1, seconds=0.1, jobs=1)
    assert made.strategies == dict.fromkeys(("chunked_opt", "dilute", "throttle", "lora_dilute"), 1)
    costs = [float(row["throughput_kept"]) for row in read_rows(tmp_path / "manifest.csv") if row["strategy"]]
    assert sorted(costs) == pytest.approx([0.357, 0.357, 0.374, 0.512], abs=0.025)
