"""Combinations such as `sr+apl`: one method's head, pooling or mixing, trained with another's loss."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ..base.errors import InputError
from ..base.names import normalise
from ..plugins.source import JoinedSources
from .about import VERIFICATIONS, About
from .interface import Method, Piece


@functools.cache
def compose(*given: Method) -> Method:
    """Its name has one order, whatever was given: mixing, head or pooling, loss."""
    parts = sorted(given, key=lambda part: (not part.composable, _shapes_logits(part)))
    name, loss = "+".join(part.name for part in parts), parts[-1]
    _refuse_nonsense("+".join(part.name for part in given), parts)
    used = {part: _options_used(part, with_loss=part is loss) for part in parts}
    uses = Counter(option for options in used.values() for option in options)
    names = {
        part: {option: f"{part.name.replace('-', '_')}_{option}" if uses[option] > 1 else option for option in options}
        for part, options in used.items()
    }

    def lent(slot: str, owners: Sequence[Method] = parts) -> Piece | None:
        return next((piece.renamed(names[part]) for part in owners if (piece := getattr(part, slot))), None)

    def merged(values: Mapping[Method, Mapping[str, Any]]) -> dict[str, Any]:
        return {new: values[part][old] for part in parts for old, new in names[part].items() if old in values[part]}

    families = {family for part in parts for family in part.dataset_defaults}
    keys = {key for part in parts for piece in _pieces(part, with_loss=part is loss) for key in piece.keys.values()}
    checks = {part: part.about.check_with if part.about else {} for part in parts}
    of_recipe = {key: value for part in parts for key, value in checks[part].items() if key not in part.options}
    return Method(
        name=name,
        target=loss.target,
        options=merged({part: part.options for part in parts}),
        reserved=frozenset(key for part in parts for key in part.reserved if key in keys),
        source=JoinedSources([part.source for part in parts]),
        constructor=lent("constructor", [loss]),
        step=loss.step.renamed(names[loss]),
        head=lent("head"),
        pooling=lent("pooling"),
        mixing=lent("mixing"),
        preparations=tuple(piece.renamed(names[part]) for part in parts for piece in part.preparations),
        reduction=loss.reduction,
        search=merged({part: part.search for part in parts}),
        dataset_defaults={
            family: merged({part: part.dataset_defaults.get(family, {}) for part in parts}) for family in families
        },
        bias=all(part.bias for part in parts),
        weight_option=next((names[part][part.weight_option] for part in parts if part.weight_option), None),
        composable=False,
        trains=loss.trains,
        first_stage=next(iter(_first_stages(parts)), None),
        revision=sum(part.revision for part in parts),  # so that it rises with any of them
        about=_joined([part.about for part in parts if part.about], of_recipe | merged(checks)),
        parts={part.name: names[part] for part in parts},
    )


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
    if mixer and getattr(parts[-1].target, "counts_positives", False):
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


def _options_used(part: Method, with_loss: bool) -> list[str]:
    keys = {part.weight_option, *(key for piece in _pieces(part, with_loss) for key in piece.keys.values())}
    return [option for option in part.options if option in keys]


def _joined(abouts: Sequence[About], check_with: Mapping[str, Any]) -> About | None:
    if not abouts:
        return None
    return About(
        citation=" ".join(about.citation for about in abouts),
        defaults=" ".join(about.defaults for about in abouts),
        verified=max((about.verified for about in abouts), key=VERIFICATIONS.index),
        departures=tuple(departure for about in abouts for departure in about.departures),
        outside_pretraining=any(about.outside_pretraining for about in abouts),
        check_with=check_with,
    )
