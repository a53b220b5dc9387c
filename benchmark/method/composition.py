"""Combinations such as `sr+apl`: one method's head, pooling or mixing, trained with another's loss."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from ..base.errors import InputError
from ..base.names import normalise
from ..plugins.plugin import JoinedSources
from .about import VERIFICATIONS, About
from .interface import Method, Piece

T = TypeVar("T")


@functools.cache
def compose(*given: Method) -> Method:
    """Its name has one order, whatever was given: mixing, head or pooling, loss."""
    methods = sorted(given, key=lambda method: (not method.composable, _shapes_logits(method)))
    _refuse_nonsense("+".join(method.name for method in given), methods)
    parts = _name_options(methods)
    loss = parts[-1]
    families = {family for method in methods for family in method.dataset_defaults}
    return dataclasses.replace(
        loss.method,  # the last part gives the loss
        name="+".join(method.name for method in methods),
        title=" + ".join(method.title or method.name for method in methods),
        source=JoinedSources([method.source for method in methods]),
        revision=sum(method.revision for method in methods),  # so that it rises with any of them
        about=_joined(parts),
        parts={part.method.name: part.names for part in parts},
        summary_of_parts=" ".join(method.summary for method in methods).strip(),
        composable=False,
        constructor=loss.piece(loss.method.constructor),
        step=loss.method.step.renamed(loss.names),
        # At most one part has each of these.
        head=_only(part.piece(part.method.head) for part in parts),
        pooling=_only(part.piece(part.method.pooling) for part in parts),
        mixing=_only(part.piece(part.method.mixing) for part in parts),
        weight_option=_only(part.names.get(part.method.weight_option or "") for part in parts),
        first_stage=_only(_first_stages(methods)),
        # All parts add to these.
        pooled=any(method.pooled for method in methods),
        raw_features=any(method.raw_features for method in methods),
        pixels=any(method.pixels for method in methods),
        bias=all(method.bias for method in methods),
        preparations=tuple(piece.renamed(part.names) for part in parts for piece in part.method.preparations),
        reserved=frozenset(name for part in parts for name in part.method.reserved if name in part.uses),
        options=_merged(parts, [method.options for method in methods]),
        search=_merged(parts, [method.search for method in methods]),
        dataset_defaults={
            family: _merged(parts, [method.dataset_defaults.get(family, {}) for method in methods])
            for family in families
        },
    )


class _Part(NamedTuple):
    method: Method
    uses: set[str]
    """The hyperparameters and reserved names that the pieces taken from it ask for."""
    names: dict[str, str]
    """What each of those hyperparameters is called in the combination."""

    def piece(self, piece: Piece | None) -> Piece | None:
        return piece and piece.renamed(self.names)


def _name_options(methods: Sequence[Method]) -> list[_Part]:
    """A hyperparameter that two parts have is named after each: `alpha` becomes `sr_alpha` and `em_alpha`."""
    parts = []
    for method in methods:
        uses = {key for piece in _pieces(method, with_loss=method is methods[-1]) for key in piece.keys.values()}
        options = [option for option in method.options if option in uses or option == method.weight_option]
        parts.append(_Part(method, uses, {option: option for option in options}))
    owners = Counter(option for part in parts for option in part.names)
    owners.update({name for part in parts for name in part.method.reserved & part.uses})
    for part in parts:
        for option in part.names:
            if owners[option] > 1:
                part.names[option] = f"{part.method.name.replace('-', '_')}_{option}"
    return parts


def _merged(parts: Sequence[_Part], by_part: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The parts' values by hyperparameter, under the combination's names."""
    pairs = zip(parts, by_part, strict=True)
    return {new: values[old] for part, values in pairs for old, new in part.names.items() if old in values}


def _only(candidates: Iterable[T | None]) -> T | None:
    return next(filter(None, candidates), None)


def _shapes_logits(method: Method) -> bool:
    return bool(method.head or method.pooling)


def _refuse_nonsense(name: str, parts: Sequence[Method]) -> None:
    def refusal(reason: str) -> InputError:
        return InputError(f"{name} makes no sense: {reason}.")

    if len(set(parts)) < len(parts):
        raise refusal("it names a method twice")
    for roles, what in (
        ([part for part in parts if _shapes_logits(part)], "turn the features into logits their own way"),
        ([part for part in parts if part.mixing], "mix the images"),
        ([part for part in parts if not part.composable], "bring a loss that cannot be replaced"),
        ([part for part in parts if part.weight_option], "set the weight of the loss"),
    ):
        if len(roles) > 1:
            raise refusal(f"{roles[0].name} and {roles[1].name} both {what}")
    if not parts[-1].trains:
        raise refusal(f"{parts[-1].name} trains nothing")
    if len({normalise(stage) for stage in _first_stages(parts)}) > 1:
        raise refusal("its parts need different first stages")
    mixer = next((part for part in parts[:-1] if part.mixing), None)
    if mixer and "indices" in parts[-1].step.keys:
        raise refusal(f"{parts[-1].name} keeps track of each image, and {mixer.name} mixes images together")
    if mixer and (parts[-1].owns_step or "views" in parts[-1].reserved):
        raise refusal(f"{parts[-1].name} takes the images its own way, and {mixer.name} mixes them together")
    if mixer and not parts[-1].mixable:
        raise refusal(f"{parts[-1].name} expects the positives of one image, and {mixer.name} mixes images together")


def _first_stages(parts: Sequence[Method]) -> list[str]:
    """The loss's, and that of any part whose head, pooling or mixing takes `prior`."""
    return [
        part.first_stage
        for part in parts
        if part.first_stage
        and (part is parts[-1] or any("prior" in piece.keys for piece in _pieces(part, with_loss=False)))
    ]


def _pieces(part: Method, with_loss: bool) -> list[Piece]:
    loss = [part.constructor, part.step] if with_loss else []
    return [piece for piece in (*loss, part.head, part.pooling, part.mixing, *part.preparations) if piece]


def _joined(parts: Sequence[_Part]) -> About:
    abouts, of_methods = [part.method.about for part in parts], {name for part in parts for name in part.method.options}
    of_recipe = {name: value for about in abouts for name, value in about.check_with.items() if name not in of_methods}
    return About(
        citation=" ".join(about.citation for about in abouts).strip(),
        cite=",".join(dict.fromkeys(about.cite for about in abouts if about.cite)),
        url=_only(about.url for about in abouts) or "",
        defaults=" ".join(about.defaults for about in abouts).strip(),
        verified=max((about.verified for about in abouts if about.verified), key=VERIFICATIONS.index, default=None),
        departures=tuple(departure for about in abouts for departure in about.departures),
        outside_pretraining=any(about.outside_pretraining for about in abouts),
        check_with=of_recipe | _merged(parts, [about.check_with for about in abouts]),
    )
