"""Functions that `solve` calls on the host at every record."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from .common.checks import validate_integer, validate_scalar

__all__ = ["Callback", "EarlyStopping", "Record"]

_METRIC_RTOL = 1e-4


@dataclasses.dataclass(frozen=True)
class Record:
    """The argument of a callback. It stays valid after the callback returns.

    Attributes:
        step: The number of steps taken.
        x: The answer at that step, shaped like `Solution.x`.
        y: The answer at that step, shaped like `Solution.y`.
        metrics: The row of the history, as NumPy values by column name.
    """

    step: int
    x: PyTree
    y: PyTree
    metrics: dict[str, Any]


class Callback:
    """The base class of a callback that has a state, or that changes the solution.

    Any other callback can be a plain function of a `Record`.

    Attributes:
        state: A pytree of arrays with fixed shapes, which checkpoints store and restore.
        name: Identifies `state` in a checkpoint. A state with another name is not restored.
    """

    state: PyTree = None
    name: str = ""

    def start_run(self, record: Record) -> None:
        """Initialize `state` from the first `record` of a call of `solve`."""

    def __call__(self, record: Record) -> bool | None:
        """Process `record`, and return True to end the run at its step."""

    def finish_run(self, solution: Any) -> Any:
        """Return the `Solution` that `solve` is to return in place of `solution`."""
        return solution


class _BestPoint(NamedTuple):
    """The best record so far, and the records since the last improvement above `min_delta`."""

    step: Any
    value: Any
    point: tuple[PyTree, PyTree]
    reference_value: Any
    stale_count: Any
    last_step: Any
    last_value: Any


class EarlyStopping(Callback):
    """End a run when a metric stops improving, and make `solve` return the best point.

    `Solution.x` and `.y` are then those of the best record, also if the run reaches `steps`.
    `Solution.history` and `.state` are those of the last step. A value that is NaN never improves.

    Args:
        metric: The name of a scalar column of the history, or a host function `fn(x, y)`.
        patience: The number of consecutive records with no improvement that ends the run.
        min_delta: The smallest change of the metric that counts as an improvement.
        mode: "min" if a lower value is better, or "max" if a higher one is.
    """

    state: _BestPoint

    def __init__(
        self,
        metric: str | Callable[[PyTree, PyTree], Any],
        *,
        patience: int = 10,
        min_delta: float = 0.0,
        mode: Literal["min", "max"] = "min",
    ):
        if not isinstance(metric, str) and not callable(metric):
            raise ValueError(f"metric must be a column name or a function, but is {metric!r}.")
        if mode not in ("min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', but is {mode!r}.")
        self.metric, self.patience = metric, validate_integer(patience, "patience")
        self.min_delta = float(validate_scalar(min_delta, "min_delta"))
        label = metric if isinstance(metric, str) else getattr(metric, "__name__", "function")
        self.name, self._sign = f"EarlyStopping({label}, {mode})", 1 if mode == "min" else -1

    @property
    def best_step(self) -> int:
        """The step of the best record, or -1 if no record had a finite value."""
        return int(self.state.step)

    @property
    def best_value(self) -> float:
        """The metric at `best_step`."""
        return self._sign * float(self.state.value)

    def start_run(self, record: Record) -> None:
        self.state = _BestPoint(-1, math.inf, (record.x, record.y), math.inf, 0, -1, math.inf)
        self._is_first_call = True

    def __call__(self, record: Record) -> bool:
        state = self.state
        if self._is_first_call and state.step >= 0 and callable(self.metric):
            # The checkpoint may be from a run with another function of the same name.
            value = self._compute_value(Record(state.step, *state.point, {}))
            if not math.isclose(value, state.value, rel_tol=_METRIC_RTOL):
                value = math.inf if math.isnan(value) else value
                state = state._replace(value=value, reference_value=value, stale_count=0)
        # A resumed run repeats the last record of its checkpoint.
        if record.step > state.last_step:
            value, stale_count = self._compute_value(record), state.stale_count + 1
            state = state._replace(stale_count=stale_count, last_step=record.step, last_value=value)
            if value < state.value:
                state = state._replace(step=record.step, value=value, point=(record.x, record.y))
            if value < state.reference_value - self.min_delta:
                state = state._replace(reference_value=value, stale_count=0)
        self.state, self._is_first_call = state, False
        return bool(state.stale_count >= self.patience)

    def finish_run(self, solution: Any) -> Any:
        is_tied = solution.converged and self.state.last_value == self.state.value
        if is_tied or self.best_step in (-1, solution.state.step):
            return solution
        x, y = self.state.point
        # The convergence test was not run at this point.
        converged = None if solution.converged is None else False
        return dataclasses.replace(solution, x=x, y=y, converged=converged)

    def _compute_value(self, record: Record) -> float:
        """Return the metric at `record`, with the sign for which lower is better."""
        if not isinstance(self.metric, str):
            # The function may modify a Flax module in place, so it gets a copy.
            value = self.metric(*jax.tree.map(lambda leaf: leaf, (record.x, record.y)))
        elif (value := record.metrics.get(self.metric)) is None:
            raise ValueError(
                f"metric={self.metric!r} is not a column of the history, which has "
                f"{list(record.metrics)}. Add it to solve's metrics, or pass a function."
            )
        if np.ndim(value) or np.asarray(value).dtype == object:
            raise ValueError(f"The metric of {self.name} must be one number, but is {value!r}.")
        return self._sign * float(value)
