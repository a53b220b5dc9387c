"""The methods on CLIP, in grids."""

import importlib.util
import json
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import plbench
from plbench.method.objective import Objective, Setup
from plbench.method.registry import METHODS
from plbench.methods.clip_prompts import CosineHead
from plbench.methods.clip_zero_shot import softmax_logits
from plbench.methods.scpnet import likeness_graph
from plbench.models import clip_text
from plbench.models.backbone import describe_backbone
from plbench.recipes import build_recipe
from plbench.results.reading import read_results
from plbench.training import cache
from tests.boards import cells_of, pretend
from tests.clips import weights_file
from tests.deploy.test_exporting import assert_scores_as_recorded
from tests.helpers import TINY, checkpoints, flags, plan, scores, small, tiny_grid

ON_CLIP = ["clip-zero-shot", "dualcoop", "dualcoop+apl", "scpnet", "hspnet"]
RESNET, TEACHER = {"backbone": "clip-rn-tiny"}, {"vlpl.clip_model": "clip-vit-tiny"}
NARROW = {"scpnet.graph_width": 16, "hspnet.graph_width": 16}


def test_softmax_logits_give_the_softmax_and_never_tie_at_certainty():
    values = torch.tensor([[90.0, 10, 0], [80, 10, 0], [1, 1, 1], [0.3, -2, 0.1]])
    logits = softmax_logits(values)
    torch.testing.assert_close(logits.sigmoid(), values.softmax(dim=1))
    assert logits[:2, 0].tolist() == pytest.approx([80, 70], abs=1e-3)


