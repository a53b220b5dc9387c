# The public names. `as` marks each as exported, and lazy_loader imports it at its first use.
from .base.annotation import Annotation as Annotation
from .base.errors import Decline as Decline, InputError as InputError
from .base.labels import Labels as Labels
from .base.options import (
    Count as Count,
    NonNegative as NonNegative,
    Positive as Positive,
    PositiveCount as PositiveCount,
    Probability as Probability,
)
from .data.dataset import (
    Dataset as Dataset,
    DatasetSize as DatasetSize,
    Split as Split,
    register_dataset as register_dataset,
)
from .data.settings import register_setting as register_setting
from .deploy.model import load_model as load_model
from .grid import run_grid as run_grid
from .leaderboards.verdicts import compare as compare
from .method.about import About as About
from .method.augmentation import Augmented as Augmented, View as View, register_augmentation as register_augmentation
from .method.interface import Outputs as Outputs, Report as Report, Scan as Scan
from .method.registration import register_group as register_group, register_method as register_method
from .planning.user_recipes import register_recipe as register_recipe
from .results.frame import load_results as load_results
from .results.user_metrics import register_metric as register_metric

__version__: str
__all__: list[str]
