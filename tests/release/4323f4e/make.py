"""Writes the fixtures beside it. Run it where 4323f4e is installed, and not in editable mode."""

import contextlib
import csv
import io
import itertools
import json
import os
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path
from unittest import mock

import commands
import numpy as np
from PIL import Image

import plbench
from plbench.tools.cli import main
from plbench.training import cohort

HERE = Path(__file__).resolve().parent
EARLIER = HERE.parent / "64e3450/project"
SOURCES = ("pinned.py", "suite.toml", "tuned-suite.toml")


def command(line, status=0):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(line.split()) == status, line
    return output.getvalue()


def write_table():
    """Images whose colour is their labels, 40 % of which are blank."""
    rng, rows = np.random.default_rng(0), ["image,red,green,blue"]
    Path("colours").mkdir()
    for row in range(60):
        present = rng.random(3) < 0.5
        pixels = 70 + 80 * present + rng.integers(-50, 50, 3) + rng.integers(-20, 20, (4, 4, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(f"colours/{row:02}.png")
        rows.append(",".join([f"{row:02}.png", *("" if rng.random() < 0.4 else str(2 * on - 1) for on in present)]))
    Path("colours/labels.csv").write_text("\n".join(rows) + "\n")


def write_features():
    """The same rows with and without a split, and new ones to tag. The columns have different scales."""
    rng = np.random.default_rng(1)
    present = rng.random((65, 3)) < 0.5
    features = (present @ rng.normal(size=(3, 6)) + rng.normal(size=(65, 6))) * [1, 1, 2, 5, 0.3, 1] + 3
    labels = np.where(rng.random(present.shape) < 0.3, np.nan, present)
    arrays = {"features": features[:60].astype(np.float32), "labels": labels[:60].astype(np.float32)}
    np.savez_compressed("unsplit.npz", **arrays)
    np.savez_compressed("split.npz", **arrays, classes=["cat", "dog", "fox"], split=["train"] * 45 + ["test"] * 15)
    np.save("new.npy", features[60:].astype(np.float32))


def copy_earlier_files():
    shutil.copytree(EARLIER / "photos", "photos")
    for name in ("mine.py", "my_helpers.py"):
        shutil.copy(EARLIER / name, name)
    (cell,) = EARLIER.glob("runs/cells/weak-negative-*")
    shutil.copytree(cell, Path("carried/cells", cell.name))


def stop_in_second_epoch(line, cohorts_before=0):
    """With a checkpoint after every step, as a long epoch would have one every few minutes."""
    train_step, arrivals = cohort.Cohort.train_step, itertools.count()

    def step_or_stop(self, *arguments, **options):
        result = train_step(self, *arguments, **options)
        if (self.epoch, self._step) == (1, 2) and next(arrivals) == cohorts_before:
            raise KeyboardInterrupt
        return result

    with (
        mock.patch.object(cohort, "_CHECKPOINT_SHARE", 1e9),
        mock.patch.object(cohort, "_LEAST_SECONDS_WITHIN_EPOCH", 0),
        mock.patch.object(cohort.Cohort, "train_step", step_or_stop),
    ):
        command(line, status=130)


def submit(programs):
    """To a Slurm that takes every job and runs none."""
    programs.mkdir()
    for name, body in {"sbatch": "echo Submitted batch job 4101", "squeue": "", "srun": ""}.items():
        (programs / name).write_text(f"#!/bin/sh\n{body}\n")
        (programs / name).chmod(0o755)
    os.environ["PATH"] = f"{programs}{os.pathsep}{os.environ['PATH']}"
    for out, line in commands.QUEUED.items():
        command(f"run {line} --out {out}")
        for path in Path(out, "slurm").iterdir():
            if path.name != "submissions.json":
                path.unlink()


def suggestions(file):
    command(f"{commands.SUGGEST} --out {file}")
    return list(csv.DictReader(file.read_text(encoding="utf-8-sig").splitlines()))


def reject_suggestions(scratch):
    """Answers no to the first three suggestions. Gives those, and the ones that are made afterwards."""
    rows = suggestions(scratch / "review.csv")
    with Path("review.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows([*({**row, "accept": "no"} for row in rows[:3]), {**rows[3], "accept": "yes"}, *rows[4:]])
    command("merge colours/labels.csv review.csv --out colours/labels-2.csv")
    return {"rejected": rows[:3], "afterwards": suggestions(scratch / "again.csv")}


def predictions(folder, inputs):
    model = plbench.load_model(folder, device="cpu")
    tagged = model.predict(inputs)
    scores = tagged[model.classes].astype(float).round(7).to_numpy().tolist()
    return {"thresholds": model.thresholds, "scores": scores, "tags": list(tagged["tags"])}


def frame(folder, arguments):
    results = plbench.load_results(folder, **arguments).drop(columns="folder")
    return json.loads(results.to_json(orient="split", index=False))


with tempfile.TemporaryDirectory() as temporary:
    scratch, project = Path(temporary), Path(temporary, "project")
    os.environ["PLBENCH_CACHE"] = str(scratch / "cache")
    project.mkdir()
    os.chdir(project)
    for name in SOURCES:
        shutil.copy(HERE / "project" / name, name)
    write_table()
    write_features()
    copy_earlier_files()
    for out, line in commands.FINISHED.items():
        command(f"run {line} --out {out}")
    assert len(list(Path("carried/cells").iterdir())) == 2, "64e3450's cell was not kept."
    Path("packed").mkdir()
    command(commands.PACK)
    for out, line in (commands.STOPPED | commands.STOPPED_SEARCH).items():
        stop_in_second_epoch(f"run {line} --out {out}", cohorts_before=int(out in commands.STOPPED_SEARCH))
        command(f"run {line} --out {scratch / 'uninterrupted' / out}")
    submit(scratch / "programs")
    for folder, (run, _) in commands.MODELS.items():
        command(f"export {run} --out {folder}")
    for number, arguments in enumerate(commands.EXPORTS):
        command(f"export {arguments} --out {scratch / 'models' / str(number)}")

    expected = {
        "python": sys.implementation.cache_tag,
        "suggestions": reject_suggestions(scratch),
        "models": {folder: predictions(folder, inputs) for folder, (_, inputs) in commands.MODELS.items()},
        "exports": {
            arguments: predictions(scratch / "models" / str(number), inputs)["scores"]
            for number, (arguments, inputs) in enumerate(commands.EXPORTS.items())
        },
        "frames": {name: frame(*view) for name, view in commands.FRAMES.items()},
        "uninterrupted": {
            file.parent.name: np.load(file)["test/raw/2"].astype(float).round(6).tolist()
            for file in sorted(scratch.glob("uninterrupted/*/cells/*/scores.npz"))
        },
        "uninterrupted winners": {
            file.parent.name: tomllib.loads(file.read_text())["winners"]
            for file in scratch.glob("uninterrupted/*/winners.toml")
        },
        **{
            f"leaderboard {line}": command(f"leaderboard {line} --format csv").splitlines()
            for line in commands.LEADERBOARDS
        },
    }
    os.chdir(HERE)
    shutil.rmtree("project")
    shutil.copytree(project, "project", ignore=shutil.ignore_patterns("__pycache__", ".lock"))
    parts = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in expected.items()]
    Path("expected.json").write_text("{\n" + ",\n".join(parts) + "\n}\n")
