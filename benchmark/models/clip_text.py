"""CLIP's text encoder, for heads that turn class names into classifiers."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from ..base.errors import InputError
from ..base.files import atomic_write, cache_folder
from ..base.hashing import digest
from .backbone import NOT_FETCHED, Backbone

_CONTEXT_LENGTH = 77
_PROMPTS_AT_ONCE, _ENCODERS_KEPT = 256, 2


def tokenise(prompts: Sequence[str]) -> Tensor:
    """CLIP's tokens [P, L] for the prompts, cut after the longest. Attention is causal, so that changes nothing."""
    import open_clip

    with torch.device("cpu"):
        tokens = open_clip.tokenize(list(prompts), context_length=_CONTEXT_LENGTH + 1)
    ends = tokens.argmax(dim=1)  # the end mark is the vocabulary's last token
    if ends.max() >= _CONTEXT_LENGTH:
        raise InputError(
            f"The prompt '{prompts[int(ends.argmax())]}' has more than CLIP's {_CONTEXT_LENGTH} tokens. "
            "Shorten the class name, or what stands around it."
        )
    return tokens[:, : int(ends.max()) + 1]


class TextEncoder:
    """CLIP's frozen text encoder. Get one from `text_encoder`.

    It is not an `nn.Module`, so that all heads in a process share it and it stays out of their checkpoints and EMA.
    """

    def __init__(self, model: Any) -> None:
        model.eval().requires_grad_(False)
        self.width, self.embedding_width = model.text_projection.shape
        self.logit_scale: Tensor = model.logit_scale.detach()
        self.mean_region_offset = _mean_region_offset(model.visual, self.embedding_width)
        self._vocabulary, self._layers = model.token_embedding, _Layers(model)
        self._moved = {(torch.device("cpu"), torch.float32): self._layers}
        self._embedded: dict[tuple[str, ...], Tensor] = {}

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def words(self, prompts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Each prompt's token embeddings [P, L, W], and the position [P] of its end token."""
        tokens = tokenise(prompts)
        return self._vocabulary(tokens), tokens.argmax(dim=1)

    def encode(self, words: Tensor, ends: Tensor) -> Tensor:
        """The text embeddings [P, E] of what `words` gives. Gradients flow back to the token embeddings."""
        return self.layers_for(words)(words, ends)

    def layers_for(self, words: Tensor) -> nn.Module:
        """The encoder's layers on the device and in the dtype of `words`. Each such copy is made once."""
        place = words.device, words.dtype
        if place not in self._moved:
            self._moved[place] = copy.deepcopy(self._layers).to(*place)
        return self._moved[place]

    def embed(self, prompts: Sequence[str]) -> Tensor:
        """The text embeddings [P, E] of fixed prompts. They are cached."""
        if (key := tuple(prompts)) not in self._embedded:
            pieces = [key[start : start + _PROMPTS_AT_ONCE] for start in range(0, len(key), _PROMPTS_AT_ONCE)]
            self._embedded[key] = torch.cat([self.encode(*self.words(piece)) for piece in pieces])
        return self._embedded[key].clone()


class _Layers(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.positions, self.transformer = model.positional_embedding, model.transformer
        self.norm, self.projection = model.ln_final, model.text_projection
        self.mask = nn.Buffer(model.attn_mask)

    def forward(self, words: Tensor, ends: Tensor) -> Tensor:
        length = words.shape[1]
        states = self.transformer(words + self.positions[:length], attn_mask=self.mask[:length, :length])
        at_ends = states.gather(1, ends[:, None, None].expand(-1, 1, self.norm.weight.shape[0]))[:, 0]
        return self.norm(at_ends) @ self.projection


def _mean_region_offset(visual: Any, width: int) -> Tensor:
    """[E]. A ResNet's pool gives its mean feature a position of its own: this far from the mean of the regions."""
    if not hasattr(visual, "attnpool"):
        return torch.zeros(width)
    pool = visual.attnpool
    positions = pool.positional_embedding
    return pool.c_proj.weight @ (pool.v_proj.weight @ (positions[0] - positions[1:].mean(dim=0)))


_encoders: dict[tuple[str, int, str], TextEncoder] = {}


def text_encoder(backbone: Backbone) -> TextEncoder:
    """The text encoder of a CLIP backbone, which is loaded once and then shared."""
    key = backbone.name, backbone.image_size, backbone.weights_hash
    if key not in _encoders:
        if len(_encoders) >= _ENCODERS_KEPT:
            del _encoders[next(iter(_encoders))]
        with torch.device("cpu"):  # a head may be built on meta tensors, and this one is kept
            _encoders[key] = TextEncoder(backbone.model(seed=0))
    return _encoders[key]


def text_embeddings(backbone: Backbone, prompts: Sequence[str]) -> Tensor:
    """The embeddings [P, E] of fixed prompts. They are kept in the cache, so most processes load no text encoder.

    While an exported model is loaded they are zeros, which its stored buffers replace.
    """
    if backbone.weights_hash == NOT_FETCHED:
        return torch.zeros(len(prompts), backbone.map_shape[0] // 2)
    path = cache_folder("texts") / f"{digest(backbone.name, backbone.image_size, backbone.weights_hash, prompts)}.npz"
    with suppress(Exception), np.load(path, allow_pickle=False) as arrays:  # a damaged file fails in many ways
        return torch.tensor(arrays["embeddings"])
    embeddings = text_encoder(backbone).embed(prompts)
    with atomic_write(path) as file:
        np.savez(file, embeddings=embeddings.numpy())
    return embeddings
