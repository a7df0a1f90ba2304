"""The contract of the parts of `Composed`. Each part occurs in at least one combination."""

import functools

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import pytest

import dsbo_jax as dsbo
from dsbo_jax import compressors, directions, estimators, exchanges, networks
from dsbo_jax.common.costs import COSTS
from tests.reference import KEY, assert_identical

K = 7
PATH = networks.path(K)
DIRECTED = networks.directed(nx.DiGraph([*nx.cycle_graph(K, nx.DiGraph).edges, (1, 0), (4, 3)]))
SAGA, SARAH, QUANTISER = estimators.Saga(), estimators.Sarah(5), compressors.Quantise(3)
BY_LEVEL = exchanges.ByLevel(
    exchanges.Tracking(1), exchanges.On(networks.ring(K), exchanges.Extra())
)
PARTS = {
    "push-pull": {"estimator": SARAH, "exchange": exchanges.PushPull()},
    "local": {
        "estimator": SAGA,
        "exchange": exchanges.Local(2),
        "direction": directions.FiniteDifferences(),
    },
    "LEAD": {"estimator": SAGA, "exchange": exchanges.Lead(QUANTISER)},
    "BEER": {
        "estimator": estimators.Storm(0.5),
        "exchange": exchanges.Beer(compressors.RandomK(0.5)),
    },
    "server": {"estimator": SAGA, "exchange": exchanges.Server(0.5, 2, compressor=QUANTISER)},
    "by level": {
        "estimator": estimators.MovingAverage(0.5),
        "exchange": BY_LEVEL,
        "direction": directions.Penalty(1e3, 1e3),
    },
}
# These combinations do not remove sampling noise, so they use full batches.
NOISY = "BEER", "by level"
for_each_combination = pytest.mark.parametrize("name", PARTS)

ROWS = np.random.default_rng(0).normal(size=(2, K, 5, 2)) + np.arange(K)[:, None, None] / K


def compute_upper_loss(x, y, target):
    return jnp.sum((y[0] - target) ** 2) / 2 + (y[1] - target[0]) ** 2 / 2


def compute_lower_loss(x, y, shift):
    return jnp.sum((y[0] - x[0] - shift) ** 2) / 2 + (y[1] - x[1] - shift[0]) ** 2 / 2


def project_x(x):
    return jnp.minimum(x[0], jnp.array([-1.0, 9])), x[1]


@functools.cache
def build_problem(name, is_perturbed=False):
    """Return a problem with shared and private parts in x and y, and one active constraint."""
    rows = ROWS + is_perturbed * (np.arange(K) == 0)[:, None, None]
    initial, batch_size = (np.zeros(2), dsbo.Private(0.0)), None if name in NOISY else 2
    data = (dsbo.Shards.stacked(level_rows, batch_size) for level_rows in rows)
    return dsbo.Problem(
        compute_upper_loss, compute_lower_loss, initial, initial, *data, projection=project_x
    )


def build_solver(name, scale=1.0):
    return dsbo.Composed(0.02 * scale, 0.08 * scale, **PARTS[name])


def run_solver(name, steps, is_perturbed=False, key=KEY, **options):
    network = DIRECTED if name == "push-pull" else PATH
    problem = build_problem(name, is_perturbed)
    return dsbo.solve(
        problem, network, build_solver(name), steps=steps, key=key, every=5, **options
    )


@for_each_combination
def test_constant_step_sizes_are_exact_with_private_parts_and_constraint(name):
    offsets = (ROWS[0] - ROWS[1]).mean(axis=1)
    x = run_solver(name, 4000).x
    expected = [-1, offsets.mean(0)[1], *offsets[:, 0]]
    np.testing.assert_allclose([*x[0], *x[1]], expected, atol=3e-3 if name == "by level" else 1e-4)


@for_each_combination
def test_resumed_checkpoint_is_bit_identical(name, tmp_path):
    run_solver(name, 13, checkpoint=tmp_path)
    resumed, uninterrupted = run_solver(name, 30, checkpoint=tmp_path), run_solver(name, 30)
    assert_identical(resumed.state.variables, uninterrupted.state.variables)
    assert all(
        resumed.history[cost][-1] == uninterrupted.history[cost][-1] > 0 for cost in COSTS[2:]
    )


@for_each_combination
def test_sweep_cell_on_mesh_matches_single_run(name):
    network, metrics = DIRECTED if name == "push-pull" else PATH, {"x": lambda x, y: x[0][1] + x[1]}
    table = dsbo.sweep(
        build_problem(name),
        network,
        lambda scale: build_solver(name, scale),
        {"scale": [0.5, 1.0]},
        steps=12,
        every=12,
        key=KEY,
        metrics=metrics,
        mesh=dsbo.device_mesh(),
    )
    single_run, cell = run_solver(name, 12, key=jax.random.fold_in(KEY, 0)), table.iloc[-1]
    np.testing.assert_allclose(
        list(cell.filter(like="x[")), single_run.x[0][1] + single_run.x[1], atol=1e-4
    )
    assert all(cell[cost] == single_run.history[cost][-1] for cost in COSTS)


