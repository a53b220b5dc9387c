"""The comparison that runs when no method is named: a few methods that suit the labels, tuned equally."""

from collections.abc import Sequence
from typing import NamedTuple

from ..base.annotation import Annotation
from ..base.console import count, say
from ..base.errors import InputError
from ..base.labels import Labels, count_by_class, is_sparse, never_labelled
from ..data.dataset import DatasetReader
from ..data.loading import find_readers
from ..data.settings import SETTINGS
from ..method.registry import METHODS
from ..models import clip
from ..suites.description import Grid
from .building import CellBuilder
from .cross_validation import cross_validation
from .folds import fold_masks, validation_folds
from .plan import PROPORTIONS, Planner
from .search import Request

SEEDS, TRIALS = 5, 6
TRIALS_ON_FOLDS = 4
"""Fewer, since the search goes on where the best lies at an edge."""
SLOW_SEEDS = 3
"""Without cached features a cell costs minutes or hours, so there are fewer seeds and no tuning."""

BASELINES = "ridge", "logistic"
"""They open a shortlist, unless its labels are stored sparsely. The first of a list stands unless it is beaten."""
_FOR_MANY_BLANKS = "ridge-likelihood"
"""It goes before them if most labels are blank, or if the known ones favour positives."""

# All are plain losses that need nothing beyond the labels, so they can be fine-tuned.
_COMPLETE = ("an", "asl", "hill")
_POSITIVES_ONLY = ("annotation-likelihood", "an", "wan", "hill", "splc", "em")
_IN_BLOCKS = ("annotation-likelihood", "an", "gr-loss", "apl", "splc")
_MOSTLY_KNOWN = ("ai", "an", "pasl", "apl", "splc")
_MOSTLY_BLANK = ("ai", "partial-bce", "an", "pasl", "apl", "em")
CANDIDATES = sorted(
    {_FOR_MANY_BLANKS, *BASELINES, *_COMPLETE, *_POSITIVES_ONLY, *_IN_BLOCKS, *_MOSTLY_KNOWN, *_MOSTLY_BLANK}
)


class Shortlist(NamedTuple):
    methods: tuple[str, ...]
    reason: str


_WITH_NAMES = Shortlist(
    ("text-prior", "ridge"),
    "The backbone can read the class names, which text-prior weighs against the labels and ridge does without.",
)
_BY_NAMES_ALONE = Shortlist(("text-prior",), "Some classes have no label, and can be tagged only from their names.")


def shortlist(labels: Labels, annotation: Annotation) -> Shortlist:
    """From the training labels alone, and the way in which they went missing."""
    positives, negatives = count_by_class(labels, 1), count_by_class(labels, -1)
    if not positives.any():
        raise InputError("No training label is positive, so nothing can be learned. Mark the classes that are present.")
    known = (positives.sum() + negatives.sum()) / (labels.shape[0] * labels.shape[1])
    facts = f"{known:.1%} of the training labels are known ({positives.sum():,} present, {negatives.sum():,} absent)."
    if known >= 0.99:
        return Shortlist(_COMPLETE, f"{facts} With next to no blanks, the methods differ in how they weigh negatives.")
    if 10 * negatives.sum() < positives.sum() or (negatives[positives > 0] == 0).mean() > 0.5:
        scarce = "too few" if negatives.any() else "no"
        return Shortlist(
            _POSITIVES_ONLY,
            f"{facts} With {scarce} known negatives, a method that ignores blanks (ai) would call everything present. "
            "These learn from the blanks, and allow in different ways for the positives among them.",
        )
    if annotation.by_positive:
        return Shortlist(
            _IN_BLOCKS,
            f"{facts} They come in {count(len(annotation.blocks), 'block')} of classes, mostly on images that show one "
            "of those, so a method that ignores blanks (ai) would tag far too much. These learn from the blanks.",
        )
    if known >= 0.5:
        return Shortlist(
            _MOSTLY_KNOWN,
            f"{facts} That may be enough to ignore the blanks (ai); the others take them as negatives, fully (an) or "
            "with allowance for the positives among them.",
        )
    return Shortlist(
        _MOSTLY_BLANK,
        f"{facts} With most of them blank, the list spans ignoring blanks (ai, partial-bce), keeping them undecided "
        "(em), and taking them as weak (pasl, apl) or full (an) negatives.",
    )


