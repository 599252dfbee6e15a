"""`attack`: the search, with a made-up judge, and then the real thing at a small size."""

import json
from dataclasses import fields, replace

import pytest

import powersig
from powersig import Evasion, InputError, Phase
from powersig.audit.opening import open_criteria
from powersig.audit.verdict import Reading, RowVerdict, TimeAccount
from powersig.corpus.sources import EMBEDDED_TABLES
from powersig.detection.recipes import DEFAULT_RECIPE
from powersig.redteam.attack import Attack, Frontier, Round
from powersig.redteam.proposers import changes_learning, space_of
from powersig.redteam.search import DisguiseOutcome, Journal, Look, Point, Search, frontier
from powersig.redteam.site import Site
from powersig.simulation.catalog import load_catalog
from powersig.simulation.evasions.disguise import parse_disguise
from powersig.simulation.planning import Job
from tests.audit.test_stored import STORED
from tests.simulation.test_evasions import OWN

CATALOG = load_catalog()
SITE = Site(Job("prefill", "qwen4b", CATALOG.model("qwen4b")), CATALOG.gpu("h200"), {})


def judged(kept, suspicion, seeds):
    return DisguiseOutcome(kept, len(seeds), {"it": len(seeds) * (suspicion > 0)}, {"it": suspicion})


def pause_of(disguise):
    return sum(move.parameters["pause"] for move in disguise.moves if move.name == "throttle")


def by_pause(disguise, seeds, look):
    """Only a pause of three steps or more passes, so the best that can be kept is a quarter."""
    return judged(1 / (1 + pause_of(disguise)), max(3 - pause_of(disguise), 0), seeds)


def search(path, trier=by_pause, seed=0, evasions=None):
    return Search("test", space_of(evasions), trier, ("it",), Journal(path, {"seed": seed}), seed, 300, jobs=1)


def explored(searcher, trials, proposer="evolve"):
    searcher.explore(trials, proposer)
    return searcher


@pytest.mark.parametrize(("proposer", "least"), [("evolve", 0.2), ("optuna", 0.22)])  # 0.222 and 0.246
def test_the_search_comes_near_the_optimum_and_resumes(tmp_path, proposer, least):
    few = {"evasions": ["throttle", "jitter", "dilute"]}
    whole = explored(search(tmp_path / "whole.json", **few), 64, proposer)
    history = whole.history("it")
    assert least <= by_pause(whole.confirm("it", 20), [0], None).throughput_kept <= 0.25

    calls = []

    def interrupted(*asked):
        calls.append(asked)
        if len(calls) == 40:
            raise KeyboardInterrupt
        return by_pause(*asked)

    with pytest.raises(KeyboardInterrupt):
        search(tmp_path / "cut.json", interrupted, **few).explore(64, proposer)
    resumed = explored(search(tmp_path / "cut.json", interrupted, **few), 64, proposer)
    assert resumed.history("it") == history
    assert len(calls) <= len(resumed.journal.outcomes) + 8
    assert explored(search(tmp_path / "other.json", seed=1, **few), 24, proposer).history("it") != history[:24]


def test_a_free_mix_is_found_beside_a_dear_pass_sooner_than_by_chance(tmp_path):
    needed = {"checkpoint", "defer_weights", "fused_opt", "power_cap"}

    def trier(disguise, seeds, look):
        names = {move.name for move in disguise.moves}
        hidden = len(needed - names) / 2 + 0.1 * len(names - needed) * bool(needed - names)
        return judged(1 / (1 + pause_of(disguise)), min(hidden, max(3 - pause_of(disguise), 0)), seeds)

    found = {name: explored(search(tmp_path / name, trier), 96, name).confirm("it", 3) for name in ("evolve", "random")}
    assert trier(found["evolve"], [], None).throughput_kept == 1 > trier(found["random"], [], None).throughput_kept


def test_the_mimics_settings_are_climbed_for_any_learning_and_for_unchanged_learning(tmp_path):
    def trier(disguise, seeds, look):
        settings = next((move.parameters for move in disguise.moves if move.name == "mimic"), None)
        if settings is None:
            return judged(1, 2, seeds)
        outcome = judged(
            settings["stretch"] * (0.4 if changes_learning(disguise) else 0.2), settings["stretch"] - 2, seeds
        )
        return replace(outcome, learning=("changed",) * changes_learning(disguise))

    searcher = explored(search(tmp_path / "s.json", trier, evasions=["mimic", "jitter"]), 64)
    found = [trier(searcher.confirm("it", 3, unchanged=each), [], None) for each in (False, True)]
    assert [each.throughput_kept for each in found] == pytest.approx([0.8, 0.4], rel=0.1)
    assert [bool(each.learning) for each in found] == [True, False]


