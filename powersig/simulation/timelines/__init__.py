"""Real kernel timelines: read them from a profiler's file, and replay them as a schedule."""
