"""Several processes give the result of one. The GPU tests skip without GPUs."""

import os
import socket
import subprocess
import sys

import pytest
import torch

import plbench
from plbench.results.reading import read_results
from tests.helpers import (
    PROBE,
    PROJECT,
    TINY,
    assert_same_scores,
    checkpoints,
    flags,
    method_groups,
    needs_gpus,
    small,
    tiny_grid,
    write_plugin,
)

# SGD, since Adam would hide a wrong factor; ConvNeXt, since it has no BatchNorm.
EXACT = {"optimizer": "sgd", "lr": 0.3, "clip_norm": 5.0}
CONVNEXT = {"backbone": "test_convnext", "weights": "none"}
LEARNS_A_SHIFT = """
    @plbench.register_method("shifted")
    class Shifted(torch.nn.Module):
        def __init__(self, num_classes):
            super().__init__()
            self.shift = torch.nn.Parameter(torch.zeros(num_classes))

        def forward(self, logits, labels):
            return (F.softplus(-(logits + self.shift) * labels) * torch.rand_like(logits)).sum()
"""


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [CONVNEXT, PROBE], ids=["images", "features"])
@pytest.mark.parametrize("devices", ["cpu,cpu", pytest.param("0,1", marks=needs_gpus(2))])
@pytest.mark.parametrize("methods", method_groups())
def test_two_processes_give_the_result_of_one(tmp_path, arguments, devices, methods):
    # At a higher rate training magnifies rounding, until a method's discrete choices part ways.
    overrides = {**small(methods), **EXACT, "lr": 0.03, "precision": "float32", "ll.delta_rel_percent": 2}
    if overrides.get("backbone") == "clip-rn-tiny" and arguments is CONVNEXT:
        overrides["backbone"] = "clip-vit-tiny"  # no BatchNorm either
    methods = sorted({*methods, "ll-cp", "shifted"})
    options = {
        "overrides": overrides,
        "keep_checkpoints": True,
        "plugins": write_plugin(tmp_path, LEARNS_A_SHIFT),
        **arguments,
    }
    one = tiny_grid(tmp_path / "one", methods, devices=devices.split(",")[0], **options)
    two = tiny_grid(tmp_path / "two", methods, devices=devices, devices_per_cell=2, **options)
    tolerance = 2e-5 if "cpu" in devices else 1e-3
    swapped_tie = 0.2  # rounding may swap two of the 21 test images
    assert set(two["status"]) == {"done"}
    assert list(two["mAP"]) == pytest.approx(list(one["mAP"]), abs=max(500 * tolerance, swapped_tie))
    assert {record.environment["processes"] for record in read_results([tmp_path / "two"])} == {2}
    assert_same_scores(tmp_path / "one", tmp_path / "two", atol=tolerance)
    ours, theirs = checkpoints(tmp_path / "one"), checkpoints(tmp_path / "two")
    assert len(ours) == len(methods)
    for cell, state in ours.items():
        for part in ("weights", "ema", "method"):
            torch.testing.assert_close(theirs[cell][part], state[part], rtol=0, atol=tolerance)


@pytest.mark.slow
def test_ranks_drop_a_cell_together(tmp_path):
    body = """
        @plbench.register_method("lopsided")
        def lopsided(logits, labels, epoch):
            assert not (epoch and torch.distributed.get_rank() == 1), "only on rank 1"
            return logits.sum()

        @plbench.register_method("greedy")
        def greedy(logits, labels):
            return logits.sum() + torch.empty(2**50 if torch.distributed.get_rank() else 0).sum()
    """
    options = {"plugins": write_plugin(tmp_path, body), "devices": "cpu,cpu", "devices_per_cell": 2}
    results = tiny_grid(tmp_path, ["lopsided", "greedy", "an"], **options)
    assert list(results["status"]) == ["done", "failed", "failed"]
    assert "out of memory" in results["reason"][1] and "only on rank 1" in results["reason"][2]


@pytest.mark.slow
def test_a_pool_gives_the_result_of_one_process(tmp_path):
    for devices in ("cpu", "cpu,cpu"):
        tiny_grid(tmp_path / devices, ["apl", "selective", "sr-st"], seeds=[0, 1, 2], devices=devices)
    assert_same_scores(tmp_path / "cpu", tmp_path / "cpu,cpu")


@pytest.mark.slow
def test_torchrun_across_two_nodes(tmp_path):
    """Each node has a folder of its own, as if they shared no disk."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # torchrun's own store would listen on every interface, so this one stands in for it, as its agent's does.
    listener = socket.create_server(("127.0.0.1", port))
    store = torch.distributed.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    environment = {
        **os.environ,
        **{"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "GLOO_SOCKET_IFNAME": "lo"},
        **{"TORCHELASTIC_RUN_ID": "test", "TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": "0"},
        **{"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "0"},
    }
    arguments = ["--methods", "apl,selective", "--settings", "bdl", "--devices", "cpu", *flags({**TINY, **EXACT})]
    command = [
        sys.executable,
        PROJECT / "tools/run_grid.py",
        *arguments,
        "--backbone",
        "test_convnext",
        "--weights",
        "none",
    ]
    nodes = [
        subprocess.Popen(
            [*command, "--out", tmp_path / rank], env={**environment, "RANK": rank}, stdout=subprocess.PIPE, text=True
        )
        for rank in "01"
    ]
    outputs = [node.communicate(timeout=600)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0] and ["###" in output for output in outputs] == [True, False]
    tiny_grid(tmp_path / "one", ["apl", "selective"], overrides=EXACT, **CONVNEXT)
    assert_same_scores(tmp_path / "one", tmp_path / "0", atol=2e-5)


@pytest.mark.slow
def test_fixed_batch_norm_statistics_give_the_result_of_one_process(tmp_path):
    overrides = {**EXACT, "lr": 0.03, "freeze": "stem+statistics", "precision": "float32"}
    tiny_grid(tmp_path / "one", "an", overrides=overrides)
    tiny_grid(tmp_path / "two", "an", devices="cpu,cpu", devices_per_cell=2, overrides=overrides)
    assert_same_scores(tmp_path / "one", tmp_path / "two", atol=2e-5)


@pytest.mark.slow
@needs_gpus(2)
def test_synchronised_batch_norm_gives_the_statistics_of_one_gpu(tmp_path):
    overrides = {**EXACT, "shapes.train_images": 48}
    tiny_grid(tmp_path / "one", "an", devices="0", overrides=overrides)
    tiny_grid(tmp_path / "two", "an", devices="0,1", devices_per_cell=2, overrides=overrides)
    assert_same_scores(tmp_path / "one", tmp_path / "two", atol=5e-3)


@pytest.mark.slow
def test_compiling_changes_neither_the_cell_nor_its_scores(tmp_path):
    overrides = {**EXACT, "shapes.train_images": 32, "epochs": 1, "freeze": "stage1"}
    for compiled in (False, True):
        tiny_grid(tmp_path / str(compiled), "an", overrides={**overrides, "compile": compiled})
    assert plbench.load_results(tmp_path / "True")["status"][0] == "done"
    assert_same_scores(tmp_path / "False", tmp_path / "True", atol=1e-4)
