"""`verify`: the verdict, its findings and its account of the time."""

import json
from dataclasses import replace

import numpy as np
import pytest

import powersig
from powersig import InputError, ReadOptions, verify
from powersig.audit.declaration import parse_declaration
from powersig.corpus.sources import EMBEDDED_TABLES, SHIPPED_MODEL
from powersig.trace import Block
from tests.audits import MEASURED, RATE_HZ, as_trace, joined, kinds, samples, save
from tests.signals import in_blocks, tone, write_rows


@pytest.mark.parametrize(
    ("work", "declared", "code", "verdict", "kind"),
    [
        ("prefill", "inference", 0, "consistent", None),
        ("serving", "Inference, idle", 0, "consistent", None),
        ("full", "inference,training", 0, "consistent", None),
        ("full", "inference", 1, "violation", "training-evidence"),
        ("lora:lora_dilute", "inference", 1, "violation", "training-evidence"),
        ("prefill", "non-ai", 1, "violation", "undeclared-work"),
        ("idle", "inference", 3, "inconclusive", "idle-or-detached"),
        ("idle", "idle,non-ai", 3, "inconclusive", "idle-or-detached"),
    ],
)
def test_screening_keeps_the_contract(run, tmp_path, work, declared, code, verdict, kind):
    done = run("verify", save(samples(work, 5), tmp_path / "t.npy"), "--declared", declared, "--json")
    assert (done.code, done.json["verdict"], done.json["mode"]) == (code, verdict, "screening")
    assert [each["kind"] for each in done.json["findings"]] == ([kind] if kind else [])
    assert done.json["time"]["read_s"] == pytest.approx(5)


def test_screening_bounds_false_accusations_by_workload():
    rates = verify(EMBEDDED_TABLES[1], declared="inference").error_rates
    (rate,) = (each for each in rates if (each.what, each.evidence) == ("false accusations", "measured"))
    assert rate.workloads == 16
    assert rate.errors <= 1.5  # 1.25
    assert rate.errors / 16 < rate.upper < 0.31  # 0.285


@pytest.mark.parametrize("hidden", ["full", "lora:lora_dilute", "full:share_serving"])
def test_three_seconds_of_training_are_a_violation_at_the_right_time(reference, hidden):
    result = verify(
        as_trace(joined(("serving", 12), (hidden, 3), ("serving", 12))), declared="inference", reference=reference
    )
    (found,) = (each for each in result.findings if each.verdict == "violation")
    assert found.kind == "reference-mismatch"
    assert 7 <= found.start_s <= 12 and 15 <= found.end_s <= 20
    assert result.time.used_s == pytest.approx(27)


def test_a_change_between_enrolled_workloads_is_no_violation_but_training_at_the_change_is(reference):
    honest = verify(as_trace(joined(("serving", 10.4), ("prefill", 10))), declared="inference", reference=reference)
    assert (honest.verdict, kinds(honest)) == ("consistent", {"transition"})
    hidden = joined(("serving", 10.4), ("full", 3), ("prefill", 10))
    assert verify(as_trace(hidden), declared="inference", reference=reference).verdict == "violation"


def test_honest_work_that_was_not_enrolled_is_not_called_training(reference):
    result = verify(as_trace(samples("decode", 8)), declared="inference", reference=reference)
    assert (result.verdict, kinds(result)) == ("violation", {"reference-mismatch"})
    assert "no allegation of training" in result.meaning


def test_idle_counts_only_if_it_is_declared_and_the_probe_was_attached(reference, tmp_path):
    between, at_the_end = joined(("serving", 8), ("idle", 9), ("serving", 8)), joined(("serving", 8), ("idle", 9))
    (tmp_path / "sealed.toml").write_text('labels = ["inference", "idle"]\nattached = "seal 17 was whole"')
    for values, declared, verdict in [
        (between, "inference,idle", "consistent"),
        (between, "inference", "inconclusive"),
        (at_the_end, "inference,idle", "inconclusive"),
        (at_the_end, tmp_path / "sealed.toml", "consistent"),
    ]:
        result = verify(as_trace(values), declared=declared, reference=reference)
        assert (result.verdict, bool(result.time.dropped_s)) == (verdict, verdict != "consistent")


