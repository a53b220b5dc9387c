"""What a reader must know to trust a table: a summary of about 60 words, and a caption that holds all the rest."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from plbench.base.console import count
from plbench.base.errors import some
from plbench.results.layout import LABEL_COUNTS
from plbench.results.rescoring import fitting_labels
from plbench.results.schema import Result
from plbench.results.selection import PARTIAL_CRITERION
from plbench.results.titles import backbone_title, dataset_title

from ..comparison import NO_INTERVAL, Coverage
from ..conditions import Board, Condition, conditions_of, in_words, listed
from ..statistics.intervals import CONFIDENCE, EQUIVALENT
from .budgets import describe_tuning
from .model import MARKS, Caution, ReportOptions, Row, Table, without_common_parts


def captioned(
    table: Table,
    boards: Sequence[Board],
    view: ReportOptions,
    metrics: Sequence[str] = (),
    notes: Iterable[str] = (),
    ranked_within: str = "column",
) -> Table:
    """The table, with the boards' sentences after those that it has, then `notes`, and then what its marks mean."""
    name_setting = len({board.first.setting.name for board in boards}) > 1
    sentences = [sentence for board in boards for sentence in describe_board(board, view, metrics, name_setting)]
    marks = _explain_marks(table.rows, view, ranked_within)
    table.caption = list(dict.fromkeys([*table.caption, *sentences, *notes, *marks]))  # boards repeat one another
    # A table of nothing trained has no summary. Its caption is short enough to show whole.
    table.summary = (
        f"{table.summary} {summary(conditions_of(boards), view, table.rows, metrics)}".strip() if boards else ""
    )
    return table


def cautions(boards: Iterable[Board], view: ReportOptions) -> list[str]:
    sentences = dict.fromkeys(sentence for board in boards for sentence in describe_board(board, view))
    return [sentence for sentence in sentences if isinstance(sentence, Caution)]


def describe_board(
    board: Board, view: ReportOptions, metrics: Sequence[str] = (), name_setting: bool = False
) -> Iterator[str]:
    first, records = board.first, board.records
    for conditions in board.by_dataset:
        yield (f"Under {first.setting.name}, " if name_setting else "") + _describe_data(conditions)
    for condition in board.conditions:
        yield from map(Caution, _about_data(condition))
    if options := first.given_options("setting"):
        yield Caution(f"Setting options: {listed(options)}.")
    yield describe_training(first)
    seeds = sorted({record.seed for record in records})
    yield f"Seed {seeds[0]}." if len(seeds) == 1 else f"Mean ± standard deviation over seeds {some(seeds, 10)}."
    yield (Caution if view.rule.split == "test" else str)(f"{view.rule.caption}.")
    yield from describe_tuning(board, view)
    if alone := sorted({f"{record.method.name} {name}" for record in records for name in record.recipe.shared}):
        yield Caution(f"Ranked together, though some recipe values were set for one method alone: {some(alone, 10)}.")
    noted = [record for record in records if record.mask.validation_note]
    is_choosing = view.rule.name == "partial-validation" or any(record.tuned for record in records)
    if noted and is_choosing and view.rule.criterion == PARTIAL_CRITERION:
        case = min(noted, key=lambda record: (record.setting.proportion or 0, record.seed))
        yield f"In choosing for {case.setting.title}, seed {case.seed}, some classes are {case.mask.validation_note}."
    if _need_threshold(metrics):
        yield f"F1 at {_threshold(view)}; CF1 is the harmonic mean of CP and CR."
    yield from map(Caution, [*_about_methods(records), *_mishaps(records)])


def _describe_data(conditions: Sequence[Condition]) -> str:
    first = conditions[0].first
    dataset, mask = first.dataset, first.mask
    parts = [
        f"{dataset.train_images:,} training and {dataset.test_images:,} test images",
        f"{dataset.classes:,} classes",
        f"{', '.join(f'{100 * condition.known_share:.3g}%' for condition in conditions)} of training labels known",
        *([f"{mask.validation_images:,} training images held out"] if mask.validation_images else []),
        *dataset.notes,
        *mask.notes,
    ]
    if first.setting.name in ("bdl", "single-positive") and mask.images_without_positive:
        parts.append(f"{count(mask.images_without_positive, 'training image')} with no positive kept no label")
    if chance := [record.dataset.floor for record in conditions[0].records if record.dataset.floor is not None]:
        parts.append(f"chance level: class frequencies alone score {chance[0]:.2f} mAP")
    options = f"{listed(given)}; " if (given := first.given_options("dataset")) else ""
    return f"{dataset.name} ({options}data {dataset.hash[:8]}): {'; '.join(parts)}."


