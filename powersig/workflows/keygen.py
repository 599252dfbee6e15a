"""`keygen`: make the key pair that signs reports and logs."""

import os
from dataclasses import dataclass
from pathlib import Path

from powersig.audit.signing.keys import write_key_pair


@dataclass(frozen=True)
class KeyPair:
    """The two files, and the SHA-256 of the public key by which reports name it."""

    private_key: str
    public_key: str
    key_id: str


def keygen(out: str | os.PathLike[str]) -> KeyPair:
    """Write an Ed25519 private key to `out`, with mode 0600, and its public key to `out`.pub. Neither may exist."""
    private, public = os.fspath(out), f"{os.fspath(out)}.pub"
    return KeyPair(private, public, write_key_pair(Path(private), Path(public)))
