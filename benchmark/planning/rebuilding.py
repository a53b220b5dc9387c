"""From a record's spec to its cell, for commands that train or score it again."""

import contextlib
import dataclasses
import os
import platform
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..base.console import warn
from ..base.errors import InputError
from ..base.files import PathName, user_path
from ..data.dataset import DATASETS, DatasetReader
from ..data.loading import file_reader
from ..data.settings import SETTINGS
from ..method.augmentation import AUGMENTATIONS
from ..method.registry import METHODS
from ..models.backbone import MEAN, UNTRAINED
from ..plugins.registry import load_plugins
from ..recipes import RECIPES
from ..results.info import Origin
from ..results.migrations import dataset_options, original_paths
from ..results.schema import Result
from ..table.values import read_label_values
from .building import CellBuilder, Condition, Configuration, Files
from .cells import Cell
from .user_recipes import USER_RECIPES, find_recipe
from .versions import kept_file

_AGAIN = "run the grid again"


def cell_of(
    record: Result,
    *,
    table: PathName | None = None,
    data_root: PathName | None = None,
    plugins: Iterable[PathName] = (),
    weights: PathName | None = None,
    builder: CellBuilder | None = None,
) -> Cell:
    """The cell with the record's spec, or an InputError that names what has moved or changed since it ran.

    The keywords are `--datasets`, `--data-root`, `--plugin` and `--weights`, and replace the paths in the record.
    Calls with one `builder` read their dataset once.
    """
    builder = builder or CellBuilder(record.folder.absolute().parents[1], quiet=True)
    builder.stored_ids |= {record.id, str(record.method.first_stage)}  # a first stage's folder may have been deleted

    def built_from(origin: Origin) -> Cell:
        moved = record.model_copy(update={"origin": origin})
        files = Files(_data_root(moved, data_root), _weights(moved, weights), origin.skip_bad_images)
        loaded = _load_plugins(moved, [os.fspath(plugin) for plugin in plugins])
        reader = _reader(moved, table, files.root)
        paths = {"table": getattr(reader, "path", None), "data_root": files.root}
        found = {name: path and str(path.absolute()) for name, path in paths.items()}
        return _build(record, builder, reader, files, origin.model_copy(update={**found, "plugins": loaded}))

    here = _in_this_project(record)
    try:
        return built_from(here)
    except InputError:
        if record.origin.out or here == record.origin:
            raise
        return built_from(record.origin)  # those were other files of the same names


def _build(record: Result, builder: CellBuilder, reader: DatasetReader, files: Files, origin: Origin) -> Cell:
    data, setting = builder.data(reader, dataset_options(record), files), SETTINGS.get(record.setting.name)
    condition = Condition(data, setting, record.given_options("setting"), record.setting.proportion, files, origin)
    (method,), stage_options = METHODS.expand([record.method.name]), dict[str, dict[str, Any]]()
    for name, value in record.method.changed.items():
        stage, _, option = name.rpartition(".")
        stage_options.setdefault(stage, {})[option] = value
    recipe = find_recipe(record.recipe.name, data.family, record.recipe.values)
    if builder.backbone(data, recipe, files).features != record.backbone.features:
        recipe = dataclasses.replace(recipe, backbone=f"{recipe.backbone}:{record.backbone.features or MEAN}")
    # An edited plugin may have lost a hyperparameter. That is reported as the edit that it is.
    declared = {name: value for name, value in record.method.options.items() if name in method.options}
    options = method.resolve_options(data.family, declared)
    configuration = Configuration(recipe, options, record.tuned, record.recipe.shared, stage_options)
    try:
        cell = builder.cell(condition, record.seed, method, configuration)
    except InputError:  # an option may name a file from where the command was given
        if not (origin.directory and Path(origin.directory).is_dir()):
            raise
        with contextlib.chdir(origin.directory):
            cell = builder.cell(condition, record.seed, method, configuration)
    ran_untold = cell.annotation.favours_positives and not record.method.annotation  # as in an earlier release
    cell = dataclasses.replace(cell, tuning=record.tuning, sees_annotation=not ran_untold)
    if cell.source_hash != record.method.source and _ran_on_another_python(record):
        warn(f"{record.method.name} ran on another version of Python, so its code cannot be checked for edits.")
        cell = dataclasses.replace(cell, source_hash=record.method.source)
    if record.id not in (cell.id, cell.info().hash):
        raise InputError(f"The cell {record.id} cannot be rebuilt: {_difference(record, cell)}")
    return cell


def _in_this_project(record: Result) -> Origin:
    """If the results have been copied or moved, the files that came with them are used, and not the originals."""
    origin, out = record.origin, record.folder.absolute().parents[1]

    def nearby(text: str | None) -> str | None:
        if not (text and Path(text).is_absolute()):
            return text
        candidates = original_paths(text, out)
        if origin.out:
            candidates = [Path(os.path.normpath(out / os.path.relpath(text, origin.out)))]
        return next((str(path) for path in candidates if path.exists()), text)

    paths = {name: nearby(getattr(origin, name)) for name in ("directory", "table", "data_root", "weights")}
    return origin.model_copy(update={**paths, "plugins": list(map(nearby, origin.plugins))})


