"""Upgrades of what earlier releases stored. Each is applied as the file is read, and no file is changed."""

from collections.abc import Sequence

from ..base.errors import InputError
from ..base.labels import count_by_class
from .comparability import grouped
from .metrics import defined, evaluate, frequency_floor, mean_average_precision, unscored_note
from .schema import Evaluation, Record
from .score_files import scores_name, stored_classes, stored_labels, stored_names, stored_split
from .selection import partial_criteria

_CORRECTED = (
    "Corrected: an earlier plbench counted a class with no known negative as AP 100. Those cells are scored anew, at "
    "the epochs whose scores were kept."
)
_UNCHECKED = (
    "Warning: an earlier plbench counted a class with no known test negative as AP 100. Some cells here have no stored "
    "scores to check for that, so their numbers may be too high."
)


def correct(records: Sequence[Record]) -> None:
    """In memory: the files stay as they are. Cells with the same labels are looked into once."""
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


def _labels_key(record: Record) -> object:
    held_out = record.mask.validation_images
    return record.dataset.hash, held_out and (held_out, record.mask.hash, record.seed)


def _describe_labels(witness: Record, members: Sequence[Record]) -> bool:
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
    return any(((count_by_class(own, 1) > 0) & (count_by_class(own, -1) == 0)).any() for own in matrices)


def _score_anew(record: Record) -> bool:
    kept = set() if record.pack else stored_names(record)
    try:
        evaluations = [_scored(record, own) for own in record.evaluations if scores_name("test", own) in kept]
    except InputError:
        return False
    if evaluations:
        record.evaluations, record.version = evaluations, 2
    return bool(evaluations)


def _scored(record: Record, old: Evaluation) -> Evaluation:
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