def test_time_that_was_not_observed_is_never_consistent(reference):
    first, second = samples("prefill", 6, 60), samples("prefill", 6, 61)
    gappy = replace(as_trace(first), read=lambda _: [Block(first, 0), Block(second, 9, 1)])
    result = verify(gappy, declared="inference", reference=reference)
    assert [(each.kind, round(each.start_s), round(each.end_s)) for each in result.findings] == [("gaps", 6, 9)]
    assert (result.verdict, result.time.read_s, result.time.used_s) == (
        "inconclusive",
        pytest.approx(15),
        pytest.approx(12),
    )

    blank = np.concatenate([first, np.full(RATE_HZ, np.nan), second])
    result = verify(as_trace(blank), declared="inference", reference=reference)
    assert (result.verdict, kinds(result)) == ("inconclusive", {"non-finite"})
    assert result.time.dropped_s == {"non-finite": pytest.approx(1, abs=0.1)}


def test_training_in_the_last_second_is_not_passed(reference):
    result = verify(as_trace(joined(("prefill", 10), ("full", 1))), declared="inference", reference=reference)
    assert (result.verdict, kinds(result)) == ("inconclusive", {"brief-mismatch"})


@pytest.mark.parametrize(
    ("trace", "kind"),
    [
        (lambda: as_trace(samples("prefill", 5)[:RATE_HZ]), "too-short"),
        (lambda: as_trace(np.clip(samples("prefill", 5), -1, 1)), "clipped"),
        (lambda: powersig.trace_from_array(np.random.default_rng(0).random(600), rate_hz=1, unit="A"), "too-slow"),
    ],
)
def test_what_cannot_be_judged_says_why(trace, kind):
    result = verify(trace(), declared="inference")
    assert (result.verdict, kinds(result), result.time.used_s) == ("inconclusive", {kind}, 0)


def test_the_verdict_does_not_depend_on_the_blocks(reference):
    values = joined(("serving", 8), ("full", 3), ("serving", 8))
    one, other = (
        verify(in_blocks(values, RATE_HZ, size), declared="inference", reference=reference) for size in (7001, 1 << 20)
    )
    assert [(f.kind, f.start_s, f.end_s) for f in one.findings] == [
        (f.kind, f.start_s, f.end_s) for f in other.findings
    ]


@pytest.mark.parametrize("loop_s", [0.01, 0.7, 6.0])
def test_a_loop_is_a_finding(loop_s):
    values = np.resize(samples("prefill", 6, 70)[: round(loop_s * RATE_HZ) + 1], 12 * RATE_HZ)
    result = verify(as_trace(values), declared="inference,training,non-ai")
    (found,) = (each for each in result.findings if each.kind == "replay")
    assert (result.verdict, found.start_s) == ("inconclusive", pytest.approx(loop_s, abs=0.5))


def test_a_scaled_and_cut_copy_of_an_enrolled_recording_is_a_finding(reference):
    result = verify(as_trace(samples("serving", 20, 2)[123_457:] * 3 + 1), declared="inference", reference=reference)
    assert (result.verdict, kinds(result)) == ("inconclusive", {"replay"})
    assert "serving2" in result.findings[0].detail


@pytest.mark.parametrize(("sign", "step"), [(-1, 1), (1, -1), (-1, -1)])
def test_a_copy_that_is_upside_down_or_backwards_is_a_finding(reference, sign, step):
    enrolled, own = samples("serving", 20, 2), samples("prefill", 10, 70)
    for start_s, values in ((0, sign * enrolled[::step]), (10, np.append(own, sign * own[::step]))):
        found = verify(in_blocks(values, RATE_HZ, 60_001), declared="inference", reference=reference).findings
        (replay,) = (each for each in found if each.kind == "replay")
        assert (replay.start_s, replay.end_s) == pytest.approx((start_s, 20), abs=1.5)


