"""Mix known training into a site's honest work, and compute the windows that an audit would see.

A trial puts a piece of training between two windows of an honest recording. For a meter that is done on the readings.
For a probe it is done on the envelope, and the shares of the spectrum are mixed by each piece's energy, which gives
the `survey` features at a tenth of the cost of a waveform.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from powersig.audit.decision.rules import rules_of
from powersig.audit.decision.scale import signature_columns
from powersig.audit.reference.assembly import Contribution
from powersig.audit.reference.contents import Mixture
from powersig.audit.reference.observation import FineSeries, Observation
from powersig.features.extract import Extractor, WindowFeatures, Windowing
from powersig.features.feature_set import FeatureSet, column_values, features_of
from powersig.features.meter import MeterFeatures
from powersig.features.survey import LOW_BANDS, SURVEY, describe_envelope, envelope_names
from powersig.trace import Evidence, Floats, combine_evidence

# In windows' lengths. The first is the control, and the last is long enough for any sum.
_LENGTHS = {"probe": (0, 0.1, 0.2, 0.4, 0.8, 1.6), "meter": (0, 0.5, 1, 2, 4, 7)}
_PROBE_FEATURES = (*envelope_names("env"), *LOW_BANDS)
_ASSUMED = "simulated full and LoRA fine-tuning of an 8B language model, as loud as the enrolled work at its loudest"
_MOST_TRIALS, _ALL_TRIALS, _FEWEST_TRIALS = 24, 72, 8  # of each length, for one workload and for all together
_LEAST_HOSTS = 4  # windows without overlap, below which trials would repeat each other


@dataclass(frozen=True)
class _Piece:
    """Values of a `FineSeries`, and a probe's shares of the low bands."""

    values: Floats
    shares: Floats


def can_mix(feature_set: FeatureSet, training: Sequence[Observation]) -> bool:
    """A meter needs the site's own training. What simulated training promised there, real training did not keep."""
    if isinstance(feature_set.compute, MeterFeatures):
        return feature_set.compute.names == feature_set.names and bool(training)
    return set(features_of(signature_columns(feature_set))) <= set(_PROBE_FEATURES) <= set(feature_set.names)


