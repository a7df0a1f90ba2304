"""A separate exchange or network for each level."""

from typing import Any, Self

from jaxtyping import Array, Bool

from ...bilevel.problem import Problem
from ...common.checks import validate_type
from ...common.trees import replace_fields
from ...common.vectors import accepts_blocks
from ...networks import Network
from ...networks.gossip import Gossip
from ..parts import Exchange, Rates, Vectors
from ..proximal import accepts_lower_prox


class ByLevel(Exchange):
    """Update x with the exchange `upper`, and y and z with `lower`. Their round counts add up."""

    upper: Exchange
    lower: Exchange

    def __init__(self, upper: Exchange, lower: Exchange):
        self.upper = validate_type(upper, Exchange, "upper")
        self.lower = validate_type(lower, Exchange, "lower")

    @property
    def supports_blocks(self) -> bool:  # type: ignore[override]
        return accepts_blocks(self.upper) and accepts_blocks(self.lower)

    @property
    def supports_lower_prox(self) -> bool:  # type: ignore[override]
        return accepts_lower_prox(self.lower)

    def check(self, network: Network) -> None:
        self.upper.check(network)
        self.lower.check(network)

    def for_problem(self, problem: Problem) -> Self:
        upper, lower = self.upper.for_problem(problem), self.lower.for_problem(problem)
        return replace_fields(self, upper=upper, lower=lower)

    def init(self, w: Vectors) -> tuple[Any, Any]:
        return self.upper.init(w[:1]), self.lower.init(w[1:])

    def __call__(self, w: Vectors, e: Vectors, a: Rates, state: Any, network: Gossip) -> Any:
        upper_w, upper_state = self.upper(w[:1], e[:1], a[:1], state[0], network)
        lower_w, lower_state = self.lower(w[1:], e[1:], a[1:], state[1], network)
        return upper_w + lower_w, (upper_state, lower_state)


class On(Exchange):
    """Run `exchange` on `network` instead of the network that was passed to `solve`."""

    network: Network
    exchange: Exchange

    def __init__(self, network: Network, exchange: Exchange):
        self.network = validate_type(network, Network, "network")
        self.exchange = validate_type(exchange, Exchange, "exchange")
        exchange.check(network)

    @property
    def supports_blocks(self) -> bool:  # type: ignore[override]
        return accepts_blocks(self.exchange)

    @property
    def supports_lower_prox(self) -> bool:  # type: ignore[override]
        return accepts_lower_prox(self.exchange)

    def check(self, network: Network) -> None:
        if network.agents != self.network.agents:
            raise ValueError(
                f"exchanges.On has a network of {self.network.agents} agents, but the run's "
                f"network has {network.agents}. Build both for the same agent count."
            )
        if network.has_dropouts or self.network.has_dropouts:
            raise ValueError(
                "exchanges.On does not support a network whose agents drop out, because they must "
                "drop out of every graph at once. Use one network for all variables."
            )

    def for_problem(self, problem: Problem) -> Self:
        return replace_fields(self, exchange=self.exchange.for_problem(problem))

    def init(self, w: Vectors) -> Any:
        return self.exchange.init(w)

    def working(self, network: Gossip, slots: int) -> Bool[Array, " agents"] | None:
        return self.exchange.working(network.on(self.network), slots)

    def __call__(self, w: Vectors, e: Vectors, a: Rates, state: Any, network: Gossip) -> Any:
        return self.exchange(w, e, a, state, network.on(self.network))
