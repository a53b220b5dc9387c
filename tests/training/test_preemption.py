"""A long epoch survives pre-emption: checkpoints within it, by time and on Slurm's signals, resume exactly."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing import active_children

import psutil
import pytest
import torch

import plbench
from plbench.launch.node import saving_on_signals
from plbench.results.reading import read_results
from plbench.training import cohort as cohort_module
from plbench.training.cohort import Cohort
from tests.helpers import (
    PLBENCH,
    PROBE,
    TINY,
    assert_same_scores,
    checkpoints,
    flags,
    tiny_grid,
    wait_until,
    write_plugin,
)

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


WAITING = """
import pathlib, time

@plbench.register_method("mine", version=1)
class Mine(torch.nn.Module):
    def forward(self, logits, labels):
        return F.softplus(-logits * labels).sum()

    def after_step(self, step):
        if step == 1 and os.environ.get("WAIT"):
            from plbench.training import preemption
            pathlib.Path("waiting").touch()
            while not (pathlib.Path("sent").exists() and preemption.is_requested()):
                time.sleep(0.01)
"""


@pytest.mark.slow
@pytest.mark.parametrize("devices", ["cpu", "cpu,cpu"])
def test_sigterm_to_every_process_saves_the_step_and_the_run_resumes(tmp_path, devices):
    values = {"batch_size": 4, "epochs": 1}
    plugin = write_plugin(tmp_path, WAITING)
    arguments = ["--plugin", plugin, "--methods", "mine", "--settings", "bdl", "--workers", "2", "--devices", devices]
    environment = {**os.environ, "WAIT": "1", "SLURM_JOB_ID": "1", "OMP_NUM_THREADS": "1"}
    process = psutil.Popen([*PLBENCH, "run", *arguments, *flags(TINY | values)], cwd=tmp_path, env=environment)
    try:
        wait_until((tmp_path / "waiting").exists)
        family = [process, *process.children(recursive=True)]
        assert len(family) >= 3
        for member in family:
            member.terminate()
        (tmp_path / "sent").touch()
        assert process.wait(120) == -signal.SIGTERM
    finally:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    (step,) = steps_saved(tmp_path / "runs")
    assert step >= 2 and not list(tmp_path.rglob("record.json"))
    for out in ("runs", "straight"):
        tiny_grid(tmp_path / out, "mine", plugins=plugin, overrides=values)
    assert_same_scores(tmp_path / "straight", tmp_path / "runs")


def test_loaders_outlive_a_sigterm_from_anyone_but_their_parent(tmp_path, monkeypatch):
    def signal_loaders():
        subprocess.run([sys.executable, "-c", SIGNAL, *(str(loader.pid) for loader in active_children())], check=True)

    after_step(monkeypatch, 1, signal_loaders)
    assert list(tiny_grid(tmp_path, "an", overrides={"batch_size": 2, "epochs": 1}, workers=2)["status"]) == ["done"]
    assert not active_children()


SIGNAL = "import os, sys\nassert sys.argv[1:]\nfor pid in sys.argv[1:]: os.kill(int(pid), 15)"


def test_a_trial_is_not_pruned_for_a_loader_that_dies_during_its_loss(tmp_path):
    @plbench.register_method("mine", version=1)
    def mine(logits, labels):
        if loaders := active_children():
            loaders[0].kill()
            wait_until(lambda: False, seconds=60)  # torch raises here, from its handler of SIGCHLD
        return logits.sum()

    with suppress(plbench.InputError):
        tiny_grid(tmp_path, "mine", tune=2, overrides={"batch_size": 2, "epochs": 1}, workers=2)
    statuses = [json.loads(path.read_text())["status"] for path in tmp_path.glob("tuning/**/record.json")]
    assert set(statuses) == {"failed"}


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
