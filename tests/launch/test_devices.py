"""What a first day on GPUs meets, tried without one: devices, memory, loaders, disk and `plbench doctor`."""

import dataclasses
import json
import re
import shutil
import sys
import time
from types import SimpleNamespace

import cloudpickle
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

import plbench
from plbench.data.images import CheckedImages
from plbench.launch import costs, devices, node, torchrun
from plbench.launch.jobs import Job, within_memory
from plbench.planning.search import Request
from plbench.suites.description import Grid
from plbench.training import hardware, pixels, policies, streams
from plbench.training.cohort import Cohort
from plbench.training.ranks import Ranks
from tests.helpers import (
    PROBE,
    TINY,
    assert_same_scores,
    checkpoints,
    flags,
    plan,
    run_process,
    tiny_grid,
    write_plugin,
)

GPU = torch.device("cuda", 0)


@pytest.fixture
def gpu(monkeypatch):
    """Make torch describe a GPU. Nothing may run on it."""

    def describe(capability=(8, 6), gigabytes=24):
        about = SimpleNamespace(total_memory=gigabytes * 2**30, major=capability[0], minor=capability[1], name="card")
        answers = {"is_available": True, "device_count": 1, "get_device_properties": about}
        for name, answer in (answers | {"get_arch_list": ["sm_75", "sm_80", "sm_90"]}).items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)

    return describe


@pytest.fixture
def old_driver(monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020).")

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(devices, "has_nvidia_gpu", lambda: True)


def test_a_gpu_that_was_asked_for_and_does_not_start_stops_the_run_with_the_cause(old_driver, monkeypatch, tmp_path):
    with pytest.raises(plbench.InputError, match=r"driver is too old .* CUDA 13.0. Update it"):
        tiny_grid(tmp_path, "an", devices="0")
    work = Grid.read({"out": tmp_path}), list(map(Request, plan(["an"], TINY)))
    task = node.ArrayTask(cloudpickle.dumps(work), tmp_path / "run.json", needs_gpus=True)
    with pytest.raises(plbench.InputError, match="driver is too old"):
        task()
    assert "driver is too old" in plbench.load_results(tmp_path)["reason"][0]
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "built without CUDA" in devices.cuda_problem()


def test_a_run_names_its_devices_and_a_gpu_that_it_cannot_use(old_driver, tmp_path, capsys):
    tiny_grid(tmp_path, "an", devices=None, overrides={"epochs": 1})
    errors = capsys.readouterr().err
    assert "a GPU that will not be used. The driver is too old" in errors and re.search(r"Training on .*cpu \(", errors)


def test_a_gpu_that_this_torch_has_no_code_for_is_named(gpu):
    gpu(capability=(7, 0))
    with pytest.raises(plbench.InputError, match="architecture sm_70, and this torch is built for sm_75"):
        devices.read_devices("0", 1)
    assert devices.read_devices(None, 1).first.type == "cpu" and "sm_70" in devices.gpu_problems()[0]


@pytest.mark.parametrize(
    ("mode", "gigabytes", "cores", "workers"),
    [("Default", 24, 16, 4), ("Default", 24, 2, 2), ("Default", 6, 16, 1), ("Exclusive_Process", 24, 16, 1)],
)
def test_light_work_puts_several_workers_on_a_gpu(gpu, tmp_path, monkeypatch, mode, gigabytes, cores, workers):
    gpu(gigabytes=gigabytes)
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {mode}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(devices, "gpus_can_be_shared", devices.gpus_can_be_shared.__wrapped__)
    monkeypatch.setattr(devices, "usable_cores", lambda: cores)
    monkeypatch.setattr(devices, "usable_memory", lambda: 2**36)
    light = devices.read_devices(None, 1, light=True)
    assert light.groups == [[GPU]] * workers and light.memory() == gigabytes * 2**30 // workers
    assert devices.read_devices(None, 1).groups == devices.read_devices("0", 1, light=True).groups == [[GPU]]


@pytest.mark.parametrize(("method", "memory"), [("an", "5.3 GB"), ("ssgrl", "16.0 GB")])
def test_a_large_head_has_a_gpu_to_itself(tmp_path, command, method, memory):
    values = {**TINY, "image_size": 32, "batch_size": 1024} | ({"ssgrl.width": 1024} if method == "ssgrl" else {})
    grid = ["--methods", method, "--recipe", "probe", "--backbone", "small-cnn", *flags(values), "--out", tmp_path]
    assert f"of a worker's {memory}" in command("run", *grid, "--dry-run", "--plan-for", "1x16GB")[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "method", "recomputes"), [("bdl-paper", "apl", True), ("sr-st-paper", "sr-st", False)]
)
def test_the_paper_recipes_fit_in_24_gigabytes(gpu, recipe, method, recomputes):
    cells = plan([method], {}, recipe=recipe, weights="none")
    gpu()
    job = within_memory(Job(cells, None), devices.Devices([[GPU]], True))
    assert job.recompute == recomputes and costs.peak_bytes(cells, GPU, 1, job.recompute) < 22 * 2**30
    assert not within_memory(Job(cells, None), devices.Devices([[GPU, torch.device("cuda", 1)]], True)).recompute


