"""DSBO, the matrix-free form of the paper's Algorithm 1."""

from typing import ClassVar, NamedTuple

from ..bilevel.oracle import Oracle
from ..common.cpu import apply_optimization_barrier
from ..common.vectors import BlockVector, Vector
from ..networks.gossip import Gossip
from ..schedules import Setting
from .base import Step, ThreeSteps


class DSBOState(NamedTuple):
    """The variables x and y, the estimate z of H^-1 grad_y f, and the hypergradient average m."""

    x: Vector
    y: Vector
    z: Vector
    m: Vector


class DSBO(ThreeSteps):
    """Algorithm 1 of Yang, Zhang and Wang (2022), in this library's matrix-free form.

    z tracks H^-1 grad_y f, and m tracks the hypergradient:

        x+ = W x - alpha m
        y+ = W y - gamma grad_y g
        z+ = W z - gamma (H z - grad_y f)
        m+ = (1 - beta) W m + beta (grad_x f - J z)

    z must be gossiped, because the inverse of the agents' mean Hessian is not the mean of their
    inverses. When agents differ, constant step sizes leave a bias proportional to them, and
    decaying step sizes leave none.

    Args:
        upper_step: alpha. Its product with the curvature of F must be well below gamma times the
            strong convexity constant of g.
        lower_step: gamma. With L the largest curvature of any batch's g, keep it below
            (1 + the smallest eigenvalue of W) / L, which is 2 / (3 L) on an even ring.
        averaging: beta, at most 1.
    """

    supports_blocks: ClassVar[bool] = True

    def __init__(self, upper_step: Setting, lower_step: Setting, averaging: Setting = 0.1):
        super().__init__(upper_step, lower_step, averaging)

    def init(self, x: Vector, y: Vector) -> DSBOState:
        return DSBOState(x, y, z=y.zeros(), m=x.zeros())

    def step(self, state: DSBOState, t: Step, oracle: Oracle, network: Gossip) -> DSBOState:
        alpha, beta, gamma = self.rates(t)
        dx, dy, dz = oracle.directions(state.x, state.y, state.z)
        # The direction of a block is best fused into its update, which a barrier would prevent.
        if not isinstance(state.y, BlockVector):
            state, dx, dy, dz = apply_optimization_barrier((state, dx, dy, dz))
        mixed = network.mix(state)
        return DSBOState(
            x=mixed.x - alpha * state.m,
            y=mixed.y - gamma * dy,
            z=mixed.z - gamma * dz,
            m=(1 - beta) * mixed.m + beta * dx,
        )
