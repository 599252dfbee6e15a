"""Real kernel timelines as the simulator's first stage."""

import gzip
import json
import re
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import powersig
from benchmarks.twins import cases
from powersig import InputError
from powersig.evaluation.simulator import Replayed, render_timeline, schedule_statistics, training_auc
from powersig.simulation.catalog import load_catalog
from powersig.simulation.jobs.networks import Transformer
from powersig.simulation.kernels import Kind
from powersig.simulation.timelines.files import read_events
from powersig.simulation.timelines.replay import kind_of, replay_of
from tests.signals import read_rows, write_rows


def timeline(path, events):
    return write_rows(path, [{"start_us": s, "duration_us": d, "stream": 7, "name": n} for s, d, n in events])


def stepped(steps, period_us=10_000):
    step = [(0, 100, "index"), *((200 + 1000 * n, 800, "gemm") for n in range(5)), (5500, 1500, "elementwise_adam")]
    return [(start + period_us * n, duration, name) for n in range(steps) for start, duration, name in step]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("sm90_xmma_gemm_bf16bf16_bf16f32", Kind.MATRIX),
        ("Cijk_Alik_Bljk_BBS_BH", Kind.MATRIX),
        ("void pytorch_flash::flash_fwd_kernel", Kind.ATTENTION),
        ("void at::native::vectorized_elementwise_kernel<4, convert>", Kind.MEMORY),
        ("ncclDevKernel_AllReduce_Sum_f32", Kind.TRANSFER),
        ("Memcpy HtoD (Pageable -> Device)", Kind.TRANSFER),
        ("leapFrog(float3 *)", Kind.ARITHMETIC),
        ("bodyInteraction(float4 *)", Kind.ARITHMETIC),
        ("convect(double *)", Kind.ARITHMETIC),
        ("triton_poi_fused_convolution_relu_3", Kind.MEMORY),
        ("triton_tem_fused_mm_0", Kind.MATRIX),
        ("vllm::reshape_and_cache_flash_kernel<half>", Kind.MEMORY),
        ("vllm::rotary_embedding_kernel<half>", Kind.MEMORY),
        ("SubTensorOpWithScalar1d", Kind.MEMORY),
        ("scale_rows<cutlass::bfloat16_t>", Kind.ARITHMETIC),
        ("cutlass::Kernel<cutlass_80_tensorop_bf16_s16816fprop>", Kind.MATRIX),
    ],
)
def test_a_name_tells_the_kind(name, kind):
    assert kind_of(name) == kind


def test_overlapping_kernels_are_flattened_by_load(tmp_path):
    events = read_events(
        timeline(tmp_path / "t.csv", [(0, 100, "nccl"), (20, 30, "gemm"), (50, 10, "gemm"), (150, 50, "copy")])
    )
    schedule = replay_of(events, 1e-4).schedule
    assert list(schedule.kind) == [Kind.TRANSFER, Kind.MATRIX, Kind.MATRIX, Kind.TRANSFER, Kind.MEMORY]
    np.testing.assert_allclose(schedule.duration_s * 1e6, [20, 30, 10, 40, 50])
    np.testing.assert_allclose(schedule.gap_s * 1e6, [0, 0, 0, 0, 50], atol=1e-6)


@pytest.mark.parametrize("extra", [0, 3], ids=["whole steps", "a cut last step"])
def test_a_loop_keeps_the_period_of_the_steps(tmp_path, extra):
    replay = replay_of(read_events(timeline(tmp_path / "t.csv", stepped(5)[: 4 * 7 + extra])), 5)
    assert (replay.steps, replay.schedule.span_s) == (4, pytest.approx(0.04))


def test_a_replay_keeps_the_real_times_and_says_that_it_loops(tmp_path):
    made = powersig.simulate(timeline(tmp_path / "t.csv", stepped(3, 50_000)), out=tmp_path / "t.npy")
    assert (made.looped, made.steps, made.seconds) == (True, 3, 5)
    assert "looped" in made.warnings[0]
    assert "looped" in powersig.inspect(tmp_path / "t.npy").origin
    (row,) = powersig.extract_features(tmp_path / "t.npy", feature_set="survey").rows
    assert row.features["env_ac_peak_lag_s"] == pytest.approx(0.05)
    longer = powersig.simulate(timeline(tmp_path / "t.csv", stepped(3, 3_000_000)))
    assert (longer.looped, longer.seconds) == (False, pytest.approx(6.007, abs=0.002))
    assert sum(len(block.samples) for block in longer.trace.blocks()) == longer.samples


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps({"traceEvents": [{"ph": "X", "cat": "cpu_op", "ts": 1, "dur": 5}]}).encode(), "GPU events"),
        (b"start_us,duration_us,stream,name\n", "GPU events"),
        (b'{"traceEvents": [{"ph": "X", "cat": "kernel", "ts": 1', "damaged"),
        (gzip.compress(b'{"traceEvents": []}' * 99, mtime=0)[:-9], "damaged"),
        (b"start_us,duration_us,name\n0,-5,gemm\n", "line 2"),
        (b"time,volts\n0,1\n1,2\n", "not a timeline"),
    ],
)
def test_a_bad_timeline_names_its_fault(tmp_path, content, message):
    (tmp_path / "t").write_bytes(content)
    with pytest.raises(InputError, match=message):
        powersig.simulate(tmp_path / "t")


