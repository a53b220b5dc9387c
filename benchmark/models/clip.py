"""Facts about CLIP backbones that need no import of open_clip, which is slow to import.

`is_clip(name)` says whether a backbone is a CLIP or SigLIP model, and `is_resnet(name)` and `is_siglip(name)` tell its
kind. `is_installed()` says whether open_clip is installed, and `INSTALL` tells a user how to install it.
"""

import importlib.util

from . import dinov2

TINY = ("clip-rn-tiny", "clip-vit-tiny")
"""Built in and untrained, for checks that download nothing."""
WEIGHT_FILES = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
SIGLIP_TOKENISER = "timm/ViT-B-16-SigLIP"
"""The repository of the tokeniser that all English SigLIP models share."""
INSTALL = "CLIP needs open_clip: pip install open_clip_torch"


def is_clip(name: str) -> bool:
    """For `clip-ARCHITECTURE.TAG` and for a repository of the hub, in lower case."""
    return name.startswith("clip-") or ("/" in name and name not in dinov2.NAMES)


def is_resnet(name: str) -> bool:
    """For the name in a backbone's description."""
    return name.startswith("clip-rn")


def is_siglip(name: str) -> bool:
    """For the name in a backbone's description."""
    return is_clip(name) and "siglip" in name


def is_installed() -> bool:
    return importlib.util.find_spec("open_clip") is not None
