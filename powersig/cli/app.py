"""The whole command line as one object, for tools that walk or embed it."""

from powersig.cli.commands import make_app

app = make_app()
