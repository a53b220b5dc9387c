"""A run: one file in `OUT/runs/` for each command. It says which cells were asked for and why, and has no score."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock
from pydantic import BaseModel, Field

from ..base.errors import check_version
from ..base.files import PathName, unless_damaged, user_path, writable_folder, write_json
from ..base.hashing import digest
from .info import DatasetInfo, MaskInfo, Shown
from .layout import Suite
from .migrations import SUITE_RUNS_BEFORE, upgrade_run
from .records import now
from .schema import Description, Result, Tuning, Variant, Weights

FOLDER, FORMAT, VERSION = "runs", "plbench-run", 2
Described = TypeVar("Described", bound=Description)


class Place(BaseModel, frozen=True):
    """What a user would call a cell. A later run that lists the same place takes it over."""

    method: str
    dataset: str
    setting: str
    recipe: str
    backbone: str
    seed: int
    change: str = ""
    """For a variant, the whole method and what is changed in it."""


class Listing(BaseModel):
    """One cell of a run."""

    place: Place
    cell: str | None
    """Its id. Null until its search has chosen its hyperparameters."""
    first_stages: list[str] = []
    search: str | None = None
    """The id of the search that chooses its hyperparameters, if one does."""
    slot: int | None = None
    """In a suite, the index of its place in the table."""

    # Its role, as in `Description`.
    tuned: dict[str, Any] = {}
    tuning: Tuning | None = None
    variant: Variant | None = None
    shared_recipe: dict[str, Any] = {}
    recipe_changes: dict[str, Any] = {}

    # What may have been edited since the cell trained, without changing its result.
    shown: Shown
    dataset_title: str | None = None
    class_groups: str | None = None
    has_class_groups: bool = False
    blocks: str | None = None
    label_files: list[str] = []
    """Those of the test labels, the groups of test images and the classes."""

    def describe(self, cell: Described) -> Described:
        """The cell in this role."""
        method, recipe = cell.method, cell.recipe
        of_method = {name: value for name, value in method.changed.items() if name not in recipe.shared}
        of_method |= {name: recipe.values[name] for name in self.shared_recipe}
        parts = {
            "method": method.model_copy(update={"shown": self.shown, "changed": of_method}),
            "recipe": recipe.model_copy(update={"shared": self.shared_recipe, "changed": self.recipe_changes}),
            "dataset": cell.dataset.model_copy(update={"title": self.dataset_title, "groups": self.class_groups}),
            "mask": cell.mask.model_copy(update={"blocks": self.blocks}),
        }
        return cell.model_copy(update={**parts, "tuned": self.tuned, "tuning": self.tuning, "variant": self.variant})


class Run(BaseModel):
    format: str = FORMAT
    version: int = VERSION
    id: str
    """Equal for commands that ask for the same cells and searches."""
    name: str = "grid"
    written: str
    """When the command was last given."""
    cells: list[Listing]
    has_ended: bool = False
    """Whether its command saw every cell to its end."""

    def path(self, out: Path) -> Path:
        name = re.sub(r"[^a-z0-9]+", "-", self.name.lower()).strip("-")[:100] or "suite"
        return out / FOLDER / f"{name}-{self.id}.json"


class Placement(BaseModel):
    """One row of a suite's table under one condition and seed."""

    row: str
    backbone: str
    """As the suite or `--backbone` names it; empty for the recipe's own."""
    dataset: str
    setting: str
    proportion: float | None
    seed: int
    methods: list[str]
    weights: Weights
    has_other_recipe: bool
    cells: list[str] = []
    """Their ids, or that of a search which has yet to choose. Empty while its method does not exist."""
    mask: MaskInfo | None = None

    @property
    def key(self) -> tuple[Any, ...]:
        return self.row, self.backbone, self.dataset, self.setting, self.proportion, self.seed


class SuiteTable(BaseModel):
    """Where the cells of a suite belong."""

    name: str
    built_in: bool
    suite: Suite
    changes: list[str]
    """The flags that changed how its cells train."""
    datasets: dict[str, DatasetInfo]
    versions: dict[str, str]
    """Of the weights and the code that all its rows share."""
    slots: list[Placement]
    select: str | None = None
    baseline: str | None = None
    """With `select`, how its file or its command asked for it to be shown."""


class SuiteRun(Run, SuiteTable):
    """The run of a suite."""

    merged: frozenset[str] = Field(default=frozenset(), exclude=True)
    """The ids of later runs whose cells fill the same table."""

    def model_post_init(self, _: Any) -> None:
        listed: dict[int, list[str]] = {}
        for listing in self.cells:
            if listing.slot is not None:
                listed.setdefault(listing.slot, []).append(listing.cell or str(listing.search))
        for slot, cells in listed.items():
            self.slots[slot].cells = cells

    def results_by_id(self, results: Iterable[Result]) -> dict[str, Result]:
        """A cell that has several roles counts in the one that this run gave it."""
        ids = {self.id, *self.merged}
        of_methods = (result for result in results if not result.variant)
        return {result.id: result for result in sorted(of_methods, key=lambda result: bool(ids & result.runs))}


def new_run(cells: list[Listing], table: SuiteTable | None) -> Run:
    asked_for = [
        [
            item.search or item.cell,
            item.place.seed,
            item.slot,
            sorted(item.tuned),
            item.shared_recipe,
            bool(item.search or item.tuning),  # a search gives its cells a `tuning` only when it ends
            item.place.change,
        ]
        for item in cells
    ]
    if table is None:
        return Run(id=digest(asked_for), written=now(), cells=cells)
    layout = table.suite.model_dump(mode="json"), table.changes, [slot.key for slot in table.slots]
    return SuiteRun(id=digest(asked_for, layout), written=now(), cells=cells, **dict(table))


def write_run(out: Path, run: Run) -> None:
    path = run.path(out)
    with FileLock(writable_folder(path.parent, "Name another folder in --out.") / ".lock"):
        stored = read_run(path, quiet=True)  # a job on a cluster may have entered a choice meanwhile
        _write(path, run, stored.cells if stored else [])


def enter_choices(path: Path, chosen: Sequence[Listing]) -> None:
    """Fill in the cells that searches have chosen. On a cluster, many jobs do so in one file."""
    with FileLock(path.parent / ".lock"):
        if run := read_run(path):
            _write(path, run, chosen)


def _write(path: Path, run: Run, chosen: Sequence[Listing]) -> None:
    choices = {(listing.search, listing.place, listing.slot): listing for listing in chosen}
    cells = [item if item.cell else choices.get((item.search, item.place, item.slot), item) for item in run.cells]
    write_json(path, run.model_copy(update={"cells": cells}).model_dump(mode="json"))


def read_run(path: Path, quiet: bool = False) -> Run | None:
    with unless_damaged(path, "Repeating its command rebuilds it.", quiet):
        content = json.loads(path.read_bytes())
        check_version(path, content["version"], VERSION)
        return (SuiteRun if "suite" in content else Run).model_validate(upgrade_run(content, path))
    return None


def read_runs(folder: Path, quiet: bool = False) -> list[Run]:
    """Oldest first."""
    paths = [path for name in (SUITE_RUNS_BEFORE, FOLDER) for path in sorted((folder / name).glob("*.json"))]
    return sorted(filter(None, (read_run(path, quiet) for path in paths)), key=lambda run: run.written)


def read_suite_runs(folders: Iterable[PathName]) -> list[SuiteRun]:
    """Those of suites. Reading the results names any that are damaged."""
    runs = (run for folder in folders for run in read_runs(user_path(folder), quiet=True))
    return [run for run in runs if isinstance(run, SuiteRun)]
