"""Upgrades of what earlier releases stored. Each is applied as the file is read, and no file is changed."""

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..base.errors import InputError
from ..base.hashing import digest
from ..base.labels import count_by_class
from .comparability import grouped
from .metrics import defined, evaluate, frequency_floor, mean_average_precision, unscored_note
from .schema import VERSION, CellInfo, Description, Evaluation, Result, Tuning, search_name
from .score_files import scores_name, stored_classes, stored_labels, stored_names, stored_split
from .selection import partial_criteria
from .spec import MaskSpec, SettingSpec
from .titles import built_in_titles

RECIPE_VALUES_BEFORE = {
    "labelled_only": False,
    "standardise": True,
    "validation_split": "seeded",
    "decay_biases": False,
    "zero_head": True,
}
"""What a cell trained with if its record, of version 1 or 2, does not name the value."""
SUITE_RUNS_BEFORE = "suites"
"""The folder of version-1 runs. Only suites had one."""

_CORRECTED = (
    "Corrected: an earlier plbench counted a class with no known negative as AP 100. Those cells are scored anew, at "
    "the epochs whose scores were kept."
)
_UNCHECKED = (
    "Warning: an earlier plbench counted a class with no known test negative as AP 100. Some cells here have no stored "
    "scores to check for that, so their numbers may be too high."
)


def upgrade_record(content: dict[str, Any]) -> dict[str, Any]:
    """A record of version 1 or 2 holds its role too, and so reads as a line of a pack does."""
    if content["version"] == VERSION:
        return content
    method, dataset, tuning = content["method"], content["dataset"], content.get("tuning")
    titles = built_in_titles()
    parts = [titles["methods"].get(name, {"title": name}) for name in method["name"].split("+")]
    shown = {
        "title": " + ".join(part["title"] for part in parts),
        "url": parts[0].get("url", ""),
        "cite": ",".join(dict.fromkeys(part["cite"] for part in parts if part.get("cite"))),
        "summary": "" if method["source"] else " ".join(part.get("summary", "") for part in parts).strip(),
    }
    return content | {
        "version": 1 if content["version"] == 1 else VERSION,  # until `correct_scores` has looked at it
        "method": method | {"shown": shown | (method.get("shown") or {})},
        "dataset": dataset | {"title": dataset.get("title") or titles["datasets"].get(dataset["name"])},
        "recipe": _upgrade_recipe(content["recipe"]),
        "was_first_stage": not content.get("requested", True),
        "tuning": None if tuning is None else _upgrade_tuning(tuning),
        "sees_test": not content["evaluations"] or bool(content["evaluations"][0]["test"]),
        # Packs left out the cost, which says that a head was solved.
        "cost": content.get("cost") or ({"steps": 0} if tuning and tuning.get("steps") == 0 else None),
    }


def _upgrade_tuning(tuning: dict[str, Any]) -> dict[str, Any]:
    return tuning | {"search": search_name(tuning.get("seed")), "is_baseline": tuning.get("is_floor", False)}


def _upgrade_recipe(recipe: dict[str, Any]) -> dict[str, Any]:
    """A default that has moved since counts as a change, in its own recipe and in a user's that may be based on it."""
    values = RECIPE_VALUES_BEFORE | recipe["values"]
    moved = {}
    if (recipe["name"] == "probe" or recipe.get("source")) and values["cache_features"]:
        moved["standardise"] = values["standardise"]
    if (recipe["name"] == "finetune" or recipe.get("source")) and values["freeze"] == "stage2":
        moved["freeze"] = "stage2"
    return recipe | {"values": values, "changed": moved | recipe["changed"]}


def former_id(
    cell: CellInfo,
    tuned: Mapping[str, Any],
    tuning: Tuning | None,
    shared_recipe: Mapping[str, Any],
    first_stage: str | None,
    augmentation_source: str | None,
) -> str:
    """The id that records of version 1 and 2 gave this cell in this role. A cell that is stored under it keeps it.

    So do its checkpoint, the cells that use it as a first stage, and whatever else names it.
    """
    method, recipe = cell.method, cell.recipe
    further = {
        "shared recipe": dict(shared_recipe),
        "trial": not cell.sees_test and [cell.stop_below, cell.keeps_scores],
        "tuned once": tuning is not None,
        "augmentation": augmentation_source,
        "features": cell.backbone.features,  # no such cell is stored, and it must not pass for one without
    }
    return digest(
        [cell.dataset.name, cell.dataset.hash],
        [mask_identity(cell.setting, cell.mask), cell.mask.hash, cell.seed],
        [recipe.name, without_later_values(recipe.values), cell.backbone.weights_hash, cell.training_revision],
        [method.name, method.revision, method.source, method.options, method.prepared],
        sorted(tuned),
        first_stage,
        *(item for item in further.items() if item[1]),
    )


def mask_identity(setting: SettingSpec, mask: MaskSpec) -> dict[str, Any]:
    """As stored hashes of cells and of folds have it."""
    return setting.model_dump() | ({"rows": mask.fold} if mask.fold else {})


