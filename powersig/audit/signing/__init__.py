"""Sign a verdict together with all that it rests on, and check that again. See docs/stored-files.md."""