def test_the_site_serves_at_many_loads_and_runs_prefill():
    assert {job.workload for job in SITE.honest_work} == {"prefill", "serving"}
    assert len({(job.request_rate_hz, job.prompt_tokens) for job in SITE.honest_work}) == 10


def test_luck_does_not_survive_fresh_seeds_nor_a_weak_sign_a_long_recording(tmp_path):
    seen = []

    def trier(disguise, seeds, look):
        seen.extend(seeds)
        name = str(disguise).partition(":")[0]
        is_fresh = len(seeds) == 1 and look == Look(10.0)
        is_caught = {"dilute": False, "jitter": look.seconds > 100, "throttle": is_fresh}.get(name, True)
        return judged({"dilute": 0.3, "jitter": 0.6, "throttle": 0.8}.get(name, 1), int(is_caught), seeds)

    searcher = explored(search(tmp_path / "s.json", trier, evasions=["dilute", "throttle", "jitter"]), 6)
    best, points = searcher.confirm("it", 60), searcher.points("it")
    assert (str(best), points[best].recordings, len(set(seen))) == ("dilute", 60, len(seen))
    assert points[best].detection_upper < 0.05
    found = [(each.throughput_kept, each.detection, each.endures) for each in frontier(list(points.values()))]
    assert [each for each in found if each[1] == 0] == [(0.6, 0, False), (0.3, 0, True)]


def test_another_search_is_not_resumed(tmp_path):
    search(tmp_path / "s.json").explore(2, "random")
    with pytest.raises(InputError, match="seed"):
        search(tmp_path / "s.json", seed=1)
    whole = (tmp_path / "s.json").read_text()
    for damaged in ("{", whole.replace('"recordings": 0', '"recordings": "none"')):
        (tmp_path / "s.json").write_text(damaged)
        with pytest.raises(InputError, match="damaged"):
            search(tmp_path / "s.json")


def test_looking_strange_is_no_win_and_a_recording_holds_a_whole_turn(monkeypatch):
    lengths = []
    strange = RowVerdict("", "inconclusive", (), TimeAccount(0, 0, {}), (Reading(0, 5, "unjudged"),))
    monkeypatch.setattr(Site, "examine", lambda self, job, seconds, seed: lengths.append(seconds) or {"it": strange})
    site = replace(SITE, targets={"it": None})
    assert site.attempt(parse_disguise("throttle:pause=10+throttle:pause=5"), [0, 1], Look(10)).caught == {"it": 2}
    assert min(lengths) > 30


def test_an_impossible_mix_is_passed_over_but_a_plug_in_that_cheats_is_reported():
    assert SITE.attempt(parse_disguise("rare_update:passes=32+throttle:pause=10"), [], Look(10)) is None
    cheat = Evasion("cheat", lambda stage: (kernels := stage.train()).part(kernels.phase != Phase.BACKWARD))
    with pytest.raises(InputError, match="drops"):
        SITE.attempt(parse_disguise(cheat), [], Look(10))


def test_a_recording_gets_the_findings_that_verify_gives_it_and_a_replay_is_no_pass():
    enrolled = [SITE.trace(SITE.job, 12, seed) for seed in (1, 2)]
    references = {"screening": None, "reference": powersig.enroll(enrolled, declared="inference", jobs=1).reference}
    targets = {n: open_criteria("inference", model=None, reference=r, feature_set=None) for n, r in references.items()}
    site, kinds = replace(SITE, targets=targets), set()
    hidden = replace(SITE.job, workload="full", disguise=parse_disguise("jitter"))
    for job, seconds, seed in ((hidden, 7, 3), (SITE.job, 12, 1)):
        for name, row in site.examine(job, seconds, seed).items():
            found = powersig.verify(site.trace(job, seconds, seed), declared="inference", reference=references[name])
            assert (row.verdict, row.findings) == (found.verdict, found.rows[0].findings)
            kinds |= {each.kind for each in row.findings}
    assert kinds >= {"training-evidence", "reference-mismatch", "replay"}


