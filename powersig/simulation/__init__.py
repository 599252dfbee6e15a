"""From a workload to a trace, in three stages: kernel schedule, supply current, sensor. See docs/simulator.md."""
