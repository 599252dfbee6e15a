"""All that the stored files of earlier releases need. The rest of powersig knows only today's forms.

Each function takes JSON values as some release wrote them, and gives them as today's would. It changes neither its
argument nor a file, and leaves what is damaged for the caller's checks. tests/stored/ holds files of each release.
"""

import re
from typing import Any

# The words of release 0.1 for a cut: in WAV, in SideCapture and in all other formats.
_CUT_IN_RELEASE_1 = re.compile(r".* samples but the file holds |its record gives the shape |.* cut short")


def migrate_description(document: dict[str, Any]) -> dict[str, Any]:
    """Give notes to the description of a trace or a .psrec file. Release 0.1 told of a cut only in a warning."""
    warnings = document.get("warnings")
    if document.get("version") != 1 or "notes" in document or not isinstance(warnings, list):
        return document
    cuts = [each for each in warnings if isinstance(each, str) and _CUT_IN_RELEASE_1.match(each)]
    return document | {"notes": [{"kind": "cut-short", "detail": each} for each in cuts]}
