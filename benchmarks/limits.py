"""The device's measured bandwidth and arithmetic rate, and what a step needs of each."""

import functools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from dsbo_jax.common.jaxprs import walk_equations

from .timing import measure_seconds

_PASS_COUNT = 20


def build_state_passes(state: Any, pass_count: int) -> Callable[[], Any]:
    """Return a compiled call that reads and writes `state` in place `pass_count` times."""

    @partial(jax.jit, donate_argnums=0)
    def run_passes(state: Any) -> Any:
        update = partial(jax.tree.map, lambda values: values / 2 + 1)
        return jax.lax.fori_loop(0, pass_count, lambda _, state: update(state), state)

    def update_state() -> Any:
        nonlocal state
        state = run_passes(state)
        return state

    jax.block_until_ready(update_state())
    return update_state


@functools.cache
def measure_bandwidth() -> float:
    """Return the bytes read and written per second by passes over 256 MiB."""
    run_passes = build_state_passes(jnp.zeros(2**26), _PASS_COUNT)
    return _PASS_COUNT * 2 * 2**28 / min(measure_seconds(run_passes) for _ in range(3))


@functools.cache
def measure_matmul_rate() -> float:
    """Return the flops per second of square float32 products at the default precision."""
    order = 1024 if jax.default_backend() == "cpu" else 4096

    @jax.jit
    def run_products(matrix: jax.Array) -> jax.Array:
        return jax.lax.fori_loop(0, _PASS_COUNT, lambda _, product: product @ matrix, matrix)

    matrix = jax.random.normal(jax.random.key(0), (order, order)) / order**0.5
    return _PASS_COUNT * 2 * order**3 / min(measure_seconds(run_products, matrix) for _ in range(3))


def count_product_flops(function: Callable[..., Any], *arguments: Any) -> int:
    """Return the flops in the matrix products and convolutions of the loop-free `function`."""
    flop_count = 0
    for equation in walk_equations(jax.make_jaxpr(function)(*arguments).eqns):
        if equation.primitive.name not in ("dot_general", "conv_general_dilated"):
            continue
        dimensions, right = equation.params["dimension_numbers"], equation.invars[1].aval
        if equation.primitive.name == "dot_general":
            term_count = math.prod(right.shape[axis] for axis in dimensions[0][1])
        else:
            # A dilated input's zeros need no arithmetic.
            dilation = math.prod(equation.params["lhs_dilation"])
            term_count = right.size / right.shape[dimensions.rhs_spec[0]] / dilation
        flop_count += round(2 * term_count * equation.outvars[0].aval.size)
    return flop_count
