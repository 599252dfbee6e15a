"""The same audit on samples as they come, with its chained log. See docs/monitor.md."""
