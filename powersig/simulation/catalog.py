"""The numbers that describe a model and a GPU, by name: the built-in ones, and those in a user's TOML file."""

import dataclasses
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from powersig.errors import InputError
from powersig.formats.text.table import read_settings

T = TypeVar("T")
_HERE = Path(__file__).parent
_MAX_KERNELS = 200_000  # weight matrices in a model; a step holds some tens of kernels for each
PAPER_FAMILIES = (
    *("apertus8b", "dsv2lite", "falcon10b", "gemma9b", "granite8b", "llama8b", "mistral7b", "nemo12b", "olmo13b"),
    *("ossmoe20b", "phi4", "qwen14b", "qwen4b", "qwen8b", "stablelm12b", "starcoder15b", "yi9b"),
)


@dataclass(frozen=True)
class ModelShape:
    """A decoder-only transformer. With `experts`, `feed_forward` is the width of one expert."""

    layers: int
    width: int
    heads: int
    feed_forward: int
    vocabulary: int
    kv_heads: int = 0  # 0: as many as `heads`
    head_width: int = 0  # 0: `width` over `heads`
    gated: bool = True
    tied_embeddings: bool = False
    experts: int = 0
    active_experts: int = 0
    shared_experts: int = 0
    norms: int = 2  # in each layer
    layer_norm: bool = False  # PyTorch has one kernel for LayerNorm, and RMSNorm is written out as seven
    qk_norm: bool = False
    soft_cap: bool = False
    batch: int = 8

    @property
    def query_width(self) -> int:
        return self.heads * (self.head_width or self.width // self.heads)

    @property
    def kv_width(self) -> int:
        return self.query_width // self.heads * (self.kv_heads or self.heads)

    def layer_weights(self) -> list[tuple[int, int]]:
        """The inputs and outputs of each weight matrix in a layer."""
        width, inner = self.width, self.feed_forward
        attention = [(width, self.query_width), *[(width, self.kv_width)] * 2, (self.query_width, width)]
        block = [*[(width, inner)] * (2 if self.gated else 1), (inner, width)]
        return attention + block * (self.experts + self.shared_experts or 1)

    @property
    def parameters(self) -> int:
        embeddings = self.vocabulary * self.width * (1 if self.tied_embeddings else 2)
        return self.layers * sum(rows * columns for rows, columns in self.layer_weights()) + embeddings


@dataclass(frozen=True)
class Gpu:
    """A GPU with its host, board and bench. gpus.toml explains each number and says where it comes from."""

    memory_gb: float
    matrix_tflops: float
    bandwidth_tb_s: float
    link_gb_s: float
    host_link_gb_s: float
    power_cap_w: float
    supply_v: float
    regulator_hz: float
    regulator_load: float
    idle_load: float
    matrix_load: float
    transfer_load: float
    attention_load: float
    arithmetic_load: float
    memory_load: float
    latency_load: float
    peak_w: float
    matrix_efficiency: float
    bandwidth_efficiency: float
    launch_s: float
    step_pause_s: float
    sync_pause_s: float
    sync_every_s: float
    paging_s: float
    gap_s: float
    ramp_s: float
    matrix_tail_s: float
    memory_tail_s: float
    jitter: float
    clock_wander: float
    matrix_ripple: float
    memory_ripple: float
    background_load: float
    supply_hz: float
    supply_q: float
    supply_zero_hz: float
    bulk_hz: float
    bulk_gain: float
    sensor_noise_a: float


@dataclass(frozen=True)
class Catalog:
    models: Mapping[str, ModelShape]
    gpus: Mapping[str, Gpu]

    def model(self, name: str) -> ModelShape:
        return choose(self.models, name, "--family", "model")

    def gpu(self, name: str) -> Gpu:
        return choose(self.gpus, name, "--gpu", "GPU")


def choose(known: Mapping[str, T], name: str, source: str, what: str) -> T:
    """Look a name up, and list the valid ones if it is not there."""
    if name not in known:
        raise InputError(source, f"there is no {what} called {name!r}", f"Choose from {', '.join(known)}")
    return known[name]


def starting_gpu() -> Gpu:
    """The H200 before any fit."""
    return Gpu(**read_settings(_HERE / "gpus.toml")["gpus"]["h200"])


@cache
def _built_in() -> Catalog:
    document = read_settings(_HERE / "gpus.toml") | read_settings(_HERE / "models.toml")
    document["gpus"]["h200"] |= read_settings(_HERE / "fitted.toml")["gpus"]["h200"]
    return _extend(Catalog({}, {}), document, "the built-in catalog")


def load_catalog(path: str | os.PathLike[str] | None = None) -> Catalog:
    """The built-in models and GPUs, with a user's on top."""
    return _built_in() if path is None else _extend(_built_in(), read_settings(path), os.fspath(path))


def _extend(catalog: Catalog, document: dict[str, Any], source: str) -> Catalog:
    sound = all(
        isinstance(each, dict) and all(isinstance(e, dict) for e in each.values()) for each in document.values()
    )
    if not sound or set(document) - {"models", "gpus"}:
        raise InputError(source, "holds more than models and GPUs", "Write sections [models.NAME] and [gpus.NAME]")
    models, gpus = dict(catalog.models), dict(catalog.gpus)
    for name, entry in document.get("models", {}).items():
        where = f"{source}, model {name}"
        models[name] = _build(ModelShape, entry, models, name if name in models else None, where)
        _check_model(models[name], where)
    for name, entry in document.get("gpus", {}).items():
        where = f"{source}, GPU {name}"
        gpus[name] = _build(Gpu, entry, gpus, name if name in gpus else "h200" if gpus else None, where)
        _check_gpu(gpus[name], where)
    return Catalog(models, gpus)


def _build(kind: type[Any], entry: dict[str, Any], known: Mapping[str, Any], like: str | None, where: str) -> Any:
    """Make a specification from an entry, taking what it leaves out from the one that it is `like`."""
    like = entry.get("like", like)
    values = dataclasses.asdict(choose(known, str(like), where, "entry")) if like else {}
    fields = {field.name: field for field in dataclasses.fields(kind)}
    for key, value in entry.items():
        if key == "like":
            continue
        field = choose(fields, key, where, "setting")
        if field.type is bool:
            sound, wanted = type(value) is bool, "true or false"
        elif field.type is int:
            least = 0 if field.default == 0 else 1
            sound, wanted = type(value) is int and least <= value <= 10**7, f"a whole number from {least} to 10,000,000"
        else:
            sound, wanted = type(value) in (int, float) and 0 < value < math.inf, "a number above zero"
        if not sound:
            raise InputError(where, f"{key} is {value!r}", f"Give {wanted}")
        values[key] = value
    if missing := [
        name for name, field in fields.items() if name not in values and field.default is dataclasses.MISSING
    ]:
        raise InputError(where, f"lacks {', '.join(missing)}", 'Add them, or start from another with like = "NAME"')
    return kind(**values)


def _check_model(shape: ModelShape, where: str) -> None:
    if shape.heads > shape.width:
        raise InputError(where, "has more heads than its width", "Correct heads or width")
    if not (
        0 < shape.active_experts <= shape.experts or shape.active_experts == shape.experts == shape.shared_experts == 0
    ):
        raise InputError(where, "has experts that do not add up", "Give experts, and active_experts from 1 to that")
    if shape.layers * (4 + 3 * (shape.experts + shape.shared_experts) + shape.norms) > _MAX_KERNELS:
        raise InputError(where, f"has over {_MAX_KERNELS:,} weight matrices", "Give fewer layers or experts")


def _check_gpu(gpu: Gpu, where: str) -> None:
    if gpu.power_cap_w <= 1.1 * gpu.idle_load * gpu.peak_w:
        raise InputError(where, "has a power cap at or near its idle power", "Raise power_cap_w or lower peak_w")
    if min(gpu.supply_hz, gpu.bulk_hz, gpu.bulk_hz * gpu.bulk_gain, gpu.supply_zero_hz) < 100:
        raise InputError(where, "has a supply that is slower than 100 Hz", "Raise supply_hz, supply_zero_hz or bulk_hz")
    for name, most in (
        ("supply_hz", 50e3),
        ("supply_q", 20),
        ("jitter", 0.2),
        ("clock_wander", 0.2),
        ("launch_s", 1),
        ("gap_s", 1),
    ):
        if getattr(gpu, name) > most:
            raise InputError(where, f"{name} is {getattr(gpu, name):g}", f"Give at most {most:g}")
