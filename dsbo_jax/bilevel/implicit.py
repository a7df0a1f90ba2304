"""Derivatives of y*(x), by the implicit function theorem."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..common.consensus import ConsensusVector
from .newton import Estimate
from .newton.conjugate_gradients import solve_linear_system
from .newton.faces import ProximalMap
from .newton.hypergradient import solve_on_face
from .newton.preconditioner import Preconditioner
from .passes import LinearMap, Passes


@jax.default_matmul_precision("highest")
def attach_derivatives(
    passes: Passes, x: ConsensusVector, estimate: Estimate, relative_residual: Any
) -> tuple[Float[Array, ""], ConsensusVector, ConsensusVector]:
    """Return F(x), the hypergradient and y*(x), with the derivatives that `estimate` lacks.

    y*(x) is the zero of grad_y g, or with `lower_prox` that of the gradient mapping.
    """
    term, sums, scaling = passes.lower_term, passes.sums, Preconditioner(estimate.scale)
    proximal = None if term is None else ProximalMap.from_scale(term, x, estimate.scale, sums)

    def compute_residual(x: ConsensusVector, y: ConsensusVector) -> ConsensusVector:
        gradient = passes.compute_lower(x, y).grad_y
        return replace(proximal, x=x).take_step(y, gradient)[1] if proximal else gradient

    def solve_system(is_transposed: bool, multiply: LinearMap, target: ConsensusVector) -> Any:
        if proximal is None:
            return solve_linear_system(multiply, target, scaling, sums, relative_residual).vector
        y, step = estimate.lower.y, proximal.step
        face = proximal.linearize(y, passes.compute_lower(x, y).grad_y)
        multiply = passes.linearize_lower(x, y)
        reduced_target = target if is_transposed else target - multiply(step * target)
        system = face, multiply, reduced_target, y.full(0), face.restrict_preconditioner(scaling)
        tolerance = jnp.asarray(relative_residual, y.dtype)
        reduced = solve_on_face(passes, *system, tolerance**0.5, tolerance, 1)[0]
        if is_transposed:
            return face.expand_adjoint(multiply, reduced, target)
        return step * target + face.project(reduced)

    def define_root(function: LinearMap, root: ConsensusVector, is_transposed: bool) -> Any:
        solve, transposed = (partial(solve_system, v) for v in (is_transposed, not is_transposed))

        def solve_tangent(multiply: LinearMap, target: ConsensusVector) -> ConsensusVector:
            return lax.custom_linear_solve(
                multiply, target, solve, transposed, symmetric=term is None
            )

        return lax.custom_root(function, root, lambda _, known: known, solve_tangent)

    y = define_root(partial(compute_residual, x), estimate.lower.y, False)
    upper = passes.compute_upper(x, y)
    value = estimate.value + (upper.value - lax.stop_gradient(upper.value))
    if proximal is None:
        z = define_root(lambda z: passes.linearize_lower(x, y)(z) - upper.grad_y, estimate.z, True)
        return value, upper.grad_x - passes.compute_coupling(x, y, z), y
    pull_back = jax.vjp(compute_residual, x, y)[1]
    adjoint = define_root(lambda z: pull_back(z)[1] - upper.grad_y, estimate.z, True)
    return value, upper.grad_x - pull_back(adjoint)[0], y
