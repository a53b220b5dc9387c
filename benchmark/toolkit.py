"""The less common public names: helpers that the built-in methods and datasets use, and that a plugin may use too."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__package__, __file__)
