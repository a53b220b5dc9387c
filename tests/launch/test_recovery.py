"""Grids survive failures, interruptions and damaged files."""

import errno
import os
import random
import re
import signal
import subprocess
import time

import psutil
import pytest
import torch

import plbench
from plbench.launch.launcher import Launch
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
    method_groups,
    run_process,
    small,
    tiny_grid,
    wait_until,
    write_plugin,
)

STATEFUL = ["apl", "ll-cp", "selective", "sr-st"]


@pytest.fixture
def interrupt(monkeypatch):
    """Run a grid that checkpoints every epoch, and stop it as each cohort's third epoch begins."""
    monkeypatch.setattr(cohort_module, "_CHECKPOINT_SHARE", 1e9)

    def run(*arguments, **options):
        begin = Cohort.begin_epoch

        def begin_or_stop(self, epoch):
            if epoch == 2 and self.first_epoch == 0:
                raise KeyboardInterrupt
            begin(self, epoch)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Cohort, "begin_epoch", begin_or_stop)
            tiny_grid(*arguments, **options)

    return run


@pytest.mark.parametrize("arguments", [{}, PROBE], ids=["images", "stacked"])
@pytest.mark.parametrize("methods", method_groups())
@pytest.mark.slow
def test_two_and_two_epochs_give_the_weights_of_four(tmp_path, interrupt, arguments, methods):
    methods = sorted({*methods, "ll-cp", "selective", "ai"})
    options = {
        "overrides": {**small(methods), "epochs": 4, "dropout": 0.2, "ll.delta_rel_percent": 2},
        "keep_checkpoints": True,
        **arguments,
    }
    tiny_grid(tmp_path / "straight", methods, **options)
    for _ in range(2):  # the second stops Selective, after its first stage
        interrupt(tmp_path / "resumed", methods, **options)
        assert 2 in {state["schedule"]["epochs_done"] for state in checkpoints(tmp_path / "resumed").values()}
    tiny_grid(tmp_path / "resumed", methods, **options)
    straight, resumed = checkpoints(tmp_path / "straight"), checkpoints(tmp_path / "resumed")
    assert len(straight) == len(methods)
    for cell, state in straight.items():
        for part in ("weights", "ema", "method"):
            torch.testing.assert_close(resumed[cell][part], state[part], rtol=0, atol=0)
        assert resumed[cell]["observer"]["evaluations"] == state["observer"]["evaluations"]


@pytest.mark.parametrize("arguments", [{}, PROBE], ids=["images", "stacked"])
@pytest.mark.parametrize("damage", [lambda data: data[:900], lambda data: data[:9000] + bytes(3000) + data[12000:]])
def test_a_damaged_checkpoint_is_named_and_its_cell_catches_up(tmp_path, interrupt, capsys, arguments, damage):
    tiny_grid(tmp_path / "straight", ["apl", "ll-cp"], **arguments)
    interrupt(tmp_path / "resumed", ["apl", "ll-cp"], **arguments)
    path = next(tmp_path.glob("resumed/cells/apl-*/checkpoint.pt"))
    path.write_bytes(damage(path.read_bytes()))
    tiny_grid(tmp_path / "resumed", ["apl", "ll-cp"], **arguments)
    assert f"{path} is damaged" in capsys.readouterr().err
    assert_same_scores(tmp_path / "straight", tmp_path / "resumed")
    assert not checkpoints(tmp_path / "resumed")


@pytest.mark.parametrize("name", ["record.json", "scores.npz"])
def test_a_truncated_result_is_named_never_read_and_rebuilt(tmp_path, capsys, name):
    before = tiny_grid(tmp_path, ["an", "apl"])
    path = next(tmp_path.glob(f"cells/apl-*/{name}"))
    path.write_bytes(path.read_bytes()[:300])
    assert list(plbench.load_results(tmp_path)["method"]) == ["an"]
    assert f"{path} is damaged" in capsys.readouterr().err
    assert list(tiny_grid(tmp_path, ["an", "apl"])["mAP"]) == list(before["mAP"])


