"""Which cells' losses are worth compiling. The whole request decides, so that a resumed grid decides alike."""

import dataclasses
from collections import Counter
from collections.abc import Sequence

from ..planning.cells import Cell, with_first_stages
from ..training.compiling import has_compiler

_LEAST_ENTRIES = 1e8
"""Of a loss's logits, over all its steps and cells. docs/performance.md has the measurement behind it."""
_LEAST_IN_ALL = 5
"""Times that, over all such losses, since each process takes seconds to load the compiler."""


def with_compiled_losses(cells: Sequence[Cell]) -> list[Cell]:
    """A kernel serves one method with one set of hyperparameters, on the cached features of one dataset."""

    def kernel(cell: Cell) -> str:
        return repr((cell.method.name, cell.options, len(cell.data.dataset.classes), cell.recipe.batch_size))

    entries = Counter[str]()
    for cell in with_first_stages(cells).values():
        if cell.recipe.cache_features:
            entries[kernel(cell)] += cell.recipe.epochs * len(cell.mask.training_rows) * len(cell.data.dataset.classes)

    def marked(cell: Cell) -> Cell:
        earlier = cell.first_stage and marked(cell.first_stage)
        return dataclasses.replace(cell, first_stage=earlier, compiles=entries[kernel(cell)] >= _LEAST_ENTRIES)

    in_all = sum(total for total in entries.values() if total >= _LEAST_ENTRIES)
    is_worth_it = in_all > 0 and in_all >= _LEAST_IN_ALL * _LEAST_ENTRIES and has_compiler()
    return list(map(marked, cells)) if is_worth_it else list(cells)
