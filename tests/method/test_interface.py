"""What a method can declare beyond a loss: a head, a pass over the training set, mixing, and combinations."""

import json
import shlex

import numpy as np
import pytest
import torch

import plbench
from plbench.method.registry import METHODS
from plbench.results.reading import read_results
from plbench.results.reproduce import command_for
from tests.helpers import PROBE, TINY, assert_same_scores, checkpoints, flags, plan, scores, tiny_grid, write_plugin

HEAD_AND_MIXING = """
    class Hidden(torch.nn.Module):
        def __init__(self, num_features, num_classes, width: int = 12):
            super().__init__()
            self.hidden, self.last = torch.nn.Linear(num_features, width), torch.nn.Linear(width, num_classes)
            self.only_for_the_loss = torch.nn.Linear(width, num_classes)

        def forward(self, maps):
            hidden = self.hidden(maps.amax(dim=(2, 3))).tanh()
            return {"logits": self.last(hidden), "hidden": hidden.unflatten(1, (2, -1)), "peak": hidden.argmax(1)}

    @plbench.register_method("asks-for-all", head=Hidden)
    class AsksForAll(torch.nn.Module):
        def __init__(self, width):
            super().__init__()
            self.register_buffer("centre", torch.zeros(width))
            self.shift = torch.nn.Parameter(torch.zeros(width))

        def before_epoch(self, epoch, scan):
            self.centre.copy_(torch.cat([outputs["hidden"].flatten(1) for _, _, outputs in scan()]).mean(0))

        def forward(self, logits, labels, outputs, head):
            blend = outputs["hidden"].flatten(1).flip(0) - self.centre + self.shift
            again = head.last(blend) + head.only_for_the_loss(blend)
            return (F.softplus(-logits * labels) + F.softplus(-again * labels.flip(0))).sum()

    def pairs(labels, share: float = 0.7):
        itself, partner = torch.eye(len(labels)), torch.randperm(len(labels))
        return share * itself + (1 - share) * itself[partner], torch.maximum(labels, labels[partner])

    @plbench.register_method("pairs", mixing=pairs, composable=True)
    def paired(logits, labels):
        return F.softplus(-logits * labels).sum()
"""


def only(out, method):
    return next(arrays for cell, arrays in scores(out).items() if cell.startswith(f"{method.replace('+', '-')}-on-"))


def same(first, second, atol=0.0):
    return all(np.allclose(first[name], second[name], rtol=0, atol=atol) for name in first)


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments", [{"backbone": "test_convnext", "weights": "none"}, PROBE], ids=["images", "cache"]
)
def test_heads_scans_and_mixing_mean_the_same_on_two_processes(tmp_path, arguments):
    methods = ["asks-for-all", "pairs", "pairs+sr-st", "pairs+asks-for-all"]
    overrides = {"optimizer": "sgd", "lr": 0.03, "precision": "float32"}
    options = {"plugins": write_plugin(tmp_path, HEAD_AND_MIXING), "keep_checkpoints": True, **arguments}
    tiny_grid(tmp_path / "one", methods, overrides=overrides, **options)
    two = tiny_grid(tmp_path / "two", methods, overrides=overrides, devices="cpu,cpu", devices_per_cell=2, **options)
    assert list(two["status"]) == ["done"] * 4
    assert_same_scores(tmp_path / "one", tmp_path / "two", atol=2e-5)
    on_two = checkpoints(tmp_path / "two")
    for cell, state in checkpoints(tmp_path / "one").items():
        for part in ("weights", "method"):
            torch.testing.assert_close(on_two[cell][part], state[part], rtol=0, atol=2e-5)


def test_a_head_that_the_loss_calls_gets_the_gradient_that_it_would_in_the_network(tmp_path):
    class Linear(torch.nn.Module):
        def __init__(self, num_features, num_classes):
            super().__init__()
            self.last = torch.nn.Linear(num_features, num_classes)

        def forward(self, features):
            return {"logits": self.last(features), "features": features}

    @plbench.register_method("direct", head=Linear, pooled=True)
    def direct(logits, labels):
        return torch.nn.functional.softplus(-logits * labels).sum()

    @plbench.register_method("half-by-hand", head=Linear, pooled=True)
    def half_by_hand(logits, labels, outputs, head):
        return direct((logits + head.last(outputs["features"])) / 2, labels)

    tiny_grid(tmp_path, ["direct", "half-by-hand", "ai"], overrides={"optimizer": "sgd", "lr": 1.0})
    assert same(only(tmp_path, "direct"), only(tmp_path, "half-by-hand"), atol=1e-4)
    assert not same(only(tmp_path, "direct"), only(tmp_path, "ai"), atol=1e-2)


