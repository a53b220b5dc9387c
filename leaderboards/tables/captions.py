"""What a reader must know to trust a table."""

from collections import Counter
from collections.abc import Iterator, Sequence

from plbench.base.console import count
from plbench.base.errors import some
from plbench.results.rescoring import fitting_labels
from plbench.results.schema import Result
from plbench.results.selection import PARTIAL_CRITERION
from plbench.results.titles import dataset_title, shown_as

from ..conditions import Board, Condition, listed
from .model import MARKS, Caution, ReportOptions

_EDGE = 0.1
"""The share of a range, at each end, that counts as its edge."""


def caption(board: Board, view: ReportOptions, with_threshold: bool, name_setting: bool = False) -> list[str]:
    first, records = board.first, board.records
    seeds = sorted({record.seed for record in records})
    by_dataset = [board.conditions] if board.by_proportion else [[condition] for condition in board.conditions]
    under = f"Under {first.setting.name}, " * name_setting
    sentences = [under + _data(conditions) for conditions in by_dataset]
    sentences += [caution for condition in board.conditions for caution in _about_data(condition)]
    if options := first.given_options("setting"):
        sentences.append(Caution(f"Setting options: {listed(options)}."))
    sentences += [
        describe_training(first),
        f"Seed {seeds[0]}." if len(seeds) == 1 else f"Mean ± standard deviation over seeds {some(seeds, 10)}.",
        (Caution if view.rule.split == "test" else str)(f"{view.rule.caption}."),
        *(_tuned_once(board) if first.tuning else [*_tuning(board, view), *_unlike_sweeps(board)]),
        *map(Caution, _own_recipe_values(records)),
        *_unscored_in_validation(records, view),
    ]
    if with_threshold:
        sentences.append(f"F1 at {_threshold(view)}; CF1 is the harmonic mean of CP and CR.")
    if cached := sorted({record.method.name for record in records if record.method.cached_strong_views}):
        views = count(first.recipe.values["cached_strong_views"], "cached strong view")
        sentences.append(Caution(f"Approximation: {', '.join(cached)} saw {views} of each image, not fresh ones."))
    return list(dict.fromkeys([*sentences, *map(Caution, _about_methods(records) + _mishaps(records))]))


def _about_data(condition: Condition) -> Iterator[Caution]:
    dataset = condition.first.dataset
    if dataset.official is False:
        yield Caution(f"This is not the official split of {dataset_title(dataset)}.")
    if notes := [note for note in dataset.notes if not note.startswith("not the official split")]:
        yield Caution(f"{dataset_title(dataset)}: {'; '.join(notes)}.")
    if not (dataset.test_labels.negatives and dataset.test_labels.positives):
        yield Caution(f"The test labels of {dataset.name} lack known negatives or positives, so nothing is ranked.")
    if condition.seeds_left_out:
        yield describe_seeds_left_out(condition.seeds_left_out)


def describe_seeds_left_out(seeds: Sequence[int]) -> Caution:
    which = f"seed{'s' if len(seeds) > 1 else ''} {some(seeds, 10)}"
    return Caution(f"Left out: {which}, which only some methods have. Name all seeds in --seeds to include them.")


def _about_methods(records: Sequence[Result]) -> list[str]:
    methods = [record.method for record in records]
    meanings = {
        "§": "§ uses outside pretraining",
        "(unverified)": "Unverified: built from a description, and may differ from what its authors ran",
    }
    sentences = [f"{meanings[mark]}." for mark, applies in MARKS.items() if any(map(applies, methods))]
    noted: dict[str, set[str]] = {}
    for method in methods:
        for note in method.notes:
            noted.setdefault(note.rstrip("."), set()).add(shown_as(method).title)
    return sentences + [f"Note on {', '.join(sorted(names))}: {note}." for note, names in sorted(noted.items())]


