"""`evaluate`: its convergence status, its chunks and its derivatives."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from jax.tree_util import Partial

import dsbo_jax as dsbo
from dsbo_jax.bilevel import chunks, passes


def compute_two_scale_loss(centres, x, y, _):
    return jnp.sum(jnp.cosh(y[:1] - x) + (y[1:] - centres) ** 2)


def compute_first_entry_loss(x, y, _):
    return (y[0] + 1) ** 2


@example(power=5.0, start=5.0)
@example(power=7.0, start=-13.0)
@given(power=st.floats(0, 7), start=st.floats(-20, 20))
def test_small_entry_of_y_is_accurate_beside_a_large_one(power, start):
    centres = np.full(1, 10**power, np.float32)
    problem = dsbo.Problem(
        compute_first_entry_loss,
        Partial(compute_two_scale_loss, centres),
        0.0,
        np.array([start, *centres]),
    )
    exact = dsbo.evaluate(problem, 0.5)
    assert exact.converged
    assert [exact.value, exact.hypergradient] == pytest.approx([2.25, 3], rel=1e-4)


def compute_linear_loss(unit, x, y, _):
    return unit * jnp.sum(y)


def compute_distance(x, y, _):
    return jnp.sum((y - x) ** 2)


@pytest.mark.parametrize("unit", [1e-28, 1e28])
def test_norm_neither_underflows_nor_overflows(unit):
    problem = dsbo.Problem(
        Partial(compute_linear_loss, np.float32(unit)), compute_distance, *np.zeros((2, 9))
    )
    assert dsbo.evaluate(problem, np.ones(9)).hypergradient_norm / unit == pytest.approx(3)


# f and g, by the cause that the warning must name.
INVALID_LOSSES = {
    "NaN or infinite": (lambda x, y, _: jnp.sum(y + jnp.sqrt(x - 1)), compute_distance),
    "not smooth": (
        compute_first_entry_loss,
        lambda x, y, _: compute_distance(x, y, _) + 5 * jnp.abs(y).sum(),
    ),
    "not convex": (
        compute_first_entry_loss,
        lambda x, y, _: (y[0] - x[0]) ** 2 + jnp.cos(y[1] - 0.5),
    ),
    "not strongly convex": (lambda x, y, _: y[1] + y[0], lambda x, y, _: (y[0] - x[0]) ** 2),
}


def compute_invalid_upper(index, x, y, sample):
    return jax.lax.switch(index, [upper for upper, _ in INVALID_LOSSES.values()], x, y, sample)


def compute_invalid_lower(index, x, y, sample):
    return jax.lax.switch(index, [lower for _, lower in INVALID_LOSSES.values()], x, y, sample)


@pytest.mark.parametrize(("index", "cause"), list(enumerate(INVALID_LOSSES)))
def test_warning_names_the_cause(index, cause):
    """All cases share one compilation."""
    losses = (Partial(f, np.int32(index)) for f in (compute_invalid_upper, compute_invalid_lower))
    problem = dsbo.Problem(*losses, np.ones(2), np.full(2, 0.5))
    with pytest.warns(dsbo.ConvergenceWarning, match=cause):
        assert not dsbo.evaluate(problem, np.ones(2)).converged


def compute_error(x, y, row):
    return (jnp.sum(row[0] * y) - row[1]) ** 2


def compute_ridge_loss(weight, x, y, row):
    return compute_error(x, y, row) + weight * jnp.sum(jnp.exp(x) * y**2)


SIZES, X = [7, 31, 2], np.array([-1.0, 0.5, -3.0])
TABLES = [
    [(rng.normal(size=(n, 3)), rng.normal(size=n)) for n in SIZES]
    for rng in map(np.random.default_rng, range(2))
]


def build_ridge_problem(weight=1.0):
    data = (dsbo.Shards(table, weights="rows") for table in TABLES)
    return dsbo.Problem(
        compute_error, Partial(compute_ridge_loss, jnp.asarray(weight)), X, np.zeros(3), *data
    )


def compute_closed_form(x, weight=1.0):
    """Return F(x) and y*(x)."""
    (c, d), (a, b) = (map(np.concatenate, zip(*table, strict=True)) for table in TABLES)
    y = jnp.linalg.solve(a.T @ a / 40 + weight * jnp.diag(jnp.exp(x)), a.T @ b / 40)
    return jnp.mean((c @ y - d) ** 2), y


@pytest.fixture
def small_chunks(monkeypatch, float64):
    monkeypatch.setattr(chunks, "HOST_CHUNK_FLOATS", 100)
    problem = build_ridge_problem()
    reader = passes.Passes.from_problem(problem, problem.layout(None, 3), jax.random.key(0)).lower
    assert reader.chunk_count > 3


@pytest.mark.usefixtures("small_chunks")
def test_uneven_shards_in_chunks_are_exact_in_float64():
    exact = dsbo.evaluate(build_ridge_problem(), X)
    (value, y), gradient = jax.jit(jax.value_and_grad(compute_closed_form, has_aux=True))(X)
    actual = [exact.value, *exact.y, *exact.hypergradient]
    np.testing.assert_allclose(actual, [value, *y, *gradient], rtol=1e-11)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("derivative", [jax.jacrev, jax.jacfwd])
def test_derivatives_in_x_and_in_the_problem_match_the_closed_form(derivative):
    def compute_actual(x, weight):
        exact = dsbo.evaluate(build_ridge_problem(weight), x)
        return exact.value, exact.y, exact.hypergradient

    def compute_expected(x, weight):
        return *compute_closed_form(x, weight), jax.grad(
            lambda x: compute_closed_form(x, weight)[0]
        )(x)

    actual, expected = (
        jax.jit(derivative(f, (0, 1)))(X, 0.7) for f in (compute_actual, compute_expected)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-7), actual, expected)


def test_memory_does_not_grow_with_the_row_count():
    def measure_temporary_bytes(rows):
        shards = dsbo.Shards.stacked((np.ones((2, 4, 3)), np.ones((2, 4))))
        shapes = jax.tree.map(
            lambda v: jax.ShapeDtypeStruct((2, rows, *v.shape[2:]), v.dtype) if v.ndim > 1 else v,
            shards,
        )
        small = dataclasses.replace(build_ridge_problem(), upper_data=shapes, lower_data=shapes)
        executable = jax.jit(lambda problem: dsbo.evaluate(problem, X).value).lower(small).compile()
        return executable.memory_analysis().temp_size_in_bytes

    assert measure_temporary_bytes(10**8) < 2 * measure_temporary_bytes(10**6)


def test_arrays_that_change_between_calls_are_read_again():
    def compute_lower(targets, x, y, _):
        return (y - x - targets["offset"]) ** 2

    targets, x = {"offset": np.array(1.0)}, np.array(2.0)
    lower = jax.tree_util.Partial(compute_lower, targets)
    problem = dsbo.Problem(lambda x, y, _: y**2, lower, 0.0, 0.0)
    assert dsbo.evaluate(problem, x).y == pytest.approx(3)
    x += 1
    targets["offset"] += 1
    assert dsbo.evaluate(problem, x).y == pytest.approx(5)
    targets["offset"] = np.array(-4.0)
    assert dsbo.evaluate(problem, x).y == pytest.approx(-1)
