"""The interface of a hypergradient part."""

import abc
import dataclasses
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ...bilevel.oracle import Oracle
from ...common.checks import is_traced, validate_scalar
from ...common.vectors import Vector, select_agents, zero_private_parts
from ...networks.gossip import Gossip
from ..base import Step
from ..channel import Channel

# The gain of a tracker whose dual is reused for several steps of x, and with it its noise.
_STALE_GAIN = 0.1


@dataclasses.dataclass(frozen=True)
class Context:
    """What a hypergradient part can use at one step of x.

    Attributes:
        oracle: The derivatives. The step of y has used the lower batch 0, so draw from 1 on.
        network: The gossip of this step of x.
        t: The index of the step of y that has just been taken.
        solver: The `Alternating` solver.
        state: Its state after that step.
    """

    oracle: Oracle
    network: Gossip
    t: Step
    solver: Any
    state: Any

    def update_y(self, gradient: Vector, optimizer_state: Any, y: Vector) -> tuple[Vector, Any]:
        """Return `y` and `optimizer_state` after one local step on `gradient`, a gradient of g."""
        return self.solver.update_y(self.state, gradient, optimizer_state, y)

    def track_mean(self, v: Vector, dual: Vector) -> tuple[Vector, Vector]:
        """Return each agent's estimate of the agents' mean `v`, and the new `dual`.

        The first `dual` is `v.zeros()`. It takes one round between neighbours, with the solver's
        compressor, and none if y has not been gossiped since the last step of x.
        """
        channel = Channel(self.network, self.solver.compressor)
        local_steps, lower_steps = self.solver.local_steps, self.solver.lower_steps
        if local_steps <= lower_steps:
            dual = channel.update_dual(v, dual)
        else:
            channel = channel._replace(network=self.network.at(self.t // local_steps))
            is_due = (self.t + 1) % local_steps < lower_steps
            dual = jax.lax.cond(
                is_due, lambda: channel.update_dual(v, dual, _STALE_GAIN), lambda: dual
            )
        return v + dual, dual

    def compute_mean(self, v: Vector) -> Vector:
        """Return `v` with its shared part replaced by the exact mean over the active agents."""
        if (is_active := self.network.active_agents) is None:
            return self.network.mean(v)
        padding = self.oracle.layout.padded_agent_count - len(is_active)
        mean = self.network.mean(select_agents(jnp.pad(is_active, (0, padding)), v, v.zeros()))
        scale = len(is_active) / jnp.maximum(is_active.sum(), 1)
        return mean.map_blocks(lambda block: scale.astype(block.dtype) * block, lambda block: block)

    def compute_dot(self, u: Vector, v: Vector) -> Float[Array, " agents"]:
        """Return the inner product of `u` and `v`, on whose shared parts the agents agree.

        The private parts contribute the agents' mean, which costs an exact mean of one scalar.
        """
        if not u.get_blocks()[1]:
            return u.dot(v)
        private = (u - zero_private_parts(u)).dot(v)
        return zero_private_parts(u).dot(v) + self.network.mean(private)


class Hypergradient(eqx.Module):
    """The rule by which `Alternating` estimates the gradient of F.

    Attributes:
        batch_fraction: The fraction of each batch's rows that the estimate uses.
    """

    supports_blocks: ClassVar[bool] = True
    # Whether it differentiates through `lower_prox`. A subclass in another package must set it too.
    supports_lower_prox: ClassVar[bool] = False
    batch_fraction: float = eqx.field(default=1.0, static=True, kw_only=True)

    def __check_init__(self) -> None:
        if is_traced(self.batch_fraction):
            raise TypeError(
                "batch_fraction sets an array length, so it cannot be traced, but is "
                f"{self.batch_fraction!r}. Make it a static argument."
            )
        validate_scalar(self.batch_fraction, "batch_fraction", positive=True, max_value=1)

    def init(self, x: Vector, y: Vector) -> Any:
        """Return the state at step 0. Every array needs a leading agent axis."""
        return ()

    @abc.abstractmethod
    def __call__(self, x: Vector, y: Vector, state: Any, context: Context) -> tuple[Vector, Any]:
        """Return each agent's term of the hypergradient at (`x`, `y`), and the new `state`.

        The solver descends the agents' mean of these terms.
        """
