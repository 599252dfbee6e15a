"""What a report's page says, and how it and a fleet's page look in a real browser."""

import base64
import html
import io
import json
import re
from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest
from matplotlib.image import imread

import powersig
from powersig.audit.verdict import KINDS, Finding, Sensitivity
from powersig.formats.document import sha256
from powersig.report import phrases, trace_plots
from powersig.report.findings import wording_of
from powersig.report.page import render_verification
from tests.audits import MEASURED, as_trace, samples
from tests.node_logs import BEGAN, as_meter, declaration, readings, real_run, steady_gpus, steady_reference, write_log
from tests.report.browser import chromium
from tests.signals import write_rows

HOSTILE = "<img src=x onerror=alert(1)>\"'<b>"
WHO = {"site": "Hall B, node 17", "operator": "The operator", "auditor": "The inspectorate"}
DAY_S = 86_400


def words(page, section="<main>"):
    """The text of a page, or of one of its sections."""
    text = page.decode() if isinstance(page, bytes) else (page / "report.html").read_text()
    part = text.partition(section)[2] if section == "<main>" else text.partition(f'<section id="{section}"')[2]
    return " ".join(
        html.unescape(re.sub(r"<[^>]*>", "", part if "<" in section else part.split("</section>")[0])).split()
    )


def audit(folder, logs, seconds=None, began=BEGAN, **declared):
    declared = declaration(folder / "declared.json", seconds, began, **declared)
    options = powersig.ReadOptions(timezone="UTC")
    return powersig.verify(logs, declared=declared, reference=steady_reference(), report=folder, options=options)


def rendered(result, folder, **changes):
    document = json.loads((folder / "report.json").read_text())
    return render_verification(replace(result, **changes), document, steady_reference(), lambda _: None)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    return audit(folder, write_log(folder / "log.csv", steady_gpus(8, 600)), 600, gpus=8, **WHO), folder


@pytest.fixture(scope="module")
def violation(tmp_path_factory):
    """GPUs 2 and 5 draw 500 W from 08:10 to 08:20, and GPU 2 draws 150 W from 08:30 to the end."""
    folder, gpus = tmp_path_factory.mktemp("violation"), steady_gpus(8, 2400)
    gpus[2][600:1200], gpus[5][600:1200] = readings(500, 600, 11), readings(500, 600, 12)
    gpus[2][1800:] = readings(150, 600, 13)
    return audit(folder, write_log(folder / "log.csv", gpus, in_columns=True), 2400, gpus=8, **WHO), folder


@pytest.fixture(scope="module")
def week(tmp_path_factory):
    """Ten minutes on each of five days, of seven of the eight GPUs."""
    folder = tmp_path_factory.mktemp("week")
    logs = [
        write_log(folder / f"{day}.csv", steady_gpus(7, 600, day), BEGAN + timedelta(days=day), in_columns=True)
        for day in (0, 1, 2, 5, 6)
    ]
    return audit(folder, logs, 7 * DAY_S, BEGAN.replace(hour=0), gpus=8, **WHO), folder


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    """Markup, and text with no end, wherever a stranger can put some."""
    folder, long = tmp_path_factory.mktemp("hostile"), HOSTILE + "W" * 300_000
    name = write_log(folder / f"{HOSTILE}.csv", [readings(500, 600, 0)]).name
    write_rows(folder / "node.csv", [{"path": name, "device": HOSTILE + "W" * 2000}])
    known = [write_log(folder / f"k{n}.csv", [readings(300, 900, n)]).name for n in range(1, 4)]
    write_rows(folder / "known.csv", [{"path": each, "workload": HOSTILE} for each in known])
    made = powersig.enroll(folder / "known.csv", declared="inference").reference
    declared = declaration(folder / "d.json", **dict.fromkeys([*WHO, "device", "note"], long), gpus=[long, "\u202e"])
    return powersig.verify(folder / "node.csv", declared=declared, reference=made, report=folder), folder


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as tab:
        yield tab


