"""Every method and kind of backbone can be exported, also to ONNX and in a new process."""

import json
import shutil

import numpy as np
import pytest
from scipy.special import expit

import plbench
from plbench.deploy import expectation, held_out
from plbench.deploy.heatmaps import heat_of
from plbench.method.registry import METHODS
from plbench.planning.rebuilding import cell_of
from plbench.results.best_model import choose
from plbench.results.reading import read_results
from plbench.results.score_files import stored_split
from tests.deploy.test_exporting import EXACT, TEST_IMAGES, assert_scores_as_recorded, calibrated
from tests.helpers import PLBENCH, PROBE, built_in_methods, run_process, small, tiny_grid
from tests.planning.test_stored_cells import write_table


@pytest.mark.slow
def test_a_table_is_exported_and_tagged_in_new_processes(tmp_path):
    classes = ["=SUM(1)", "a | <b>", "tags"]
    table = write_table(tmp_path / "data", 60, classes)
    plbench.run_grid(
        "an",
        datasets=table,
        overrides={"image_size": 48, "epochs": 3, "lr": 0.01},
        out=tmp_path / "runs",
        devices="cpu",
        **PROBE,
    )
    assert run_process(*PLBENCH, "export", "--out", "model", cwd=tmp_path).returncode == 0
    assert r"a \| &lt;b&gt;" in (tmp_path / "model/README.md").read_text()
    choice = choose(read_results([tmp_path / "runs"]))
    stored, _ = stored_split(choice.record, choice.evaluation, "test")
    images = cell_of(choice.record).data.dataset.test.images
    shutil.rmtree(tmp_path / "runs")
    result = run_process(*PLBENCH, "predict", "model", *images, "--format", "jsonl", cwd=tmp_path)
    found = [[json.loads(line)["scores"][name] for name in classes] for line in result.stdout.splitlines()]
    np.testing.assert_allclose(found, expit(calibrated(tmp_path, stored)), atol=1e-3)
    assert run_process(*PLBENCH, "predict", "model", "data", "--out", "tags.csv", cwd=tmp_path).returncode == 0
    scoring = run_process(*PLBENCH, "score", "--scores", "tags.csv", "--labels", table, "--json", cwd=tmp_path)
    assert list(json.loads(scoring.stdout)["AP"]) == classes and not scoring.stderr


def every_method():
    """Each from `probe`, and also from pixels if it has a head or a pooling rule; and each of those with `apl`."""
    shaping = [method for method in METHODS.expand(built_in_methods()) if method.head or method.pooling]
    combined = [f"{method.name}+apl" for method in shaping if method.composable]
    return [(name, "probe") for name in (*built_in_methods(), *combined)] + [
        (method.name, "demo") for method in shaping
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("method", "recipe"), every_method())
def test_every_method_exports(tmp_path, export, monkeypatch, method, recipe):
    monkeypatch.setattr(held_out, "ENOUGH_ROWS", 12)  # two folds
    monkeypatch.setattr(expectation, "_REFITS", 1)
    values = {"backbone": "small-cnn", **small([method]), **EXACT}
    if any(str(value).startswith("clip-") for value in values.values()):
        pytest.importorskip("open_clip")
    if recipe == "probe":
        values = {name: value for name, value in values.items() if name not in ("freeze", "augmentation")}
    tiny_grid(tmp_path / "runs", method, "partial", values, proportions=[0.5], recipe=recipe)
    export()
    assert_scores_as_recorded(tmp_path, atol=1e-4)
    arguments = plbench.load_model(tmp_path / "model"), TEST_IMAGES[0], ["red frame", "cyan disc"]
    if METHODS.get(method).pixels:
        with pytest.raises(plbench.InputError, match="takes pixels"):
            heat_of(*arguments)
        return
    heat = heat_of(*arguments)
    assert (
        heat.ndim == 3
        and len(heat) == 2
        and np.isfinite(heat).all()
        and (heat.any() or METHODS.get(method).raw_features)
    )


@pytest.mark.slow
@pytest.mark.parametrize(("backbone", "freeze"), [("test_vit", "stage1"), ("test_resnet", "none")])
def test_a_timm_backbone_exports_however_it_was_cut(tmp_path, export, backbone, freeze):
    values = {**EXACT, "freeze": freeze, "image_size": 48, "epochs": 1}
    tiny_grid(tmp_path / "runs", "sr", overrides=values, recipe="finetune", backbone=backbone, weights="none")
    export()
    assert_scores_as_recorded(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "recipe"), [("an", {}), ("sr-st", PROBE)])
def test_onnxruntime_gives_the_stored_scores(tmp_path, export, method, recipe):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    tiny_grid(tmp_path / "runs", method, overrides=EXACT, **recipe)
    assert "In onnxruntime" in export("--onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model/model.onnx")
    scores, logits = session.run(["scores", "logits"], {"pixels": TEST_IMAGES.transpose(0, 3, 1, 2).astype("float32")})
    choice = choose(read_results([tmp_path / "runs"]))
    stored, _ = stored_split(choice.record, choice.evaluation, "test")
    stored = calibrated(tmp_path, stored)
    np.testing.assert_allclose(logits, stored, atol=1e-3)
    np.testing.assert_allclose(scores, expit(stored), atol=1e-4)
    assert b"scorer.py" not in (tmp_path / "model/model.onnx").read_bytes()
    export()
    assert not (tmp_path / "model/model.onnx").exists()
