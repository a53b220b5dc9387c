"""The end of a comparison: which method to use, how sure that is, and what to run next. Test scores have no say."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from plbench.base.console import count
from plbench.base.errors import InputError
from plbench.base.markup import escape
from plbench.results.best_model import DEFAULT_RULE, PASSED_OVER, Candidate, choose, ranked_candidates, shared_seeds
from plbench.results.reading import read_results
from plbench.results.readings import Reading
from plbench.results.reproduce import command_line, finetune_command
from plbench.results.schema import Result
from plbench.results.selection import RULES, Rule

from ..comparison import Comparison
from ..entries import Entry, minus
from ..formats.markdown import render_markdown
from ..statistics.intervals import CONFIDENCE
from .model import Row, Table

_FEW_POSITIVES = 5
"""Validation positives a class, below which a ranking is mostly noise."""
_CAPTION = (
    "The score is the mean of two mAPs on validation images: over the known labels, and with blanks as absent. "
    "With no known negative it is the second alone. It ranks methods, and is no estimate of accuracy. "
    f"The {CONFIDENCE:.0%} intervals hold together, and span both mAPs. Test scores have no say."
)


def recommend(records: Sequence[Result], out: Path, devices: str | None = None) -> str:
    """Markdown, for the finished cells of one comparison in the folder `out`."""
    done = [record for record in records if record.status == "done"]
    if not (field := ranked_candidates(done)):
        cause = "the validation images hold no known positive. Label more images" if done else "no cell has finished"
        return f"No recommendation: {cause}."
    winner, merits = field[0].best.record, _merits(field, RULES[DEFAULT_RULE])
    unit, names = "fold" if winner.folds else "seed", [candidate.best.record.method.name for candidate in field]
    labels = [f"{name} ({place + 1})" if names.count(name) > 1 else name for place, name in enumerate(names)]
    entries = _entries(field)
    comparison = Comparison(dict(zip(labels, entries, strict=True)), winner=labels[0])
    wins = [_wins(row, [other for other in merits if other is not row]) for row in merits]
    rows: list[Row] = []
    for label, candidate, by_draw, won in zip(labels, field, merits, wins, strict=True):
        gap, tested = comparison.differences.get(label), candidate.best.evaluation.test["mAP"]
        behind = minus(comparison.entries[label], entries[0], gap) if gap and rows else Entry()
        test = [Entry({} if tested is None else {0: tested})] if winner.folds else []
        rows.append(Row(label, "raw", [Entry(by_draw), behind, Entry(text=f"{won} of {len(by_draw)}"), *test]))
    tested_as = "test mAP" + (" on known labels" if winner.dataset.test_labels.unknown else "")
    columns = ["validation score", f"minus {labels[0]}", f"{unit}s won", *([tested_as] if winner.folds else [])]
    title = f"{'By cross-validation' if winner.folds else 'On validation'}, which decides"
    table = render_markdown([Table(title, columns, rows, [_CAPTION])])
    sentences = " ".join([_certainty(comparison, wins[0], unit), *_cautions(records, winner)])
    verdict = f"**Recommendation: {escape(labels[0])}.** {escape(sentences)}"
    return "\n\n".join([table, verdict, *_next_steps(field, out, devices)])


def _merits(field: Sequence[Candidate], rule: Rule) -> list[dict[int, float]]:
    """By seed, or else by each fold that the rule can judge."""
    if field[0].best.record.folds:
        rows = [dict(enumerate(candidate.by_fold(rule))) for candidate in field]
    else:
        seeds = shared_seeds(field)
        rows = [{seed: rule.merit(candidate.by_seed[seed].evaluation) for seed in seeds} for candidate in field]
    return [{draw: merit for draw, merit in row.items() if not math.isnan(merit)} for row in rows]


def _entries(field: Sequence[Candidate]) -> list[Entry]:
    """The validation scores. Each half of one is a reading of the blanks, under which a verdict must hold too."""
    rule, held_out = RULES[DEFAULT_RULE], _held_out(field[0].best.record)
    whole, read = _merits(field, rule), {}
    for criterion in (rule.criterion, *rule.criterion.split("+")):
        merits = _merits(field, replace(rule, criterion=criterion))
        if any(merits):  # a draw that lacks one half is judged by the other
            merits = [both | half for both, half in zip(whole, merits, strict=True)]
            read[Reading(criterion)] = [Entry(_widened(by_draw, merits[0], held_out)) for by_draw in merits]
    by_candidate = [dict(zip(read, entries, strict=True)) for entries in zip(*read.values(), strict=True)]
    return [replace(readings[Reading(rule.criterion)], readings=readings.copy) for readings in by_candidate]


def _wins(merits: dict[int, float], rivals: Sequence[dict[int, float]]) -> int:
    """A tie is a win for nobody."""
    return sum(all(merit > rival[draw] for rival in rivals) for draw, merit in merits.items())


def _held_out(record: Result) -> float:
    """The share of the training images that one fold, search or seed is judged on."""
    share = record.tuning and (1 / len(record.folds) if record.folds else record.tuning.validation_share)
    return share or record.recipe.values["validation"]


def _widened(rival: dict[int, float], winner: dict[int, float], held_out: float) -> dict[int, float]:
    """Splits of one dataset share images, so differences vary too little. Nadeau and Bengio (2003) give the factor."""
    gap, factor = fmean(rival.values()) - fmean(winner.values()), math.sqrt(1 + len(rival) * held_out / (1 - held_out))
    return {draw: winner[draw] + gap + factor * (rival[draw] - winner[draw] - gap) for draw in rival}


def _certainty(comparison: Comparison, wins: int, unit: str) -> str:
    more = "labels" if unit == "fold" else "--seeds (and --searches, if you tune)"
    if not comparison.rivals:
        return "No other method finished, so it was compared with nothing."
    if not comparison.differences:
        return f"How sure: unknown, since one {unit} gives no interval. It takes more {more}."
    lead = f"It has the best mean, and came first on {wins} of {len(comparison.seeds)} {unit}s."
    if comparison.against != comparison.ranked[0]:
        lead = PASSED_OVER
    beaten = comparison.by_verdict().get("worse", [])
    if not (close := [label for label in comparison.rivals if label not in beaten]):
        return f"How sure: clear. {lead} It leads every other method beyond the interval."
    ahead = f"is clearly ahead of {', '.join(beaten)}, but " if beaten else ""
    regret = max(comparison.differences[label].high for label in close)
    room = f"leave room for another to be up to {regret:.1f} points better" if regret < 100 else "say nothing"
    return (
        f"How sure: {'partly' if beaten else 'not at all'}. {lead} It {ahead}cannot be told from {', '.join(close)}. "
        f"The intervals {room}; more {more} narrow them."
    )


def _cautions(records: Sequence[Result], record: Result) -> list[str]:
    cautions = []
    if unfinished := [other for other in records if other.status != "done"]:
        methods = ", ".join(sorted({other.method.name for other in unfinished}))
        cautions.append(f"{count(len(unfinished), 'cell')} of {methods} failed or declined, and had no say.")
    held_out = record.mask.positives * (1 if record.folds else _held_out(record)) / record.dataset.classes
    if held_out < _FEW_POSITIVES:
        cautions.append(
            f"The validation images hold about {held_out:.1f} known positives a class, so more labels will do more "
            "than any choice of method."
        )
    return cautions


def _next_steps(field: Sequence[Candidate], out: Path, devices: str | None) -> list[str]:
    record = field[0].best.record
    cell = None if _is_chosen(record, out) else record.id
    steps = [
        f"Next, export it. {escape(str(out))} also holds other runs:" if cell else "Next, export it:",
        _fenced(command_line("export", [out], [("cell", cell), ("out", "model")])),
    ]
    trained = next((rival.best.record for rival in field if not rival.best.record.is_solved), None)
    if trained is None or record.recipe.values["freeze"] != "all" or record.backbone.name == "features":
        return steps
    which = "it" if trained is record else f"{escape(trained.method.name)} (the best of the trained methods)"
    finetune = _fenced(finetune_command(trained, out, devices))
    return [f"If your images are unlike everyday photos, first try fine-tuning {which}, on a GPU:", finetune, *steps]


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
