"""Finding and loading a backbone's weights. A backbone is never left random unless the user asks."""

import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from ..base.errors import InputError, describe, some
from ..base.hashing import digest
from . import clip, dinov2

TIMM_FILES = ("model.safetensors", "pytorch_model.bin")
OFFER = "Give a local file with --weights FILE, or ask for an untrained backbone with --weights none."


def cached_weights(repository: str, files: Sequence[str]) -> Path | None:
    """The first of `files` that is in the Hugging Face cache."""
    import huggingface_hub

    found = (huggingface_hub.try_to_load_from_cache(repository, file) for file in files)
    return next((Path(path) for path in found if isinstance(path, str)), None)


def fetch_weights(backbone: str, repository: str | None, files: Sequence[str], download: bool) -> Path | None:
    """The first of `files` that can be had. Without `download`, None if none is in the cache."""
    import huggingface_hub

    if not repository:
        raise InputError(f"No pretrained weights are published for {backbone}. {OFFER}")
    if (cached := cached_weights(repository, files)) or not download:
        return cached
    problems = []
    for file in files:
        try:
            return Path(huggingface_hub.hf_hub_download(repository, file))
        except Exception as error:  # its errors come from whichever HTTP client it uses
            problems.append(describe(error)[:160])
    raise InputError(f"The weights of {backbone} could not be downloaded from {repository} ({problems[0]}). {OFFER}")


def fetch_siglip_tokeniser() -> Path:
    try:
        return Path(str(fetch_weights("SigLIP", clip.SIGLIP_TOKENISER, ["tokenizer.json"], download=True)))
    except InputError as error:
        raise InputError(
            f"SigLIP's tokeniser could not be downloaded. Run `hf download {clip.SIGLIP_TOKENISER} tokenizer.json` "
            "where there is a network, and copy the Hugging Face cache here."
        ) from error


def load_weights(model: Any, path: Path, backbone: str, with_head: bool = False) -> str:
    """Fill every weight that the features depend on from `path`, or refuse. Returns a hash of the weights."""
    state = _read(path)
    try:
        if dinov2.is_transformers_layout(state):
            state = dinov2.to_timm_layout(state)
        expected = model.state_dict()
        resized = {key: value for key, value in state.items() if key in expected and value.shape != expected[key].shape}
        # timm's own adapter renames older layouts and resizes position embeddings.
        adapt = getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", None)
        outcome = model.load_state_dict(adapt(state, model) if adapt else state, strict=False)
    except (RuntimeError, KeyError, ValueError) as error:
        raise InputError(f"The weights in {path} do not fit {backbone}: {describe(error)}") from error
    classifiers = model.pretrained_cfg.get("classifier") or ()
    classifiers = [classifiers] if isinstance(classifiers, str) else classifiers
    head = tuple(f"{name}." for name in (*classifiers, "head", "fc_norm"))
    lacking, spare = ([key for key in keys if not key.endswith("num_batches_tracked")] for keys in outcome)
    for problem, keys in (("the file lacks", lacking), ("the backbone has no place for", spare)):
        if strays := [key for key in keys if not key.startswith(head)]:
            raise InputError(
                f"The weights in {path} do not fit {backbone}: {problem} {some(strays, 3)}. "
                "Name the architecture that they belong to with --backbone."
            )
    if with_head and lacking:
        raise InputError(
            f"The weights in {path} lack {some(lacking, 3)}, which the pooled features of {backbone} need. "
            f"Take the mean of its last map instead, with --backbone {backbone}:mean."
        )
    # CPUs round a resizing differently, so such weights are hashed as the file has them.
    hashed = sorted((model.state_dict() | resized).items())
    return digest(*(value.detach().float().numpy() for _, value in hashed if value.is_floating_point()))


def _is_torchscript(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith("/constants.pkl") for name in archive.namelist())
    except (OSError, zipfile.BadZipFile):
        return False


def _read(path: Path) -> dict[str, Tensor]:
    if _is_torchscript(path):  # as OpenAI's own CLIP files are
        raise InputError(
            f"{path} is a TorchScript program, which can run code and is never loaded. Give the same weights as a "
            "safetensors file, or leave the file out to have them downloaded."
        )
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        content = load_file(path) if is_safetensors else torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise InputError(
            f"{path} cannot be read as weights ({type(error).__name__}). It must be a whole safetensors file, or a "
            "PyTorch file that holds tensors only: other pickles can run code and are never loaded."
        ) from error
    for wrapper in ("state_dict", "model"):
        if isinstance(content, dict) and isinstance(content.get(wrapper), dict):
            content = content[wrapper]
    if not isinstance(content, dict):
        raise InputError(f"{path} holds a {type(content).__name__}. Save the backbone's state_dict() instead.")
    return {str(key).removeprefix("module."): value for key, value in content.items() if isinstance(value, Tensor)}
