"""The end of a comparison: which method to use, how sure that is, and what to run next. Test scores have no say."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from plbench.base.console import count
from plbench.base.errors import InputError
from plbench.base.markup import escape
from plbench.results.best_model import DEFAULT_RULE, Candidate, choose, ranked_candidates, shared_seeds
from plbench.results.reading import read_results
from plbench.results.reproduce import command_line, finetune_command
from plbench.results.schema import Result
from plbench.results.selection import RULES

from ..comparison import Comparison
from ..formats.markdown import render_markdown
from ..statistics.intervals import CONFIDENCE, Difference
from .model import Entry, Row, Table

_FEW_POSITIVES = 5
"""Validation positives a class, below which a ranking is mostly noise."""
_TUNED_ONCE = "How sure: unknown, since tuning judged the methods on one set of validation images."


def recommend(records: Sequence[Result], out: Path, devices: str | None = None) -> str:
    """Markdown, for the finished cells of one comparison in the folder `out`."""
    done = [record for record in records if record.status == "done"]
    if not (field := ranked_candidates(done)):
        cause = "the validation images hold no known positive. Label more images" if done else "no cell has finished"
        return f"No recommendation: {cause}."
    winner = field[0].best.record
    unit, merits = "fold" if winner.folds else "seed", _merits(field)
    # The winner was picked by these very scores, so the intervals must hold for every pair that could have been shown.
    entries = {
        str(at): Entry(_widened(by_fold, merits[0]) if winner.folds else by_fold) for at, by_fold in enumerate(merits)
    }
    differences = Comparison(entries).against("0", math.comb(len(field), 2))
    gaps = [differences.get(place) for place in list(entries)[1:]]
    names = [candidate.best.record.method.name for candidate in field]
    is_tuned_once = winner.tuning and not winner.folds and len(merits[0]) == 1
    sentences = [
        f"**Recommendation: {escape(names[0])}.**",
        _TUNED_ONCE if is_tuned_once else escape(_certainty(names, merits, gaps, unit)),
        *map(escape, _cautions(records, field[0])),
    ]
    parts = [render_markdown([_table(field, merits, gaps, unit)]), " ".join(sentences)]
    return "\n\n".join([*parts, *_next_steps(field, out, devices)])


def _merits(field: Sequence[Candidate]) -> list[dict[int, float]]:
    """By seed, or else by each fold that holds a known positive."""
    if field[0].best.record.folds:
        by_fold = (enumerate(candidate.by_fold(RULES[DEFAULT_RULE])) for candidate in field)
        return [{fold: merit for fold, merit in own if not math.isnan(merit)} for own in by_fold]
    seeds = shared_seeds(field)
    return [{seed: candidate.by_seed[seed].merit for seed in seeds} for candidate in field]


def _widened(own: dict[int, float], winner: dict[int, float]) -> dict[int, float]:
    """Folds share training images, so their differences vary too little. Nadeau and Bengio (2003) give the factor."""
    gap, factor = fmean(own.values()) - fmean(winner.values()), math.sqrt(1 + len(own) / max(len(own) - 1, 1))
    return {fold: winner[fold] + gap + factor * (own[fold] - winner[fold] - gap) for fold in own}


def _wins(merits: Sequence[dict[int, float]], place: int) -> int:
    return sum(merit == max(other[seed] for other in merits) for seed, merit in merits[place].items())


def _table(
    field: Sequence[Candidate], merits: Sequence[dict[int, float]], gaps: Sequence[Difference | None], unit: str
) -> Table:
    rows = []
    for place, (candidate, own, gap) in enumerate(zip(field, merits, [None, *gaps], strict=True)):
        entries = [Entry(own), Entry(difference=gap), Entry(text=f"{_wins(merits, place)} of {len(own)}")]
        if unit == "fold":
            tested = candidate.best.evaluation.test["mAP"]
            entries.append(Entry({} if tested is None else {candidate.best.record.seed: tested}))
        rows.append(Row(candidate.best.record.method.name, "raw", entries))
    columns = ["validation score", f"minus {field[0].best.record.method.name}", f"{unit}s won"]
    if unit == "fold":
        caption = [
            "The validation score is the mean of two mAPs on each fold: over known labels, and with blanks as absent.",
            f"It ranks methods, with {CONFIDENCE:.0%} intervals that hold together.",
            "Test mAP is after training on all training images, and has no say.",
        ]
        return Table("By cross-validation, which decides", [*columns, "test mAP"], rows, caption)
    caption = [
        "The score is the mean of two mAPs on the validation images: over the known labels, and with blanks as absent.",
        "With no known negative it is the second alone.",
        "It ranks methods, and is no estimate of accuracy.",
        "Each seed holds out other images, and takes its best trial, epoch and weights.",
        f"The {CONFIDENCE:.0%} intervals are paired by seed and hold together (Šidák over all pairs).",
        "They cover other splits and draws on these images, and not other images.",
    ]
    return Table("On validation, which decides", columns, rows, caption)


def _certainty(
    names: Sequence[str], merits: Sequence[dict[int, float]], gaps: Sequence[Difference | None], unit: str
) -> str:
    draws = len(merits[0])
    if len(names) == 1:
        return "No other method finished, so it was compared with nothing."
    if draws == 1:
        fix = "Add --seeds 0-4." if unit == "seed" else "Label more images."
        return f"How sure: unknown, since one {unit} gives no interval. {fix}"
    if any(gap and gap.mean > 0 for gap in gaps):
        wins = "A better mean counts only if it leads the baseline by over a standard error."
    else:
        wins = f"It has the best mean, and came first on {_wins(merits, 0)} of {draws} {unit}s."
    close = {name: gap for name, gap in zip(names[1:], gaps, strict=True) if gap and not gap.distinct}
    if not close:
        return f"How sure: clear. {wins} It leads every other method beyond the interval."
    beaten = [name for name in names[1:] if name not in close]
    lead = f"is clearly ahead of {', '.join(beaten)}, but " if beaten else ""
    regret = max(gap.high for gap in close.values())
    room = f"leave room for another to be up to {regret:.1f} points better" if regret < 100 else "say nothing"
    return (
        f"How sure: {'partly' if beaten else 'not at all'}. {wins} It {lead}cannot be told from {', '.join(close)}. "
        f"The intervals {room}; more {'--seeds' if unit == 'seed' else 'labels'} narrow them."
    )


def _cautions(records: Sequence[Result], winner: Candidate) -> list[str]:
    record, cautions = winner.best.record, []
    if unfinished := [other for other in records if other.status != "done"]:
        methods = ", ".join(sorted({other.method.name for other in unfinished}))
        cautions.append(f"{count(len(unfinished), 'cell')} of {methods} failed or declined, and had no say.")
    share = record.tuning.validation_share if record.tuning else record.recipe.values["validation"]
    held_out = record.mask.positives * (1 if record.folds else share or 0) / record.dataset.classes
    if held_out < _FEW_POSITIVES:
        cautions.append(
            f"The validation images hold about {held_out:.1f} known positives a class, so more labels will do more "
            "than any choice of method."
        )
    return cautions


def _next_steps(field: Sequence[Candidate], out: Path, devices: str | None) -> list[str]:
    record = field[0].best.record
    export: list[tuple[str, object]] = [("out", "model")]
    if not _is_chosen(record, out):
        export.insert(0, ("cell", record.id))
    steps = [
        "Next, export it:" if len(export) == 1 else f"Next, export it. {escape(str(out))} also holds other runs:",
        _fenced(command_line("export", [out], export)),
    ]
    trained = next((own.best.record for own in field if not own.best.record.is_solved), None)
    if trained is None or record.recipe.values["freeze"] != "all" or record.backbone.name == "features":
        return steps
    which = "it" if trained is record else f"{escape(trained.method.name)}, the best of the trained methods"
    return [
        f"With a GPU, you can first try fine-tuning {which}:",
        _fenced(finetune_command(trained, out, devices)),
        *steps,
    ]


def _is_chosen(record: Result, out: Path) -> bool:
    """Whether `plbench export` takes this cell unasked, or else what has been fine-tuned since."""
    try:
        chosen = choose(read_results([out])).record
    except InputError:
        return False
    is_peer = record.is_solved or chosen.method.name == record.method.name
    alike = is_peer and chosen.dataset.hash == record.dataset.hash
    return chosen.id == record.id or (alike and chosen.recipe.name != record.recipe.name)


def _fenced(command: str) -> str:
    fence = "```"
    while fence in command:
        fence += "`"
    return f"{fence}sh\n{command}\n{fence}"
