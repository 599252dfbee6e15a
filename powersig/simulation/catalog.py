"""The numbers that describe a model and a GPU, by name: the built-in ones, and those in a user's TOML file."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, ValidationError, convert

from powersig.errors import InputError
from powersig.formats.text.table import read_settings

T = TypeVar("T")
Entry = TypeVar("Entry", "ModelShape", "Gpu")
_Count = Annotated[int, Meta(ge=1, le=10**7)]
_CountOrZero = Annotated[int, Meta(ge=0, le=10**7)]
_Positive = Annotated[float, Meta(gt=0, lt=1e308)]
_HERE = Path(__file__).parent
_MAX_KERNELS = 200_000  # weight matrices in a model; a step holds some tens of kernels for each
PAPER_FAMILIES = (
    *("apertus8b", "dsv2lite", "falcon10b", "gemma9b", "granite8b", "llama8b", "mistral7b", "nemo12b", "olmo13b"),
    *("ossmoe20b", "phi4", "qwen14b", "qwen4b", "qwen8b", "stablelm12b", "starcoder15b", "yi9b"),
)


@dataclass(frozen=True)
class ModelShape:
    """A decoder-only transformer. With `experts`, `feed_forward` is the width of one expert."""

    layers: _Count
    width: _Count
    heads: _Count
    feed_forward: _Count
    vocabulary: _Count
    kv_heads: _CountOrZero = 0  # 0: as many as `heads`
    head_width: _CountOrZero = 0  # 0: `width` over `heads`
    gated: bool = True
    tied_embeddings: bool = False
    experts: _CountOrZero = 0
    active_experts: _CountOrZero = 0
    shared_experts: _CountOrZero = 0
    norms: _Count = 2  # in each layer
    layer_norm: bool = False  # PyTorch has one kernel for LayerNorm, and RMSNorm is written out as seven
    qk_norm: bool = False
    soft_cap: bool = False
    batch: _Count = 8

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

    def check(self, where: str) -> None:
        if self.heads > self.width:
            raise InputError(where, "has more heads than its width", "Correct heads or width")
        if (self.experts or self.active_experts or self.shared_experts) and not 0 < self.active_experts <= self.experts:
            raise InputError(where, "has experts that do not add up", "Give experts, and active_experts from 1 to that")
        if self.layers * (4 + 3 * (self.experts + self.shared_experts) + self.norms) > _MAX_KERNELS:
            raise InputError(where, f"has over {_MAX_KERNELS:,} weight matrices", "Give fewer layers or experts")


@dataclass(frozen=True)
class Gpu:
    """A GPU with its host, board and bench. gpus.toml explains each number and says where it comes from."""

    memory_gb: _Positive
    matrix_tflops: _Positive
    bandwidth_tb_s: _Positive
    link_gb_s: _Positive
    host_link_gb_s: _Positive
    power_cap_w: _Positive
    supply_v: _Positive
    regulator_hz: _Positive
    regulator_load: _Positive
    idle_load: _Positive
    matrix_load: _Positive
    transfer_load: _Positive
    attention_load: _Positive
    arithmetic_load: _Positive
    memory_load: _Positive
    latency_load: _Positive
    peak_w: _Positive
    matrix_efficiency: _Positive
    bandwidth_efficiency: _Positive
    launch_s: Annotated[float, Meta(gt=0, le=1)]
    step_pause_s: _Positive
    sync_pause_s: _Positive
    sync_every_s: _Positive
    paging_s: _Positive
    gap_s: Annotated[float, Meta(gt=0, le=1)]
    ramp_s: _Positive
    matrix_tail_s: _Positive
    memory_tail_s: _Positive
    jitter: Annotated[float, Meta(gt=0, le=0.2)]
    clock_wander: Annotated[float, Meta(gt=0, le=0.2)]
    matrix_ripple: _Positive
    memory_ripple: _Positive
    background_load: _Positive
    supply_hz: Annotated[float, Meta(gt=0, le=50e3)]
    supply_q: Annotated[float, Meta(gt=0, le=20)]
    supply_zero_hz: _Positive
    bulk_hz: _Positive
    bulk_gain: _Positive
    sensor_noise_a: _Positive

    def check(self, where: str) -> None:
        if self.power_cap_w <= 1.1 * self.idle_load * self.peak_w:
            raise InputError(where, "has a power cap at or near its idle power", "Raise power_cap_w or lower peak_w")
        if min(self.supply_hz, self.bulk_hz, self.bulk_hz * self.bulk_gain, self.supply_zero_hz) < 100:
            raise InputError(where, "has a supply slower than 100 Hz", "Raise supply_hz, supply_zero_hz or bulk_hz")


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
    try:
        convert(document, dict[Literal["models", "gpus"], dict[str, dict[str, Any]]])
    except ValidationError as error:
        mend = "Write sections [models.NAME] and [gpus.NAME]"
        raise InputError(source, "holds more than models and GPUs", mend) from error
    models = _entries(ModelShape, dict(catalog.models), document.get("models", {}), f"{source}, model")
    return Catalog(models, _entries(Gpu, dict(catalog.gpus), document.get("gpus", {}), f"{source}, GPU"))


def _entries(kind: type[Entry], known: dict[str, Entry], section: dict[str, Any], source: str) -> dict[str, Entry]:
    """Add a section's entries. What one leaves out comes from the one that it is `like` or replaces, or the H200."""
    for name, entry in section.items():
        where, usual = f"{source} {name}", "h200" if kind is Gpu and known else None
        like = entry.pop("like", name if name in known else usual)
        start = vars(choose(known, str(like), where, "entry")) if like else {}
        for key in entry:
            choose(kind.__annotations__, key, where, "setting")
        try:
            known[name] = convert(start | entry, kind)
        except ValidationError as error:
            mend = 'Correct that setting, or start from another entry with like = "NAME"'
            raise InputError(where, f"is not valid ({error})", mend) from error
        known[name].check(where)
    return known
