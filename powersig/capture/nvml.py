"""The power that NVIDIA's GPUs report, polled through nvidia-ml-py."""

import re
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from powersig.capture import Acquisition, LiveSource, explained, in_background, not_read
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


class _PolledGpu:
    """An open GPU, with the trace that describes it."""

    def __init__(self, name: str, nvml: Any, index: int, rate_hz: float) -> None:
        self._nvml, self._is_instant, device = nvml, True, f"GPU {index}"
        with explained(nvml.NVMLError, name, f"{device} cannot be opened", "See `nvidia-smi -L`"):
            self._handle = nvml.nvmlDeviceGetHandleByIndex(index)
        with explained(nvml.NVMLError, name, f"{device} reports no power", "Use a probe, or another GPU"):
            model, uuid = nvml.nvmlDeviceGetName(self._handle), nvml.nvmlDeviceGetUUID(self._handle)
            driver = nvml.nvmlSystemGetDriverVersion()
            try:
                self.read_w()
            except nvml.NVMLError:
                self._is_instant = False
                self.read_w()
        self.instrument = {"kind": "nvml", "model": model, "uuid": uuid, "driver": driver}
        channel, warnings = ("power.draw.instant", ()) if self._is_instant else ("power.draw", (_AVERAGED,))
        trace = Trace(name, "nvml", rate_hz, not_read, "W", channel, (channel,), "meter", warnings=warnings)
        self.trace = replace(trace, origin=f"NVML on {model}", device=device)

    def read_w(self) -> float:
        nvml = self._nvml
        if not self._is_instant:
            return float(nvml.nvmlDeviceGetPowerUsage(self._handle)) / 1000
        (found,) = nvml.nvmlDeviceGetFieldValues(self._handle, [nvml.NVML_FI_DEV_POWER_INSTANT])
        # The call succeeds even if the field fails, and the value is then 0.
        if found.nvmlReturn != nvml.NVML_SUCCESS:
            raise nvml.NVMLError(found.nvmlReturn)
        return float(getattr(found.value, _MEMBERS[found.valueType])) / 1000


def connect(name: str, argument: str, options: ReadOptions, every: bool) -> LiveSource:
    """Open the GPU whose index or UUID is the argument or the channel; by default `every` one, or else the first."""
    rate_hz, which = options.rate_hz or _RATE_HZ, argument or options.channel
    if rate_hz > _MAX_RATE_HZ:
        raise InputError(name, f"cannot be polled {rate_hz:g} times a second", "Leave out --rate: 10 sees every value")
    nvml = import_extra(Path(name), "pynvml", extra="nvml")
    with ExitStack() as stack:
        mend = "Install NVIDIA's driver and check that nvidia-smi runs; in a container, pass the GPU in"
        with explained(nvml.NVMLError, name, "NVIDIA's driver cannot be used", mend):
            nvml.nvmlInit()
            stack.callback(_shut_down, nvml)
            count = nvml.nvmlDeviceGetCount()
        wanted = range(count) if every and count and not which else [_index_of(name, nvml, which or "0", count)]
        gpus, faults = [], {}
        for index in wanted:
            try:
                gpus.append(_PolledGpu(name, nvml, index, rate_hz))
            except InputError as error:
                faults[index] = error
        if not gpus:
            raise faults[wanted[0]]
        close = stack.pop_all().close
    notes = [Note("left-out", f"{error.cause}, and is not read", devices=(f"GPU {n}",)) for n, error in faults.items()]
    unchosen: list[Note] = []
    if others := tuple(f"GPU {index}" for index in range(count) if index not in wanted):
        detail = f"there are {count} GPUs; reading {gpus[0].trace.device} and not {', '.join(others)}"
        (unchosen if which else notes).append(Note("left-out", detail, devices=others))

    def acquire() -> Acquisition:
        stop = threading.Event()
        return in_background(name, _poll(name, nvml, gpus, rate_hz, stop), stop.set, period_s=1 / rate_hz)

    traces = tuple(gpu.trace.noting(*notes) for gpu in gpus)
    return LiveSource(traces, tuple(gpu.instrument for gpu in gpus), acquire, close, unchosen=tuple(unchosen))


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


def _poll(name: str, nvml: Any, gpus: Sequence[_PolledGpu], rate_hz: float, stop: threading.Event) -> Acquisition:
    fatal = (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_RESET_REQUIRED, nvml.NVML_ERROR_DRIVER_NOT_LOADED)
    began: float | None = None
    last_s, segment, answering = 0.0, 0, dict(enumerate(gpus))
    while answering:
        powers_w = np.full((len(gpus), 1), np.nan)
        for place, gpu in list(answering.items()):
            try:
                powers_w[place] = gpu.read_w()
            except nvml.NVMLError as error:
                if error.value in fatal:
                    cause = f"{answering.pop(place).trace.device} stopped answering ({error})"
                    yield place, InputError(name, cause, "Check the GPU with nvidia-smi")
        now = time.monotonic()
        began = now if began is None else began
        time_s = now - began
        segment += time_s - last_s > max(_GAP_S, _GAP_POLLS / rate_hz)
        last_s = time_s
        yield from ((place, Block(powers_w[place], time_s, segment, np.array([time_s]))) for place in answering)
        # Polls keep to a grid, so that the time which each takes does not slow the rate.
        if stop.wait(began + (round(time_s * rate_hz) + 1) / rate_hz - time.monotonic()):
            return
