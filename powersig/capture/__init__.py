"""From an instrument to traces. docs/recording.md describes the sources."""

from powersig.capture.source import connect, is_live, open_devices, open_source

__all__ = ["connect", "is_live", "open_devices", "open_source"]
