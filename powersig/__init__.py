"""Tell from a GPU's power draw whether it is training, serving or doing other work.

__init__.pyi lists the public API (docs/python.md). Each name is imported on first use, so `import powersig` is instant.
"""

import lazy_loader

__version__ = "0.3.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
