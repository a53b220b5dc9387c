"""A grid as the user describes it. The command line, `run_grid` and a suite file all give one `Grid`."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, ValidationInfo

from ..base.arguments import as_list, read_choices, read_names, read_number, read_proportions, read_seeds
from ..base.errors import InputError
from ..base.files import user_path
from ..base.names import normalise
from ..base.options import PositiveCount
from ..tracking.cells import Project, read_project

MOST_TRIALS = 1000


def canonical(values: Mapping[str, Any]) -> dict[str, Any]:
    """With each `OWNER.OPTION` spelt one way, so that the user's value replaces a file's."""
    parts = {name: name.rpartition(".") for name in values}
    return {
        normalise(owner) + dot + option.replace("-", "_"): values[name] for name, (owner, dot, option) in parts.items()
    }


def _parts(methods: Iterable[str]) -> set[str]:
    return {normalise(part) for method in methods for part in (method, *method.split("+"))}


def _numbers(annotation: Any) -> Callable[[Any, str], Any]:
    return lambda value, flag: read_number(value, flag, annotation)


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


def _read_plugins(values: Any, flag: str) -> list[str]:
    is_one = isinstance(values, str) or not isinstance(values, Iterable)
    return [_read_text(value, "--plugin") for value in ([values] if is_one else values)]


def _read_label_values(values: Any, flag: str) -> str:
    return values if isinstance(values, str) else ",".join(map(str, as_list(values, flag)))


def _by(read: Callable[[Any, str], Any]) -> BeforeValidator:
    """Reads a field with `read(value, flag)`, so that its errors name the flag."""

    def validate(value: Any, info: ValidationInfo) -> Any:
        return read(value, "--" + str(info.field_name).replace("_", "-"))

    return BeforeValidator(validate)


Names = Annotated[list[str], _by(read_names)]
Text = Annotated[str | None, _by(_read_text)]
Values = Annotated[dict[str, Any], _by(_read_mapping)]
Seeds = Annotated[list[int], _by(read_seeds)]
Trials = Annotated[int | None, _by(_numbers(Annotated[int, Field(ge=1, le=MOST_TRIALS)]))]


class Winner(BaseModel):
    """What a search chose for one method and condition."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    method: str
    setting: str
    proportion: float | None = None
    values: dict[str, Any]
    """By the name of a hyperparameter of the method, or else of a recipe value."""
    # Among the winners of one method and condition, a cell takes the one that was tuned most like it.
    dataset: str | None = None
    recipe: str | None = None
    backbone: str | None = None
    fixed: dict[str, Any] = {}


class Grid(BaseModel):
    """A field for each flag of `plbench run`. An empty list leaves the choice to a suite, or to the defaults."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    methods: Names = []
    settings: Names = []
    datasets: Names = []
    data_root: Text = None
    label_values: Annotated[str | None, _by(_read_label_values)] = None
    skip_bad_images: bool = False
    proportions: Annotated[list[float], _by(read_proportions)] = []
    seeds: Seeds = []
    plugins: Annotated[list[str], _by(_read_plugins)] = []
    suite: Text = None
    add_methods: Names = []

    recipe: Text = None
    backbone: Text = None
    weights: Text = None
    overrides: Values = {}
    sweep: Annotated[dict[str, list[Any]], _by(_read_sweep)] = {}
    trials: Trials = None
    tune: Trials = None
    tune_seed: Annotated[int | None, _by(_numbers(Annotated[int, Field(ge=0, le=10**6)]))] = None
    winners: list[Winner] = []
    """Only a file can hold these."""

    devices: Annotated[list[str], _by(lambda values, flag: list(map(str, as_list(values, flag))))] = []
    devices_per_cell: Annotated[int, _by(_numbers(PositiveCount))] = 1
    workers: Annotated[int | None, _by(_numbers(Annotated[int, Field(ge=0, le=256)]))] = None
    launcher: Annotated[str, _by(_read_text)] = "local"
    slurm: Values = {}
    out: Annotated[str, _by(_read_text)] = "runs"
    keep_checkpoints: bool = False
    dry_run: bool = False
    save: Text = None
    wandb: Text = None

    select: Text = None
    baseline: Text = None

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self:
        """From the values that were given. None is no value, except where a grid cannot do without one."""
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
        elif self.winners:
            combined |= {"tune": None, "trials": None, "tune_seed": None, "sweep": self.sweep}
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
