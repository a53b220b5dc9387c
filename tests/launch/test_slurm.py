import json
import os
import shutil
import tempfile

import pytest

import plbench
from plbench.launch.slurm import minutes_of
from tests.helpers import (
    PLBENCH,
    PROJECT,
    TINY,
    assert_same_scores,
    flags,
    run_process,
    tiny_grid,
    wait_until,
    write_plugin,
)

SCRIPT = PROJECT / "tests" / "slurm.sh"


@pytest.fixture
def cluster():
    """Runs a command where a real Slurm answers."""
    if not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "ip"))) or os.geteuid() != 0:
        pytest.skip("needs root, and Debian's slurmctld, slurmd, slurm-client and iproute2")
    if run_process("unshare", "--net", "--uts", "true").returncode:
        pytest.skip("needs the right to make a network namespace")
    # Not under tmp_path, whose name is too long for Slurm's sockets.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        started = run_process(SCRIPT, "start", folder)
        try:
            assert started.returncode == 0, started.stderr
            yield lambda *command: run_process(SCRIPT, "run", folder, *command)
        finally:
            run_process(SCRIPT, "stop", folder)


@pytest.mark.slow
def test_a_cancelled_job_is_finished_by_the_next_call_and_a_preempted_one_by_itself(tmp_path, cluster):
    gate, out = tmp_path / "gate", tmp_path / "my runs"
    body = f"""
        import time
        @plbench.register_method("gated")
        def gated(logits, labels, epoch):
            while epoch == 2 and not os.path.exists({str(gate)!r}):
                open({str(tmp_path / "waiting")!r} + os.environ["SLURM_ARRAY_TASK_ID"], "w").close()
                time.sleep(0.1)
            return F.softplus(-logits * labels).sum()
    """
    plugin = write_plugin(tmp_path, body)
    source = plugin.read_text()
    command = [*PLBENCH, "run", "--methods", "gated,selective", "--settings", "bdl", "--seeds", "0,1,2", "--out", out]
    command += ["--plugin", plugin, *flags(TINY), "--launcher", "slurm"]
    command += [
        part for option in ("partition=test", "time=0:20:00", "mem=2G", "gpus=0") for part in ("--slurm", option)
    ]

    first = cluster(*command)
    assert first.returncode == 0 and "Submitted 6 cells as 3 jobs" in first.stderr, first.stderr
    assert "0 done, 6 running or queued, 0 failed, 0 missing" in cluster(*command).stderr
    plugin.write_text("raise RuntimeError('edited after submission')")
    jobs = sorted(set(json.loads((out / "slurm" / "submissions.json").read_text())["cells"].values()))
    wait_until(lambda: (tmp_path / "waiting0").exists() and (tmp_path / "waiting1").exists())
    cluster("scancel", jobs[0])
    cluster("scancel", "--signal", "USR2", jobs[1])  # the warning that Slurm gives before it pre-empts
    wait_until(lambda: "Restarts=1" in cluster("scontrol", "show", "job", jobs[1]).stdout)
    wait_until(lambda: jobs[0] not in cluster("squeue", "--noheader", "--array", "--format", "%i").stdout.split())
    gate.touch()
    wait_until(lambda: not cluster("squeue", "--noheader").stdout, 400)

    plugin.write_text(source)
    second = cluster(*command).stderr
    assert "4 done, 0 running or queued, 0 failed, 2 missing" in second and "Submitted 2 cells as 1 job" in second
    assert f"Ended without finishing: job {jobs[0]}." in second
    wait_until(lambda: not cluster("squeue", "--noheader").stdout, 400)
    last = cluster(*command)
    assert "6 done" in last.stderr and "Submitted" not in last.stderr and "on Shapes, block-diagonal" in last.stdout
    tiny_grid(tmp_path / "local", ["gated", "selective"], seeds=[0, 1, 2], plugins=plugin)
    assert_same_scores(tmp_path / "local", out)


@pytest.mark.slow
def test_a_tuned_grid_ends_on_a_cluster_as_it_does_here(tmp_path, cluster):
    command = [*PLBENCH, "run", "--methods", "an", "--settings", "bdl", "--seeds", "0,1", "--tune", 2, *flags(TINY)]
    command += ["--launcher", "slurm", "--slurm", "gpus=0", "--slurm", "mem=2G", "--out", tmp_path / "cluster"]
    first = cluster(*command)
    assert first.returncode == 0 and "Submitted" in first.stderr, first.stderr
    wait_until(lambda: not cluster("squeue", "--noheader").stdout, 400)
    last = cluster(*command)
    assert "2 done" in last.stderr and "Submitted" not in last.stderr, last.stderr
    tiny_grid(tmp_path / "local", "an", seeds=[0, 1], tune=2)
    assert_same_scores(tmp_path / "local", tmp_path / "cluster")
    assert "[[winners]]" in (tmp_path / "cluster/winners.toml").read_text()


@pytest.mark.parametrize(
    ("limit", "minutes"), [("90", 90), ("1:30", 2), ("2:00:00", 120), ("1-2", 1560), ("1-0:30:00", 1470)]
)
def test_time_limits_are_read_as_slurm_reads_them(limit, minutes):
    assert minutes_of(limit) == minutes


def test_a_job_hands_its_cpus_on_to_srun(tmp_path, monkeypatch):
    for name, body in {"sbatch": "echo Submitted batch job 7", "squeue": "", "srun": ""}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    tiny_grid(tmp_path / "out", "an", launcher="slurm", slurm={"cpus": 6})
    text = next(tmp_path.glob("out/slurm/7*.sh")).read_text()
    assert text.index("--cpus-per-task=6") < text.index("export SRUN_CPUS_PER_TASK=6") < text.index("\nsrun ")


def test_without_slurm_the_launcher_says_so_and_a_dry_run_still_works(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(plbench.InputError, match="sbatch"):
        tiny_grid(tmp_path, "an", launcher="slurm")
    assert tiny_grid(tmp_path, "an", launcher="slurm", dry_run=True).empty