@pytest.mark.parametrize("name", [name for name in PARTS if name != "server"])
def test_perturbation_spreads_at_most_one_edge_per_round(name):
    original, perturbed = run_solver(name, 2), run_solver(name, 2, is_perturbed=True)
    pairs = zip(
        *(jax.tree.leaves(sol.state.variables) for sol in (original, perturbed)), strict=True
    )
    affected_agents = np.flatnonzero(
        np.any([(a != b).reshape(K, -1).any(axis=1) for a, b in pairs], axis=0)
    )
    # One level's graph is a ring, and each level has its own rounds.
    distances = (
        np.minimum(affected_agents, K - affected_agents) if name == "by level" else affected_agents
    )
    assert 0 < distances.max() <= min(2, original.history["rounds"][-1])


def test_checkpoint_with_different_parts_is_rejected(tmp_path):
    def run_with_checkpoint(exchange):
        solver = dsbo.Composed(0.01, 0.01, estimator=SAGA, exchange=exchange)
        problem = build_problem("LEAD")
        dsbo.solve(problem, PATH, solver, steps=2, every=5, key=KEY, checkpoint=tmp_path)

    run_with_checkpoint(exchanges.Lead(QUANTISER))
    with pytest.raises(ValueError, match="exchange's compressor's bits"):
        run_with_checkpoint(exchanges.Lead(compressors.Quantise(4)))


def test_saga_supports_batched_losses_on_uneven_shards():
    def build_batch_loss(loss):
        return lambda x, y, rows: jax.vmap(loss, (None, None, 0))(x, y, rows).mean()

    data = (dsbo.Shards([level_rows[k, : 1 + k % 5] for k in range(K)], 2) for level_rows in ROWS)
    initial = np.zeros(2), 0.0
    problem = dsbo.Problem(
        build_batch_loss(compute_upper_loss),
        build_batch_loss(compute_lower_loss),
        initial,
        initial,
        *data,
        batched=True,
    )
    offsets = np.mean([(ROWS[0] - ROWS[1])[k, : 1 + k % 5].mean(0) for k in range(K)], axis=0)
    sol = dsbo.solve(problem, PATH, dsbo.SABA(0.03, 0.1), steps=2000, key=KEY)
    np.testing.assert_allclose(sol.x[0], offsets, atol=1e-4)


def build_heterogeneous_data(*means):
    """Return coefficients that differ between 8 agents and have the means `means`."""
    offsets = np.random.default_rng(0).uniform(-0.3, 0.3, (8, 1, len(means)))
    return dsbo.Shards.stacked(means + offsets - offsets.mean(0), None)


@pytest.mark.parametrize("preset", [dsbo.F2SA, dsbo.MEHA])
def test_penalty_selects_lower_minimizer_with_lowest_upper_loss(preset):
    def compute_f(x, y, c):
        return ((x - y[1]) ** 2 + (y[0] - c[0]) ** 2 + (y[1] - c[1]) ** 2) / 2

    def compute_g(x, y, c):
        return c[0] * y[0] ** 2 / 2 - c[1] * x * y[0]

    problem = dsbo.Problem(
        compute_f,
        compute_g,
        0.0,
        np.array([0.0, 3]),
        build_heterogeneous_data(1, 2),
        build_heterogeneous_data(1, 1),
    )
    sol = dsbo.solve(problem, networks.ring(8), preset(0.01, 0.2), steps=10_000, key=KEY)
    np.testing.assert_allclose([sol.x, *sol.y], [4 / 3, 4 / 3, 5 / 3], atol=1e-2)


def test_meha_solves_nonconvex_lower_problem():
    """g = sin(x + y - 2) is minimal on x + y = 2 + 3 pi / 2, and concave at (x0, y0)."""

    def compute_f(x, y, c):
        return (x - c[0]) ** 2 + (y - c[1]) ** 2

    def compute_g(x, y, c):
        return c[0] * jnp.sin(x + y - 2)

    problem = dsbo.Problem(
        compute_f, compute_g, 2.0, 2.5, build_heterogeneous_data(2, 4), build_heterogeneous_data(1)
    )
    sol = dsbo.solve(problem, networks.ring(8), dsbo.MEHA(0.005, 0.2, 0.7), steps=30_000, key=KEY)
    np.testing.assert_allclose([sol.x, sol.y], 0.75 * np.pi + np.array([0, 2]), atol=1e-2)
