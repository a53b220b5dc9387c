"""Check that a pack may be published: its data, masks, recipe, seeds, tuning budget and metrics."""

import argparse
import filecmp
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .arguments import flag

STUDIES, SUBMISSIONS = "results", "submissions"
"""In `leaderboards/`. A folder in each is a leaderboard, and two of one name are the same one."""
_NEVER_CHECKED = (
    "That the scores came from the training that the records describe, with no hidden label, test label or unrecorded "
    "tuning. Only running it again can show that, or check its validation scores"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flag(parser, "pack PACK", "a pack, or a folder such as leaderboards, for all the packs below it")
    joined = "the leaderboard that it is to join, such as leaderboards/results/coco-clip"
    flag(parser, "--leaderboard DIR", f"{joined} (default: the one that it lies in, if any)")
    flag(parser, "--data-root DIR", "the folder that holds the datasets, to hash them and draw the masks again")


def run(options: argparse.Namespace) -> int:
    from plbench.base.console import show
    from plbench.base.errors import InputError
    from plbench.base.files import user_path
    from plbench.results.findings import KINDS, is_accepted, sentences
    from plbench.results.packs import SUFFIX

    given, root = user_path(options.pack), user_path(options.data_root) if options.data_root else None
    packs = [given] if given.is_file() else sorted(given.glob(f"**/*{SUFFIX}"))
    if not packs:
        raise InputError(f"{given} is not a pack, and holds none. Write one with `plbench pack --scores`.")
    if options.leaderboard and not packs_of(user_path(options.leaderboard)):
        raise InputError(f"{options.leaderboard} holds no pack. Give a folder in leaderboards/{STUDIES}.")
    refused = 0
    for pack in packs:
        is_placed = given.is_dir() or pack.resolve().parent.parent.name == SUBMISSIONS
        leaderboard = options.leaderboard or (pack.parent if is_placed else None)
        board = packs_of(user_path(leaderboard)) if leaderboard else []
        findings = verify(pack, board, root)
        refused += not is_accepted(findings)
        lines = [f"  {kind}: {sentence}" for kind in KINDS for sentence in sentences(findings, kind)]
        # A pack's text must not steer the terminal.
        lines = ["".join(sign if sign.isprintable() else "?" for sign in line) for line in lines]
        show("\n".join([f"{pack}: {'accepted' if is_accepted(findings) else 'REFUSED'}", *lines]))
    return int(bool(refused))


def packs_of(leaderboard: Path) -> list[Path]:
    """Our own first, and then those that were submitted to it."""
    from plbench.results.reading import packs_in

    folder = leaderboard.resolve()
    if folder.parent.name not in (STUDIES, SUBMISSIONS):
        return packs_in(folder)
    return [pack for kind in (STUDIES, SUBMISSIONS) for pack in packs_in(folder.parents[1] / kind / folder.name)]


def verify(pack: Path, board: Sequence[Path] = (), root: Path | None = None) -> list[Any]:
    """The findings. `board` has the packs of the leaderboard that it is to join, and may include this one."""
    from plbench.base.errors import refusing
    from plbench.leaderboards.admission import check_rows, check_scores_held
    from plbench.leaderboards.hashes import check_hashes
    from plbench.results.findings import REFUSED, UNCHECKED, Finding
    from plbench.results.reading import packed_runs, read_results, unpack
    from plbench.review.verifying import check_data, check_records

    # A study of ours does not depend on what was submitted to it.
    is_ours = pack.resolve().parent.parent.name == STUDIES
    others = [path for path in board if not (is_ours and path.parent.parent.name == SUBMISSIONS)]
    others = [path for path in others if not filecmp.cmp(path, pack, shallow=False)]
    records, runs, published = unpack(pack), packed_runs([pack]), read_results(others)
    if not (rows := [record for record in records if not (record.variant or record.was_first_stage)]):
        return [Finding(REFUSED, "It holds no result")]
    with refusing(f"{pack} holds records that do not fit together", "Pack its results again."):
        findings = [*check_records(pack, records), *(on_data := list(check_data(records, root)))]
        findings += check_hashes(records, recomputed={finding.cell.id for finding in on_data if finding.cell})
        findings += check_scores_held([record for record in records if not record.was_first_stage], runs)
        findings += check_rows(rows, runs, published, packed_runs(others))
    if plugins := sorted({record.method.name for record in records if record.method.source}):
        findings.append(Finding(UNCHECKED, f"The code of {', '.join(plugins)}, which a pack does not hold"))
    return [*findings, Finding(UNCHECKED, _NEVER_CHECKED)]
