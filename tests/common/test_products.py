"""Merged and stacked products against the products as they were written."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsbo_jax.common.jaxprs import walk_equations
from dsbo_jax.common.products import merge_products
from dsbo_jax.common.stacked_products import stack_products

AGENT_COUNT, WIDTH = 2, 128
LAYERS = {
    "rows": lambda h, w: h @ w,
    "transposed": lambda h, w: h @ w.T,
    "matrix first": lambda h, w: jax.vmap(lambda row: w @ row)(h),
    "einsum": lambda h, w: jnp.einsum("bi,oi->bo", h, w),
    "jit": jax.jit(lambda h, w: h @ w),
    "sequences": lambda h, w: (h.reshape(2, -1, WIDTH) @ w).reshape(h.shape),
    "tied": lambda h, w: jnp.tanh(h @ w) @ w.T,
}


def build_directions(layer_names, batch_sizes):
    """Return a function that computes grad g and H z - grad f for each agent's network."""
    rng = np.random.default_rng(0)
    y, z = rng.normal(size=(2, len(layer_names), AGENT_COUNT, WIDTH**2)).astype("f4") / 12
    batches = [rng.normal(size=(AGENT_COUNT, size, WIDTH)).astype("f4") for size in batch_sizes]
    y, z = list(jnp.asarray(y)), list(jnp.asarray(z))

    @jax.grad
    def compute_gradient(y, hidden):
        for name, weights in zip(layer_names, y, strict=True):
            hidden = jnp.tanh(LAYERS[name](hidden, weights.reshape(WIDTH, WIDTH)))
        return jnp.sum(hidden**2) + jnp.sum(y[0] ** 4)

    def compute_directions():
        fy = jax.vmap(compute_gradient)(y, batches[0])
        gy, hz = jax.jvp(lambda y: jax.vmap(compute_gradient)(y, batches[1]), (y,), (z,))
        return gy, jax.tree.map(jnp.subtract, hz, fy)

    return compute_directions


def count_products(function):
    return sum(
        v.primitive is jax.lax.dot_general_p
        for v in walk_equations(jax.make_jaxpr(function)().eqns)
    )


def rewrite_products(function):
    return lambda: stack_products(lambda: merge_products(function))


@settings(max_examples=12)
@given(
    layer_names=st.lists(st.sampled_from(list(LAYERS)), min_size=1, max_size=3),
    batch_sizes=st.tuples(*[st.sampled_from([2, 6, 80])] * 2),
)
def test_rewritten_directions_equal_the_originals(layer_names, batch_sizes):
    function = build_directions(layer_names, batch_sizes)
    actual, expected = jax.jit(lambda: (rewrite_products(function)(), function()))()
    for left, right in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        np.testing.assert_allclose(left, right, atol=2e-5 * np.abs(right).max())


@pytest.mark.parametrize("name", ["rows", "matrix first"])
def test_small_batches_need_six_products_per_layer(name):
    """Forward and backward for each of y and z, and one for each of the two directions."""
    two, three = (build_directions([name] * count, (2, 6)) for count in (2, 3))
    assert count_products(three) - count_products(two) == 12
    assert count_products(rewrite_products(three)) - count_products(rewrite_products(two)) == 6


def test_product_with_two_uses_is_computed_once():
    a = jnp.ones((AGENT_COUNT, 2, WIDTH))

    def compute_sum_and_difference():
        first, second = (jnp.einsum("kbi,kbo->kio", a, v) for v in (a, 2 * a))
        return first + second, first - second

    assert count_products(rewrite_products(compute_sum_and_difference)) == 2
