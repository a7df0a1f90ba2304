"""Sparse rows, stored as one table of all entries and a span of that table for each row."""

import dataclasses
import math
import zlib
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jaxtyping import Array, ArrayLike, Float, Int, PyTree, Shaped

from ...common.devices import copy_aligned
from .sparse_product import multiply_rows


class Table(eqx.Module):
    """The entries of one sparse matrix, in row-major order.

    Attributes:
        width: The number of columns of the matrix.
        usual: The mean number of entries in a row, rounded to a power of 2.
    """

    values: Shaped[Array, " entries"]
    columns: Int[Array, " entries"]
    width: int = eqx.field(static=True)
    row_length: int = eqx.field(static=True)


class Spans(eqx.Module):
    """A placeholder for sparse rows, which is partitioned, padded and sampled like dense rows.

    Attributes:
        starts: The index of each row's first entry in its table.
        lengths: The number of entries in each row.
        table: The index of that table among those of the shards.
    """

    starts: Int[Array, "..."]
    lengths: Int[Array, "..."]
    table: int = eqx.field(static=True)


class SparseRows(eqx.Module):
    """The sparse row that a loss receives, or with `batched=True` a batch of such rows.

    `row @ y` and `y @ row` take a vector or a matrix y, at a cost proportional to the row's
    stored entries. A row can be multiplied by a scalar, summed, and converted with `todense()`.
    """

    spans: Spans
    table: Table
    scale: Float[ArrayLike, ""] | None = None

    # Makes `array @ row` call __rmatmul__, for NumPy's arrays too.
    __array_ufunc__ = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the equivalent dense array."""
        return *self.spans.starts.shape, self.table.width

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the entries."""
        return self.table.values.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __matmul__(self, other: ArrayLike) -> Array:
        other, table = jnp.asarray(other), self.table
        if other.ndim not in (1, 2) or len(other) != table.width:
            raise ValueError(
                f"A sparse row of {table.width:,} columns can multiply a vector or a matrix of "
                f"that length, but not an array of the shape {other.shape}."
            )
        dtype = jnp.result_type(table.values, other, float)
        product = multiply_rows(
            jnp.asarray(table.values, dtype),
            table.columns,
            self.spans.starts.ravel(),
            self.spans.lengths.ravel(),
            other.astype(dtype).reshape(table.width, -1),
            table.row_length,
        ).reshape(self.shape[:-1] + other.shape[1:])
        return product if self.scale is None else product * self.scale

    def __rmatmul__(self, other: ArrayLike) -> Array:
        if self.ndim != 1:
            raise ValueError(
                f"Sparse rows of the shape {self.shape} must be the left operand. Write rows @ y."
            )
        return self @ jnp.asarray(other).T

    def __mul__(self, factor: ArrayLike) -> "SparseRows":
        if jnp.ndim(factor):
            raise ValueError(
                f"A sparse row can be multiplied by a scalar, but the factor has the shape "
                f"{jnp.shape(factor)}. For (row * v) @ y, scale y."
            )
        return dataclasses.replace(
            self, scale=factor if self.scale is None else factor * self.scale
        )

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "SparseRows":
        return self * (1 / divisor)

    def sum(self, axis: int | None = None) -> Array:
        """Return the sum of the entries along `axis`, or of all entries if `axis` is None."""
        if axis in (None, -1, self.ndim - 1):
            sums = self @ jnp.ones(self.table.width)
            return sums.sum() if axis is None else sums
        return self.todense().sum(axis)

    def todense(self) -> Array:
        """Return the rows as a dense array, at a cost proportional to the number of columns."""

        def convert_row(spans: Spans) -> Array:
            row = dataclasses.replace(self, spans=spans)
            return jax.grad(row.__matmul__)(jnp.zeros(self.table.width))

        return jax.vmap(convert_row)(jax.tree.map(jnp.ravel, self.spans)).reshape(self.shape)


def is_sparse(node: Any) -> bool:
    """Return whether `node` is a SciPy or JAX sparse array, or `SparseRows`."""
    return hasattr(node, "todense")


def convert_to_scipy(array: Any) -> scipy.sparse.csr_array | scipy.sparse.coo_array:
    """Return a new SciPy array with the entries of `array` in its one-dimensional `data`."""
    if scipy.sparse.issparse(array):
        return (scipy.sparse.csr_array if array.ndim == 2 else scipy.sparse.coo_array)(array)
    array = array.to_bcoo() if hasattr(array, "to_bcoo") else array
    array = array.update_layout(n_batch=0, n_dense=0)
    indices = np.asarray(array.indices)
    # BCOO marks unused entries with out-of-bounds indices.
    is_used = (indices < array.shape).all(axis=1)
    return scipy.sparse.coo_array(
        (np.asarray(array.data)[is_used], indices[is_used].T), array.shape
    )


def extract_tables(tree: PyTree) -> tuple[PyTree, tuple[Table, ...]]:
    """Return `tree` with its sparse matrices replaced by `Spans`, and the matrices' tables."""
    tables: list[Table] = []

    def extract_leaf(leaf: Any) -> Any:
        if not is_sparse(leaf):
            return leaf
        matrix = leaf.tocsr()
        if max(matrix.nnz, matrix.shape[1]) >= 2**31 - 1:
            raise ValueError(
                f"The sparse rows have {matrix.shape[1]:,} columns and {matrix.nnz:,} entries, but "
                "the limit of each is 2^31."
            )
        # An extra entry keeps the start index of an empty last row in bounds.
        values, columns = (
            copy_aligned(np.pad(v, (0, 1))) for v in (matrix.data, matrix.indices.astype(np.int32))
        )
        row_length = round_row_length(matrix.nnz, matrix.shape[0])
        tables.append(Table(values, columns, matrix.shape[1], row_length))
        ends = matrix.indptr.astype(np.int32)
        return Spans(ends[:-1], np.diff(ends), len(tables) - 1)

    return jax.tree.map(extract_leaf, tree), tuple(tables)


def round_row_length(entry_count: int, row_count: int) -> int:
    """Round `entry_count / row_count` to a power of 2, so that similar data share an executable."""
    return 2 ** round(math.log2(max(1, entry_count / row_count)))


def compute_checksum(tables: tuple[Table, ...]) -> int:
    """Return a checksum of the entries of `tables`, below 2^31."""
    return zlib.crc32(str([zlib.crc32(leaf) for leaf in jax.tree.leaves(tables)]).encode()) >> 1


def map_spans(function: Callable[[Spans], Any], tree: PyTree) -> PyTree:
    """Apply `function` to each `Spans` node of `tree`."""
    return jax.tree.map(
        lambda node: function(node) if isinstance(node, Spans) else node,
        tree,
        is_leaf=lambda node: isinstance(node, Spans),
    )


def shift_spans(tree: PyTree, offsets: list[int]) -> PyTree:
    """Add `offsets[i]` to the start of each span in `tree` that refers to table i."""
    return map_spans(
        lambda v: Spans(v.starts + np.int32(offsets[v.table]), v.lengths, v.table), tree
    )
