"""Suites: their grids, their tables, and the files that users write."""

import json
import shlex

import numpy as np
import pytest

import plbench
from plbench.leaderboards.papers import published_tables
from plbench.method.registry import METHODS
from plbench.results.reading import read_results
from plbench.results.reproduce import command_for
from plbench.results.runs import read_suite_runs
from plbench.suites.suite_files import built_in_suites, open_suite
from tests.boards import cells_of, made_up_score, pretend, without_details
from tests.helpers import TINY, flags, plan, tiny_grid, write_plugin

SUITES = list(built_in_suites())
SHRUNK = ["--datasets", "shapes", "--recipe", "demo", "--devices", "cpu", *flags({**TINY, "epochs": 1})]
MINE = """
@plbench.register_method("mine")
def mine(logits, labels, weight: float = 1.0):
    return weight * F.binary_cross_entropy_with_logits(logits, (labels == 1).float(), reduction="sum")
"""


def first_table(command, *arguments):
    status, output, message = command("leaderboard", *arguments)
    assert status == 0, message
    return next(iter(cells_of(output).values()))


@pytest.mark.parametrize("name", SUITES)
def test_a_dry_run_needs_no_data(name, tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, output, _ = command("run", "--suite", name.upper().replace("-", "_"), "--dry-run")
    suite = open_suite(name).table
    listed = {line.split("|")[4].strip() for line in output.splitlines() if line.startswith("| ")} - {"method"}
    assert status == 0 and listed == {method for row in suite.rows for method in row.method}
    assert ("--data-root" in output) == (not suite.rows or any(method in METHODS.all() for method in listed))
    assert not list(tmp_path.iterdir())


def test_a_dry_run_estimates_what_it_can(tmp_path, command):
    arguments = ["--suite", "bdl-table5", "--datasets", "shapes,voc2012", "--recipe", "demo", "--data-root", tmp_path]
    output = command("run", *arguments, "--dry-run", "--out", tmp_path / "out")[1]
    assert "6 cells, 6 to run" in output and "Estimated time" in output
    assert output.count("needs data") == 6 and "Needs voc2012" in output and not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def shrunk_out(tmp_path_factory):
    return tmp_path_factory.mktemp("shrunk")


@pytest.mark.slow
@pytest.mark.parametrize("name", SUITES)
def test_every_suite_runs_shrunk_onto_the_built_in_data(name, shrunk_out, command):
    suite = open_suite(name).table
    narrowed = ["--proportions", "0.3,0.9"] if len(suite.proportions) > 3 else []
    if "imported" in suite.settings:  # the list is of COCO's images
        narrowed += ["--settings", "single-positive"]
    if any("vlpl" in row.method for row in suite.rows):
        narrowed += ["--set", "vlpl.clip_model=clip-vit-tiny"]
    status, output, _ = command("run", "--suite", name, *SHRUNK, *narrowed, "--out", shrunk_out)
    (lines, caption), *quoted = cells_of(output).values()
    has_results = not any(backbone.startswith("clip-") for backbone in suite.backbones)
    verdict = "NOT the paper's experiment.\n- It departs:" if has_results else "with no result yet"
    assert status == 0 and verdict in caption and ("data shapes, not" in caption) == has_results
    assert len(quoted) == bool(published_tables()[name].figures) and "paper" not in str(lines)
    for row in suite.all_rows:
        line = next(line for line in lines if any(text.replace("\\", "").startswith(row.label) for text in line[:2]))
        if any(backbone.startswith("clip-") for backbone in (row.backbone or "", *suite.backbones)):
            assert any("declined" in text for text in line)  # tests/methods/test_clip.py runs these on a tiny CLIP
            continue
        assert any(character.isdigit() for character in line[-1])


def test_every_row_of_every_suite_is_a_registered_method():
    names = {name for suite in built_in_suites() for row in open_suite(suite).table.rows for name in row.method}
    assert {method.name for method in METHODS.expand(names)} == names


def test_the_grid_is_exactly_the_tables(tmp_path):
    records = read_results([pretend(tmp_path, suite="bdl-table5")])
    found = {(record.dataset.name, record.setting.proportion, record.method.name) for record in records}
    shares = {"voc2012": 0.11, "coco2014": 0.1, "nuswide": 0.16}
    assert len(records) == 18 and found == {
        (data, share, method) for data in shares for share in (None, shares[data]) for method in ("pasl", "hpl", "apl")
    }
    assert all(own.recipe.name == "bdl-paper" and not own.recipe.changed for own in records)


def test_the_openimages_recipe(tmp_path):
    records = read_results([pretend(tmp_path, suite="sr-st-table4", methods="sr-st,csl")])
    assert len(records) == 2
    assert all(own.recipe.changed == {"batch_size": 64, "epochs": 15, "image_size": 224} for own in records)
    assert [own.method.options.get("lambda_u") for own in records] == [None, 0.1]


def test_a_suites_cells_are_those_of_a_plain_grid(tmp_path):
    results = tiny_grid(tmp_path, "pasl,hpl,apl", suite="bdl-table5", datasets="shapes", recipe="demo")
    assert set(results["id"]) == {cell.id for cell in plan(["pasl", "hpl", "apl"], TINY)}


def test_published_figures_stand_beside_ours(tmp_path, command):
    lines, caption = first_table(command, pretend(tmp_path, suite="bdl-table1"))
    assert "- Follows the protocol of Table 1 of Shen et al. (2024)" in caption and "quoted" in caption
    found = {(line[0], line[1]): line[2:] for line in lines}
    assert found["Backbone", "Method"][3:6] == ["COCO 2014: mAP", "CF1", "OF1"]
    assert found["TResNet-L", "APL"][3] == "61.00 [78.25 (-17.25)]"
    assert found["ResNet-101", "APL-EMA"][8] == "59.50 [72.70 (-13.20)]"
    assert found["ResNet-101", "Selective"][0] == "<u>67.00</u> [78.72 (-11.72)]"
    assert found["ResNet-101", "MLdecoder"][0].startswith("**68.00** [")


def test_narrowed_runs_in_two_folders_fill_one_table(tmp_path, command):
    suite = {"suite": "sr-st-table5", "methods": "sr-st"}
    pretend(tmp_path / "a", datasets="coco2014", proportions=[0.1, 0.9], **suite)
    lines, caption = first_table(command, tmp_path / "a")
    # The paper's average is over nine proportions, so it has no place beside one over two.
    assert lines[1] == ["SR-ST", "64.50 [77.2 (-12.70)]", "72.50 [82.7 (-10.20)]", "68.50"]
    assert "EMA weights" in caption
    assert "data coco2014 only; proportion 10%, 90% only" in caption and "without SSGRL" in caption
    pretend(tmp_path / "b", datasets="coco2014", proportions=[0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8], **suite)
    pretend(tmp_path / "b", datasets="coco2014", proportions=[0.1], suite="sr-st-table5", methods="csl")
    lines, caption = first_table(command, tmp_path / "a", tmp_path / "b")
    assert lines[2][-1] == "68.50 [81.0 (-12.50)]" and "proportion" not in caption.partition(". No full")[0]
    assert lines[1][1:3] == ["**68.50** [67.0 (+1.50)]", "missing [72.4]"]
    assert lines[1][-1] == "incomplete [76.3]"


def test_overrides_are_departures_and_keep_their_own_table(tmp_path, command):
    pretend(tmp_path, suite="bdl-table3")
    pretend(tmp_path, suite="bdl-table3", overrides={"epochs": 2}, backbone="resnet18", written="2025")
    tables = cells_of(command("leaderboard", tmp_path)[1])
    assert [title.partition("labels ")[2] for title in tables] == [
        r"\[as declared\]",
        r"\[backbone resnet18; set epochs=2\]",
    ]
    assert "NOT the paper's experiment.\n- It departs: backbone resnet18; set epochs=2" in list(tables.values())[1][1]
    assert "reproduc" not in str(tables)


def test_the_best_of_three_says_on_what_it_was_chosen(tmp_path, command):
    arguments = {"suite": "bdl-table1", "methods": "ll", "datasets": "voc2012", "backbone": "resnet101.tv_in1k"}
    scores = {"ll-r": 50, "ll-ct": 70, "ll-cp": 60}
    pretend(tmp_path / "a", lambda cell: scores[cell.method.name], **arguments)
    lines, caption = first_table(command, tmp_path / "a")
    assert lines[1][:3] == ["LL (oracle)", "70.00 [87.24 (-17.24)]", "69.00 [82.16 (-13.16)]"]
    assert "on test mAP (ORACLE" in caption
    pretend(tmp_path / "b", lambda cell: scores[cell.method.name], overrides={"validation": 0.2}, **arguments)
    lines, caption = first_table(command, tmp_path / "b")
    assert lines[1][:2] == ["LL", "50.00 [87.24 (-37.24)]"] and "on partial validation labels" in caption
    pretend(tmp_path / "c", lambda cell: {**scores, "ll-ct": "failed"}[cell.method.name], **arguments)
    assert first_table(command, tmp_path / "c")[0][1][1] == "60.00 (2 of 3 methods) [87.24]"


def test_missing_failed_and_declined_cells_show_as_such(tmp_path, command):
    def score(cell):
        fates = {("pasl", 0): "failed", ("pasl", 1): "failed", ("hpl", 0): "declined", ("hpl", 1): "declined"}
        return (fates | {("apl", 1): None}).get((cell.method.name, cell.seed), made_up_score(cell))

    pretend(tmp_path, score, suite="bdl-table5", datasets="voc2012", settings="bdl", seeds=[0, 1])
    lines, caption = first_table(command, tmp_path)
    expected = ["failed [90.47]", "declined [91.22]", "61.00 (1 of 2 seeds) [91.56]"]
    assert [line[1] for line in lines[1:]] == expected and "2 cells failed: pasl (it &lt;broke&gt;)" in caption


def test_a_row_fills_once_its_method_registers_and_its_own_recipe_is_not_ranked(tmp_path, command):
    if "sst" not in METHODS.all():
        plbench.register_method("sst")(lambda logits, labels: logits.sum())
    pretend(tmp_path, suite="sr-st-table6", datasets="voc2007", methods="sst,splc,csl")
    lines, caption = first_table(command, tmp_path)
    assert [line[:3] for line in lines[1:]] == [
        ["SPLC (EMA)", "<u>67.50</u> [90.4 (-22.90)]", "<u>64.50</u> [87.6 (-23.10)]"],
        ["SST ‡", "66.00 [90.4 (-24.40)]", "63.00 [91.3 (-28.30)]"],
        ["CSL (EMA)", "**72.50** [91.7 (-19.20)]", "**69.50** [82.9 (-13.40)]"],
    ]
    assert "‡ SST: Recipe sst-paper" in caption


def test_label_counts_come_from_the_masks(tmp_path, command):
    output = command("run", "--suite", "bdl-table6", "--datasets", "shapes", "--out", tmp_path)[1]
    masks = [cell.mask.visible for cell in plan(["an"], {}, settings=["partial", "bdl"], proportions=[0.1])]
    expected = [f"{100 * np.mean(known):.2f}" for mask in masks for known in (mask != 0, mask == 1)]
    assert next(iter(cells_of(output).values()))[0][1] == ["shapes", *expected] and expected[2] == "16.67"
    assert not read_results([tmp_path]) and without_details(command("leaderboard", tmp_path)[1]) == output


def test_supervised_sees_the_labelled_images_alone(tmp_path):
    seen = set()

    @plbench.register_method("watcher")
    def watcher(logits, labels):
        seen.update((labels != 0).sum(dim=1).tolist())
        return logits.sum()

    overrides = {"labelled_only": True, "epochs": 1, "batch_size": 4}
    tiny_grid(tmp_path, "watcher", "semi-supervised", overrides, proportions=[0.3, 0.7])
    assert seen == {24} and [record.cost.steps for record in read_results([tmp_path])] == [3, 8]  # 13 and 30


def test_a_users_row_and_a_users_suite(tmp_path, command):
    plugin = write_plugin(tmp_path, MINE)
    arguments = [*SHRUNK, "--plugin", plugin, "--out", tmp_path / "runs"]
    output = command("run", "--suite", "bdl-table3", "--methods", "apl", "--add-methods", "MINE", *arguments)[1]
    assert [line[0] for line in next(iter(cells_of(output).values()))[0]] == ["Method", "APL", "APL-EMA", "mine"]
    suite = tmp_path / "bdl-table1.toml"  # its name gives it no claim to the paper's figures
    text = 'version = 1\ndatasets = "shapes"\nsettings = ["bdl", "partial"]\nproportions = [0.5, 0.9]\naverage = true\n'
    text += 'rows = ["an", { method = "mine", each = { mine.weight = [1, 2] } }]\ngain = ["mine (weight=2)", "an"]\n'
    suite.write_text(text.replace("\n", "\r\n"), encoding="utf-16")
    lines, caption = first_table(command, pretend(tmp_path / "own", suite=suite))
    assert lines[0] == ["Method", "Shapes: Block-diagonal", "Partial: 50%", "90%", "Average"]
    assert lines[1] == ["AN", "60.00", "65.00", "69.00", "67.00"]  # third, behind two that tie
    assert [line[0] for line in lines[2:4]] == ["mine (weight=1)", "mine (weight=2)"]
    assert lines[4] == ["Gain", *["+2.00"] * 4] and "Run as its suite declares." in caption


GOOD = 'version = 1\ndatasets = "shapes"\nsettings = "bdl"\n'


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("rows = [", "cannot be read"),
        ('rows = ["an"]', "version = 2"),
        ("version = 3", "newer plbench"),
        (GOOD, "no rows"),
        (GOOD + 'row = ["an"]', "Did you mean rows"),
        (GOOD + 'rows = [{ methods = "an" }]', "Did you mean method"),
        (GOOD + 'rows = ["an", "an"]', "two rows are called 'an'"),
        (GOOD + 'rows = ["an"]\nproportions = [10]', "`proportions #1` is 10"),
        (GOOD + 'rows = ["an"]\nmetrics = ["map"]', "Unknown metric 'map'"),
        (GOOD + 'rows = ["an"]\nset = { epoch = 3 }', "Did you mean epochs"),
        (GOOD + 'rows = ["apl"]\nset = { alp.tau_top = 0.8 }', "Did you mean apl"),
        (GOOD.replace("shapes", "shape") + 'rows = ["an"]', "Did you mean shapes"),
    ],
)
def test_a_bad_suite_file_is_refused(tmp_path, command, text, expected):
    (tmp_path / "suite.toml").write_text(text)
    status, _, message = command("run", "--suite", tmp_path / "suite.toml", "--out", tmp_path / "out")
    assert status == 2 and expected in message and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], "Say what to run"),
        (["--suite", "bdl-table9"], "Did you mean bdl-table"),
        (["--suite", "gone.toml"], "does not exist"),
        (["--methods", "an", "--add-methods", "apl"], "--suite"),
        (["--suite", "bdl-table5", "--add-methods", "mien"], "Unknown method 'mien'"),
        (["--suite", "bdl-table5", "--set", "asl.clip=0"], "would have no effect"),
        (["--suite", "bdl-figure6", "--set", "APL.tau-top=0.8"], "a row for each value"),
        (["--suite", "bdl-table1", "--weights", "file.pt"], "Add --backbone"),
        (["--suite", "bdl-table6", "--methods", "an"], "trains nothing"),
        (["--suite", "bdl-table5"], "--data-root"),
        (["--methods", "an", "--wandb", "a/b/c"], "ENTITY/PROJECT"),
    ],
)
def test_bad_flags_are_refused(tmp_path, command, monkeypatch, arguments, expected):
    monkeypatch.chdir(tmp_path)
    status, _, message = command("run", *arguments)
    assert status == 2 and expected in message and not list(tmp_path.iterdir())


