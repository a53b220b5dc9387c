"""The model that validation chose among a folder's records: method, trial, seed, weights and epoch.

Test scores have no say here.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from statistics import fmean
from typing import Any

from ..base.console import count, format_values
from ..base.errors import InputError, unknown_name
from ..base.files import PathName, user_path
from ..base.names import normalise
from .comparability import grouped, method_key, newest_versions, on_current_data, problem_key, training_key
from .frame import choose_trial
from .reading import read_results, unfinished_runs
from .runs import read_runs
from .schema import Evaluation, Result, Tuning
from .selection import DEFAULT_RULE, PARTIAL_CRITERION, RULES, WEIGHTS, Rule, best_challenger, find_rule, is_flattered

_MOST_LISTED = 20
PASSED_OVER = "A better mean counts only if it clearly beats any baseline, and not just by ignoring the blanks."


@dataclass(frozen=True)
class Choice:
    record: Result
    evaluation: Evaluation
    merit: float
    """The rule's criterion on the validation images, or NaN without any."""
    notes: Sequence[str] = ()
    """Sentences on what it was chosen over, and what was left out."""

    def __str__(self) -> str:
        record, weights = self.record, "EMA" if self.evaluation.weights == "ema" else "raw"
        if record.is_solved:
            return f"{_title(record)} (cell {record.id})"
        epoch = f"epoch {self.evaluation.epoch + 1} of {record.recipe.values['epochs']}"
        return f"{_title(record)}, seed {record.seed}, {weights} weights at {epoch} (cell {record.id})"


@dataclass(frozen=True)
class Candidate:
    """One method under one recipe."""

    by_seed: dict[int, Choice]
    """Each seed's best trial, weights and epoch."""
    tuning: Tuning | None
    """The search whose trials judged it. None if the images that its seeds hold out did."""

    @property
    def best(self) -> Choice:
        return max(self.by_seed.values(), key=lambda choice: choice.merit)

    def mean(self, seeds: Iterable[int]) -> float:
        return fmean(self.by_seed[seed].merit for seed in seeds)

    def by_fold(self, rule: Rule) -> list[float]:
        """Empty unless it was cross-validated."""
        evaluation = self.best.evaluation
        scores = (fold.validation[evaluation.weights] for fold in self.best.record.folds)
        return [rule.merit(evaluation.model_copy(update={"validation": metrics})) for metrics in scores]

    def validation_labels(self, seed: int) -> Any:
        """Equal for candidates that this seed judged on the same labels."""
        record = self.by_seed[seed].record
        if self.tuning and record.tuning and record.tuning.split:
            return record.tuning.split
        held_out = record.tuning.validation_share if record.tuning and record.folds else None
        return record.mask.hash, held_out or record.recipe.values["validation"]


def choose_in(folders: Sequence[PathName], **narrowing: Any) -> Choice:
    """As `choose`, among the results in these folders. A cell that has yet to run might win, so none may be awaited."""
    records, wanted = read_results(folders), {kind: narrowing.get(kind) for kind in ("method", "recipe")}
    for folder in [] if narrowing.get("cell") else map(user_path, folders):
        for unfinished in unfinished_runs(folder, read_runs(folder, quiet=True)):
            places = [listing.place.model_dump() for listing in unfinished.cells]
            if any(
                all(normalise(name or place[kind]) == place[kind] for kind, name in wanted.items()) for place in places
            ):
                raise InputError(
                    f"{unfinished} No model is chosen before they are judged. Repeat its command to finish it, or "
                    "give --cell the folder of a finished cell."
                )
    return choose(records, **narrowing)


def choose(
    records: Sequence[Result],
    *,
    method: str | None = None,
    recipe: str | None = None,
    cell: str | None = None,
    select: str = DEFAULT_RULE,
    weights: Sequence[str] = WEIGHTS,
) -> Choice:
    """The method with the best mean criterion over seeds, and then its best seed. Each recipe's winner meets the
    others' on the validation images that they share.

    `method` and `recipe` narrow the field, and `cell` (an id, its start, or a cell's folder) names one record.
    With no validation there must be only one method, which stands for its last epoch and first seed.
    """
    rule = find_rule(select)
    if rule.split != "validation":
        valid = ", ".join(name for name, other in RULES.items() if other.split == "validation")
        raise InputError(f"--select {rule.name} would let the test split choose. Valid choices: {valid}.")
    records, notes = _narrowed(records, method, recipe, cell)
    if not any(evaluation.weights in weights for record in records for evaluation in record.evaluations):
        raise InputError("These cells kept no moving average of their weights (ema_decay=none). Drop --ema.")
    problems = grouped(records, problem_key)
    if len(problems) > 1:
        options = [option for members in problems for option in _options(members, rule, weights)]
        raise _refusal("These results cover several datasets or settings, which cannot be compared", options)
    comparisons = [
        found for members in grouped(records, training_key) if (found := ranked_candidates(members, rule, weights))
    ]
    if not comparisons:
        if len(options := _options(records, rule, weights)) > 1:
            cause = "These cells have no validation scores to choose by (run with --set validation=0.2 for those)"
            raise _refusal(cause, options)
        return Choice(options[0].record, options[0].evaluation, math.nan, [*notes, "No validation scores had a say."])
    winners, judged = _between_recipes([found[0] for found in comparisons], rule)
    rivals = next(found for found in comparisons if found[0] is winners[0])
    notes += [_verdict(field) for field in (rivals, judged) if len(field) > 1]
    newest = max(winners, key=lambda candidate: candidate.best.record.written)
    if newest is not winners[0]:
        notes.append(f"The latest run did not win. To take it all the same, add --cell {newest.best.record.id}.")
    if unjudged := [record for record in records if not record.has_validation]:
        notes.append(
            f"Left out for want of validation images: {count(len(unjudged), 'cell')}, such as "
            f"{_title(unjudged[0])} (--cell {unjudged[0].id})."
        )
    best = winners[0].best
    if best.record.mask.validation_note:
        notes.append(f"Among its known validation labels, some classes are {best.record.mask.validation_note}.")
    return Choice(best.record, best.evaluation, best.merit, notes)