def test_a_full_disk_is_named_and_leaves_no_half_result(tmp_path, command, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def train_on_a_full_disk(launch, cells, train=Launch.train):
        patch.setattr(os, "fsync", full)
        return train(launch, cells)

    arguments = ["run", "--methods", "an", "--settings", "bdl", *flags(TINY), "--out", tmp_path]
    command(*arguments, "--dry-run")
    with monkeypatch.context() as patch:
        patch.setattr(cohort_module, "_CHECKPOINT_SHARE", 1e9)
        patch.setattr(Launch, "train", train_on_a_full_disk)
        status, output, message = command(*arguments)
    assert status == 1 and "failed" in output
    assert re.search("checkpoint.pt could not be written.*No space left.*[.]npz", message, re.S)
    assert [path.name for path in tmp_path.glob("cells/*/*")] in ([], [".lock"])
    assert command(*arguments)[0] == 0


def test_a_failed_cell_has_a_reason_and_a_log_and_the_next_run_retries_it(tmp_path, command, monkeypatch):
    body = """
        @plbench.register_method("fragile")
        def fragile(logits, labels):
            print("chatter")
            return logits.sum() * {0: 1.0}[os.getppid()]
    """
    arguments = ["run", "--methods", "fragile,an", "--settings", "bdl", "--plugin", write_plugin(tmp_path, body)]
    arguments += [*flags(TINY), "--out", tmp_path]
    status, output, message = command(*arguments)
    log = next(tmp_path.glob("cells/fragile-*/log.txt"))
    assert status == 1 and "KeyError" in message and str(log) in message and "chatter" not in output
    assert "plugin.py" in log.read_text() and list(plbench.load_results(tmp_path)["status"]) == ["done", "failed"]
    monkeypatch.setattr(os, "getppid", lambda: 0)  # the fault passes, and the code is the same
    status, _, message = command(*arguments)
    assert status == 0 and "1 to run" in message and not log.exists()


def test_a_failed_first_stage_fails_the_cell_that_needs_it(tmp_path):
    plbench.register_method("broken")(lambda logits, labels: logits)
    plbench.register_method("second", first_stage="broken")(lambda logits, labels, prior: logits.sum())
    (reason,) = tiny_grid(tmp_path, "second")["reason"]
    assert "its first stage, broken, failed" in reason and "Return one number" in reason


def test_an_error_outside_a_loss_fails_only_the_cell_that_caused_it(tmp_path):
    def spoils_its_gradient(maps):
        return maps.exp().div_(2).mean(dim=(2, 3))

    plbench.register_method("spoiled", pooling=spoils_its_gradient)(lambda logits, labels: logits.sum())
    assert list(tiny_grid(tmp_path, ["spoiled", "an", "apl"])["status"]) == ["done", "done", "failed"]


@pytest.mark.slow
def test_after_an_error_that_breaks_the_device_a_fresh_process_goes_on(tmp_path):
    body = """
        @plbench.register_method("poison")
        def poison(logits, labels):
            raise RuntimeError("CUDA error: device-side assert triggered")
    """
    results = tiny_grid(tmp_path, ["poison", "an"], plugins=write_plugin(tmp_path, body))
    assert list(results["status"]) == ["done", "failed"] and "device-side assert" in results["reason"][1]


@pytest.mark.slow
def test_a_cohort_that_runs_out_of_memory_is_split(tmp_path, monkeypatch, capsys):
    @plbench.register_method("greedy")
    def greedy(logits, labels):
        return logits.sum() + torch.empty(2**50).sum()

    methods = ["an", "apl", "greedy", "ll-cp", "splc"]
    tiny_grid(tmp_path / "roomy", [name for name in methods if name != "greedy"])
    step = Cohort.train_step

    def step_with_little_memory(self, *arguments, **options):
        if len(self.learners) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return step(self, *arguments, **options)

    monkeypatch.setattr(Cohort, "train_step", step_with_little_memory)
    results = tiny_grid(tmp_path / "tight", methods)
    assert "ran out of memory. Trying its 5 unfinished cells" in capsys.readouterr().err
    assert list(results["status"]) == ["done", "done", "failed", "done", "done"]
    assert results["reason"][2].startswith("out of memory")
    assert_same_scores(tmp_path / "roomy", tmp_path / "tight")


@pytest.mark.slow
@pytest.mark.parametrize("per_cell", [1, 2], ids=["worker", "rank"])
def test_a_dead_process_fails_its_cell_and_no_other(tmp_path, per_cell):
    body = """
        @plbench.register_method("fatal")
        def fatal(logits, labels, epoch):
            if epoch and (not torch.distributed.is_initialized() or torch.distributed.get_rank() == 1):
                os.kill(os.getpid(), signal.SIGKILL)
            return logits.sum()
    """
    options = {"plugins": write_plugin(tmp_path, body), "devices": "cpu,cpu", "devices_per_cell": per_cell}
    results = tiny_grid(tmp_path, ["fatal", "an", "apl"], **options)
    assert list(results["status"]) == ["done", "done", "failed"]
    assert "signal 9" in results["reason"][2]


def start_grid(out, *arguments, **options):
    command = [*PLBENCH, "run", "--settings", "bdl", "--out", str(out), *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def all_gone(processes):
    def is_alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(is_alive, processes))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("devices", "stop"), [("cpu", signal.SIGINT), ("cpu,cpu", signal.SIGINT), ("cpu,cpu", signal.SIGKILL)]
)
def test_a_stopped_grid_leaves_no_process_behind(tmp_path, devices, stop):
    def heed_ctrl_c():  # a shell ignores it in background jobs
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    arguments = ["--methods", "an,apl", "--devices", devices, *flags({**TINY, "epochs": 100_000})]
    grid = start_grid(tmp_path, *arguments, start_new_session=True, preexec_fn=heed_ctrl_c)
    try:
        wait_until(lambda: len(list(tmp_path.glob("cells/*/checkpoint.pt"))) == 2)
        children = psutil.Process(grid.pid).children(recursive=True)
        os.killpg(grid.pid, stop)
        message = grid.communicate(timeout=60)[1]
    finally:
        grid.kill()
    assert len(children) == 2 * ("," in devices) and wait_until(lambda: all_gone(children), 20)
    if stop == signal.SIGINT:
        assert grid.returncode == 130 and "Run the same command again" in message and "Traceback" not in message


