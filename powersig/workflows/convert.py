"""Write a compact copy of a recording, or a WAV file to listen to."""

import os

from powersig.corpus.conversion import Conversion, write_copy
from powersig.formats import check_suffix
from powersig.trace import ReadOptions
from powersig.workflows.inspect import Recording, open_recording


def convert(
    recording: Recording,
    out: str | os.PathLike[str],
    *,
    to_rate_hz: float | None = None,
    options: ReadOptions | None = None,
) -> Conversion:
    """Copy one channel to .npz, .npy, .csv, .csv.gz or .wav, in constant memory.

    By default a probe is decimated to 200 kS/s, or to 48 kS/s for WAV, and anything slower is copied as it is.
    Filtering would hide clipping and a stuck sensor, so the copy marks such samples as over range or invalid.
    """
    is_audio = check_suffix(out) == ".wav"
    return write_copy(open_recording(recording, options, out=out), out, to_rate_hz, is_audio=is_audio)
