"""Simulate what a sensor would record of a GPU at work. `planning` is the way in.

Work becomes kernels (`jobs`, from a catalog's shape or by `tracing`), perhaps under a disguise (`evasions`), or comes
from a profile (`timelines`). `hardware` turns kernels into samples, and `world` draws all of that at random.
"""
