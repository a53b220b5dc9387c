"""Merging a review's answers into a copy of the user's table."""

import dataclasses
import glob
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..base.console import count, say, silenced, warn
from ..base.errors import InputError, some
from ..base.files import check_writable, output_file
from ..base.labels import Labels, known_entries
from ..base.markup import unguarded
from ..data.dataset import FileReader
from ..data.table_reader import images_of, label_matrix, open_table
from ..table.layouts import Content
from ..table.locate import portable
from ..table.sheet import Sheet, fold, quoted, typed_name
from ..table.values import plain
from .rejections import Rejection, read_rejections, rejections_file, write_rejections
from .review_table import Answer, read_review
from .writing import Change, holds_negatives, with_changes


def merge_review(
    table: FileReader,
    root: Path | None,
    options: Mapping[str, Any],
    review: Path,
    out: Path,
    *,
    accept_all: bool = False,
    rejected_as_absent: bool = False,
) -> None:
    """Write `out`: the table with the accepted suggestions, and its split."""
    content = open_table(table, options)
    splits = _check_destination(table.path, out, ".csv" if content.sheet.converted else table.path.suffix)
    if rejected_as_absent and not holds_negatives(content):
        raise InputError(f"{table.path} lists only what is present. Add an empty column `absent`, or drop that flag.")
    sheet, answers = read_review(review)
    if not accept_all and all(answer.accepted is None for answer in answers):
        raise InputError(
            f"No row of {review} is answered. Write yes or no in its column `accept`, or pass --accept-all."
        )
    names, paths, owners = images_of(content, root)
    labels, _ = label_matrix(content, owners, len(paths))
    decided, refused = _decisions(content, owners, sheet, answers, accept_all, rejected_as_absent)
    changes = _changes(decided, labels)
    data = with_changes(content, owners, list(changes), table.label_values)
    _check_copy(table, options, data, content, owners, labels, list(changes))
    rejected = {Rejection(names[image], typed_name(content.classes[column]), label) for image, column, label in refused}
    rejected |= read_rejections(table.path)
    out.parent.mkdir(parents=True, exist_ok=True)
    if rejected:
        _remember(rejected, table.path, out)
    for path, copy in {**splits, out: data}.items():  # the table last, so that it never lacks its split
        with output_file(path) as file:
            file.write(copy)
    _report(content, labels, changes, out)
    if root is None and out.parent.resolve() != table.path.parent.resolve():
        say(f"Its images are named from {table.path.absolute().parent}, so give that folder in --data-root.")


def _remember(rejected: set[Rejection], table: Path, out: Path) -> None:
    """Beside both tables, since `suggest` may run on either."""
    write_rejections(out, rejected | read_rejections(out))
    say(f"Kept {count(len(rejected), 'answer')} of no in {rejections_file(out)}, so that none is asked again.")
    try:
        write_rejections(table, rejected)
    except OSError as error:
        warn(f"They cannot be kept beside {table} ({error.strerror}), so a review of that table will ask them again.")


def _check_destination(table: Path, out: Path, suffix: str) -> dict[Path, bytes]:
    """The split files to write beside `out`. Without them, images could change sides."""
    if out.exists():
        raise InputError(f"{out} exists, and a merge replaces no file. Name a new one in --out.")
    if out.suffix.lower() != suffix.lower():
        raise InputError(f"The copy of {table.name} is a {suffix} file. Name one that ends in {suffix} in --out.")
    check_writable(out.parent, "Name another place in --out.")
    splits = {
        out.with_name(out.stem + file.name.removeprefix(table.stem)): file.read_bytes()
        for file in table.parent.glob(f"{glob.escape(table.stem)}.split*.json")
    }
    for path, data in splits.items():
        if path.exists() and path.read_bytes() != data:
            raise InputError(f"{path} holds another split than {table.name} has. Delete it, or name another --out.")
    return splits


class _NameFinder:
    """Finds a name as the review holds it. A spreadsheet may have changed its case, or made a number of 007."""

    def __init__(self, places: Iterable[tuple[str, int]], exact: Callable[[str], str], loose: Callable[[str], str]):
        self._spellings = exact, loose, lambda name: plain(loose(name))
        self._places: list[dict[str, set[int]]] = [{} for _ in self._spellings]
        for name, place in set(places):
            for spell, known in zip(self._spellings, self._places, strict=True):
                known.setdefault(spell(name), set()).add(place)

    def find(self, name: str) -> int | None:
        for spell, known in zip(self._spellings, self._places, strict=True):
            # An apostrophe before a formula's sign is the review's own.
            for text in (unguarded(name), name) if unguarded(name) != name else (name, name.removeprefix("'")):
                if len(places := known.get(spell(text), ())) == 1:
                    return min(places)
        return None


