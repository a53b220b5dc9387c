"""TagCLIP and AEVLP, and what they ask of the runner: pixels, and a teacher's crops. test_parity.py has whole runs."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from open_clip.transformer import QuickGELU, VisionTransformer
from PIL import Image

import plbench
from plbench.method.objective import Objective, Setup
from plbench.method.registry import METHODS
from plbench.methods import aevlp, tagclip
from plbench.models import clip_text
from plbench.training import cache
from plbench.training.pixels import load_crop
from tests.clips import CLASSES, drawn, single_positives, weights_file
from tests.deploy.test_exporting import assert_scores_as_recorded
from tests.helpers import PROBE, TINY, assert_same_scores, checkpoints, plan, scores, tiny_grid
from tests.methods import recent_inputs as given

AUTHORS = json.loads((Path(__file__).parents[1] / "golden" / "recent_baselines.json").read_text())
VIT = {"backbone": "clip-vit-tiny"}
TEACHER = {"aevlp.clip_model": "clip-vit-tiny", "aevlp.grid": 2}


@pytest.mark.parametrize("size", [96, 224])
def test_tagclips_scores_are_the_authors(size):
    visual = VisionTransformer(image_size=224, mlp_ratio=4, act_layer=QuickGELU, **given.VIT)
    visual.load_state_dict(given.vit_weights(visual))
    tagger = tagclip.Tagger(visual, given.class_embeddings(), torch.tensor(given.SCALE)).double()
    with torch.no_grad():
        found = tagger(given.patchwork(size), given.CLASSES, threshold=0.5, local_weight=0.5)
    np.testing.assert_allclose(found, AUTHORS[f"tagclip/{size}"], rtol=1e-8)


def test_no_background_of_tagclips_competes_with_a_class():
    assert len(tagclip.with_backgrounds(["cat", "train"])) == 2 + 25  # the authors' list for VOC
    names = tagclip.with_backgrounds(["keyboard", "stop_sign", "Clouds", "grass"])
    assert not {"keyboard", "sign", "cloud", "grass"} & set(names[4:]) and len(names) == 25


@pytest.mark.slow
def test_tagclip_scores_each_test_image_once_and_no_training_image(tmp_path, monkeypatch, empty_cache):
    seen, forward = [], tagclip.Tagger.forward
    monkeypatch.setattr(tagclip, "_scored", {})
    monkeypatch.setattr(cache, "_extract", None)
    monkeypatch.setattr(
        tagclip.Tagger, "forward", lambda self, images, *rest: seen.extend(images) or forward(self, images, *rest)
    )
    results = tiny_grid(tmp_path, "tagclip", "bdl,single-positive", VIT, recipe="probe", seeds=[0, 1])
    assert list(results["status"]) == ["done"] * 4 and len(seen) == TINY["shapes.test_images"]


def test_zero_shot_clip_caches_no_training_image_and_is_exported(tmp_path, command, monkeypatch, empty_cache):
    filled, extract = [], cache._extract
    monkeypatch.setattr(cache, "_extract", lambda view, *rest: filled.append(view) or extract(view, *rest))
    tiny_grid(tmp_path / "runs", "clip-zero-shot", overrides=VIT, recipe="probe")
    assert [len(view.images.images) for view in filled] == [TINY["shapes.test_images"]]
    assert command("export", tmp_path / "runs", "--out", tmp_path / "model", "--devices", "cpu")[0] == 0
    assert_scores_as_recorded(tmp_path, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["probe", "demo"])
def test_an_exported_tagclip_needs_no_weights_file(tmp_path, command, monkeypatch, empty_cache, recipe):
    file = weights_file(tmp_path / "clip.safetensors", "clip-vit-tiny")
    tiny_grid(tmp_path / "runs", "tagclip", overrides=VIT | {"image_size": 48}, weights=file, recipe=recipe)
    status, _, message = command("export", tmp_path / "runs", "--out", tmp_path / "model", "--devices", "cpu")
    assert status == 0, message
    file.unlink()
    monkeypatch.setattr(clip_text, "_encoders", {})
    monkeypatch.setattr(tagclip, "_scored", {})
    assert_scores_as_recorded(tmp_path, atol=1e-4)


@pytest.mark.slow
def test_a_head_on_pixels_trains_beside_cached_features_and_is_exported(tmp_path, command):
    class Colours(torch.nn.Module):
        def __init__(self, num_classes):
            super().__init__()
            self.linear = torch.nn.Linear(3, num_classes)

        def forward(self, images):
            assert images.shape[1:] == (3, 32, 32)
            return self.linear(images.amax(dim=(2, 3)))

    plbench.register_method("colours", head=Colours, pixels=True)(lambda logits, labels: (-logits * labels).sum())
    tiny_grid(tmp_path / "alone", "an", **PROBE)
    assert set(tiny_grid(tmp_path / "together", "colours,an", **PROBE)["status"]) == {"done"}
    assert_same_scores(tmp_path / "alone", tmp_path / "together")
    tiny_grid(tmp_path / "runs", "colours", **PROBE)
    status, _, message = command("export", tmp_path / "runs", "--out", tmp_path / "model", "--devices", "cpu")
    assert status == 0, message
    assert_scores_as_recorded(tmp_path, atol=1e-5)


def test_aevlps_pseudo_labels_are_the_authors():
    labels, probabilities = single_positives(12).double(), (given.teacher_cosines() / 0.01).softmax(dim=2)
    labels[5] = 0
    for values, authors in zip(given.TEACHERS, AUTHORS["pseudo labels"], strict=True):
        pseudo = aevlp.pseudo_labels(probabilities, labels, **values)
        assert pseudo.clamp(min=0).tolist() == authors
        assert set((pseudo == -1).sum(dim=1).tolist()) == {int(8 * values["negative_share"])}


def aevlp_loss(monkeypatch, features, **options):
    """With COCO's defaults, for 12 images and a teacher whose class embeddings are the first 8 axes."""
    monkeypatch.setattr(aevlp, "text_embeddings", lambda teacher, prompts: 100 * torch.eye(8, 32))
    method, (cell,) = METHODS.get("aevlp"), plan(["aevlp"], TINY | TEACHER)
    teaching = {"teacher": cell.prepared.teacher, "teacher_features": features}
    setup = Setup(np.zeros((12, 8), np.int8), class_names=CLASSES, num_epochs=8, **teaching)
    return Objective(method, method.resolve_options("coco", options), setup)


