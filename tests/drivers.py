"""Stand-ins for the vendors' native libraries. Their real Python packages run on top of these."""

import ctypes
import time

import numpy as np

FULL_COUNT = 32_512
NOT_FOUND, NOT_RESPONDING = 3, 7


class FakeScope:
    """A 6000E whose clock ticks in 3.2 ns. Sample n is a sawtooth of n, so that every sample can be placed.

    At `lose_at_s` it drops 0.3 s and says nothing, as some drivers do.
    """

    def __init__(self, *, is_plugged=True, lose_at_s=None, overrange_at=None, fail_at_s=None):
        self.is_plugged, self.lose_at_s, self.overrange_at, self.fail_at_s = (
            is_plugged,
            lose_at_s,
            overrange_at,
            fail_at_s,
        )
        self.is_open, self.is_streaming, self.channels, self.buffers = False, False, {}, []

    def __getattr__(self, name):
        if not name.startswith("ps6000a"):
            raise AttributeError(name)
        return getattr(self, name.removeprefix("ps6000a"), lambda *_: 0)

    def OpenUnit(self, handle, *_):
        self.is_open, handle._obj.value = self.is_plugged, int(self.is_plugged)
        return 0 if self.is_plugged else NOT_FOUND

    def CloseUnit(self, handle):
        self.is_open &= not handle.value
        return 0

    def GetUnitInfo(self, handle, text, length, needed, which):
        needed._obj.value = 16
        if text is not None:
            text.value = {3: b"6424E", 4: b"JR000/0001"}.get(which.value, b"1.0")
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
        return 0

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
    """Two GPUs. The second's instantaneous power is 351 W and its average 200 W. `statuses` go to the next polls."""

    def __init__(self, *, has_instant=True, statuses=()):
        self.has_instant, self.statuses, self.users = has_instant, list(statuses), 0

    def nvmlInitWithFlags(self, flags):
        self.users += 1
        return 0

    def nvmlShutdown(self):
        self.users -= 1
        return 0

    def nvmlDeviceGetCount_v2(self, count):
        count._obj.value = 2
        return 0

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        ctypes.cast(handle, ctypes.POINTER(ctypes.c_void_p))[0] = index.value + 1
        return 0

    def nvmlDeviceGetName(self, *arguments):
        arguments[-2].value = b"NVIDIA H200"
        return 0

    nvmlDeviceGetUUID = nvmlSystemGetDriverVersion = nvmlDeviceGetName

    def nvmlDeviceGetPowerUsage(self, handle, milliwatts):
        milliwatts._obj.value = 200_000
        return 0

    def nvmlDeviceGetFieldValues(self, handle, count, values):
        field = values._obj[0]
        field.nvmlReturn = (self.statuses.pop(0) if self.statuses else 0) if self.has_instant else 3
        field.valueType, field.value.uiVal = 1, 349_000 + 1000 * ctypes.cast(handle, ctypes.c_void_p).value
        return 0
