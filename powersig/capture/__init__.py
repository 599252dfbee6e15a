"""From an instrument to a trace. docs/recording.md describes the sources."""

from powersig.capture.registry import connect, is_live, open_source
from powersig.formats.psrec import follow_recording, is_recording

__all__ = ["connect", "follow_recording", "is_live", "is_recording", "open_source"]
