"""For `--plan-for`: made-up labels of a dataset's declared size, so that its cells can be planned without it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..base.labels import Entries, from_entries
from ..data.dataset import Dataset, DatasetReader, NumberedPaths, Split
from ..data.images import CheckedImages
from .inputs import Data


def stand_in(reader: DatasetReader, options: Mapping[str, Any]) -> Data:
    """It has no image, and cannot train."""
    size = reader.size
    assert size is not None
    classes = [f"class {number}" for number in range(size.classes)] if isinstance(size.classes, int) else size.classes

    def split(images: int, known_each: int | None) -> Split:
        """Each image has one positive, and the classes take turns."""
        known = known_each or len(classes)
        rows, places = np.divmod(np.arange(images * known, dtype=np.int32), known)
        entries = Entries(rows, (rows + places) % len(classes), np.where(places, np.int8(-1), np.int8(1)))
        labels = from_entries(entries, (images, len(classes)), sparse=bool(known_each))
        if size.features:
            return Split(np.zeros((images, size.features), np.float32), labels)
        return Split(NumberedPaths("nowhere", np.arange(images)), labels)

    train, test = map(split, (size.train_images, size.test_images), size.labels_per_image or (None, None))
    blocks = {name: [name] for name in classes} if size.has_blocks else None
    images = (CheckedImages(part.images, f"stand-in {reader.name} {at}") for at, part in enumerate((train, test)))
    note = f"it cannot be read here, so the plan assumes {'about ' if size.is_rough else ''}these sizes"
    dataset = Dataset(classes, train, test, blocks, [note])
    return Data(
        reader.name, reader.family, options, dataset, next(images), next(images), reader.title, is_stand_in=True
    )
