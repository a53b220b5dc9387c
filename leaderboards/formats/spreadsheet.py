"""Tables as one CSV file, with a line for each entry."""

import csv
import io
from collections.abc import Iterable

from ..tables.model import Table

_COLUMNS = (
    *("table", "section", "row", "weights", "column", "value", "std", "seeds", "note", "rank", "ties_with_best"),
    *("interval_low", "interval_high", "quoted_from_paper", "minus_paper", "marks", "cells", "caption"),
    *("verdict", "p_value"),
)


def render_csv(tables: Iterable[Table]) -> str:
    """A table's caption is on its first line."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_COLUMNS)
    for table in tables:
        caption = " ".join(table.caption)
        for row in table.rows:
            for column, entry in zip(table.columns, row.entries, strict=True):
                gap, judged = entry.difference, entry.difference or entry.from_best
                values = (
                    *(table.title, row.section if table.section_corner else "", row.label, row.weights, column),
                    *(entry.value, entry.spread, len(entry.values) or None, entry.text, entry.rank),
                    (not gap and entry.verdict == "equivalent") or None,
                    *((gap.low, gap.high) if gap else (None, None)),
                    *(entry.published_value, entry.from_published),
                    *(row.marks, " ".join(record.id for record in entry.records), caption),
                    *(entry.verdict, judged.p_value if judged else None),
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
