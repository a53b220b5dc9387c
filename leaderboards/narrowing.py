"""Keeping the methods, seeds and metrics that a reader asked for."""

import statistics
from collections.abc import Collection, Iterable, Sequence

from plbench.base.errors import InputError, some, unknown_name
from plbench.base.names import normalise
from plbench.results.runs import Placement, Run
from plbench.results.schema import Result

from .conditions import Board, Condition


def of_methods(
    records: Sequence[Result], manifests: Sequence[Run], methods: Iterable[str]
) -> tuple[list[Result], list[Run]]:
    """These methods, or suites' rows with these labels, so that the rest of a folder has no say in their intervals."""
    wanted = {normalise(name).partition(" (")[0] for name in methods}
    slots = [slot for manifest in manifests for slot in manifest.slots]
    names = {record.method.name for record in records} | {normalise(slot.row) for slot in slots}
    if unknown := wanted - names:
        raise unknown_name("method among these results:", min(unknown), names)

    def is_wanted(slot: Placement) -> bool:
        return normalise(slot.row) in wanted or bool(slot.methods and wanted.issuperset(slot.methods))

    in_rows = {cell for slot in slots if is_wanted(slot) for cell in slot.cells}
    kept = [record for record in records if record.method.name in wanted or record.id in in_rows]
    return kept, [
        own for manifest in manifests if (own := with_placements(manifest, filter(is_wanted, manifest.slots))).slots
    ]


def of_seeds(
    records: Sequence[Result], manifests: Sequence[Run], seeds: Collection[int]
) -> tuple[list[Result], list[Run]]:
    found = {record.seed for record in records} | {slot.seed for manifest in manifests for slot in manifest.slots}
    if absent := sorted(set(seeds) - found):
        raise InputError(f"No cell has seed {some(absent, 10)}. Choose --seeds among {some(sorted(found), 20)}.")
    narrowed = (with_placements(own, (slot for slot in own.slots if slot.seed in seeds)) for own in manifests)
    return [record for record in records if record.seed in seeds], [own for own in narrowed if own.slots]


def with_placements(manifest: Run, slots: Iterable[Placement]) -> Run:
    return manifest.model_copy(update={"slots": list(slots)})


def shared_seeds(each: Sequence[set[int]]) -> set[int]:
    """The seeds to rank some rows on, given those that each has.

    A seed that only some have would leave the others unranked, so it is left out. But a row with under half the usual
    number is unfinished and has no say, and where that would leave under half of them, all seeds stay.
    """
    enough = statistics.median_low(map(len, each)) / 2
    common = set.intersection(*(seeds for seeds in each if len(seeds) >= enough))
    return common if len(common) >= enough else set.union(*each)


def keep_shared_seeds(board: Board) -> None:
    """The proportions of a dataset go together, since they are averaged."""
    for conditions in [board.conditions] if board.by_proportion else [[own] for own in board.conditions]:
        seeds = shared_seeds([set(by_seed) for own in conditions for by_seed in own.trials.values()])
        for condition in conditions:
            if all(seeds & by_seed.keys() for by_seed in condition.trials.values()):  # no row may vanish
                _keep(condition, seeds)


def _keep(condition: Condition, seeds: set[int]) -> None:
    condition.seeds_left_out = sorted(condition.seeds - seeds)
    condition.records = [record for record in condition.records if record.seed in seeds]
    for label, by_seed in condition.trials.items():
        condition.trials[label] = {seed: trials for seed, trials in by_seed.items() if seed in seeds}
