"""A long epoch survives pre-emption: checkpoints within it, by time and on Slurm's signals, resume exactly."""

import os
import signal
import subprocess
import sys

import pytest
import torch

from plbench.launch.node import saving_on_signals
from plbench.results.reading import read_results
from plbench.training import cohort as cohort_module
from plbench.training.cohort import Cohort
from tests.helpers import PROBE, checkpoints, tiny_grid

METHODS = ["apl", "ll-cp", "plcl", "role", "sr-st"]
OPTIONS = {"overrides": {"epochs": 2, "batch_size": 8, "dropout": 0.2}, "keep_checkpoints": True}


class Requeued(BaseException):
    pass


def after_step(monkeypatch, number, action):
    step = Cohort.train_step

    def step_and_act(self, *arguments, **options):
        result = step(self, *arguments, **options)
        if self.epoch * self.stream.steps_per_epoch + self._step == number:
            action()
        return result

    monkeypatch.setattr(Cohort, "train_step", step_and_act)


def steps_saved(out):
    return sorted(state["schedule"]["step"] for state in checkpoints(out).values())


def assert_same_training(first, second):
    states, expected = checkpoints(first), checkpoints(second)
    for cell, state in states.items():
        for part in ("weights", "ema", "method"):
            torch.testing.assert_close(expected[cell][part], state[part], rtol=0, atol=0)
    assert states and [record.epochs for record in read_results([first])] == [
        record.epochs for record in read_results([second])
    ]


@pytest.mark.parametrize("arguments", [{}, PROBE], ids=["images", "stacked"])
def test_cells_that_stopped_at_different_steps_of_an_epoch_resume_exactly(tmp_path, monkeypatch, arguments):
    def stop():
        raise KeyboardInterrupt

    tiny_grid(tmp_path / "straight", METHODS, **OPTIONS, **arguments)
    for methods, step in ((METHODS[:2], 10), (METHODS[2:], 8)):  # an epoch has six
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(cohort_module, "_CHECKPOINT_SHARE", 1e9)
            patch.setattr(cohort_module, "_LEAST_SECONDS_WITHIN_EPOCH", 0)
            after_step(patch, step, stop)
            tiny_grid(tmp_path / "resumed", methods, **OPTIONS, **arguments)
    assert steps_saved(tmp_path / "resumed") == [8, 8, 8, 10, 10]
    tiny_grid(tmp_path / "resumed", METHODS, **OPTIONS, **arguments)
    assert_same_training(tmp_path / "straight", tmp_path / "resumed")


def test_slurms_signal_saves_the_step_and_then_lets_the_job_be_requeued(tmp_path, monkeypatch):
    def requeue(*_):
        raise Requeued

    tiny_grid(tmp_path / "straight", "apl", **OPTIONS)
    earlier = signal.signal(signal.SIGUSR2, requeue)
    try:
        with monkeypatch.context() as patch, pytest.raises(Requeued), saving_on_signals():
            after_step(patch, 2, lambda: signal.raise_signal(signal.SIGUSR2))
            tiny_grid(tmp_path / "resumed", "apl", **OPTIONS)
    finally:
        signal.signal(signal.SIGUSR2, earlier)
    assert steps_saved(tmp_path / "resumed") == [3]
    tiny_grid(tmp_path / "resumed", "apl", **OPTIONS)
    assert_same_training(tmp_path / "straight", tmp_path / "resumed")


# Each grid runs in a fork of one process, so that no kill is spent on Python's imports.
KILLER = """
import json, os, random, signal, sys, time
from pathlib import Path
import torch._dynamo, plbench.grid, plbench.training.runner, scipy.special, pandas
from plbench.training import cohort
cohort._CHECKPOINT_SHARE, cohort._LEAST_SECONDS_WITHIN_EPOCH = 0.3, 0
wanted, rng, kills, trail = int(sys.argv[1]), random.Random(0), 0, {"within an epoch": 0, "during tuning": 0}

def start(out):
    if not (child := os.fork()):
        sizes = {"shapes.train_images": 96, "shapes.test_images": 21, "batch_size": 8, "epochs": 3, "dropout": 0.1}
        plbench.run_grid("apl,selective", "bdl", tune=4, overrides=sizes, devices="cpu", out=out)
        os._exit(0)
    return child

began = time.monotonic()
os.waitpid(start("straight"), 0)
seconds, runs = time.monotonic() - began, 0
while kills < wanted:
    out, runs = Path(f"killed{runs}"), runs + 1
    while True:
        child = start(out)
        if kills < wanted:
            time.sleep(rng.uniform(0.02, 0.3) * seconds)
            os.kill(child, signal.SIGKILL)
        if not os.WIFSIGNALED(os.waitpid(child, 0)[1]):
            break
        kills += 1
        steps = [torch.load(path, weights_only=True) for path in out.rglob("checkpoint.pt")]
        trail["within an epoch"] += any("losses" in state for state in steps)
        trail["during tuning"] += not (out / "winners.toml").exists()
print(json.dumps({"kills": kills, "runs": runs, **trail}))
"""


@pytest.mark.slow
def test_kills_within_epochs_and_during_tuning_change_no_result(tmp_path):
    """PLBENCH_KILLS=100 is the long form."""
    command = [sys.executable, "-c", KILLER, os.environ.get("PLBENCH_KILLS", "5")]
    result = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, env={**os.environ, "OMP_NUM_THREADS": "1"}
    )
    print(result.stdout)
    assert result.returncode == 0 and "damaged" not in result.stderr, result.stderr[-2000:]

    def outcome(out):
        records = [*read_results([out]), *read_results([out / "tuning"])]
        return [(record.id, record.status, record.evaluations, record.epochs) for record in records], (
            out / "winners.toml"
        ).read_text()

    killed = list(tmp_path.glob("killed*"))
    assert killed and all(outcome(out) == outcome(tmp_path / "straight") for out in killed)
    assert not list(tmp_path.glob("killed*/**/cells/*/.*.tmp"))
