"""What a real model needs of a GPU's memory, which of its layers LoRA adapts, and that it brings no code with it."""

import json
import weakref

import pytest

import powersig
from powersig import InputError, run_workload
from tests.workloads.test_real_disguises import TINY, shrunk

pytestmark = pytest.mark.usefixtures("torch")
QWEN_8B = {"model_type": "qwen3", "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 12288}
QWEN_8B |= {"num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}


def saved(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder / "config.json")


def test_what_will_not_fit_is_said_before_a_weight_is_made(run, tmp_path, monkeypatch):
    from powersig.workloads import models

    command = ("workload", "full", "--hf-model", saved(tmp_path, QWEN_8B))
    monkeypatch.setattr(models, "free_gb", lambda _: 79.0)
    refused = run(*command, "--device", "cpu")
    assert (refused.code, "needs about 8" in refused.err) == (2, True)
    assert "With --optimizer fused --checkpoint it needs 65.5 GB" in refused.err
    need = run(*command, "--dry-run", "--memory-gb", 141, "--checkpoint", "--json").json["memory"]
    assert (need["parameters"], need["peak_gb"]) == (8_190_735_360, pytest.approx(81.907, abs=0.001))
    assert "smaller model" in run(*command, "--dry-run", "--memory-gb", 24).err


@pytest.mark.parametrize(
    ("workload", "given"),
    [
        ("full", {"batch": 1, "sequence": 4}),
        ("full", {"batch": 1, "sequence": 4, "optimizer": "fused"}),
        ("full", {"batch": 1, "sequence": 4, "evasion": "spread_update"}),
        ("full", {}),
        ("full", {"checkpoint": True}),
        ("full", {"evasion": "split_passes"}),
        ("lora", {}),
        ("lora", {"evasion": "split_passes", "batch": 4}),
    ],
)
def test_the_estimate_is_near_what_pytorch_holds_at_its_peak(torch, tmp_path, monkeypatch, workload, given):
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    from powersig.workloads import models

    live, peaks = {}, [0]

    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            for storage in (each.untyped_storage() for each in tree_leaves(result) if torch.is_tensor(each)):
                if (address := storage.data_ptr()) and address not in live:
                    live[address] = storage.nbytes()
                    weakref.finalize(storage, live.pop, address)
            peaks[0] = max(peaks[0], sum(live.values()))
            return result

    monkeypatch.setattr(models, "dtype_for", lambda _: torch.bfloat16)
    monkeypatch.setattr("powersig.workloads.passes._disable_current_modes", torch.enable_grad)
    sizes = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 3}
    name = saved(tmp_path, {"model_type": "llama", "num_attention_heads": 4, "num_key_value_heads": 1, **sizes})
    with Count():
        warm = {"warmup_s": 1e-9, "on_warm": lambda: peaks.insert(0, 0)}
        done = run_workload(workload, **TINY | {"hf_model": name, "sequence": 32} | given, turns=1, **warm)
    assert done.memory.peak_gb * 1e9 == pytest.approx(peaks[0], rel=0.2)


@pytest.mark.parametrize("family", ["deepseek-moe3b", "gptoss-moe3b", "llama1b"])
def test_lora_adapts_what_the_simulator_does(tmp_path, family):
    """Attention alone where there are experts: no router, no expert, and no shared or dense block beside them."""
    name = shrunk(tmp_path, family)
    model = run_workload("lora", turns=1, **TINY | {"hf_model": name}).network
    adapters = {key: each.numel() for key, each in model.named_parameters() if each.requires_grad}
    assert all("self_attn" in key for key in adapters) == (family != "llama1b")
    assert sum(adapters.values()) == powersig.trace_config(name, sequence=16, lora=True).trained.sum()


@pytest.fixture
def hub_kernels(monkeypatch):
    """As on a GPU's machine, Triton and the `kernels` package are there. Asking the Hub for a kernel fails the test."""
    from transformers.integrations import hub_kernels
    from transformers.quantizers import quantizer_mxfp4

    monkeypatch.setattr(quantizer_mxfp4, "is_triton_available", lambda *_: True)
    monkeypatch.setattr(quantizer_mxfp4, "is_kernels_available", lambda *_: True)
    monkeypatch.setattr(hub_kernels, "get_kernel", lambda name, *_, **__: pytest.fail(f"{name} was fetched"), False)


def test_gpt_oss_is_dequantised_and_fetches_no_kernel(torch, tmp_path, hub_kernels):
    from safetensors.torch import save_file

    name = shrunk(tmp_path, "gptoss-moe3b", num_hidden_layers=1)
    weights = run_workload("prefill", turns=1, **TINY | {"hf_model": name}).network.state_dict()
    for key in [key for key in weights if key.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(key).shape
        # Blocks of 32 values of four bits, of which 2 stands for 1.0, each with a power of two that is biased by 127.
        weights[f"{key}_blocks"] = torch.full((experts, outputs, inputs // 32, 16), 0x22, dtype=torch.uint8)
        weights[f"{key}_scales"] = torch.full((experts, outputs, inputs // 32), 127 - 5, dtype=torch.uint8)
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    shrunk(tmp_path, "gptoss-moe3b", num_hidden_layers=1, quantization_config={"quant_method": "mxfp4"})
    model = run_workload("lora", turns=1, **TINY | {"hf_model": str(tmp_path)}).network
    assert model.get_base_model().model.layers[0].mlp.experts.down_proj.unique().tolist() == [1 / 32]


def test_a_config_names_no_kernel_and_other_quantisations_are_refused(tmp_path, hub_kernels):
    name = shrunk(tmp_path, "llama1b", attn_implementation="kernels-community/flash-attn")
    assert run_workload("prefill", turns=1, **TINY | {"hf_model": name}).network.config._attn_implementation == "sdpa"
    shrunk(tmp_path, "llama1b", quantization_config={"quant_method": "eetq"})
    with pytest.raises(InputError, match="quantised by eetq"):
        run_workload("prefill", turns=1, **TINY | {"hf_model": str(tmp_path)})
    assert run_workload("prefill", turns=1, from_config=True, **TINY | {"hf_model": str(tmp_path)}).turns == 1