def test_a_damaged_or_newer_run(tmp_path, command):
    (path,) = pretend(tmp_path, suite="bdl-table3").glob("runs/*.json")
    content = json.loads(path.read_text())
    path.write_text(json.dumps({**content, "version": content["version"] + 1}))
    with pytest.raises(plbench.InputError, match="newer plbench"):
        read_suite_runs([tmp_path])
    path.write_text(json.dumps({**content, "slots": 3}))
    status, output, message = command("leaderboard", tmp_path)
    assert status == 0 and "is damaged" in message and "on Open Images V4 boxable, block-diagonal" in output


def test_suites_are_listed_and_one_can_be_shown_alone(tmp_path, command):
    assert all(name in command("list", "suites")[1] for name in SUITES[:2])
    pretend(tmp_path, suite="bdl-table3")
    pretend(tmp_path, methods="an", settings="full")
    assert len(cells_of(command("leaderboard", tmp_path)[1])) == 2
    assert len(cells_of(command("leaderboard", tmp_path, "--suite", "BDL_table3")[1])) == 1
    assert command("leaderboard", tmp_path, "--suite", "bdl-table1")[0] == 2


@pytest.mark.parametrize(
    "arguments",
    [
        {"methods": "selective,ll-r", "settings": "bdl", "overrides": {"bdl.per_image": 2, "ema_decay": None}},
        {"methods": "apl", "settings": "partial", "proportions": [0.11], "trials": 2, "seeds": [3]},
        {
            "methods": "an",
            "settings": "full",
            "sweep": {"lr_drop_epochs": [[1, 2], [3]]},
            "overrides": {"validation": 0},
        },
        {"methods": "an", "settings": "bdl", "recipe": "bdl-paper", "overrides": {"batch_size": 8, "lr": 1.2e-4}},
        {"suite": "sr-st-table3", "proportions": [0.5], "datasets": "voc2007"},
    ],
)
def test_the_command_plans_the_same_cell(tmp_path, command, arguments):
    from plbench.launch.launcher import Launch
    from tests.boards import stand_ins

    for record in read_results([pretend(tmp_path, **arguments)]):
        planned = []
        with stand_ins(), pytest.MonkeyPatch.context() as patch:
            patch.setattr(Launch, "train", lambda _, cells, planned=planned: planned.extend(cells) or {})
            assert command(*shlex.split(command_for(record))[1:], "--out", tmp_path)[0] == 0
        assert [cell.id for cell in planned] == [record.id]


