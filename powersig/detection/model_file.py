"""The model file: one JSON document, safe to open whoever made it. docs/models.md describes it."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from powersig.detection.codec import decode, encode
from powersig.detection.model import Model
from powersig.detection.soundness import check_model
from powersig.errors import InputError
from powersig.formats.atomic import atomic_write

FORMAT = "powersig-model"
FORMAT_VERSION = 1
MAX_BYTES = 64 << 20


def _digest(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()).hexdigest()


def _answers(model: Model) -> list[list[float]]:
    predictions = model.detector.predict(model.detector.features, model.samples)
    answers: list[list[float]] = np.column_stack([predictions.probabilities, predictions.novelty]).tolist()
    return answers


def save_model(model: Model, path: str | os.PathLike[str]) -> None:
    """Write a model atomically."""
    fields = encode(model)
    body = {"card": fields.pop("card"), **fields, "answers": _answers(model)}
    head = {"format": FORMAT, "format_version": FORMAT_VERSION, "sha256": _digest(body)}
    # One line for each part keeps the card readable with `head`.
    lines = (f"{json.dumps(key)}:{json.dumps(value, separators=(',', ':'))}" for key, value in (head | body).items())
    data = ("{\n" + ",\n".join(lines) + "\n}\n").encode()
    if len(data) > MAX_BYTES:
        raise InputError(
            path, f"would hold {len(data) >> 20} MB, above the {MAX_BYTES >> 20} MB limit", "Use fewer trees"
        )
    with atomic_write(path) as stream:
        stream.write(data)


def load_model(path: str | os.PathLike[str]) -> Model:
    """Read a model, and check that it is whole and still gives the answers that it gave when it was saved."""
    body = _read(path)
    try:
        del body["format"], body["format_version"]
        if body.pop("sha256") != _digest(body):
            raise ValueError("its checksum does not match")
        model: Model = decode(Model, body)
        check_model(model)
        with np.errstate(all="ignore"):
            found, stored = np.array(_answers(model)), np.array(body["answers"], float)
        if found.shape != stored.shape or not np.allclose(found, stored, atol=1e-5):
            raise ValueError("it no longer gives its stored answers")
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        detail = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error)
        raise InputError(path, f"the model file is damaged ({detail:.200})", "Copy or train it again") from error
    return model


def _read(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        with Path(path).open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(path, f"cannot be read ({error.strerror})", "Name a model file") from error
    foreign = InputError(path, "is not a powersig model", "Name a file that `powersig train` wrote")
    if len(data) > MAX_BYTES:
        raise foreign
    try:
        body = json.loads(data)
    except (RecursionError, ValueError) as error:
        if FORMAT.encode() in data[:100]:
            raise InputError(path, "the model file is damaged or cut short", "Copy or train it again") from error
        raise foreign from error
    if not isinstance(body, dict) or body.get("format") != FORMAT or type(body.get("format_version")) is not int:
        raise foreign
    if body["format_version"] > FORMAT_VERSION:
        cause = f"has model format {body['format_version']}, newer than this powersig's {FORMAT_VERSION}"
        raise InputError(path, cause, "Upgrade powersig")
    return body