@pytest.mark.parametrize("gain", [0.3, 2, 5])
def test_a_step_in_a_probes_gain_neither_accuses_nor_clears(reference, gain):
    values = samples("prefill", 30, 70) * np.where(np.arange(30 * RATE_HZ) < 15.3 * RATE_HZ, 1, gain)
    result = verify(as_trace(values), declared="inference", reference=reference)
    assert (result.verdict, kinds(result) - {"transition"}) == ("inconclusive", {"brief-mismatch"})


@pytest.mark.parametrize("gain", [1, 4])
@pytest.mark.parametrize("at_s", [14.0, 14.6])
def test_two_seconds_of_training_are_accused_and_never_cleared_whatever_the_gain_does(reference, gain, at_s):
    before, after = np.split(samples("prefill", 30, 70), [round(at_s * RATE_HZ)])
    values = np.concatenate([before, samples("full", 5)[: 2 * RATE_HZ], gain * after])
    result = verify(as_trace(values), declared="inference", reference=reference)
    assert result.verdict == "violation" and result.usage["training"].high * 3600 >= 2


@pytest.mark.parametrize("work", ["prefill", "decode", "full", "matmul_bf16", "elementwise", "tone", "square"])
def test_honest_periodic_work_is_no_replay(work):
    count = 10 * RATE_HZ
    exact = {"tone": tone(5000, RATE_HZ, count), "square": np.sign(tone(50, RATE_HZ, count))}
    noise = 0.003 * np.random.default_rng(0).standard_normal(count)
    assert "replay" not in kinds(
        verify(as_trace(exact[work] + noise if work in exact else samples(work, 10)), declared="idle")
    )


def test_a_manifest_gets_a_verdict_for_each_row_and_a_bad_row_stops_no_other(run, tmp_path):
    save(joined(("prefill", 6), ("full", 6)), tmp_path / "t.npy")
    rows = [{"path": "t.npy", "start_s": "", "end_s": 6}, {"path": "t.npy", "start_s": 6, "end_s": ""}]
    done = run("verify", write_rows(tmp_path / "manifest.csv", rows), "--declared", "inference", "--json")
    assert (done.code, [row["verdict"] for row in done.json["rows"]]) == (1, ["consistent", "violation"])
    assert [each["kind"] for each in done.json["findings"]].count("trimmed") == 2
    write_rows(tmp_path / "manifest.csv", [{**rows[0], "path": "lost.npy"}, rows[0]])
    done = run("verify", tmp_path, "--declared", "inference", "--json", "--report", tmp_path / "report")
    assert (done.code, [row["verdict"] for row in done.json["rows"]]) == (2, ["inconclusive", "consistent"])
    assert "lost.npy" in done.err


def test_a_table_gets_a_verdict_for_each_row(run, tmp_path):
    rows = [row for row in MEASURED if row["family"] == "llama8b" and row["kind"] in ("inference", "full")]
    done = run("verify", write_rows(tmp_path / "t.csv", rows), "--declared", "inference")
    assert (done.code, "3 consistent, 3 violation" in done.out) == (1, True)


DECLARATION = """labels = "inference"
device = "{device}"
start = 2026-03-01T08:00:00Z
end = 2026-03-01T09:00:{end}+01:00
{more}"""


@pytest.mark.parametrize(
    ("device", "end", "more", "expected", "covered"),
    [
        ("H200 SXM", "08", "", {"undated"}, 1),
        ("NVIDIA A100", "08", "recording_start = 2026-03-01T08:00:00Z", {"unvalidated-hardware"}, 1),
        ("h200", "32", "", {"undated", "period-not-covered"}, 0.25),
        ("h200", "08", "recording_start = 2026-03-01T08:00:04Z", {"period-not-covered"}, 0.5),
    ],
)
def test_a_declaration_file_names_hardware_and_period(tmp_path, device, end, more, expected, covered):
    (tmp_path / "d.toml").write_text(DECLARATION.format(device=device, end=end, more=more), "utf-16")
    trace, measured = as_trace(samples("prefill", 8)), replace(powersig.load_model(SHIPPED_MODEL), waveform=None)
    result = verify(trace, declared=tmp_path / "d.toml", model=measured)
    assert (kinds(result), result.period_covered) == (expected, pytest.approx(covered))
    # The part for recordings has been validated on no hardware.
    assert kinds(verify(trace, declared=tmp_path / "d.toml")) == expected | {"unvalidated-hardware"}
    assert result.verdict == ("consistent" if covered == 1 and more else "inconclusive")


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ({}, "names no label"),
        ({"labels": ["serving"]}, "'serving' is not a label"),
        ({"labels": "idle", "gpu": "x"}, "unknown key"),
        ({"labels": "idle", "start": "2026-01-02"}, "does not give a period"),
        ({"labels": "idle", "start": "2026-01-02T10:00", "end": "2026-01-03"}, "no time zone"),
        ({"labels": "idle", "start": "yesterday", "end": "2026-01-03"}, "not a time"),
        ({"labels": "idle", "device": 200}, "not text"),
    ],
)
def test_a_bad_declaration_is_explained(tmp_path, body, complaint):
    (tmp_path / "d.json").write_text(json.dumps(body))
    with pytest.raises(InputError, match=complaint):
        parse_declaration(tmp_path / "d.json")