@pytest.mark.slow
def test_a_real_shell_reproduces_a_cell_with_hostile_names_and_a_users_table(tmp_path, monkeypatch):
    from PIL import Image

    from tests.helpers import PLBENCH, run_process

    folder = tmp_path / "it's $(touch pwned), a folder"
    folder.mkdir()
    lines = ["image,cat,dog,split"]
    for number in range(24):
        Image.new("RGB", (16, 16), (10 * number, 0, 0)).save(folder / f"{number}.png")
        lines.append(f"{number}.png,{'YN'[number % 2]},{'YN?'[number % 3]},{'test' if number > 15 else 'train'}")
    (folder / "my table.csv").write_text("\n".join(lines))
    name = "=a|b;$(touch pwned)'<script>"
    write_plugin(folder, MINE.replace('"mine"', repr(name)), "my plugin.py")
    monkeypatch.chdir(folder)
    options = {"recipe": "demo", "overrides": {f"{name}.weight": 0.5, "epochs": 1, "validation": 0}, "devices": "cpu"}
    results = plbench.run_grid(name, datasets="my table.csv", label_values="Y,N,?", plugins="my plugin.py", **options)
    (record,) = read_results(["runs"])
    again = shlex.join(PLBENCH) + command_for(record).removeprefix("plbench")
    result = run_process("sh", "-c", again, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    columns = ["id", "method", "status"]
    assert plbench.load_results(tmp_path / "runs")[columns].equals(results[columns]) and results["status"][0] == "done"
    assert not list(tmp_path.rglob("pwned"))
