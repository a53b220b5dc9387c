"""The CLIPs that open_clip knows, by name. A name fixes the architecture, the activation and the normalisation."""

import difflib
import functools
from typing import Any, NamedTuple

import open_clip

from ..base.errors import InputError
from .clip import SIGLIP_TOKENISER, TINY

_PLAIN_VISION = {"image_size", "layers", "width", "head_width", "mlp_ratio", "patch_size"}
_PLAIN_TEXT = {"context_length", "vocab_size", "width", "heads", "layers"}
_TINY_TOWERS = (
    {"image_size": 64, "layers": [1, 1, 1, 1], "width": 8},
    {"image_size": 32, "layers": 2, "width": 32, "head_width": 16, "patch_size": 8},
)


class Entry(NamedTuple):
    name: str
    config: dict[str, Any]
    """The arguments of open_clip.CLIP, or for SigLIP of open_clip.CustomTextCLIP."""
    repository: str | None
    mean: tuple[float, ...] = open_clip.OPENAI_DATASET_MEAN
    std: tuple[float, ...] = open_clip.OPENAI_DATASET_STD


def find_entry(name: str) -> Entry:
    """`name` is in lower case."""
    entries, repository = _entries(), name.removeprefix("hf-hub:")
    if name in entries:
        return entries[name]
    for entry in entries.values():
        if repository == (entry.repository or "").lower():
            return entry
    # No tag is assumed: OpenAI's weights would load into another tag's activation, and score worse with no error.
    near = [known for known in entries if known.startswith(f"{name}.")][:5] or difflib.get_close_matches(name, entries)
    raise InputError(
        f"Unknown CLIP '{name}'. "
        + (f"Did you mean {' or '.join(near)}? " if near else "")
        + "Valid choices: clip-ARCHITECTURE.TAG for the ResNets, plain ViTs and English SigLIP 1 models in "
        "open_clip.list_pretrained(), such as clip-rn50.openai and clip-vit-b-32.openai, or the repository that "
        "open_clip takes one from, such as timm/ViT-B-16-SigLIP."
    )


@functools.cache
def _entries() -> dict[str, Entry]:
    text = {"width": 32, "heads": 2, "layers": 2}
    entries = [
        Entry(name, {"embed_dim": 32, "quick_gelu": True, "vision_cfg": tower, "text_cfg": text}, None)
        for name, tower in zip(TINY, _TINY_TOWERS, strict=True)
    ]
    for architecture, tag in open_clip.list_pretrained():
        config, source = open_clip.get_model_config(architecture), open_clip.get_pretrained_cfg(architecture, tag)
        if config and (_is_plain(config) or _is_siglip(config)) and not architecture.endswith("-quickgelu"):
            config.pop("custom_text", None)
            # The activation belongs to the weights. open_clip only warns when an architecture has the other one.
            config["quick_gelu"] = source.get("quick_gelu", False)
            name = f"clip-{architecture}.{tag}".lower()
            entries.append(Entry(name, config, source["hf_hub"].rstrip("/") or None, source["mean"], source["std"]))
    return {entry.name: entry for entry in entries}


def _is_plain(config: dict[str, Any]) -> bool:
    """Whether it is built as OpenAI's are, which is what the towers here take apart."""
    return (
        config.keys() - {"quick_gelu"} == {"embed_dim", "vision_cfg", "text_cfg"}
        and config["vision_cfg"].keys() <= _PLAIN_VISION
        and config["text_cfg"].keys() <= _PLAIN_TEXT
    )


def _is_siglip(config: dict[str, Any]) -> bool:
    return config.get("text_cfg", {}).get("hf_tokenizer_name") == SIGLIP_TOKENISER
