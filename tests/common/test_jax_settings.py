"""Results do not depend on JAX's global settings, or on the mesh type of the caller's arrays."""

import contextlib
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import dsbo_jax as dsbo
from dsbo_jax.common.checks import unwrap_key, validate_key, wrap_key_like
from dsbo_jax.common.devices import Layout, get_platform
from dsbo_jax.common.explicit_axes import convert_closure

ROWS = np.random.default_rng(0).normal(size=(3, 6, 2)).astype(np.float32)
SCALE, NETWORK = np.float32([1, 2]), dsbo.networks.ring(3)
# y* = x + SCALE * mean(row), and the gradient of F is 2 (y* - mean(row)), here at x = SCALE.
HYPERGRADIENT = 2 * (SCALE + (SCALE - 1) * ROWS.mean(axis=(0, 1)))
GLOBAL_SCALE = None


def compute_upper_loss(x, y, row):
    return jnp.sum((y - row) ** 2)


def compute_lower_loss(scale, x, y, row):
    return jnp.sum((y - x - scale * row) ** 2)


def get_x(x, y):
    return x


def build_problem(convert=np.asarray):
    shards = dsbo.Shards.stacked(jnp.asarray(ROWS), 2)
    lower = Partial(compute_lower_loss, convert(SCALE))
    return dsbo.Problem(compute_upper_loss, lower, convert(SCALE), convert(-SCALE), shards, shards)


def solve_briefly(problem, steps=4, metric=get_x, **options):
    options = {"key": jax.random.key(0), "metrics": {"x": metric}, "every": 2} | options
    return dsbo.solve(problem, NETWORK, dsbo.DSBO(jnp.float32(0.1), 0.1), steps=steps, **options)


def sweep_briefly(problem, **options):
    grid = {"upper_step": [0.1], "lower_step": [0.1]}
    options |= {"steps": 4, "key": jax.random.key(0), "metrics": {"x": get_x}}
    return dsbo.sweep(problem, NETWORK, dsbo.DSBO, grid, **options)["x[0]"]


def create_explicit_mesh():
    return jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Explicit,))


def shard_explicitly(array):
    return jax.device_put(array, jax.NamedSharding(create_explicit_mesh(), jax.P("data")))


@pytest.fixture(scope="module")
def expected():
    problem = build_problem()
    return types.SimpleNamespace(x=solve_briefly(problem).x, sweep=sweep_briefly(problem))


def assert_entry_points_agree(problem, expected, **options):
    state = solve_briefly(problem, steps=2, **options).state
    actual = solve_briefly(problem, state=state, **options).x
    # The results must be usable in the caller's context.
    np.testing.assert_allclose(actual + 0.0, expected.x, atol=1e-6)
    np.testing.assert_allclose(sweep_briefly(problem, **options), expected.sweep, atol=1e-6)
    evaluation = dsbo.evaluate(problem, problem.x0, **options)
    assert evaluation.converged
    np.testing.assert_allclose(evaluation.hypergradient + 0.0, HYPERGRADIENT, rtol=1e-3)


@pytest.mark.parametrize(
    "enter_setting",
    [
        lambda: jax.numpy_dtype_promotion("strict"),
        lambda: jax.threefry_partitionable(False),
        lambda: jax.set_mesh(create_explicit_mesh()),
    ],
    ids=["strict_promotion", "unpartitionable_threefry", "explicit_mesh"],
)
def test_results_do_not_depend_on_setting(enter_setting, expected):
    with enter_setting():
        assert_entry_points_agree(build_problem(jnp.asarray), expected)


def test_arguments_may_be_sharded_on_explicit_axes(expected):
    assert_entry_points_agree(build_problem(shard_explicitly), expected)


def test_functions_may_close_over_explicit_arrays_on_a_mesh(expected):
    with jax.set_mesh(mesh := create_explicit_mesh()):
        scale, shards = shard_explicitly(SCALE), dsbo.Shards.stacked(jnp.asarray(ROWS), 2)
        problem = dsbo.Problem(
            compute_upper_loss,
            lambda x, y, row: compute_lower_loss(scale, x, y, row),
            scale,
            -scale,
            shards,
            shards,
            projection=lambda x: jnp.minimum(x, 9 * scale),
        )
        assert_entry_points_agree(problem, expected, mesh=mesh)


@pytest.mark.parametrize("has_mesh", [False, True])
def test_jit_may_trace_explicit_arrays(has_mesh, expected):
    with jax.set_mesh(mesh := create_explicit_mesh()):

        @jax.jit
        def solve_with_scale(problem, scale):
            options = {"metric": lambda x, y: scale * x, "mesh": mesh if has_mesh else None}
            return solve_briefly(problem, **options).x * scale

        actual = solve_with_scale(build_problem(shard_explicitly), shard_explicitly(SCALE))
    np.testing.assert_allclose(actual, expected.x * SCALE, atol=1e-5)


def test_convert_closure_follows_each_kind_of_reference(monkeypatch):
    scale = shard_explicitly(SCALE)
    monkeypatch.setitem(globals(), "GLOBAL_SCALE", scale)
    config = types.SimpleNamespace(values={"scale": [scale]})

    class Model:
        def __init__(self):
            self.scale, self.parent = scale, self

        def get_scale(self):
            return self.scale

    functions = [
        lambda: scale,
        lambda: GLOBAL_SCALE,
        lambda default=scale: default,
        lambda *, default=scale: default,
        lambda: config.values["scale"][0],
        functools.partial(get_x, scale, None),
        Model().get_scale,
        jax.jit(lambda: scale),
    ]
    for function in functions:
        converted = convert_closure(function)()
        assert jax.typeof(converted).sharding.mesh.empty
        np.testing.assert_array_equal(converted, SCALE)
    assert config.values["scale"][0] is GLOBAL_SCALE is scale
    assert convert_closure(get_x) is get_x


def test_threefry_key_gives_the_same_run_under_other_key_settings(expected, tmp_path):
    key = jax.random.key(0)
    solve_briefly(build_problem(), steps=2, checkpoint=tmp_path)
    with jax.default_prng_impl("rbg"), jax.legacy_prng_key("error"):
        actual = solve_briefly(build_problem(), key=key, checkpoint=tmp_path).x
    np.testing.assert_array_equal(actual, expected.x)


@pytest.mark.parametrize("implementation", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_validate_key_gives_distinct_threefry_keys(implementation):
    with jax.default_prng_impl(implementation):
        keys = jax.random.split(jax.random.key(0), 3)
        derived = jax.vmap(validate_key)(keys)
        assert validate_key(keys[1]) == validate_key(unwrap_key(keys[1])) == derived[1]
    assert derived.dtype == jax.random.key(0, impl="threefry2x32").dtype
    assert len(np.unique(unwrap_key(derived), axis=0)) == 3
    assert (wrap_key_like(keys, unwrap_key(keys)) == keys).all()
    if implementation == "threefry2x32":
        assert (derived == keys).all()


def test_platform_follows_layout_then_default_device_then_backend(monkeypatch):
    device = jax.devices("cpu")[0]
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    layout = Layout.from_mesh(jax.sharding.Mesh([device], ("agents",)), 1)
    for context, platform in [
        (layout.enter_mesh(), "cpu"),
        (jax.default_device(device), "cpu"),
        (contextlib.nullcontext(), "gpu"),
    ]:
        with context:
            assert get_platform() == Layout.from_mesh(None, 1).platform == platform
