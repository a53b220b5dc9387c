"""`plbench verify`, on packs that are honest, edited, forged with new checksums, or unfair."""

import base64
import json
import lzma
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import plbench
from plbench.leaderboards import hashes
from plbench.results.packs import checksum, read_packed_arrays, write_pack
from plbench.results.reading import read_results
from plbench.results.spec import CellSpec
from scripts.studies import site
from tests.boards import pretend
from tests.helpers import PROBE, PROJECT, tiny_grid
from tests.tools.test_import import SIZES, write_scores

GRID = {"settings": ["bdl"], "seeds": [0, 1, 2], "trials": 2, **PROBE}
PACK, OURS = Path("mine.records.xz"), Path("leaderboards/results/study/all.records.xz")
SUBMITTED = Path("leaderboards/submissions/study/mine.records.xz")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    out = tmp_path_factory.mktemp("runs")
    tiny_grid(out, ["an", "apl", "splc"], **GRID)
    return out


@pytest.fixture(autouse=True)
def packed(command, runs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert command("pack", runs, "--scores", "--out", PACK)[0] == 0
    assert command("pack", runs, "--methods", "an,apl", "--out", OURS)[0] == 0


def rewrite(edit, forge=True, pack=PACK):
    """`edit` changes each record. A forger also computes its id and its checksum anew."""
    lines, ids = [json.loads(line) for line in lzma.decompress(pack.read_bytes()).splitlines()], {}
    for line in lines:
        if line["format"] == "plbench-record":
            edit(line)
            if forge:
                line["id"] = ids.setdefault(line["id"], CellSpec(**line).hash)
                line["checksum"] = checksum(line)
        elif line["format"] == "plbench-array":
            owner, _, name = line["name"].partition("/")
            line["name"] = f"{ids.get(owner, owner)}/{name}"
    pack.write_bytes(lzma.compress("".join(f"{json.dumps(line)}\n" for line in lines).encode(), preset=0))


def raise_map(record):
    record["evaluations"][-1]["test"]["mAP"] += 0.01


def swap_mask(record):
    record["mask"]["hash"] = f"{record['seed']:016x}"


def test_an_honest_pack_is_accepted_and_its_limits_are_stated(command):
    rewrite(lambda record: None)
    status, report, _ = command("verify", PACK)
    assert status == 0 and "Refused" not in report
    assert "Checked: The scores give" in report and "draw from the labels (18 cells)" in report
    assert "one budget: 2 trials" in report and "Not checked: That the scores came from" in report
    status, report, _ = command("verify", OURS)
    assert status == 0 and "Not checked: The metrics, since the pack holds no scores" in report


def test_a_pack_with_scores_gives_the_intervals_of_its_folder(runs):
    packed, original = (plbench.compare(place, "an", interval="both") for place in (PACK, runs))
    pd.testing.assert_frame_equal(packed, original, atol=2e-3)
    assert str(runs).encode() not in lzma.decompress(PACK.read_bytes())


@pytest.mark.parametrize("edit", [raise_map, swap_mask, lambda record: record.update(tuned={})])
def test_an_edit_is_refused_even_without_scores(command, edit):
    rewrite(edit, forge=False, pack=OURS)
    status, report, _ = command("verify", OURS)
    assert status == 1 and "edited after it was packed" in report


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (raise_map, "The scores do not give the recorded mAP"),
        (lambda record: record["evaluations"][0]["test"].update(OF1=99), "does not fit its precision"),
        (lambda record: record["evaluations"].append(record["evaluations"][-1] | {"epoch": 9}), "but not those of"),
        (swap_mask, "The mask is not the one that its setting and seed draw"),
        (lambda record: record["mask"].update(unknown=10**6), "The mask is not the one that its setting"),
        (lambda record: record["dataset"].update(official=True), "The sizes that it states are not those"),
        (lambda record: record["dataset"].update(hash="0" * 16), "not that of the built-in data"),
        (lambda record: record["recipe"]["values"].update(dropout=0.5), "without saying so, in dropout"),
        (lambda record: record.update(status="failed"), "A cell failed"),
    ],
)
def test_a_forgery_is_refused(command, edit, message):
    rewrite(edit)
    status, report, _ = command("verify", PACK)
    assert status == 1 and message in report


@pytest.mark.parametrize(
    ("edit", "message"),
    [(raise_map, "do not give the recorded mAP"), (lambda record: record.update(label_files=[]), "but not those of")],
)
def test_a_forged_ablation_is_refused(command, edit, message):
    tiny_grid(Path("ablated"), ["apl"], settings=["bdl"], ablate=["apl.lr=0.001"], **PROBE)
    command("pack", "ablated", "--scores", "--out", PACK)
    status, report, _ = command("verify", PACK)
    assert status == 0 and "that the tables show (2 cells)" in report and "any other epochs" in report
    rewrite(lambda record: record["variant"] and edit(record))
    status, report, _ = command("verify", PACK)
    assert status == 1 and message in report


