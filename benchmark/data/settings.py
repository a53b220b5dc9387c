"""Settings: the ways of hiding training labels."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ..base.annotation import Annotation
from ..base.console import count
from ..base.errors import InputError, refusing
from ..base.files import user_path
from ..base.hashing import generator_for
from ..base.labels import MOST_DENSE_ENTRIES, Labels, as_sparse, dense_rows, is_sparse, keep_entries, known_entries
from ..base.options import Count, PositiveCount, options_of, parameters_of
from ..plugins.plugin import Plugin, Source
from ..plugins.registry import PluginRegistry, plugin_name
from .dataset import Dataset
from .mask_files import Blocks, read_blocks, read_mask
from .published import cole_positives, hcp_draws

RESERVED = frozenset({"rng", "proportion", "blocks", "dataset", "class_names", "image_names"})


@dataclass(frozen=True, eq=False, kw_only=True)
class Setting(Plugin):
    takes_sparse: bool = False

    @property
    def has_proportion(self) -> bool:
        return "proportion" in self.reserved

    def hide(self, dataset: Dataset, proportion: float | None, seed: int, options: Mapping[str, Any]) -> Labels:
        """The training labels that this setting leaves visible. They are sparse if the dataset's are."""
        available: dict[str, Any] = {
            # The same draws at every proportion, which is what nests the masks.
            "rng": generator_for(seed, "mask"),
            "proportion": proportion,
            "blocks": [np.array(block, int) for block in self._block_columns(dataset, options)],
            "dataset": dataset,
            "class_names": tuple(dataset.classes),
        }
        if "image_names" in self.reserved:
            available["image_names"] = [str(name) for name in dataset.train._names]
        arguments = {**self.asked_for(available), **options}
        truth = dataset.train.labels
        if self.built_in:
            return self.target(truth, **arguments)
        if not is_sparse(truth) or self.takes_sparse:
            return self._run_users(truth, arguments)
        if truth.shape[0] * truth.shape[1] > MOST_DENSE_ENTRIES:
            raise InputError(
                f"The setting {self.name} takes a dense matrix, and {truth.shape[0]:,} × {truth.shape[1]:,} labels are "
                f"over the limit of {MOST_DENSE_ENTRIES:,}. Use a built-in setting, or import a mask."
            )
        return as_sparse(self._run_users(dense_rows(truth, slice(None)), arguments))

    def annotation(self, dataset: Dataset, proportion: float | None, options: Mapping[str, Any]) -> Annotation | None:
        """How it hides labels. None if it does not say, or if the dataset has blanks of its own."""
        truth = dataset.train.labels
        if (truth != 0).sum() < 0.99 * truth.shape[0] * truth.shape[1]:
            return None
        if self.target in (partial, partial_per_image, hcp):
            return Annotation(keep_present=proportion, keep_absent=proportion, random_sample=True)
        if self.target is positives_only:
            return Annotation(keep_present=proportion, keep_absent=0.0, favours_positives=1.0)
        if self.target is block_diagonal:
            blocks = tuple(sorted(tuple(sorted(set(block))) for block in self._block_columns(dataset, options)))
            per_image = options["per_image"]
        elif self.target in (single_positive, cole):
            blocks, per_image = tuple((column,) for column in range(truth.shape[1])), 1
        else:
            return None
        per_image = min(per_image, len(blocks))
        return Annotation(blocks, per_image, by_positive=1.0, keep_present=1.0, keep_absent=1.0, favours_positives=1.0)

    def notes(self, dataset: Dataset, options: Mapping[str, Any]) -> list[str]:
        """What a caption should say about this setting's masks."""
        truth = dataset.train.labels
        if self.target is imported:
            return [f"the mask is imported from {Path(options['file']).name}"]
        if self.target is full and (unknown := int(np.prod(truth.shape) - (truth != 0).sum())):
            return [f"the dataset itself leaves {count(unknown, 'training label')} unknown"]
        if not (blocks := self.blocks(dataset, options)):
            return []
        file, outside = options.get("blocks_file"), len(set(dataset.classes).difference(*blocks.values()))
        status = f"the user's, from {Path(file).name}" if file else dataset.blocks_status
        notes = [f"{count(len(blocks), 'block')} ({status})"]
        return [*notes, f"no block holds {outside:,} of the {len(dataset.classes):,} classes"] if outside else notes

    def blocks(self, dataset: Dataset, options: Mapping[str, Any]) -> Blocks | None:
        """The blocks that it uses, if it uses any."""
        if "blocks" not in self.reserved:
            return None
        if file := options.get("blocks_file"):
            return read_blocks(user_path(file), dataset.classes)
        if not dataset.blocks:
            raise InputError(
                "This setting needs class blocks, and this dataset has none. Give a table with the columns class and "
                "block: --set bdl.blocks_file=FILE. A plugin gives its Dataset `blocks=`."
            )
        return dataset.blocks

    def _block_columns(self, dataset: Dataset, options: Mapping[str, Any]) -> tuple[tuple[int, ...], ...]:
        blocks, columns = self.blocks(dataset, options) or {}, {name: at for at, name in enumerate(dataset.classes)}
        return tuple(tuple(columns[name] for name in block) for block in blocks.values())

    def _run_users(self, truth: Labels, arguments: Mapping[str, Any]) -> Labels:
        with refusing(f"The setting {self.name} failed"):
            visible = self.target(truth.copy(), **arguments)
            visible = as_sparse(visible) if is_sparse(truth) else np.asarray(visible)
        if visible.shape != truth.shape or visible.dtype == bool or abs(visible * (visible - truth)).sum():
            raise InputError(f"The setting {self.name} must return its labels with some set to 0 and no other change.")
        return visible.astype(np.int8)


