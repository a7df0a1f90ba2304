"""Reading of a labelled data set from tables, LIBSVM files or MATLAB files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse

from .ambiguities import find_identifier_columns
from .cells import Table, check_dense_size, quote_cell
from .content import decode_text, prefix_errors, read_bytes, strip_compression_suffix
from .encoding import TASKS, encode_features, encode_labels, validate_features
from .layout import COMMENT_HINT
from .matrices import is_libsvm, is_matlab, read_libsvm, read_matlab
from .tables import TableOptions, align_columns, build_column_mask, read_table

MAX_LINES = 10_000_000
_SAMPLE_LINES = 100


class Rows(NamedTuple):
    """Features, which are an array or a SciPy sparse matrix, and a label for each row."""

    features: Any
    labels: np.ndarray

    def at(self, places: Any) -> "Rows":
        """Return the rows that `places` selects, which is a slice, a mask or an index array."""
        return Rows(self.features[places], self.labels[places])


class Data(NamedTuple):
    """The result of `read_data`.

    Attributes:
        files: The rows of each file, all with the same columns.
        classes: The values that the labels 0, 1, ... encode, or None for regression targets.
    """

    files: list[Rows]
    classes: list[float | str] | None


class ColumnNames(NamedTuple):
    """The names of a data set's columns.

    Attributes:
        features: The name of each feature, or its index in a LIBSVM or MATLAB file.
        label: The name of a table's label column, or None for another format.
    """

    features: pd.Index
    label: Any = None


def read_data(
    *paths: Path,
    label: str | None = None,
    header: bool | None = None,
    task: str | None = None,
    ignore: Sequence[str] = (),
    keep: Sequence[str] = (),
    decimal: str | None = None,
    comments: bool | None = None,
    summary_rows: str | None = None,
) -> Data:
    """Read the files of one data set, such as its training and test rows.

    An option that is None is inferred from the content. If the content is ambiguous, the error
    names the option as the command spells it: `--summary-rows` for `summary_rows`.

    Args:
        paths: Tables, LIBSVM files or MATLAB files, which may be compressed.
        label: A table's label column: its name in any letter case, its number counted from 1,
            "first" or "last", which is the default. In a MATLAB file, the name of a vector.
        header: Whether a table has a row of column names.
        task: "classification" or "regression".
        ignore: A table's columns to skip, each specified like `label`.
        keep: A table's columns that are features, even if they look like identifiers.
        decimal: A table's decimal mark, "." or ",". With it, numbers may have thousands separators.
        comments: Whether a table's lines that start with "# " are comments.
        summary_rows: Whether to "skip" or "keep" a table's rows that look like totals.

    Raises:
        ValueError: With one line that names the file, the cause and the remedy.
    """
    # A string is a sequence too, of its characters.
    ignore, keep = ([value] if isinstance(value, str) else value for value in (ignore, keep))
    options = TableOptions(
        label, header, tuple(ignore), tuple(keep), decimal, comments, summary_rows
    )
    return read_named_data(paths, task, options)[0]


def read_named_data(
    paths: Sequence[Path], task: str | None, options: TableOptions
) -> tuple[Data, ColumnNames]:
    """Return the result of `read_data`, and the names of its columns."""
    for name, value, choices in (
        ("task", task, TASKS),
        ("decimal", options.decimal, (".", ",")),
        ("summary_rows", options.summary_rows, ("skip", "keep")),
    ):
        if value not in (None, *choices):
            raise ValueError(f"There is no {name} {value!r}. Choose from {choices}.")
    formats, parts, columns = zip(*(_read_file(Path(p), options) for p in paths), strict=True)
    all_paths = " and ".join(map(str, paths))
    if len(set(formats)) > 1:
        raise ValueError(f"{all_paths}: the files must have one format, not {', '.join(formats)}.")
    if formats[0] == "table":
        features, names = _stack_tables(parts, paths, options.keep)
    else:
        for part in parts:
            part.resize(part.shape[0], max(other.shape[1] for other in parts))
        features = scipy.sparse.vstack(parts, "csr")
        names = pd.RangeIndex(features.shape[1]) + (formats[0] == "MATLAB")
        if formats[0] == "LIBSVM" and features.indices.min() > 0:
            features, names = features[:, 1:], names[1:]
    with prefix_errors(all_paths):
        labels, classes = encode_labels(pd.concat(columns), task)
    rows, offsets = Rows(features, labels), np.cumsum([0, *map(len, columns)])
    files = [rows.at(slice(*offsets[n : n + 2])) for n in range(len(paths))]
    return Data(files, classes), ColumnNames(names, columns[0].name)


def read_labelled(
    path: Path,
    *,
    label: str | None = None,
    header: bool | None = None,
    width: int | None = None,
    **table_options: Any,
) -> tuple[np.ndarray, np.ndarray]:
    """Read a file with two classes as dense float64 features, and labels in {-1, +1}.

    The larger number, or the word later in the alphabet, is the label +1.

    Args:
        path: A table, LIBSVM file or MATLAB file, which may be compressed.
        label: The label column, as for `read_data`.
        header: Whether a table has a row of column names, or None to infer it.
        width: The number of features. It restores trailing zero columns, which LIBSVM omits.
        table_options: `ignore`, `keep`, `decimal`, `comments` and `summary_rows` of `read_data`.
    """
    ((features, labels),), classes = read_data(
        path, label=label, header=header, task="classification", **table_options
    )
    row_count, feature_count = features.shape
    with prefix_errors(path):
        if classes is None or len(classes) != 2:
            listed = ", ".join(map(quote_cell, (classes or [])[:4]))
            raise ValueError(
                f"two classes are needed, but the labels begin {listed}. Use read_data."
            )
        if width is not None and width < feature_count:
            raise ValueError(
                f"there are {feature_count:,} features, more than the width of {width:,}. "
                "Increase width, or pass width=None."
            )
        check_dense_size(row_count, width or feature_count)
    padded = np.zeros((row_count, width or feature_count))
    # Adding to 0 turns -0.0 into 0.0, which is what a sparse file gives for it.
    padded[:, :feature_count] += features.toarray() if scipy.sparse.issparse(features) else features
    return padded, 2.0 * labels - 1


def _read_file(path: Path, options: TableOptions) -> tuple[str, Any, pd.Series]:
    """Return the name of the file's format, its features, and its labels by line number."""
    with prefix_errors(path):
        content = read_bytes(path)
        if is_matlab(content, strip_compression_suffix(path).suffix.lower()):
            _reject_table_options(options, "MATLAB")
            return "MATLAB", *read_matlab(content, options.label)
        lines = _decode_lines(content)
        del content
        sample = _sample_lines(lines, options.comments)
        if not is_libsvm(lines, sample):
            return "table", *read_table(lines, sample, options)
        _reject_table_options(options, "LIBSVM")
        if options.header or (options.label or "1").strip().casefold() not in ("first", "1"):
            raise ValueError(
                "a LIBSVM file has no header, and its label comes first. Omit --header and --label."
            )
        return "LIBSVM", *read_libsvm(lines)


