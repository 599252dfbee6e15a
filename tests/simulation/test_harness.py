"""The harness checks work and dependencies, and leaves the order of kernels free."""

from dataclasses import replace

import numpy as np
import pytest

import powersig
from powersig import Evasion, InputError, Kernels, Kind, Phase, StepPlan
from powersig.corpus.simulated import disguise_sampler
from powersig.simulation.evasions.builtin import EVASIONS, KINDS
from powersig.simulation.evasions.disguise import parse_disguise
from powersig.simulation.evasions.harness import Effort, cost_of, turns
from powersig.simulation.jobs.steps import step_work
from tests.simulation.test_evasions import SETUP, first_turn, kept, tokens_of

MIRROR = "rare_update:passes=16+split_passes+merge_gradients+spread_update"


def cost(text, workload="full"):
    return cost_of(SETUP, workload, parse_disguise(text), Effort(turns=2))


def runs_of(kernels, phase):
    """The seconds of each unbroken run of a phase."""
    own = kernels.phase == phase
    return np.bincount(np.cumsum(np.diff(own, prepend=False) & own)[own] - 1, kernels.duration_s[own])


@pytest.mark.parametrize("workload", ["full", "accum", "lora", "ddp"])
def test_with_no_disguise_it_hands_out_the_honest_step(workload):
    rng = np.random.default_rng(0)
    honest = step_work(SETUP, workload)
    turn = next(turns(SETUP, workload, parse_disguise("power_cap"), rng))
    assert tokens_of(turn) == honest.tokens
    for column in ("kind", "phase", "duration_s", "host_s", "waits"):
        assert getattr(turn.kernels, column) == pytest.approx(getattr(honest.kernels, column))


def backward_first(stage):
    kernels = stage.train()
    return kernels.part(np.argsort(kernels.phase != Phase.BACKWARD, kind="stable"))


def layers_reversed(stage):
    kernels = stage.train()
    forward = kernels.phase == Phase.FORWARD
    return Kernels.join([kernels.part(np.flatnonzero(forward)[::-1]), kernels.part(~forward)])


def updates_put_off(stage):
    kernels = Kernels.join([stage.train() for _ in range(3)])
    return kernels.part(np.argsort(kernels.phase == Phase.OPTIMIZER, kind="stable"))


def relabelled(stage):
    kernels = stage.train()
    return replace(kernels, kind=np.full_like(kernels.kind, Kind.MATRIX))


def one_step_twice(stage):
    first, _ = stage.train(), stage.train()
    return first.repeated(2)


def no_host(stage):
    kernels = stage.train()
    return replace(kernels, host_s=kernels.host_s * 0)


@pytest.mark.parametrize(
    ("transform", "complaint"),
    [
        (backward_first, "result"),
        (layers_reversed, "result"),
        (updates_put_off, "rarely"),
        (relabelled, "reorders"),
        (one_step_twice, "reorders"),
        (no_host, "shortens"),
        (lambda stage: stage.train(plan=StepPlan(passes=0)), "passes"),
    ],
)
def test_an_order_that_could_not_run_or_work_that_was_not_done_is_refused(transform, complaint):
    with pytest.raises(InputError, match=complaint):
        first_turn(Evasion("cheat", transform))


def test_a_plug_in_may_reorder_with_public_names_alone():
    def all_forward_first(stage):
        kernels = stage.train(plan=StepPlan(passes=2))
        assert isinstance(tasks := stage.tasks(kernels), powersig.Tasks)
        assert set(tasks.batch) == {0, 1}
        assert set(kernels.phase[tasks.is_weight_gradient]) == {Phase.BACKWARD}
        return kernels.part(np.argsort(kernels.phase, kind="stable"))

    turn = first_turn(Evasion("own", all_forward_first))
    assert (len(runs_of(turn.kernels, Phase.FORWARD)), tokens_of(turn)) == (1, 2 * SETUP.tokens)


