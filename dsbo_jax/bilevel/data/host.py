"""Rows that stay on the host, which compiled code reads through a callback."""

import threading
import weakref
import zlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Int, PyTree

from .sparse import is_sparse
from .validation import BLOCK_SIZE, check_containers, count_rows, validate_arrays

_MAX_PREFETCHED_READS = 4


class HostIndices(eqx.Module):
    """A placeholder for rows on the host, which is partitioned, padded and sampled like rows."""

    indices: Int[Any, "..."]


def call_host(method: Any, shapes: PyTree, *arguments: Any) -> PyTree:
    """Call `method`, a `Partial` of a bound method, on the host. Its result has `shapes`.

    Under `vmap`, all `arguments` get leading axes.
    """
    # An executable is cached while the method's object is alive, so it must not keep that alive.
    reference: Any = weakref.WeakMethod(method.func)
    return jax.pure_callback(
        lambda *arrays: reference()(*map(np.asarray, arrays)),
        shapes,
        *arguments,
        vmap_method="broadcast_all",
    )


def get_batch_shapes(row: PyTree, *leading_shape: int) -> PyTree:
    """Return the shapes and dtypes of `row`, with `leading_shape` prepended to each shape."""
    return jax.tree.map(lambda v: jax.ShapeDtypeStruct(leading_shape + v.shape, v.dtype), row)


class HostReader:
    """Reads and prefetches rows of arrays that are never copied entirely, such as memmaps.

    Args:
        trees: Pytrees of arrays, by their names in error messages. Row indices refer to their
            concatenation.

    Attributes:
        sizes: The number of rows in each tree.
        first_row: The first row, in JAX's dtypes.
        checksum: A checksum of all rows, below 2^31.
    """

    def __init__(self, trees: dict[str, PyTree]):
        self.checksum, self.first_row = 0, None
        self._trees: list[PyTree] = []
        self.sizes = np.array([self._add_tree(tree, name) for name, tree in trees.items()])
        self._offsets = np.cumsum([0, *self.sizes])
        if self._offsets[-1] >= 2**31:
            raise ValueError(f"The data have {self._offsets[-1]:,} rows, but the limit is 2^31.")
        self._executor, self._lock = ThreadPoolExecutor(1), threading.Lock()
        self._prefetched: dict[Any, Future[PyTree]] = {}

    def read_rows(self, indices: np.ndarray, next_indices: np.ndarray, _checksums: Any) -> PyTree:
        """Return the rows at `indices`, and start to read those at `next_indices` in a thread."""
        with self._lock:
            future = self._prefetched.pop((indices.shape, indices.tobytes()), None)
        rows = self._gather_rows(indices) if future is None else future.result()
        if next_indices.size:
            with self._lock:
                if len(self._prefetched) >= _MAX_PREFETCHED_READS:
                    self._prefetched.pop(next(iter(self._prefetched))).cancel()
                future = self._executor.submit(self._gather_rows, next_indices.copy())
                self._prefetched[next_indices.shape, next_indices.tobytes()] = future
        return rows

    def read_leaf(self, select_leaf: Callable[[PyTree], Any]) -> np.ndarray:
        """Return all rows of the array that `select_leaf` takes from each tree."""
        return np.concatenate([select_leaf(tree)[:] for tree in self._trees])

    def _gather_rows(self, indices: np.ndarray) -> PyTree:
        # Increasing indices are fastest on a disk, and HDF5 requires them.
        unique, inverse = np.unique(indices, return_inverse=True)
        parts = np.split(unique, np.searchsorted(unique, self._offsets[1:-1]))

        def gather_leaf(template: np.ndarray, *arrays: Any) -> np.ndarray:
            requests = zip(arrays, parts, self._offsets[:-1], strict=True)
            reads = [array[part - offset] for array, part, offset in requests if part.size]
            rows = np.concatenate(reads) if len(reads) > 1 else np.asarray(reads[0])
            return rows.astype(template.dtype, copy=False)[inverse.reshape(indices.shape)]

        return jax.tree.map(gather_leaf, self.first_row, *self._trees)

    def _add_tree(self, tree: PyTree, name: str) -> int:
        """Read `tree` once to validate it and to update the checksum. Return its row count."""
        check_containers(tree, name, "row")
        if any(map(is_sparse, jax.tree.leaves(tree, is_leaf=is_sparse))):
            raise ValueError(f"{name} has sparse rows, which do not support on_host=True. Omit it.")
        tree = jax.tree.map(lambda v: v.to_numpy() if hasattr(v, "to_numpy") else v, tree)

        def read_block(start: int, count: int) -> tuple[PyTree, int]:
            rows = slice(start, start + count)
            block = jax.tree.map(lambda v: v[rows] if getattr(v, "shape", ()) else v, tree)
            return validate_arrays(block, name, offset=start)

        head, head_size = read_block(0, 1)
        if not head_size:
            raise ValueError(f"{name} is empty. Give it at least one row.")
        row = jax.tree.map(lambda v: np.array(v[0]), head)
        self.first_row = row if self.first_row is None else self.first_row
        if (actual := get_batch_shapes(row)) != (expected := get_batch_shapes(self.first_row)):
            raise ValueError(
                f"The rows of {name} are {actual}, but those of agent 0 are {expected}. "
                "Give every agent the same structure."
            )
        row_count = count_rows(tree, name)
        block_rows = -(-BLOCK_SIZE // max(1, sum(v.size for v in jax.tree.leaves(row))))
        for start in range(0, row_count, block_rows):
            for leaf in jax.tree.leaves(read_block(start, block_rows)[0]):
                buffer = np.ascontiguousarray(leaf).view(np.uint8).data
                self.checksum = zlib.crc32(buffer, self.checksum) % (2**31 - 1)
        self._trees.append(tree)
        return row_count
