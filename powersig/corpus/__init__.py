"""Collections of labelled recordings: loading them, fetching the public one, and generating new ones.

Load: `sources` opens each input, with `tables` for manifests and feature tables. `records` takes one recording to its
windows, `extraction` many through the `cache`, and `dataset` makes arrays of them. `rates` does so at several sample
rates, and `study` at the paper's. `conversion` copies one recording.
Fetch: `fetch`.
Generate: `simulated` from the simulator, and `campaign` and `profile` from a real GPU.
"""
