"""F(x) and its gradient, from the lower solver and the hypergradient."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ...common.branching import select_first_key, update_if
from ...common.consensus import ConsensusVector, Reductions, where
from ...common.scalars import Count, Flag, Scalar
from ..passes import LinearTerms, Passes
from .faces import ProximalMap
from .hypergradient import compute_hypergradient
from .lower_solver import LowerState, LowerStep, check_convexity, take_newton_step
from .preconditioner import build_preconditioner
from .proximal_newton import take_proximal_step
from .status import Status

# The rounding error of a mean of f, in units of the rounding of its terms.
_VALUE_ROUNDING = 4
# More Newton steps are taken only while they cut the error of F to this fraction.
_MIN_IMPROVEMENT = 0.9
# The largest credible correction of F under `lower_prox`, relative to the change from doubling y.
_MAX_CORRECTION = 0.1
# The error of a zero eigenvalue of H, which a face often has, in units of rounding.
_SINGULAR_ROUNDING = 1e3


class Precision(NamedTuple):
    """How accurately to estimate F and its gradient.

    Attributes:
        forcing: The relative residual of each linear solve.
        tolerance: The relative error allowed in y and z. With 0, the errors of their guesses are
            only cut by about `forcing`, and the convexity of g is not checked.
        max_error: The error allowed in F.
        max_steps: The maximum number of Newton steps.
        margin: The fraction of `tolerance` to which y and z are refined, if rounding allows.
    """

    forcing: Any
    tolerance: Any
    max_error: Any
    max_steps: Any
    margin: Any = 1


class Estimate(NamedTuple):
    """The estimate of F and its gradient at one x.

    Attributes:
        scale: The preconditioner's scale for each entry of y.
        value: f - z . grad_y g, which is F with an error of second order in those of y and z.
        error: An estimate of the error of `value`, from rounding and from those of y and z.
        magnitude: The mean of |f|.
        lower_residual: grad_y g, or with `lower_prox` the gradient mapping.
        z_residual: grad_y f - H z, if there is a tolerance.
    """

    lower: LowerState
    z: ConsensusVector
    scale: ConsensusVector
    gradient: ConsensusVector
    value: Scalar
    error: Scalar
    magnitude: Scalar
    lower_residual: ConsensusVector
    z_residual: ConsensusVector

    @classmethod
    def init(
        cls, x: ConsensusVector, y: ConsensusVector, z: ConsensusVector, scale: ConsensusVector
    ) -> "Estimate":
        """Return the estimate before any pass, from guesses at y, z and the scale."""
        zero = jnp.zeros((), y.dtype)
        return cls(
            LowerState.init(y),
            z,
            scale,
            x.full(0),
            zero,
            zero + jnp.inf,
            zero,
            y.full(0),
            y.full(0),
        )

    @property
    def status(self) -> Count:
        """The `Status` of the solves for y and z."""
        return self.lower.status

    @property
    def is_done(self) -> Flag:
        """Whether the solves have ended."""
        return self.status != Status.RUNNING

    def cancel_residuals(self, x: ConsensusVector, sums: Reductions) -> LinearTerms:
        """Return the terms under which this y and z are exact at `x`, and F keeps its value.

        Differences of gradients near `x` then hold no part of the errors of this y and z.
        """
        gradients = x.full(0), -self.z_residual, -self.lower_residual
        return LinearTerms(x, self.lower.y, *gradients, -sums.dot(self.z, self.lower_residual))

    def with_status(self, status: Any) -> "Estimate":
        """Return the estimate with `status` as its status."""
        return self._replace(lower=self.lower._replace(status=status))


def advance_lower(
    passes: Passes,
    x: ConsensusVector,
    state: LowerState,
    scale: ConsensusVector,
    seed: Any,
    forcing: Scalar,
    tolerance: Scalar,
    margin: Any = 1,
) -> LowerStep:
    """Take a step of Newton's method, or with `lower_prox` of the proximal Newton method."""
    if (term := passes.lower_term) is None:
        preconditioner = build_preconditioner(passes, x, state.y, scale, seed)
        return take_newton_step(passes, x, state, preconditioner, forcing, tolerance, margin)
    # A y from another x may be infeasible.
    feasible = term.decompose(x, state.y, state.y.full(0))[0]
    state = state._replace(y=where(state.step_count == 0, feasible, state.y))
    preconditioner = build_preconditioner(passes, x, state.y, scale, seed)
    proximal = ProximalMap.from_scale(term, x, preconditioner.scale, passes.sums)
    return take_proximal_step(
        passes, proximal, state, preconditioner, forcing, tolerance, margin, seed
    )


