"""The power that an NVIDIA GPU reports, polled through nvidia-ml-py."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from powersig.capture.background import in_background
from powersig.capture.source import Source
from powersig.errors import InputError
from powersig.formats.faults import import_extra
from powersig.trace import Block, ReadOptions, Trace

# The reading changes about ten times a second, however fast it is polled.
_RATE_HZ = 10.0
_MAX_RATE_HZ = 1000.0
# Meters are judged in bins of a second, so a poll that is late by less leaves no hole.
_GAP_S, _GAP_POLLS = 1.0, 3
_AVERAGED = "this GPU or driver gives no instantaneous power; after the A100 the reading is a 1 s average"
_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")  # by NVML's code for the value's type


@contextmanager
def nvml_device(name: str, which: str) -> Iterator[tuple[Any, Any]]:
    """Hold NVML open, and give its module and the handle of the GPU with this index or UUID."""
    nvml = import_extra(Path(name), "pynvml", extra="nvml")
    try:
        nvml.nvmlInit()
    except nvml.NVMLError as error:
        mend = "Install NVIDIA's driver and check that nvidia-smi runs; in a container, pass the GPU in"
        raise InputError(name, f"NVIDIA's driver cannot be used ({error})", mend) from error
    try:
        try:
            count = nvml.nvmlDeviceGetCount()
            if which.startswith("GPU-"):
                handle = nvml.nvmlDeviceGetHandleByUUID(which)
            elif which.isdecimal() and int(which) < count:
                handle = nvml.nvmlDeviceGetHandleByIndex(int(which))
            else:
                mend = f"Give an index from 0 to {count - 1}, or a UUID" if count else "Check that nvidia-smi lists one"
                raise InputError(name, f"there is no GPU {which!r}; the driver sees {count}", mend)
        except nvml.NVMLError as error:
            raise InputError(name, f"GPU {which} cannot be opened ({error})", "See `nvidia-smi -L`") from error
        yield nvml, handle
    finally:
        with suppress(nvml.NVMLError):
            nvml.nvmlShutdown()


def connect(name: str, argument: str, options: ReadOptions) -> Source:
    """Open the GPU whose index or UUID is the argument or the channel, by default the first."""
    rate_hz, which = options.rate_hz or _RATE_HZ, argument or options.channel
    if rate_hz > _MAX_RATE_HZ:
        raise InputError(name, f"cannot be polled {rate_hz:g} times a second", "Leave out --rate: 10 sees every value")
    with ExitStack() as stack:
        nvml, handle = stack.enter_context(nvml_device(name, which or "0"))
        try:
            read_w, is_instant = _power_reader(nvml, handle)
            instrument = {
                "kind": "nvml",
                "model": nvml.nvmlDeviceGetName(handle),
                "uuid": nvml.nvmlDeviceGetUUID(handle),
                "driver": nvml.nvmlSystemGetDriverVersion(),
            }
            count = nvml.nvmlDeviceGetCount()
        except nvml.NVMLError as error:
            raise InputError(name, f"reports no power ({error})", "Use a probe, or another GPU") from error
        close = stack.pop_all().close
    warnings = [] if is_instant else [_AVERAGED]
    if count > 1 and not which:
        warnings.append(f"there are {count} GPUs; reading the first. Choose with nvml:INDEX")

    def read(_: float) -> Iterator[Block]:
        stop = threading.Event()
        return in_background(name, lambda: _poll(name, nvml, read_w, rate_hz, stop), stop.set, period_s=1 / rate_hz)

    channel = "power.draw.instant" if is_instant else "power.draw"
    trace = Trace(
        name,
        "nvml",
        rate_hz,
        read,
        unit="W",
        channel=channel,
        channels=(channel,),
        sensor="meter",
        warnings=tuple(warnings),
        origin=f"NVML on {instrument['model']}",
    )
    return Source(trace, instrument, close)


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


def _poll(name: str, nvml: Any, read_w: Callable[[], float], rate_hz: float, stop: threading.Event) -> Iterator[Block]:
    fatal = (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_RESET_REQUIRED, nvml.NVML_ERROR_DRIVER_NOT_LOADED)
    began: float | None = None
    last_s, segment = 0.0, 0
    while True:
        try:
            power_w = read_w()
        except nvml.NVMLError as error:
            if error.value in fatal:
                raise InputError(name, f"stopped answering ({error})", "Check the GPU with nvidia-smi") from error
            power_w = math.nan
        now = time.monotonic()
        began = now if began is None else began
        time_s = now - began
        segment += time_s - last_s > max(_GAP_S, _GAP_POLLS / rate_hz)
        last_s = time_s
        yield Block(np.array([power_w]), time_s, segment, np.array([time_s]))
        # Polls keep to a grid, so that the time which each takes does not slow the rate.
        if stop.wait(began + (round(time_s * rate_hz) + 1) / rate_hz - time.monotonic()):
            return
