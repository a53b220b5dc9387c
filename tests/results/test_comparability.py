"""Files count by their content, and what cannot be scored is left out and named."""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import average_precision_score

import plbench
from plbench.data.dataset import DATASETS
from plbench.datasets.shapes import shapes
from plbench.method.registry import METHODS
from plbench.training import cache
from tests.boards import cells_of
from tests.helpers import PROBE, PROJECT, TINY, assert_same_scores, flags, tiny_grid, write_plugin

SHORT = {"epochs": 1}
SOURCE = shapes(train_images=43, test_images=21)


@pytest.fixture(autouse=True)
def in_scratch(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def own_grid(dataset, out="runs", method="an", **arguments):
    values = {"epochs": 2, "image_size": 32, "batch_size": 16, **arguments.pop("overrides", {})}
    return plbench.run_grid(
        method, "full", datasets=dataset, overrides=values, devices="cpu", out=out, **PROBE, **arguments
    )


@pytest.mark.parametrize("setting", ["bdl", "imported"])
def test_an_edited_blocks_file_or_mask_makes_another_table(command, setting):
    means = []
    for blocks, seeds in ((2, [0, 1, 2]), (12, [3, 4])):  # no seed in common, whose masks would give it away
        if setting == "bdl":
            Path("file.json").write_text(json.dumps({str(at): SOURCE.classes[at::blocks] for at in range(blocks)}))
        else:
            sizes = flags({name: TINY[name] for name in TINY if "." in name})
            hiding = ["--settings", "partial", "--proportions", 1 / blocks]
            command("inspect", "shapes", *sizes, *hiding, "--export-masks", "masks")
            next(Path("masks").iterdir()).rename("file.json")
        values = {"bdl.blocks_file" if setting == "bdl" else "imported.file": "file.json", **SHORT}
        means.append(tiny_grid("runs", "an", setting, values, seeds=seeds, **PROBE)["mAP"].mean())
    tables = cells_of(command("leaderboard", "runs")[1]).values()
    assert [float(lines[1][1].split()[0]) for lines, _ in tables] == pytest.approx(means, abs=0.006)


def test_edited_class_groups_get_their_own_maps():
    def register(names):
        groups = {"some": names}

        DATASETS.forget_module(__name__)
        dataset = plbench.Dataset(SOURCE.classes, SOURCE.train, SOURCE.test, class_groups=groups)
        plbench.register_dataset("grouped")(lambda: dataset)

    register(SOURCE.classes[:8])
    before = own_grid("grouped")
    register(SOURCE.classes[8:])
    after, fresh = own_grid("grouped"), own_grid("grouped", "fresh")
    assert before["mAP some"][0] != after["mAP some"][0] == fresh["mAP some"][0]
    assert plbench.load_results("runs")["mAP some"][0] == fresh["mAP some"][0]
    assert after["seconds"][0] == before["seconds"][0]  # it was not trained again


def test_an_image_that_changes_after_planning_never_reaches_the_cache(empty_cache, monkeypatch):
    paths = [Path(f"{row}.png").absolute() for row in range(43)]
    for path, image in zip(paths, SOURCE.train.images, strict=True):
        Image.fromarray(image).save(path)
    dataset = plbench.Dataset(SOURCE.classes, plbench.Split(paths, SOURCE.train.labels), SOURCE.test)
    plbench.register_dataset("files")(lambda: dataset)
    original, extract = paths[40].read_bytes(), cache._extract
    with monkeypatch.context() as patch:
        patch.setattr(cache, "_extract", lambda *given: (shutil.copy(paths[0], paths[40]), extract(*given)))
        assert "40.png has changed since the grid was planned" in str(own_grid("files")["reason"][0])
    paths[40].write_bytes(original)
    own_grid("files")
    shutil.rmtree(empty_cache)
    own_grid("files", "fresh")
    assert_same_scores("fresh", "runs")


def test_features_that_are_damaged_at_the_same_size_are_named_and_rebuilt(empty_cache, capsys):
    tiny_grid("clean", "an", **PROBE)
    path = max(empty_cache.glob("features/*.bin"), key=lambda path: path.stat().st_size)
    path.write_bytes(bytes(2000) + path.read_bytes()[2000:])
    tiny_grid("rebuilt", "an", **PROBE)
    assert f"{path} are damaged" in capsys.readouterr().err
    assert_same_scores("clean", "rebuilt")


def test_a_class_with_no_known_negative_is_left_out_and_named_everywhere(command):
    labels = SOURCE.test.labels.copy()
    labels[:, 0] = np.arange(21) % 2
    dataset = plbench.Dataset(SOURCE.classes, SOURCE.train, plbench.Split(SOURCE.test.images, labels))
    plbench.register_dataset("lopsided")(lambda: dataset)
    (row,) = own_grid("lopsided", overrides={"validation": 0.3}).itertuples()
    with np.load(Path(row.folder) / "scores.npz") as arrays:
        logits = arrays["test/raw/1"]
    scored = [column for column in range(1, 24) if (labels[:, column] == 1).any()]
    expected = 100 * np.mean([average_precision_score(labels[:, at] == 1, logits[:, at]) for at in scored])
    assert row.mAP == pytest.approx(expected)

    named = f"unscored, for want of a known test positive or negative: {SOURCE.classes[0]}"
    assert named in command("leaderboard", "runs")[1]
    assert (
        "known validation positive or negative" in command("leaderboard", "runs", "--select", "partial-validation")[1]
    )
    assert command("export", "runs", "--out", "model")[0] == 0 and named in Path("model/README.md").read_text()

    def write(name, rows):
        lines = [",".join(["image", *SOURCE.classes]), *(f"{at}.jpg,{','.join(own)}" for at, own in enumerate(rows))]
        Path(name).write_text("\n".join(lines))

    write("scores.csv", logits.astype(str))
    write("labels.csv", np.array(["", "1", "0"])[labels])
    found = json.loads(command("score", "--scores", "scores.csv", "--labels", "labels.csv", "--json")[1])
    assert found["mAP"] == pytest.approx(expected) and SOURCE.classes[0] in found["unscored"]


def test_released_records_with_such_a_class_are_corrected_or_marked(command):
    shutil.copytree(PROJECT / "tests/release/64e3450/lopsided", "runs")
    (cell,) = Path("runs/cells").iterdir()
    with np.load(cell / "scores.npz") as arrays:
        logits, labels = arrays["test/raw/1"], arrays["test/labels"]
    expected = 100 * np.mean([average_precision_score(labels[:, at] == 1, logits[:, at]) for at in (1, 2)])
    stored = json.loads((cell / "record.json").read_text())["evaluations"][-2]["test"]["mAP"]
    assert stored == pytest.approx((100 + 2 * expected) / 3)
    assert plbench.load_results("runs")["mAP"][0] == pytest.approx(expected)
    assert "Corrected: " in (table := command("leaderboard", "runs")[1]) and "negative: red" in table
    (cell / "scores.npz").unlink()
    assert "may be too high" in command("leaderboard", "runs")[1]


@pytest.mark.parametrize("suite", ["sr-st-table2", "sr-st-table5", "sr-st-table6"])
def test_the_sr_st_suites_treat_voc_and_vg_as_the_authors_do(suite):

    values = tomllib.loads((Path(plbench.__file__).parent / f"suites/{suite}.toml").read_text())["set"]
    assert values == {"voc2007": {"difficult": "unknown"}, "vg200": {"keep_without_positive": True}}


@pytest.mark.slow
def test_a_linear_head_as_the_docs_show_it_starts_like_the_built_in_classifier(command):
    page = (PROJECT / "docs/plugins.md").read_text(encoding="utf-8")
    example = page.partition("## A method with a head")[2].partition("```python\n")[2].partition("```")[0]
    plugin = write_plugin(".", example.replace("maps.amax(", "maps.mean("))
    frame = tiny_grid("runs", "max-pooled+an,an", plugins=plugin, overrides={"precision": "float32"}, **PROBE)
    assert frame["mAP"][0] == pytest.approx(frame["mAP"][1], abs=0.05)

    from plbench.conformance import advice

    assert not advice(METHODS.get("max-pooled"))
    write_plugin(".", "\n".join(line for line in example.splitlines() if "zeros_" not in line))
    assert "starts at random weights" in command("check", "max-pooled", "--plugin", plugin)[1]


def test_a_mistyped_method_in_a_suite_gets_near_matches_and_a_newer_suite_refuses_it(command):
    def run(version, row):
        Path("suite.toml").write_text(
            f"version = {version}\ndatasets = 'shapes'\nsettings = 'bdl'\nrows = ['an', {row}]"
        )
        return command("run", "--suite", "suite.toml", "--dry-run", *flags(TINY))

    status, _, errors = run(1, "'spcl'")
    assert status == 0 and "did you mean splc" in errors
    status, _, errors = run(2, "'spcl'")
    assert status == 2 and "Did you mean splc" in errors and "quoted = true" in errors
    assert run(2, "{ method = 'theirs', quoted = true }")[0] == 0
