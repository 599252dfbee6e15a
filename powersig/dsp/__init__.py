"""Decimation, envelope, windows and signal health. NumPy only: importing SciPy costs more than a recording does."""
