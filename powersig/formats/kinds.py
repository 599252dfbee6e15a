"""Tell by its content which kind of output a file is, so that an output replaces only its own kind."""

import gzip
import re
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote_to_bytes

SIMULATED, CONVERTED, PLOT = "simulated recording", "converted recording", "plot"
_HEAD_BYTES, _JSON_BYTES = 65_536, 16 << 20
_FORMAT = rb'"format"\s*:\s*"powersig-%b"'
_EVIDENCE = {
    "private key": rb"PRIVATE KEY-----",
    "public key": rb"PUBLIC KEY-----",
    "report's signature": rb'"payloadType"\s*:',
    "fleet's summary": _FORMAT % b"fleet",
    **{kind: _FORMAT % kind.encode() for kind in ("model", "reference", "report")},
    "log": _FORMAT % b"log" + rb'|\A\{"claim":',  # a crash may have cut its first line
}
# What a command can make again.
_RESULTS = {
    SIMULATED: _FORMAT % b"trace" + rb'(?s:.*?)"evidence": "(simulated|mixed)"',
    CONVERTED: _FORMAT % b"trace",
    "recipe": _FORMAT % b"recipe",
    PLOT: rb"\A(\x89PNG(?s:.*)Software\0Matplotlib|<\?xml(?s:.*)<dc:title>Matplotlib|%PDF-1.4\n%\xac\xdc \xab\xba)",
    "report's page": rb"\A\s*<!DOCTYPE html>(?s:.*)img-src data:; style-src-elem",
    "feature table": rb'\A.*\bnoise_only"?,"?evidence\b',
    "fitted catalog": rb"\A# Written by `powersig simulator fit`",
    "workload's log": rb"\Astart_s,seconds,tokens,loss\b",
    "timeline": rb'\Astart_us,duration_us,stream,step,name\n|"traceEvents"\s*:',
}
# Any other file is known by its first key, or its first three cells.
_OPENING = re.compile(rb'\s*\{\s*"[^"]*"|[^,\n]*(,[^,\n]*){0,2}')


def kind_of_file(path: Path) -> str:
    """The first mark in a file decides. Empty if there is nothing to lose."""
    if not (path.is_file() and path.stat().st_size):
        return ""
    # One that is still unfinished has another suffix.
    if (head := _telling_bytes(path)).startswith(b"\x89PSREC") and path.suffix == ".psrec":
        return "recording"
    places = {kind: mark.start() for kind, each in (_EVIDENCE | _RESULTS).items() if (mark := re.search(each, head))}
    opening = _OPENING.match(head[:200])
    unmarked = f"file that starts with {opening[0].decode('latin-1')!a}" if opening else ""
    return min(places, key=places.__getitem__, default=unmarked)


def gives_way(found: str, kind: str) -> bool:
    """Say whether a file of one kind may be replaced by an output of another. With no `kind`, by any output."""
    is_own_page = found == "report's page" and kind in ("report", "fleet's summary")
    return found == kind or is_own_page or (not kind and found in _RESULTS)


def _telling_bytes(path: Path) -> bytes:
    """A file's start, unpacked, or the description of the recording that it holds."""
    with path.open("rb") as stream:
        head = stream.read(_HEAD_BYTES)
        if head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):  # another program may have sorted its keys
            return head + stream.read(_JSON_BYTES)
    with suppress(EOFError, KeyError, OSError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error):
        if head.startswith(b"\x93NUMPY"):
            sidecar = _telling_bytes(path.with_name(f"{path.name}.json"))
            return sidecar if b'"head_crc32": %d' % zlib.crc32(head) in sidecar else head
        if head.startswith(b"PK"):
            with zipfile.ZipFile(path) as archive:
                folder = "0/" * ("0/powersig.json" in archive.namelist())
                return archive.open(f"{folder}powersig.json").read(_HEAD_BYTES)
        if head.startswith(b"\x1f\x8b"):
            with gzip.open(path) as unpacked:
                head = unpacked.read(_HEAD_BYTES)
    return unquote_to_bytes(head) if head.startswith(b"# sample rate") else head
