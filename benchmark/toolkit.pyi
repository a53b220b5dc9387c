# The public names. `as` marks each as exported, and lazy_loader imports it at its first use.
from .base.console import count as count
from .base.errors import describe as describe, refusing as refusing, some as some
from .base.files import user_path as user_path
from .base.hashing import digest as digest, generator_for as generator_for
from .base.labels import (
    MOST_DENSE_ENTRIES as MOST_DENSE_ENTRIES,
    Entries as Entries,
    as_sparse as as_sparse,
    count_by_class as count_by_class,
    dense_rows as dense_rows,
    from_entries as from_entries,
    never_labelled as never_labelled,
)
from .base.text import UNICODE as UNICODE, find_encoding as find_encoding
from .data.dataset import (
    BUILT_IN_DATASET as BUILT_IN_DATASET,
    NumberedPaths as NumberedPaths,
    compare_with_official as compare_with_official,
    drop_images_without_positive as drop_images_without_positive,
    find_folder as find_folder,
    with_frequency_groups as with_frequency_groups,
)
from .data.features import read_cole_folder as read_cole_folder
from .data.fetching import Remote as Remote
from .data.mask_files import Blocks as Blocks, read_blocks as read_blocks, read_descriptions as read_descriptions
from .method.sorting import sorted_values as sorted_values
from .models.backbone import NOT_FETCHED as NOT_FETCHED, UNTRAINED as UNTRAINED, Backbone as Backbone, clip as clip
from .models.clip_text import (
    TextEncoder as TextEncoder,
    text_embeddings as text_embeddings,
    text_encoder as text_encoder,
    tokenise as tokenise,
)
from .models.teacher import describe_teacher as describe_teacher, image_encoder as image_encoder
from .table.tags import split_tags as split_tags

__all__: list[str]
