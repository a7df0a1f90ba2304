"""Builders of time-varying networks.

A change computes each edge's weight from the attributes of that edge alone, and treats both
directions alike. Weight that an edge loses moves to the diagonal. The W of every step is therefore
doubly stochastic for any layout of the edges, and devices need no communication to compute it.
All gossip rounds within one step use the same W.

Checkpoints store the names of the `Change` subclasses, so those must not be renamed.
"""

import collections
import itertools
from collections.abc import Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray
from scipy import sparse

from ..common.checks import is_traced, validate_integer, validate_scalar
from .graphs import compute_graph_matrix
from .matrices import extract_edge_weights, fill_diagonal
from .mixing import Edges
from .network import Change, EdgeAttributes, Network


def periodic(graphs: Sequence[Any]) -> Network:
    """Return a network that cycles through `graphs`, one per step.

    Args:
        graphs: Networks, mixing matrices, or NetworkX graphs on the same nodes. Each may be
            disconnected, but their union must be connected.
    """
    if not isinstance(graphs, list | tuple) or not graphs:
        actual = "empty" if isinstance(graphs, list | tuple) else f"a {type(graphs).__name__}"
        raise ValueError(f"graphs must be a list of one graph or more, but is {actual}.")
    nodes = next((list(graph) for graph in graphs if hasattr(graph, "edges")), [])

    def get_matrix(graph: Any) -> Any:
        if isinstance(graph, Network):
            graph.check_plain("periodic")
            return graph.sparse
        if not hasattr(graph, "edges"):
            return graph
        if difference := set(graph) ^ set(nodes):
            raise ValueError(
                f"All graphs must have the same nodes, but node {difference.pop()!r} is missing "
                "from some. Add it to each graph, even where it has no edge."
            )
        return compute_graph_matrix(graph, nodes)

    phases = [extract_edge_weights(get_matrix(graph)) for graph in graphs]
    if len(sizes := {phase.shape[0] for phase in phases}) > 1:
        raise ValueError(f"All graphs must have the same number of agents, not {sorted(sizes)}.")
    mean_network = Network(fill_diagonal(sum(phases[1:], phases[0]) / len(phases)))
    targets, sources, _ = mean_network.mixer.get_edges()
    weights = np.stack([phase[targets, sources] if len(targets) else [] for phase in phases], -1)
    return mean_network.add_change(_Phases(len(phases)), weights)


def one_peer_exponential(agents: int) -> Network:
    """Return a network where, at step t, agent k averages with agent k + 2^(t mod ceil(log2 K)).

    Each agent receives one message per step. If K = `agents` is a power of 2, one period gives the
    exact mean.
    """
    agents = validate_integer(agents, "agents")
    if not (period := (agents - 1).bit_length()):
        return Network([[1.0]])
    offsets = 2 ** np.arange(period)
    targets = np.tile(np.arange(agents), period)
    sources = (targets + np.repeat(offsets, agents)) % agents
    edges = Edges(targets, sources, np.full(len(targets), 0.5 / period))
    mean_network = Network.from_directed_edges(edges, agents)
    targets, sources, _ = mean_network.mixer.get_edges()
    is_active = ((sources - targets) % agents)[:, None] == offsets[None]
    return mean_network.add_change(_Phases(period), 0.5 * is_active)


def base_two(agents: int) -> Network:
    """Return the simple Base-2 graph (Takezawa et al., 2023), with one peer per agent and step.

    The agents form blocks whose sizes are the powers of 2 in K = `agents`, and each block averages
    internally. Each block in turn then exchanges with the later ones and averages again. For any
    K, a period of at most 2 log2 K + 1 steps gives the exact mean.
    """
    agents = validate_integer(agents, "agents")
    sizes = [2**bit for bit in reversed(range(agents.bit_length())) if agents >> bit & 1]
    # The off-diagonal weights of each step.
    phases: dict[int, Any] = collections.defaultdict(lambda: sparse.csr_array((agents, agents)))

    def add_edges(step: int, targets: np.ndarray, sources: np.ndarray, weight: float) -> None:
        entries = np.full(len(targets), weight), (targets, sources)
        phases[step] += sparse.csr_array(entries, (agents, agents))

    def average_block(block: np.ndarray, first_step: int) -> None:
        for bit in range(len(block).bit_length() - 1):
            add_edges(first_step + bit, block, block[np.arange(len(block)) ^ 2**bit], 0.5)

    for index, block in enumerate(np.split(np.arange(agents), np.cumsum(sizes)[:-1])):
        average_block(block, 0)
        if len(later := np.arange(block[-1] + 1, agents)):
            step, peers = sizes[0].bit_length() - 1 + index, block[: len(later)]
            weight = len(block) / (len(block) + len(later))
            add_edges(step, np.append(later, peers), np.append(peers, later), weight)
            average_block(block, step + 1)
    return periodic([fill_diagonal(phases[step]) for step in range(max(phases, default=0) + 1)])


