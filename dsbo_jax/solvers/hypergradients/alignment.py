"""Hypergradients with z = grad_y f, which need no linear solve."""

from typing import ClassVar

import jax
import jax.numpy as jnp

from ...bilevel.oracle import Oracle
from ...bilevel.rounding import EffectiveEpsilon
from ...common.vectors import Vector, divide_or_zero
from ..proximal import linearize_prox
from .base import Context, Hypergradient


class GradientAlignment(Hypergradient):
    """z is the agents' mean grad_y f, which they track by gossip.

    x then moves so that the gradient of g aligns with that of f. This is exact if H is the
    identity. If f does not depend on x directly, any multiple of the identity gives the same
    direction.
    """

    supports_lower_prox: ClassVar[bool] = True

    def init(self, x: Vector, y: Vector) -> Vector:
        return y.zeros()

    def __call__(
        self, x: Vector, y: Vector, dual: Vector, context: Context
    ) -> tuple[Vector, Vector]:
        fx, fy = context.oracle.upper_gradients(x, y)
        z, dual = context.track_mean(fy, dual)
        if (term := context.oracle.problem.lower_term) is not None:
            # If H is the identity, y is one proximal gradient step of size 1 from any point.
            term_gradient, z = linearize_prox(term, x, y + context.state.prox.subgradient, 1.0)[1](
                z
            )
            fx += term_gradient
        return fx - self._multiply_jacobian(x, y, z, context.oracle), dual

    def _multiply_jacobian(self, x: Vector, y: Vector, z: Vector, oracle: Oracle) -> Vector:
        return oracle.lower_products(x, y, z, draw=1)[1]


class FiniteDifference(GradientAlignment):
    """`GradientAlignment` with J z = (grad_x g(y + e z) - grad_x g(y - e z)) / 2e, as in DARTS.

    It needs only first derivatives, so it works with fused attention kernels. The norm of e z is
    1 + |y| times the square root of the epsilon of the stored y, or times the epsilon of the
    narrowest dtype in the loss if that is larger.
    """

    @jax.default_matmul_precision("highest")
    def _multiply_jacobian(self, x: Vector, y: Vector, z: Vector, oracle: Oracle) -> Vector:
        stored_epsilon = float(jnp.finfo(oracle.problem.spaces[1].dtype).eps)
        relative_radius = max(stored_epsilon**0.5, EffectiveEpsilon.from_problem(oracle.problem).y)
        radius, norm = relative_radius * (1 + y.norm()), z.norm()
        shift = z * divide_or_zero(radius, norm)
        forward, backward = (oracle.lower_gradients(x, v, 1)[0] for v in (y + shift, y - shift))
        return (forward - backward) * (norm / (2 * radius))