@pytest.mark.parametrize("embeddings", [[[1.0, 0]], [[1.0, 0], [-1, 0]], [[1.0, 0], [1, 0], [1, 0]]])
def test_a_graph_of_one_class_or_opposite_or_equal_ones_is_finite(embeddings):
    graph, kept = likeness_graph(torch.tensor(embeddings), len(embeddings) * 3 // 4, 0.2)
    assert graph.isfinite().all() and graph.diagonal().eq(0.8).all() and kept.diagonal().all()


def test_scpnet_takes_no_known_negative_for_a_pseudo_label():
    method, labels = METHODS.get("scpnet"), torch.tensor([[-1.0, 0, 0]])
    objective, head = Objective(method, method.resolve_options("", {}), Setup(labels.numpy())), torch.nn.Module()
    head.smoothing, logits = torch.eye(3), torch.tensor([[9.0, 8, -9]])
    objective(logits, labels, epoch=1, indices=torch.arange(1), logits_strong=logits, head=head)
    assert objective.loss.chosen.tolist() == [[False, True, False]]


def test_another_backbone_is_declined_with_the_fix(tmp_path):
    results = tiny_grid(tmp_path, [*ON_CLIP, "an"], overrides={"epochs": 1}).set_index("method")
    assert results["status"].to_dict() == {**dict.fromkeys(ON_CLIP, "declined"), "an": "done"}
    assert all("add --backbone clip-" in reason for reason in results["reason"][ON_CLIP])


def test_zero_shot_takes_no_step_and_no_label_moves_it(tmp_path):
    results = tiny_grid(tmp_path, "clip-zero-shot", "bdl,full", {**RESNET, "epochs": 30}, seeds=[0, 1])
    assert list(results["status"]) == ["done"] * 4
    assert all(record.cost.steps == 0 and not record.epochs for record in read_results([tmp_path]))
    first, *others = (logits for arrays in scores(tmp_path).values() for logits in arrays.values())
    assert len(others) == 7 and all(np.array_equal(first, other) for other in others)
    plbench.register_method("unmixed", mixing=lambda y: (torch.eye(len(y)), y), composable=True)(lambda z, y: z.sum())
    with pytest.raises(plbench.InputError, match="trains nothing"):
        METHODS.get("unmixed+clip-zero-shot")


@pytest.mark.parametrize("search", [{"tune": 4}, {"trials": 4}])
def test_no_search_lets_labels_choose_for_zero_shot(tmp_path, search):
    options = {"overrides": {**RESNET, "validation": 0.2}, "recipe": "probe", "seeds": [0, 1]}
    tiny_grid(tmp_path, "clip-zero-shot", **options, **search)
    assert {record.method.options["softmax"] for record in read_results([tmp_path])} == {True}


def test_a_cohort_runs_the_frozen_encoder_once_and_probe_gives_the_same(tmp_path, monkeypatch, empty_cache):
    from plbench.models.clip_model import ImageTower

    seen, forward = [], ImageTower.forward_features
    values = {**RESNET, "image_size": 64, "freeze": "all", "augmentation": "none", "precision": "float32", "epochs": 1}
    values |= {"lr": 1e-4, "weight_decay": 0}
    plan(["dualcoop"], values)  # describing the backbone runs it too
    monkeypatch.setattr(ImageTower, "forward_features", lambda *given: seen.append(len(given[1])) or forward(*given))
    methods = ["dualcoop", "dualcoop+apl", "clip-zero-shot"]
    tiny_grid(tmp_path / "images", methods[:2], overrides=values, keep_checkpoints=True)
    assert sum(seen) == 43 + 21
    for state in checkpoints(tmp_path / "images").values():
        assert sum(value.numel() for value in state["weights"].values()) < 24 * 77 * 32  # no encoder of its own
    tiny_grid(tmp_path / "images", methods[2:], overrides=values)
    tiny_grid(tmp_path / "cached", methods, overrides=values, recipe="probe")
    direct, cached = (
        {cell.rpartition("-")[0]: arrays["test/raw/0"] for cell, arrays in scores(tmp_path / name).items()}
        for name in ("images", "cached")
    )
    assert len(direct) == 3
    for cell, logits in direct.items():
        np.testing.assert_allclose(cached[cell], logits, atol=0.05)  # cached maps are in half precision


def test_the_graph_network_trains_at_its_own_rate(tmp_path):
    tiny_grid(tmp_path, "hspnet", overrides={**RESNET, "hspnet.graph_width": 16, "epochs": 1}, keep_checkpoints=True)
    (state,) = checkpoints(tmp_path).values()
    groups = state["optimizer"]["param_groups"]
    assert sorted(len(group["params"]) for group in groups if group["peak_lr"] == pytest.approx(5e-2)) == [1, 3]


def test_vlpls_teacher_runs_once_and_its_weights_are_part_of_the_cell(tmp_path, monkeypatch, empty_cache):
    file = weights_file(tmp_path / "clip.safetensors", "clip-vit-tiny")
    values, filled, extract = {**TEACHER, "vlpl.clip_weights": str(file), "epochs": 1}, [], cache._extract
    monkeypatch.setattr(cache, "_extract", lambda view, *rest: filled.append(view) or extract(view, *rest))
    whole = tiny_grid(tmp_path / "whole", "vlpl", "bdl,single-positive", values, seeds=[0, 1], keep_checkpoints=True)
    tiny_grid(tmp_path / "part", "vlpl", overrides={**values, "validation": 0.3}, keep_checkpoints=True)
    assert set(whole["status"]) == {"done"} and [view.backbone.name for view in filled] == ["clip-vit-tiny"]
    assert {record.method.notes[0] for record in read_results([tmp_path / "whole"])} == {
        "pseudo labels from clip-vit-tiny"
    }
    (cell,) = plan(["vlpl"], {**TINY, **values, "validation": 0.3})
    likely, fewer = (
        next(iter(checkpoints(tmp_path / name).values()))["method"]["loss.likely"] for name in ("whole", "part")
    )
    assert len(likely.unique(dim=0)) > 1 and torch.equal(fewer, likely[cell.mask.training_rows])
    save_file(
        describe_backbone(build_recipe("demo", changes={"backbone": "clip-vit-tiny"}), None).model(0).state_dict(), file
    )
    assert plan(["vlpl"], {**TINY, **values, "validation": 0.3})[0].id != cell.id


@pytest.mark.parametrize(
    ("method", "values", "problem"),
    [
        ("clip-zero-shot", {"template": "a photo"}, "no place for a class name"),
        ("dualcoop", {"context_length": 73}, "more than CLIP's 77 tokens"),
        ("hspnet", {"groups_file": "none.csv"}, "none.csv"),
        ("vlpl", {"clip_model": "resnet50"}, "which is no CLIP"),
        ("vlpl", {"clip_model": "clip-vit-tiny", "clip_weights": "none.pt"}, "vlpl.clip_weights none.pt is not a file"),
    ],
)
def test_bad_values_stop_the_plan(method, values, problem):
    with pytest.raises(plbench.InputError, match=problem):
        plan([method], {**TINY, **RESNET, **{f"{method}.{name}": value for name, value in values.items()}})


def test_hspnet_needs_each_class_in_one_group(tmp_path):
    (built_in,) = plan(["hspnet"], {**TINY, **RESNET})
    classes, file = built_in.data.dataset.classes, tmp_path / "groups.csv"
    lines = ["class,block", *(f"{name},{name.split()[0]}" for name in classes)]

    def planned(rows):
        file.write_text("\n".join(rows))
        return plan(["hspnet"], {**TINY, **RESNET, "hspnet.groups_file": str(file)})[0].prepared.values

    assert built_in.prepared.values["group_of_class"][:5] == [0, 0, 0, 0, 1]
    assert planned(lines)["groups"] == ["red", "green", "cyan", "violet"]
    for rows in (lines[:-1], [*lines, f"{classes[-1]},red"]):
        with pytest.raises(plbench.InputError, match=f"exactly one group.*{classes[-1]}"):
            planned(rows)
    with pytest.raises(plbench.Decline, match=r"hspnet\.groups_file=FILE"):
        METHODS.get("hspnet").preparations[0].target(class_names=["gull"], backbone=built_in.backbone, context_length=4)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["clip-zero-shot", "dualcoop", "scpnet", "hspnet", "vlpl", "positivecoop"])
