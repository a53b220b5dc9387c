"""Input past a limit gets a quick refusal, and large grids are planned in little memory."""

import io
import json
import lzma
import resource
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import openpyxl
import pytest

import plbench
from tests.helpers import PROJECT

FULL_COCO = """
import numpy as np, plbench
from plbench.datasets.standard import standard_classes, with_standard_blocks

@plbench.register_dataset("large", family="coco")
def large():
    def split(images):
        labels = np.where(np.random.default_rng(images).random((images, 80)) < 0.036, np.int8(1), np.int8(-1))
        return plbench.Split(np.zeros((images, 1, 1, 3), np.uint8), labels)
    return with_standard_blocks(plbench.Dataset(standard_classes("coco"), split(82_081), split(40_137)), "coco")

GRID = dict(datasets="large", recipe="probe", backbone="small-cnn", dry_run=True, devices="cpu")
"""


@pytest.fixture(autouse=True)
def in_scratch(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def python(code, seconds, gigabytes):
    """The limit is on what it allocates. Its address space also holds several gigabytes of torch's libraries."""

    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (int(gigabytes * 1e9),) * 2)

    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=seconds, preexec_fn=limit
    )
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stdout


@pytest.mark.parametrize(
    "arguments",
    [
        {"methods": "an", "seeds": range(10**6)},
        {"methods": "an", "seeds": "0-999999999999"},
        {"methods": "ai,an,asl,apl,hpl,splc,hill,em,pasl,wan", "trials": 1000, "seeds": range(100)},
    ],
)
def test_too_large_a_grid_is_refused_before_its_trials_are_drawn(arguments, monkeypatch):
    monkeypatch.setattr("torch.random.fork_rng", lambda **_: pytest.fail("A trial was built."))
    with pytest.raises(plbench.InputError, match="limit"):
        plbench.run_grid(**arguments)


@pytest.mark.slow
def test_550_masks_of_all_of_coco_are_planned_in_two_gigabytes():
    grid = '"an,ai", "full,bdl,partial", proportions=[share / 10 for share in range(1, 10)], seeds=range(50)'
    assert "1,100 cells" in python(f"{FULL_COCO}plbench.run_grid({grid}, **GRID)", 900, 2)


@pytest.mark.slow
def test_a_grid_on_all_of_coco_with_one_search_needs_under_20_gigabytes_of_disk():
    methods = "ai,an,asl,apl,hpl,splc,hill,em,pasl,wan"
    grid = f'"{methods}", "full,bdl,partial", proportions=[share / 10 for share in range(1, 10)], seeds="0-4", tune=16'
    output = python(f"{FULL_COCO}plbench.run_grid({grid}, searches=1, **GRID)", 900, 2)
    assert "550 cells" in output and float(output.partition("Estimated disk: ")[2].partition(" GB")[0]) < 20


def workbook(edit):
    book, saved = openpyxl.Workbook(), io.BytesIO()
    for row in [["image", "cat"], *([f"{number}.jpg", number % 2] for number in range(300))]:
        book.active.append(row)
    book.save(saved)
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile("labels.xlsx", "w") as copy:
        for name in source.namelist():
            copy.writestr(name, edit(source.read(name).decode()) if name.endswith("sheet1.xml") else source.read(name))
    return Path("labels.xlsx")


def test_an_empty_styled_cell_in_the_last_column_widens_no_row():
    from plbench.table.sheet import open_sheet

    path = workbook(lambda text: text.replace("</row>", '<c r="XFD1" s="0"/></row>'))
    assert {len(cells) for _, cells in open_sheet(path, ["image"], "").rows} == {2}


def test_a_row_with_a_huge_number_is_refused_where_a_worksheet_ends(command):
    path = workbook(lambda text: text.replace('<row r="301"', '<row r="2000000000"'))
    status, _, errors = command("inspect", path, "--no-images")
    assert status == 2 and "labels.xlsx has a row past 1,048,576" in errors


def test_a_pack_that_unpacks_to_too_much_is_refused(command):
    Path("runs").mkdir()
    Path("runs/all.records.xz").write_bytes(lzma.compress(b" " * 11_000_000, preset=0) * 100)
    status, _, errors = command("leaderboard")
    assert status == 2 and "all.records.xz" in errors and "limit" in errors


DEEP = "[" * 100_000 + "]" * 100_000


@pytest.mark.parametrize(
    ("file", "content", "arguments"),
    [
        ("suite.toml", f"version = 1\nrows = {DEEP}", ["run", "--suite", "suite.toml"]),
        ("suite.toml", "version = 2\nset" + ".a" * 5000 + " = 1", ["run", "--suite", "suite.toml"]),
        ("runs/deep.records.xz", DEEP, ["leaderboard"]),
        ("runs/cells/a/record.json", DEEP, ["leaderboard"]),
        ("runs/suites/a.json", DEEP, ["leaderboard"]),
        ("photos/labels.split.json", DEEP, ["inspect", "photos/labels.csv"]),
    ],
    ids=["suite", "dotted suite", "pack", "record", "manifest", "split"],
)
def test_deep_nesting_is_refused_by_the_files_name(command, file, content, arguments):
    shutil.copytree(PROJECT / "tests/release/64e3450/project/photos", "photos")
    for folder in (Path(file).parent, Path("runs/cells")):
        folder.mkdir(parents=True, exist_ok=True)
    Path(file).write_bytes(lzma.compress(content.encode()) if file.endswith("xz") else content.encode())
    status, _, errors = command(*arguments)
    assert status == 2 and file in errors


def test_a_record_with_a_missing_field_is_named_and_left_out(command):
    shutil.copytree(PROJECT / "tests/release/64e3450/project/script-runs", "runs")
    path = next(Path("runs/cells").glob("an-*/record.json"))
    record = json.loads(path.read_text())
    del record["method"]["options"]
    path.write_text(json.dumps(record))
    status, output, errors = command("leaderboard")
    assert status == 0 and "scripted" in output and f"{path} is damaged (ValueError: method.options" in errors


def test_the_lower_bounds_leave_out_versions_that_are_known_to_fail():
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
    assert "filelock>=3.15.4" in project["dependencies"] and "torch>=2.9" in project["optional-dependencies"]["onnx"]