@pytest.mark.parametrize("arguments", [{"overrides": {"freeze": "stem"}}, PROBE], ids=["images", "cache"])
def test_mixing_moves_images_with_their_labels(tmp_path, arguments):
    """Reversing a batch changes nothing for a summed loss, unless images and labels part ways."""
    for name, flips_labels in (("reversed", True), ("mismatched", False)):

        def reverse(labels, flips_labels=flips_labels):
            return torch.eye(len(labels)).flip(0), labels.flip(0) if flips_labels else labels

        plbench.register_method(name, mixing=reverse, composable=True)(lambda logits, labels: 0 * logits.sum())
    arguments = {**arguments, "overrides": {**arguments.get("overrides", {}), "optimizer": "sgd", "lr": 1.0}}
    tiny_grid(tmp_path, ["an", "reversed+an", "mismatched+an"], **arguments)
    assert same(only(tmp_path, "an"), only(tmp_path, "reversed+an"), atol=1e-4)
    assert not same(only(tmp_path, "an"), only(tmp_path, "mismatched+an"), atol=1e-3)
    notes = {record.method.name: record.method.notes for record in read_results([tmp_path])}
    assert notes["an"] == [] and bool(notes["reversed+an"]) == ("recipe" in arguments)


def test_a_scan_shows_each_training_image_once_with_its_visible_labels(tmp_path):
    seen = []

    @plbench.register_method("scans")
    class Scans(torch.nn.Module):
        def before_epoch(self, epoch, scan):
            seen.append(
                [torch.cat(column) for column in zip(*((i, y, o["logits"]) for i, y, o in scan()), strict=True)]
            )
            assert torch.equal(seen[-1][2], torch.cat([outputs["logits"] for _, _, outputs in scan()]))
            ((some, labels, outputs),) = scan(torch.tensor([20, 3]))
            assert some.tolist() == [20, 3] and torch.equal(labels, seen[-1][1][some])
            assert torch.allclose(outputs["logits"], seen[-1][2][some], atol=1e-5)

        def forward(self, logits, labels):
            return torch.nn.functional.softplus(-logits * labels).mul(labels.abs()).sum()

    overrides = {"dropout": 0.5, "validation": 0.2}
    assert set(tiny_grid(tmp_path, ["scans", "ai"], overrides=overrides)["status"]) == {"done"}
    (cell,) = plan(["scans"], {**TINY, **overrides})
    assert len(seen) == 3 and not seen[0][2].requires_grad
    assert seen[1][0].tolist() == list(range(34)) and np.array_equal(seen[1][1], cell.mask.labels)
    assert same(only(tmp_path, "ai"), only(tmp_path, "scans"), atol=1e-4)


@pytest.mark.slow
def test_a_plugin_with_a_head_passes_check(tmp_path, command):
    _, output, _ = command("check", "pairs+asks-for-all", "--plugin", write_plugin(tmp_path, HEAD_AND_MIXING))
    assert output.count("ok  ") >= 4, output


def test_what_a_method_prepares_is_part_of_its_cells(tmp_path):
    file = tmp_path / "vector.json"

    def read(class_names, file: str = ""):
        values = json.loads((tmp_path / file).read_text())
        if not values:
            raise plbench.Decline("the file is empty")
        return {"vector": np.array(values), "note": f"read {len(values)} values for {len(class_names)} classes"}

    @plbench.register_method("reads", prepare=read)
    def reads(logits, labels, prepared):
        return logits.sum() * prepared["vector"][0]

    for content in ("[1]", "[1]", "[2]", "[]"):
        file.write_text(content)
        tiny_grid(tmp_path / "out", "reads", overrides={"reads.file": file.name, "epochs": 1})
    records = sorted(read_results([tmp_path / "out"]), key=lambda record: record.written)
    assert [record.status for record in records] == ["done", "done", "declined"]
    assert records[0].method.notes == ["read 1 values for 24 classes"]


def test_cells_from_before_a_file_was_edited_are_no_trials_of_those_after(tmp_path):
    def read(file: str = ""):
        return {"sign": int((tmp_path / file).read_text())}

    @plbench.register_method("signed", prepare=read)
    def signed(logits, labels, prepared):
        return torch.nn.functional.softplus(-prepared["sign"] * logits * labels).sum()

    def run(file, content, seeds):
        (tmp_path / file).write_text(content)
        overrides = {"signed.file": file, "epochs": 1, "validation": 0.2}
        return set(tiny_grid(tmp_path / "out", "signed", overrides=overrides, seeds=seeds)["id"])

    run("edited", "1", [0, 1])
    current = run("other", "1", [0]) | run("edited", "-1", [0])
    results = plbench.load_results(tmp_path / "out")
    assert set(results["id"]) == current and results["chosen"].all()


def test_undoing_an_edit_of_word_vectors_brings_the_earlier_cells_back(tmp_path):
    (cell,) = plan(["an"], TINY)
    file, ids = tmp_path / "words.txt", []
    for value in (1, -10, 1):
        file.write_text("".join(f"{name.replace(' ', '_')} {value} 2\n" for name in cell.data.dataset.classes))
        ids += list(tiny_grid(tmp_path, "ml-gcn", overrides={"ml-gcn.glove": str(file), "epochs": 1})["id"])
        assert list(plbench.load_results(tmp_path)["id"]) == ids[-1:]
    assert ids[0] == ids[2] != ids[1]


