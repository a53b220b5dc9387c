"""The winners of `--tune`, as a suite file that can be edited, shared and run on other data."""

import dataclasses
import itertools
import operator
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from ..base.console import say
from ..base.errors import unknown_name
from ..base.files import write_whole
from ..base.names import normalise
from ..recipes import RECIPE_OPTIONS
from ..results.schema import Tuning, search_name
from ..suites.description import Grid, Winner
from ..suites.suite_files import grid_as_toml
from .building import with_values
from .cells import Cell
from .configurations import SHARED_BY_SEARCHES

_HEADING = """\
# The winners of `plbench run --tune`, and the grid that they were tuned for. Edit any of it.
# Run it with: plbench run --suite FILE. Flags override it, so --datasets takes these values to other data.
"""
_OF_THE_SEARCH = "tune", "tune_seed", "searches", "sweep", "ablate", "sensitivity"
_OF_THE_MACHINE = "out", "devices", "devices_per_cell", "workers", "launcher", "slurm"


def save_winners(given: Grid, cells: Sequence[Cell], out: Path) -> None:
    """An earlier file may have been edited, so another gets a name of its own."""
    # The share that was held out belonged to the trials.
    overrides = {name: value for name, value in given.overrides.items() if name != "validation"}
    grid = given.without(*_OF_THE_SEARCH, *_OF_THE_MACHINE).replace(winners=_winners_of(cells), overrides=overrides)
    if not (grid.methods or grid.suite):  # a shortlist
        methods, seeds = dict.fromkeys(cell.method.name for cell in cells), {cell.seed for cell in cells}
        grid = grid.replace(methods=list(methods), add_methods=[], seeds=sorted(seeds))
    content = grid_as_toml(grid, out / "winners.toml", _HEADING)
    names = itertools.chain(["winners.toml"], (f"winners-{number}.toml" for number in itertools.count(2)))
    path = next(out / name for name in names if not (out / name).exists() or (out / name).read_bytes() == content)
    write_whole(path, content)
    say(f"The winners are in {path}. To use them again: plbench run --suite {shlex.quote(str(path))}")


def _winners_of(cells: Sequence[Cell]) -> list[Winner]:
    """One for each search. Where a method has several, each lists its seeds."""
    searches: dict[str, dict[str, Winner]] = {}
    for cell in cells:
        described = cell.description()
        winner = Winner(
            method=cell.method.name,
            setting=described.setting.name,
            proportion=described.setting.proportion,
            values={_key(cell, name): value for name, value in described.tuned_values.items()},
            dataset=cell.data.name,
            recipe=cell.recipe.name,
            backbone=cell.backbone.name,
            fixed=described.fixed_options,
        )
        of_method = searches.setdefault(repr(winner.model_dump(exclude={"values"})), {})
        search = repr((cell.tuning and cell.tuning.search, winner.values))
        seeds = sorted({*of_method.get(search, winner).seeds, cell.seed})
        of_method[search] = winner.model_copy(update={"seeds": seeds})
    return [
        winner if len(of_method) > 1 else winner.model_copy(update={"seeds": []})
        for of_method in searches.values()
        for winner in of_method.values()
    ]


def _key(cell: Cell, name: str) -> str:
    """A bare name means the method's own option, so a recipe value of the same name is marked."""
    return f"recipe.{name}" if name in cell.method.options else name.rpartition(".")[2]


def with_listed_winner(
    cell: Cell, winners: Sequence[Winner], fixed: Sequence[str], warn: Callable[[str], None]
) -> Cell:
    """`cell` with the values of the winner that fits it best. Those that the user `fixed` stay.

    Among the winners of several searches, a seed takes the one that lists it. Other seeds are dealt round.
    """

    def tuned_for(winner: Winner) -> tuple[object, ...]:
        return winner.dataset, winner.recipe, winner.backbone, winner.fixed

    setting = cell.mask.setting
    place = cell.method.name, setting.name, setting.proportion
    listed = [item for item in winners if (normalise(item.method), normalise(item.setting), item.proportion) == place]
    if not listed:
        warn(f"No winner is listed for {cell.method.name} under {setting.title}, so it runs with its defaults.")
        return cell
    ours = cell.data.name, cell.recipe.name, cell.backbone.name, cell.description().fixed_options
    best = max(listed, key=lambda winner: list(map(operator.eq, tuned_for(winner), ours)))
    searches = [winner for winner in listed if tuned_for(winner) == tuned_for(best)]
    index = next((index for index, item in enumerate(searches) if cell.seed in item.seeds), cell.seed % len(searches))
    values = {_full_name(cell, key): value for key, value in searches[index].values.items()}
    if best.recipe not in (None, cell.recipe.name):
        warn(f"A learning rate that was tuned for the recipe {best.recipe} does not carry over to another.")
        values = {name: value for name, value in values.items() if "." in name}
    values |= {name: getattr(cell.recipe, name) for name in values if name in cell.shared_recipe}
    values = {name: value for name, value in values.items() if name not in fixed}
    tuned = _marked_as_tuned(with_values(cell, values), list(values))
    return dataclasses.replace(tuned, tuning=Tuning(search=search_name(None, index)))


def _marked_as_tuned(cell: Cell, names: Sequence[str]) -> Cell:
    stage = cell.first_stage and _marked_as_tuned(cell.first_stage, [name for name in names if "." not in name])
    return dataclasses.replace(cell, tuned=dict.fromkeys(names), first_stage=stage)


def _full_name(cell: Cell, key: str) -> str:
    if key in cell.method.options:
        return f"{cell.method.name}.{key}"
    allowed = [name for name in RECIPE_OPTIONS if name not in SHARED_BY_SEARCHES]
    if key.removeprefix("recipe.") not in allowed:
        raise unknown_name(f"value of a winner for {cell.method.name}:", key, [*cell.method.options, *allowed])
    return key.removeprefix("recipe.")
