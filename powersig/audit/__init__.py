"""Verdicts on declarations, continuous monitoring, and signatures over the evidence."""
