"""Plain gossip, and its corrections for heterogeneous data.

Dual variables only accumulate results of `network.pull`, so their sum over the agents stays 0 even
in float32.
"""

from typing import Any, ClassVar

import equinox as eqx
import jax
from optax import tree

from ...common.checks import validate_integer
from ...common.cpu import apply_optimization_barrier
from ...networks import Network
from ...networks.gossip import Gossip
from ..parts import Exchange, Rates, Vectors, scale_vectors, take_step


class Plain(Exchange):
    """Plain gossip: w+ = W (w - a e). On heterogeneous data, constant step sizes leave a bias."""

    def __call__(self, w: Vectors, e: Vectors, a: Rates, state: Any, network: Gossip) -> Any:
        return network.mix(take_step(w, e, a)), state


class WithDuals(Exchange):
    """An exchange whose state is a dual variable d for each variable, initially 0."""

    def init(self, w: Vectors) -> Vectors:
        return tree.zeros_like(w)


class _Undirected(WithDuals):
    def check(self, network: Network) -> None:
        if network.is_directed and not (network.changes and network.preserves_mean):
            raise ValueError(
                f"{type(self).__name__} needs links that go both ways, but network is a directed "
                "graph, on which it diverges. Use Composed with exchanges.PushPull()."
            )


class ExactDiffusion(_Undirected):
    """Exact diffusion: n = w - a e + d;   l = (V - I) n;   w+ = n + l;   d+ = d + l."""

    supports_lower_prox: ClassVar[bool] = True

    def __call__(self, w: Vectors, e: Vectors, a: Rates, d: Vectors, network: Gossip) -> Any:
        return _mix_and_update_duals(tree.add(take_step(w, e, a), d), d, network)


class Extra(_Undirected):
    """EXTRA: w+ = V w - a e + d;   d+ = d + (V - I) w+, which the next step's round computes."""

    def __call__(self, w: Vectors, e: Vectors, a: Rates, d: Vectors, network: Gossip) -> Any:
        w, d = _mix_and_update_duals(w, d, network)
        return tree.add(take_step(w, e, a), d), d


class Local(_Undirected):
    """Exact diffusion with one round for every s = `steps` steps.

    Each step sets n = n - a e + d / s. After s steps, l = (V - I) n;  w+ = n + l;  d+ = d + l.
    A time-varying network advances once per round.
    """

    supports_lower_prox: ClassVar[bool] = True
    steps: int = eqx.field(static=True)

    def __init__(self, steps: int):
        self.steps = validate_integer(steps, "steps")

    def __call__(self, w: Vectors, e: Vectors, a: Rates, d: Vectors, network: Gossip) -> Any:
        n = tree.add(take_step(w, e, a), scale_vectors(1 / self.steps, d))
        round_index, local_step = divmod(network.t, self.steps)
        return jax.lax.cond(
            local_step == self.steps - 1,
            lambda: _mix_and_update_duals(n, d, network.at(round_index)),
            lambda: (n, d),
        )


def _mix_and_update_duals(n: Vectors, d: Vectors, network: Gossip) -> tuple[Vectors, Vectors]:
    """Return V n and d + (V - I) n. With W in place of V, EXTRA would diverge on an even ring."""
    n = apply_optimization_barrier(n)
    correction = apply_optimization_barrier(scale_vectors(0.5, network.pull(n)))
    # Agents drift apart while a link is down. Adding the whole difference to the dual at once would
    # overshoot and amplify the disagreement. The damping does not change the fixed points.
    damped = correction if network.outage is None else scale_vectors(1 / network.outage, correction)
    return tree.add(n, correction), tree.add(d, damped)
