"""Host callbacks of `solve`, and early stopping."""

import dataclasses
import itertools
import time

import equinox as eqx
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dsbo_jax as dsbo
from dsbo_jax.callbacks import Callback, EarlyStopping, Record
from tests.driver.test_stepper import build_counting_problem
from tests.long_run import build_arguments, lower, upper
from tests.reference import assert_identical

ARGUMENTS = build_arguments()


def run_solve(steps, *callbacks, every=7, **options):
    return dsbo.solve(**ARGUMENTS | options, steps=steps, every=every, callbacks=callbacks)


def compute_distance(x, y):
    """x passes 0.5 on its way to 1, so this has an interior minimum."""
    return abs(np.asarray(x)[0] - 0.5)


@pytest.mark.parametrize("seconds_per_call", [1e-9, 100.0])
def test_callback_gets_every_record_at_any_clock_speed(monkeypatch, seconds_per_call):
    expected, records, ticks = run_solve(45), [], itertools.count()
    monkeypatch.setattr(time, "perf_counter", lambda: seconds_per_call * next(ticks))
    actual = run_solve(45, records.append)
    monkeypatch.undo()
    assert_identical((actual.x, actual.history), (expected.x, expected.history))
    assert [record.step for record in records] == [0, 7, 14, 21, 28, 35, 42, 45]
    for index, record in enumerate(records):
        assert record.metrics == {name: v[index] for name, v in expected.history.items()}
        shorter = run_solve(record.step)
        assert_identical((record.x, record.y), (shorter.x, shorter.y))


@given(stop_index=st.integers(0, 8), every=st.integers(5, 49))
def test_true_ends_run_at_that_record(stop_index, every):
    step, steps_seen = stop_index * every, []
    callbacks = lambda r: np.bool_(r.step == step), lambda r: steps_seen.append(r.step)
    actual, expected = run_solve(10**9, *callbacks, every=every), run_solve(step, every=every)
    assert actual.state.step == steps_seen[-1] == step
    assert_identical((actual.x, actual.history), (expected.x, expected.history))


def test_non_boolean_result_does_not_end_run():
    assert run_solve(20, lambda record: 12, lambda record: record.x).state.step == 20


def test_record_keeps_its_model_state():
    records = []
    run_solve(14, records.append, problem=build_counting_problem(), metrics=None)
    assert [int(record.y[1]) for record in records] == [0, 7, 14]


def test_default_solver_reports_last_step_and_stops_without_warning():
    records = []
    solution = run_solve(None, records.append, every=20, solver=None)
    assert solution.converged
    assert [record.step for record in records] == solution.history["step"].tolist()
    assert run_solve(None, lambda record: True, every=20, solver=None).converged is False


def test_exception_in_callback_holds_solution():
    with pytest.raises(ZeroDivisionError) as raised:
        run_solve(50, lambda record: 1 / (14 - record.step))
    assert_identical(run_solve(50, state=raised.value.solution.state).x, run_solve(50).x)


def test_callback_gets_no_record_after_divergence():
    records, solver = [], dsbo.DSBO(dsbo.schedules.PolynomialDecay(0.05), 3.0)
    with pytest.raises(dsbo.DivergenceError) as raised:
        run_solve(500, records.append, solver=solver)
    assert [record.step for record in records] == raised.value.solution.history["step"].tolist()


def test_early_stopping_returns_best_point():
    history = run_solve(700).history
    distances = abs(history["x/first"] - 0.5)
    best_index = next(n for n in itertools.count() if np.argmin(distances[: n + 4]) == n)
    stopper = EarlyStopping(compute_distance, patience=3)
    for _ in range(2):
        solution = run_solve(700, stopper)
        assert solution.state.step == history["step"][best_index + 3]
        assert stopper.best_step == history["step"][best_index] > 0
        best = run_solve(stopper.best_step)
        assert_identical((solution.x, solution.y), (best.x, best.y))
        assert stopper.best_value == compute_distance(best.x, best.y)


def test_early_stopping_resumes_from_checkpoint(tmp_path):
    stopper = EarlyStopping(compute_distance, patience=4)
    expected = run_solve(700, stopper)
    for steps in (stopper.best_step + 14, 700, 700):
        resumed = EarlyStopping(compute_distance, patience=4)
        actual = run_solve(steps, resumed, checkpoint=tmp_path)
        assert_identical((actual.x, actual.y), (expected.x, expected.y))
        assert resumed.best_step == stopper.best_step
    assert_identical(actual.history, expected.history)


