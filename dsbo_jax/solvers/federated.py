"""The paper's Algorithm 2: a server instead of gossip."""

from typing import Any

from ..bilevel.oracle import Oracle
from ..bilevel.problem import Problem
from ..common.vectors import Vector, accepts_blocks
from ..networks import Network
from ..networks.gossip import Gossip
from .base import Solver, Step
from .dense import DenseDSBO
from .dsbo import DSBO
from .exchanges.server import check_fixed_network


class Federated(Solver):
    """Algorithm 2 of Yang, Zhang and Wang (2022): one copy of every variable, on a server.

    The agents sample at the server's x and y, and it applies the updates of Algorithm 1 to the
    mean of their samples, with no W. The updates are linear in the samples, so here each agent
    takes the step locally, and the server averages the results. The network provides only the agent
    count, and `floats_sent` counts the agents' uploads.

    Attributes:
        solver: A `DenseDSBO` for the published algorithm, or a `DSBO` for its matrix-free form.
    """

    solver: DSBO | DenseDSBO

    def __check_init__(self) -> None:
        if not isinstance(self.solver, DSBO | DenseDSBO):
            raise ValueError(f"solver must be a DSBO or a DenseDSBO, but is a {type(self.solver)}.")

    @property
    def supports_blocks(self) -> bool:  # type: ignore[override]
        return accepts_blocks(self.solver)

    def init(self, x: Vector, y: Vector) -> Any:
        return self.solver.init(x, y)

    def step(self, state: Any, t: Step, oracle: Oracle, network: Gossip) -> Any:
        local: Any = self.solver.step(state, t, oracle, _IdentityGossip())
        # The step of x uses no sample, so it is equal for all agents and need not be sent.
        return network.server_mean(local._replace(x=None))._replace(x=local.x)

    def check(self, problem: Problem, network: Network) -> Any:
        check_fixed_network(network, "Federated")
        return self.solver.check(problem, network)


class _IdentityGossip(Gossip):
    """Gossip with W = I, which sends nothing."""

    def __init__(self) -> None:
        pass

    def mix(self, tree: Any) -> Any:
        return tree
