"""From a column of entries to their differences and verdicts, and the words that explain them."""

import statistics
from collections.abc import Iterable, Sequence

import numpy as np

from ..tables.model import Entry
from .bootstrap import RESAMPLES
from .intervals import CONFIDENCE, EQUIVALENT, MOST_SEEDS, Difference, Sample

INTERVALS = {"seeds": "seeds", "images": "test images", "both": "seeds and test images"}
"""What each is over."""
_COVERED = {
    "seeds": "other seeds (masks, initial weights and batches) on these test images",
    "images": f"other test images for these trained models (a paired bootstrap, {RESAMPLES} samples)",
    "both": f"other seeds and other test images (a paired bootstrap, {RESAMPLES} samples)",
}


def sample_of(entries: Sequence[Entry], interval: str) -> Sample | None:
    """The entries have the same seeds. None if they allow no such interval."""
    seeds = sorted(entries[0].values)
    if interval != "images" and len(seeds) < 2:
        return None
    by_seed = np.array([[entry.values[seed] for seed in seeds] for entry in entries])
    if interval == "seeds":
        return Sample(by_seed)
    resampled = [entry.resample() for entry in entries if entry.resample]
    return Sample(by_seed, interval == "both", np.array(resampled)) if len(resampled) == len(entries) else None


def describe_coverage(interval: str) -> str:
    return (
        f"The {CONFIDENCE:.0%} intervals cover {_COVERED[interval]}. They do not cover the luck of tuning, other "
        "training images or another recipe."
    )


def describe_seeds_needed(differences: Iterable[Difference | None]) -> list[str]:
    """A sentence, if some are undecided and more seeds would help."""
    undecided = (own for own in differences if own and own.verdict == "undecided" and own.margin > EQUIVALENT)
    if not (needed := [seeds for own in undecided if (seeds := own.seeds_needed)]):
        return []
    seeds = statistics.median_high(needed)
    about = f"About {seeds:,}" if seeds < MOST_SEEDS else f"Over {MOST_SEEDS:,}"
    return [f"{about} seeds would narrow a typical undecided interval to ±{EQUIVALENT}."]