def _about_data(condition: Condition) -> Iterator[str]:
    dataset = condition.first.dataset
    if dataset.official is False:
        yield f"This is not the official split of {dataset_title(dataset)}."
    if notes := [note for note in dataset.notes if not note.startswith("not the official split")]:
        yield f"{dataset_title(dataset)}: {'; '.join(notes)}."
    if not (dataset.test_labels.negatives and dataset.test_labels.positives):
        yield f"The test labels of {dataset.name} lack known negatives or positives, so nothing is ranked."
    if condition.seeds_left_out:
        yield describe_seeds_left_out(condition.seeds_left_out)


def describe_seeds_left_out(seeds: Sequence[int]) -> Caution:
    which = f"seed{'s' if len(seeds) > 1 else ''} {some(seeds, 10)}"
    return Caution(f"Left out: {which}, which only some methods have. Name all seeds in --seeds to include them.")


def describe_training(record: Result) -> str:
    recipe, backbone = record.recipe, record.backbone
    changed = {name: value for name, value in record.fixed_recipe_changes.items() if name != "backbone"}
    weights = "trained from scratch" if recipe.values["freeze"] == "none" else "untrained"
    weights = weights if backbone.weights_hash == "none" else f"weights {backbone.weights_hash[:8]}"
    network = "the dataset's own features" if backbone.name == "features" else f"{backbone.name}, {weights}"
    return f"Recipe {recipe.name}{f' with {listed(changed)}' if changed else ''}; {network}."


def _need_threshold(metrics: Iterable[str]) -> bool:
    return any(not name.startswith("mAP") and name not in LABEL_COUNTS for name in metrics)


def _threshold(view: ReportOptions) -> str:
    if not isinstance(view.threshold, str):
        return f"threshold {view.threshold}"
    labels = "clean" if fitting_labels(view.rule) == "clean_labels" else "known"
    what = "a threshold for each class with enough labels" if view.threshold == "fitted-per-class" else "one threshold"
    return f"{what}, fitted on the {labels} validation labels (n/a where these lack positives or negatives)"


def _about_methods(records: Sequence[Result]) -> Iterator[str]:
    methods = [record.method for record in records]
    if cached := sorted({method.name for method in methods if method.cached_strong_views}):
        views = count(records[0].recipe.values["cached_strong_views"], "cached strong view")
        yield f"Approximation: {', '.join(cached)} saw {views} of each image, not fresh ones."
    yield from (mark.meaning for mark in MARKS if any(map(mark.applies, methods)))
    noted: dict[str, set[str]] = {}
    for method in methods:
        for note in method.notes:
            noted.setdefault(note.rstrip("."), set()).add(method.shown.title)
    yield from (f"Note on {', '.join(sorted(names))}: {note}." for note, names in sorted(noted.items()))


def _mishaps(records: Sequence[Result]) -> Iterator[str]:
    for status in ("failed", "declined"):
        stopped = Counter(
            f"{record.method.name} ({(record.reason or 'no reason given')[:160].rstrip('.')})"
            for record in records
            if record.status == status
        )
        if stopped:
            yield f"{count(stopped.total(), 'cell')} {status}: {some(sorted(stopped), 3)}."
    if conflicts := sorted({record.conflict for record in records if record.conflict}):
        yield f"Conflict: {some(conflicts, 3)}."
    yield from sorted({caution for record in records for caution in record.cautions})


def _explain_marks(rows: Sequence[Row], view: ReportOptions, within: str) -> Iterator[str]:
    entries = [entry for row in rows for entry in row.entries if entry.rank]
    if not entries:
        return
    yield "Best in bold, second underlined; raw and EMA weights are ranked apart."
    if any(entry.from_best for entry in entries):
        coverage = Coverage(entries, view.interval)
        yield (
            f"Against the best of each {within} (paired, with Šidák's correction for all pairs): ≈ equivalent, within "
            f"±{EQUIVALENT}; ? undecided; any other ranked entry is worse{coverage.proviso}."
        )
        yield from coverage.sentences(entry.from_best for entry in entries)
    elif all(len(entry.values) < 2 for entry in entries):
        yield NO_INTERVAL


