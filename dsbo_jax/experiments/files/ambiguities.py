"""Detection of table contents that parse as data, but may not mean what they parse as."""

import re

import numpy as np
import pandas as pd

from .cells import GROUPED_NUMBER, Table, parse_number, quote_cell

_IDENTIFIER_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|uuid|identifier)|id[\W_].*|row[\W_]?(id|num(ber)?|names?)|unnamed: \d+)"
    r"|.*[a-z](Id|ID)"
)
# Names of identifiers, but also of measurements such as a price index or an octane number.
_AMBIGUOUS_NAME = re.compile(r"(?i)#|index|idx|row|serial|(.*[\W_])?(no|nr|number|key)\.?")
_TIME_NAME = re.compile(
    r"(?i)t|(.*[\W_])?(time|date|age|year|quarter|month|week|day|hour|minute|second|period|step"
    r"|epoch)s?([\W_].*)?"
)
_MIN_YEAR, _MAX_YEAR = 1800, 2100
# In fewer rows, distinct or consecutive integers occur by chance.
_MIN_COUNTER_ROWS = 10
# Real identifier columns often have a few duplicates.
_MIN_DISTINCT_FRACTION = 0.9

_TOTAL = re.compile(r"(?i)\b((sub-?)?total[es]?|totaal|sum|suma|summe|somme|gesamt\w*)\b")
_STATISTIC = re.compile(
    r"(?i)(all|overall|count|mean|average|avg|median|min(imum)?|max(imum)?|sd|st(d|\.)? ?dev|std"
    r"|standard deviation|variance|25%|50%|75%|mittelwert|moyenne)\W*"
)
# An unlabelled row must be the sum of this many nonzero terms, or the match may be chance.
_MIN_SUM_TERMS = 4


@np.errstate(all="ignore")
def find_identifier_columns(table: Table, is_kept: np.ndarray) -> np.ndarray:
    """Return the mask of the columns that both name and values show to be identifiers.

    An identifier leaks the label if the rows are sorted by it. Columns in the mask `is_kept`
    are features in any case.

    Raises:
        ValueError: If a column may be either a row number or a feature.
    """
    is_identifier = np.zeros_like(is_kept)
    for column in np.flatnonzero(_match_names(table, _IDENTIFIER_NAME) & ~is_kept).tolist():
        is_identifier[column] = is_identifier_column(table, column)
    row_count = len(table.numbers)
    if row_count < _MIN_COUNTER_ROWS or np.count_nonzero(~is_identifier) < 2:
        return is_identifier
    low, high = table.numbers.min(axis=0), table.numbers.max(axis=0)
    is_time = _match_names(table, _TIME_NAME) | ((low >= _MIN_YEAR) & (high <= _MAX_YEAR))
    candidates = np.flatnonzero(
        (high - low + 1 >= row_count) & ~(is_time | is_kept | is_identifier)
    )
    candidates = candidates[(table.numbers[:, candidates] % 1 == 0).all(axis=0)]
    numbers = table.numbers[:, candidates]
    is_distinct = np.diff(np.sort(numbers, axis=0), axis=0).all(axis=0)
    # Row numbers are shuffled with no gaps, or in order with gaps where rows were deleted.
    is_counter = np.ptp(numbers, axis=0) + 1 == row_count
    is_counter |= (abs(np.diff(numbers, axis=0)) == 1).mean(axis=0) > 0.5
    is_ambiguous = is_distinct & (is_counter | _match_names(table, _AMBIGUOUS_NAME)[candidates])
    if is_ambiguous.any():
        column = candidates[is_ambiguous.argmax()]
        number = table.names.index[column]
        raise ValueError(
            f"{table.describe_column(column)} has a different integer from {low[column]:.0f} to "
            f"{high[column]:.0f} in each row, so it may be a row number, index or identifier. "
            f"Pass --ignore {number} to skip it, or --keep {number} to use it as a feature."
        )
    return is_identifier


def is_identifier_column(table: Table, column: int) -> bool:
    """Return whether `column` has an identifier's name, and distinct integers or texts."""
    numbers = table.numbers[:, column]
    return bool(
        _IDENTIFIER_NAME.fullmatch(table.names.iloc[column])
        and table.get_column(column).nunique() >= _MIN_DISTINCT_FRACTION * len(numbers)
        and (np.isnan(numbers).any() or np.array_equal(numbers, numbers.round()))
    )