@pytest.mark.parametrize("backbone", ["small-cnn", pytest.param("resnet10t", marks=pytest.mark.slow)])
def test_recomputing_activations_changes_no_weight_or_statistic(tmp_path, monkeypatch, capsys, backbone):
    options = {
        "overrides": {"epochs": 1, "dropout": 0.2},
        "keep_checkpoints": True,
        "backbone": backbone,
        "weights": "none",
    }
    tiny_grid(tmp_path / "stored", "sr-st", **options)
    passes, batch_norm = [], torch.nn.functional.batch_norm
    monkeypatch.setattr(torch.nn.functional, "batch_norm", lambda *own: (passes.append(own[5]), batch_norm(*own))[1])
    monkeypatch.setattr(devices.Devices, "memory", lambda _: 10**9)
    tiny_grid(tmp_path / "recomputed", "sr-st", **options)
    (stored,), (recomputed,) = (checkpoints(tmp_path / name).values() for name in ("stored", "recomputed"))
    layers = sum(name.endswith("running_mean") for name in stored["weights"])
    assert "they are recomputed" in capsys.readouterr().err and sum(passes) > 1.5 * 3 * layers
    for part in ("weights", "ema"):
        torch.testing.assert_close(recomputed[part], stored[part], rtol=0, atol=0)


def test_out_of_memory_first_recomputes_and_then_recommends_more_devices(tmp_path, monkeypatch):
    step = Cohort.train_step

    def step_with_little_memory(self, *arguments, **options):
        if any(not own.spec.recompute or own.spec.method.name == "apl" for own in self.learners):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return step(self, *arguments, **options)

    monkeypatch.setattr(Cohort, "train_step", step_with_little_memory)
    frame = tiny_grid(tmp_path, "an,apl", overrides={"epochs": 1})
    assert list(frame["status"]) == ["done", "failed"] and "--devices-per-cell" in frame["reason"][1]


