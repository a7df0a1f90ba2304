"""How the arrays of a solver's state are distributed over the agents."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array, ArrayLike

from ..common.consensus import ConsensusVector, map_parts
from ..common.vectors import Vector, compute_agent_mean

LeafFunction = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class StateSharding:
    """A state in which every array has a leading agent axis.

    Attributes:
        is_synchronous: Whether all agents hold one point. Such a solver waits for inactive agents
            and keeps x feasible itself, and each of its steps makes several passes over the data.
    """

    is_synchronous: bool = False

    def map_state(self, per_agent: LeafFunction, replicated: LeafFunction, *states: Any) -> Any:
        """Apply `per_agent` to the arrays with an agent axis, and `replicated` to the others."""
        return jax.tree.map(per_agent, *states)

    def broadcast_variable(self, variable: Any, agent_count: int) -> Vector:
        """Return the state's x or y with a row for each of `agent_count` agents."""
        return variable

    def average_variable(self, variable: Any, agent_count: int) -> Vector:
        """Return the agents' mean shared part and their private parts, without padding."""

        def average(rows: Array) -> Array:
            return compute_agent_mean(rows, agent_count)

        return variable.map_blocks(average, lambda rows: rows[:agent_count])

    def compute_consensus_error(self, x: Any, agent_count: int) -> ArrayLike:
        """Return the mean over agents of |x_k - mean x|^2, over the shared part of `x`."""

        def sum_squares(rows: Array) -> Array:
            deviations = rows - compute_agent_mean(rows, agent_count)[None]
            return compute_agent_mean((deviations**2).reshape(len(rows), -1).sum(1), agent_count)

        return sum(jax.tree.leaves(x.map_blocks(sum_squares, lambda _: None)))


@dataclasses.dataclass(frozen=True)
class ConsensusSharding(StateSharding):
    """A state in which only the private parts of `ConsensusVector`s have an agent axis."""

    is_synchronous: bool = True

    def map_state(self, per_agent: LeafFunction, replicated: LeafFunction, *states: Any) -> Any:
        return map_parts(per_agent, replicated, *states)

    def broadcast_variable(self, variable: ConsensusVector, agent_count: int) -> Vector:
        return variable.broadcast_to_agents(agent_count)

    def average_variable(self, variable: ConsensusVector, agent_count: int) -> Vector:
        private = jax.tree.map(lambda rows: rows[:agent_count], variable.private)
        return Vector(variable.shared, private)

    def compute_consensus_error(self, x: ConsensusVector, agent_count: int) -> ArrayLike:
        return 0
