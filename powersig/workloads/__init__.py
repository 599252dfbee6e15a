"""Real work in PyTorch, to be recorded. It needs the torch extra. See docs/workloads.md."""
