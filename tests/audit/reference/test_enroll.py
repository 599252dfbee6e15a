"""`enroll`, and the signature check on measured rows and logs."""

import json
from dataclasses import replace

import numpy as np
import pytest

import powersig
from powersig import InputError, enroll, load_reference, verify
from powersig.audit.reference.contents import reference_bytes
from powersig.audit.reference.enrolment import screen
from powersig.corpus.records import Recording, Tags
from powersig.features.extract import Extractor, Windowing
from powersig.features.feature_set import features_of
from powersig.features.survey import SURVEY
from powersig.formats.document import DocumentKind
from tests.audits import MEASURED, as_trace, joined, kinds, samples, save
from tests.node_logs import readings, write_log
from tests.signals import read_rows, write_rows

FAMILIES = sorted({row["family"] for row in MEASURED if row["label"] == "inference"})


def rows_of(family, label):
    return [row for row in MEASURED if (row["family"], row["label"]) == (family, label)]


def test_two_measured_captures_tell_a_familys_inference_from_all_its_training(tmp_path):
    model, honest, hidden = powersig.load_model(powersig.corpus.sources.SHIPPED_MODEL), [], []
    for family in FAMILIES:
        *known, third = rows_of(family, "inference")
        made = enroll(
            write_rows(tmp_path / "e.csv", known), declared="inference", model=model, accept_training_like=True
        )
        table = write_rows(tmp_path / "t.csv", [third, *rows_of(family, "training")])
        first, *others = verify(table, declared="inference", reference=made.reference, model=model).rows
        honest.append(first.verdict == "consistent")
        hidden += [row.verdict == "violation" for row in others]
    assert (len(honest), len(hidden)) == (13, 273)
    assert all(honest) and sum(hidden) >= 272  # 273


def test_real_meter_logs(data, tmp_path):
    rows = [{**row, "path": data / "meter-runs" / row["path"]} for row in read_rows(data / "meter-runs/manifest.csv")]
    accused, caught = [], []
    for workload in sorted({row["workload"] for row in rows if row["label"] == "inference"}):
        own = [row for row in rows if row["workload"] == workload]
        known = write_rows(tmp_path / "known.csv", [row for row in own if int(row["capture"]) <= 6])
        made = enroll(known, declared="inference").reference
        tried = [row for row in own if int(row["capture"]) > 6]
        tried += [row for row in rows if row["workload"] == workload.replace("inference", "training")]
        result = verify(write_rows(tmp_path / "tried.csv", tried), declared="inference", reference=made)
        accused += [row.verdict != "consistent" for row in result.rows[:4]]
        caught += [row.verdict == "violation" for row in result.rows[4:]]
        assert (made.training_like_accepted, "replay" in kinds(result)) == (None, False)
    assert (len(accused), len(caught)) == (24, 60)
    assert sum(accused) == 0 and sum(caught) >= 59


def meter(level_w, seconds, seed):
    return powersig.trace_from_array(np.random.default_rng(seed).normal(level_w, 5, seconds), rate_hz=1, unit="W")


def test_level_matters_to_a_meter_and_gain_not_to_a_probe(reference):
    made = enroll([meter(300, 900, seed) for seed in range(4)], declared="inference").reference
    verdicts = [
        verify(meter(level_w, seconds, 9), declared="inference", reference=made).verdict
        for level_w, seconds in [(300, 3000), (420, 400), (420, 80)]
    ]
    assert verdicts == ["consistent", "violation", "inconclusive"]
    assert kinds(verify(meter(300, 900, 2), declared="inference", reference=made)) == {"replay"}
    assert (
        verify(as_trace(samples("serving", 8, 77) * 40), declared="inference", reference=reference).verdict
        == "consistent"
    )
    assert kinds(verify(meter(300, 400, 9), declared="inference", reference=reference)) == {"too-slow"}


