"""Reading of delimited tables. pandas parses the cells, and this module selects the data."""

import dataclasses
import io
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from .ambiguities import check_decimal_marks, find_summary_rows, is_identifier_column
from .cells import Table, normalize_name, quote_cell
from .encoding import SMALL_CARDINALITY, build_column_names, parse_labels
from .layout import (
    ONE_COLUMN_ERROR,
    THOUSANDS_HINT,
    Layout,
    count_columns,
    infer_separator,
    locate_data,
)

_LABEL_NAMES = frozenset({"class", "label", "labels", "outcome", "target", "y"})
_INDEX_NAME = re.compile(r"(?i)(unnamed: 0(\.\d+)*)?")


@dataclasses.dataclass(frozen=True)
class TableOptions:
    """The arguments of `read_data` that apply to a table."""

    label: str | None = None
    header: bool | None = None
    ignore: Sequence[str] = ()
    keep: Sequence[str] = ()
    decimal: str | None = None
    comments: bool | None = None
    summary_rows: str | None = None


def read_table(
    lines: pd.Series, sample: list[str], options: TableOptions
) -> tuple[Table, pd.Series]:
    """Return the feature columns and the labels of a table, as a series with their column's name.

    Args:
        lines: The lines of the file, indexed by line number.
        sample: Typical data rows, from which the separator is inferred.
        options: The caller's options.
    """
    separator = infer_separator(sample)
    lines, layout = locate_data(lines, separator, options.header, options.comments)
    has_decimal_point, has_ambiguous_point = _search_points("\n".join(lines), separator)
    # pandas would parse 1.200 as 1.2, so such cells stay text until they have been checked.
    as_text = options.decimal == "," or (has_ambiguous_point and not options.decimal)
    table = Table.from_frame(
        _parse_rows(lines, separator, layout, as_text), layout.names, options.decimal
    )
    if options.summary_rows != "keep" and (is_summary := find_summary_rows(table)).any():
        if options.summary_rows is None or is_summary.all():
            line_number = table.line_numbers[is_summary][0]
            raise ValueError(
                f"line {line_number}: {quote_cell(lines[line_number])} looks like a total or "
                f"another summary of other rows ({is_summary.sum():,} in all). Pass --summary-rows "
                "skip, or --summary-rows keep if it is data."
            )
        table = table.select_rows(~is_summary)
    if layout.names:
        table = _drop_index_columns(table)
    table = table.select_columns(~build_column_mask(table, options.ignore, "--ignore"))
    check_decimal_marks(table, separator, options.decimal, has_decimal_point)
    if len(table.names) < 2:
        raise ValueError(ONE_COLUMN_ERROR)
    is_default = options.label is None
    label = _infer_label(table) if is_default else _find_column(table, options.label, "--label")
    features = table.select_columns(np.arange(len(table.names)) != label)
    return features, parse_labels(table.get_column(label)).rename(build_column_names(table)[label])


def build_column_mask(table: Table, columns: Sequence[str], option: str) -> np.ndarray:
    """Return the mask of `columns`, which are the names or numbers that `option` lists."""
    indices = [_find_column(table, column, option) for column in columns]
    return np.isin(np.arange(len(table.names)), indices)


def align_columns(table: Table, reference: Table) -> Table:
    """Reorder the columns of `table` to match those of `reference`, by name if both have names."""
    names, expected = (pd.Index(map(normalize_name, t.names)) for t in (table, reference))
    if names.is_unique and expected.is_unique and set(names) == set(expected):
        return table.select_columns(names.get_indexer(expected))
    if len(names) != len(expected) or (all(names) and all(expected) and any(names != expected)):
        different = ", ".join(map(quote_cell, names.symmetric_difference(expected)[:5]))
        raise ValueError(
            f"the files must have the same columns, but they have {len(expected):,} and "
            f"{len(names):,} features, and the unmatched names are [{different}]."
        )
    return table


def _search_points(text: str, separator: str) -> tuple[bool, bool]:
    """Return whether `text` has a decimal point, and whether every point may mark thousands."""
    if "." not in text:
        return False, False
    number = r"[-+]?(?![1-9]\d{0,2}\.\d{3}(?![\dEe]))\d*\.\d+([Ee][-+]?\d+)?"
    padding = '"?' if separator == " " else '[ "]*'
    if re.search(rf"(?m)(^|{separator}){padding}{number}{padding}({separator}|$)", text):
        return True, False
    return False, bool(re.search(r"\.\d{3}", text))


