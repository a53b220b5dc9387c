"""The real W&B client: offline, and against a server on loopback. Each command is a process, as W&B keeps state."""

import json
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from plbench.results.reading import read_results
from tests.boards import HOSTILE, hostile_results, pretend
from tests.helpers import PLBENCH, TINY, flags, run_process, tiny_grid, wait_until, write_plugin
from tests.wandb_server import Server, read_offline

pytestmark = pytest.mark.slow
LOG_CELLS = [
    *(sys.executable, "-P", "-c"),
    "from plbench.results.reading import read_results; from plbench.tracking.cells import log_cells; "
    "log_cells(read_results(['runs']), None, 'project')",
]


@pytest.fixture
def server():
    server = Server()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def run(tmp_path, server):
    """Run a command whose W&B can reach nothing but `server`."""
    home = tmp_path / "home"
    home.mkdir()
    kept = {name: value for name, value in os.environ.items() if not name.upper().startswith(("WANDB", "XDG", "NETRC"))}
    switches = {f"WANDB__DISABLE_{name}": "true" for name in ("STATS", "META", "MACHINE_INFO")}
    loopback = {"WANDB_BASE_URL": server.url, "WANDB_ERROR_REPORTING": "false", "WANDB_API_KEY": "0" * 40}
    loopback |= {f"WANDB_{name}_DIR": str(home) for name in ("CONFIG", "CACHE", "DATA")}
    loopback |= {"NETRC": str(home / "netrc"), "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}

    def run(*command, **variables):
        environment = {
            name: value for name, value in (kept | switches | loopback | variables).items() if value is not None
        }
        result = run_process(*command, cwd=tmp_path, env=environment)
        assert "Traceback" not in result.stderr, result.stderr
        return result

    return run


def offline_runs(folder):
    return sorted((folder / "wandb").glob("offline-run-*"))


def test_a_grid_logs_a_run_a_cell_offline_once_and_sync_sends_them(tmp_path, run, server):
    plugin = write_plugin(tmp_path, "plbench.register_method('broken')(lambda logits, labels: 1 / 0)")
    grid = [*PLBENCH, "run", "--methods", "apl,broken", "--settings", "bdl", "--plugin", plugin, *flags(TINY)]
    for _ in range(2):
        result = run(*grid, "--wandb", "team/project", WANDB_MODE="offline")
        assert result.returncode == 1 and "2 runs saved offline" in result.stderr and "on Shapes" in result.stdout
    runs = {logged["run"].run_id: logged for logged in map(read_offline, offline_runs(tmp_path))}
    done, failed = read_results([tmp_path / "runs"])
    assert len(offline_runs(tmp_path)) == 2 and not server.requests
    logged = runs[done.id]
    assert (logged["run"].entity, logged["run"].project, logged["run"].run_group) == ("team", "project", "shapes, bdl")
    assert (
        logged["config"]["recipe"]["values"]["epochs"] == 3 and logged["config"]["method"]["options"]["tau_top"] == 0.9
    )
    assert [line["train/loss"] for line in logged["history"]] == [epoch["loss"] for epoch in done.epochs]
    for weights, key in (("raw", "test/mAP"), ("ema", "test_ema/mAP")):
        curve = {item.epoch: item.test["mAP"] for item in done.evaluations if item.weights == weights}
        assert {line["epoch"]: line[key] for line in logged["history"] if key in line} == curve
        assert logged["summary"][key] == curve[2]
    assert runs[failed.id]["exitcode"] == 1 and "ZeroDivisionError" in runs[failed.id]["summary"]["reason"]

    synced = run(sys.executable, "-m", "wandb", "sync", "--yes")
    assert server.runs.keys() == runs.keys(), synced.stderr
    assert server.runs[done.id]["entity"] == "team" and len(server.runs[done.id]["history"]) == 3


def test_a_leaderboard_offline_holds_tables_plots_and_records(tmp_path, run):
    hostile_results(pretend(tmp_path / "runs", suite="bdl-table3", methods="apl"))
    for _ in range(2):
        assert run(*PLBENCH, "leaderboard", "--wandb", "project", WANDB_MODE="offline").returncode == 0
    (folder,) = offline_runs(tmp_path)
    tables = {path.name[0]: json.loads(path.read_text()) for path in folder.glob("files/media/table/tables/*")}
    assert [row[0] for row in tables["1"]["data"]] == HOSTILE
    row = dict(zip(tables["2"]["columns"], tables["2"]["data"][0], strict=True))
    names = (f"Open Images V4 boxable mAP{part}" for part in ("", " quoted from paper", " minus paper"))
    assert row["Method"] == "APL" and [row[name] for name in names] == pytest.approx([61, 72.16, -11.16])
    assert len(list(folder.glob("files/media/images/plots/*.png"))) == 1
    (artifact,) = (item for item in read_offline(folder)["artifacts"] if item.name == "plbench-records")
    for entry in artifact.manifest.contents:
        (tmp_path / "download" / entry.path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(entry.local_path, tmp_path / "download" / entry.path)
    assert run(*PLBENCH, "leaderboard", "download").stdout == run(*PLBENCH, "leaderboard").stdout != ""


def test_online_nothing_is_sent_twice_even_from_another_machine(tmp_path, run, server):
    tiny_grid(tmp_path / "runs", "an")
    (record,) = read_results([tmp_path / "runs"])
    publish = [*PLBENCH, "leaderboard", "--wandb", "project"]
    assert run(*PLBENCH, "leaderboard").returncode == 0 and not server.requests and not (tmp_path / "wandb").exists()
    for machine in range(2):
        shutil.rmtree(tmp_path / "wandb", ignore_errors=not machine)
        for command in (LOG_CELLS, publish):
            result = run(*command, WANDB_ENTITY="team")
            assert result.returncode == 0 and "1 run sent" in result.stderr, result.stderr
        cell, board = server.runs.values()
        assert (cell["name"], cell["entity"], cell["groupName"]) == (record.id, "team", "shapes, bdl")
        assert [line["train/loss"] for line in cell["history"]] == [epoch["loss"] for epoch in record.epochs]
        assert cell["summary"]["test/mAP"] == record.evaluations[-2].test["mAP"] and cell["exitcode"] == 0
        assert len(board["history"]) == 1 and any("1-map-cf1-and-of1-on-shapes" in path for path in server.files)
    assert (
        len({item["digest"] for item in server.artifacts if item["artifactCollectionName"] == "plbench-records"}) == 1
    )
    server.requests.clear()
    assert "1 sent before" in run(*publish, WANDB_ENTITY="team").stderr and not server.requests


@pytest.mark.parametrize(
    ("refuses", "variables", "expected"),
    [
        (lambda _: None, {"WANDB_API_KEY": None}, "no API key"),
        (lambda _: 401, {}, "refuses the key"),
        (lambda _: 503, {"WANDB_HTTP_TIMEOUT": "2"}, "cannot be reached"),
        (lambda _: time.sleep(60), {"WANDB_HTTP_TIMEOUT": "2"}, "cannot be reached"),
        (lambda name: name == "UpsertBucket" and 503, {"WANDB_INIT_TIMEOUT": "2"}, "did not take"),
        (lambda name: name == "file_stream" and 503, {"WANDB_FINISH_TIMEOUT": "2"}, "did not take"),
    ],
    ids=["no key", "bad key", "outage", "silence", "outage at the start of a run", "outage at its end"],
)
def test_trouble_gives_a_message_and_saves_the_runs_offline(tmp_path, run, server, refuses, variables, expected):
    pretend(tmp_path / "runs", methods="an,apl", settings="bdl")
    server.refuses = refuses
    result = run(*LOG_CELLS, **variables)
    assert expected in result.stderr and "wandb sync" in result.stderr
    saved = {read_offline(folder)["summary"]["test/mAP"] for folder in offline_runs(tmp_path)}
    assert saved == {60, 61}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"WANDB_API_KEY": None}, "wandb login"),
        ({"WANDB_HTTP_TIMEOUT": "2", "WANDB_FINISH_TIMEOUT": "2"}, "did not take"),
    ],
    ids=["no key", "outage at its artifact"],
)
def test_a_leaderboard_that_could_not_be_sent_is_still_printed(tmp_path, run, server, variables, expected):
    server.refuses = lambda name: "Artifact" in name and 503
    pretend(tmp_path / "runs", methods="an", settings="bdl")
    result = run(*PLBENCH, "leaderboard", "--wandb", "project", **variables)
    assert result.returncode == 1 and "60.00" in result.stdout and expected in result.stderr
    assert len(offline_runs(tmp_path)) == 1


