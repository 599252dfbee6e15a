"""Score evasions against detectors that have not seen them, and search for new ones. See docs/redteam.md."""
