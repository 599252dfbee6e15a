"""The model file: one JSON document, safe to open whoever made it. docs/stored-files.md describes it."""

import os

import numpy as np

from powersig.detection.codec import decode, encode
from powersig.detection.model import Model
from powersig.detection.soundness import check_model
from powersig.formats.document import DocumentKind

MODEL_FILE = DocumentKind("model", 1, "train")


def _answers(model: Model) -> list[list[float]]:
    predictions = model.detector.predict(model.detector.features, model.samples)
    answers: list[list[float]] = np.column_stack([predictions.probabilities, predictions.novelty]).tolist()
    return answers


def model_bytes(model: Model) -> bytes:
    """The content of a model's file."""
    fields = encode(model)
    return MODEL_FILE.encode({"card": fields.pop("card"), **fields, "answers": _answers(model)})


def save_model(model: Model, path: str | os.PathLike[str]) -> None:
    """Write a model atomically."""
    MODEL_FILE.save(path, model_bytes(model))


def load_model(path: str | os.PathLike[str]) -> Model:
    """Read a model, and check that it is whole and still gives the answers that it gave when it was saved."""
    with MODEL_FILE.opened(path) as body:
        model: Model = decode(Model, body)
        check_model(model)
        with np.errstate(all="ignore"):
            found, stored = np.array(_answers(model)), np.array(body["answers"], float)
        if found.shape != stored.shape or not np.allclose(found, stored, atol=1e-5):
            raise ValueError("it no longer gives its stored answers")
    return model
