"""plbench's side of the whole runs that the authors' programs made too: small networks on `shapes`, in float64."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch

import plbench
from plbench.datasets.shapes import shapes
from plbench.models import backbone, clip_text
from plbench.results.reading import read_results
from plbench.results.score_files import read_scores, scores_name
from plbench.results.selection import RULES
from plbench.training import streams
from plbench.training.cohort import Cohort
from tests.clips import weights_file

TEST_IMAGES = 160
"""A multiple of the batch, since the program of Cole et al. leaves a last, smaller one unscored."""
SMALL = {"backbone": "small-cnn", "image_size": 32, "augmentation": "none", "precision": "float32"}


class Run(NamedTuple):
    recipe: str
    methods: list[str]
    setting: str
    images: int
    values: dict
    """All that departs from the recipe and from the methods' defaults. The authors' program was given the same."""
    rule: str = "last"


_CSL = {"batch_size": 16, "epochs": 20, "lr": 0.01, "evaluate_every": 20}
_CSL |= {"selective.top_k": 2, "selective.prior_threshold": 0.2}
_SR = {"backbone": "narrow-resnet", "image_size": 96, "batch_size": 8, "epochs": 25, "evaluate_every": 25}
_COLE_METHODS = ["an-ls", "wan", "epr", "role"]
_LARGE_LOSS = ["ll-r", "ll-ct", "ll-cp", "boostlu"]
_AEVLP = {"lr": 0.01, "epochs": 8, "aevlp.clip_model": "clip-vit-tiny", "aevlp.flips": False, "aevlp.threshold": 0.3}
_AEVLP |= {"gpr.count_weight": 0.05, "aevlp.count_weight": 0.05, "aevlp.w_end": 10, "aevlp.b_end": -8}
_POSITIVE_COOP = {"backbone": "clip-rn-tiny", "image_size": 64, "freeze": "all", "optimizer": "sgd", "lr": 0.0005}
_POSITIVE_COOP |= {"validation": 0, "epochs": 12, "schedule": "step", "lr_drop_epochs": [8], "evaluate_every": 12}
RUNS = {
    "csl": Run("bdl-paper", ["ai", "pasl", "selective"], "bdl", 200, SMALL | _CSL),
    "sr": Run("sr-st-paper", ["sr", "sr-st"], "hcp", 76, SMALL | _SR),
    "cole-linear": Run("cole-linear", _COLE_METHODS, "cole", 400, {}, "clean-validation"),
    "cole-finetune": Run("cole-finetune", _COLE_METHODS, "cole", 400, SMALL | {"lr": 0.003}, "clean-validation"),
    "large-loss": Run("large-loss-paper", _LARGE_LOSS, "cole", 410, SMALL | {"lr": 0.01}, "clean-validation"),
    "aevlp": Run("large-loss-paper", ["gpr", "aevlp"], "cole", 410, SMALL | _AEVLP, "clean-validation"),
    "positivecoop": Run("cole-finetune", ["positivecoop"], "hcp", 160, SMALL | _POSITIVE_COOP),
}
# The AN of Cole et al. has a floor in its logarithms, which `an-ls` keeps and `an` does not.
RUNS |= {
    f"{name}-an": run._replace(methods=["an-ls"], values=run.values | {"an-ls.smoothing": 0})
    for name, run in RUNS.items()
    if name.startswith("cole")
}


def narrow_resnet(name=None, image_size=None):
    """The shape of ResNet-50, which the recipe's frozen stages and learning rates refer to."""
    from timm.models.resnet import Bottleneck, ResNet

    model = ResNet(Bottleneck, (1, 1, 1, 1), num_classes=0, channels=(4, 8, 8, 16), zero_init_last=False)
    model.pretrained_cfg = {"mean": (0.5, 0.5, 0.5), "std": (0.25, 0.25, 0.25)}
    return model


def fixed_strong_view(images, seeds, mask_probability, normalise):
    return normalise(images.flip(3) // 2 + 32)


def shape_features(*, train_images: int, test_images: int):
    """The mean colours of squares of 4 pixels."""
    scenes = shapes(train_images=train_images, test_images=test_images)
    train, test = (
        plbench.Split(part.images.reshape(-1, 8, 4, 8, 4, 3).mean(axis=(2, 4)).reshape(len(part), -1) / 64, part.labels)
        for part in (scenes.train, scenes.test)
    )
    return plbench.Dataset(scenes.classes, train, test)


def train(run, out):
    """For each method: the loss of every step, and the test logits and metrics of the epoch that the rule picks."""
    losses, end_epoch, dataset = {}, Cohort.end_epoch, "shapes"

    def note_losses(cohort):
        for learner in cohort.learners:
            losses.setdefault(learner.spec.method.name, []).extend(learner.losses.tolist())
        end_epoch(cohort)

    if run.recipe == "cole-linear":
        dataset = "shape-features"
        plbench.register_dataset(dataset, family="shapes")(shape_features)
    sizes = {f"{dataset}.train_images": run.images, f"{dataset}.test_images": TEST_IMAGES}
    arguments = {"datasets": dataset, "recipe": run.recipe, "overrides": run.values | sizes}
    if "backbone" in run.values:
        arguments["weights"] = "none"
    if run.values.get("backbone") == "clip-rn-tiny":  # untrained, it gives all images nearly the same features
        arguments["weights"] = weights_file(Path(out).with_name("clip.safetensors"), "clip-rn-tiny")
    if run.setting == "hcp":
        arguments["proportions"] = 0.5
    torch.set_default_dtype(torch.float64)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Cohort, "end_epoch", note_losses)
            patch.setattr(streams, "strong_view", fixed_strong_view)
            patch.setattr(backbone, "_create_with_timm", narrow_resnet)
            patch.setattr(clip_text, "_encoders", {})  # or other tests would get them in float64
            plbench.run_grid(run.methods, run.setting, out=out, devices="cpu", **arguments)
    finally:
        torch.set_default_dtype(torch.float32)
    results = {}
    for record in read_results([out]):
        assert record.status == "done", record.reason
        own = results[record.method.name] = {"losses": np.array(losses[record.method.name])}
        for weights in {evaluation.weights for evaluation in record.evaluations}:
            evaluation = RULES[run.rule].epoch(record.evaluations, weights)
            (own[f"{weights} logits"],) = read_scores(record, scores_name("test", evaluation))
            own |= {f"{weights} {name}": value for name, value in evaluation.test.items()}
            own["epoch"] = evaluation.epoch
    return results
