"""Scoring a cell and writing its record. The test labels and the hidden ones are read here, never in training."""

from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from types import EllipsisType
from typing import Any

import numpy as np
import torch

from ..base.files import atomic_write
from ..base.labels import Labels, dense_rows
from ..planning.cells import Cell
from ..results.metrics import evaluate, mean_average_precision
from ..results.records import LOG, now, write_record
from ..results.rescoring import pack_classes, pack_labels, scores_name
from ..results.schema import Evaluation, Record, Status, Weights
from ..results.selection import RULES, WEIGHTS, partial_criteria
from ..training.contract import Failure

Settled = Callable[[Cell, Status, str], None]
"""Told a cell's status and the reason for it."""


def visible_entries(visible: Labels, clean: Labels) -> np.ndarray | EllipsisType:
    """Sparse validation scores follow the clean labels. This picks those of the visible ones."""
    return ... if isinstance(clean, np.ndarray) else abs((clean + visible).data) == 2


class Scorekeeper:
    """A cell's `Observer`. Under DDP each rank has one, and only the leader's is `active`."""

    def __init__(self, cell: Cell, out: Path, settled: Settled, active: bool = True) -> None:
        self._cell, self._folder, self._settled, self._active = cell, cell.folder(out), settled, active
        self._epochs: list[dict[str, Any]] = []
        self._evaluations: list[Evaluation] = []
        self._scores: dict[str, np.ndarray] = {}

    def trained(self, epoch: int, loss: float, order: np.ndarray, reports: Mapping[str, np.ndarray]) -> None:
        """`reports` mark the labels that the method flipped or ignored, with their rows in `order`."""
        summary: dict[str, Any] = {"epoch": epoch, "loss": loss}
        if reports and self._active and self._hidden is not None:
            hidden = self._hidden.take(order, axis=0)
            was_hidden, positive = hidden != 0, hidden == 1
            summary["hidden_positives"] = int(np.count_nonzero(positive))
            for kind, mask in reports.items():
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

    @cached_property
    def _visible_entries(self) -> np.ndarray | EllipsisType:
        return visible_entries(*self._validation_labels)

    def scored(self, epoch: int, weights: Weights, logits: Mapping[str, np.ndarray]) -> None:
        if not self._active:
            return
        data = self._cell.data
        groups = data.class_groups if data.dataset.class_groups else None
        test = evaluate(logits["test"], data.dataset.test.labels, groups=groups)
        evaluation = Evaluation(epoch=epoch, weights=weights, test=dict(test))
        if "validation" in logits:
            visible, clean = self._validation_labels
            criteria = partial_criteria(logits["validation"][self._visible_entries], visible)
            evaluation.validation = {**criteria, "clean_mAP": mean_average_precision(logits["validation"], clean)}
        self._evaluations.append(evaluation)
        self._scores |= {scores_name(split, evaluation): values for split, values in logits.items()}
        # Scores are kept for the evaluations that some rule picks.
        picked = [rule.epoch(self._evaluations, kind) for rule in RULES.values() for kind in WEIGHTS]
        wanted = {scores_name(split, item) for item in picked if item for split in logits}
        self._scores = {name: values for name, values in self._scores.items() if name in wanted}

    def finished(self, details: Mapping[str, Any]) -> bool:
        data = self._cell.data
        arrays = self._scores | pack_labels("test/labels", data.dataset.test.labels)
        arrays |= pack_classes(data.dataset.classes, data.class_groups)
        if len(self._cell.mask.validation_rows):
            visible, clean = self._validation_labels
            arrays |= pack_labels("validation/labels", visible) | pack_labels("validation/clean_labels", clean)
            if isinstance(self._visible_entries, np.ndarray):
                arrays["validation/visible"] = self._visible_entries
        try:
            self._write("done", None, details, arrays)
        except OSError as error:
            self.stopped(Failure.of(error))
            return False
        self._settled(self._cell, "done", "")
        return True

    def stopped(self, failure: Failure) -> None:
        try:
            if failure.status == "failed" and self._active:
                losses = [f"epoch {item['epoch']}: loss {item['loss']:.6g}" for item in self._epochs]
                with atomic_write(self._folder / LOG) as log:
                    log.write(
                        "\n".join([self._cell.title, *losses, failure.reason, failure.log]).encode(errors="replace")
                    )
            self._write(failure.status, failure.reason, {})
        except OSError:
            pass  # on a full disk the grid still hears the reason, and a cell with no record runs again
        self._settled(self._cell, failure.status, failure.reason)

    def _write(self, status: Status, reason: str | None, details: Mapping[str, Any], arrays: Any = None) -> None:
        if self._active:
            record = Record(
                **dict(self._cell.description()),
                status=status,
                reason=reason,
                written=now(),
                epochs=self._epochs,
                evaluations=self._evaluations if status == "done" else [],
                **details,
            )
            write_record(self._folder, record, arrays)
            if status != "failed":
                (self._folder / LOG).unlink(missing_ok=True)

    def state_dict(self) -> dict[str, Any]:
        scores = {name: torch.from_numpy(values) for name, values in self._scores.items()}
        return {
            "epochs": self._epochs,
            "evaluations": [item.model_dump() for item in self._evaluations],
            "scores": scores,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._epochs, self._evaluations = (
            list(state["epochs"]),
            list(map(Evaluation.model_validate, state["evaluations"])),
        )
        self._scores = {name: values.numpy() for name, values in state["scores"].items()}
