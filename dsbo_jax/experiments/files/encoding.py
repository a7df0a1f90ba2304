"""Encoding of a table's columns as features, and of labels as classes or regression targets."""

import re
import unicodedata
from typing import Any

import numpy as np
import pandas as pd

from .cells import MISSING_MARKERS, Table, check_dense_size, parse_number, quote_cell

MAX_CLASSES = 1000
TASKS = ("classification", "regression")

# Up to this many distinct values are classes or categories, even if they rarely repeat.
SMALL_CARDINALITY = 20
# Spreadsheets and word processors write -1 as (1), as 1- or with a dash.
_NEGATIVE_NUMBER = re.compile(r"^(?:\(([\d.,]+)\)|([\d.,]+)-|[\u2010-\u2014]([\d.,]+))$")
# An amount with a unit or with thousands separators is not a category.
_AMOUNT = re.compile(r"[^\w<>=]{0,2}\d[\d.,'\u2019\s]*(\W| \w{1,3})?")


def validate_features(table: Table) -> np.ndarray:
    """Reject invalid cells, and return the mask of the categorical columns: those mostly text."""
    row_count, is_nan = len(table.numbers), np.isnan(table.numbers)
    is_missing = is_nan & table.match_cells(lambda text: text.casefold() in MISSING_MARKERS)
    is_text = is_nan & ~is_missing
    is_categorical = 2 * (is_text & ~table.match_cells(_AMOUNT.fullmatch)).sum(axis=0) > row_count
    if (is_invalid := np.where(is_categorical, is_missing, ~np.isfinite(table.numbers))).any():
        column, row = divmod(int(is_invalid.T.argmax()), row_count)
        cause = "is not finite. Give a number or delete the row"
        if is_text[row, column]:
            cause = (
                "is not a plain number such as -1234.5, with no unit or thousands separator. "
                "Replace it, or pass --header if the line holds the names"
            )
        elif (
            is_missing[row, column] and parse_number(table.texts[table.codes[row, column]]) is None
        ):
            cause = "is missing. Fill it in or delete the row"
        raise ValueError(f"{table.describe_cell(row, column)} {cause}.")
    codes, _ = pd.factorize(_fold_case(table))
    ordered = np.sort(codes[table.codes[:, is_categorical]], axis=0)
    counts = 1 + np.count_nonzero(np.diff(ordered, axis=0), axis=0)
    if counts.max(initial=0) > max(SMALL_CARDINALITY, min(row_count / 2, MAX_CLASSES)):
        column = int(np.flatnonzero(is_categorical)[counts.argmax()])
        raise ValueError(
            f"{table.describe_column(column)} has {counts.max():,} different words, such as "
            f"{quote_cell(table.get_column(column).iloc[0])}, too many for categories. Convert it "
            f"to numbers, or pass --ignore {table.names.index[column]}."
        )
    return is_categorical


def encode_features(tables: list[Table], is_categorical: np.ndarray) -> tuple[np.ndarray, pd.Index]:
    """Return the stacked rows of `tables`, and the name of each feature.

    The numeric columns come first, and then the one-hot categorical ones, named column=word.
    """
    words = np.vstack([_fold_case(table)[table.codes[:, is_categorical]] for table in tables])
    codes, vocabulary = pd.factorize(words.ravel(), sort=True)
    # A category is a pair of a column and a word, and the pairs are sorted in that order.
    pairs = codes.reshape(words.shape) + len(vocabulary) * np.arange(words.shape[1])
    indices, categories = pd.factorize(pairs.ravel(), sort=True)
    check_dense_size(len(words), len(is_categorical) + len(categories))
    indicators = np.zeros((len(words), len(categories)))
    np.put_along_axis(indicators, indices.reshape(words.shape), 1, axis=1)
    numbers = np.vstack([table.numbers[:, ~is_categorical] for table in tables])
    names = build_column_names(tables[0])
    columns, word_indices = np.divmod(categories, len(vocabulary))
    category_names = names[is_categorical][columns] + "=" + vocabulary[word_indices]
    return np.hstack([numbers, indicators]), pd.Index([*names[~is_categorical], *category_names])


def build_column_names(table: Table) -> np.ndarray:
    """Return each column's name on one line, with its number if the name is empty or repeated."""
    names = table.names.str.split().str.join(" ")
    numbers = "column " + names.index.astype(str).to_numpy(object)
    names = names.mask(names.duplicated(keep=False) & (names != ""), names + " (" + numbers + ")")
    return np.where(names == "", numbers, names.to_numpy(object))


def parse_labels(column: pd.Series) -> pd.Series:
    """Normalize the labels in `column`: 1, +1 and 1.0 are equal, and so are Yes and yes."""
    labels = column
    if column.dtype == object:
        codes, cells = column.factorize()
        labels = pd.Series(
            np.array([*map(_parse_label, cells)], object)[codes], column.index, object
        )
    if (is_invalid := labels.isna() | labels.isin([*MISSING_MARKERS, np.inf, -np.inf])).any():
        cell = column[line_number := is_invalid.idxmax()]
        is_empty = pd.isna(cell) or cell == ""
        cause = "missing" if is_empty else f"{quote_cell(cell)}, which is missing or not finite"
        raise ValueError(
            f"line {line_number}: the label is {cause}. Give a label or delete the row."
        )
    return labels


def encode_labels(labels: pd.Series, task: str | None) -> tuple[np.ndarray, list[Any] | None]:
    """Return the class index of each row and the classes, or regression targets and None.

    If `task` is None, it is inferred from the values and frequencies of `labels`.
    """
    counts = labels.value_counts()
    words = [label for label in counts.index if isinstance(label, str)]
    numbers = np.sort(counts.index.drop(words).to_numpy(float))

    def describe_label(label: Any) -> str:
        return f"{quote_cell(label)} on line {(labels == label).idxmax()}"

    if len(counts) == 1:
        raise ValueError(
            f"every row has the label {quote_cell(labels.iloc[0])} (ignoring letter case). Add "
            "rows with other labels, or select another column with --label."
        )
    is_integer = np.all(numbers % 1 == 0)
    is_discrete = is_integer and (len(counts) <= SMALL_CARDINALITY or np.all(np.diff(numbers) == 1))
    has_classes = words or len(counts) == 2 or (is_discrete and counts.median() > 1)
    if task == "regression" or not (task or has_classes):
        if words:
            raise ValueError(
                f"regression needs numbers, but the label is {describe_label(words[0])}. "
                "Correct that row, or pass --task classification."
            )
        return labels.to_numpy(float), None
    if len(counts) > MAX_CLASSES or (not task and len(counts) > 2 and counts.min() == 1):
        raise ValueError(
            f"there are {len(counts):,} label values, the rarest "
            f"{describe_label(counts.idxmin())}. Correct that row, or pass --label, --header or "
            f"--task. The limit is {MAX_CLASSES:,} classes."
        )
    classes = [*numbers.tolist(), *sorted(words)]
    return pd.Index(classes).get_indexer(labels), classes


def _parse_label(cell: str) -> float | str:
    # Sorted as text, "+" and "-" would swap the classes.
    text = cell + "1" if cell in ("+", "-") else _NEGATIVE_NUMBER.sub(r"-\1\2\3", cell.casefold())
    return text if (number := parse_number(text)) is None else number


def _fold_case(table: Table) -> np.ndarray:
    return np.array([unicodedata.normalize("NFC", v.casefold()) for v in table.texts], object)