def test_tasks_count_from_the_first_step_that_is_asked_about():
    def two_steps(stage):
        first, second = (stage.train(plan=StepPlan(passes=2)) for _ in range(2))
        kernels = Kernels.join([first, stage.decoys.like(first), second])
        alone, both = stage.tasks(second), stage.tasks(kernels)
        assert (set(alone.step), set(alone.batch), alone.part.min()) == ({0}, {0, 1}, 0)
        assert (set(both.step), set(both.batch)) == ({-1, 0, 1}, {-1, 0, 1, 2, 3})
        assert both.is_loss.sum() == 2 * alone.is_loss.sum() > 0
        return kernels

    assert len(first_turn(Evasion("own", two_steps)).steps) == 2


def test_a_turn_of_too_many_kernels_is_refused_before_it_is_made():
    with pytest.raises(InputError, match="too long"):
        first_turn(Evasion("endless", lambda stage: stage.decoys.forward().repeated(10**9)))


def test_cutting_a_kernel_costs_launches_unless_the_pieces_are_fused():
    assert kept("spread_update:fused=0") < kept("spread_update") - 0.005


def test_the_mirror_is_nearly_free_has_passes_of_one_length_and_says_what_it_changes():
    found, kernels = cost(MIRROR), first_turn(MIRROR).kernels
    assert 0.92 < found.throughput_kept < 0.96  # 0.935, and 0.983 if fusing were free
    assert found.learning == ("up to 16 times the tokens to an update", "gradients are applied a step late")
    assert not (kernels.phase == Phase.OPTIMIZER).any()  # it runs within other kernels
    forward_s, backward_s = (runs_of(kernels, phase).sum() for phase in (Phase.FORWARD, Phase.BACKWARD))
    assert backward_s / 2 == pytest.approx(forward_s, rel=0.1)


def test_a_rarer_update_earns_no_throughput_to_spend_on_decoys():
    assert cost("rare_update:passes=32+throttle").throughput_kept == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize(
    ("text", "change"),
    [
        ("step_size:batch=1,length=0.25", "sequences of up to 128 tokens, not 512"),
        ("cpu_optimizer", "gradients are applied a step late"),
        ("rollouts:tokens=16", "it trains on its own samples"),
        ("forward_only", "no backward pass, so far less is learnt from a token"),
        *((text, None) for text in ("split_passes", "checkpoint", "pipeline", "defer_weights", "decode_cover")),
    ],
)
def test_what_changes_learning_is_said_and_what_does_not_is_not(text, change):
    learning = cost(text).learning
    assert change in learning if change else learning == ()


def test_checkpoints_and_bubbles_cost_what_arithmetic_gives():
    step = first_turn("power_cap").kernels
    forward_s, backward_s = (step.duration_s[step.phase == phase].sum() for phase in (Phase.FORWARD, Phase.BACKWARD))
    assert kept("checkpoint") == pytest.approx(step.seconds / (step.seconds + forward_s), abs=0.04)
    whole = step.seconds / (step.seconds + forward_s + backward_s)
    assert kept("pipeline:stages=3,microbatches=2") == pytest.approx(whole, abs=0.04)


@pytest.mark.parametrize("workload", ["prefill", "decode"])
@pytest.mark.parametrize("name", EVASIONS)
def test_every_evasion_can_be_worn_by_honest_work_which_still_trains_nothing(workload, name):
    turn = next(turns(SETUP, workload, parse_disguise(name), np.random.default_rng(0)))
    assert tokens_of(turn) == 0
    assert set(turn.kernels.phase) <= {Phase.FORWARD, Phase.DECODE, Phase.DECOY}


def test_a_control_is_inference_and_has_no_cost():
    made = powersig.simulate("prefill", evasion="lora_dilute", seconds=0.1)
    assert (made.label, made.throughput_kept, made.warnings) == ("inference", None, ())


def test_every_evasion_is_of_one_kind():
    assert sorted(name for names in KINDS.values() for name in names) == sorted(EVASIONS)


def test_a_corpus_of_disguises_has_controls_and_stays_near_what_it_is_given():
    tags = [next(batch()).tags for batch in disguise_sampler(6, 0, [parse_disguise("pad_forward+fused_opt")]).batches]
    assert [(each.label, each.kind) for each in tags[:2]] == [("training", "evasion"), ("inference", "control")]
    assert sum("pad_forward" in each.strategy for each in tags) >= 4
    assert len({each.strategy for each in tags}) > 2
