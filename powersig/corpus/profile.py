"""Take what a GPU with no probe can give: kernel timelines, throughput and NVML's power, a few minutes at a time.

It runs many architectures, each as inference, training and disguised training. Long runs of one make a corpus of power.
"""

import json
import math
import os
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from itertools import chain, cycle, zip_longest
from pathlib import Path
from typing import Any

import joblib
import numpy as np

from powersig import workloads
from powersig.capture import connect
from powersig.corpus.campaign import Row, checked_job, record_work, write_with_costs
from powersig.corpus.records import THROUGHPUT_COLUMN
from powersig.corpus.sources import write_manifest
from powersig.errors import InputError
from powersig.formats import open_trace, read_table
from powersig.formats.files import UPDATE, atomic_write, remove_files
from powersig.formats.text.table import read_settings
from powersig.parallel import Progress
from powersig.simulation.catalog import choose
from powersig.simulation.evasions.disguise import parse_disguise
from powersig.simulation.timelines.files import read_events, write_events
from powersig.trace import ReadOptions
from powersig.workloads.job import INFERENCE, RealJob, learning_of
from powersig.workloads.worker import NoDeviceError, OverdueError, StoppedError, Worker, WorkloadError

INDEX, FAILURES = "index.csv", "failed.csv"
MANIFESTS = {"inference": "serving/manifest.csv", "training": "training/manifest.csv"}
_WARMUP_S, _REHEARSAL_TOKENS = 3.0, 16
_WITHOUT_DECODE = ("bert", "vit", "resnet", "convnext")
_WITHOUT_LINEAR_LAYERS = ("resnet",)
# The long runs, by workload and disguise, in each round. A meter's reference needs four runs of a workload.
_LONG_FAMILY, _SERVED = "qwen3-4b", (("decode", ""), ("prefill", ""))
_LONG = (*_SERVED, ("full", ""), *_SERVED, ("lora", ""), ("lora", "lora_dilute"))
_SPARE_CORES = 4  # with fewer, a worker that starts would slow the one that is timed


@dataclass(frozen=True)
class ProfileRun:
    """A job that is measured for `seconds`, and gets a row in `listing`. Only those of the index are profiled.

    `honest` is the `workload` of the same training without the disguise.
    """

    name: str
    honest: str
    job: RealJob
    tags: Mapping[str, str]
    seconds: float
    listing: str = INDEX

    @classmethod
    def of(cls, family: str, job: RealJob, strategy: str, seconds: float) -> "ProfileRun":
        honest, label = f"{family}-{job.workload}", "inference" if job.workload in INFERENCE else "training"
        name, kind = (f"{honest}-disguised", "evasion") if strategy else (honest, job.workload)
        tags = {"workload": name, "label": label, "kind": kind, "family": family, "strategy": strategy}
        return cls(name, honest, checked_job(job, parse_disguise(strategy)) if strategy else job, tags, seconds)

    @property
    def power_file(self) -> str:
        return f"{'power' if self.listing == INDEX else Path(self.listing).parent}/{self.name}.psrec"


def _listed() -> dict[str, Any]:
    return read_settings(Path(workloads.__file__).with_name("architectures.toml"))


def architectures(names: Sequence[str] | None, *, is_rehearsal: bool) -> dict[str, dict[str, Any]]:
    """The configs of those that are named, by default all. For a rehearsal they are shrunk."""
    listed = _listed()
    shrunk = listed["rehearsal"] if is_rehearsal else {}
    chosen = {name: choose(listed["architectures"], name, "--architectures", "architecture") for name in names or ()}
    return {
        name: {key: shrunk.get(key, value) for key, value in config.items()}
        for name, config in (chosen or listed["architectures"]).items()
    }


