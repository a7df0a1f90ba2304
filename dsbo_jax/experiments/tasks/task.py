"""A problem, with the settings and functions that the command uses to solve and report it."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh
from jaxtyping import PyTree

from ...bilevel.evaluation import evaluate
from ...bilevel.problem import Problem
from ...solvers import Solver

MetricsFunction = Callable[[PyTree, PyTree], dict[str, float]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    """One problem on one data set.

    Attributes:
        title: The names of the problem and of the data.
        problem: The problem to solve.
        steps: The default step count of a solver that draws one batch per step.
        self_tuning_steps: The default step count of the default solver. None runs to convergence.
        stops_early: Whether `self_tuning_steps` ends the run before convergence on purpose, to
            avoid overfitting.
        upper_step: The initial alpha, for solvers that take step sizes.
        lower_step: The initial gamma, for solvers that take step sizes.
        curvature: The minimum and maximum curvature of g, for `DenseDSBO`.
        exact_problem: An equivalent problem with exact expectations, if `problem` has a `Stream`.
        compute_scores: Returns additional results from the final x and y.
        save_figures: Writes additional figures and files of the final x and y to a directory.
        tolerance: The tolerance of `evaluate`, if its default is too slow.
        sample_count: The samples per agent that `evaluate` draws from a `Stream`.
        record_count: The number of records in a run's history.
        compute_history_metrics: Returns the metrics of a record from x and y, replacing
            those of `evaluate` where it is too slow.
        build_neural_solver: If y is a neural network, returns the default solver for a run of
            that many steps. `evaluate` cannot solve for such a y, so `compute_history_metrics` is
            required, and replaces it in the report too.
        baselines: Variants of this task by name, which the command also runs, each with its
            default solver and for the same number of steps.
    """

    title: str
    problem: Problem
    steps: int = 20_000
    self_tuning_steps: int | None = None
    stops_early: bool = False
    upper_step: float
    lower_step: float
    curvature: tuple[float, float] = (1.0, 1.0)
    exact_problem: Problem | None = None
    compute_scores: Callable[[PyTree, PyTree], dict[str, Any]] = lambda x, y: {}
    save_figures: Callable[[PyTree, PyTree, Path], None] = lambda x, y, output_directory: None
    tolerance: float | None = None
    sample_count: int | None = None
    record_count: int = 40
    compute_history_metrics: MetricsFunction | None = None
    build_neural_solver: Callable[[int], Solver] | None = None
    baselines: dict[str, "Task"] = dataclasses.field(default_factory=dict)

    @property
    def default_solver(self) -> str:
        """The name of the solver that the command uses if none is named."""
        return "alternating" if self.build_neural_solver else "self-tuning"

    def build_initial_answer(self) -> tuple[PyTree, PyTree]:
        """Return the initial x and y, shaped like those of a solution."""
        return self.problem.build_initial_answer(self.problem.agents or 1)

    def evaluate_objective(
        self, x: PyTree, y: PyTree, mesh: Mesh | None = None
    ) -> dict[str, float]:
        """Return F(x) and the hypergradient norm, using `y` as the initial guess for y*(x)."""
        result = evaluate(
            self.exact_problem or self.problem,
            x,
            y=y,
            samples=self.sample_count,
            key=jax.random.key(0),
            tolerance=self.tolerance,
            mesh=mesh,
        )
        return {
            "objective": float(result.value),
            "hypergradient_norm": float(result.hypergradient_norm),
        }
