"""Pseudorandom numbers from an integer hash, which compiles far faster than a key."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt32

from .consensus import ConsensusVector, map_entries


def hash_words(words: Array) -> UInt32[Array, "..."]:
    """Mix the bits of each word with MurmurHash3's finalizer. A NumPy array stays on the host."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        words = (words ^ words >> shift) * np.uint32(factor)
    return words ^ words >> 16


def draw_uniform(like: ConsensusVector, seed: Any) -> ConsensusVector:
    """Return a vector shaped like `like`, whose entries are uniform on [-1, 1]."""

    def draw_part(part: Array) -> Array:
        indices = jnp.arange(part.size, dtype=jnp.uint32).reshape(part.shape)
        words = hash_words(indices + hash_words(jnp.uint32(seed) * 2 + part.ndim))
        return words.astype(part.dtype) / 2.0**31 - 1

    return map_entries(draw_part, like)