@pytest.mark.slow
def test_two_grids_on_one_folder_neither_repeat_nor_corrupt_cells(tmp_path):
    body = f"""
        import time
        @plbench.register_method("logged")
        def logged(logits, labels):
            with open({str(tmp_path / "steps")!r}, "a") as file:
                file.write("x")
            time.sleep(0.2)
            return F.softplus(-logits * labels).sum()
    """
    arguments = [
        "--methods",
        "logged,selective",
        "--seeds",
        "0,1,2",
        "--plugin",
        write_plugin(tmp_path, body),
        *flags(TINY),
    ]
    grids = [start_grid(tmp_path / "shared", *arguments) for _ in range(2)]
    outputs = [grid.communicate(timeout=600)[0] for grid in grids]
    assert [grid.returncode for grid in grids] == [0, 0] and outputs[0] == outputs[1]
    assert len((tmp_path / "steps").read_text()) == 3 * 9
    tiny_grid(tmp_path / "alone", "selective", seeds=[0, 1, 2])
    assert_same_scores(tmp_path / "alone", tmp_path / "shared")


@pytest.mark.slow
def test_kills_at_random_moments_change_no_metric(tmp_path):
    """PLBENCH_KILLS=20 is the long form."""
    kills, rng = int(os.environ.get("PLBENCH_KILLS", 3)), random.Random(0)
    sizes = {"shapes.train_images": 150, "shapes.test_images": 51, "epochs": 6 + 3 * kills, "dropout": 0.1}
    arguments = ["--methods", ",".join(STATEFUL), "--devices", "cpu", *flags(sizes)]
    assert run_process(*PLBENCH, "run", "--settings", "bdl", "--out", tmp_path / "straight", *arguments).returncode == 0
    training_seconds = sum(record.cost.seconds for record in read_results([tmp_path / "straight"]))

    def files():
        return {(path, path.lstat().st_ino) for path in tmp_path.glob("killed/cells/*/[a-z]*")}

    for _ in range(kills):
        before, grid = files(), start_grid(tmp_path / "killed", *arguments)
        # Counted from the first file that it writes, so that no kill is spent on its imports.
        wait_until(lambda before=before, grid=grid: grid.poll() is not None or files() - before)
        time.sleep(rng.uniform(0, 0.6 * training_seconds / kills))
        grid.kill()
        grid.communicate()
        if grid.returncode != -signal.SIGKILL:
            break
    else:
        grid = start_grid(tmp_path / "killed", *arguments)
        assert "damaged" not in grid.communicate()[1]
    print(f"killed {_ + 1} times")
    assert grid.returncode == 0
    straight, killed = (
        [record.evaluations for record in read_results([tmp_path / name])] for name in ("straight", "killed")
    )
    assert len(straight) == 4 and killed == straight
    assert not list(tmp_path.glob("killed/cells/*/.*.tmp"))
