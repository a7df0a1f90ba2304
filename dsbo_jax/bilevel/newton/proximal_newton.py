"""The lower solver for a problem with `lower_prox`: the proximal Newton method."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from ...common.branching import select_tree
from ...common.consensus import ConsensusVector, map_entries, where
from ...common.scalars import Scalar
from ...common.vectors import divide_or_zero
from ..passes import LinearMap, Passes
from .faces import ProximalMap
from .line_search import search_line
from .lower_solver import MIN_FORCING, QUADRATIC_RATIO, Accuracy, LowerState, LowerStep
from .preconditioner import Preconditioner
from .proximal_model import ProximalModel
from .status import Status

# An inexact y must be more accurate than in a smooth problem, because it selects the active set.
_FORCING_FRACTION = 0.1
# A step that leaves its model unsolved counts as this many, so that a step limit bounds the work.
_UNSOLVED_STEP_COUNT = 8
# The largest increase of g that counts as noise, relative to the least resolved decrease.
_MAX_VALUE_NOISE = 1e3


def take_proximal_step(
    passes: Passes,
    proximal: ProximalMap,
    state: LowerState,
    preconditioner: Preconditioner,
    forcing: Scalar,
    tolerance: Scalar,
    margin: Any,
    seed: Any,
) -> LowerStep:
    """Take one step from the feasible `state.y`. `preconditioner` is that of H.

    g is evaluated only at feasible points. y counts as solved only after a full step, which ends
    on a result of the prox. See `take_newton_step` for the arguments.
    """
    sums, x, y = passes.sums, proximal.x, state.y
    before = passes.compute_lower(x, y)
    forcing = jnp.where(tolerance > 0, state.residual_ratio / 5, 1) * _FORCING_FRACTION * forcing
    forcing = jnp.maximum(forcing, MIN_FORCING)
    if preconditioner.blocks is not None and len(jax.tree.leaves(y)) == 1:
        # The blocks are then all of H, so the model needs no further pass.
        multiply: LinearMap = functools.partial(map_entries, jnp.matvec, preconditioner.blocks)
    else:
        multiply = passes.linearize_lower(x, y)
    model = ProximalModel(proximal, multiply, preconditioner).minimize(
        y, before.grad_y, forcing, seed
    )
    penalty = proximal.compute_value(y)
    magnitude = before.magnitude + penalty
    accuracy = Accuracy.from_point(passes, y, magnitude, preconditioner, tolerance, margin)
    rounding = accuracy.rounding + 4 * accuracy.eps * sums.dot(abs(before.grad_y), abs(y))
    # A model that is not convex can end uphill. A proximal gradient step never does.
    change = sums.dot(before.grad_y, model.y - y) + proximal.compute_value(model.y) - penalty
    end = where(
        model.is_convex | (change < 0),
        model.y,
        proximal.scale_steps(model.step_factor).take_step(y, before.grad_y)[0],
    )
    direction = end - y
    # r is convex, so along the step it is below a line with either of these derivatives. The first
    # has no cancellation, and the second is the lesser where g has little curvature.
    term_derivative = jnp.minimum(
        jnp.where(model.is_solved, -sums.dot(model.gradient, direction), jnp.inf),
        proximal.compute_value(end) - penalty + rounding * model.is_solved,
    )
    decrement = -sums.dot(before.grad_y, direction) - term_derivative

    def get_point(step_size: Scalar) -> ConsensusVector:
        return where(step_size == 1, end, y + step_size * direction)

    def evaluate_trial(step_size: Scalar) -> tuple[Scalar, Scalar, Any]:
        trial = passes.compute_lower(x, get_point(jnp.minimum(step_size, 1)))
        derivative = sums.dot(trial.grad_y, direction) + term_derivative
        derivative = divide_or_zero(derivative, jnp.maximum(decrement, 0)) + 0 * derivative
        is_end = (step_size >= 1) & ((derivative < 0) | is_unresolved)
        value = trial.value + step_size * term_derivative
        # Rounding may hide the decrease, but not a far larger increase.
        is_noise = is_unresolved & accuracy.is_unresolved((value - before.value) / _MAX_VALUE_NOISE)
        value = jnp.where(is_noise, before.value, value)
        return value, jnp.where(is_end, 0 * derivative, derivative), trial

    is_unresolved = accuracy.is_unresolved(abs(decrement)) | (abs(decrement) <= rounding)
    search = search_line(evaluate_trial, before.value + rounding, is_unresolved, before)
    after = select_tree(search.is_accepted, search.result, before)
    step_size = jnp.where(search.is_accepted, jnp.minimum(search.step_size, 1), 0)
    point = where(search.is_accepted, get_point(step_size), y)

    face = proximal.linearize(point, after.grad_y)
    on_face = face.restrict_preconditioner(preconditioner)
    first_residual, residual = (
        sums.norm(on_face.transform_gradient(mapping))
        for mapping in (proximal.take_step(y, before.grad_y)[1], face.mapping)
    )
    ratio = jnp.where(residual > 0, residual / first_residual, 0)
    energy = jnp.abs(sums.dot(model.gradient - before.grad_y, direction))
    is_full = (step_size == 1) & model.is_solved
    is_quadratic = ratio <= jnp.maximum(3 * forcing, QUADRATIC_RATIO)
    is_quadratic |= jnp.maximum(energy, jnp.square(residual)) <= jnp.square(accuracy.max_error)
    error = jnp.maximum(energy, jnp.square(first_residual))
    outcomes = {
        Status.NOT_FINITE: ~jnp.isfinite(before.value + first_residual),
        Status.UNBOUNDED: ~jnp.isfinite(decrement),
        Status.SOLVED: is_full & is_quadratic & accuracy.is_met(error, ratio),
    }
    has_no_decrease = (step_size * decrement <= rounding) & (model.is_solved | (step_size == 0))
    status, stall_count = accuracy.select_status(
        state, outcomes, energy, ratio, residual, has_no_decrease
    )
    decrease = state.decrease + step_size * decrement / 2
    point = where(status < Status.UNBOUNDED, point, y)
    step_count = state.step_count + jnp.where(
        model.is_solved | ~model.is_convex, 1, _UNSOLVED_STEP_COUNT
    )
    state = LowerState(point, status, decrease, jnp.minimum(ratio, 1), step_count, stall_count)
    return LowerStep(state, preconditioner.scale, face.mapping, on_face, face)
