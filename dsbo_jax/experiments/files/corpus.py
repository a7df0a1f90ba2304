"""Reading of text files that directories group into domains."""

import os
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from .content import decode_text, prefix_errors, read_bytes, strip_compression_suffix

MAX_DOMAINS, MAX_CORPUS_SIZE = 1000, 500_000_000

# Besides hidden files, these are what operating systems and Python add to a directory.
_METADATA_NAMES = {"__macosx", "__pycache__", "desktop.ini", "thumbs.db"}
# A shorter line, such as a heading, can occur in two unrelated texts.
_MIN_DISTINCTIVE_LINE_LENGTH = 20


def list_entries(directory: Path, excluded: set[Path]) -> list[Path]:
    """Return the sorted entries of `directory`, except hidden ones, metadata and `excluded`."""
    if not directory.is_dir():
        cause = "this is not a directory" if directory.exists() else "there is no such directory"
        raise ValueError(f"{directory}: {cause}. Give a directory with an entry for each domain.")
    return [
        path
        for path in sorted(directory.iterdir(), key=lambda path: path.name)
        if not path.name.startswith((".", "~$"))
        and path.name.lower() not in _METADATA_NAMES
        and path.resolve() not in excluded
    ]


def list_files(path: Path, excluded: set[Path]) -> list[Path]:
    """Return `path`, or the files at any depth in it. Symbolic links add no file twice."""
    visited = set(excluded)

    def visit_entry(entry: Path) -> Iterator[Path]:
        if (resolved := entry.resolve()) in visited:
            return
        visited.add(resolved)
        if entry.is_dir():
            for child in list_entries(entry, set()):
                yield from visit_entry(child)
        else:
            yield entry

    return list(visit_entry(path))


def find_domains(directory: Path, excluded: set[Path]) -> dict[str, list[Path]]:
    """Return the files of each domain in `directory`: a subdirectory, or a file, named by stem."""
    domains: dict[str, list[Path]] = {}
    for path in list_entries(directory, excluded):
        name = path.name if path.is_dir() else strip_compression_suffix(path).stem
        # macOS stores an accented letter as two code points, and other systems as one.
        name = unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))
        domains.setdefault(name, []).extend(list_files(path, excluded))
        if len(domains) > MAX_DOMAINS:
            raise ValueError(
                f"{directory} has more than the limit of {MAX_DOMAINS:,} domains. Group its files "
                "into a subdirectory for each domain."
            )
    return domains


def check_corpus_size(size: int) -> None:
    """Raise ValueError if `size`, the bytes or characters of all training text, is too large."""
    if size > MAX_CORPUS_SIZE:
        raise ValueError(
            f"The text has more than the limit of {MAX_CORPUS_SIZE:,} bytes. Use fewer files, or "
            "call dsbo.problems.mixture."
        )


def read_text(paths: Iterable[Path]) -> str:
    """Return the text of the files `paths`, each ending with one newline. Blank files add none."""
    texts, size = [], 0
    for path in paths:
        with prefix_errors(path):
            text = unicodedata.normalize("NFC", decode_text(read_bytes(path))).rstrip()
        check_corpus_size(size := size + len(text))
        texts += [text + "\n"] if text else []
    return "".join(texts)


def collect_lines(text: str) -> set[str]:
    """Return the distinct lines of `text` that are long enough to identify a copy."""
    lines = map(str.strip, text.splitlines())
    return {line for line in lines if len(line) >= _MIN_DISTINCTIVE_LINE_LENGTH}
