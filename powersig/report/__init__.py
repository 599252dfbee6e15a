"""Plots, files and JSON from result objects."""
