"""The hypergradient through a few steps of the lower optimizer."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ...bilevel.unrolling import guard_square_roots
from ...common.checks import validate_integer
from ...common.vectors import Vector
from .base import Context, Hypergradient


class Unrolled(Hypergradient):
    """The gradient in x of f after `step_count` further steps of y, through optimizer and gossip.

    The steps start from the current y and optimizer state, use new batches, and are then discarded.
    Every `local_steps`-th ends with plain gossip, and the backward pass repeats those rounds. A
    directed network cannot be reversed, so there the rounds are exact means. Each step stores y,
    its gradient and the optimizer's state.
    """

    step_count: int = eqx.field(static=True)

    def __init__(self, step_count: int, *, batch_fraction: float = 1.0):
        self.step_count = validate_integer(step_count, "step_count")
        self.batch_fraction = batch_fraction

    def __call__(self, x: Vector, y: Vector, state: Any, context: Context) -> Any:
        oracle, local_steps = context.oracle, context.solver.local_steps
        # The upper batch, which may have the same source, is read between the two passes.
        oracle.problem.lower_data.reserve_batches(self.step_count + 2)

        def mix_if_due(v: Vector, index: Array) -> Vector:
            network = context.network.at(context.t + 1 + index)
            mix = network.mean if network.is_directed else network.mix
            if local_steps == 1:
                return mix(v)
            return lax.cond((index + 1) % local_steps, lambda v: v, mix, v)

        def take_step(carry: Any, index: Array) -> Any:
            y, optimizer_state = carry
            gradient = oracle.lower_gradients(x, y, 1 + index)[1]
            new_y, new_state = context.update_y(gradient, optimizer_state, y)
            return (mix_if_due(new_y, index), new_state), (gradient, optimizer_state, y)

        def reverse_step(carry: Any, row: Any) -> Any:
            (dx, dy, d_moments), (index, (gradient, optimizer_state, y)) = carry, row
            moments, counters = eqx.partition(optimizer_state, eqx.is_inexact_array)

            def update_y(gradient: Vector, moments: Any, y: Vector) -> Any:
                y, new_state = context.update_y(gradient, eqx.combine(moments, counters), y)
                return y, eqx.filter(new_state, eqx.is_inexact_array)

            pull_back = jax.vjp(guard_square_roots(update_y), gradient, moments, y)[1]
            # W is symmetric, so the transpose of a round is the same round.
            d_gradient, d_moments, dy = pull_back((mix_if_due(dy, index), d_moments))
            _, jz, hz = oracle.without_sample_counts().lower_products(x, y, d_gradient, 1 + index)
            return (dx + jz, dy + hz, d_moments), None

        indices = jnp.arange(self.step_count, dtype=jnp.int32)
        start = y, context.state.lower_optimizer
        (last_y, last_state), tape = lax.scan(take_step, start, indices)
        fx, fy = oracle.upper_gradients(x, last_y)
        d_moments = jax.tree.map(jnp.zeros_like, eqx.filter(last_state, eqx.is_inexact_array))
        (dx, _, _), _ = lax.scan(reverse_step, (fx, fy, d_moments), (indices, tape), reverse=True)
        return dx, state
