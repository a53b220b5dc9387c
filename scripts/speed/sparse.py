"""Peak memory of reading Open Images' labels, training for an epoch and scoring, against a dense label matrix.

The photos are replaced by 8 px noise in memory, which counts against the peak, so that it runs on a CPU in minutes.
"""

import dataclasses
import resource
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import plbench
from plbench.data.dataset import DATASETS
from plbench.results.reading import read_results

from .common import data_parser, report


@plbench.register_dataset("openimages-labels", family="openimages")
def _labels_with_noise(root: Path) -> plbench.Dataset:
    dataset, rng = DATASETS.get("openimages").read(root, {}), np.random.default_rng(0)
    train, test = (
        plbench.Split(rng.integers(256, size=(len(split), 8, 8, 3), dtype=np.uint8), split.labels)
        for split in (dataset.train, dataset.test)
    )
    return dataclasses.replace(dataset, train=train, test=test)


def main() -> None:
    parser = data_parser(__doc__)
    parser.add_argument("--method", default="an")
    options = parser.parse_args()
    arguments = {"datasets": "openimages-labels", "data_root": options.data_root, "recipe": "demo", "devices": "cpu"}
    with TemporaryDirectory() as out:
        overrides = {"image_size": 8, "epochs": 1, "batch_size": 256}
        results = plbench.run_grid(options.method, "given", overrides=overrides, out=out, **arguments)
        size = read_results([out])[0].dataset
    print(results.filter(regex="status|mAP").to_string(index=False))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    dense = size.train_images * size.classes
    title = f"{size.train_images:,} × {size.classes:,}"
    report(title, ("dense labels alone", dense / 1e9), ("plbench's whole peak", peak / 1e9), "GB")


if __name__ == "__main__":
    main()
