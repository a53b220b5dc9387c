"""Inputs that the programs of TagCLIP and AEVLP were given too. Their outputs are in golden/recent_baselines.json."""

import torch.nn.functional as F

from tests.clips import drawn, drawn_weights

CLASSES, BACKGROUNDS, SCALE = 6, 2, 30.0
VIT = {"patch_size": 16, "width": 16, "layers": 12, "heads": 2, "output_dim": 16}
TEACHERS = [
    {"tile_threshold": 0.3, "threshold": 0.3, "top_k": 3, "negative_share": 0.3},
    {"tile_threshold": 0.0, "threshold": 0.5, "top_k": 1, "negative_share": 0.0},
    {"tile_threshold": 0.9, "threshold": 0.005, "top_k": 6, "negative_share": 0.5},
]


def vit_weights(model):
    weights = drawn_weights(model)
    del weights["logit_scale"]
    # Blocks that add little leave each patch with what it shows, as a trained ViT's do.
    return {name: value * (0.2 if "out_proj" in name or "c_proj" in name else 1) for name, value in weights.items()}


def patchwork(size):
    """Twelve images [3, size, size] of a few patterned areas each, so that classes have regions."""
    areas = F.interpolate(drawn("areas", 12, 5, 4, 4), size // 16, mode="bilinear").argmax(dim=1)
    patches = drawn("patterns", 5, 3, 1, 1)[areas] + drawn("noise", *areas.shape, 3, 16, 16, spread=0.02)
    return patches.permute(0, 3, 1, 4, 2, 5).reshape(12, 3, size, size).double()


def class_embeddings():
    return drawn("classes", CLASSES + BACKGROUNDS, VIT["output_dim"]).double()


def teacher_cosines():
    """For 12 images and their four tiles."""
    return drawn("cosines", 5, 12, 8, spread=0.03).double()