@pytest.mark.parametrize(
    ("case", "verdict", "dates", "step"),
    [
        ("clean", "Consistent", "1 March 2026, 08:00:00 to 08:10:00 UTC", "no action"),
        (
            "violation",
            "Violation: work that was not enrolled ran on GPUs 2 and 5",
            "08:00 to 08:40",
            "Ask the operator",
        ),
        ("week", "Inconclusive: there are no readings at all for GPU 7", "to 8 March 2026, 00:00", "missing GPUs"),
    ],
)
def test_the_first_screen_says_who_where_which_when_the_verdict_and_what_next(tab, request, case, verdict, dates, step):
    tab.open(request.getfixturevalue(case)[1] / "report.html")
    assert all(each in tab.text("#summary") for each in (*WHO.values(), "GPUs 0 to 7", dates))
    assert tab.text("h1").startswith(verdict) and step in tab.text("#summary ol")
    assert tab.boxes("#summary")[0]["bottom"] < tab.boxes(".lane")[0]["bottom"] < 720
    assert tab.each("section", "e.id") == ["summary", "map", "findings", "usage", "certainty", "detail"]


@pytest.mark.parametrize("case", ["violation", "week", "hostile"])
def test_a_page_loads_nothing_and_fits_a_phone_and_paper(tab, request, case):
    page = request.getfixturevalue(case)[1] / "report.html"
    for width, media in ((1280, "screen"), (375, "screen"), (680, "print")):
        tab.open(page, width, media=media)
        assert [each["request"]["url"] for each in tab.heard("Network.requestWillBeSent")] == [page.as_uri()]
        assert not tab.heard("Log.entryAdded") and not tab.overflows()
    assert not any(tab.each(".scroll", "e.scrollWidth > e.clientWidth"))


def test_a_report_prints_on_a_few_sheets_with_the_detail_on_its_own(tab, violation):
    tab.open(violation[1] / "report.html", media="print")
    assert tab.each("#detail", "getComputedStyle(e).breakBefore") == ["page"]
    assert set(tab.each("figure, tr", "getComputedStyle(e).breakInside")) == {"avoid"}
    assert 3 <= len(re.findall(rb"/Type /Page\b", tab.pdf())) <= 7


def test_the_map_is_red_where_and_when_other_work_ran(tab, violation):
    tab.open(violation[1] / "report.html", height=900)
    pixels = imread(io.BytesIO(tab.screenshot()))
    red = set()
    for gpu, box in enumerate(tab.boxes(".lane")):
        for minute in (2, 7, 12, 17, 28, 32, 38):
            r, _, b = pixels[round(box["top"] + 9), round(box["left"] + box["width"] * minute / 40), :3]
            assert abs(r - b) > 0.2
            red |= {(gpu, minute)} if r > b else set()
    assert red == {(2, 12), (2, 17), (5, 12), (5, 17), (2, 32), (2, 38)}
    labels = dict(tab.each(".map text", "[e.textContent, e.getBoundingClientRect()].map(v => v.x + v.width / 2 || v)"))
    assert labels["08:20"] == pytest.approx(box["left"] + box["width"] / 2, abs=2)


def test_a_week_shows_its_gaps_once_for_all_gpus(tab, week):
    tab.open(week[1] / "report.html")
    assert tab.each(".map text", "e.textContent") == [f"{day} Mar" for day in range(1, 8)]
    assert tab.each(".lane:last-of-type rect", "e.getAttribute('class')") == ["missing"]
    assert tab.text("#findings").count("GPUs 0 to 6 3 March 2026, 08:10 to 6 March 2026, 08:00 UTC 3 days") == 1
    assert len(tab.boxes(".finding")) == 3 < len(week[0].findings) / 10


