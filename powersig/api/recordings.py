"""Look at recordings: label them, describe them, find their phases and copy them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from powersig.api import PathName, check_output, documented
from powersig.errors import InputError
from powersig.interop import frame_of
from powersig.parallel import Progress
from powersig.trace import INCONCLUSIVE, Evidence, ReadOptions, Trace

if TYPE_CHECKING:
    from pandas import DataFrame

    from powersig.corpus.conversion import Conversion
    from powersig.corpus.sources import Inputs
    from powersig.detection.classification import Classification
    from powersig.detection.model_file import ModelChoice
    from powersig.dsp.inspection import Inspection
    from powersig.features.feature_set import FeatureChoice
    from powersig.features.phases import Phases

# Twice the features' window, so that it holds three steps of a large model that accumulates gradients.
_PHASE_WINDOW_S = 10.0


@dataclass(frozen=True)
class Classifications:
    """A result for each recording or table row, in order. `evidence` is what the model rests on.

    An input that could not be read is in `errors`, and among the results as `inconclusive` with its `error` set.
    """

    results: tuple[Classification, ...]
    evidence: Evidence
    warnings: tuple[str, ...]
    errors: tuple[InputError, ...]
    _index: Any = field(default=None, repr=False, compare=False)

    def to_frame(self) -> DataFrame:
        """A row for each result, in order. If the input was one DataFrame, this has its index."""
        from powersig.detection.classification import Classification

        frame = frame_of(self.results, Classification, without=("windows",))
        return frame if self._index is None else frame.set_axis(self._index)


@documented()
def classify(
    inputs: Inputs,
    *,
    model: ModelChoice = None,
    feature_set: FeatureChoice | None = None,
    hop_s: float | None = None,
    options: ReadOptions | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Classifications:
    """Label recordings as training, inference or non-ai, or say why that cannot be told.

    A bad model raises `InputError`. A bad file does not: it is among the result's `errors`.

    Parameters
    ----------
    inputs : path, Trace, DataFrame or list
        Recordings, manifests, feature tables or folders. A recording of several GPUs gets a result for each.

    Examples
    --------
    >>> powersig.classify(powersig.simulate("full").trace).results[0].label
    'training'
    """
    from powersig.corpus.extraction import extract_sources
    from powersig.corpus.sources import is_frame, open_sources
    from powersig.detection.classification import Classification, by_label, classify_recording
    from powersig.detection.model_file import open_model

    loaded, chosen = open_model(model, feature_set)
    sources = open_sources(inputs, options or ReadOptions(), feature_set=chosen)
    needed = loaded.detector.features
    found = extract_sources(
        sources, chosen, needed=needed, hop_s=hop_s, cover_end=True, all_devices=True, jobs=jobs, progress=progress
    )
    results = tuple(
        Classification(
            each.source, INCONCLUSIVE, by_label(), f"not read: {each.cause}", loaded.evidence, error=str(each)
        )
        if isinstance(each, InputError)
        else classify_recording(loaded, each)
        for each in found.outcomes
    )
    index = inputs.index if is_frame(inputs) and len(inputs) == len(results) else None
    warnings = found.warnings if sources else ("there were no inputs",)
    return Classifications(results, loaded.evidence, warnings, found.errors, index)


@documented()
def inspect(
    recording: Trace | PathName, *, plot: PathName | None = None, options: ReadOptions | None = None
) -> Inspection:
    """Show what is in a recording, and what would keep it from being judged.

    The result is that of the first GPU of a node's log, and its `others` are those of the rest.

    Parameters
    ----------
    plot : file
        Draw the first GPU's waveform, envelope and spectrum: .png, .svg or .pdf.

    Examples
    --------
    >>> powersig.inspect(powersig.trace_from_array([310, 305, 320], rate_hz=1)).problems
    ('too-short',)
    """
    from powersig.corpus.records import merge_warnings
    from powersig.dsp.inspection import add_up, describe

    read, errors = [], {}
    for trace in _open_devices(recording, options, out=plot):
        try:
            read.append((trace, add_up(trace)))
        except InputError as error:  # as when a GPU joined the log after the chosen stretch
            errors[trace.device] = error
    if not read:
        raise next(iter(errors.values()))
    (trace, totals), found = read[0], [describe(*each) for each in read]
    said = {each.device: each.warnings for each in found} | {name: (each.cause,) for name, each in errors.items()}
    devices = tuple(dict.fromkeys([*(name for each in found for name in each.devices), *errors]))
    if plot is not None:
        from powersig.report.figures import save_figure
        from powersig.report.trace_plots import overview_of, plot_trace

        save_figure(plot_trace(trace, overview_of(trace, (totals.start_s, totals.end_s), totals.longest_segment)), plot)
    return replace(found[0], devices=devices, others=tuple(found[1:]), warnings=tuple(merge_warnings(said)))


def _open_devices(recording: Trace | PathName, options: ReadOptions | None, *, out: PathName | None) -> list[Trace]:
    """Open a file, unless it is the one about to be written. A trace is taken as it is."""
    from powersig.formats import open_traces

    check_output(out, recording.source if isinstance(recording, Trace) else recording)
    return [recording] if isinstance(recording, Trace) else open_traces(recording, options or ReadOptions())


@documented()
def find_phases(
    recording: Trace | PathName,
    *,
    plot: PathName | None = None,
    window_s: float | None = None,
    options: ReadOptions | None = None,
) -> Phases:
    """Find the step period, and where the forward passes, backward passes and updates lie.

    Of a file with several GPUs or channels, one has to be chosen.

    Parameters
    ----------
    plot : file
        Draw the envelope of the first 10 s, shaded by phase: .png, .svg or .pdf.
    window_s : float
        How much to look at at once, up to 20 s. Default: 10 s, or all of a shorter recording.

    Examples
    --------
    >>> powersig.find_phases(powersig.simulate("full").trace).step.mark
    'updates'
    """
    from powersig.features.phases import PHASES, search_phases
    from powersig.formats.opening import only_device

    wanted_s = PHASES.with_window(_PHASE_WINDOW_S if window_s is None else window_s).window_s
    found = search_phases(only_device(_open_devices(recording, options, out=plot)), wanted_s)
    if plot is not None:
        from powersig.report.figures import save_figure  # matplotlib is slow to import
        from powersig.report.trace_plots import plot_phases

        save_figure(plot_phases(found), plot)
    return found


@documented()
def convert(
    recording: Trace | PathName, out: PathName, *, to_rate_hz: float | None = None, options: ReadOptions | None = None
) -> Conversion:
    """Write a compact, decimated copy that keeps each device's name, rate, unit, date, gaps, notes and origin.

    Filtering would hide clipping and a stuck sensor, so the copy marks such samples as over range or invalid.

    Parameters
    ----------
    out : file
        The copy: .npz, .npy, .csv, .csv.gz, or .wav to listen to. Only .npz holds several GPUs.
    to_rate_hz : float
        Rate of the copy. Default: at most 200 kS/s for a probe, and 48 kS/s for WAV.

    Examples
    --------
    >>> powersig.convert(powersig.simulate("full", seconds=1).trace, "copy.npz", to_rate_hz=50_000).samples
    50000
    """
    from powersig.corpus.conversion import write_copy
    from powersig.formats import check_suffix
    from powersig.formats.doubts import settled

    is_audio = check_suffix(out) == ".wav"
    traces = list(map(settled, _open_devices(recording, options, out=out)))
    return write_copy(traces, out, to_rate_hz, is_audio=is_audio)
