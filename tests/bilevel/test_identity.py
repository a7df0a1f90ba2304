"""A new problem never gets the executable, warm start or checkpoint of a different problem."""

import copy
import dataclasses
import pickle
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial

import dsbo_jax as dsbo
from dsbo_jax.bilevel.identity import compute_fingerprint
from dsbo_jax.common.compilation import Compiled
from dsbo_jax.common.hashing import hash_arrays, hash_function
from dsbo_jax.driver.run import Run

KEY, RING = jax.random.key(0), dsbo.networks.ring(3)
GLOBAL_TARGET = np.zeros(2)


def compute_distance(x, y, row):
    return jnp.sum((y - x) ** 2)


def compute_distance_to_target(target, x, y, row):
    return jnp.sum((y - target) ** 2)


def compute_distance_to_global(x, y, row):
    return jnp.sum((y - GLOBAL_TARGET) ** 2)


def build_problem(upper=compute_distance, **options):
    return dsbo.Problem(upper, compute_distance, np.zeros(2), np.zeros(2), **options)


@Compiled
def _evaluate_upper(problem):
    return problem.upper(problem.x0, problem.y0, None)


def evaluate_upper(problem):
    return float(_evaluate_upper(problem.with_current_hash()))


def solve_briefly(problem, solver=None, **options):
    return dsbo.solve(problem, RING, solver or dsbo.DSBO(0.1, 0.1), steps=4, key=KEY, **options)


def get_placed_fingerprint(problem, mesh=None):
    return Run.from_arguments(problem, RING, dsbo.SelfTuning(), KEY, mesh=mesh).solver._fingerprint


@pytest.mark.parametrize(
    "rebuild",
    [
        dataclasses.replace,
        copy.copy,
        lambda problem: eqx.tree_at(lambda p: p.x0, problem, np.ones(2)),
    ],
)
def test_rebuilt_problem_reads_changed_attribute(rebuild):
    settings = types.SimpleNamespace(target=1.0)
    problem = build_problem(lambda x, y, row: jnp.sum(y + settings.target))
    assert evaluate_upper(problem) == 2
    settings.target = 4.0
    assert evaluate_upper(rebuild(problem)) == 8


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_global_array_modified_in_place(dtype, monkeypatch):
    monkeypatch.setitem(globals(), "GLOBAL_TARGET", np.ones(2, dtype))
    assert evaluate_upper(build_problem(compute_distance_to_global)) == 2
    GLOBAL_TARGET[1] = 3
    assert evaluate_upper(build_problem(compute_distance_to_global)) == 10


def test_solve_reads_array_modified_in_place():
    target = np.ones(2)

    def upper(x, y, row):
        return jnp.sum((y - target) ** 2)

    first = solve_briefly(build_problem(upper))
    target *= -2
    assert np.abs(first.x).min() > 0
    np.testing.assert_allclose(solve_briefly(build_problem(upper)).x, -2 * first.x, rtol=1e-5)


def test_variable_changed_between_construction_and_first_use():
    config = {"target": 0.0}

    def upper(x, y, row):
        return jnp.sum(y + config["target"])

    for target in (1.0, 2.0, 3.0):
        problem = build_problem(upper)
        config["target"] = target
        assert evaluate_upper(problem) == 2 * target


def test_outdated_problem_does_not_poison_the_cache():
    config = {"target": 1.0}

    def upper(x, y, row):
        return jnp.sum(y + config["target"])

    outdated = build_problem(upper)
    outdated.with_current_hash()
    config["target"] = 5.0
    assert evaluate_upper(outdated) == 10
    config["target"] = 1.0
    assert evaluate_upper(build_problem(upper)) == 2


def test_problem_is_part_of_the_cache_key_of_jit():
    config = {}

    def upper(x, y, row):
        return jnp.sum(y + config["target"])

    evaluate = jax.jit(lambda problem: problem.upper(problem.x0, problem.y0, None))
    for config["target"] in (1.0, 2.0):
        assert evaluate(build_problem(upper)) == 2 * config["target"]


def test_closed_over_tracers_are_not_cached_and_enter_the_fingerprint():
    config = {}

    def upper(x, y, row):
        return jnp.sum(y + config["target"])

    def evaluate(target):
        config["target"] = target
        problem = build_problem(upper).with_current_hash()
        return _evaluate_upper(problem), compute_fingerprint(problem)

    for targets in (np.float32([1, 2]), np.float32([3, 4])):
        values, fingerprints = jax.vmap(evaluate)(targets)
        np.testing.assert_array_equal(values, 2 * targets)
        assert fingerprints[0] != fingerprints[1]


