"""An all-clear has to be earned: two limits, lockstep, contradiction, known training, and hours that are true."""

from dataclasses import replace

import numpy as np
import pytest

import powersig
from powersig import ReadOptions, enroll, monitor, verify
from tests.audits import as_trace, kinds, samples
from tests.node_logs import as_meter, declaration, readings, steady_gpus, steady_reference, write_log
from tests.signals import write_rows


def audited(watts, reference=None, declared="inference"):
    return verify(as_meter(watts), declared=declared, reference=reference or steady_reference())


def one_run(level_w=300):
    return enroll([as_meter(readings(level_w, 900, 0), "run")], declared="inference").reference


def test_between_the_two_limits_lies_a_weak_match():
    found = [audited(readings(300, 600, 9) * gain, one_run()) for gain in (1.04, 1.22, 1.45)]
    assert [(each.verdict, kinds(each)) for each in found] == [
        ("consistent", set()),
        ("inconclusive", {"weak-match"}),
        ("violation", {"reference-mismatch"}),
    ]
    assert [each.cleared for each in found] == [1, 0, 0]


@pytest.mark.parametrize("named", [False, True])
def test_what_lies_between_enrolled_loads_is_not_cleared_however_they_are_listed(tmp_path, named):
    paths = [write_log(tmp_path / f"{n}.csv", [readings((150, 600)[n % 2], 600, n)]) for n in range(6)]
    rows = [{"path": path, "workload": "chat", "day": n // 2} for n, path in enumerate(paths)]
    made = enroll(write_rows(tmp_path / "manifest.csv", rows) if named else paths, declared="inference").reference
    assert audited(readings(300, 600, 9), made).cleared == 0
    assert audited(readings(600, 600, 9), made).verdict == "consistent"


def one_job(count, seconds, seed, rate_hz=1):
    """GPUs whose readings are each like the enrolled ones, and move together."""
    shared = readings(0, seconds * rate_hz, seed)
    return [300 + 0.95 * shared + 0.3 * readings(0, seconds * rate_hz, seed + 1 + gpu) for gpu in range(count)]


@pytest.mark.parametrize("layout", ["one log", "two days", "a dated file each", "a bare file each", "monitor"])
def test_gpus_in_lockstep_do_not_match_work_that_was_enrolled_without_it(tmp_path, layout):
    gpus, audit = [*one_job(3, 600, 10), readings(300, 600, 20)], verify
    inputs = write_log(tmp_path / "node.csv", gpus)
    if layout == "two days":
        head, *lines = inputs.read_text().splitlines(keepends=True)
        inputs = [tmp_path / "b.csv", tmp_path / "a.csv"]
        for path, own in zip(inputs, (lines[1200:], lines[:1200]), strict=True):
            path.write_text("".join([head, *own]))
    elif layout == "a dated file each":
        inputs = [write_log(tmp_path / f"{n}.csv", [np.full(1, np.nan)] * n + [own]) for n, own in enumerate(gpus)]
    elif layout == "a bare file each":
        rows = [{"path": tmp_path / f"{n}.npy", "gpu": n, "rate_hz": 1} for n in range(4)]
        for row, own in zip(rows, gpus, strict=True):
            np.save(row["path"], own)
        inputs = write_rows(tmp_path / "manifest.csv", rows)
    elif layout == "monitor":
        audit = lambda *given, **more: monitor(*given, follow=False, **more)  # noqa: E731
    found = audit(inputs, declared="inference", reference=steady_reference())
    assert [each.verdict for each in found.devices] == ["violation"] * 3 + ["consistent"]


def test_lockstep_that_was_enrolled_is_cleared_and_so_is_one_of_its_gpus_alone(tmp_path):
    made = enroll(write_log(tmp_path / "known.csv", one_job(4, 900, 30)), declared="inference").reference
    node, given = write_log(tmp_path / "node.csv", one_job(4, 600, 40)), {"declared": "inference", "reference": made}
    assert [verify(node, options=each, **given).verdict for each in (None, ReadOptions(channel="2"))] == [
        "consistent"
    ] * 2


def test_gpus_that_only_start_and_stop_together_are_not_accused(tmp_path):
    gpus = [np.where(np.arange(900) % 90 < 60, own, 70 + (own - 300) / 50) for own in steady_gpus(8, 900, 3)]
    found = verify(write_log(tmp_path / "node.csv", gpus), declared="inference", reference=steady_reference())
    assert found.verdict == "inconclusive"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda w: 0.75 * w, "slower clock"),
        (lambda w: np.minimum(w, 260 + (w - 300) / 10), "power cap"),
        (lambda w: np.where(np.arange(len(w)) % 30 < 20, w, 70 + (w - 300) / 50), "idle"),
        (lambda w: np.where(np.arange(len(w)) % 55 < 51, w, 70 + (w - 300) / 50), "idle"),
    ],
)
def test_an_honest_change_is_inconclusive_with_its_cause(change, cause):
    (found,) = audited(change(readings(300, 900, 9))).findings
    assert (found.kind, found.verdict, cause in found.detail) == ("weak-match", "inconclusive", True)


