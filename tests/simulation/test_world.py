"""The simulated world, and the loops in which it runs traced programs."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
from scipy.stats import ks_2samp

import powersig
from powersig.corpus.simulated import plan_world, sweep_takes, world_takes
from powersig.simulation.catalog import load_catalog
from powersig.simulation.hardware.timing import Operators, Role, SoftwareStack, Timer
from powersig.simulation.jobs.networks import Program, TracedNetwork
from powersig.simulation.kernels import Kind, Phase, Schedule
from powersig.simulation.world.bench import Probe
from powersig.simulation.world.scientific import HPC_CODES
from powersig.simulation.world.work import SHAPE_STYLES, Regimen, traced_work
from powersig.simulation.world.zoo import FAMILIES
from tests.signals import read_rows

H200 = load_catalog().gpu("h200")
TIMER = Timer(H200, SoftwareStack())


def operators(roles, origin):
    flops = np.array([np.zeros(len(roles)), 1e10 * (np.array(roles) == Role.MATRIX)])
    sizes = np.array([np.zeros(len(roles)), np.full(len(roles), 1e7)])
    none = np.zeros(len(roles), np.int32)
    return Operators(np.array(roles, np.int8), flops, sizes, none, np.array(origin, np.int32), none > 0, none > 0)


FORWARD = operators([Role.MATRIX, Role.ELEMENTWISE, Role.REDUCTION] * 8, range(24))
BACKWARD = operators([Role.REDUCTION, Role.ELEMENTWISE, Role.MATRIX, Role.MATRIX] * 8, np.linspace(23, 0, 32))
PROGRAM = Program("toy", "toy", "encoder", 1, 8_000_000, np.full(8, 1_000_000), FORWARD, FORWARD, BACKWARD)


def test_a_product_takes_its_roofline_time():
    kernels = TracedNetwork(PROGRAM, TIMER, 100).forward()
    assert kernels.duration_s[0] == pytest.approx(1e12 / (835e12 * 0.66), rel=0.01)
    assert kernels.kind[:2].tolist() == [Kind.MATRIX, Kind.MEMORY]


def test_fusing_merges_what_lies_between_products():
    eager, fused = (
        TracedNetwork(PROGRAM, Timer(H200, SoftwareStack(fused=each)), 100).forward() for each in (False, True)
    )
    assert len(fused.kind) == 16
    assert fused.duration_s[::2] == pytest.approx(eager.duration_s[::3])
    assert fused.duration_s.sum() < eager.duration_s.sum()


@pytest.mark.parametrize("stack", [SoftwareStack(), SoftwareStack(fused=True), SoftwareStack(casts=True)])
def test_checkpointing_runs_the_forward_pass_once_more_and_drops_nothing(stack):
    timer = replace(TIMER, stack=stack)
    plain, again = (Regimen(checkpoints=pieces).step(TracedNetwork(PROGRAM, timer, 10)) for pieces in (0, 4))
    forward_s = plain.duration_s[plain.phase == Phase.FORWARD].sum()
    assert again.duration_s.sum() == pytest.approx(plain.duration_s.sum() + forward_s)


def test_accumulation_has_one_update_for_several_passes():
    one, four = (Regimen(passes=passes).step(TracedNetwork(PROGRAM, TIMER, 10)).phase for passes in (1, 4))
    assert (four == Phase.FORWARD).sum() == 4 * (one == Phase.FORWARD).sum()
    assert (four == Phase.OPTIMIZER).sum() == (one == Phase.OPTIMIZER).sum() > 0


def test_the_share_of_pauses_does_not_tell_the_label():
    def idle_share(label, seed):
        rng = np.random.default_rng(seed)
        schedule = Schedule.join(list(islice(traced_work([PROGRAM], label, H200, rng).scheduler(rng), 1, 6)))
        return schedule.gap_s.sum() / schedule.span_s

    training, inference = ([idle_share(label, seed) for seed in range(150)] for label in ("training", "inference"))
    assert np.percentile(inference, 10) < 0.1 < 0.5 < np.percentile(inference, 90)
    assert ks_2samp(training, inference).pvalue > 0.01


@pytest.mark.parametrize("count", [1, 7, 500, 12_000])
def test_the_plan_holds_as_many_as_were_asked_for(count):
    assert sum(size for *_, size in plan_world(count)) == count


def test_every_model_gets_both_labels_equally():
    batches = plan_world(12_000)
    assert {family for family, *_ in batches} >= {*FAMILIES, *SHAPE_STYLES, *HPC_CODES}
    assert all(size % 2 == 0 for *_, size in batches)
    assert [take.tags.label for take in world_takes("llama", 0, 4, 0, [PROGRAM])] == ["training", "inference"] * 2


@pytest.mark.parametrize("family", [*HPC_CODES, "shape-experts"])
def test_a_family_gives_the_same_recording_again(family):
    first, again = (next(world_takes(family, 0, 1, 5)).trace() for _ in range(2))
    samples = next(iter(first.blocks())).samples
    assert samples.std() > 0
    assert np.array_equal(samples, next(iter(again.blocks())).samples)


def test_a_probe_halves_the_power_at_its_corner_and_adds_its_hum():
    times = np.arange(200_000) / 200_000
    current = powersig.trace_from_array(np.sin(2 * np.pi * 80 * times).astype(np.float32), rate_hz=200_000)
    heard = np.concatenate(
        [block.samples for block in Probe(80, 40e3, 50, (0, 0, 0.25), None, None, 0, 0).listen(current).blocks()]
    )
    assert np.abs(np.fft.rfft(heard))[[80, 150]] / 100_000 == pytest.approx([0.5**0.5, 0.25], rel=0.02)


def test_one_command_writes_a_world_that_is_a_corpus(torch, run, tmp_path):
    assert run("simulate", "world", "--recordings", 3, "--out", tmp_path / "world", "--jobs", 1).code == 0
    rows = powersig.extract_features(tmp_path / "world", feature_set="survey", jobs=1).rows
    assert [(row.tags["label"], row.evidence) for row in rows[:2]] == [
        ("training", "simulated"),
        ("inference", "simulated"),
    ]
    assert len(rows) == 3


@pytest.mark.parametrize("what", ["world", "sweep"])
@pytest.mark.parametrize(
    ("options", "message"),
    [(("--recordings", 0), "--recordings"), (("--seed", -1), "--seed"), (("--batch", 2), "--batch")],
)
def test_bad_options_are_refused_before_anything_is_written(run, tmp_path, what, options, message):
    done = run("simulate", what, "--out", tmp_path / "out", *options)
    assert (done.code, message in done.err, (tmp_path / "out").exists()) == (2, True, False)


def test_the_sweep_covers_its_ranges(tmp_path):
    jobs = [take.work for take in sweep_takes(400, 0) if take.tags.label == "inference"]
    for values, low, high in zip(
        zip(*((job.batch, job.sequence, job.pause_s) for job in jobs), strict=True),
        (1, 140, 0),
        (60, 7500, 0.28),
        strict=True,
    ):
        assert min(values) <= low < high <= max(values)
    powersig.simulate_sweep(tmp_path, recordings=2, feature_set="survey", jobs=1)
    assert [row["label"] for row in read_rows(tmp_path / "manifest.csv")] == ["inference", "training"]
