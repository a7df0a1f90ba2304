"""A validated mixing matrix, and its dependence on the step."""

import abc
import math
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray
from scipy import sparse

from ..common.trees import Container, replace_fields
from . import matrices
from .mixing import Dense, Edges, Lists, Mixer, build_mixer
from .tree import Cost, SpanningTree, build_spanning_tree


class EdgeAttributes(NamedTuple):
    """The per-edge arrays from which a time-varying network computes the weights of a step.

    Attributes:
        weight: The weight before any change.
        endpoints: The indices of the two agents, the lower first.
        schedule: The data of the first change: a weight per phase, or the index of a matching.
    """

    weight: Any
    endpoints: Any
    schedule: Any


class Change(eqx.Module):
    """A rule that gives the edge weights of each step."""

    pauses_agents: ClassVar[bool] = False

    @abc.abstractmethod
    def __call__(self, weights: Array, edges: EdgeAttributes, t: Array, key: PRNGKeyArray) -> Array:
        """Return the weights of `edges` at step `t`, given the `weights` after earlier changes."""

    @abc.abstractmethod
    def estimate_outage(self) -> Any:
        """Return about how many steps pass until an inactive edge carries a message again."""

    def get_active_agents(self, agents: Array, t: Array, key: PRNGKeyArray) -> Array:
        """Return whether each index in `agents` is active at step `t`, if `pauses_agents`."""
        raise NotImplementedError


