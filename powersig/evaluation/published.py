"""Figures that others have published, for comparison."""

PAPER = {
    "source": "Gargiulo and Kulp, arXiv 2609.00309",
    "corpus": "930 measured H200 traces of 17 model families and 25 non-AI workloads",
    "accuracy": 0.97,
    "macro_f1": 0.955,
}