def pairwise(network: Network) -> Network:
    """Return random pairwise gossip on `network`: at each step, disjoint pairs of agents average.

    The edges are partitioned into matchings once, and each step draws one matching uniformly.
    """
    network.check_plain("pairwise")
    targets, sources, _ = network.mixer.get_edges()
    pairs = list(zip(*np.sort([targets, sources], axis=0).tolist(), strict=True))
    colors = _color_edges(sorted(set(pairs)), network.agents)
    matchings = np.array([colors[pair] for pair in pairs], np.int32)
    return network.add_change(_Matchings(np.asarray(matchings.max(initial=0) + 1)), matchings)


def failing(network: Network, probability: ArrayLike) -> Network:
    """Return `network` where each edge fails in both directions with `probability` at each step."""
    return network.add_change(_Failures(_validate_probability(probability)))


def offline(network: Network, probability: ArrayLike, duration: int = 100) -> Network:
    """Return `network` where each agent is offline with `probability` per `duration` steps.

    An offline agent has no edges for a whole interval, and continues to compute. The intervals of
    different agents are staggered.
    """
    return network.add_change(
        _Absences(_validate_probability(probability), _validate_duration(duration))
    )


def dropping_out(network: Network, probability: ArrayLike, duration: int = 100) -> Network:
    """Return `network` where each agent is inactive with `probability` per `duration` steps.

    Unlike with `offline`, an inactive agent computes and sends nothing, and resumes with its state
    unchanged. The default solver's all-reduces wait for it.
    """
    return network.add_change(
        _Pauses(_validate_probability(probability), _validate_duration(duration))
    )


class _Phases(Change):
    """Weights that repeat with `period`."""

    period: int = eqx.field(static=True)

    def estimate_outage(self) -> Any:
        return self.period

    def __call__(self, weights: Array, edges: EdgeAttributes, t: Array, key: PRNGKeyArray) -> Array:
        return jnp.take(edges.schedule, t % self.period, axis=-1)


class _Matchings(Change):
    """One random matching per step."""

    matching_count: Int[np.ndarray, ""]

    def estimate_outage(self) -> Any:
        return self.matching_count

    def __call__(self, weights: Array, edges: EdgeAttributes, t: Array, key: PRNGKeyArray) -> Array:
        matching = jax.random.randint(jax.random.fold_in(key, t), (), 0, self.matching_count)
        return jnp.where((weights > 0) & (edges.schedule == matching), 0.5, 0.0)


class _Failures(Change):
    """Edges that fail independently at each step."""

    probability: Float[Array, ""]

    def estimate_outage(self) -> Any:
        return 1 / (1 - self.probability)

    def __call__(self, weights: Array, edges: EdgeAttributes, t: Array, key: PRNGKeyArray) -> Array:
        draws = _draw_uniform(jax.random.fold_in(key, t), *edges.endpoints)
        return jnp.where(draws < self.probability, 0, weights)


class _Absences(Change):
    """Agents that lose all their edges for intervals of `duration` steps."""

    probability: Float[Array, ""]
    duration: Int[np.ndarray, ""]

    def estimate_outage(self) -> Any:
        return self.duration / (1 - self.probability) ** 2

    def __call__(self, weights: Array, edges: EdgeAttributes, t: Array, key: PRNGKeyArray) -> Array:
        is_active = self.get_active_agents(jnp.stack(edges.endpoints), t, key)
        return jnp.where(is_active.all(axis=0), weights, 0)

    def get_active_agents(self, agents: Array, t: Array, key: PRNGKeyArray) -> Array:
        # A prime multiplier staggers the intervals of the agents.
        interval_indices = (t + agents * 7919 % self.duration) // self.duration
        return _draw_uniform(key, agents, interval_indices) >= self.probability


class _Pauses(_Absences):
    """Agents that stop computing while they have no edges."""

    pauses_agents: ClassVar[bool] = True


def _draw_uniform(key: PRNGKeyArray, first: Array, second: Array) -> Array:
    """Return a uniform number in [0, 1) for each pair of integers in `first` and `second`."""

    def draw_bits(a: Array, b: Array) -> Array:
        return jax.random.key_data(jax.random.fold_in(jax.random.fold_in(key, a), b))[0]

    return (jnp.vectorize(draw_bits)(first, second) >> 8) / 2.0**24


def _color_edges(pairs: list[Any], agent_count: int) -> dict[Any, int]:
    """Give each of `pairs`, in order, the lowest color that neither of its agents has used."""
    used: list[set[int]] = [set() for _ in range(agent_count)]
    # Without the lowest free color of each agent, a hub would take quadratic time.
    min_free, colors = [0] * agent_count, {}
    for a, b in pairs:
        candidates = itertools.count(max(min_free[a], min_free[b]))
        colors[a, b] = next(c for c in candidates if c not in used[a] and c not in used[b])
        for agent in (a, b):
            used[agent].add(colors[a, b])
            while min_free[agent] in used[agent]:
                min_free[agent] += 1
    return colors


def _validate_probability(probability: ArrayLike) -> Array:
    scalar = validate_scalar(probability, "probability", max_value=1)
    if not is_traced(scalar) and scalar == 1:
        raise ValueError("With probability=1 the network is disconnected. Pass a value below 1.")
    return scalar


def _validate_duration(duration: int) -> np.ndarray:
    return np.asarray(validate_integer(duration, "duration"), np.int32)
