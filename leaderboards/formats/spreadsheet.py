"""Tables as one CSV file, with a line for each entry."""

import csv
import io
from collections.abc import Iterable
from typing import Any

from ..entries import Entry
from ..tables.model import Table


def fields(entry: Entry) -> dict[str, Any]:
    """What programs get of an entry."""
    gap = entry.difference
    return {
        "value": entry.mean if entry.values else None,
        "std": entry.spread,
        "seeds": len(entry.values) or None,
        "note": entry.text or None,
        "rank": entry.rank,
        "ties_with_best": (entry.verdict == "equivalent" and not entry.operands) or None,
        "interval_low": gap.low if gap and entry.operands else None,
        "interval_high": gap.high if gap and entry.operands else None,
        "quoted_from_paper": float(entry.published) if entry.published else None,
        "minus_paper": entry.from_published,
    }


def render_csv(tables: Iterable[Table]) -> str:
    """A table's caption is on its first line."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    place, about = ("table", "section", "row", "weights", "column"), ("marks", "cells", "caption", "verdict", "p_value")
    writer.writerow([*place, *fields(Entry()), *about])
    for table in tables:
        caption = " ".join(table.caption)
        for row in table.rows:
            for column, entry in zip(table.columns, row.entries, strict=True):
                values = (
                    *(table.title, row.section if table.section_corner else "", row.label, row.weights, column),
                    *fields(entry).values(),
                    *(" ".join(row.marks), " ".join(record.id for record in entry.records), caption),
                    *(entry.verdict, entry.difference and entry.difference.p_value),
                )
                writer.writerow(map(_field, values))
                caption = ""
    return text.getvalue().removesuffix("\n")


def _field(value: object) -> object:
    if isinstance(value, float):
        return round(value, 6)
    if isinstance(value, str):  # an apostrophe keeps a spreadsheet from running text as a formula
        value = " ".join(value.split())
        return f"'{value}" if value.startswith(("=", "+", "-", "@")) else value
    return value
