"""Store another program's test scores as a row that is ranked with the methods trained here."""

import argparse
import math

from .arguments import flag
from .masks import add_draws, read_draws

_UNSTATED = "not stated"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    meaning = "a table with an image column and a column of scores for each class; {seed} in its name is each seed"
    flag(parser, "scores SCORES", meaning)
    flag(parser, "--method NAME", "the row's name", required=True)
    flag(parser, "--backbone TEXT", "the program's backbone, for captions", default=_UNSTATED)
    flag(parser, "--tuning TEXT", "how it chose its hyperparameters and its epoch, for captions", default=_UNSTATED)
    hashes = "the hash of each seed's mask, in rising order of seeds (default: the file's column mask_hash, if any)"
    flag(parser, "--mask-hash HASHES", hashes)
    usual = "default: 0.5, or 50 for per cent, or 0 for logits"
    flag(parser, "--threshold THRESHOLD", f"the score at which a class is predicted ({usual})", type=float)
    flag(parser, "--deterministic", "accept equal scores for several seeds or masks, as from a zero-shot model")
    flag(parser, "--out DIR", "the results folder", default="runs")
    add_draws(parser)


def run(options: argparse.Namespace) -> int:
    from plbench.base.arguments import as_list, read_seeds
    from plbench.base.console import count, say, warn
    from plbench.base.errors import InputError, some
    from plbench.base.files import check_writable, user_path
    from plbench.base.names import normalise
    from plbench.results.reading import read_results
    from plbench.results.reproduce import command_line
    from plbench.results.titles import built_in_titles
    from plbench.review import importing

    title, out, seeds = " ".join(options.method.split()), user_path(options.out), read_seeds(options.seeds)
    name, hashes = normalise(title), as_list(options.mask_hash, "--mask-hash") if options.mask_hash else []
    if not name or set(name) & set(",()"):
        raise InputError(f"Bad --method '{options.method}'. Give a name with no comma or parenthesis.")
    if name in built_in_titles()["methods"]:
        raise InputError(f"{name} is one of plbench's methods. Give the row another name, such as {name}-original.")
    if hashes and len(hashes) != len(seeds):
        raise InputError(f"Bad --mask-hash '{options.mask_hash}'. Give one for each of {count(len(seeds), 'seed')}.")
    if options.threshold is not None and not math.isfinite(options.threshold):
        raise InputError(f"Bad --threshold '{options.threshold}'. Give a number on the scale of the scores.")
    check_writable(out, "Name another folder in --out.")
    backbone, tuning = (" ".join(text.split()) or _UNSTATED for text in (options.backbone, options.tuning))
    statement = importing.Statement(name, title, backbone, tuning, options.threshold)
    data, draws = read_draws(options)
    if len(draws) > len(seeds):
        raise InputError("Scores belong to one setting and proportion. Import each with a command of its own.")

    records, read = [], []
    for place, draw in enumerate(draws):
        path = user_path(options.scores.replace("{seed}", str(draw.seed)))
        logits, scale, stated = importing.read_logits(path, data, options.threshold)
        stated |= set(hashes[place : place + 1])
        importing.check_mask(path, stated, draw, draws)
        records.append(importing.new_record(data, draw, statement, logits, scale, is_mask_checked=bool(stated)))
        read.append((path, scale, logits))
    stored = read_results([out], quiet=True) if (out / "cells").is_dir() else []
    replaced = importing.check_row(records, stored, options.deterministic)

    for record, (path, scale, logits) in zip(records, read, strict=True):
        importing.store(out, data, record, logits)
        score = f"mAP {record.evaluations[0].test['mAP'] or 0:.2f}, where chance is {record.dataset.floor or 0:.2f}"
        say(f"Imported {path} as {record.title}: read as {scale}; {score}.")
    trained = [record for record in stored if not record.method.imported and record.dataset.name == data.name]
    if trained and all(record.dataset.hash != data.description.hash for record in trained):
        warn(f"The methods in {out} trained on another version of {data.name}, so this row gets a table of its own.")
    if replaced:
        warn(f"Tables now leave out the earlier import of seed {some(sorted(record.seed for record in replaced))}.")
    if not all(record.method.imported and record.method.imported.is_mask_checked for record in records):
        warn("Nothing shows which mask the program trained on, and captions will say so. Give --mask-hash.")
    if _UNSTATED in (backbone, tuning):
        warn("Captions will say that the backbone or the tuning is not stated. Give --backbone and --tuning.")
    say(f"To see its row: {command_line('leaderboard', [out], [])}")
    return 0
