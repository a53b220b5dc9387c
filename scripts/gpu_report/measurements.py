"""What the report measures, on generated photos in COCO's layout and on untrained backbones."""

import json
import os
import runpy
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm  # noqa: F401  (once, for all forked parts)
import torch
from PIL import Image

import plbench
from plbench.datasets.standard import standard_classes
from plbench.launch.devices import cuda_problem, gpu_problems, usable_gpus
from plbench.planning.cells import Cell
from plbench.results.reading import read_results
from plbench.suites.description import Grid
from plbench.training.hardware import device_memory, device_name, usable_cores
from scripts.speed.common import plan_cells, seconds

from .parts import Part
from .recipes import measure_cache, measure_recipe

_PROJECT = Path(__file__).resolve().parents[2]
_PAPER_METHODS = {
    "bdl-paper": "apl",
    "sr-st-paper": "sr-st",
    "sst-paper": "sst",
    "cole-linear": "role",
    "cole-finetune": "role",
    "large-loss-paper": "ll-ct",
}
_GRID_METHODS = ["ai", "an", "asl", "splc", "ll-ct", "pasl", "hpl", "apl"]
_DISTINCT_PHOTOS = 32
_TINY = {"backbone": "test_resnet", "image_size": 32, "batch_size": 4}
_RECIPES = """Recipes

A step, and the images a second after it, are timed on a batch that is on the device. "From files" adds decoding, \
augmentation and the loaders' start. "Scored" counts test images a second, from files, with raw and EMA weights. The \
bare step has the same backbone, views, precision and optimiser, with a linear classifier, BCE and no EMA. The \
estimates are those of `--dry-run`. The peak includes whatever else is on the card."""


def find_gpus() -> tuple[dict[str, str], str | None]:
    """Up to two, by name with a description, and why there may be none."""
    gpus = {str(gpu): f"{device_name(gpu)} ({device_memory(gpu) / 1e9:.0f} GB)" for gpu in usable_gpus()[:2]}
    return gpus, cuda_problem() or " ".join(gpu_problems())


