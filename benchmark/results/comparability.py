"""Which records are alike. Every table, choice and comparison takes its answer from here.

Each key is equal for records that are alike in one way. `grouped` compares keys as text, so they may hold lists.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..base.console import count
from .schema import Result


def grouped(records: Iterable[Result], key: Callable[[Result], Any]) -> list[list[Result]]:
    """In the order of their first members."""
    groups: dict[str, list[Result]] = {}
    for record in records:
        groups.setdefault(repr(key(record)), []).append(record)
    return list(groups.values())


def dataset_key(record: Result) -> Any:
    """The same dataset as the user names it, whichever version of its files."""
    options = record.dataset.options.items()
    return record.dataset.name, sorted(item for item in options if item[1] is not None and item != ("blank", "unknown"))


def setting_key(record: Result) -> str:
    """The same way of hiding labels, at any proportion."""
    return repr((record.setting.name, sorted(record.setting.options.items()), record.setting.source))


def problem_key(record: Result) -> Any:
    """The same dataset, setting and proportion as the user names them, under any recipe."""
    setting = record.setting
    return dataset_key(record), setting.name, setting.proportion, sorted(setting.options.items())


def _backbone_key(record: Result) -> Any:
    """Imported rows are ranked whatever their backbones, which their table names."""
    return None if record.method.imported else (record.backbone.name, record.backbone.weights_hash)


def protocol_key(record: Result) -> str:
    """Trained alike, on any dataset. A recipe's own values may differ by dataset, so only the changes count."""
    tuned = sorted(name for name in record.tuned if "." not in name), record.tuning is not None
    changes, recipe = sorted(record.fixed_recipe_changes.items()), (record.recipe.name, record.recipe.source)
    return repr((recipe, changes, tuned, _backbone_key(record), record.training_revision))


def training_key(record: Result) -> str:
    """The same data, backbone weights and recipe, with the same recipe values tuned in the same way."""
    values = record.recipe.shared_values | {name: "tuned" for name in record.tuned if "." not in name}
    recipe = record.recipe.name, record.recipe.source, sorted(values.items()), record.tuning is not None
    return repr((record.dataset.name, record.dataset.hash, recipe, _backbone_key(record)))


def method_key(record: Result) -> Any:
    """The same row: one method, with the same values fixed, and the same names tuned on the same budget."""
    row = record.method.name, record.fixed_options, sorted(record.tuned), record.tuning and record.tuning.trials
    return (*row, record.variant.whole, record.change) if record.variant else row


def copy_key(record: Result) -> str:
    """The same training in the same role. Its id cannot tell that: roles share one, and releases differ in it."""
    method = record.method
    version = version_of(record), sorted(method.options.items()), method.prepared, method.annotation
    return repr((trials_key(record), version, sorted(record.recipe.values.items())))


def trials_key(record: Result) -> Any:
    """The same search: the trials that a selection rule chooses among."""
    return method_key(record), record.setting, record.seed, record.mask.hash, training_key(record)


def contents(record: Result) -> dict[Any, str]:
    """Hashes of what its setting and dataset were made from. A record of version 1 knows only its mask."""
    # An imported mask is the same for every seed.
    draw = record.setting.proportion, None if record.setting.name == "imported" else record.seed
    hashes = {draw: record.mask.hash, "blocks": record.mask.blocks, "class groups": record.dataset.groups}
    return {name: value for name, value in hashes.items() if value}


def comparable_groups(records: Iterable[Result]) -> list[list[Result]]:
    """The records that may be ranked together: one dataset, setting and recipe, whose `contents` agree."""
    alike = grouped(records, lambda record: (setting_key(record), training_key(record), record.training_revision))
    return [group for members in alike for group in _agreeing(members)]


def with_imported(groups: Sequence[list[Result]], imported: Sequence[Result]) -> list[list[Result]]:
    """An imported record follows the trained ones in each group that has its data, proportion and masks.

    Those that fit none make groups of their own.
    """

    def place(record: Result) -> str:
        return repr((record.dataset.name, record.dataset.hash, setting_key(record), record.setting.proportion))

    joined = []
    for group in groups if imported else ():
        places, hashes = set(map(place, group)), dict(item for record in group for item in contents(record).items())
        joined.append(group + [record for record in imported if place(record) in places and _fits(record, hashes)])
    placed = {id(record) for group in joined for record in group}
    return [*(joined or groups), *comparable_groups(record for record in imported if id(record) not in placed)]


def _fits(record: Result, hashes: dict[Any, str]) -> bool:
    return all(hashes.get(name, item) == item for name, item in contents(record).items())


