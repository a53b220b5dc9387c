"""Merging a review's answers into a copy of the user's table."""

import glob
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

from ..base.console import count, say, silenced, warn
from ..base.errors import InputError, some
from ..base.files import check_writable, write_whole
from ..base.labels import known_entries
from ..data.label_table import LabelTable
from ..table.converting import is_converted
from ..table.locate import ClassFinder
from ..table.sheet import quoted, typed_name
from .review_table import ASKED, Answer, Rejection, read_rejections, read_review, rejections_file, write_rejections
from .writing import Change, holds_negatives, with_changes


def merge_review(table: LabelTable, review: Path, out: Path, *, accept_all: bool, rejected_as_absent: bool) -> None:
    """Write `out`: the table with the accepted suggestions, and its split."""
    source = table.reader.path
    splits = _check_destination(source, out)
    if rejected_as_absent and not holds_negatives(table):
        raise InputError(f"{source} lists only what is present. Add an empty column `absent`, or drop that flag.")
    decided, rejected = _decisions(table, review, accept_all, rejected_as_absent)
    changes = _changes(table, decided)
    data = with_changes(table, changes)
    _check_copy(table, data, changes)
    rejected |= read_rejections(source)
    out.parent.mkdir(parents=True, exist_ok=True)
    if rejected:  # kept beside both tables, since `suggest` may run on either
        write_rejections(out, rejected | read_rejections(out))
        say(f"Kept {count(len(rejected), 'answer')} of no in {rejections_file(out)}, so that none is asked again.")
        try:
            write_rejections(source, rejected)
        except OSError as error:
            warn(f"They cannot be kept beside {source} ({error.strerror}), so a review of it will ask them again.")
    for path, copy in {**splits, out: data}.items():  # the table last, so that it never lacks its split
        write_whole(path, copy)
    _report(table, changes, out)
    if table.root is None and out.parent.resolve() != source.parent.resolve():
        say(f"Its images are named from {source.absolute().parent}, so give that folder in --data-root.")


def copy_suffix(table: Path) -> str:
    return ".csv" if is_converted(table) else table.suffix


def _check_destination(table: Path, out: Path) -> dict[Path, bytes]:
    """The split files to write beside `out`. Without them, images could change sides."""
    if out.exists():
        raise InputError(f"{out} exists, and a merge replaces no file. Name a new one in --out.")
    if out.suffix.lower() != (suffix := copy_suffix(table)).lower():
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


def _decisions(
    table: LabelTable, review: Path, accept_all: bool, rejected_as_absent: bool
) -> tuple[dict[Change, Answer], set[Rejection]]:
    """The labels to write, and the suggestions that were refused."""
    sheet, answers = read_review(review)
    unanswered = [answer.row for answer in answers if answer.suggested == ASKED and answer.accepted is None]
    if unanswered and accept_all:
        raise InputError(f"{review} asks questions, which --accept-all cannot answer. Write yes or no, and drop it.")
    answers = [answer for answer in answers if accept_all or answer.accepted is not None]
    if not (answers or accept_all):
        flag = "" if unanswered else ", or pass --accept-all"
        raise InputError(f"No row of {review} is answered. Write yes or no under `accept`{flag}.")
    if unanswered:
        warn(f"Verdicts use a sample only as far as it is fully labelled. Rows with no answer: {some(unanswered)}.")
    classes = ClassFinder(table.classes)
    decided: dict[tuple[int, int], tuple[int | None, Answer]] = {}
    refused = set()
    for answer in answers:
        image, column = table.image_finder.find(answer.image), classes.find(answer.name)
        if image is None or column is None:
            kind, name = ("image", answer.image) if image is None else ("class", answer.name)
            problem = (
                f"{table.reader.path} has no {kind} {quoted(name)}. Correct or delete the row. If a spreadsheet has "
                "changed the name, let `plbench suggest` write an .xlsx file."
            )
            raise sheet.error(answer.row, sheet.require(kind), problem)
        label: int | None = answer.suggested
        if answer.suggested == ASKED:
            label = 1 if answer.accepted else -1
        elif answer.accepted is False:
            label = -1 if rejected_as_absent and (answer.current, answer.suggested) == (0, 1) else None
            refused.add(Rejection(table.names[image], typed_name(table.classes[column]), answer.suggested))
        earlier, first = decided.setdefault((image, column), (label, answer))
        if earlier != label:
            problem = f"row {first.row} gives another answer for this image and class. Keep one."
            raise sheet.error(answer.row, sheet.require("accept"), problem)
    return {Change(*place, label): answer for place, (label, answer) in decided.items() if label}, refused


def _changes(table: LabelTable, decided: Mapping[Change, Answer]) -> dict[Change, Answer]:
    """Those that change something, without the blanks that have been filled in otherwise since."""
    labels, copies = table.labels, {image: images for images in table.pooled for image in images}
    decided = dict(decided)
    for change, answer in list(decided.items()):  # a label that is corrected may stand in the row of a copy
        holders = (image for image in copies.get(change.image, ()) if labels[image, change.column] == -change.label)
        decided |= {change._replace(image=image): answer for image in holders}
    changes = {change: answer for change, answer in decided.items() if labels[change[:2]] != change.label}
    if overtaken := [change for change, answer in changes.items() if labels[change[:2]] not in (0, answer.current)]:
        rows = [changes.pop(change).row for change in overtaken]
        warn(f"The table was labelled otherwise after the review, and that stays. Rows left out: {some(rows)}.")
    return changes


def _check_copy(table: LabelTable, data: bytes, changes: Collection[Change]) -> None:
    """Read the copy as a run would: it must hold the old labels and the changes, and nothing else."""
    expected = _named_labels(table)
    expected |= {(table.paths[image], typed_name(table.classes[column])): label for image, column, label in changes}
    if not holds_negatives(table):
        expected = {place: label for place, label in expected.items() if label == 1}
    problem = f"With these changes {table.reader.path} would be read otherwise than meant, so nothing was written"
    fix = f"For tags, say what separates them: --set {table.reader.name}.tag_separator=CHARACTER."
    try:
        with silenced():
            copy = LabelTable(table.reader, table.root, table.reading._replace(encoding=table.sheet.encoding), data)
        found = _named_labels(copy)
    except InputError as error:
        raise InputError(f"{problem} ({error}). {fix}") from error
    if found != expected:
        raise InputError(f"{problem}. {fix}")


def _named_labels(table: LabelTable) -> dict[tuple[str, str], int]:
    names = [typed_name(name) for name in table.classes]
    known = zip(*(part.tolist() for part in known_entries(table.labels)), strict=True)
    return {(table.paths[image], names[column]): label for image, column, label in known}


def _report(table: LabelTable, changes: Mapping[Change, Answer], out: Path) -> None:
    kinds = Counter(0 if table.labels[change[:2]] else change.label for change in changes)
    say(
        f"Wrote {out}: {count(kinds[1], 'blank')} now present, {kinds[-1]:,} now absent, "
        f"{count(kinds[0], 'label')} corrected."
    )
    if not holds_negatives(table) and any(change.label == -1 for change in changes):
        say("A list of tags cannot say absent, so wrong tags were removed, which leaves them unknown.")
    if tested := sum(answer.is_test and answer.suggested != ASKED for answer in changes.values()):
        warn(
            f"The test rows took {count(tested, 'change')} that a model picked. Test scores on {out.name} will flatter "
            "models like it: neither report them nor compare them with earlier ones."
        )