@given(
    values=st.lists(st.sampled_from([np.nan, 0.0, 1.0, 1.25, 2.0, 5.0]), min_size=1, max_size=12),
    patience=st.integers(1, 4),
    sign=st.sampled_from([1, -1]),
)
def test_early_stopping_matches_python_loop(values, patience, sign):
    records = [Record(step, step, None, {"m": sign * v}) for step, v in enumerate(values)]
    stopper = EarlyStopping(
        "m", patience=patience, min_delta=0.5, mode="min" if sign > 0 else "max"
    )
    stopper.start_run(records[0])
    reference, improved_at = np.inf, -1
    for step, value in enumerate(values):
        if value < reference - 0.5:
            reference, improved_at = value, step
        assert stopper(records[step]) == (step - improved_at >= patience)
    assert stopper.best_step == (-1 if np.isnan(values).all() else np.nanargmin(values))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: run_solve(9, EarlyStopping("loss")), r"metric='loss' is not a column.*x/first"),
        (lambda: run_solve(9, EarlyStopping(lambda x, y: x)), "must be one number"),
        (lambda: EarlyStopping("loss", mode="best"), "mode must be 'min' or 'max', but is 'best'"),
        (lambda: EarlyStopping("loss", patience=0), "patience must be at least 1"),
        (lambda: dsbo.solve(**ARGUMENTS, steps=9, callbacks=print), "must be a list of functions"),
        (jax.jit(lambda: run_solve(9, print).x), "callbacks=.* is not supported under jax.jit"),
    ],
)
def test_invalid_callback_raises_with_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_resumed_best_point_keeps_python_settings(tmp_path):
    problem = dataclasses.replace(
        ARGUMENTS["problem"],
        upper=lambda x, y, row: upper(x, y[0], row),
        lower=lambda x, y, row: lower(x, y[0], row),
        y0=(np.zeros(2), eqx.nn.Dropout(0.25)),
    )
    for steps in (7, 14, 21):
        stopper = EarlyStopping("consensus_error")
        solution = run_solve(steps, stopper, problem=problem, checkpoint=tmp_path)
    assert stopper.best_step == 0
    assert (type(solution.y[1].p), type(solution.y[1].inference)) == (float, bool)


def test_callback_state_is_matched_by_name_and_value(tmp_path):
    run_solve(7, Callback(), checkpoint=tmp_path)
    run_solve(14, Callback(), EarlyStopping(lambda x, y: -100.0), checkpoint=tmp_path)
    stopper = EarlyStopping(lambda x, y: x[0])
    solution = run_solve(21, stopper, Callback(), checkpoint=tmp_path)
    assert (stopper.best_step, stopper.best_value) == (7, solution.history["x/first"][1])


def test_mutating_a_record_does_not_change_the_best_point():
    def mutate_y(x, y):
        y["weights"] = None
        return 0.0

    record, stopper = Record(0, 0.0, {"weights": 1.0}, {}), EarlyStopping(mutate_y)
    stopper.start_run(record)
    stopper(record)
    assert stopper.state.point[1] == {"weights": 1.0}
    records = []
    run_solve(0, lambda record: record.metrics.clear(), records.append)
    assert records[0].metrics["step"] == 0


def test_tied_last_record_keeps_convergence_status():
    stopper = EarlyStopping(lambda x, y: 0.0, patience=1000)
    assert run_solve(None, stopper, every=20, solver=None).converged


def test_results_are_usable_under_an_explicit_mesh():
    with jax.set_mesh(mesh := jax.make_mesh((2,), ("agents",))):
        ones, sums = jax.numpy.ones(2), []
        callbacks = lambda record: sums.append(ones @ record.y), lambda r: 1 / (7 - r.step)
        with pytest.raises(ZeroDivisionError) as raised:
            run_solve(14, *callbacks, mesh=mesh)
        assert sums[-1] == ones @ raised.value.solution.y
        stepper = dsbo.Stepper(**ARGUMENTS, mesh=mesh)
        assert stepper.step(stepper.init()).step == 1