@np.errstate(all="ignore")
def find_summary_rows(table: Table) -> np.ndarray:
    """Return the mask of the rows that appear to be totals or statistics of other rows."""
    numbers, is_total = table.numbers, table.match_cells(_TOTAL.search)
    rows, columns = np.nonzero(is_total | table.match_cells(_STATISTIC.fullmatch))
    keywords = pd.DataFrame({"row": rows, "code": table.codes[rows, columns]}).drop_duplicates()
    # A word that occurs in several rows is more likely a category, such as "average".
    named_rows = keywords.drop_duplicates("code", keep=False)["row"]
    is_named, has_total = np.isin(np.arange(len(numbers)), named_rows), is_total.any(axis=1)
    is_summary = np.logical_and.accumulate(is_named[::-1])[::-1].copy()
    is_summary[0] |= is_named[0] and has_total[0]

    # Elsewhere, totals must add up: either the rows since the last total, or all rows.
    totals = np.flatnonzero(has_total & ~is_summary)
    if all(
        _is_sum(numbers[end], numbers[start:end][~is_summary[start:end]], is_labelled=True)
        or _is_sum(numbers[end], numbers[~has_total & ~is_summary], is_labelled=True)
        for start, end in zip([0, *totals + 1], totals, strict=False)
    ):
        is_summary[totals] = True

    remaining = np.flatnonzero(~is_summary)
    if len(remaining) > _MIN_SUM_TERMS:
        numbers = numbers[remaining]
        is_summary[remaining[0]] = _is_sum(numbers[0], numbers[1:], is_labelled=False)
        is_summary[remaining[-1]] = _is_sum(numbers[-1], numbers[:-1], is_labelled=False)
    return is_summary


def check_decimal_marks(
    table: Table, separator: str, decimal: str | None, has_decimal_point: bool
) -> None:
    """Reject numbers in which a comma or a point may be a thousands separator.

    Args:
        table: The table, whose text cells are checked.
        separator: The separator of the cells.
        decimal: The decimal mark that the caller specified, or None.
        has_decimal_point: Whether some cell has a point that can only be a decimal mark.
    """
    texts = table.texts[np.unique(table.codes[:, table.codes.any(axis=0)])]
    commas, points = (
        [t for t in texts if mark in t and parse_number(t) is not None] for mark in ",."
    )
    grouped = [t for t in texts if GROUPED_NUMBER.fullmatch(t) and parse_number(t) is None]
    if decimal:
        cells = grouped + (commas if decimal == "." else points)
        cause = f"is not a number with the decimal mark of --decimal {decimal!r}"
    elif grouped:
        cells, cause = grouped, "has thousands separators"
    elif commas and (points or has_decimal_point):
        cells, cause = commas, "is among numbers that have points"
    elif has_decimal_point or not all(map(GROUPED_NUMBER.fullmatch, commas + points)):
        return
    else:
        cells, cause = commas + points, "has a separator that may mark decimals or thousands"
        if points and separator in ", ":
            # These tables have decimal points by convention. However, no format writes both
            # 950 and the trailing zeros of 1.200, unless the point marks thousands.
            is_padded = table.match_cells(lambda text: "." in text and text.endswith("0"))
            is_integer = table.match_cells(re.compile(r"-?[1-9]\d{0,2}").fullmatch)
            is_mixed = is_padded & is_integer.any(axis=0) & ~np.isnan(table.numbers)
            cells = list(table.texts[table.codes[is_mixed]])
    if cells:
        row = table.match_cells(cells[0].__eq__).any(axis=1).argmax()
        raise ValueError(
            f"{quote_cell(cells[0])} on line {table.line_numbers[row]} {cause}. Pass --decimal '.' "
            "if commas mark thousands, or --decimal ',' if points do, or correct the cell."
        )


def _match_names(table: Table, pattern: re.Pattern[str]) -> np.ndarray:
    return np.array([bool(pattern.fullmatch(name)) for name in table.names], bool)


def _is_sum(row: np.ndarray, terms: np.ndarray, is_labelled: bool) -> bool:
    """Return whether at least half of the numbers in `row` are the column sums of `terms`.

    Unless `is_labelled`, which means that the row has a word such as "Total", sums that could
    match by chance do not count.
    """
    # A labelled total may have been rounded.
    tolerance = 1e-2 if is_labelled else 1e-6
    matches = np.isclose(row, np.nansum(terms, axis=0), rtol=tolerance, atol=0) & (row != 0)
    if not is_labelled:
        matches &= (np.count_nonzero(terms, axis=0) >= _MIN_SUM_TERMS) & (terms != row).all(axis=0)
    return bool(matches.any() and 2 * matches.sum() >= np.isfinite(row).sum())
