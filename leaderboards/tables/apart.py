"""Naming the differences that keep tables of one setting apart."""

from collections.abc import Iterable, Sequence
from typing import Any

from plbench.base.hashing import digest
from plbench.results.comparability import contents
from plbench.results.titles import backbone_title

from ..conditions import Board

_KINDS = ("recipe", "backbone", "training", "masks")


def name_differences(boards: Sequence[Board]) -> list[tuple[str, list[str]]]:
    """For each board: what to add to its title where another has the same one, and to its caption."""
    facets = {board: _facets(board) for board in boards}

    def telling(board: Board, others: Iterable[Board]) -> str:
        """The most basic difference from each stands for those that follow from it."""
        named = set()
        for other in others:
            differing = {key for key, facet in facets[board].items() if facets[other].get(key, facet)[0] != facet[0]}
            basic = min((kind for kind, _ in differing), key=_KINDS.index, default=None)
            named |= {key for key in differing if key[0] == basic}
        return ", ".join(dict.fromkeys(text for key, (_, text) in facets[board].items() if key in named))

    notes = []
    for board in boards:
        in_title = telling(board, (other for other in boards if other.title == board.title))
        in_caption = telling(board, (other for other in boards if other.first.setting.name == board.first.setting.name))
        sentence = f"Not ranked with the other tables of this setting; this one has {in_caption}."
        notes.append((f" [{in_title}]" if in_title else "", [sentence] if in_caption else []))
    return notes


def _facets(board: Board) -> dict[tuple[str, Any], tuple[Any, str]]:
    """By kind and name, a value to compare and its wording."""
    first = board.first
    recipe, backbone, setting = first.recipe, first.backbone, first.setting
    changed = first.fixed_recipe_changes
    facets: dict[tuple[str, Any], tuple[Any, str]] = {("recipe", ""): (recipe.name, f"recipe {recipe.name}")}
    facets["backbone", ""] = backbone_title(backbone.name), backbone_title(backbone.name)
    for name, value in {"labelled_only": False, **recipe.shared_values}.items():
        if name in first.tuned:
            facets["training", name] = "tuned", f"{name} tuned"
        else:  # a recipe's own values may differ by dataset
            facets["training", name] = (name in changed, changed.get(name)), f"{name}={value}"
    weights, revision = backbone.weights_hash, first.training_revision
    facets["training", "weights"] = weights, "no pretrained weights" if weights == "none" else f"weights {weights[:8]}"
    facets["training", "revision"] = revision, f"training code revision {revision}"
    facets["training", "once"] = first.tuning is not None, "--tune" if first.tuning else "no --tune"
    facets["training", "recipe source"] = recipe.source, f"recipe version {str(recipe.source)[:8]}"
    facets["training", "source"] = setting.source, f"setting code {str(setting.source)[:8]}"
    for name, value in setting.options.items():
        facets["training", f"setting {name}"] = value, f"{setting.name}.{name}={value}"
    draws: dict[Any, str] = {}
    for condition in board.conditions:
        data = condition.first.dataset
        facets["training", f"data {data.name}"] = data.hash, f"{data.name} data {data.hash[:8]}"
        for name, value in contents(condition.first).items():
            if isinstance(name, str):  # its blocks and its groups of classes
                facets["training", f"{name} {data.name}"] = value, f"{name} {value[:8]}"
        draws |= {
            (data.name, item.setting.proportion, None if setting.name == "imported" else item.seed): item.mask.hash
            for item in condition.records
        }
    masks = f"masks {digest(sorted(draws.values()))[:8]}"
    return facets | {("masks", draw): (mask, masks) for draw, mask in draws.items()}
