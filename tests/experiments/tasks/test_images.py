"""Loading images for the applications, and rejecting invalid files and options."""

import gzip
import struct

import numpy as np
import pytest

from dsbo_jax.experiments.cli import main
from dsbo_jax.experiments.files.idx import read_idx
from dsbo_jax.experiments.tasks import images

IMAGES = np.random.default_rng(0).integers(256, size=(120, 3, 2), dtype=np.uint8)
LABELS = np.arange(120, dtype=np.uint8) % 3
IMAGE_FILE, LABEL_FILE = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


def encode_idx(array, shape=None):
    shape = shape or array.shape
    return struct.pack(f">4B{len(shape)}I", 0, 0, 8, len(shape), *shape) + array.tobytes()


@pytest.fixture
def idx_directory(tmp_path):
    """A directory of valid IDX files."""
    for part, rows in (("train", 120), ("t10k", 30)):
        (tmp_path / f"{part}-images-idx3-ubyte").write_bytes(encode_idx(IMAGES[:rows]))
        (tmp_path / f"{part}-labels-idx1-ubyte").write_bytes(encode_idx(LABELS[:rows]))
    return tmp_path


def test_test_digits_are_disjoint_from_the_pool():
    data = images.load_images(None)
    assert len(np.unique(np.vstack([data.pool.features, data.test.features]), axis=0)) == 1797


@pytest.mark.parametrize(
    "name", ["train-{}-idx{}-ubyte", "train-{}.idx{}-ubyte.gz", "TRAIN-{}-IDX{}-UBYTE.GZ"]
)
def test_read_idx_accepts_common_file_names(tmp_path, name):
    compress = gzip.compress if name.lower().endswith(".gz") else bytes
    for kind, array in (("images", IMAGES), ("labels", LABELS)):
        (tmp_path / name.format(kind, array.ndim)).write_bytes(compress(encode_idx(array)))
    actual_images, labels = read_idx(tmp_path, "train")
    np.testing.assert_array_equal(actual_images, IMAGES)
    np.testing.assert_array_equal(labels, LABELS)


def test_images_are_centered_by_the_training_mean(idx_directory):
    data = images.load_images(idx_directory)
    expected = (IMAGES[:30] - IMAGES.mean(axis=0)) / 255
    np.testing.assert_allclose(data.test.features, expected.reshape(30, 6), atol=1e-6)
    assert (data.classes, len(data.pool.labels)) == (3, 120)


COMPRESSED = gzip.compress(encode_idx(IMAGES))
INVALID_FILES = {
    "has no file train-images-idx3-ubyte": (IMAGE_FILE + ".zip", b""),
    "ends inside its header": (IMAGE_FILE, b""),
    "truncated: it has 719 of 720": (IMAGE_FILE, encode_idx(IMAGES)[:-1]),
    "more than the 720 values": (IMAGE_FILE, encode_idx(IMAGES) + b"\0"),
    "not an IDX file of images: it begins 00 00 08 01": (IMAGE_FILE, encode_idx(LABELS)),
    "Only names that end in .gz": (IMAGE_FILE, COMPRESSED),
    "archive ends early": (IMAGE_FILE + ".gz", COMPRESSED[:-4]),
    "Not a gzipped file": (IMAGE_FILE + ".gz", encode_idx(IMAGES)),
    "CRC check failed": (IMAGE_FILE + ".gz", COMPRESSED[:-8] + bytes(8)),
    "to 1,000,000,000 values": (
        IMAGE_FILE + ".gz",
        gzip.compress(encode_idx(IMAGES, (2**31, 28, 28))),
    ),
    "must hold from 1": (IMAGE_FILE, encode_idx(IMAGES[:0])),
    "119 images, but train-labels-idx1-ubyte has 120": (IMAGE_FILE, encode_idx(IMAGES[1:])),
    "but the test images have": (IMAGE_FILE, encode_idx(IMAGES, (120, 2, 3))),
}


@pytest.mark.parametrize("cause", INVALID_FILES)
def test_invalid_file_raises_a_one_line_error(idx_directory, cause):
    name, content = INVALID_FILES[cause]
    (idx_directory / IMAGE_FILE).unlink()
    (idx_directory / name).write_bytes(content)
    with pytest.raises(ValueError, match=cause) as error:
        images.load_images(idx_directory)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("cleaning --data nowhere", "nowhere does not exist"),
        (f"cleaning --data {LABEL_FILE}", "is not a (folder|directory)"),
        ("cleaning --model cnn", "Choose from linear, mlp"),
        ("cleaning --label last", "does not take --label"),
        ("cleaning --data . --agents 25", "24 validation rows"),
        ("representation --data .", "has 3 classes"),
        ("representation --agents 58", "rows of class"),
        ("representation --agents 10000", "too few rows"),
    ],
)
def test_invalid_options_report_their_cause(idx_directory, monkeypatch, arguments, cause):
    monkeypatch.chdir(idx_directory)
    with pytest.raises(SystemExit, match=cause):
        main(["run", *arguments.split()])