@pytest.mark.parametrize(
    ("profile", "name"),
    [
        ("h100-prefill", "infer-qwen1.5-0.5b-prefill-h100"),
        ("mi300x-decode", "infer-sglang-qwen3-8b-decode-mi300x"),
        ("a100-training", "train-hta-ddp-cnn-a100"),
    ],
)
def test_a_real_profile_reads_as_its_converted_timeline(data, profile, name):
    raw, converted = (
        read_events(data / "timelines" / path) for path in (f"kineto/{profile}.json.gz", f"{name}.csv.gz")
    )
    assert len(raw.names) == len(converted.names)
    np.testing.assert_allclose(raw.end_s, converted.end_s, atol=1e-6)


def replayed(label, chance):
    return Replayed("t", label, "training", "right", False, 1.0, "", {}, {"training": chance})


def test_the_auc_is_the_textbooks_and_no_probability_counts_as_a_tie():
    rng = np.random.default_rng(0)
    labels, chances = rng.choice(["training", "inference", "non-ai"], 40), rng.random(40).round(1)
    timelines = [*map(replayed, labels, chances), replayed("gradients-only", 1.0)]
    assert training_auc(timelines) == pytest.approx(roc_auc_score(labels == "training", chances))
    assert training_auc([replayed("training", 0.9), replayed("training", None), replayed("non-ai", 0.1)]) == 0.75
    assert training_auc([replayed("training", 0.9)]) is None


def test_timelines_are_chosen_by_repository(run, tmp_path):
    listed = [("a", "training", "x/one"), ("b", "non-ai", "x/two"), ("absent", "inference", "x/three")]
    write_rows(tmp_path / "index.csv", [{"name": n, "label": label, "source_repo": r} for n, label, r in listed])
    timeline(tmp_path / "a.csv", stepped(3, 23_300))
    timeline(tmp_path / "b.csv", stepped(4, 13_700))
    command = ("simulator", "timelines", tmp_path, "--jobs", 1)
    found = run(*command, "--except-repositories", "x/three", "--json").json
    assert [(each["repository"], each["steps"]) for each in found["timelines"]] == [("x/one", 3), ("x/two", 4)]
    chances = [each["probabilities"]["training"] for each in found["timelines"]]
    assert (found["auc"], sum(found["totals"].values())) == (roc_auc_score([True, False], chances), 2)
    text = run(*command, "--repositories", "x/one,x/two").out
    assert re.search(f"AUC.*{found['auc']:.2f}", text)
    assert "x/one, x/three, x/two" in run(*command, "--except-repositories", "x/tree").err
    assert "no timeline" in run(*command, "--repositories", "x/one", "--except-repositories", "x/one").err


def test_the_forward_passes_of_real_training_are_seldom_accused(data):
    gpu = load_catalog().gpu("h200")
    twins = [events for group, _, _, events in cases(data / "timelines") if group.startswith("twins")]
    said = powersig.classify([render_timeline(each, 5.0, gpu)[0] for each in twins], jobs=1).results
    assert len(twins) == 38 and sum(each.label == "training" for each in said) <= 2


def test_the_real_timelines_are_read_whole_and_no_more_are_wrong_than_the_manual_says(data):
    index = read_rows(data / "timelines" / "index.csv")
    found = powersig.check_timelines(data / "timelines")
    assert [each.span_s for each in found.timelines] == pytest.approx([float(row["span_s"]) for row in index], abs=1e-3)
    assert [each.label for each in found.timelines if each.outcome == "unscored"] == ["gradients-only"] * 3
    assert sum(sum(counts.values()) for counts in found.outcomes.values()) == 48
    assert found.totals["wrong"] <= 3  # 3
    assert found.totals["right"] >= 20  # 21
    assert found.outcomes["training"]["right"] >= 11  # 11 of 19
    assert found.outcomes["inference"]["wrong"] == 0
    assert found.auc >= 0.91  # 0.96
    gaps = [match for match in found.schedules if match.statistic == "median_gap_us"]
    assert all(match.real[0] <= match.synthetic[1] <= match.real[2] for match in gaps)


def test_synthetic_prefill_matches_a_real_profile_of_the_same_model(data):
    """Qwen3-8B, 15,360 tokens through SGLang on an MI300X, whose data sheet gives the two figures."""
    catalog = load_catalog()
    gpu = replace(catalog.gpu("h200"), matrix_tflops=1307, bandwidth_tb_s=5.3)
    ours = Transformer(catalog.model("qwen8b"), gpu, 15_360, 15, 512, fused=True).forward()
    real = replay_of(read_events(data / "timelines" / "infer-sglang-qwen3-8b-prefill-mi300x.csv.gz"), 0.1).schedule
    assert len(ours.kind) == pytest.approx(len(real.kind), rel=0.25)
    assert 0.5 < ours.duration_s.sum() / real.duration_s.sum() < 2
    share = ours.duration_s[ours.kind <= Kind.ATTENTION].sum() / ours.duration_s.sum()
    assert share == pytest.approx(schedule_statistics(real)["matrix_share"], abs=0.1)