def summary(
    conditions: Sequence[Condition], view: ReportOptions, rows: Sequence[Row] = (), metrics: Sequence[str] = ()
) -> str:
    """The data, the labels known, the model, the selection, the seeds, the tuning and the marks."""
    kinds_of_weights = {row.weights for row in rows if not row.is_quoted}
    selection = ["Epoch chosen on the test split" if view.rule.split == "test" else view.rule.caption]
    if kinds_of_weights == {"ema"}:
        selection.append("EMA weights")
    if _need_threshold(metrics):
        selection.append("F1 at fitted thresholds" if isinstance(view.threshold, str) else f"F1 at {view.threshold}")
    entries = [entry for row in rows for entry in row.entries]
    counts = {len(condition.seeds) for condition in conditions}
    has_spread = any(len(entry.values) > 1 and not entry.difference for entry in entries)
    seeds = "One seed" if counts == {1} else f"{'Mean ± s.d. over ' if has_spread else ''}{_span(counts)} seeds"
    sentences = [_data(conditions), _model(conditions), ", ".join(selection), f"{seeds}; {_tuning(conditions)}"]
    if any(entry.rank for entry in entries):
        sentences.append(
            f"Best in bold, second underlined{'; EMA is ranked apart' if len(kinds_of_weights) > 1 else ''}"
        )
    if verdicts := {entry.verdict for entry in entries if entry.from_best and entry.rank != 1}:
        meanings = {"equivalent": f"≈ (within ±{EQUIVALENT})", "undecided": "? (undecided)"}
        exceptions = " or ".join(meaning for verdict, meaning in meanings.items() if verdict in verdicts)
        coverage = Coverage(entries, view.interval)
        worse = f"rivals not marked {exceptions}" if exceptions else "all rivals"
        sentences.append(
            f"By {CONFIDENCE:.0%} intervals over {coverage.over}, {worse} are worse than the best{coverage.proviso}"
        )
    return " ".join(f"{sentence}." for sentence in sentences)


def _span(numbers: Iterable[float]) -> str:
    low, *_, high = sorted([*numbers] * 2)
    return f"{low:g}" if low == high else f"{low:g}–{high:g}"


def _data(conditions: Sequence[Condition]) -> str:
    shares: dict[tuple[str, str], list[float]] = {}
    for condition in conditions:
        shares.setdefault(condition.head[:2], []).append(float(f"{100 * condition.known_share:.2g}"))
    known = [f"{_span(per_cents)}%" for per_cents in shares.values()]
    if len(shares) > 1:
        places = without_common_parts(list(shares))
        known = [f"{share} ({', '.join(place)})" for share, place in zip(known, places, strict=True)]
    labels = f"{in_words(known)} of training labels known"
    if len({dataset for dataset, _ in shares}) > 1:
        return labels
    data = conditions[0].first.dataset
    return f"{data.train_images:,} training and {data.test_images:,} test images, {data.classes:,} classes; {labels}"


def _model(conditions: Sequence[Condition]) -> str:
    def training(record: Result) -> str:
        freeze, is_pretrained = record.recipe.values["freeze"], record.backbone.weights_hash != "none"
        if freeze == "all":
            return "frozen" if is_pretrained else "untrained and frozen"
        return "fine-tuned" if is_pretrained else "trained from scratch" if freeze == "none" else "not pretrained"

    records = [record for condition in conditions for record in condition.records]
    backbones = in_words(map(backbone_title, dict.fromkeys(record.backbone.name for record in records)))
    epochs = {record.recipe.shared_values["epochs"] for record in records if not record.is_solved}
    length = "no gradient step" if not epochs else "1 epoch" if epochs == {1} else f"{_span(epochs)} epochs"
    if backbones == "features":
        return f"The data's own features, {length}"
    return f"{backbones}, {in_words(map(training, records))}, {length}"


def _tuning(conditions: Sequence[Condition]) -> str:
    if tunings := [record.tuning for condition in conditions for record in condition.records if record.tuning]:
        budgets = {tuning.trials for tuning in tunings if tuning.trials}
        partly = "" if all(record.tuning for condition in conditions for record in condition.records) else "partly "
        return partly + (f"tuned on validation with {_span(budgets)} trials" if budgets else "tuned elsewhere")
    sizes = {len(trials) for condition in conditions for row in condition.trials.values() for trials in row.values()}
    return "no tuning" if sizes == {1} else f"best of {_span(sizes)} trials for each seed"
