"""From windows to findings: how far each lies from the enrolled work, and when that adds up. See docs/decision.md."""