def _mishaps(records: Sequence[Result]) -> list[str]:
    sentences = []
    for status in ("failed", "declined"):
        stopped = Counter(
            f"{record.method.name} ({(record.reason or 'no reason given')[:160].rstrip('.')})"
            for record in records
            if record.status == status
        )
        if stopped:
            sentences.append(f"{count(stopped.total(), 'cell')} {status}: {some(sorted(stopped), 3)}.")
    if conflicts := sorted({record.conflict for record in records if record.conflict}):
        sentences.append(f"Conflict: {some(conflicts, 3)}.")
    return sentences + sorted({caution for record in records for caution in record.cautions})


def _own_recipe_values(records: Sequence[Result]) -> list[str]:
    own = sorted({f"{record.method.name} {name}" for record in records for name in record.recipe.shared})
    return (
        [f"Ranked together, though some recipe values were set for one method alone: {some(own, 10)}."] if own else []
    )


def _unscored_in_validation(records: Sequence[Result], view: ReportOptions) -> list[str]:
    noted = [record for record in records if record.mask.validation_note]
    has_a_say = view.rule.name == "partial-validation" or any(record.tuned for record in records)
    if not (noted and has_a_say and view.rule.criterion == PARTIAL_CRITERION):
        return []
    first = min(noted, key=lambda record: (record.setting.proportion or 0, record.seed))
    return [f"In choosing for {first.setting.title}, seed {first.seed}, some classes are {first.mask.validation_note}."]


def _tuned_once(board: Board) -> list[str]:
    if all(record.folds for record in board.records):
        return [f"Values chosen by {len(board.first.folds)}-fold cross-validation, and then trained on all images."]
    budgets: dict[tuple[int | None, int | None], set[str]] = {}
    for record in board.records:
        if record.tuning:
            budgets.setdefault((record.tuning.trials, record.tuning.seed), set()).add(record.method.name)
    texts = {
        (trials, seed): f"the steps of {count(trials, 'trial')}" + (f" (tune seed {seed})" if seed else "")
        if trials
        else "values from a file of winners"
        for trials, seed in budgets
    }
    if len(budgets) > 1:
        each = "; ".join(sorted(f"{some(sorted(names), 10)}: {texts[key]}" for key, names in budgets.items()))
        return [Caution(f"Tuned once for all seeds, but not alike ({each}).")]
    ((trials, _), text), *_ = texts.items()
    if not trials:
        return [f"Tuned elsewhere: {text}."]
    return [f"Tuned once for each method and condition, with {text}, on partial validation labels of other seeds."]


def describe_training(record: Result) -> str:
    recipe, backbone = record.recipe, record.backbone
    changed = {name: value for name, value in record.fixed_recipe_changes.items() if name != "backbone"}
    weights = "trained from scratch" if recipe.values["freeze"] == "none" else "untrained"
    weights = weights if backbone.weights_hash == "none" else f"weights {backbone.weights_hash[:8]}"
    network = "the dataset's own features" if backbone.name == "features" else f"{backbone.name}, {weights}"
    return f"Recipe {recipe.name}{f' with {listed(changed)}' if changed else ''}; {network}."


def _data(conditions: Sequence[Condition]) -> str:
    dataset, mask = conditions[0].first.dataset, conditions[0].first.mask
    parts = [
        f"{dataset.train_images:,} training and {dataset.test_images:,} test images",
        f"{dataset.classes:,} classes",
        f"{', '.join(f'{100 * own.known_share:.3g}%' for own in conditions)} of training labels known",
        *([f"{mask.validation_images:,} training images held out"] if mask.validation_images else []),
        *dataset.notes,
        *mask.notes,
    ]
    if conditions[0].first.setting.name in ("bdl", "single-positive") and mask.images_without_positive:
        parts.append(f"{count(mask.images_without_positive, 'training image')} with no positive kept no label")
    floor = next((own for record in conditions[0].records if (own := record.dataset.floor) is not None), None)
    if floor is not None:
        parts.append(f"floor: class frequencies alone score {floor:.2f} mAP")
    options = f"{listed(given)}; " if (given := conditions[0].first.given_options("dataset")) else ""
    return f"{dataset.name} ({options}data {dataset.hash[:8]}): {'; '.join(parts)}."


