"""What `probe` makes of features: the same for every method, whatever the columns' units."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

import plbench
from plbench.models.scaling import fit_scaling
from tests.helpers import PROBE, plan, scores

RNG = np.random.default_rng(0)
FEATURES = RNG.normal(size=(600, 24)) + 3
PRESENT = (FEATURES - 3) @ RNG.normal(size=(24, 4)) + RNG.normal(size=(600, 4)) > 2
TRAINING = np.arange(400)


def run(folder, features, methods, **values):
    folder.mkdir(exist_ok=True)
    split = np.where(np.arange(len(features)) < len(TRAINING), "train", "test")
    np.savez(folder / "mine.npz", features=features, labels=PRESENT.astype(int), split=split)
    overrides = {"validation": 0, "epochs": 10, **values}
    grid = plbench.run_grid(methods, datasets=[folder / "mine.npz"], overrides=overrides, out=folder, devices="cpu")
    return grid.set_index("method")["mAP"]


def scaled(features, fitted_to=None):
    fitted_to = (features if fitted_to is None else fitted_to).astype(np.float32)
    scaling = fit_scaling(fitted_to, TRAINING, "per-image", torch.device("cpu"))
    return scaling.apply(torch.tensor(features).float()).numpy()


def test_ridge_is_solved_on_the_features_that_any_other_head_gets(tmp_path):
    seen = []

    class Spy(torch.nn.Linear):
        def __init__(self, num_features, num_classes):
            super().__init__(num_features, num_classes)

        def forward(self, features):
            seen.append(features.numpy())
            return super().forward(features)

        def solve(self, features, labels):
            seen.append(features.numpy())

    plbench.register_method("spy", head=Spy, pooled=True, trains=False, version=1)(lambda logits, labels: 0)
    run(tmp_path, FEATURES * np.random.default_rng(1).uniform(0.3, 3, (600, 1)), ["ridge", "spy"], ema_decay=None)
    train, test = (features / 24**0.5 for features in seen)
    expected = Ridge(alpha=2).fit(train, np.where(PRESENT[TRAINING], 2, -2)).predict(test)
    (logits,) = next(arrays for cell, arrays in scores(tmp_path).items() if cell.startswith("ridge")).values()
    np.testing.assert_allclose(logits, expected, atol=5e-3)


@pytest.mark.parametrize(
    "units",
    [[1000] + [1] * 23, [1e-3] * 3 + [1] * 21, [1] * 12 + [500] * 12, np.logspace(-3, 3, 24)],
    ids=["one large", "three small", "two kinds", "all different"],
)
def test_the_units_of_columns_do_no_harm(tmp_path, units):
    plain = run(tmp_path / "plain", FEATURES, ["an", "ridge"])
    assert plain.min() > 75
    assert run(tmp_path / "units", FEATURES * units, ["an", "ridge"]).tolist() == pytest.approx(plain.tolist(), abs=1.5)


def test_a_few_columns_in_many_units_do_not_drown_an_embedding(tmp_path):
    """They are under a tenth of all, and each is less than twice as wide as the one before."""
    rng = np.random.default_rng(2)
    embedding, noise = FEATURES @ rng.normal(size=(24, 240)) / 24**0.5, rng.normal(size=(600, 20)) * FEATURES.std()
    plain = run(tmp_path / "plain", np.c_[embedding, noise], ["ridge"])
    in_units = run(tmp_path / "units", np.c_[embedding, noise * np.logspace(0, 3, 20)], ["ridge"])
    assert plain.min() > 75 and in_units.tolist() == pytest.approx(plain.tolist(), abs=3)


def test_an_embedding_keeps_its_proportions_and_gets_one_length():
    rng = np.random.default_rng(0)
    centred = rng.normal(size=(400, 512)) * np.arange(1, 513) ** -0.5 * rng.uniform(0.7, 1.4, (400, 1))
    centred[:, 7] = 0
    centred -= centred.mean(axis=0)
    actual = scaled(centred + 5)
    lengths = np.linalg.norm(actual, axis=1, keepdims=True)
    np.testing.assert_allclose(actual / lengths, centred / np.linalg.norm(centred, axis=1, keepdims=True), atol=1e-5)
    np.testing.assert_allclose(lengths, 512**0.5, rtol=0.08)


def test_a_few_columns_keep_their_length():
    """Of length 1, one column would be only a sign."""
    assert np.corrcoef(scaled(FEATURES[:, :1])[:, 0], FEATURES[:, 0])[0, 1] > 0.999


def test_only_training_images_set_the_scale():
    others = np.concatenate([FEATURES[TRAINING], 1000 * FEATURES[len(TRAINING) :]])
    np.testing.assert_array_equal(scaled(FEATURES, fitted_to=others), scaled(FEATURES))


def test_the_mean_of_a_scaled_map_is_the_scaled_feature():
    maps = np.random.default_rng(0).normal(size=(400, 3, 2, 24))
    pooled = maps.mean(axis=(1, 2))
    np.testing.assert_allclose(scaled(maps, fitted_to=pooled).mean(axis=(1, 2)), scaled(pooled), atol=1e-5)


def test_it_makes_no_other_cell_where_features_are_not_cached():
    def cell(**values):
        return plan(["an"], {"image_size": 32, **values}, **PROBE)[0].id

    assert cell(cache_features=False) == cell(cache_features=False, standardise=True)
    assert cell() != cell(standardise=True)
