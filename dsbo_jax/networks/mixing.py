"""The two representations of W on a device: a dense matrix, and neighbor lists.

Both compute W v - v from differences between agents. Rounded weights do not sum to 1, so computing
W v directly would let the agents' mean drift, and dual variables would accumulate that drift.
"""

import abc
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from ..common.devices import MIN_SHARDED_WIDTH
from ..common.scatter import scatter_add
from ..common.trees import Container
from ..common.vectors import reshape_by_agent, take_rows

Rows = Float[Array, "agents width"]

# Lists are faster than the dense product if the mean degree is at most this fraction of the agents,
# or at most half the agents, clipped to this range.
_MAX_SPARSE_FRACTION = 0.02
_SPARSE_DEGREE_RANGE = 4, 8
# An edge in the overflow list costs about as much as this many cells of the table.
_OVERFLOW_COST = 3
_MAX_UNROLLED_COLUMNS = 8


class Edges(NamedTuple):
    """Directed edges, as arrays of one shape. An entry with weight 0 is padding.

    In a time-varying network, `weights` is a pytree of edge attributes whose first leaf is the
    weight, until `Mixer.reweighted` converts it to the weights of one step.
    """

    targets: Int[np.ndarray, "*edges"]
    sources: Int[np.ndarray, "*edges"]
    weights: PyTree[Float[np.ndarray, "..."]]

    def where(self, index: Any) -> "Edges":
        """Return the edges that the mask or index array `index` selects, on the host."""
        return jax.tree.map(lambda array: np.asarray(array)[index], self)

    def drop_padding(self) -> "Edges":
        """Return the edges with nonzero weight, as flat arrays on the host."""
        return self.where(np.asarray(jax.tree.leaves(self.weights)[0]) != 0)


class Mixer(Container):
    """The edges of a network, in a representation for the devices."""

    @abc.abstractmethod
    def pull(self, arrays: list[Rows]) -> list[Rows]:
        """Return W v - v for each v in `arrays`."""

    @abc.abstractmethod
    def maximum(self, arrays: list[Rows]) -> list[Rows]:
        """Return the elementwise maximum of each of `arrays` over each agent and its neighbors."""

    @abc.abstractmethod
    def map_weights(self, rule: Callable[[Any], Array]) -> "Mixer":
        """Return a mixer whose weights are `rule`, an elementwise function, of these weights."""


class Dense(Mixer):
    """W as a matrix. Narrow arrays are concatenated, so that they share one matrix product."""

    weights: PyTree[Float[Array, "agents agents ..."]]

    def pull(self, arrays: list[Rows]) -> list[Rows]:
        if len(arrays) > 1 and max(v.shape[1] for v in arrays) >= MIN_SHARDED_WIDTH:
            return [self.pull([v])[0] for v in arrays]
        v = jnp.concatenate(arrays, axis=1)
        weights, centered = jnp.asarray(self.weights, v.dtype), v - v[:1]
        # At the default precision, accelerators round the operands to 10 bits or fewer.
        received = jnp.einsum("ij,jn->in", weights, centered, precision="highest")
        return split_columns(received - weights.sum(axis=1, keepdims=True) * centered, arrays)

    def maximum(self, arrays: list[Rows]) -> list[Rows]:
        is_edge = (self.weights > 0)[:, :, None]
        return [jnp.where(is_edge, v[None], v[:, None]).max(axis=1) for v in arrays]

    def map_weights(self, rule: Callable[[Any], Array]) -> "Dense":
        return Dense(rule(self.weights))

    def get_edges(self) -> Edges:
        """Return the edges, as flat arrays on the host."""
        indices: Any = np.indices(jax.tree.leaves(self.weights)[0].shape)
        return Edges(indices[0], indices[1], self.weights).drop_padding()