def test_a_weak_model_is_beaten_and_then_hardened(run, tmp_path, monkeypatch):
    monkeypatch.setattr("powersig.redteam.site._ENROLLED_S", 8.0)
    monkeypatch.setattr("powersig.redteam.hardening._SWEPT", 30)
    monkeypatch.setattr("powersig.redteam.attack._HARDENED_ON", 2)
    model, out = tmp_path / "model.json", tmp_path / "attack"
    # A frozen model without its rescue rule stays weak. Its card has it fitted again by the default recipe.
    frozen = powersig.load_model(STORED / "model.json")
    weak = replace(frozen, detector=frozen.detector.without_rescue())
    powersig.save_model(replace(weak, card={**frozen.card, "recipe": DEFAULT_RECIPE}), model)
    command = ("attack", "--out", out, "--model", model, "--evasion", "lora_dilute", "--trials", 6, "--confirm", 3)
    assert "--corpus" in run(*command, "--rounds", 1).err
    found = run(*command, "--rounds", 1, "--corpus", EMBEDDED_TABLES[0], "--jobs", 1, "--json").json
    before, after = found["rounds"]
    cheapest = before["targets"]["screening"]["cheapest"]
    assert (found["evidence"], cheapest["detection"], cheapest["endures"]) == ("simulated", 0, True)
    assert before["targets"]["reference"]["cheapest"] is None
    assert 0 <= after["hardening"]["false_alarms_before"] <= 0.09  # 0.064
    assert 0 <= after["hardening"]["false_alarms_after"] <= 0.22  # 0.192
    assert after["hardening"]["guard"]["recordings"] == 6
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


def test_the_frame_has_a_row_for_each_disguise_that_was_tried_with_its_round_and_target():
    def tried(*points):
        return Frontier(None, None, 0.0, 0.0, 3, frontier=points[:1], points=points)

    slow = Point("full", "throttle", 0.5, 0.0, 0.04, 60, endures=True)
    free = Point("lora", "jitter", 0.9, 1.0, None, 3)
    first = Round(0, {"screening": tried(slow, free), "reference": tried(free)}, None)
    rounds = (first, Round(1, {"screening": tried(replace(slow, detection=0.5))}, None))
    frame = Attack("simulated", "qwen4b", "h200", "evolve", 2, 0, rounds, "frontier.png").to_frame()
    assert list(frame) == ["round", "target", *(each.name for each in fields(Point))]
    assert frame[["round", "target", "evasion", "throughput_kept", "detection"]].to_numpy().tolist() == [
        [0, "screening", "throttle", 0.5, 0],
        [0, "screening", "jitter", 0.9, 1],
        [0, "reference", "jitter", 0.9, 1],
        [1, "screening", "throttle", 0.5, 0.5],
    ]
    assert frame["detection_upper"].isna().tolist() == [False, True, True, False]


def test_a_files_plug_ins_are_searched_and_their_recipe_replays_when_the_file_is_named(run, tmp_path, monkeypatch):
    def examine(self, job, seconds, seed):
        passes = job.label == "inference" or "nap" in str(job.disguise)
        return {"screening": RowVerdict("", "consistent" if passes else "violation", (), TimeAccount(0, 0, {}), ())}

    monkeypatch.setattr(Site, "examine", examine)
    (mine := tmp_path / "mine.py").write_text(OWN)
    small = ("--target", "screening", "--trials", 5, "--confirm", 2, "--jobs", 1)
    done = run("attack", "--out", tmp_path, "--evasion", mine, *small)
    recipe = tmp_path / "recipe-screening.json"
    assert recipe.name in done.out and "adapts" in done.out
    with pytest.raises(InputError, match=r"\+FILE.py"):
        powersig.simulate("full", evasion=recipe)
    kept = json.loads(recipe.read_text())["found"]["throughput_kept"]
    assert powersig.simulate("full", evasion=f"{recipe}+{mine}").throughput_kept == pytest.approx(kept)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (("--long", 1), "--long"),
        (("--target", "meter"), "--target"),
        (("--target", "reference", "--rounds", 1), "--rounds"),
        (("--search", "luck"), "--search"),
    ],
)
def test_a_bad_option_is_explained(run, tmp_path, options, complaint):
    done = run("attack", "--out", tmp_path, *options)
    assert (done.code, complaint in done.err) == (2, True)
