"""The power that NVIDIA's GPUs report, polled through nvidia-ml-py."""

import math
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from powersig.capture.source import Acquisition, LiveSource, in_background, not_read
from powersig.errors import InputError
from powersig.interop import import_extra
from powersig.trace import Block, Note, ReadOptions, Trace

# The reading changes about ten times a second, however fast it is polled.
_RATE_HZ = 10.0
_MAX_RATE_HZ = 1000.0
# Meters are judged in bins of a second, so a poll that is late by less leaves no hole.
_GAP_S, _GAP_POLLS = 1.0, 3
_AVERAGED = "this GPU or driver gives no instantaneous power; after the A100 the reading is a 1 s average"
_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")  # by NVML's code for the value's type


@dataclass(frozen=True)
class _PolledGpu:
    device: str
    read_w: Callable[[], float]
    is_instant: bool
    instrument: Mapping[str, str]


@dataclass(frozen=True)
class _Round(Block):
    """One poll: `samples` has a value for each GPU. `lost` has the faults of all that have stopped, by their place."""

    lost: Mapping[int, InputError] = field(default_factory=dict)


def connect(name: str, argument: str, options: ReadOptions, every: bool) -> LiveSource:
    """Open the GPU whose index or UUID is the argument or the channel; by default `every` one, or else the first."""
    rate_hz, which = options.rate_hz or _RATE_HZ, argument or options.channel
    if rate_hz > _MAX_RATE_HZ:
        raise InputError(name, f"cannot be polled {rate_hz:g} times a second", "Leave out --rate: 10 sees every value")
    with ExitStack() as stack:
        nvml, count = _open_driver(name, stack)
        wanted = range(count) if every and count and not which else [_index_of(name, nvml, which or "0", count)]
        gpus, faults = [], {}
        for index in wanted:
            try:
                gpus.append(_open(name, nvml, index))
            except InputError as error:
                faults[index] = error
        if not gpus:
            raise faults[wanted[0]]
        close = stack.pop_all().close
    notes = [Note("left-out", f"{error.cause}, and is not read", devices=(f"GPU {n}",)) for n, error in faults.items()]
    unchosen: list[Note] = []
    if others := tuple(f"GPU {index}" for index in range(count) if index not in wanted):
        detail = f"there are {count} GPUs; reading {gpus[0].device} and not {', '.join(others)}"
        (unchosen if which else notes).append(Note("left-out", detail, devices=others))

    def acquire() -> Acquisition:
        stop = threading.Event()
        rounds = in_background(name, lambda: _poll(name, nvml, gpus, rate_hz, stop), stop.set, period_s=1 / rate_hz)
        with closing(rounds):
            for polled in rounds:
                for place in range(len(gpus)):
                    own = Block(polled.samples[place : place + 1], polled.start_s, polled.segment, polled.times_s)
                    yield place, polled.lost.get(place, own)

    traces = tuple(_trace(name, gpu, rate_hz).noting(*notes) for gpu in gpus)
    return LiveSource(traces, tuple(gpu.instrument for gpu in gpus), acquire, close, unchosen=tuple(unchosen))


def _open_driver(name: str, stack: ExitStack) -> tuple[Any, int]:
    """Give NVML's module and the number of GPUs. It stays open until the stack is closed."""
    nvml = import_extra(Path(name), "pynvml", extra="nvml")
    try:
        nvml.nvmlInit()
        stack.callback(_shut_down, nvml)
        return nvml, nvml.nvmlDeviceGetCount()
    except nvml.NVMLError as error:
        mend = "Install NVIDIA's driver and check that nvidia-smi runs; in a container, pass the GPU in"
        raise InputError(name, f"NVIDIA's driver cannot be used ({error})", mend) from error


def _shut_down(nvml: Any) -> None:
    with suppress(nvml.NVMLError):
        nvml.nvmlShutdown()


