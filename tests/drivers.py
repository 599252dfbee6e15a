"""Stand-ins for the vendors' native libraries. Their real Python packages run on top of these."""

import ctypes
import math
import time

import numpy as np
import pynvml

FULL_COUNT = 32_512
NOT_FOUND, NOT_RESPONDING, INVALID_HANDLE, NO_SUCH_RESOLUTION = 3, 7, 12, 379
UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, NO_PERMISSION, GPU_IS_LOST = 1, 2, 3, 4, 15
# Each model's driver, and its bits.
SCOPES = {
    "6424E": ("ps6000a", (8, 10, 12)),
    "5464E": ("psospa", (16,)),
    "5464E+": ("psospa", (8, 16)),
    "3417E": ("psospa", (8, 10)),
}
_BITS = {0: 8, 10: 10, 1: 12, 2: 14, 3: 15, 4: 16}


class FakeScope:
    """A scope whose clock ticks in 3.2 ns. Sample n is a sawtooth of n, so that every sample can be placed.

    At `lose_at_s` it drops 0.3 s and says nothing, as some drivers do. It opens only at a resolution that its
    `model` has, and cannot be stopped once it is closed.
    """

    def __init__(self, model="6424E", *, is_plugged=True, lose_at_s=None, overrange_at=None, fail_at_s=None):
        self.model, (self.driver, self.resolutions) = model, SCOPES[model]
        self.is_plugged, self.lose_at_s, self.overrange_at, self.fail_at_s = (
            is_plugged,
            lose_at_s,
            overrange_at,
            fail_at_s,
        )
        self.is_open, self.is_streaming, self.channels, self.buffers = False, False, {}, []

    def __getattr__(self, name):
        if not name.startswith(self.driver):
            raise AttributeError(name)
        return getattr(self, name.removeprefix(self.driver), lambda *_: 0)

    def OpenUnit(self, handle, serial, resolution, *_):
        self.bits = _BITS[resolution]
        if self.is_plugged and self.bits not in self.resolutions:
            return NO_SUCH_RESOLUTION
        self.is_open, handle._obj.value = self.is_plugged, int(self.is_plugged)
        return 0 if self.is_plugged else NOT_FOUND

    def CloseUnit(self, handle):
        self.is_open &= not handle.value
        return 0

    def GetUnitInfo(self, handle, text, length, needed, which):
        needed._obj.value = 16
        if text is not None:
            text.value = {3: self.model.encode(), 4: b"JR000/0001"}.get(which.value, b"1.0")
        return 0

    def GetVariantDetails(self, name, length, text, *_):
        text._obj.value = b'{"NumberOfAnalogueChannels": 4}'
        return 0

    def GetAdcLimits(self, handle, resolution, lowest, highest):
        lowest._obj.value, highest._obj.value = -FULL_COUNT, FULL_COUNT
        return 0

    def SetChannelOn(self, handle, channel, coupling, range_code, *_):
        self.channels[channel] = range_code
        return 0

    def SetDataBuffer(self, handle, channel, buffer, *_):
        self.buffers = [] if buffer is None else [*self.buffers, np.ctypeslib.as_array(buffer)]
        return 0

    def RunStreaming(self, handle, interval, *_):
        interval._obj.value = round(interval._obj.value / 3.2) * 3.2
        self.rate_hz, self.began, self.is_streaming = 1e9 / interval._obj.value, time.monotonic(), True
        self.sent = self.filled = self.index = 0
        return 0

    def Stop(self, handle):
        self.is_streaming = False
        return 0 if self.is_open else INVALID_HANDLE

    def GetStreamingLatestValues(self, handle, infos, *_):
        elapsed_s, info = time.monotonic() - self.began, infos[0]
        if self.fail_at_s and elapsed_s > self.fail_at_s:
            return NOT_RESPONDING
        if self.lose_at_s and self.sent > self.lose_at_s * self.rate_hz:
            self.sent, self.lose_at_s = self.sent + round(0.3 * self.rate_hz), None
        buffer = self.buffers[self.index]
        numbers = np.arange(self.sent, min(int(elapsed_s * self.rate_hz), self.sent + len(buffer) - self.filled))
        buffer[self.filled : self.filled + len(numbers)] = np.where(
            numbers == self.overrange_at, FULL_COUNT, numbers % 100 * 256
        )
        info.noOfSamples_, info.startIndex_, info.bufferIndex_ = len(numbers), self.filled, self.index
        info.overflow_ = int(self.overrange_at in numbers)
        self.sent, self.filled = self.sent + len(numbers), self.filled + len(numbers)
        if self.filled == len(buffer):
            self.index, self.filled = self.index + 1, 0
        return 0


class FakeNvml:
    """GPU n's instantaneous power is 350 + n W and its average 200 W. `statuses` go to the next polls.

    Those in `forbidden` cannot be opened, as in a container. `lost_after` gives the polls that a GPU answers.
    """

    def __init__(self, *, count=2, has_instant=True, statuses=(), forbidden=(), lost_after=None):
        self.count, self.has_instant, self.statuses, self.users = count, has_instant, list(statuses), 0
        self.forbidden, self.polls_left = forbidden, dict(lost_after or {})

    def nvmlInitWithFlags(self, flags):
        self.users += 1
        return 0

    def nvmlShutdown(self):
        self.users -= 1
        return 0

    def nvmlDeviceGetCount_v2(self, count):
        count._obj.value = self.count
        return 0

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        ctypes.cast(handle, ctypes.POINTER(ctypes.c_void_p))[0] = index.value + 1
        return INVALID_ARGUMENT if index.value >= self.count else NO_PERMISSION * (index.value in self.forbidden)

    def nvmlDeviceGetName(self, *arguments):
        arguments[-2].value = b"NVIDIA H200"
        return 0

    nvmlSystemGetDriverVersion = nvmlDeviceGetName

    def nvmlDeviceGetUUID(self, handle, text, length):
        text.value = f"GPU-{uuid_of(_index(handle))}".encode()
        return 0

    def nvmlDeviceGetPowerUsage(self, handle, milliwatts):
        milliwatts._obj.value = 200_000
        return 0

    def nvmlDeviceGetFieldValues(self, handle, count, values):
        field, index = values._obj[0], _index(handle)
        self.polls_left[index] = self.polls_left.get(index, math.inf) - 1
        if self.polls_left[index] < 0:
            return GPU_IS_LOST
        field.nvmlReturn = (self.statuses.pop(0) if self.statuses else 0) if self.has_instant else NOT_SUPPORTED
        field.valueType, field.value.uiVal = 1, 350_000 + 1000 * index
        return 0 if self.users else UNINITIALIZED


def uuid_of(index):
    """As PyTorch spells it, without NVML's `GPU-`."""
    return f"5fe1c0de-0000-4000-8000-{index:012x}"


def _index(handle):
    return ctypes.cast(handle, ctypes.c_void_p).value - 1


def install_nvml(monkeypatch, library):
    """Put a library, or none, under nvidia-ml-py."""

    def load(name):
        if library is None:
            raise OSError(f"{name}: no such file")
        return library

    for name, value in {"CDLL": load, "nvmlLib": None, "_nvmlGetFunctionPointer_cache": {}}.items():
        monkeypatch.setattr(pynvml, name, value)
    return library
