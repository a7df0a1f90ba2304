"""A problem on NumPy arrays, with a float64 reference solution that does not use the library."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import minimize

import dsbo_jax as dsbo

Table = tuple[np.ndarray, ...]
BATCH_SIZE = 8
_MAX_NEWTON_STEPS = 2000


@dataclasses.dataclass(frozen=True, eq=False)
class ReferenceProblem:
    """Two losses on one row, and their pooled rows, which are partitioned among agents in order."""

    upper: Callable[..., Any]
    lower: Callable[..., Any]
    x0: np.ndarray
    y0: np.ndarray
    validation: Table
    training: Table
    agent_count: int
    # The result of the last lower solve, if any, as a warm start.
    _last_y: list[np.ndarray] = dataclasses.field(default_factory=list)

    def build_problem(self, stream: bool = False) -> dsbo.Problem:
        """Return the library's problem. With `stream`, the solver can only sample the rows."""

        def build_source(table: Table) -> Any:
            shards = tuple(np.stack(np.split(column, self.agent_count)) for column in table)
            if stream:
                return dsbo.Stream(_draw_row, shards, BATCH_SIZE)
            return dsbo.Shards.stacked(shards, BATCH_SIZE)

        data = map(build_source, (self.validation, self.training))
        return dsbo.Problem(self.upper, self.lower, self.x0, self.y0, *data)

    def compute_errors(self, x: Any, y: Any) -> tuple[float, float]:
        """Return the fractions of the possible decrease of F, and of g, that remain at `x`, `y`."""
        with jax.enable_x64():
            x, y = np.asarray(x, float), np.asarray(y, float)
            value, initial_value, minimum = (
                float(self._lower_derivatives(x, point)[0])
                for point in (y, self.y0, self._solve_lower(x))
            )
        return self.compute_gap(x), (value - minimum) / (initial_value - minimum)

    def compute_gap(self, x: Any) -> float:
        """Return (F(x) - min F) / (F(x0) - min F)."""
        with jax.enable_x64():
            value, initial_value = (
                self._compute_objective(np.asarray(point, float))[0] for point in (x, self.x0)
            )
            return (value - self._minimum) / (initial_value - self._minimum)

    @functools.cached_property
    def _minimum(self) -> float:
        """The lowest F that L-BFGS-B reaches from x0 or from 0."""
        options = {"ftol": 1e-13, "gtol": 1e-11, "maxiter": 250}
        return min(
            minimize(self._compute_objective, x, jac=True, method="L-BFGS-B", options=options).fun
            for x in np.unique([self.x0, 0 * self.x0], axis=0)
        )

    def _compute_objective(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """Return F and its gradient at `x`, by dense solves."""
        y = self._solve_lower(x)
        value, (grad_x, grad_y) = self._upper_derivatives(x, y)
        _, _, (jacobian, hessian) = self._lower_derivatives(x, y)
        return float(value), grad_x - np.linalg.solve(hessian, grad_y) @ jacobian

    def _solve_lower(self, x: np.ndarray) -> np.ndarray:
        """Return y*(x) by damped Newton steps, from the better of y0 and the last result."""
        starts = [
            (y, self._lower_derivatives(x, y)) for y in (np.asarray(self.y0, float), *self._last_y)
        ]
        y, (value, gradient, (_, hessian)) = min(starts, key=lambda start: start[1][0])
        step_size = 1.0
        for _ in range(_MAX_NEWTON_STEPS):
            trial = y - step_size * np.linalg.solve(hessian, gradient)
            if gradient @ (y - trial) <= 1e-15 * abs(value):
                break
            derivatives = self._lower_derivatives(x, trial)
            if derivatives[0] < value:
                y, (value, gradient, (_, hessian)) = trial, derivatives
                step_size = min(1, 4 * step_size)
            else:
                step_size /= 4
        self._last_y[:] = [y]
        return y

    @functools.cached_property
    def _upper_derivatives(self) -> Callable[..., Any]:
        """The function of x and y that returns f and its two gradients."""
        return _compile_on_table(
            lambda f: jax.value_and_grad(f, (0, 1)), self.upper, self.validation
        )

    @functools.cached_property
    def _lower_derivatives(self) -> Callable[..., Any]:
        """The function of x and y that returns g, grad_y g, and the two Jacobians of grad_y g."""

        def differentiate(g: Any) -> Any:
            gradient = jax.grad(g, 1)
            return lambda x, y: (g(x, y), gradient(x, y), jax.jacfwd(gradient, (0, 1))(x, y))

        return _compile_on_table(differentiate, self.lower, self.training)


def _compile_on_table(transform: Any, loss: Any, table: Table) -> Callable[..., Any]:
    """Return `transform` of the mean of `loss` over `table`, as a function of x and y in NumPy."""

    @jax.jit
    def apply_transform(rows: Any, x: Any, y: Any) -> Any:
        return transform(lambda x, y: jax.vmap(loss, (None, None, 0))(x, y, rows).mean())(x, y)

    # The solver receives the rows in float32.
    rows = tuple(jnp.asarray(np.float32(column), float) for column in table)
    return lambda x, y: jax.device_get(apply_transform(rows, x, y))


def _draw_row(key: Any, table: Table) -> Table:
    index = jax.random.choice(key, len(table[0]))
    return tuple(column[index] for column in table)
