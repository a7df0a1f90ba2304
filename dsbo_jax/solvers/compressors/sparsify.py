"""Compression by sending a subset of the entries."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from ...common.checks import is_traced, validate_scalar
from ..parts import Compressor


class _Sparsifier(Compressor):
    share: float = eqx.field(static=True)

    def __init__(self, share: float):
        if is_traced(share):
            raise TypeError(
                f"share sets an array length, so it cannot be traced, but is {share!r}. Make it a "
                "static argument."
            )
        self.share = float(validate_scalar(share, "share", positive=True, max_value=1))

    def kept(self, n: int) -> float:
        return self._count_entries(n) / n

    def _count_entries(self, n: int) -> int:
        return max(1, round(self.share * n))

    def _keep_top_scores(self, scores: Array, v: Array) -> Array:
        _, indices = jax.lax.top_k(scores, self._count_entries(v.shape[1]))
        is_sent = jnp.put_along_axis(jnp.zeros(scores.shape, bool), indices, True, 1, inplace=False)
        return jnp.where(is_sent, v, 0)


class TopK(_Sparsifier):
    """Send the k = `share` n entries of largest magnitude, each as a float and an index."""

    def contracted(self, v: Array, key: PRNGKeyArray) -> Array:
        return self._keep_top_scores(jnp.abs(v), v)

    def size(self, n: int, float_bits: int) -> tuple[int, int]:
        return self._count_entries(n), self._count_entries(n) * (
            float_bits + math.ceil(math.log2(n))
        )


class RandomK(_Sparsifier):
    """Send k = `share` n entries, chosen by a shared seed. The unbiased form scales by n / k."""

    def contracted(self, v: Array, key: PRNGKeyArray) -> Array:
        return self._keep_top_scores(jax.random.uniform(key, (1, v.shape[1])), v)

    def unbiased(self, v: Array, key: PRNGKeyArray) -> Array:
        return self.contracted(v, key) / self.kept(v.shape[1])

    def size(self, n: int, float_bits: int) -> tuple[int, int]:
        return self._count_entries(n), self._count_entries(n) * float_bits
