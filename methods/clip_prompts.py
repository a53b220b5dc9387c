"""What the methods on CLIP share: prompts made of class names, and their likeness to images."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plbench import About, Decline, InputError
from plbench.methods.terms import in_float32
from plbench.toolkit import Backbone, TextEncoder, clip, tokenise

PHOTO = "a photo of a {}."
_FIRST_MEAN_LOGIT = -2.0


def about_clip(url: str, defaults: str, departures: Sequence[str], check_with: Mapping[str, Any]) -> About:
    """What is true of every method on a CLIP backbone."""
    return About(
        url=url,
        defaults=defaults,
        verified="authors' code",
        departures=tuple(departures),
        outside_pretraining=True,
        check_with={"backbone": "clip-rn-tiny", **check_with},
    )


def require_clip(
    backbone: Backbone, suggestion: str, template: str, names: Sequence[str], learned: bool = False
) -> None:
    """For a `prepare`: decline any other backbone, and refuse prompts that CLIP cannot take."""
    if not clip.is_clip(backbone.name):
        raise Decline(f"it needs a CLIP backbone, and {backbone.name} is none; add --backbone {suggestion}")
    if learned and clip.is_siglip(backbone.name):
        raise Decline(f"it learns prompts for CLIP's text encoder, not SigLIP's; use --backbone {suggestion}")
    tokenise(filled(template, names))


def filled(template: str, names: Sequence[str]) -> list[str]:
    if "{}" not in template:
        raise InputError(f"The template '{template}' has no place for a class name. Put in {{}}, as in '{PHOTO}'")
    return [template.replace("{}", name.replace("_", " ")) for name in names]


def blank_context(length: int) -> str:
    """A template that keeps `length` tokens free for learned vectors."""
    return "X " * length + "{}."


def embedding_of(features: Tensor) -> Tensor:
    """CLIP's own embedding [B, E] from a CLIP backbone's mean feature."""
    return features[:, features.shape[1] // 2 :]


def cosines(images: Tensor, texts: Tensor) -> Tensor:
    """[..., C] from [..., E] and [C, E]."""
    return in_float32(lambda first, second: F.normalize(first, dim=-1) @ F.normalize(second, dim=-1).T, images, texts)


def scaled_cosines(features: Tensor, classes: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    """Logits [B, C] from a CLIP backbone's mean feature and class embeddings [C, E]."""
    return scale * cosines(embedding_of(features), classes) + (0 if bias is None else bias)


class PromptHead(nn.Module):
    """A head whose learned part never sees the image: `class_side` gives tensors, and `match` applies them."""

    match: Callable[..., Tensor] = staticmethod(scaled_cosines)

    def class_side(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def forward(self, features: Tensor) -> Tensor:
        return self.match(features, **self.class_side())

    def deployed(self) -> nn.Module:
        """What an export keeps: the class side worked out once, so that it needs no text encoder."""
        return _SettledHead(self.match, {name: value for name, value in self.class_side().items() if value is not None})


class CosineHead(PromptHead):
    """For a method whose authors train the image encoder. On a frozen one it gets a fixed bias, and smaller steps.

    CLIP's cosines are positive. With no bias, the one quick way to lower the logits is for every class to turn away
    from the mean image, which loses what its name said. `probe`'s learning rate, made for a linear head, does the same.
    """

    def __init__(self, prepared: Mapping[str, Any]) -> None:
        super().__init__()
        self.bias: Any = nn.Buffer(torch.zeros(())) if prepared.get("frozen") else None
        self.lr_scale = 0.1 if prepared.get("frozen") else 1.0

    def solve(self, features: Tensor, labels: Tensor) -> None:
        if self.bias is not None:
            self.bias += _FIRST_MEAN_LOGIT - self(features).mean()


class _SettledHead(nn.Module):
    def __init__(self, match: Callable[..., Tensor], class_side: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.match = match
        for name, value in class_side.items():
            self.register_buffer(name, value.detach().to(torch.float32, copy=True))

    def forward(self, features: Tensor) -> Tensor:
        return self.match(features, **dict(self.named_buffers()))


class Prompts(nn.Module):
    """For each class: context vectors, its name and a full stop."""

    def __init__(self, encoder: TextEncoder, class_names: Sequence[str], context_length: int) -> None:
        super().__init__()
        self.encoder = encoder
        words, ends = encoder.words(filled(blank_context(context_length), class_names))
        self.words, self.ends = nn.Buffer(words), nn.Buffer(ends)

    def _apply(self, *arguments: Any, **keywords: Any) -> Self:
        """The encoder follows it to a GPU now, or the first step would wait for that."""
        super()._apply(*arguments, **keywords)
        if self.words.is_cuda:
            self.encoder.layers_for(self.words)
        return self

    def forward(self, context: Tensor) -> Tensor:
        """Embeddings [C, E] from a context for each class [C, length, W], or one for all [1, length, W]."""
        beginnings = torch.cat([self.words[: len(context), :1], context.to(self.words.dtype)], dim=1)
        if len(context) == 1:
            return self.encoder.encode(self.words, self.ends, prefix=beginnings[0])
        return self.encoder.encode(torch.cat([beginnings, self.words[:, beginnings.shape[1] :]], dim=1), self.ends)
