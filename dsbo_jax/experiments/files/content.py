"""Reading a file's bytes and text, with errors that name the file."""

import contextlib
import importlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pandas.io.common import get_handle

MAX_BYTES = 200_000_000
COMPRESSION_SUFFIXES = ".gz", ".bz2", ".xz", ".zip", ".zst"
_ENCODING_HINT = (
    "Save it as UTF-8. If it is compressed, decompress it, or give it the suffix of its format: "
    f"{', '.join(COMPRESSION_SUFFIXES)}."
)


@contextlib.contextmanager
def prefix_errors(source: Any) -> Iterator[None]:
    """Prefix the message of any ValueError in the block with `source`."""
    try:
        yield
    except UnicodeDecodeError:
        raise ValueError(f"{source}: this is not UTF-8 text. {_ENCODING_HINT}") from None
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None


def read_bytes(path: Path) -> bytes:
    """Return the content of `path`, decompressed according to its last suffix."""
    if not path.is_file():
        cause = "this is not a regular file" if path.exists() else "there is no such file"
        raise ValueError(f"{cause}. Give the path of a data file.")
    try:
        with contextlib.ExitStack() as stack:
            if path.suffix.lower() == ".zst":
                # pandas needs a third-party package for this format, and Python 3.12 lacks it.
                file = stack.enter_context(importlib.import_module("compression.zstd").open(path))
            else:
                handles = get_handle(path, "rb", compression="infer", is_text=False)
                file = stack.enter_context(handles).handle
            content = file.read(MAX_BYTES + 1)
    except Exception as error:  # Each decompressor has its own exception types.
        cause = str(error).partition("\n")[0]
        raise ValueError(f"cannot read it ({cause}). Give a readable, decompressed file.") from None
    if len(content) > MAX_BYTES:
        raise ValueError(f"it holds more than the limit of {MAX_BYTES:,} bytes. Use less data.")
    return content


def decode_text(content: bytes) -> str:
    """Return the UTF-8 text of `content`, with no byte order mark and with Unix line endings."""
    text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    if "\0" in text:
        raise ValueError(f"this is not UTF-8 text, as it holds zero bytes. {_ENCODING_HINT}")
    return text


def strip_compression_suffix(path: Path) -> Path:
    """Return `path` without its last suffix, if that names a compression format."""
    return path.with_suffix("") if path.suffix.lower() in COMPRESSION_SUFFIXES else path