class Lists(Mixer):
    """W as a table with one row of neighbors per agent, and a list of the remaining edges.

    The overflow list keeps a few high-degree agents from widening every row. An input may have more
    rows than the table: the extra rows come from other devices, and are only read.
    """

    table: Edges
    overflow: Edges

    def pull(self, arrays: list[Rows]) -> list[Rows]:
        return [self._pull_array(v) for v in arrays]

    def _pull_array(self, v: Rows) -> Rows:
        _, sources, weights = self.table
        local = v[: len(sources)]
        if sources.shape[1] > _MAX_UNROLLED_COLUMNS:
            differences = take_rows(v, sources) - local[:, None]
            total = jnp.sum(reshape_by_agent(weights, differences) * differences, axis=1)
        else:
            # XLA fuses an unrolled sum into one pass, but not a reduction.
            columns = zip(sources.T, weights.T, strict=True)
            terms = (
                reshape_by_agent(weight, v) * (take_rows(v, source) - local)
                for source, weight in columns
            )
            total = functools.reduce(jnp.add, terms)
        targets, sources, weights = self.overflow
        if not targets.size:
            return total
        return scatter_add(
            total,
            targets,
            reshape_by_agent(weights, v) * (take_rows(v, sources) - take_rows(v, targets)),
        )

    def maximum(self, arrays: list[Rows]) -> list[Rows]:
        def gather_sources(v: Rows, edges: Edges) -> Array:
            return jnp.where(edges.weights[..., None] > 0, take_rows(v, edges.sources), -jnp.inf)

        def compute_maximum(v: Rows) -> Rows:
            local = v[: len(self.table.sources)]
            result = jnp.maximum(local, gather_sources(v, self.table).max(axis=1))
            # The compiler of JAX 0.11.2 crashes on an empty scatter on a mesh.
            if not self.overflow.targets.size:
                return result
            return result.at[self.overflow.targets].max(gather_sources(v, self.overflow))

        return [compute_maximum(v) for v in arrays]

    def map_weights(self, rule: Callable[[Any], Array]) -> "Lists":
        parts = self.table, self.overflow
        return Lists(*(edges._replace(weights=rule(edges.weights)) for edges in parts))

    def get_edges(self) -> Edges:
        """Return the edges, as flat arrays on the host."""
        parts = self.table.drop_padding(), self.overflow.drop_padding()
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


def split_columns(packed: Rows, like: list[Rows]) -> list[Rows]:
    """Split `packed` into arrays with the widths of those in `like`."""
    return list(jax.lax.split(packed, [v.shape[1] for v in like], axis=1))


def build_mixer(edges: Edges, agent_count: int) -> Dense | Lists:
    """Build the mixer that is faster for `edges`."""
    small_degree = np.clip(agent_count / 2, *_SPARSE_DEGREE_RANGE)
    if len(edges.targets) / agent_count > max(small_degree, _MAX_SPARSE_FRACTION * agent_count):
        return build_dense_mixer(edges, agent_count)
    return build_list_mixer(edges, agent_count, choose_table_width(edges.targets, agent_count))


def build_dense_mixer(edges: Edges, agent_count: int) -> Dense:
    """Build the `Dense` mixer of `edges`."""
    shape = agent_count, agent_count
    return Dense(_scatter_cells(edges.weights, shape, edges.targets, edges.sources))


def choose_table_width(targets: np.ndarray, agent_count: int) -> int:
    """Return the number of table columns that are full enough to cost less than overflow edges."""
    degrees = np.sort(np.bincount(targets, minlength=agent_count))
    return max(1, int(degrees[-1 - (agent_count - 1) // _OVERFLOW_COST]))


def build_list_mixer(edges: Edges, agent_count: int, width: int) -> Lists:
    """Build the `Lists` mixer of `edges`, with a table of `width` columns."""
    edges = Edges(edges.targets.astype(np.int32), edges.sources.astype(np.int32), edges.weights)
    edges = edges.where(np.lexsort((edges.sources, edges.targets)))
    column = np.arange(len(edges.targets)) - np.searchsorted(edges.targets, edges.targets)
    in_table = edges.where(column < width)
    cells = in_table.targets, column[column < width]

    # An empty cell refers to the agent itself, so that no other agent affects its rounding.
    targets = np.repeat(np.arange(agent_count, dtype=np.int32)[:, None], width, axis=1)
    sources = targets.copy()
    sources[cells] = in_table.sources
    table = Edges(targets, sources, _scatter_cells(in_table.weights, targets.shape, *cells))
    return Lists(table, edges.where(column >= width))


def _scatter_cells(
    tree: PyTree, shape: tuple[int, ...], rows: np.ndarray, columns: np.ndarray
) -> PyTree:
    """Write each leaf of `tree` to the cells (`rows`, `columns`) of a zero array of `shape`."""

    def scatter_leaf(values: np.ndarray) -> np.ndarray:
        grid = np.zeros(shape + values.shape[1:], values.dtype)
        grid[rows, columns] = values
        return grid

    return jax.tree.map(scatter_leaf, tree)
