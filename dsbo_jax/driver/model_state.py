"""Updating a model's state, such as its batch statistics, during a run."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..bilevel.oracle import LOWER, UPPER, Oracle
from ..bilevel.problem import Problem
from ..common.branching import update_every
from ..common.costs import record_costs_if
from ..common.vectors import Vector, compute_agent_mean
from ..networks.gossip import Gossip
from ..solvers import Solver


def update_model_state(
    problem: Problem,
    point: tuple[Vector, Vector],
    solver: Solver,
    build_oracle: Callable[[Problem], Oracle],
    network: Gossip,
    batch_count: int,
) -> list[Array]:
    """Return the agents' mean model state after each loss has seen `batch_count` batches.

    The upper loss sees them only at the steps at which `solver` evaluates it.
    """
    period = solver.get_upper_period()
    is_read_by_lower = not set(problem.state_indices).isdisjoint(problem.usage[LOWER].reads)
    needs_mean = period == 1 or is_read_by_lower or (network.t + 1) % period == 0

    def apply_loss(level: int, draw: Array | int, state: list[Array]) -> list[Array]:
        oracle = solver.configure_oracle(build_oracle(problem.with_model_state(state)), level)
        changes = oracle.state_changes(level, *point, draw)
        # Until a loss reads the state, agents could keep their own and average it later.
        if problem.reads_model_state:
            with record_costs_if(needs_mean):
                network.mean(changes)
        means = (compute_agent_mean(change, oracle.layout.agents) for change in changes)
        return list(map(_add_change, state, means))

    def apply_batch(draw: Array | int, state: list[Array]) -> list[Array]:
        if problem.usage[LOWER].changes:
            state = apply_loss(LOWER, draw, state)
        if problem.usage[UPPER].changes:
            state = update_every(period, network.t + 1, lambda v: apply_loss(UPPER, draw, v), state)
        return state

    if batch_count == 1:
        return apply_batch(0, problem.model_state)
    return jax.lax.fori_loop(0, batch_count, apply_batch, problem.model_state)


def _add_change(value: Array, change: Array) -> Array:
    if not jnp.issubdtype(value.dtype, jnp.inexact):
        change = jnp.round(change).astype(jnp.int32)
    return (value + change).astype(value.dtype)
