"""Points at which F has been estimated, and how two of them compare."""

from typing import NamedTuple

import jax.numpy as jnp

from ...common.consensus import ConsensusVector, Reductions
from ...common.scalars import Count, Flag, Scalar
from .feasible_set import Face

# Over a short step, F changes by no more than its gradients predict. This factor is a margin.
_MAX_EXPLAINED = 4


class Point(NamedTuple):
    """An x, with the fields of its `Estimate`.

    Attributes:
        noise: The noise of F near `x`, as measured by short steps. It is part of
            `error`, and exceeds the rounding of f if terms cancel inside the loss.
        reduced_gradient: The part of the gradient that is tangent to the active constraints.
    """

    x: ConsensusVector
    y: ConsensusVector
    z: ConsensusVector
    scale: ConsensusVector
    value: Scalar
    error: Scalar
    magnitude: Scalar
    noise: Scalar
    gradient: ConsensusVector
    reduced_gradient: ConsensusVector
    face: Face | None

    @property
    def face_error(self) -> Scalar | float:
        """How far F changes when the projection rounds x off its face."""
        return 0.0 if self.face is None else self.face.value_error


class Trial(NamedTuple):
    """A point, compared with the best one.

    Attributes:
        status: The `Status` of the estimate at `point`.
        is_valid: Whether the value of `point` can be used.
        s: The step from the best point.
        y: The change of the gradient, within the face.
        predicted_decrease: The decrease that the best point's gradient predicts.
        final_decrease: The decrease that this point's gradient predicts.
        value_decrease: The difference of the two values of F.
        error: The error of that difference.
    """

    point: Point
    status: Count
    is_valid: Flag
    s: ConsensusVector
    y: ConsensusVector
    predicted_decrease: Scalar
    final_decrease: Scalar
    value_decrease: Scalar
    error: Scalar

    @classmethod
    def from_points(
        cls,
        best: Point,
        point: Point,
        status: Count,
        is_valid: Flag,
        y: ConsensusVector,
        sums: Reductions,
    ) -> "Trial":
        """Return the comparison of `point` with `best`."""
        s = point.x - best.x
        decreases = -sums.dot(best.gradient, s), -sums.dot(point.gradient, s)
        values = best.value - point.value, best.error + point.error
        return cls(point, status, is_valid, s, y, *decreases, *values)

    @property
    def trapezoid_decrease(self) -> Scalar:
        """The decrease of F by the trapezoidal rule, which is exact for a quadratic."""
        return (self.predicted_decrease + self.final_decrease) / 2

    @property
    def unexplained_change(self) -> Scalar:
        """The change of F if it is far more than the gradients could explain, and else 0."""
        change = jnp.abs(self.value_decrease)
        explained = jnp.abs(self.predicted_decrease) + jnp.abs(self.final_decrease)
        return jnp.where(self.is_valid & (change > _MAX_EXPLAINED * explained), change, 0)

    @property
    def decrease(self) -> Scalar:
        """The decrease of F by the trapezoidal rule, within the error of the values.

        The gradients resolve what rounding hides in the values, such as under a large constant.
        """
        low, high = self.value_decrease - self.error, self.value_decrease + self.error
        return jnp.clip(self.trapezoid_decrease, low, high)
