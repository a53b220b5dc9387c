"""Exported models give the scores that evaluation gave."""

import json
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import scipy.sparse
from scipy.special import expit, logit

import plbench
from plbench.datasets.shapes import shapes
from plbench.deploy import trained
from plbench.launch.scorekeeper import Scorekeeper
from plbench.results.metrics import evaluate
from plbench.results.reading import read_results
from plbench.results.schema import Evaluation
from plbench.results.score_files import stored_split
from plbench.training import cohort
from tests.helpers import PROBE, TINY, tiny_grid, write_plugin
from tests.planning.test_stored_cells import LOSS, forget

pytestmark = pytest.mark.slow

HELD_OUT = {"validation": 0.25}
EXACT = {**HELD_OUT, "precision": "float32"}
TEST_IMAGES = shapes(train_images=43, test_images=21).test.images
HEAD = """
class Head(torch.nn.Module):
    def __init__(self, num_features, num_classes, train_labels, width: int = 4):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(num_features, width), torch.nn.Linear(width, num_classes))
        self.register_buffer("shares", torch.tensor((train_labels == 1).mean(axis=0)).float())

    def forward(self, maps):
        return self.layers(maps.amax(dim=(2, 3))).float() + self.shares

plbench.register_method("headed", head=Head)(lambda z, y: F.softplus(-y * z).sum())
"""


def provenance(folder):
    return json.loads((folder / "model/model.json").read_text())["provenance"]


def calibrated(folder, logits):
    weights = safetensors.numpy.load_file(folder / "model/model.safetensors")
    return weights["slopes"] * logits + weights["offsets"]


def assert_scores_as_recorded(folder, atol=1e-5, **loading):
    about = provenance(folder)
    (record,) = [record for record in read_results([folder / "runs"]) if record.id == about["cell"]]
    stored, _ = stored_split(record, Evaluation(weights=about["weights"], epoch=about["epochs"] - 1, test={}), "test")
    model = plbench.load_model(folder / "model", device="cpu", **loading)
    # Calibration is undone, since it stretches the rounding of a barely trained model with its logits.
    offsets, slopes = calibrated(folder, 0.0), calibrated(folder, 1.0) - calibrated(folder, 0.0)
    found = (logit(model.predict(TEST_IMAGES)[model.classes].to_numpy()) - offsets) / slopes
    np.testing.assert_allclose(expit(found), expit(stored), rtol=0, atol=atol)


def files_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def prefer(folder, weights, epoch):
    """Make validation choose this evaluation."""
    (path,) = folder.glob("runs/cells/*/record.json")
    record = json.loads(path.read_text())
    for evaluation in record["evaluations"]:
        evaluation["validation"] = {
            "known_mAP": float((evaluation["weights"], evaluation["epoch"]) == (weights, epoch))
        }
    path.write_text(json.dumps(record))


@pytest.mark.parametrize(
    ("method", "recipe", "values", "is_linear"),
    [
        ("apl", {}, {}, False),
        ("an", {}, {"freeze": "stage1", "dropout": 0.3}, False),
        ("headed", PROBE, {}, False),
        ("apl", PROBE, {}, True),
        ("sr-st", PROBE, {}, True),
        ("sr-st", {}, {"freeze": "all"}, True),
    ],
)
def test_a_model_gives_the_stored_scores_and_only_a_linear_head_is_not_retrained(
    tmp_path, export, empty_cache, method, recipe, values, is_linear
):
    plugins = write_plugin(tmp_path, HEAD) if method == "headed" else None
    tiny_grid(tmp_path / "runs", method, overrides={**EXACT, **values}, seeds=[2], plugins=plugins, **recipe)
    before = files_of(tmp_path / "runs")
    assert ("weights were not kept" in export()) != is_linear
    assert_scores_as_recorded(tmp_path)
    assert files_of(tmp_path / "runs") == before
    assert ("The weights were retrained" in (tmp_path / "model/README.md").read_text()) != is_linear


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:99])])
def test_a_linear_head_whose_weights_are_lost_is_retrained(tmp_path, export, empty_cache, damage):
    tiny_grid(tmp_path / "runs", "apl", overrides=EXACT, **PROBE)
    damage(next(tmp_path.glob("runs/cells/*/heads.npz")))
    assert "Its weights were not kept" in export()
    assert_scores_as_recorded(tmp_path)


def test_in_bfloat16_the_model_scores_as_it_was_evaluated(tmp_path, export):
    tiny_grid(tmp_path / "runs", "an", overrides={**HELD_OUT, "precision": "bfloat16", "lr": 0.03}, **PROBE)
    export()
    assert_scores_as_recorded(tmp_path, precision="bfloat16")
    with pytest.raises(AssertionError):
        assert_scores_as_recorded(tmp_path, precision="float32")


