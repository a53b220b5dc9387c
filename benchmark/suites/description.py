"""A grid as the user describes it. The command line, `run_grid` and a suite file all give one `Grid`."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, ValidationInfo

from ..base.arguments import as_list, read_choices, read_names, read_number, read_proportions, read_seeds
from ..base.errors import InputError, unknown_name
from ..base.files import user_path
from ..base.names import normalise
from ..results.schema import SEARCHES_APART
from ..tracking.cells import Project, read_project

MOST_TRIALS = 1000
DEFAULT_SEARCHES = 10
"""docs/comparisons.md has the measurement behind it."""


def canonical(values: Mapping[str, Any]) -> dict[str, Any]:
    """With each `OWNER.OPTION` spelt one way, so that the user's value replaces a file's."""
    parts = {name: name.rpartition(".") for name in values}
    return {
        normalise(owner) + dot + option.replace("-", "_"): values[name] for name, (owner, dot, option) in parts.items()
    }


def _parts(methods: Iterable[str]) -> set[str]:
    return {normalise(part) for method in methods for part in (method, *method.split("+"))}


def _read_mapping(values: Any, flag: str) -> dict[str, Any]:
    if values and not (isinstance(values, Mapping) and all(isinstance(name, str) for name in values)):
        raise InputError(f"Bad {flag.removeprefix('--')}={values!r}. Give a dict of names and their values.")
    return dict(values or {})


def _read_sweep(values: Any, flag: str) -> dict[str, list[Any]]:
    return {name: read_choices(choices, f"{flag} {name}") for name, choices in _read_mapping(values, flag).items()}


def _read_text(value: Any, flag: str) -> str:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{flag} takes a name or a path, not {value!r}. Give it as text.")
    return os.fspath(value)


def _read_texts(values: Any, flag: str) -> list[str]:
    """For a flag that may be repeated. Commas do not separate them."""
    is_one = isinstance(values, str | Mapping) or not isinstance(values, Iterable)
    return [_read_text(value, flag) for value in ([values] if is_one else values)]


def _read_label_values(values: Any, flag: str) -> str:
    return values if isinstance(values, str) else ",".join(map(str, as_list(values, flag)))


def _by(read: Callable[[Any, str], Any]) -> BeforeValidator:
    """Reads a field with `read(value, flag)`, so that its errors name the flag."""

    def validate(value: Any, info: ValidationInfo) -> Any:
        return read(value, "--" + str(info.field_name).replace("_", "-"))

    return BeforeValidator(validate)


def _number(**bounds: Any) -> BeforeValidator:
    return _by(lambda value, flag: read_number(value, flag, Annotated[int, Field(**bounds)]))


class Flag(NamedTuple):
    """How `plbench run` shows a field of `Grid`, whose docstring is its help."""

    metavar: str | None = None
    name: str | None = None
    """If it is not the field's."""


Names = Annotated[list[str], _by(read_names)]
Text = Annotated[str | None, _by(_read_text)]
Values = Annotated[dict[str, Any], _by(_read_mapping)]
Trials = Annotated[int | None, _number(ge=1, le=MOST_TRIALS), Flag("N")]


class Winner(BaseModel, extra="forbid", frozen=True):
    """What a search chose for one method and condition."""

    method: str
    setting: str
    proportion: float | None = None
    values: dict[str, Any]
    """By the name of a hyperparameter of the method, or else of a recipe value."""
    seeds: list[int] = []
    """Those that train with it, if the method has winners from several searches."""
    # Among the winners of one method and condition, a cell takes those that were tuned most like it.
    dataset: str | None = None
    recipe: str | None = None
    backbone: str | None = None
    fixed: dict[str, Any] = {}


HEADINGS = {
    "methods": "the grid (lists are separated by commas; `plbench list` shows the names)",
    "recipe": "training",
    "devices": "running",
    "select": "the table, as in `plbench leaderboard`",
}
"""Of the groups of flags, by the field that starts each."""


