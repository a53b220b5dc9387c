"""Predictions as CSV or JSON Lines, written as they come."""

import codecs
import csv
import itertools
import json
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..base.errors import InputError, unknown_name
from ..base.files import check_replaceable, output_file
from ..base.markup import guarded
from ..table.sheet import fold

_FORMATS = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl"}
_DIGITS = ".9g"  # fewer would tie confident scores, and move mAP


class Prediction(NamedTuple):
    image: str | int
    scores: np.ndarray
    tags: list[str]
    """From the highest score down."""


def column_names(classes: Sequence[str]) -> tuple[str, str]:
    """Of the images and of the tags. Each steps aside for a class of its name."""
    taken = set(map(fold, classes))
    image = next((name for name in ("image", "image_path", "path", "file") if name not in taken), "image")
    return image, next(name for times in itertools.count() if (name := "predicted_" * times + "tags") not in taken)


def write_predictions(
    out: Path | None, format: str | None, classes: Sequence[str], predictions: Iterator[Prediction]
) -> None:
    write = _write_csv if _format_of(out, format) == "csv" else _write_lines
    if out is None:
        write(sys.stdout, classes, itertools.chain([next(predictions)], predictions))  # an error prints no header
        return
    check_replaceable(out, "predictions", _are_predictions)
    with output_file(out.resolve()) as file:
        # A file's name need not be valid UTF-8.
        write(codecs.getwriter("utf-8")(file, "backslashreplace"), classes, predictions)


def _format_of(out: Path | None, format: str | None) -> str:
    if format is not None and format.lower() not in _FORMATS.values():
        raise unknown_name("format", format, set(_FORMATS.values()))
    if format is None and out is not None and out.suffix.lower() not in _FORMATS:
        raise InputError(f"The ending of {out} names no format. End it in .csv or .jsonl, or add --format csv|jsonl.")
    return format.lower() if format else _FORMATS[out.suffix.lower() if out else ".csv"]


def _are_predictions(data: bytes) -> bool:
    """A table of labels may have a last column `tags` too, but holds no fractions."""
    header, _, rows = data[:10_000_000].partition(b"tags\n")
    is_csv = header.startswith((b"image", b"path", b"file")) and re.search(rb",(0\.0*[1-9]|\d\.\d+e-)", rows)
    return bool(is_csv or re.match(rb'\{"image": .*"scores": ', header))


def _write_csv(file: Any, classes: Sequence[str], predictions: Iterator[Prediction]) -> None:
    writer, (image, tags) = csv.writer(file, lineterminator="\n"), column_names(classes)
    # Before Python 3.13, a carriage return is quoted only if it is part of the line terminator.
    quoting = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL)
    separator = next((mark for mark in ";|" if not any(mark in name for name in classes)), None)
    rows = (_cells(row, separator) for row in predictions)
    for row in itertools.chain([[image, *map(guarded, classes), tags]], rows):
        (quoting if any("\r" in cell for cell in row) else writer).writerow(row)


def _cells(row: Prediction, separator: str | None) -> list[str]:
    tags = separator.join(row.tags) if separator else json.dumps(row.tags, ensure_ascii=False)
    return [guarded(str(row.image)), *(format(score, _DIGITS) for score in row.scores), guarded(tags)]


def _write_lines(file: Any, classes: Sequence[str], predictions: Iterator[Prediction]) -> None:
    for row in predictions:
        scores = {name: float(format(score, _DIGITS)) for name, score in zip(classes, row.scores, strict=True)}
        file.write(json.dumps({"image": row.image, "tags": row.tags, "scores": scores}) + "\n")
