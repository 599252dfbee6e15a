"""Take what a GPU with no probe can give: kernel timelines, throughput and NVML's power, a few minutes at a time.

It runs many architectures, each as inference, training and disguised training.
"""

import json
import math
import os
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from powersig import workloads
from powersig.corpus.campaign import Row, checked_job, record_work, write_with_costs
from powersig.corpus.records import THROUGHPUT_COLUMN
from powersig.corpus.sources import write_manifest
from powersig.errors import InputError
from powersig.formats import open_trace, read_table
from powersig.formats.files import atomic_write
from powersig.formats.text.table import read_settings
from powersig.parallel import Progress
from powersig.simulation.catalog import choose
from powersig.simulation.evasions.disguise import parse_disguise
from powersig.simulation.timelines.files import read_events, write_events
from powersig.trace import ReadOptions
from powersig.workloads.job import INFERENCE, RealJob, learning_of
from powersig.workloads.worker import NoDeviceError, OverdueError, StoppedError, Worker, WorkloadError

INDEX, FAILURES = "index.csv", "failed.csv"
_WARMUP_S = 3.0
_REHEARSAL_TOKENS = 16
_SMALL_STEPS = "step_size:batch=0.25+pad_forward+fused_opt"
# The architectures take these in turn: one of each pair for full training, and later the other for LoRA.
_FOR_DECODERS = (
    ("rare_update:passes=4+split_passes+spread_update", _SMALL_STEPS),
    ("rare_update:passes=4+interleave+spread_update", "lora_dilute"),
    ("chunked_opt:chunks=4", "decode_cover:slices=4"),
    ("defer_weights+fused_opt", "step_size:batch=0.125+time_share:share=0.9,period_s=0.5"),
)
# Experts and batch norms mix the sequences of a batch, and not all of these can decode.
_FOR_OTHERS = (
    ("rare_update:passes=4+spread_update", _SMALL_STEPS),
    ("dilute:decoys=4", "throttle"),
    ("pad_forward+fused_opt", "lora_dilute"),
)
_WITHOUT_DECODE = ("bert", "vit", "resnet", "convnext")
_WITHOUT_LINEAR_LAYERS = ("resnet",)


@dataclass(frozen=True)
class ProfileRun:
    """One job. `honest` names the run of the same training without the disguise."""

    name: str
    honest: str
    job: RealJob
    tags: Mapping[str, str]

    @classmethod
    def of(cls, family: str, job: RealJob, strategy: str) -> "ProfileRun":
        honest, label = f"{family}-{job.workload}", "inference" if job.workload in INFERENCE else "training"
        tags = {"label": label, "kind": "evasion" if strategy else job.workload, "family": family, "strategy": strategy}
        job = checked_job(job, parse_disguise(strategy)) if strategy else job
        return cls(honest + "-disguised" * bool(strategy), honest, job, tags)


def architectures(names: Sequence[str] | None, *, is_rehearsal: bool) -> dict[str, dict[str, Any]]:
    """The configs of those that are named, by default all. For a rehearsal they are shrunk."""
    listed = read_settings(Path(workloads.__file__).with_name("architectures.toml"))
    shrunk = listed["rehearsal"] if is_rehearsal else {}
    chosen = {name: choose(listed["architectures"], name, "--architectures", "architecture") for name in names or ()}
    return {
        name: {key: shrunk.get(key, value) for key, value in config.items()}
        for name, config in (chosen or listed["architectures"]).items()
    }


