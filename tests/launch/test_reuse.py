"""Whatever was edited, undone and run before in a folder, a command gives the scores that a fresh folder gives.

PLBENCH_EDIT_MINUTES=30 is the long form.
"""

import io
import itertools
import json
import os
import random
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import plbench
from plbench.method.registry import METHODS
from plbench.models.small import SmallNetwork
from plbench.plugins.registry import _loaded_files
from tests.helpers import PROJECT

PLUGIN = """
import json, plbench, torch
import torch.nn.functional as F
# Remark {remark}
SCALE = json.load(open("scale.json"))

@plbench.register_method("mine", search={{"weight": (0.1, 1.0)}})
def mine(logits, labels, weight: float = {weight}):
    from my_helper import shift
    loss = F.binary_cross_entropy_with_logits(shift(logits), (labels == 1).float(), reduction="none")
    return torch.where(labels == 1, loss, {factor} * SCALE * weight * loss).sum()
"""
FLAGS = {
    "methods": ["mine", "an", "mine,selective"],
    "settings": ["given", "bdl", "imported", "partial"],
    "seeds": ["0", "1", "0-1"],
    "lr": [0.01, 0.1],
    "recipe": ["probe", "probe", "demo"],
    "tuning": [{}, {}, {}, {"tune": 2}, {"trials": 2}],
}


class Project:
    """A user's files and flags. Each edit is drawn from a few states, so that states come back."""

    def __init__(self, rng):
        self.rng, self.history = rng, []
        shutil.copytree(PROJECT / "tests/release/64e3450/project/photos", "photos")
        self.table = Path("photos/labels.csv").read_text().splitlines()
        self.flags = {name: choices[0] for name, choices in FLAGS.items()}
        self.edits = [
            self.labels,
            self.image,
            self.mask,
            self.blocks,
            self.weights,
            self.plugin,
            self.helper,
            self.scale,
        ]
        for edit in self.edits:
            edit()
        self.history.clear()

    def write(self, name, content):
        self.history.append((name, Path(name).read_bytes() if Path(name).exists() else b""))
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)

    def undo(self):
        if self.history:
            name, content = self.history.pop()
            Path(name).write_bytes(content)

    def labels(self):
        row = self.rng.randrange(1, 4)  # the mask lists none of these
        lines = [*self.table[:row], f"{row - 1:02}.png,-1,1,{self.rng.choice(['', 1, -1])}", *self.table[row + 1 :]]
        self.write("photos/labels.csv", "\n".join(lines))

    def image(self):
        content = io.BytesIO()
        Image.new("RGB", (4, 4), self.rng.choice(["red", "blue"])).save(content, "BMP")  # always the same size
        self.write(f"photos/0{self.rng.randrange(4, 7)}.png", content.getvalue())

    def mask(self):
        step, rows = self.rng.choice([1, 2]), [line.split(",") for line in self.table[1:]]
        listed = [
            [str(at) for at in range(3) if row[1 + at] == "1" and number > 3 and number % step == 0]
            for number, row in enumerate(rows)
        ]
        self.write("mask.txt", "\n".join(f"{row[0]},{' '.join(own)}" for row, own in zip(rows, listed, strict=True)))

    def blocks(self):
        alone = self.rng.choice(["red", "green"])
        self.write("blocks.json", json.dumps({"one": [alone], "two": sorted({"red", "green", "blue"} - {alone})}))

    def weights(self):
        content = io.BytesIO()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.rng.randrange(2))
            torch.save(SmallNetwork().state_dict(), content)
        self.write("weights.pt", content.getvalue())

    def plugin(self):
        draw = self.rng.choice
        self.write("mine.py", PLUGIN.format(remark=draw("ab"), weight=draw([0.2, 0.9]), factor=draw([1, 3])))

    def helper(self):
        self.write("my_helper.py", f"def shift(logits): return logits + {self.rng.choice([0, 2])}")

    def scale(self):
        self.write("scale.json", str(self.rng.choice([1, 4])))

    def flag(self):
        name = self.rng.choice(list(FLAGS))
        self.flags[name] = self.rng.choice(FLAGS[name])

    def run(self, out, cache):
        """As a new process would, which has imported nothing of the user's."""
        for name in [*_loaded_files, "my_helper"]:
            METHODS.forget_module(name)
            sys.modules.pop(name, None)
        _loaded_files.clear()
        os.environ["PLBENCH_CACHE"], flags = cache, self.flags
        of_setting = {"bdl": {"bdl.blocks_file": "blocks.json"}, "imported": {"imported.file": "mask.txt"}}
        values = {"epochs": 1, "image_size": 8, "batch_size": 8, "lr": flags["lr"], "precision": "float32"}
        return plbench.run_grid(
            flags["methods"],
            flags["settings"],
            datasets="photos/labels.csv",
            proportions=[0.7],
            seeds=flags["seeds"],
            recipe=flags["recipe"],
            backbone="small-cnn",
            weights="weights.pt",
            plugins="mine.py",
            overrides=values | of_setting.get(flags["settings"], {}),
            devices="cpu",
            out=out,
            **flags["tuning"],
        )


def logits(row):
    with np.load(Path(row.folder) / "scores.npz") as scores:
        return scores["test/raw/0"]


def follow_sequence(seed, runs):
    rng = random.Random(seed)
    project = Project(rng)
    for number in range(runs):
        for _ in range(rng.randrange(4)):
            rng.choice([*project.edits, *[project.undo] * 3, *[project.flag] * 3])()
        found, fresh = project.run("runs", "cache"), project.run(f"fresh{number}", f"cache{number}")
        assert list(found["id"]) == list(fresh["id"]) and set(found["status"]) == {"done"}, (seed, number)
        for ours, theirs in zip(found.itertuples(), fresh.itertuples(), strict=True):
            np.testing.assert_allclose(logits(ours), logits(theirs), atol=1e-4, err_msg=f"seed {seed}, run {number}")
        shown = plbench.load_results("runs").set_index("id").loc[found["id"]]  # the folder's tables show them too
        pd.testing.assert_series_equal(shown["mAP"], found.set_index("id")["mAP"])


@pytest.mark.parametrize("first", [0, pytest.param(1000, marks=pytest.mark.slow)])
def test_a_used_folder_gives_the_scores_of_a_fresh_one(tmp_path, monkeypatch, empty_cache, first):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # a cached module can outlive an edit in the same second
    end = time.monotonic() + 60 * float(os.environ.get("PLBENCH_EDIT_MINUTES", 0)) * bool(first)
    for seed in itertools.count(first):
        (folder := tmp_path / str(seed)).mkdir()
        with monkeypatch.context() as patch:
            patch.chdir(folder)
            patch.syspath_prepend(folder)
            follow_sequence(seed, runs=15 if first else 6)
        sys.modules.pop("my_helper", None)
        shutil.rmtree(folder)
        if seed >= first + 2 * bool(first) and time.monotonic() > end:
            break
    print(f"{seed - first + 1} sequences")
