"""Gossip solvers reach the true solution under `lower_prox`, and the others are rejected."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import dsbo_jax as dsbo
from dsbo_jax import compressors, directions, exchanges, hypergradients, prox
from dsbo_jax.driver.run import Run
from dsbo_jax.schedules import PolynomialDecay
from dsbo_jax.solvers.base import Pair
from dsbo_jax.solvers.neural_default import NeuralDefault
from tests.reference import KEY, W

from .proximal_problem import AGENTS, BOX, SIMPLEX, build_problem, compute_solution

RING = dsbo.networks.ring(AGENTS)


def build_alternating(hypergradient, steps):
    upper, lower = (optax.adam(optax.cosine_decay_schedule(0.02, n)) for n in (steps // 5, steps))
    return dsbo.Alternating(upper, lower, hypergradient=hypergradient)


# Each case has a solver, a batch size, a step count, and the tolerances of x and y.
CASES = {
    "Composed, sampled": (
        dsbo.Composed(PolynomialDecay(0.03, 200, 0.8), PolynomialDecay(0.1, 200, 0.6)),
        8,
        20_000,
        0.04,
        0.1,
    ),
    "MEHA": (dsbo.MEHA(0.02, 0.2), None, 5000, 0.015, 0.02),
    "Alternating": (
        build_alternating(hypergradients.ConjugateGradient(15), 2000),
        None,
        2000,
        1e-3,
        1e-3,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_solver_reaches_solution_with_exact_zeros(name):
    solver, batch_size, steps, x_tolerance, y_tolerance = CASES[name]
    expected_x, expected_y = compute_solution()
    sol = dsbo.solve(build_problem(batch_size), RING, solver, steps=steps, key=KEY)
    np.testing.assert_allclose(sol.x, expected_x, atol=x_tolerance)
    for actual, expected in zip(sol.y, expected_y, strict=True):
        np.testing.assert_allclose(np.ravel(actual), expected.ravel(), atol=y_tolerance)
        np.testing.assert_array_equal(np.ravel(actual) == 0, expected.ravel() == 0)
    assert (sol.y[BOX].min(), sol.y[BOX].max()) == (-1, sol.x[BOX])
    np.testing.assert_allclose(sol.y[SIMPLEX].sum(axis=1), 1, atol=1e-6)


# With g = |y - c|^2 / 2, y is c soft-thresholded by exp(x). Each agent's own c has another support.
CENTERS = np.array([2.0, -1.5, 0.2]) + np.array([[1, 1, 2], [-1, 2, -2], [2, -2, 1], [-2, -1, -1]])
TARGETS = np.array([1.6, -0.7, -1.0]) + np.array([1.0, -2, 3, -2])[:, None]
OPTIMAL_WEIGHT, OPTIMAL_Y = 0.6, [1.4, -0.9, 0]


def compute_distance(x, y, row):
    return jnp.sum((y - row) ** 2) / 2


def build_denoising_problem():
    data = (dsbo.Shards.stacked(rows[:, None], None) for rows in (TARGETS, CENTERS))
    return dsbo.Problem(
        compute_distance, compute_distance, -1.0, np.ones(3), *data, lower_prox=prox.L1(jnp.exp)
    )


DENOISING = build_denoising_problem()


def test_composed_matches_numpy_loop_of_proximal_exact_diffusion(float64):
    alpha, gamma, lazy_w = 0.1, 0.4, (np.eye(AGENTS) + W) / 2
    w, duals, dx = [-np.ones((AGENTS, 1)), np.ones((AGENTS, 3)), np.zeros((AGENTS, 3))], [0] * 3, 0
    for _ in range(9):
        x, y, z = w
        updates = alpha * dx, gamma * (y - CENTERS), gamma * (z - y + TARGETS)
        local = [v - update + dual for v, update, dual in zip(w, updates, duals, strict=True)]
        new_x, v, s = mixed = [lazy_w @ n for n in local]
        duals = [d + m - n for d, m, n in zip(duals, mixed, local, strict=True)]
        is_nonzero = np.abs(v) > gamma * np.exp(x)
        w = new_x, is_nonzero * (v - gamma * np.exp(x) * np.sign(v)), is_nonzero * s
        dx = -np.exp(x) * (np.sign(v) * w[2]).sum(axis=1, keepdims=True)
    assert 0 < is_nonzero.sum() < is_nonzero.size

    problem = build_denoising_problem()
    solver, metrics = dsbo.Composed(alpha, gamma), {"y": lambda x, y: y}
    sol = dsbo.solve(problem, dsbo.Network(W), solver, steps=9, key=KEY, metrics=metrics)
    np.testing.assert_allclose(sol.state.x, w[0][:, 0], atol=1e-12)
    np.testing.assert_allclose(sol.state.y, w[1], atol=1e-12)
    np.testing.assert_array_equal(sol.history["y"][0], 1)
    assert (sol.history["rounds"][-1], sol.history["floats_sent"][-1]) == (9, 9 * AGENTS * 7)


class DeclaredSolver(dsbo.Composed):
    supports_lower_prox = True


def assert_denoising_is_solved(x, y, tolerance=1e-3):
    np.testing.assert_allclose([np.exp(x), *y], [OPTIMAL_WEIGHT, *OPTIMAL_Y], atol=tolerance)
    assert y[2] == 0


@pytest.mark.parametrize(
    "solver",
    [
        dsbo.WithOptax(optax.adam(optax.cosine_decay_schedule(0.01, 3000)), 0.2),
        DeclaredSolver(
            0.01, 0.05, exchange=exchanges.ByLevel(exchanges.Extra(), exchanges.Local(3))
        ),
        dsbo.Alternating(
            optax.sgd(0.1), optax.sgd(0.05, 0.8), hypergradient=hypergradients.Neumann(3)
        ),
    ],
    ids=["WithOptax", "local steps", "Neumann"],
)
def test_solver_finds_support_of_mean_gradient(solver):
    sol = dsbo.solve(DENOISING, RING, solver, steps=3000, key=KEY)
    assert_denoising_is_solved(sol.x, sol.y)


def test_neural_default_converges_and_returns_its_best_point():
    # f is least at y0, which is no minimizer of g, so the best point is an early one.
    problem = dataclasses.replace(DENOISING, y0=np.array([1.6, -0.7, 0]))
    solver = NeuralDefault.from_problem(problem, hypergradients.GradientAlignment(), 5)
    sol = dsbo.solve(problem, RING, solver, steps=5000, key=KEY)
    assert_denoising_is_solved(sol.state.x[0], sol.state.y[0], 0.03)
    best_y = sol.state.variables.hypergradient.best_point[1].shared.mean(axis=0)
    assert np.abs(best_y - sol.state.y[0]).max() > 0.05
    np.testing.assert_allclose(sol.y, best_y, atol=0.01)


def test_tracking_sweep_on_mesh_is_stable_on_nearly_bipartite_network():
    def build_solver(scale):
        return dsbo.Composed(0.003 * scale, 0.01 * scale, exchange=exchanges.Tracking())

    network = dsbo.Network(1.35 * RING.W - 0.35 * np.eye(AGENTS))
    options = {"metrics": {"x": lambda x, y: x, "y": lambda x, y: y}, "mesh": dsbo.device_mesh()}
    table = dsbo.sweep(
        DENOISING, network, build_solver, {"scale": [1.0, 1.5]}, steps=5000, key=KEY, **options
    )
    for _, row in table.query("step == 5000").iterrows():
        assert_denoising_is_solved(row["x"], row.filter(like="y[").to_numpy(float))


class ConstantSolver(dsbo.Solver):
    supports_lower_prox = True

    def init(self, x, y):
        return Pair(x, y)

    def step(self, state, t, oracle, network):
        return state


@functools.cache
def compile_answer():
    problem = dataclasses.replace(DENOISING, lower_prox=prox.Box(0.0, jnp.exp))
    run = Run.from_arguments(problem, RING, ConstantSolver(), KEY)
    return jax.jit(lambda x, y: run.compute_answer(Pair(dsbo.Vector(x), dsbo.Vector(y))))


@given(arrays(np.float32, (AGENTS, 4), elements=st.integers(-64, 64).map(lambda n: n / 32)))
def test_answer_of_custom_solver_is_projected_at_mean_x(rows):
    _, y = compile_answer()(rows[:, :1], rows[:, 1:])
    means = rows.mean(axis=0)
    np.testing.assert_allclose(y.shared, means[1:].clip(0, np.exp(means[0])), atol=1e-6)


class CustomSolver(dsbo.Composed):
    """A subclass may replace `step`, so it does not inherit the declaration."""


class CustomDirection(directions.Implicit):
    pass


def compose_parts(**parts):
    return dsbo.Composed(0.1, 0.1, **parts)


@pytest.mark.parametrize(
    ("solver", "subject"),
    [
        (dsbo.DSBO(0.1, 0.1), "DSBO"),
        (dsbo.FedNest(0.1, 0.1, 1), "FedNest"),
        (dsbo.DSOBA(0.1, 0.1), "DSOBA with the exchange Plain"),
        (dsbo.Sparkle(0.1, 0.1, correction="extra"), "Sparkle with the exchange Extra"),
        (dsbo.SimFBO(0.1, 0.1), "SimFBO with the exchange Server"),
        (compose_parts(exchange=exchanges.On(RING, exchanges.PushPull())), "exchange On"),
        (compose_parts(direction=CustomDirection()), "direction CustomDirection"),
        (build_alternating(hypergradients.Unrolled(2), 10), "hypergradient Unrolled"),
        (CustomSolver(0.1, 0.1), "CustomSolver"),
    ],
)
def test_unsupported_solver_is_rejected_by_every_entry_point(solver, subject):
    for call in (
        lambda: dsbo.solve(DENOISING, RING, solver, steps=1, key=KEY),
        lambda: dsbo.Stepper(DENOISING, RING, solver, key=KEY),
        lambda: dsbo.sweep(DENOISING, RING, {"only": solver}, {}, steps=1, key=KEY),
    ):
        with pytest.raises(ValueError, match=f"{subject} does not support. Use .*SelfTuning"):
            call()


def test_alternating_with_compressor_is_rejected():
    solver = dsbo.Alternating(optax.sgd(0.1), optax.sgd(0.1), compressor=compressors.TopK(0.5))
    with pytest.raises(ValueError, match=r"lower_prox.*compressor=None"):
        dsbo.Stepper(DENOISING, RING, solver, key=KEY)
