"""Ways to disguise training. To add one, add it to `builtin`.

An evasion has two executors: `harness` simulates it, and `powersig.workloads` runs it in PyTorch.
"""
