"""Tell from a GPU's power draw whether it is training, serving or doing other work."""

__version__ = "0.1.0"
