import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import plbench
from plbench.datasets.shapes import shapes
from plbench.training import cache, pixels
from tests.helpers import PROBE, assert_same_scores, plan, tiny_grid


@pytest.fixture
def decoded(monkeypatch):
    rows, load = [], pixels.load_checked
    monkeypatch.setattr(
        pixels, "load_checked", lambda images, row, size: (rows.append(row), load(images, row, size))[1]
    )
    return rows


def test_features_are_computed_once_announced_and_shared_between_grids(tmp_path, empty_cache, decoded, capsys):
    tiny_grid(tmp_path / "a", "an", **PROBE)
    assert len(decoded) == 43 + 21 and f"Caching {(43 + 21) * 64 * 4 / 1000:.1f} kB" in capsys.readouterr().err
    tiny_grid(tmp_path / "b", ["apl", "selective"], "partial", seeds=[3], overrides={"lr": 0.1}, **PROBE)
    assert len(decoded) == 43 + 21 and "Caching" not in capsys.readouterr().err
    tiny_grid(tmp_path / "c", ["an", "sr-st"], **PROBE)  # maps, and three strong views of the training images
    assert len(decoded) == 2 * (43 + 21) + 3 * 43
    assert_same_scores(tmp_path / "a", tmp_path / "c")


def test_the_cache_holds_the_backbones_features(tmp_path, empty_cache):
    tiny_grid(tmp_path, "sr-st", overrides={"precision": "float32"}, **PROBE)
    (cell,) = plan(["an"], {"image_size": 32}, **PROBE)
    images = torch.tensor(shapes(train_images=43, test_images=21).test.images).permute(0, 3, 1, 2)
    with torch.no_grad():
        expected = cell.backbone.build(0).frozen((images / 255 - 0.5) / 0.25).permute(0, 2, 3, 1).numpy()
    pooled, maps = (
        min(empty_cache.glob(f"features/*{kind}.bin"), key=lambda path: path.stat().st_size)
        for kind in ("pooled", "maps")
    )
    np.testing.assert_allclose(np.fromfile(pooled, "<f4").reshape(21, 64), expected.mean(axis=(1, 2)), atol=1e-6)
    np.testing.assert_allclose(np.fromfile(maps, "<f2").reshape(expected.shape), expected, rtol=1e-3, atol=1e-6)


def test_changed_images_weights_or_preprocessing_get_new_features(tmp_path, empty_cache, decoded):
    source = shapes(train_images=8, test_images=4)
    paths = [tmp_path / f"{row}.bmp" for row in range(8)]
    for path, image in zip(paths, source.train.images, strict=True):
        Image.fromarray(image).save(path)

    @plbench.register_dataset("files")
    def files():
        return plbench.Dataset(source.classes, plbench.Split(paths, source.train.labels), source.test)

    def newly_decoded(size=32, **arguments):
        decoded.clear()
        plbench.run_grid(
            "an",
            "full",
            datasets="files",
            overrides={"epochs": 1, "image_size": size},
            out=tmp_path,
            **PROBE,
            **arguments,
        )
        return len(decoded)

    assert [newly_decoded(), newly_decoded(seeds=[1]), newly_decoded(size=24)] == [12, 0, 12]
    Image.fromarray(255 - source.train.images[0]).save(paths[0])  # the same name and size
    assert newly_decoded() == 1
    torch.save(plbench.models.small.SmallNetwork().state_dict(), tmp_path / "weights.pt")
    assert newly_decoded(weights=tmp_path / "weights.pt") == 12


def test_an_interrupted_cache_resumes_and_a_truncated_one_is_named_and_rebuilt(tmp_path, empty_cache, decoded, capsys):
    tiny_grid(tmp_path / "clean", "an", **PROBE)
    path = max(empty_cache.glob("features/*.bin"), key=lambda path: path.stat().st_size)
    whole = path.read_bytes()

    path.unlink()
    path.with_suffix(".partial").write_bytes(whole[: 35 * 64 * 4 + 7])
    decoded.clear()
    tiny_grid(tmp_path / "resumed", "an", **PROBE)
    assert decoded == list(range(32, 43)) and path.read_bytes() == whole

    path.write_bytes(whole[:1000])
    tiny_grid(tmp_path / "rebuilt", "an", **PROBE)
    assert f"{path} are damaged" in capsys.readouterr().err
    assert_same_scores(tmp_path / "clean", tmp_path / "rebuilt")


def test_batches_that_are_written_together_as_on_a_gpu_give_the_same_files(tmp_path, monkeypatch):
    for name, batching in {"alone": (32, 1), "together": (5, 3)}.items():
        monkeypatch.setenv("PLBENCH_CACHE", str(tmp_path / name))
        monkeypatch.setattr(cache, "_batching", lambda *_, batching=batching: batching)
        tiny_grid(tmp_path / name / "out", "sr-st", overrides={"precision": "float32", "epochs": 1}, **PROBE)
    files = list(tmp_path.glob("alone/features/*.bin"))
    assert len(files) == 10
    for file in files:
        dtype = "<f2" if "maps" in file.name else "<f4"
        together = np.fromfile(tmp_path / "together/features" / file.name, dtype)
        np.testing.assert_allclose(together, np.fromfile(file, dtype), rtol=2e-3, atol=1e-5)


def test_a_cache_that_would_not_fit_is_refused_before_it_is_written(tmp_path, empty_cache, monkeypatch):
    monkeypatch.setattr(
        shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000 if folder.name == "features" else 1e12)
    )
    results = tiny_grid(tmp_path, "an", **PROBE)
    assert results["status"][0] == "failed" and "PLBENCH_CACHE" in results["reason"][0]
    assert not list(empty_cache.glob("features/*.partial"))
