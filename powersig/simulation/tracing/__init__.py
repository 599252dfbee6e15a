"""Trace real PyTorch models on the meta device: no GPU, no weights and no arithmetic. It needs the torch extra."""
