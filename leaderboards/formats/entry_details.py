"""What a click on a number says: its method, the chosen hyperparameters and its command, or why it has no score."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from plbench.base.console import count
from plbench.results.comparability import grouped
from plbench.results.reproduce import commands_for
from plbench.results.schema import Result

from ..conditions import listed


def reasons(records: Sequence[Result]) -> Iterator[str]:
    stopped = [record for record in records if record.status != "done"]
    for group in grouped(stopped, lambda record: (record.status, record.reason)):
        yield f"{_seeds(group).capitalize()} {group[0].status}: {group[0].reason}"


def description(records: Sequence[Result]) -> Iterator[str]:
    """Paragraphs on the cells of one method."""
    first, training, epochs = records[0], "", {record.recipe.values["epochs"] for record in records}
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
            yield f"Chosen for {_seeds(group)}{share}: {_rounded(chosen)}"
    tuned = {name.rpartition(".")[2] for name in first.tuned}
    if fixed := {name: value for name, value in first.method.options.items() if name not in tuned}:
        yield f"Not tuned: {_rounded(fixed)}"


def _rounded(values: Mapping[str, Any]) -> str:
    short = {name.rpartition(".")[2]: value for name, value in values.items()}
    return listed({name: f"{value:.4g}" if isinstance(value, float) else value for name, value in short.items()})


def _seeds(records: Sequence[Result]) -> str:
    seeds = sorted({record.seed for record in records})
    return f"{'seeds' if len(seeds) > 1 else 'seed'} {', '.join(map(str, seeds))}"


def commands(records: Sequence[Result]) -> list[str]:
    return commands_for(map(_without_folders, records))


def _without_folders(record: Result) -> Result:
    paths = {name: getattr(record.origin, name) for name in ("table", "data_root", "weights")}
    names: dict[str, Any] = {name: path and PurePath(path).name for name, path in paths.items()}
    names["plugins"] = [PurePath(plugin).name for plugin in record.origin.plugins]
    return record.model_copy(update={"origin": record.origin.model_copy(update=names)})
