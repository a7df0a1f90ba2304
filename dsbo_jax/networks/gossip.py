"""A solver's access to the network: communication rounds and their costs."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, PRNGKeyArray

from ..common.consensus import Reductions
from ..common.costs import record_cost
from ..common.vectors import compute_agent_mean, is_vector, reshape_by_agent, zero_private_parts
from . import polynomial
from .network import Network
from .tree import Cost


class Message(NamedTuple):
    """The size of what one agent sends in one round, for the cost counters.

    By default a round counts every shared entry of its pytree, at the bit width of its dtype. An
    exchange that sends less, such as a compressed difference from a copy that its neighbors keep,
    passes a `Message` to `Gossip.pull` or `Gossip.server_mean`. It changes only the history's
    `floats_sent`, `bits_sent` and `busiest_link_bits`, never the values that are exchanged.

    Attributes:
        floats: The number of values in the message, summed over all variables of the round. It
            must be a Python integer, not a traced value.
        bits: The size of the message in bits, including any indices and scale factors. It must
            also be a Python integer.

    Examples:
        Ten float32 values, each with a 16-bit index:

        >>> Message(floats=10, bits=10 * (32 + 16))
        Message(floats=10, bits=480)
    """

    floats: int
    bits: int


class Gossip:
    """A solver's only means of communication between agents, at one step.

    Each call is one round of messages, so pass everything that a round sends as one pytree of
    `Vector`s and of arrays with a leading agent axis. Private parts are neither sent nor counted.

    Attributes:
        t: The step.
        agents: The number of agents.
        outage: The approximate number of steps for which a link may stay down, or None if the
            network is fixed.
    """

    def __init__(self, network: Network, t: Int[ArrayLike, ""], key: PRNGKeyArray):
        self._network, self._key, self.agents, self.t = network, key, network.agents, jnp.asarray(t)
        self._mixer, self.outage = network.get_mixer(self.t, key), network.expected_outage

    @property
    def key(self) -> PRNGKeyArray:
        """A key for this step that all agents share, for randomized messages."""
        return jax.random.fold_in(jax.random.fold_in(self._key, np.uint32(2**32 - 4)), self.t)

    @property
    def is_directed(self) -> bool:
        """Whether some link goes only one way."""
        return self._network.is_directed

    @property
    def preserves_mean(self) -> bool:
        """Whether `mix` preserves the mean over the agents. If not, it raises ValueError."""
        return self._network.preserves_mean

    @property
    def active_agents(self) -> Bool[Array, " agents"] | None:
        """The mask of the agents that are active at this step, or None if all always are."""
        return self._network.get_active_agents(self.t, self._key)

    def at(self, t: Int[ArrayLike, ""]) -> "Gossip":
        """Return the network of step `t`, for a method that has fewer rounds than steps."""
        # An agent that drops out must be inactive at the same steps for gossip and for computation.
        return self if self._network.has_dropouts else Gossip(self._network, t, self._key)

    def on(self, network: Network) -> "Gossip":
        """Return the `Gossip` of `network` at this step."""
        return Gossip(network, self.t, self._key)

    def mix[Tree](self, tree: Tree) -> Tree:
        """Return W v for every leaf v of `tree`."""
        self._check_preserves_mean()
        return self._run_round(tree, lambda rows: list(map(jnp.add, rows, self._pull_rows(rows))))

    def pull[Tree](self, tree: Tree, message: Message | None = None) -> Tree:
        """Return W v - v for every leaf v of `tree`, with zeros for private parts.

        Use this to update a dual variable, in which the rounding of `mix(v) - v` would accumulate.
        If neighbors keep copies of `tree`, pass the size of their update as `message`.
        """
        self._check_preserves_mean()
        return self._run_round(tree, self._pull_rows, jnp.zeros_like, message=message)

    def pull_and_push(self, pulled: Any, pushed: Any) -> tuple[Any, Any]:
        """Return R v - v for `pulled` and P v - v for `pushed`, in one round.

        The rows of R sum to 1, and so do the columns of P. On a network that preserves the mean,
        both are W.
        """
        if (degrees := self._network.degrees) is None:
            return self.pull((pulled, pushed))
        padding = len(jax.tree.leaves(pushed)[0]) - self.agents
        in_degree, out_degree = (jnp.pad(v, (0, padding), constant_values=1) for v in degrees)

        def scale_rows(factors: Array, tree: Any) -> Any:
            return jax.tree.map(lambda v: reshape_by_agent(factors, v) * v, tree)

        # Each agent sends an equal fraction to each receiver. A sum is in_degree times a mean.
        fractions = scale_rows(1 / out_degree, pushed)
        pulled, differences = self._run_round((pulled, fractions), self._pull_rows, jnp.zeros_like)
        imbalance = scale_rows(in_degree - out_degree, zero_private_parts(fractions))
        return pulled, jax.tree.map(jnp.add, scale_rows(in_degree, differences), imbalance)

    def neighbour_max[Tree](self, tree: Tree) -> Tree:
        """Return the elementwise maximum of `tree` over each agent and its neighbors."""
        return self._run_round(tree, self._mixer.maximum, cost=Cost(1, self._sender_count))

    def mean[Tree](self, tree: Tree) -> Tree:
        """Return the exact mean of `tree` over all agents, bitwise equal for every agent.

        It is counted as a sum along a spanning tree, which takes twice the tree's depth in rounds.
        """
        cost = self._network.compute_all_reduce_cost(self.t, self._key)
        return self._run_round(tree, self._average_rows, cost=cost)

    def server_mean[Tree](
        self,
        tree: Tree,
        among: Bool[Array, " agents"] | None = None,
        message: Message | None = None,
    ) -> Tree:
        """Return the mean of `tree` as a server computes it, for a federated method.

        Args:
            tree: The values that the agents upload.
            among: A mask of the agents that upload. The default is all.
            message: The size of one upload, if it is not that of `tree`.
        """
        count = self.agents if among is None else among.sum()

        def average_uploads(arrays: list[Array]) -> list[Array]:
            if among is None:
                return self._average_rows(arrays)
            sums = (jnp.where(among[:, None], v, 0).sum(axis=0, keepdims=True) for v in arrays)
            return [jnp.repeat(v / jnp.asarray(count, v.dtype), len(among), axis=0) for v in sums]

        return self._run_round(
            tree, average_uploads, cost=Cost(1, count), message=message, link_load=count
        )

    def reductions(self, dtype: Any) -> Reductions:
        """Return reductions over consensus vectors of `dtype`, each counted like a `mean`."""
        cost, bits = (
            self._network.compute_all_reduce_cost(self.t, self._key),
            8 * jnp.dtype(dtype).itemsize,
        )
        return Reductions(self.agents, lambda n: _record_round(cost, Message(n, bits * n)))

    @property
    def _sender_count(self) -> Any:
        is_active = self.active_agents
        return self.agents if is_active is None else is_active.sum()

    def _check_preserves_mean(self) -> None:
        if not self._network.preserves_mean:
            raise ValueError(
                "network is a directed graph whose columns do not sum to 1, so gossip would weight "
                "the agents unequally and solve a different problem. Use Composed with "
                "exchanges.PushPull(), or the default solver."
            )

    def _pull_rows(self, arrays: list[Array]) -> list[Array]:
        arrays = [v if eqx.is_inexact_array(v) else v * 1.0 for v in arrays]
        return polynomial.pull(self._mixer, arrays, self._network.rounds, self._network.radius)

    def _average_rows(self, arrays: list[Array]) -> list[Array]:
        return [jnp.broadcast_to(compute_agent_mean(v, self.agents), v.shape) for v in arrays]

    def _run_round[Tree](
        self,
        tree: Tree,
        exchange: Callable[[list[Array]], list[Array]],
        map_private: Callable[[Array], Array] = lambda block: block,
        cost: Cost | None = None,
        message: Message | None = None,
        link_load: Any = None,
    ) -> Tree:
        """Apply `exchange` to the shared arrays of `tree`, as matrices, and record the cost."""
        nodes, structure = jax.tree.flatten(tree, is_leaf=is_vector)
        sent = [v for node in nodes for v in (node.get_blocks()[0] if is_vector(node) else [node])]
        rows = [v.reshape(len(v), math.prod(v.shape[1:])) for v in sent]
        if rows:
            floats = sum(v.shape[1] for v in rows)
            bits = sum(8 * v.dtype.itemsize * v.shape[1] for v in rows)
            cost = cost or Cost(self._network.rounds, self._network.rounds * self._sender_count)
            _record_round(cost, message or Message(floats, bits), link_load, on=rows)
        received = iter(exchange(rows) if rows else [])

        def receive_array(array: Array) -> Array:
            return next(received).reshape(array.shape)

        results = [
            node.map_blocks(receive_array, map_private) if is_vector(node) else receive_array(node)
            for node in nodes
        ]
        return jax.tree.unflatten(structure, results)


def _record_round(cost: Cost, message: Message, link_load: Any = None, on: Any = ()) -> None:
    """Record `cost` in units of `message`.

    `link_load` is the number of messages on the busiest link. The default is one per round.
    """
    record_cost(cost.rounds, rounds=1)
    record_cost(cost.messages, floats_sent=message.floats, bits_sent=message.bits, on=on)
    link_load = cost.rounds if link_load is None else link_load
    record_cost(link_load, busiest_link_bits=message.bits, on=on)
