"""Pretrained CLIP and SigLIP on real photos. They download 1.8 GB once, and skip where that fails."""

import tarfile

import numpy as np
import open_clip
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file

import plbench
from plbench.methods.clip_zero_shot import ZeroShotHead
from plbench.models import clip_text
from plbench.models.backbone import describe_backbone
from plbench.models.clip_model import NoRandomWeights
from plbench.recipes import build_recipe
from tests.helpers import SHARED, checkpoints
from tests.layouts import load_checked
from tests.models.test_clip_backbone import maps_of

pytestmark = pytest.mark.slow
VIT, SIGLIP = "clip-vit-b-32.openai", "timm/ViT-B-16-SigLIP"
CLASSES = ["aeroplane", "bird", "car", "cat", "chair", "person"]
SIGLIP_TOKENS = {
    "A photo of a Hot_Dog.": [262, 266, 1304, 267, 262, 266, 1328, 1571],
    "k07 猫": [262, 427, 5247, 262, 2],
}
"""From open_clip's tokeniser, which needs transformers."""


def pretrained(name):
    try:
        return describe_backbone(build_recipe("probe", changes={"backbone": name}), None)
    except plbench.InputError as error:
        if "could not be downloaded" not in str(error):
            raise
        pytest.skip(f"needs a network, for the weights of {name}")


@pytest.fixture(scope="module")
def voc(tmp_path_factory):
    if not SHARED.is_dir():
        pytest.skip("needs the real data in ../shared, or in $PLBENCH_SHARED")
    folder = tmp_path_factory.mktemp("voc")
    with tarfile.open(SHARED / "data/voc-subset.tar") as tar:
        tar.extractall(folder, [member for member in tar if "VOC2012" in member.name], filter="data")
    return load_checked("voc2012", folder)[0]


@pytest.fixture(autouse=True)
def free_the_text_encoders():
    yield
    clip_text._encoders.clear()


def few_photos(voc, classes):
    """Registers 120 of VOC's training photos that show these classes, half as a test set. Returns the training half."""
    labels = voc.train.labels[:, [voc.classes.index(name) for name in classes]]
    rows = np.random.default_rng(0).permutation(np.flatnonzero((labels == 1).any(axis=1)))[:120]
    train, test = (plbench.Split([voc.train.images[row] for row in half], labels[half]) for half in np.split(rows, 2))
    plbench.register_dataset("few-photos")(lambda root: plbench.Dataset(classes, train, test))
    return train


def mean_aps(out, methods, setting, values, **arguments):
    pretrained(VIT)
    arguments |= {"datasets": "few-photos", "data_root": out, "recipe": "probe", "backbone": VIT}
    values = {"cached_strong_views": 1, "batch_size": 20, **values}
    results = plbench.run_grid(methods, setting, overrides=values, out=out, devices="cpu", **arguments)
    assert set(results["status"]) == {"done"}
    return results.set_index("method")["mAP"]


def reference_model(backbone, architecture):
    with NoRandomWeights():
        model = open_clip.create_model(architecture)
    model.load_state_dict(load_file(backbone.weights_file), strict=False)
    return model.eval().requires_grad_(False)


def pixels(voc, mean, std):
    """Three photos, squashed and normalised by open_clip."""
    transform = open_clip.image_transform(224, is_train=False, mean=mean, std=std, resize_mode="squash")
    return torch.stack([transform(Image.open(image)) for image in voc.train.images[:3]])


@pytest.mark.parametrize(("name", "architecture"), [("clip-rn50.openai", "RN50"), (VIT, "ViT-B-32")])
def test_zero_shot_gives_the_probabilities_of_open_clips_classifier(voc, name, architecture):
    backbone = pretrained(name)
    model = reference_model(backbone, f"{architecture}-quickgelu")
    images = pixels(voc, open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)
    classifier = open_clip.build_zero_shot_classifier(model, open_clip.tokenize, CLASSES, ["a photo of a {}."])
    expected = (100 * model.encode_image(images, normalize=True) @ classifier).softmax(dim=1)
    logits = ZeroShotHead(CLASSES, backbone)(maps_of(backbone, images).mean((2, 3)))
    torch.testing.assert_close(logits.sigmoid(), expected, rtol=0, atol=1e-4)


def test_siglips_embeddings_are_open_clips(voc):
    backbone = pretrained(SIGLIP)
    assert backbone.mean == backbone.std == [0.5] * 3 and backbone.map_shape == [1536, 14, 14]
    model, images = reference_model(backbone, "ViT-B-16-SigLIP"), pixels(voc, (0.5,) * 3, (0.5,) * 3)
    embeddings = maps_of(backbone, images).mean((2, 3))[:, 768:]
    torch.testing.assert_close(F.normalize(embeddings), model.encode_image(images, normalize=True), rtol=0, atol=1e-5)
    tokens = torch.tensor([row + [1] * (64 - len(row)) for row in SIGLIP_TOKENS.values()])
    texts = clip_text.text_embeddings(backbone, list(SIGLIP_TOKENS))
    torch.testing.assert_close(F.normalize(texts), model.encode_text(tokens, normalize=True), rtol=0, atol=1e-5)


def test_text_prior_beats_zero_shot(voc, tmp_path):
    few_photos(voc, voc.classes)
    scores = mean_aps(tmp_path, "clip-zero-shot,text-prior", "partial", {}, proportions=[0.5])
    assert scores["text-prior"] > scores["clip-zero-shot"] + 1 > 75


def start_and_end(voc, out, method, values):
    """With six classes, since a step encodes a prompt for each."""
    few_photos(voc, CLASSES)
    untrained, trained = {"epochs": 1, "batch_size": 60, "lr": 1e-12}, {"epochs": 12}
    return (mean_aps(out, method, "single-positive", values | each)[method] for each in (untrained, trained))


@pytest.mark.parametrize(("method", "values"), [("dualcoop", {"dualcoop.context_length": 4}), ("hspnet", {})])
def test_random_prompts_end_above_their_start(voc, tmp_path, method, values):
    start, end = start_and_end(voc, tmp_path, method, values)
    assert end > start + 2


def test_scpnet_keeps_what_the_names_say(voc, tmp_path):
    """It starts from a zero-shot prompt, which 60 photos are too few to improve."""
    start, end = start_and_end(voc, tmp_path, "scpnet", {})
    assert end > start - 3 > 80


def test_most_of_vlpls_pseudo_labels_are_true(voc, tmp_path):
    is_present = few_photos(voc, CLASSES).labels == 1
    scores = mean_aps(tmp_path, "vlpl", "single-positive", {"vlpl.clip_model": VIT}, keep_checkpoints=True)
    (checkpoint,) = checkpoints(tmp_path).values()
    likely = checkpoint["method"]["loss.likely"].numpy()
    assert likely.sum() >= 50 and is_present[likely].mean() > 0.8 and scores["vlpl"] > 70


def test_most_of_aevlps_pseudo_labels_are_true(voc, tmp_path):
    is_present = few_photos(voc, CLASSES).labels == 1
    values = {"aevlp.clip_model": VIT, "aevlp.grid": 2, "aevlp.flips": False, "aevlp.expected_positives": 1.3}
    scores = mean_aps(tmp_path, "aevlp", "single-positive", values, keep_checkpoints=True)
    (checkpoint,) = checkpoints(tmp_path).values()
    likely = checkpoint["method"]["loss.pseudo"][0].numpy() == 1
    assert likely.sum() >= 50 and is_present[likely].mean() > 0.7 and scores["aevlp"] > 70
