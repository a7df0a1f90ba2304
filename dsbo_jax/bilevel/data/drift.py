"""A test of whether the distribution of rows depends on their position in a sequence."""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

FALSE_POSITIVE_RATE = 1e-6
# The sample holds about _SAMPLE_VALUES values, within these bounds on its rows.
_SAMPLE_VALUES, _MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS = 2**21, 2**10, 2**16
_MAX_COLUMNS_PER_ARRAY = 2**12
_MIN_WINDOW_ROWS = 32


class RowSample:
    """A uniform random sample of a sequence of rows, in their order and in bounded memory.

    Attributes:
        row_count: The number of rows in the sequence so far.
    """

    def __init__(self) -> None:
        self.row_count, self._sample_size, self._fraction = 0, 0, 1.0
        self._parts: list[np.ndarray] = []
        self._generator = np.random.default_rng(0)

    def add_rows(self, arrays: Sequence[np.ndarray]) -> None:
        """Append the batch `arrays`, which have rows on the first axis."""
        count = len(arrays[0])
        self.row_count += count
        indices = np.flatnonzero(self._generator.random(count) < self._fraction)
        if not indices.size:
            return
        columns = [array[indices].reshape(indices.size, -1) for array in arrays]
        columns = [v[:, :: 1 + v.shape[1] // _MAX_COLUMNS_PER_ARRAY].real for v in columns]
        part = np.concatenate([v.astype(np.float64) for v in columns], axis=1)
        self._parts.append(part)
        self._sample_size += len(part)
        capacity = min(max(_SAMPLE_VALUES // part.shape[1], _MIN_SAMPLE_ROWS), _MAX_SAMPLE_ROWS)
        while self._sample_size > capacity:
            rows = self.get_rows()
            self._parts = [rows[self._generator.random(len(rows)) < 0.5]]
            self._sample_size, self._fraction = len(self._parts[0]), self._fraction / 2

    def get_rows(self) -> Float[np.ndarray, "rows columns"]:
        """Return the sample, with the columns of all arrays concatenated."""
        return np.concatenate(self._parts) if self._parts else np.zeros((0, 0))


def has_drift(rows: Float[np.ndarray, "rows columns"]) -> bool:
    """Return whether the location or spread of some column differs between windows of `rows`.

    The rows are split into 2, 4, 8, ... windows. In a random order a window is a sample without
    replacement, so Bernstein's inequality bounds the sum of its scores. With a union bound over
    windows, columns and scores, at most `FALSE_POSITIVE_RATE` of all orders of any rows give True.
    """
    from scipy.stats import rankdata

    row_count, column_count = rows.shape
    if row_count < 2 * _MIN_WINDOW_ROWS:
        return False
    window_counts = 2 ** np.arange(1, int(math.log2(row_count / _MIN_WINDOW_ROWS)) + 1)
    ranks = rankdata(rows, axis=0) / (row_count + 1) - 0.5
    for scores in (ranks, np.abs(ranks)):
        scores = scores - scores.mean(axis=0)
        variances, bounds = scores.var(axis=0), np.abs(scores).max(axis=0)
        for window_count in window_counts:
            # There are two scores and two tails.
            test_count = 4 * column_count * len(window_counts) * window_count
            threshold = math.log(test_count / FALSE_POSITIVE_RATE)
            edges = np.arange(window_count + 1) * row_count // window_count
            sums = np.abs(np.add.reduceat(scores, edges[:-1], axis=0))
            scales = 2 * (np.diff(edges)[:, None] * variances + bounds * sums / 3)
            if np.any((sums**2 > threshold * scales) & (variances > 1e-20)):
                return True
    return False
