"""The warning and the exception that report an unsuccessful run."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any


def is_missing_derivative(error: Exception) -> bool:
    """Return whether JAX raised `error` for an operation with no derivative rule.

    Such errors have no common type.
    """
    pattern = r"differentiation rule|transpose rule|cannot be differentiated|support JVP"
    if isinstance(error, NotImplementedError):
        pattern += r"|\brule\b|differentia|derivative|gradient|[jv][vj]p|transpos|lineariz"
    return re.search(pattern, str(error), re.IGNORECASE) is not None


@contextlib.contextmanager
def explain_missing_derivative() -> Iterator[None]:
    """Add the remedy to JAX's error for an operation with no derivative rule."""
    try:
        yield
    except Exception as error:
        if is_missing_derivative(error) and "FiniteDifference" not in str(error):
            error.add_note(
                "If this operation is in the lower loss, which evaluate and most solvers "
                "differentiate twice, pass a solver that needs only gradients: Composed with "
                "direction=directions.FiniteDifferences(), or for a neural network Alternating "
                "with hypergradient=hypergradients.FiniteDifference()."
            )
        raise


class ConvergenceWarning(RuntimeWarning):
    """A result did not pass its convergence test. The message gives the cause and a remedy."""


class DivergenceError(ArithmeticError):
    """A variable became non-finite, or grew to 1e10 times the scale of the first steps.

    Attributes:
        step: The step at which the divergence was detected.
        variable: The name of the variable in the solver's state.
        solution: The last valid solution, whose `state` can be continued. It is None if the error
            is from `Stepper.get_solution`, because a `Stepper` keeps no earlier state.
    """

    def __init__(self, message: str, step: int, variable: str, solution: Any):
        super().__init__(message, step, variable, solution)
        self.step, self.variable, self.solution = step, variable, solution

    def __str__(self) -> str:
        return str(self.args[0])
