"""A cohort in training: cells that see the same batches, and share nothing else."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..results.schema import Weights
from . import hooks, preemption
from .building import SolvedOn
from .checkpoint import load_checkpoint, save_checkpoint
from .contract import Failure, LearnerSpec, contained, make_step
from .diagnosis import diagnose, diverged
from .hardware import OutOfMemory, environment
from .learner import Learner
from .stack import build_stacks
from .streams import Batch, Stream

# Checkpoints are written whenever that keeps their cost under this share of the training time.
_CHECKPOINT_SHARE = 0.01
_LEAST_SECONDS_WITHIN_EPOCH = 10


class Cohort(nn.Module):
    """The Runner's model. Its learners are not submodules, so the Runner can neither wrap nor re-initialise them."""

    def __init__(
        self, stream: Stream, specs: Sequence[LearnerSpec], advance: Callable[[LearnerSpec, float], None]
    ) -> None:
        super().__init__()
        self.stream, self.ranks, self._advance = stream, stream.ranks, advance
        solved_on: SolvedOn = {}
        self.learners = [learner for spec in specs if (learner := self._start(spec, solved_on))]
        self._score_as_built()
        self.first_epoch = min((learner.epochs_done for learner in self.learners), default=0)
        self.epoch, self.active, self._trainers = self.first_epoch, list[Learner](), list[Any]()
        self._stepping: list[Learner] = []
        self._saved_at, self._saving_seconds = time.monotonic(), 0.005 * len(specs)
        self._finish([learner for learner in self.learners if learner.epochs_done == learner.recipe.epochs])

    def _start(self, spec: LearnerSpec, solved_on: SolvedOn) -> Learner | None:
        learner, failure, state = None, None, None
        try:
            with contained():
                learner = Learner(spec, self.stream, solved_on)
            state = load_checkpoint(spec.checkpoint) if self.ranks.leads else None
        except Exception as error:
            failure = Failure.of(error)
        if (state := self.ranks.from_leader(state)) and learner:
            try:
                learner.load_state_dict(state)
            except Exception as error:
                failure = Failure.of(error)
                spec.checkpoint.unlink(missing_ok=True)  # or every retry would fail on it too
        if failure := self.ranks.first(failure):
            self._stop(spec, failure)
            return None
        assert learner is not None
        learner.join_ranks()
        self._advance(spec, learner.epochs_done / spec.recipe.epochs)
        return learner

    def _score_as_built(self) -> None:
        """A method that trains nothing is at its last epoch from the start."""
        learners = [learner for learner in self.learners if not (learner.spec.method.trains or learner.epochs_done)]
        began = time.monotonic() - sum(learner.seconds for learner in learners)  # their solves share work too
        for learner in learners:
            learner.epochs_done = learner.recipe.epochs
        self._score(learners)
        for learner in self._without_failures(learners):
            learner.seconds = (time.monotonic() - began) / len(learners)

    def begin_epoch(self, epoch: int) -> None:
        """A cell that resumed further on sits out the epochs and the steps that it has finished."""
        self.epoch, self._began = epoch, time.monotonic()
        self.active = [learner for learner in self.learners if learner.epochs_done == epoch]
        self._step = min((learner.steps_done for learner in self.active), default=0)
        for learner in self.active:
            hooks.before_epoch(learner, epoch)

    def batches(self) -> Iterator[Batch]:
        if self.active:
            needs = {learner.need for learner in self.active}
            for batch in self.stream.training_batches(self.epoch, needs, self._step):
                yield batch
                if all(learner.failure for learner in self.active):
                    return

    def _trainers_of(self, learners: list[Learner]) -> list[Any]:
        """Stacks of those that train only a classifier, and the others alone."""
        if learners != self._stepping:
            self._stepping = self._trainers = learners
            if self.stream.backbone.trained is None and self.ranks.size == 1:
                _, height, width = self.stream.spec.backbone.map_shape
                stacks = build_stacks([learner for learner in learners if learner.is_linear], height * width)
                self._trainers = [*stacks, *(learner for learner in learners if not learner.is_linear)]
        return self._trainers

    def train_step(self, batch: Batch, optim_wrapper: object = None) -> dict[str, Tensor]:
        stepping = [learner for learner in self.active if learner.steps_done == self._step]
        step = make_step(self.stream, batch, self.epoch, self._step, [learner.labels for learner in self.active])
        self._step += 1
        for trainer in self._trainers_of(stepping):
            if not (isinstance(trainer, Learner) and trainer.failure):
                trainer.train_step(step)
        for learner in stepping:
            hooks.after_step(learner, step)
            if learner.failure and learner.failure.out_of_memory:
                raise OutOfMemory(learner.failure)
            learner.steps_done += 1
            self._advance(learner.spec, (step.number + 1) / (learner.recipe.epochs * learner.steps_per_epoch))
        if self._step < self.stream.steps_per_epoch:  # or else the epoch's end follows
            self._save_if_due([learner for learner in stepping if not learner.failure], _LEAST_SECONDS_WITHIN_EPOCH)
        return {}

    def end_epoch(self) -> None:
        order = self.stream.order(self.epoch)
        for learner in self._without_failures(self.active):
            for network in learner.all_networks():
                self.ranks.average_buffers(network)
            learner.failure = self.ranks.first(None if learner.is_finite() else diagnose(learner))
            hooks.after_epoch(learner, self.epoch)
        for learner in self._without_failures(self.active):
            learner.spec.observer.trained(self.epoch, learner.losses.mean().item(), order, learner.reports)
            learner.reports.load({}, {})
            learner.epochs_done, learner.steps_done = learner.epochs_done + 1, 0
        self._score([learner for learner in self._without_failures(self.active) if _scoring_is_due(learner)])
        healthy = self._without_failures(self.active)
        for learner in healthy:
            learner.seconds += (time.monotonic() - self._began) / len(healthy)
        self._began = time.monotonic()
        self._finish([learner for learner in healthy if learner.epochs_done == learner.recipe.epochs])
        self._save_if_due([learner for learner in healthy if learner in self.learners], least_seconds=0)

    def _without_failures(self, learners: Sequence[Learner]) -> list[Learner]:
        for learner in learners:
            if learner.failure and learner in self.learners:
                self.learners.remove(learner)
                self._stop(learner.spec, learner.failure)
        return [learner for learner in learners if not learner.failure]

    @staticmethod
    def _stop(spec: LearnerSpec, failure: Failure) -> None:
        if failure.out_of_memory:
            raise OutOfMemory(failure)
        spec.observer.stopped(failure)

    def _logits(self, part: str, wanted: Sequence[tuple[Learner, Weights]]) -> Iterator[tuple[np.ndarray, int, Tensor]]:
        """For each of this rank's batches and each (learner, weights): positions, place in `wanted`, and logits."""
        for learner, _ in wanted:
            learner.network.eval()
        needs = {learner.need.in_scoring for learner, _ in wanted}
        for batch in self.stream.scoring_batches(part, needs) if wanted else ():
            for place, (learner, weights) in enumerate(wanted):
                with contained():
                    logits = learner.predict(weights, batch)["logits"]
                yield batch.positions, place, logits
        for learner, _ in wanted:
            learner.network.train()

    def _score(self, learners: Sequence[Learner]) -> None:
        wanted = [(learner, weights) for learner in learners for weights in learner.networks()]
        scores: list[dict[str, np.ndarray]] = [{} for _ in wanted]
        for name, part in self.stream.spec.parts.items():
            if name == "train":
                continue
            pieces: list[list[tuple[int, np.ndarray]]] = [[] for _ in wanted]
            for positions, place, logits in self._logits(name, wanted):
                pieces[place].append((int(positions[0]), part.kept(positions, logits.float().cpu().numpy())))
            for place in range(len(wanted)):
                ordered = sorted(piece for share in self.ranks.from_all(pieces[place]) for piece in share)
                scores[place][name], pieces[place] = np.concatenate([logits for _, logits in ordered]), []
        for (learner, weights), by_part in zip(wanted, scores, strict=True):
            if all(np.isfinite(logits).all() for logits in by_part.values()):
                network = learner.networks()[weights]
                verdict = learner.spec.observer.scored(learner.epochs_done - 1, weights, by_part, network)
                learner.failure = learner.failure or self.ranks.from_leader(verdict)
            else:
                learner.failure = diverged(learner.epochs_done - 1)

    def _priors(self, learners: Sequence[Learner]) -> dict[Learner, list[float]]:
        """The mean predicted probability of each class over the training images."""
        totals = [np.zeros(learner.spec.labels.shape[1]) for learner in learners]
        for _, place, logits in self._logits("train", [(learner, "raw") for learner in learners]):
            totals[place] += logits.sigmoid().cpu().numpy().sum(axis=0, dtype=np.float64)
        return {
            learner: (np.sum(self.ranks.from_all(total), axis=0) / learner.spec.labels.shape[0]).tolist()
            for learner, total in zip(learners, totals, strict=True)
        }

    def _finish(self, learners: Sequence[Learner]) -> None:
        priors = self._priors([learner for learner in learners if learner.spec.gives_prior])
        for learner in learners:
            spec = learner.spec
            if spec.keep_checkpoint and self.ranks.leads:
                save_checkpoint(spec.checkpoint, learner.state_dict())
            steps = learner.epochs_done * learner.steps_per_epoch if spec.method.trains else 0
            details = {
                "prior": priors.get(learner),
                "environment": environment(self.stream.device, self.stream.precision, self.ranks.size)
                | {"loss": learner.loss_path},
                "cost": {"seconds": round(learner.seconds, 3), "steps": steps},
            }
            self.learners.remove(learner)
            if spec.observer.finished(details) and not spec.keep_checkpoint and self.ranks.leads:
                spec.checkpoint.unlink(missing_ok=True)

    def _save_if_due(self, learners: Sequence[Learner], least_seconds: float) -> None:
        began = time.monotonic()
        is_due = began - self._saved_at >= max(least_seconds, self._saving_seconds / _CHECKPOINT_SHARE)
        if not self.ranks.from_leader(is_due or preemption.is_requested()):
            return
        for learner in learners:
            learner.seconds += (began - self._began) / len(learners)
            with self.ranks.averaged_buffers(learner.all_networks()):
                if self.ranks.leads and learner.is_finite():
                    save_checkpoint(learner.spec.checkpoint, learner.state_dict())
        self._saved_at = self._began = time.monotonic()
        self._saving_seconds = self._saved_at - began
        preemption.acknowledge()


def _scoring_is_due(learner: Learner) -> bool:
    return learner.epochs_done == learner.recipe.epochs or learner.epochs_done % learner.recipe.evaluate_every == 0
