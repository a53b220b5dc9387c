"""The rules that make the numbers worth trusting, and the refusal of bad input."""

import json
import random

import numpy as np
import pytest
import torch

import plbench
from plbench.datasets.shapes import shapes
from plbench.results.reading import read_results

from .boards import without_details
from .helpers import PROBE, TINY, assert_same_scores, checkpoints, flags, tiny_grid


def test_a_grid_prints_its_tables_and_a_second_run_skips_its_cells(tmp_path, command):
    arguments = ["run", "--methods", "apl,splc", "--settings", "bdl,partial", *flags(TINY), "--out", tmp_path]
    status, output, progress = command(*arguments)
    assert status == 0 and "8 to run" in progress and "recipe demo" in progress
    assert "### mAP on Shapes, block-diagonal and partial labels" in output and "Average" in output
    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("cells/*/*.*") if path.name != ".lock"}
    assert {path.name for path in written} == {"record.json", "scores.npz"}
    assert command(*arguments)[:2] == (0, output) and output == without_details(command("leaderboard", tmp_path)[1])
    assert written == {path: path.stat().st_mtime_ns for path in written}

    results = plbench.load_results(tmp_path)
    assert len(results) == 8 and results["proportion"].isna().sum() == 2
    assert results.groupby(["setting", "proportion"], dropna=False)["mask_hash"].nunique().tolist() == [1] * 4
    assert results[["mAP", "CP", "CR", "CF1", "OP", "OR", "OF1"]].stack().between(0, 100).all()
    assert (plbench.load_results(tmp_path, weights="ema")["id"] == results["id"]).all()


def test_a_dry_run_lists_the_cells_and_writes_nothing(tmp_path, command, empty_cache):
    arguments = ["--methods", "ll,sr-st", "--seeds", "0,1", "--recipe", "probe", "--backbone", "small-cnn"]
    status, output, _ = command("run", *arguments, *flags(TINY), "--out", tmp_path / "out", "--dry-run")
    assert status == 0 and output.count("| to run") == 32 and "in 2 cohorts" in output
    features = (4 * 43 + 21) * 64 * (28 * 28 * 2 + 4)
    assert "Estimated time" in output and f"{features / 1e6:.1f} MB of cached features" in output
    assert not (tmp_path / "out").exists() and not list(empty_cache.glob("features/*"))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--methods", "apll"], ["'apll'", "Did you mean apl", "splc"]),
        (["--methods", ","], ["--methods is empty"]),
        (["--settings", "bld"], ["'bld'", "bdl"]),
        (["--datasets", "coco"], ["coco2014"]),
        (["--datasets", "coco2014", "--data-root", "no/such"], ["no/such", "--data-root"]),
        (["--datasets", "voc2012", "--data-root", "."], ["VOCdevkit/VOC2012", "--data-root"]),
        (["--recipe", "prob"], ["'prob'", "probe"]),
        (["--proportions", "10,50"], ["10,50", "0.1 for 10 %"]),
        (["--proportions", "0"], ["above 0"]),
        (["--proportions", "nan"], ["above 0"]),
        (["--seeds", "1.5"], ["'1.5'", "--seeds", "integer"]),
        (["--set", "epochs"], ["NAME=VALUE"]),
        (["--set", "epoch=3"], ["'epoch'", "Did you mean epochs"]),
        (["--set", "epochs=0"], ["'0'", "epochs", "greater than or equal to 1"]),
        (["--set", f"epochs={10**400}"], ["epochs", "less than or equal to 1000000"]),
        (["--set", "lr=fast"], ["'fast'", "lr", "number"]),
        (["--set", "lr=1", "--set", "lr=2"], ["two values"]),
        (["--set", "optimizer=lion"], ["'lion'", "'adamw', 'adam' or 'sgd'"]),
        (["--set", "freeze=stage7"], ["stage7", "stage1"]),
        (["--set", "apl.tau=0.5"], ["'tau'", "tau_top"]),
        (["--set", "apl.tau_top=1.5"], ["'1.5'", "apl.tau_top", "less than or equal to 1"]),
        (["--set", "apl.tau_top=0.1"], ["tau_bottom", "0.1"]),
        (["--set", "splc.tau=0.7"], ["splc is not in this grid"]),
        (["--methods", "sr-st", "--set", "sr-st.tau=0.5"], ["sr-st.tau", "greater than 0.5"]),
        (["--recipe", "probe", "--set", "freeze=stage3"], ["cache_features=false"]),
        (["--backbone", "resnet18.a1_in1"], ["Did you mean resnet18.a1_in1k"]),
        (["--weights", "no/such.pt"], ["no/such.pt", "not a file"]),
        (["--plugin", "no/such.py"], ["no/such.py", "does not exist"]),
        (["--plugin", "no_such_module"], ["no_such_module", "failed to load"]),
        (["--devices", "99"], ["'99'", "cpu"]),
        (["--devices", "cpu,cpu,cpu", "--devices-per-cell", "2"], ["does not divide"]),
        (["--launcher", "ray"], ["'ray'", "slurm"]),
        (["--slurm", "partition=gpu"], ["--launcher slurm"]),
        (["--launcher", "slurm", "--slurm", "partiton=gpu"], ["Did you mean partition"]),
        (["--launcher", "slurm", "--slurm", "partition=a\nrm x"], ["slurm.partition"]),
        (["--out", __file__], ["--out"]),
    ],
)
def test_bad_input_stops_the_run_with_one_clear_message(tmp_path, command, arguments, expected):
    status, output, message = command("run", "--methods", "apl", "--out", tmp_path / "out", *arguments)
    assert (status, output) == (2, "")
    assert all(part in message for part in expected), message
    assert message.count("\nError: ") <= 1 and not (tmp_path / "out").exists()


