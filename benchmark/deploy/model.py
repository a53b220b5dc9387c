"""`plbench.load_model`: an exported model, ready to tag images."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
import torch
from torch import Tensor

from ..base.arguments import read_count
from ..base.console import count, progress_bar, say, warn
from ..base.errors import InputError, unknown_name
from ..base.files import PathName, user_path
from ..data.decoding import why_unreadable
from ..launch.devices import read_devices
from ..plugins.registry import load_plugins
from ..training.hardware import is_out_of_memory, true_float32, usable_cores
from ..training.pixels import load_pixels
from .folder import Manifest, Precision, Preprocessing, read_manifest
from .inputs import Picture, Source, find_images, find_vectors, shown
from .outputs import Prediction, column_names, write_predictions
from .scorer import Scorer, open_scorer, usable_precision
from .thresholds import read_share

if TYPE_CHECKING:
    import pandas as pd

BATCH_SIZE = 32


def load_model(
    folder: PathName,
    *,
    device: str | int | torch.device | None = None,
    precision: str = "auto",
    plugins: PathName | Iterable[PathName] | None = None,
) -> "Model":
    """Load the `Model` that `plbench export` wrote to `folder`. It needs no network, and runs no code from the folder.

    Args:
        device: "cpu" or a GPU's number. The default is the first GPU, if there is one.
        precision: "float32", "bfloat16" or "float16". "auto" is the precision that the model was evaluated in if the
            device supports it, and otherwise float32.
        plugins: the files or modules of your own method, if that has a head or a pooling rule.
    """
    folder, precision = user_path(folder), precision.lower()
    if precision not in ("auto", *get_args(Precision)):
        raise unknown_name("precision", precision, ("auto", *get_args(Precision)))
    place, manifest = one_device(device), read_manifest(folder)
    load_plugins(plugins)
    scorer, evaluated = open_scorer(folder, manifest), manifest.architecture.precision
    scorer.precision = usable_precision(evaluated, place) if precision == "auto" else getattr(torch, precision)
    return Model(manifest, scorer.to(place), place)


def one_device(name: str | int | torch.device | None) -> torch.device:
    """The first of those named."""
    return read_devices(None if name is None else "0" if str(name) == "cuda" else str(name), 1).first


class Model:
    """An exported model, as `load_model` returns it.

    Its methods take images as a file, a folder, a PIL image, uint8 pixels [H, W, 3], or a list of any of these. A model
    that was trained on feature vectors takes those instead: an array [N, D] or [D], or .npy and .npz files.
    """

    def __init__(self, manifest: Manifest, scorer: Scorer, device: torch.device) -> None:
        self._manifest, self._scorer, self._device = manifest, scorer, device

    def __repr__(self) -> str:
        return f"<plbench model: {self._manifest.architecture.backbone}, {len(self.classes):,} classes>"

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the scores."""
        return list(self._manifest.classes)

    @property
    def thresholds(self) -> dict[str, float]:
        """Each class's threshold. An image gets a tag if its score is at least that."""
        return {name: self._manifest.thresholds[name] for name in self.classes}

    def predict(
        self, images: Picture | Iterable[Picture], *, threshold: float | None = None, batch_size: int = BATCH_SIZE
    ) -> "pd.DataFrame":
        """A row for each image: its path (or its place in the list), a score from 0 to 1 for each class, and its tags.

        `threshold` replaces the thresholds of all classes. An unreadable image is reported and has no row; the frame's
        `attrs["unreadable"]` gives the reason for each.
        """
        import pandas as pd

        unreadable: dict[str, str] = {}
        rows = list(self._predictions(self._find(images), threshold, batch_size, unreadable))
        image, tags = column_names(self.classes)
        frame = pd.DataFrame(np.array([row.scores for row in rows]), columns=self.classes)
        frame.insert(0, image, pd.Series([row.image for row in rows], dtype=object), allow_duplicates=True)
        frame.insert(frame.shape[1], tags, pd.Series([row.tags for row in rows], dtype=object))
        frame.attrs["unreadable"] = unreadable
        return frame

    def predict_to(
        self,
        out: PathName | None,
        images: Picture | Iterable[Picture],
        *,
        format: str | None = None,
        threshold: float | None = None,
        batch_size: int = BATCH_SIZE,
    ) -> dict[str, str]:
        """Write the rows of `predict` to the file `out`, or to standard output if it is None, one batch at a time.

        `format` is "csv" or "jsonl", and by default follows the extension of `out`. Returns the reason for each image
        that could not be read.
        """
        sources, unreadable = self._find(images), dict[str, str]()
        predictions = self._predictions(sources, threshold, batch_size, unreadable)
        write_predictions(None if out is None else user_path(out), format, self.classes, predictions)
        left_out = f"; {len(unreadable):,} could not be read" if unreadable else ""
        say(f"Tagged {count(len(sources) - len(unreadable), 'image')}{left_out}." + (f" Wrote {out}." if out else ""))
        return unreadable

    def _find(self, images: Picture | Iterable[Picture]) -> Mapping[Any, Source]:
        if self._manifest.preprocessing is None:
            return find_vectors(images, self._manifest.architecture.map_shape[0])
        return find_images(images, self._manifest.preprocessing.whites)

    def _predictions(
        self, sources: Mapping[Any, Source], threshold: float | None, batch_size: int, unreadable: dict[str, str]
    ) -> Iterator[Prediction]:
        fixed, classes, steps = read_share("--threshold", threshold), self.classes, self._manifest.preprocessing
        thresholds = np.array(list(self.thresholds.values())) if fixed is None else fixed
        size, names = read_count(batch_size, "--batch-size"), list(sources)
        read = functools.partial(read_pixels, steps=steps) if steps else torch.tensor
        with ThreadPoolExecutor(min(usable_cores(), 8)) as pool, progress_bar("Tagging", len(names)) as bar:
            for start in range(0, len(names), size):
                batch, good = names[start : start + size], {}
                for name, pixels in zip(batch, pool.map(read, [sources[name] for name in batch]), strict=True):
                    if isinstance(pixels, str):
                        unreadable[name] = pixels
                        warn(f"{shown(name)} is left out: {pixels}.")
                    else:
                        good[name] = pixels
                for name, scores in zip(good, self._scores(list(good.values())) if good else (), strict=True):
                    tagged = sorted(np.flatnonzero(scores >= thresholds), key=lambda column: -scores[column])
                    yield Prediction(name, scores, [classes[column] for column in tagged])
                bar.update(len(batch))
        if len(unreadable) == len(names):
            raise InputError("No image could be read. Give files that Pillow opens, such as JPEG and PNG.")

    def _scores(self, pixels: list[Tensor]) -> np.ndarray:
        try:
            with torch.no_grad(), true_float32(self._device):
                logits = self._scorer(torch.stack(pixels).to(self._device)).float().cpu().numpy()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise InputError(f"A batch of {len(pixels)} images does not fit in memory. Lower --batch-size.") from error
        if not np.isfinite(logits).all():
            raise InputError("The model's scores are not finite. Try --precision float32, or export it again.")
        return probabilities(logits)


def read_pixels(source: Source, steps: Preprocessing) -> Tensor | str:
    """uint8 [3, size, size], read as in training; or why that failed."""
    if isinstance(source, np.ndarray):
        return load_pixels(source[None], 0, steps.size)
    try:
        if not Path(source).is_file():  # reading a pipe or a device might never end
            return "it is not a file, or a link to none"
        return load_pixels([source], 0, steps.size, steps.whites)
    except Exception as error:  # Pillow's decoders raise many kinds
        return why_unreadable(error)


def probabilities(logits: np.ndarray) -> np.ndarray:
    """In float64, where confident scores do not tie at 1."""
    return torch.tensor(logits, dtype=torch.float64).sigmoid().numpy()