def _agreeing(records: Iterable[Result]) -> list[list[Result]]:
    """In the order that they ran, each record joins the latest group that it does not contradict."""
    groups: list[tuple[dict[Any, str], list[Result]]] = []
    for record in sorted(records, key=lambda record: record.written):
        fitting = [group for group in groups if _fits(record, group[0])]
        if not fitting:
            groups.append(({}, []))
        known, members = (fitting or groups)[-1]
        known |= contents(record)
        members.append(record)
    return [sorted(members, key=lambda record: record.id) for _, members in groups]


def on_current_data(records: Iterable[Result]) -> list[Result]:
    """Those on the version of each dataset, and of its blocks or imported mask, that ran last."""
    kept = []
    for versions in grouped(records, dataset_key):
        newest = max(versions, key=lambda record: record.written).dataset.hash
        for members in grouped((record for record in versions if record.dataset.hash == newest), problem_key):
            kept += max(_agreeing(members), key=lambda group: max(record.written for record in group))
    return kept


def version_of(record: Result) -> tuple[int, int, str | None, Any]:
    """Of the code that trained it."""
    method = record.method
    return record.training_revision, method.revision, method.source, method.first_stage_version


def newest_version(records: Iterable[Result]) -> tuple[Any, ...]:
    """Of one method: the highest revision, and then the source that ran last."""
    return version_of(max(records, key=lambda record: (version_of(record)[:2], record.written)))


def newest_versions(records: Iterable[Result]) -> list[Result]:
    """Within one dataset, setting and recipe, keep the version of each method that ran last. It notes the others.

    A variant stays as long as the cell that it varies does.
    """
    kept, records = [], list(records)
    of_methods = (record for record in records if not record.variant)
    for members in grouped(of_methods, lambda record: (record.method.name, record.setting.name, training_key(record))):
        newest = newest_version(members)
        current = [record for record in members if version_of(record) == newest]
        if any(record.method.annotation for record in current):  # which no record before version 3 was given
            current = [record for record in current if record.version >= 3]
        current = _latest_searches(_latest_preparations(current))
        if older := len(members) - len(current):
            caution = f"Left out: {count(older, 'cell')} of an older version or search of {current[0].method.name}."
            for record in current:
                record.cautions = [*record.cautions, caution]
        kept += current
    return kept + [variant for variants in variants_of(kept, records) for variant in variants]


def variants_of(wholes: Sequence[Result], records: Iterable[Result]) -> list[list[Result]]:
    """For each of `wholes`, the variants among the records that were made from it, each as it was last asked for."""
    by_whole: dict[str, list[Result]] = {}
    for record in sorted(records, key=lambda record: (record.written, record.status == "done")):
        if record.variant:
            by_whole.setdefault(record.variant.whole, []).append(record)

    def is_same_role(variant: Result, whole: Result) -> bool:
        """A cell may be a search's winner, and also the same values set by hand."""
        if variant.tuning and whole.tuning:
            return variant.tuning.trials in (None, whole.tuning.trials)
        return variant.tuning is whole.tuning

    return [
        list({item.change: item for item in by_whole.get(whole.id, ()) if is_same_role(item, whole)}.values())
        for whole in wholes
    ]


def _latest_preparations(records: Sequence[Result]) -> list[Result]:
    """An edit of a file that a method reads, such as its word vectors, makes a new version under the same options.

    So does importing other scores for one mask and seed.
    """

    def options(record: Result) -> str:
        draw = record.method.imported and (record.setting, record.seed, record.mask.hash)
        return repr((sorted(record.method.options.items()), draw))

    latest = {options(record): record.method.prepared for record in sorted(records, key=lambda record: record.written)}
    return [record for record in records if record.method.prepared == latest[options(record)]]


def _latest_searches(records: Sequence[Result]) -> list[Result]:
    """Once another search, or an edited winner, has taken over one seed of a search, its earlier cells are left out.

    Those that have been asked for since then stay, as when `--searches 1` is followed by more searches.
    """

    def row(record: Result) -> str:
        return repr((method_key(record), record.setting, record.mask.blocks))

    def search(record: Result) -> str:
        return repr((row(record), record.tuning and (record.tuning.search, record.tuned_values)))

    latest = {(row(item), item.seed): item for item in sorted(records, key=lambda record: record.written)}
    current, lost_a_seed = [], dict[str, str]()
    for record in records:
        if search(successor := latest[row(record), record.seed]) == search(record):
            current.append(record)
        else:
            lost_a_seed[search(record)] = max(successor.written, lost_a_seed.get(search(record), ""))
    return [record for record in current if record.written >= lost_a_seed.get(search(record), "")]
