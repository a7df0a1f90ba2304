"""Averaging and tracking of a variable by gossip, with or without compression."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..common.cpu import apply_optimization_barrier
from ..common.vectors import Vector
from ..networks.gossip import Gossip, Message
from .exchanges.compressed import get_retained_fractions
from .parts import Compressor

# A quantizer gets a scale for this many entries. With one scale for a network's gradient, whose
# entries span orders of magnitude, nearly all would round to 0.
_CHUNK_SIZE = 256


class Channel(NamedTuple):
    """One round of `network`. Where gossip would not preserve the mean, it is an exact mean."""

    network: Gossip
    compressor: Compressor | None

    def average(self, v: Vector, copy: Any) -> tuple[Vector, Any]:
        """Return W v, and the new `copy`, which is None without a compressor.

        With one, an agent sends only C(v - copy), and it and its neighbours add that to `copy`.
        Gossip then runs on the copies, damped by the fraction that C retains (CHOCO gossip).
        """
        # XLA would fuse the optimizer into the gossip, and repeat it for each neighbour.
        v = apply_optimization_barrier(v)
        if self.compressor is None:
            return v + self._pull(v), copy
        difference, message = self._compress(v - copy)
        copy += difference
        (fraction,) = get_retained_fractions(self.compressor, (v,))
        return v + fraction * self._pull(copy, message), copy

    def update_dual(self, e: Vector, dual: Vector, gain: Any = 1) -> Vector:
        """Return the `dual` after a round that moves e + dual toward the agents' mean `e`.

        The duals always sum to 0 over the agents, so compression cannot bias the mean of e + dual.
        """
        return dual + gain * self._pull(*self._compress(apply_optimization_barrier(e + dual)))

    def _compress(self, v: Vector) -> tuple[Vector, Message | None]:
        if self.compressor is None:
            return v, None
        sizes, keys = [(0, 0)], iter(jax.random.split(self.network.key, len(jax.tree.leaves(v))))
        compressor = self.compressor

        def compress_block(block: Array) -> Array:
            width, float_bits = block.shape[1], 8 * block.dtype.itemsize
            is_dense = compressor.size(width, float_bits)[0] >= width
            count = -(-width // _CHUNK_SIZE) if is_dense else 1
            size = -(-width // count)
            chunks = jnp.pad(block, ((0, 0), (0, count * size - width))).reshape(-1, size)
            float_count, bit_count = compressor.size(size, float_bits)
            sizes.append((count * float_count, count * bit_count))
            return compressor.contracted(chunks, next(keys)).reshape(len(block), -1)[:, :width]

        return v.map_blocks(compress_block, lambda block: block), Message._make(
            map(sum, zip(*sizes, strict=True))
        )

    def _pull(self, v: Vector, message: Message | None = None) -> Vector:
        if self.network.preserves_mean:
            return self.network.pull(v, message)
        return self.network.mean(v) - v
