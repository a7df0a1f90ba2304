"""The layout of a delimited table: its separator, comments, titles, header and margins."""

import csv
import re
from collections import Counter
from typing import NamedTuple

import numpy as np
import pandas as pd

from .cells import GROUPED_NUMBER, MISSING_MARKERS, check_dense_size, parse_number, quote_cell

MAX_COLUMNS = 1_000_000
COMMENT_LINE = r"\s*#(?: |$)"
COMMENT_HINT = "Lines that start with '# ' are comments, unless you pass --no-comments."
ONE_COLUMN_ERROR = (
    "there is only one column, so there are no features. Separate columns by commas, semicolons, "
    "tabs or spaces, or write LIBSVM rows as 'label index:value ...'."
)
THOUSANDS_HINT = "Remove any thousands separator that splits a number."

# The layout is inferred from this many lines, and from fewer if they are long.
_HEAD_LINES, _HEAD_CHARACTERS, _MIN_HEAD_LINES = 200, 2_000_000, 4
# A cell with a letter, other than a spreadsheet's error value such as #DIV/0!.
_WORD = re.compile(r"(?is)(?!none$|#\S+[!?]$).*[^\W\d]")


class Layout(NamedTuple):
    """The region of a file that holds a table's data.

    Attributes:
        first_line: The line number of the first data row.
        columns: The indices of the columns between the empty margins.
        names: The column names, or an empty list if there is no header.
    """

    first_line: int
    columns: range
    names: list[str]


def infer_separator(sample: list[str]) -> str:
    """Return the separator that at least half of the lines in `sample` contain, or a space."""
    unquoted = [re.sub(r'"[^"]*"', "x", line) for line in sample]
    # Commas rank low because they are also decimal marks, and spaces because they also pad.
    frequent = (m for m in "\t;," if 2 * sum(m in line for line in unquoted) >= len(unquoted))
    return next(frequent, " ")


def count_columns(lines: pd.Series, separator: str) -> int:
    """Return an upper bound on the cells in any of `lines`, and reject one above the limits."""
    counts = (
        len(line.split()) if separator == " " else line.count(separator) + 1 for line in lines
    )
    if (width := max(counts)) > MAX_COLUMNS:
        raise ValueError(
            f"a row has {width:,} cells, and the limit is {MAX_COLUMNS:,} columns. Use fewer "
            "columns, or save the data as a LIBSVM or MATLAB file."
        )
    check_dense_size(len(lines), width)
    return width


def locate_data(
    lines: pd.Series, separator: str, header: bool | None, comments: bool | None
) -> tuple[pd.Series, Layout]:
    """Return the lines that hold data rows, and the layout. The options are `read_data`'s."""
    lines = lines[~lines.str.match(rf'(?:[\s{separator}]|"")*$')]
    is_comment = lines.str.match(COMMENT_LINE) & (comments is not False)
    if header or (header is None and comments is None):
        line_number = _find_commented_header(lines, is_comment, separator, header)
        if line_number is not None:
            lines[line_number] = lines[line_number].lstrip().removeprefix("# ")
            is_comment[line_number] = False
    uncommented = lines[~is_comment]
    layout = _infer_layout(_get_head(uncommented), separator, header)
    rows = uncommented.loc[layout.first_line :]
    if comments is None and is_comment.any():
        header_line = uncommented.index[-len(rows) - 1] if layout.names else 0
        _reject_commented_rows(lines[is_comment].loc[header_line:], rows, separator)
    return rows, layout


def _get_head(lines: pd.Series) -> pd.Series:
    head = lines.iloc[:_HEAD_LINES]
    return head.iloc[: _MIN_HEAD_LINES + (head.str.len().cumsum() < _HEAD_CHARACTERS).sum()]


def _split_line(line: str, separator: str) -> list[str]:
    """Split one line into cells. Unlike pandas, accept the unbalanced quotes of a comment."""
    unquoted = re.sub(r'"([^"]*)"', lambda match: match[1].replace(separator, ""), line)
    cells = unquoted.rstrip(f" {separator}").split(None if separator == " " else separator)
    return [cell.strip() for cell in cells]


def _find_commented_header(
    lines: pd.Series, is_comment: pd.Series, separator: str, header: bool | None
) -> int | None:
    """Return the line number of a header that starts with "# ", as `numpy.savetxt` writes it."""
    if not is_comment.iloc[0] or is_comment.all():
        return None
    first_row, *rows = (_split_line(line, separator) for line in _get_head(lines[~is_comment]))
    last_cells = {row[-1] for row in rows}

    def is_data(row: list[str]) -> bool:
        return any(map(_is_number, row)) or row[-1] in last_cells

    for line_number, line in lines.iloc[: is_comment.argmin()].iloc[::-1].items():
        names = _split_line(line.lstrip().removeprefix("# "), separator)
        if len(names) == len(first_row) and is_data(first_row) and (header or not is_data(names)):
            return line_number
    return lines.index[0] if header and lines.iloc[0].strip("# ") else None