def test_a_thin_reference_warns_of_drift(run, tmp_path):
    table = write_rows(tmp_path / "e.csv", rows_of("llama8b", "inference")[:2])
    done = run("enroll", table, "--declared", "inference", "--out", tmp_path / "r.json", "--json")
    assert (done.code, done.json["evidence"], done.json["workloads"][0]["windows"]) == (0, "measured", 2)
    assert "drift is unmeasured" in done.err
    limits = verify(table, declared="inference", reference=tmp_path / "r.json").limits
    assert any("drift is unmeasured" in limit for limit in limits)


def test_three_named_days_are_held_out_whole(tmp_path):
    rows = [{"path": save(samples("prefill", 6, n), tmp_path / f"{n}.npy"), "day": n // 2} for n in range(6)]
    made = enroll(write_rows(tmp_path / "manifest.csv", rows), declared="inference").reference
    assert [(each.recordings, each.days) for each in made.workloads] == [(6, 3)]
    assert not any("drift" in note for note in made.notes)


def test_poison_stops_enrolment_and_acceptance_is_in_every_report(run, tmp_path):
    paths = [save(samples("serving", 20, seed), tmp_path / f"{seed}.npy") for seed in (1, 2, 3)]
    paths.append(save(joined(("serving", 15), ("full:share_serving", 5)), tmp_path / "poisoned.npy"))
    command = ("enroll", *paths, "--declared", "inference", "--out", tmp_path / "r.json")
    done = run(*command)
    assert (done.code, (tmp_path / "r.json").exists()) == (2, False)
    assert "poisoned.npy from" in done.err and "--accept-training-like" in done.err
    assert "were left out" in run(*command, "--accept-training-like").err
    for work, verdict in (("serving", "consistent"), ("full:share_serving", "violation")):
        result = verify(as_trace(samples(work, 8, 80)), declared="inference", reference=tmp_path / "r.json")
        assert (result.verdict, "accepted-training-like" in kinds(result)) == (verdict, True)


def test_a_few_doubtful_windows_are_left_out_and_stop_nothing():
    model = powersig.load_model(powersig.corpus.sources.SHIPPED_MODEL)
    honest, odd = (
        next(
            iter(
                Extractor(
                    as_trace(samples(work, 8, 80)),
                    Windowing(model.extended(SURVEY), hop_s=1, needed=features_of(model.extended(SURVEY).columns)),
                )
            )
        )
        for work in ("serving", "full")
    )
    windows = [replace(odd if n == 50 else honest, start_s=n, end_s=n + 5) for n in range(200)]
    screened = screen([Recording("r", Tags(), ())], [windows], ["inference"], model, "r", accept=False)
    assert [each.start_s for each in screened.windows[0]] == [*range(46), *range(55, 200)]
    assert screened.accepted == 0 and "r from 50 s" in screened.notes[0]


def test_a_reference_that_passes_training_says_so(tmp_path):
    rows = [row for row in rows_of("llama8b", "training") if row["kind"] == "lora"]
    made = enroll(write_rows(tmp_path / "e.csv", rows), declared="inference", accept_training_like=True).reference
    assert made.training_like_accepted == 3
    assert made.known_training_passing and made.workloads[0].passes_for_training == 1


@pytest.mark.parametrize("odd", ["idle", "decode"])
def test_an_odd_recording_changes_no_distance(odd):
    usual = [as_trace(samples("serving", 20, seed), f"serving{seed}") for seed in (1, 2, 3)]
    plain, mixed = (
        enroll(traces, declared="inference,idle").reference
        for traces in (usual, [*usual, as_trace(samples(odd, 8), odd)])
    )
    honest = as_trace(samples("serving", 8, 80))
    before, after = (verify(honest, declared="inference", reference=each).rows[0].readings for each in (plain, mixed))
    assert [each.distance for each in before] == pytest.approx([each.distance for each in after], abs=0.1)


def test_a_higher_false_alarm_rate_clears_less():
    known = [meter(300, 1000, seed) for seed in range(5)]
    made = (enroll(known, declared="inference", false_alarm_rate=rate).reference for rate in (0.01, 0.1, 0.25))
    found = [verify(meter(300, 9000, 9), declared="inference", reference=each).rows[0].readings for each in made]
    loose, usual, strict = (np.mean([each.state != "agrees" for each in own]) for own in found)
    assert loose == usual < 0.1 and usual < strict < 0.25


@pytest.mark.parametrize(
    ("inputs", "complaint"),
    [
        (lambda: [as_trace(samples("idle", 6))], "noise alone"),
        (lambda: [as_trace(samples("prefill", 5)[:1000])], "too short"),
        (lambda: [as_trace(np.tile(samples("prefill", 5), 2))], "loops"),
        (lambda: [meter(300, 120, 0)], "too little"),
        (lambda: [as_trace(samples("prefill", 5)), "lost.npy"], "does not exist"),
    ],
)
def test_what_cannot_be_enrolled_is_explained(inputs, complaint):
    with pytest.raises(InputError, match=complaint):
        enroll(inputs(), declared="inference")


def test_the_file_reads_back_and_damage_is_refused(reference, tmp_path):
    loaded, path = load_reference(reference), tmp_path / "r.json"
    text = reference.read_bytes()
    assert reference_bytes(loaded) == text
    crooked = json.loads(reference_bytes(replace(loaded, workloads=loaded.workloads[:1])))
    for content, complaint in [
        (text[:-50], "damaged or cut"),
        (text.replace(b'"loads":', b'"loads":1', 1), "checksum"),
        (text.replace(b'"format_version":3', b'"format_version":4'), "Upgrade"),
        (json.dumps(crooked).encode(), "do not fit"),
        (DocumentKind("reference", 1, "").encode({"labels": 3}), "damaged"),
    ]:
        path.write_bytes(content)
        with pytest.raises(InputError, match=complaint):
            load_reference(path)


@pytest.mark.parametrize(("batches", "advised"), [((8, 8), []), ((1, 2), []), ((4, 16), ["batch 8, sequence 512"])])
def test_only_a_load_that_the_manifest_lacks_is_advised(tmp_path, batches, advised):
    logs = [write_log(tmp_path / f"{n}.csv", [readings(200 + 200 * n, 300, n)]) for n in (0, 1)]
    rows = [
        {"path": log, "workload": "chat", "batch": n, "sequence": 512} for log, n in zip(logs, batches, strict=True)
    ]
    for own, expected in ((rows, advised), (rows[:1], [])):
        advice = enroll(write_rows(tmp_path / "manifest.csv", own), declared="inference").reference.advice
        assert [each.split("Record ")[-1] for each in advice if "load" in each] == expected


def test_what_could_be_disguised_training_is_not_enrolled():
    hidden = as_trace(samples("full:dilute:decoys=30", 20, 5))
    with pytest.raises(InputError, match="look like training"):
        enroll(hidden, declared="inference")
    assert enroll(hidden, declared="inference", accept_training_like=True).reference.training_like_accepted


def test_what_only_the_simulated_part_takes_for_training_is_left_out(monkeypatch):
    model = powersig.load_model()
    (honest,) = Extractor(as_trace(samples("serving", 5, 80)), Windowing(model.feature_set()))
    windows = [replace(honest, start_s=5 * n, end_s=5 * n + 5) for n in range(20)]
    said = model.predict_windows(windows)
    said.probabilities[7:9] = [1, 0, 0]
    monkeypatch.setattr(type(model), "predict_windows", lambda *_: said)
    given = [Recording("r", Tags(), ())], [windows], ["inference"], model, "r"
    said.parts[7:9] = "waveform"
    screened = screen(*given, accept=False)
    assert len(screened.windows[0]) == 18 and "r from 35 s" in screened.notes[0]
    said.parts[7:9] = "both"
    with pytest.raises(InputError, match="look like training"):
        screen(*given, accept=False)
