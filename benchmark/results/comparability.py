"""Which records are alike. Every table, choice and comparison takes its answer from here.

Each key is equal for records that are alike in one way. `grouped` compares keys as text, so they may hold lists.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..base.console import count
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
    tuned = sorted(name for name in record.tuned if "." not in name), record.tuning is not None
    changes, backbone = sorted(record.fixed_recipe_changes.items()), record.backbone
    recipe = record.recipe.name, record.recipe.source
    return repr((recipe, changes, tuned, backbone.name, backbone.weights_hash, record.training_revision))


def training_key(record: Record) -> str:
    """The same data, backbone weights and recipe, with the same recipe values tuned in the same way."""
    values = record.recipe.shared_values | {name: "tuned" for name in record.tuned if "." not in name}
    recipe = record.recipe.name, record.recipe.source, sorted(values.items()), record.tuning is not None
    return repr((record.dataset.name, record.dataset.hash, recipe, record.backbone.name, record.backbone.weights_hash))


def method_key(record: Record) -> Any:
    """The same method: one name, with the same values fixed and the same names tuned."""
    return record.method.name, record.fixed_options, sorted(record.tuned), record.tuning and record.tuning.trials


def trials_key(record: Record) -> Any:
    """The same search: the trials that a selection rule chooses among."""
    return method_key(record), record.setting, record.seed, record.mask.hash, training_key(record)


def contents(record: Record) -> dict[Any, str]:
    """Hashes of what its setting and dataset were made from. A record of version 1 knows only its mask."""
    # An imported mask is the same for every seed.
    draw = record.setting.proportion, None if record.setting.name == "imported" else record.seed
    found = {draw: record.mask.hash, "blocks": record.mask.blocks, "class groups": record.dataset.groups}
    return {name: value for name, value in found.items() if value}


def comparable_groups(records: Iterable[Record]) -> list[list[Record]]:
    """The records that may be ranked together: one dataset, setting and recipe, whose `contents` agree."""
    found = []
    for members in grouped(records, lambda own: (setting_key(own), training_key(own), own.training_revision)):
        found += _agreeing(members)
    return found


def _agreeing(records: Iterable[Record]) -> list[list[Record]]:
    """In the order that they ran, each record joins the latest group that it does not contradict."""
    groups: list[tuple[dict[Any, str], list[Record]]] = []
    for record in sorted(records, key=lambda own: own.written):
        own = contents(record)
        fitting = [group for group in groups if all(group[0].get(name, own[name]) == own[name] for name in own)]
        if not fitting:
            groups.append(({}, []))
        known, members = (fitting or groups)[-1]
        known |= own
        members.append(record)
    return [sorted(members, key=lambda own: own.id) for _, members in groups]


def on_current_data(records: Iterable[Record]) -> list[Record]:
    """Those on the version of each dataset, and of its blocks or imported mask, that ran last."""
    kept = []
    for versions in grouped(records, dataset_key):
        newest = max(versions, key=lambda record: record.written).dataset.hash
        for members in grouped((record for record in versions if record.dataset.hash == newest), problem_key):
            kept += max(_agreeing(members), key=lambda group: max(record.written for record in group))
    return kept


def version_of(record: Record) -> tuple[int, int, str | None, Any]:
    """Of the code that trained it."""
    method = record.method
    return record.training_revision, method.revision, method.source, method.first_stage_version


def newest_version(records: Iterable[Record]) -> tuple[Any, ...]:
    """Of one method: the highest revision, and then the source that ran last."""
    return version_of(max(records, key=lambda record: (version_of(record)[:2], record.written)))


def newest_versions(records: Iterable[Record]) -> list[Record]:
    """Within one dataset, setting and recipe, keep the version of each method that ran last. It notes the others."""
    kept = []
    for members in grouped(records, lambda own: (own.method.name, own.setting.name, training_key(own))):
        newest = newest_version(members)
        current = [record for record in members if version_of(record) == newest]
        # An edit of a file that a method reads, such as its word vectors, makes a new version under the same options.
        current = _latest(current, lambda own: sorted(own.method.options.items()), lambda own: own.method.prepared)
        # So does another search, or an edit of its winners.
        current = _latest(current, _search_key, lambda own: own.tuning and own.tuned_values)
        if older := len(members) - len(current):
            caution = f"Left out: {count(older, 'cell')} of an older version or search of {current[0].method.name}."
            for record in current:
                record.cautions = [*record.cautions, caution]
        kept += current
    return kept


def _search_key(record: Record) -> Any:
    return record.fixed_options, record.setting, record.mask.blocks, record.tuning and record.tuning.trials


def _latest(records: Sequence[Record], key: Callable[[Record], Any], variant: Callable[[Record], Any]) -> list[Record]:
    """Among the records of each key, those of the variant that ran last."""
    if not any(map(variant, records)):
        return list(records)
    latest = {repr(key(record)): variant(record) for record in sorted(records, key=lambda record: record.written)}
    return [record for record in records if variant(record) == latest[repr(key(record))]]
