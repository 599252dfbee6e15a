"""Which envelopes are accepted."""

import base64
import json
import re

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from powersig.audit.signing.keys import BrokenEvidenceError, seal, unseal

KEY, OTHER = (Ed25519PrivateKey.from_private_bytes(bytes([n]) * 32) for n in (1, 2))
PREDICATE = "???>>>???>>>"  # in base64 this has both letters that the alphabets differ in
SEALED = seal(KEY, {"a": b"content"}, "urn:test", PREDICATE)


def respelt(spell):
    body = json.loads(SEALED)
    body["payload"], body["signatures"][0]["sig"] = spell(body["payload"]), spell(body["signatures"][0]["sig"])
    return json.dumps(body).encode()


def url_safe(text):
    return base64.urlsafe_b64encode(base64.b64decode(text)).decode()


def changed(**fields):
    return json.dumps(json.loads(SEALED) | fields).encode()


(OURS,), (THEIRS,) = (
    json.loads(seal(key, {"a": b"content"}, "urn:test", PREDICATE))["signatures"] for key in (KEY, OTHER)
)
SAME = {
    "as sealed": SEALED,
    "indented": json.dumps(json.loads(SEALED), indent=4).replace("\n", "\r\n").encode(),
    "reordered": json.dumps(dict(reversed(json.loads(SEALED).items()))).encode(),
    "URL-safe": respelt(url_safe),
    "unpadded": respelt(lambda text: url_safe(text).rstrip("=")),
    "no key id": changed(signatures=[{"sig": OURS["sig"]}]),
    "another key id": changed(signatures=[OURS | {"keyid": THEIRS["keyid"]}]),
    "a key id that is no text": changed(signatures=[OURS | {"keyid": None}]),
    "an unknown field": changed(note={"by": "an archive"}),
    "an unknown field in the signature": changed(signatures=[OURS | {"cert": "", "extension": {"kind": 1}}]),
    "beside signatures of unknown forms": changed(signatures=[{"keyid": "x"}, {"sig": "!"}, 7, OURS]),
    "countersigned": changed(signatures=[THEIRS, OURS]),
}
BROKEN = {
    "another key": changed(signatures=[THEIRS]),
    "another key under our id": changed(signatures=[THEIRS | {"keyid": OURS["keyid"]}]),
    "unsigned": changed(signatures=[]),
    "another type": changed(payloadType="text/plain"),
    "another payload": changed(payload=json.loads(seal(KEY, {}, "urn:test", 0))["payload"]),
    "two payloads": b'{"payload":"e30=",' + SEALED[1:],
    "stray letters": respelt(lambda text: f"!{text}"),
    "no text": changed(payload=7),
    "no list": changed(signatures="sig"),
    "no object": b"[]",
}


@pytest.mark.parametrize("name", SAME)
def test_another_spelling_of_an_envelope_is_accepted(name):
    assert b"-" in SAME["URL-safe"].partition(b"payloadType")[0] and b"_" in SAME["URL-safe"]
    assert unseal(SAME[name], KEY.public_key())["predicate"] == PREDICATE


@pytest.mark.parametrize("name", BROKEN)
def test_another_envelope_is_refused(name):
    with pytest.raises(BrokenEvidenceError):
        unseal(BROKEN[name], KEY.public_key())


@pytest.mark.parametrize("sealed", [SEALED, SAME["URL-safe"]], ids=["standard", "URL-safe"])
def test_no_byte_can_be_changed_but_the_hint_at_the_key(sealed):
    hint = re.search(rb'keyid":\s*"\w*', sealed)
    for place, byte in (each for each in enumerate(sealed) if not hint or not hint.start() <= each[0] < hint.end()):
        with pytest.raises(BrokenEvidenceError):
            unseal(sealed[:place] + bytes([byte ^ 1]) + sealed[place + 1 :], KEY.public_key())
