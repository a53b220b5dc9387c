"""Whatever a built-in plugin uses, an outside one may use too."""

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array
from sklearn.metrics import f1_score

import plbench
from plbench import toolkit
from plbench.data.settings import SETTINGS
from plbench.method.registry import METHODS
from plbench.plugins.registry import load_plugins
from plbench.results.reading import read_results
from plbench.tracking.cells import curve_points
from plbench.training import streams
from scripts.speed.probe import copy_out
from tests.helpers import (
    PLBENCH,
    PROBE,
    PROJECT,
    checkpoints,
    method_groups,
    run_process,
    scores,
    small,
    stored_arrays,
    tiny_grid,
    write_plugin,
)


def test_every_public_name_exists():
    for module in (plbench, toolkit):
        assert all(getattr(module, name) is not None for name in module.__all__)


@pytest.mark.parametrize("methods", method_groups())
def test_any_file_of_methods_trains_alike_when_it_is_copied_out_and_renamed(tmp_path, methods):
    modules = {METHODS.get(name).source.module.rpartition(".")[2] for name in methods}
    load_plugins([copy_out(module, tmp_path) for module in modules])
    copies = [f"my-{name}" for name in methods]
    overrides = {**small([*methods, *copies]), "epochs": 2}
    assert set(
        tiny_grid(tmp_path, [*methods, *copies], "partial", overrides, proportions=[0.5], **PROBE)["status"]
    ) == {"done"}
    found = {cell.partition("-on-")[0]: arrays for cell, arrays in scores(tmp_path).items()}
    for name in methods:
        torch.testing.assert_close(found[f"my-{name}"], found[name], atol=1e-4, rtol=0, msg=name)


def test_the_files_that_register_no_method_load_as_copies_too(tmp_path):
    modules = {path.stem for path in (PROJECT / "methods").glob("[!_]*.py")}
    modules -= {method.source.module.rpartition(".")[2] for method in METHODS.all().values()}
    load_plugins([copy_out(module, tmp_path) for module in modules])
    assert METHODS.members("my-graph") == METHODS.members("graph") and set(METHODS.members("graph")) <= set(
        METHODS.all()
    )
    assert modules == {"class_features", "clip_prompts", "terms", "vector_files", "word_vectors"}


@pytest.mark.parametrize("arguments", [{}, PROBE], ids=["images", "features"])
def test_a_loss_gets_the_ema_features_and_steps_and_its_scalars_are_logged(tmp_path, arguments):
    seen = []

    @plbench.register_method("curious")
    def curious(logits, labels, *, logits_ema, features, step, num_steps, report):
        seen.append((step, num_steps, logits_ema.requires_grad, features.shape, features.requires_grad))
        report(number=step, gap=(logits - logits_ema).abs().mean(), **({"once": 7} if step == 4 else {}))
        return (logits - labels).square().sum() + features.square().sum()

    tiny_grid(tmp_path, "curious", overrides={"ema_decay": 0.0}, **arguments)
    assert seen[4] == (4, 9, False, (16, 64), not arguments) and [call[0] for call in seen] == list(range(9))
    (record,) = read_results([tmp_path])
    assert [epoch["scalars"]["number"] for epoch in record.epochs] == [1, 4, 7] and record.epochs[1]["scalars"][
        "once"
    ] == 7
    assert curve_points(record.epochs, [])[2]["method/number"] == 7
    if arguments:  # with no decay, and no BatchNorm, the EMA is the network
        assert record.epochs[2]["scalars"]["gap"] == pytest.approx(0, abs=1e-5)
    assert "ema_decay=auto" in tiny_grid(tmp_path, "curious", overrides={"ema_decay": None}, **arguments)["reason"][0]


def test_a_new_name_with_a_default_is_still_a_hyperparameter(tmp_path):
    seen = set()

    @plbench.register_method("older")
    def older(logits, labels, step=0.5, features="all", num_steps=3):
        seen.add((step, features, num_steps))
        return logits.sum()

    tiny_grid(tmp_path, "older", overrides={"older.step": 2})
    assert seen == {(2, "all", 3)}


