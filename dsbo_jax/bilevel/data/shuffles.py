"""Pseudorandom permutations of row indices, of which any entry can be computed independently."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray

from ...common.pseudorandom import hash_words
from .source import derive_sample_keys

_ROUND_COUNT = 24


def permute_indices(indices: Array, sizes: Array, seeds: Array) -> Int[Array, "..."]:
    """Map `indices` through the permutations of `range(sizes)` that `seeds` select.

    This is the swap-or-not shuffle of Hoang, Morris and Rogaway (2012), with a cheap hash.
    """
    indices, sizes, seeds = jnp.broadcast_arrays(*map(jnp.uint32, (indices, sizes, seeds)))

    def apply_round(round_index: Array, indices: Array) -> Array:
        hashes = hash_words(seeds + hash_words(round_index))
        # Scaling is faster than a remainder.
        pivots = jnp.minimum(jnp.uint32(jnp.float32(hashes >> 8) * (sizes / 2.0**24)), sizes - 1)
        partners = pivots - indices + jnp.where(pivots < indices, sizes, 0)
        return jnp.where(hash_words(hashes ^ jnp.maximum(indices, partners)) & 1, partners, indices)

    permuted = jax.lax.fori_loop(jnp.uint32(0), jnp.uint32(_ROUND_COUNT), apply_round, indices)
    return permuted.astype(jnp.int32)


def draw_epoch_indices(
    key: PRNGKeyArray, step: Array, sizes: Int[ArrayLike, " agents"], batch_size: int
) -> Int[Array, "agents batch"]:
    """Return the row indices of `step` if shards of `sizes` rows are reshuffled in every epoch."""
    sizes = jnp.uint32(sizes)[:, None]
    epochs, starts = _divide_product(jnp.uint32(step), batch_size, sizes)
    carries, positions = jnp.divmod(starts + jnp.arange(batch_size, dtype=jnp.uint32)[None], sizes)
    seeds = jax.random.key_data(derive_sample_keys(key, len(sizes), 1))[..., 0]
    return permute_indices(positions, sizes, hash_words(seeds + epochs + carries))


def _divide_product(value: Array, factor: int, divisor: Array) -> tuple[Array, Array]:
    """Return `divmod(value * factor, divisor)` without forming the product, which may overflow."""
    value_quotient, value_remainder = jnp.divmod(value, divisor)
    quotient = remainder = 0 * divisor
    for bit in map(int, f"{factor:b}"):
        doubling_carry, remainder = jnp.divmod(2 * remainder, divisor)
        addition_carry, remainder = jnp.divmod(remainder + bit * value_remainder, divisor)
        quotient = 2 * quotient + doubling_carry + addition_carry + bit * value_quotient
    return quotient, remainder
