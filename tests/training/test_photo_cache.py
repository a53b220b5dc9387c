"""A photo's features are computed once, whatever table it is in."""

import numpy as np
import pytest
from PIL import Image

import plbench
from plbench.training import cache
from tests.helpers import PROBE


@pytest.fixture
def run(tmp_path, empty_cache, monkeypatch):
    """Runs a table of these photos. Gives its mAP, and how many photos passed through the backbone."""
    rng, computed, compute = np.random.default_rng(0), [], cache._computed_maps
    for number in range(90):
        Image.fromarray(rng.integers(0, 255, (32, 32, 3), np.uint8)).save(tmp_path / f"{number}.png")

    def counted(view, batches, *others):
        computed.append(sum(map(len, batches)))
        return compute(view, batches, *others)

    def run(numbers, method="an", out="runs"):
        rows = (f"{at}.png,{at % 2},{at % 3 % 2},{'test' if at % 5 == 0 else 'train'}" for at in numbers)
        (tmp_path / "labels.csv").write_text("\n".join(["image,a,b,split", *rows]))
        values = {"image_size": 32, "epochs": 2, "validation": 0}
        computed.clear()
        results = plbench.run_grid(
            method, datasets=tmp_path / "labels.csv", overrides=values, out=tmp_path / out, devices="cpu", **PROBE
        )
        return np.load(f"{results['folder'][0]}/scores.npz")["test/raw/1"], sum(computed)

    monkeypatch.setattr(cache, "_computed_maps", counted)
    return run


@pytest.mark.parametrize("method", ["an", "sr-st"])
def test_adding_rows_computes_only_their_photos_and_gives_the_same_scores(run, method, tmp_path, monkeypatch):
    assert run(range(50), method)[1] >= 50
    shuffled = np.random.default_rng(0).permutation(90).tolist()
    logits, computed = run(shuffled, method)
    strong_views = 0 if method == "an" else 3 * 72  # those are drawn by the row
    assert computed == 40 + strong_views
    monkeypatch.setenv("PLBENCH_CACHE", str(tmp_path / "another"))
    anew, computed = run(shuffled, method, out="anew")
    assert computed == 90 + strong_views
    np.testing.assert_allclose(logits, anew, atol=1e-4)


def test_a_changed_photo_and_those_of_a_damaged_file_are_computed_again(run, tmp_path):
    run(range(50))
    Image.new("RGB", (32, 32), "red").save(tmp_path / "1.png")
    assert run(range(50))[1] == 1
    for path in cache.cache_folder("features").glob("*.bin"):
        path.write_bytes(b"\1" * path.stat().st_size)
    assert run(range(49))[1] == 49