@jax.default_matmul_precision("highest")
def refine_estimate(
    passes: Passes,
    x: ConsensusVector,
    estimate: Estimate,
    z_guess: ConsensusVector,
    precision: Precision,
    seed: Any,
) -> Estimate:
    """Take one Newton step on y, and if that solves the lower problem, estimate F and its gradient.

    `z_guess` is the z that `estimate` started from, and `seed` chooses the random vectors.
    """
    sums, (forcing, tolerance, max_error, max_steps, margin) = passes.sums, precision
    seed = jnp.uint32(seed) + estimate.lower.step_count.astype(jnp.uint32)
    lower, scale, lower_residual, preconditioner, face = advance_lower(
        passes, x, estimate.lower, estimate.scale, seed, forcing, tolerance, margin
    )
    is_last = lower.step_count >= max_steps
    is_cut_off = is_last & (lower.status == Status.RUNNING)
    status = select_first_key({Status.STEP_LIMIT: is_cut_off}, lower.status)
    estimate = estimate._replace(lower=lower, scale=scale).with_status(status)

    def add_hypergradient(before: Estimate) -> Estimate:
        multiply = passes.linearize_lower(x, lower.y)
        (value, magnitude, grad_y, _), gradient, z, residual, is_accurate = compute_hypergradient(
            passes, multiply, x, lower.y, before.z, preconditioner, face, forcing, tolerance, margin
        )
        # f - F is z . grad_y g to first order. What the change of z adds is of second order.
        correction, is_solved = sums.dot(z, lower_residual), status == Status.SOLVED
        solve_error = jnp.abs(correction - is_solved * sums.dot(z_guess, lower_residual))
        if face is not None:
            # If H is singular on the face, as with more active features than rows, z is arbitrary.
            limit = _MAX_CORRECTION * (magnitude + sums.dot(abs(grad_y), abs(lower.y)))
            is_singular = jnp.abs(correction) > limit
            solve_error = jnp.maximum(solve_error, is_singular * jnp.abs(correction))
            correction, is_accurate = ~is_singular * correction, is_accurate & ~is_singular
        rounding = _VALUE_ROUNDING * max(passes.resolution) * magnitude
        error = solve_error + rounding
        is_improving = is_solved & ~is_last & (error < _MIN_IMPROVEMENT * before.error)
        allowed_error = max_error + jnp.maximum(rounding, tolerance / 10 * magnitude)
        outcomes = {
            Status.NOT_FINITE: ~(jnp.isfinite(value + error) & sums.is_finite(gradient)),
            Status.RUNNING: is_improving & (solve_error > allowed_error),
            Status.ILL_CONDITIONED: is_solved & ~is_accurate,
        }
        after = Estimate(
            lower,
            z,
            before.scale,
            gradient,
            value - correction,
            error,
            magnitude,
            lower_residual,
            residual,
        )
        outcome = select_first_key(outcomes, status)

        def add_convexity_check(outcome: Count) -> Count:
            reduced = multiply if face is None else face.reduce(multiply, normal_weight=1)
            shift = 0 if face is None else _SINGULAR_ROUNDING * passes.resolution.y
            checked = check_convexity(reduced, preconditioner, sums, seed, shift)
            if face is not None and face.proximal.term.has_projection:
                checked = jnp.where(face.has_wrong_derivative(), Status.WRONG_DERIVATIVE, checked)
            return jnp.where(checked == Status.SOLVED, outcome, checked)

        is_checked = (outcome != Status.RUNNING) & (outcome < Status.UNBOUNDED) & (tolerance > 0)
        return after.with_status(update_if(is_checked, add_convexity_check, outcome))

    return update_if(estimate.is_done & (status < Status.UNBOUNDED), add_hypergradient, estimate)
