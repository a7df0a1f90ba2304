"""`Episodic`, against the closed form of implicit MAML on linear tasks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import dsbo_jax as dsbo
from dsbo_jax.common.jaxprs import hoist_invariants
from tests.reference import KEY

RNG, RING = np.random.default_rng(0), dsbo.networks.ring(3)
# A task is support rows, query rows and their targets, from task-specific weights.
INPUTS = RNG.normal(size=(30, 2, 4, 3))
TARGETS = np.einsum("tsri,ti->tsr", INPUTS, RNG.normal(size=(30, 3)) + np.array([1, -2, 3]))
TASKS = dsbo.Shards.split((INPUTS, TARGETS), 3, 4)


def compute_query_loss(x, y, task):
    return jnp.mean((task[0][1] @ y - task[1][1]) ** 2)


def compute_support_loss(x, y, task):
    return jnp.sum((task[0][0] @ y - task[1][0]) ** 2) + 2 * jnp.sum((y - x) ** 2)


IMAML = dsbo.Episodic(compute_query_loss, compute_support_loss, np.zeros(3), lambda x: x, TASKS)


def compute_closed_form():
    """Return A, b, C and d, where y* = A x + b for each task and the query errors are C x - d."""
    (support, query), (support_targets, query_targets) = (
        INPUTS.swapaxes(0, 1),
        TARGETS.swapaxes(0, 1),
    )
    inverse = np.linalg.inv(support.mT @ support + 2 * np.eye(3))
    a, b = 2 * inverse, inverse @ support.mT @ support_targets[..., None]
    return a, b[..., 0], (query @ a).reshape(-1, 3), (query_targets - (query @ b)[..., 0]).ravel()


A, B, C, D = compute_closed_form()
BEST = np.linalg.lstsq(C, D)[0]


def test_evaluate_and_adapt_match_the_closed_form():
    x = np.array([0.5, 1, -1])
    exact = dsbo.evaluate(IMAML, x)
    assert_allclose(exact.value, np.mean((C @ x - D) ** 2), rtol=1e-4)
    assert_allclose(exact.hypergradient, 2 * C.T @ (C @ x - D) / len(D), rtol=2e-3)
    assert_allclose(IMAML.adapt(x, (INPUTS[7], TARGETS[7])), A[7] @ x + B[7], rtol=1e-3)


def test_default_solver_finds_the_optimal_initialization():
    sol = dsbo.solve(IMAML, RING, key=KEY)
    assert sol.converged
    assert_allclose(sol.x, BEST, atol=0.03)


def test_dsbo_finds_the_optimal_initialization():
    steps = dsbo.schedules.PolynomialDecay(0.3)
    sol = dsbo.solve(IMAML, RING, dsbo.DSBO(steps, 0.1), steps=1500, key=KEY)
    assert_allclose(sol.x, BEST, atol=0.2)


def test_adapt_converges_on_every_well_conditioned_task():
    starts, indices = 2 * RNG.normal(size=(5000, 3)), RNG.integers(30, size=5000)
    actual = jax.vmap(IMAML.adapt)(starts, (INPUTS[indices], TARGETS[indices]))
    assert_allclose(actual, (A[indices] @ starts[..., None])[..., 0] + B[indices], atol=2e-3)


def test_unbounded_task_gives_nan():
    problem = dsbo.Episodic(
        compute_query_loss, lambda x, y, task: y @ x + 1, np.ones(3), np.zeros(3), TASKS
    )
    assert np.isnan(problem.adapt(np.ones(3), (INPUTS[0], TARGETS[0]))).all()


def test_frozen_part_of_y0_is_not_adapted():
    def compute_loss(x, y, task):
        return (y[0] - y[1]) ** 2 + (y[1] - 5) ** 2

    problem = dsbo.Episodic(compute_loss, compute_loss, 0.0, (0.0, dsbo.Frozen(2.0)), TASKS)
    assert_allclose(problem.adapt(0.0, None), [2, 2], rtol=1e-3)


def test_terms_independent_of_y_are_hoisted():
    compute_rest, invariants = hoist_invariants(
        lambda y: jnp.sum(jnp.exp(jnp.arange(3.0)) * y) + 2, jnp.ones(3)
    )
    assert "exp" not in str(jax.make_jaxpr(compute_rest)(invariants, jnp.ones(3)))
    assert compute_rest(invariants, jnp.array([1.0, 0, 2])) == pytest.approx(3 + 2 * np.e**2)


def test_flax_body_updates_its_running_statistics():
    nnx = pytest.importorskip("flax.nnx")

    def build_loss(part):
        def compute_loss(body, head, task):
            return jnp.mean((body(task[0][part] + 7) @ head - task[1][part]) ** 2) + head @ head

        return compute_loss

    body = nnx.BatchNorm(3, momentum=0.9, rngs=nnx.Rngs(0))
    problem = dsbo.Episodic(build_loss(1), build_loss(0), body, np.zeros(3), TASKS)
    sol = dsbo.solve(problem, RING, dsbo.DSBO(0.01, 0.1), steps=100, key=KEY)
    assert_allclose(sol.x.mean[...], 7 + INPUTS[:, 1].mean(axis=(0, 1)), atol=0.1)