def _index_of(name: str, nvml: Any, which: str, count: int) -> int:
    """Find a GPU by `3`, `GPU 3` or its UUID. The index is NVML's, as in nvidia-smi, and need not be CUDA's."""
    if (found := re.fullmatch(r"(?i)(?:gpu ?)?([0-9]{1,9})", which)) and int(found[1]) < count:
        return int(found[1])
    for index in range(count):
        with suppress(nvml.NVMLError):  # a container may list a GPU that it may not open
            if nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetHandleByIndex(index)).lower() == which.lower():
                return index
    mend = f"Give an index from 0 to {count - 1}, or a UUID" if count else "Check that nvidia-smi lists one"
    raise InputError(name, f"there is no GPU {which!r}; the driver sees {count}", mend)


def _open(name: str, nvml: Any, index: int) -> _PolledGpu:
    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
    except nvml.NVMLError as error:
        raise InputError(name, f"GPU {index} cannot be opened ({error})", "See `nvidia-smi -L`") from error
    try:
        instrument = {
            "kind": "nvml",
            "model": nvml.nvmlDeviceGetName(handle),
            "uuid": nvml.nvmlDeviceGetUUID(handle),
            "driver": nvml.nvmlSystemGetDriverVersion(),
        }
        return _PolledGpu(f"GPU {index}", *_power_reader(nvml, handle), instrument)
    except nvml.NVMLError as error:
        raise InputError(name, f"GPU {index} reports no power ({error})", "Use a probe, or another GPU") from error


def _trace(name: str, gpu: _PolledGpu, rate_hz: float) -> Trace:
    channel = "power.draw.instant" if gpu.is_instant else "power.draw"
    return Trace(
        name,
        "nvml",
        rate_hz,
        not_read,
        unit="W",
        channel=channel,
        channels=(channel,),
        sensor="meter",
        warnings=() if gpu.is_instant else (_AVERAGED,),
        origin=f"NVML on {gpu.instrument['model']}",
        device=gpu.device,
    )


def _power_reader(nvml: Any, handle: Any) -> tuple[Callable[[], float], bool]:
    """Find the call that gives watts, and say whether they are instantaneous."""

    def instant() -> float:
        (found,) = nvml.nvmlDeviceGetFieldValues(handle, [nvml.NVML_FI_DEV_POWER_INSTANT])
        # The call succeeds even if the field fails, and the value is then 0.
        if found.nvmlReturn != nvml.NVML_SUCCESS:
            raise nvml.NVMLError(found.nvmlReturn)
        return float(getattr(found.value, _MEMBERS[found.valueType])) / 1000

    def averaged() -> float:
        return float(nvml.nvmlDeviceGetPowerUsage(handle)) / 1000

    try:
        instant()
    except nvml.NVMLError:
        averaged()
        return averaged, False
    return instant, True


def _poll(name: str, nvml: Any, gpus: Sequence[_PolledGpu], rate_hz: float, stop: threading.Event) -> Iterator[_Round]:
    fatal = (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_RESET_REQUIRED, nvml.NVML_ERROR_DRIVER_NOT_LOADED)
    began: float | None = None
    last_s, segment, lost = 0.0, 0, dict[int, InputError]()
    while True:
        powers_w = np.full(len(gpus), math.nan)
        for place, gpu in enumerate(gpus):
            try:
                powers_w[place] = math.nan if place in lost else gpu.read_w()
            except nvml.NVMLError as error:
                if error.value in fatal:
                    cause = f"{gpu.device} stopped answering ({error})"
                    lost = lost | {place: InputError(name, cause, "Check the GPU with nvidia-smi")}
        now = time.monotonic()
        began = now if began is None else began
        time_s = now - began
        segment += time_s - last_s > max(_GAP_S, _GAP_POLLS / rate_hz)
        last_s = time_s
        yield _Round(powers_w, time_s, segment, np.array([time_s]), lost)
        # Polls keep to a grid, so that the time which each takes does not slow the rate.
        if stop.wait(began + (round(time_s * rate_hz) + 1) / rate_hz - time.monotonic()):
            return
