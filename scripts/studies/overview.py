"""The COCO studies side by side, each between no labels and all labels."""

from collections.abc import Mapping
from dataclasses import replace

from plbench.leaderboards.entries import Entry
from plbench.leaderboards.tables.model import Row, Table
from plbench.leaderboards.tables.pivot import NOT_RUN

from .study import FULL, SETTINGS, Score, Study, without_head

STUDIES = {"coco-resnet18": "ResNet-18", "coco-clip": "CLIP", "coco-text-prior": "CLIP, text prior"}
_METRICS = "mAP", "OF1", "calibration"
_FLOOR, _CEILING = "clip-zero-shot", "an"


def overview_tables(studies: Mapping[str, Study]) -> list[Table]:
    shown = {title: studies[name] for name, title in STUDIES.items() if name in studies}
    methods = {without_head(record.method.name) for study in shown.values() for record in study.records} - {_FLOOR}
    columns = [(title, metric) for title in shown for metric in _METRICS]

    def row(label: str, method: str, setting: str) -> Row:
        entries = (shown[title].entry(Score(method, setting, metric)) for title, metric in columns)
        texts = (replace(entry, digits=1).number if entry else NOT_RUN for entry in entries)
        return Row(label, "raw", [Entry(text=text) for text in texts], is_method=False)

    caption = [
        "Mean test scores in per cent. OF1 is at a probability of 0.5, and the methods were tuned for ranking alone.",
        "Each study's own page has the spreads and the verdicts.",
    ]
    tables = []
    for setting in SETTINGS:
        rows = [row(f"No labels: {_FLOOR}", _FLOOR, setting), *(row(name, name, setting) for name in sorted(methods))]
        rows += [row(f"All labels: {_CEILING}", _CEILING, FULL)] if setting != FULL else []
        tables.append(Table(setting, [" ".join(column) for column in columns], rows, caption, heads=columns))
    return tables
