"""Run real work in PyTorch, honest or in disguise, to be recorded. It needs the torch extra. See docs/workloads.md."""
