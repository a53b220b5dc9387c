"""A benchmark suite for multi-label image classification with missing labels.

The names in `__all__`, and in that of `plbench.toolkit`, are the public interface; everything else is private.
"""

from typing import TYPE_CHECKING

from . import aliases
from .base import lazy

if TYPE_CHECKING:
    from .base.errors import Decline, InputError
    from .base.labels import Labels
    from .base.options import Count, NonNegative, Positive, PositiveCount, Probability
    from .data.dataset import Dataset, Split, register_dataset
    from .data.settings import register_setting
    from .deploy.model import load_model
    from .grid import run_grid
    from .leaderboards.verdicts import compare
    from .method.about import About
    from .method.augmentation import Augmented, View, register_augmentation
    from .method.interface import Outputs, Report, Scan
    from .method.registration import register_group, register_method
    from .planning.own_recipes import register_recipe
    from .results.frame import load_results
    from .results.own_metrics import register_metric

aliases.install()

__version__ = "0.1.0"
__all__ = [
    "About",
    "Augmented",
    "Count",
    "Dataset",
    "Decline",
    "InputError",
    "Labels",
    "NonNegative",
    "Outputs",
    "Positive",
    "PositiveCount",
    "Probability",
    "Report",
    "Scan",
    "Split",
    "View",
    "compare",
    "load_model",
    "load_results",
    "register_augmentation",
    "register_dataset",
    "register_group",
    "register_method",
    "register_metric",
    "register_recipe",
    "register_setting",
    "run_grid",
]
__getattr__ = lazy.getter(
    __name__,
    {
        "base.errors": "Decline InputError",
        "base.labels": "Labels",
        "base.options": "Count NonNegative Positive PositiveCount Probability",
        "data.dataset": "Dataset Split register_dataset",
        "data.settings": "register_setting",
        "deploy.model": "load_model",
        "grid": "run_grid",
        "leaderboards.verdicts": "compare",
        "method.about": "About",
        "method.augmentation": "Augmented View register_augmentation",
        "method.interface": "Outputs Report Scan",
        "method.registration": "register_group register_method",
        "planning.own_recipes": "register_recipe",
        "results.frame": "load_results",
        "results.own_metrics": "register_metric",
    },
)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