def test_hash_covers_projection_sampler_and_custom_derivative():
    config = {"bound": 1.0, "scale": 1.0, "gradient": 1.0}

    @jax.custom_vjp
    def scale_gradient(y):
        return y

    scale_gradient.defvjp(lambda y: (y, None), lambda _, g: (config["gradient"] * g,))
    problem = build_problem(
        lambda x, y, row: jnp.sum(scale_gradient(y) * row),
        upper_data=dsbo.Stream(lambda key, _: config["scale"] * jax.random.normal(key), np.ones(3)),
        projection=lambda x: jnp.minimum(x, config["bound"]),
    )
    hashes = {problem.program_hash, dataclasses.replace(problem).program_hash}
    assert len(hashes) == 1
    for name in config:
        config[name] = 2.0
        hashes.add(dataclasses.replace(problem).program_hash)
    assert len(hashes) == 4


def test_adapt_reads_changed_variable():
    config = {}

    def lower(x, y, task):
        return (y - config["scale"] * task) ** 2

    tasks = dsbo.Shards.stacked(np.ones((3, 2)))
    for config["scale"] in (1.0, 3.0):
        problem = dsbo.Episodic(compute_distance, lower, 0.0, 0.0, tasks)
        assert problem.adapt(0.0, np.float32(2)) == pytest.approx(2 * config["scale"], rel=1e-3)


def test_run_hash_covers_metrics_schedules_and_optimizers():
    config = {"metric": 1.0, "lower_step": 0.1, "learning_rate": 0.1, "unused": 0.0}
    metrics = {"scaled": lambda x, y: config["metric"] * x}
    optimizer = optax.sgd(lambda step: config["learning_rate"])
    problem, solver = build_problem(), dsbo.WithOptax(optimizer, lambda step: config["lower_step"])
    hashes = [Run.from_arguments(problem, RING, solver, KEY, metrics).function_hash]
    for name in config:
        config[name] = 0.5
        hashes.append(Run.from_arguments(problem, RING, solver, KEY, metrics).function_hash)
    assert len(set(hashes)) == 4
    assert hashes[-1] == hashes[-2]


def test_sweep_reads_changed_variable_of_make_solver():
    config, problem = {}, build_problem(Partial(compute_distance_to_target, np.ones(2)))

    def make_solver(lower_step):
        return dsbo.DSBO(config["upper_step"], lower_step)

    options = {"steps": 4, "key": KEY, "metrics": {"x": lambda x, y: x[0]}}
    has_moved = [
        dsbo.sweep(problem, RING, make_solver, {"lower_step": [0.1]}, **options)["x"].any()
        for config["upper_step"] in (0.0, 0.1)
    ]
    assert has_moved == [False, True]


def test_repeated_solve_traces_nothing():
    calls = []

    def upper(x, y, row):
        calls.append(None)
        return jnp.sum(y**2)

    problem = build_problem(upper)
    solve_briefly(problem)
    call_count = len(calls)
    solve_briefly(problem, dsbo.DSBO(0.2, 0.3))
    assert len(calls) == call_count


def test_bound_arrays_change_the_fingerprint_but_not_the_hash():
    first, second = (build_problem(Partial(compute_distance_to_target, v)) for v in np.eye(2))
    assert first.program_hash.digest
    assert first.program_hash == second.program_hash
    assert compute_fingerprint(first) != compute_fingerprint(second)
    restored = pickle.loads(pickle.dumps(first.with_current_hash()))
    assert compute_fingerprint(restored) == compute_fingerprint(first)


def test_fingerprint_depends_on_row_order_but_not_on_mesh_or_jit():
    rows = np.arange(12.0).reshape(3, 4)
    problem, permuted = (
        build_problem(upper_data=dsbo.Shards.stacked(v)) for v in (rows, rows[:, ::-1])
    )
    expected = get_placed_fingerprint(problem)
    assert get_placed_fingerprint(permuted) != expected
    assert get_placed_fingerprint(problem, dsbo.device_mesh(2)) == expected
    assert jax.jit(get_placed_fingerprint)(problem) == expected


@pytest.mark.parametrize("dtype", [bool, np.int8, jnp.bfloat16, np.int64, np.float64, np.complex64])
def test_array_hash_covers_every_bit_on_host_and_device(dtype, float64):
    array = (np.arange(40_000) % 2).astype(dtype)
    modified = array.copy()
    modified.view(np.uint8)[-array.itemsize] ^= 1
    expected = hash_arrays([(array, None)], "")
    assert hash_arrays([(modified, None)], "") != expected
    assert jax.jit(lambda v: hash_arrays([(v, None)], ""))(array) == expected


def test_function_hash_covers_argument_order_dtypes_outputs_and_nested_jaxprs():
    functions = [
        lambda x, y: x - y,
        lambda x, y: y - x,
        lambda x, y: (x - y, x)[1],
        lambda x, y: (x - y).astype(jnp.float16),
        lambda x, y: (x - y).astype(jnp.bfloat16),
        lambda x, y: {"a": x - y},
        lambda x, y: jax.lax.cond(x > y, lambda: x, lambda: y + 1),
        lambda x, y: jax.lax.cond(x > y, lambda: x, lambda: y + 2),
    ]
    digests = [hash_function(f, np.float32(0), np.float32(0)).digest for f in functions * 2]
    assert len(set(digests)) == len(functions)
