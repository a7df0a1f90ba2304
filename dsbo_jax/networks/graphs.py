"""Builders of fixed networks.

Undirected graphs get Metropolis weights: 1 / (1 + the larger degree of its endpoints) on each edge.
"""

import math
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from ..common.checks import validate_integer, validate_scalar
from .matrices import fill_diagonal
from .mixing import Edges
from .network import Network

_MAX_DRAW_COUNT = 100


def ring(agents: int) -> Network:
    """Return a cycle of `agents` agents, each linked to its predecessor and its successor.

    Examples:
        >>> ring(4).W[0].round(2).tolist()
        [0.33, 0.33, 0.0, 0.33]
    """
    return _build_circulant(validate_integer(agents, "agents"), [1])


def exponential(agents: int) -> Network:
    """Return a network of `agents` agents that links agent k to k ± 1, 2, 4, ... modulo K."""
    agents = validate_integer(agents, "agents")
    return _build_circulant(agents, [2**power for power in range((agents - 1).bit_length())])


def complete(agents: int) -> Network:
    """Return the complete graph on `agents` agents, where one round gives the exact mean."""
    agents = validate_integer(agents, "agents")
    return Network(np.full((agents, agents), 1 / agents))


def star(agents: int) -> Network:
    """Return a star of `agents` agents, whose hub is agent 0."""
    leaves = np.arange(1, validate_integer(agents, "agents"))
    return Network(_compute_metropolis_matrix(len(leaves) + 1, np.zeros_like(leaves), leaves))


def path(agents: int) -> Network:
    """Return a path of `agents` agents, which links agent k to agent k + 1."""
    successors = np.arange(1, validate_integer(agents, "agents"))
    return Network(_compute_metropolis_matrix(len(successors) + 1, successors - 1, successors))


