"""The settings of a comparison, as a call of `tune`."""

import dataclasses
import functools
import sys
import warnings
from typing import Any

import jax
import numpy as np
import pandas as pd
from jaxtyping import PyTree

from ...common.costs import modelled_seconds
from ...common.errors import ConvergenceWarning
from ...driver.solve import solve
from ...driver.tuning import TuningTable, tune
from ...driver.tuning.ranking import flatten_variables
from ...networks import Network
from ..choices import SOLVERS
from ..tasks.task import Task

_RECORD_COUNT, _MAX_GRID_SHIFTS = 20, 3
# The initial grid, as multiples of the task's step sizes.
_STEP_FACTORS = np.array([0.1, 0.3, 1, 3])
# The resolution of an objective in float32.
_MIN_ERROR = 1e-7
_MAX_VARIABLE_COUNT = 5000


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The settings under which solvers are compared.

    Attributes:
        task: The problem and its default step sizes.
        network: The agents' network.
        cost: The history column in which the budget is measured.
        steps: The budget is the `cost` of this many steps of `DSBO`.
        seeds: The number of runs at each grid point.
        seed: The seed of the key from which the runs' keys are derived.
        goal: A history column and an error, to rank by the cost of reaching that error. None
            ranks by the final objective.
        latency: The seconds per round, for the cost "seconds". See `modelled_seconds`.
        bandwidth: The bits per second of a link, for the cost "seconds".
    """

    task: Task
    network: Network
    cost: str
    steps: int
    seeds: int
    seed: int
    goal: tuple[str, float] | None = None
    latency: float = 1e-3
    bandwidth: float = 1e8

    def tune_solvers(self, names: list[str]) -> tuple[pd.DataFrame, pd.DataFrame, list[str]]:
        """Return the solvers' ranking and best runs, and a message for each skipped solver."""
        variable_count = flatten_variables(*self.task.build_initial_answer()).size
        if variable_count > _MAX_VARIABLE_COUNT:
            raise ValueError(
                f"The problem has {variable_count:,} variables, and a comparison supports at most "
                f"{_MAX_VARIABLE_COUNT:,}. Use dsbo.tune with a custom metric."
            )
        try:
            # The ranking and the messages report everything that tune warns of.
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                table = self._call_tune(names)
        except ValueError as error:
            raise ValueError(_refer_to_options(str(error))) from error
        history = table.history.reindex(columns=_order_history_columns(table.history))
        ranking = table.reindex(columns=["solver", "alpha", "gamma", "step"])
        means = [self.cost, "objective", "error", "hypergradient_norm"]
        ranking[means] = table[means]
        if self.cost != "seconds":
            ranking[self.cost] = table[self.cost].round().astype(int)
        spread = table[["min", "max"]]
        if self.goal:
            ranking[f"{self.goal[0]}_needed"] = table[f"{self.goal[0]}_needed"]
        else:
            spread = self._compute_error(spread)
        ranking = ranking.assign(least=spread["min"], most=spread["max"], at_edge=table["at_edge"])
        return ranking, history, list(map(_refer_to_options, table.skipped))

    def _call_tune(self, names: list[str]) -> TuningTable:
        task, key, (initial, minimum) = self.task, jax.random.key(self.seed), self._objective_range
        seconds = functools.partial(
            modelled_seconds, latency=self.latency, bandwidth=self.bandwidth
        )
        # With step sizes of 0, the step cannot diverge.
        solver = SOLVERS["dsbo"](task, 0.0, 0.0)
        history = solve(task.problem, self.network, solver, steps=1, key=key).history
        step_cost = (seconds(history) if self.cost == "seconds" else history[self.cost])[1]
        if step_cost == 0:
            raise ValueError(f"dsbo uses no {self.cost}. Choose another budget.")
        grid = {"alpha": task.upper_step * _STEP_FACTORS, "gamma": task.lower_step * _STEP_FACTORS}
        return tune(
            task.problem,
            self.network,
            {name: self._build_factory(name) for name in names},
            {name: grid for name in names if name != "self-tuning"},
            metric="objective",
            key=key,
            budget={self.cost: self.steps * float(step_cost)},
            target=minimum + self.goal[1] * (initial - minimum) if self.goal else None,
            cost=self.goal[0] if self.goal else None,
            seeds=self.seeds,
            test_seeds=0,
            max_shifts=_MAX_GRID_SHIFTS,
            record_count=_RECORD_COUNT,
            host_metrics=self._evaluate_point,
            costs={"seconds": seconds},
            progress=sys.stderr.isatty(),
        )

    def _build_factory(self, name: str) -> Any:
        return lambda alpha=None, gamma=None: SOLVERS[name](self.task, alpha, gamma)

    @functools.cached_property
    def _objective_range(self) -> list[float]:
        """F at the initial point, and at the default solver's solution."""
        task, key = self.task, jax.random.key(self.seed)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            problem = task.exact_problem or task.problem
            solution = solve(problem, self.network, tolerance=1e-6, key=key, steps=20_000)
            points = task.build_initial_answer(), (solution.x, solution.y)
            return [task.evaluate_objective(x, y)["objective"] for x, y in points]

    def _evaluate_point(self, x: PyTree, y: PyTree) -> dict[str, float]:
        """Return the objective, hypergradient norm and error, or NaN if `evaluate` fails."""
        with warnings.catch_warnings(action="error", category=ConvergenceWarning):
            try:
                metrics = self.task.evaluate_objective(x, y)
            except ConvergenceWarning:
                metrics = {"objective": np.nan, "hypergradient_norm": np.nan}
        return metrics | {"error": self._compute_error(metrics["objective"])}

    def _compute_error(self, objective: Any) -> Any:
        """Return the fraction of the decrease of F that remains at `objective`."""
        initial, minimum = self._objective_range
        decrease = max(initial - minimum, np.finfo(float).tiny)
        return np.maximum((objective - minimum) / decrease, _MIN_ERROR)


def _order_history_columns(history: pd.DataFrame) -> list[str]:
    """Return the columns of comparison.csv: the step sizes first, and the solver's name last."""
    leading, trailing = ["alpha", "gamma"], ["solver", "at_edge"]
    return [*leading, *history.columns.drop([*leading, *trailing], errors="ignore"), *trailing]


def _refer_to_options(message: str) -> str:
    """Replace the advice about `tune`'s budget in `message` with the command's options."""
    return message.replace("another budget", "another --budget").replace(
        "Raise the budget", "Raise --steps"
    )