def _ran_on_another_python(record: Result) -> bool:
    """A fingerprint is of Python's instructions, which change with its minor version."""
    version = record.environment.get("python", platform.python_version())
    return version.split(".")[:2] != list(platform.python_version_tuple()[:2])


def _data_root(record: Result, given: PathName | None) -> Path | None:
    if given is not None:
        return user_path(given)
    recorded = record.origin.data_root
    if recorded and not Path(recorded).is_dir():
        raise InputError(f"The images were in {recorded}, which has gone. Say where they are now with --data-root DIR.")
    return Path(recorded) if recorded else None


def _weights(record: Result, given: PathName | None) -> PathName | None:
    if record.backbone.weights_hash == UNTRAINED:
        return given or UNTRAINED
    recorded = record.origin.weights
    if given is None and recorded and not Path(recorded).is_file():
        raise InputError(f"The backbone's weights were in {recorded}, which has gone. Give them with --weights FILE.")
    return given or recorded


def _load_plugins(record: Result, given: list[str]) -> list[str]:
    """Those given, and the recorded ones that the cell still needs."""
    load_plugins(given)
    loaded, gone, replaced = list(given), [], {Path(plugin).name for plugin in given}
    # What this process holds of a plugin may be an older text, so a recorded file is read again.
    refresh = not given and (record.method.source or record.setting.source or record.recipe.source)
    for plugin in record.origin.plugins:
        if Path(plugin).is_absolute() and not Path(plugin).is_file():
            gone.append(plugin)
        elif (refresh or _unregistered(record)) and Path(plugin).name not in replaced:
            load_plugins([plugin])
            loaded.append(plugin)
    if missing := _unregistered(record):
        place = f"It was in {' or '.join(gone)}, which has gone" if gone else "No plugin that was loaded defines it"
        raise InputError(f"This cell needs the {missing}. {place}. Give its file with --plugin FILE.")
    return loaded


def _unregistered(record: Result) -> str | None:
    needed: list[tuple[Any, str]] = [(METHODS, name) for name in record.method.name.split("+")]
    needed += [(SETTINGS, record.setting.name), (AUGMENTATIONS, record.recipe.values["augmentation"])]
    needed += [] if record.recipe.name in RECIPES else [(USER_RECIPES, record.recipe.name)]
    needed += [] if record.origin.table else [(DATASETS, record.dataset.name)]
    return next((f"{registry.kind} {name}" for registry, name in needed if name not in registry.all()), None)


def _reader(record: Result, given: PathName | None, root: Path | None) -> DatasetReader:
    name, origin = record.dataset.name, record.origin
    if not origin.table:
        if given is not None:
            raise InputError(f"--datasets is for a table that has moved, and this cell ran on {name}. Drop it.")
        return DATASETS.get(name)
    path = user_path(given or origin.table)
    if given is None and not path.exists():
        if not (root and (root / path.name).exists()):
            raise InputError(f"The table {path} has gone. Say where it is now with --datasets FILE.")
        path = root / path.name
    # Under its old name, which is part of the cell's spec.
    return file_reader(path, name, read_label_values(origin.label_values))


def _difference(record: Result, cell: Cell) -> str:
    now, data = cell.info(), cell.origin.table or f"the dataset {cell.data.name}"
    if now.dataset.hash != record.dataset.hash:
        sizes = [
            f"{item.train_images:,} training and {item.test_images:,} test images, {item.classes:,} classes"
            for item in (record.dataset, now.dataset)
        ]
        detail = f" (then {sizes[0]}; now {sizes[1]})" if sizes[0] != sizes[1] else ""
        return (
            f"the labels or images of {data} have changed since it ran{detail}. Point --datasets or --data-root at "
            f"the data as it was, or {_AGAIN}. An earlier release may have read or split the same files otherwise."
        )
    if now.backbone.weights_hash != record.backbone.weights_hash:
        return f"the backbone's weights are not those that it ran with. Give them with --weights FILE, or {_AGAIN}."
    for kind, then in (("method", record.method), ("setting", record.setting)):
        if getattr(now, kind).source != then.source:
            kept = kept_file(record.folder.parents[1], then.name, then.source)
            return (
                f"the plugin that defines the {kind} {then.name} has been edited since it ran. Give the "
                f"file as it was with --plugin {shlex.quote(str(kept)) if kept else 'FILE'}, or {_AGAIN}."
            )
    if now.recipe.source != record.recipe.source:
        return f"its recipe or its augmentation has been edited since it ran. Restore that, or {_AGAIN}."
    if now.mask.hash != record.mask.hash:
        return f"the setting {record.setting.name} now hides other labels. Restore its files, or {_AGAIN}."
    return (
        f"{record.method.name}, a file that it reads, or plbench's training has changed since it ran (with "
        f"plbench {record.environment.get('plbench', 'unknown')}). Restore it, or {_AGAIN}."
    )
