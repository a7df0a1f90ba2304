"""Reducing the records of one cell's runs to a score and to the statistics of a table row."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import numpy as np
import pandas as pd
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from ..chunks import POINT
from .grid import Score

HostMetrics = Callable[[PyTree, PyTree], Mapping[str, float]]


@dataclasses.dataclass(frozen=True)
class Criterion:
    """The quantity that ranks runs: the final `metric`, or the `cost` of reaching `target`.

    `sign` is 1 if a lower metric is better, and otherwise -1.
    """

    metric: str
    sign: int
    target: float | None
    cost: str

    @property
    def column(self) -> str:
        """The name of the ranked quantity in the table."""
        return self.metric if self.target is None else f"{self.cost}_needed"

    def compute_score(self, runs: pd.DataFrame, add_metrics: Callable[[Any], Any]) -> Score:
        """Return the number of failed `runs`, their mean cost to the target, and their mean loss.

        `add_metrics` adds the host's metrics to records, and gets only those that the score needs.
        """
        losses = self.sign * add_metrics(select_final_records(runs))[self.metric].astype(float)
        if failure_count := int((losses.isna() | (losses == np.inf)).sum()):
            return failure_count, np.inf, np.inf
        is_reached = self.target is not None and losses.max() <= self.sign * self.target
        cost = self.compute_values(add_metrics(runs)).mean() if is_reached else np.inf
        return 0, cost, losses.mean()

    def compute_values(self, runs: pd.DataFrame) -> pd.Series:
        """Return the ranked quantity for each seed of `runs`.

        The cost of a target is that of the record from which the metric stays at the target or
        beyond it. It is infinite if there is none.
        """
        if self.target is None:
            return select_final_records(runs)[self.metric].astype(float)
        reverse = runs[::-1]
        is_reached = self.sign * reverse[self.metric].astype(float) <= self.sign * self.target
        stays_reached = is_reached.groupby(reverse["seed"]).cummin()
        costs = reverse[self.cost].astype(float).where(stays_reached, np.inf)
        return costs.groupby(reverse["seed"]).min()

    def summarize_runs(self, runs: pd.DataFrame, columns: list[str]) -> dict[str, Any]:
        """Return the ranked quantity's statistics over seeds, and the final means of `columns`."""
        values, final = self.compute_values(runs).to_numpy(), select_final_records(runs)
        has_std = len(values) > 1 and np.isfinite(values).all()
        statistics = {
            self.column: values.mean(),
            "std": values.std(ddof=1) if has_std else np.nan,
            "min": values.min(),
            "max": values.max(),
        }
        means = {name: final[name].astype(float).mean(skipna=False) for name in columns}
        return statistics | means | {"step": final["step"].iloc[0]}


def select_final_records(runs: pd.DataFrame) -> pd.DataFrame:
    """Return the last record of each of `runs`, which have equal lengths."""
    return runs[runs["step"] == runs["step"].max()]


def flatten_variables(x: PyTree, y: PyTree) -> Array:
    """Concatenate the floating-point leaves of `x` and `y` into one vector."""
    return ravel_pytree(eqx.filter((x, y), eqx.is_inexact_array))[0]


class HostEvaluator:
    """Computes `function(x, y)` at recorded points, which are shaped like the answer `template`.

    It also computes each of `scalar_functions`, which return one number each.

    Attributes:
        names: The names of all the results.
    """

    def __init__(
        self,
        function: HostMetrics,
        scalar_functions: Mapping[str, Callable[[PyTree, PyTree], Any]],
        template: tuple[PyTree, PyTree],
    ):
        self._function, self._scalar_functions = function, scalar_functions
        self._template = template
        self._unravel = ravel_pytree(eqx.filter(template, eqx.is_inexact_array))[1]
        if not isinstance(initial := function(*template), Mapping):
            raise ValueError(f"host_metrics must return a dictionary, but returned {initial!r}.")
        for name, scalar_function in scalar_functions.items():
            if shape := np.shape(scalar_function(*template)):
                raise ValueError(f"The metric {name!r} must be a scalar, but has shape {shape}.")
        self.names = [*scalar_functions, *initial]

    def add_metrics(self, records: pd.DataFrame) -> pd.DataFrame:
        """Replace the points of `records` with the metrics, which are NaN after a divergence."""

        def evaluate_point(point: Any) -> dict[str, float]:
            if point is None:
                return {}
            x, y = eqx.combine(self._unravel(point), self._template)
            metrics = {n: fn(x, y) for n, fn in self._scalar_functions.items()}
            metrics |= self._function(x, y)
            return {name: float(value) for name, value in metrics.items()}

        rows = list(map(evaluate_point, records[POINT]))
        metrics = pd.DataFrame(rows, records.index, self.names, dtype=float)
        return pd.concat([records.drop(columns=POINT), metrics], axis=1)
