"""`text-prior`, on made-up embeddings whose truth is known, and in whole runs on a tiny CLIP."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.special import expit, log_softmax
from sklearn.metrics import average_precision_score, f1_score

import plbench
from plbench.base.annotation import find_annotation
from plbench.methods import text_prior
from plbench.models import clip_text
from plbench.results.metrics import logit
from plbench.results.reading import read_results
from scripts.studies.label_kinds import KINDS, collected, hide
from tests.deploy.test_calibration import calibrator_of
from tests.helpers import tiny_grid

CLASSES, WIDTH = 6, 48
TINY_CLIP = {"recipe": "probe", "backbone": "clip-vit-tiny"}


def world(images, seed=0):
    """Text embeddings, and maps in which each present class lights up two regions and, faintly, the whole image."""
    texts = np.linalg.qr(np.random.default_rng(0).normal(size=(WIDTH, WIDTH)))[0][: CLASSES + 4]
    rng = np.random.default_rng(seed)
    truth = rng.random((images, CLASSES)) < 0.25
    regions = rng.normal(size=(images, 2 * CLASSES, WIDTH)) + 1.5 * (
        np.repeat(truth[..., None] * texts[:CLASSES], 2, 1)
    )
    whole = rng.normal(size=(images, WIDTH)) + truth @ texts[:CLASSES]
    # As in CLIP, most of every embedding is common to all, so cosines differ little.
    common = 40 * np.linalg.svd(texts)[2][-1]
    maps = np.concatenate([regions + common, np.broadcast_to(whole[:, None] + common, regions.shape)], axis=2)
    return texts, torch.tensor(maps).float().transpose(1, 2).unflatten(2, (3, 4)), truth


def head_with(texts, penalty=0.15):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_prior, "text_embeddings", lambda *_: torch.tensor(texts).float())
        frozen = SimpleNamespace(trained_parameters=0)
        return text_prior.TextPriorHead(2 * WIDTH, CLASSES, frozen, {"prompts": []}, penalty)


def solved(texts, maps, labels):
    head, labels = head_with(texts), torch.tensor(labels).float()
    with torch.no_grad():
        head.solve(head.summarise(maps), labels)
        text_prior.SolvedTextPrior(find_annotation(labels.numpy())).solve(head, head.summarise(maps), labels)
    return head


def logits_of(head, maps):
    return head(head.summarise(maps)).detach().numpy()


def thinned(truth, share):
    return np.where(truth, 1, -1) * (np.random.default_rng(1).random(truth.shape) < share)


def test_the_zero_shot_scores_follow_their_definition():
    texts, maps, _ = world(5)
    by_region = maps.flatten(2).transpose(1, 2).numpy()
    regions, whole = (part / np.linalg.norm(part, axis=-1, keepdims=True) for part in np.split(by_region, 2, axis=2))
    of_image = log_softmax(100 * whole[:, 0] @ texts.T, axis=1)
    of_regions = np.sort(log_softmax(50 * regions @ texts.T, axis=2), axis=1)[:, -2:].mean(axis=1)
    expected = np.stack([np.exp(of_image), of_image, of_regions], axis=2)[:, :CLASSES].reshape(5, -1)
    np.testing.assert_allclose(head_with(texts).summarise(maps)[:, 2 * WIDTH :], expected, atol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_its_scores_add_up_to_the_true_tags_however_the_labels_went_missing(kind):
    (texts, maps, truth), (_, new_maps, new_truth) = world(600), world(600, seed=9)
    truth = np.where(truth, 1, -1)
    labels, rows = hide(kind, truth, np.random.default_rng(1)), collected(kind, truth)
    new_rows = collected(kind, np.where(new_truth, 1, -1))
    probabilities = expit(logits_of(solved(texts, maps[rows], labels[rows]), new_maps[new_rows]))
    assert probabilities.sum() == pytest.approx(new_truth.sum(), rel=0.2)


@pytest.mark.parametrize("images", [20, 300])
@pytest.mark.parametrize("positives_only", [False, True])
def test_labels_never_make_it_worse_than_the_names_of_the_whole_image(images, positives_only):
    (texts, maps, truth), (_, new_maps, new_truth) = world(images), world(500, seed=9)
    labels = thinned(truth, 0.4).clip(0 if positives_only else -1)
    zero_shot = head_with(texts).summarise(new_maps)[:, 2 * WIDTH + 1 :: 3]
    logits = logits_of(solved(texts, maps, labels), new_maps)
    assert average_precision_score(new_truth, logits) > average_precision_score(new_truth, zero_shot)


def test_names_that_mean_nothing_are_dropped():
    (texts, maps, truth), (_, new_maps, new_truth) = world(300), world(500, seed=9)
    codes, labels = np.linalg.svd(texts)[2][-1 - len(texts) : -1], thinned(truth, 0.4)
    with_codes, without = (solved(names, maps, labels) for names in (codes, 0 * codes))
    assert solved(texts, maps, labels).score_factor.min() > 0 and with_codes.score_factor.max() == 0
    scores = [average_precision_score(new_truth, logits_of(head, new_maps)) for head in (with_codes, without)]
    assert scores[0] == pytest.approx(scores[1], abs=0.005)


def test_a_class_with_no_label_is_tagged_as_well_as_the_others_once_calibrated():
    (texts, maps, truth), (_, new_maps, new_truth) = world(300), world(600, seed=9)
    labels = thinned(truth, 0.5) * (np.arange(CLASSES) > 0)
    head = solved(texts, maps[:150], labels[:150])
    held_out = logits_of(head, maps[150:])
    calibration = calibrator_of(labels[150:], on_one_scale=True).fit(held_out, labels[150:])
    tags = calibration.log_odds(logits_of(head, new_maps)) >= logit(0.4)
    unlabelled, *others = f1_score(new_truth, tags, average=None)
    assert unlabelled > np.mean(others) - 0.1 > 0.3


def test_the_scores_of_an_image_are_computed_once_for_a_whole_cohort(tmp_path, monkeypatch):
    images, summarise = [], text_prior.TextPriorHead.summarise

    def counted(head, maps):
        images.append(0 if maps.is_meta else len(maps))
        return summarise(head, maps)

    monkeypatch.setattr(text_prior.TextPriorHead, "summarise", counted)
    results = tiny_grid(tmp_path, "text-prior,text-prior+an,text-prior+apl,text-prior+em", **TINY_CLIP)
    assert set(results["status"]) == {"done"} and sum(images) == 43 + 21
    assert results["mAP"].nunique() == 4


@pytest.fixture
def table(tmp_path):
    """Red and green squares. Nobody has looked for `k07`."""
    rng, lines = np.random.default_rng(0), ["image,red,green,k07"]
    for number in range(60):
        red, green = rng.random(2) < 0.5
        pixels = rng.integers(0, 60, (32, 32, 3)) + 180 * np.array([red, green, 0])
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"{number}.png")
        lines.append(f"{number}.png,{int(red)},{int(green)},")
    (tmp_path / "labels.csv").write_text("\n".join(lines))
    return tmp_path / "labels.csv"


@pytest.mark.slow
def test_a_users_photos_get_clip_unless_a_backbone_is_named(table, command):
    arguments = ["run", "--datasets", table, "--dry-run", "--out", table.parent / "runs"]
    plan = command(*arguments)[1]
    assert "clip-vit-b-32.openai" in plan and "text-prior" in plan
    plan = command(*arguments, "--backbone", "small-cnn")[1]
    assert "text-prior" not in plan and "logistic" in plan


def test_the_exported_model_needs_no_text_encoder_and_names_its_unlabelled_class(table, command, monkeypatch):
    runs, model = table.parent / "runs", table.parent / "model"
    options = ["--backbone", "clip-vit-tiny", "--set", "image_size=32", "--devices", "cpu", "--out", runs]
    monkeypatch.chdir(table.parent)
    (table.parent / "words.csv").write_text("class,description\nk07,blue square\n")
    assert command("run", "--datasets", table, *options, "--set", "text-prior.descriptions=words.csv")[0] == 0
    monkeypatch.chdir(runs)  # from here the descriptions have another path
    assert command("export", runs, "--out", model, "--devices", "cpu")[0] == 0
    assert "tagged from their names alone: k07" in (model / "README.md").read_text()
    assert json.loads((model / "model.json").read_text())["architecture"]["calibrated"]
    monkeypatch.setattr(clip_text, "TextEncoder", None)
    monkeypatch.setattr(clip_text, "_encoders", {})
    monkeypatch.setenv("PLBENCH_CACHE", str(table.parent / "empty"))
    scores = plbench.load_model(model).predict([table.parent / f"{number}.png" for number in range(60)])
    truth = [line.split(",")[1] == "1" for line in table.read_text().splitlines()[1:]]
    assert average_precision_score(truth, scores["red"]) > 0.95


@pytest.mark.parametrize("is_labelled", [True, False])
def test_zero_shot_is_exported_and_calibrated_only_if_there_are_labels(table, command, is_labelled):
    runs, model = table.parent / "runs", table.parent / "model"
    if not is_labelled:
        table.write_text("image,red,blue\n" + "".join(f"{number}.png,,\n" for number in range(60)))
    values = {"image_size": 32, f"{table.stem}.blank": "negative-in-test"}
    plbench.run_grid("clip-zero-shot", datasets=table, overrides=values, out=runs, devices="cpu", **TINY_CLIP)
    status, _, message = command("export", runs, "--out", model, "--devices", "cpu")
    assert status == 0 and "training again" not in message
    assert bool(json.loads((model / "model.json").read_text())["expected"]) == is_labelled
    if not is_labelled:
        assert "not calibrated" in message
        scores = plbench.load_model(model).predict([table.parent / "0.png"])
        assert scores["red"][0] + scores["blue"][0] == pytest.approx(1, abs=1e-4)
        assert command("export", runs, "--out", model, "--target-precision", "0.9")[0] == 2


def test_a_description_stands_for_a_name_and_is_part_of_the_cell(table, command):
    def run(text):
        (table.parent / "words.csv").write_text(text)
        values = {"image_size": 32, "text-prior.descriptions": str(table.parent / "words.csv")}
        return plbench.run_grid("text-prior", datasets=table, overrides=values, out=table.parent / "runs", **TINY_CLIP)

    assert run("class,description\nK07,blue square\n")["id"][0] != run("class,description\nk07,blue disc\n")["id"][0]
    assert len({result.method.prepared for result in read_results([table.parent / "runs"])}) == 2
    with pytest.raises(plbench.InputError, match=r"row 2.*k7"):
        run("class,description\nk7,blue square\n")
    with pytest.raises(plbench.InputError, match="another description"):
        run("class,description\nk07,blue square\nk07,blue disc\n")


def test_backgrounds_that_are_classes_are_left_out():
    backbone = type("Backbone", (), {"name": "clip-vit-tiny"})
    prompts = text_prior.prepare(class_names=["Palm_trees", "sky"], backbone=backbone, template="{}")["prompts"]
    assert prompts.count("sky") == 1 and "tree" not in prompts and "wall" in prompts