def test_an_export_needs_neither_the_weights_file_nor_the_teacher(tmp_path, command, monkeypatch, empty_cache, method):
    file = weights_file(tmp_path / "clip.safetensors", "clip-rn-tiny")
    values = {**small([method]), "validation": 0.25, "epochs": 1, "image_size": 64}
    if method == "hspnet":  # so that it has a bias
        values["freeze"] = "all"
    if method == "vlpl":
        values |= {"vlpl.clip_model": "clip-rn-tiny", "vlpl.clip_weights": str(file)}
    tiny_grid(tmp_path / "runs", method, overrides=values, weights=None if method == "vlpl" else file)
    onnx = ["--onnx"] if method in ("clip-zero-shot", "dualcoop") and importlib.util.find_spec("onnxscript") else []
    status, _, message = command("export", tmp_path / "runs", "--out", tmp_path / "model", "--devices", "cpu", *onnx)
    assert status == 0, message
    file.unlink()
    monkeypatch.setattr(clip_text, "_encoders", {})
    if method == "vlpl":
        monkeypatch.setitem(sys.modules, "open_clip", None)
    if method == "clip-zero-shot":
        monkeypatch.setattr(clip_text, "TextEncoder", None)
    assert_scores_as_recorded(tmp_path, atol=1e-4)
    assert ("with no gradient step" in (tmp_path / "model/README.md").read_text()) == (method == "clip-zero-shot")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suite", "rows"), [("bdl-table2", "dualcoop,dualcoop+apl"), ("bdl-table4", "dualcoop,hspnet,scpnet")]
)
def test_the_suites_rows_on_clip_run_with_their_own_recipes(tmp_path, command, suite, rows):
    values = {**TINY, "epochs": 1, "image_size": 64, **(NARROW if "scpnet" in rows else {})}
    arguments = ["--datasets", "shapes", "--backbone", "clip-rn-tiny", "--devices", "cpu", "--out", tmp_path]
    status, output, _ = command("run", "--suite", suite, "--methods", rows, *arguments, *flags(values))
    assert status == 0 and [record.status for record in read_results([tmp_path])] == ["done"] * len(rows.split(","))
    assert "DualCoOp" in str(next(iter(cells_of(output).values())))


