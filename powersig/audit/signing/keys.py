"""Ed25519 keys, and in-toto Statements in DSSE envelopes (github.com/secure-systems-lab/dsse).

A signature in this module is a digital signature, and has nothing to do with that of enrolled work.
"""

import base64
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from powersig.errors import InputError, PowersigError
from powersig.formats.document import canonical, sha256
from powersig.formats.files import reading

STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
PAYLOAD_TYPE = "application/vnd.in-toto+json"
_MAX_KEY_BYTES = 1 << 16


class BrokenEvidenceError(PowersigError):
    """Evidence is not what was signed. `check` reports it as a result, not as bad input."""


def key_id(key: Ed25519PublicKey) -> str:
    return sha256(key.public_bytes_raw())


def write_key_pair(private: Path, public: Path) -> str:
    """Make a pair and return its id. Neither file may exist, and only its owner can read the private one."""
    key, pem = Ed25519PrivateKey.generate(), serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    shared = key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo)
    made: list[Path] = []
    for path, content, mode in ((private, secret, 0o600), (public, shared, 0o644)):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as stream:
                made.append(path)
                stream.write(content)
                stream.flush()
                os.fsync(stream.fileno())
        except OSError as error:
            for each in made:
                each.unlink(missing_ok=True)
            if os.path.lexists(path):
                raise InputError(path, "exists, and a key is never overwritten", "Choose another name") from error
            raise InputError(path, f"cannot be written ({error.strerror})", "Check the folder") from error
    return key_id(key.public_key())


def _key_bytes(path: str | os.PathLike[str]) -> bytes:
    with reading(Path(path)), Path(path).open("rb") as stream:
        return stream.read(_MAX_KEY_BYTES)


def load_private_key(path: str | os.PathLike[str]) -> Ed25519PrivateKey:
    try:
        key = serialization.load_pem_private_key(_key_bytes(path), None)
    except (TypeError, UnsupportedAlgorithm, ValueError):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise InputError(path, "is not an unencrypted Ed25519 private key", "Make one with `powersig keygen`")
    return key


def load_public_key(path: str | os.PathLike[str]) -> Ed25519PublicKey:
    try:
        key = serialization.load_pem_public_key(_key_bytes(path))
    except (UnsupportedAlgorithm, ValueError):
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise InputError(path, "is not an Ed25519 public key", "Name the .pub file that `powersig keygen` wrote")
    return key


def _bound(payload_type: str, payload: bytes) -> bytes:
    """DSSE's pre-authentication encoding. The type keeps a digital signature from being valid for anything else."""
    return b"DSSEv1 %d %b %d %b" % (len(payload_type), payload_type.encode(), len(payload), payload)


def sign(key: Ed25519PrivateKey, payload_type: str, payload: bytes) -> bytes:
    return key.sign(_bound(payload_type, payload))


def is_signed(key: Ed25519PublicKey, digital_signature: bytes, payload_type: str, payload: bytes) -> bool:
    try:
        key.verify(digital_signature, _bound(payload_type, payload))
    except InvalidSignature:
        return False
    return True


def _envelope(payload: bytes, digital_signature: bytes, key: Ed25519PublicKey) -> bytes:
    signatures = [{"keyid": key_id(key), "sig": base64.b64encode(digital_signature).decode()}]
    body = {"payload": base64.b64encode(payload).decode(), "payloadType": PAYLOAD_TYPE, "signatures": signatures}
    return canonical(body) + b"\n"


def seal(key: Ed25519PrivateKey, subjects: Mapping[str, bytes], predicate_type: str, predicate: Any) -> bytes:
    """An envelope that states the predicate about some named contents."""
    subject = [{"name": name, "digest": {"sha256": sha256(content)}} for name, content in subjects.items()]
    statement = {"_type": STATEMENT_TYPE, "subject": subject, "predicateType": predicate_type, "predicate": predicate}
    payload = canonical(statement)
    return _envelope(payload, sign(key, PAYLOAD_TYPE, payload), key.public_key())


def unseal(envelope: bytes, key: Ed25519PublicKey) -> dict[str, Any]:
    """The Statement in an envelope that this key signed, perhaps among others.

    As DSSE asks, the JSON may be laid out in any way, either base64 alphabet may be used, unknown fields are
    ignored, and `keyid` is only a hint.
    """
    try:
        body = json.loads(envelope, object_pairs_hook=_without_repeats)
        payload, payload_type = _from_base64(body["payload"]), body["payloadType"]
        is_ours = any(_is_signed_in(each, key, payload) for each in body["signatures"])
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise BrokenEvidenceError("the envelope is damaged") from error
    if not is_ours:
        raise BrokenEvidenceError("the signature does not match: it was made with another key, or something changed")
    if payload_type != PAYLOAD_TYPE:
        raise BrokenEvidenceError("the envelope was changed")
    statement: dict[str, Any] = json.loads(payload)
    return statement


def _is_signed_in(signature: Any, key: Ed25519PublicKey, payload: bytes) -> bool:
    with suppress(LookupError, TypeError, ValueError):  # another signer's may have any form
        return is_signed(key, _from_base64(signature["sig"]), PAYLOAD_TYPE, payload)
    return False


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Of two payloads in one envelope, another program might show the one that was not checked."""
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return found


def _from_base64(text: str) -> bytes:
    """Decode either alphabet, padded or not. The decoder ignores stray characters and spare bits, and this does not."""
    content = base64.urlsafe_b64decode(text + "==")
    spellings = [encode(content).decode() for encode in (base64.b64encode, base64.urlsafe_b64encode)]
    if text not in (*spellings, *(each.rstrip("=") for each in spellings)):
        raise ValueError("not base64")
    return content