def torus(agents_or_rows: int, columns: int | None = None, /) -> Network:
    """Return a periodic grid: `torus(3, 4)`, or `torus(12)` for the most square with 12 agents."""
    if columns is None:
        agents = validate_integer(agents_or_rows, "agents")
        rows = max(side for side in range(1, math.isqrt(agents) + 1) if agents % side == 0)
        return torus(rows, agents // rows)
    shape = validate_integer(agents_or_rows, "rows"), validate_integer(columns, "columns")
    grid = np.arange(math.prod(shape)).reshape(shape)
    neighbors = [np.roll(grid, 1, axis) for axis in (0, 1)]
    return Network(_compute_metropolis_matrix(grid.size, [grid, grid], neighbors))


def random(agents: int, probability: float | None = None, *, seed: int = 0) -> Network:
    """Return an Erdos-Renyi graph, redrawn until it is connected.

    Args:
        agents: The number of agents, K.
        probability: The probability of each edge. The default, 2 log(K) / K, is twice the
            threshold above which such a graph is likely to be connected.
        seed: The seed of NumPy's generator. Equal seeds give equal graphs.
    """
    agents = validate_integer(agents, "agents")
    default_probability = 2 * math.log(agents) / agents
    probability = validate_scalar(
        default_probability if probability is None else probability, "probability", max_value=1
    )
    rng, pair_count = np.random.default_rng(seed), agents * (agents - 1) // 2
    # The pair (i, j) with j < i has the index row_offsets[i] + j.
    row_offsets = np.arange(agents) * (np.arange(agents) - 1) // 2
    for _ in range(_MAX_DRAW_COUNT):
        indices = rng.choice(pair_count, rng.binomial(pair_count, probability), replace=False)
        rows = np.searchsorted(row_offsets, indices, side="right") - 1
        w = _compute_metropolis_matrix(agents, rows, indices - row_offsets[rows])
        if csgraph.connected_components(w, directed=False)[0] == 1:
            return Network(w)
    raise ValueError(
        f"{_MAX_DRAW_COUNT} random graphs with agents={agents} and probability={probability:g} "
        f"were all disconnected. Raise probability toward {default_probability:.2g}."
    )


def from_graph(graph: Any) -> Network:
    """Return the network of `graph`, an undirected NetworkX graph.

    Agent k is node k if the nodes are the integers from 0, and otherwise the k-th node. Edges of
    weight 0 are dropped. Other weights are ignored.
    """
    return Network(compute_graph_matrix(graph, graph))


def directed(graph: Any) -> Network:
    """Return the network of `graph`, a strongly connected NetworkX `DiGraph`.

    The edge (a, b) lets a send to b. Nodes and weights are read as by `from_graph`. Each agent
    takes the unweighted mean of itself and its in-neighbors. The default solver and
    `exchanges.PushPull` support such a network.
    """
    if not hasattr(graph, "to_directed"):
        raise ValueError(f"graph must be a NetworkX DiGraph, but has type {type(graph).__name__}.")
    agent_count = validate_integer(len(graph), "The number of nodes in graph")
    pairs = np.unique(_list_agent_pairs(graph.to_directed(), graph), axis=0)
    sources, targets = pairs[pairs[:, 0] != pairs[:, 1]].T
    adjacency = sparse.csr_array((np.ones(len(sources)), (sources, targets)), (agent_count,) * 2)
    component_count, labels = csgraph.connected_components(adjacency, connection="strong")
    if component_count > 1:
        raise ValueError(
            f"graph is not strongly connected: agents 0 and {(labels != labels[0]).argmax()} "
            "cannot both reach each other. Add edges."
        )
    in_degree, out_degree = (
        1.0 + np.bincount(endpoints, minlength=agent_count) for endpoints in (targets, sources)
    )
    degrees = None if np.ptp([in_degree, out_degree]) == 0 else (in_degree, out_degree)
    edges = Edges(targets, sources, 1 / in_degree[targets])
    return Network.from_directed_edges(edges, agent_count, degrees)


def compute_graph_matrix(graph: Any, nodes: Any) -> sparse.csr_array:
    """Return the Metropolis matrix of the NetworkX `graph`, with agents numbered by `nodes`."""
    if graph.is_directed():
        raise ValueError(
            f"graph is a {type(graph).__name__}, which is directed. Use networks.directed(graph), "
            "or pass graph.to_undirected()."
        )
    agent_count = validate_integer(len(nodes), "The number of nodes in graph")
    return _compute_metropolis_matrix(agent_count, *_list_agent_pairs(graph, nodes).T)


def _list_agent_pairs(graph: Any, nodes: Any) -> np.ndarray:
    """Return the edges of `graph` whose weight is not 0, as pairs of indices into `nodes`."""
    nodes = range(len(nodes)) if set(nodes) == set(range(len(nodes))) else list(nodes)
    indices = {node: index for index, node in enumerate(nodes)}
    pairs = [(indices[a], indices[b]) for a, b, weight in graph.edges(data="weight") if weight != 0]
    return np.array(pairs, dtype=int).reshape(-1, 2)


def _compute_metropolis_matrix(agent_count: int, sources: Any, targets: Any) -> sparse.csr_array:
    """Return W for the undirected edges between `sources` and `targets`.

    Self-loops and duplicate edges, which the builders produce for small graphs, are dropped.
    """
    a, b = np.ravel(sources).astype(np.int64), np.ravel(targets).astype(np.int64)
    i, j = np.divmod(np.unique(np.append(a * agent_count + b, b * agent_count + a)), agent_count)
    i, j = i[i != j], j[i != j]
    degrees = np.bincount(i, minlength=agent_count)
    weights = 1 / (1 + np.maximum(degrees[i], degrees[j]))
    return fill_diagonal(sparse.csr_array((weights, (i, j)), shape=(agent_count, agent_count)))


def _build_circulant(agent_count: int, offsets: list[int]) -> Network:
    sources = np.tile(np.arange(agent_count), len(offsets))
    targets = (sources + np.repeat(offsets, agent_count)) % agent_count
    return Network(_compute_metropolis_matrix(agent_count, sources, targets))
