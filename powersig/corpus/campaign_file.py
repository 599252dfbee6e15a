"""Read a campaign's TOML file into the captures that it asks for. docs/workloads.md shows an example."""

import os
import random
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from powersig.corpus.real_jobs import NO_DISGUISE, checked_job, split_runnable
from powersig.corpus.records import Tags
from powersig.errors import InputError
from powersig.formats.faults import import_extra
from powersig.formats.settings import read_settings
from powersig.simulation.disguise import Disguise, parse_disguise
from powersig.simulation.non_ai import NON_AI_WORKLOADS
from powersig.trace import ReadOptions
from powersig.workloads.job import INFERENCE, Job

_NUMBER = (int, float)
_KEYS: dict[str, Any] = {
    "source": str,
    "rate_hz": _NUMBER,
    "channel": str,
    "device": str,
    "seconds": _NUMBER,
    "warmup_s": _NUMBER,
    "timeout_s": _NUMBER,
    "captures": int,
    "seed": int,
    "workloads": list,
    "evasions": list,
    "families": dict,
}
_DEFAULTS = {
    "seconds": 5.0,
    "warmup_s": 10.0,
    "timeout_s": 1800.0,  # a first capture may have to download its weights
    "captures": 3,
    "seed": 0,
    "workloads": [],
    "evasions": [],
    "families": {},
}
_FAMILY_KEYS: dict[str, Any] = {"hf_model": str, "from_config": bool, "batch": int, "sequence": int}
_FAMILY_KEYS |= {"optimizer": str, "checkpoint": bool, "memory_gb": _NUMBER}


@dataclass(frozen=True)
class Capture:
    """One recording. `honest` is the workload that an evasion hides."""

    tags: Tags
    source: str
    job: Job
    honest: str | None

    @property
    def path(self) -> str:
        return f"{self.tags.workload}/{self.tags.capture}.psrec"


@dataclass(frozen=True)
class Plan:
    """The captures in shuffled order, so that warming and the time of day do not go with any label."""

    captures: tuple[Capture, ...]
    seconds: float
    options: ReadOptions
    timeout_s: float


def read_campaign(path: str | os.PathLike[str]) -> Plan:
    """Everything that can be refused is refused here, before the first capture."""
    given: dict[str, Any] = _DEFAULTS | _checked(read_settings(path), _KEYS, "source", path)
    import_extra(Path(path), "transformers", extra="torch")
    if not (
        all(given[key] > 0 for key in ("seconds", "captures", "timeout_s")) and given["warmup_s"] >= 0 <= given["seed"]
    ):
        raise InputError(path, "has a seconds, captures, timeout_s, warmup_s or seed that is too low", "Raise it")
    names = [
        each for name in map(str, given["workloads"]) for each in (NON_AI_WORKLOADS if name == "non-ai" else [name])
    ]
    families = {name.lower(): _checked(own, _FAMILY_KEYS, "hf_model", path) for name, own in given["families"].items()}
    jobs: list[tuple[str, str, Disguise, dict[str, Any]]]
    jobs = [(name, name, NO_DISGUISE, {}) for name in names if name in NON_AI_WORKLOADS]
    wanted = [(name, NO_DISGUISE) for name in names if name not in NON_AI_WORKLOADS]
    for text in map(str, given["evasions"]):
        disguise = parse_disguise(beside if (beside := Path(path).parent / text).is_file() else text)
        if not_run := split_runnable(disguise)[1]:
            raise InputError(path, f"would mislabel captures ({not_run[0]})", "Record those with `powersig record`")
        wanted.append((disguise.workload or "full", disguise))
    if (wanted and not families) or not (wanted or jobs):
        raise InputError(path, "names no family or no workload", "Add `workloads` and a [families.NAME] section")
    jobs += [(family, *each, own) for family, own in families.items() for each in wanted]
    captures = {}
    for family, workload, disguise, own in jobs:
        job = checked_job(Job(workload, **own, device=given.get("device"), warmup_s=given["warmup_s"]), disguise)
        source = given["source"].replace("{family}", family).replace("{workload}", workload)
        for number in range(given["captures"]):
            honest = _tags(family, workload, "", number).workload if disguise.moves else None
            capture = Capture(
                _tags(family, workload, str(disguise), number),
                source,
                replace(job, seed=given["seed"] + number),
                honest,
            )
            captures[capture.path] = capture
    order = list(captures.values())
    random.Random(given["seed"]).shuffle(order)
    options = ReadOptions(given.get("rate_hz"), given.get("channel"))
    return Plan(tuple(order), given["seconds"], options, given["timeout_s"])


def _checked(given: Any, keys: Mapping[str, Any], needed: str, path: str | os.PathLike[str]) -> dict[str, Any]:
    if not isinstance(given, dict) or needed not in given:
        raise InputError(path, f"lacks a `{needed}`", "See docs/workloads.md for an example")
    for key, value in given.items():
        if key not in keys:
            raise InputError(path, f"has the unknown key {key!r}", f"Use only {', '.join(keys)} there")
        if not isinstance(value, keys[key]):
            raise InputError(path, f"{value!r} does not suit {key}", "See docs/workloads.md for an example")
    return given


def _tags(family: str, workload: str, strategy: str, number: int) -> Tags:
    if workload in NON_AI_WORKLOADS:
        return Tags(f"other_{workload}", str(number), "non-ai", family, "kernel")
    name = re.sub(r"[^\w.+-]|^\.", "-", f"{family}_{workload}" + f"_{strategy}" * bool(strategy))
    label = "inference" if workload in INFERENCE else "training"
    return Tags(
        name, str(number), label, family, "evasion" if strategy else workload.replace("prefill", label), strategy
    )
