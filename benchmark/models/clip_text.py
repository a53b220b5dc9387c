"""CLIP's text encoder, for heads that turn class names into classifiers."""

import copy
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..base.errors import InputError
from ..base.files import atomic_write, cache_folder
from ..base.hashing import digest
from .backbone import NOT_FETCHED, Backbone
from .weights import fetch_siglip_tokeniser

_CONTEXT_LENGTH = 77
_SHORTEN = "Shorten the class name, or what stands around it."
_PROMPTS_AT_ONCE, _TAILS_IN_A_ROW, _ENCODERS_KEPT = 256, 32, 2


def tokenise(prompts: Sequence[str]) -> Tensor:
    """CLIP's tokens [P, L] for the prompts, cut after the longest. Attention is causal, so that changes nothing."""
    import open_clip

    with torch.device("cpu"):
        tokens = open_clip.tokenize(list(prompts), context_length=_CONTEXT_LENGTH + 1)
    ends = tokens.argmax(dim=1)  # the end mark is the vocabulary's last token
    if ends.max() >= _CONTEXT_LENGTH:
        raise InputError(
            f"The prompt '{prompts[int(ends.argmax())]}' has more than CLIP's {_CONTEXT_LENGTH} tokens. {_SHORTEN}"
        )
    return tokens[:, : int(ends.max()) + 1]


def _siglip_tokens(prompts: Sequence[str], length: int) -> Tensor:
    """[P, length]. SigLIP attends to its padding too, and reads the last position, so none can be cut."""
    from open_clip.tokenizer import get_clean_fn
    from tokenizers import Tokenizer

    tokeniser: Any = Tokenizer.from_file(str(fetch_siglip_tokeniser()))
    if hasattr(tokeniser, "compile"):  # from tokenizers 1.0 on
        tokeniser = tokeniser.compile()
    rows = [list(tokeniser.encode(get_clean_fn("canonicalize")(prompt)).ids) for prompt in prompts]
    for prompt, row in zip(prompts, rows, strict=True):
        if len(row) > length:
            raise InputError(f"The prompt '{prompt}' has more than SigLIP's {length} tokens. {_SHORTEN}")
    return torch.tensor([row + row[-1:] * (length - len(row)) for row in rows], device="cpu")  # the end mark pads


class TextEncoder:
    """CLIP's frozen text encoder. Get one from `text_encoder`.

    It is not an `nn.Module`, so that all heads in a process share it and it stays out of their checkpoints and EMA.
    """

    def __init__(self, model: Any) -> None:
        model.eval().requires_grad_(False)
        text = getattr(model, "text", model)  # SigLIP keeps it apart
        self._vocabulary, self._layers = text.token_embedding, _Layers(text)
        self.width, self.embedding_width = self._layers.projection.shape
        self.logit_scale: Tensor = model.logit_scale.detach()
        self.mean_region_offset = _mean_region_offset(model.visual, self.embedding_width)
        self._moved = {(torch.device("cpu"), torch.float32): self._layers}
        self._embedded: dict[tuple[str, ...], Tensor] = {}

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def words(self, prompts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Each prompt's token embeddings [P, L, W], and the position [P] of its end token."""
        if self._layers.mask is None:
            tokens = _siglip_tokens(prompts, len(self._layers.positions))
            return self._vocabulary(tokens), torch.full_like(tokens[:, 0], tokens.shape[1] - 1)
        tokens = tokenise(prompts)
        return self._vocabulary(tokens), tokens.argmax(dim=1)

    def encode(self, words: Tensor, ends: Tensor, prefix: Tensor | None = None) -> Tensor:
        """The text embeddings [P, E] of what `words` gives. Gradients flow back to the token embeddings.

        With CLIP, a `prefix` [S, W] takes the place of every prompt's first S tokens, and is encoded once for many.
        """
        return self.layers_for(words)(words, ends, prefix)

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
    mask: Tensor | None

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.positions, self.transformer = model.positional_embedding, model.transformer
        self.norm, projection = model.ln_final, model.text_projection
        is_layer = isinstance(projection, nn.Linear)  # SigLIP's has a bias, and its attention has no mask
        self.projection = nn.Buffer(projection.weight.T if is_layer else projection.data)
        self.bias = nn.Buffer(projection.bias.data if is_layer else torch.zeros(()))
        self.register_buffer("mask", model.attn_mask)

    def forward(self, words: Tensor, ends: Tensor, prefix: Tensor | None = None) -> Tensor:
        length = words.shape[1]
        words, mask = words + self.positions[:length], None if self.mask is None else self.mask[:length, :length]
        if prefix is None:
            states = self.transformer(words, attn_mask=mask)
        elif mask is None:
            raise InputError("SigLIP's tokens see the later ones too, so no prefix can be shared. Put it into `words`.")
        else:
            shared = len(prefix)
            states, ends = self._after(prefix + self.positions[:shared], words[:, shared:]), ends - shared
        at_ends = states.gather(1, ends[:, None, None].expand(-1, 1, self.norm.weight.shape[0]))[:, 0]
        return self.norm(at_ends) @ self.projection + self.bias

    def _after(self, prefix: Tensor, tails: Tensor) -> Tensor:
        """The states of the tails [P, T, W]. Several follow the prefix in one sequence, and do not see each other."""
        (prompts, length, width), shared = tails.shape, len(prefix)
        rows = math.ceil(prompts / _TAILS_IN_A_ROW)
        tails = F.pad(tails, (0, 0, 0, 0, 0, -prompts % rows)).reshape(rows, -1, width)
        places = torch.arange(-shared, tails.shape[1], device=tails.device)
        owners = places.div(length, rounding_mode="floor")
        is_hidden = (places > places[:, None]) | ((places >= 0) & (owners != owners[:, None]))
        mask = tails.new_zeros(is_hidden.shape).masked_fill(is_hidden, -math.inf)
        states = self.transformer(torch.cat([prefix.expand(rows, -1, -1), tails], dim=1), attn_mask=mask)
        return states[:, shared:].reshape(-1, length, width)[:prompts]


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
