"""The paper's baseline for hyperparameter tuning."""

from typing import ClassVar

import jax.numpy as jnp

from ..bilevel.oracle import Oracle
from ..common.vectors import Vector
from ..networks.gossip import Gossip
from ..schedules import Setting
from .base import Pair, Step, TwoSteps


class DBSA(TwoSteps):
    """Algorithm 3 of Yang, Zhang and Wang (2022), as printed. It does not minimize F.

    Step t runs an inner loop, for i = 0..t, and then updates x:

        y+ = W y - eta_i grad_y g
        x+ = W x - alpha grad_x f

    The step of x has no implicit term, so it ignores how y* depends on x. This implementation
    warm-starts y from the previous step, and uses eta_i = eta_0 / sqrt(1 + i). T steps cost about
    T^2 / 2 batches.

    Args:
        upper_step: alpha, the step size of x.
        lower_step: eta_0, the first step size of the inner loop.
    """

    supports_blocks: ClassVar[bool] = True

    def __init__(self, upper_step: Setting, lower_step: Setting):
        super().__init__(upper_step, lower_step)

    def init(self, x: Vector, y: Vector) -> Pair:
        return Pair(x, y)

    def step(self, state: Pair, t: Step, oracle: Oracle, network: Gossip) -> Pair:
        def update_y(i: Step, y: Vector) -> Vector:
            _, gy = oracle.lower_gradients(state.x, y, draw=i)
            return network.mix(y) - self.lower_step(t) / jnp.sqrt(1.0 + i) * gy

        y = oracle.repeat(update_y, state.y, times=1, growth=1)
        fx, _ = oracle.upper_gradients(state.x, y)
        return Pair(network.mix(state.x) - self.upper_step(t) * fx, y)
