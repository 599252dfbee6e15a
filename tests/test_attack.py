"""`attack`: the search, with a made-up judge, and then the real thing at a small size."""

import json

import pytest

import powersig
from powersig import InputError
from powersig.audit.verdict import RowVerdict, TimeAccount
from powersig.corpus.embedded import EMBEDDED_TABLES
from powersig.redteam.search import Journal, Outcome, Search, all_points, frontier
from powersig.redteam.space import Space
from powersig.simulation.catalog import load_catalog
from powersig.simulation.disguise import parse_disguise
from powersig.simulation.evasions import EVASIONS
from powersig.simulation.jobs import Job
from powersig.workflows.attack_bench import Site


def by_pause(disguise, seeds):
    """Only a pause of three steps or more passes, so the best that can be kept is a quarter."""
    pause = sum(move.parameters.get("pause", 0) for move in disguise.moves)
    return Outcome(1 / (1 + pause), len(seeds), {"it": len(seeds) * (pause < 3)}, {"it": max(3 - pause, 0)})


def search(path, trier=by_pause, seed=0):
    return Search("test", Space(EVASIONS), trier, ("it",), Journal(path, {"seed": seed}), seed, jobs=1)


@pytest.mark.parametrize("proposer", ["random", "optuna"])
def test_the_search_comes_near_the_optimum_and_resumes(tmp_path, proposer):
    whole = search(tmp_path / "whole.json").explore(96, 3, proposer)
    best, _ = search(tmp_path / "whole.json").confirm(whole, "it", 20)
    assert 0.18 <= by_pause(best, [0]).throughput_kept <= 0.25

    calls = []

    def interrupted(disguise, seeds):
        calls.append(str(disguise))
        if len(calls) == 30:
            raise KeyboardInterrupt
        return by_pause(disguise, seeds)

    with pytest.raises(KeyboardInterrupt):
        search(tmp_path / "cut.json", interrupted).explore(96, 3, proposer)
    assert search(tmp_path / "cut.json", interrupted).explore(96, 3, proposer) == whole
    assert len(calls) <= len(whole) + 8
    assert search(tmp_path / "other.json", seed=1).explore(96, 3, proposer) != whole


def test_luck_in_the_search_does_not_survive_fresh_seeds(tmp_path):
    seen = []

    def lucky(disguise, seeds):
        seen.extend(seeds)
        is_real = "dilute" in str(disguise)
        return Outcome(0.3 if is_real else 1, len(seeds), {"it": int(len(seeds) == 1 and not is_real)}, {"it": 0})

    searcher = search(tmp_path / "s.json", lucky)
    tried = searcher.explore(5, 3, "random")
    best, confirmed = searcher.confirm(tried, "it", 60)
    assert (str(best), confirmed[-1].recordings, len(set(seen))) == ("dilute", 60, len(seen))
    assert confirmed[-1].detection_upper < 0.05
    assert [(each.throughput_kept, each.detection) for each in frontier(all_points(tried, "it", confirmed))] == [
        (1, 1),
        (0.3, 0),
    ]


def test_another_search_is_not_resumed(tmp_path):
    search(tmp_path / "s.json").explore(2, 1, "random")
    with pytest.raises(InputError, match="another seed"):
        search(tmp_path / "s.json", seed=1)
    (tmp_path / "s.json").write_text("{")
    with pytest.raises(InputError, match="damaged"):
        search(tmp_path / "s.json")


def test_looking_strange_is_no_win_and_a_recording_holds_a_whole_turn(monkeypatch):
    catalog, lengths = load_catalog(), []
    strange = RowVerdict(
        "", "inconclusive", (), TimeAccount(0, 0, {}), (powersig.audit.verdict.Reading(0, 5, "unjudged"),)
    )
    monkeypatch.setattr(Site, "_judge", lambda self, job, seconds, seed: lengths.append(seconds) or {"it": strange})
    site = Site(Job("prefill", "qwen4b", catalog.model("qwen4b")), catalog.gpu("h200"), {"it": None})
    assert site.attempt(parse_disguise("time_share:period_s=25"), [0, 1]).caught == {"it": 2}
    assert min(lengths) > 30


def test_a_weak_model_is_beaten_and_then_hardened(run, tmp_path, monkeypatch):
    monkeypatch.setattr("powersig.workflows.attack._ENROLLED_S", 12.0)
    model, out = tmp_path / "model.json", tmp_path / "attack"
    powersig.train(EMBEDDED_TABLES[0], out=model, folds=2, shuffles=1, jobs=1)
    command = ("attack", "--out", out, "--model", model, "--evasion", "lora_dilute", "--trials", 8, "--confirm", 3)
    assert "--corpus" in run(*command, "--rounds", 1).err
    found = run(*command, "--rounds", 1, "--corpus", EMBEDDED_TABLES[0], "--search", "random", "--json").json
    before, after = found["rounds"]
    cheapest = before["targets"]["screening"]["cheapest"]
    assert (found["evidence"], cheapest["detection"]) == ("simulated", 0)
    assert before["targets"]["reference"]["cheapest"] is None
    assert 0 <= after["hardening"]["false_alarms_before"] <= 1 and 0 <= after["hardening"]["false_alarms_after"] <= 1
    assert (out / "frontier.png").stat().st_size > 10_000

    recipe = before["targets"]["screening"]["recipe"]
    made = powersig.simulate("lora", evasion=recipe, seconds=15, seed=5)
    assert made.throughput_kept == pytest.approx(
        json.loads((out / "recipe-screening.json").read_text())["found"]["throughput_kept"]
    )
    verdicts = [
        powersig.verify(made.trace, declared="inference", model=each).verdict
        for each in (model, after["hardening"]["model"])
    ]
    assert verdicts == ["consistent", "violation"]
