"""What a model of GPU can do at the most, found by its name. ratings.toml holds the figures and their sources."""

import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, convert

_Positive = Annotated[float, Meta(gt=0, lt=1e9)]
_Amount = Annotated[float, Meta(ge=0, lt=1e9)]
_Resting = Annotated[float, Meta(ge=0, le=350)]  # a quarter of the largest GPU's power. More would clear real work
# These words of a name tell its socket, memory or count, and no model.
_FITTINGS = re.compile(r"(?<![A-Z\d])(?:(SXM|NVL|HBM|PCIE|GEN|GDDR|X)\d+[EX]?)(?![A-Z\d])")
_SPELLINGS = (
    (r"\b(?:G[ABH]|AD)10\d(?:GL)? (?=\[)", ""),  # lspci names the chip, and then the product in brackets
    (r"(?<=\d)(?=SXM|PCIE|NVL)", " "),
    (r"80GB.HBM3", "SXM"),  # the driver's name for an H100 SXM, whatever bus the text goes on to mention
)
_MODEL = re.compile(r"[A-Z]+\d+[A-Z]*|RTX|0X\w+")


@dataclass(frozen=True)
class Rating:
    """ratings.toml explains the fields. Without a `cost_pj`, all time counts at the peak rate."""

    peak_tflops: _Positive
    fastest_tflops: _Positive
    fastest_format: str = "its fastest number format"
    rated_w: _Amount = 0.0
    floor_w: _Resting = 0.0
    idle_w: _Resting = 0.0
    cost_pj: _Amount = 0.0


@cache
def built_in() -> dict[str, Rating]:
    entries: dict[str, dict[str, Any]] = {}
    for title, own in tomllib.loads(Path(__file__).with_name("ratings.toml").read_text()).items():
        entries[title] = entries.get(own.pop("like", ""), {}) | own
    return {title: convert(each, Rating) for title, each in entries.items()}


def _named(name: str) -> list[Rating | None]:
    """One for each model in a name. Words count whole, since a GH200 is no H200 and an L40 no L40S."""
    name = name.upper()
    for pattern, plain in _SPELLINGS:
        name = re.sub(pattern, plain, name)
    words = set(re.findall(r"[A-Z\d]+", _FITTINGS.sub(r"\1", name)))
    models = sorted(filter(_MODEL.fullmatch, words))
    variants = words & {"SXM", "NVL", "PCIE"}
    variant = variants.pop() if len(variants) == len(models) == 1 else ""
    return [built_in().get(f"{model} {variant}") or built_in().get(model) for model in models] or [None]


def unknown(names: Iterable[str]) -> list[str]:
    return [name for name in names if None in _named(name)]


def rating_of(names: Iterable[str], own: Rating | None = None) -> Rating | None:
    """A rating that holds whichever of the names is true. A user's `own` stands in for those that are unknown."""
    found = [each or own for name in names for each in _named(name)] + [own] * bool(own)
    if not (ratings := [each for each in found if each]) or len(ratings) < len(found):
        return None
    fastest = max(ratings, key=lambda each: each.fastest_tflops)
    return Rating(
        max(each.peak_tflops for each in ratings),
        fastest.fastest_tflops,
        fastest.fastest_format,
        max(each.rated_w for each in ratings),
        *(min(getattr(each, name) for each in ratings) for name in ("floor_w", "idle_w", "cost_pj")),
    )
