"""The one place that knows mmengine's Runner."""

import tempfile
import uuid
from collections.abc import Iterator
from typing import Any

from mmengine.hooks import Hook
from mmengine.optim import OptimWrapperDict
from mmengine.runner import Runner

from .cohort import Cohort
from .preemption import saving_at_sigterm
from .streams import Batch

_DEFAULT_HOOKS = ("runtime_info", "timer", "sampler_seed", "logger", "param_scheduler", "checkpoint")


def run_cohort(cohort: Cohort) -> None:
    """Train until each of the cohort's cells has finished or stopped."""
    if not cohort.learners:
        return
    with tempfile.TemporaryDirectory(prefix="plbench-") as scratch, saving_at_sigterm():
        runner = _CohortRunner(
            model=cohort,
            work_dir=scratch,
            train_dataloader=_Loader(cohort),
            train_cfg={"by_epoch": True, "max_epochs": max(learner.recipe.epochs for learner in cohort.learners)},
            # Optimisers, schedules, EMAs and checkpoints belong to the cells: a shared one leaks between them.
            optim_wrapper=OptimWrapperDict(),
            default_hooks=dict.fromkeys(_DEFAULT_HOOKS),
            custom_hooks=[_EpochHook()],
            log_level="ERROR",
            experiment_name=uuid.uuid4().hex,  # Runners of one name share their logger
        )
        try:
            runner.train_loop._epoch = cohort.first_epoch
            runner.train()
        finally:
            runner.close()


class _Loader:
    dataset = ()

    def __init__(self, cohort: Cohort) -> None:
        self._cohort = cohort

    def __len__(self) -> int:
        return self._cohort.stream.steps_per_epoch

    def __iter__(self) -> Iterator[Batch]:
        return self._cohort.batches()


class _EpochHook(Hook):
    def before_train_epoch(self, runner: Any) -> None:
        runner.model.begin_epoch(runner.epoch)

    def after_train_epoch(self, runner: Any) -> None:
        runner.model.end_epoch()
        for learner in runner.model.active:
            learner.spec.observer.publish()  # the epoch's curves, for W&B
        runner.train_loop.stop_training = not runner.model.learners


class _CohortRunner(Runner):
    """A Runner that leaves the process, the device and the weights as it finds them."""

    def setup_env(self, env_cfg: Any) -> None:
        self._rank, self._world_size, self._timestamp = 0, 1, "cohort"

    def set_randomness(self, seed: Any, **options: Any) -> None:
        self._seed, self._deterministic = seed, False

    def wrap_model(self, model_wrapper_cfg: Any, model: Cohort) -> Cohort:
        return model

    def build_visualizer(self, visualizer: Any = None) -> None:
        """Nothing is drawn, and building one would import matplotlib."""

    def _init_model_weights(self) -> None:
        """The Runner's own would wipe pretrained weights."""

    def _log_env(self, env_cfg: Any) -> None:
        """The Runner's own calls a compiler."""

    def dump_config(self) -> None:
        """Records hold the configuration."""

    def close(self) -> None:
        """Release the open file and the singletons that each Runner would keep for good."""
        for handler in self.logger.handlers:
            handler.close()
        for singleton in (self.logger, self.message_hub, self.default_scope):
            type(singleton)._instance_dict.pop(singleton.instance_name, None)
        self.model = self._train_loop = self._train_dataloader = None