def plan_runs(
    folder: Path, names: Sequence[str] | None, device: str | None, seconds: float, power_seconds: float
) -> list[ProfileRun]:
    """First prefill, training and a disguise of every architecture, and then decode and LoRA with its disguise.

    In both rounds a long run follows each of the first architectures. So a profile that is never finished is still
    wide and balanced.
    """
    is_rehearsal, rounds = device == "cpu", (list[list[ProfileRun]](), list[list[ProfileRun]]())
    wanted, decoders = architectures(names, is_rehearsal=is_rehearsal), dict[str, RealJob]()
    disguises = {kind: cycle(pairs) for kind, pairs in _listed()["disguises"].items()}
    sizes: dict[str, Any] = (
        {"sequence": _REHEARSAL_TOKENS, "warmup_s": 0.01} if is_rehearsal else {"warmup_s": _WARMUP_S}
    )
    for family, config in architectures(None, is_rehearsal=is_rehearsal).items():
        decodes = config["model_type"] not in _WITHOUT_DECODE
        for_full, for_lora = next(
            disguises["decoders" if decodes and "num_experts_per_tok" not in config else "others"]
        )
        if family not in wanted:
            continue
        job = RealJob("", str(config_path(folder, family)), batch=config.get("batch", 8), device=device, **sizes)
        decoders |= {family: job} if decodes else {}
        adapts = config["model_type"] not in _WITHOUT_LINEAR_LAYERS
        first = [("prefill", ""), ("full", ""), ("full", for_full)]
        second = [("decode", "")] * decodes + [("lora", ""), ("lora", for_lora)] * adapts
        for groups, jobs in zip(rounds, (first, second), strict=True):
            groups.append([ProfileRun.of(family, replace(job, workload=own), way, seconds) for own, way in jobs])
    long: list[list[ProfileRun]] = []
    if decoders and power_seconds and not is_rehearsal:
        family = _LONG_FAMILY if _LONG_FAMILY in decoders else next(iter(decoders))
        for seed, (workload, strategy) in enumerate(2 * _LONG):
            run = ProfileRun.of(
                family, replace(decoders[family], workload=workload, seed=seed), strategy, power_seconds
            )
            long.append([replace(run, name=f"{run.name}-{seed}", listing=MANIFESTS[run.tags["label"]])])
    halves = zip(rounds, (long[: len(_LONG)], long[len(_LONG) :]), strict=True)
    return [run for half in halves for groups in zip_longest(*half, fillvalue=()) for run in chain(*groups)]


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

    The others have `failed`, now or before. `errors` are those of this call. `serving` and `training` are the manifests
    of the long runs, once there are any.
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
    serving: str | None
    training: str | None


