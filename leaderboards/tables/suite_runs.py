"""Runs of a suite: joining its parts, and finding how they depart from its declaration."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from plbench.base.errors import some
from plbench.base.hashing import digest
from plbench.results.metrics import DEFAULT_THRESHOLD
from plbench.results.runs import Run
from plbench.results.schema import Result
from plbench.suites.suite_files import built_in_suites, open_suite

from ..papers import heading
from .model import ReportOptions


def merge_runs(manifests: Iterable[Run], records: Mapping[str, Result]) -> list[Run]:
    """Narrowed runs of a suite fill one table, if they changed it alike and agree on data, weights and code."""
    runs: list[Run] = []
    for part in sorted(manifests, key=lambda item: (item.name, item.written)):
        place = next((place for place, run in enumerate(runs) if _fit(run, part)), None)
        if place is None:
            runs.append(part)
            continue
        run = runs[place]
        slots = {slot.key: slot for slot in run.slots}
        for slot in part.slots:  # the later plan wins, unless only the earlier has results
            earlier = slots.get(slot.key)
            if not earlier or any(map(records.get, slot.cells)) or not any(map(records.get, earlier.cells)):
                slots[slot.key] = slot
        both = {"datasets": run.datasets | part.datasets, "versions": run.versions | part.versions}
        runs[place] = run.model_copy(update={"slots": list(slots.values()), **both})
    return runs


def _fit(run: Run, part: Run) -> bool:
    return (
        (run.name, run.built_in, run.changes) == (part.name, part.built_in, part.changes)
        and run.suite == part.suite
        and all(run.versions.get(name, own) == own for name, own in part.versions.items())
        and all(run.datasets.get(name, own).hash == own.hash for name, own in part.datasets.items())
    )


def title_suffix(run: Run, runs: Sequence[Run]) -> str:
    """What tells this run from the others of its suite."""

    def facets(own: Run) -> dict[str, str]:
        hashes = {f"{name} data": data.hash for name, data in own.datasets.items()} | own.versions
        return {name: value[:8] for name, value in hashes.items()} | {
            "declaration": digest(own.suite.model_dump_json())[:8]
        }

    others = [other for other in runs if other.name == run.name and other is not run]
    alike = [facets(other) for other in others if other.changes == run.changes]
    differing = [
        f"{name} {own}" for name, own in facets(run).items() if any(item.get(name, own) != own for item in alike)
    ]
    return f" [{'; '.join([*run.changes, *differing]) or 'as declared'}]" if others else ""


def departures(run: Run, records: Sequence[Result], view: ReportOptions) -> list[str]:
    """All that this run did otherwise than its suite declares. More seeds and more rows change nothing."""
    suite, slots = run.suite, run.slots
    found = list(run.changes)
    if run.built_in:  # a user's suite may name its data by a path
        found += _against("data", suite.datasets, [slot.dataset for slot in slots])
        found += [f"{name} is not the official split" for name, own in run.datasets.items() if own.official is False]
        masks = [(slot.dataset, note) for slot in slots if slot.mask for note in slot.mask.notes]
        found += [f"the blocks of {name} are not the paper's own" for name, note in masks if "reconstructed" in note]
        found += _against("setting", suite.settings, [slot.setting for slot in slots])
    if not any(change.startswith(("recipe ", "backbone ")) for change in run.changes):
        found += _against(
            "backbone", [name.lower() for name in suite.backbones], [s.backbone for s in slots if s.backbone]
        )
    for dataset in dict.fromkeys(slot.dataset for slot in slots):
        if shares := [slot.proportion for slot in slots if slot.dataset == dataset and slot.proportion]:
            found += _against("proportion", suite.proportions_on(dataset), shares)
    ran = {slot.row for slot in slots}
    if left_out := [row.label for row in suite.all_rows if row.label not in ran]:
        found.append(f"without {some(left_out, 12)}")
    for record in records:
        backbone, origin = record.backbone, record.origin
        if run.built_in and backbone.weights_hash == "none":
            found.append(f"{backbone.name} is not pretrained")
        elif origin.weights:
            found.append(f"{backbone.name} has weights from a local file")
    if view.weights not in (None, suite.weights):
        found.append(f"{view.weights} weights")
    if run.built_in and suite.rows:
        declared = open_suite(run.name).grid.select if run.name in built_in_suites() else None
        found += [f"the selection rule {view.rule.name}"] * (view.rule.name not in (declared or "last", "oracle"))
        found += [f"the threshold {view.threshold}"] * (view.threshold != DEFAULT_THRESHOLD)
    return list(dict.fromkeys(found))


def _against(kind: str, declared: Sequence[Any], ran: Sequence[Any]) -> list[str]:
    if set(declared) == set(ran):
        return []
    if set(ran) < set(declared):
        return [f"{kind} {', '.join(heading(value) for value in declared if value in ran)} only"]
    return [f"{kind} {', '.join(map(heading, dict.fromkeys(ran)))}, not {', '.join(map(heading, declared))}"]
