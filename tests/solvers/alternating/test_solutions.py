"""`Alternating` reaches closed-form solutions although the agents' Hessians and optima differ."""

import jax.numpy as jnp
import networkx as nx
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from optax import projections

import dsbo_jax as dsbo
from dsbo_jax import hypergradients, networks
from tests.reference import KEY, compute_relative_error

pytestmark = pytest.mark.optimized
AGENTS, STEPS = 6, 20_000
RING = networks.ring(AGENTS)
OPTIMIZERS = (
    optax.adam(optax.cosine_decay_schedule(0.02, STEPS // 5)),
    optax.adam(optax.cosine_decay_schedule(0.03, STEPS)),
)
TARGET = np.array([2.0, 2.6, 1.0])
EXACT = hypergradients.ConjugateGradient(4)
DILOCO = {"local_steps": 10, "outer_optimizer": optax.sgd(0.7, 0.9, nesterov=True)}


def compute_upper_loss(x, y, target):
    return jnp.sum((y - target) ** 2) / 2 + x @ x / 4


def compute_lower_loss(x, y, row):
    return jnp.sum((row[0] @ y - row[1] @ x - row[2]) ** 2) / 2


def build_problem(seed=0, spread=0.4):
    """Return a problem with y*(x) = M x + m, and its solution (x, y)."""
    rng = np.random.default_rng(seed)
    a = np.eye(3) + spread * rng.normal(size=(AGENTS, 3, 3))
    b = rng.normal(size=(AGENTS, 3, 2)) + rng.normal(size=(3, 2))
    c, targets = 2 * rng.normal(size=(2, AGENTS, 3))
    targets += 3
    slope, offset = (np.linalg.lstsq(a.reshape(-1, 3), np.concatenate(v))[0] for v in (b, c))
    x = np.linalg.solve(slope.T @ slope + np.eye(2) / 2, slope.T @ (targets.mean(axis=0) - offset))
    data = (
        dsbo.Shards.stacked(targets[:, None], None),
        dsbo.Shards.stacked((a[:, None], b[:, None], c[:, None]), None),
    )
    problem = dsbo.Problem(compute_upper_loss, compute_lower_loss, np.zeros(2), np.zeros(3), *data)
    return problem, np.concatenate([x, slope @ x + offset])


def measure_error(network=RING, seed=0, spread=0.4, **options):
    problem, expected = build_problem(seed, spread)
    sol = dsbo.solve(
        problem, network, dsbo.Alternating(*OPTIMIZERS, **options), steps=STEPS, key=KEY
    )
    return compute_relative_error(np.concatenate([sol.x, sol.y]), expected)


@pytest.mark.parametrize("part", [EXACT, hypergradients.Neumann(40)], ids=["cg", "neumann"])
@settings(max_examples=4)
@given(seed=st.integers(0, 100))
def test_linear_solve_reaches_the_true_solution(part, seed):
    assert measure_error(seed=seed, hypergradient=part) < 1e-3


def test_alignment_is_exact_for_an_identity_hessian():
    assert measure_error(spread=0) < 1e-3


def test_adam_is_biased_without_drift_correction():
    assert measure_error(hypergradient=EXACT, drift_correction=0) > 0.05


@pytest.mark.parametrize(
    "network",
    [
        networks.directed(nx.DiGraph([(0, 1), (1, 2), (2, 3), (3, 4), (4, 5), (5, 0), (0, 3)])),
        networks.one_peer_exponential(AGENTS),
        networks.dropping_out(RING, 0.2, duration=7),
    ],
    ids=["unbalanced", "one_peer", "dropping_out"],
)
def test_solution_is_reached_on_directed_and_changing_networks(network):
    assert measure_error(network, spread=0) < 0.01


@pytest.mark.parametrize(
    "options",
    [
        DILOCO,
        {"compressor": dsbo.compressors.Quantise(2)},
    ],
    ids=["diloco", "quantised"],
)
def test_low_communication_keeps_the_solution(options):
    assert measure_error(hypergradient=EXACT, **options) < 0.01


def test_outer_momentum_is_stable_on_a_directed_ring():
    network = networks.directed(nx.cycle_graph(AGENTS, nx.DiGraph))
    assert measure_error(network, spread=0, **DILOCO) < 0.05


def test_outer_momentum_is_stable_with_sparse_messages():
    """Each entry is sent once in 30 steps, so the run is too short for a small error."""
    compressor = dsbo.compressors.RandomK(0.34)
    assert measure_error(hypergradient=EXACT, compressor=compressor, **DILOCO) < 0.1


@pytest.mark.parametrize(
    ("solver", "projection", "expected", "tolerance"),
    [
        (dsbo.Alternating(*OPTIMIZERS), projections.projection_simplex, [0.2, 0.8, 0], 0.01),
        (dsbo.WithOptax(OPTIMIZERS[1], 0.2), projections.projection_l2_ball, TARGET / 3.43, 0.01),
        (dsbo.Alternating(optax.adam(0.02), OPTIMIZERS[1]), projections.projection_hypercube, 1, 0),
    ],
    ids=["simplex", "ball", "box"],
)
def test_adam_reaches_the_constrained_solution(solver, projection, expected, tolerance):
    """All entries of the gradient are negative, so Adam's plain update is the same for each."""
    targets = TARGET + 0.3 * np.array([[[1, -1, 1], [-1, 1, -1]]] * AGENTS)
    problem = dsbo.Problem(
        lambda x, y, target: jnp.sum((y - target) ** 2) / 2,
        lambda x, y, _: jnp.sum((y - x) ** 2) / 2,
        np.full(3, 1 / 3),
        np.zeros(3),
        dsbo.Shards.stacked(targets + (0.2 if tolerance == 0 else 0), 1),
        projection=projection,
    )
    sol = dsbo.solve(problem, RING, solver, steps=STEPS, key=KEY)
    np.testing.assert_allclose(sol.x, np.broadcast_to(expected, 3), atol=tolerance, rtol=0)


def test_conjugate_gradient_couples_shared_and_private_parts():
    def compute_lower(x, y, scale):
        shared, private = y
        return scale * (private - shared - x[0]) ** 2 + (private - scale * x[1]) ** 2 + shared**2

    def compute_upper(x, y, scale):
        return (y[1] - scale) ** 2 + (y[0] - 1) ** 2 + (x[0] ** 2 + x[1] ** 2) / 4

    data = dsbo.Shards.stacked(np.linspace(0.5, 2, AGENTS)[:, None], None)
    start = (0.0, dsbo.Private(0.0))
    problem = dsbo.Problem(compute_upper, compute_lower, start, start, data, data)
    solver = dsbo.Alternating(*OPTIMIZERS, hypergradient=hypergradients.ConjugateGradient(8))
    sol = dsbo.solve(problem, RING, solver, steps=STEPS, key=KEY)
    # Both levels are quadratic, so the solution is a least-squares problem in the stacked x.
    s, eye, ones = np.linspace(0.5, 2, AGENTS)[:, None], np.eye(AGENTS), np.ones((AGENTS, 1))
    in_y = np.block([[-(s**0.5), s**0.5 * eye], [0 * s, eye], [ones, 0 * eye]])
    in_x = np.block([[s**0.5, 0 * eye], [0 * s, s * eye], [0 * s, 0 * eye]])
    slope = np.linalg.lstsq(in_y, in_x)[0]
    design = np.vstack([slope[1:], ones * slope[:1], np.block([[ones, 0 * eye], [0 * s, eye]]) / 2])
    expected = np.linalg.lstsq(design, np.concatenate([s[:, 0], ones[:, 0], np.zeros(2 * AGENTS)]))
    assert compute_relative_error(np.r_[sol.x[0], sol.x[1]], expected[0]) < 1e-3
