"""Gradient tracking: each agent descends t, its estimate of the agents' mean e.

The state is the dual variable d = t - e.
"""

from typing import Any, ClassVar

import equinox as eqx
from jaxtyping import Array, ArrayLike, Float
from optax import tree

from ...common.checks import validate_scalar
from ...networks.gossip import Gossip
from ..parts import Rates, Vectors, scale_vectors, take_step
from .diffusion import WithDuals


class Tracking(WithDuals):
    """Gradient tracking: w+ = W (w - a t+), where t+ = W (t + e - e_previous).

    Args:
        rounds: 1 or 2. With 1, t+ = W t + e - e_previous, and t+ is sent together with w - a t+.
    """

    supports_lower_prox: ClassVar[bool] = True
    rounds: int = eqx.field(static=True)

    def __init__(self, rounds: int = 2):
        if rounds not in (1, 2):
            raise ValueError(f"rounds must be 1 or 2, but is {rounds!r}.")
        self.rounds = int(rounds)

    def __call__(self, w: Vectors, e: Vectors, a: Rates, d: Vectors, network: Gossip) -> Any:
        if self.rounds == 2:
            t, d = update_tracker(e, d, network)
            return network.mix(take_step(w, t, a)), d
        t = tree.add(e, d)
        w = take_step(w, t, a)
        return tree.add((w, d), network.pull((w, t)))


class DampedTracking(WithDuals):
    """Damped gradient tracking: t+ = W t + e - e_previous;   w+ = w + c (W w - w - a t+).

    Args:
        share: The damping factor c, at most 1.
    """

    share: Float[Array, ""]

    def __init__(self, share: ArrayLike):
        self.share = validate_scalar(share, "share", positive=True, max_value=1)

    def __call__(self, w: Vectors, e: Vectors, a: Rates, d: Vectors, network: Gossip) -> Any:
        t = tree.add(e, d)
        w_correction, t_correction = network.pull((w, t))
        update = scale_vectors(self.share, take_step(w_correction, t, a))
        return tree.add(w, update), tree.add(d, t_correction)


class PushPull(WithDuals):
    """Gradient tracking for directed graphs: t+ = P t + e - e_previous;   w+ = R w - a t+.

    R is row-stochastic, with the weights 1 / in-degree, and P is column-stochastic, with the
    weights 1 / out-degree. On a network that preserves the mean, both are W. A graph that mixes
    slowly needs small step sizes.
    """

    def __call__(self, w: Vectors, e: Vectors, a: Rates, d: Vectors, network: Gossip) -> Any:
        t = tree.add(e, d)
        w_correction, t_correction = network.pull_and_push(w, t)
        return take_step(tree.add(w, w_correction), t, a), tree.add(d, t_correction)


def update_tracker(e: Vectors, d: Vectors, network: Gossip) -> tuple[Vectors, Vectors]:
    """Return t+ = W (e + d) and the new dual t+ - e, for the estimates `e` and the dual `d`."""
    d = tree.add(d, network.pull(tree.add(e, d)))
    return tree.add(e, d), d
