"""A manifest, in `OUT/suites/`: which cells fill which places of a suite's table. It holds no score."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from ..base.console import warn
from ..base.errors import InputError, describe
from ..base.files import PathName, writable_folder, write_json
from ..base.hashing import digest
from .layout import Suite
from .schema import DatasetInfo, MaskInfo, Weights

FOLDER, VERSION = "suites", 1


class Placement(BaseModel):
    """One row under one condition and seed."""

    row: str
    backbone: str
    """As the suite or `--backbone` names it; empty for the recipe's own."""
    dataset: str
    setting: str
    proportion: float | None
    seed: int
    methods: list[str]
    weights: Weights
    own_recipe: bool
    cells: list[str] = []
    """Empty while its method does not exist."""
    mask: MaskInfo | None = None

    @property
    def key(self) -> tuple[Any, ...]:
        return self.row, self.backbone, self.dataset, self.setting, self.proportion, self.seed


class Run(BaseModel):
    format: Literal["plbench-suite-run"] = "plbench-suite-run"
    version: int = VERSION
    name: str
    built_in: bool
    suite: Suite
    changes: list[str]
    """The flags that changed how its cells train."""
    datasets: dict[str, DatasetInfo]
    versions: dict[str, str]
    """Of the weights and the code that all its rows share."""
    slots: list[Placement]
    written: str
    select: str | None = None
    baseline: str | None = None
    """With `select`, how its file or its command asked for it to be shown."""

    def with_cells(self, ids: Mapping[str, str]) -> "Run":
        """A tuned cell gets its id only with its search's winner."""
        slots = [slot.model_copy(update={"cells": [ids.get(cell, cell) for cell in slot.cells]}) for slot in self.slots]
        return self.model_copy(update={"slots": slots})

    @property
    def file_name(self) -> str:
        content = digest(self.model_dump(mode="json", exclude={"written"}))
        return f"{re.sub(r'[^a-z0-9]+', '-', self.name.lower()).strip('-')[:100] or 'suite'}-{content}.json"


def write_run(out: Path, manifest: Run) -> None:
    folder = writable_folder(out / FOLDER, "Name another folder in --out.")
    write_json(folder / manifest.file_name, manifest.model_dump(mode="json"))


def read_runs(folders: Iterable[PathName]) -> list[Run]:
    manifests = []
    for path in (path for folder in folders for path in sorted((Path(folder) / FOLDER).glob("*.json"))):
        try:
            content = json.loads(path.read_bytes())
            if content["version"] > VERSION:
                raise InputError(f"{path} was written by a newer plbench. Upgrade to read it.")
            manifests.append(Run.model_validate(content))
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            warn(f"{path} is damaged ({describe(error)[:120]}) and is not used. Running its suite rebuilds it.")
    return manifests