def test_an_earlier_epoch_is_retrained_on_the_whole_schedule(tmp_path, export, empty_cache, monkeypatch):
    seen, scored = {}, Scorekeeper.scored

    def watch(keeper, epoch, weights, logits, network):
        seen[weights, epoch] = logits["test"]
        scored(keeper, epoch, weights, logits, network)

    monkeypatch.setattr(Scorekeeper, "scored", watch)
    overrides = {**EXACT, "evaluate_every": 1, "ema_decay": 0.7}
    tiny_grid(tmp_path / "runs", "an", overrides=overrides, keep_checkpoints=True)
    prefer(tmp_path, "ema", 1)
    next(tmp_path.glob("runs/cells/*/scores.npz")).unlink()
    assert "--select last" in export() and "could not be compared" in (tmp_path / "model/README.md").read_text()
    model = plbench.load_model(tmp_path / "model")
    np.testing.assert_allclose(
        model.predict(TEST_IMAGES)[model.classes], expit(calibrated(tmp_path, seen["ema", 1])), atol=1e-6
    )

    monkeypatch.setattr(trained, "_train", None)  # neither of these trains
    assert "an earlier export" in export("--threshold", "0.3")
    assert set(plbench.load_model(tmp_path / "model").thresholds.values()) == {0.3}
    assert "retrained" not in export("--select", "last", "--no-ema")
    model = plbench.load_model(tmp_path / "model")
    np.testing.assert_allclose(
        model.predict(TEST_IMAGES)[model.classes], expit(calibrated(tmp_path, seen["raw", 2])), atol=1e-6
    )


def test_an_interrupted_export_goes_on_from_its_checkpoint(tmp_path, export, empty_cache, monkeypatch):
    tiny_grid(tmp_path / "runs", "apl", overrides=EXACT)
    begun, begin = [], cohort.Cohort.begin_epoch

    def interrupted_once(cohort, epoch):
        begun.append(epoch)
        if begun == [0, 1, 2]:
            raise KeyboardInterrupt
        begin(cohort, epoch)

    monkeypatch.setattr(cohort, "_CHECKPOINT_SHARE", 1e9)
    monkeypatch.setattr(cohort.Cohort, "begin_epoch", interrupted_once)
    export("--select", "last", expect=130)
    assert not (tmp_path / "model").exists()
    export("--select", "last")
    assert begun == [0, 1, 2, 2]
    assert_scores_as_recorded(tmp_path)


