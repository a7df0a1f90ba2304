"""A run with no solver keeps the convex method unless y is a neural network."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dsbo_jax as dsbo
from dsbo_jax.driver.default_solver import choose_solver
from tests.reference import KEY, assert_identical
from tests.solvers.alternating.test_models import OPAQUE_PROBLEM, apply_opaque_tanh

RING = dsbo.networks.ring(4)
RNG = np.random.default_rng(0)
FEATURES = RNG.normal(size=(4, 64, 2)).astype("f4")
TARGETS = np.abs(FEATURES[..., 0])
IS_NOISE = np.broadcast_to(np.arange(64, dtype="i4") % 2, (4, 64))
TRAINING = dsbo.Shards.stacked((FEATURES, np.where(IS_NOISE, -1, TARGETS), IS_NOISE), 16)
VALIDATION = dsbo.Shards.stacked((FEATURES, TARGETS), 16)


def compute_error(x, y, row):
    return (jax.nn.relu(row[0] @ y[0]) @ y[1] - row[1]) ** 2


def compute_weighted_error(x, y, row):
    return jax.nn.softmax(x)[row[2]] * compute_error(x, y, row)


WEIGHTS = RNG.normal(size=(2, 16)), RNG.normal(size=16) / 4
PROBLEM = dsbo.Problem(
    compute_error, compute_weighted_error, np.zeros(2), WEIGHTS, VALIDATION, TRAINING
)


def solve_network(**options):
    with pytest.warns(dsbo.ConvergenceWarning, match="not convex in y.*Alternating") as caught:
        sol = dsbo.solve(PROBLEM, RING, key=KEY, every=20, **options)
    assert [warning.filename for warning in caught] == [__file__]
    return sol


def test_network_is_trained_until_the_upper_loss_stops_improving():
    sol = solve_network(tolerance=0.01)
    assert sol.converged is None
    assert jax.nn.softmax(sol.x)[0] > 0.9
    predictions = np.maximum(FEATURES @ sol.y[0], 0) @ sol.y[1]
    assert np.mean((predictions - TARGETS) ** 2) < 0.02
    assert 500 < sol.state.step < 20_000
    # The answer is the point of 500 steps before the end, at which the upper loss was least.
    best_step = sol.state.step - 500
    losses, steps = sol.history["upper_loss_average"], sol.history["step"]
    assert abs(steps[np.nanargmin(losses)] - best_step) < 100
    assert not np.allclose(sol.y[1], sol.state.y[1].mean(axis=0), atol=1e-3)


def test_resumed_run_keeps_the_neural_method(tmp_path):
    expected, first = solve_network(steps=60), solve_network(steps=23, checkpoint=tmp_path)
    assert_identical(solve_network(steps=60, state=first.state).x, expected.x)
    resume = jax.jit(lambda p: dsbo.solve(p, RING, key=KEY, steps=60, state=first.state).x)
    np.testing.assert_allclose(resume(PROBLEM), expected.x, rtol=1e-3)
    assert_identical(solve_network(steps=60, checkpoint=tmp_path).x, expected.x)


@pytest.mark.filterwarnings("ignore:The run has not converged")
def test_named_resumed_or_transformed_run_keeps_the_convex_method(tmp_path):
    sol = dsbo.solve(PROBLEM, RING, dsbo.SelfTuning(), steps=1, key=KEY, checkpoint=tmp_path)
    assert sol.converged is False
    choices = [
        choose_solver(PROBLEM, RING, None, state=sol.state),
        choose_solver(PROBLEM, RING, None, checkpoint=tmp_path),
        jax.jit(lambda: choose_solver(PROBLEM, RING, None).tolerance)(),
    ]
    assert [type(v) for v in choices] == [dsbo.SelfTuning, dsbo.SelfTuning, type(None)]


@pytest.mark.parametrize(
    "lower",
    [
        # The Cauchy loss is concave at the start, far from its minimum.
        lambda x, y, row: jnp.log1p((row[0] @ y - 9 * row[0].sum()) ** 2) + 1e-3 * x * y @ y,
        # Singular and badly scaled, but convex.
        lambda x, y, row: x * (1e3 * row[0][0] * y.sum() - row[1]) ** 2,
        # Unbounded below, which the convex method reports.
        lambda x, y, row: -x * y @ y + y[0],
    ],
    ids=["cauchy", "singular", "concave"],
)
def test_convex_method_is_kept_where_newton_decides(lower):
    problem = dsbo.Problem(lambda x, y, _: y @ y, lower, 1.0, np.zeros(2), None, VALIDATION)
    assert type(choose_solver(problem, RING, None)) is dsbo.SelfTuning


def test_network_that_could_fit_a_small_sample_is_neural():
    def compute_loss(x, y, row):
        penalty = 1e-2 * (jnp.sum(y[0] ** 2) + y[1] @ y[1])
        return x * (jnp.tanh(row[0] @ y[0]) @ y[1] - row[1]) ** 2 + penalty

    features = RNG.normal(size=(4, 600, 100)).astype("f4")
    data = dsbo.Shards.stacked((features, np.sin(3 * features[..., 0])), 16)
    y0 = RNG.normal(size=(100, 512)) / 10, RNG.normal(size=512) / 20
    problem = dsbo.Problem(compute_loss, compute_loss, 1.0, y0, data, data)
    with pytest.warns(dsbo.ConvergenceWarning, match="not convex in y"):
        assert isinstance(choose_solver(problem, RING, None), dsbo.Alternating)


def test_first_order_maml_selects_the_neural_method():
    def compute_loss(x, y, slope):
        return (y - slope) ** 2

    tasks = dsbo.Shards.split(np.linspace(0.5, 1.5, 40), 4, 4)
    options = {"lower_optimizer": optax.sgd(0.1), "lower_steps": 2, "first_order": True}
    problem = dsbo.Episodic(compute_loss, compute_loss, 0.0, lambda x: x, tasks, **options)
    with pytest.warns(dsbo.ConvergenceWarning, match="The tasks are unrolled"):
        sol = dsbo.solve(problem, RING, key=KEY)
    assert sol.x == pytest.approx(1, abs=0.1)


def test_kernel_without_second_derivative_selects_finite_differences():
    with pytest.warns(dsbo.ConvergenceWarning, match="Alternating with FiniteDifference"):
        sol = dsbo.solve(OPAQUE_PROBLEM, RING, steps=10, key=KEY)
    assert np.abs(sol.x).min() > 0


def test_convex_loss_without_second_derivative_names_an_unbiased_solver():
    def compute_loss(x, y, _):
        return jnp.sum((y - x) ** 2 * np.array([1, 9]) + apply_opaque_tanh(y) / 10)

    problem = dsbo.Problem(compute_loss, compute_loss, np.zeros(2), np.ones(2))
    with pytest.raises(ValueError, match=r"directions\.FiniteDifferences"):
        dsbo.solve(problem, RING, key=KEY)
