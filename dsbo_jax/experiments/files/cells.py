"""The cells of a table as arrays, and their conversion to numbers."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int, Shaped

MISSING_MARKERS = frozenset({"", "?", "na", "n/a", "#n/a", "<na>", "nan", "null"})
MAX_CELLS = 250_000_000

# A number with thousands separators, in any locale: 1,200.5, 1.200,5, 1'200 or 1,20,000.
GROUPED_NUMBER = re.compile(
    r"[-+\u2212]?[1-9]\d{0,2}(?P<thousands>[.,'\u2019\s])(\d{2,3}(?P=thousands))*\d{3}"
    r"((?!(?P=thousands))(?P<decimal>[.,])\d+)?"
)
_BOOLEANS = {"true": 1.0, "false": 0.0}


class Table(NamedTuple):
    """A table as two-dimensional arrays, so that no check needs a loop over the columns.

    Attributes:
        numbers: The value of each cell, or NaN if it is not a number.
        codes: The index of each cell's text in `texts`. It is 0, the empty string, throughout
            a column that pandas parsed as numbers.
        texts: The distinct texts of the cells, stripped of whitespace.
        line_numbers: The line of each row in the file, counted from 1.
        names: The name of each column, or an empty string, indexed by the column's number.
    """

    numbers: Float[np.ndarray, "rows columns"]
    codes: Int[np.ndarray, "rows columns"]
    texts: Shaped[np.ndarray, " texts"]
    line_numbers: Int[np.ndarray, " rows"]
    names: pd.Series

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, names: list[str], decimal: str | None) -> "Table":
        """Convert `frame`, removing the thousands separators that `decimal` implies."""
        is_text = np.array([dtype.kind not in "iuf" for dtype in frame.dtypes])
        text_codes, cells = pd.factorize(frame.loc[:, is_text].to_numpy(object).ravel())
        # factorize gives empty cells the code -1.
        texts = ["", *(_remove_thousands(str(cell).strip(), decimal) for cell in cells)]
        codes = np.zeros(frame.shape, np.int32)
        codes[:, is_text] = text_codes.reshape(len(frame), -1) + 1
        values = [_BOOLEANS.get(text.casefold(), parse_number(text)) for text in texts]
        numbers = np.array(values, float)[codes]
        numbers[:, ~is_text] = frame.loc[:, ~is_text].to_numpy(float)
        named = pd.Series(names or "", range(1, frame.shape[1] + 1), object)
        return cls(numbers, codes, np.array(texts, object), frame.index.to_numpy(), named)

    def select_rows(self, rows: Any) -> "Table":
        """Return the table with only `rows`, which is a NumPy index."""
        return self._replace(
            numbers=self.numbers[rows], codes=self.codes[rows], line_numbers=self.line_numbers[rows]
        )

    def select_columns(self, columns: Any) -> "Table":
        """Return the table with only `columns`, which is a NumPy index."""
        return self._replace(
            numbers=self.numbers[:, columns],
            codes=self.codes[:, columns],
            names=self.names.iloc[columns],
        )

    def get_column(self, column: int) -> pd.Series:
        """Return the texts or else the numbers at index `column`, indexed by line number."""
        codes = self.codes[:, column]
        cells = self.texts[codes] if codes.any() else self.numbers[:, column]
        return pd.Series(cells, self.line_numbers, cells.dtype)

    def match_cells(self, predicate: Callable[[str], Any]) -> np.ndarray:
        """Return the mask of the cells whose text satisfies `predicate`."""
        return np.array([bool(predicate(text)) for text in self.texts])[self.codes]

    def describe_column(self, column: int) -> str:
        """Return the number and name of the column at index `column`, for an error message."""
        name = self.names.iloc[column]
        return f"column {self.names.index[column]}" + (f" ({quote_cell(name)})" if name else "")

    def describe_cell(self, row: int, column: int) -> str:
        """Return the location and content of a cell, for an error message."""
        cell = self.get_column(column).iloc[row]
        content = "the cell" if pd.isna(cell) or cell == "" else quote_cell(cell)
        return f"line {self.line_numbers[row]}, {self.describe_column(column)}: {content}"


def parse_number(cell: str) -> float | None:
    """Parse `cell` with a decimal point or comma. Return None if it is not a number."""
    try:
        # float() would read the code "1_2" as 12.
        return None if "_" in cell else float(cell.replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        return None


def normalize_name(name: str) -> str:
    """Return the key by which a column name is compared: no letter case or comment prefix."""
    return name.strip().removeprefix("# ").casefold()


def quote_cell(cell: Any) -> str:
    """Quote `cell` for an error message, on one line and in at most 40 characters."""
    text = f"{cell:g}" if isinstance(cell, float) else str(cell)
    return repr(text if len(text) <= 40 else text[:37] + "...")


def check_dense_size(row_count: int, column_count: int) -> None:
    """Reject a dense array of more than `MAX_CELLS` cells, before it is allocated."""
    if (cell_count := row_count * column_count) > MAX_CELLS:
        raise ValueError(
            f"{row_count:,} rows of {column_count:,} columns need {cell_count * 8e-9:,.1f} GB of "
            f"memory, and the limit is {MAX_CELLS * 8e-9:g} GB. Use fewer rows or columns."
        )


def _remove_thousands(cell: str, decimal: str | None) -> str:
    """Remove the thousands separators from `cell` if it is a number with the mark `decimal`."""
    match = decimal and GROUPED_NUMBER.fullmatch(cell)
    if match and match["thousands"] != decimal and match["decimal"] in (None, decimal):
        return cell.replace(match["thousands"], "")
    return cell