Hider = TypeVar("Hider", bound=Callable[..., Any])
SETTINGS = PluginRegistry[Setting]("setting", __name__)


def register_setting(name: str, *, sparse: bool = False) -> Callable[[Hider], Hider]:
    """Register a function that takes the training labels [N, C] and returns them with the hidden ones set to 0.

    The function is given whichever of these arguments it names: `rng` (a seeded NumPy generator), `proportion`,
    `blocks` (an array of columns for each block), `class_names`, `image_names` and the whole `dataset`. Its other
    keywords are the setting's options. With `sparse=True`, it gets a SciPy CSR array if the dataset has one, as the
    built-in settings do.
    """
    name = plugin_name(name, "register_setting")

    def register(function: Hider) -> Hider:
        parameters = parameters_of(function)[1:]
        source = Source(function)
        reserved = RESERVED & {parameter.name for parameter in parameters}
        options = options_of(parameters, reserved)
        SETTINGS.add(
            Setting(name=name, target=function, options=options, reserved=reserved, source=source, takes_sparse=sparse)
        )
        return function

    return register


@register_setting("given")
def given(labels: Labels) -> Labels:
    """The labels as they are, for data that is only partly labelled."""
    return labels


@register_setting("full")
def full(labels: Labels) -> Labels:
    """Nothing is hidden."""
    return labels


@register_setting("partial")
def partial(labels: Labels, *, rng: np.random.Generator, proportion: float) -> Labels:
    """Each label is kept with the given probability."""
    if isinstance(labels, np.ndarray):
        return labels * (rng.random(labels.shape) < proportion)
    return keep_entries(labels, rng.random(labels.nnz) < proportion)


@register_setting("partial-per-image")
def partial_per_image(labels: Labels, *, rng: np.random.Generator, proportion: float) -> Labels:
    """Each image keeps the given share of its known labels, to the nearest whole number."""
    rows = known_entries(labels).rows
    return keep_entries(labels, _shuffled_places(rows, rng) < _share_of(np.bincount(rows), proportion)[rows])


@register_setting("partial-per-class")
def partial_per_class(
    labels: Labels, *, rng: np.random.Generator, positives: Count = 100, negatives: Count = 100
) -> Labels:
    """Each class keeps so many positives and so many negatives, or all that it has."""
    _, columns, values = known_entries(labels)
    places = _shuffled_places(2 * columns + (values == 1), rng)
    return keep_entries(labels, np.where(values == 1, places < positives, places < negatives))


@register_setting("positives-only")
def positives_only(labels: Labels, *, rng: np.random.Generator, proportion: float) -> Labels:
    """Each positive is kept with the given probability, and no negative."""
    values = known_entries(labels).values
    return keep_entries(labels, (values == 1) & (rng.random(len(values)) < proportion))


@register_setting("semi-supervised")
def semi_supervised(labels: Labels, *, rng: np.random.Generator, proportion: float) -> Labels:
    """The given share of the images keeps all its labels, and the others keep none."""
    labelled = rng.permutation(labels.shape[0]) < _share_of(labels.shape[0], proportion)
    return keep_entries(labels, labelled[known_entries(labels).rows])


