"""The winners of `--tune`, as a suite file that can be edited, shared and run on other data."""

import dataclasses
import itertools
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..base.console import say, warn
from ..base.errors import unknown_name
from ..base.files import atomic_write
from ..base.names import normalise
from ..recipes import RECIPE_OPTIONS
from ..results.schema import Tuning
from ..suites.description import Grid, Winner
from ..suites.suite_files import grid_as_toml
from .cells import Cell
from .trials import SHARED_BY_SEARCHES
from .tuning import Result, with_result

_HEADING = """\
# The winners of `plbench run --tune`, and the grid that they were tuned for. Edit any of it.
# Run it with: plbench run --suite FILE. Flags override it, so --datasets takes these values to other data.
"""
_NOT_SAVED = ("tune", "tune_seed", "sweep", "out", "devices", "devices_per_cell", "workers", "launcher", "slurm")


def save_winners(given: Grid, cells: Sequence[Cell], out: Path) -> None:
    """An earlier file may have been edited, so another gets a name of its own."""
    winners = {repr(winner): winner for winner in map(_winner_of, cells)}
    # The share that was held out belonged to the trials.
    overrides = {name: value for name, value in given.overrides.items() if name != "validation"}
    grid = given.without(*_NOT_SAVED).replace(winners=list(winners.values()), overrides=overrides)
    if not (grid.methods or grid.suite):  # a shortlist
        methods, seeds = dict.fromkeys(cell.method.name for cell in cells), {cell.seed for cell in cells}
        grid = grid.replace(methods=list(methods), add_methods=[], seeds=sorted(seeds))
    content = grid_as_toml(grid, out / "winners.toml", _HEADING)
    names = itertools.chain(["winners.toml"], (f"winners-{number}.toml" for number in itertools.count(2)))
    path = next(out / name for name in names if not (out / name).exists() or (out / name).read_bytes() == content)
    with atomic_write(path) as file:
        file.write(content)
    say(f"The winners are in {path}. To use them again: plbench run --suite {shlex.quote(str(path))}")


def _winner_of(cell: Cell) -> Winner:
    record = cell.description()
    return Winner(
        method=cell.method.name,
        setting=record.setting.name,
        proportion=record.setting.proportion,
        values={_key(cell, name): value for name, value in record.tuned_values.items()},
        dataset=cell.data.name,
        recipe=cell.recipe.name,
        backbone=cell.backbone.name,
        fixed=record.fixed_options,
    )


def _key(cell: Cell, name: str) -> str:
    """A bare name means the method's own option, so a recipe value of the same name is marked."""
    return f"recipe.{name}" if name in cell.method.options else name.rpartition(".")[2]


def with_winner(cell: Cell, winners: Sequence[Winner], fixed: Sequence[str], announced: set[Any]) -> Cell:
    """`cell` with the values of the winner that fits it best. Those that the user `fixed` stay."""

    def announce(message: str) -> None:
        if message not in announced:
            announced.add(message)
            warn(message)

    setting, own = cell.mask.setting, cell.description().fixed_options
    place = cell.method.name, setting.name, setting.proportion
    fitting = [item for item in winners if (normalise(item.method), normalise(item.setting), item.proportion) == place]
    if not fitting:
        announce(f"No winner is listed for {cell.method.name} under {setting.title}, so it runs with its defaults.")
        return cell
    winner = max(
        fitting,
        key=lambda item: (
            item.dataset == cell.data.name,
            item.recipe == cell.recipe.name,
            item.backbone == cell.backbone.name,
            item.fixed == own,
        ),
    )
    values = {_full_name(cell, key): value for key, value in winner.values.items()}
    if winner.recipe not in (None, cell.recipe.name):
        announce(f"A learning rate that was tuned for the recipe {winner.recipe} does not carry over to another.")
        values = {name: value for name, value in values.items() if "." in name}
    values |= {name: getattr(cell.recipe, name) for name in values if name in cell.shared_recipe}
    return tuned_once(cell, {name: value for name, value in values.items() if name not in fixed}, Tuning())


def tuned_once(cell: Cell, values: dict[str, Any], tuning: Tuning) -> Cell:
    """The cell that a search with this winner gives."""

    def marked(own: Cell, names: Sequence[str]) -> Cell:
        stage = own.first_stage and marked(own.first_stage, [name for name in names if "." not in name])
        return dataclasses.replace(own, tuned=dict.fromkeys(names), first_stage=stage)

    return with_result(marked(cell, list(values)), Result(values, tuning))


def _full_name(cell: Cell, key: str) -> str:
    if key in cell.method.options:
        return f"{cell.method.name}.{key}"
    allowed = [name for name in RECIPE_OPTIONS if name not in SHARED_BY_SEARCHES]
    if key.removeprefix("recipe.") not in allowed:
        raise unknown_name(f"value of a winner for {cell.method.name}:", key, [*cell.method.options, *allowed])
    return key.removeprefix("recipe.")
