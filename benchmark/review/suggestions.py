"""The labels that are worth a second look, by out-of-fold scores.

Each image is scored by a model that saw neither it, nor a copy of it, nor its group.
"""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from ..base.console import count, say, show
from ..base.errors import InputError
from ..base.labels import is_sparse, never_labelled
from ..data.dataset import Dataset
from ..data.label_table import LabelTable
from ..data.loading import open_table
from ..deploy.calibration import Calibrator
from ..launch.launcher import Launch
from ..planning.cells import Cell
from ..planning.folds import FOLDS, assign_folds, fold_masks, on_masks
from ..results.reproduce import assignments, command_line
from ..results.schema import Evaluation
from ..results.score_files import read_scores, scores_name
from ..table.sheet import typed_name
from .doubts import doubtful
from .merging import copy_suffix
from .review_table import ASKED, Line, check_destination, read_rejections, write_review
from .writing import Change

FOLDER = "folds"
"""Within a grid's folder. The cells there are no part of its results."""
_Place = tuple[int, int, int, int, float | None]
"""A row among the training and then the test rows, a class, its current and suggested labels, and its score."""


class Suggestions(NamedTuple):
    """Places whose label is `current` and might be `suggested`, the likeliest first."""

    current: int
    suggested: int
    rows: np.ndarray
    columns: np.ndarray


class Scores(NamedTuple):
    """Logits [N, C]."""

    train: np.ndarray
    test: np.ndarray


def out_of_fold(cell: Cell, chosen: Evaluation, launch: Launch, folds: int = FOLDS) -> Scores:
    """Train `cell` once for each fold, on the other folds of the training images. No test label is trained on.

    Each model's schedule ends at the `chosen` epoch, so that no held-out label picks anything.
    """
    dataset = cell.data.dataset
    refuse_sparse(dataset)
    in_train, in_test = assign_folds(dataset, folds, cell.seed)
    epochs = chosen.epoch + 1
    shortened = dataclasses.replace(cell, recipe=dataclasses.replace(cell.recipe, epochs=epochs, evaluate_every=epochs))
    cells = on_masks(shortened, fold_masks(cell, in_train))
    length = f", for {count(epochs, 'epoch')} each" if cell.method.trains else ""
    say(f"Training {cell.method.name} on {count(len(cells), 'fold')}{length}.")
    scores = Scores(*(np.empty(split.labels.shape, np.float32) for split in (dataset.train, dataset.test)))
    results = launch.train(cells)
    last = Evaluation(epoch=chosen.epoch, weights=chosen.weights, test={})
    for fold, result in enumerate(results[cell.id] for cell in cells):
        if result.status != "done":
            raise ChildProcessError(f"nothing was written, since {cells[fold].title} {result.status}: {result.reason}")
        held_out, tested = read_scores(result, scores_name("validation", last), scores_name("test", last))
        scores.train[in_train == fold], scores.test[in_test == fold] = held_out, tested[in_test == fold]
    return scores


def refuse_sparse(dataset: Dataset) -> None:
    if is_sparse(dataset.train.labels) or is_sparse(dataset.test.labels):
        raise InputError("These labels are stored sparsely, and their blanks are never scored. Use fewer classes.")


