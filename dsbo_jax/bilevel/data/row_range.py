"""The range of rows that one chunk of a pass reads."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key, PRNGKeyArray, UInt32

from ...common.pseudorandom import hash_words


class RowRange(NamedTuple):
    """`count` consecutive rows of each agent's sample, from row `offset` on.

    A row, its weight and its key depend on its position in the sample and not on `count`, so the
    chunk size changes no result. An agent's weights sum to 1 over the entire sample.

    Attributes:
        key: The key of the sample.
        size: The rows in each agent's sample, or None for all stored rows in order.
        shuffle: Selects how rows are grouped into batches, for a loss with `batched=True`.
        allows_repeats: Whether a sample larger than a shard repeats its rows, with new keys.
    """

    key: PRNGKeyArray
    offset: Any
    count: int  # type: ignore[assignment]
    size: Any = None
    shuffle: Any = 0
    allows_repeats: bool = False

    @property
    def positions(self) -> Int[Array, "1 count"]:
        """Each row's position in the sample."""
        return self.offset + jnp.arange(self.count, dtype=jnp.int32)[None]

    def advance_cyclically(self, length: int) -> "RowRange":
        """Return the next chunk of a pass over `length` rows, or the first after the last."""
        end = self.offset + self.count
        return self._replace(offset=jnp.where(end < length, end, 0))

    def derive_key_data(self, list_count: int) -> UInt32[Array, "lists count 2"]:
        """Return the integers of a key for each row, in each of `list_count` lists of rows.

        Threefry gives independent numbers for any two distinct keys, so a counter is sufficient.
        """
        counters = jnp.broadcast_arrays(jnp.arange(list_count)[:, None], self.positions)
        return jax.random.key_data(self.key)[None, None] + jnp.stack(counters, -1).astype("uint32")

    def compute_uniform_weights(self, agent_count: int) -> Float[Array, "agents count"]:
        """Return the weights of independent rows: 1 / `size`, or 0 past the sample's end."""
        weights = (self.positions < self.size) / jnp.asarray(self.size, float)
        return jnp.broadcast_to(weights, (agent_count, self.count))

    def select_stratified(self, shard_sizes: Any) -> tuple[Array, Array]:
        """Return the indices and weights of a stratified sample of shards with `shard_sizes` rows.

        Each shard is split into `size` strata of consecutive rows, and gives one random row of
        each. The sample thus represents sorted rows too, and equals the shard once it is as large.
        """
        sizes = jnp.asarray(shard_sizes)[:, None]
        stratum_count = jnp.minimum(self.size, sizes)
        size = self.size if self.allows_repeats else stratum_count
        stratum = self.positions % stratum_count
        width, wider_count = jnp.divmod(sizes, stratum_count)
        first_row = stratum * width + jnp.minimum(stratum, wider_count)
        width += stratum < wider_count
        seeds = jax.random.key_data(self.key)[0] + jnp.arange(len(sizes), dtype=jnp.uint32)
        hashes = hash_words(hash_words(seeds)[:, None] + stratum.astype(jnp.uint32))
        repeat_count = size // stratum_count + (stratum < size % stratum_count)
        weights = (self.positions < size) * width / (repeat_count * sizes.astype(float))
        return first_row + (hashes >> 1).astype(jnp.int32) % width, weights


def wrap_key_data(key_data: UInt32[Array, "... 2"]) -> Key[Array, "..."]:
    """Convert `key_data` to Threefry keys, regardless of JAX's default implementation."""
    return jax.random.wrap_key_data(key_data, impl="threefry2x32")
