"""The built-in dataset: small scenes of coloured shapes, drawn from a fixed seed with no download.

A class is a colour and a shape, and each shape is a block. Scenes have themes, which makes classes occur together,
and class frequencies fall off steeply, which makes some rare.
"""

import functools

import numpy as np

from plbench import Dataset, PositiveCount, Split, register_dataset
from plbench.toolkit import BUILT_IN_DATASET, generator_for

SIZE, SPRITE = 32, 9
COLOURS = {"red": (220, 50, 50), "green": (70, 200, 50), "cyan": (40, 190, 215), "violet": (150, 70, 230)}
THEMES = 6


def _sprites() -> dict[str, np.ndarray]:
    y, x = np.mgrid[:SPRITE, :SPRITE] - SPRITE // 2
    return {
        "disc": np.hypot(x, y) <= 3.7,
        "frame": np.maximum(abs(x), abs(y)) >= 3,
        "plus": (np.minimum(abs(x), abs(y)) <= 1),
        "cross": abs(abs(x) - abs(y)) < 1,
        "triangle": 2 * abs(x) <= y + 4,
        "stripes": y % 3 == 0,
    }


@register_dataset(BUILT_IN_DATASET, title="Shapes")
def shapes(*, train_images: PositiveCount = 2000, test_images: PositiveCount = 600) -> Dataset:
    """Generated scenes at 32 px: 24 classes in 6 blocks. Needs no download."""
    blocks = {shape: [f"{colour} {shape}" for colour in COLOURS] for shape in _sprites()}
    classes = [name for block in blocks.values() for name in block]
    train, test = _draw("train", train_images), _draw("test", test_images)
    return Dataset(classes, train, test, blocks=blocks, blocks_status="by shape")


@functools.lru_cache(maxsize=4)
def _draw(split: str, images: int) -> Split:
    sprites, colours = list(_sprites().values()), np.array(list(COLOURS.values()))
    classes = len(sprites) * len(colours)
    world = generator_for("shapes")
    popularity = world.permutation(np.geomspace(1, 0.08, classes))
    theme_of_class = world.permutation(classes) % THEMES
    odds = popularity * np.where(theme_of_class == np.arange(THEMES)[:, None], 6, 1)
    odds /= odds.sum(axis=1, keepdims=True)

    rng = generator_for("shapes", split)
    pixels = np.empty((images, SIZE, SIZE, 3), np.uint8)
    labels = np.full((images, classes), -1, np.int8)
    for row in range(images):
        scene = np.full((SIZE, SIZE, 3), rng.uniform(20, 70)) + rng.uniform(-12, 12, 3)
        present = rng.choice(classes, rng.integers(1, 6), replace=False, p=odds[rng.integers(THEMES)])
        for column, place in zip(present, rng.permutation(9), strict=False):
            top, left = 10 * np.array(divmod(place, 3)) + rng.integers(0, 4, 2)
            shape, colour = divmod(column, len(colours))
            paint = colours[colour] * rng.uniform(0.6, 1.1) + rng.uniform(-20, 20, 3)
            scene[top : top + SPRITE, left : left + SPRITE][sprites[shape]] = paint
        pixels[row] = (scene + rng.normal(0, 14, scene.shape)).clip(0, 255)
        labels[row, present] = 1
    return Split(pixels, labels)