def test_a_strangers_text_stays_text_and_cannot_push_the_verdict_away(tab, hostile):
    tab.open(hostile[1] / "report.html")
    assert not tab.boxes("img, b, script") and not tab.heard("Page.javascriptDialogOpening")
    assert all(HOSTILE[:20] in tab.text(part) for part in ("h1", "dl", ".map", ".comparison", "#detail"))
    assert "\\u202e" in tab.text("dl") and tab.boxes(".banner")[0]["bottom"] < 720
    assert (hostile[1] / "report.html").stat().st_size < 100_000


def test_a_fleets_page_leads_to_the_worst_node(tab, clean, violation, tmp_path):
    nodes = {"fine": clean[1] / "log.csv", f"../{HOSTILE}#?": violation[1] / "log.csv", "lost": "nowhere.csv"}
    write_rows(tmp_path / "nodes.csv", [{"node": name, "path": path} for name, path in nodes.items()])
    powersig.fleet(
        tmp_path / "nodes.csv", declared="inference", reference=steady_reference(), report=tmp_path / "f", jobs=1
    )
    page = (tmp_path / "f").rename(tmp_path / "moved") / "fleet.html"
    for width in (375, 1280):
        tab.open(page, width)
        assert not (tab.overflows() or tab.heard("Log.entryAdded") or tab.boxes("img, b"))
    assert tab.text("h1") == "Violation: the claim was broken on 1 of 3 nodes"
    assert tab.each(".nodes td:first-child", "e.innerText") == [f"../{HOSTILE}#?", "lost", "fine"]
    tab.click("a")
    assert tab.text("h1").endswith("ran on GPUs 2 and 5")


def test_like_findings_are_merged_and_unlike_work_is_drawn_beside_the_enrolled(violation):
    found, page = words(violation[1], "findings"), (violation[1] / "report.html").read_text()
    assert found.count("Work that was not enrolled ran") == 1 < len(violation[0].findings)
    assert re.search(r"GPUs 2 and 5\s?1 March 2026, 08:09:20 to 08:20:40 UTC", found)
    means = [(side, round(float(w), -1)) for side, w in re.findall(r"(Enrolled|Observed): .*?, ([\d.]+) W on", found)]
    assert means == [("Enrolled", 300), ("Observed", 500), ("Enrolled", 300), ("Observed", 150)]
    assert re.search(r"It draws (49\d|50\d) W on average, against \d+ to \d+ W", found)
    curves = re.findall(r'<path class="(?:enrolled|observed)" d="M(.*?)h0', page)[:2]
    enrolled, observed = (np.mean([100 - float(point.split(",")[1]) for point in each.split()]) for each in curves)
    assert observed / enrolled == pytest.approx(500 / 300, rel=0.02)  # so they share an axis that starts at zero


def test_a_violation_that_alleges_no_training_explains_itself(violation):
    said = words(violation[1], "summary")
    assert "that is the violation" in said and "it may be training, or honest work that nobody enrolled" in said
    assert not re.search("allegation|signs of training|optimizer|window|classifier", said)


def test_training_is_alleged_only_where_the_classifier_saw_it_within_a_mismatch(violation):
    result, folder = violation

    def summary(gpu, start_s):
        row = result.rows[gpu]
        seen = Finding("training-evidence", "consistent", "seen", row.source, start_s, start_s + 100, row.device)
        rows = tuple(replace(each, findings=(*each.findings, seen)) if each is row else each for each in result.rows)
        return words(rendered(result, folder, rows=rows, findings=(*result.findings, seen)), "summary")

    assert "pattern of training in it on GPU 5" in summary(5, 700)
    assert all("pattern of training" not in summary(*place) for place in ((5, 2000), (0, 700)))


def test_bounds_sensitivity_and_the_adapting_attacker_are_put_in_words(clean):
    result, folder = clean
    said = words(rendered(result, folder, sensitivity=Sensitivity(statement="Ten minutes would show.")), "certainty")
    assert "In 4 measured trials on honest work, this test accused none" in said
    assert f"no higher than {1 - 0.05 ** (1 / 4):.0%}" in said and "Ten minutes would show." in said
    assert "do not cover an attacker who adapts" in said and "only the cheapest found" in said


