"""Tables and plots as one HTML page that needs no other file and no network. `page.html` is its template."""

import hashlib
import itertools
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from plbench.base.console import count
from plbench.results.comparability import grouped, training_key
from plbench.results.packs import without_paths
from plbench.results.reproduce import commands_for
from plbench.results.schema import Result
from plbench.results.titles import backbone_title, capitalised, dataset_title, setting_title

from ..comparison import NO_INTERVAL, Comparison, Coverage
from ..conditions import divided, in_words, listed, seeds_in_words, subject_of
from ..entries import minus
from ..report import boards_of
from ..tables.captions import captioned
from ..tables.model import Lead, ReportOptions, Table, header_rows, slices
from ..tables.pivot import pivot, ranked
from ..tables.scores import columns_of
from .drawing import without_folders
from .plots import draw_plots

_FOLDER = Path(__file__).parent
_MOST_PLOTS, _MOST_NAMED, _MOST_SPELT_OUT = 40, 6, 3
_PAGE_CHARACTERS = 165
"""About how many fill a table on a screen of 1,280 pixels."""
Overview = tuple[Table, dict[str, list[tuple[str, str]]]]
"""A table of ranks, and under each heading some columns and their verdicts."""
_TEMPLATES = Environment(
    loader=FileSystemLoader(_FOLDER),
    autoescape=True,
    finalize=lambda value: without_folders(value) if isinstance(value, str) and type(value) is not Markup else value,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render_html(tables: Sequence[Table], records: Sequence[Result], view: ReportOptions) -> str:
    plots = draw_plots(records, view)
    parts: dict[str, int] = {}  # of the dialogs, numbered, since the entries of a row share many
    helpers = keywords, column_parts, header_rows, reasons, description, commands
    return _TEMPLATES.get_template("page.html").render(
        {helper.__name__: helper for helper in helpers},
        overviews=overviews(records, tables, view),
        tables=tables,
        plots=[(plot, b64encode(plot.as_bytes("svg")).decode()) for plot in itertools.islice(plots, _MOST_PLOTS)],
        has_more_plots=any(plots),
        style=(_FOLDER / "page.css").read_text(encoding="utf-8"),
        script=(_FOLDER / "page.js").read_text(encoding="utf-8"),
        parts=parts,
        part=lambda text: parts.setdefault(text, len(parts)),
        sha256=lambda text: b64encode(hashlib.sha256(text.encode()).digest()).decode(),
    )


def overviews(records: Sequence[Result], tables: Sequence[Table], view: ReportOptions) -> Iterator[Overview]:
    """A study is one dataset, trained in one way. Its differences are those of `tables`, so that the two agree."""
    for boards in divided(boards_of(records, view), training_key):
        metric, backbone = view.main_metric, backbone_title(boards[0].first.backbone.name)
        name = f"Overview of {subject_of(boards)}" + ("" if backbone == "features" else f" ({backbone})")
        columns = columns_of(boards, [metric])
        columns = [column._replace(head=(column.head[1] + column.board.suffix, column.head[2])) for column in columns]
        overview = ranked(pivot(name, name, columns, view.of()), view)
        overview.caption = [Lead(f"Test {metric}.")]
        cells, findings = {id(record) for board in boards for record in board.records}, {}
        main = (table for table in tables if table.kind == "main")
        for table in [*(table for table in main if any(found.baseline for _, found in table.comparisons)), overview]:
            findings[f"Best mean {metric}" if table is overview else table.name] = [
                (place, _verdicts(table, comparison))
                for place, comparison in table.comparisons
                if any(id(record) in cells for entry in comparison.entries.values() for record in entry.records)
            ]
        yield captioned(overview, boards, view, [metric]), findings


def _verdicts(table: Table, comparison: Comparison) -> str:
    """Sentences that name the first few rivals of each verdict."""
    if not comparison.rivals:
        return "Fewer than two methods have a whole result to compare."
    rows, clauses = {row.label: row for row in table.rows}, []
    leaders, most = ([], _MOST_SPELT_OUT) if comparison.baseline else (comparison.leaders, _MOST_NAMED)

    def name(label: str) -> str:
        gap, entry = comparison.differences.get(label), comparison.entries[label]
        numbers = f" {minus(entry, base, gap).number}" + (f" ({gap.interval(entry.digits)})" if gap else "")
        return table.names(rows[label])[-1] + (numbers if comparison.baseline else "")

    base = comparison.entries[comparison.against]
    for verdict, labels in (comparison.by_verdict() or {"with no interval": comparison.rivals}).items():
        # A reader looks first for the methods that they wrote.
        labels = sorted(labels, key=lambda label: not any(method.source for method in rows[label].methods))
        if names := [name(label) for label in labels if label not in leaders]:
            more = [f"{len(names) - most} more"] if len(names) > most else []
            clauses.append(f"{verdict}: {in_words([*names[:most], *more])}")
    verdicts = f"{capitalised(Coverage(comparison).qualified('; '.join(clauses)))}." if clauses else ""
    if comparison.baseline:
        return verdicts
    place = "first place, allowing for the blanks" if comparison.has_blanks else f"the best mean ({base.number})"
    if leaders:
        best = f"{in_words(map(name, leaders))} {'share' if len(leaders) > 1 else 'has'} {place}."
    else:
        best = (
            f"Which is best depends on the blank test labels. The others are compared with {name(comparison.against)}."
        )
    return f"{best} {NO_INTERVAL if len(comparison.seeds) < 2 and not comparison.differences else verdicts}".strip()


def keywords(titles: Iterable[str], records: Iterable[Result]) -> str:
    """What the filter of tables searches: names as people read them, and as flags take them."""
    words = list(titles)
    for record in {(r.dataset.name, r.setting.name, r.backbone.name): r for r in records}.values():
        dataset, setting, backbone = record.dataset, record.setting.name, record.backbone.name
        words += [dataset.name, dataset_title(dataset), setting, setting_title(setting)]
        words += [backbone, backbone_title(backbone)]
    return "; ".join(dict.fromkeys(words))


def column_parts(table: Table) -> list[slice]:
    """A table that is too wide for the screen goes on below."""
    names = max((len("".join(table.names(row))) for row in table.rows), default=0)
    # Long remarks and headings wrap, so only their longest unbroken piece counts.
    pieces = [word for head in table.heads for word in head[-1].split()]
    for entry in table.entries:
        pieces += [f"{entry.number} {entry.remark}"[:20], entry.quote and f"paper {entry.quote}"]
    room = max(1, (_PAGE_CHARACTERS - min(names, 50) - 6) // (max(map(len, pieces), default=0) + 3))
    groups = {len(list(group)) for _, group in itertools.groupby(head[0] for head in table.heads)}
    together = min(groups) if len(groups) == 1 and min(groups) <= room else 1  # equal groups of columns stay whole
    parts = slices(len(table.heads) // together, room // together)
    return [slice(part.start * together, part.stop * together) for part in parts]


def reasons(records: Sequence[Result]) -> Iterator[str]:
    """Why an entry has no score."""
    stopped = [record for record in records if record.status != "done"]
    for group in grouped(stopped, lambda record: (record.status, record.reason)):
        yield f"{seeds_in_words(record.seed for record in group).capitalize()} {group[0].status}: {group[0].reason}"


def description(records: Sequence[Result]) -> Iterator[str]:
    """Paragraphs on the cells of one method."""
    first, training, epochs = records[0], "", {record.recipe.values.get("epochs", 0) for record in records}
    if all(record.is_solved for record in records):
        training = "It takes no gradient step."
    elif first.cost and len(epochs) == 1:  # only its cost says that it was trained, and older packs lack that
        training = f"Trained for {count(min(epochs), 'epoch')}."
    yield f"{first.method.shown.summary} {training}"
    has_proportions = len({record.setting.proportion for record in records}) > 1
    for group in grouped(records, lambda record: (record.setting.proportion, record.tuned_values)):
        chosen = group[0].tuned_values
        if first.is_solved:  # an earlier plbench searched a learning rate that such a method never used
            chosen.pop("lr", None)
        if chosen:
            share = f" at {100 * (group[0].setting.proportion or 0):g}%" if has_proportions else ""
            yield f"Chosen for {seeds_in_words(record.seed for record in group)}{share}: {_rounded(chosen)}"
    tuned = {name.rpartition(".")[2] for name in first.tuned}
    if fixed := {name: value for name, value in first.method.options.items() if name not in tuned}:
        yield f"Not tuned: {_rounded(fixed)}"


def _rounded(values: Mapping[str, Any]) -> str:
    short = {name.rpartition(".")[2]: value for name, value in values.items()}
    return listed({name: f"{value:.4g}" if isinstance(value, float) else value for name, value in short.items()})


def commands(records: Sequence[Result]) -> list[str]:
    return commands_for(record.model_copy(update={"origin": without_paths(record.origin)}) for record in records)
