"""mAP on scores of the size of COCO's test set, against scikit-learn."""

import numpy as np

from plbench.results.metrics import mean_average_precision

from .common import in_turns, report


def coco_sized_scores() -> tuple[np.ndarray, np.ndarray]:
    """40,137 × 80, with about COCO's 2.9 positives an image and its one very common class."""
    rng = np.random.default_rng(0)
    frequencies = np.r_[0.54, np.geomspace(0.11, 0.003, 79)]
    labels = np.where(rng.random((40_137, 80)) < frequencies, 1, -1).astype(np.int8)
    return (rng.normal(size=labels.shape) + labels).astype(np.float32), labels


def main() -> None:
    from sklearn.metrics import average_precision_score

    scores, labels = coco_sized_scores()
    truth = labels == 1
    works = [lambda: average_precision_score(truth, scores), lambda: mean_average_precision(scores, labels) / 100]
    theirs, ours = in_turns(works, 7)
    report("mAP", ("scikit-learn", theirs), ("plbench", ours))
    print(f"The two values differ by {abs(works[0]() - works[1]()):.1e}")


if __name__ == "__main__":
    main()
