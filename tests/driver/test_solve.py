"""The driver: records, continuation, compilation, transformations and divergence."""

import dataclasses
import gc
import os
import pickle
import signal
import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from jax.extend.core import jaxprs_in_params

import dsbo_jax as dsbo
from dsbo_jax import schedules
from dsbo_jax.common import cpu
from dsbo_jax.driver import plan, scan
from dsbo_jax.driver.divergence import Monitor
from dsbo_jax.driver.solve import _run_segment
from dsbo_jax.schedules import PolynomialDecay
from tests.reference import KEY, assert_identical

pytestmark = pytest.mark.optimized

PROBLEM = dsbo.problems.quadratic(agents=5, noise=0.5).problem
RING = dsbo.networks.ring(5)
METRICS = {"x": lambda x, y: x, "size": lambda x, y: jnp.sum(y**2)}


def run_dsbo(steps, upper=0.05, lower=0.1, key=KEY, **options):
    solver = dsbo.DSBO(PolynomialDecay(upper), PolynomialDecay(lower), 0.2)
    return dsbo.solve(PROBLEM, RING, solver, steps=steps, key=key, metrics=METRICS, **options)


@pytest.mark.parametrize(
    ("steps", "every", "expected"),
    [(0, None, [0]), (10, 4, [0, 4, 8, 10]), (8, 4, [0, 4, 8]), (3, 50, [0, 3])],
)
def test_history_has_first_periodic_and_last_steps(steps, every, expected):
    history = run_dsbo(steps, every=every).history
    assert history["step"].tolist() == expected
    assert {len(column) for column in history.values()} == {len(expected)}


def test_history_matches_state_of_shorter_run():
    sol, earlier = run_dsbo(1000), run_dsbo(370)
    assert len(sol.history["step"]) == 101
    x = np.asarray(earlier.state.x)
    np.testing.assert_allclose(earlier.x, x.mean(axis=0), rtol=1e-5)
    np.testing.assert_array_equal(sol.history["x"][37], earlier.x)
    assert sol.history["size"][37] == pytest.approx(np.sum(earlier.y**2))
    assert sol.history["consensus_error"][37] == pytest.approx(x.var(axis=0).sum(), rel=1e-4)


@given(split=st.integers(0, 450), every=st.integers(1, 500))
@example(split=101, every=3)
def test_result_is_bitwise_independent_of_splits_and_every(split, every):
    whole = run_dsbo(450, every=1)
    rest = run_dsbo(450, every=every, state=run_dsbo(split, every=every).state)
    assert_identical(rest.state.variables, whole.state.variables)
    assert_identical(rest.history, {k: v[rest.history["step"]] for k, v in whole.history.items()})


def test_large_state_is_checked_at_every_step(monkeypatch):
    unstable, options = dsbo.DSBO(0.05, 5.0), {"key": KEY, "every": 1000}
    monkeypatch.setattr(plan, "_LARGE_STATE_BYTES", 1)
    with pytest.raises(dsbo.DivergenceError) as raised:
        dsbo.solve(PROBLEM, RING, unstable, steps=1000, **options)
    monkeypatch.undo()
    last = raised.value.solution
    assert last.state.step == raised.value.step - 1
    expected = dsbo.solve(PROBLEM, RING, unstable, steps=last.state.step, **options)
    np.testing.assert_allclose(last.state.y, expected.state.y, rtol=1e-4)


