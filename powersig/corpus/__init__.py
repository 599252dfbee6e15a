"""Collections of labelled recordings: loading them, fetching the public one, and generating new ones.

Load: `sources` opens each input, `records` takes one recording to its windows, `extraction` many through the `cache`,
and `dataset` makes arrays of them. `rates` does so at several sample rates, and `transformer` for scikit-learn.
Fetch: `fetch`. `conversion` makes a compact copy of any one recording.
Generate: `simulated` from the simulator, and `campaign` and `profile` from a real GPU.
"""
