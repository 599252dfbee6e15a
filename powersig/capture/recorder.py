"""Write a live source to a file, and say what went wrong with the samples on the way."""

import os
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, cast

import numpy as np

from powersig.capture.source import Source, block_end_s
from powersig.dsp.half import all_finite
from powersig.errors import InputError
from powersig.formats.psrec_writer import RecordingWriter
from powersig.trace import Block


@dataclass
class Tally:
    """What was written. `lost_s` is the time within its `gaps`, and `error` what ended it early."""

    started: str = ""
    samples: int = 0
    seconds: float = 0.0
    gaps: int = 0
    lost_s: float = 0.0
    overrange_samples: int = 0
    invalid_samples: int = 0
    size_bytes: int = 0
    error: InputError | None = None

    def warnings(self) -> list[str]:
        found = [f"the samples break off {self.gaps} times, and {self.lost_s:.3g} s are lost"] if self.gaps else []
        found += [f"{self.overrange_samples:,} samples were over range"] if self.overrange_samples else []
        found += [f"{self.invalid_samples:,} readings failed"] if self.invalid_samples else []
        return found + ([f"the recording ended early: {self.error.cause}"] if self.error else [])


def record_source(
    source: Source, path: str | os.PathLike[str], notes: Mapping[str, Any], goes_on: Callable[[Tally], bool]
) -> Tally:
    """Write blocks until the source ends or `goes_on`, which is asked after each, says no.

    Once there are samples, a failing source, a full disk and Ctrl-C all leave a sound file with all that came before.
    """
    trace, tally, writer, segment = source.trace, Tally(), None, 0
    try:
        with closing(cast(Generator[Block], trace.blocks())) as blocks:
            for block in blocks:
                end_s = block_end_s(block, trace.rate_hz)
                if writer is None:
                    began = datetime.fromtimestamp(time.time() - end_s / source.speed, UTC)
                    tally.started = began.isoformat(timespec="milliseconds")
                    writer = RecordingWriter(
                        path, trace, {**notes, "started": tally.started, "instrument": source.instrument}
                    )
                try:
                    writer.append(block)
                except OSError as error:
                    mend = "Free some space; the samples up to here can be read"
                    raise InputError(path, f"cannot be written ({error.strerror})", mend) from error
                if block.segment != segment:
                    segment, tally.gaps = block.segment, tally.gaps + 1
                    tally.lost_s += max(block.start_s - tally.seconds, 0)
                if not all_finite(block.samples):
                    tally.overrange_samples += int(np.isinf(block.samples).sum())
                    tally.invalid_samples += int(np.isnan(block.samples).sum())
                tally.samples, tally.seconds = tally.samples + len(block.samples), end_s
                if not goes_on(tally):
                    break
    except InputError as error:
        if writer is None:
            raise
        tally.error = error
    finally:
        if writer is not None:
            writer.close({"samples": tally.samples, "warnings": tally.warnings()})
            tally.size_bytes = writer.size_bytes
    if writer is None:
        raise InputError(trace.source, "gave no samples", "Check the source and --seconds")
    return tally