def _threshold(view: ReportOptions) -> str:
    if not isinstance(view.threshold, str):
        return f"threshold {view.threshold}"
    labels = "clean" if fitting_labels(view.rule) == "clean_labels" else "known"
    what = "a threshold for each class with enough labels" if view.threshold == "fitted-per-class" else "one threshold"
    return f"{what}, fitted on the {labels} validation labels (n/a where these lack positives or negatives)"


def _tuning(board: Board, view: ReportOptions) -> list[str]:
    budgets: dict[str, set[int]] = {}
    for condition in board.conditions:
        for label, by_seed in condition.trials.items():
            budgets.setdefault(label, set()).update(map(len, by_seed.values()))
    sizes = set().union(*budgets.values())
    if max(sizes) == 1:
        return []
    labels = {"clean_mAP": "clean validation labels", "mAP": "the test split (ORACLE)"}
    chosen = f"chosen for each seed on {labels.get(view.rule.criterion, 'partial validation labels')}"
    if len(sizes) == 1:
        sentences = [f"Tuning: {max(sizes)} trials for each method, {chosen}."]
    else:
        each = ", ".join(f"{label} {'/'.join(map(str, sorted(own)))}" for label, own in sorted(budgets.items()))
        sentences = [Caution(f"Tuning is UNEQUAL (trials: {each}), {chosen}.")]
    tuned = [record for record in board.records if record.tuned]
    if bare := sorted({record.method.name for record in tuned if not record.method.declares_search}):
        sentences.append(f"Declared nothing of their own to tune: {', '.join(bare)}.")
    if failed := sum(record.status == "failed" for record in tuned):
        sentences.append(Caution(f"{count(failed, 'trial')} failed and could not be chosen."))
    if edges := _winners_on_edges(board, view):
        sentences.append(
            Caution(f"A winner lies on the edge of its range, so a wider one may score more: {', '.join(edges)}.")
        )
    return sentences


def _unlike_sweeps(board: Board) -> list[str]:
    """Equal numbers of trials are still unequal if they tried other recipe values."""
    for condition in board.conditions if not board.each_trial else ():
        for seed in sorted(condition.seeds):
            tried = {
                label: sorted(
                    {
                        listed({name: value for name, value in trial.tuned_values.items() if "." not in name})
                        for trial in by_seed[seed]
                    }
                )
                for label, by_seed in sorted(condition.trials.items())
                if seed in by_seed
            }
            if len(set(map(tuple, tried.values()))) > 1:
                each = "; ".join(f"{label} {some(values, 3)}" for label, values in tried.items())
                return [Caution(f"The recipe values tried are UNEQUAL (seed {seed}: {each}).")]
    return []


def _winners_on_edges(board: Board, view: ReportOptions) -> list[str]:
    found = set()
    for condition in board.conditions:
        for label, by_seed in condition.trials.items():
            for seed, (record, _) in condition.picks(label, view.rule, "raw").items():
                for name, value in record.tuned_values.items():
                    tried = [trial.tuned_values[name] for trial in by_seed[seed]]
                    if end := edge(value, tried, record.tuned[name]):
                        found.add(f"{label} {name.rpartition('.')[2]} ({end})")
    return sorted(found)


def edge(value: object, tried: Sequence[object], span: Sequence[float] | None) -> str | None:
    """Which end a value is at: as the first or last of a sweep's numbers, or near an end of the range drawn from."""
    numbers = {item for item in tried if isinstance(item, int | float) and not isinstance(item, bool)}
    if len(numbers) < 2 or not isinstance(value, int | float):
        return None
    low, high = min(numbers), max(numbers)
    if span:
        low, high = (
            span[0] * (span[1] / span[0]) ** at if len(span) > 2 else span[0] + (span[1] - span[0]) * at
            for at in (_EDGE, 1 - _EDGE)
        )
    return "low" if value <= low else "high" if value >= high else None
