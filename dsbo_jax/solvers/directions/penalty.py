"""The direction of a penalty on the gap g(x, z) - g(x, y)."""

from typing import ClassVar

import jax
from jaxtyping import Array, ArrayLike, Float

from ...bilevel.lower_term import LowerTerm
from ...bilevel.oracle import Oracle, Rows
from ...common.checks import validate_scalar
from ...common.vectors import Vector, divide_or_zero
from ...schedules import PolynomialGrowth, Schedule, Setting, as_schedule
from ..base import Step
from ..parts import Direction, Vectors


class Penalty(Direction):
    """A penalty method, which needs only first derivatives.

    y minimizes g. z minimizes g + f / L, and is returned as the solution's y:

        Dx = grad_x f(z) + L (grad_x g(z) - grad_x g(y))
        Dy = grad_y g(y)                  + (y - z) / r
        Dz = grad_y g(z) + grad_y f(z) / L + (y - z) / r

    The bias is of order 1 / L, and the rounding error of Dx grows as L. g need not be strongly
    convex: among the minimizers of g, z converges to the one with the lowest f.

    Args:
        weight: L, a number or a schedule. The default is 10 (1 + t / 100)^0.49.
        proximal: r, for a g that is not convex. It must be below 1 / (g's most negative
            curvature). None omits the proximal term.
    """

    supports_lower_prox: ClassVar[bool] = True
    weight: Schedule
    proximal: Float[Array, ""] | None

    def __init__(self, weight: Setting | None = None, proximal: ArrayLike | None = None):
        weight = PolynomialGrowth(10) if weight is None else weight
        self.weight = as_schedule(
            weight if callable(weight) else validate_scalar(weight, "weight", positive=True)
        )
        self.proximal = (
            None if proximal is None else validate_scalar(proximal, "proximal", positive=True)
        )

    def start(self, x: Vector, y: Vector) -> Vectors:
        return x, y, y

    def upper(self, w: Vectors, t: Step, oracle: Oracle, draw: Rows) -> Vectors:
        fx, fz = oracle.upper_gradients(w[0], w[2], draw)
        return fx, fz.zeros(), fz / self.weight(t)

    # L amplifies the rounding error of these gradients, so avoid an accelerator's low precision.
    @jax.default_matmul_precision("highest")
    def lower(self, w: Vectors, t: Step, oracle: Oracle, draw: Rows) -> Vectors:
        x, y, z = w
        (gx, gy), (gx_at_z, gz) = (oracle.lower_gradients(x, v, draw) for v in (y, z))
        if self.proximal is not None:
            gy, gz = (g + (y - z) / self.proximal for g in (gy, gz))
        return self.weight(t) * (gx_at_z - gx), gy, gz

    def apply_prox(self, w: Vectors, step: Array, t: Step, term: LowerTerm) -> Vectors:
        # The gradient in x of the Moreau envelope is that of the term at the proximal point. It
        # includes the multipliers of constraints that depend on x.
        def compute_envelope(x: Vector, v: Vector) -> tuple[Array, Vector]:
            point = term.apply_prox(x, v, step)
            distances = divide_or_zero((v - point).dot(v - point), 2 * step)
            return (term.compute_values(x, point) + distances).sum(), point

        (rx, y), (rx_at_z, z) = (jax.grad(compute_envelope, has_aux=True)(w[0], v) for v in w[1:])
        return self.weight(t) * (rx_at_z - rx), y, z

    def answer(self, w: Vectors) -> tuple[Vector, Vector]:
        return w[0], w[2]