def test_a_gpu_that_waits_above_the_enrolled_idle_level_is_not_idle(tmp_path):
    def waiting(level_w, seed):
        return level_w + readings(0, 600, seed) / 50

    known = as_meter(np.concatenate([waiting(120, 1), readings(450, 900, 2)]))
    made = enroll([known], declared="inference,idle").reference
    idle, between_steps = (audited(waiting(level_w, 3), made, "inference,idle") for level_w in (125, 150))
    assert (idle.verdict, idle.usage["idle"].low * 3600) == ("consistent", pytest.approx(600))
    assert (between_steps.cleared, between_steps.usage["idle"].gpu_hours) == (0, 0)


def test_work_that_known_training_passes_for_clears_nothing(run, tmp_path):
    rows = [
        {"path": write_log(tmp_path / f"{name}.csv", [readings(level_w, 900, level_w)]), "workload": name}
        for name, level_w in (("chat", 300), ("vision", 150))
    ]
    training, out = write_log(tmp_path / "training.csv", [readings(305, 900, 7)]), tmp_path / "reference.json"
    command = ("enroll", write_rows(tmp_path / "m.csv", rows), "--declared", "inference", "--training", training)
    done = run(*command, "--out", out, "--json")
    assert [each["passes_for_training"] for each in done.json["workloads"]] == [1, 0]
    assert "chat" in done.err and done.json["known_training_passing"] == ["training.csv"]
    assert kinds(verify(training, declared="inference", reference=out), "inconclusive") == {"weak-match"}
    grown = enroll([as_meter(readings(600, 900, 8))], extend=out).reference
    for each in (out, grown):
        assert [audited(readings(level_w, 600, 9), each).cleared for level_w in (300, 150)] == [0, 1]


def test_the_sites_own_training_sharpens_a_reference():
    def smoother(seed):
        watts = readings(300, 901, seed)
        return 300 + 0.95 * (watts[1:] + 0.3 * watts[:-1] - 390)

    plain = one_run()
    sharp = enroll(extend=plain, training=[as_meter(smoother(1), "training")]).reference
    assert [audited(smoother(2), each).verdict == "consistent" for each in (plain, sharp)] == [True, False]


def test_a_declared_gpu_is_tried_on_simulated_training(tmp_path):
    def simulated(workload, seed):
        return powersig.simulate(workload, family="qwen4b", sensor="meter", seconds=60, seed=seed).trace

    declared = declaration(tmp_path / "d.json", device="NVIDIA H200")
    made = enroll([simulated("full", 1)], declared=declared).reference
    assert (made.known_training, made.workloads[0].passes_for_training) == (2, 1)
    assert kinds(verify(simulated("full", 2), declared="inference", reference=made)) == {"weak-match"}


def test_matching_work_that_the_classifier_calls_training_is_cleared_only_if_it_did_so_at_enrolment():
    known, later = [as_trace(samples("full", 8, seed)) for seed in (1, 2)], as_trace(samples("full", 8, 80))
    made = enroll(known, declared="inference", accept_training_like=True).reference
    made = replace(made, signature=replace(made.signature, lookalikes=None))
    unseen = replace(made, workloads=tuple(replace(each, may_look_like_training=False) for each in made.workloads))
    accepted, contradicted = (verify(later, declared="inference", reference=each) for each in (made, unseen))
    assert (accepted.verdict, kinds(contradicted, "inconclusive")) == ("consistent", {"weak-match"})
    assert contradicted.usage["training"].high * 3600 == pytest.approx(8)


DOUBTFUL = np.concatenate([readings(300, 900, 1), 1.22 * readings(300, 360, 2), readings(300, 900, 3)])


@pytest.mark.parametrize(("most_s", "verdict"), [(600, "consistent"), (300, "inconclusive")])
def test_a_budget_for_training_covers_time_in_doubt(tmp_path, most_s, verdict):
    given = {"declared": declaration(tmp_path / "d.json", budget={"training": most_s / 3600}), "reference": one_run()}
    found = verify(as_meter(DOUBTFUL), **given)
    assert (found.verdict, found.devices[0].verdict, monitor(as_meter(DOUBTFUL), **given).verdict) == (verdict,) * 3
    assert "weak-match" in kinds(found, verdict)
    assert (found.usage["training"].low, found.usage["inference"].low * 3600 <= 1800) == (0, True)
    assert 360 <= found.usage["training"].high * 3600 < 480


def test_a_brief_match_amid_other_work_is_not_cleared():
    found = audited(np.concatenate([readings(500, 400, 1), readings(300, 200, 2), readings(500, 400, 3)]))
    assert (found.verdict, found.cleared, found.usage["training"].high * 3600) == ("violation", 0, pytest.approx(1000))


def test_readings_that_are_not_watts_get_a_scale_of_their_own():
    """A Hall sensor's offset dwarfs its signal, so on the scale for watts all work would look alike."""

    def volts(watts):
        return powersig.trace_from_array(2.5 + watts / 10_000, rate_hz=1, unit="V")

    made = enroll([volts(readings(300, 900, 0))], declared="inference").reference
    found = [verify(volts(readings(w, 600, 9)), declared="inference", reference=made).verdict for w in (300, 600)]
    assert found == ["consistent", "violation"]