def plan_shortlist(grid: Grid, builder: CellBuilder) -> list[Request]:
    """`grid` names no method, and its lists are empty where the user gave none."""
    readers = find_readers(grid.datasets, grid.label_values)
    settings = SETTINGS.expand(grid.settings or readers[0].default_settings)
    proportions = grid.proportions or PROPORTIONS
    if len(readers) > 1 or len(settings) > 1 or (settings[0].has_proportion and len(proportions) > 1):
        raise InputError(
            "With no --methods, a shortlist is chosen for one set of labels. Name one dataset, and if labels are to be "
            "hidden, one of --settings and one of --proportions. Or name the methods: --methods apl,splc."
        )
    added = [method.name for method in METHODS.expand(grid.add_methods)]
    # The labels are read as for a baseline. That checks the flags first, and the real plan reuses what it read.
    baseline = grid.replace(
        methods=["an"],
        proportions=proportions,
        seeds=grid.seeds[:1] or [0],
        trials=None if grid.tune else grid.trials or 1,
    )
    builder.quiet = True
    first = next(Planner(baseline, builder, readers, [*CANDIDATES, *_WITH_NAMES.methods, *added]).requests()).cell
    builder.quiet = False
    if not (first.recipe.validation or grid.tune):
        raise InputError("A recommendation needs validation images. Drop --set validation=0, or name the --methods.")
    methods, reason = shortlist(first.mask.visible, first.mask.annotation)
    is_quick, is_dense = first.recipe.cache_features, not is_sparse(first.mask.visible)
    if is_dense:
        suits = first.mask.annotation.favours_positives or (first.mask.visible == 0).mean() > 0.5
        methods = (_FOR_MANY_BLANKS, *BASELINES, *methods) if suits else (*BASELINES, *methods)
    if is_dense and clip.is_clip(first.backbone.name):
        methods, reason = _BY_NAMES_ALONE if never_labelled(first.mask.visible).any() else _WITH_NAMES
    comparison = baseline.replace(
        methods=list(dict.fromkeys([*methods, *added])),
        seeds=grid.seeds or range(SEEDS if is_quick else SLOW_SEEDS),
        trials=grid.trials or (None if grid.sweep or grid.tune else TRIALS if is_quick else 1),
    )
    say(f"Shortlist: {', '.join(comparison.methods)}. {reason}")
    if is_quick and is_dense and not (grid.tune or grid.sweep or "validation" in grid.overrides):
        return _cross_validated(
            comparison.replace(seeds=sorted(grid.seeds) or [0], trials=grid.trials), builder, readers
        )
    if not grid.tune:
        tuning = count(comparison.trials, "trial") if comparison.trials else "the sweep"
        say(f"Each gets {tuning} on each of {count(len(comparison.seeds), 'seed')}; --tune 16 searches harder.")
    return list(Planner(comparison, builder, readers).requests())


def _cross_validated(grid: Grid, builder: CellBuilder, readers: Sequence[DatasetReader]) -> list[Request]:
    """A cell on all training images for each method and seed, waiting for the values that its folds choose."""
    planner = Planner(grid.replace(trials=1, overrides={**grid.overrides, "validation": 0}), builder, readers)
    cells, budget = [request.cell for request in planner.requests()], grid.trials or TRIALS_ON_FOLDS
    folds = fold_masks(cells[0], validation_folds(cells[0].data.dataset, cells[0].seed))
    searches = {
        cell.method: cross_validation(
            cell,
            folds,
            *planner.configurations.space(readers[0], cell.method),
            budget,
            cell.method.name == grid.methods[0],
        )
        for cell in cells[: len(planner.methods)]  # those of the first seed
    }
    say(f"Each gets {count(budget, 'trial')} on {len(folds)} folds, and then trains on all training images.")
    return [Request(cell, searches[cell.method]) for cell in cells]
