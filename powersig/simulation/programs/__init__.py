"""Real PyTorch programs, traced on the meta device: no GPU, no weights and no arithmetic."""
