"""The CPU rewrites against XLA's own operations."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import dsbo_jax as dsbo
from dsbo_jax.common import cpu

KEY = jax.random.key(0)
AXIS = st.fixed_dictionaries(
    {
        "size": st.integers(1, 3),
        "window_strides": st.integers(1, 3),
        "padding": st.tuples(st.integers(-1, 2), st.integers(0, 2)),
        "lhs_dilation": st.integers(1, 2),
        "rhs_dilation": st.integers(1, 2),
    }
)


@settings(max_examples=15)
@given(axes=st.lists(AXIS, min_size=1, max_size=2), groups=st.integers(1, 3), order=st.randoms())
def test_rewritten_convolution_equals_xla_convolution(axes, groups, order):
    spatial, options = "HW"[: len(axes)], {name: [axis[name] for axis in axes] for name in axes[0]}
    names = ["".join(order.sample(v + spatial, 2 + len(axes))) for v in ("NC", "OI", "NC")]
    sizes = {"N": 2, "C": 2 * groups, "O": 3 * groups, "I": 2, "H": 7, "W": 8}
    windows, rng = dict(zip(spatial, options.pop("size"), strict=True)), np.random.default_rng(0)
    images = rng.normal(size=[sizes[n] for n in names[0]])
    kernel = rng.normal(size=[(sizes | windows)[n] for n in names[1]])

    @jax.jit
    def convolve(images, kernel):
        return jax.lax.conv_general_dilated(
            images, kernel, dimension_numbers=tuple(names), feature_group_count=groups, **options
        )

    rewritten = jax.jit(lambda *arrays: cpu.rewrite_for_cpu(convolve, *arrays))
    assert "conv_general" not in str(rewritten.trace(images, kernel).jaxpr)
    np.testing.assert_allclose(rewritten(images, kernel), convolve(images, kernel), atol=1e-4)


def test_rewritten_tall_product_equals_numpy_product():
    rng = np.random.default_rng(0)
    rows, matrix = rng.normal(size=(2**15, 8)), rng.normal(size=(8, 3))

    @jax.jit
    def multiply(*arrays):
        return cpu.rewrite_for_cpu(lambda a, b: jnp.matmul(a, b, precision="highest"), *arrays)

    assert "optimization_barrier" in str(multiply.trace(rows, matrix).jaxpr)
    assert "optimization_barrier" not in str(multiply.trace(rows[:9], matrix).jaxpr)
    np.testing.assert_allclose(multiply(rows, matrix), rows @ matrix, atol=1e-5)


def test_solve_rewrites_only_on_a_cpu_with_the_same_result(monkeypatch):
    rows = np.random.default_rng(0).normal(size=(3, 6, 1, 5, 5)), np.tile([0, 1], (3, 3))
    layers = [eqx.nn.Conv2d(1, 2, 3, key=KEY), eqx.nn.Lambda(jnp.tanh), eqx.nn.Lambda(jnp.ravel)]
    data = dsbo.Shards.stacked(rows, 2)
    problem = dsbo.problems.representation(eqx.nn.Sequential(layers), data, data, classes=2)

    def solve_on(platform):
        monkeypatch.setattr(jax, "default_backend", lambda: platform)
        options = {"steps": 5, "every": 1, "key": KEY}
        solver, ring = dsbo.DSBO(0.5, 0.1), dsbo.networks.ring(3)
        run = jax.jit(lambda: dsbo.solve(problem, ring, solver, **options).state.variables.m.shared)
        jaxpr = str(run.trace().jaxpr)
        return run(), ["conv_general" in jaxpr, "HIGHEST" in jaxpr]

    (actual, cpu_operations), (expected, gpu_operations) = solve_on("cpu"), solve_on("gpu")
    assert (cpu_operations, gpu_operations) == ([False, False], [True, True])
    np.testing.assert_allclose(actual, expected, atol=1e-6)