@pytest.mark.parametrize("arguments", [{}, PROBE], ids=["images", "stacked"])
def test_a_combination_is_its_parts(tmp_path, arguments):
    methods = ["sr", "sr+bn-bce", "boostlu", "LL_CP+boostlu", "sr+apl", "apl", "sr+selective"]
    results = tiny_grid(tmp_path, methods, overrides={"sr+apl.alpha": 0, "optimizer": "sgd"}, **arguments)
    assert set(results["status"]) == {"done"} and "boostlu+ll-cp" in set(results["method"])
    assert same(only(tmp_path, "sr"), only(tmp_path, "sr+bn-bce"), atol=1e-6)
    assert same(only(tmp_path, "boostlu"), only(tmp_path, "boostlu+ll-cp"), atol=1e-6)
    if arguments:  # there both have a bias, and with no peaks saliency pooling is the mean
        assert same(only(tmp_path, "apl"), only(tmp_path, "sr+apl"), atol=1e-3)


def test_a_combination_takes_its_parts_values_and_keeps_like_names_apart():
    overrides = {"apl.tau_top": 0.8, "sr.alpha": 0.25, "em.alpha": 0.3, "sr+apl.k": 2, "ll.delta_rel_percent": 3}
    cells = {cell.method.name: cell for cell in plan(["sr+apl", "sr+em", "boostlu+ll"], overrides)}
    assert list(cells) == ["sr+apl", "sr+em", "boostlu+ll-r", "boostlu+ll-ct", "boostlu+ll-cp"]
    assert cells["sr+apl"].options.items() >= {"alpha": 0.25, "k": 2, "tau_top": 0.8}.items()
    assert cells["sr+em"].options == {"sr_alpha": 0.25, "k": 5, "em_alpha": 0.3, "log_eps": 1e-5}
    assert cells["boostlu+ll-r"].options == {"alpha": 5, "delta_rel_percent": 3}
    assert set(METHODS.get("sr+em").search) == {"sr_alpha", "k", "em_alpha"}
    assert METHODS.get("sr+apl").resolve_options("coco", {})["tau_bottom"] == 0.25


def test_a_combinations_record_gives_a_command_that_finds_it_finished(tmp_path, command):
    values = flags({**TINY, "epochs": 1, "em.alpha": 0.3})
    assert command("run", "--methods", "em+sr", "--settings", "bdl", "--out", tmp_path, *values)[0] == 0
    (record,) = read_results([tmp_path])
    status, _, errors = command(*shlex.split(command_for(record))[1:], "--out", tmp_path)
    assert status == 0 and "1 already finished" in errors


@pytest.mark.parametrize(
    ("methods", "values", "reason"),
    [
        ("an+apl", {}, "an and apl both bring a loss"),
        ("sr+boostlu", {}, "sr and boostlu both turn the features into logits"),
        ("boostlu+sr-st", {}, "both turn the features into logits"),
        ("sr-st+apl", {}, "both bring a loss that cannot be replaced"),
        ("sr+sr", {}, "names a method twice"),
        ("pairs+ll-cp", {}, "ll-cp keeps track of each image"),
        ("pairs+boostlu", {}, "boostlu keeps track of each image"),
        ("logicmix+epr", {}, "epr expects the positives of one image"),
        ("sr+alp", {}, "Unknown method 'alp'"),
        ("sr+", {}, "Unknown method ''"),
        ("boostlu+an", {"boostlu.delta_rel_percent": 1}, "Unknown option of boostlu in a combination"),
    ],
)
def test_a_combination_that_makes_no_sense_is_refused(tmp_path, command, methods, values, reason):
    plugin = write_plugin(tmp_path, HEAD_AND_MIXING)
    status, _, errors = command("run", "--methods", methods, "--plugin", plugin, "--out", tmp_path, *flags(values))
    assert status == 2 and reason in errors and not (tmp_path / "cells").exists()


def test_a_pooling_rule_keeps_its_first_stage_and_joins_a_loss_that_follows_its_own_mixing(tmp_path):
    def shifted(maps, prior):
        return maps.mean(dim=(2, 3)) + prior

    def unmixed(labels):
        return torch.eye(len(labels)), labels

    @plbench.register_method("tracks", mixing=unmixed)
    def tracks(logits, labels, indices, mixing_weights):
        return torch.nn.functional.softplus(-logits * labels).sum()

    plbench.register_method("by-prior", pooling=shifted, first_stage="an", composable=True)(lambda z, y: z.sum())
    assert list(tiny_grid(tmp_path, "by-prior+tracks", overrides={"epochs": 1})["status"]) == ["done"]
    with pytest.raises(plbench.InputError, match="different first stages"):
        METHODS.get("by-prior+selective")