def without_later_values(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """As stored hashes of cells and of users' recipes have it."""
    return {name: value for name, value in recipe.items() if (name, value) not in RECIPE_VALUES_BEFORE.items()}


def seeds_of_former_searches(submitted: Mapping[str, str], alive: Collection[str]) -> set[int]:
    """Those that Slurm is still at work on. They were submitted as `SEARCH-SEED`, under an id that has changed."""
    return {int(key.partition("-")[2]) for key, job in submitted.items() if "-" in key and job in alive}


def stored_ids(out: Path) -> frozenset[str]:
    """Of the cells that a results folder holds, finished or not, or has submitted to Slurm."""
    names = [cell.name for pattern in ("cells/*", "*/cells/*") for cell in out.glob(pattern)]
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):  # submitting reports any damage
        names += list(json.loads((out / "slurm/submissions.json").read_bytes())["cells"])
    return frozenset(str(name).rpartition("-")[2] for name in names)


def dataset_options(record: Description) -> dict[str, Any]:
    """Those that read its dataset as it was read then. Version 1 took no column of a table for its split unasked."""
    options = record.given_options("dataset")
    is_unasked = "tag_separator" in record.dataset.options and "split" not in record.dataset.options
    return options | ({"split": "no"} if is_unasked else {})


def original_paths(text: str, out: Path) -> list[Path]:
    """Where a file may be now that a version-1 record names, which does not say where its own folder was."""
    parts = Path(text).parts
    return [base.joinpath(*parts[start:]) for base in (out, *out.parents) for start in range(1, len(parts))]


def upgrade_suite(values: Mapping[str, Any]) -> dict[str, Any]:
    """A suite of version 1 always has a table, and any of its rows may name a method that is not registered."""
    if values["version"] != 1:
        return dict(values)
    rows = values.get("rows", [])
    if isinstance(rows, list):
        rows = [{"method": row} if isinstance(row, str) else row for row in rows]
        rows = [row | {"quoted": True} if isinstance(row, dict) else row for row in rows]
    return {**values, "version": 2, "rows": rows}


def upgrade_run(content: dict[str, Any], path: Path) -> dict[str, Any]:
    """Version 1 has a suite's table alone. Its cells' records hold their roles."""
    if content["version"] != 1:
        return content
    changes = [change.replace("tuned once for all seeds", "tuned hyperparameters") for change in content["changes"]]
    slots = [slot | {"has_other_recipe": slot["own_recipe"]} for slot in content["slots"]]
    of_run = {"version": 2, "id": path.stem, "cells": [], "slots": slots, "has_ended": True}
    return content | of_run | {"suite": upgrade_suite(content["suite"]), "changes": changes}


def correct_scores(records: Sequence[Result]) -> None:
    """Version 1 gave an AP of 100 to a class with no known negative. Cells with the same labels are checked once."""
    old = [record for record in records if record.version == 1 and record.status == "done"]
    for members in grouped(old, _labels_key):
        witness = next((record for record in members if not record.pack and stored_names(record)), None)
        try:
            is_affected = witness is not None and _describe_labels(witness, members)
        except InputError:
            witness, is_affected = None, False
        for record in members:
            if is_affected and _score_anew(record):
                record.cautions = [*record.cautions, _CORRECTED]
            elif is_affected or (witness is None and record.dataset.test_labels.unknown):
                record.cautions = [*record.cautions, _UNCHECKED]


def _labels_key(record: Result) -> object:
    held_out = record.mask.validation_images
    return record.dataset.hash, held_out and (held_out, record.mask.hash, record.seed)


def _describe_labels(witness: Result, members: Sequence[Result]) -> bool:
    """Give the records what newer ones say of their labels. True if a class has positives and no negative."""
    names = ["test/labels", *(["validation/labels"] if witness.mask.validation_images else [])]
    matrices, classes = [stored_labels(witness, name) for name in names], stored_classes(witness)[0]
    note, floor = unscored_note(classes, matrices[0], "test"), frequency_floor(matrices[0])
    for record in members:
        record.dataset.floor = floor
        if note and note not in record.dataset.notes:
            record.dataset.notes = [*record.dataset.notes, note]
        if len(matrices) > 1:
            record.mask.validation_note = unscored_note(classes, matrices[1], "validation")
    return any(((count_by_class(labels, 1) > 0) & (count_by_class(labels, -1) == 0)).any() for labels in matrices)


def _score_anew(record: Result) -> bool:
    kept = set() if record.pack else stored_names(record)
    try:
        evaluations = [_scored(record, old) for old in record.evaluations if scores_name("test", old) in kept]
    except InputError:
        return False
    if evaluations:
        record.evaluations, record.version = evaluations, VERSION
    return bool(evaluations)


def _scored(record: Result, old: Evaluation) -> Evaluation:
    has_groups = any(name.startswith("mAP ") for name in old.test)
    test = evaluate(*stored_split(record, old, "test"), groups=stored_classes(record)[1] if has_groups else None)
    validation = {}
    if old.validation:
        validation = partial_criteria(*stored_split(record, old, "validation"))
        validation["clean_mAP"] = mean_average_precision(*stored_split(record, old, "validation", "clean_labels"))
    return Evaluation(epoch=old.epoch, weights=old.weights, test=defined(test), validation=defined(validation))


def upgrade_model(content: dict) -> dict:
    """The model.json of version 1 or 2 does not say how its release scaled images of over 8 bits."""
    if content["version"] > 2:
        return content
    architecture, steps = dict(content["architecture"]), content["preprocessing"]
    architecture["borrowed"] = architecture.pop("own")
    white = {"colour": [65535]}
    if "calibrated" not in architecture:  # the first release, which took whole numbers to fill 16 bits
        white |= {"grey": [65535], "floating": [1, 255, 65535]}
    return content | {"architecture": architecture, "preprocessing": steps and {"white": white, **steps}}
