"""A federated method with nested loops."""

from typing import ClassVar

import equinox as eqx
from jaxtyping import Array, ArrayLike, Float

from ..bilevel.oracle import LOWER, UPPER, Draw, Oracle, Rows
from ..bilevel.problem import Problem
from ..common.checks import validate_integer, validate_scalar
from ..common.vectors import Vector
from ..networks import Network
from ..networks.gossip import Gossip
from ..schedules import Setting
from .base import Pair, Step, TwoSteps
from .exchanges.server import check_fixed_network


class FedNest(TwoSteps):
    """FedNest (Tarzanagh et al., 2022), with a server. (0) marks a value before the local steps.

        y: local steps along Dy - Dy(0) + mean Dy(0), then the mean
        z: from u = mean grad_y f and z = 0, N times z = z + u / L and u = u - mean(H u) / L
        x: local steps along grad_x f - grad_x f(0) + mean Dx(0), then the mean

    Only the local steps of y use batches. Every other derivative is a pass over all rows, or one
    batch of a stream or a loader. A step takes N + 4 rounds. The series leaves a bias of
    (1 - mu_g / L)^N.

    Args:
        upper_step: alpha, the step size of x.
        lower_step: gamma, the step size of y.
        smoothness: L, a bound on the curvature of the agents' mean g.
        depth: N, the number of terms of the Neumann series for z.
        local_steps: The number of local steps of y, and of x, in one step.
        full_passes: If false, every derivative uses one batch. On large shards a step is then far
            cheaper, but the step sizes must decay to remove the sampling noise.
    """

    supports_blocks: ClassVar[bool] = True
    smoothness: Float[Array, ""]
    depth: int = eqx.field(static=True)
    local_steps: int = eqx.field(static=True)
    # The checkpoints of version 0.2 have no entry for this field.
    full_passes: bool = eqx.field(static=True, metadata={"in_identity": False})

    def __init__(
        self,
        upper_step: Setting,
        lower_step: Setting,
        smoothness: ArrayLike,
        depth: int = 20,
        local_steps: int = 5,
        *,
        full_passes: bool = True,
    ):
        super().__init__(upper_step, lower_step)
        self.smoothness = validate_scalar(smoothness, "smoothness", positive=True)
        self.depth = validate_integer(depth, "depth")
        self.local_steps = validate_integer(local_steps, "local_steps")
        self.full_passes = bool(full_passes)

    def check(self, problem: Problem, network: Network) -> bool:
        check_fixed_network(network, "FedNest")
        return False

    def init(self, x: Vector, y: Vector) -> Pair:
        return Pair(x, y)

    def step(self, state: Pair, t: Step, oracle: Oracle, network: Gossip) -> Pair:
        mean = network.server_mean

        def select_rows(level: int, draw: Draw = 0) -> Rows:
            is_finite = oracle.problem.sources[level].length is not None
            return "all" if self.full_passes and is_finite else draw

        def update_y(i: Step, y: Vector) -> Vector:
            draw = 1 + i
            current, initial = (oracle.lower_gradients(state.x, v, draw)[1] for v in (y, state.y))
            return y - self.lower_step(t) * (current - initial + dy)

        def add_series_term(i: Step, terms: tuple[Vector, Vector]) -> tuple[Vector, Vector]:
            z, u = terms
            rows = select_rows(LOWER, 1 + self.local_steps + i)
            hu = oracle.lower_products(state.x, y, u, rows)[2]
            return z + u / self.smoothness, u - mean(hu) / self.smoothness

        def update_x(i: Step, x: Vector) -> Vector:
            draw = select_rows(UPPER, 1 + i)
            current, initial = (oracle.upper_gradients(v, y, draw)[0] for v in (x, state.x))
            return x - self.upper_step(t) * (current - initial + dx)

        dy = mean(oracle.lower_gradients(state.x, state.y, select_rows(LOWER))[1])
        y = mean(oracle.repeat(update_y, state.y, self.local_steps))
        fx, fy = oracle.upper_gradients(state.x, y, select_rows(UPPER))
        z, u = oracle.repeat(add_series_term, (y.zeros(), mean(fy)), self.depth - 1)
        z += u / self.smoothness
        dx = mean(fx - oracle.lower_products(state.x, y, z, select_rows(LOWER))[1])
        return Pair(mean(oracle.repeat(update_x, state.x, self.local_steps)), y)