def test_hidden_labels_are_out_of_reach_and_the_test_split_chooses_nothing(tmp_path):
    source = shapes(train_images=43, test_images=21)
    visible = np.random.default_rng(0).random(source.train.labels.shape) < 0.3

    @plbench.register_setting("fixed")
    def fixed(labels):
        return labels * visible

    @plbench.register_dataset("twisted")
    def twisted(*, twist: bool = False):
        train = np.where(visible | (not twist), source.train.labels, -source.train.labels)
        test = source.test.labels[::-1] if twist else source.test.labels
        return plbench.Dataset(
            source.classes, plbench.Split(source.train.images, train), plbench.Split(source.test.images, test)
        )

    weights = []
    for twist in (False, True):
        out, overrides = tmp_path / str(twist), {"twisted.twist": twist, "epochs": 3}
        methods = ["apl", "ll-cp", "selective", "sr-st"]
        plbench.run_grid(
            methods, "fixed", datasets="twisted", recipe="demo", overrides=overrides, out=out, keep_checkpoints=True
        )
        weights.append([state["weights"] for _, state in sorted(checkpoints(out).items())])
    assert len(weights[0]) == 4
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_one_seed_is_one_world(tmp_path):
    seen = {}

    def spy(name):
        @plbench.register_method(name)
        def method(logits, labels, indices):
            seen.setdefault(name, []).append([logits.tolist(), labels.tolist(), indices.tolist(), torch.rand(1).item()])
            return 0 * logits.sum()

    for name in "abc":
        spy(name)
    tiny_grid(tmp_path, ["sr-st", "a", "apl", "b"])
    tiny_grid(tmp_path, ["c"], seeds=[1])
    assert seen["a"] == seen["b"]
    assert all(ours != theirs for ours, theirs in zip(seen["a"][0], seen["c"][0], strict=True))
    orders = [[index for step in seen["a"][epoch * 3 : epoch * 3 + 3] for index in step[2]] for epoch in range(2)]
    assert orders[0] != orders[1] and sorted(orders[0]) == sorted(orders[1]) == list(range(43))


def test_a_grid_leaves_the_callers_random_state_and_threads_alone(tmp_path):
    def state():
        return (
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
            random.getstate(),
            torch.get_num_threads(),
        )

    before = state()
    tiny_grid(tmp_path, "sr-st")
    assert state() == before


def test_selective_runs_its_first_stage_on_the_same_mask_and_ai_reuses_it(tmp_path, command):
    tiny_grid(tmp_path, "selective")
    assert list(plbench.load_results(tmp_path)["method"]) == ["selective"]
    stage, selective = (json.loads(path.read_text()) for path in sorted(tmp_path.glob("cells/*/record.json")))
    assert stage["mask"] == selective["mask"] and selective["method"]["first_stage"] == stage["id"]
    assert len(stage["prior"]) == 24
    assert "0 to run" in command("run", "--methods", "ai", "--settings", "bdl", *flags(TINY), "--out", tmp_path)[2]
    assert list(plbench.load_results(tmp_path)["method"]) == ["ai", "selective"]


def test_the_prior_is_the_first_stages_mean_prediction_on_the_training_images(tmp_path):
    source, given = shapes(train_images=43, test_images=21), []

    @plbench.register_dataset("mirror")
    def mirror():
        return plbench.Dataset(source.classes, source.train, source.train)

    @plbench.register_method("second", first_stage="ai")
    def second(logits, labels, prior):
        given.append(prior)
        return logits.sum()

    plbench.run_grid(["ai", "second"], "full", datasets="mirror", recipe="demo", overrides={"epochs": 2}, out=tmp_path)
    logits = np.load(next(tmp_path.glob("cells/ai-*/scores.npz")))["test/raw/1"]
    torch.testing.assert_close(given[0], torch.tensor(logits).sigmoid().mean(dim=0))


