"""Record a labelled corpus on a real GPU, one workload after another. docs/workloads.md shows a campaign's file."""

import math
import os
import random
import re
import threading
from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec

from powersig.capture import connect
from powersig.capture.recorder import record_source
from powersig.corpus.records import THROUGHPUT_COLUMN, Tags
from powersig.corpus.sources import manifest_rows, write_manifest
from powersig.errors import InputError
from powersig.formats.files import check_target, locked_folder
from powersig.formats.text.table import read_settings
from powersig.interop import import_extra
from powersig.parallel import Progress
from powersig.simulation.catalog import choose
from powersig.simulation.evasions.disguise import Disguise, Move, parse_disguise
from powersig.simulation.jobs.loops import NON_AI_WORKLOADS
from powersig.trace import ReadOptions
from powersig.workloads.job import INFERENCE, OPTIMIZERS, PASSES, RealJob
from powersig.workloads.worker import StoppedError, Worker, WorkloadError

NO_DISGUISE = Disguise(())
Row = dict[str, Any]
_Positive = Annotated[float, msgspec.Meta(gt=0)]


def split_runnable(disguise: Disguise) -> tuple[Disguise, tuple[str, ...]]:
    """The moves that exist in PyTorch, and why each other one cannot be run."""

    def why(move: Move) -> str:
        if cap := move.evasion.cap_parameter:
            setting = f"nvidia-smi -pl {move.parameters[cap]:.0f}"
            return f"{move}: powersig changes no setting of a GPU; set it with `{setting}`"
        return f"{move}: it exists only in the simulator"

    real = tuple(move for move in disguise.moves if move.runs_in_torch)
    return replace(disguise, moves=real), tuple(why(move) for move in disguise.moves if move not in real)


def checked_job(job: RealJob, disguise: Disguise = NO_DISGUISE) -> RealJob:
    """The job with those of the disguise's moves that can be run. All that needs no model is refused here."""
    choose(dict.fromkeys((*INFERENCE, *PASSES, *NON_AI_WORKLOADS)), job.workload, "WORKLOAD", "workload")
    choose(dict.fromkeys(OPTIMIZERS), job.optimizer, "--optimizer", "optimizer")
    require_positive({"--batch": job.batch, "--sequence": job.sequence - 1, "--memory-gb": job.memory_gb})
    require_positive({"--warmup": job.warmup_s + math.ulp(0), "--seed": job.seed + 1})
    if job.hf_model is None and job.workload not in NON_AI_WORKLOADS:
        raise InputError(job.workload, "needs a language model", "Name one with --hf-model, or `tiny` to rehearse")
    if job.hf_model is not None and job.workload in NON_AI_WORKLOADS:
        raise InputError("--hf-model", f"does not apply to {job.workload}", "Leave it out")
    suited = [disguise.workload] if disguise.workload else list(PASSES)
    if disguise.moves and job.workload not in suited:
        raise InputError("--evasion", f"does not apply to {job.workload}", f"Run it on {' or '.join(suited)}")
    return replace(job, moves=tuple((move.name, dict(move.parameters)) for move in split_runnable(disguise)[0].moves))


def require_positive(values: Mapping[str, float | None]) -> None:
    for option, value in values.items():
        if value is not None and not value > 0:
            raise InputError(option, "is too low", "Give a larger number")


def record_work(
    worker: Worker,
    uuid: str | None,
    source: str,
    options: ReadOptions,
    path: Path,
    notes: Mapping[str, Any],
    stop: threading.Event,
) -> tuple[str, tuple[str, ...]]:
    """Record while the worker works, on the GPU with that `uuid` if it has one. Give the start and any warnings.

    A bare `nvml` means that GPU. One that is named has to be it: NVML's indices are not CUDA's.
    """
    is_nvml = source.partition(":")[0] == "nvml"
    if is_nvml and uuid and not (source.partition(":")[2] or options.channel):
        source = f"nvml:{uuid}"
    with closing(connect(source, options)) as opened:
        if is_nvml and uuid and str(opened.instruments[0]["uuid"]).lower() != uuid.lower():
            cause = f"is {opened.instruments[0]['uuid']}, but the work runs on {uuid}"
            raise InputError(source, cause, 'Give source = "nvml" and no channel, which finds that GPU')
        (tally,) = record_source(opened, [path], notes, lambda _: not stop.is_set() and worker.is_working())
    if stop.is_set():
        raise StoppedError
    if tally.error:
        raise tally.error
    return tally.started, (*opened.traces[0].warnings, *tally.warnings())


