"""What `plbench verify` finds out about a pack."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..base.console import count
from .schema import Result

REFUSED, CHECKED, UNCHECKED = KINDS = "Refused", "Checked", "Not checked"


class Finding(NamedTuple):
    kind: str
    text: str
    """A sentence with no full stop. Findings with one text are reported together."""
    cell: Result | None = None


def is_accepted(findings: Iterable[Finding]) -> bool:
    return all(finding.kind != REFUSED for finding in findings)


def sentences(findings: Sequence[Finding], kind: str) -> list[str]:
    """Each text of this kind once, with how many cells it is about."""
    by_text: dict[str, dict[str, Result]] = {}
    for _, text, cell in (finding for finding in findings if finding.kind == kind):
        by_text.setdefault(text, {}).update({cell.id: cell} if cell else {})
    lines = []
    for text, cells in by_text.items():
        example = f", such as {next(iter(cells.values())).title}" if cells and kind == REFUSED else ""
        lines.append(f"{text} ({count(len(cells), 'cell')}{example})." if cells else f"{text}.")
    return lines
