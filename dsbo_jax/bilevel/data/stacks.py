"""Conversion of shards of unequal sizes to one array for each leaf.

Smaller shards are padded with repeats of their own rows. Zeros are unsafe: a loss may be NaN on
them, and a weight of 0 does not remove a NaN from a gradient. If padding would more than double the
data, shards are split into segments of equal length, and only an agent's last segment is padded.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.sharding import Mesh
from jax.tree_util import Partial
from jaxtyping import Array, Int, PyTree

from ...common.checks import is_traced
from ...common.devices import Layout, copy_aligned
from . import sparse
from .host import HostIndices, HostReader
from .splits import Parts
from .validation import validate_arrays


class Segments(NamedTuple):
    """The layout of shards that are split into segments.

    Attributes:
        agents: The agent of each segment.
        lengths: The number of rows in each segment, without padding.
        offsets: The index of each agent's first row in the concatenation of the segments.
    """

    agents: Int[Any, " segments"]
    lengths: Int[Any, " segments"]
    offsets: Int[Any, " agents"]


class Stack(NamedTuple):
    """The rows of all agents.

    Attributes:
        rows: Arrays with one list of rows for each agent, or for each segment.
        sizes: The number of rows of each agent, without padding.
        segments: The layout of the segments, if the shards are split.
        tables: The entries of any sparse arrays.
        read: `HostReader.read_rows`, if the rows stay on the host.
        checksums: For each agent, a checksum of the data in `tables` or on the host.
        mesh: The mesh that holds the rows, if any.
    """

    rows: PyTree[Array, "lists length ..."]
    sizes: Int[np.ndarray, " agents"]
    segments: Segments | None = None
    tables: tuple[sparse.Table, ...] = ()
    read: Partial | None = None
    checksums: Int[np.ndarray, " agents"] | None = None
    mesh: Mesh | None = None


def stack_shards(shards: Sequence[PyTree], on_host: bool) -> Stack:
    """Stack `shards`, a list with a pytree of rows for each agent."""
    if not isinstance(shards, list | tuple) or not shards:
        raise ValueError(
            "rows must be a nonempty list with one pytree of rows for each agent, but is "
            f"{shards!r:.40}. For arrays with an agent axis use Shards.stacked, and for one data "
            "set Shards.split."
        )
    if on_host:
        reader = HostReader({f"agent {agent}'s data": tree for agent, tree in enumerate(shards)})
        return _build_stack(reader, reader.sizes)
    trees, sizes = _validate_shards(dict(enumerate(shards)))
    return _build_stack(_concatenate_shards(trees), sizes)


def stack_arrays(rows: PyTree) -> Stack:
    """Stack `rows`, whose arrays have agents on the first axis and rows on the second."""
    rows, agent_count = validate_arrays(rows, "rows", unit="agent", allow_sparse=True)
    shapes = [leaf.shape for leaf in jax.tree.leaves(rows)]
    if min(map(len, shapes)) < 2 or len({shape[1] for shape in shapes}) > 1:
        raise ValueError(f"The shapes in rows must all begin (agents, rows), but are {shapes}.")
    if 0 in shapes[0][:2]:
        raise ValueError(f"rows is empty, with the shape {shapes[0]}. Give every agent a row.")
    sizes = np.full(agent_count, shapes[0][1])
    if not any(map(sparse.is_sparse, jax.tree.leaves(rows))):
        return Stack(jax.tree.map(copy_aligned, rows), sizes)
    return _build_stack(jax.tree.map(lambda v: v.reshape((sizes.sum(), *v.shape[2:])), rows), sizes)


def stack_partition(data: PyTree, partition_rows: Callable[[int], Parts], on_host: bool) -> Stack:
    """Stack the rows of `data`. `partition_rows(row_count)` returns each agent's row indices."""
    if on_host:
        data = HostReader({"data": data})
        row_count = int(data.sizes[0])
    else:
        data, row_count = validate_arrays(data, "data", allow_sparse=True)
    parts = list(map(np.asarray, partition_rows(row_count)))
    if not parts:
        raise ValueError("parts is empty. Pass a list with the row indices of each agent.")
    for agent, part in enumerate(parts):
        if not part.size:
            raise ValueError(f"Agent {agent}'s shard is empty. Add an index to parts[{agent}].")
        if (
            part.ndim != 1
            or part.dtype.kind not in "iu"
            or part.min() < 0
            or part.max() >= row_count
        ):
            raise ValueError(
                f"Agent {agent}'s part must list row indices from 0 to {row_count - 1:,}, but "
                f"parts[{agent}] is {np.array2string(part, threshold=8)}."
            )
    sizes = np.array(list(map(len, parts)))
    return _build_stack(data, sizes, np.concatenate(parts, dtype=np.int64))


