"""The methods on CLIP against their authors' code, from images to gradients, on the same random weights."""

import json
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
from safetensors.torch import save_file

from plbench.method.objective import Objective, Setup, build_head, prepare
from plbench.method.registry import METHODS
from plbench.models.backbone import describe_backbone
from plbench.models.clip_catalogue import find_entry
from plbench.models.network import Network
from plbench.planning.cells import Prepared
from plbench.recipes import build_recipe
from tests.clips import CLASSES, GROUPS, drawn, drawn_weights, single_positives

AUTHORS = json.loads((Path(__file__).parents[1] / "golden" / "clip.json").read_text())
SCPNET = {"graph_width": 16, "neighbour_share": 6 / 8}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    files = {name: tmp_path_factory.mktemp("clip") / name for name in ("clip-rn-tiny", "clip-vit-tiny")}
    for name, file in files.items():
        save_file(drawn_weights(open_clip.CLIP(**find_entry(name).config)), file)
    return files


@pytest.fixture
def build(weights):
    def built(name, options=None, backbone="clip-rn-tiny", size=64, images=4, **setup):
        """The method's network, in eval mode, and its loss."""
        method = METHODS.get(name)
        options = method.resolve_options("", options or {})
        recipe = build_recipe("demo", changes={"backbone": backbone, "image_size": size})
        described = describe_backbone(recipe, weights[backbone])
        prepared = Prepared.of(prepare(method, options, CLASSES, described, download=False))
        setup |= {"class_names": CLASSES, "prepared": prepared.values, "teacher": prepared.teacher}
        setup = Setup(np.zeros((images, len(CLASSES)), np.int8), backbone=described, **setup)
        network = Network(described.build(0), None, None, 0, build_head(method, options, setup))
        return network.eval(), Objective(method, options, setup)

    return built


def assert_close(actual, authors):
    authors = torch.tensor(authors)
    torch.testing.assert_close(actual.detach(), authors, rtol=1e-3, atol=1e-4 * authors.abs().max().item())


def assert_gradients(parameters, authors):
    for parameter, expected in zip(parameters, authors, strict=True):
        assert_close(parameter.grad.flatten()[:12], expected)


def redraw(parameters, names, spread):
    for parameter, name in zip(parameters, names, strict=False):
        parameter.data = drawn(name, *parameter.shape, spread=spread)


def first_convolution(network):
    return network.stages.model.stem[0].weight


@pytest.mark.parametrize(("backbone", "size"), [("clip-rn-tiny", 64), ("clip-vit-tiny", 32)])
def test_zero_shot(build, backbone, size):
    network, _ = build("clip-zero-shot", backbone=backbone, size=size)
    logits = network(drawn("images", 4, 3, size, size))["logits"]
    assert_close(logits.sigmoid().log(), np.log(AUTHORS[f"clip-zero-shot/{backbone}"]["probabilities"]).tolist())


@pytest.mark.parametrize(("class_specific", "size"), [(False, 64), (True, 96)])
def test_dualcoop(build, class_specific, size):
    network, objective = build("dualcoop", {"class_specific": class_specific}, size=size)
    contexts, expected = [network.head.positive_context, network.head.negative_context], AUTHORS[f"dualcoop/{size}"]
    redraw(contexts, ["positive", "negative"], 0.2)
    logits = network(drawn("images", 4, 3, size, size))["logits"]
    loss = objective(logits, drawn("partial", 4, 8).round().clamp(-1, 1), epoch=0, indices=torch.arange(4))
    loss.backward()
    assert_close(logits, expected["logits"])
    assert_close(loss, expected["loss"])
    assert_gradients(contexts, expected["gradients"])


@pytest.mark.parametrize("scale", [10, None])
def test_scpnets_head(build, scale):
    network, _ = build("scpnet", {**SCPNET, "scale": scale})
    head, expected = network.head, AUTHORS[f"scpnet/head/{scale or 'clip'}"]
    redraw(head.network.weights, ["graph 0", "graph 1", "graph 2"], 0.3)
    logits = network(drawn("images", 4, 3, 64, 64))["logits"]
    build("splc")[1](logits, single_positives(4), epoch=1, indices=torch.arange(4)).backward()
    assert_close(logits, expected["logits"])
    assert_gradients([head.context, head.network.weights[0], first_convolution(network)], expected["gradients"])
    assert head.log_scale.requires_grad == (scale is None)


def test_scpnets_loss_over_three_epochs(build):
    network, objective = build("scpnet", SCPNET, images=12)
    labels, expected = single_positives(12), AUTHORS["scpnet/loss"]
    labels[5] = 0
    for step, authors in enumerate(expected["steps"]):
        rows = torch.arange(4) + step % 3 * 4
        weak, strong = (drawn(f"{view} {step}", 4, 8, spread=2).sub(3).requires_grad_() for view in ("weak", "strong"))
        loss = objective(weak, labels[rows], epoch=step // 3, indices=rows, logits_strong=strong, head=network.head)
        loss.backward()
        assert_close(loss, authors["loss"])
        assert_close(weak.grad.sum(dim=1), authors["weak"])
        assert_close(strong.grad.sum(dim=1), authors["strong"])
    assert objective.loss.counts.tolist() == expected["chosen"]


def test_hspnet(build, tmp_path):
    (tmp_path / "groups.json").write_text(json.dumps(GROUPS))
    network, objective = build("hspnet", {"graph_width": 16, "groups_file": str(tmp_path / "groups.json")})
    head, expected = network.head, AUTHORS["hspnet"]
    redraw(head.network.weights, ["graph 0", "graph 1", "graph 2"], 0.3)
    redraw(head.writer.parameters(), [f"writer {number}" for number in range(4)], 0.1)
    logits = network(drawn("images", 4, 3, 64, 64))["logits"]
    loss = objective(logits, single_positives(4), epoch=1, indices=torch.arange(4))
    loss.backward()
    assert_close(logits, expected["logits"])
    assert_close(loss, expected["loss"])
    trained = [head.writer[2].bias, head.network.weights[0], head.network.share, first_convolution(network)]
    assert_gradients(trained, expected["gradients"])


def test_vlpl(build, weights):
    features, expected = torch.cat([drawn("regions", 12, 32), drawn("embeddings", 12, 32)], dim=1), AUTHORS["vlpl"]
    options = {"clip_model": "clip-rn-tiny", "clip_weights": str(weights["clip-rn-tiny"])}
    _, objective = build("vlpl", options, images=12, teacher_features=lambda: features)
    logits = drawn("logits", 12, 8, spread=3).requires_grad_()
    loss = objective(logits, single_positives(12), epoch=0, indices=torch.arange(12))
    loss.backward()
    assert objective.loss.likely.long().tolist() == expected["pseudo_labels"]
    assert_close(loss, expected["loss"])
    assert_close(logits.grad, expected["gradient"])
