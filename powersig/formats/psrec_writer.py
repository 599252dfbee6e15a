"""Write the append-only file that `psrec` reads."""

import json
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from powersig.errors import InputError
from powersig.formats import psrec
from powersig.formats.atomic import atomic_write
from powersig.formats.description import About
from powersig.formats.limits import BLOCK_SAMPLES
from powersig.trace import Block, Trace

_SYNC_EVERY_S = 1.0


class RecordingWriter:
    """Appends blocks. Each reaches the operating system at once, and the disk within about a second.

    The file appears with its opening record whole, which holds what `trace` says about itself, and `more`.
    """

    def __init__(self, path: str | os.PathLike[str], trace: Trace, more: Mapping[str, Any] | None = None) -> None:
        head = psrec.MAGIC + psrec.pack(psrec.OPENING, About.of(trace).to_json(**more or {}))
        with atomic_write(path) as stream:
            stream.write(head)
        try:
            self._stream = Path(path).open("ab", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise InputError(path, f"cannot be written ({error.strerror})", "Check its permissions") from error
        self._rate_hz, self._synced = trace.rate_hz, time.monotonic()
        self.size_bytes, self._samples = len(head), 0

    def append(self, block: Block) -> None:
        """Add a block, whole or not at all. Raises OSError if it does not fit, and leaves the file sound."""
        records = []
        for first in range(0, len(block.samples), BLOCK_SAMPLES):
            samples = block.samples[first : first + BLOCK_SAMPLES]
            payload = samples.astype(samples.dtype.newbyteorder("<"), copy=False).tobytes()
            kind, start_s = psrec.EVEN, block.start_s + first / self._rate_hz
            if block.times_s is not None:
                kind, start_s = psrec.TIMED, float(block.times_s[first])
                payload += block.times_s[first : first + BLOCK_SAMPLES].astype("<f8").tobytes()
            records.append(psrec.pack(kind, payload, itemsize=samples.itemsize, segment=block.segment, start_s=start_s))
        self._write(b"".join(records))
        self._samples += len(block.samples)
        if time.monotonic() - self._synced >= _SYNC_EVERY_S:
            os.fsync(self._stream.fileno())
            self._synced = time.monotonic()

    def close(self, more: Mapping[str, Any] | None = None) -> bool:
        """Add the closing record, and say whether there was room for it. The samples can be read either way."""
        with self._stream, suppress(OSError):
            self._write(psrec.pack(psrec.CLOSING, json.dumps({"samples": self._samples, **(more or {})}).encode()))
            os.fsync(self._stream.fileno())
            return True
        return False

    def _write(self, data: bytes) -> None:
        left = memoryview(data)
        try:
            while left:
                left = left[self._stream.write(left) :]
        except BaseException:
            with suppress(OSError):
                self._stream.truncate(self.size_bytes)
            raise
        self.size_bytes += len(data)
