"""What each method says of itself, for `plbench list methods` and for docs/methods.md."""

import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

from ..base.options import REQUIRED
from .about import WHOLE_RUNS
from .interface import Method

_VERIFIED = {"authors' code": "against the authors' code", "equations": "against the paper's equations"}


def _listed(values: Mapping[str, Any]) -> str:
    return ", ".join(name if value is REQUIRED else f"{name}={value}" for name, value in values.items())


def _span(values: Any) -> str:
    if isinstance(values, list):
        return "among " + " / ".join(map(str, values))
    return f"{values[0]:g} to {values[1]:g}" + " (log)" * (len(values) > 2)


def verification_of(method: Method) -> str:
    if method.name in WHOLE_RUNS:
        return "by whole runs of the authors' program"
    return _VERIFIED.get(method.about.verified, "unverified") if method.about.verified else ""


def kind_of(method: Method) -> str:
    parts = [name for name in ("mixing", "head", "pooling") if getattr(method, name)]
    return " and ".join([*parts, *["loss"] * (not method.composable)]) + ", joins any loss" * method.composable


def facts_of(method: Method) -> list[tuple[str, str]]:
    about = method.about
    facts = [
        ("Kind", kind_of(method) + "; outside pretraining" * about.outside_pretraining),
        ("Paper", f"{about.citation} {about.url}".strip()),
        ("Verified", verification_of(method)),
        ("Defaults", _listed({name: option.default for name, option in method.options.items()})),
        *((f"On {family}", _listed(values)) for family, values in sorted(method.dataset_defaults.items())),
        ("Their source", about.defaults if method.options else ""),
        ("Search", ", ".join(f"{name} {_span(span)}" for name, span in method.search.items()) or "nothing of its own"),
        *(("Departure", departure) for departure in about.departures),
    ]
    return [(name, text) for name, text in facts if text]


def as_text(methods: Iterable[Method]) -> str:
    lines = []
    for method in methods:
        lines += [textwrap.fill(f"{method.name}: {method.summary}", 120, subsequent_indent="    ")]
        lines += [
            textwrap.fill(text, 120, initial_indent=f"    {name:14} ", subsequent_indent=" " * 19)
            for name, text in facts_of(method)
        ]
        lines += [""]
    return "\n".join(lines)
