"""What a suite declares: the rows and columns of its table, and the cells behind them."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator

from ..base.arguments import read_seeds
from ..base.errors import InputError, unknown_name
from ..base.names import normalise
from .metrics import CALIBRATION, METRICS
from .schema import Weights
from .user_metrics import TOP_3

VERSION = 2
LABEL_COUNTS = ("positives", "annotated", "known %", "positive %")
"""Columns that describe the mask, and need no training."""
AVERAGE = "average"
"""Stands for a proportion, in the place of the mean over all of them."""
Axis = Literal["backbone", "dataset", "setting", "proportion", "metric"]


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def flattened(values: Any) -> Any:
    """TOML reads `apl.tau_top = 0.8` as a table within a table."""
    if not isinstance(values, Mapping):
        return values
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= (
            {f"{name}.{key}": item for key, item in flattened(value).items()}
            if isinstance(value, dict)
            else {name: value}
        )
    return flat


Names = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_listed)]
Shares = Annotated[list[Annotated[float, Field(gt=0, le=1)]], BeforeValidator(_listed), Field(min_length=1)]
Seeds = Annotated[list[int], BeforeValidator(lambda values: read_seeds(values))]
Values = Annotated[dict[str, Any], BeforeValidator(flattened)]


Figure = Annotated[str, BeforeValidator(str), Field(pattern=r"^[+-]?[0-9]+(\.[0-9]+)?$")]
"""As the paper prints it. In quotes it keeps its trailing zeros."""


class SuiteRow(BaseModel, extra="forbid", frozen=True):
    label: str
    latex: str = ""
    """The label as LaTeX source, which LaTeX tables print in its place."""
    method: Names = []
    """With several, the row is the best of them."""
    settings: Names = []
    """Those of the suite that it runs under; by default all."""
    weights: Weights | None = None
    recipe: str | None = None
    backbone: str | None = None
    set: Values = {}
    each: Annotated[
        dict[str, Annotated[list[Any], Field(min_length=1)]], BeforeValidator(flattened), Field(max_length=1)
    ] = {}
    """One name and its values: the row is repeated for each."""
    quoted: bool = False
    """Whether its method may be one that is not registered. The row then holds only what a paper reports."""
    figures: Annotated[dict[str, Figure], BeforeValidator(flattened)] = {}
    """Quoted from `source`, by their places: words such as "coco2014 10% mAP"."""
    source: str = ""
    cite: Annotated[str, Field(pattern=r"^[\w:./,-]*$")] = ""
    """A BibTeX key."""

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, row: Any) -> Any:
        row = {"method": row} if isinstance(row, str) else row
        if isinstance(row, dict) and "label" not in row:
            return {**row, "label": "/".join(map(str, _listed(row.get("method", ""))))}
        return row

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.method or self.figures):
            raise ValueError("a row has no `method`. Name one, or quote a paper with `figures` and `source`")
        if not (self.label or self.method):
            raise ValueError("a row that only quotes a paper has no `label`. Give it the method's name")
        if self.figures and not self.source:
            raise ValueError(
                f'the figures of {self.label} have no source. Add source = "Author et al. (2025), Table 1"'
            )
        if self.figures and self.each:
            raise ValueError(f"{self.label} would quote the same figures for each value. Drop `each`")
        return self

    def repeated(self) -> list["SuiteRow"]:
        rows = []
        for name, values in self.each.items():
            for value in values:
                suffix = f" ({name.rpartition('.')[2]}={value})"
                latex = self.latex and self.latex + re.sub(r"[_%&#$]", r"\\\g<0>", suffix)
                changes = {"label": self.label + suffix, "latex": latex, "set": {**self.set, name: value}}
                rows.append(self.model_copy(update=changes))
        return rows or [self]


class Suite(BaseModel, extra="forbid", frozen=True):
    version: Literal[2]
    title: str = ""
    datasets: Annotated[Names, Field(min_length=1)]
    settings: Annotated[Names, Field(min_length=1)]
    proportions: Shares = [0.1, 0.5, 0.9]
    dataset_proportions: dict[str, Shares] = {}
    seeds: Seeds = [0]
    recipe: str | None = None
    backbones: Names = []
    set: Values = {}
    rows: list[SuiteRow] = []
    """With none, nothing trains and the table counts labels."""
    weights: Weights = "raw"
    metrics: Annotated[Names, Field(min_length=1)] = ["mAP"]
    across: Annotated[list[Axis], BeforeValidator(_listed)] = ["dataset", "setting", "proportion", "metric"]
    average: bool = False
    gain: tuple[str, str] | None = None
    notes: Names = []
    departures: Names = []
    """How the suite itself differs from the table that it mirrors."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        labels = [row.label for row in self.all_rows]
        if repeated := [label for label, times in Counter(labels).items() if times > 1]:
            raise ValueError(f"two rows are called '{repeated[0]}'. Give each its own label")
        for name in self.metrics:
            if name not in (*METRICS, *CALIBRATION, *TOP_3, *LABEL_COUNTS) and not name.startswith("mAP "):
                raise unknown_name(
                    "metric", name, (*METRICS, *CALIBRATION, *TOP_3, *LABEL_COUNTS), "A group of classes is 'mAP GROUP'"
                )
        if not labels and any(name not in LABEL_COUNTS for name in self.metrics):
            raise ValueError('it has no rows. Add some, as in rows = ["an", "apl"]')
        wanted = [
            *(("row in gain", name, labels) for name in self.gain or ()),
            *(("setting of a row", name, self.settings) for row in self.rows for name in row.settings),
            *(("dataset in dataset_proportions", name, self.datasets) for name in self.dataset_proportions),
        ]
        for kind, name, choices in wanted:
            if name not in choices:
                raise unknown_name(kind, name, choices)
        for row in self.rows:
            if len(self.quoted_figures(row)) < len(row.figures):
                raise ValueError(f"two figures of {row.label} are for one place. Keep one")
        return self

    def quoted_figures(self, row: SuiteRow) -> dict[tuple[Any, ...], str]:
        """By backbone, dataset, setting, proportion and metric."""
        return {self._place(words, row): figure for words, figure in row.figures.items()}

    def _place(self, words: str, row: SuiteRow) -> tuple[Any, ...]:
        """An axis with one value need not be named. A proportion that is not named is None."""
        shares = {share for dataset in self.datasets for share in self.proportions_on(dataset)}
        axes: dict[str, dict[str, Any]] = {
            "backbone": {name: name.lower() for name in self.backbones or [""]},
            "dataset": {name: name for name in self.datasets},
            "setting": {name: normalise(name) for name in row.settings or self.settings},
            "proportion": {f"{100 * share:g}%": share for share in sorted(shares)} | {"average": AVERAGE},
            "metric": {name: name for name in self.metrics},
        }
        place, rest = {}, f" {' '.join(words.lower().split())} "
        for axis, values in axes.items():
            named = max((name for name in values if name and f" {name.lower()} " in rest), key=len, default=None)
            if named:
                place[axis], rest = values[named], rest.replace(f" {named.lower()} ", " ", 1)
            elif axis != "proportion" and len(values) == 1:
                (place[axis],) = values.values()
        if rest.strip():
            choices = [name for values in axes.values() for name in values if name]
            raise unknown_name(f"word in a figure of {row.label}:", rest.split()[0], choices)
        for axis in axes.keys() - place.keys() - {"proportion"}:
            raise ValueError(f"the figure '{words}' of {row.label} names no {axis}. Add one of {', '.join(axes[axis])}")
        return tuple(place.get(axis) for axis in axes)

    @property
    def all_rows(self) -> list[SuiteRow]:
        return [item for row in self.rows for item in row.repeated()]

    def proportions_on(self, dataset: str) -> list[float]:
        return self.dataset_proportions.get(dataset, self.proportions)


def declared_suite(values: Mapping[str, Any]) -> Suite:
    try:
        return Suite.model_validate(values)
    except ValidationError as error:
        # A misspelt key also makes the right one missing, and is the more useful of the two to hear of.
        raise InputError(_explain(min(error.errors(), key=lambda item: item["type"] != "extra_forbidden"))) from error


def _explain(problem: Mapping[str, Any]) -> str:
    place = " ".join(f"#{part + 1}" if isinstance(part, int) else part for part in problem["loc"])
    if problem["type"] == "extra_forbidden":
        *within, key = problem["loc"]
        return str(unknown_name("key of a row" if within else "key", key, (SuiteRow if within else Suite).model_fields))
    if problem["type"] == "missing":
        return f"`{place}` is missing. Add it"
    if isinstance(cause := problem.get("ctx", {}).get("error"), InputError) and place:
        return f"`{place}`: {cause}"
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return f"`{place}` is {problem['input']!r}, but {message[0].lower()}{message[1:]}" if place else message
