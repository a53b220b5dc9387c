"""Results to build leaderboards from, with scores that are made up and nothing trained."""

import contextlib
import dataclasses
import re
from pathlib import Path
from unittest import mock

from plbench.data.images import CheckedImages
from plbench.datasets.shapes import shapes
from plbench.grid import run_grid
from plbench.launch.launcher import Launch, stored_records
from plbench.models import teacher
from plbench.models.backbone import Backbone
from plbench.planning import building
from plbench.results import runs
from plbench.results.records import write_record
from plbench.results.schema import Record

METRICS = ("mAP", "CF1", "OF1", "OP", "OR", "CP", "CR", *(f"mAP G{group}" for group in range(1, 6)))
HOSTILE = ["a|b", "_under_score_", "<script>alert(1)</script>", "=cmd()", r"$x^2$ & 5% \end{table} [é] 漢"]


def made_up_score(cell):
    """60 for a method with two letters, 1 more for each further letter; plus the seed, plus 10 × the proportion."""
    return 58 + len(cell.method.name) + cell.seed + 10 * (cell.mask.setting.proportion or 0)


@contextlib.contextmanager
def stand_ins():
    """Every dataset is a small official one, and every backbone is pretrained."""
    dataset = dataclasses.replace(shapes(train_images=40, test_images=10), official=True)

    def backbone(recipe, *_):
        shape = {"map_shape": [8, 1, 1], "frozen_flops": 0, "trained_flops": 0, "trained_parameters": 0}
        return Backbone(recipe.backbone, recipe.image_size, recipe.freeze, None, "0123456789abcdef", [], [], **shape)

    with (
        mock.patch.object(
            building,
            "load",
            lambda reader, *_, **__: (
                dataset,
                CheckedImages(dataset.train.images, reader.name),
                CheckedImages(dataset.test.images, ""),
            ),
        ),
        mock.patch.object(building, "describe_backbone", backbone),
        mock.patch.object(teacher, "describe_backbone", backbone),
    ):
        yield


def pretend(out, score=made_up_score, written="2024", **arguments):
    """Plan a grid for real, and write records for it. `score` gives a cell's mAP, or its status if it has none.

    Each further metric is 1 lower, and EMA weights score 0.5 more.
    """

    def run(launch, cells):
        for cell in cells:
            if (value := score(cell)) is None:
                continue
            done = not isinstance(value, str)
            evaluations = [
                {"epoch": 0, "weights": kind, "test": {name: value + extra - at for at, name in enumerate(METRICS)}}
                for kind, extra in (("raw", 0), ("ema", 0.5))
                if done
            ]
            for evaluation in evaluations:
                if not cell.data.name.startswith("openimages"):
                    evaluation["test"] = {name: score for name, score in evaluation["test"].items() if " " not in name}
                if cell.recipe.validation:  # the order of the test split, reversed
                    evaluation["validation"] = {"assumed_negative_mAP": -value}
            outcome = {
                "status": "done" if done else value,
                "reason": None if done else "it <broke>",
                "written": written,
            }
            record = Record(**dict(cell.info()), **outcome, epochs=[{"epoch": 0, "loss": 1.5}], evaluations=evaluations)
            cell.folder(Path(out)).mkdir(parents=True, exist_ok=True)
            write_record(cell.folder(Path(out)), record)
        return stored_records(cells, Path(out))

    with stand_ins(), mock.patch.object(Launch, "train", run), mock.patch.object(runs, "now", lambda: written):
        run_grid(out=out, devices="cpu", **arguments)
    return out


def register_hostile():
    import plbench

    for name in HOSTILE:
        plbench.register_method(name)(lambda logits, labels, weight=1.0: weight * logits.sum())
    return [name.lower().replace("_", "-") for name in HOSTILE]


def hostile_results(out):
    """Methods and rows with hostile names. Only a suite's labels can keep underscores and capitals."""
    suite = Path(out) / "=<b>_suite|.toml"
    suite.parent.mkdir(exist_ok=True)
    rows = ", ".join(f"{{ label = '{name}', method = '{name}' }}" for name in HOSTILE)
    suite.write_text(f"version = 1\ndatasets = 'shapes'\nsettings = 'bdl'\nrows = [{rows}]", encoding="utf-8")
    register_hostile()
    return pretend(out, suite=suite, seeds=[0, 1])


def cells_of(markdown):
    """For each table, by its title: its lines as lists of text, and all of its caption.

    A line of the paper's figures joins the line above it, in brackets.
    """
    tables = {}
    for part in markdown.split("### ")[1:]:
        title, body, *caption = part.strip().split("\n\n")
        lines = []
        for line in (line for line in body.splitlines() if not line.startswith("|:")):
            texts = [text.strip() for text in re.split(r"(?<!\\)\|", line)[1:-1]]
            if "*paper*" in texts:
                quotes = [f" [{text.strip('*')}]" if text not in ("", "*paper*") else "" for text in texts]
                texts = [ours + quote for ours, quote in zip(lines.pop(), quotes, strict=True)]
            lines.append(texts)
        tables[title] = lines, " ".join(caption)
    return tables


def without_details(markdown):
    """As `plbench run` prints it."""
    return re.sub(r"\n\n<details>.*?</details>", "", markdown, flags=re.DOTALL)
