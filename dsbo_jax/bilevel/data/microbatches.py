"""Parts of a batch: its first rows, and consecutive microbatches that bound the memory."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .source import Batch, Groups, Source


def take_first_rows(data: Source, batch: Any, row_count: int) -> Batch:
    """Return the first `row_count` rows of a random `batch` of `data`, weighted as all its rows."""
    axis = _get_row_axis(data)
    part = _slice_rows(batch, axis, 0, row_count)
    return part._replace(weights=part.weights * (_count_rows(batch, axis) / row_count))


def sum_microbatches(
    data: Source, batch: Batch | Groups, count: int, function: Callable[[Any], Any]
) -> Any:
    """Return `function(batch)` as a sum over `count` microbatches of `batch`, a batch of `data`.

    Their sizes differ by at most one row. With fewer rows than `count`, each row is one.
    """
    if count == 1:
        return function(batch)
    if isinstance(batch, Groups):
        results = [sum_microbatches(data, v, count, function) for v in batch.batches]
        return jax.tree.map(lambda *terms: sum(terms), *results)
    axis = _get_row_axis(data)
    row_count = _count_rows(batch, axis)
    size, larger_count = divmod(row_count, min(count, row_count))

    def add_microbatches(total: Any, start: int, stop: int, size: int) -> Any:
        evaluate = jax.checkpoint(lambda offset: function(_slice_rows(batch, axis, offset, size)))
        offsets = jnp.arange(start, stop, size, dtype=jnp.int32)
        if total is None:
            total = jax.tree.map(jnp.zeros_like, jax.eval_shape(evaluate, offsets[0]))
        return lax.scan(lambda v, n: (jax.tree.map(jnp.add, v, evaluate(n)), None), total, offsets)[
            0
        ]

    boundary = larger_count * (size + 1)
    total = add_microbatches(None, boundary, row_count, size)
    return add_microbatches(total, 0, boundary, size + 1) if boundary else total


def _get_row_axis(data: Source) -> int:
    return 2 if data.has_batched_samples else 1


def _count_rows(batch: Batch, axis: int) -> int:
    return next(v.shape[axis] for v in jax.tree.leaves(batch[:2]) if v.ndim > axis)


def _slice_rows(batch: Batch, axis: int, start: Any, count: int) -> Batch:
    """Return `count` rows of `batch` from `start`. The losses of such parts sum to its loss."""

    def slice_leaf(leaf: Array) -> Array:
        if leaf.ndim > axis:
            return lax.dynamic_slice_in_dim(leaf, start, count, axis)
        # Only the key of a whole batch has no row axis.
        return jax.vmap(jax.vmap(lambda key: jax.random.fold_in(key, start)))(leaf)

    weights = batch.weights
    weights = slice_leaf(weights) if axis == 1 else weights * (count / _count_rows(batch, axis))
    return Batch(jax.tree.map(slice_leaf, batch.samples), weights, batch.agent_indices)
