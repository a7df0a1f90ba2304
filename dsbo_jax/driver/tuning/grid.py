"""A grid search whose window moves while its best cell has an unevaluated neighbor."""

import dataclasses
import itertools
import math
import numbers
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ..cell_runner import Cell

# A cell's index on each axis. Indices beyond the user's values belong to extrapolated values.
Index = tuple[int, ...]
# A lower score is better, and one with an infinite last entry is a failure.
Score = tuple[float, ...]
Bounds = Mapping[str, tuple[float, float]]

# While every cell fails, each window extends a traced axis by this many values in each direction.
_EXPANSION_STRIDE = 2


def is_numeric(values: list[Any], kind: type = numbers.Real) -> bool:
    """Return whether all `values` are numbers of the type `kind`, and none is a bool or NaN."""
    return all(isinstance(v, kind) and not isinstance(v, bool) and v == v for v in values)


@dataclasses.dataclass
class _Axis:
    """The values of one setting by index. A movable axis is sorted, and can be extended."""

    values: dict[int, Any]
    is_movable: bool
    window_size: int
    bounds: tuple[float, float]
    expansion_stride: int
    is_accepted: Callable[[Any], bool]

    def __post_init__(self) -> None:
        self.initial_indices = list(self.values)

    def extend_index(self, index: int, direction: int) -> int:
        """Return the index `expansion_stride` past `index`, or the last valid one before that."""
        for _ in range(self.expansion_stride):
            next_index = index + direction
            if self.has_index(next_index) and self.is_accepted(self.values[next_index]):
                index = next_index
        return index

    def has_index(self, index: int) -> bool:
        """Return whether `index` has a value, after extrapolating toward it within the bounds."""
        while self.is_movable and index not in self.values:
            direction = 1 if index > 0 else -1
            indices = sorted(self.values, reverse=direction < 0)
            value = self._extrapolate([self.values[n] for n in indices], direction)
            if not (value - self.values[indices[-1]]) * direction > 0 or math.isinf(value):
                break
            self.values[indices[-1] + direction] = value
        return index in self.values

    def _extrapolate(self, values: list[Any], direction: int) -> Any:
        """Return the value after `values`, which are sorted in `direction`."""
        last, positive = values[-1], [v for v in values if 0 < v < math.inf]
        is_integer, (low, high) = is_numeric(values, numbers.Integral), self.bounds
        if min(values) < 0:
            value = 2 * last - values[-2]
        elif is_integer:
            # An integer often multiplies the work of a step, so it grows slowly.
            value = 2 * last if direction > 0 else -(-last // 2)
        else:
            # Alternating the last two ratios continues 0.1, 0.3, 1 with 3, 10.
            first, second, *_ = positive[-3:] if len(positive) > 1 else (1, 3**direction)
            value = last * second / first
            if last < 1 < value and not self.is_accepted(value):
                value = 1.0
        if is_integer:
            value = min(max(value, low), high)
            return math.floor(value) if direction > 0 else math.ceil(value)
        return float(min(max(float(f"{value:.12g}"), low), high))


class MovingGrid:
    """The state of a search over `grid`.

    Args:
        grid: The initial values of each setting. Two or more numbers make a movable axis.
        traced: The settings whose values share an executable. Others gain one value per shift.
        bounds: The minimum and maximum value of some settings.
        is_accepted: Returns whether the solver can be constructed from a cell.

    Attributes:
        scores: The score of each cell that was evaluated.
    """

    def __init__(
        self,
        grid: dict[str, list[Any]],
        traced: Collection[str],
        bounds: Bounds,
        is_accepted: Callable[[Cell], bool],
    ):
        self.scores: dict[Index, Score] = {}
        self._is_accepted, first_cell = is_accepted, {n: v[0] for n, v in grid.items()}

        def build_axis(name: str, values: list[Any]) -> _Axis:
            values = sorted(set(values)) if is_numeric(values) else values
            is_movable = is_numeric(values) and len(values) > 1
            return _Axis(
                dict(enumerate(values)),
                is_movable,
                2 if is_movable and name not in traced else len(values),
                bounds.get(name, (-math.inf, math.inf)),
                _EXPANSION_STRIDE if name in traced else 1,
                lambda value: is_accepted(first_cell | {name: value}),
            )

        self._axes = {name: build_axis(name, values) for name, values in grid.items()}

    @property
    def has_only_failures(self) -> bool:
        """Whether no cell has a finite score."""
        return all(score[-1] == math.inf for score in self.scores.values())

    def get_cell(self, index: Index) -> Cell:
        """Return the settings at `index`."""
        return {n: v.values[i] for (n, v), i in zip(self._axes.items(), index, strict=True)}

    def list_window(self) -> list[Index]:
        """Return the new cells of the next window, or none if the best is not on an edge."""
        if not self.scores:
            return list(itertools.product(*(axis.values for axis in self._axes.values())))
        if self.has_only_failures:
            return self._list_expanded_window()
        best = self.find_best()
        if not (edges := self.find_edges(best)):
            return []
        ranges = []
        for (name, axis), position in zip(self._axes.items(), best, strict=True):
            size, directions = axis.window_size, edges.get(name)
            offset = 0 if directions == [1] else size - 1 if directions == [-1] else 1
            first = position - offset if axis.is_movable else 0
            ranges.append(range(first, first + size + (directions == [-1, 1] and size == 2)))
        return list(filter(self._is_unevaluated, itertools.product(*ranges)))

    def _list_expanded_window(self) -> list[Index]:
        """Combine a new minimum, the initial values and a new maximum of each axis.

        Failures do not indicate a direction: a step size must shrink, and a curvature bound grow.
        """
        ranges = [
            sorted(
                {axis.extend_index(min(indices), -1), axis.extend_index(max(indices), 1)}
                | set(axis.initial_indices)
            )
            for axis, *indices in zip(self._axes.values(), *self.scores, strict=True)
        ]
        return list(filter(self._is_unevaluated, itertools.product(*ranges)))

    def find_best(self) -> Index:
        """Return the cell with the lowest score.

        A tie goes to a cell that is not on an edge, so a setting with no effect does not move.
        """
        best_score = min(self.scores.values())
        tied = sorted(index for index, score in self.scores.items() if score == best_score)
        if self.has_only_failures:
            return tied[0]
        return min(tied, key=lambda index: len(self.find_edges(index)))

    def find_edges(self, index: Index) -> dict[str, list[int]]:
        """Return each setting's directions, -1 or 1, from `index` to an unevaluated neighbor."""
        edges: dict[str, list[int]] = {}
        for (n, (name, axis)), step in itertools.product(enumerate(self._axes.items()), (-1, 1)):
            neighbor = (*index[:n], index[n] + step, *index[n + 1 :])
            if axis.is_movable and self._is_unevaluated(neighbor):
                edges.setdefault(name, []).append(step)
        return edges

    def _is_unevaluated(self, index: Index) -> bool:
        return (
            index not in self.scores
            and all(map(_Axis.has_index, self._axes.values(), index))
            and self._is_accepted(self.get_cell(index))
        )