class Network(Container):
    """A communication graph with a symmetric, doubly stochastic mixing matrix.

    Args:
        W: A K by K matrix, dense or SciPy sparse. `W[i, j]` is the weight that agent i gives
            to agent j's value in a gossip round.

    Raises:
        ValueError: If W is not doubly stochastic, not symmetric, disconnected or periodic.

    Examples:
        >>> round(Network([[0.75, 0.25], [0.25, 0.75]]).spectral_gap, 6)
        0.5
    """

    mixer: Dense | Lists
    tree: SpanningTree
    changes: tuple[Change, ...]
    agents: int = eqx.field(static=True)
    is_directed: bool = eqx.field(static=True)
    # The in-degrees and out-degrees, with self-loops. None if the columns of W sum to 1.
    degrees: tuple[np.ndarray, np.ndarray] | None
    # The number of rounds per exchange and, for Chebyshev acceleration, the norm of W - 11'/K.
    rounds: int = eqx.field(static=True)
    radius: Float[np.ndarray, ""] | None

    def __init__(self, W: Any):
        weights = matrices.extract_edge_weights(W).tocoo()
        matrices.check_ergodic(weights)
        self.agents, self.changes = weights.shape[0], ()
        self.is_directed, self.degrees, self.rounds, self.radius = False, None, 1, None
        edges = Edges(weights.row, weights.col, weights.data)
        self.mixer = build_mixer(edges, self.agents)
        self.tree = build_spanning_tree(edges, self.agents)

    @classmethod
    def from_directed_edges(cls, edges: Edges, agent_count: int, degrees: Any = None) -> "Network":
        """Return the network of `edges`, which the caller has checked to be strongly connected."""
        pairs = {*zip(edges.targets.tolist(), edges.sources.tolist(), strict=True)}
        is_directed = degrees is not None or any((b, a) not in pairs for a, b in pairs)
        return replace_fields(
            cls([[1.0]]), agents=agent_count, degrees=degrees, is_directed=is_directed
        )._replace_edges(edges)

    @property
    def is_plain(self) -> bool:
        """Whether the network is fixed and undirected, with one round per exchange."""
        return not (self.changes or self.is_directed or self.rounds > 1)

    @property
    def preserves_mean(self) -> bool:
        """Whether gossip preserves the mean over agents."""
        return self.degrees is None

    @property
    def has_dropouts(self) -> bool:
        """Whether agents can be inactive at some steps."""
        return any(change.pauses_agents for change in self.changes)

    @property
    def expected_outage(self) -> Any:
        """About how many steps an edge stays inactive, or None if the network is fixed."""
        return math.prod(c.estimate_outage() for c in self.changes) if self.changes else None

    @property
    def sparse(self) -> sparse.csr_array:
        """W as a SciPy sparse array in float64. For a time-varying network, W before any change."""
        targets, sources, weights = self.mixer.get_edges()
        entries = weights.weight if self.changes else weights, (targets, sources)
        return matrices.fill_diagonal(sparse.csr_array(entries, shape=(self.agents,) * 2))

    @property
    def W(self) -> Float[np.ndarray, "agents agents"]:
        """W as a dense array in float64. For a time-varying network, W before any change."""
        return self.sparse.toarray()

    @property
    def spectral_gap(self) -> float:
        """One minus the norm of W - 11'/K: the minimum fraction of consensus error a round removes.

        It is computed on each access. For a directed graph, the second largest modulus of the
        eigenvalues of W replaces the norm.
        """
        if self.rounds > 1:
            return float(np.tanh(self.rounds * np.arccosh(1 / max(self.radius, 1e-9)) / 2) ** 2)  # type: ignore[type-var,operator]
        if self.is_directed:
            return matrices.compute_directed_gap(self.sparse)
        return matrices.compute_spectral_gap(self.sparse)

    def check_plain(self, builder: str) -> None:
        """Reject this network as the argument of the function `builder`, unless `is_plain`."""
        if not self.is_plain:
            raise ValueError(
                f"{builder} takes a fixed network whose links go both ways, with one round per "
                f"exchange, but network has {len(self.changes)} time-varying rules, "
                f"is_directed={self.is_directed} and rounds={self.rounds}. Pass a network such as "
                "networks.ring(K); apply failing, offline or dropping_out last."
            )

    def add_change(self, change: Change, schedule: np.ndarray | None = None) -> "Network":
        """Return a copy that applies `change` last. `schedule` follows the mixer's edge order."""
        if self.rounds > 1 or (self.is_directed and schedule is None):
            raise ValueError(
                f"Links cannot fail in a network with is_directed={self.is_directed} and "
                f"rounds={self.rounds}: a directed sender cannot detect a failure, and Chebyshev "
                "rounds need a fixed W. Pass an undirected network without chebyshev."
            )
        network = self
        if not self.changes:
            targets, sources, weights = self.mixer.get_edges()
            endpoints = tuple(np.sort([targets, sources], axis=0).astype(np.int32))
            attributes = EdgeAttributes(weights, endpoints, schedule)
            network = self._replace_edges(Edges(targets, sources, attributes))
        return replace_fields(network, changes=(*self.changes, change))

    def get_mixer(self, t: Array, key: PRNGKeyArray) -> Mixer:
        """Return the mixer with the weights of step `t`, for the run with `key`."""
        if not self.changes:
            return self.mixer
        return self.mixer.map_weights(lambda edges: self._compute_weights(edges, t, key))

    def compute_all_reduce_cost(self, t: Array, key: PRNGKeyArray) -> Cost:
        """Return the cost of an all-reduce from step `t`, with edges that change each round."""
        if not self.changes or self.agents == 1:
            return self.tree.cost
        return self.tree.simulate_all_reduce(
            lambda round_index: self._compute_weights(self.tree.weights, t + round_index, key) > 0
        )

    def get_active_agents(self, t: Array, key: PRNGKeyArray) -> Bool[Array, " agents"] | None:
        """Return the mask of the agents that are active at step `t`, or None if all always are."""
        agents = jnp.arange(self.agents, dtype=jnp.int32)
        masks = [
            change.get_active_agents(agents, t, _derive_change_key(key, index))
            for index, change in enumerate(self.changes)
            if change.pauses_agents
        ]
        return jnp.stack(masks).all(axis=0) if masks else None

    def _compute_weights(self, edges: EdgeAttributes, t: Array, key: PRNGKeyArray) -> Array:
        weights = edges.weight
        for index, change in enumerate(self.changes):
            weights = change(weights, edges, t, _derive_change_key(key, index))
        return weights

    def _replace_edges(self, edges: Edges) -> "Network":
        return replace_fields(
            self,
            mixer=build_mixer(edges, self.agents),
            tree=build_spanning_tree(edges, self.agents),
        )


def _derive_change_key(key: PRNGKeyArray, change_index: int) -> PRNGKeyArray:
    # 2**32 - 1 exceeds every step, so this key differs from those of all batches.
    return jax.random.fold_in(jax.random.fold_in(key, np.uint32(2**32 - 1)), change_index)