def _parse_rows(lines: pd.Series, separator: str, layout: Layout, as_text: bool) -> pd.DataFrame:
    """Parse the data rows into a frame that has the layout's columns, indexed by line number."""
    try:
        frame = pd.read_csv(
            io.BytesIO("\n".join(lines).encode()),
            sep=r"\s+" if separator == " " else separator,
            names=range(count_columns(lines, separator)),
            dtype=object if as_text else None,
            skipinitialspace=True,
            keep_default_na=False,
            na_values=[""],
            low_memory=False,
        )
    except pd.errors.ParserError:
        line_number = (lines.str.count('"') % 2).idxmax()
        raise ValueError(f"line {line_number}: cannot split the cells. Close the quotes.") from None
    if len(frame) < len(lines):
        raise ValueError("a quoted cell runs over several lines. Close or remove the quotes.")
    frame.index = lines.index
    if (is_long := frame.loc[:, ~frame.columns.isin(layout.columns)].notna().any(axis=1)).any():
        raise ValueError(
            f"line {is_long.idxmax()}: there are too many cells for {len(layout.columns)} columns. "
            f"Delete the extra cells. {THOUSANDS_HINT}"
        )
    return frame.reindex(columns=layout.columns)


def _drop_index_columns(table: Table) -> Table:
    """Drop the leading unnamed columns. pandas adds one each time it reads and saves a table."""
    while len(table.names) and _INDEX_NAME.fullmatch(table.names.iloc[0]):
        if (
            not table.get_column(0).is_unique
            or np.nan_to_num(np.modf(table.numbers[:, 0])[0]).any()
        ):
            raise ValueError(
                "the first column has no name, but duplicates or fractions show that it may not "
                "be a row index. Name it if it is data, or delete it."
            )
        table = table.select_columns(slice(1, None))
    return table._replace(names=table.names.set_axis(range(1, len(table.names) + 1)))


def _infer_label(table: Table) -> int:
    """Return the index of the last column, unless another column is a likelier label."""
    last = len(table.names) - 1

    def is_binary(column: int) -> bool:
        return parse_labels(table.get_column(column)).nunique() == 2

    named = [n for n, name in enumerate(table.names) if normalize_name(name) in _LABEL_NAMES]
    for column in [] if last in named else named:
        if is_binary(column) or not is_binary(last):
            number = table.names.index[column]
            raise ValueError(
                f"column {number}, {quote_cell(table.names[number])}, looks like the label, but "
                f"is not the last. Pass --label {number} or --label last."
            )
    if is_identifier_column(table, last):
        raise ValueError(
            f"the default label, {table.describe_column(last)}, looks like a row identifier. "
            "Select the label with --label, or pass --label last."
        )
    first_count, last_count = (table.get_column(column).nunique() for column in (0, last))
    has_few_values = 1 < first_count <= min(SMALL_CARDINALITY, len(table.numbers) / 2)
    if not any(table.names) and has_few_values and last_count > SMALL_CARDINALITY:
        raise ValueError(
            "only the first column has few values, so it may be the label. "
            "Pass --label first or --label last."
        )
    return last


def _find_column(table: Table, column: str | None, option: str) -> int:
    """Return the index of `column`, a name, number, "first" or "last" passed as `option`."""
    key, names = normalize_name(str(column)), [*map(normalize_name, table.names)]
    if key and names.count(key) > 1:
        raise ValueError(f"several columns are named {quote_cell(column)}. Give {option} a number.")
    indices = {"first": 0, "last": len(names) - 1}
    indices |= {str(number): index for index, number in enumerate(table.names.index)}
    indices |= {name: index for index, name in enumerate(names) if name}
    if key not in indices:
        listed = ", ".join(map(quote_cell, table.names.iloc[:20])) + ", ..." * (len(names) > 20)
        alternative = f"one of {listed}" if any(names) else "--header if the first row holds names"
        raise ValueError(
            f"there is no column {quote_cell(column)}. Give {option} first, last or a number "
            f"from {table.names.index[0]} to {table.names.index[-1]}, or {alternative}."
        )
    return indices[key]
