"""From a window to named numbers. `extract` is the way in, and `registry` lists the sets."""