@pytest.mark.slow
def test_table_4_gives_each_row_its_authors_backbone(tmp_path):
    records = read_results([pretend(tmp_path, suite="bdl-table4", methods="vlpl,dualcoop,hspnet,scpnet")])
    assert {record.method.name: (record.backbone.name, record.recipe.values["image_size"]) for record in records} == {
        "vlpl": ("resnet50.tv_in1k", 448),
        "dualcoop": ("clip-rn101.openai", 448),
        "hspnet": ("clip-rn50.openai", 224),
        "scpnet": ("clip-rn50.openai", 224),
    }


@pytest.mark.parametrize(("summed", "averaged"), [("ai", "s-bce"), ("an", "ll-r")])
def test_dualcoops_weight_means_the_same_for_a_summed_and_an_averaged_loss(summed, averaged):
    labels = torch.tensor([[1.0, -1, 0], [0, 1, 0]])
    for name in (summed, averaged):
        method = METHODS.get(f"dualcoop+{name}")
        objective = Objective(method, method.resolve_options("", {}), Setup(labels.numpy()))
        loss = objective(torch.zeros(2, 3), labels, epoch=0, indices=torch.arange(2))
        assert loss.item() == pytest.approx(0.03 * np.log(2) * (3 if summed == "ai" else 6))


def test_dualcoop_takes_unknown_labels_for_negatives_only_if_no_negative_is_known():
    method, batch = METHODS.get("dualcoop"), torch.tensor([[1.0, 0]])
    for other_image, expected in [([0, -1], 0), ([0, 1], -0.03 * 0.45**2 * np.log(0.55))]:
        setup = Setup(np.array([[1, 0], other_image], np.int8))
        objective = Objective(method, method.resolve_options("", {}), setup)
        loss = objective(torch.zeros(1, 2), batch, epoch=0, indices=torch.arange(1))
        assert loss.item() == pytest.approx(0.03 * 0.5 * np.log(2) + expected, rel=1e-4)


@pytest.mark.parametrize("method", ["scpnet", "hspnet"])
def test_only_a_frozen_encoder_brings_a_bias_and_smaller_steps(tmp_path, method):
    values = {**RESNET, f"{method}.graph_width": 16, "epochs": 1, "lr": 1e-9, "augmentation": "none"}
    states = {}
    for freeze in ("all", "none"):
        tiny_grid(tmp_path / freeze, method, overrides={**values, "freeze": freeze}, keep_checkpoints=True)
        (states[freeze],) = checkpoints(tmp_path / freeze).values()
    (arrays,) = scores(tmp_path / "all").values()
    assert arrays["test/raw/0"].mean() == pytest.approx(-2, abs=0.1) and "head.bias" not in states["none"]["weights"]
    frozen, trained = (
        max(group["peak_lr"] for group in state["optimizer"]["param_groups"]) for state in states.values()
    )
    assert frozen / trained == pytest.approx(0.1)


@pytest.mark.slow
def test_an_export_of_revision_1_which_has_no_bias_still_loads(tmp_path, command, monkeypatch):
    def as_in_revision_1(head, prepared):
        initialise(head, {})

    initialise, values = CosineHead.__init__, {**RESNET, "scpnet.graph_width": 16, "epochs": 1, "validation": 0.25}
    with monkeypatch.context() as patch:
        patch.setattr(CosineHead, "__init__", as_in_revision_1)
        tiny_grid(tmp_path / "runs", "scpnet", overrides=values, recipe="probe")
        assert command("export", tmp_path / "runs", "--out", tmp_path / "model", "--devices", "cpu")[0] == 0
    manifest = json.loads((tmp_path / "model/model.json").read_text())
    del manifest["architecture"]["borrowed"]["prepared"]["frozen"]
    (tmp_path / "model/model.json").write_text(json.dumps(manifest))
    assert_scores_as_recorded(tmp_path, atol=1e-4)
