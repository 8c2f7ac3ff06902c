"""Train PyTorch models when the class that matters is rare.

Names load on first use, so importing the package costs nothing. ``__init__.pyi`` lists them.
"""

import lazy_loader

__version__ = "0.2.0.dev0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