def _reject_table_options(options: TableOptions, file_format: str) -> None:
    if options != TableOptions(options.label, options.header):
        raise ValueError(
            f"this is a {file_format} file, but --ignore, --keep, --decimal, --comments and "
            "--summary-rows apply only to tables. Omit them."
        )


def _decode_lines(content: bytes) -> pd.Series:
    """Return the lines of `content`, indexed by line number."""
    text = decode_text(content)
    # This format would parse as one table, with the rows of all its variables concatenated.
    if text.startswith("# Created by Octave") and text.count("\n# name: ") > 1:
        raise ValueError("this is Octave's text format. Save it as a MATLAB file, with -v7.")
    if (line_count := text.count("\n")) > MAX_LINES:
        raise ValueError(f"it has more than the limit of {MAX_LINES:,} lines. Use fewer rows.")
    return pd.Series(text.split("\n"), range(1, line_count + 2), object)


def _sample_lines(lines: pd.Series, comments: bool | None) -> list[str]:
    """Return lines that show the format. They come from the middle, which has no titles."""
    comment_guard = "" if comments is False else r"(?!#(?:\s|$))"
    nonempty = lines[lines.str.match(rf'[\s,;"]*{comment_guard}[^\s,;"]')].tolist()
    if not nonempty:
        raise ValueError(f"the file is empty. Add rows of features and labels. {COMMENT_HINT}")
    # "#word" is a comment in LIBSVM, but "#N/A" is a cell of a table.
    nonempty = [line for line in nonempty if not line.lstrip().startswith("#")] or nonempty
    return [line.strip() for line in nonempty[len(nonempty) // 2 :][:_SAMPLE_LINES]]


def _stack_tables(
    tables: Sequence[Table], paths: Sequence[Path], keep: Sequence[str]
) -> tuple[np.ndarray, pd.Index]:
    """Encode the rows of all `tables` as features. The first table determines the columns."""
    first, selected, masks = tables[0], [], []
    with prefix_errors(paths[0]):
        is_feature = ~find_identifier_columns(first, build_column_mask(first, keep, "--keep"))
        if not is_feature.any():
            raise ValueError(
                f"there are no features, as {first.describe_column(0)} is an identifier. "
                f"Add feature columns, or pass --keep {first.names.index[0]}."
            )
    for table, path in zip(tables, paths, strict=True):
        with prefix_errors(path):
            aligned = table if table is first else align_columns(table, first)
            selected.append(aligned.select_columns(is_feature))
            masks.append(validate_features(selected[-1]))
            if (differs := masks[-1] != masks[0]).any():
                raise ValueError(
                    "the files must have numbers in the same columns, but "
                    f"{selected[-1].describe_column(differs.argmax())} has text in only one."
                )
    with prefix_errors(paths[0]):
        return encode_features(selected, masks[0])