def ranked_candidates(
    records: Sequence[Result], rule: Rule = RULES[DEFAULT_RULE], weights: Sequence[str] = WEIGHTS
) -> list[Candidate]:
    """The methods of one dataset, setting and recipe that have validation scores, best first."""
    found = []
    for members in grouped(records, method_key):
        by_seed = {}
        by_draw = grouped(sorted(members, key=lambda record: record.seed), lambda record: record.seed)
        # The seeds of one search all have its validation scores, so the first stands for all.
        searches = {_search_of(trials[0]): trials for trials in reversed(by_draw)}
        for trials in reversed(searches.values()):
            picks = [choose_trial(trials, rule, kind) for kind in weights]
            choices = [Choice(*pick, rule.merit(pick[1])) for pick in picks if pick]
            if judged := [choice for choice in choices if not math.isnan(choice.merit)]:
                by_seed[trials[0].seed] = max(judged, key=lambda choice: choice.merit)
        found += [Candidate(by_seed, members[0].tuning)] if by_seed else []
    return _ranked(found, rule) if found else []


def _search_of(record: Result) -> str | int | None:
    """Whose validation scores it has: a search's, or else its own seed's."""
    return record.tuning.search if record.tuning and record.tuning.trial else record.seed


def shared_seeds(field: Sequence[Candidate]) -> list[int]:
    """The seeds at which all were judged on the same validation labels."""
    seeds = set.intersection(*(set(candidate.by_seed) for candidate in field))
    return sorted(seed for seed in seeds if len({candidate.validation_labels(seed) for candidate in field}) == 1)


def _ranked(field: Sequence[Candidate], rule: Rule) -> list[Candidate]:
    """By their means. A cross-validated baseline stays first unless another beats it by more than luck would."""
    if not (seeds := shared_seeds(field)):
        cause = "These cells were judged on different validation images, since their seeds or validation shares differ"
        raise _refusal(cause, [candidate.best for candidate in field])
    ranked = sorted(field, key=lambda candidate: (-candidate.mean(seeds), _title(candidate.best.record)))
    passed_over: list[Candidate] = []
    if rule.criterion == PARTIAL_CRITERION:
        flattered = is_flattered([[candidate.by_seed[seed].evaluation for seed in seeds] for candidate in ranked])
        ranked, passed_over = list(compress(ranked, ~flattered)), list(compress(ranked, flattered))
    baselines = [place for place, candidate in enumerate(ranked) if candidate.tuning and candidate.tuning.is_baseline]
    if baselines:
        ranked.insert(0, ranked.pop(best_challenger([candidate.by_fold(rule) for candidate in ranked], baselines[0])))
    return [*ranked, *passed_over]


def _between_recipes(winners: Sequence[Candidate], rule: Rule) -> tuple[list[Candidate], list[Candidate]]:
    """The winners in their order, and as they were judged.

    A cross-validated one meets those that held images out on its first fold, which is those images. It chose no epoch
    there, so they are taken at their last epoch too.
    """
    held_out = [winner for winner in winners if not winner.best.record.folds]
    if len(held_out) in (0, len(winners)):
        ranked = _ranked(winners, rule)
        return ranked, ranked
    best = _ranked([winner for winner in winners if winner.best.record.folds], rule)[0]
    pairs = [(best, _on_first_fold(best, rule)), *((winner, _at_last_epoch(winner, rule)) for winner in held_out)]
    judged = _ranked([as_judged for _, as_judged in pairs], rule)
    return [next(winner for winner, as_judged in pairs if as_judged is place) for place in judged], judged


def _on_first_fold(candidate: Candidate, rule: Rule) -> Candidate:
    record, last = candidate.best.record, candidate.best.evaluation
    evaluation = last.model_copy(update={"validation": record.folds[0].validation[last.weights]})
    return Candidate({record.seed: Choice(record, evaluation, rule.merit(evaluation))}, tuning=None)