def test_masks_and_test_labels_must_be_the_published_ones(command, runs, monkeypatch):
    monkeypatch.setattr(hashes, "HASHES", Path("hashes.json"))
    hashes.add_hashes(hashes.HASHES, read_results([runs]))
    assert "test labels of shapes are the published ones" in command("verify", PACK)[1]
    lines = [json.loads(line) for line in lzma.decompress(PACK.read_bytes()).splitlines()]
    (labels,) = (line for line in lines if line.get("name", "").endswith("test/labels"))
    labels["data"] = base64.b64encode(base64.b64decode(labels["data"])[::-1]).decode()
    PACK.write_bytes(lzma.compress("".join(f"{json.dumps(line)}\n" for line in lines).encode(), preset=0))
    rewrite(swap_mask)
    report = command("verify", PACK)[1]
    assert "are not the published ones" in report and "The mask is not the published one" in report


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"seeds": [0, 1]}, "not all rows have seed 2: see splc"),
        ({"trials": 3}, "the tuning budgets differ"),
        ({"overrides": {"epochs": 4}}, "cannot be ranked with the leaderboard"),
        ({"overrides": {"splc.epochs": 4}}, "set for one method alone"),
    ],
)
def test_a_method_that_trained_unlike_the_leaderboards_may_not_join(command, grid, message):
    tiny_grid(Path("other"), ["splc"], **GRID | grid)
    command("pack", "other", "--out", SUBMITTED)
    status, report, _ = command("verify", SUBMITTED)
    assert status == 1 and message in report
    assert command("verify", "leaderboards")[0] == 1
    with pytest.raises(SystemExit):
        site.main(["leaderboards", "site"])
    assert not Path("site").exists()


def test_methods_that_take_no_step_are_tuned_alike_with_trained_ones(command):
    grid = GRID | {"trials": 3, "overrides": {"backbone": "clip-rn-tiny"}}
    tiny_grid(Path("mixed"), ["an", "ridge", "clip-zero-shot"], **grid)
    caption = command("leaderboard", "mixed")[1]
    assert "tuned with 3 trials" in caption and "UNEQUAL" not in caption
    assert "no tuning" in command("leaderboard", "mixed", "--methods", "clip-zero-shot")[1]
    command("pack", "mixed", "--out", "mixed.records.xz")
    status, report, _ = command("verify", "mixed.records.xz")
    assert status == 0 and "one budget: 3 trials" in report


def test_seeds_with_a_gap_are_refused(command, runs):
    command("pack", runs, "--seeds", "0,2", "--out", PACK)
    assert "leave gaps" in command("verify", PACK)[1]


def submit_two_rows(command, runs):
    for seed in range(3):
        write_scores(f"s{seed}.csv", seed)
    command("import", "s{seed}.csv", "--method", "<i>theirs", "--settings", "bdl", "--seeds", "0-2", *SIZES)
    command("pack", "runs", "--scores", "--out", SUBMITTED.with_name("theirs.records.xz"))
    command("pack", runs, "--scores", "--methods", "splc", "--out", SUBMITTED)


def test_a_new_method_and_an_imported_row_join_but_replace_no_row(command, runs):
    status, report, _ = command("verify", PACK, "--leaderboard", OURS.parent)
    assert status == 1 and "has an, apl already" in report
    submit_two_rows(command, runs)
    status, report, _ = command("verify", "leaderboards")
    assert status == 0 and report.count("can be ranked with the leaderboard's own") == 2
    assert "The backbone and the tuning of imported rows" in report


@pytest.mark.slow
def test_the_site_has_a_page_with_our_rows_and_the_submitted_ones(command, runs):
    submit_two_rows(command, runs)
    site.main(["leaderboards", "site"])
    page, index = Path("site/leaderboards/study.html").read_text(), Path("site/index.html").read_text()
    assert all(row in page for row in ("APL", "SPLC", "&lt;i&gt;theirs (imported)")) and "<i>theirs" not in page
    assert 'href="leaderboards/study.html"' in index and "Submitted: mine.records.xz" in index


def test_a_suites_pack_keeps_the_papers_figures_and_must_follow_its_recipe(command):
    pretend("cole", suite="cole-finetune", datasets=["coco2014"], methods=["WAN"])
    command("pack", "cole", "--out", PACK)
    tables = [command("leaderboard", place, "--select", "partial-validation")[1] for place in ("cole", PACK)]
    assert tables[0] == tables[1] and "*64.8 (" in tables[1]
    assert "Checked: The recipe is the one that cole-finetune declares" in command("verify", PACK)[1]
    rewrite(lambda record: record["recipe"]["changed"].update(epochs=99), forge=False)
    assert "Refused: The recipe is not the one that cole-finetune declares" in command("verify", PACK)[1]


def test_arrays_of_any_kind_and_size_come_back_unchanged():
    rng = np.random.default_rng(0)
    arrays = {kind: rng.normal(size=(3, 5)).astype(kind) for kind in ("f2", "f4", ">f8", "i1", "i8", "?")}
    arrays |= {"two lines": np.arange(800_000, dtype=np.int32), "empty": np.zeros((0, 3))}
    write_pack(PACK, [], [], arrays.items())
    found = read_packed_arrays(PACK)
    assert found.keys() == arrays.keys() and all(np.array_equal(found[name], arrays[name]) for name in arrays)


@pytest.mark.parametrize(
    "array", [{"dtype": "O"}, {"shape": [10**9, 10**9]}, {"data": "A" * 10_000_000}], ids=["objects", "shape", "bomb"]
)
def test_arrays_that_are_no_scores_are_refused(command, array):
    line = {"format": "plbench-array", "name": "x", "dtype": "<f4", "shape": [3], "data": "A" * 16} | array
    PACK.write_bytes(PACK.read_bytes() + lzma.compress(f"{json.dumps(line)}\n".encode(), preset=0))
    status, _, errors = command("verify", PACK)
    assert status == 2 and "is damaged" in errors


@pytest.mark.slow
def test_our_own_studies_are_accepted_and_an_edit_of_their_masks_is_not(command):
    status, report, _ = command("verify", PROJECT / "leaderboards")
    assert status == 0 and "whose hashes are not published" not in report
    shutil.copy(PROJECT / "leaderboards/results/long-coco-resnet18/all.records.xz", PACK)
    rewrite(swap_mask, forge=False)
    assert "The mask is not the published one" in command("verify", PACK)[1]
