"""The less common public names: helpers that the built-in methods and datasets use, and that a plugin may use too."""

from typing import TYPE_CHECKING

from .base import lazy

if TYPE_CHECKING:
    from .base.console import count
    from .base.errors import describe, some
    from .base.files import user_path
    from .base.hashing import generator_for
    from .base.labels import MOST_DENSE_ENTRIES, Entries, as_sparse, count_by_class, dense_rows, from_entries
    from .base.text import UNICODE, find_encoding
    from .data.blocks import Blocks, read_blocks
    from .data.dataset import (
        BUILT_IN_DATASET,
        compare_with_official,
        drop_images_without_positive,
        find_folder,
        with_frequency_groups,
    )
    from .data.features import read_cole_folder
    from .data.fetching import Remote
    from .data.paths import NumberedPaths
    from .models import clip
    from .models.backbone import UNTRAINED, Backbone
    from .models.clip_text import TextEncoder, text_encoder, tokenise
    from .models.teacher import describe_teacher
    from .table.tags import split_tags

__all__ = [
    "BUILT_IN_DATASET",
    "MOST_DENSE_ENTRIES",
    "UNICODE",
    "UNTRAINED",
    "Backbone",
    "Blocks",
    "Entries",
    "NumberedPaths",
    "Remote",
    "TextEncoder",
    "as_sparse",
    "clip",
    "compare_with_official",
    "count",
    "count_by_class",
    "dense_rows",
    "describe",
    "describe_teacher",
    "drop_images_without_positive",
    "find_encoding",
    "find_folder",
    "from_entries",
    "generator_for",
    "read_blocks",
    "read_cole_folder",
    "some",
    "split_tags",
    "text_encoder",
    "tokenise",
    "user_path",
    "with_frequency_groups",
]
__getattr__ = lazy.getter(
    __name__,
    {
        "base.console": "count",
        "base.errors": "describe some",
        "base.files": "user_path",
        "base.hashing": "generator_for",
        "base.labels": "Entries MOST_DENSE_ENTRIES as_sparse count_by_class dense_rows from_entries",
        "base.text": "UNICODE find_encoding",
        "data.blocks": "Blocks read_blocks",
        "data.dataset": "BUILT_IN_DATASET compare_with_official drop_images_without_positive find_folder "
        "with_frequency_groups",
        "data.features": "read_cole_folder",
        "data.fetching": "Remote",
        "data.paths": "NumberedPaths",
        "models": "clip",
        "models.backbone": "Backbone UNTRAINED",
        "models.clip_text": "TextEncoder text_encoder tokenise",
        "models.teacher": "describe_teacher",
        "table.tags": "split_tags",
    },
)