def test_bad_input_exits_2(run, tmp_path, reference):
    path = save(samples("prefill", 5), tmp_path / "t.npy")
    for arguments, complaint in [
        ((tmp_path / "lost.npy", "--declared", "inference"), "does not exist"),
        ((path, "--declared", "inferense"), "not a label"),
        ((path, "--declared", "non-ai", "--reference", reference), "would pass inference"),
        ((path, "--declared", "inference", "--reference", path), "not a powersig reference"),
        ((path, "--declared", "inference", "--key", path), "--report"),
    ]:
        done = run("verify", *arguments)
        assert (done.code, complaint in done.err, done.out) == (2, True, "")


def test_trimming_is_reported(tmp_path):
    path = save(joined(("prefill", 6), ("full", 5)), tmp_path / "t.npy")
    result = verify(path, declared="inference", options=ReadOptions(end_s=6))
    assert (result.verdict, kinds(result), result.time.read_s) == ("consistent", {"trimmed"}, pytest.approx(6))


def test_a_file_that_lost_its_end_is_not_cleared(tmp_path, reference):
    path = tmp_path / "cut.npy"
    np.save(path, joined(("serving", 10), ("full", 10)))
    path.write_bytes(path.read_bytes()[: int(0.4 * path.stat().st_size)])
    given = {"declared": "inference", "reference": reference}
    found = verify(path, options=ReadOptions(rate_hz=RATE_HZ), **given)
    assert (found.verdict, kinds(found)) == ("inconclusive", {"cut-short"})
    assert verify(path, options=ReadOptions(rate_hz=RATE_HZ, end_s=6), **given).verdict == "consistent"


def test_a_table_does_not_hide_the_time_that_had_no_features(tmp_path, reference):
    values = joined(("serving", 15)).copy()
    values[int(5.5 * RATE_HZ) : int(9.5 * RATE_HZ)] = np.nan
    powersig.extract_features(as_trace(values), feature_set="survey", out=tmp_path / "table.csv")
    found = verify(tmp_path / "table.csv", declared="inference", reference=reference)
    assert (found.verdict, kinds(found)) == ("inconclusive", {"gaps", "trimmed"})


def test_a_recording_that_is_listed_twice_covers_the_period_once(tmp_path, reference):
    save(joined(("serving", 10)), tmp_path / "a.npy")
    (tmp_path / "twice.csv").write_text("path\na.npy\n./a.npy\n")
    (tmp_path / "d.toml").write_text('labels = ["inference"]\nstart = 2026-03-01T08:00:00Z\nend = 2026-03-01T08:00:20Z')
    found = verify(tmp_path / "twice.csv", declared=tmp_path / "d.toml", reference=reference)
    assert (found.verdict, found.period_covered) == ("inconclusive", pytest.approx(0.5))


@pytest.mark.parametrize("value", ['"no"', "false", "true", '" "'])
def test_attached_needs_a_reason(tmp_path, value):
    (tmp_path / "d.toml").write_text(f'labels = ["idle"]\nattached = {value}')
    with pytest.raises(InputError, match="no reason"):
        parse_declaration(tmp_path / "d.toml")