def load_local_shards(load: Callable[[int], PyTree], layout: Layout) -> Stack:
    """Build a stack on the mesh of `layout`, calling `load` only for this process's agents."""
    sharding, agents = layout.get_sharding(by_agent=True), layout.agent_indices
    slices: Any = sharding.addressable_devices_indices_map(agents.shape).values()
    local_agents = np.unique([agents[index] for index in slices]).tolist()
    trees, local_sizes = _validate_shards({agent: load(agent) for agent in local_agents})
    trees, agent_tables = zip(*map(sparse.extract_tables, trees), strict=True)

    def gather_integers(local_values: Any) -> np.ndarray:
        values = np.zeros(layout.agents, np.int32)
        values[local_agents] = local_values
        return layout.all_reduce_max(values)

    def shard_array(local_array: np.ndarray) -> Array:
        def select_shard(index: Any) -> np.ndarray:
            return local_array[np.searchsorted(local_agents, agents[index[0]])]

        shape = layout.padded_agent_count, *local_array.shape[1:]
        return jax.make_array_from_callback(shape, sharding, select_shard)

    sizes, tables, strides = gather_integers(local_sizes), [], []
    for local_tables in zip(*agent_tables, strict=True):
        # Every agent gets an equally long slice of the shared table.
        entry_counts = gather_integers([len(table.values) for table in local_tables])
        strides.append(int(entry_counts.max()))
        values, columns = (
            shard_array(np.stack([np.pad(v, (0, strides[-1] - len(v))) for v in arrays])).ravel()
            for arrays in zip(*((v.values, v.columns) for v in local_tables), strict=True)
        )
        row_length = sparse.round_row_length(entry_counts.sum(), sizes.sum())
        tables.append(sparse.Table(values, columns, local_tables[0].width, row_length))
    data = _concatenate_shards(
        [
            sparse.shift_spans(tree, [agent * stride for stride in strides])
            for agent, tree in zip(local_agents, trees, strict=True)
        ]
    )
    indices = _compute_padded_indices(local_sizes, sizes.max())
    checksums = list(map(sparse.compute_checksum, agent_tables))
    return Stack(
        jax.tree.map(lambda leaf: shard_array(leaf[indices]), data),
        sizes,
        tables=tuple(tables),
        checksums=gather_integers(checksums) if tables else None,
        mesh=layout.mesh,
    )


def _build_stack(
    data: PyTree | HostReader, sizes: np.ndarray, order: np.ndarray | None = None
) -> Stack:
    """Stack consecutive shards of `sizes` rows of `data`, or of `data[order]`."""
    indices, segments = _compute_layout(sizes)
    indices = indices if order is None else order[indices]
    if isinstance(data, HostReader):
        rows, read = HostIndices(indices.astype(np.int32)), Partial(data.read_rows)
        return Stack(rows, sizes, segments, (), read, np.full(len(sizes), data.checksum, np.int32))
    data, tables = sparse.extract_tables(data)
    rows = jax.tree.map(lambda leaf: copy_aligned(leaf, indices), data)
    checksums = np.full(len(sizes), sparse.compute_checksum(tables), np.int32) if tables else None
    return Stack(rows, sizes, segments, tables, None, checksums)


def _compute_layout(sizes: np.ndarray) -> tuple[np.ndarray, Segments | None]:
    """Return the index of each stacked row in consecutive shards of `sizes`, and any segments."""
    if sizes.max() <= 2 * sizes.mean():
        return _compute_padded_indices(sizes, sizes.max()), None
    length = int(np.ceil(sizes.mean() / 2))
    counts = -(-sizes // length)
    agents, offsets = np.repeat(np.arange(len(sizes)), counts), length * (counts.cumsum() - counts)
    lengths = np.minimum(length, (offsets + sizes)[agents] - length * np.arange(len(agents)))
    segments = Segments._make(v.astype(np.int32) for v in (agents, lengths, offsets))
    return _compute_padded_indices(lengths, length), segments


def _compute_padded_indices(sizes: np.ndarray, length: int) -> Int[np.ndarray, "lists length"]:
    return (sizes.cumsum() - sizes)[:, None] + np.arange(length) % sizes[:, None]


def _concatenate_shards(trees: Sequence[PyTree]) -> PyTree:
    def concatenate_leaves(*leaves: Any) -> Any:
        if sparse.is_sparse(leaves[0]):
            return scipy.sparse.vstack(leaves)
        return (jnp if is_traced(leaves) else np).concatenate(leaves)

    return jax.tree.map(concatenate_leaves, *trees)


def _validate_shards(shards: dict[int, PyTree]) -> tuple[Sequence[PyTree], np.ndarray]:
    """Return the validated values of `shards`, whose keys are agent indices, and their sizes."""
    trees, sizes, shapes = [], [], []
    for agent, shard in shards.items():
        tree, size = validate_arrays(shard, f"agent {agent}'s data", allow_sparse=True)
        shapes.append(
            jax.tree.map(lambda v: [*v.shape[1:], *["sparse"] * sparse.is_sparse(v)], tree)
        )
        if not size:
            raise ValueError(f"Agent {agent}'s shard is empty. Give it at least one row.")
        if shapes[-1] != shapes[0]:
            raise ValueError(
                f"Agent {agent}'s rows have the shape {shapes[-1]}, but agent {min(shards)}'s have "
                f"{shapes[0]}. Give every agent the same structure."
            )
        trees.append(tree)
        sizes.append(size)
    return trees, np.array(sizes)
