"""`DSBO` and `evaluate` against known solutions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_svmlight_file

import dsbo_jax as dsbo
from dsbo_jax.schedules import PolynomialDecay
from tests.reference import KEY, Agents, compute_relative_error


@pytest.fixture
def build_australian(data_directory):
    features, labels = load_svmlight_file(str(data_directory / "australian_scale"))
    halves = [(features.toarray()[k::2][:340], labels[k::2][:340]) for k in (0, 1)]
    return lambda: dsbo.problems.hyperparameters(*(dsbo.Shards.split(h, 20, 4) for h in halves))


@pytest.mark.parametrize(("x64", "tolerance"), [(True, 1e-8), (False, 1e-6)])
def test_evaluate_matches_reference_values(build_australian, x64, tolerance):
    with jax.enable_x64(x64):
        exact = dsbo.evaluate(build_australian(), np.zeros(14))
        actual = [exact.value, exact.hypergradient_norm, *exact.hypergradient[:3]]
    expected = [0.62468417, 0.06260170, 0.00301170, 0.00296606, 0.00347981]
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)


def test_dsbo_reaches_reference_minimum(build_australian):
    problem, solver = build_australian(), dsbo.DSBO(*map(PolynomialDecay, (1.0, 0.1, 0.1)))
    sol = dsbo.solve(problem, dsbo.networks.ring(20), solver, steps=20_000, key=KEY)
    assert -1e-6 < dsbo.evaluate(problem, sol.x).value - 0.34982945 < 1e-4


def test_hypergradient_uses_inverse_of_mean_hessian():
    problem = dsbo.Problem(
        upper=lambda x, y, _: y,
        lower=lambda x, y, hessian: hessian * y**2 / 2 - x * y,
        x0=0.0,
        y0=0.0,
        lower_data=dsbo.Shards([np.array([1.0]), np.array([9.0])]),
    )
    assert dsbo.evaluate(problem, 0.0).hypergradient == pytest.approx(0.2)
    sol = dsbo.solve(problem, dsbo.networks.ring(2), dsbo.DSBO(0, 1e-3), steps=5000, key=KEY)
    np.testing.assert_allclose(sol.state.variables.m.shared, 0.2, rtol=0.01)


def test_decaying_step_sizes_remove_bias():
    problem, x, y = dsbo.problems.quadratic()
    network = dsbo.networks.ring(8)
    decaying = dsbo.DSBO(*(PolynomialDecay(a, 500, power=1) for a in (0.1, 0.1, 0.5)))
    constant = dsbo.DSBO(*(PolynomialDecay(a, 500, power=0) for a in (0.1, 0.1, 0.5)))
    biased, early, late = (
        dsbo.solve(problem, network, solver, steps=steps, key=KEY)
        for solver, steps in ((constant, 10_000), (decaying, 10_000), (decaying, 100_000))
    )
    assert compute_relative_error(biased.x, x) > 1e-2
    assert compute_relative_error(late.x, x) < min(2e-3, compute_relative_error(early.x, x) / 5)
    assert compute_relative_error(late.y, y) < 3e-3


@given(seed=st.integers(0, 10**6), heterogeneity=st.floats(0, 3))
def test_hypergradient_vanishes_at_closed_form_solution(seed, heterogeneity):
    with jax.enable_x64():
        problem, x, y = dsbo.problems.quadratic(heterogeneity=heterogeneity, seed=seed)
        exact = dsbo.evaluate(problem, x)
        assert exact.hypergradient_norm < 1e-10
        np.testing.assert_allclose(exact.y, y, atol=1e-10)


def test_hypergradient_matches_finite_differences(float64):
    problem = Agents().problem
    values = [
        [dsbo.evaluate(problem, problem.x0 + sign * shift).value for sign in (1, -1)]
        for shift in 1e-5 * np.eye(2)
    ]
    differences = np.subtract(*np.transpose(values)) / 2e-5
    np.testing.assert_allclose(
        dsbo.evaluate(problem, problem.x0).hypergradient, differences, rtol=1e-7
    )


def build_scaled_problem(f_unit, g_unit, y_unit):
    """Return a problem with y* = y_unit * x and F = f_unit * x^2."""
    units = jnp.array([f_unit, g_unit, y_unit])
    upper, lower = (
        jax.tree_util.Partial(loss, units)
        for loss in (compute_scaled_upper_loss, compute_scaled_lower_loss)
    )
    return dsbo.Problem(upper, lower, 1.0, 0.0)


def compute_scaled_upper_loss(units, x, y, _):
    return units[0] * (y / units[2]) ** 2


def compute_scaled_lower_loss(units, x, y, _):
    return units[1] * jnp.cosh(y / units[2] - x)


@given(powers=st.tuples(*[st.integers(-6, 6)] * 3))
def test_evaluate_is_invariant_to_units(powers):
    f_unit, g_unit, y_unit = 10.0 ** np.array(powers)
    exact = dsbo.evaluate(build_scaled_problem(f_unit, g_unit, y_unit), 3.0)
    actual = exact.value, exact.hypergradient, exact.y
    np.testing.assert_allclose(actual, [9 * f_unit, 6 * f_unit, 3 * y_unit], rtol=1e-4)


def test_evaluate_warns_if_not_converged():
    with pytest.warns(RuntimeWarning, match="did not converge"):
        assert not dsbo.evaluate(build_scaled_problem(1.0, -1.0, 1.0), 3.0).converged
    with pytest.warns(RuntimeWarning, match="did not converge"):
        assert not dsbo.evaluate(build_scaled_problem(1.0, 1.0, 1.0), 3.0, max_steps=2).converged


def test_evaluate_on_stream_requires_samples_and_key():
    problem, x, y = dsbo.problems.quadratic(noise=1.0)
    with pytest.raises(ValueError, match=r"samples=.*key="):
        dsbo.evaluate(problem, x)
    assert 0 < compute_relative_error(dsbo.evaluate(problem, x, samples=2000, key=KEY).y, y) < 0.03


def test_100_000_parameters_are_solved_matrix_free():
    target = np.linspace(1, 2, 100_000)
    problem = dsbo.Problem(
        upper=lambda x, y, t: jnp.sum((y["w"] - t) ** 2) / 2,
        lower=lambda x, y, _: jnp.sum((y["w"] - 2 * x[0].ravel()) ** 2) / 2,
        x0=[np.zeros((100, 1000))],
        y0={"w": np.zeros(100_000)},
        upper_data=dsbo.Shards.stacked(np.tile(target, (2, 1, 1))),
    )
    sol = dsbo.solve(problem, dsbo.networks.ring(2), dsbo.DSBO(0.03, 0.5, 1), steps=100, key=KEY)
    np.testing.assert_allclose(sol.x[0].ravel(), target / 2, rtol=1e-3)
    np.testing.assert_allclose(
        dsbo.evaluate(problem, problem.x0).hypergradient[0].ravel(), -2 * target
    )