@pytest.mark.parametrize("verdict", ["violation", "inconclusive", "consistent"])
def test_a_kind_of_finding_that_the_page_does_not_know_is_shown_by_its_name_and_detail(clean, verdict):
    result, folder = clean
    new = Finding("bent-cable", verdict, "the cable is bent", device="GPU 3")
    page = rendered(result, folder, verdict=verdict, findings=(*result.findings, new))
    assert "“bent cable” for GPU 3" in words(page, "findings") and "The cable is bent." in words(page, "findings")
    assert ("bent cable" in words(page, "summary")) == (verdict != "consistent")


def test_every_kind_that_can_change_a_verdict_has_plain_words_and_advice():
    wordings = {kind: wording_of(kind, verdicts[0]) for kind, verdicts in KINDS.items()}
    assert [kind for kind, each in wordings.items() if not (each.meaning and each.advice)] == []


def test_a_reference_that_was_extended_shows_its_history(violation, tmp_path):
    powersig.save_reference(steady_reference(), parent := tmp_path / "parent.json")
    made = powersig.enroll([as_meter(readings(500, 900, n), f"hot{n}") for n in (7, 8, 9)], extend=parent).reference
    powersig.verify(violation[1] / "log.csv", declared="inference", reference=made, report=tmp_path)
    assert "has been revised once" in words(tmp_path, "certainty")
    assert re.search(rf"Revision 1\s?Added hot7.*{sha256(parent.read_bytes())}", words(tmp_path, "detail"))


def test_brief_stretches_that_add_up_are_one_finding_that_says_so(tmp_path):
    gpus = steady_gpus(2, 7200, 5)
    for start_s in range(600, 7000, 700):
        gpus[1][start_s : start_s + 20] += 12
    result = audit(tmp_path, write_log(tmp_path / "log.csv", gpus, in_columns=True))
    summed = [each for each in result.findings if each.verdict == "violation"]
    assert len(summed) > 3 and "ran on GPU 1 " in words(tmp_path, "summary")
    assert all("innocent" in words(tmp_path, part) for part in ("summary", "findings"))
    assert f"This happened {len(summed)} times" in words(tmp_path, "findings") and "Enrolled:" in words(tmp_path)


def test_what_narrows_a_clean_verdict_is_on_the_first_screen(clean, tmp_path):
    options = powersig.ReadOptions(channel="3", end_s=400)
    log = clean[1] / "log.csv"
    powersig.verify(log, declared="inference", reference=steady_reference(), options=options, report=tmp_path)
    assert all(each in words(tmp_path, "summary") for each in ("Consistent", "were not examined", "only part of"))


def test_work_outside_the_period_is_a_note_and_a_budget_stands_beside_its_hours(violation, tmp_path):
    began = BEGAN + timedelta(minutes=1)
    audit(tmp_path, violation[1] / "log.csv", 360, began, budget={"inference": 0.5})
    assert "Violation: more work ran than the budget allows" in words(tmp_path, "summary")
    assert "Outside the declared period, work that was not enrolled ran on GPUs 2 and 5" in words(tmp_path, "findings")
    page = (tmp_path / "report.html").read_text()
    assert 'class="against"' not in page and re.search(r"Budget.*Inference 0.8 .*0.5", words(tmp_path, "usage"))


def test_a_monitors_log_alone_gives_the_same_first_screen_and_map(violation, tmp_path):
    folder, log = violation[1], tmp_path / "audit.log"
    terms = {"declared": folder / "declared.json", "reference": steady_reference()}
    powersig.monitor(folder / "log.csv", log=log, follow=False, options=powersig.ReadOptions(timezone="UTC"), **terms)
    powersig.report_log(log, tmp_path)
    assert words(tmp_path, "summary").partition("Violation")[2] == words(folder, "summary").partition("Violation")[2]
    assert words(tmp_path, "map") == words(folder, "map") and "It draws" in words(tmp_path, "findings")


