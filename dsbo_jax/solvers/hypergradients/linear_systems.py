"""Hypergradients that solve H z = grad_y f, with exact means of the agents' products."""

from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from ...bilevel.lower_term import LowerTerm
from ...bilevel.oracle import Draw
from ...common.branching import update_if
from ...common.checks import validate_integer
from ...common.vectors import Vector, divide_or_zero, split_vectors_like
from ..proximal import get_horizon, linearize_prox
from .base import Context, Hypergradient

# The factor by which the estimate of the largest curvature shrinks at each step of x.
_CURVATURE_DECAY = 0.95


class _System:
    """H z = grad_y f at (`x`, `y`), for the agents' means of H and f."""

    def __init__(self, x: Vector, y: Vector, context: Context):
        self._point, self._context = (x, y), context
        self._fx, self._fy = context.oracle.upper_gradients(x, y)
        self.target = context.compute_mean(self._fy)

    def multiply_matrix(self, v: Vector, draw: Draw) -> Vector:
        """Return the product of the matrix on the batch `draw` and `v`."""
        return self._context.compute_mean(self._compute_products(v, draw)[1])

    def compute_hypergradient(self, solution: Vector) -> Vector:
        """Return each agent's term of the hypergradient for the `solution` of this system."""
        return self._fx - self._compute_products(solution, 1)[0]

    def _compute_products(self, v: Vector, draw: Draw) -> tuple[Vector, Vector]:
        return self._context.oracle.lower_products(*self._point, v, draw)[1:]


class _ProximalSystem(_System):
    """P (H z + (s - z) / T) = P grad_y f with z = P s, where P is the derivative of `lower_prox`.

    The matrix is symmetric if all agents use one P, so P is taken at their mean x and input.
    """

    def __init__(self, x: Vector, y: Vector, context: Context, term: LowerTerm):
        super().__init__(x, y, context)
        x, point, step = map(context.compute_mean, (x, *context.state.prox.get_input(y, term)))
        # The long step identifies the active set, and the optimizer's own is better conditioned.
        (point, shift), horizon = term.decompose(x, point, step), get_horizon(context.t)
        self._step = step / horizon
        _, self._pull_back = linearize_prox(term, x, point + shift / horizon, self._step)
        self.target = self._restrict_vector(self.target)

    def multiply_matrix(self, v: Vector, draw: Draw) -> Vector:
        z = self._restrict_vector(v)
        normal = (v - z).map_elementwise(divide_or_zero, self._step)
        return self._restrict_vector(super().multiply_matrix(z, draw) + normal)

    def compute_hypergradient(self, solution: Vector) -> Vector:
        z = self._restrict_vector(solution)
        jz, hz = self._compute_products(z, 1)
        adjoint = z.map_elementwise(divide_or_zero, self._step) + self._fy - hz
        return self._fx - jz + self._pull_back(adjoint)[0]

    def _restrict_vector(self, v: Vector) -> Vector:
        return split_vectors_like(self._pull_back(v)[1], v)


def _build_system(x: Vector, y: Vector, context: Context) -> _System:
    term = context.oracle.problem.lower_term
    return _System(x, y, context) if term is None else _ProximalSystem(x, y, context, term)


class Neumann(Hypergradient):
    """z = a sum_k (I - a H)^k grad_y f, with a new batch for each of `term_count` terms.

    The step a is 1 / L, where L is the largest |H v| / |v| over the terms v of recent steps. The
    sum ends at a term with negative curvature. Its relative error is (1 - 1 / c)^term_count, for
    the condition number c of H.
    """

    supports_lower_prox: ClassVar[bool] = True
    term_count: int = eqx.field(static=True)

    def __init__(self, term_count: int, *, batch_fraction: float = 1.0):
        self.term_count = validate_integer(term_count, "term_count")
        self.batch_fraction = batch_fraction

    def init(self, x: Vector, y: Vector) -> Float[Array, " agents"]:
        return jnp.zeros_like(x.norm())

    def __call__(self, x: Vector, y: Vector, curvature: Array, context: Context) -> Any:
        system, dot = _build_system(x, y, context), context.compute_dot

        def add_term(index: Array, carry: Any) -> Any:
            z, term, curvature = carry
            product = system.multiply_matrix(term, 2 + index)
            squared_norm = dot(term, term)
            # The squares of a vanishing term would underflow, and their ratio would be wrong.
            is_resolved = squared_norm > jnp.finfo(curvature.dtype).tiny ** 0.5
            ratio = jnp.sqrt(divide_or_zero(dot(product, product), is_resolved * squared_norm))
            curvature = jnp.maximum(curvature, ratio)
            step_size, is_convex = divide_or_zero(1, curvature), dot(term, product) > 0
            return z + term * step_size, (term - product * step_size) * is_convex, curvature

        start = y.zeros(), system.target, _CURVATURE_DECAY * curvature
        z, _, curvature = context.oracle.repeat(add_term, start, self.term_count)
        return system.compute_hypergradient(z), curvature


class ConjugateGradient(Hypergradient):
    """z from at most `max_iterations` iterations of conjugate gradients, from 0 and on one batch.

    They end when the residual is near rounding, or at a direction with no positive curvature. If
    the first has none, z is grad_y f over the size of that curvature.
    """

    supports_lower_prox: ClassVar[bool] = True
    max_iterations: int = eqx.field(static=True)

    def __init__(self, max_iterations: int, *, batch_fraction: float = 1.0):
        self.max_iterations = validate_integer(max_iterations, "max_iterations")
        self.batch_fraction = batch_fraction

    def __call__(self, x: Vector, y: Vector, state: Any, context: Context) -> Any:
        system, dot = _build_system(x, y, context), context.compute_dot
        norm = jnp.sqrt(dot(system.target, system.target))
        epsilon = jnp.finfo(norm.dtype).eps

        def run_iteration(index: Array, carry: Any) -> Any:
            z, residual, direction, squared_residual = carry
            product = system.multiply_matrix(direction, draw=2)
            curvature = dot(direction, product)
            # On a batch with fewer rows than y has entries, H is singular, and a direction in its
            # null space has a curvature that is only rounding.
            min_curvature = epsilon**0.5 * jnp.sqrt(
                dot(direction, direction) * dot(product, product)
            )
            is_curved = curvature > min_curvature
            step_size = divide_or_zero(squared_residual, jnp.maximum(abs(curvature), min_curvature))
            step_size *= is_curved | (index == 0)
            residual -= product * step_size
            new_squared = is_curved * dot(residual, residual)
            new_direction = residual + direction * divide_or_zero(new_squared, squared_residual)
            return z + direction * step_size, residual, new_direction, new_squared

        def run_unless_solved(index: Array, carry: Any) -> Any:
            # All agents hold the same residual, and a loop of fixed length can be differentiated.
            is_running = carry[3][0] > (100 * epsilon) ** 2
            return update_if(is_running, lambda carry: run_iteration(index, carry), carry)

        unit = system.target * divide_or_zero(1, norm)
        start = y.zeros(), unit, unit, jnp.sign(norm)
        z = context.oracle.repeat(run_unless_solved, start, self.max_iterations)[0] * norm
        return system.compute_hypergradient(z), state
