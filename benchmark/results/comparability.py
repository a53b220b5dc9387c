"""Which records are alike. Every table, choice and comparison takes its answer from here.

Each key is equal for records that are alike in one way. `grouped` compares keys as text, so they may hold lists.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .schema import Record


def grouped(records: Iterable[Record], key: Callable[[Record], Any]) -> list[list[Record]]:
    """In the order of their first members."""
    groups: dict[str, list[Record]] = {}
    for record in records:
        groups.setdefault(repr(key(record)), []).append(record)
    return list(groups.values())


def dataset_key(record: Record) -> Any:
    """The same dataset as the user names it, whichever version of its files."""
    return record.dataset.name, sorted(item for item in record.dataset.options.items() if item[1] is not None)


def setting_key(record: Record) -> str:
    """The same way of hiding labels, at any proportion."""
    return repr((record.setting.name, sorted(record.setting.options.items()), record.setting.source))


def problem_key(record: Record) -> Any:
    """The same dataset, setting and proportion as the user names them, under any recipe."""
    setting = record.setting
    return dataset_key(record), setting.name, setting.proportion, sorted(setting.options.items())


def protocol_key(record: Record) -> str:
    """Trained alike, on any dataset. A recipe's own values may differ by dataset, so only the changes count."""
    tuned = sorted(name for name in record.tuned if "." not in name)
    changes, backbone = sorted(record.fixed_recipe_changes.items()), record.backbone
    return repr((record.recipe.name, changes, tuned, backbone.name, backbone.weights_hash, record.training_revision))


def training_key(record: Record) -> str:
    """The same data, backbone weights and recipe, with the same recipe values tuned."""
    values = [
        (name, "tuned" if name in record.tuned else value) for name, value in sorted(record.recipe.values.items())
    ]
    data, backbone = record.dataset, record.backbone
    return repr((data.name, data.hash, record.recipe.name, values, backbone.name, backbone.weights_hash))


def method_key(record: Record) -> Any:
    """The same method: one name, with the same values fixed and the same names tuned."""
    return record.method.name, record.fixed_options, sorted(record.tuned)


def trials_key(record: Record) -> Any:
    """The same search: the trials that a selection rule chooses among."""
    return method_key(record), record.setting, record.seed, record.mask.hash, training_key(record)


def comparable_groups(records: Iterable[Record]) -> list[list[Record]]:
    """The records that may be ranked together: one dataset, setting and recipe, and masks that agree."""
    found: list[list[Record]] = []
    for members in grouped(records, lambda own: (setting_key(own), training_key(own), own.training_revision)):
        groups: list[tuple[dict[Any, str], list[Record]]] = []
        for record in members:
            draw = record.setting.proportion, record.seed
            fitting = [group for group in groups if group[0].get(draw, record.mask.hash) == record.mask.hash]
            if not fitting:
                groups.append(({}, []))
            masks, alike = (fitting or groups[-1:])[0]
            masks[draw] = record.mask.hash
            alike.append(record)
        found += [alike for _, alike in groups]
    return found


def version_of(record: Record) -> tuple[int, int, str | None, Any]:
    """Of the code that trained it."""
    method = record.method
    return record.training_revision, method.revision, method.source, method.first_stage_version


def newest_version(records: Iterable[Record]) -> tuple[Any, ...]:
    """Of one method: the highest revision, and then the source that ran last."""
    return version_of(max(records, key=lambda record: (version_of(record)[:2], record.written)))


def newest_versions(records: Iterable[Record]) -> list[Record]:
    """Within one dataset, setting and recipe, keep only the version of each method that ran last."""
    kept = []
    for members in grouped(records, lambda own: (own.method.name, own.setting.name, training_key(own))):
        newest = newest_version(members)
        kept += _with_latest_files([record for record in members if version_of(record) == newest])
    return kept


def _with_latest_files(records: Sequence[Record]) -> list[Record]:
    """An edit of a file that a method reads, such as its word vectors, makes a new version under the same options."""

    def options(record: Record) -> str:
        return repr(sorted(record.method.options.items()))

    in_order = sorted(records, key=lambda record: record.written)
    latest = {options(record): record.method.prepared for record in in_order}
    return [record for record in records if record.method.prepared == latest[options(record)]]
