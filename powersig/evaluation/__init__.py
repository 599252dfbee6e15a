"""Protocols, metrics and intervals. The unit of statistics is the family, never the window."""
