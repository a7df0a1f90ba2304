"""The minimum of a quadratic model of g plus `lower_prox`, from Hessian products alone.

A round takes one semismooth Newton step, with a line search on the forward-backward envelope
(Patrinos and Bemporad, 2013), and then accelerated proximal gradient steps. The first is fast on
the right face, however ill-conditioned. The others change many active constraints at once.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from ...common.branching import select_tree
from ...common.consensus import ConsensusVector, map_entries
from ...common.pseudorandom import draw_uniform
from ...common.scalars import Count, Flag, Scalar
from ...common.vectors import divide_or_zero
from ..passes import LinearMap
from .conjugate_gradients import solve_linear_system
from .faces import ProximalMap
from .line_search import search_line
from .lower_solver import MIN_FORCING
from .preconditioner import Preconditioner

# These bound the work between two chances to save or interrupt a run.
_MAX_ROUNDS, _MAX_GRADIENT_STEPS = 16, 100
# The gradient steps end once the active set has been constant for this many.
_STABLE_STEPS = 10
_POWER_ITERATIONS = 3
# The target and the maximum of the step size times the curvature. The envelope needs less than 1.
_STEP_FRACTION, _MAX_STEP_FRACTION = 0.6, 0.9
# The limits of conjugate gradients on a face that may be wrong. Each full step raises them.
_FIRST_FORCING, _FIRST_ITERATIONS, _ITERATION_GROWTH = 0.1, 20, 3
# A Newton step counts as full from this step size, and raises the damping below the second.
_FULL_STEP, _SHORT_STEP = 0.7, 0.25
# The factors on the damping, which lets Newton steps pass where H is singular on the face.
_MAX_DAMPING_GROWTH, _DAMPING_DECAY = 8, 0.2
# The damping that is always added, in units of rounding. It exceeds the error of an eigenvalue.
_MIN_DAMPING = 2
# A lower value of the step size times the curvature shows that the model is not convex.
_MIN_CURVATURE = -1e-4
# The rounding error of the gradient mapping, in units of the rounding of its terms.
_RESIDUAL_ROUNDING = 4


class ModelIterate(NamedTuple):
    """A feasible point of the model.

    Attributes:
        gradient: The gradient of the quadratic at `y`.
        step_factor: The factor on the step sizes that makes gradient steps stable.
        full_step_count: The consecutive rounds with a full Newton step.
        is_solved: Whether `y` has the requested accuracy.
        is_convex: False once negative curvature shows that the model may be unbounded.
    """

    y: ConsensusVector
    gradient: ConsensusVector
    step_factor: Scalar
    damping: Scalar
    round_count: Count
    full_step_count: Count
    is_solved: Flag
    is_convex: Flag


class _GradientIterate(NamedTuple):
    point: tuple[ConsensusVector, ConsensusVector]
    extrapolated: tuple[ConsensusVector, ConsensusVector]
    is_free: ConsensusVector
    step_factor: Scalar
    momentum_count: Count
    stable_count: Count
    step_count: Count
    is_convex: Flag


@dataclasses.dataclass(frozen=True)
class ProximalModel:
    """The model at one y. `multiply` gives H v, and `preconditioner` is that of H."""

    proximal: ProximalMap
    multiply: LinearMap
    preconditioner: Preconditioner

    def minimize(
        self, y: ConsensusVector, gradient: ConsensusVector, forcing: Scalar, seed: Any
    ) -> ModelIterate:
        """Cut the gradient mapping at `y`, where g has `gradient`, to the fraction `forcing`."""
        sums, factor, count = self.proximal.sums, self._estimate_step_factor(seed), jnp.int32(0)
        first_residual = self.proximal.scale_steps(factor).take_step(y, gradient)[1]

        def run_round(state: ModelIterate) -> ModelIterate:
            return self._run_round(state, forcing * first_residual)

        def is_running(state: ModelIterate) -> Flag:
            is_valid = state.is_convex & sums.is_finite(state.gradient)
            return ~state.is_solved & (state.round_count < _MAX_ROUNDS) & is_valid

        start = ModelIterate(
            y, gradient, factor, 0 * factor, count, count, jnp.bool_(False), jnp.bool_(True)
        )
        return lax.while_loop(is_running, run_round, start)

    def _run_round(self, state: ModelIterate, max_residual: ConsensusVector) -> ModelIterate:
        """Return the next iterate, which is solved if its residual is below `max_residual`."""
        proximal, sums = self.proximal.scale_steps(state.step_factor), self.proximal.sums
        face, eps = proximal.linearize(state.y, state.gradient), jnp.finfo(state.y.dtype).eps
        preconditioner = face.restrict_preconditioner(self.preconditioner, state.damping)

        def compute_norm(residual: ConsensusVector) -> Scalar:
            return sums.norm(preconditioner.transform_gradient(residual))

        def multiply_damped(v: ConsensusVector) -> ConsensusVector:
            return self.multiply(v) + (
                state.damping + _MIN_DAMPING * eps
            ) * proximal.divide_by_step(v)

        scale = self.preconditioner.scale
        terms = abs(state.gradient) + proximal.divide_by_step(abs(state.y))
        rounding = _RESIDUAL_ROUNDING * eps * sums.norm(scale * terms)
        first_norm = sums.norm(scale * face.mapping)

        gradient_step, max_norm = -proximal.step * face.mapping, compute_norm(max_residual)
        target = -face.project(face.mapping + self.multiply(gradient_step))
        min_forcing = jnp.where(state.full_step_count > 0, MIN_FORCING, _FIRST_FORCING)
        limits = (
            jnp.clip(
                divide_or_zero(max_norm / 2, compute_norm(target)), min_forcing, _FIRST_FORCING
            ),
            _FIRST_ITERATIONS * _ITERATION_GROWTH ** jnp.minimum(state.full_step_count, 3),
        )
        newton = solve_linear_system(
            face.reduce(multiply_damped), target, preconditioner, sums, *limits
        )
        direction = gradient_step + face.project(newton.vector)
        product = self.multiply(direction)
        curvature = self._measure_curvature(proximal, direction, product)
        step_size = self._search_envelope(proximal, state, face.mapping, direction, product)
        is_convex = curvature >= _MIN_CURVATURE
        # A longer step on rounding noise would drift along the null space of a singular face.
        step_size = jnp.where(first_norm <= rounding, jnp.minimum(step_size, 1), step_size)
        step_size = jnp.where(is_convex, step_size, 1)

        is_full = step_size >= _FULL_STEP
        start = state.y + step_size * direction, state.gradient + step_size * product
        end = self._take_gradient_steps(
            start, _limit_step_factor(state.step_factor, curvature), is_full
        )
        y, gradient = end.point
        residual = proximal.take_step(y, gradient)[1]
        is_noise = sums.norm(scale * residual) <= rounding
        # A small residual can hide a large error, unless Newton's step was full or tiny.
        is_trusted = is_full | (sums.dot(direction, product) <= rounding**2)
        is_trusted &= state.damping <= _DAMPING_DECAY * jnp.abs(curvature)
        is_solved = is_trusted & (is_noise | is_full & (compute_norm(residual) <= max_norm))

        # Rounding can pass for negative curvature on a singular face, but then nothing diverges.
        is_diverging = is_full & (sums.norm(scale * residual) > first_norm)
        is_convex &= end.is_convex & ~(newton.has_negative_curvature & is_diverging)

        # The damping that would have shortened the direction to about the accepted step.
        raised = (state.damping + jnp.abs(curvature)) * jnp.minimum(
            0.5 / step_size, _MAX_DAMPING_GROWTH
        )
        damping = jnp.where(step_size < _SHORT_STEP, jnp.clip(raised, eps, 1), state.damping)
        round_count, full_step_count = state.round_count + 1, is_full * (state.full_step_count + 1)
        return ModelIterate(
            y,
            gradient,
            end.step_factor,
            damping * _DAMPING_DECAY ** full_step_count.astype(y.dtype),
            round_count,
            full_step_count,
            (is_solved | is_noise & (round_count == _MAX_ROUNDS)) & (is_convex | is_noise),
            is_convex,
        )

    def _estimate_step_factor(self, seed: Any) -> Scalar:
        """Return a stable factor on the step sizes, by power iteration."""
        root, sums = map_entries(jnp.sqrt, self.proximal.step), self.proximal.sums

        def multiply_unit(_: Any, v: ConsensusVector) -> ConsensusVector:
            return root * self.multiply(root * v * divide_or_zero(1, sums.norm(v)))

        product = lax.fori_loop(0, _POWER_ITERATIONS, multiply_unit, draw_uniform(root, seed))
        largest = sums.norm(product)
        return jnp.where(largest > 0, _STEP_FRACTION / largest, 1)

    def _measure_curvature(
        self, proximal: ProximalMap, v: ConsensusVector, product: ConsensusVector
    ) -> Scalar:
        """Return the curvature along `v` times the step size, given `product` = H v."""
        sums = proximal.sums
        return divide_or_zero(sums.dot(v, product), sums.dot(v, proximal.divide_by_step(v)))

    def _search_envelope(
        self,
        proximal: ProximalMap,
        state: ModelIterate,
        residual: ConsensusVector,
        direction: ConsensusVector,
        product: ConsensusVector,
    ) -> Scalar:
        """Return the step size that minimizes the envelope, whose gradient is (I - H t) G."""
        sums, weights = proximal.sums, direction - proximal.step * product
        decrement = -sums.dot(residual, weights)

        def evaluate_trial(step_size: Scalar) -> tuple[Scalar, Scalar, None]:
            point = state.y + step_size * direction, state.gradient + step_size * product
            derivative = sums.dot(proximal.take_step(*point)[1], weights)
            return 0 * derivative, derivative / decrement, None

        max_value = jnp.where(decrement > 0, 0 * decrement, jnp.inf)
        search = search_line(evaluate_trial, max_value, jnp.bool_(False), None)
        return jnp.where(search.is_accepted, search.step_size, jnp.minimum(search.bracket_low, 1))

    def _take_gradient_steps(
        self,
        start: tuple[ConsensusVector, ConsensusVector],
        step_factor: Scalar,
        is_single_step: Flag,
    ) -> _GradientIterate:
        """Run FISTA with adaptive restarts from `start`, a point and its gradient."""
        sums = self.proximal.sums

        def take_step(state: _GradientIterate) -> _GradientIterate:
            proximal, (y, gradient) = (
                self.proximal.scale_steps(state.step_factor),
                state.extrapolated,
            )
            point, residual = proximal.take_step(y, gradient)
            product = self.multiply(point - y)
            curvature = self._measure_curvature(proximal, point - y, product)
            factor = _limit_step_factor(state.step_factor, curvature)
            change, gradient = point - state.point[0], gradient + product
            count = jnp.where(sums.dot(residual, change) > 0, 0, state.momentum_count + 1)
            momentum = (count / (count + 3)).astype(y.dtype)
            is_free = ~change.equals(0)
            accepted = _GradientIterate(
                (point, gradient),
                (point + momentum * change, gradient + momentum * (gradient - state.point[1])),
                is_free,
                factor,
                count,
                ~sums.any(~is_free.equals(state.is_free)) * (state.stable_count + 1),
                state.step_count + 1,
                curvature >= _MIN_CURVATURE,
            )
            return select_tree(
                factor < state.step_factor, state._replace(step_factor=factor), accepted
            )

        def is_running(state: _GradientIterate) -> Flag:
            max_steps = jnp.where(is_single_step, 1, _MAX_GRADIENT_STEPS)
            return (
                state.is_convex
                & (state.stable_count < _STABLE_STEPS)
                & (state.step_count < max_steps)
            )

        counts = jnp.int32(0), jnp.int32(0), jnp.int32(0)
        first = _GradientIterate(start, start, start[0] > 0, step_factor, *counts, jnp.bool_(True))
        return lax.while_loop(is_running, take_step, first)


def _limit_step_factor(factor: Scalar, curvature: Scalar) -> Scalar:
    """Return `factor`, or a smaller one if the step size times the `curvature` is too large."""
    is_unstable = (curvature > _MAX_STEP_FRACTION) & (curvature < jnp.inf)
    return jnp.where(is_unstable, factor * _STEP_FRACTION / curvature, factor)