class Mixer:
    """Uses the site's own recordings of `training` if there are any, and otherwise simulates it."""

    def __init__(self, feature_set: FeatureSet, training: Sequence[Observation] = ()) -> None:
        self._set, self._sensor = feature_set, feature_set.front_end.sensor
        self._columns, self._hops = signature_columns(feature_set), rules_of(feature_set).hops
        self._rng = np.random.default_rng(0)
        self._known = [piece for each in training if (piece := self._whole(each))]
        self.description = "the training that was recorded at this site" if self._known else _ASSUMED
        self.evidence: Evidence = combine_evidence(e.evidence for e in training) if self._known else "simulated"

    def with_trials(self, kept: Sequence[Contribution], whole: Sequence[Contribution]) -> list[Contribution]:
        """Spread each workload's trials over its recordings. They are made of a recording's `whole` windows."""
        totals = Counter[str]()
        for part, own in zip(kept, whole, strict=True):
            totals[part.name] += own.origin.windows
        count, mixed = max(min(_MOST_TRIALS, _ALL_TRIALS // len(totals)), _FEWEST_TRIALS), []
        for part, own in zip(kept, whole, strict=True):
            is_enough = totals[part.name] >= _LEAST_HOSTS * self._hops and (self._known or self._sensor == "probe")
            if is_enough and (hosts := list(self._hosts(own, -(-count * own.origin.windows // totals[part.name])))):
                mixtures = tuple(
                    Mixture(length * self._set.window_s, start_s, self._inserted(sides, length, loud).round(3))
                    for start_s, sides, loud in hosts
                    for length in _LENGTHS[self._sensor]
                )
                about = replace(part.origin, mixtures=mixtures, training=self.description, evidence=self.evidence)
                part = replace(part, origin=about)
            mixed.append(part)
        return mixed

    def _whole(self, recording: Observation) -> _Piece | None:
        """The windows of work in a recording, end to end."""
        windows = [each for each in recording.windows[:: self._hops] if not (each.problem or each.noise_only)]
        pieces = [piece for each in windows if (piece := _piece(recording.series, each))]
        if not pieces:
            return None
        return _Piece(np.concatenate([each.values for each in pieces]), np.mean([p.shares for p in pieces], axis=0))

    def _hosts(self, part: Contribution, count: int) -> Iterator[tuple[float, tuple[_Piece, _Piece], float]]:
        """Pairs of windows that follow each other where they can, and the loudness of the recording's loudest 1%."""
        windows = part.windows
        while windows and _piece(part.series, windows[-1]) is None:  # a series keeps only a long recording's beginning
            windows = windows[: len(windows) * 3 // 4]
        ends_s = np.array([each.end_s for each in windows]) - self._set.window_s / 100
        following, found = part.starts_s[: len(windows)].searchsorted(ends_s), []
        usable = int((following < len(windows)).sum()) or len(windows)
        for number in ((np.arange(count) + 0.5) * usable / count).astype(int) if windows else ():
            first, second = (
                _piece(part.series, windows[min(n, len(windows) - 1)]) for n in (number, following[number])
            )
            found += [(windows[number].start_s, (first, second))] if first and second else []
        loud = float(np.quantile([sides[0].values for _, sides in found], 0.99)) if found else 0.0
        return ((start_s, sides, loud) for start_s, sides in found)

    def _inserted(self, sides: tuple[_Piece, _Piece], length: float, loud: float) -> Floats:
        size = len(sides[0].values)
        pieces = (sides[0], self._training(round(length * size), loud), sides[1])
        values = np.concatenate([each.values for each in pieces])
        starts = range(
            self._rng.integers(max(size // self._hops, 1)), len(values) - size + 1, max(size // self._hops, 1)
        )
        if isinstance(compute := self._set.compute, MeterFeatures):
            found = compute.of_rows(sliding_window_view(values, size)[starts], self._set.front_end.rate_hz)
            return np.nan_to_num(column_values(self._columns, compute.names, found))
        shares = np.repeat([each.shares for each in pieces], [len(each.values) for each in pieces], axis=0)
        return self._probe_rows(values, shares, starts, size)

    def _probe_rows(self, values: Floats, shares: Floats, starts: Sequence[int], size: int) -> Floats:
        rows, zero_bin = [], self._set.version >= SURVEY.version
        for part in (slice(start, start + size) for start in starts):
            energy = values[part] ** 2
            described = describe_envelope(values[part] / values[part].mean(), zero_bin=zero_bin)
            rows.append([*described, *(energy @ shares[part] / energy.sum())])
        return np.nan_to_num(column_values(self._columns, _PROBE_FEATURES, np.array(rows)))

    def _training(self, count: int, loud: float) -> _Piece:
        known = self._known or _simulated()
        piece = known[self._rng.integers(len(known))]
        first = self._rng.integers(max(len(piece.values) - count, len(piece.values) // 2, 1))
        values = piece.values.take(np.arange(first, first + count), mode="wrap")
        return _Piece(values if self._known else values * (loud / np.quantile(piece.values, 0.9)), piece.shares)


def _piece(series: FineSeries | None, window: WindowFeatures) -> _Piece | None:
    values = series.take(window.start_s, round((window.end_s - window.start_s) * series.rate_hz)) if series else None
    return None if values is None else _Piece(values, np.array([window.features.get(name, 0.0) for name in LOW_BANDS]))


@cache
def _simulated() -> list[_Piece]:
    from powersig.simulation.catalog import load_catalog  # the simulator is slow to import
    from powersig.simulation.hardware.supply import render
    from powersig.simulation.planning import Job

    catalog, pieces = load_catalog(None), list[_Piece]()
    gpu = catalog.gpu("h200")
    for workload in ("full", "lora"):
        job = Job(workload, "llama8b", catalog.model("llama8b"))
        trace = render(job.scheduler(gpu), gpu, seconds=SURVEY.window_s, rate_hz=50_000)
        series = FineSeries(trace, SURVEY, 10**6)
        extractor = Extractor(trace, Windowing(SURVEY, needed=_PROBE_FEATURES))
        windows = [each for block in series.tap(trace, trace.blocks()) for each in extractor.push(block)]
        window, *_ = *windows, *extractor.finish()
        pieces += filter(None, [_piece(series, window)])
    return pieces
