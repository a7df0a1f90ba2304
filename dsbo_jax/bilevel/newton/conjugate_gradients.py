"""Preconditioned conjugate gradients."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from ...common.consensus import ConsensusVector, Reductions, where
from ...common.scalars import Count, Flag, Scalar
from ...common.vectors import divide_or_zero
from ..passes import LinearMap
from .preconditioner import Preconditioner

# Bounds the work between two chances to save or interrupt a run.
MAX_ITERATIONS = 1000
# Preconditioned curvatures are near 1, and rounding can pass for one as large as this.
_MIN_PRODUCT_NORM = 1e-3


class LinearSolution(NamedTuple):
    """An approximate solution of H v = b.

    Attributes:
        vector: v.
        target_norm: The preconditioned norm of b.
        energy_norm: sqrt(v . H v).
        has_negative_curvature: Whether the iteration ended because H has a negative eigenvalue.
    """

    vector: ConsensusVector
    target_norm: Scalar
    energy_norm: Scalar
    has_negative_curvature: Flag


class _Iterate(NamedTuple):
    solution: ConsensusVector
    residual: ConsensusVector
    direction: ConsensusVector
    squared_residual: Scalar
    energy: Scalar
    iteration: Count
    has_negative_curvature: Flag


def solve_linear_system(
    multiply: LinearMap,
    target: ConsensusVector,
    preconditioner: Preconditioner,
    sums: Reductions,
    relative_residual: Any,
    max_iterations: Any = MAX_ITERATIONS,
) -> LinearSolution:
    """Solve H v = `target` from v = 0, where `multiply` gives H v.

    It iterates on (W H W^T) u = W b / |W b|, whose squares neither overflow nor underflow, until
    the residual has shrunk to `relative_residual`, or a direction has no positive curvature.
    """
    scaled_target = preconditioner.transform_gradient(target)
    target_norm = sums.norm(scaled_target)

    def is_running(state: _Iterate) -> Flag:
        is_inaccurate = state.squared_residual > jnp.square(relative_residual)
        return is_inaccurate & (state.iteration < max_iterations)

    def run_iteration(state: _Iterate) -> _Iterate:
        direction = state.direction
        product = preconditioner.transform_gradient(
            multiply(preconditioner.restore_step(direction))
        )
        curvature, squared_length = sums.dot(direction, product), sums.dot(direction, direction)
        is_curved = curvature > jnp.finfo(curvature.dtype).eps ** 1.5 * squared_length
        step_size = jnp.where(is_curved, state.squared_residual / curvature, 0)
        residual = state.residual - step_size * product
        squared_residual = jnp.where(is_curved, sums.dot(residual, residual), 0)
        # Even with no curvature, the first direction is one of descent.
        solution = state.solution + step_size * direction
        solution = where(~is_curved & (state.iteration == 0), direction, solution)
        # If H is semidefinite, a direction with no curvature has the product 0.
        has_product = sums.dot(product, product) > _MIN_PRODUCT_NORM**2 * squared_length
        return _Iterate(
            solution=solution,
            residual=residual,
            direction=residual + squared_residual / state.squared_residual * direction,
            squared_residual=squared_residual,
            energy=state.energy + step_size * state.squared_residual,
            iteration=state.iteration + 1,
            has_negative_curvature=~is_curved & has_product,
        )

    unit, one = scaled_target * divide_or_zero(1, target_norm), jnp.sign(target_norm)
    start = _Iterate(unit.full(0), unit, unit, one, 0 * one, jnp.int32(0), jnp.bool_(False))
    end = lax.while_loop(is_running, run_iteration, start)
    vector = preconditioner.restore_step(target_norm * end.solution)
    energy_norm = target_norm * jnp.sqrt(end.energy)
    return LinearSolution(vector, target_norm, energy_norm, end.has_negative_curvature)