def test_retraining_that_strays_from_the_record_is_reported(tmp_path, export):
    """Its loss reads something that no fingerprint follows."""
    plugin = write_plugin(tmp_path, LOSS.replace("labels == 1", "labels == os.getppid()"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.getppid", lambda: 1)
        tiny_grid(tmp_path / "runs", "mine", overrides=EXACT, plugins=plugin)
        patch.setattr("os.getppid", lambda: 0)
        assert "Warning: The weights were retrained" in export()
    model, about = plbench.load_model(tmp_path / "model"), provenance(tmp_path)
    labels = shapes(train_images=43, test_images=21).test.labels
    measured = evaluate(model.predict(TEST_IMAGES)[model.classes].to_numpy(), labels)["mAP"]
    assert about["test"]["mAP"] == pytest.approx(measured) != about["recorded_mAP"]


def test_a_first_stage_is_read_or_run_again(tmp_path, export, empty_cache):
    tiny_grid(tmp_path / "runs", "selective", overrides=EXACT, **PROBE)
    shutil.rmtree(next(tmp_path.glob("runs/cells/ai-*")))
    assert "first stage has gone" in export()
    assert_scores_as_recorded(tmp_path)


def test_sparse_labels_give_the_same_model(tmp_path, command):
    def sparse(**options):
        dataset = shapes(**options)
        splits = [
            plbench.Split(split.images, scipy.sparse.csr_array(split.labels)) for split in (dataset.train, dataset.test)
        ]
        return plbench.Dataset(dataset.classes, *splits)

    plbench.register_dataset("thin")(lambda: sparse(train_images=43, test_images=21))
    values = {name: value for name, value in TINY.items() if "." not in name} | EXACT
    plbench.run_grid(
        "an",
        "partial-per-image",
        datasets="thin",
        proportions=[0.5],
        recipe="demo",
        overrides=values,
        out=tmp_path / "thin",
    )
    tiny_grid(tmp_path / "dense", "an", "partial-per-image", EXACT, proportions=[0.5])
    for name in ("thin", "dense"):
        assert (
            command("export", tmp_path / name, "--out", tmp_path / f"{name}-model", "--select", "last", "--no-ema")[0]
            == 0
        )
    thin, dense = (plbench.load_model(tmp_path / f"{name}-model") for name in ("thin", "dense"))
    assert thin.thresholds == pytest.approx(dense.thresholds)
    np.testing.assert_allclose(*(model.predict(TEST_IMAGES)[model.classes] for model in (thin, dense)), atol=1e-3)


def test_without_validation_a_fold_calibrates_and_a_poor_model_promises_no_precision(tmp_path, export):
    tiny_grid(tmp_path / "runs", "an", "single-positive", {"epochs": 1})
    assert "90 % cannot be promised" in export("--target-precision", "0.9", expect=2)
    assert not (tmp_path / "model").exists()
    assert "9 training images held out in 1 fold" in export()
    assert_scores_as_recorded(tmp_path)


def test_a_plugins_loss_is_not_needed_and_neither_is_the_network_or_the_cache(tmp_path, export, monkeypatch):
    plugin = write_plugin(tmp_path, LOSS)
    tiny_grid(tmp_path / "runs", "mine", overrides=EXACT, plugins=plugin, **PROBE)
    export()
    forget("mine")
    plugin.unlink()
    monkeypatch.setenv("PLBENCH_CACHE", str(tmp_path / "no cache"))
    monkeypatch.setattr(socket, "socket", None)
    assert_scores_as_recorded(tmp_path)
    assert not (tmp_path / "no cache").exists()
    assert not any(str(tmp_path).encode() in content for content in files_of(tmp_path / "model").values())


def test_a_plugins_head_is_asked_for_and_must_still_compute_the_same(tmp_path, export):
    plugin = write_plugin(tmp_path, HEAD)
    tiny_grid(tmp_path / "runs", "headed", overrides={**EXACT, "headed.width": 6}, plugins=plugin, **PROBE)
    export()
    forget("headed")
    with pytest.raises(plbench.InputError, match=r"'headed'.*--plugin FILE"):
        plbench.load_model(tmp_path / "model")
    assert_scores_as_recorded(tmp_path, plugins=plugin)
    write_plugin(tmp_path, HEAD.replace("amax", "amin"))
    with pytest.raises(plbench.InputError, match="test pattern"):
        plbench.load_model(tmp_path / "model", plugins=plugin)

    manifest = tmp_path / "model/model.json"
    manifest.write_text(manifest.read_text().replace('"width": 6', f'"width": {10**12}'))
    with pytest.raises(plbench.InputError, match=r"differ in network\.head"):
        plbench.load_model(tmp_path / "model", plugins=plugin)


def test_a_head_that_hides_what_it_learned_from_the_labels_is_not_exported(tmp_path, export):
    hiding = HEAD.replace(".float())", ".float() * 20, persistent=False)")
    tiny_grid(tmp_path / "runs", "headed", overrides=EXACT, plugins=write_plugin(tmp_path, hiding), **PROBE)
    assert "persistent buffers" in export(expect=2)
    assert {path.name for path in tmp_path.iterdir()} == {"runs", "plugin.py"}


def test_only_an_earlier_export_is_replaced(tmp_path, export, monkeypatch):
    tiny_grid(tmp_path / "runs", "an", overrides={**HELD_OUT, "epochs": 1}, keep_checkpoints=True)
    (tmp_path / "model").mkdir()
    (tmp_path / "model/README.md").write_text("mine")
    assert "README.md" in export(expect=2)
    (tmp_path / "model/README.md").unlink()
    export()
    before = files_of(tmp_path / "model")

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("plbench.deploy.exporting.write_manifest", full_disk)
        export("--threshold", "0.2", expect=1)
    assert files_of(tmp_path / "model") == before and len(list(tmp_path.iterdir())) == 2
    (tmp_path / "model/tags.csv").write_text("mine")
    assert "tags.csv" in export(expect=2)
    (tmp_path / "model/tags.csv").unlink()
    (tmp_path / "model/model.json").write_text('{"format": "plbench-model", "version": 99}')
    assert "is kept" in export(expect=2)


@pytest.mark.parametrize("name", ["model.json", "README.md"])
def test_an_edited_model_is_kept(tmp_path, export, empty_cache, name):
    tiny_grid(tmp_path / "runs", "an", overrides=EXACT, **PROBE)
    export("--threshold", "0.375")
    file = tmp_path / "model" / name
    file.write_text(file.read_text().replace("0.375", "0.25"))
    edited = files_of(tmp_path / "model")
    assert "was changed after plbench wrote it" in export(expect=2) and files_of(tmp_path / "model") == edited
    shutil.rmtree(empty_cache)  # as on another machine
    assert "kept as model.kept-1" in export() and (tmp_path / "model.kept-1" / name).read_bytes() == edited[file]
