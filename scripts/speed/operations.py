"""The tensor operations in one step of the trials of each method. Any release can run this file by its path.

python operations.py METHOD,METHOD ARGUMENTS_OF_PLBENCH_RUN
"""

import json
import sys
from contextlib import suppress
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

from torch.utils._python_dispatch import TorchDispatchMode

from plbench.tools import cli
from plbench.training.cohort import Cohort

_EPOCH, _STEP = 1, 3
"""By then every method is at work, and its epoch is under way."""


class _Counted(BaseException):
    """Ends the run. It is no cell's failure."""


class _Counter(TorchDispatchMode):
    operations = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operations += 1
        return function(*args, **(kwargs or {}))


def count(method: str, arguments: list[str]) -> int:
    counter, train_step, steps = _Counter(), Cohort.train_step, list[int]()

    def counted_step(cohort: Cohort, *given: Any, **keywords: Any) -> Any:
        if cohort.active[0].spec.method.name == method:  # and not its first stage
            steps.append(cohort.epoch)
        if steps.count(_EPOCH) <= _STEP:
            return train_step(cohort, *given, **keywords)
        with counter:
            train_step(cohort, *given, **keywords)
        raise _Counted

    with TemporaryDirectory() as out, mock.patch.object(Cohort, "train_step", counted_step), suppress(_Counted):
        sys.exit(cli.main(["run", "--methods", method, *arguments, "--set=epochs=2", "--devices=cpu", "--out", out]))
    return counter.operations


if __name__ == "__main__":
    print(json.dumps({method: count(method, sys.argv[2:]) for method in sys.argv[1].split(",")}))