def test_aevlps_loss_with_negative_pseudo_labels_is_the_authors(monkeypatch):
    objective, authors = aevlp_loss(monkeypatch, lambda crop: torch.ones(12, 64)), AUTHORS["loss with negatives"]
    objective.loss.pseudo[7] = drawn("pseudo", 12, 8).round().clamp(-1, 1)
    logits, labels = drawn("logits", 12, 8, spread=3).double().requires_grad_(), single_positives(12)
    labels[5] = 0
    loss = objective(logits, labels, epoch=7, indices=torch.arange(12))
    loss.backward()
    assert loss.item() == pytest.approx(authors["loss"], rel=1e-9)
    np.testing.assert_allclose(logits.grad.sum(dim=1), authors["gradient"], rtol=1e-7)


def test_aevlp_draws_each_images_flips_anew_in_each_epoch(monkeypatch):
    def features(crop):  # the five plain crops show class 0, and their mirror images class 1
        return torch.eye(64)[32 + crop // 5].expand(12, -1)

    torch.manual_seed(0)
    pseudo = aevlp_loss(monkeypatch, features, threshold=0.7, negative_share=0).loss.pseudo
    assert pseudo.shape == (8, 12, 8) and not pseudo[..., 2:].any()
    assert 0.3 < pseudo[..., 0].float().mean() < 0.7 and 0.3 < pseudo[..., 1].float().mean() < 0.7
    assert len(pseudo.unique(dim=0)) == 8


def test_a_crop_is_what_pillow_cuts_from_the_file(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 60, 80, 3), np.uint8)
    paths = [tmp_path / f"{number}.png" for number in range(3)]
    for path, image in zip(paths, pixels, strict=True):
        Image.fromarray(image).save(path)
    split = plbench.Split(paths[:2], np.array([[1, -1], [-1, 1]]))
    dataset = plbench.Dataset(["cat", "dog"], split, plbench.Split(paths[2:], np.array([[1, -1]])))
    plbench.register_dataset("noise")(lambda: dataset)
    images = plan(["an"], {}, ["full"], datasets="noise")[0].data.train_images
    tile = np.asarray(Image.open(paths[1]).crop((20, 30, 40, 45)).resize((32, 32), Image.Resampling.BILINEAR))
    for crop, expected in (((0.25, 0.5, 0.5, 0.75), tile), ((0.5, 0.5, 0.25, 0.75), tile[:, ::-1])):
        np.testing.assert_allclose(load_crop(images, 1, 32, crop).permute(1, 2, 0).int(), expected, atol=1)


@pytest.mark.slow
def test_aevlps_teacher_sees_each_crop_once_and_is_not_exported(tmp_path, command, monkeypatch, empty_cache):
    file = weights_file(tmp_path / "clip.safetensors", "clip-vit-tiny")
    values, filled, extract = TEACHER | {"aevlp.clip_weights": str(file), "epochs": 2}, [], cache._extract
    monkeypatch.setattr(cache, "_extract", lambda view, *rest: filled.append(view) or extract(view, *rest))
    tiny_grid(tmp_path / "seeds", "aevlp", overrides=values, seeds=[0, 1], keep_checkpoints=True)
    tiny_grid(tmp_path / "runs", "aevlp", overrides=values)
    assert len(filled) == len({view.file(False).read().tobytes() for view in filled}) == 10
    assert len(scores(tmp_path / "seeds")) == 2
    assert all(state["method"]["loss.pseudo"].any() for state in checkpoints(tmp_path / "seeds").values())
    status, _, message = command("export", tmp_path / "runs", "--out", tmp_path / "model", "--devices", "cpu")
    assert status == 0, message
    file.unlink()
    assert_scores_as_recorded(tmp_path, atol=1e-4)
