"""Differentiable steps of an optax optimizer."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.extend import core
from jaxtyping import Array, PyTree

from ..common.jaxprs import CALL_PRIMITIVES, bind_equation, evaluate_jaxpr, get_called_jaxpr

_POWER_PRIMITIVES = lax.sqrt_p, lax.rsqrt_p, lax.pow_p


def unroll_optimizer(
    compute_gradient: Callable[[PyTree, Array], tuple[Array, PyTree]],
    params: PyTree,
    optimizer: optax.GradientTransformation,
    step_count: int,
) -> PyTree:
    """Return `params` after `step_count` steps of `optimizer`.

    `compute_gradient(params, step)` returns the loss and its gradient. The backward pass stores the
    parameters and the optimizer state of each step, and recomputes the activations.
    """
    update = guard_square_roots(optax.with_extra_args_support(optimizer).update)

    def take_step(carry: tuple[PyTree, PyTree], step: Array) -> tuple[Any, Any]:
        params, state = carry
        value, gradient = compute_gradient(params, step)
        updates, state = update(gradient, state, params, value=value)
        # The second result is unused, but shows `estimate_floats_per_row` what is stored.
        return (optax.apply_updates(params, updates), state), carry

    carry, steps = (params, optimizer.init(params)), jnp.arange(step_count, dtype=jnp.uint32)
    if step_count == 1:
        return take_step(carry, steps[0])[0][0]
    return lax.scan(jax.checkpoint(take_step, prevent_cse=False), carry, steps)[0][0]


def guard_square_roots(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Return `function` with the same values, but with the derivative 0 for a square root at 0.

    Adam's second moment is 0 for a parameter whose gradient is 0, as that of an inactive ReLU is.
    The update is differentiable there, but the chain rule multiplies 0 by infinity.
    """

    def call_guarded(*arguments: Any, **options: Any) -> PyTree:
        jaxpr, shapes = jax.make_jaxpr(lambda: function(*arguments, **options), return_shape=True)()
        leaves = evaluate_jaxpr(jaxpr, (), _guard_equation)
        return jax.tree.unflatten(jax.tree.structure(shapes), leaves)

    return call_guarded


def _guard_equation(equation: core.JaxprEqn, inputs: Sequence[Any]) -> Sequence[Any]:
    if equation.primitive.name in CALL_PRIMITIVES:
        return evaluate_jaxpr(get_called_jaxpr(equation), inputs, _guard_equation)
    if equation.primitive is lax.cond_p:
        branches = [
            lambda branch=branch: evaluate_jaxpr(branch, inputs[1:], _guard_equation)
            for branch in equation.params["branches"]
        ]
        return lax.switch(inputs[0], branches)
    if equation.primitive not in _POWER_PRIMITIVES:
        return bind_equation(equation, inputs)
    base, *exponent = inputs
    # Below about this value, the derivative of the reciprocal square root overflows.
    is_singular = jnp.abs(base) < float(jnp.finfo(jnp.result_type(base)).tiny) ** (2 / 3)
    (exact,) = bind_equation(equation, lax.stop_gradient(inputs))
    (regular,) = bind_equation(equation, [jnp.where(is_singular, 1, base), *exponent])
    return [jnp.where(is_singular, exact, regular)]
