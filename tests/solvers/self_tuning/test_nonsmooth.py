"""The default solver where F is piecewise smooth. `python -m benchmarks.constrained` has more."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_diabetes
from sklearn.linear_model import lars_path

import dsbo_jax as dsbo
from tests.reference import KEY

pytestmark = pytest.mark.optimized
RING = dsbo.networks.ring(4)


def compute_error(x, y, row):
    return (row[0] @ y - row[1]) ** 2 / 2


def split_diabetes(seed):
    """Return 40 raw training rows, which a small penalty overfits, and 400 validation rows."""
    features, targets = load_diabetes(return_X_y=True, scaled=False)
    order = np.random.default_rng(seed).permutation(len(targets))
    features, targets = features - features.mean(axis=0), targets - targets.mean()
    return [(features[rows], targets[rows]) for rows in (order[40:440], order[:40])]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("x0", [0.0, 9.0, 30.0])
def test_lasso_reaches_a_minimum_of_the_exact_path(seed, x0):
    """From x0 = 9 on, y is 0 and F is flat."""
    validation, training = split_diabetes(seed)
    data = (dsbo.Shards.split(rows, 4) for rows in (validation, training))
    term = dsbo.prox.L1(jnp.exp)
    problem = dsbo.Problem(compute_error, compute_error, x0, np.zeros(10), *data, lower_prox=term)
    solution = dsbo.solve(problem, RING, key=KEY)

    knots, _, path = lars_path(*training, method="lasso")
    penalties = np.exp(float(solution.x) + np.array([0, -0.03, 0.03]))
    weights = np.array([np.interp(-penalties, -knots, row) for row in path])
    errors = np.mean((validation[0] @ weights - validation[1][:, None]) ** 2, axis=0)
    assert solution.converged
    assert errors[0] <= min(1.0001 * errors.min(), 0.9 * np.mean(validation[1] ** 2))
    assert_allclose(solution.y, weights[:, 0], atol=1e-3 * abs(weights).max())
    is_clear = (weights == 0).all(axis=1) | (weights != 0).all(axis=1)
    assert_array_equal((solution.y == 0)[is_clear], (weights[:, 0] == 0)[is_clear])


def compute_cost(center, x, y, _):
    return jnp.sum((x - center) ** 2) / 2 + 3 * y.sum()


def compute_excess_error(normals, x, y, _):
    return jnp.sum((y - normals @ x) ** 2)


@pytest.mark.parametrize("seed", range(6))
def test_minimum_on_rotated_kinks_and_a_bound(seed):
    """y is max(A x, 0) for every agent. Multipliers inside (0, 3) put the minimum where A x = 0."""
    rng = np.random.default_rng(seed)
    minimum, normals = np.r_[1, rng.uniform(-0.5, 0.5, 4)], rng.normal(size=(3, 5))
    normals -= np.outer(normals @ minimum, minimum) / (minimum @ minimum)
    center = minimum + rng.uniform(0.5, 2.5, 3) @ normals + np.eye(5)[0]
    problem = dsbo.Problem(
        Partial(compute_cost, center),
        Partial(compute_excess_error, normals),
        rng.normal(size=5),
        dsbo.Private(np.zeros(3)),
        projection=Partial(jnp.minimum, 1.0),
        lower_prox=dsbo.prox.Box(low=0),
    )
    solution = dsbo.solve(problem, RING, key=KEY)
    assert solution.converged
    assert_allclose(solution.x, minimum, atol=0.03)
    assert solution.y.min() >= 0


def compute_polynomial(coefficients, x, y, _):
    return jnp.sum(coefficients * jnp.stack([y, y**2, y**4]))


def compute_distance(x, y, _):
    return jnp.sum((y - x) ** 2) / 2


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("low", "first", "others", "expected"),
    [
        (-50, (0, -2, 1), (0, 10, 0), 1),
        (0, (-1, 0.5, 0), (1, 0.5, 0), 1),
        (0, (-0.1, 0.5, 0), (1, 0.5, 0), 0.1),
    ],
    ids=["saddle", "edge of a flat region", "short descent past the edge"],
)
def test_start_with_no_gradient_is_left_along_its_only_descent_direction(
    seed, low, first, others, expected
):
    upper = Partial(compute_polynomial, np.float32([first] + [others] * 5).T)
    term = dsbo.prox.Box(low, 50)
    problem = dsbo.Problem(upper, compute_distance, *np.zeros((2, 6)), lower_prox=term)
    solution = dsbo.solve(problem, RING, key=jax.random.key(seed))
    assert solution.converged
    assert_allclose(abs(solution.y), expected * np.eye(6)[0], atol=0.01)
