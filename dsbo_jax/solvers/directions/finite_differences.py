"""The implicit direction, approximated with first derivatives only."""

import jax
import jax.numpy as jnp

from ...bilevel.oracle import Oracle, Rows
from ...bilevel.rounding import EffectiveEpsilon
from ...common.vectors import divide_or_zero
from ..base import Step
from ..parts import Vectors
from .implicit import Implicit


class FiniteDifferences(Implicit):
    """The direction of `Implicit`, with (J z, H z) = (grad g(y + e z) - grad g(y - e z)) / 2e.

    Both gradients use the same batch. The perturbation e z has the norm (1 + |y|) r^(1/3), where r
    is the relative precision of y. This balances the truncation error against the rounding error.
    """

    @jax.default_matmul_precision("highest")
    def lower(self, w: Vectors, t: Step, oracle: Oracle, draw: Rows) -> Vectors:
        x, y, z = w
        radius = (1 + y.norm()) * EffectiveEpsilon.from_problem(oracle.problem).y ** (1 / 3)
        shift, factor = z * divide_or_zero(radius, z.norm()), jnp.divide(z.norm(), 2 * radius)
        forward_gx, forward_gy = oracle.lower_gradients(x, y + shift, draw)
        backward_gx, backward_gy = oracle.lower_gradients(x, y - shift, draw)
        gy = oracle.lower_gradients(x, y, draw)[1]
        return (backward_gx - forward_gx) * factor, gy, (forward_gy - backward_gy) * factor
