"""The steps of a timeline: from the profiler's marks, or else from the order of the kernels."""

import json

import numpy as np
import pytest

import powersig
from powersig.simulation.timelines.files import Events, read_events
from powersig.simulation.timelines.replay import find_steps, replay_of

UPDATE = ["multi_tensor_apply_kernel<Adam>"] * 2


def layer(attention="flash_fwd", experts=1):
    return ["norm", "gemm", "rope", attention, "gemm", "add", "norm", *["gemm", "silu", "gemm"] * experts, "add"]


def one_pass(layers):
    return ["embedding", *(name for each in layers for name in each), "norm", "gemm_head", "argmax"]


FORWARD = one_pass([layer()] * 12)
TOKEN = one_pass([["gemv", "paged_attention", "gemv"]] * 12)
BACKWARD = [f"{name}_bwd" for name in reversed(FORWARD) for _ in range(2)]


def events_of(names):
    """The embedding and the head take next to no time, as in a long prompt."""
    duration_s = np.array([1e-4 if name in layer() else 1e-6 for name in names])
    end_s = np.cumsum(duration_s + 1e-6) - 1e-6
    return Events(end_s - duration_s, end_s, tuple(names), ())


@pytest.mark.parametrize(
    "names",
    [
        FORWARD,
        FORWARD[40:] + FORWARD,
        ["add", *layer() * 30, "norm", "gemm"],
        one_pass([layer("flash_global" if n % 6 == 5 else "flash_window") for n in range(24)]),
        one_pass([layer(experts=8 + n % 2) for n in range(12)]),
        one_pass([layer("softmax")] * 12),
        ["conv_stem", *["conv", "bn_fw", "relu"] * 40, "pool", "gemm"],
        FORWARD + BACKWARD + ["mul", "add", "sqrt", "div"] * 400,
        (FORWARD + BACKWARD) * 4 + UPDATE,
    ],
    ids=[
        "a pass",
        "a cut pass before it",
        "ends with no name of their own",
        "every sixth layer differs",
        "experts",
        "attention written out",
        "convolutions",
        "an update tensor by tensor",
        "accumulation",
    ],
)
def test_one_step_is_looped_whole(names):
    replay = replay_of(events_of(names), 5)
    assert (replay.steps, replay.left_out, len(replay.schedule.kind)) == (1, 0, len(names))


@pytest.mark.parametrize("prompt", [[], ["Memcpy HtoD", "fill", *one_pass([["gemm_big", "fmha", "gelu"]] * 12)]])
@pytest.mark.parametrize(
    "token",
    [
        lambda n, rng: FORWARD,
        lambda n, rng: one_pass([layer(f"flash_split{n // 5}")] * 12),
        lambda n, rng: one_pass([layer(f"flash_split{n}")] * 12),
        lambda n, rng: FORWARD + ["Memcpy DtoH", "grow_cache"] * (n % 4 == 0),
        lambda n, rng: one_pass([layer(experts=rng.integers(3, 6)) for _ in range(12)]),
        lambda n, rng: [name for name in FORWARD if rng.random() > 0.01],
    ],
    ids=["alike", "names change", "names always change", "extra kernels", "experts", "kernels lost"],
)
def test_twelve_tokens_are_twelve_steps(prompt, token):
    rng = np.random.default_rng(0)
    edges = find_steps(events_of(prompt + [name for n in range(12) for name in token(n, rng)]))
    assert len(edges) - 1 == 12


def test_a_short_prompt_is_left_out_and_one_that_is_most_of_the_work_is_kept():
    short, long = (replay_of(events_of(["gemm"] * n + TOKEN * 12), 5) for n in (1, 40))
    assert [(each.steps, each.left_out) for each in (short, long)] == [(12, 1), (12, 0)]


@pytest.mark.parametrize("steps", [2, 3, 7])
@pytest.mark.parametrize("step", [FORWARD + BACKWARD + UPDATE, (FORWARD + BACKWARD) * 4 + UPDATE, FORWARD])
def test_cut_steps_at_both_ends_are_left_out(step, steps):
    edges = find_steps(events_of(step[-30:] + step * steps + step[:50]))
    assert np.diff(edges).tolist() == [len(step)] * steps


def test_a_solvers_set_up_is_left_out():
    names = ["build", "fill", *["halo", "flux", "halo", "advect", "reduce"] * 9, "summary"]
    replay = replay_of(events_of(names), 5)
    assert (replay.steps, replay.left_out) == (9, 3)


def test_kernels_in_no_order_are_one_step():
    names = [f"kernel{n}" for n in np.random.default_rng(0).integers(0, 300, 1000)]
    assert find_steps(events_of(names)) == (0, 1000)


def profile(path, *, launches, gpu_marks, steps=3):
    """Steps of 10 ms whose four kernels have one name and run 7 to 11 ms after the mark, behind a stray one."""

    def span(category, name, ts, dur, pid=0, **args):
        return {"ph": "X", "cat": category, "name": name, "ts": ts, "dur": dur, "pid": pid, "args": args}

    spans = [span("kernel", "work", 1000, 100, correlation=99)]
    for step in range(steps):
        at, mark = 10_000 * step, f"ProfilerStep#{step + 9}"
        spans.append(span("user_annotation", mark, at, 10_000, pid=77))
        spans += [span("gpu_user_annotation", mark, at + 7000 + late, 500) for late in (0, 1000) if gpu_marks]
        for n in range(4):
            spans.append(span("kernel", "work", at + 7000 + 1100 * n, 500, correlation=4 * step + n))
            spans += [span("cuda_runtime", "cudaLaunchKernel", at + 10 + n, 1, 77, correlation=4 * step + n)] * launches
    path.write_text(json.dumps({"traceEvents": spans}))
    return path


@pytest.mark.parametrize(("launches", "gpu_marks"), [(True, False), (False, True), (True, True)])
def test_the_profilers_marks_give_the_steps(tmp_path, launches, gpu_marks):
    path = profile(tmp_path / "p.json", launches=launches, gpu_marks=gpu_marks)
    events = read_events(path)
    assert events.marked_steps == (1, 5, 9, 13)
    assert replay_of(events, 5).schedule.span_s == pytest.approx(0.03)
    made = powersig.simulate(path)
    assert made.steps == 3
    assert "1 of its events" in made.warnings[0]


def test_a_lone_marked_step_keeps_the_hosts_time(tmp_path):
    path = profile(tmp_path / "p.json", launches=True, gpu_marks=False, steps=1)
    path.write_text(json.dumps(json.loads(path.read_text())["traceEvents"][1:]))
    replay = replay_of(read_events(path), 5)
    assert (replay.steps, replay.schedule.span_s) == (1, pytest.approx(0.01))


@pytest.mark.parametrize(
    ("name", "edges"), [("a100-training", (0, 1258, 2516, 3774)), ("h100-prefill", (509, 1707)), ("mi300x-decode", ())]
)
def test_the_marks_of_real_profiles(data, name, edges):
    assert read_events(data / "timelines" / "kineto" / f"{name}.json.gz").marked_steps == edges


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("infer-vllm-gptoss-prefill-amd", 1),
        ("infer-xdit-flux-mi300x", 4),
        ("hpc-cloverleaf-a100", 10),
        ("train-kineto-resnet50-w0-v100", 6),
    ],
)
def test_the_steps_of_real_timelines(data, name, steps):
    assert replay_of(read_events(data / "timelines" / f"{name}.csv.gz"), 5).steps == steps
