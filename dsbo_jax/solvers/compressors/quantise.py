"""Compression by rounding entries to a few levels."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from ...common.checks import validate_integer
from ...common.vectors import divide_or_zero
from ..parts import Compressor


class Quantise(Compressor):
    """Round each entry to a multiple of max |v| / s, where s = 2^(bits - 1).

    The unbiased form rounds stochastically, and the contractive form to the nearest level. There
    are 2s + 1 levels, so a message has `bits` + 1 bits for each entry, and one float for the scale.
    """

    bits: int = eqx.field(static=True)

    def __init__(self, bits: int):
        self.bits = validate_integer(bits, "bits")
        if self.bits > 23:
            raise ValueError(f"bits must be at most 23, the precision of float32, but is {bits}.")

    def contracted(self, v: Array, key: PRNGKeyArray) -> Array:
        return self._round_entries(v, 0.5)

    def unbiased(self, v: Array, key: PRNGKeyArray) -> Array:
        return self._round_entries(v, jax.random.uniform(key, v.shape, v.dtype))

    def kept(self, n: int) -> float:
        # The largest square of n standard normal samples is about 2 log n.
        return 1 / (1 + min(n - 1, 2 * math.log(n)) / (6 * 4 ** (self.bits - 1)))

    def size(self, n: int, float_bits: int) -> tuple[int, int]:
        return n + 1, n * (self.bits + 1) + float_bits

    def _round_entries(self, v: Array, offsets: Array | float) -> Array:
        max_level, scale = 2 ** (self.bits - 1), jnp.abs(v).max(axis=1, keepdims=True)
        levels = jnp.floor(max_level * divide_or_zero(jnp.abs(v), scale) + offsets)
        return jnp.sign(v) * jnp.minimum(levels, max_level) * (scale / max_level)
