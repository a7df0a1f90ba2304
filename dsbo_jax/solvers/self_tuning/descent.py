"""The outer optimizer: a backtracking line search along quasi-Newton directions."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from ...bilevel.newton.lower_solver import MIN_FORCING
from ...common.branching import select_tree
from ...common.consensus import ConsensusVector, Reductions, maximum
from ...common.scalars import Count, Flag, Scalar
from ...common.vectors import divide_or_zero
from .feasible_set import Face
from .points import Point, Trial
from .quasi_newton import QuasiNewton

# The relative residual of the solves for y and z. It shrinks after a rejected step, whose cause
# may be their error, and recovers after a full one.
MAX_FORCING, _FORCING_SHRINKAGE, _FORCING_RECOVERY = 0.2, 0.3, 1.3
# The Armijo condition: a step must achieve this fraction of its predicted decrease.
_SUFFICIENT_DECREASE = 0.1
# A full step that achieves this fraction may enlarge the trust radii. An exact one achieves 0.5.
_GOOD_DECREASE = 0.4
# A decrease this many times what the gradients at both ends predict has jumped over a valley.
_MAX_DECREASE = 20
# Backtracking ends at this step size, or at this fraction of the threshold as predicted decrease.
_MIN_STEP_SIZE, _FUTILE_FRACTION = 1e-20, 0.01
# The iterations after a shortened step in which directions are scaled and not clipped.
_CAUTIOUS_ITERATIONS = 5


class Descent(NamedTuple):
    """The state of the outer optimizer.

    Attributes:
        best: The lowest point so far.
        step_size: The fraction of the model's direction that the next trial takes.
        forcing: The relative residual of the next solves for y and z.
        cautious_until: The iteration up to which directions are scaled and not clipped.
        last_progress: The last iteration at which `recent_decrease` exceeded the threshold.
        decrease: How far F has decreased since x0.
        recent_decrease: How far since `last_progress`.
        is_blocked: Whether a trial has had no value since then.
    """

    best: Point
    model: QuasiNewton
    step_size: Scalar
    forcing: Scalar
    iteration: Count
    cautious_until: Count
    last_progress: Count
    decrease: Scalar
    recent_decrease: Scalar
    is_blocked: Flag

    @classmethod
    def init(
        cls, x: ConsensusVector, y: ConsensusVector, size: int, is_constrained: bool
    ) -> "Descent":
        """Return the state at the start (x, y), where x has `size` entries."""
        zero, count, flat = jnp.zeros((), x.dtype), jnp.int32(0), x.full(0)
        face = Face.init(x) if is_constrained else None
        point = Point(x, y, y.full(0), y.full(1), zero, zero, zero, zero, flat, flat, face)
        model, counts = QuasiNewton.init(x, size), (count, count, count)
        return cls(
            point, model, zero + 1, zero + MAX_FORCING, *counts, zero, zero, jnp.bool_(False)
        )

    @property
    def objective_scale(self) -> Scalar:
        """What the tolerance is relative to: the decrease of F, but at most the mean of |f|.

        A very bad start would otherwise allow a bad answer.
        """
        rounding = jnp.finfo(self.decrease.dtype).eps * self.decrease
        return jnp.minimum(self.decrease, jnp.maximum(self.best.magnitude, rounding))

    def finish_iteration(self, point: Point, decrease: Any, threshold: Scalar) -> "Descent":
        """Return the state after an iteration that ends at `point`, lower by `decrease`."""
        iteration, recent = self.iteration + 1, self.recent_decrease + decrease
        has_progressed, numbers = recent > threshold, jnp.finfo(recent.dtype)
        min_radii = 16 * numbers.eps * abs(point.x) + numbers.tiny**0.5
        return self._replace(
            best=point,
            model=self.model._replace(radii=maximum(self.model.radii, min_radii)),
            step_size=jnp.ones_like(recent),
            iteration=iteration,
            last_progress=jnp.where(has_progressed, iteration, self.last_progress),
            decrease=self.decrease + decrease,
            recent_decrease=jnp.where(has_progressed, 0, recent),
            is_blocked=self.is_blocked & ~has_progressed,
        )

    def update(
        self, trial: Trial, threshold: Scalar, negligible: Scalar, sums: Reductions
    ) -> tuple["Descent", Flag]:
        """Return the state after a trial of the line search, and whether to store its pair."""
        predicted, decrease, step_size = trial.predicted_decrease, trial.decrease, self.step_size
        max_decrease = _MAX_DECREASE * jnp.maximum(predicted, jnp.abs(trial.final_decrease))
        is_accepted = (decrease > _SUFFICIENT_DECREASE * predicted) & (decrease <= max_decrease)
        is_accepted &= trial.is_valid & (predicted > 0)
        is_full = step_size == 1

        is_successful = is_full & (decrease > _GOOD_DECREASE * predicted)
        model, is_curved = self.model.adapt_scales(
            trial.s, trial.y, self.best.reduced_gradient, step_size, is_successful, negligible, sums
        )
        accepted = self._replace(
            model=model,
            forcing=jnp.minimum(
                self.forcing * jnp.where(is_full, _FORCING_RECOVERY, 1), MAX_FORCING
            ),
            cautious_until=jnp.where(
                is_full, self.cautious_until, self.iteration + _CAUTIOUS_ITERATIONS
            ),
        ).finish_iteration(trial.point, decrease, threshold)

        # The minimum of the parabola through the two values and the first derivative.
        fraction = jnp.clip(divide_or_zero(predicted, 2 * (predicted - decrease)), 0.1, 0.5)
        fraction = jnp.where(trial.is_valid, jnp.where(decrease < predicted, fraction, 0.25), 0.1)
        rejected = self._replace(is_blocked=self.is_blocked | ~trial.is_valid)
        shortened = rejected._replace(
            step_size=step_size * fraction,
            forcing=jnp.maximum(self.forcing * _FORCING_SHRINKAGE, MIN_FORCING),
        )
        is_futile = ~is_full & (jnp.abs(predicted) < _FUTILE_FRACTION * threshold)
        is_futile |= ~sums.any(~trial.s.equals(0)) | (step_size < _MIN_STEP_SIZE)
        shrinkage = jnp.where(is_full, 1, 0.25)
        shrunk = self.model._replace(
            diagonal=shrinkage * self.model.diagonal, radii=shrinkage * self.model.radii
        )
        abandoned = rejected._replace(model=shrunk).finish_iteration(self.best, 0, threshold)

        state = select_tree(is_accepted, accepted, select_tree(is_futile, abandoned, shortened))
        is_model_invalid = jnp.where(is_accepted, ~is_curved, is_futile & ~is_full)
        return state._replace(
            model=state.model.clear_pairs(is_model_invalid)
        ), is_accepted & is_curved
