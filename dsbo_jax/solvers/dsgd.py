"""The paper's baseline for policy evaluation."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from ..bilevel.losses import build_levels
from ..bilevel.oracle import Oracle, compute_lower_products
from ..bilevel.problem import Problem
from ..common.checks import create_key, raise_if
from ..common.compilation import Compiled
from ..common.devices import Layout
from ..common.vectors import Vector
from ..networks import Network
from ..networks.gossip import Gossip
from ..schedules import Schedule, Setting, as_schedule
from .base import Pair, Solver, Step


class DSGD(Solver):
    """Algorithm 4 of Yang, Zhang and Wang (2022), for g = |y - G(x; sample)|^2 / 2.

    Step t starts from y = 0, runs an inner loop of t steps, and then updates x:

        y+ = (1 - eta_i) W y + eta_i G,   where G = y - grad_y g
        x+ = W x - alpha (grad_x f - J grad_y f)

    This implementation uses eta_i = 1 / (i + 1), for i from 0. T steps cost about T^2 / 2 batches.
    A problem whose lower Hessian is not the identity is rejected.

    Each agent multiplies its own J by its own grad_y f. The solution is therefore biased if both
    differ between agents; in policy evaluation they share f.

    Args:
        upper_step: alpha, the step size of x.
    """

    supports_blocks: ClassVar[bool] = True
    upper_step: Schedule

    def __init__(self, upper_step: Setting):
        self.upper_step = as_schedule(upper_step, "upper_step")

    def init(self, x: Vector, y: Vector) -> Pair:
        return Pair(x, y)

    def step(self, state: Pair, t: Step, oracle: Oracle, network: Gossip) -> Pair:
        def update_y(i: Step, y: Vector) -> Vector:
            _, gy = oracle.lower_gradients(state.x, y, draw=1 + i)
            eta = 1 / (i + 1.0)
            return (1 - eta) * network.mix(y) + eta * (y - gy)

        y = oracle.repeat(update_y, state.y.zeros(), times=0, growth=1)
        fx, fy = oracle.upper_gradients(state.x, y)
        _, j_fy, _ = oracle.lower_products(state.x, y, fy)
        return Pair(network.mix(state.x) - self.upper_step(t) * (fx - j_fy), y)

    def check(self, problem: Problem, network: Network) -> Any:
        with jax.ensure_compile_time_eval():
            is_unsupported = _has_nonidentity_hessian(problem, problem.layout(None, network.agents))
        return raise_if(
            is_unsupported,
            "DSGD needs a lower loss |y - G(x; sample)|^2 / 2, but the Hessian of problem.lower "
            "in y is not the identity. Use DSBO.",
        )


@Compiled
@jax.default_matmul_precision("highest")
def _has_nonidentity_hessian(problem: Problem, layout: Layout) -> Bool[Array, ""]:
    """Test H v = v for a random v on each agent's batch, at (x0, y0) and at a random point."""
    lower = build_levels(problem.shard_by_agent(layout))[1]
    keys = iter(jax.random.split(create_key(), 7))
    x, y = problem.start(layout)
    batch = lower.data.fetch(lower.data.draw(next(keys), layout.padded_agent_count))
    total_weight = batch.map_agents(lambda batch: batch.weights.sum(), layout.padded_agent_count)

    def draw_noise(like: Vector) -> Vector:
        return like.map(lambda part: jax.random.normal(next(keys), part.shape, part.dtype))

    def is_nonidentity_at(x: Vector, y: Vector) -> Array:
        def compute_hvp(x: Vector, y: Vector, v: Vector, batch: Any) -> Vector:
            return compute_lower_products(lower, x, y, v, batch)[2]

        hv = batch.map_agents(compute_hvp, layout.padded_agent_count, x, y, v) / total_weight
        return jnp.any((hv - v).norm() > 1e-4 * v.norm())

    v = draw_noise(y)
    return is_nonidentity_at(x, y) | is_nonidentity_at(x + draw_noise(x), y + draw_noise(y))
