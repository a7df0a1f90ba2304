"""The communication cost of an all-reduce along spanning trees of the network.

Partial sums are reduced to the root, which broadcasts the total, so all agents get the same bits.
The compiled code computes that total as one sum. This module only counts rounds and messages.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, PyTree
from scipy import sparse
from scipy.sparse import csgraph

from ..common.vectors import take_rows
from .mixing import Edges


class Cost(NamedTuple):
    """The numbers of rounds and messages. An agent sends at most one message per round."""

    rounds: Int[Any, ""]
    messages: Int[Any, ""]


class SpanningTree(NamedTuple):
    """Breadth-first trees to and from a central agent, which coincide on an undirected graph.

    Attributes:
        parents: Each agent's parent in the reduction and in the broadcast. The root is its own.
        weights: The weights, or `EdgeAttributes`, of the edges to those two parents.
        cost: The cost of an all-reduce if no edge fails.
    """

    parents: Int[np.ndarray, "2 agents"]
    weights: PyTree
    cost: Cost

    def simulate_all_reduce(
        self, get_active_edges: Callable[[Array], Bool[Array, "2 agents"]]
    ) -> Cost:
        """Return the cost if messages wait for their edge to be in `get_active_edges(round)`."""
        reduce_parents, broadcast_parents = jnp.asarray(self.parents)
        is_root = reduce_parents == jnp.arange(len(reduce_parents))

        def has_child(parents: Array, mask: Array) -> Array:
            return jnp.zeros_like(is_root).at[parents].max(mask & ~is_root)

        def run_round(carry: tuple[Cost, Array, Array]) -> tuple[Cost, Array, Array]:
            (rounds, messages), has_sent, has_total = carry
            is_ready, is_active = ~has_child(reduce_parents, ~has_sent), get_active_edges(rounds)
            has_total |= is_root & is_ready
            is_sending = is_ready & ~has_sent & ~is_root
            is_receiving = take_rows(has_total, broadcast_parents) & ~has_total
            is_broadcasting = has_child(broadcast_parents, is_receiving)
            return (
                Cost(rounds + 1, messages + jnp.sum(is_sending | is_broadcasting, dtype=jnp.int32)),
                has_sent | is_sending & is_active[0],
                has_total | is_receiving & is_active[1],
            )

        carry = Cost(jnp.int32(0), jnp.int32(0)), jnp.zeros_like(is_root), jnp.zeros_like(is_root)
        return lax.while_loop(lambda carry: ~jnp.all(carry[2] | is_root), run_round, carry)[0]


def build_spanning_tree(edges: Edges, agent_count: int) -> SpanningTree:
    """Return the reduction and broadcast trees of the strongly connected graph of `edges`."""
    # Entry (i, j) is 1 plus the index of the edge from j to i.
    entries = np.arange(1, len(edges.targets) + 1), (edges.targets, edges.sources)
    graph = sparse.csr_array(entries, shape=(agent_count, agent_count))
    # The middle of the longest path that two searches find is near the center of the graph.
    long_path, _ = _search_breadth_first(graph, _search_breadth_first(graph, 0)[0][0])
    root = long_path[len(long_path) // 2]
    reduce_path, reduce_parents = _search_breadth_first(graph, root)
    broadcast_path, broadcast_parents = _search_breadth_first(graph.T.tocsr(), root)
    messages = agent_count - 1 + len(np.unique(broadcast_parents)) if agent_count > 1 else 0
    cost = Cost(np.int32(len(reduce_path) + len(broadcast_path) - 2), np.int32(messages))
    # The root has no edge to a parent, so it gets the index -1, whose weight is never used.
    agents = np.arange(agent_count)
    edge_indices = np.stack([graph[reduce_parents, agents], graph[agents, broadcast_parents]]) - 1
    weights = edges.where(edge_indices).weights if agent_count > 1 else None
    parents = np.stack([reduce_parents, broadcast_parents]).astype(np.int32)
    return SpanningTree(parents, weights, cost)


def _search_breadth_first(graph: sparse.csr_array, root: int) -> tuple[list[int], np.ndarray]:
    """Return the path from the deepest node of `graph` to `root`, and each node's parent."""
    order, parents = csgraph.breadth_first_order(graph, root)
    path = [order[-1]]
    while path[-1] != root:
        path.append(parents[path[-1]])
    parents[root] = root
    return path, parents