def _reject_commented_rows(comments: pd.Series, rows: pd.Series, separator: str) -> None:
    """Reject any of `comments` that has the cell count and the numeric columns of `rows`."""
    columns = zip(*(_split_line(line, separator) for line in _get_head(rows)), strict=False)
    is_numeric = [all(map(_is_number, column)) for column in columns]
    for line_number, line in comments.items():
        first, *others = _split_line(line, separator)
        fits = [_is_number(first.lstrip("# "))]
        fits += [_is_number(cell) or cell.casefold() in MISSING_MARKERS for cell in others]
        if len(fits) == len(is_numeric) and np.array(fits)[is_numeric].all():
            raise ValueError(
                f"line {line_number}: {quote_cell(line)} starts with '#', but has the cells of a "
                "data row. Pass --no-comments to read such lines, or --comments to skip them."
            )


def _parse_head(head: pd.Series, separator: str) -> list[list[str]]:
    """Split `head` into text cells. pandas would build a Series for each column, which is slow."""
    count_columns(head, separator)
    lines = (" ".join(line.split()) if separator == " " else line for line in head)
    try:
        return [*csv.reader(map("{}\n".format, lines), delimiter=separator, skipinitialspace=True)]
    except csv.Error as error:
        raise ValueError(f"cannot split the first lines ({error}). Close the quotes.") from None


def _infer_layout(head: pd.Series, separator: str, header: bool | None) -> Layout:
    """Infer the layout from `head`, the first lines that are neither empty nor comments."""
    no_rows = f"there are no rows below the header. Add rows of features and labels. {COMMENT_HINT}"
    if head.empty:
        raise ValueError(no_rows)
    grid = _parse_head(head, separator)
    filled = [np.flatnonzero(np.array(row, object) != "") for row in grid]
    margin = int(min((indices[0] for indices in filled if len(indices)), default=0))
    rows = [
        [cell.strip() for cell in row[margin : indices.max(initial=0) + 1]]
        for row, indices in zip(grid, filled, strict=True)
    ]
    width_counts = Counter(map(len, [row for row in rows if any(map(_is_number, row))] or rows))
    width = max(width_counts, key=lambda length: (width_counts[length], length))
    lower_half = [] if header else rows[max(1, len(rows) // 2) :]

    def is_full_width(row: list[str]) -> bool:
        # Spaces split a title into any number of cells.
        return len(row) == width if separator == " " else len(row) >= width

    def is_data(index: int, row: list[str]) -> bool:
        if index > 0 and is_full_width(rows[index - 1]) and separator != " ":
            return True
        word_count, number_count = sum(map(_is_word, row)), sum(map(_is_number, row))
        # A data row with another separator is one cell, and must not be skipped as a title.
        tokens = re.findall(r"[^\s,;|]+", " ".join(row))
        other_labels = (other[-1].casefold() for other in lower_half if other is not row)
        return (
            word_count < max(1, number_count)
            or (is_full_width(row) and (number_count > 0 or header is False))
            or len(tokens) == width <= sum(map(_is_number, tokens)) + 1
            or (_is_word(row[-1]) and row[-1].casefold() in other_labels)
        )

    start = next((index for index, row in enumerate(rows) if is_data(index, row)), len(rows))
    if header and start < len(rows) and not (start and is_full_width(rows[start - 1])):
        # Below a title, plain numbers are data: the "title" may be a header with too few names.
        start += not start or sum(map(_is_word, rows[start])) > 1 or _is_range(rows[start])
    heights = [1 + "".join(row).count("\n") for row in grid[:start]]
    if any(
        height > 1 and not is_full_width(row) for height, row in zip(heights, rows, strict=False)
    ):
        raise ValueError("a quoted title runs over several lines. Close or remove the quotes.")
    if start == len(rows):
        raise ValueError(no_rows if width > 1 else ONE_COLUMN_ERROR)

    first_line = head.index[sum(heights)]
    names = rows[start - 1] if start and header is not False else []
    if is_full_width(names):
        return Layout(first_line, range(margin, margin + len(names)), names)
    if names and (header or 1 < len(names) == width - 1):
        raise ValueError(
            f"line {head.index[sum(heights) - 1]} has {len(names)} cells, but the rows have "
            f"{width}. Name every column, or pass --no-header if that line is a title. "
            + THOUSANDS_HINT
        )
    if header is None and _is_range(rows[start]):
        raise ValueError(
            f"line {first_line} reads 0, 1, 2, ..., so it may be a header or a row of data. "
            "Pass --header or --no-header."
        )
    return Layout(first_line, range(margin, margin + width), [])


def _is_number(cell: str) -> bool:
    return parse_number(cell) is not None or bool(GROUPED_NUMBER.fullmatch(cell))


def _is_word(cell: str) -> bool:
    return (
        bool(_WORD.match(cell)) and not _is_number(cell) and cell.casefold() not in MISSING_MARKERS
    )


def _is_range(row: list[str]) -> bool:
    """Return whether the numbers in `row` are 0, 1, 2, ..., pandas' default column names."""
    numbers = [number for number in map(parse_number, row) if number is not None]
    return len(numbers) >= 3 and numbers == list(range(len(numbers)))
