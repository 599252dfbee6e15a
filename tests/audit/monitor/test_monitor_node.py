"""`monitor` on a whole node: what its log is bound to, what it may skip, and what it hands over."""

import math
import shutil
import threading
import urllib.request
from datetime import timedelta

import pytest
from prometheus_client.parser import text_string_to_metric_families

import powersig
from powersig import InputError, ReadOptions, check, monitor, verify
from tests.audits import kinds
from tests.node_logs import BEGAN, declaration, readings, steady_gpus, steady_reference, write_log
from tests.signals import write_rows

IN_UTC = ReadOptions(timezone="UTC")
DAY = timedelta(days=1)


@pytest.fixture
def watch(tmp_path, keys):
    """Monitor a finished file into one signed log."""

    def watch(path, declared="inference", options=IN_UTC, **more):
        signed = {"log": tmp_path / "log", "key": keys[0].private_key}
        return monitor(
            path, declared=declared, reference=steady_reference(), options=options, follow=False, **signed, **more
        )

    return watch


def hiding(seconds=900, seed=0):
    gpus = steady_gpus(3, seconds, seed)
    gpus[2][300:700] += 200
    return gpus


def outline(findings):
    return sorted((f["kind"], f["verdict"], f["device"] or "", f["start"] or "", f["end"] or "") for f in findings)


@pytest.mark.parametrize("follow", [False, True])
def test_it_finds_on_each_gpu_what_verify_finds(tmp_path, follow):
    gpus = hiding()
    gpus[0][400:500] = math.nan
    path, events = write_log(tmp_path / "n.csv", gpus), []
    given = {"declared": declaration(tmp_path / "d.json", 1000, gpus=4), "reference": steady_reference()}
    watched = monitor(path, on_event=events.append, follow=follow, give_up_s=1, options=IN_UTC, **given)
    verified = verify(path, options=IN_UTC, **given)
    assert outline(each for each in events if each["event"] == "closed") == outline(map(vars, verified.findings))
    assert [(d.device, d.verdict) for d in watched.devices] == [(d.device, d.verdict) for d in verified.devices]
    for label, used in verified.usage.items():
        assert watched.usage[label].gpu_hours == pytest.approx(used.gpu_hours, abs=1e-3)


def test_another_month_does_not_cover_the_period(watch, tmp_path):
    declared = declaration(tmp_path / "d.json", 300, BEGAN.replace(month=9))
    result = watch(write_log(tmp_path / "n.csv", steady_gpus(2, 300)), declared)
    assert (result.verdict, result.findings["period-not-covered"]) == ("inconclusive", 2)


def test_the_next_days_file_is_read_from_its_start_however_long_its_header(watch, tmp_path):
    def write(gpus, began):
        header, *lines = write_log(tmp_path / "n.csv", gpus, began).read_text().splitlines()
        header += "".join(f", clocks_event_reasons.some_long_name_{n}" for n in range(20))
        (tmp_path / "n.csv").write_text("\n".join([header, *(line + ", Not Active" * 20 for line in lines)]) + "\n")
        return tmp_path / "n.csv"

    assert watch(write(steady_gpus(3, 800), BEGAN)).verdict == "consistent"
    result = watch(write(hiding(seed=1), BEGAN + DAY))
    assert (result.verdict, result.time.read_s) == ("violation", pytest.approx(2700))


def test_another_channel_is_not_skipped_and_the_log_names_each(watch, tmp_path):
    path = write_log(tmp_path / "n.csv", hiding())
    assert [watch(path, options=ReadOptions(channel=each)).verdict for each in "02"] == ["consistent", "violation"]
    assert all(f'"channel":"{each}"' in (tmp_path / "log").read_text() for each in "02")


def test_a_file_that_grew_is_taken_up_and_the_period_is_then_covered(watch, tmp_path):
    gpus, declared = steady_gpus(2, 900), declaration(tmp_path / "d.json", 900)
    assert watch(write_log(tmp_path / "n.csv", [own[:500] for own in gpus]), declared).verdict == "inconclusive"
    result = watch(write_log(tmp_path / "n.csv", gpus), declared)
    assert (result.verdict, result.time.read_s) == ("consistent", pytest.approx(800))
    assert result.usage["inference"].gpu_hours == pytest.approx(0.5, abs=0.001)


@pytest.mark.parametrize("follow", [False, True])
def test_a_monitor_that_is_stopped_partway_clears_nothing(tmp_path, follow):
    path, stop = tmp_path / "n.csv", threading.Event()
    gpus = steady_gpus(1, 150_000)
    gpus[0][200:300] = math.nan
    write_log(path, gpus)

    def on_event(event):
        if event.get("kind") == "gaps":
            stop.set()

    given = {"declared": "inference", "reference": steady_reference(), "follow": follow}
    result = monitor(path, on_event=on_event, stop=stop, **given)
    assert ("stopped-early" in result.findings) == (result.time.read_s < 149_999)
    stop.set()
    assert monitor(path, stop=stop, **given).verdict == "inconclusive"


def test_a_log_is_bound_to_its_samples(watch, tmp_path, keys):
    gpus, given = hiding(), {"public_key": keys[0].public_key}
    watch(path := write_log(tmp_path / "n.csv", gpus))
    found = check(tmp_path / "log", recording=shutil.copy(path, tmp_path / "moved.csv"), **given)
    assert (found.status, found.verdict, "holds the samples" in found.passed[-1]) == ("valid", "violation", True)
    assert check(tmp_path / "log", recording=write_log(path, gpus, BEGAN + DAY), **given).status == "invalid"
    gpus[1][444] += 0.01
    assert check(tmp_path / "log", recording=write_log(path, gpus), **given).status == "invalid"
    with pytest.raises(InputError, match="is missing"):
        check(tmp_path / "log", recording=tmp_path / "lost.csv", **given)


