"""Fetch a standard dataset from its publisher, or say where to get it."""

import argparse
import shlex

from .arguments import flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flag(parser, "dataset DATASET", "a name such as voc2007; `plbench list datasets` shows them all")
    flag(parser, "--data-root DIR", "the folder to download into (default: the current one)", default=".")


def run(options: argparse.Namespace) -> int:
    from plbench.base.console import say, show
    from plbench.base.errors import unknown_name
    from plbench.base.files import user_path
    from plbench.base.names import normalise
    from plbench.data.dataset import BUILT_IN_DATASET
    from plbench.data.fetching import fetch
    from plbench.datasets.sources import PUBLICATIONS

    name, root = normalise(options.dataset), user_path(options.data_root).absolute()
    if name == BUILT_IN_DATASET:
        show(f"{name} is built in, and needs no download.")
        return 0
    if name not in PUBLICATIONS:
        raise unknown_name("dataset", name, PUBLICATIONS)
    publication = PUBLICATIONS[name]
    # --data-root may be the dataset's own folder.
    folder = root if root.name == publication.folder else root / publication.folder
    say(publication.terms)
    for remote in publication.files:
        fetch(remote, folder)
    show(publication.by_hand.format(folder=folder) or f"{name} is in {folder}.")
    show(f"To check it: plbench inspect {name} --data-root {shlex.quote(str(root))}")
    return 0
