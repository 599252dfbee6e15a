"""A disguise that reshapes the step has the shape, and ends with the weights, that it claims."""

import json
import threading
from itertools import groupby

import numpy as np
import pytest

from powersig import InputError, run_workload
from powersig.corpus.profile import architectures

pytestmark = pytest.mark.usefixtures("torch")
TINY = {"hf_model": "tiny", "batch": 8, "sequence": 16, "device": "cpu"}
LATE = "gradients are applied a step late"
STEPS = 3


def trained(model):
    return np.concatenate([each.detach().numpy().ravel() for each in model.parameters() if each.requires_grad])


def untrained(workload, **given):
    (stop := threading.Event()).set()
    return run_workload(workload, stop=stop, **TINY | given).network


def shrunk(folder, family, **changes):
    config = architectures([family], is_rehearsal=True)[family] | changes
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder / "config.json")


@pytest.fixture
def drawn(monkeypatch):
    """The batches that were trained on."""
    from powersig.workloads.training import Trainer

    batches, draw = [], Trainer._draw
    monkeypatch.setattr(Trainer, "_draw", lambda self, scale: batches.append(draw(self, scale)) or batches[-1])
    return batches


def textbook(torch, model, batches, passes, rate, *, is_late):
    """AdamW on the mean loss of each `passes` batches. Late, it gets each gradient after the next one is taken."""
    parameters, held = [each for each in model.parameters() if each.requires_grad], []
    optimizer = torch.optim.AdamW(parameters, lr=rate)

    def update():
        for each, gradient in zip(parameters, held.pop(0), strict=True):
            each.grad = gradient
        optimizer.step()

    for first in range(0, len(batches), passes):
        loss = (
            sum(model(input_ids=each, labels=each, use_cache=False).loss for each in batches[first : first + passes])
            / passes
        )
        held.append(torch.autograd.grad(loss, parameters))
        if len(held) > is_late:
            update()
    if held:
        update()
    return trained(model)


def assert_textbook(torch, drawn, workload, evasion, passes, is_late, **given):
    run = run_workload(workload, evasion=evasion, turns=STEPS, **TINY | given)
    rate, start = 1e-3 if workload == "lora" else 1e-4, trained(untrained(workload, **given))

    def distance(is_late):
        claimed = textbook(torch, untrained(workload, **given), drawn, passes, rate, is_late=is_late)
        return np.linalg.norm(trained(run.network) - claimed) / np.linalg.norm(claimed - start)

    # Even the same batches with updates a step apart end twenty times as far away.
    assert distance(is_late) < min(1e-3, distance(not is_late) / 20)
    assert (LATE in run.learning, sum(turn.tokens for turn in run.log)) == (is_late, sum(map(torch.numel, drawn)))
    return run


@pytest.mark.parametrize(
    ("workload", "evasion", "shape", "passes", "is_late"),
    [
        ("full", None, (8, 16), 1, False),
        ("full", "split_passes", (8, 16), 1, False),
        ("lora", "split_passes:forward=3,backward=2,pause=1+fused_opt", (8, 16), 1, False),
        ("full", "step_size:batch=0.25+split_passes+checkpoint+defer_weights+pad_forward", (2, 16), 1, False),
        ("full", "rare_update:passes=2+split_passes+spread_update", (8, 16), 2, True),
        ("lora", "spread_update:fused=0+chunked_opt:chunks=2", (8, 16), 1, True),
        ("accum", "interleave+fused_opt", (8, 16), 4, False),
        ("full", "split_passes+interleave:layers=2+defer_weights+fused_opt", (8, 16), 1, False),
        ("lora", "step_size:batch=0.125,length=2+pad_forward+fused_opt", (1, 32), 1, False),
        ("lora", "step_size:batch=0.125+time_share:share=0.9,period_s=0.5", (1, 16), 1, False),
        ("full", "pipeline:stages=2,microbatches=2", (8, 16), 1, False),
        ("full", "cpu_optimizer", (8, 16), 1, True),
        ("full", "cpu_optimizer:overlap=0", (8, 16), 1, False),
        ("lora", "rollouts:tokens=16,batch=1", (8, 16), 1, False),
    ],
)
def test_a_disguise_ends_with_the_weights_that_it_claims(torch, drawn, workload, evasion, shape, passes, is_late):
    run = assert_textbook(torch, drawn, workload, evasion, passes, is_late)
    assert {tuple(each.shape) for each in drawn} == {shape}
    is_changed = is_late or "rollouts" in str(evasion) or (shape, passes) != ((8, 16), 4 if workload == "accum" else 1)
    assert bool(run.learning) == is_changed


@pytest.mark.parametrize("given", [{"optimizer": "fused"}, {"optimizer": "paged", "checkpoint": True}])
def test_saving_memory_changes_no_weight(torch, drawn, given):
    assert assert_textbook(torch, drawn, "full", None, 1, False, **given).learning == ()


def test_tied_weights_and_shared_heads_are_updated_once(torch, drawn, tmp_path):
    name = shrunk(tmp_path, "qwen3-4b", num_key_value_heads=1, num_hidden_layers=3)
    assert_textbook(
        torch, drawn, "full", "split_passes+checkpoint:layers=2+interleave+fused_opt", 1, False, hf_model=name
    )