def test_a_report_is_made_from_a_log_alone(run, watch, tmp_path, keys):
    path = write_log(tmp_path / "n.csv", hiding())
    verified = verify(path, declared="inference", reference=steady_reference(), options=IN_UTC)
    watch(path)
    path.unlink()
    done = run("report", tmp_path / "log", "--out", tmp_path / "report", "--key", keys[0].private_key, "--json")
    assert (done.code, outline(done.json["findings"])) == (1, outline(map(vars, verified.findings)))
    found = check(tmp_path / "report", public_key=keys[0].public_key, recording=tmp_path / "log")
    assert (found.status, found.verdict, found.problem) == ("valid", "violation", None)


@pytest.mark.parametrize("full_paths", [False, True])
def test_evidence_checks_after_its_folder_is_moved_and_a_lost_file_is_called_missing(tmp_path, keys, full_paths):
    (old := tmp_path / "old").mkdir()
    logs = [write_log(old / f"{n}.csv", [readings(300, 200, n)], BEGAN + n * DAY) for n in range(2)]
    write_rows(old / "manifest.csv", [{"path": each if full_paths else each.name} for each in logs])
    powersig.save_reference(steady_reference(), old / "r.json")
    signed = {"report": old / "report", "key": keys[0].private_key}
    result = verify(old / "manifest.csv", declared="inference", reference=old / "r.json", **signed)
    assert "unreadable" not in kinds(result)
    new = old.rename(tmp_path / "new")
    given = {"public_key": keys[0].public_key, "recording": new / "manifest.csv", "reference": new / "r.json"}
    assert check(new / "report", **given).status == "valid"
    (new / "1.csv").unlink()
    with pytest.raises(InputError, match=r"1\.csv.*is missing"):
        check(new / "report", **given)


def test_metrics_exist_before_the_first_finding_and_claim_no_distance(tmp_path):
    scrapes, direct = [], urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def on_event(event):
        scrapes.append(event.get("metrics_port") or scrapes[0])
        if event["event"] in ("started", "ended"):
            with direct.open(f"http://127.0.0.1:{scrapes[0]}/metrics") as answer:
                families = text_string_to_metric_families(answer.read().decode())
            scrapes.append({(s.name, *sorted(s.labels.values())): s.value for each in families for s in each.samples})

    path = write_log(tmp_path / "n.csv", hiding())
    monitor(path, declared="inference", reference=steady_reference(), follow=False, metrics_port=0, on_event=on_event)
    first, last = scrapes[1], scrapes[-1]
    mismatches = ("reference-mismatch", "violation")
    assert (first["powersig_findings_total", *mismatches], math.isnan(first["powersig_distance",])) == (0, True)
    assert [last["powersig_device_findings_total", f"GPU {n}", *mismatches] for n in range(3)] == [0, 0, 1]


def test_a_run_that_skips_a_violation_still_ends_with_it(watch, tmp_path):
    gpus = hiding(1500)
    assert watch(write_log(tmp_path / "n.csv", [own[:1000] for own in gpus])).verdict == "violation"
    for _ in range(2):
        result = watch(write_log(tmp_path / "n.csv", gpus))
        assert (result.verdict, result.findings) == ("violation", {})
        assert result.warnings[-1] == "earlier runs on these samples found reference-mismatch"


def test_the_same_file_again_changes_nothing(watch, tmp_path, keys):
    path = write_log(tmp_path / "n.csv", steady_gpus(2, 600))
    first, again, third = (watch(path) for _ in range(3))
    assert [(each.verdict, each.findings, each.usage) for each in (again, third)] == [
        ("consistent", {}, first.usage)
    ] * 2
    assert check(tmp_path / "log", public_key=keys[0].public_key).verdict == "consistent"
    assert watch(write_log(tmp_path / "n.csv", steady_gpus(2, 600))).time.read_s == 0
    assert powersig.report_log(tmp_path / "log", out=tmp_path / "report").verdict == "consistent"


@pytest.mark.parametrize(("rate_hz", "level_w", "verdict"), [(1, 300, "inconclusive"), (1 / 30, 75, "consistent")])
def test_a_meter_with_no_reference_gives_what_verify_gives(tmp_path, monkeypatch, rate_hz, level_w, verdict):
    monkeypatch.setattr("powersig.audit.monitor.watch._CHECKPOINT_S", 0)
    gpus, events = [readings(75, 600, 1, 1), [*readings(75, 400, 2, 1), *readings(level_w, 200, 3, 1)]], []
    path, log = write_log(tmp_path / "n.csv", [each[:300] for each in gpus], rate_hz=rate_hz), tmp_path / "log"
    given = {"declared": declaration(tmp_path / "d.json", device="NVIDIA H100"), "options": IN_UTC}
    assert monitor(path, follow=False, log=log, **given).verdict == "consistent"
    verified = verify(write_log(path, gpus, rate_hz=rate_hz), **given)
    watched = [monitor(path, follow=False, log=log, on_event=events.append, **given) for _ in range(2)]
    for found in (verified, *watched, powersig.report_log(log, tmp_path / "report")):
        assert (found.verdict, found.ceiling.operations) == (verdict, pytest.approx(verified.ceiling.operations, 0.05))
        for label, used in verified.usage.items():
            assert found.usage[label].gpu_hours == pytest.approx(used.gpu_hours, abs=1e-3)
    assert {each["kind"] for each in events if "kind" in each} == kinds(verified)
