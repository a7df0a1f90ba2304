"""The terms of `lower_prox`, and `evaluate` under them."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import brentq
from sklearn.linear_model import Lasso
from sklearn.preprocessing import OneHotEncoder

import dsbo_jax as dsbo
from dsbo_jax import prox
from dsbo_jax.bilevel.nonconvexity import is_beyond_newton

AGENTS, ROWS = 3, 24
SHARED = {"ball": (3,), "box": (3,), "free": (1,), "groups": (3, 2), "sparse": (4,)}
PRIVATE = {"capped": (2,), "flows": (2, 3), "local": (3,)}
CAPS = np.array([0.1, 0.2, 0.3])
X = np.array([-1.5, -0.6, -1.3, 0.3, 0.1, -1.8])


def project_on_ball(x, y):
    return y * jnp.minimum(1, x[3] / jnp.linalg.norm(y))


TERMS = {
    "ball": prox.Projection(project_on_ball),
    "box": prox.Box(lambda x: -x[4], lambda x: 2 * x[4]),
    "free": None,
    "groups": prox.GroupL2(lambda x: jnp.exp(x[1])),
    "sparse": prox.L1(lambda x: jnp.exp(x[0])),
    "capped": prox.Box(high=dsbo.Private(CAPS, stacked=True)),
    "flows": prox.Simplex(lambda x: jnp.exp(x[2])),
    "local": prox.L1(lambda x: jnp.exp(x[5])),
}


def compute_error(x, y, row):
    return (row[0] @ ravel_pytree(y)[0] - row[1] * (1 + x[0] / 10)) ** 2 / 2


def generate_rows(seed):
    size = sum(np.prod(shape) for shape in (SHARED | PRIVATE).values())
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(2, AGENTS, ROWS, size))
    targets = features @ rng.normal(size=size) / 2 + rng.normal(size=features.shape[:-1])
    return [*zip(features, targets, strict=True)]


def build_problem(rows):
    y0 = {name: np.zeros(shape) for name, shape in SHARED.items()}
    y0 |= {name: dsbo.Private(np.zeros(shape)) for name, shape in PRIVATE.items()}
    data = (dsbo.Shards.stacked(level, batch_size=4) for level in rows)
    return dsbo.Problem(compute_error, compute_error, X, y0, *data, lower_prox=TERMS)


def project_on_simplex(v, total):
    bracket = v.min() - total, v.max()
    return np.maximum(
        v - brentq(lambda s: np.maximum(v - s, 0).sum() - total, *bracket, xtol=1e-15), 0
    )


def apply_reference_prox(x, v, step):
    def shrink(v, norm, weight):
        return v * np.maximum(1 - step * weight / np.maximum(norm, 1e-300), 0)

    flows = [[project_on_simplex(row, np.exp(x[2])) for row in rows] for rows in v["flows"]]
    return {
        "ball": v["ball"] * min(1, x[3] / np.linalg.norm(v["ball"])),
        "box": np.clip(v["box"], -x[4], 2 * x[4]),
        "capped": np.minimum(v["capped"], CAPS[:, None]),
        "flows": np.array(flows),
        "free": v["free"],
        "groups": shrink(v["groups"], np.linalg.norm(v["groups"], axis=1)[:, None], np.exp(x[1])),
        "local": shrink(v["local"], abs(v["local"]), np.exp(x[5])),
        "sparse": shrink(v["sparse"], abs(v["sparse"]), np.exp(x[0])),
    }


def solve_reference(x, rows, y=None):
    """Return F(x) and y*(x), by proximal gradient descent in float64."""
    shapes = dict(sorted((SHARED | PRIVATE).items()))
    ends = np.cumsum([np.prod(shape) for shape in shapes.values()])

    def compute_residuals(y, level):
        parts = [np.broadcast_to(y[name], (AGENTS, *shape)) for name, shape in shapes.items()]
        weights = np.hstack([part.reshape(AGENTS, -1) for part in parts])
        return np.matvec(level[0], weights) - level[1] * (1 + x[0] / 10)

    y = y or {name: np.zeros((AGENTS,) * (name in PRIVATE) + shapes[name]) for name in shapes}
    for _ in range(2000):
        gradients = np.vecmat(compute_residuals(y, rows[1]), rows[1][0]) / ROWS
        stepped, previous = {}, y
        for name, part in zip(shapes, np.split(gradients, ends[:-1], axis=1), strict=True):
            part = part.reshape(AGENTS, *shapes[name])
            stepped[name] = y[name] - 0.4 * (part if name in PRIVATE else part.mean(axis=0))
        y = apply_reference_prox(x, stepped, 0.4)
        if max(abs(y[name] - previous[name]).max() for name in y) < 1e-13:
            return np.mean(compute_residuals(y, rows[0]) ** 2) / 2, y
    raise AssertionError("The reference did not converge.")


def differentiate_reference(x, rows, y):
    pairs = [
        [solve_reference(x + s * step, rows, y)[0] for s in (1, -1)]
        for step in 1e-5 * np.eye(len(x))
    ]
    return np.subtract(*np.transpose(pairs)) / 2e-5


@pytest.mark.parametrize("seed", range(4))
def test_evaluate_matches_finite_differences_with_exact_zeros_and_bounds(seed):
    rows = generate_rows(seed)
    result, (value, y) = dsbo.evaluate(build_problem(rows), X), solve_reference(X, rows)
    gradient = differentiate_reference(X, rows, y)
    assert result.converged
    assert result.value == pytest.approx(value, rel=1e-5)
    assert_allclose(result.hypergradient, gradient, rtol=1e-4, atol=1e-5 * abs(gradient).max())
    for name, expected in y.items():
        assert_allclose(result.y[name], expected, atol=2e-5)
        assert_array_equal(result.y[name] == 0, expected == 0)
    assert_array_equal(
        result.y["capped"] == np.float32(CAPS[:, None]), y["capped"] == CAPS[:, None]
    )
    assert (
        np.float32(-X[4]) <= result.y["box"].min() <= result.y["box"].max() <= np.float32(2 * X[4])
    )


def test_padded_agents_on_a_mesh_change_nothing():
    rows = generate_rows(0)
    result = dsbo.evaluate(build_problem(rows), X, mesh=dsbo.device_mesh(2))
    gradient = differentiate_reference(X, rows, solve_reference(X, rows)[1])
    assert result.converged
    assert_allclose(result.hypergradient, gradient, atol=1e-4 * abs(gradient).max())


def compute_distance(x, y, _):
    return jnp.sum((y - x) ** 2) / 2


def test_evaluate_is_differentiable_twice_under_jit():
    """With y = (2 - w, 0, w - 3) for w = exp(x), F is (2 - w)^2 + (w - 3)^2."""
    problem = dsbo.Problem(
        lambda x, y, _: y @ y,
        lambda x, y, _: compute_distance(jnp.array([2.0, 0.5, -3.0]), y, None),
        0.0,
        np.zeros(3),
        lower_prox=prox.L1(jnp.exp),
    )

    def compute_results(x):
        result = dsbo.evaluate(problem, x)
        return jnp.array([result.value, result.hypergradient, *result.y])

    assert_allclose(jax.jit(jax.jacrev(compute_results))(0.0), [-6, -2, -1, 0, 1], atol=1e-5)


def bisect_simplex(x, y):
    low, high = y.min() - 1, y.max()
    for _ in range(25):
        middle = jax.lax.stop_gradient(low + high) / 2
        is_low = jnp.maximum(y - middle, 0).sum() > 1
        low, high = jnp.where(is_low, middle, low), jnp.where(is_low, high, middle)
    return jnp.maximum(y - middle, 0)


def test_projection_with_a_wrong_derivative_is_named():
    x, term = np.array([1.0, 1.2, 0.1]), prox.Projection(bisect_simplex)
    problem = dsbo.Problem(lambda x, y, _: y[0], compute_distance, x, 0 * x, lower_prox=term)
    with pytest.warns(dsbo.ConvergenceWarning, match="custom_jvp"):
        assert not dsbo.evaluate(problem, x).converged


decompose = jax.jit(lambda v: prox.Simplex(2.0).decompose(None, v, 0 * v))


@given(
    seed=st.integers(0, 1000), offset=st.sampled_from([0, 1e4]), scale=st.sampled_from([0, 1, 100])
)
def test_simplex_projection_matches_root_finding(seed, offset, scale):
    v = np.float32(offset + scale * np.random.default_rng(seed).normal(size=7))
    point, shift = decompose(v)
    assert_allclose(point, project_on_simplex(np.float64(v) - offset, 2), atol=1e-6)
    assert_allclose(point + shift, v, rtol=1e-6, atol=1e-6)


def test_projection_has_a_finite_derivative_at_the_center_of_a_ball():
    def project(x, v):
        return prox.Projection(project_on_ball).decompose(x, v, v)[0]

    in_x, in_v = jax.jit(jax.jacrev(project, (0, 1)))(X, np.zeros(2))
    assert_array_equal(in_x, 0)
    assert_array_equal(in_v, np.eye(2))


@pytest.mark.parametrize(
    ("build_term", "message"),
    [
        (lambda: prox.L1(-1), "weight must be .* at least 0, not -1"),
        (lambda: prox.Box(np.nan, 1), "low must be"),
        (lambda: prox.Box(1, 0), "low <= high"),
        (lambda: prox.Box([0, 5], [1, 2]), "low <= high"),
        (lambda: prox.Projection(optax.projections.projection_simplex), r"takes \(x, y\)"),
        (lambda: prox.Simplex("1"), "total must be"),
        (lambda: jnp.abs, "Wrap a projection"),
        (lambda: prox.L1, "Wrap a projection"),
        (lambda: {"a": prox.L1(1)}, "prefix of y0"),
        (lambda: prox.L1(np.ones(5)), r"weight must broadcast to the shape .*\(5,\)"),
        (lambda: prox.Projection(lambda x, y: y), "cannot span shared and private"),
        (lambda: {"a": prox.Projection(lambda x, y: y[0]), "b": None}, "must return the shape"),
        (lambda: {"a": prox.L1(lambda x: x[1]), "b": None}, "same for every agent"),
        (lambda: prox.L1(dsbo.Private(np.ones(2), stacked=True)), "same for every agent"),
        (lambda: prox.L1(dsbo.Private(np.ones(3), stacked=True)), "the 2 agents"),
    ],
)
def test_invalid_term_is_rejected(build_term, message):
    x0, y0 = (0.0, dsbo.Private(0.0)), {"a": np.zeros(3), "b": dsbo.Private(np.zeros(3))}
    data = dsbo.Shards.stacked(np.zeros((2, 4)))
    with pytest.raises(ValueError, match=message):
        dsbo.Problem(compute_distance, compute_distance, x0, y0, data, lower_prox=build_term())


def test_start_in_a_concave_region_reaches_the_minimum():
    """The model at y0 is unbounded. The nearest minimum is a root of y^3 - y + 0.375."""
    problem = dsbo.Problem(
        lambda x, y, _: y, lambda x, y, _: y**4 / 4 - y**2 / 2, 0.375, 0.55, lower_prox=prox.L1(abs)
    )
    result = dsbo.evaluate(problem, 0.375)
    assert result.converged
    assert result.y == pytest.approx((13**0.5 - 1) / 4, rel=1e-4)


VECTOR = np.array([-3.0, 3.0])
PARTLY_FROZEN = {"a": VECTOR, "b": dsbo.Frozen(VECTOR)}
LAYER = eqx.tree_at(
    lambda v: v.weight, eqx.nn.Linear(2, 1, False, key=jax.random.key(0)), VECTOR[None]
)
DEVICE_BOUND = jnp.ones(2)


@pytest.mark.parametrize(
    ("y0", "build_term", "expected"),
    [
        (VECTOR, lambda: prox.Box([0, None], [None, 2]), [0, 2]),
        (VECTOR, lambda: prox.Box(0, DEVICE_BOUND), [0, 1]),
        ({"a": VECTOR}, lambda: prox.L1([1, 2]), [-2, 1]),
        ({"a": VECTOR, "b": -4.0}, lambda: prox.Box({"a": 0, "b": None}, 1), [0, 1, -4]),
        (PARTLY_FROZEN, lambda: prox.L1({"a": 1, "b": None}), [-2, 2]),
        (PARTLY_FROZEN, lambda: prox.L1({"a": 1, "b": 0}), [-2, 2]),
        (PARTLY_FROZEN, lambda: jax.tree.map(lambda _: prox.L1(1), PARTLY_FROZEN), [-2, 2]),
        (LAYER, lambda: prox.L1(jax.tree.map(lambda _: 1.0, LAYER)), [-2, 2]),
    ],
)
def test_term_takes_each_form_of_its_parameters_under_jit(y0, build_term, expected):
    def apply_prox():
        problem = dsbo.Problem(compute_distance, compute_distance, 0.0, y0, lower_prox=build_term())
        x, y = problem.start(problem.layout(None, 1))
        return problem.lower_term.apply_prox(x, y, 1.0).shared[0]

    assert_array_equal(jax.jit(apply_prox)(), expected)


def test_loss_that_is_convex_only_on_the_simplex_is_not_taken_for_a_network():
    def compute_loss(x, y, _):
        return compute_distance(x, y, None) - y.sum() ** 2

    problem = dsbo.Problem(compute_loss, compute_loss, *np.ones((2, 3)), lower_prox=prox.Simplex())
    assert not is_beyond_newton(problem, problem.layout(None, 1))


def test_one_hot_sparse_rows_with_an_intercept_match_scikit_learn():
    """Each group of columns sums to the intercept's, so H is singular where a group is active."""
    rng = np.random.default_rng(0)
    rows = OneHotEncoder(dtype=np.float32).fit_transform(rng.integers(2, size=(300, 6)))
    targets = rows @ rng.normal(size=12) + rng.normal(size=300)
    shards = dsbo.Shards.split((rows, targets), AGENTS)
    x = dsbo.problems.LogPenalties(np.log(0.01))
    result = dsbo.evaluate(dsbo.problems.lasso(shards, shards), x)
    expected = Lasso(0.01, tol=1e-10).fit(rows.toarray().astype(float), targets).predict(rows)
    assert result.converged
    assert_allclose(
        rows @ np.asarray(result.y.weights) + float(result.y.biases), expected, atol=1e-4
    )


def test_derivatives_through_evaluate_are_accurate_on_a_singular_face():
    rng = np.random.default_rng(9)
    rows = np.eye(2)[rng.integers(2, size=(600, 6))].reshape(2, 300, 12)
    targets = rows @ rng.normal(size=12) + rng.normal(size=(2, 300))
    shards = (dsbo.Shards.split(level, AGENTS) for level in zip(rows, targets, strict=True))
    problem = dsbo.problems.lasso(*shards)

    def predict(log_penalty):
        y = dsbo.evaluate(problem, dsbo.problems.LogPenalties(log_penalty)).y
        return rows[1] @ y.weights + y.biases

    # The path of the lasso is piecewise linear in the penalty.
    models = (Lasso(v, tol=1e-14).fit(rows[0], targets[0]) for v in (0.01001, 0.00999))
    expected = np.subtract(*(model.predict(rows[1]) for model in models)) / 0.002
    assert_allclose(jax.jit(jax.jacfwd(predict))(np.log(0.01)), expected, atol=2e-6)