@pytest.mark.parametrize("length", [7, cpu._LARGE_ARRAY_SIZE + 7])
def test_monitor_detects_extreme_entry_at_any_index(length):
    entries = {"low": -5, "high": 3, "nan": np.nan, "infinite": -np.inf}
    for index in (0, length // 2, -1):
        mask = np.arange(length) == index % length
        variables = {name: np.where(mask, entry, 0.5) for name, entry in entries.items()}
        assert jax.jit(Monitor.init)(variables, False).scales.tolist() == [3, np.inf, 5, np.inf]


@pytest.mark.parametrize("make", [dsbo.DSBO, dsbo.Composed])
def test_optimization_barriers_do_not_change_result(make, monkeypatch):
    def run_and_inspect():
        # A new metric forces a new compilation.
        options = {"steps": 9, "key": KEY, "metrics": {"x": lambda x, y: x}}
        run = jax.jit(lambda: dsbo.solve(PROBLEM, RING, make(0.05, 0.1), **options).x)
        return run(), "optimization_barrier" in str(run.trace().jaxpr)

    expected, small_has_barrier = run_and_inspect()
    monkeypatch.setattr(cpu, "_LARGE_ARRAY_SIZE", 1)
    actual, large_has_barrier = run_and_inspect()
    assert (small_has_barrier, large_has_barrier) == (False, jax.default_backend() == "cpu")
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_history_is_independent_of_buffer_limits(monkeypatch):
    monkeypatch.setattr(scan, "_MAX_RECORD_BYTES", 1)
    monkeypatch.setattr(plan, "_MAX_DRAWN_BYTES", 1)
    solver, metrics = (
        dsbo.DSBO(PolynomialDecay(0.05), PolynomialDecay(0.1), 0.2),
        {"x": lambda x, y: x},
    )
    sol = dsbo.solve(PROBLEM, RING, solver, steps=50, key=KEY, every=7, metrics=metrics)
    np.testing.assert_allclose(sol.history["x"], run_dsbo(50, every=7).history["x"], atol=1e-5)


def test_new_seeds_constants_data_and_steps_do_not_recompile(caplog):
    def lower(x, y, row):
        return (y - x * row) ** 2

    def upper(x, y, _):
        return (y - 1) ** 2

    def compute_final_x(n):
        data = dsbo.Shards.stacked(np.random.default_rng(n).uniform(size=(5, 3)))
        solver = dsbo.DSBO(PolynomialDecay(0.01 * (1 + n), 10 + n), 0.1, 1)
        problem = dsbo.Problem(upper, lower, 0.0, 0.0, None, data)
        return float(dsbo.solve(problem, RING, solver, steps=20 + n, key=jax.random.key(n)).x)

    with jax.log_compiles():
        results = {compute_final_x(0)}
        assert "Compiling" in caplog.text
        caplog.clear()
        results |= {compute_final_x(n) for n in range(1, 20)}
    assert "Compiling" not in caplog.text
    assert len(results) == 20


def test_executable_size_and_memory_are_independent_of_rows_and_steps():
    def lower_solve(rows, steps):
        data = dsbo.Shards.stacked((np.ones((5, rows, 3)), np.ones((5, rows))))
        solver, problem = dsbo.DSBO(0.1, 0.1), dsbo.problems.hyperparameters(data, data)
        return jax.jit(lambda p: dsbo.solve(p, RING, solver, steps=steps, key=KEY).x).lower(problem)

    small, large = lower_solve(10, 1000), lower_solve(100_000, 1000)
    assert len(large.as_text()) < 1.02 * len(small.as_text())
    short, long = (p.compile().memory_analysis() for p in (small, lower_solve(10, 10**9)))
    assert long.temp_size_in_bytes < short.temp_size_in_bytes + 2 * plan._MAX_DRAWN_BYTES


def test_step_size_gradient_matches_finite_difference(float64):
    problem = dsbo.problems.quadratic(agents=5, noise=0.5).problem

    @jax.jit
    def compute_squared_norm(upper):
        solver = dsbo.DSBO(PolynomialDecay(upper), 0.1)
        return jnp.sum(dsbo.solve(problem, RING, solver, steps=250, key=KEY).x ** 2)

    difference = float(compute_squared_norm(0.010001) - compute_squared_norm(0.009999)) / 2e-6
    assert jax.grad(compute_squared_norm)(0.01) == pytest.approx(difference, rel=1e-5)


def test_gradient_memory_is_sublinear_in_steps():
    def count_temporary_bytes(steps):
        gradient = jax.jit(jax.grad(lambda upper: run_dsbo(steps, upper=upper, every=steps).x[0]))
        return gradient.lower(0.01).compile().memory_analysis().temp_size_in_bytes

    assert count_temporary_bytes(10**6) < 12 * count_temporary_bytes(10**4)


def test_jaxpr_is_nested_scan():
    def list_loop_paths(jaxpr):
        inner = [(e.primitive.name, j) for e in jaxpr.eqns for j in jaxprs_in_params(e.params)]
        paths = [
            [name] * (name in ("scan", "while")) + path
            for name, j in inner
            for path in list_loop_paths(j)
        ]
        return paths or [[]]

    assert max(list_loop_paths(jax.make_jaxpr(lambda: run_dsbo(1000).x)().jaxpr), key=len) == [
        "scan",
        "scan",
    ]


def test_user_state_and_x0_are_not_donated():
    x0 = jnp.ones(4)
    state = solve_with(dataclasses.replace(PROBLEM, x0=x0)).state
    first, second = (
        dsbo.solve(PROBLEM, RING, dsbo.DSBO(0.1, 0.1), steps=30, key=KEY, state=state)
        for _ in range(2)
    )
    assert_identical(first.x, second.x)
    assert x0.sum() == 4


def test_executable_is_released_with_its_losses():
    def compile_and_reference():
        problem = dsbo.Problem(lambda x, y, _: y**2, compute_tracking_loss, 0.0, 0.0)
        solve_with(problem)
        return weakref.ref(next(reversed(_run_segment._cache.values())))

    program = compile_and_reference()
    gc.collect()
    assert program() is None


class Interrupting(dsbo.DSBO):
    def step(self, state, t, oracle, network):
        jax.debug.callback(lambda t: os.kill(os.getpid(), signal.SIGINT) if t == 20 else None, t)
        return super().step(state, t, oracle, network)


def test_keyboard_interrupt_holds_partial_result():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    options = {"steps": 10**9, "every": 10, "key": KEY}
    with pytest.raises(KeyboardInterrupt) as raised:
        dsbo.solve(PROBLEM, RING, Interrupting(0.1, 0.1), **options)
    sol = raised.value.solution
    expected = dsbo.solve(PROBLEM, RING, dsbo.DSBO(0.1, 0.1), **options | {"steps": sol.state.step})
    np.testing.assert_allclose(sol.x, expected.x, rtol=1e-4)
    assert sol.state.step > 20

    with pytest.raises(KeyboardInterrupt) as raised:
        dsbo.sweep(PROBLEM, RING, lambda: Interrupting(0.1, 0.1), {}, **options)
    assert raised.value.table["step"][:3].tolist() == [0, 10, 20]


def test_non_finite_start_is_detected():
    assert jax.jit(lambda x0: solve_with(dataclasses.replace(PROBLEM, x0=x0)).diverged)(
        jnp.full(4, jnp.inf)
    )
    with pytest.raises(ValueError, match="x0 is not finite after the projection"):
        solve_with(dataclasses.replace(PROBLEM, projection=lambda x: x / jnp.linalg.norm(x)))


def test_divergence_sets_flag_under_jit_and_vmap():
    batch = jax.jit(jax.vmap(lambda lower: run_dsbo(300, lower=lower, every=100)))(
        jnp.array([0.1, 3.0])
    )
    assert batch.diverged.tolist() == [False, True]
    np.testing.assert_allclose(batch.x[0], run_dsbo(300).x, atol=1e-5)
    assert np.isnan(batch.x[1]).all()
    assert np.isnan(batch.history["size"][1]).tolist() == [False, True, True, True]


def test_counts_are_exact_above_32_bits():
    wide = dsbo.Problem(lambda x, y, _: x @ y, lambda x, y, _: y @ y, *np.zeros((2, 2**15)))

    def compute_history():
        solver = dsbo.DSBO(0.1, 0.1)
        return dsbo.solve(wide, dsbo.networks.ring(2), solver, steps=513, key=KEY).history

    assert compute_history()["bits_sent"][-1] == 513 * 32 * 2**18 > 2**32
    assert jax.jit(compute_history)()["bits_sent"][-1] == pytest.approx(513 * 32 * 2**18)


def test_finite_growth_is_detected_for_any_every():
    with pytest.raises(dsbo.DivergenceError, match=r"by step \d+00: [xyzm] grew to") as raised:
        run_dsbo(10**9, lower=0.24, every=10**9)
    error = pickle.loads(pickle.dumps(raised.value))
    last_valid = error.solution
    assert last_valid.state.step == error.step - 100
    assert_identical(last_valid.x, run_dsbo(last_valid.state.step, lower=0.24).x)
    assert not run_dsbo(
        last_valid.state.step + 50, upper=0, lower=0.01, state=last_valid.state
    ).diverged


def test_nan_in_last_step_raises():
    solver = dsbo.DSBO(lambda t: jnp.where(t == 129, jnp.nan, 0.01), 0.1)
    with pytest.raises(dsbo.DivergenceError, match="step 130: x stopped being finite") as raised:
        dsbo.solve(PROBLEM, RING, solver, steps=130, key=KEY, every=10)
    assert raised.value.solution.history["step"][-1] == 120


def compute_target_loss(x, y, target):
    return (y - target) ** 2 / 2


def compute_tracking_loss(x, y, _):
    return (y - x) ** 2 / 2


def compute_delayed_step_size(t):
    return jnp.where(t < 250, 0.0, 0.1)


@pytest.mark.parametrize("unit", [1e-15, 1.0, 1e15])
@pytest.mark.parametrize("start", [0.0, 1e-20])
def test_stable_run_is_not_flagged_at_any_scale(unit, start):
    problem = dsbo.Problem(
        compute_target_loss,
        compute_tracking_loss,
        start,
        0.0,
        dsbo.Shards.stacked(np.full((5, 1), unit)),
    )
    sol = dsbo.solve(
        problem,
        RING,
        dsbo.DSBO(compute_delayed_step_size, compute_delayed_step_size, 1),
        steps=5000,
        key=KEY,
    )
    assert sol.x == pytest.approx(unit, rel=1e-3, abs=0)


def test_optax_schedule_works_as_step_size():
    decay = optax.exponential_decay(0.05, 100, 0.5)
    actual, expected = (
        dsbo.solve(PROBLEM, RING, dsbo.DSBO(schedule, 0.1), steps=200, key=KEY).x
        for schedule in (decay, lambda t: 0.05 * 0.5 ** (t / 100))
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_paper_schedules_match_closed_forms():
    nonconvex, pl = schedules.nonconvex(4, 400, scale=3), schedules.polyak_lojasiewicz(0.5, 20)
    assert [float(s(7)) for s in nonconvex.values()] == pytest.approx([0.3, 0.1, 0.1])
    assert [float(s(30)) for s in pl.values()] == pytest.approx([2 / (0.5 * 50), 0.4, 0.4])


def test_legacy_key_gives_same_run():
    assert_identical(run_dsbo(20, key=jax.random.PRNGKey(7)).x, run_dsbo(20).x)


def test_progress_bar_is_opt_in(capsys):
    run_dsbo(300)
    assert capsys.readouterr().err == ""
    run_dsbo(300, progress=True)
    assert "300/300" in capsys.readouterr().err


def test_continuing_with_another_traced_key_sets_diverged():
    state = run_dsbo(10).state
    diverged = jax.jit(lambda key: run_dsbo(20, key=key, state=state).diverged)
    assert [diverged(KEY), diverged(jax.random.key(8))] == [False, True]


def solve_with(problem=PROBLEM, network=RING, solver=None, **options):
    return dsbo.solve(problem, network, solver or dsbo.DSBO(0.1, 0.1), steps=20, key=KEY, **options)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: run_dsbo(20, key=jax.random.key(8), state=run_dsbo(10).state), "another key"),
        (lambda: run_dsbo(5, state=run_dsbo(10).state), "pass steps=15"),
        (lambda: run_dsbo(20, state=run_dsbo(10)), r"solution's \.state"),
        (lambda: run_dsbo(-1), "steps must be at least 0"),
        (lambda: run_dsbo(2**31), "the limit is"),
        (lambda: run_dsbo(10, every=0), "every must be at least 1"),
        (lambda: run_dsbo(10, key=3), "key must be a single PRNG key"),
        (lambda: dsbo.DSBO(-1, 0.1), "upper_step must be at least 0"),
        (lambda: dsbo.DSBO(1, 0.1, 2), "averaging must be .* at most 1"),
        (lambda: solve_with(network=dsbo.networks.ring(6)), "5 agents, but the network has 6"),
        (lambda: solve_with(network=RING.W), "network must be an instance of Network"),
        (lambda: solve_with(metrics={"samples": min}), "already has 'samples'"),
        (
            lambda: solve_with(solver=dsbo.DenseDSBO(1, 1, 1, 1, 1, 1), state=run_dsbo(10).state),
            "another solver",
        ),
        (
            lambda: solve_with(
                dsbo.Problem(compute_tracking_loss, compute_tracking_loss, np.ones(2), np.ones(2))
            ),
            r"upper loss must return a scalar.*shape \(2,\)",
        ),
    ],
)
def test_invalid_arguments_raise_with_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_import_changes_no_config_and_loads_no_heavy_module():
    program = """
import sys, jax
before = dict(jax.config.values)
import dsbo_jax
assert before.items() <= jax.config.values.items()
assert not {"pandas", "matplotlib", "sklearn", "orbax"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 2)  # This raises once a backend has started.
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_metric_may_hold_a_method_of_a_library_object():
    unpack, vector = PROBLEM.spaces[0].unpack, dsbo.Vector(jnp.arange(4.0))
    metric = jax.tree_util.Partial(lambda unpack, x, y: unpack(vector) + 0 * x, unpack)
    options = {"steps": 1, "key": KEY, "metrics": {"constant": metric}}
    history = dsbo.solve(PROBLEM, RING, dsbo.DSBO(0.05, 0.1), **options).history
    np.testing.assert_array_equal(history["constant"][-1], np.arange(4))
