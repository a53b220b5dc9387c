import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.v2 import functional as reference

from plbench.method.augmentation import AUGMENTATIONS
from plbench.training import views
from plbench.training.augmentations import augmented
from plbench.training.pixels import load_pixels

IMAGES = torch.rand(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))
PIXELS = (IMAGES * 255).byte()
NORMALISE = views.Normaliser([0.5] * 3, [0.25] * 3, torch.device("cpu"))


@pytest.mark.parametrize(
    ("batched", "reference", "amounts"),
    [
        (views.brightness, reference.adjust_brightness, [0.6, 0.9, 1.1, 1.4]),
        (views.contrast, reference.adjust_contrast, [0.6, 0.9, 1.1, 1.4]),
        (views.saturation, reference.adjust_saturation, [0.6, 0.9, 1.1, 1.4]),
        (views.hue, reference.adjust_hue, [-0.1, -0.02, 0.05, 0.1]),
        (views.blur, lambda image, sigma: reference.gaussian_blur(image, [13, 13], [sigma]), [0.1, 0.7, 1.3, 2]),
    ],
)
def test_batched_operations_equal_torchvisions_on_each_image(batched, reference, amounts):
    expected = torch.stack([reference(image, amount) for image, amount in zip(IMAGES, amounts, strict=True)])
    torch.testing.assert_close(batched(IMAGES, torch.tensor(amounts).view(-1, 1, 1, 1)), expected, atol=1e-5, rtol=0)


def test_an_images_strong_view_depends_on_its_own_seed_alone():
    together = views.strong_view(PIXELS, [5, 6, 7, 8], 0.8, NORMALISE)
    alone = [
        views.strong_view(image[None], [seed], 0.8, NORMALISE) for image, seed in zip(PIXELS, [5, 6, 7, 8], strict=True)
    ]
    torch.testing.assert_close(together, torch.cat(alone), atol=1e-5, rtol=0)
    assert len(views.strong_view(PIXELS[[0] * 8], range(8), 0.8, NORMALISE).unique(dim=0)) == 8


def test_grid_mask_zeroes_a_sixth_of_the_normalised_image_as_often_as_asked():
    white = torch.full((300, 3, 112, 112), 255, dtype=torch.uint8)
    zeroed = (views.strong_view(white, range(300), 0.8, NORMALISE) == 0).float().mean(dim=(1, 2, 3))
    assert (zeroed > 0).float().mean() == pytest.approx(0.8, abs=0.07)
    assert zeroed[zeroed > 0].mean() == pytest.approx(0.16, abs=0.015)
    assert [views.grid_mask_probability(epoch) for epoch in (0, 9, 19)] == pytest.approx([0.53, 0.8, 0.8])


def test_grid_mask_at_no_angle_is_bands_of_the_papers_width():
    mask = views.grid_mask(448, *torch.zeros(4, 1, 1, 1, 1))[0, 0].numpy()
    row = mask[np.flatnonzero(~mask.all(axis=1))[0]].astype(int)
    assert set(np.diff(np.flatnonzero(np.diff(row)))) == {77, 128 - 77}  # ⌈0.6 · 128⌉ kept


@pytest.mark.parametrize("augmentation", ["flip", "autoaugment", "randaugment"])
def test_weak_views_are_seeded_and_vary(augmentation):
    before = PIXELS.clone()
    drawn = [
        torch.stack([augmented(PIXELS[0], AUGMENTATIONS.get(augmentation).target, seed).image for seed in range(6)])
        for _ in range(2)
    ]
    assert torch.equal(*drawn) and torch.equal(PIXELS, before)
    assert len(drawn[0].unique(dim=0)) == (2 if augmentation == "flip" else 6)


@pytest.mark.parametrize(
    ("mode", "suffix", "side"), [("RGB", "jpg", 90), ("L", "jpg", 90), ("RGB", "jpg", 700), ("RGB", "png", 90)]
)
def test_the_fast_decoder_agrees_with_pillow(tmp_path, mode, suffix, side):
    path = tmp_path / f"image.{suffix}"
    Image.fromarray(PIXELS[0, :, :6, :8].permute(1, 2, 0).numpy()).resize((side + 30, side)).convert(mode).save(path)
    expected = np.array(Image.open(path).convert("RGB").resize((48, 48), Image.Resampling.BILINEAR))
    assert np.abs(load_pixels([str(path)], 0, 48).permute(1, 2, 0).numpy().astype(int) - expected).mean() < 1.5