def test_under_torchrun_a_rank_that_runs_out_of_memory_alone_ends_the_run_with_the_fix(tmp_path, monkeypatch):
    def run_job(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    monkeypatch.setattr(torchrun, "run_job", run_job)
    cells = plan(["an"], TINY)
    with pytest.raises(OSError, match=r"ran out of memory .* more processes"):
        torchrun.run_together(cells, [Job(cells, tmp_path)], tmp_path, Ranks(torch.device("cpu")), Grid(), None)


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "1000"}),
        ("4:cpu,cpuacct:/\n3:memory:/", {"memory/memory.limit_in_bytes": "1000"}),
    ],
    ids=["version 2", "version 1"],
)
def test_the_memory_limit_of_a_control_group_counts(tmp_path, monkeypatch, line, files):
    for name, content in {"own": line, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(hardware, "_CGROUPS", tmp_path)
    monkeypatch.setattr(hardware, "_MEMBERSHIPS", tmp_path / "own")
    assert hardware.usable_memory() == 1000


@pytest.mark.parametrize("shared_memory", [10**9, 1000], ids=["shared memory", "pipes"])
def test_loader_processes_give_the_scores_of_none(tmp_path, monkeypatch, shared_memory):
    values, loaders = {"epochs": 1, "batch_size": 8, "augmentation": "autoaugment"}, []
    tiny_grid(tmp_path / "none", "sr-st", overrides=values)
    monkeypatch.setattr(pixels, "free_shared_memory", lambda: shared_memory)
    build = pixels.DataLoader
    monkeypatch.setattr(pixels, "DataLoader", lambda *a, **k: loaders.append(build(*a, **k)) or loaders[-1])
    tiny_grid(tmp_path / "two", "sr-st", overrides=values, workers=2)
    assert (loaders[0].num_workers, loaders[0].dataset.through_pipes) == (2, shared_memory == 1000)
    assert_same_scores(tmp_path / "none", tmp_path / "two")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_a_plain_script_with_loaders_works_under_any_start_method(tmp_path, method):
    body = f"""
        import multiprocessing
        multiprocessing.set_start_method({method!r}, force=True)
        print(*plbench.run_grid("an", "bdl", overrides={TINY}, workers=2, devices="cpu")["status"])
    """
    assert run_process(sys.executable, write_plugin(tmp_path, body), cwd=tmp_path).stdout == "done\n"


def test_a_run_says_when_it_waits_for_images(tmp_path, monkeypatch, capsys):
    load = pixels.load_checked
    monkeypatch.setattr(pixels, "load_checked", lambda *given: (time.sleep(0.03), load(*given))[1])
    monkeypatch.setattr(streams, "_NOTICED_WAIT_SECONDS", 0)
    monkeypatch.setattr(Cohort, "train_step", lambda *_, **__: {})
    tiny_grid(tmp_path, "an", overrides={"epochs": 1, "batch_size": 8}, workers=1)
    assert capsys.readouterr().err.count("waiting for images from 1 loader. Raise --workers") == 1


def photo(seed, size=(90, 120)):
    coarse = np.random.default_rng(seed).integers(30, 220, (6, 8, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size[::-1], Image.Resampling.BICUBIC)


@pytest.mark.parametrize("name", ["AutoAugment", "RandAugment"])
def test_the_fast_policies_draw_and_compute_what_torchvisions_do(name):
    image, differences = torch.from_numpy(np.array(photo(0))).permute(2, 0, 1), []
    for seed in range(120):
        views = []
        for library in (v2, policies):
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(seed)
                views.append(getattr(library, name)()(image).float())
        differences.append((views[0] - views[1]).abs().mean())
    assert np.median(differences) < 0.1 and max(differences) < 3  # of 255: the rest is rounding, and edges


@pytest.mark.parametrize("options", [{"subsampling": 0}, {"subsampling": 2}, {"progressive": True}], ids=str)
def test_the_loaders_decoder_gives_the_pixels_of_pillows(tmp_path, options):
    photo(1, (91, 123)).save(path := tmp_path / "photo.jpg", **options)
    assert torch.equal(
        pixels.load_checked(CheckedImages([str(path)], ""), 0, 48), pixels.load_pixels([str(path)], 0, 48)
    )


def test_a_gpu_speeds_up_neither_python_nor_decoding(monkeypatch):
    monkeypatch.setattr(costs, "work_per_second", lambda device, *_: 1e14 if device.type == "cuda" else 5e10)
    (cell,) = plan(
        ["an"], {"shapes.train_images": 64, "batch_size": 64, "epochs": 68_000, "evaluate_every": 68_000}, **PROBE
    )
    resources = streams.Resources(threads=1, workers=8)
    assert costs.seconds_for(costs.cohort_work([cell]), GPU, torch.float32, resources) > 68_000 * 0.3e-3
    cell = dataclasses.replace(cell, recipe=dataclasses.replace(cell.recipe, cache_features=False))
    work = costs.Work(decoding=costs.cohort_work([cell]).decoding)
    assert costs.seconds_for(work, GPU, torch.float32, resources) == pytest.approx(work.decoding / 5e10 / 8)


def test_labels_are_stored_once_and_come_back_if_they_are_deleted(tmp_path):
    tiny_grid(tmp_path, "an,apl", seeds=[0, 1], overrides={"epochs": 1}, **PROBE)
    assert len(list(tmp_path.glob("labels/*"))) == 2  # the test labels, and the class names
    stored = {name for path in tmp_path.glob("cells/*/scores.npz") for name in np.load(path)}
    assert stored == {"test/raw/0", "test/ema/0"}
    before = plbench.load_results(tmp_path, threshold=0.1)
    shutil.rmtree(tmp_path / "labels")
    with pytest.raises(plbench.InputError, match="run the grid again"):
        plbench.load_results(tmp_path, threshold=0.1)
    tiny_grid(tmp_path, "an,apl", seeds=[0, 1], overrides={"epochs": 1}, **PROBE)
    assert plbench.load_results(tmp_path, threshold=0.1).equals(before)


def test_a_grid_that_the_disk_cannot_hold_stops_before_training(tmp_path, command, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=100_000))
    status, _, errors = command("run", "--methods", "an,apl", "--seeds", "0-9", *flags(TINY), "--out", tmp_path)
    assert status == 2 and "100.0 kB is free" in errors and not list(tmp_path.glob("cells/*"))


def test_doctor_reports_the_machine_and_trains_on_it(tmp_path, command):
    status, output, _ = command("doctor", "--json", "--data-root", tmp_path, "--workers", 1)
    report = json.loads(output)
    assert status == 0 and report["versions"]["torch"] and report["datasets"]["coco2014"] == "not found"
    assert report["checks"][0]["difference_from_cpu"] == 0 and report["checks"][-1]["images_per_second"] > 0


def test_doctor_fails_with_the_cause_of_a_gpu_that_does_not_start(old_driver, command):
    status, output, _ = command("doctor")
    assert status == 1 and "FAIL  GPU: The driver is too old" in output and "ok    training on cpu" in output