class _CampaignFamily(msgspec.Struct, forbid_unknown_fields=True):
    """The fields of a `Job` that a family may set. One that is unset keeps its default there."""

    hf_model: str
    from_config: bool | msgspec.UnsetType = msgspec.UNSET
    batch: int | msgspec.UnsetType = msgspec.UNSET
    sequence: int | msgspec.UnsetType = msgspec.UNSET
    optimizer: str | msgspec.UnsetType = msgspec.UNSET
    checkpoint: bool | msgspec.UnsetType = msgspec.UNSET
    memory_gb: float | None = None


class _CampaignFile(msgspec.Struct, forbid_unknown_fields=True):
    source: str
    rate_hz: float | None = None
    channel: str | None = None
    device: str | None = None
    seconds: _Positive = 5.0
    warmup_s: Annotated[float, msgspec.Meta(ge=0)] = 10.0
    timeout_s: _Positive = 1800.0  # a first capture may have to download its weights
    captures: Annotated[int, msgspec.Meta(gt=0)] = 3
    seed: Annotated[int, msgspec.Meta(ge=0)] = 0
    workloads: tuple[str, ...] = ()
    evasions: tuple[str, ...] = ()
    families: dict[str, _CampaignFamily] = msgspec.field(default_factory=dict)


@dataclass(frozen=True)
class CampaignCapture:
    """One recording. `honest` is the workload that an evasion hides."""

    tags: Tags
    source: str
    job: RealJob
    honest: str | None

    @property
    def path(self) -> str:
        return f"{self.tags.workload}/{self.tags.capture}.psrec"


@dataclass(frozen=True)
class CampaignPlan:
    """The captures in shuffled order, so that warming and the time of day do not go with any label."""

    captures: tuple[CampaignCapture, ...]
    options: ReadOptions
    timeout_s: float


@dataclass(frozen=True)
class Campaign:
    """Of the `planned` captures, some were `done_before` and some are `recorded` now. `errors` are of the others."""

    manifest: str
    planned: int
    done_before: int
    recorded: int
    warnings: tuple[str, ...]
    errors: tuple[InputError, ...]


def read_campaign(path: str | os.PathLike[str]) -> CampaignPlan:
    """Everything that can be refused is refused here, before the first capture."""
    try:
        given = msgspec.convert(read_settings(path), _CampaignFile)
    except msgspec.ValidationError as error:
        raise InputError(path, f"is no campaign ({error})", "See docs/workloads.md for an example") from error
    import_extra(Path(path), "transformers", extra="torch")
    names = [each for name in given.workloads for each in (NON_AI_WORKLOADS if name == "non-ai" else [name])]
    families = {name.lower(): msgspec.to_builtins(own) for name, own in given.families.items()}
    jobs = [(name, RealJob(name), NO_DISGUISE) for name in names if name in NON_AI_WORKLOADS]
    wanted = [(name, NO_DISGUISE) for name in names if name not in NON_AI_WORKLOADS]
    for text in given.evasions:
        disguise = parse_disguise(beside if (beside := Path(path).parent / text).is_file() else text)
        if not_run := split_runnable(disguise)[1]:
            raise InputError(path, f"would mislabel captures ({not_run[0]})", "Record those with `powersig record`")
        wanted.append((disguise.workload or "full", disguise))
    if (wanted and not families) or not (wanted or jobs):
        raise InputError(path, "names no family or no workload", "Add `workloads` and a [families.NAME] section")
    jobs += [(family, RealJob(name, **own), disguise) for family, own in families.items() for name, disguise in wanted]
    captures = {}
    for family, plain_job, disguise in jobs:
        job = checked_job(replace(plain_job, device=given.device, warmup_s=given.warmup_s), disguise)
        source = given.source.replace("{family}", family).replace("{workload}", job.workload)
        honest = _tags(family, job.workload, "", 0).workload if disguise.moves else None
        for number in range(given.captures):
            tags = _tags(family, job.workload, str(disguise), number)
            capture = CampaignCapture(tags, source, replace(job, seed=given.seed + number), honest)
            captures[capture.path] = capture
    order = list(captures.values())
    random.Random(given.seed).shuffle(order)
    return CampaignPlan(tuple(order), ReadOptions(given.rate_hz, given.channel, end_s=given.seconds), given.timeout_s)


