"""A user's script with every public name: python script.py MODEL_FOLDER"""

import json
import sys

import numpy as np
import torch
import torch.nn.functional as F

import plbench

WEIGHT = 0.25


def cross_entropy(logits, labels):
    return F.binary_cross_entropy_with_logits(logits, (labels == 1).float(), reduction="none")


@plbench.register_method("scripted")
def scripted(logits, labels, *, scale: float = 1.0):
    loss = cross_entropy(logits, labels)
    return scale * torch.where(labels == 0, WEIGHT * loss, loss).sum()


@plbench.register_method("picky")
class Picky(torch.nn.Module):
    def __init__(self):
        raise plbench.Decline("it needs more classes")

    def forward(self, logits, labels):
        return logits.sum()


@plbench.register_dataset("channels", default_settings=["given"])
def channels(images: int = 24):
    def split(start):
        present = (np.arange(start, start + images)[:, None] >> np.arange(3)) % 2
        pixels = 40 + 150 * present[:, None, None] + np.arange(images)[:, None, None, None] + np.zeros((8, 8, 1), int)
        return plbench.Split(pixels.astype(np.uint8), 2 * present - 1)

    return plbench.Dataset(["red", "green", "blue"], split(0), split(3), class_groups={"warm": ["red"]})


@plbench.register_setting("every-third")
def every_third(labels):
    labels[::3] = 0
    return labels


values = {"epochs": 2, "batch_size": 8}
ran = plbench.run_grid(
    ["scripted", "picky", "an"],
    "every-third",
    datasets="channels",
    recipe="demo",
    overrides=values,
    devices="cpu",
    out="script-runs",
)
try:
    plbench.run_grid("no-such-method")
except plbench.InputError as error:
    refused = "no-such-method" in str(error)
model = plbench.load_model(sys.argv[1], device="cpu")
tagged = model.predict(np.full((32, 32, 3), 100, np.uint8))
summary = {
    "statuses": dict(zip(ran["method"], ran["status"])),
    "read": sorted(plbench.load_results("script-runs", select="oracle", weights="ema", threshold=0.4)["method"].unique()),
    "refused": refused,
    "columns": list(tagged.columns),
    "thresholds": model.thresholds,
    "scores": tagged[model.classes].to_numpy().tolist()[0],
}
print(json.dumps(summary))
