"""Tiny CLIPs whose weights come from their names, so that the authors' code could be given the same ones."""

import zlib

import numpy as np
import torch
from safetensors.torch import save_file

from plbench.models.backbone import describe_backbone
from plbench.recipes import build_recipe

CLASSES = ["cat", "hot_dog", "traffic light", "bus", "teddy bear", "dog", "boat", "pizza"]
GROUPS = {
    "animal": ["cat", "dog"],
    "food": ["hot_dog", "pizza"],
    "outdoor": ["traffic light"],
    "vehicle": ["bus", "boat"],
    "soft toy": ["teddy bear"],
}


def drawn(name, *shape, spread=1.0):
    return torch.from_numpy(spread * np.random.RandomState(zlib.crc32(name.encode())).randn(*shape)).float()


def drawn_weights(model):
    """A value for every weight and statistic of a CLIP, none of them 0 or 1."""
    state = model.state_dict()
    for name, value in state.items():
        if value.ndim > 1:
            state[name] = drawn(name, *value.shape, spread=value[0].numel() ** -0.5)
        elif value.ndim == 1:
            state[name] = drawn(name, len(value), spread=0.1) + name.endswith(("weight", "running_var"))
    return {**state, "logit_scale": torch.tensor(4.0)}


def weights_file(path, name):
    """Unlike the untrained CLIP's, so that a part that is not loaded from it shows."""
    model = describe_backbone(build_recipe("demo", changes={"backbone": name}), None).model(seed=0)
    save_file(drawn_weights(model), path)
    return path


def single_positives(images):
    return torch.eye(len(CLASSES))[drawn("labels", images, len(CLASSES)).argmax(dim=1)]
