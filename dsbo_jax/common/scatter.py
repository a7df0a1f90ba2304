"""Scatter-add with duplicate indices whose result is bitwise reproducible.

A GPU's native scatter adds in the order in which its threads run, so the terms are sorted and
summed by a scan. A CPU's native scatter is sequential, and is used directly.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .devices import get_platform
from .vectors import take_rows


def scatter_add(
    total: Float[Array, "n ..."], indices: Int[Any, "*terms"], terms: Float[Array, "..."]
) -> Float[Array, "n ..."]:
    """Return `total.at[indices].add(terms)`, for `indices` that are known to be in bounds."""
    if get_platform() == "cpu":
        return total.at[indices].add(terms, mode="promise_in_bounds", wrap_negative_indices=False)
    order = jnp.argsort(indices := jnp.ravel(indices))
    indices, terms = take_rows(indices, order), terms.reshape(len(order), *total.shape[1:])
    terms = terms.at[order].get(mode="promise_in_bounds", unique_indices=True)
    # The sum for an index is the cumulative sum at its last occurrence.
    last_indices = _mask_duplicates(indices, jnp.append(indices[1:], -1), len(total))
    sums = _compute_segment_cumsum(indices, terms)
    return total.at[last_indices].add(sums, mode="drop", unique_indices=True)


def repeat_rows(rows: Float[Array, "n ..."], indices: Int[Array, " copies"]) -> Array:
    """Return `rows[indices]` for sorted `indices`, with a bitwise reproducible gradient."""
    if get_platform() == "cpu" or not jnp.issubdtype(rows.dtype, jnp.inexact):
        return take_rows(rows, indices)
    first_indices = _mask_duplicates(indices, jnp.append(-1, indices[:-1]), len(rows))
    terms = rows.at[first_indices].get(mode="fill", fill_value=0, unique_indices=True)
    return _compute_segment_cumsum(indices, terms)


def _mask_duplicates(indices: Array, neighbours: Array, length: int) -> Array:
    """Replace the `indices` that equal their `neighbours` by distinct values from `length` on."""
    return jnp.where(indices == neighbours, length + jnp.arange(len(indices)), indices)


def _compute_segment_cumsum(indices: Array, terms: Array) -> Array:
    """Return the cumulative sums of `terms`, restarted wherever the sorted `indices` change."""

    def combine_sums(left: Any, right: Any) -> tuple[Array, Array]:
        is_same = jnp.expand_dims(left[0] == right[0], range(1, terms.ndim))
        return right[0], jnp.where(is_same, left[1], 0) + right[1]

    return jax.lax.associative_scan(combine_sums, (indices, terms))[1]
