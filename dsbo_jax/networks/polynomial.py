"""Chebyshev acceleration of gossip."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..common.checks import validate_integer
from ..common.trees import replace_fields
from .mixing import Mixer
from .network import Network


def chebyshev(network: Network, rounds: int) -> Network:
    """Return `network` where each exchange applies a Chebyshev polynomial of W in r = `rounds`.

    The spectral gap grows about as r^2, where r plain rounds would give r. The polynomial is
    (1 + T_r(W / rho)) / (1 + T_r(1 / rho)), with rho the norm of W - 11'/K. The added ones keep its
    eigenvalues nonnegative; tracking diverges on negative ones.
    """
    network.check_plain("chebyshev")
    radius = np.asarray(1 - network.spectral_gap)
    return replace_fields(network, rounds=validate_integer(rounds, "rounds"), radius=radius)


def pull(mixer: Mixer, arrays: list[Array], rounds: int, radius: Any) -> list[Array]:
    """Return p(W) v - v for each v in `arrays`, where p is the polynomial of `chebyshev`.

    `rounds` is the degree of p, and `radius` is rho. The recurrence runs on the differences from v.
    """
    first = mixer.pull(arrays)
    if rounds == 1:
        return first

    def run_round(_: Any, carry: Any) -> Any:
        previous, current, weight, inverse_scale = carry
        weight = 1 / (1 - radius**2 * weight / 4)
        updated = [
            (weight * (initial + v + difference) + (1 - weight) * old).astype(v.dtype)
            for initial, old, v, difference in zip(
                first, previous, current, mixer.pull(current), strict=True
            )
        ]
        return current, updated, weight, inverse_scale * radius * weight / 2

    # After round j, inverse_scale is 1 / T_j(1 / rho).
    radius = jnp.asarray(radius)
    carry = list(map(jnp.zeros_like, first)), first, 2 + 0 * radius, radius
    _, last, _, inverse_scale = jax.lax.fori_loop(1, rounds, run_round, carry)
    return [(v / (1 + inverse_scale)).astype(v.dtype) for v in last]