@dataclass
class Bench:
    root: Path
    gpus: dict[str, str]
    """With none, it is a rehearsal."""

    def heading(self) -> str:
        machine = " and ".join(self.gpus.values()) or "A rehearsal with tiny networks, whose figures mean nothing"
        cores = f"{usable_cores()} cores of {device_name(torch.device('cpu'))}"
        return f"# GPU report\n\n{machine}; {cores}; torch {torch.__version__}; plbench {plbench.__version__}."

    def write_photos(self) -> None:
        """JPEGs of about the size of COCO's. Most are hard links."""
        folder, rng, classes = self.root / "coco2014", np.random.default_rng(0), standard_classes("coco")
        (folder / "annotations").mkdir(parents=True)
        sizes = {"train2014": 6144, "val2014": 1280} if self.gpus else {"train2014": 144, "val2014": 32}
        for split, images in sizes.items():
            (folder / split).mkdir()
            for row in range(images):
                file = folder / split / f"{row}.jpg"
                if row < _DISTINCT_PHOTOS:
                    noise = rng.integers(256, size=(120, 160, 3), dtype=np.uint8)
                    Image.fromarray(noise).resize((640, 480) if self.gpus else (64, 48)).save(file, quality=90)
                else:
                    os.link(file.with_stem(str(row % _DISTINCT_PHOTOS)), file)
            positives = np.ndenumerate(rng.integers(len(classes), size=(images, 3)))
            content = {
                "images": [{"id": row, "file_name": f"{row}.jpg"} for row in range(images)],
                "categories": [{"id": column, "name": name} for column, name in enumerate(classes)],
                "annotations": [{"image_id": row, "category_id": int(column)} for (row, _), column in positives],
            }
            (folder / "annotations" / f"instances_{split}.json").write_text(json.dumps(content))

    def parts(self) -> list[Part]:
        parts = [Part(name, _RECIPES, partial(self.recipe, name), 1.5) for name in _PAPER_METHODS]
        parts.insert(1, Part("bdl-paper-recomputed", _RECIPES, partial(self.recipe, "bdl-paper", True), 1.5))
        parts += [Part("feature-cache", "Whole runs", self.cache), Part("probe-grid", "Whole runs", self.grid, 3)]
        if len(self.gpus) != 1:
            parts.append(Part("two-cards", "Whole runs", self.two_cards, 3))
        data = ["--data-root", str(self.root), "--weights", "none"]
        data += [] if self.gpus else [f"--set={name}={value}" for name, value in _TINY.items()]
        benchmarks = {
            "probe": data,
            "finetune": [*data, "--images", "512" if self.gpus else "8"],
            "images": data,
            "metrics": [],
        }
        for name, arguments in benchmarks.items():
            parts.append(Part(f"speed-{name}", "Speed benchmarks", partial(_benchmark, name, arguments)))
        return [*parts, Part("tests", "Tests", self.tests, 8)]

    def arguments(self, recipe: str, methods: list[str], **values: Any) -> dict[str, Any]:
        data = {"datasets": ["coco2014"], "data_root": self.root, "weights": "none"}
        return {"methods": methods, "recipe": recipe, "overrides": values if self.gpus else values | _TINY, **data}

    def cell(self, recipe: str, method: str, **values: Any) -> Cell:
        setting = "single-positive" if method == "role" else "bdl"
        return plan_cells(Grid.read({**self.arguments(recipe, [method], **values), "settings": setting}))[0]

    def recipe(self, name: str, recompute: bool = False) -> None:
        measure_recipe(self.cell(name, _PAPER_METHODS[name]), recompute, window=1.5 if self.gpus else 0.02)

    def cache(self) -> None:
        measure_cache(self.cell("probe", "an", backbone="clip-vit-b-32.openai"))

    def run(self, name: str, arguments: dict[str, Any], **more: Any) -> float:
        def run_grid() -> None:
            results = plbench.run_grid(**arguments, **more, out=self.root / name)
            if set(results["status"]) != {"done"}:
                raise RuntimeError(results["reason"].dropna().iloc[0])

        return seconds(run_grid)

    def grid(self) -> None:
        """In float32, so that all devices read one cache."""
        arguments = self.arguments("probe", _GRID_METHODS, precision="float32", epochs=12 if self.gpus else 1)
        self.run("warm-up", arguments | {"methods": "an"}, settings="bdl", devices=next(iter(self.gpus), "cpu"))
        cpus = min(usable_cores(), 8)
        choices: dict[str, Any] = {"the default workers": None}
        choices |= {"one worker": next(iter(self.gpus)), f"{cpus} CPU workers": ["cpu"] * cpus} if self.gpus else {}
        seeds = range(4 if self.gpus else 1)
        for name, devices in choices.items():
            elapsed = self.run(name, arguments, seeds=seeds, devices=devices)
            print(f"{len(read_results([self.root / name]))} `probe` cells on {name}: {elapsed:.1f} s")

    def two_cards(self) -> None:
        arguments, devices = self.arguments("bdl-paper", ["apl"], epochs=1), list(self.gpus) or ["cpu", "cpu"]
        for ranks in (2, 1):
            self.run(f"ranks-{ranks}", arguments, settings="bdl", devices=devices[:ranks], devices_per_cell=ranks)
            (record,) = read_results([self.root / f"ranks-{ranks}"])
            assert record.cost is not None
            print(f"An epoch of `bdl-paper` with its scoring, on {ranks} of the devices: {record.cost.seconds:.1f} s")

    def tests(self) -> None:
        """Each of their processes takes about 2 GB of the card."""
        processes = min(usable_cores() // 2, 6) if self.gpus else 0
        command = [sys.executable, "-m", "pytest", "-q", "-rfE", "--tb=short", "-m", "gpus", "-n", str(processes)]
        files = ["training/test_gpu.py", "training/test_batch_norm.py", "launch/test_distributed.py"]
        command += [f"tests/{file}" for file in files]
        environment = os.environ | {"OMP_NUM_THREADS": "2", "COLUMNS": "200"}
        line = ""
        with subprocess.Popen(command, cwd=_PROJECT, env=environment, stdout=subprocess.PIPE, text=True) as tests:
            for line in tests.stdout or ():
                print(line, end="", file=sys.stderr)
                if line.startswith(("FAILED", "ERROR")):
                    print(line, end="")
        print(line, end="")
        sys.exit(tests.returncode)


def _benchmark(name: str, arguments: list[str]) -> None:
    sys.argv = [name, *arguments]
    runpy.run_module(f"scripts.speed.{name}", run_name="__main__")
