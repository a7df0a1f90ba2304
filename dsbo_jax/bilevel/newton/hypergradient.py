"""The hypergradient by implicit differentiation: grad_x f - J z, where H z = grad_y f."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from ...common.consensus import ConsensusVector, where
from ...common.scalars import Count, Flag, Scalar
from ...common.vectors import divide_or_zero
from ..passes import LinearMap, LossValue, Passes
from .conjugate_gradients import MAX_ITERATIONS, solve_linear_system
from .faces import ActiveFace
from .lower_solver import MIN_FORCING
from .preconditioner import Preconditioner

# Refinement ends after _MAX_ROUNDS rounds, or sooner once a round no longer halves the residual.
_MIN_ROUNDS, _MAX_ROUNDS = 3, 8
# A larger relative residual than this shows that H z = grad_y f has no solution.
_MAX_RESIDUAL = 0.1
# The shift of the scaled H on a face, in units of rounding. Collinear features make it singular.
_FACE_SHIFT = 16
# The relative residual allowed on a face, as a multiple of the tolerance.
_FACE_RESIDUAL = 30


class Hypergradient(NamedTuple):
    """f at some y, and the hypergradient there.

    Attributes:
        residual: grad_y f - H z before the last correction, which with a tolerance is 0.
        is_accurate: Whether z meets the tolerance.
    """

    upper: LossValue
    gradient: ConsensusVector
    z: ConsensusVector
    residual: ConsensusVector
    is_accurate: Flag


class _Refinement(NamedTuple):
    z: ConsensusVector
    residual: ConsensusVector
    residual_norm: Scalar
    error: Scalar
    round_count: Count
    is_done: Flag


def compute_hypergradient(
    passes: Passes,
    multiply: LinearMap,
    x: ConsensusVector,
    y: ConsensusVector,
    z: ConsensusVector,
    preconditioner: Preconditioner,
    face: ActiveFace | None,
    forcing: Scalar,
    tolerance: Scalar,
    margin: Any,
) -> Hypergradient:
    """Return the hypergradient at (x, y), by iterative refinement of the guess `z`.

    `multiply` gives H v at (x, y). With the `face` of a `lower_prox`, the result's z is the adjoint
    of the gradient mapping. See `_refine_solution` for the last three arguments.
    """
    upper, precision = passes.compute_upper(x, y), (forcing, tolerance, margin)
    if face is None:
        z, *accuracy = _refine_solution(
            passes, multiply, upper.grad_y, z, preconditioner, *precision
        )
        gradient = upper.grad_x - passes.compute_coupling(x, y, z)
    else:
        reduced, *accuracy = solve_on_face(
            passes, face, multiply, upper.grad_y, z, preconditioner, *precision
        )
        z = face.expand_adjoint(multiply, reduced, upper.grad_y)
        gradient = upper.grad_x - passes.compute_coupling(x, y, face.project(reduced))
        gradient += face.pull_back_x(face.proximal.divide_by_step(z))
    return Hypergradient(upper, gradient, z, *accuracy)


def solve_on_face(
    passes: Passes,
    face: ActiveFace,
    multiply: LinearMap,
    target: ConsensusVector,
    guess: ConsensusVector,
    preconditioner: Preconditioner,
    forcing: Scalar,
    tolerance: Scalar,
    margin: Any,
) -> tuple[ConsensusVector, Any, Any]:
    """Like `_refine_solution`, for M v = P `target` on `face`, where M may be singular."""
    shift, projected = _FACE_SHIFT * passes.resolution.y, face.project(target)
    system = face.reduce(multiply), projected, face.project(guess), preconditioner
    v, residual, is_accurate = _refine_solution(passes, *system, forcing, tolerance, margin, shift)
    # The shift hides a part of the target in the null space of H from the corrections' sizes.
    norm, projected_norm, target_norm = (
        passes.sums.norm(preconditioner.transform_gradient(u))
        for u in (residual, projected, target)
    )
    is_accurate &= norm <= jnp.maximum(_FACE_RESIDUAL * tolerance, 2 * shift**0.5) * projected_norm
    return v, residual, is_accurate | (norm <= shift * target_norm) | (tolerance == 0)


def _refine_solution(
    passes: Passes,
    multiply: LinearMap,
    target: ConsensusVector,
    z: ConsensusVector,
    preconditioner: Preconditioner,
    forcing: Scalar,
    tolerance: Scalar,
    margin: Any,
    shift: float = 0,
) -> tuple[ConsensusVector, Any, Any]:
    """Return the solution of H z = `target`, its residual, and whether it meets the tolerance.

    With a `tolerance` of 0, the residual of the guess `z` is cut once, by the factor `forcing`.
    Otherwise z is refined, if rounding allows, to a relative error of `margin` times `tolerance`.
    Each correction adds `shift` to the scaled H, so that it stays finite where H is singular.
    """
    sums, shifted = passes.sums, preconditioner.shift_spectrum(multiply, shift)

    def compute_norm(gradient: ConsensusVector) -> Scalar:
        return sums.norm(preconditioner.transform_gradient(gradient))

    target_norm, is_inexact = compute_norm(target), tolerance == 0

    def run_round(state: _Refinement) -> _Refinement:
        residual, is_first = target - multiply(state.z), state.round_count == 0
        residual_norm = compute_norm(residual)
        # A guess whose residual exceeds the target is worse than 0.
        is_dropped = is_first & ~(residual_norm <= target_norm)
        z, residual = where(is_dropped, 0, state.z), where(is_dropped, target, residual)

        ratio = jnp.minimum(divide_or_zero(residual_norm, state.residual_norm), 1)
        error = state.error * ratio
        is_stalled = (state.round_count >= _MIN_ROUNDS) & (ratio > 0.5)
        is_done = ~is_first & (~(error > margin * tolerance) | is_stalled)
        is_done |= state.round_count >= _MAX_ROUNDS
        required_forcing = divide_or_zero(
            margin * tolerance / 2 * target_norm, jnp.fmin(residual_norm, target_norm)
        )
        limits = (
            jnp.where(is_inexact, forcing, jnp.clip(required_forcing, MIN_FORCING, forcing)),
            jnp.where(is_done, 0, MAX_ITERATIONS),
        )
        correction = solve_linear_system(shifted, residual, preconditioner, sums, *limits)
        z += correction.vector
        # The correction's size in the norm of H, relative to that of z.
        unit_target = target * divide_or_zero(1, target_norm)
        z_norm = jnp.sqrt(jnp.abs(sums.dot(z, unit_target))) * jnp.sqrt(target_norm)
        size = correction.energy_norm
        if shift:
            part = divide_or_zero(sums.norm(correction.vector / preconditioner.scale), size)
            size *= jnp.sqrt(jnp.maximum(1 - shift * part**2, 0))
        error = jnp.where(is_done, error, divide_or_zero(size, z_norm))
        round_count = state.round_count + 1
        return _Refinement(
            z, residual, correction.target_norm, error, round_count, is_done | is_inexact
        )

    start = _Refinement(z, z, target_norm, 0 * target_norm, jnp.int32(0), jnp.bool_(False))
    end = lax.while_loop(lambda state: ~state.is_done, run_round, start)
    is_accurate = (end.error <= tolerance) & (end.residual_norm <= _MAX_RESIDUAL * target_norm)
    is_underflow = target_norm < jnp.finfo(target_norm.dtype).tiny / passes.resolution.y
    return end.z, end.residual, is_accurate | is_underflow | is_inexact
