"""The hashes of the data and the masks of our own studies, against which `plbench verify` checks a pack."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from plbench.base.hashing import digest
from plbench.base.labels import label_hash
from plbench.results.comparability import grouped
from plbench.results.findings import CHECKED, REFUSED, UNCHECKED, Finding
from plbench.results.schema import Result
from plbench.results.score_files import stored_labels

HASHES = Path(__file__).parent / "results" / "hashes.json"
"""For each hash of a dataset: its name, the hash of its test labels, and those of its masks."""


def _draw(record: Result) -> str | None:
    """All that decides a mask, besides the labels. None for one that was read from a file."""
    setting = record.setting
    rest = digest(setting.options, setting.source, record.mask.blocks)[:6]
    return None if setting.name == "imported" else f"{setting.title}, seed {record.seed}, {rest}"


def _test_labels(record: Result) -> str | None:
    has_labels = record.status == "done" and not record.is_metrics_only and (record.label_files or record.scores_bytes)
    return label_hash(stored_labels(record, "test/labels")) if has_labels else None


def add_hashes(path: Path, records: Sequence[Result]) -> None:
    """Those that the file has already stay as they are."""
    known: dict[str, Any] = json.loads(path.read_bytes()) if path.exists() else {}
    for record in records:
        entry = known.setdefault(record.dataset.hash, {"name": record.dataset.name, "test_labels": None, "masks": {}})
        entry["test_labels"] = entry["test_labels"] or _test_labels(record)
        if draw := _draw(record):
            entry["masks"].setdefault(draw, record.mask.hash)
    path.write_text(json.dumps(known, indent=1, sort_keys=True) + "\n", encoding="utf-8")


def check_hashes(records: Sequence[Result], recomputed: set[str]) -> Iterator[Finding]:
    """Against each other, and against the published ones. The cells in `recomputed` need no published hash."""
    known = json.loads(HASHES.read_bytes())
    for alike in grouped(records, lambda record: (record.dataset.hash, _draw(record) or record.id)):
        if len({record.mask.hash for record in alike}) > 1:
            yield from (Finding(REFUSED, "Methods with one setting and seed have other masks", cell) for cell in alike)
    for on_data in grouped(records, lambda record: record.dataset.hash):
        name, entry = on_data[0].dataset.name, known.get(on_data[0].dataset.hash, {})
        with_labels = {tuple(record.label_files): record for record in on_data if record.label_files}
        if len(labels := set(map(_test_labels, with_labels.values())) - {None}) > 1:
            yield Finding(REFUSED, f"The cells on {name} are scored against different test labels")
        elif labels and entry.get("test_labels"):
            is_same = labels == {entry["test_labels"]}
            text = f"The test labels of {name} {'are' if is_same else 'are not'} the published ones"
            yield Finding(CHECKED if is_same else REFUSED, text)
        for record in on_data:
            draw = _draw(record)
            if (published := entry.get("masks", {}).get(draw)) == record.mask.hash:
                yield Finding(CHECKED, "The hashes of the data and the mask are the published ones", record)
            elif published:
                yield Finding(REFUSED, "The mask is not the published one of its setting and seed", record)
            elif not entry and any(other["masks"].get(draw) == record.mask.hash for other in known.values()):
                yield Finding(UNCHECKED, f"The pixels of {name}. Its masks are ours, but its images' bytes are not")
            elif record.id not in recomputed:
                text = f"The data and masks of {name}, whose hashes are not published. --data-root computes them again"
                yield Finding(UNCHECKED, text, record)