@register_setting("bdl")
def block_diagonal(
    labels: Labels,
    *,
    rng: np.random.Generator,
    blocks: list[np.ndarray],
    per_image: PositiveCount = 1,
    blocks_file: str | None = None,  # `Setting.hide` reads it into `blocks`
) -> Labels:
    """Each image keeps one block of classes, drawn uniformly among those in which it has a positive."""
    rows, columns, values = known_entries(labels)
    # Blocks may overlap. One more, which is empty, stands for the images that have none left to draw.
    membership = np.zeros((len(blocks) + 1, labels.shape[1]), bool)
    for block, members in enumerate(blocks):
        membership[block, members] = True
    owners, eligible = _blocks_with_a_positive(rows[values == 1], columns[values == 1], membership)
    keep = np.zeros(len(rows), bool)
    for _ in range(min(per_image, len(blocks))):
        drawn = _draw_one_per_row(owners, labels.shape[0], rng)
        chosen = np.full(labels.shape[0], len(blocks), np.int32)
        chosen[owners[drawn]] = eligible[drawn]
        keep |= membership[chosen[rows], columns]
        owners, eligible = owners[~drawn], eligible[~drawn]
    return keep_entries(labels, keep)


@register_setting("single-positive")
def single_positive(labels: Labels, *, rng: np.random.Generator) -> Labels:
    """Each image keeps one of its positives, drawn uniformly, and no negative."""
    rows, _, values = known_entries(labels)
    keep = values == 1
    keep[values == 1] = _draw_one_per_row(rows[keep], labels.shape[0], rng)
    return keep_entries(labels, keep)


@register_setting("cole")
def cole(labels: Labels, *, dataset: Dataset) -> Labels:
    """The single positives of Cole et al. (2021), the same for every seed."""
    return keep_entries(labels, cole_positives(dataset.train))


@register_setting("hcp")
def hcp(labels: Labels, *, dataset: Dataset, proportion: float) -> Labels:
    """The masks of SST, HST and SARB: each label is kept with the given probability, the same for every seed."""
    return keep_entries(labels, hcp_draws(dataset.train) < proportion)


@register_setting("imported")
def imported(labels: Labels, *, dataset: Dataset, file: str) -> Labels:
    """The mask in a file: one that `plbench inspect` exported, a Hill/SPLC list, or a .npy file of Cole et al."""
    return read_mask(user_path(file), dataset)


def _blocks_with_a_positive(rows: np.ndarray, columns: np.ndarray, membership: np.ndarray) -> tuple[np.ndarray, ...]:
    """The distinct (row, block) pairs of these positives, sorted, as two arrays."""
    step = max(1, 2**24 // len(membership))
    pairs = [np.empty(0, np.int64)]
    for start in range(0, len(rows), step):
        positive, block = np.nonzero(membership.T[columns[start : start + step]])
        pairs.append(rows[start + positive].astype(np.int64) * len(membership) + block)
    ordered = np.sort(np.concatenate(pairs))
    return np.divmod(ordered[np.diff(ordered, prepend=-1) > 0], len(membership))


def _draw_one_per_row(rows: np.ndarray, images: int, rng: np.random.Generator) -> np.ndarray:
    """A mask over entries, given by their sorted `rows`, that marks one in each row that has any."""
    sizes = np.bincount(rows, minlength=images)
    places = sizes.cumsum() - sizes + (rng.random(images) * sizes).astype(int)
    drawn = np.zeros(len(rows), bool)
    drawn[places[sizes > 0]] = True
    return drawn


def _shuffled_places(groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each entry's place, from 0, in a random order of its group."""
    order = np.argsort(groups.astype(np.int64) << 32 | rng.integers(2**32, size=len(groups)), kind="stable")
    sizes = np.bincount(groups)
    places = np.empty(len(groups), np.int64)
    places[order] = np.arange(len(groups))
    places -= (sizes.cumsum() - sizes)[groups]
    return places


def _share_of(total: np.ndarray | int, proportion: float) -> np.ndarray:
    """The nearest whole number, with halves rounded up even where floating point falls just short of them."""
    return np.floor(total * proportion + 0.5 + 1e-9).astype(np.int32)
