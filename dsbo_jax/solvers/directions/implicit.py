"""The direction of implicit differentiation."""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from ...bilevel.lower_term import LowerTerm
from ...bilevel.oracle import Oracle, Rows
from ...common.checks import validate_scalar
from ...common.vectors import divide_or_zero
from ..base import Step
from ..parts import Direction, Vectors
from ..proximal import linearize_prox


class Implicit(Direction):
    """Implicit differentiation: Dx = grad_x f - J z,   Dy = grad_y g,   Dz = H z - grad_y f.

    Args:
        radius: If given, z is projected onto a ball of this radius, which must contain
            H^-1 grad_y f.
    """

    supports_lower_prox: ClassVar[bool] = True
    radius: Float[Array, ""] | None

    def __init__(self, radius: ArrayLike | None = None):
        self.radius = None if radius is None else validate_scalar(radius, "radius", positive=True)

    def upper(self, w: Vectors, t: Step, oracle: Oracle, draw: Rows) -> Vectors:
        fx, fy = oracle.upper_gradients(w[0], w[1], draw)
        return fx, fy.zeros(), -fy

    def lower(self, w: Vectors, t: Step, oracle: Oracle, draw: Rows) -> Vectors:
        gy, jz, hz = oracle.lower_products(w[0], w[1], w[2], draw)
        return -jz, gy, hz

    def apply_prox(self, w: Vectors, step: Array, t: Step, term: LowerTerm) -> Vectors:
        # The input s of z solves the adjoint equation s = z - step (H z - grad_y f), with z = P s.
        y, pull_back = linearize_prox(term, w[0], w[1], step)
        dx, z = pull_back(w[2])
        return dx * divide_or_zero(1, step), y, z

    def bounded(self, w: Vectors) -> Vectors:
        x, y, z = w
        return w if self.radius is None else (x, y, z / jnp.maximum(1, z.norm() / self.radius))