@pytest.mark.parametrize("arguments", [{}, PROBE], ids=["images", "features"])
def test_sgd_divides_a_summed_loss_by_the_entries_and_nothing_else(tmp_path, arguments):
    @plbench.register_method("averaged", reduction="mean")
    def averaged(logits, labels):
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, (labels == 1).float())

    tiny_grid(
        tmp_path, ["an", "averaged"], overrides={"optimizer": "sgd", "lr": 0.1}, keep_checkpoints=True, **arguments
    )
    torch.testing.assert_close(*(state["weights"] for state in checkpoints(tmp_path).values()))


def test_both_weights_are_scored_and_an_idle_average_is_named(tmp_path, command):
    arguments = ["--methods", "an", "--settings", "full", "--out", tmp_path, "--set", "ema_decay=0.9997"]
    _, output, message = command(
        "run", *arguments, *flags({**TINY, "shapes.train_images": 80, "batch_size": 2, "epochs": 5})
    )
    assert "200 steps" in message and "mostly the initial model (94%)" in message
    raw, ema = (plbench.load_results(tmp_path, weights=weights)["mAP"][0] for weights in ("raw", "ema"))
    assert raw != ema and f"{raw:.2f}" in output and f"{ema:.2f}" not in output
    assert f"{ema:.2f}" in command("leaderboard", tmp_path, "--weights", "ema")[1]


def test_results_from_a_newer_release_are_neither_misread_nor_overwritten(tmp_path):
    tiny_grid(tmp_path, "an")
    path = read_results([tmp_path])[0].folder / "record.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "version": 99}))
    for use in (plbench.load_results, lambda out: tiny_grid(out, "an")):
        with pytest.raises(plbench.InputError, match="newer plbench"):
            use(tmp_path)


def test_hardware_is_recorded_but_is_no_part_of_a_cell(tmp_path, monkeypatch):
    records = []
    for flags_of_cpu in ("avx2", "avx2 avx512_bf16"):
        monkeypatch.setattr("plbench.training.hardware._cpu_info", lambda field, text=flags_of_cpu: text)
        tiny_grid(tmp_path / flags_of_cpu, "an", overrides={"precision": "auto"})
        records += read_results([tmp_path / flags_of_cpu])
    assert [record.environment["precision"] for record in records] == ["float32", "bfloat16"]
    assert records[0].id == records[1].id
    assert_same_scores(tmp_path / "avx2", tmp_path / "avx2 avx512_bf16", atol=0.2)


@pytest.mark.parametrize("flag", ["--weights", "--plugin", "--datasets"])
def test_a_path_that_only_looks_like_a_home_folder_is_a_missing_file(tmp_path, command, flag):
    status, _, errors = command("run", "--methods", "an", flag, "~$nobody/file.csv", "--out", tmp_path)
    assert status == 2 and "~$nobody" in errors


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"methods": [shapes]}, "--methods takes names, not the type function"),
        ({"settings": [1]}, "--settings takes names"),
        ({"datasets": shapes}, "--datasets takes names"),
        ({"suite": "bdl-table1", "add_methods": shapes}, "--add-methods takes names"),
        ({"overrides": ["epochs=3"]}, "Bad overrides=.* a dict"),
        ({"sweep": "lr=1,2"}, "Bad sweep=.* a dict"),
        ({"launcher": "slurm", "slurm": "partition=gpu"}, "Bad slurm=.* a dict"),
        ({"overrides": {"lr": "[" * 100_000}}, "for lr"),
        ({"sweep": {"lr": "[" * 100_000}}, "for lr"),
    ],
)
def test_bad_arguments_from_python_are_input_errors(tmp_path, arguments, expected):
    with pytest.raises(plbench.InputError, match=expected):
        plbench.run_grid(**{"methods": "an", **arguments}, out=tmp_path)


def test_results_are_loaded_from_the_home_folder_that_a_grid_wrote_to(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    written = tiny_grid("~/runs", "an", plugins=None)
    assert plbench.load_results("~/runs")["id"].tolist() == written["id"].tolist()


def test_a_record_that_lacks_a_part_is_named_and_left_out(tmp_path, capsys):
    tiny_grid(tmp_path, "an")
    (path,) = tmp_path.glob("cells/*/record.json")
    record = json.loads(path.read_text())
    for part in ("mask", "status", "reason", "training_revision", "epochs"):
        path.write_text(json.dumps({name: value for name, value in record.items() if name != part}))
        assert plbench.load_results(tmp_path).empty
        assert "is damaged" in capsys.readouterr().err