def _decisions(
    content: Content,
    owners: np.ndarray,
    review: Sheet,
    answers: Sequence[Answer],
    accept_all: bool,
    rejected_as_absent: bool,
) -> tuple[dict[Change, Answer], list[Change]]:
    """The labels to write, and the suggestions that were refused."""
    rows = zip(content.texts["image"], owners.tolist(), strict=True)
    images = _NameFinder(rows, portable, lambda name: fold(portable(name)))
    classes = _NameFinder(((name, column) for column, name in enumerate(content.classes)), str, typed_name)
    decided: dict[tuple[int, int], tuple[int | None, Answer]] = {}
    for answer in answers:
        if answer.accepted is None and not accept_all:
            continue
        image, column = images.find(answer.image), classes.find(answer.name)
        if image is None or column is None:
            kind, name = ("image", answer.image) if image is None else ("class", answer.name)
            problem = (
                f"{content.sheet.path} has no {kind} {quoted(name)}. Correct or delete the row. If a spreadsheet has "
                "changed the name, let `plbench suggest` write an .xlsx file."
            )
            raise review.error(answer.row, review.find([kind]) or 0, problem)
        label: int | None = answer.suggested
        if answer.accepted is False:
            label = -1 if rejected_as_absent and (answer.current, answer.suggested) == (0, 1) else None
        earlier, first = decided.setdefault((image, column), (label, answer))
        if earlier != label:
            problem = f"row {first.row} gives another answer for this image and class. Keep one."
            raise review.error(answer.row, review.find(["accept"]) or 0, problem)
    refused = [Change(*place, answer.suggested) for place, (_, answer) in decided.items() if answer.accepted is False]
    return {Change(*place, label): answer for place, (label, answer) in decided.items() if label}, refused


def _changes(decided: Mapping[Change, Answer], labels: Labels) -> dict[Change, Answer]:
    """Those that change something, without the blanks that have been filled in otherwise since."""
    changes = {change: answer for change, answer in decided.items() if labels[change[:2]] != change.label}
    if overtaken := [change for change, answer in changes.items() if labels[change[:2]] not in (0, answer.current)]:
        rows = [changes.pop(change).row for change in overtaken]
        warn(
            f"The table was labelled otherwise after the review was made, and that stays. Rows left out: {some(rows)}."
        )
    return changes


def _check_copy(
    table: FileReader,
    options: Mapping[str, Any],
    data: bytes,
    content: Content,
    owners: np.ndarray,
    labels: Labels,
    changes: Sequence[Change],
) -> None:
    """Read the copy as a run would: it must hold the old labels and the changes, and nothing else."""

    def entries(matrix: Labels, classes: Sequence[str]) -> dict[tuple[int, str], int]:
        names = [typed_name(name) for name in classes]
        known = zip(*(part.tolist() for part in known_entries(matrix)), strict=True)
        return {(row, names[column]): value for row, column, value in known}

    expected = entries(labels, content.classes)
    expected |= {(change.image, typed_name(content.classes[change.column])): change.label for change in changes}
    if not holds_negatives(content):
        expected = {place: label for place, label in expected.items() if label == 1}
    image_of = dict(zip(content.texts["image"], owners.tolist(), strict=True))
    with tempfile.TemporaryDirectory() as folder, silenced():
        (path := Path(folder) / table.path.name).write_bytes(data)
        try:
            copy = open_table(dataclasses.replace(table, path=path), {**options, "encoding": content.sheet.encoding})
            copy_owners = np.array([image_of[text] for text in copy.texts["image"]])
            same, cause = entries(label_matrix(copy, copy_owners, labels.shape[0])[0], copy.classes) == expected, ""
        except (InputError, KeyError) as error:
            same, cause = False, f" ({str(error).replace(folder + '/', '')})"
    if not same:
        raise InputError(
            f"With these changes {table.path} would be read otherwise than meant{cause}, so nothing was written. For "
            f"tags, say what separates them: --set {table.name}.tag_separator=CHARACTER."
        )


def _report(content: Content, labels: Labels, changes: Mapping[Change, Answer], out: Path) -> None:
    kinds = Counter(0 if labels[change[:2]] else change.label for change in changes)
    say(
        f"Wrote {out}: {count(kinds[1], 'blank')} now present, {kinds[-1]:,} now absent, "
        f"{count(kinds[0], 'label')} corrected."
    )
    if not holds_negatives(content) and any(change.label == -1 for change in changes):
        say("A list of tags cannot say absent, so wrong tags were removed, which leaves them unknown.")
    if tested := sum(answer.is_test for answer in changes.values()):
        warn(
            f"The test rows took {count(tested, 'change')} that a model picked. Test scores on {out.name} will flatter "
            "models like it: neither report them nor compare them with earlier ones."
        )
