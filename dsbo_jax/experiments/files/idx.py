"""Reading of a directory of IDX files, the format of MNIST and Fashion-MNIST."""

import gzip
import math
import re
import struct
import zlib
from io import BufferedIOBase
from pathlib import Path

import numpy as np
from jaxtyping import UInt8

MAX_BYTES = 1_000_000_000
_UNSIGNED_BYTE = 0x08


def read_idx(
    directory: Path, split: str
) -> tuple[UInt8[np.ndarray, "rows height width"], UInt8[np.ndarray, " rows"]]:
    """Read the images and labels of `split`, which is "train" or "t10k", from `directory`."""
    if not directory.is_dir():
        cause = "is not a directory" if directory.exists() else "does not exist"
        raise ValueError(f"{directory} {cause}. Give the directory that holds the four IDX files.")
    image_path = _find_file(directory, f"{split}-images", 3)
    label_path = _find_file(directory, f"{split}-labels", 1)
    images, labels = _read_array(image_path, 3), _read_array(label_path, 1)
    if len(images) != len(labels):
        raise ValueError(
            f"{image_path.name} has {len(images):,} images, but {label_path.name} has "
            f"{len(labels):,} labels. Use the two files of one data set."
        )
    return images, labels


def _find_file(directory: Path, stem: str, ndim: int) -> Path:
    """Return the IDX file named `stem`, preferring a decompressed copy to its archive."""
    pattern = re.compile(rf"{stem}[-.]idx{ndim}-ubyte(\.gz)?", re.IGNORECASE)
    paths = [p for p in directory.iterdir() if pattern.fullmatch(p.name) and p.is_file()]
    if not paths:
        raise ValueError(f"{directory} has no file {stem}-idx{ndim}-ubyte, with or without .gz.")
    return min(paths, key=lambda path: (len(path.name), path.name))


def _read_array(path: Path, ndim: int) -> np.ndarray:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            shape = _read_shape(file, path.name, ndim)
            size = math.prod(shape)
            content = file.read(size + 1)
    except EOFError:
        raise ValueError(f"{path.name} is truncated: the archive ends early.") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path.name} is not a valid gzip file: {error}.") from None
    if len(content) < size:
        raise ValueError(f"{path.name} is truncated: it has {len(content):,} of {size:,} values.")
    if len(content) > size:
        raise ValueError(f"{path.name} has more than the {size:,} values that its header declares.")
    return np.frombuffer(content, np.uint8).reshape(shape)


def _read_shape(file: BufferedIOBase, name: str, ndim: int) -> tuple[int, ...]:
    """Read the header of `file`, validate its magic number and size, and return the shape."""
    layout, magic = struct.Struct(f">4x{ndim}I"), bytes([0, 0, _UNSIGNED_BYTE, ndim])
    header = file.read(layout.size)
    if not magic.startswith(header[:4]):
        raise ValueError(
            f"{name} is not an IDX file of {'labels' if ndim == 1 else 'images'}: it begins "
            f"{header[:4].hex(' ')}, not {magic.hex(' ')}. Only names that end in .gz are "
            "decompressed."
        )
    if len(header) < layout.size:
        raise ValueError(f"{name} is truncated: it ends inside its header.")
    shape = layout.unpack(header)
    if not 0 < math.prod(shape) <= MAX_BYTES:
        raise ValueError(
            f"{name} declares the shape {shape}, but must hold from 1 to {MAX_BYTES:,} values."
        )
    return shape
