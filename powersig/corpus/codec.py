"""The features of a recording as plain JSON values, and back. Every number survives exactly."""

from collections.abc import Mapping
from dataclasses import astuple
from typing import Any

from powersig.corpus.records import Entry, Recording
from powersig.dsp.health import Problem
from powersig.features.extract import WindowFeatures
from powersig.trace import Note


def encode_recording(recording: Recording) -> dict[str, Any]:
    """What was found in the samples. The name and the tags are left out, as they belong to the corpus."""
    windows = [
        {
            "start_s": float(window.start_s),
            "end_s": float(window.end_s),
            "features": dict(window.features),
            "problem": window.problem and [window.problem.kind, window.problem.detail],
            "noise_only": bool(window.noise_only),
            **({"coloured": True} if window.coloured else {}),
        }
        for window in recording.windows
    ]
    return {
        "evidence": recording.evidence,
        "sensor": recording.sensor,
        "warnings": list(recording.warnings),
        "windows": windows,
        **({"notes": list(map(astuple, recording.notes))} if recording.notes else {}),
    }


def decode_recording(found: Mapping[str, Any], entry: Entry) -> Recording:
    """Undo `encode_recording`, for the entry that names and tags these samples now."""
    windows = tuple(
        WindowFeatures(
            w["start_s"],
            w["end_s"],
            w["features"],
            w["problem"] and Problem(*w["problem"]),
            w["noise_only"],
            coloured="coloured" in w,
        )
        for w in found["windows"]
    )
    evidence = entry.evidence or found["evidence"]
    notes = tuple(Note(kind, text, at_s, tuple(names)) for kind, text, at_s, names in found.get("notes", ()))
    return Recording(entry.source, entry.tags, windows, evidence, tuple(found["warnings"]), found["sensor"], notes)
