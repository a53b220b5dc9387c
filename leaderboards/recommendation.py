"""The end of a comparison: which method to use, how sure that is, and what to run next. Test scores have no say."""

from collections.abc import Sequence
from pathlib import Path

from plbench.base.console import count
from plbench.base.errors import InputError
from plbench.base.markup import escape
from plbench.results.best_model import Standing, choose, shared_seeds, standings
from plbench.results.records import read_records
from plbench.results.reproduce import command_line, finetune_command
from plbench.results.schema import Record

from .intervals import CONFIDENCE, Difference, over_seeds
from .markdown import render_markdown
from .model import Entry, Row, Table

_FEW_POSITIVES = 5
"""Validation positives a class, below which a ranking is mostly noise."""
_TUNED_ONCE = "How sure: unknown, since tuning judged the methods on one set of validation images."


def recommend(records: Sequence[Record], out: Path, devices: str | None = None) -> str:
    """Markdown, for the finished cells of one comparison in the folder `out`."""
    done = [record for record in records if record.status == "done"]
    if not (field := standings(done)):
        cause = "the validation images hold no known positive. Label more images" if done else "no cell has finished"
        return f"No recommendation: {cause}."
    seeds = shared_seeds(field)
    merits = [{seed: standing.by_seed[seed].merit for seed in seeds} for standing in field]
    # The winner was picked by these very scores, so the intervals must hold for every pair that could have been shown.
    pairs = len(field) * (len(field) - 1) // 2
    gaps = [over_seeds(own, merits[0], pairs) for own in merits[1:]]
    names = [standing.best.record.method.name for standing in field]
    sentences = [
        f"**Recommendation: {escape(names[0])}.**",
        _TUNED_ONCE if field[0].best.record.tuning else escape(_certainty(names, merits, gaps)),
        *map(escape, _cautions(records, field[0])),
    ]
    parts = [render_markdown([_table(names, merits, gaps)]), " ".join(sentences)]
    return "\n\n".join([*parts, *_next_steps(field[0].best.record, out, devices)])


def _wins(merits: Sequence[dict[int, float]], place: int) -> int:
    return sum(merit == max(other[seed] for other in merits) for seed, merit in merits[place].items())


def _table(names: Sequence[str], merits: Sequence[dict[int, float]], gaps: Sequence[Difference | None]) -> Table:
    rows = [
        Row(name, "raw", [Entry(own), Entry(difference=gap), Entry(text=f"{_wins(merits, place)} of {len(own)}")])
        for place, (name, own, gap) in enumerate(zip(names, merits, [None, *gaps], strict=True))
    ]
    caption = [
        "The score is the mean of two mAPs on the validation images: over the known labels, and with blanks as absent.",
        "With no known negative it is the second alone.",
        "It ranks methods, and is no estimate of accuracy.",
        "Each seed holds out other images, and takes its best trial, epoch and weights.",
        f"The {CONFIDENCE:.0%} intervals are paired by seed and hold together (Šidák over all pairs).",
        "They cover other splits and draws on these images, and not other images.",
    ]
    columns = ["validation score", f"minus {names[0]}", "seeds won"]
    return Table("On validation, which decides", columns, rows, caption)


def _certainty(names: Sequence[str], merits: Sequence[dict[int, float]], gaps: Sequence[Difference | None]) -> str:
    seeds = len(merits[0])
    if len(names) == 1:
        return "No other method finished, so it was compared with nothing."
    if seeds == 1:
        return "How sure: unknown, since one seed gives no interval. Add --seeds 0-4."
    wins = f"It has the best mean, and came first on {_wins(merits, 0)} of {seeds} seeds."
    close = {name: gap for name, gap in zip(names[1:], gaps, strict=True) if gap and not gap.distinct}
    if not close:
        return f"How sure: clear. {wins} It leads every other method beyond the interval."
    beaten = [name for name in names[1:] if name not in close]
    lead = f"is clearly ahead of {', '.join(beaten)}, but " if beaten else ""
    regret = max(gap.high for gap in close.values())
    room = f"leave room for another to be up to {regret:.1f} points better" if regret < 100 else "say nothing"
    return (
        f"How sure: {'partly' if beaten else 'not at all'}. {wins} It {lead}cannot be told from {', '.join(close)}. "
        f"The intervals {room}; more --seeds narrow them."
    )


def _cautions(records: Sequence[Record], winner: Standing) -> list[str]:
    record, cautions = winner.best.record, []
    if unfinished := [other for other in records if other.status != "done"]:
        methods = ", ".join(sorted({other.method.name for other in unfinished}))
        cautions.append(f"{count(len(unfinished), 'cell')} of {methods} failed or declined, and had no say.")
    share = record.tuning.validation_share if record.tuning else record.recipe.values["validation"]
    held_out = record.mask.positives * (share or 0) / record.dataset.classes
    if held_out < _FEW_POSITIVES:
        cautions.append(
            f"The validation images hold about {held_out:.1f} known positives a class, so more labels will do more "
            "than any choice of method."
        )
    if record.recipe.values["freeze"] == "all":
        cautions.append("This ranks the methods on a frozen backbone, and fine-tuning can change their order.")
    return cautions


def _next_steps(record: Record, out: Path, devices: str | None) -> list[str]:
    export: list[tuple[str, object]] = [("out", "model")]
    if not _is_chosen(record, out):
        export.insert(0, ("cell", record.id))
    exporting = _fenced(command_line("export", [out], export))
    if record.recipe.values["freeze"] != "all":
        return ["Export it:", exporting]
    return [
        "Fine-tune it, which takes far longer and is best done on a GPU:",
        _fenced(finetune_command(record, out, devices)),
        "Export the model that is best on validation, before or after that:"
        if len(export) == 1
        else f"Export this one. {escape(str(out))} also holds other runs, so it is named:",
        exporting,
    ]


def _is_chosen(record: Record, out: Path) -> bool:
    """Whether `plbench export` takes this method unasked: this cell, or one under another recipe, once fine-tuned."""
    try:
        chosen = choose(read_records([out])).record
    except InputError:
        return False
    alike = chosen.method.name == record.method.name and chosen.dataset.hash == record.dataset.hash
    return chosen.id == record.id or (alike and chosen.recipe.name != record.recipe.name)


def _fenced(command: str) -> str:
    fence = "```"
    while fence in command:
        fence += "`"
    return f"{fence}sh\n{command}\n{fence}"
