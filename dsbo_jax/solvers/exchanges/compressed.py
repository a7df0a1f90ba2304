"""Gossip with compressed messages.

An agent sends only C(v - h), where h is a copy of its v that it and its neighbours all store. The
difference v - h vanishes at the solution, and so does the compression error.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray
from optax import tree

from ...common.checks import validate_scalar, validate_type
from ...common.vectors import Vector
from ...networks import Network
from ...networks.gossip import Gossip, Message
from ..parts import Compressor, Exchange, Rates, Vectors, scale_vectors, take_step


class _Compressed(Exchange):
    # A compressor receives each agent's whole row.
    supports_blocks: ClassVar[bool] = False
    supports_lower_prox: ClassVar[bool] = True
    compressor: Compressor
    mixing: Float[Array, ""] | None = None

    def __init__(self, compressor: Compressor, mixing: ArrayLike | None = None):
        self.compressor = validate_type(compressor, Compressor, "compressor")
        if mixing is not None:
            mixing = validate_scalar(mixing, "mixing", positive=True, max_value=1)
        self.mixing = mixing

    def check(self, network: Network) -> None:
        check_stores_copies(network, type(self).__name__, "or exchanges.PushPull()")

    def _get_mixing_rates(self, w: Vectors, compute_default: Callable[[float], float]) -> Rates:
        """Return c for each variable: `mixing`, or `compute_default` of its retained fraction."""
        if self.mixing is not None:
            return (self.mixing,) * len(w)
        return tuple(map(compute_default, get_retained_fractions(self.compressor, w)))


class Lead(_Compressed):
    """LEAD, which is exact diffusion with one compressed message:

        n = w - a e + d;   u = C(n - h);   l = (c / 2)(W - I)(h + u)
        w+ = n + l;   d+ = d + l;   h+ = h + b u

    Args:
        compressor: C, which must have an unbiased form. With k the fraction that C retains,
            b = min(k, 1/2).
        mixing: c. The default, min(1, k^2 / (8 (1 - k)^1.5)), is just below the value at which the
            noise of `RandomK` makes a quadratic problem diverge.
    """

    def __check_init__(self) -> None:
        check_unbiased(self.compressor, "Lead")

    def init(self, w: Vectors) -> tuple[Vectors, Vectors]:
        return tree.zeros_like(w), w

    def __call__(self, w: Vectors, e: Vectors, a: Rates, state: Any, network: Gossip) -> Any:
        d, h = state
        n = tree.add(take_step(w, e, a), d)
        u, message = compress_vectors(self.compressor, "unbiased", tree.sub(n, h), network.key)
        c = self._get_mixing_rates(w, lambda k: min(1, k**2 / (8 * max(1 - k, 1e-3) ** 1.5)))
        correction = scale_vectors(0.5, scale_vectors(c, network.pull(tree.add(h, u), message)))
        b = tuple(min(0.5, k) for k in get_retained_fractions(self.compressor, w))
        return tree.add(n, correction), (tree.add(d, correction), tree.add(h, scale_vectors(b, u)))


class Beer(_Compressed):
    """BEER, which is gradient tracking with two compressed messages:

        h+ = h + C(w - h);   k+ = k + C(t - k)
        w+ = w - a t + c (W - I) h+;   t+ = t + c (W - I) k+ + e+ - e

    Args:
        compressor: C, in its contractive form.
        mixing: c. The default is the fraction that C retains, at most 1/2.
    """

    def init(self, w: Vectors) -> tuple[Vectors, Vectors]:
        return tree.zeros_like(w), w + tree.zeros_like(w)

    def __call__(self, w: Vectors, e: Vectors, a: Rates, state: Any, network: Gossip) -> Any:
        d, copies = state
        t = tree.add(e, d)
        residuals = tree.sub(w + t, copies)
        u, message = compress_vectors(self.compressor, "contracted", residuals, network.key)
        copies = tree.add(copies, u)
        c = self._get_mixing_rates(w + t, lambda k: min(0.5, k))
        corrections = scale_vectors(c, network.pull(copies, message))
        w_correction, t_correction = corrections[: len(w)], corrections[len(w) :]
        return tree.add(take_step(w, t, a), w_correction), (tree.add(d, t_correction), copies)


def compress_vectors(
    compressor: Compressor, method_name: str, vectors: Vectors, key: PRNGKeyArray
) -> tuple[Vectors, Message]:
    """Compress the shared part of each of `vectors` with the method `method_name` of `compressor`.

    Returns:
        The compressed vectors, and the total size of what one agent sends.
    """
    sizes, compressed = [(0, 0)], []
    for v, vector_key in zip(vectors, jax.random.split(key, len(vectors)), strict=True):
        if v.shared is not None:
            sizes.append(compressor.size(v.shared.shape[1], 8 * v.shared.dtype.itemsize))
            v = Vector(getattr(compressor, method_name)(v.shared, vector_key), v.private)
        compressed.append(v)
    return tuple(compressed), Message._make(map(sum, zip(*sizes, strict=True)))


def get_retained_fractions(compressor: Compressor, vectors: Vectors) -> tuple[float, ...]:
    """Return the fraction of each of `vectors` that `compressor` retains."""
    return tuple(1 if v.shared is None else compressor.kept(v.shared.shape[1]) for v in vectors)


def check_stores_copies(network: Network, name: str, alternative: str) -> None:
    """Raise ValueError, naming the method `name`, unless agents in `network` can keep copies."""
    if not network.is_plain:
        raise ValueError(
            f"{name} needs a fixed network with one round and links that go both ways, because "
            "neighbours store copies that no message may miss. This network has "
            f"rounds={network.rounds}, is_directed={network.is_directed} and "
            f"{len(network.changes)} changes. Use another network, {alternative}."
        )


def check_unbiased(compressor: Compressor, exchange_name: str) -> None:
    """Raise ValueError, naming `exchange_name`, if `compressor` has no unbiased form."""
    if type(compressor).unbiased is Compressor.unbiased:
        raise ValueError(
            f"{exchange_name} diverges with a biased compressor, but compressor is "
            f"{type(compressor).__name__}, which has no unbiased form. Use Quantise or RandomK, or "
            "use the exchange Beer."
        )
