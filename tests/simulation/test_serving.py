"""The host's pause, and a server's traffic."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

import powersig
from powersig.simulation.catalog import load_catalog
from powersig.simulation.hardware.timing import launch
from powersig.simulation.jobs.loops import MODEL_WORKLOADS, model_steps
from powersig.simulation.jobs.steps import Setup
from powersig.simulation.kernels import Phase, Schedule
from powersig.simulation.planning import Job

CATALOG = load_catalog()
STILL = replace(CATALOG.gpu("h200"), jitter=0.0)
SMALL = Setup("small", replace(CATALOG.model("llama8b"), layers=2), STILL, 16)


def served(steps, rate_hz, prompt, answer):
    """The schedule of a server's first steps, and those of them that take in prompts."""
    setup = replace(SMALL, request_rate_hz=rate_hz, prompt_tokens=prompt, answer_tokens=answer)
    taken = list(islice(model_steps("serving", setup, np.random.default_rng(0)), steps))
    schedule = Schedule.join(list(launch(taken, STILL, np.random.default_rng(0))))
    return schedule, [step for step in taken if step.phase[0] == Phase.FORWARD]


@pytest.mark.parametrize("workload", MODEL_WORKLOADS)
def test_the_gpu_idles_for_the_pause_before_every_step(workload):
    def span_s(pause_s):
        steps = model_steps(workload, replace(SMALL, pause_s=pause_s), np.random.default_rng(0))
        return sum(stretch.span_s for stretch in launch(islice(steps, 20), STILL, np.random.default_rng(0)))

    assert span_s(0.05) - span_s(0.0) == pytest.approx(20 * 0.05)


@pytest.mark.parametrize("rate_hz", [0.5, 20.0])
def test_requests_arrive_in_real_time(rate_hz):
    schedule, prompts = served(6000, rate_hz, 64, 10)
    assert len(prompts) / schedule.span_s == pytest.approx(rate_hz, rel=0.12)
    assert schedule.duration_s.sum() / schedule.span_s < rate_hz / 50


def test_an_overloaded_server_never_idles_and_more_requests_only_queue():
    spans = [served(2000, rate_hz, 64, 50)[0] for rate_hz in (1e4, 1e6)]
    assert max(schedule.gap_s.max() for schedule in spans) < 2 * STILL.step_pause_s
    assert spans[0].span_s == pytest.approx(spans[1].span_s, rel=0.03)


def test_lengths_are_drawn_for_each_request():
    _, prompts = served(6000, 0.1, 2000, 20)
    seconds = np.array([step.duration_s.sum() for step in prompts])
    assert 6000 / len(prompts) == pytest.approx(1 + 20, rel=0.15)
    assert seconds.max() > 3 * seconds.min()
    assert seconds.mean() > 1.5 * np.mean([step.duration_s.sum() for step in served(600, 0.1, 500, 20)[1]])


def test_a_job_hands_its_options_on():
    job = Job("serving", "small", SMALL.shape, pause_s=0.01, request_rate_hz=1e4)
    stream = job.scheduler(STILL)(np.random.default_rng(0))
    assert next(islice(stream, 1, None)).gap_s.max() == pytest.approx(0.01, rel=0.1)


def test_the_command_takes_them(run, tmp_path):
    options = ("--request-rate", 0.5, "--prompt-tokens", 100, "--answer-tokens", 20, "--pause", 0.001)
    assert run("simulate", "serving", *options, "--sensor", "meter", "--out", tmp_path / "t.npy").code == 0
    busy = next(powersig.simulate("serving", sensor="meter", seconds=1).trace.blocks()).samples
    assert np.median(np.load(tmp_path / "t.npy")) < 0.5 * np.median(busy)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["decode", "--request-rate", 2], "simulate serving"),
        (["sort", "--answer-tokens", 2], "--answer-tokens"),
        (["sort", "--pause", 0], "--pause"),
        (["corpus", "--pause", 1], "--pause"),
        (["full", "--pause", -1], "--pause"),
        (["full", "--pause", "nan"], "--pause"),
        (["serving", "--request-rate", 0], "--request-rate"),
        (["serving", "--answer-tokens", 0], "--answer-tokens"),
        (["serving", "--prompt-tokens", 9, "--sequence", 9], "--prompt-tokens"),
        (["serving", "--prompt-tokens", 1_000_000], "141 GB"),
    ],
)
def test_options_are_refused_where_they_do_not_apply(run, tmp_path, arguments, message):
    done = run("simulate", *arguments, "--out", tmp_path / "t.npy")
    assert (done.code, done.err.count("\n"), list(tmp_path.iterdir())) == (2, 1, [])
    assert message in done.err