WAITING = """
import pathlib, time

@plbench.register_method("waiting")
def waiting(logits, labels, *, epoch):
    deadline = time.monotonic() + 120
    while epoch == 2 and not pathlib.Path("go").exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    return F.binary_cross_entropy_with_logits(logits, (labels == 1).float(), reduction="sum")
"""


@pytest.mark.parametrize("devices", ["cpu", "cpu,cpu"])
def test_curves_arrive_while_the_grid_runs_and_each_epoch_once(tmp_path, run, server, devices):
    grid = [
        "run",
        "--methods",
        "waiting",
        "--settings",
        "bdl",
        "--devices",
        devices,
        *flags(TINY),
        "--wandb",
        "project",
    ]
    with ThreadPoolExecutor() as threads:
        command = [*PLBENCH, *grid, "--plugin", write_plugin(tmp_path, WAITING)]
        result = threads.submit(run, *command, WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL="0.2")
        wait_until(lambda: any(len(logged["history"]) == 2 for logged in list(server.runs.values())), 100)
        assert not read_results([tmp_path / "runs"])
        (tmp_path / "go").touch()
    (record,), (logged,) = read_results([tmp_path / "runs"]), server.runs.values()
    assert result.result().returncode == 0 and logged["summary"]["status"] == "done" and logged["exitcode"] == 0
    assert [line["train/loss"] for line in logged["history"]] == [epoch["loss"] for epoch in record.epochs]


