"""Scoring a cell and writing its record. The test labels and the hidden ones are read here, never in training."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ..base.files import write_whole
from ..base.labels import Labels, dense_rows
from ..models.network import Network
from ..planning.cells import Cell
from ..planning.inputs import visible_entries
from ..planning.search import Request
from ..results.metrics import calibration_metrics, defined, evaluate, mean_average_precision
from ..results.records import CHECKPOINT, LOG, now, write_record
from ..results.runs import Listing
from ..results.schema import Evaluation, Record, Status, Weights
from ..results.score_files import HEADS, pack_classes, pack_labels, scores_name, write_arrays, write_labels
from ..results.selection import RULES, WEIGHTS, partial_criteria, tuning_merit
from ..tracking.cells import curve_points
from ..tracking.live import Curve
from ..training.contract import Failure
from ..training.reports import Reports


class Event(NamedTuple):
    """News of a cell: how far it is, and its status once it has one."""

    cell_id: str
    progress: float
    status: Status | None = None
    reason: str = ""
    curve: Curve | None = None


Listener = Callable[[Event], None]


def label_files(cell: Cell, out: Path) -> list[str]:
    """Store the labels of the cell's scores, unless another cell has. Gives the files' names."""
    data, rows = cell.data, cell.mask.validation_rows
    files = [pack_labels("test/labels", data.dataset.test.labels)] if cell.sees_test else []
    files.append(pack_classes(data.dataset.classes, data.class_groups))
    files += data.test_image_arrays() if cell.sees_test else []
    if len(rows):
        visible, clean = cell.mask.visible[rows], data.dataset.train.labels[rows]
        files += [pack_labels("validation/labels", visible), pack_labels("validation/clean_labels", clean)]
        if isinstance(entries := visible_entries(visible, clean), np.ndarray):
            files.append({"validation/visible": entries})
    return [write_labels(out, arrays) for arrays in files]


def listings(requests: Sequence[Request], out: Path) -> list[Listing]:
    """What a run says of its requests. Groups of classes or of test images may have changed since a cell trained."""
    masks = {request.cell.mask: request.cell for request in requests}
    files = {mask: label_files(cell, out) for mask, cell in masks.items()}
    return [request.listing().model_copy(update={"label_files": files[request.cell.mask]}) for request in requests]


class Scorekeeper:
    """A cell's `Observer`. Under DDP each rank has one, and only the leader's is `active`."""

    def __init__(self, cell: Cell, out: Path, tell: Listener = lambda event: None, active: bool = True) -> None:
        self._cell, self._folder, self._tell, self._active = cell, cell.folder(out), tell, active
        self._epochs: list[dict[str, Any]] = []
        self._evaluations: list[Evaluation] = []
        self._scores: dict[str, np.ndarray] = {}
        self._heads: dict[str, np.ndarray] = {}
        self._published = -1
        self._exit_code: int | None = None

    def trained(self, epoch: int, loss: float, order: np.ndarray, reports: Reports) -> None:
        """The masks of `reports` mark the labels that the method flipped or ignored, with their rows in `order`."""
        summary: dict[str, Any] = {"epoch": epoch, "loss": loss}
        if reports.scalars:
            summary["scalars"] = reports.means()
        if reports.masks and self._active and self._hidden is not None:
            hidden = self._hidden.take(order, axis=0)
            was_hidden, positive = hidden != 0, hidden == 1
            summary["hidden_positives"] = int(np.count_nonzero(positive))
            for kind, reported in reports.masks.items():
                mask = reported.cpu().numpy()
                summary[kind] = int(np.count_nonzero(mask & was_hidden))
                summary[f"{kind}_positives"] = int(np.count_nonzero(mask & positive))
        self._epochs.append(summary)

    @cached_property
    def _hidden(self) -> np.ndarray | None:
        """The training labels that the setting hid, if it hid any."""
        mask = self._cell.mask
        hidden = dense_rows(self._cell.data.dataset.train.labels[mask.training_rows] - mask.labels, slice(None))
        return hidden if hidden.any() else None

    @cached_property
    def _validation_labels(self) -> tuple[Labels, Labels]:
        """As the setting left them, and clean."""
        rows = self._cell.mask.validation_rows
        return self._cell.mask.visible[rows], self._cell.data.dataset.train.labels[rows]

    def scored(
        self, epoch: int, weights: Weights, logits: Mapping[str, np.ndarray], network: Network
    ) -> Failure | None:
        if not self._active:
            return None
        cell, data = self._cell, self._cell.data
        evaluation = Evaluation(epoch=epoch, weights=weights, test={})
        if "test" in logits:
            groups = data.class_groups if data.dataset.class_groups else None
            tested = logits["test"], data.dataset.test.labels
            evaluation.test = defined(evaluate(*tested, groups=groups) | calibration_metrics(*tested))
        if "validation" in logits:
            visible, clean = self._validation_labels
            criteria = partial_criteria(logits["validation"][visible_entries(visible, clean)], visible)
            if cell.sees_test or cell.mask.description.fold:  # the search of --tune sees no hidden label
                criteria["clean_mAP"] = mean_average_precision(logits["validation"], clean)
            evaluation.validation = defined(criteria)
        self._evaluations.append(evaluation)
        if cell.keeps_scores:
            self._keep(evaluation, logits, _linear_head(network) if cell.sees_test else {})
        is_early, merit = len(self._evaluations) == 1 and epoch + 1 < cell.recipe.epochs, tuning_merit(evaluation)
        if is_early and cell.stop_below and merit < cell.stop_below:
            return Failure("pruned", f"it scored {merit:.2f}, and needed {cell.stop_below:.2f} to go on")
        return None

    def _keep(self, evaluation: Evaluation, logits: Mapping[str, np.ndarray], head: Mapping[str, np.ndarray]) -> None:
        """The logits and the head of each evaluation that some rule picks. Trials and winners stand for their end."""
        rules = RULES.values() if self._cell.sees_test and not self._cell.tuning else [RULES["last"]]
        picked = [item for rule in rules for kind in WEIGHTS if (item := rule.epoch(self._evaluations, kind))]
        for kept, arrays in ((self._scores, logits), (self._heads, head)):
            kept.update({scores_name(name, evaluation): values for name, values in arrays.items()})
            for name in kept.keys() - {scores_name(name, item) for item in picked for name in arrays}:
                del kept[name]

    def publish(self) -> None:
        """The epochs that have not been passed on yet: after resuming, also those of the checkpoint."""
        if self._active and self._cell.sees_test:
            epochs = [item for item in self._epochs if item["epoch"] > self._published]
            points = curve_points(epochs, [item for item in self._evaluations if item.epoch > self._published])
            self._tell(Event(self._cell.id, 0.0, curve=Curve(points, self._exit_code)))
            self._published = max(points, default=self._published)

    def finished(self, details: Mapping[str, Any]) -> bool:
        try:
            files = label_files(self._cell, self._folder.parents[1]) if self._scores else []
            if self._heads:
                write_arrays(self._folder / HEADS, self._heads)
            self._write("done", None, {**details, "label_files": files}, self._scores or None)
        except OSError as error:
            self.stopped(Failure.of(error))
            return False
        self._exit_code = 0
        self._tell(Event(self._cell.id, 1.0, "done"))
        return True

    def stopped(self, failure: Failure) -> None:
        if not self._cell.sees_test and failure.status == "failed" and failure.is_methods:  # these values are no good
            failure = dataclasses.replace(failure, status="pruned")
        try:
            if failure.status == "pruned" and self._active:
                (self._folder / CHECKPOINT).unlink(missing_ok=True)
            if failure.status == "failed" and self._active:
                losses = [f"epoch {item['epoch']}: loss {item['loss']:.6g}" for item in self._epochs]
                log = "\n".join([self._cell.title, *losses, failure.reason, failure.log])
                write_whole(self._folder / LOG, log.encode(errors="replace"))
            self._write(failure.status, failure.reason, {})
        except OSError:
            pass  # on a full disk the grid still hears the reason, and a cell with no record runs again
        self._exit_code = int(failure.status == "failed")
        self._tell(Event(self._cell.id, 1.0, failure.status, failure.reason))

    def _write(self, status: Status, reason: str | None, details: Mapping[str, Any], arrays: Any = None) -> None:
        if self._active:
            record = Record(
                **dict(self._cell.info()),
                status=status,
                reason=reason,
                written=now(),
                epochs=self._epochs,
                evaluations=self._evaluations if status in ("done", "pruned") else [],
                **details,
            )
            write_record(self._folder, record, arrays)
            if status != "failed":
                (self._folder / LOG).unlink(missing_ok=True)

    def state_dict(self) -> dict[str, Any]:
        return {
            "epochs": self._epochs,
            "evaluations": [item.model_dump() for item in self._evaluations],
            "scores": {name: torch.from_numpy(values) for name, values in self._scores.items()},
            "heads": {name: torch.from_numpy(values) for name, values in self._heads.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._epochs = list(state["epochs"])
        self._evaluations = list(map(Evaluation.model_validate, state["evaluations"]))
        self._scores = {name: values.numpy() for name, values in state["scores"].items()}
        self._heads = {name: values.numpy() for name, values in state.get("heads", {}).items()}


def _linear_head(network: Network) -> dict[str, np.ndarray]:
    """Its weights, if nothing else of the network trains. They are small, and spare an export its training."""
    if network.stages is not None or network.head is not None:
        return {}
    return {name: tensor.detach().to("cpu", copy=True).numpy() for name, tensor in network.state_dict().items()}
