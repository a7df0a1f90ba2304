"""Reading of Omniglot's zip archives, which hold a PNG file for each drawing of each character."""

import zipfile
import zlib
from collections import defaultdict
from pathlib import Path, PurePosixPath

import numpy as np
from jaxtyping import Float
from PIL import Image

MAX_DRAWINGS, MAX_PIXELS = 200_000, 1000 * 1000
_READ_ERRORS = ValueError, OSError, zipfile.BadZipFile, zlib.error, Image.DecompressionBombError

Alphabets = dict[str, Float[np.ndarray, "characters drawings side side"]]


def read_omniglot(path: Path, side: int) -> Alphabets:
    """Read each alphabet's drawings at `side` by `side` pixels, with strokes 1 and background 0."""
    alphabets: dict[str, dict[str, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))
    try:
        with zipfile.ZipFile(path) as archive:
            # macOS adds a hidden file for each real one.
            names = [PurePosixPath(name) for name in sorted(archive.namelist())]
            names = [n for n in names if n.suffix.lower() == ".png" and not n.name.startswith(".")]
            if not 0 < len(names) <= MAX_DRAWINGS or min(len(n.parts) for n in names) < 3:
                raise ValueError(
                    f"it must hold from 1 to {MAX_DRAWINGS:,} files alphabet/character/name.png."
                )
            for name in names:
                with archive.open(str(name)) as file, Image.open(file) as image:
                    if image.width * image.height > MAX_PIXELS:
                        raise ValueError(f"{name} has more than {MAX_PIXELS:,} pixels.")
                    resized = image.convert("L").resize((side, side), Image.Resampling.BOX)
                drawing = 1 - np.asarray(resized, np.float32) / 255
                alphabets[name.parts[-3]][name.parts[-2]].append(drawing)
    except _READ_ERRORS as error:
        raise ValueError(f"{path} is not a valid Omniglot archive: {error}") from None
    counts = {len(drawings) for alphabet in alphabets.values() for drawings in alphabet.values()}
    if len(counts) > 1:
        raise ValueError(
            f"The characters of {path} have different numbers of drawings: {sorted(counts)}. "
            "Give every character the same number."
        )
    return {name: np.array(list(alphabet.values())) for name, alphabet in alphabets.items()}
