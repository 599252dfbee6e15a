"""The model file: one JSON document, safe to open whoever made it. docs/stored-files.md describes it."""

import os
from dataclasses import replace
from functools import cache

import numpy as np

from powersig.corpus.embedded import SHIPPED_MODEL
from powersig.detection.codec import decode, encode
from powersig.detection.model import Model
from powersig.detection.soundness import check_model
from powersig.formats.document import DocumentKind

MODEL_FILE = DocumentKind("model", 2, "train")
# The last digits of its answers depend on the processor, so a model that was read keeps those of its file, and with
# them its hash. They are no field, so that a changed copy does not inherit them.
_AS_READ = "_answers_as_read"


def _answers(model: Model) -> list[list[float]]:
    parts = [model, model.part_for()] if model.waveform else [model]
    found = (each.detector.predict(each.detector.features, each.samples) for each in parts)
    answers: list[list[float]] = np.vstack([np.c_[each.probabilities, each.novelty] for each in found]).tolist()
    return answers


def model_bytes(model: Model) -> bytes:
    """The content of a model's file, in the oldest version that holds it."""
    fields = encode(model)
    kind = MODEL_FILE if model.waveform or model.detector.bars else replace(MODEL_FILE, version=1)
    answers = vars(model).get(_AS_READ) or _answers(model)
    return kind.encode({"card": fields.pop("card"), **fields, "answers": answers})


def save_model(model: Model, path: str | os.PathLike[str]) -> None:
    """Write a model atomically."""
    MODEL_FILE.save(path, model_bytes(model))


@cache
def _shipped() -> Model:
    return _read(SHIPPED_MODEL, is_own=True)


def load_model(path: str | os.PathLike[str] | None = None) -> Model:
    """Read a model, and check that it is whole and still gives the answers that it gave when it was saved.

    With no path it is the shipped model, which is read once.
    """
    return _shipped() if path is None else _read(path, is_own=False)


def _read(path: str | os.PathLike[str], *, is_own: bool) -> Model:
    with MODEL_FILE.opened(path, is_own=is_own) as body:
        model: Model = decode(Model, body)
        check_model(model)
        with np.errstate(all="ignore"):
            found, stored = np.array(_answers(model)), np.array(body["answers"], float)
        if found.shape != stored.shape or not np.allclose(found, stored, atol=1e-5):
            raise ValueError("it no longer gives its stored answers")
        vars(model)[_AS_READ] = body["answers"]
    return model