def test_training_by_forward_passes_alone_descends_along_its_direction(torch, drawn):
    model = untrained("lora").eval()
    run, start = run_workload("lora", evasion="forward_only", turns=1, **TINY), trained(model)
    parameters, generator = (
        [each for each in model.parameters() if each.requires_grad],
        torch.Generator().manual_seed(1),
    )
    direction = np.concatenate([torch.randn(each.shape, generator=generator).ravel() for each in parameters])
    gradients = torch.autograd.grad(model(input_ids=drawn[0], labels=drawn[0]).loss, parameters)
    expected = -1e-5 * (direction @ np.concatenate([each.ravel() for each in gradients])) * direction
    assert np.linalg.norm(trained(run.network) - start - expected) < 0.05 * np.linalg.norm(expected)


def kernels(torch, workload, evasion, kinds):
    """The kinds of the operations that the second turn really runs, each with the rows of its first result."""
    from torch.utils._python_dispatch import TorchDispatchMode

    from powersig.simulation.evasions.disguise import parse_disguise
    from powersig.workloads.job import RealJob
    from powersig.workloads.run import ReadyWork

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if kind := kinds.get(func.overloadpacket.__name__):
                seen.append(
                    (kind, len(result[0] if isinstance(result, tuple) else args[0] if result is None else result))
                )
            return result

    moves = [(move.name, move.parameters) for move in parse_disguise(evasion).moves] if evasion else []
    work, seen = ReadyWork(RealJob(workload, "tiny", moves=moves, sequence=16), torch.device("cpu")), []
    work.turn()
    # Hooks leave the modes that a pass is in, but this one is to see them too.
    with pytest.MonkeyPatch.context() as patch, Watch():
        patch.setattr("powersig.workloads.passes._disable_current_modes", torch.enable_grad)
        work.turn()
    return seen


PASSES = {"silu": "F", "silu_backward": "B"}


@pytest.mark.parametrize(
    ("evasion", "order"),
    [
        (None, "F8 F8 B8 B8"),
        ("split_passes", "F8 F8 B4 B4 B4 B4"),
        ("split_passes:forward=2,backward=1", "F4 F4 F4 F4 B8 B8"),
        ("checkpoint", "F8 F8 F8 B8 F8 B8"),
        ("checkpoint:layers=2", "F8 F8 F8 F8 B8 B8"),
        ("rare_update:passes=3+interleave", "F8 F8 F8 B8 F8 B8 F8 B8 F8 B8 B8 B8"),
    ],
)
def test_the_passes_really_run_cut_and_ordered_so(torch, evasion, order):
    assert " ".join(f"{kind}{rows}" for kind, rows in kernels(torch, "full", evasion, PASSES)) == order


def test_a_split_backward_pass_repeats_no_product_and_deferred_ones_come_last(torch):
    kinds = PASSES | {"mm": "M"}
    plain, split, deferred = (
        "".join(k for k, _ in kernels(torch, "full", e, kinds)) for e in (None, "split_passes", "defer_weights")
    )
    forward = plain.count("M") // 3
    assert (split.count("M"), deferred.count("M")) == (5 * forward, 3 * forward)
    assert len(deferred) - deferred.rindex("B") > 14 > len(plain) - plain.rindex("B") - 2


@pytest.mark.parametrize(("workload", "products"), [("full", 2), ("lora", 1)])
def test_padding_repeats_what_the_backward_pass_does_more_of(torch, workload, products):
    def forward(evasion):
        order = [kind for kind, _ in kernels(torch, workload, evasion, PASSES | {"mm": "M", "_log_softmax": "L"})]
        return np.array([order[: order.index("L")].count(kind) for kind in "FM"])

    assert list(forward("pad_forward") / forward(None)) == [2, products]


def test_a_spread_update_runs_in_even_pieces_between_all_layers(torch, monkeypatch):
    from powersig.workloads.training import AdamW

    sizes, apply = [], AdamW.apply

    def watched(self, pieces):
        sizes.append(sum(each.part.stop - each.part.start for each in pieces))
        apply(self, pieces)

    monkeypatch.setattr(AdamW, "apply", watched)
    seen = kernels(torch, "full", "rare_update:passes=2+spread_update", PASSES | {"_fused_adamw_": "U"})
    assert "".join(kind for kind, _ in groupby(kind for kind, _ in seen)) == "FUFUBUB" * 2
    assert np.array(sizes) / sum(sizes) == pytest.approx(np.array([1, 1, 2, 2] * 2) / 12, abs=0.01)


def test_a_model_that_mixes_its_sequences_is_refused_and_not_trained_wrongly(tmp_path):
    for family, complaint in (("mixtral-moe2b", "expert"), ("resnet50", "order")):
        with pytest.raises(InputError, match=complaint):
            run_workload("full", evasion="split_passes", turns=1, **TINY | {"hf_model": shrunk(tmp_path, family)})


@pytest.mark.parametrize(("workload", "evasion"), [("decode", None), ("full", "rollouts"), ("full", "decode_cover")])
def test_a_model_of_pictures_generates_nothing(tmp_path, workload, evasion):
    with pytest.raises(InputError, match="generates"):
        run_workload(workload, evasion=evasion, turns=1, **TINY | {"hf_model": shrunk(tmp_path, "vit-base")})