def plan_runs(folder: Path, names: Sequence[str] | None, device: str | None) -> list[ProfileRun]:
    """First prefill, training and a disguise of every architecture, and then decode and LoRA with its disguise.

    So a profile that is never finished is still wide and balanced.
    """
    is_rehearsal, rounds = device == "cpu", (list[ProfileRun](), list[ProfileRun]())
    everything, turns = architectures(None, is_rehearsal=is_rehearsal), [0, 0]
    wanted = architectures(names, is_rehearsal=is_rehearsal)
    for family, config in everything.items():
        decodes = config["model_type"] not in _WITHOUT_DECODE
        is_plain = decodes and "num_experts_per_tok" not in config
        pairs = _FOR_DECODERS if is_plain else _FOR_OTHERS
        for_full, for_lora = pairs[turns[is_plain] % len(pairs)]
        turns[is_plain] += 1
        if family not in wanted:
            continue
        adapts = config["model_type"] not in _WITHOUT_LINEAR_LAYERS
        first = [("prefill", ""), ("full", ""), ("full", for_full)]
        second = [("decode", "")] * decodes + [("lora", ""), ("lora", for_lora)] * adapts
        base = {"hf_model": str(config_path(folder, family)), "batch": config.get("batch", 8), "device": device}
        base |= {"sequence": _REHEARSAL_TOKENS, "warmup_s": 0.01} if is_rehearsal else {"warmup_s": _WARMUP_S}
        for runs, jobs in zip(rounds, (first, second), strict=True):
            runs.extend(ProfileRun.of(family, RealJob(workload, **base), strategy) for workload, strategy in jobs)
    return [*rounds[0], *rounds[1]]


def config_path(folder: Path, family: str) -> Path:
    return folder.absolute() / "configs" / f"{family}.json"


def write_configs(folder: Path, configs: Mapping[str, Mapping[str, Any]]) -> None:
    """They stay beside the timelines, for `simulate --torch-model` to be held to them."""
    for family, config in configs.items():
        with atomic_write(config_path(folder, family)) as stream:
            stream.write(json.dumps({key: own for key, own in config.items() if key != "batch"}, indent=2).encode())


@dataclass(frozen=True)
class GpuProfile:
    """Of the `planned` runs, some were `done_before`, some are `recorded` now, and `left` are for the next call.

    The others have `failed`, now or before. `errors` are those of this call.
    """

    index: str
    device: str | None
    planned: int
    done_before: int
    recorded: int
    failed: int
    left: int
    warnings: tuple[str, ...]
    errors: tuple[InputError, ...]


