"""From a window to named numbers."""