@pytest.mark.parametrize("status", [409, 410])
def test_a_deleted_run_is_left_out_and_the_others_upload(tmp_path, run, server, status):
    first, second, third = read_results([pretend(tmp_path / "runs", methods="an,apl,asl", settings="bdl")])
    server.delete(first.id, status)
    server.delete(second.id, status)
    assert "2 runs left out" in run(*LOG_CELLS, WANDB_INIT_TIMEOUT="3").stderr
    assert list(server.runs) == [third.id] and not offline_runs(tmp_path)
    server.requests.clear()
    assert "2 runs left out" in run(*LOG_CELLS).stderr and not server.requests


def test_a_run_that_is_deleted_while_it_trains_costs_no_other_run(tmp_path, run, server):
    grid = ["run", "--methods", "waiting,wan", "--settings", "bdl", "--devices", "cpu", *flags(TINY)]
    command = [*PLBENCH, *grid, "--wandb", "project", "--plugin", write_plugin(tmp_path, WAITING)]
    with ThreadPoolExecutor() as threads:
        result = threads.submit(run, *command, WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL="0.2")
        wait_until(lambda: [len(logged["history"]) for logged in list(server.runs.values())] == [2, 2], 100)
        server.delete(next(name for name, logged in server.runs.items() if logged["jobType"] == "waiting"), 410)
        (tmp_path / "go").touch()
    (logged,) = server.runs.values()
    assert result.result().returncode == 0 and "1 run left out" in result.result().stderr
    assert (logged["jobType"], logged["summary"]["status"], len(logged["history"])) == ("wan", "done", 3)
    assert not offline_runs(tmp_path)


def test_an_outage_stops_no_training(tmp_path, run, server):
    server.refuses = lambda name: name == "UpsertBucket" and 503
    grid = ["run", "--methods", "an", "--settings", "bdl", "--devices", "cpu", *flags(TINY), "--wandb", "project"]
    result = run(*PLBENCH, *grid, WANDB_INIT_TIMEOUT="2")
    assert result.returncode == 0 and "on Shapes" in result.stdout and "1 run saved offline" in result.stderr
    assert len(read_offline(*offline_runs(tmp_path))["history"]) == 3
