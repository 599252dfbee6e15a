"""Reports, keys and `check`."""

import base64
import hashlib
import json
import shutil
import stat
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from securesystemslib.dsse import Envelope
from securesystemslib.signer import SSlibKey

import powersig
from powersig import InputError, check, verify
from powersig.audit.signing.checking import PREDICATE_TYPE
from powersig.audit.signing.keys import load_private_key, seal
from powersig.corpus.sources import SHIPPED_MODEL
from tests.audits import as_trace, joined, samples, save

HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def original(tmp_path_factory, reference, keys):
    folder = tmp_path_factory.mktemp("signed")
    save(joined(("serving", 7), ("lora", 4)), folder / f"{HOSTILE}.npy")
    (folder / "declared.json").write_text(json.dumps({"labels": "inference", "device": "<script>x</script>\u202e"}))
    shutil.copy(reference, folder / "reference.json")
    shutil.copy(SHIPPED_MODEL, folder / "model.json")
    verify(
        folder / f"{HOSTILE}.npy",
        declared=folder / "declared.json",
        reference=reference,
        report=folder / "report",
        key=keys[0].private_key,
    )
    return folder


@pytest.fixture
def signed(original, tmp_path, keys):
    """A copy in another place, and the arguments that check all of it."""
    folder = Path(shutil.copytree(original, tmp_path / "copy"))
    given = {
        "recording": f"{HOSTILE}.npy",
        "model": "model.json",
        "reference": "reference.json",
        "declared": "declared.json",
    }
    given = {name: folder / file for name, file in given.items()} | {"public_key": keys[0].public_key}
    return SimpleNamespace(folder=folder, report=folder / "report", given=given)


def test_a_report_checks_and_its_verdict_is_computed_again(run, signed):
    options = [part for name, value in signed.given.items() for part in (f"--{name.replace('_', '-')}", value)]
    done = run("check", signed.report, *options, "--json")
    assert (done.code, done.json["status"], done.json["verdict"], done.json["unchecked"]) == (
        0,
        "valid",
        "violation",
        [],
    )
    assert "same verdict" in done.json["passed"][-1]
    alone = run("check", signed.report / "report.html", "--public-key", signed.given["public_key"])
    assert (alone.code, "not checked: recording, model, reference" in alone.out) == (0, True)


@pytest.mark.parametrize(
    "name",
    ["report/report.html", "report/report.json", "report/report.dsse.json", "model.json", "reference.json", "*.npy"],
)
def test_one_changed_byte_fails(signed, name):
    (path,) = signed.folder.glob(name)
    content = path.read_bytes()
    for place in (0, 1, len(content) - 1, len(content) - 8, *np.random.default_rng(0).integers(len(content), size=12)):
        if b"keyid" in content[max(place - 72, 0) : place + 5]:
            continue  # DSSE makes it an unsigned hint
        path.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
        assert check(signed.report, **signed.given).status == "invalid"


def test_a_changed_sample_rate_beside_the_recording_fails(signed):
    (sidecar,) = signed.folder.glob("<*.json")
    sidecar.write_text(sidecar.read_text().replace("50000", "60000"))
    assert "recording" in check(signed.report, **signed.given).problem


def test_a_wrong_key_another_declaration_and_no_signature_fail(run, signed, keys):
    assert run("check", signed.report, "--public-key", keys[1].public_key).code == 1
    assert check(signed.report, **signed.given | {"declared": "inference"}).status == "invalid"
    (signed.report / "report.dsse.json").unlink()
    assert "not signed" in check(signed.report, **signed.given).problem


def test_a_signed_lie_fails_when_it_is_computed_again(signed, keys):
    files = {name: (signed.report / name).read_bytes() for name in ("report.html", "report.json")}
    files["report.json"] = files["report.json"].replace(b'"violation"', b'"consistent"')
    files["report.dsse.json"] = seal(load_private_key(keys[0].private_key), files, PREDICATE_TYPE, {})
    for name, content in files.items():
        (signed.report / name).write_bytes(content)
    assert check(signed.report, public_key=keys[0].public_key).status == "valid"
    assert "the verdict is now violation" in check(signed.report, **signed.given).problem


def test_another_library_reads_the_envelope(signed, keys):
    envelope = Envelope.from_dict(json.loads((signed.report / "report.dsse.json").read_text()))
    public = load_pem_public_key(Path(keys[0].public_key).read_bytes())
    assert list(envelope.verify([SSlibKey.from_crypto(public, keyid=keys[0].key_id)], 1)) == [keys[0].key_id]
    statement = json.loads(envelope.payload)
    assert statement["_type"] == "https://in-toto.io/Statement/v1"
    assert statement["predicate"]["inputs"]["model"] == hashlib.sha256(SHIPPED_MODEL.read_bytes()).hexdigest()


def parsed(path):
    parser, found = HTMLParser(), SimpleNamespace(tags=[], text="")
    parser.handle_starttag = lambda tag, attributes: found.tags.append((tag, dict(attributes)))
    parser.handle_data = lambda data: setattr(found, "text", found.text + data)
    parser.feed(path.read_text())
    return found


def test_the_page_is_self_contained_and_names_stay_text(signed):
    page = parsed(signed.report / "report.html")
    pictures = [attributes["src"] for tag, attributes in page.tags if tag == "img"]
    assert len(pictures) == 1
    assert all(
        base64.b64decode(each.removeprefix("data:image/png;base64,")).startswith(b"\x89PNG") for each in pictures
    )
    assert not {"script", "link", "a", "iframe"} & {tag for tag, _ in page.tags}
    assert HOSTILE in page.text and "<script>x</script>\\u202e" in page.text
    assert page.text.index("Violation") < page.text.index("Timeline") < page.text.index("Limits")


def test_a_signed_report_is_never_replaced(signed, keys):
    for key in (None, keys[1].private_key):
        with pytest.raises(InputError, match="holds a signed report"):
            verify(signed.given["recording"], declared="inference", report=signed.report, key=key)


def test_no_output_replaces_a_key_and_no_reference_or_model_a_file_of_another_kind(tmp_path, reference):
    key, log = powersig.keygen(tmp_path / "key").private_key, tmp_path / "audit.log"
    log.write_text('{"event":"started"}\n')
    trace = as_trace(samples("prefill", 5))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(InputError, match="is a private key"):
        powersig.extract_features(trace, out=key)
    with pytest.raises(InputError, match="lost"):
        powersig.enroll([trace], declared="inference", out=log)
    with pytest.raises(InputError, match="lost"):
        powersig.save_model(powersig.load_model(SHIPPED_MODEL), reference)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_private_key_is_private_and_never_overwritten(run, tmp_path):
    assert run("keygen", "--out", tmp_path / "key").code == 0
    assert stat.S_IMODE((tmp_path / "key").stat().st_mode) == 0o600
    before = (tmp_path / "key").read_bytes()
    assert (run("keygen", "--out", tmp_path / "key").code, (tmp_path / "key").read_bytes()) == (2, before)
    (tmp_path / "key").unlink()
    assert (run("keygen", "--out", tmp_path / "key").code, (tmp_path / "key").exists()) == (2, False)


def test_mixed_up_keys_are_bad_input(run, signed, keys):
    assert "not an Ed25519 public key" in run("check", signed.report, "--public-key", keys[0].private_key).err
    with pytest.raises(InputError, match="private key"):
        verify(signed.given["recording"], declared="inference", report=signed.report, key=keys[0].public_key)