def _at_last_epoch(candidate: Candidate, rule: Rule) -> Candidate:
    def last(choice: Choice) -> Choice:
        evaluation = RULES["last"].epoch(choice.record.evaluations, choice.evaluation.weights) or choice.evaluation
        return Choice(choice.record, evaluation, rule.merit(evaluation))

    return Candidate({seed: last(choice) for seed, choice in candidate.by_seed.items()}, candidate.tuning)


def _verdict(field: Sequence[Candidate]) -> str:
    seeds, record = shared_seeds(field), field[0].best.record
    scores = [f"{_title(candidate.best.record, tuned=False)} {candidate.mean(seeds):.1f}" for candidate in field[:3]]
    others = f"; {len(field) - 3} more" if len(field) > 3 else ""
    if field[0].tuning:
        over = f"mean of {len(record.folds)} folds" if record.folds else "the last trial of tuning"
        over += f", mean of {len(seeds)} searches" if len(seeds) > 1 else ""
    else:
        over = f"mean of {len(seeds)} seeds" if len(seeds) > 1 else f"seed {seeds[0]}"
    luck = f" {PASSED_OVER}" if any(rival.mean(seeds) > field[0].mean(seeds) for rival in field) else ""
    return f"On validation ({over}): {'; '.join(scores)}{others}.{luck}"


def _narrowed(
    records: Sequence[Result], method: str | None, recipe: str | None, cell: str | None
) -> tuple[list[Result], list[str]]:
    """The finished records that the user's names leave, of the newest version of each method and dataset."""
    if cell is not None:
        name = Path(cell).name.lower().rpartition("-")[2]
        by_date = sorted(records, key=lambda record: record.written)  # of a cell's roles, the latest counts
        named = list({record.id: record for record in by_date if name and record.id.startswith(name)}.values())
        if len(named) != 1:
            found = count(len(named), "cell") if named else "no cell"
            raise InputError(
                f"--cell {cell} matches {found}. Give the name of a folder in cells/, or the id at its end."
            )
        records = named
    for kind, wanted in (("method", method), ("recipe", recipe)):
        if wanted is not None:
            names = {getattr(record, kind).name for record in records}
            if normalise(wanted) not in names:
                raise unknown_name(f"{kind} among these results:", normalise(wanted), names)
            records = [record for record in records if getattr(record, kind).name == normalise(wanted)]
    if records and all(record.method.imported for record in records):
        raise InputError(f"{records[0].method.name} was imported, so it has scores but no model. Train a method here.")
    if not (done := [record for record in records if record.status == "done" and not record.method.imported]):
        why = f" ({_title(records[0])} {records[0].status}: {records[0].reason})" if records else ""
        raise InputError(f"There is no finished cell to choose{why}. Run the grid to its end first.")
    current = on_current_data(done)
    older = Counter(record.dataset.name for record in done) - Counter(record.dataset.name for record in current)
    notes = [
        f"Left out: {count(cells, 'cell')} on another version of {name} or of its masks, which ran earlier."
        for name, cells in older.items()
    ]
    return newest_versions(current), notes


def _options(records: Sequence[Result], rule: Rule, weights: Sequence[str]) -> list[Choice]:
    """What a user can pick from on one dataset and setting: each recipe's winner, or else every method."""
    options = []
    for members in grouped(records, training_key):
        by_method = grouped(members, method_key)
        judged = [found[0].best for cells in by_method if (found := ranked_candidates(cells, rule, weights))]
        try:
            options += [ranked_candidates(members, rule, weights)[0].best] if judged else []
        except InputError:
            options += judged
        for cells in () if judged else by_method:
            record = min(cells, key=lambda record: (record.seed, repr(record.tuned_values)))
            last = [evaluation for kind in weights if (evaluation := RULES["last"].epoch(record.evaluations, kind))]
            options += [Choice(record, last[0], math.nan)] if last else []
    return options


def _refusal(cause: str, options: Sequence[Choice]) -> InputError:
    lines = []
    for option in options[:_MOST_LISTED]:
        record = option.record
        merit = "" if math.isnan(option.merit) else f", {option.merit:.1f} on validation"
        place = f"{record.dataset.name}, {record.setting.title}"
        lines.append(f"  --cell {record.id}  {place}: {_title(record)}, seed {record.seed}{merit}")
    lines += [f"  and {len(options) - _MOST_LISTED:,} more"] * (len(options) > _MOST_LISTED)
    return InputError("\n".join([f"{cause}. Name one with --cell, or narrow them with --method or --recipe:", *lines]))


def _title(record: Result, tuned: bool = True) -> str:
    values = {**record.fixed_options, **(record.tuned_values if tuned else {})}
    if record.is_solved:
        values.pop("lr", None)
    details = filter(None, [record.recipe.name, record.backbone.name, format_values(values)])
    return f"{record.method.name} ({', '.join(details)})"
