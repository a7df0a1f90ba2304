"""`converged=True` means a local minimum. `python -m benchmarks random-problems` tries 200 more."""

import dataclasses
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.tree_util import Partial
from scipy.optimize import linprog, minimize
from scipy.stats import ortho_group

import dsbo_jax as dsbo
from tests.reference import KEY

RING, SIZE = dsbo.networks.ring(2), 5


def solve_quietly(problem):
    """Return the solution, and the text of its warning or else an empty string."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        solution = dsbo.solve(problem, RING, key=KEY)
    return solution, "".join(str(warning.message) for warning in caught)


def compute_distance(x, y, _):
    return jnp.sum((y - x) ** 2)


def compute_residual_loss(matrix, target, weights, x, y, _):
    """Weight squares, fourth powers, absolute values and a constant, all in one compilation."""
    residuals = matrix @ y - target
    terms = [jnp.sum(residuals**2), residuals[0] ** 2, residuals[0] ** 4, jnp.abs(residuals).sum()]
    return weights @ jnp.stack([*terms, 1.0])


def build_problem(matrix, target, weights=(1, 0, 0, 0, 0), projection=None):
    """Return a problem with y*(x) = x that starts at 0. Short matrices are padded with zeros."""
    missing = 4 * SIZE - len(matrix)
    arrays = np.pad(matrix, [(0, missing), (0, 0)]), np.pad(target, (0, missing)), weights
    upper = Partial(compute_residual_loss, *map(np.float32, arrays))
    return dsbo.Problem(upper, compute_distance, *np.zeros((2, SIZE)), projection=projection)


def build_valley(seed, condition_number):
    """Return rotated least squares whose flattest direction holds most of the decrease."""
    rng = np.random.default_rng(seed)
    axes = ortho_group.rvs(SIZE, random_state=rng)
    matrix = np.geomspace(1, condition_number**0.5, SIZE)[:, None] * axes
    return matrix, np.r_[1, 0.1 * rng.normal(size=SIZE - 1)]


@given(
    seed=st.integers(0, 1000),
    power=st.floats(0, 7),
    offset=st.sampled_from([0, 1, -1e3, 1e4]),
)
def test_rotated_valley_is_solved_under_any_offset(seed, power, offset):
    matrix, target = build_valley(seed, 10**power)
    solution, _ = solve_quietly(build_problem(matrix, target, (1, 0, 0, 0, offset)))
    assert solution.converged
    assert np.sum((matrix @ np.float64(solution.x) - target) ** 2) < 1e-3 * np.sum(target**2)


@given(seed=st.integers(0, 1000), depth=st.sampled_from([1e-3, 0.1, 1]))
def test_saddle_is_escaped(seed, depth):
    """F is r^4 - depth r^2 along one rotated axis, and convex along the others."""
    axes = ortho_group.rvs(SIZE, random_state=seed)
    solution, _ = solve_quietly(build_problem(axes, np.zeros(SIZE), (1, -1 - depth, 1, 0, 0)))
    assert solution.converged
    assert abs(axes[0] @ solution.x) == pytest.approx((depth / 2) ** 0.5, rel=0.03)


def test_offset_that_hides_the_objective_is_named():
    solution, message = solve_quietly(build_problem(np.eye(SIZE), np.ones(SIZE), (1, 0, 0, 0, 1e9)))
    assert not solution.converged
    assert "constant offset" in message
    np.testing.assert_allclose(solution.x, 1, atol=0.02)


@given(seed=st.integers(0, 1000))
def test_absolute_error_is_solved(seed):
    rng, count = np.random.default_rng(seed), 4 * SIZE
    matrix, target = rng.uniform(size=(count, 1)) ** np.arange(SIZE), rng.normal(size=count)
    costs, bounds = np.r_[np.zeros(SIZE), np.ones(2 * count)], [(None, None)] * SIZE
    equations = np.c_[matrix, np.eye(count), -np.eye(count)]
    minimum = linprog(
        costs, A_eq=equations, b_eq=target, bounds=bounds + [(0, None)] * 2 * count
    ).fun
    solution, message = solve_quietly(build_problem(matrix, target, (0, 0, 0, 1, 0)))
    gap = (np.abs(matrix @ solution.x - target).sum() - minimum) / (np.abs(target).sum() - minimum)
    assert solution.converged, message
    assert gap < 1e-3


def project_on_host(x):
    """Project `x` onto the L1 ball, through a callback that has no derivative."""

    def project_array(v):
        sizes = np.sort(np.abs(v))[::-1]
        shift = max(0, np.max((np.cumsum(sizes) - 1) / np.arange(1, len(v) + 1)))
        return (np.sign(v) * np.maximum(np.abs(v) - shift, 0)).astype(v.dtype)

    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return jax.pure_callback(project_array, shape, x, vmap_method="sequential")


PROJECTIONS = {
    "l1_ball": optax.projections.projection_l1_ball,
    "l1_ball_on_host": project_on_host,
    "l2_ball": optax.projections.projection_l2_ball,
}


def apply_projection(index, x):
    return jax.lax.switch(index, list(PROJECTIONS.values()), x)


def select_projection(name):
    """Return the projection `name`. All projections share one compilation."""
    return Partial(apply_projection, np.int32(list(PROJECTIONS).index(name)))


def test_solution_on_a_sphere_has_a_normal_gradient():
    target, weights = np.array([3.0, -1.0, 0.5, 1.0, -2.0]), np.array([1.0, 10.0, 0.1, 2.0, 0.5])
    matrix = np.diag(weights**0.5)
    problem = build_problem(matrix, matrix @ target, projection=select_projection("l2_ball"))
    solution = dsbo.solve(problem, RING, steps=300, every=10, key=KEY)
    ratios = weights * (target - solution.x) / solution.x
    np.testing.assert_allclose(ratios, ratios[0], rtol=2e-2)
    assert np.linalg.norm(solution.x) == pytest.approx(1)


@pytest.mark.parametrize("name", ["l1_ball", "l1_ball_on_host"])
def test_projection_needs_no_derivative(name):
    projection = select_projection(name)
    split = np.c_[np.eye(SIZE), -np.eye(SIZE)]
    for seed in range(4):
        matrix, target = build_valley(seed, 10)

        def compute_objective(parts, matrix=matrix, target=3 * target):
            return np.sum((matrix @ split @ parts - target) ** 2)

        constraint = {"type": "ineq", "fun": lambda parts: 1 - parts.sum()}
        options = {"bounds": [(0, 1)] * 2 * SIZE, "constraints": constraint, "tol": 1e-13}
        expected = minimize(compute_objective, np.zeros(2 * SIZE), method="SLSQP", **options).x
        solution, _ = solve_quietly(build_problem(matrix, 3 * target, projection=projection))
        assert solution.converged
        np.testing.assert_allclose(solution.x, split @ expected, atol=0.01)


def test_saturated_lower_loss_is_named():
    """The best y is beyond the clip, where g has no curvature."""
    problem = dsbo.Problem(compute_distance, lambda x, y, _: (y.clip(0, 1) - 3) ** 2, 0.0, 0.5)
    with pytest.warns(dsbo.ConvergenceWarning, match="flat in some entry of y"):
        assert not dsbo.evaluate(problem, 0.0).converged


def test_wrong_derivative_at_the_start_does_not_stop_newtons_method():
    """Automatic differentiation gives this form of softplus the derivative 0 at 0, and not 1/2."""

    def compute_lower(x, y, _):
        return jnp.maximum(y, 0) + jnp.log1p(jnp.exp(-jnp.abs(y))) - 0.2 * y

    result = dsbo.evaluate(dsbo.Problem(compute_distance, compute_lower, 0.0, 0.0), 0.0)
    assert result.y == pytest.approx(np.log(0.25), rel=1e-4)


def compute_batch_loss(weight, x, y, batch):
    return (1 - weight) * jnp.mean((y - batch) ** 2) + weight * (y - batch.max()) ** 2


def test_batch_loss_is_confirmed_only_if_it_is_a_mean_over_rows():
    rows = np.random.default_rng(0).normal(1, 1, (2, 12))
    data = dsbo.Shards.stacked(rows, 3)
    build = functools.partial(dsbo.Problem, lower=compute_distance, x0=0.0, y0=0.0, upper_data=data)
    problems = (build(Partial(compute_batch_loss, np.float32(w)), batched=True) for w in (0, 1))
    (mean, _), (maximum, message) = map(solve_quietly, problems)
    assert mean.converged
    assert mean.x == pytest.approx(rows.mean(), rel=0.01)
    assert not maximum.converged
    assert "fixed set of batches" in message


def test_sorted_loader_is_named():
    """The first half of an epoch has the mean 0, and the second the mean 1."""
    rows = np.repeat(np.float32([0, 1]), 2**21)
    rows += 0.01 * np.random.default_rng(0).standard_normal(len(rows), "f4")
    data = dsbo.Loaders.split(list(rows.reshape(-1, 2**12)), 2, 256)
    problem = dsbo.Problem(lambda x, y, row: (y - row - 1) ** 2, compute_distance, 0.0, 0.0)
    solution, message = solve_quietly(dataclasses.replace(problem, upper_data=data))
    assert not solution.converged
    assert "not shuffled" in message
