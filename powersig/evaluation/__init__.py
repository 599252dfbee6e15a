"""Score recipes, models and the simulator. The unit of statistics is the family, never the window."""
