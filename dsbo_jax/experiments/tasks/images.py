"""Labelled grayscale images: scikit-learn's digits, or a directory of IDX files."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from sklearn.datasets import load_digits

from ...problems import Linear
from ..files import Rows
from ..files.idx import read_idx

_MIN_ROW_COUNT = 100


class Images(NamedTuple):
    """Flattened images, centered by the `mean` image of `pool`. Labels start at 0.

    `pool` holds the shuffled rows from which a task takes its training and validation rows.
    """

    name: str
    pool: Rows
    test: Rows
    mean: Float[np.ndarray, "height width"]
    classes: int

    def predict_test_labels(self, model: Linear) -> Int[np.ndarray, " rows"]:
        """Return the class that `model` predicts for each test image."""
        logits = self.test.features @ np.asarray(model.weights) + np.asarray(model.biases)
        return logits.argmax(axis=1)


def load_images(directory: Path | None, seed: int = 0, max_rows: int = 25_000) -> Images:
    """Load the images in `directory`, or the digits if it is None. Pixels are scaled to [0, 1].

    The pool has up to `max_rows` of the directory's training images, or two thirds of the digits.
    """
    rng = np.random.default_rng(seed)
    if directory is None:
        digits = load_digits()
        name, max_pixel, rows = "digits", 16, Rows(digits.images, digits.target)
        test, pool = map(rows.at, np.split(rng.permutation(len(rows.labels)), [599]))
    else:
        name, max_pixel = directory.resolve().name, 255
        rows, test = Rows(*read_idx(directory, "train")), Rows(*read_idx(directory, "t10k"))
        pool = rows.at(rng.permutation(len(rows.labels))[:max_rows])
    if pool.features.shape[1:] != test.features.shape[1:]:
        raise ValueError(
            f"The training images of {name} have the shape {pool.features.shape[1:]}, but the "
            f"test images have {test.features.shape[1:]}. Use files from one data set."
        )
    if len(pool.labels) < _MIN_ROW_COUNT:
        raise ValueError(
            f"{name} has {len(pool.labels)} training images. Pass --data with at least "
            f"{_MIN_ROW_COUNT}."
        )
    classes = int(max(pool.labels.max(), test.labels.max())) + 1
    mean = (pool.features.mean(axis=0) / max_pixel).astype(np.float32)

    def normalize_rows(rows: Rows) -> Rows:
        pixels = rows.features.reshape(-1, mean.size).astype(np.float32) / max_pixel
        return Rows(pixels - mean.reshape(1, -1), rows.labels.astype(np.int32))

    return Images(name, normalize_rows(pool), normalize_rows(test), mean, classes)
