"""Writes the fixtures beside it. Run it where 64e3450 is installed, and not in editable mode."""

import ast
import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import commands
import numpy as np
from PIL import Image

import plbench
from plbench.packs import write_pack
from plbench.records import read_records, stored_form
from plbench.tools.cli import main
from plbench.training import cohort

HERE = Path(__file__).resolve().parent
RELEASE = Path(plbench.__file__).resolve().parent
SOURCES = ("mine.py", "my_helpers.py", "script.py", "suite.toml")


def command(line, status=0):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(line.split()) == status, line
    return output.getvalue()


def write_table():
    """Images whose colour is their labels, a fifth of which are blank."""
    rng, rows = np.random.default_rng(0), ["image,red,green,blue"]
    Path("photos").mkdir()
    for row in range(32):
        present = rng.random(3) < 0.5
        pixels = 70 + 50 * present + rng.integers(-50, 50, 3) + rng.integers(-20, 20, (4, 4, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(f"photos/{row:02}.png")
        rows.append(",".join([f"{row:02}.png", *("" if rng.random() < 0.2 else str(2 * on - 1) for on in present)]))
    Path("photos/labels.csv").write_text("\n".join(rows) + "\n")
    Path("blocks.json").write_text('{"warm": ["red"], "cold": ["green", "blue"]}\n')


def stop_after_two_epochs(line):
    begin = cohort.Cohort.begin_epoch

    def begin_or_stop(self, epoch):
        if epoch == 2:
            raise KeyboardInterrupt
        begin(self, epoch)

    with (
        mock.patch.object(cohort, "_CHECKPOINT_SHARE", 1e9),
        mock.patch.object(cohort.Cohort, "begin_epoch", begin_or_stop),
    ):
        command(line, status=130)


def submit(programs):
    """To a Slurm that takes every job and runs none."""
    programs.mkdir()
    for name, body in {"sbatch": "echo Submitted batch job 4101", "squeue": "", "srun": ""}.items():
        (programs / name).write_text(f"#!/bin/sh\n{body}\n")
        (programs / name).chmod(0o755)
    os.environ["PATH"] = f"{programs}{os.pathsep}{os.environ['PATH']}"
    command(f"run {commands.QUEUED}")
    for path in Path("queued/slurm").iterdir():
        if path.name != "submissions.json":
            path.unlink()


def write_lopsided():
    """One cell, whose first class has known test positives and no known negative."""
    rng = np.random.default_rng(0)
    train, test = (rng.choice(np.array([1, -1], np.int8), (12, 3)) for _ in range(2))
    test[:, 0] = test[:, 0].clip(0)
    splits = [plbench.Split(rng.integers(256, size=(12, 8, 8, 3), dtype=np.uint8), labels) for labels in (train, test)]
    plbench.register_dataset("lopsided")(lambda: plbench.Dataset(["red", "green", "blue"], *splits))
    shutil.rmtree(HERE / "lopsided", ignore_errors=True)
    plbench.run_grid("an", "given", datasets="lopsided", recipe="demo", overrides={"epochs": 2}, out=HERE / "lopsided")
    next(HERE.glob("lopsided/cells/*/.lock")).unlink()


def imported_names():
    """By module, what the built-in plugins import from plbench and from one another."""
    names = {}
    for folder in ("methods", "datasets"):
        for file in (RELEASE / folder).glob("*.py"):
            for node in ast.walk(ast.parse(file.read_text())):
                if isinstance(node, ast.ImportFrom):
                    module = ".".join(filter(None, ["plbench", folder, node.module])) if node.level else node.module
                    names.setdefault(module, set()).update(alias.name for alias in node.names)
                elif isinstance(node, ast.Import):
                    for alias in node.names:
                        names.setdefault(alias.name, set())
    # A module that is imported whole is used by its attributes.
    for file in [*(RELEASE / "methods").glob("*.py"), *(RELEASE / "datasets").glob("*.py")]:
        nodes = list(ast.walk(ast.parse(file.read_text())))
        whole = {
            alias.asname or alias.name: f"{package}.{alias.name}"
            for node in nodes
            if isinstance(node, ast.ImportFrom)
            for package in [f"plbench.{file.parent.name}" if node.level and not node.module else node.module]
            for alias in node.names
            if f"{package}.{alias.name}" in sys.modules
        }
        for node in nodes:
            if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in whole:
                names.setdefault(whole[node.value.id], set()).add(node.attr)
    return {module: sorted(names[module]) for module in sorted(names) if module.partition(".")[0] == "plbench"}


def frame(folder, arguments):
    return json.loads(
        plbench.load_results(folder, **arguments).drop(columns="folder").to_json(orient="split", index=False)
    )


with tempfile.TemporaryDirectory() as temporary:
    scratch, project = Path(temporary), Path(temporary, "project")
    os.environ["PLBENCH_CACHE"] = str(scratch / "cache")
    project.mkdir()
    os.chdir(project)
    for name in SOURCES:
        shutil.copy(HERE / "project" / name, name)
    write_table()
    command(commands.MASK)
    next(Path("masks").iterdir()).rename("mask.npz")
    for line in commands.FINISHED.values():
        command(f"run {line}")
    Path("packed").mkdir()
    write_pack(Path("packed/all.records.xz"), map(stored_form, read_records(["runs"])))
    for out, line in commands.STOPPED.items():
        stop_after_two_epochs(f"run {line} --out {out}")
        command(f"run {line} --out {scratch / 'uninterrupted' / out}")
    submit(scratch / "programs")
    script = [sys.executable, "script.py", HERE.parent / "expected/model-v1"]
    printed = subprocess.run(script, check=True, stdout=subprocess.PIPE).stdout

    write_lopsided()

    expected = {
        "python": sys.implementation.cache_tag,
        "imports": imported_names(),
        "script": json.loads(printed),
        "frames": {name: frame(*view) for name, view in commands.FRAMES.items()},
        "leaderboards": {line: command(f"leaderboard {line} --format csv") for line in commands.LEADERBOARDS},
        "uninterrupted": {
            file.parent.name: np.load(file)["test/raw/3"].tolist()
            for file in sorted(scratch.glob("uninterrupted/*/cells/*/scores.npz"))
        },
    }
    os.chdir(HERE)
    shutil.rmtree("project")
    shutil.copytree(project, "project", ignore=shutil.ignore_patterns("__pycache__", ".lock", "masks"))
    shutil.copy(RELEASE / "methods/splc.py", "project/splc.py.txt")
    for name, value in expected.pop("leaderboards").items():
        expected[f"leaderboard {name}"] = value.splitlines()
    parts = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in expected.items()]
    Path("expected.json").write_text("{\n" + ",\n".join(parts) + "\n}\n")
