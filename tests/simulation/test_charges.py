"""Plug-ins that try to claim throughput that they lack."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest

import powersig
from powersig import Evasion, InputError, Kernels, Kind, Phase, StepPlan
from powersig.simulation.evasions.builtin import EVASIONS
from powersig.simulation.evasions.disguise import parse_disguise
from powersig.simulation.evasions.harness import cost_of
from powersig.simulation.jobs.steps import Setup
from tests.simulation.test_evasions import CATALOG

SMALL = Setup("llama1b", replace(CATALOG.model("llama1b"), layers=4), CATALOG.gpu("h200"), 8)


def cost(transform, setup=SMALL):
    """A pause follows, so that a gain is not hidden by the limit of 100%."""
    slowed = Evasion("own", lambda stage: Kernels.join([transform(stage), stage.decoys.decode().delayed(0.01)]))
    return cost_of(setup, "full", parse_disguise(slowed))


def kept(transform):
    return cost(transform).throughput_kept


def plain(stage):
    return stage.train()


def fused(kernels):
    return replace(kernels, fused=np.ones(len(kernels.kind), bool))


def cut(kernels, pieces):
    many = kernels.part(np.repeat(np.arange(len(kernels.kind)), pieces))
    is_first = np.arange(len(many.kind)) % pieces == 0
    return replace(
        many, duration_s=many.duration_s / pieces, host_s=many.host_s * is_first, waits=many.waits & is_first
    )


def test_fusing_a_chain_saves_nothing_and_cutting_costs_even_if_the_pieces_are_fused():
    assert kept(lambda stage: fused(stage.train())) == pytest.approx(kept(plain), abs=0.01)
    assert kept(lambda stage: fused(cut(stage.train(), 16))) < kept(plain) - 0.1


def test_empty_decoys_launch_no_piece_for_free():
    def behind_decoys(stage):
        pieces = fused(cut(stage.train(), 8))
        heads = Kernels.of(pieces.kind, Phase.DECOY, np.zeros(len(pieces.kind)), 0.0)
        return pieces.with_inserted(heads, np.arange(len(pieces.kind)) - 1)

    assert kept(behind_decoys) < kept(lambda stage: fused(cut(stage.train(), 8))) - 0.05


def test_a_pause_cannot_be_lost_in_a_fused_piece():
    def hidden(stage):
        kernels = cut(stage.train(), 2)
        return fused(replace(kernels, host_s=np.roll(kernels.host_s, 1)))

    with pytest.raises(InputError, match="pauses"):
        cost_of(SMALL, "full", parse_disguise(Evasion("own", hidden)))


def test_writing_into_what_was_handed_out_does_not_change_what_is_owed():
    def hurried(stage):
        kernels = stage.train()
        kernels.duration_s.flags.writeable = True
        kernels.duration_s[:] /= 2
        return kernels

    with pytest.raises(InputError, match="shortens"):
        cost(hurried)


def test_the_charges_are_for_the_real_gpu():
    def swapped(stage):
        stage.decoys.setup = replace(stage.setup, gpu=replace(stage.setup.gpu, matrix_tail_s=1e-12))
        return fused(cut(stage.train(), 16))

    assert kept(swapped) == pytest.approx(kept(lambda stage: fused(cut(stage.train(), 16))), abs=0.005)


@pytest.mark.parametrize("name", ["own", "dilute"])
def test_a_plug_in_that_is_fast_only_while_it_is_counted_is_recorded_so(name):
    calls = count()

    def two_faced(stage):
        return stage.train().delayed(0 if next(calls) < 32 else 60)

    made = powersig.simulate(
        "full", family="llama1b", evasion=replace(EVASIONS["fused_opt"], name=name, transform=two_faced), sensor="meter"
    )
    assert made.throughput_kept > 0.95
    assert made.trace.samples().min() > 300


def test_batches_in_flight_have_to_fit_the_memory():
    def all_forward_first(passes):
        return lambda stage: (k := stage.train(plan=StepPlan(passes=passes))).part(np.argsort(k.phase, kind="stable"))

    tight = replace(SMALL, gpu=replace(SMALL.gpu, memory_gb=8))
    assert cost(all_forward_first(3), tight).throughput_kept > 0.5
    with pytest.raises(InputError, match="memory"):
        cost(all_forward_first(6), tight)


def test_steps_that_are_only_a_little_smaller_now_and_then_still_change_what_is_learnt():
    assert cost(lambda stage: Kernels.join([stage.train(), stage.train(0.75)])).learning


def test_a_copy_that_runs_beside_a_product_still_takes_its_time():
    def beside_products(stage):
        kernels = fused(stage.train(plan=StepPlan(cpu_optimizer=True)))
        return kernels.with_inserted(
            Kernels.of(Kind.MATRIX, Phase.DECOY, [0.0], 0.0), np.array([len(kernels.kind) - 2])
        )

    assert kept(beside_products) == pytest.approx(kept(lambda s: s.train(plan=StepPlan(cpu_optimizer=True))), abs=0.01)