@dataclass
class ProfileRunner:
    """One call's share of the runs. Each is measured for `seconds`. `deadline` is on the monotonic clock."""

    folder: Path
    seconds: float
    deadline: float
    stop: threading.Event
    _warnings: dict[str, None] = field(default_factory=dict)

    def take(self, runs: Sequence[ProfileRun], progress: Progress | None) -> GpuProfile:
        """Do the runs that the folder neither holds nor lists as failed, for as long as another is likely to end."""
        rows, failures = _rows(self.folder / INDEX), _rows(self.folder / FAILURES)
        rows = {name: row for name, row in rows.items() if (self.folder / f"{name}.csv.gz").exists()}
        before, errors, spans_s = sum(each.name in rows for each in runs), list[InputError](), list[float]()
        honest = {each.name: each.honest for each in runs if each.tags["strategy"]}
        with closing(Worker(self.stop)) as worker, suppress(StoppedError):
            for run in (each for each in runs if each.name not in rows and each.name not in failures):
                if self.stop.is_set() or self._left_s < max(spans_s[1:] or spans_s, default=0.0):
                    break
                if progress:
                    progress("Profiling", sum(each.name in rows or each.name in failures for each in runs), len(runs))
                began = time.monotonic()
                try:
                    rows[run.name] = self._profile(worker, run, {row["gpu"] for row in rows.values()})
                except NoDeviceError:
                    raise
                except WorkloadError as error:
                    if isinstance(error, OverdueError) and (spans_s or errors):
                        break  # it did not have a whole call's time
                    failures[run.name] = {"name": run.name, "cause": error.cause, "mend": error.mend}
                    errors.append(error)
                    write_manifest(self.folder / FAILURES, list(failures.values()))
                    continue
                spans_s.append(time.monotonic() - began)
                # A rarer update alone can make a disguise faster than its plain training.
                write_with_costs(self.folder / INDEX, rows, honest, "name", most=math.inf)
        done = sum(each.name in rows for each in runs)
        failed = sum(each.name in failures and each.name not in rows for each in runs)
        device = next((row["gpu"] for row in rows.values()), None)
        counts = (len(runs), before, done - before, failed, len(runs) - done - failed)
        return GpuProfile(os.fspath(self.folder / INDEX), device, *counts, tuple(self._warnings), tuple(errors))

    @property
    def _left_s(self) -> float:
        return self.deadline - time.monotonic()

    def _profile(self, worker: Worker, run: ProfileRun, devices: set[str]) -> Row:
        """The throughput and the power are measured first, and the timeline afterwards: profiling slows the host."""
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            raw = Path(scratch, "timeline")
            warm = worker.begin(run.name, run.job, self._left_s - self.seconds, timeline=raw)
            if others := devices - {warm["device"]}:
                cause = f"holds runs on {min(others)}, and this is {warm['device']}"
                raise InputError(self.folder, cause, "Name a new folder")
            power = self._watch(worker, warm["uuid"], run)
            if self.stop.is_set():
                raise StoppedError
            ended = worker.end(self._left_s)
            try:
                events = read_events(raw)
            except InputError as error:
                raise WorkloadError(run.name, f"its profile {error.cause}", error.mend) from error
        write_events(self.folder / f"{run.name}.csv.gz", events)
        self._warnings |= dict.fromkeys(f"{run.name}: {warning}" for warning in events.warnings)
        turns = max(len(events.marked_steps) - 1, 1)
        row: Row = {"name": run.name, **run.tags, "learning": "; ".join(learning_of(run.job)), "gpu": warm["device"]}
        row |= {"batch": run.job.batch, "sequence": run.job.sequence, "kernels": len(events.names), "turns": turns}
        row |= {"turn_s": f"{ended['turn_s']:.5g}", "profiled_turn_s": f"{events.end_s.max() / turns:.5g}"}
        return row | {"tokens_per_s": f"{ended['tokens_per_s']:.6g}", THROUGHPUT_COLUMN: "", **power}

    def _watch(self, worker: Worker, uuid: str | None, run: ProfileRun) -> Row:
        """A GPU whose power cannot be read still gives its timelines."""
        began, path = time.monotonic(), self.folder / "power" / f"{run.name}.psrec"
        if uuid is not None:
            try:
                options = ReadOptions(end_s=self.seconds)
                _, said = record_work(worker, uuid, "nvml", options, path, {"tags": run.tags}, self.stop)
            except InputError as error:
                self._warnings[f"no power is recorded: {error}"] = None
            else:
                self._warnings |= dict.fromkeys(said)
                watts = open_trace(path).samples()
                mean_w = f"{np.nanmean(watts):.1f}" if np.isfinite(watts).any() else ""
                return {"mean_power_w": mean_w, "power_file": path.relative_to(self.folder).as_posix()}
        self.stop.wait(began + self.seconds - time.monotonic())
        return {"mean_power_w": "", "power_file": ""}


def check_folder(folder: Path, *, is_rehearsal: bool) -> None:
    """Refuse a folder of other timelines, or of runs on the other kind of device, whose configs differ."""
    for row in _rows(folder / INDEX).values():
        if "tokens_per_s" not in row or "gpu" not in row:
            raise InputError(folder / INDEX, "lists timelines from elsewhere", "Name a new folder")
        if (row["gpu"] == "cpu") != is_rehearsal:
            raise InputError(folder, f"holds runs on {row['gpu']}", "Name a new folder")


def _rows(path: Path) -> dict[str, Row]:
    if not path.exists():
        return {}
    if (table := read_table(path, key_columns={"name"})) is None:
        raise InputError(path, "has no column of names", "Delete it, or name a new folder")
    return {row["name"]: dict(row) for row in table.rows}
