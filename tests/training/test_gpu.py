"""One GPU gives the result of a CPU, never waits inside a step, and survives its own faults."""

import numpy as np
import pytest
import torch

from plbench.training.cohort import Cohort
from plbench.training.hardware import choose_precision, inference_batch, true_float32
from tests.helpers import (
    PROBE,
    assert_same_scores,
    checkpoints,
    method_groups,
    needs_gpus,
    small,
    tiny_grid,
    write_plugin,
)


@pytest.mark.parametrize(
    ("capability", "expected"), [((7, 0), torch.float16), ((7, 5), torch.float16), ((8, 0), torch.bfloat16)]
)
def test_a_gpus_precision_follows_its_generation(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert choose_precision("auto", torch.device("cuda", 0)) == expected


def test_tf32_is_off_while_a_gpu_works_and_then_as_the_caller_had_it():
    libraries = torch.backends.cudnn, torch.backends.cuda.matmul
    for before in ([False, True], [True, False]):  # the last is torch's default
        for library, is_allowed in zip(libraries, before, strict=True):
            library.allow_tf32 = is_allowed
        with true_float32(torch.device("cuda", 0)):
            assert not any(library.allow_tf32 for library in libraries)
        assert [library.allow_tf32 for library in libraries] == before


@needs_gpus(1)
def test_float32_features_are_those_of_a_cpu_with_which_they_share_the_cache(tmp_path, monkeypatch):
    overrides = {"precision": "float32", "epochs": 1, "image_size": 64, "shapes.train_images": 300}
    network = {"recipe": "probe", "backbone": "resnet18", "weights": "none"}
    for device in ("cpu", "0"):
        monkeypatch.setenv("PLBENCH_CACHE", str(tmp_path / device))
        tiny_grid(tmp_path / device / "out", "an", devices=device, overrides=overrides, **network)
    files = list(tmp_path.glob("cpu/features/*.bin"))
    assert len(files) == 2
    for file in files:
        expected, actual = (np.fromfile(tmp_path / device / "features" / file.name, "<f4") for device in ("cpu", "0"))
        assert np.linalg.norm(actual - expected) < 2e-5 * np.linalg.norm(expected)  # TF32 gives about 3e-4


def test_a_gpu_scores_small_batches_several_at_a_time():
    sizes = [inference_batch(torch.device("cuda", 0), batch, 448) for batch in (1, 8, 16, 128)]
    assert sizes == [4, 32, 32, 128] and inference_batch(torch.device("cpu"), 8, 448) == 8


@pytest.mark.parametrize("device", ["cpu", pytest.param("0", marks=needs_gpus(1))])
def test_float16_trains_with_a_loss_scale(tmp_path, device):
    overrides = {"precision": "float16", "clip_norm": 1.0, "epochs": 8, "shapes.train_images": 8, "batch_size": 4}
    assert tiny_grid(tmp_path, "an", overrides=overrides, devices=device, keep_checkpoints=True)["status"][0] == "done"
    (state,) = checkpoints(tmp_path).values()
    assert 1 < state["scaler"]["scale"] < 2**16 and 0 < state["optimizer"]["state"][0]["step"] < 16


@needs_gpus(1)
@pytest.mark.parametrize("arguments", [{}, PROBE], ids=["images", "stacked"])
@pytest.mark.parametrize("methods", method_groups())
def test_every_method_trains_on_a_gpu_with_no_synchronisation_inside_a_step(tmp_path, monkeypatch, arguments, methods):
    step = Cohort.train_step

    def strict_step(self, *given, **options):
        torch.cuda.set_sync_debug_mode("error" if self.epoch else "default")  # the first epoch tunes its kernels
        try:
            return step(self, *given, **options)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Cohort, "train_step", strict_step)
    results = tiny_grid(tmp_path, methods, devices="0", overrides={**small(methods), "precision": "auto"}, **arguments)
    assert set(results["status"]) == {"done"}, results["reason"].dropna().tolist()


@pytest.fixture
def exact_gpu(monkeypatch):
    """A GPU that takes its random numbers from the CPU's generator."""

    def on_cpu(draw):
        def draw_and_move(*arguments, device=None, **options):
            if arguments and torch.is_tensor(arguments[0]):
                arguments, device = (arguments[0].cpu(), *arguments[1:]), arguments[0].device
            return draw(*arguments, **options).to(device)

        return draw_and_move

    for name in ("rand", "rand_like", "randn_like", "randint", "randint_like", "randperm"):
        monkeypatch.setattr(torch, name, on_cpu(getattr(torch, name)))


@needs_gpus(1)
@pytest.mark.parametrize("arguments", [{}, PROBE], ids=["images", "stacked"])
@pytest.mark.parametrize("methods", method_groups())
def test_every_method_gives_the_scores_of_a_cpu(tmp_path, exact_gpu, arguments, methods):
    # SGD, since Adam would hide a wrong factor. At a higher rate training magnifies rounding.
    overrides = {**small(methods), "optimizer": "sgd", "lr": 0.03, "clip_norm": 5.0, "precision": "float32"}
    for device in ("cpu", "0"):
        results = tiny_grid(tmp_path / device, methods, devices=device, overrides=overrides, **arguments)
        assert set(results["status"]) == {"done"}, results["reason"].dropna().tolist()
    assert_same_scores(tmp_path / "cpu", tmp_path / "0", atol=1e-3)


@needs_gpus(1)
def test_a_cell_that_exhausts_a_gpus_memory_fails_alone(tmp_path):
    body = """
        @plbench.register_method("greedy")
        def greedy(logits, labels):
            return logits.sum() + logits.new_empty(2**40).sum()
    """
    results = tiny_grid(tmp_path, ["an", "greedy"], plugins=write_plugin(tmp_path, body), devices="0")
    assert list(results["status"]) == ["done", "failed"] and results["reason"][1].startswith("out of memory")