def _tags(family: str, workload: str, strategy: str, number: int) -> Tags:
    if workload in NON_AI_WORKLOADS:
        return Tags(f"other_{workload}", str(number), "non-ai", family, "kernel")
    name = re.sub(r"[^\w.+-]|^\.", "-", f"{family}_{workload}" + f"_{strategy}" * bool(strategy))
    label = "inference" if workload in INFERENCE else "training"
    kind = "evasion" if strategy else workload.replace("prefill", label)
    return Tags(name, str(number), label, family, kind, strategy)


def record_campaign(plan: CampaignPlan, folder: Path, stop: threading.Event, progress: Progress | None) -> Campaign:
    """Record the captures that the folder does not hold yet. It is a corpus after each."""
    manifest, warnings, errors, recorded = folder / "manifest.csv", list[str](), dict[str, InputError](), 0
    honest = {each.path: each.honest for each in plan.captures if each.honest}
    with locked_folder(folder), closing(Worker(stop)) as worker:
        rows = {row["path"]: row for row in manifest_rows(manifest)}
        left = [each for each in plan.captures if each.path not in rows or not (folder / each.path).exists()]
        if left:  # a missing instrument should not show only after a model has loaded
            connect(left[0].source, plan.options, every=True).close()
        with suppress(StoppedError):
            for number, capture in enumerate(left):
                if progress:
                    progress("Recording captures", number, len(left))
                if stop.is_set() or capture.tags.workload in errors:
                    continue
                try:
                    row = _capture(worker, capture, plan, folder / capture.path, stop, warnings)
                except WorkloadError as error:
                    errors[capture.tags.workload] = error
                    continue
                rows[capture.path], recorded = {"path": capture.path, **capture.tags.columns(), **row}, recorded + 1
                write_with_costs(manifest, rows, honest, most=1)
    counts = len(plan.captures), len(plan.captures) - len(left), recorded
    return Campaign(os.fspath(manifest), *counts, tuple(warnings), tuple(errors.values()))


def _capture(
    worker: Worker, capture: CampaignCapture, plan: CampaignPlan, path: Path, stop: threading.Event, warnings: list[str]
) -> dict[str, str]:
    """Record one capture and return its further columns. Only a whole one gets its name."""
    partial, notes = path.with_suffix(".partial"), {"tags": capture.tags.columns(), "work": asdict(capture.job)}
    warm = worker.begin(capture.tags.workload, capture.job, plan.timeout_s + capture.job.warmup_s)
    started, said = record_work(worker, warm["uuid"], capture.source, plan.options, partial, notes, stop)
    ended = worker.end(plan.timeout_s)
    check_target(path, "recording")
    partial.replace(path)
    warnings += [f"{path}: {warning}" for warning in said]
    return {"day": started[:10], **{key: "" if own is None else str(own) for key, own in ended.items()}}


def write_with_costs(path: Path, rows: Mapping[str, Row], honest: Mapping[str, str], most: float) -> None:
    """Write rows, each evasion's with its throughput as a share, up to `most`, of that of the same training without it.

    `honest` maps the key of an evasion's row to the `workload` of that training.
    """
    timed, speeds = {key: row for key, row in rows.items() if row.get("tokens_per_s")}, defaultdict(list)
    for row in timed.values():
        speeds[row.get("workload")].append(float(row["tokens_per_s"]))
    for key, row in timed.items():
        if key in honest and (usual := speeds[honest[key]]):
            row[THROUGHPUT_COLUMN] = f"{min(float(row['tokens_per_s']) * len(usual) / sum(usual), most):.3f}"
    write_manifest(path, list(rows.values()))