def calibrated(scores: Scores, train: np.ndarray, test: np.ndarray, calibrator: Calibrator) -> Scores:
    """Log odds that each class is present, fitted to the `train` labels. A blank's allow for all that its row shows."""
    calibration = calibrator.fit(scores.train, train)

    def odds(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        of_blanks = logit(calibration.chances(logits, labels).clip(1e-6, 1 - 1e-6))
        return np.where(labels == 0, of_blanks, calibration.log_odds(logits))

    return Scores(odds(scores.train, train), odds(scores.test, test))


def rank(odds: np.ndarray, labels: np.ndarray, top: int, rejected: Collection[Change] = ()) -> list[Suggestions]:
    """Up to `top` each of blanks that look present, absent labels that do, and present labels that look absent.

    Each must be likelier than not, by its log `odds`. A known label must also be `doubtful`. An absent one must then
    outscore half of the class's known positives, and a present one must score below half of the other images.
    """
    is_likely, looks_present, looks_absent = np.zeros((3, *labels.shape), bool)
    is_unlabelled = never_labelled(labels)
    for column in range(labels.shape[1]):
        class_odds, positive = odds[:, column], labels[:, column] == 1
        if positive.any() or is_unlabelled[column]:  # a class's name can stand in for its labels
            is_likely[:, column] = class_odds > 0
        if positive.any() and not positive.all():
            looks_present[:, column] = class_odds > max(np.median(class_odds[positive]), 0)
            looks_absent[:, column] = class_odds < min(np.median(class_odds[~positive]), 0)
    looks_present &= doubtful(odds, labels, suggested=1)
    looks_absent &= doubtful(odds, labels, suggested=-1)
    for row, column, label in rejected:
        for looks in (is_likely, looks_present) if label == 1 else (looks_absent,):
            looks[row, column] = False
    kinds = []
    for current, suggested, looks in ((0, 1, is_likely), (-1, 1, looks_present), (1, -1, looks_absent)):
        rows, columns = np.nonzero(looks & (labels == current))
        best = np.argsort(-suggested * odds[rows, columns], kind="stable")[:top]
        kinds.append(Suggestions(current, suggested, rows[best], columns[best]))
    return kinds


def write_suggestions(out: Path, cell: Cell, scores: Scores, top: int, with_test_rows: bool) -> None:
    table, dataset = _table_of(cell), cell.data.dataset
    splits = [dataset.train, dataset.test] if with_test_rows else [dataset.train]
    known = np.asarray(cell.mask.visible), np.asarray(dataset.test.labels)
    odds = calibrated(scores, known[0], known[1], Calibrator.of(cell))
    logits, labels = (np.concatenate(parts[: len(splits)]) for parts in (odds, known))
    rejected = _rejected(table, [name for split in splits for name in split._names]) if table else ()
    places = [
        (row, column, kind.current, kind.suggested, float(expit(logits[row, column])))
        for kind in rank(logits, labels, top, rejected)
        for row, column in zip(kind.rows.tolist(), kind.columns.tolist(), strict=True)
    ]
    check_destination(out)  # again, since someone may have answered it while the folds trained
    write_review(out, _lines(dataset, table, places))
    kinds = Counter(current for _, _, current, *_ in places)
    say(
        f"Wrote {out}, the likeliest of each kind first. Look present: {count(kinds[0], 'blank')} and "
        f"{count(kinds[-1], 'absent label')}. Look absent: {count(kinds[1], 'present label')}."
    )
    if not with_test_rows:
        say("Test rows are left out, since labels that a model picked would flatter its scores. --test-rows adds them.")
    if table and cell.mask.setting.name in ("given", "full"):
        _show_merge(cell, table, out)


def write_sample(out: Path, cell: Cell, size: int) -> None:
    """A question for each blank of a random sample of the test rows. No model has a say."""
    table, dataset = _table_of(cell), cell.data.dataset
    refuse_sparse(dataset)
    rows = cell.data.test_images.shuffled[:size]
    blanks = np.argwhere(np.asarray(dataset.test.labels)[rows] == 0).tolist()
    if not blanks:
        raise InputError(
            f"Those {count(len(rows), 'test row')} of {cell.data.name} are fully labelled already. "
            + ("Raise --full-rows." if cell.data.description.test_labels.unknown else "So are all the others.")
        )
    places = [(len(dataset.train) + int(rows[place]), column, 0, ASKED, None) for place, column in blanks]
    write_review(out, _lines(dataset, table, places))
    say(
        f"Wrote {out}: the {count(len(blanks), 'blank')} of a random sample of {count(len(rows), 'test row')} of "
        f"{cell.data.name}. Answer them all, in this order: verdicts use the sample as far as it is fully labelled."
    )
    if table:
        say(f"Then repeat your run, with --datasets {_show_merge(cell, table, out)}.")
    else:
        say("Put the answers into the file's labels, and repeat your run.")


def _table_of(cell: Cell) -> LabelTable | None:
    origin = cell.origin
    if not origin.table or cell.data.dataset.train.num_features:
        return None
    return open_table(origin.table, origin.data_root, origin.label_values, cell.data.options)


def _show_merge(cell: Cell, table: LabelTable, review: Path) -> Path:
    """Gives the table that the command would write."""
    origin, path = cell.origin, table.reader.path
    copies = (path.with_name(f"{path.stem}-{number}{copy_suffix(path)}") for number in itertools.count(2))
    copy = next(copy for copy in copies if not copy.exists())
    flags = [("out", copy), ("data-root", origin.data_root), ("label-values", origin.label_values)]
    values = assignments({f"{table.reader.name}.{name}": cell.data.options[name] for name in origin.given["dataset"]})
    say("Look at the images, write yes or no under `accept`, and then run:")
    show(command_line("merge", [path, review], [*flags, *values]))
    return copy


def _lines(dataset: Dataset, table: LabelTable | None, places: Iterable[_Place]) -> list[Line]:
    names, in_memory = [*dataset.train._names, *dataset.test._names], isinstance(dataset.train.images, np.ndarray)
    written = {table.paths[image]: text for text, image in reversed(table.image_of.items())} if table else {}
    return [
        Line(
            image=f"image {names[row]}" if in_memory else written.get(names[row], names[row]),
            name=dataset.classes[column],
            current=current,
            suggested=suggested,
            score=score,
            split="train" if row < len(dataset.train) else "test",
            file=None if in_memory else names[row],
        )
        for row, column, current, suggested, score in places
    ]


def _rejected(table: LabelTable, paths: Sequence[str]) -> list[Change]:
    """The suggestions that were refused earlier, by their rows among `paths`."""
    name_of = dict(zip(table.paths, table.names, strict=True))
    rows = {name_of.get(path): row for row, path in enumerate(paths)}
    columns = {typed_name(name): column for column, name in enumerate(table.classes)}
    refused = read_rejections(table.reader.path)
    return [Change(rows[at], columns[name], label) for at, name, label in refused if at in rows and name in columns]
