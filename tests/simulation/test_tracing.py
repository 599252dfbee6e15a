"""The tracer against counts by hand, PyTorch's own flop counter and a real timeline."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from powersig import InputError
from powersig.simulation.hardware.timing import Role
from powersig.simulation.tracing.models import trace_config, trace_model
from powersig.simulation.world.zoo import FAMILIES, draw_program

TEXT = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2, "intermediate_size": 128}
LLAMA = {"model_type": "llama", "vocab_size": 100, "num_key_value_heads": 2, **TEXT}


def at(rows, batch):
    return rows[0] + batch * rows[1]


def products(operators, batch):
    return at(operators.flops, batch)[operators.role <= Role.CONVOLUTION]


@pytest.fixture
def traced(torch):
    """Trace a function of one weight and one input."""

    def run(function, weight, shape):
        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.empty(weight))

            def forward(self, x):
                return function(x, self.weight)

        return trace_model(Model(), lambda batch: torch.zeros(batch, *shape), name="mine")

    return run


@pytest.fixture
def config(tmp_path, torch):
    def write(settings):
        (tmp_path / "config.json").write_text(settings if isinstance(settings, str) else json.dumps(settings))
        return tmp_path

    return write


def test_a_product_and_a_broadcast_cost_what_a_count_by_hand_gives(traced):
    passed = traced(lambda x, w: (x @ w.T) * w[:, 0].expand(len(x), -1), (5, 3), (3,)).inference
    assert list(passed.role) == [Role.MATRIX, Role.ELEMENTWISE]
    assert passed.flops[:, 0] == pytest.approx([0, 2 * 3 * 5])
    assert passed.size_bytes == pytest.approx(2 * np.array([[15, 5], [3 + 5, 5 + 5]]))
    assert list(passed.views) == [1, 2]


def test_flops_at_a_batch_that_was_not_traced_are_those_of_a_real_run(torch):
    from torch.utils.flop_counter import FlopCounterMode

    nn = torch.nn
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ConvTranspose2d(8, 4, 2, 2), nn.Flatten(), nn.Linear(144, 5)
    )
    program = trace_model(model, lambda batch: torch.zeros(batch, 3, 8, 8), name="mine")
    with FlopCounterMode(display=False) as forward:
        loss = model(torch.zeros(7, 3, 8, 8)).sum()
    with FlopCounterMode(display=False) as backward:
        loss.backward()
    assert products(program.forward, 7).sum() == pytest.approx(forward.get_total_flops())
    assert products(program.backward, 7).sum() == pytest.approx(backward.get_total_flops())
    # Two gradients for each layer, in reverse, but none for the first layer's input.
    first, second, third = np.flatnonzero(program.forward.role <= Role.CONVOLUTION)
    origins = program.backward.origin[program.backward.role <= Role.CONVOLUTION]
    assert list(origins) == [third, third, second, second, first]
    # Batch norm reads its input once more in training.
    assert program.forward.size_bytes[1, second - 1] == pytest.approx(1.5 * program.inference.size_bytes[1, 2])


@pytest.mark.parametrize(("causal", "share"), [(False, 1), (True, 0.5)])
def test_attention_is_one_kernel_that_stores_no_scores(torch, traced, causal, share):
    attend = torch.nn.functional.scaled_dot_product_attention
    program = traced(lambda x, w: attend(x * w, x, x, is_causal=causal), (8,), (2, 100, 8))
    assert list(program.inference.role) == [Role.ELEMENTWISE, Role.ATTENTION]
    assert program.inference.flops[1, 1] == pytest.approx(share * 4 * 2 * 100 * 100 * 8)
    assert program.inference.size_bytes[1, 1] == pytest.approx(2 * 4 * 2 * 100 * 8)
    (index,) = np.flatnonzero(program.backward.role == Role.ATTENTION)
    assert program.backward.flops[1, index] == pytest.approx(2.5 * program.inference.flops[1, 1])
    assert program.backward.origin[index] == 1


def test_a_gather_reads_only_its_rows_and_dropout_is_one_kernel_in_training_only(torch):
    model = torch.nn.Sequential(torch.nn.Embedding(10_000, 16), torch.nn.Dropout())
    program = trace_model(model, lambda batch: torch.zeros(batch, 3, dtype=torch.int64), name="mine")
    assert program.inference.size_bytes == pytest.approx(np.array([[0], [3 * (8 + 2 * 2 * 16)]]))
    assert list(program.forward.role) == [Role.SCATTERED, Role.ELEMENTWISE, Role.REDUCTION]


def test_a_users_model_and_pytorch_are_left_as_they_were(torch):
    nn = torch.nn
    model = nn.Sequential(nn.Linear(8, 8), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.Linear(8, 8))
    model[2].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    model.eval()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    state = torch.get_rng_state()
    program = trace_model(model, lambda batch: {"input": torch.randn(batch, 5, 8)}, name="mine")
    assert Role.ATTENTION in program.inference.role
    assert program.parameters == program.trained.sum() + 8 == sum(p.numel() for p in model.parameters())
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
    assert not model.training
    assert all(p.grad is None for p in model.parameters())
    assert torch.equal(state, torch.get_rng_state())
    assert nn.functional.dropout(torch.empty(3, device="meta", requires_grad=True)).grad_fn.name() == "MulBackward0"


def test_a_model_may_make_tensors_on_the_cpu(torch, traced):
    assert len(traced(lambda x, w: x * w + torch.arange(4), (4,), (4,)).inference.role) == 2


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x, w: x * w * x.sum().item(), "values"),
        (lambda x, w: x * w if (x > 0).all() else w, "values"),
        (lambda x, w: (x * w)[x > 0], "values"),
        (lambda x, w: (x * w).cpu(), "values"),
        (lambda x, w: sum(row * w for row in x), "batch"),
        (lambda x, w: x @ w[:3], "RuntimeError"),
        (lambda x, w: (x * w).argmax(), "output"),
    ],
)
def test_what_cannot_be_traced_is_refused(traced, function, cause):
    with pytest.raises(InputError, match=f"mine: .*{cause}"):
        traced(function, (4,), (4,))


def test_a_decoder_from_its_config(config):
    full, lora = (trace_config(config(LLAMA), sequence=32, lora=lora) for lora in (False, True))
    layer = 2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * 128
    assert (full.group, full.tokens, full.parameters) == ("decoder", 32, 2 * layer + 2 * 6400 + 5 * 64)
    assert products(full.inference, 3).sum() == pytest.approx(2 * 3 * 32 * (2 * layer + 6400), rel=0.001)
    assert products(full.backward, 3).sum() == pytest.approx(2 * products(full.forward, 3).sum(), rel=0.001)
    assert products(full.decode, 3).sum() == pytest.approx(products(full.inference, 3).sum() / 32, rel=0.001)
    # The new token attends to the 32 in the cache and to itself.
    assert full.decode.flops[1, full.decode.role == Role.ATTENTION] == pytest.approx([4 * 33 * 64] * 2)
    assert lora.trained.sum() == lora.parameters - full.parameters > 0
    assert len(products(lora.inference, 1)) == len(products(lora.forward, 1)) == len(products(full.forward, 1)) + 28


@pytest.mark.parametrize(
    ("settings", "group", "generates"),
    [
        ({"model_type": "bert", **TEXT}, "encoder", False),
        ({"model_type": "t5", "num_layers": 1}, "encoder", True),
        ({"model_type": "vit", "num_hidden_layers": 2}, "vision", False),
        ({"model_type": "resnet", "depths": [1, 1, 1, 1]}, "cnn", False),
        (LLAMA | {"model_type": "mixtral"}, "experts", True),
    ],
)
def test_each_kind_of_config_is_traced(config, settings, group, generates):
    program = trace_config(config(settings) / "config.json", sequence=1 << 17 if group == "experts" else 16)
    assert (program.group, program.decode is not None) == (group, generates)
    assert products(program.backward, 4).sum() / products(program.forward, 4).sum() == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("{", "JSON"),
        ([], "model_type"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "code.Config"}}, "'mine'"),
        (LLAMA | {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        (LLAMA | {"hidden_size": 1 << 24}, "parameters"),
        (LLAMA | {"intermediate_size": -1}, "RuntimeError"),
    ],
)
def test_a_bad_config_is_refused(config, settings, cause):
    with pytest.raises(InputError, match=cause):
        trace_config(config(settings), sequence=16)


def test_the_example_in_the_manual_runs(torch, capsys):
    # Here and not in a new process, as other pages' examples are, because that would import PyTorch once more.
    page = (Path(__file__).parents[2] / "docs" / "simulator.md").read_text()
    exec(page.partition("```py\n")[2].partition("```")[0], {})
    assert "kernels in the backward pass" in capsys.readouterr().out


def test_without_pytorch_the_families_are_known_and_the_extra_is_named():
    script = (
        "import sys; sys.modules['torch'] = None\n"
        "from powersig.simulation.world.zoo import FAMILIES, draw_program\n"
        "draw_program(next(iter(FAMILIES)), None)"
    )
    assert "[torch]" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr


# One family from each of the zoo's drawing functions. `make model` draws them all.
@pytest.mark.parametrize("family", ["gpt2", "looped_moe", "resnet_basic", "unet", "dit", "dlrm"])
def test_a_draw_follows_its_seed_and_runs_backward_through_the_layers(torch, family):
    program, again = (draw_program(family, np.random.default_rng(3)) for _ in range(2))
    assert (program.name, program.group) == (again.name, FAMILIES[family])
    assert np.array_equal(program.backward.size_bytes, again.backward.size_bytes)
    assert products(program.inference, 8)[:-1] == pytest.approx(products(program.forward, 8)[:-1])
    origins = program.backward.origin[program.backward.role <= Role.ATTENTION]
    assert (np.diff(origins) <= 0).all()
    assert (program.forward.role[origins] <= Role.ATTENTION).all()


def test_a_traced_training_step_has_the_kernels_of_the_real_one(torch, data):
    from benchmarks.traced_schedules import CASES, compare

    name = "train-cs336-xu-fp32-a100"
    figures, correlation = compare(data / "timelines" / f"{name}.csv.gz", CASES[name])
    assert correlation > 0.91  # 0.932
    for figure in ("kernels", "matrix share of time", "backward over forward"):
        measured, simulated = figures[figure]
        assert simulated == pytest.approx(measured, rel=0.15), figure
