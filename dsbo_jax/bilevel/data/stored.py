"""Row lookup for each storage format of shards: padded, segmented, sparse or on the host."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int, PyTree

from ...common.checks import is_under_transformation
from ...common.devices import Layout
from ...common.trees import replace_fields
from ...common.vectors import take_rows
from . import sparse
from .host import HostIndices, HostReader, call_host, get_batch_shapes
from .source import Source
from .stacks import Segments


class DeferredRows(eqx.Module):
    """A placeholder for the rows at `indices`, among those of all agents."""

    indices: Int[Array, "..."]


class StoredRows(Source):
    """The storage of `Shards`. `Stack` describes the fields."""

    _rows: PyTree[Array, "lists length ..."]
    sizes: Int[np.ndarray, " agents"]
    _agent_weights: Float[np.ndarray, " agents"]
    _checksums: Int[np.ndarray, " agents"] | None
    _segments: Segments | None
    _tables: tuple[sparse.Table, ...]
    _read: Partial | None
    agents: int = eqx.field(static=True)
    max_shard_size: int = eqx.field(static=True)
    _mesh: Mesh | None = eqx.field(static=True)

    @property
    def rows(self) -> PyTree[Array, "agents length ..."]:
        """The dense rows as arrays (agents, largest shard size, ...), padded with repeated rows."""
        return self._read_host_rows(self._merge_segments()._rows)

    @property
    def row(self) -> PyTree:
        """The shapes and dtypes of one row."""
        rows = eqx.filter_eval_shape(
            lambda: self.gather_rows(jnp.zeros((self.padded_agent_count, 1), jnp.int32))
        )
        row = jax.tree.map(lambda v: jax.ShapeDtypeStruct(v.shape[2:], v.dtype), rows)
        return jax.tree.map(
            lambda node: jax.ShapeDtypeStruct(node.shape, node.dtype),
            self.decode_sample(row),
            is_leaf=sparse.is_sparse,
        )

    @property
    def length(self) -> int:
        return jax.tree.leaves(self._rows)[0].shape[1]

    @property
    def is_on_host(self) -> bool:
        return self._read is not None

    @property
    def padded_agent_count(self) -> int:
        return self._list_count if self._segments is None else self.agents

    def get_entries(self, select_leaf: Callable[[PyTree], Any]) -> Array | np.ndarray:
        """Return all entries of the dense array that `select_leaf` takes from a row, unordered."""
        if isinstance(self._rows, HostIndices):
            return self._reader.read_leaf(select_leaf)
        return select_leaf(self.rows if self.is_on_host else self._rows)

    def count_sample_lists(self, agents: int) -> int:
        return agents if self._segments is None else self._list_count

    def get_per_agent_arrays(self) -> PyTree:
        return self._rows, self.sizes, self._agent_weights, self._checksums

    def split_by_agent(self, array: np.ndarray) -> Iterable[np.ndarray]:
        if self._segments is None or len(array) == self.padded_agent_count:
            return array
        rows, offsets = _flatten_lists(array), np.asarray(self._segments.offsets)
        spans = zip(offsets, np.asarray(self.sizes), strict=True)
        return (rows[offset + np.arange(self.max_shard_size) % size] for offset, size in spans)

    def get_mesh(self) -> Mesh | None:
        return self._mesh

    def shard_by_agent(self, layout: Layout) -> Self:
        # On the CPU, `replicate` would copy these arrays.
        put: Any = layout.replicate if layout.mesh or is_under_transformation() else jax.device_put
        self = replace_fields(super().shard_by_agent(layout), _tables=put(self._tables))
        if self._segments is not None and layout.mesh is None:
            return replace_fields(self, _rows=put(self._rows))
        padded = self._merge_segments()
        rows, sizes, weights, checksums = layout.shard_by_agent(padded.get_per_agent_arrays())
        return replace_fields(
            padded,
            _rows=rows,
            sizes=sizes,
            _agent_weights=weights,
            _checksums=checksums,
            _mesh=layout.mesh,
        )

    def decode_sample(self, sample: PyTree) -> PyTree:
        sample = jax.tree.map(
            lambda v: self._gather_flat(v.indices) if isinstance(v, DeferredRows) else v,
            sample,
            is_leaf=lambda node: isinstance(node, DeferredRows),
        )
        return sparse.map_spans(lambda v: sparse.SparseRows(v, self._tables[v.table]), sample)

    def gather_rows(
        self, indices: Array, get_next_indices: Callable[[], Array] | None = None
    ) -> PyTree:
        """Return the rows at each agent's `indices`, and prefetch those of `get_next_indices()`."""
        gather_next = get_next_indices and (lambda: self._gather_stored(get_next_indices()))
        return self._read_host_rows(self._gather_stored(indices), gather_next)

    def gather_first_rows(self, agent_indices: np.ndarray, count: int) -> PyTree:
        """Return the first `count` rows of the agents `agent_indices`."""
        offsets = self._offsets[agent_indices, None]
        return self._gather_flat(offsets + np.arange(count, dtype=np.int32)[None])

    @property
    def _list_count(self) -> int:
        """The number of stored lists of rows: one for each agent, or for each segment."""
        return len(jax.tree.leaves(self._rows)[0])

    @property
    def _offsets(self) -> Any:
        """The index of each agent's first row in the concatenation of the lists."""
        if self._segments is None:
            return self.length * np.arange(self.padded_agent_count, dtype=np.int32)
        return self._segments.offsets

    @property
    def _reader(self) -> HostReader:
        return self._read.func.__self__  # type: ignore[union-attr]

    def _get_padded_indices(self) -> Int[Array, "agents length"]:
        """Return the index of every row in its shard, repeated cyclically in smaller shards."""
        return np.arange(self.max_shard_size, dtype=np.int32)[None] % self.sizes[:, None]

    def _merge_segments(self) -> Self:
        """Return the shards with one padded list for each agent."""
        if self._segments is None:
            return self
        indices = self._offsets[:, None] + self._get_padded_indices()
        rows = jax.tree.map(lambda leaf: _flatten_lists(leaf)[indices], self._rows)
        return replace_fields(self, _rows=rows, _segments=None)

    def _gather_stored(self, indices: Int[Array, "agents ..."]) -> PyTree:
        if self._mesh is not None:
            return jax.tree.map(lambda leaf: jax.vmap(take_rows)(leaf, indices), self._rows)
        # One gather from all agents' rows is faster, but the compiler cannot shard it.
        return self._gather_flat(jnp.expand_dims(self._offsets, range(1, indices.ndim)) + indices)

    def _gather_flat(self, indices: Array) -> PyTree:
        return jax.tree.map(
            lambda leaf: take_rows(jnp.asarray(_flatten_lists(leaf)), indices), self._rows
        )

    def _read_host_rows(
        self, stored: PyTree, gather_next: Callable[[], PyTree] | None = None
    ) -> PyTree:
        """Replace the `HostIndices` in `stored` by rows, and prefetch those of `gather_next()`."""
        if self._read is None:
            return stored

        def read_node(node: Any, next_node: Any) -> Any:
            if not isinstance(node, HostIndices):
                return node
            next_indices = next_node.indices if gather_next else np.zeros(0, np.int32)
            shapes = get_batch_shapes(self._reader.first_row, *node.indices.shape)
            # The checksums make the jaxpr depend on the data.
            return call_host(self._read, shapes, node.indices, next_indices, self._checksums)

        next_stored = gather_next() if gather_next else stored
        return jax.tree.map(
            read_node, stored, next_stored, is_leaf=lambda node: isinstance(node, HostIndices)
        )


def _flatten_lists(rows: Any) -> Any:
    return rows.reshape(len(rows) * rows.shape[1], *rows.shape[2:])
