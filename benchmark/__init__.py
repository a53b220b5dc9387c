"""A benchmark suite for multi-label image classification with missing labels.

The public interface is the names in `__init__.pyi` and `toolkit.pyi`; everything else is private. Each is imported at
its first use, so that help and leaderboards never wait for torch.
"""

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