@pytest.mark.parametrize("arguments", [{}, PROBE], ids=["images", "stacked"])
def test_hooks_run_in_order_and_their_state_is_kept(tmp_path, arguments):
    @plbench.register_method("hooked")
    class Hooked(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros((), dtype=torch.long))

        def note(self, digit):
            self.calls.mul_(10).add_(digit)

        def before_epoch(self, epoch, scan):
            self.note(1)

        def forward(self, logits, labels):
            self.note(2)
            return logits.square().sum()

        def after_step(self, step):
            self.note(3 + step)

        def after_epoch(self, epoch, scan):
            self.note(sum(len(indices) for indices, _, _ in scan(weights="ema")) - 34)

    tiny_grid(tmp_path, "hooked", overrides={"epochs": 2, "batch_size": 64}, keep_checkpoints=True, **arguments)
    assert [state["method"]["loss.calls"].item() for state in checkpoints(tmp_path).values()] == [1239_1249]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            "plbench.register_method('m')(lambda z, y, logit_ema: 0)",
            "Did you mean logits_ema.*num_steps.*--set m.logit_ema=",
        ),
        ("plbench.register_method('m', reduce='sum')", "Did you mean reduction"),
        ("plbench.register_method('m', views={'a': 'corp'})", "Unknown augmentation 'corp'.*random-crop"),
        ("plbench.register_method('m', views={'a': 'flip'})(lambda z, y: 0)", "Add the argument `views`"),
        ("plbench.register_method('m', pooled=True)(lambda z, y: 0)", "Add head="),
        (
            "@plbench.register_method('m')\nclass M(torch.nn.Module):\n"
            " def forward(s, z, y): ...\n def on_epoch_end(s): ...",
            "after_epoch, after_step, before_epoch",
        ),
        (
            "@plbench.register_method('m')\nclass M(torch.nn.Module):\n"
            " def forward(s, z, y): ...\n def befor_epoch(s): ...",
            "Did you mean before_epoch",
        ),
        (
            "@plbench.register_method('m')\nclass M(torch.nn.Module):\n def training_step(s, x, y, logits_ema): ...",
            "network_ema",
        ),
        ("plbench.register_recipe('r', base='prob')", "Did you mean probe"),
        ("plbench.register_recipe('r', base='probe', epoch=3)", "Did you mean epochs"),
        ("plbench.register_recipe('probe', base='demo')", "already taken"),
        ("plbench.register_metric('mAP')", "already taken"),
        ("plbench.register_group('an', ['ai'])", "already taken"),
        ("plbench.register_augmentation('a')(lambda image, size: image)", "function of one image"),
    ],
)
def test_a_slip_gets_the_list_of_what_exists(tmp_path, body, expected):
    with pytest.raises(plbench.InputError, match=expected):
        tiny_grid(tmp_path, "m", plugins=write_plugin(tmp_path, body))


def test_views_come_with_their_maps_and_their_true_geometry(tmp_path):
    """Each pixel holds its own position, and the head passes the pixels on."""
    across, down = np.meshgrid(np.arange(32) * 8, np.arange(32) * 8)
    images = np.stack([np.stack([across, down, across * 0], axis=-1).astype(np.uint8)] * 12)
    split = plbench.Split(images, np.tile(np.array([[1, -1], [-1, 1]], np.int8), (6, 1)))
    plbench.register_dataset("ramps")(lambda: plbench.Dataset(["a", "b"], split, split))
    seen, pixels = [], []

    @plbench.register_method("viewer", views={"crop": "random-crop", "again": "random-crop"})
    def viewer(logits, labels, *, views, logits_strong):
        assert list(views) == ["weak", "crop", "again"] and torch.equal(views["weak"].logits, logits)
        for view in views.values():
            torch.testing.assert_close(view.maps.mean(dim=(2, 3)), view.logits)
        seen.append(views)
        return sum(view.maps.square().mean() for view in views.values())

    normalise = streams.Normaliser.__call__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            streams.Normaliser, "__call__", lambda self, given: normalise(self, pixels.append(given) or given)
        )
        results = plbench.run_grid(
            "viewer", "full", datasets="ramps", recipe="demo", overrides={"epochs": 1}, devices="cpu", out=tmp_path
        )
    assert results["status"][0] == "done", results["reason"][0]
    for view, given in zip(seen[0].values(), [pixels[0], pixels[3], pixels[2]], strict=True):
        (left, right), (top, bottom) = given[:, 0, 0, [0, -1]].T / 8, given[:, 1, [0, -1], 0].T / 8
        assert torch.equal(view.flipped, left > right) and 0 < view.flipped.sum() < 12
        corners = torch.stack([left.minimum(right), top, left.maximum(right) + 1, bottom + 1], dim=1)
        torch.testing.assert_close(32 * view.boxes, corners, atol=0.01, rtol=0)
    assert not torch.equal(seen[0]["crop"].boxes, seen[0]["again"].boxes)
    assert "cache_features=false" in tiny_grid(tmp_path, "viewer", **PROBE)["reason"][0]


