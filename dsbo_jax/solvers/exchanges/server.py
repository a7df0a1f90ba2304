"""Communication through a server instead of gossip."""

from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float
from optax import tree

from ...common.checks import validate_integer, validate_scalar, validate_type
from ...common.vectors import Vector, select_agents, zero_private_parts
from ...networks import Network
from ...networks.gossip import Gossip
from ..parts import Compressor, Exchange, Rates, Vectors, scale_vectors, take_step
from .compressed import check_unbiased, compress_vectors, get_retained_fractions


class ServerState(NamedTuple):
    """The state of `Server`.

    Attributes:
        anchor: The server's w at the start of the round.
        total: The sum of e - c over the round's steps so far.
        own: Each agent's control variate c.
        mean: The mean of c over the agents.
    """

    anchor: Vectors
    total: Vectors
    own: Vectors
    mean: Vectors


class Server(Exchange):
    """In each round, sampled agents take s local steps from the server's w, along e - c + mean c.

    Each uploads u, its mean of e - c over those steps. With S the sampled agents,

        w+ = w - factor s a (mean_S u + mean c);   c+ = c + u

    The control variate c corrects for heterogeneous data, as in SCAFFOLD. The network provides only
    the agent count, and only uploads are counted.

    Args:
        share: The fraction of the agents sampled in a round. The others compute nothing.
        steps: s, the local steps per round.
        compressor: Replaces u by its unbiased compression. The update of c is then scaled by the
            fraction that the compressor retains.
        corrected: If false, c stays 0.
        factor: The server's step size, as a multiple of the agents' step size.
    """

    # A compressor receives each agent's whole row.
    supports_blocks: ClassVar[bool] = False
    share: Float[Array, ""]
    steps: int = eqx.field(static=True)
    compressor: Compressor | None
    corrected: bool = eqx.field(static=True)
    factor: Float[Array, ""]

    def __init__(
        self,
        share: ArrayLike = 1.0,
        steps: int = 1,
        *,
        compressor: Compressor | None = None,
        corrected: bool = True,
        factor: ArrayLike = 1.0,
    ):
        self.share = validate_scalar(share, "share", positive=True, max_value=1)
        self.steps, self.corrected = validate_integer(steps, "steps"), corrected
        self.compressor, self.factor = compressor, validate_scalar(factor, "factor", positive=True)
        if compressor is not None:
            check_unbiased(validate_type(compressor, Compressor, "compressor"), "Server")

    def check(self, network: Network) -> None:
        check_fixed_network(network, "The exchange Server")

    def init(self, w: Vectors) -> ServerState:
        return ServerState(w, tree.zeros_like(w), tree.zeros_like(w), tree.zeros_like(w))

    def working(self, network: Gossip, slots: int) -> Bool[Array, " agents"]:
        order = jax.random.permutation(network.at(network.t // self.steps).key, network.agents)
        is_sampled = order < jnp.maximum(1, jnp.round(self.share * network.agents))
        return jnp.pad(is_sampled, (0, slots - network.agents))

    def __call__(
        self, w: Vectors, e: Vectors, a: Rates, state: ServerState, network: Gossip
    ) -> Any:
        is_sampled = self.working(network, len(jax.tree.leaves(w)[0]))
        local_step, residual = network.t % self.steps, tree.sub(e, state.own)
        state = state._replace(
            anchor=select_agents(local_step == 0, w, state.anchor),
            total=tree.add(state.total, residual),
        )
        w = select_agents(is_sampled, take_step(w, tree.add(residual, state.mean), a), w)
        return jax.lax.cond(
            local_step == self.steps - 1,
            lambda: self._aggregate_uploads(w, a, state, is_sampled, network),
            lambda: (w, state),
        )

    def _aggregate_uploads(
        self, w: Vectors, a: Rates, state: ServerState, is_sampled: Array, network: Gossip
    ) -> tuple[Vectors, ServerState]:
        """Return the variables and the state after the server's step at the end of a round."""
        u = zero_private_parts(scale_vectors(1 / self.steps, state.total))
        message, retained = None, (1.0,) * len(w)
        if self.compressor is not None:
            key = jax.random.fold_in(network.key, 1)
            u, message = compress_vectors(self.compressor, "unbiased", u, key)
            retained = get_retained_fractions(self.compressor, u)
        mean_u = network.server_mean(u, is_sampled, message)
        direction = scale_vectors(self.factor * self.steps, tree.add(mean_u, state.mean))
        server_w = take_step(state.anchor, direction, a)
        state = state._replace(total=tree.zeros_like(w))
        if self.corrected:
            agent_update = scale_vectors(is_sampled, u)
            mean_update = scale_vectors(is_sampled.sum() / network.agents, mean_u)
            state = state._replace(
                own=tree.add(state.own, scale_vectors(retained, agent_update)),
                mean=tree.add(state.mean, scale_vectors(retained, mean_update)),
            )
        pairs = zip(server_w, w, strict=True)
        return tuple(Vector(server.shared, local.private) for server, local in pairs), state


def check_fixed_network(network: Network, method_name: str) -> None:
    """Raise ValueError, naming `method_name`, if `network` varies over time."""
    if network.changes:
        raise ValueError(
            f"{method_name} talks to a server, so it would ignore that network changes over time "
            f"({len(network.changes)} changes are applied to its graph). Pass a fixed network."
        )