class Grid(BaseModel):
    """A field for each flag of `plbench run`. An empty list leaves the choice to a suite, or to the defaults."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    methods: Names = []
    """the methods to train, such as apl,splc (default, with --datasets: a shortlist that suits the labels)"""
    settings: Names = []
    """how training labels are hidden (default: bdl,partial; for your own table, given, which hides none)"""
    datasets: Names = []
    """dataset names, or paths of your own tables or feature files (default: shapes, which is built in)"""
    data_root: Annotated[Text, Flag("DIR")] = None
    """the folder that holds the datasets: coco2014/, VOCdevkit/ and the like"""
    label_values: Annotated[str | None, _by(_read_label_values), Flag("POSITIVE,NEGATIVE,UNKNOWN")] = None
    """the values that mean present, absent and unknown in your table, such as 1,0,-1"""
    skip_bad_images: bool = False
    """leave out missing and unreadable images instead of stopping"""
    proportions: Annotated[list[float], _by(read_proportions)] = []
    """the shares of labels kept, in settings that take one (default: 0.1,0.5,0.9)"""
    seeds: Annotated[list[int], _by(read_seeds)] = []
    """numbers and ranges, such as 0-9 (default: 0, or several for a shortlist that is not cross-validated)"""
    plugins: Annotated[
        list[str], _by(lambda values, _: _read_texts(values, "--plugin")), Flag("FILE_OR_MODULE", "plugin")
    ] = []
    """a Python file or module that registers your own plugins; may be repeated"""
    suite: Annotated[Text, Flag("NAME|FILE")] = None
    """run a paper's table, or the grid in your own TOML file; other flags override its values"""
    save: Annotated[Text, Flag("FILE.toml")] = None
    """also write this command as a suite file"""
    add_methods: Annotated[Names, Flag("METHODS")] = []
    """methods to run in addition to those of a suite or the shortlist"""

    recipe: Text = None
    """the training configuration that all methods share (default: demo on shapes, probe on other datasets)"""
    backbone: Text = None
    """replace the recipe's backbone with a timm model such as resnet18.a1_in1k, or dinov2-small"""
    weights: Annotated[Text, Flag("FILE|none")] = None
    """a local file of backbone weights, or none for an untrained backbone"""
    overrides: Annotated[Values, Flag("NAME=VALUE", "set")] = {}
    """change a recipe value (epochs=30), a plugin's option (apl.tau_top=0.8) or a recipe value for one method
    (apl.lr=1e-3); may be repeated"""
    sweep: Annotated[dict[str, list[Any]], _by(_read_sweep), Flag("NAME=A,B,...")] = {}
    """train with each of these values, and choose among them on validation images; may be repeated"""
    tune: Trials = None
    """search each method's hyperparameters with N trials, such as 16, and then train with the best"""
    searches: Trials = None
    """deal the seeds among N independent searches, so that intervals cover the luck of tuning (default: 10, or one
    for each seed if there are fewer)"""
    tune_seed: Annotated[int | None, _number(ge=0, lt=SEARCHES_APART), Flag("N")] = None
    """repeat the searches of --tune with other random draws and other validation images"""
    trials: Trials = None
    """train N sets of hyperparameters for each seed, and choose among them on its validation images"""
    ablate: Annotated[list[str], _by(_read_texts), Flag("[LABEL: ]CHANGE")] = []
    """also train with this change and each seed's other hyperparameters, for a table of its own: a value
    (apl.tau_top=1), or a part of a combination to drop (sr) or to replace (apl=an); may be repeated"""
    sensitivity: Annotated[dict[str, list[Any]], _by(_read_sweep), Flag("NAME=A,B,...")] = {}
    """also train with each of these values and each seed's other hyperparameters, for a curve; may be repeated"""
    winners: list[Winner] = []  # only a file can hold these, so they have no help

    devices: Annotated[list[str], _by(lambda values, flag: list(map(str, as_list(values, flag))))] = []
    """the devices to train on, such as 0,1,2,3 or cpu,cpu (default: every visible GPU, or else the CPU)"""
    devices_per_cell: Annotated[int, _number(ge=1), Flag("N")] = 1
    """train each cell on N devices, with DDP (default: 1)"""
    workers: Annotated[int | None, _number(ge=0, le=256), Flag("N")] = None
    """image loader processes for each device (default: a GPU's share of the cores; 0 when training on CPUs)"""
    launcher: Annotated[str, _by(_read_text), Flag("local|slurm")] = "local"
    """train on this machine (default), or submit Slurm jobs"""
    slurm: Annotated[Values, Flag("NAME=VALUE")] = {}
    """a Slurm option such as partition, time, mem, gpus or cpus; may be repeated"""
    out: Annotated[str, _by(_read_text), Flag("DIR")] = "runs"
    """the results folder; cells that it already holds are skipped (default: runs)"""
    keep_checkpoints: bool = False
    """keep the checkpoints of finished cells, which are otherwise deleted"""
    dry_run: bool = False
    """list the cells and estimate time, memory and disk, without running them"""
    plan_for: Annotated[Text, Flag("4x24GB")] = None
    """with --dry-run, estimate for these GPUs, and for standard datasets that are not on this machine"""
    wandb: Annotated[Text, Flag("[ENTITY/]PROJECT")] = None
    """log each cell as a W&B run, with live curves"""

    select: Annotated[Text, Flag("RULE")] = None
    """the rule that picks each cell's reported epoch (default: last)"""
    baseline: Annotated[Text, Flag("METHOD")] = None
    """add each method's difference from this method"""

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self:
        """From the values that were given. None is no value, except where a grid cannot do without one."""
        if unknown := given.keys() - cls.model_fields.keys():
            raise unknown_name("argument", min(unknown), cls.model_fields)
        values = {name: value for name, value in given.items() if value is not None or name == "out"}
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            cause = first.get("ctx", {}).get("error")
            if isinstance(cause, InputError):
                raise cause from None
            place = " ".join(map(str, first["loc"]))
            raise InputError(f"Bad {place} {first['input']!r}: {first['msg']}.") from None

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def without(self, *names: str) -> Self:
        return self.model_construct(**{name: getattr(self, name) for name in self.model_fields_set - set(names)})

    def over(self, file: "Grid") -> Self:
        """The file's grid, with what is given here in place of its values. Plugins and assignments add up."""
        given = {name: getattr(self, name) for name in self.model_fields_set}
        ours = canonical(self.values) | canonical(self.sweep)

        dropped = _parts(file.methods) - _parts(self.methods or file.methods)

        def kept(values: Mapping[str, Any]) -> dict[str, Any]:
            """A method that is left out takes its values with it."""
            named = canonical(values).items()
            return {name: value for name, value in named if name not in ours and name.rpartition(".")[0] not in dropped}

        combined: dict[str, Any] = {
            "plugins": list(dict.fromkeys([*file.plugins, *self.plugins])),
            "overrides": kept(file.values) | self.overrides,
            "backbone": self.backbone,
            "sweep": kept(file.sweep) | self.sweep,
            "slurm": file.slurm | self.slurm,
        }
        if self.tune or self.trials:  # a new search replaces the file's, and its winners
            combined |= {"tune": self.tune, "trials": self.trials, "winners": []}
            combined |= {} if self.tune else {"tune_seed": self.tune_seed, "searches": self.searches}
        elif self.winners:
            combined |= {"tune": None, "trials": None, "tune_seed": None, "searches": None, "sweep": self.sweep}
        return self.replace(**{name: getattr(file, name) for name in file.model_fields_set} | given | combined)

    @property
    def values(self) -> dict[str, Any]:
        """Those of `--set`, with `--backbone` among them."""
        if self.backbone and self.overrides.get("backbone", self.backbone) != self.backbone:
            other = self.overrides["backbone"]
            raise InputError(f"--backbone {self.backbone} and --set backbone={other} disagree. Keep one.")
        return {**self.overrides, "backbone": self.backbone} if self.backbone else self.overrides

    @property
    def project(self) -> Project | None:
        return None if self.wandb is None else read_project(self.wandb)

    @property
    def root(self) -> Path | None:
        return None if self.data_root is None else user_path(self.data_root)