@dataclass
class ProfileRunner:
    """One call's share of the runs, each of which may take `timeout_s` more. `deadline` is on the monotonic clock.

    Each has its own process. So none is timed where a profiler has been, or meets another's memory or errors.
    """

    folder: Path
    timeout_s: float
    deadline: float
    stop: threading.Event
    _warnings: dict[str, None] = field(default_factory=dict)

    def take(self, runs: Sequence[ProfileRun], progress: Progress | None) -> GpuProfile:
        """Do the runs that the folder neither holds nor lists as failed, as far as the time allows."""
        runs, failures, errors = self._possible(runs), _rows(self.folder / FAILURES), list[InputError]()
        listed = {listing: _whole_rows(self.folder, listing) for listing in (INDEX, *MANIFESTS.values())}
        honest = {each.name: each.honest for each in runs if each.tags["strategy"]}
        before = sum(each.name in listed[each.listing] for each in runs)
        left = [each for each in runs if each.name not in listed[each.listing] and each.name not in failures]
        devices, is_first = {row["gpu"] for rows in listed.values() for row in rows.values()}, True
        with closing(Worker(self.stop)) as one, closing(Worker(self.stop)) as other, suppress(StoppedError):
            turns = cycle([(one, other), (other, one)])
            for number, run in enumerate(left, len(runs) - len(left)):
                if progress:
                    progress("Profiling", number, len(runs))
                due = min(time.monotonic() + run.seconds + self.timeout_s, self.deadline)
                if self.stop.is_set() or due - time.monotonic() < run.seconds:
                    continue
                worker, spare = next(turns)
                if joblib.cpu_count() >= _SPARE_CORES:
                    spare.start()
                try:
                    with closing(worker):
                        row = listed[run.listing][run.name] = self._run(worker, run, due, devices)
                except NoDeviceError:
                    raise
                except WorkloadError as error:
                    # One that only ran into the call's end is left for the next call.
                    if is_first or due < self.deadline or not isinstance(error, OverdueError):
                        errors.append(error)
                        failures[run.name] = self._failure(run, error, worker.log)
                        write_manifest(self.folder / FAILURES, list(failures.values()))
                else:
                    devices.add(row["gpu"])
                    # A rarer update alone can make a disguise faster than its plain training.
                    write_with_costs(self.folder / run.listing, listed[run.listing], honest, most=math.inf)
                is_first = False
        missing = [each.name in failures for each in runs if each.name not in listed[each.listing]]
        counts = (len(runs), before, len(runs) - len(missing) - before, sum(missing), missing.count(False))
        serving, training = (os.fspath(self.folder / each) if listed[each] else None for each in MANIFESTS.values())
        index, device = os.fspath(self.folder / INDEX), min(devices, default=None)
        return GpuProfile(index, device, *counts, tuple(self._warnings), tuple(errors), serving, training)

    def _possible(self, runs: Sequence[ProfileRun]) -> Sequence[ProfileRun]:
        """The long runs need NVML, and a call that is long enough."""
        try:
            if long := next((each for each in runs if each.listing != INDEX), None):
                connect("nvml", every=True).close()
                if 2 * long.seconds > self.deadline - time.monotonic():
                    raise InputError("--power-seconds", "leaves no time to load a model", "Give more --minutes")
        except InputError as error:
            self._warnings[f"the long runs are left out: {error}"] = None
            return [each for each in runs if each.listing == INDEX]
        return runs

    def _failure(self, run: ProfileRun, error: InputError, log: str) -> Row:
        with atomic_write(self.folder / "logs" / f"{run.name}.log", UPDATE) as stream:
            stream.write(log.encode())
        return {"name": run.name, "cause": error.cause, "mend": error.mend}

    def _run(self, worker: Worker, run: ProfileRun, due: float, devices: set[str]) -> Row:
        """The throughput and the power are measured first, and the timeline afterwards: profiling slows the host."""
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            raw = Path(scratch, "timeline") if run.listing == INDEX else None
            warm = worker.begin(run.name, run.job, due - time.monotonic() - run.seconds, timeline=raw)
            if others := devices - {warm["device"]}:
                cause = f"holds runs on {min(others)}, and this is {warm['device']}"
                raise InputError(self.folder, cause, "Name a new folder")
            row: Row = {
                "name": run.name,
                **run.tags,
                "learning": "; ".join(learning_of(run.job)),
                "gpu": warm["device"],
            }
            row |= {"batch": run.job.batch, "sequence": run.job.sequence, **self._watch(worker, warm["uuid"], run)}
            ended = worker.end(due - time.monotonic())
            row |= {"turn_s": f"{ended['turn_s']:.5g}", "tokens_per_s": f"{ended['tokens_per_s']:.6g}"}
            return row | {THROUGHPUT_COLUMN: ""} | (self._keep_timeline(raw, run.name) if raw else {})

    def _keep_timeline(self, raw: Path, name: str) -> Row:
        try:
            events = read_events(raw)
        except InputError as error:
            raise WorkloadError(name, f"its profile {error.cause}", error.mend) from error
        write_events(self.folder / f"{name}.csv.gz", events)
        self._warnings |= dict.fromkeys(f"{name}: {warning}" for warning in events.warnings)
        starts_s = events.start_s[list(events.marked_steps[:-1] or [0])]  # a turn may end with a pause
        turn_s = np.diff(starts_s).mean() if len(starts_s) > 1 else events.end_s.max()
        return {"kernels": len(events.names), "turns": len(starts_s), "profiled_turn_s": f"{turn_s:.5g}"}

    def _watch(self, worker: Worker, uuid: str | None, run: ProfileRun) -> Row:
        """A GPU whose power cannot be read still gives its timelines."""
        began, path, options = time.monotonic(), self.folder / run.power_file, ReadOptions(end_s=run.seconds)
        remove_files(self.folder, [run.power_file], "recording")  # of a try that was cut short
        try:
            if uuid is not None:
                started, said = record_work(worker, uuid, "nvml", options, path, {"tags": run.tags}, self.stop)
                self._warnings |= dict.fromkeys(said)
                watts = open_trace(path).samples()
                row = {"mean_power_w": f"{np.nanmean(watts):.1f}" if np.isfinite(watts).any() else ""}
                where = {"power_file": run.power_file} if run.listing == INDEX else {"path": path.name}
                return row | where | {"day": started[:10]}
        except InputError as error:
            if run.listing != INDEX:
                raise WorkloadError(run.name, f"has no power ({error.source}: {error.cause})", error.mend) from error
            self._warnings[f"no power is recorded: {error}"] = None
        if self.stop.wait(began + run.seconds - time.monotonic()):
            raise StoppedError
        return {"mean_power_w": "", "power_file": ""}


def check_folder(folder: Path, *, is_rehearsal: bool) -> None:
    """Refuse a folder of other recordings, or of runs on the other kind of device, whose configs differ."""
    for listing in (INDEX, *MANIFESTS.values()):
        for row in _rows(folder / listing).values():
            if "tokens_per_s" not in row or "gpu" not in row:
                raise InputError(folder / listing, "lists recordings from elsewhere", "Name a new folder")
            if (row["gpu"] == "cpu") != is_rehearsal:
                raise InputError(folder, f"holds runs on {row['gpu']}", "Name a new folder")


def _whole_rows(folder: Path, listing: str) -> dict[str, Row]:
    """Those whose file is there."""
    path, suffix = folder / listing, ".csv.gz" if listing == INDEX else ".psrec"
    rows = _rows(path).items()
    return {name: {"workload": name} | row for name, row in rows if (path.parent / f"{name}{suffix}").exists()}


def _rows(path: Path) -> dict[str, Row]:
    if not path.exists():
        return {}
    if (table := read_table(path, key_columns={"name"})) is None:
        raise InputError(path, "has no column of names", "Delete it, or name a new folder")
    return {row["name"]: dict(row) for row in table.rows}
