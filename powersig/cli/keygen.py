"""`powersig keygen`."""

from typing import Annotated

from typer import Option

import powersig
from powersig.cli import options as opt
from powersig.cli.output import print_json, say


def keygen(
    out: Annotated[str, Option(metavar="KEY", help="Where to write the private key. The public one gets .pub added.")],
    as_json: opt.Json = False,
    quiet: opt.Quiet = False,
) -> None:
    """Make a key pair for signing reports and logs. An existing file is never overwritten.

    Example: powersig keygen --out auditor.key
    """
    pair = powersig.keygen(out)
    if as_json:
        print_json(pair)
    else:
        say(f"Wrote {pair.private_key}, to keep secret, and {pair.public_key}, for those who check. Its id:")
        say(pair.key_id)