OWN = """
plbench.register_recipe("short", base="demo", epochs={}, augmentation="dim")
plbench.register_augmentation("dim")(lambda image: (image[:, :20] * torch.rand(1) * {}).byte())
plbench.register_metric("p-at-1")(lambda z, y: 100 * (y[range(len(z)), z.argmax(1)] == 1).mean())
"""


def test_a_users_recipe_and_augmentation_are_part_of_a_cells_identity(tmp_path, command):
    def run(*values, **arguments):
        plugin, sizes = (
            write_plugin(tmp_path, OWN.format(*values)),
            {"shapes.train_images": 40, "shapes.test_images": 20},
        )
        frame = plbench.run_grid(
            "an", "bdl", recipe="short", plugins=plugin, overrides=sizes, out=tmp_path, **arguments
        )
        assert frame["status"][0] == "done" and frame["epoch"][0] == values[0] - 1, frame["reason"][0]
        return frame["id"][0]

    ids = [run(*values, devices="cpu") for values in ((2, 1.0), (2, 0.5), (1, 0.5), (2, 1.0))]
    assert len(set(ids)) == 3 and command("leaderboard", tmp_path)[1].count("recipe version") == 6
    assert "short" in command("list", "recipes")[1] and "dim" in command("list", "augmentations")[1]
    assert "Unknown augmentation" in command("run", "--methods", "an", "--set", "augmentation=dimm")[2]


@pytest.mark.slow
def test_workers_need_no_registry_and_export_finds_the_plugin(tmp_path):
    arguments = {
        "recipe": "short",
        "plugins": write_plugin(tmp_path, OWN.format(2, 1.0)),
        "overrides": {"validation": 0.3},
    }
    assert set(tiny_grid(tmp_path, "an", seeds=[0, 1], devices="cpu,cpu", **arguments)["status"]) == {"done"}
    result = run_process(*PLBENCH, "export", tmp_path, "--out", tmp_path / "model")
    assert result.returncode == 0, result.stderr


def test_new_metrics_come_from_the_stored_scores(tmp_path, command):
    tiny_grid(tmp_path, "an,ai", "partial", {"initial_bias": 1}, proportions=[0.1], seeds=[0, 1])
    plugin = write_plugin(tmp_path, OWN.format(1, 1))
    table = command("leaderboard", tmp_path, "--plugin", plugin)[1]
    row = plbench.load_results(tmp_path, metrics="P_at_1,of1-top3").iloc[0]
    stored = stored_arrays(row["folder"])
    logits, truth = torch.tensor(stored["test/raw/2"]), stored["test/labels"] == 1
    top = torch.zeros_like(logits).scatter(1, logits.topk(3).indices, 1) * (logits >= 0)
    assert top.any() and row["OF1-top3"] == pytest.approx(100 * f1_score(truth, top, average="micro"))
    assert row["p-at-1"] == pytest.approx(100 * np.take_along_axis(truth, logits.argmax(1, True).numpy(), 1).mean())
    mean = plbench.load_results(tmp_path).groupby("method")["p-at-1"].mean()["ai"]
    assert "p-at-1" in table and f"{mean:.2f}" in table
    assert plbench.compare(tmp_path, "an", metric="p-at-1").set_index("method")["score"]["ai"] == pytest.approx(mean)


def test_a_setting_gets_names_and_may_take_sparse_labels():
    labels = csr_array(np.array([[1, -1], [0, 1]], np.int8))
    split = plbench.Split(["x/cat.jpg", "x/dog.jpg"], labels)

    @plbench.register_setting("by-name", sparse=True)
    def by_name(labels, *, image_names, class_names):
        assert not isinstance(labels, np.ndarray)
        return labels * np.array([[name in image for name in class_names] for image in image_names])

    visible = SETTINGS.get("by-name").hide(plbench.Dataset(["cat", "dog"], split, split), None, 0, {})
    assert visible.toarray().tolist() == [[1, 0], [0, 1]]
