"""A cell's checkpoint: tensors and plain values only, so that it loads with `weights_only=True`."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ..base.console import warn
from ..base.errors import check_version
from ..base.files import unless_damaged, write_whole

FORMAT, VERSION = "plbench-checkpoint", 2


def save_checkpoint(path: Path, state: dict[str, Any]) -> None:
    """A checkpoint that cannot be written is no reason to stop training: the last one stays."""
    content = io.BytesIO()  # torch would turn a full disk into an error that does not say so
    # Copied, since saving a view would save the whole stack behind it.
    state = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), state)
    torch.save({"format": FORMAT, "version": VERSION, **state}, content)
    try:
        write_whole(path, content.getbuffer())
    except OSError as error:
        warn(f"The checkpoint {path} could not be written ({error.strerror}). Training goes on without it.")


def load_checkpoint(path: Path) -> dict[str, Any] | None:
    """None if there is none, or none that can be trusted."""
    with unless_damaged(path, "Its cell starts again."):
        with zipfile.ZipFile(path) as archive:
            if member := archive.testzip():
                raise ValueError(f"{member} fails its checksum")
        state = torch.load(path, map_location="cpu", weights_only=True)
        if state["format"] != FORMAT:
            raise ValueError("it is not a plbench checkpoint")
        check_version(path, state["version"], VERSION)
        return state
    return None