def test_real_runs_name_exactly_the_gpu_that_trained(data, tmp_path):
    work = "mask_rcnn_pytorch_inference"
    known = [as_meter(real_run(data, work, n), f"known{n}") for n in range(1, 7)]
    gpus = [real_run(data, work, n)[:900] for n in (7, 8, 9)] + [real_run(data, "resnet50_pytorch_training", 1)[:900]]
    made = powersig.enroll(known, declared="inference").reference
    powersig.verify(write_log(tmp_path / "log.csv", gpus), declared="inference", reference=made, report=tmp_path)
    assert "Violation: work that was not enrolled ran on GPU 3 " in words(tmp_path, "summary")


def test_the_page_of_a_long_and_troubled_audit_stays_small(violation):
    """Ten days in which each of 80 GPUs changes its work every two minutes, with 20,000 findings."""
    result, folder = violation
    first, found = result.devices[0], next(each for each in result.findings if each.verdict == "violation")
    turns = tuple(
        replace(first.activity[0], start_s=at, end_s=at + 120, label=("inference", "unobserved")[at // 120 % 2])
        for at in range(0, 10 * DAY_S, 120)
    )
    devices = tuple(replace(first, device=f"GPU {n}", activity=turns if n < 8 else turns[:9]) for n in range(80))
    findings = tuple(
        replace(found, source="", device=f"GPU {n % 80}", start_s=43 * n, end_s=43 * n + 9, start=None, detail=str(n))
        for n in range(20_000)
    )
    page = rendered(result, folder, devices=devices, findings=findings, period=replace(result.period, end_s=10 * DAY_S))
    assert len(page) < 2_500_000 and "And 19,992 more" in words(page, "findings")
    assert "the worst 64 of 80 GPUs" in words(page, "map")


def test_a_manifests_channel_is_the_one_that_a_meters_signed_page_draws(violation, keys, tmp_path):
    write_rows(tmp_path / "m.csv", [{"path": violation[1] / "log.csv", "channel": "5", "start_s": 600, "end_s": 1200}])
    terms = {"declared": "inference", "reference": steady_reference()}
    powersig.verify(tmp_path / "m.csv", report=tmp_path / "r", key=keys[0].private_key, **terms)
    assert re.search(r"GPU 5, .*Observed: what ran, (49\d|50\d) W", words(tmp_path / "r", "findings"))
    assert (
        powersig.check(tmp_path / "r", public_key=keys[0].public_key, recording=tmp_path / "m.csv", **terms).status
        == "valid"
    )


def test_a_manifests_channel_is_the_one_that_a_probes_signed_page_plots(reference, keys, tmp_path, monkeypatch):
    serving, training = samples("serving", 7, 50), samples("full", 7)
    np.save(tmp_path / "both.npy", np.column_stack([serving, training]))
    np.save(tmp_path / "second.npy", training)
    second = powersig.open_trace(tmp_path / "both.npy", powersig.ReadOptions(rate_hz=50_000)).channels[1]
    drawn, envelope = [], trace_plots.relative_envelope
    monkeypatch.setattr(trace_plots, "relative_envelope", lambda window: drawn.append(window) or envelope(window))
    for name, channel in (("both", second), ("second", "")):
        write_rows(tmp_path / "m.csv", [{"path": f"{name}.npy", "channel": channel, "rate_hz": 50_000}])
        folder, key = tmp_path / name, keys[0].private_key
        powersig.verify(tmp_path / "m.csv", declared="inference", reference=reference, report=folder, key=key)
    pictures = [
        re.findall(r'base64,(.*?)"', (tmp_path / each / "report.html").read_text()) for each in ("both", "second")
    ]
    assert pictures[0] == pictures[1] and base64.b64decode(pictures[0][0]).startswith(b"\x89PNG")
    assert np.array_equal(drawn[0].samples, drawn[1].samples)


def test_honest_serving_that_was_not_enrolled_is_never_said_to_hold_optimizer_dips(reference, tmp_path, monkeypatch):
    figures, new = [], trace_plots.new_figure
    monkeypatch.setattr(trace_plots, "new_figure", lambda *size: figures.append(new(*size)) or figures[-1])
    serving = powersig.simulate("serving", family="qwen4b", batch=4, seconds=7, rate_hz=50_000).trace
    result = powersig.verify(serving, declared="inference", reference=reference, report=tmp_path)
    assert result.verdict == "violation" and not re.search(r"optimizer|\bdips\b", words(tmp_path))
    assert not any(axes.patches or axes.get_title("left") for axes in figures[0].axes)


def test_inputs_with_no_gpu_name_or_date_or_usable_sample_get_a_page_that_says_so(tmp_path):
    rows = [row for row in MEASURED if row["label"] == "training"][:3] + MEASURED[:1]
    for given, said in [
        (write_rows(tmp_path / "t.csv", rows), r"signs of training were found \(\d of 4 recordings\).*no proof"),
        (as_meter(readings(300, 600, 0)), r"kind of work is not known.*Not named.*Dates\s?Unknown"),
        (as_trace(np.zeros(300_000)), "signal was faulty.*have no dates, and last 6 s"),
        (as_trace(samples("idle", 5)[:20]), "too short"),
    ]:
        powersig.verify(given, declared="inference", report=tmp_path / "report")
        assert re.search(said, words(tmp_path / "report", "summary"))


def test_phrases():
    lengths = (0, 0.04, 9.96, 59.6, 61, 3599.6, 5400, 84_700, 90_000, 10 * DAY_S)
    assert [" ".join(phrases.duration(each).split()) for each in lengths] == [
        *("0 s", "0.04 s", "10 s", "1 min", "1 min 1 s", "1 h", "1 h 30 min", "23 h 32 min", "1 day 1 h", "10 days")
    ]
    assert phrases.gpus(f"GPU {n}" for n in (10, 0, 1, 2, 4, 5)) == "GPUs 0 to 2, 4, 5 and 10"
    assert phrases.gpus(["b", "", "GPU 1"]) == "GPU 1 and b"
    assert list(map(phrases.share, (0, 1e-5, 0.5, 0.996, 0.9999, 1))) == [
        *("0%", "under 0.1%", "50%", "99.6%", "over 99.9%", "100%")
    ]
    assert phrases.stretch("2026-12-31T23:00:00", "2027-01-01T01:00:00") == (
        "31 December 2026, 23:00 to 1 January 2027, 01:00"
    )


def test_a_findings_watts_are_those_of_its_plot(tmp_path):
    known = [as_meter(readings(level_w, 900, seed)) for seed, level_w in enumerate((150, 150, 300, 300), 2000)]
    rows = "".join(f"{write_log(tmp_path / f'{n}.csv', [each.samples()])},serving\n" for n, each in enumerate(known))
    (tmp_path / "manifest.csv").write_text(f"path,workload\n{rows}")
    reference = powersig.enroll(tmp_path / "manifest.csv", declared="inference", jobs=1).reference
    assert [each.name for each in reference.workloads] == ["serving"]
    seen = as_meter(readings(0, 900, 7) + np.interp(np.arange(900), [0, 600, 900], [450, 700, 480]))
    powersig.verify(seen, declared="inference", reference=reference, report=tmp_path / "report")
    said = words(tmp_path / "report", "findings")
    quoted, drawn = (int(re.search(rf"{before} (\d+) W on average", said)[1]) for before in ("draws", "what ran,"))
    assert abs(quoted - drawn) <= 1 and "another load" in said
