"""The lower solver: Newton's method on g. No test in it depends on the units of y or g."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from ...common.branching import select_first_key, select_tree
from ...common.consensus import ConsensusVector, Reductions, where
from ...common.pseudorandom import draw_uniform
from ...common.scalars import Count, Flag, Scalar
from ...common.vectors import divide_or_zero
from ..passes import LinearMap, Passes
from .conjugate_gradients import solve_linear_system
from .faces import ActiveFace
from .line_search import search_line
from .preconditioner import Preconditioner
from .status import Status

# The least relative residual that one linear solve is asked for.
MIN_FORCING = 1e-3
# The rounding error of g, in units of the rounding of its terms.
_VALUE_ROUNDING = 16
# A step that cuts the gradient to this fraction, or to 3 times the forcing term, shows that g is
# close to its quadratic model.
QUADRATIC_RATIO = 0.1
# The upper bound on the squared size of y in a tolerance, relative to the mean of |g|. It
# keeps one huge entry from hiding the others.
_MAX_RELATIVE_SIZE = 100
# The error after a step is only predicted, so it must be this fraction of the tolerance or less.
_MAX_MARGIN = 0.3
# The check for negative curvature ends at this relative residual, or after this many products.
_CONVEXITY_RESIDUAL, _CONVEXITY_ITERATIONS = 0.01, 12


class LowerState(NamedTuple):
    """The state of Newton's method at one x.

    Attributes:
        decrease: How far g has decreased, by its derivatives.
        residual_ratio: The factor by which the last step cut the preconditioned gradient.
        stall_count: The consecutive steps that did not decrease g.
    """

    y: ConsensusVector
    status: Count
    decrease: Scalar
    residual_ratio: Scalar
    step_count: Count
    stall_count: Count

    @classmethod
    def init(cls, y: ConsensusVector) -> "LowerState":
        """Return the state before the first step from `y`."""
        zero, count = jnp.zeros((), y.dtype), jnp.int32(0)
        return cls(y, jnp.int32(Status.RUNNING), zero, zero + 1, count, count)


class LowerStep(NamedTuple):
    """The result of one step, with what the hypergradient needs at the new y.

    Attributes:
        scale: The scale of the preconditioner of H.
        residual: grad_y g, or with `lower_prox` the gradient mapping.
        preconditioner: That of H, or with `lower_prox` that of H on `face`.
    """

    state: LowerState
    scale: ConsensusVector
    residual: ConsensusVector
    preconditioner: Preconditioner
    face: ActiveFace | None = None


class Accuracy(NamedTuple):
    """The stopping criteria at one y. A decrement is the squared length of a step in the norm of H.

    Attributes:
        magnitude: The mean of |g|.
        squared_size: The squared norm of y, in the scale of the preconditioner.
        max_size: The size of y to which `tolerance` is relative.
        max_error: The error that may be predicted after a step.
    """

    eps: float
    tolerance: Scalar
    magnitude: Scalar
    squared_size: Scalar
    max_size: Scalar
    max_error: Scalar

    @classmethod
    def from_point(
        cls,
        passes: Passes,
        y: ConsensusVector,
        magnitude: Scalar,
        preconditioner: Preconditioner,
        tolerance: Scalar,
        margin: Any,
    ) -> "Accuracy":
        """Return the criteria at `y`. See `take_newton_step` for the arguments."""
        squared_size = jnp.square(passes.sums.norm(y / preconditioner.scale))
        max_size = jnp.sqrt(jnp.minimum(squared_size, _MAX_RELATIVE_SIZE * magnitude))
        max_error = jnp.minimum(margin, _MAX_MARGIN) * tolerance * max_size
        return cls(passes.resolution.y, tolerance, magnitude, squared_size, max_size, max_error)

    @property
    def rounding(self) -> Scalar:
        """The rounding error of g."""
        return _VALUE_ROUNDING * self.eps * self.magnitude

    def is_unresolved(self, decrement: Scalar) -> Flag:
        """Return whether `decrement` is too small for the values of g to show it."""
        return decrement <= self.eps / 10 * (self.squared_size + self.magnitude)

    def is_met(self, decrement: Scalar, ratio: Scalar) -> Flag:
        """Return whether y is solved after a full step that cut the gradient to `ratio`."""
        return (self.tolerance == 0) | self._is_close(decrement, ratio)

    def select_status(
        self,
        state: LowerState,
        outcomes: dict[Status, Any],
        decrement: Scalar,
        ratio: Scalar,
        residual: Scalar,
        has_no_decrease: Flag,
    ) -> tuple[Count, Count]:
        """Return the first of `outcomes` that holds, or else that of a stall, and the stall count.

        The step from `state` cut the gradient to `ratio`, leaving the norm `residual`.
        `has_no_decrease` tells that it decreased g by no more than rounding.
        """
        is_stalled = (ratio > 0.5) & has_no_decrease
        # Rounding can make y oscillate, so that every other step seems to decrease g.
        is_noise = decrement <= _VALUE_ROUNDING * self.eps**2 * self.squared_size
        is_noise |= self._is_close(decrement, ratio)
        stall_count = jnp.where(is_stalled | is_noise, state.stall_count + is_stalled, 0)
        # At a stall, the size of the gradient tells rounding from a nondifferentiable point.
        has_stalled, max_decrement = (
            stall_count >= 2,
            self.tolerance**2 * (self.squared_size + self.magnitude),
        )
        outcomes = outcomes | {
            Status.NOT_SMOOTH: has_stalled & ~self.is_unresolved(jnp.square(residual)),
            Status.ILL_CONDITIONED: has_stalled
            & (self.tolerance > 0)
            & (decrement > max_decrement),
        }
        default = jnp.where(has_stalled, Status.SOLVED, Status.RUNNING)
        return select_first_key(outcomes, default), stall_count

    def _is_close(self, decrement: Scalar, ratio: Scalar) -> Flag:
        is_short = decrement <= (self.tolerance * self.max_size) ** 2
        return is_short | (decrement * ratio**2 <= self.max_error**2)


def take_newton_step(
    passes: Passes,
    x: ConsensusVector,
    state: LowerState,
    preconditioner: Preconditioner,
    forcing: Scalar,
    tolerance: Scalar,
    margin: Any = 1,
) -> LowerStep:
    """Take one step of Newton's method, with a line search.

    Args:
        passes: The derivatives of g.
        x: The point that y is solved for.
        state: The state before the step.
        preconditioner: The preconditioner of H at `state.y`.
        forcing: The relative residual to which the Newton system is solved.
        tolerance: The relative error allowed in y, in the norm of H. With 0, y counts as solved
            after one full step that agrees with the quadratic model.
        margin: The fraction of `tolerance` that the error predicted after a step must meet.
    """
    sums, eps, y = passes.sums, passes.resolution.y, state.y
    before = passes.compute_lower(x, y)
    accuracy = Accuracy.from_point(passes, y, before.magnitude, preconditioner, tolerance, margin)
    # Far from y*, an accurate solve is wasted on a poor model.
    adaptive_forcing = state.residual_ratio / 5
    required_forcing = divide_or_zero(
        accuracy.max_error / 2, sums.norm(preconditioner.transform_gradient(before.grad_y))
    )
    adaptive_forcing = jnp.clip(
        jnp.maximum(adaptive_forcing, required_forcing), MIN_FORCING, forcing
    )
    forcing = jnp.where(tolerance > 0, adaptive_forcing, forcing)
    multiply = passes.linearize_lower(x, y)
    newton = solve_linear_system(multiply, -before.grad_y, preconditioner, sums, forcing)
    # An entry that rounding would drop must not count in the directional derivative.
    direction = where(abs(newton.vector) > eps / 2 * abs(y), newton.vector, 0)
    decrement = -sums.dot(before.grad_y, direction)
    is_finite = jnp.isfinite(before.value + newton.target_norm)

    def evaluate_trial(step_size: Scalar) -> tuple[Scalar, Scalar, Any]:
        trial = passes.compute_lower(x, y + step_size * direction)
        derivative = divide_or_zero(sums.dot(trial.grad_y, direction), jnp.maximum(decrement, 0))
        return trial.value, derivative, trial

    search = search_line(
        evaluate_trial, before.value + accuracy.rounding, accuracy.is_unresolved(decrement), before
    )
    after = select_tree(search.is_accepted, search.result, before)
    # An automatic derivative can be wrong at a point, like a logit of 0. A tiny step leaves it.
    step_size = jnp.where(search.is_accepted, search.step_size, eps)
    residual = sums.norm(preconditioner.transform_gradient(after.grad_y))
    ratio = divide_or_zero(residual, newton.target_norm)

    is_quadratic = (step_size > 0.5) & (step_size < 2) & ~newton.has_negative_curvature
    is_quadratic &= ratio <= jnp.maximum(3 * forcing, QUADRATIC_RATIO)
    outcomes = {
        Status.NOT_FINITE: ~is_finite,
        Status.UNBOUNDED: ~search.is_accepted & (search.bracket_high == jnp.inf),
        Status.SOLVED: is_quadratic & accuracy.is_met(decrement, ratio) | (decrement <= 0),
    }
    has_no_decrease = after.value >= before.value - accuracy.rounding
    status, stall_count = accuracy.select_status(
        state, outcomes, decrement, ratio, residual, has_no_decrease
    )
    y = where(status < Status.UNBOUNDED, y + step_size * direction, y)
    decrease = state.decrease + step_size * decrement / 2
    state = LowerState(y, status, decrease, ratio, state.step_count + 1, stall_count)
    return LowerStep(state, preconditioner.scale, after.grad_y, preconditioner)


def check_convexity(
    multiply: LinearMap,
    preconditioner: Preconditioner,
    sums: Reductions,
    seed: Any,
    shift: float = 0,
) -> Count:
    """Return `SOLVED`, unless a random vector shows that H is indefinite or has a row of zeros.

    An eigenvalue of the scaled H counts as negative only below -`shift`.
    """
    probe = draw_uniform(preconditioner.scale, seed)
    limits = _CONVEXITY_RESIDUAL, _CONVEXITY_ITERATIONS
    product = multiply(preconditioner.scale * probe)
    target = probe / preconditioner.scale
    shifted = preconditioner.shift_spectrum(multiply, shift)
    solution = solve_linear_system(shifted, target, preconditioner, sums, *limits)
    outcomes = {
        Status.NOT_CONVEX: solution.has_negative_curvature,
        Status.FLAT: sums.any(product.equals(0)),
    }
    return select_first_key(outcomes, Status.SOLVED)
