"""Solvers on directed, time-varying and Chebyshev networks."""

import networkx as nx
import numpy as np
import pytest

import dsbo_jax as dsbo
from dsbo_jax import exchanges, networks
from tests.networks.test_changes import build_ring_phases
from tests.reference import KEY, compute_relative_error

AGENT_COUNT = 6
PROBLEM, MINIMIZER, _ = dsbo.problems.quadratic(AGENT_COUNT, heterogeneity=2)
RING, STAR = networks.ring(AGENT_COUNT), networks.star(AGENT_COUNT)
DIRECTED_GRAPH = nx.DiGraph([*nx.cycle_graph(AGENT_COUNT, nx.DiGraph).edges, (0, 3), (4, 1)])
NETWORKS = {
    "directed": networks.directed(DIRECTED_GRAPH),
    "one peer": networks.one_peer_exponential(AGENT_COUNT),
    "base two": networks.base_two(AGENT_COUNT),
    "chebyshev": networks.chebyshev(RING, 3),
    "dropping out": networks.dropping_out(RING, 0.3, duration=10),
}
INTERMITTENT_NETWORKS = {
    "periodic": networks.periodic(build_ring_phases(AGENT_COUNT)),
    "combined": networks.offline(networks.failing(networks.pairwise(STAR), 0.2), 0.2, 5),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_push_pull_is_exact(name):
    solver = dsbo.Composed(0.01, 0.03, exchange=exchanges.PushPull())
    solution = dsbo.solve(PROBLEM, NETWORKS[name], solver, steps=12_000, key=KEY)
    assert compute_relative_error(solution.x, MINIMIZER) < 1e-4
    assert solution.history["rounds"][-1] == 12_000 * (3 if name == "chebyshev" else 1)


@pytest.mark.parametrize("name", ["directed", "one peer", "dropping out"])
def test_default_solver_converges(name):
    solution = dsbo.solve(PROBLEM, NETWORKS[name], key=KEY, tolerance=1e-6)
    assert solution.converged
    assert compute_relative_error(solution.x, MINIMIZER) < 1e-3


@pytest.mark.parametrize("name", INTERMITTENT_NETWORKS)
def test_default_solver_is_exact_and_waits_for_inactive_edges(name):
    # This costs what the fixed ring costs, but shares the executable of the periodic network.
    constant_ring = networks.periodic([RING] * 3)
    assert constant_ring.compute_all_reduce_cost(0, KEY) == RING.compute_all_reduce_cost(0, KEY)
    solution, baseline = (
        dsbo.solve(PROBLEM, network, steps=3000, key=KEY)
        for network in (INTERMITTENT_NETWORKS[name], constant_ring)
    )
    assert compute_relative_error(solution.x, MINIMIZER) < 1e-5
    assert solution.history["rounds"][-1] > baseline.history["rounds"][-1]


def test_inactive_agents_keep_their_state_and_add_no_cost():
    data = dsbo.Shards.stacked(np.ones((AGENT_COUNT, 3)), 2)
    # Each step of an agent adds 1 to its y.
    losses = (lambda x, y, _: x**2), (lambda x, y, row: -row * y)
    problem = dsbo.Problem(*losses, 0.0, dsbo.Private(0.0), None, data)
    solution = dsbo.solve(problem, NETWORKS["dropping out"], dsbo.DSBO(0, 1), steps=2000, key=KEY)
    active_count = int(solution.y.sum())
    assert active_count / (2000 * AGENT_COUNT) == pytest.approx(0.7, abs=0.04)
    costs = [solution.history[name][-1] for name in ("samples", "hvps", "floats_sent")]
    assert costs == [2 * active_count, active_count, 2 * active_count]


def test_federated_rejects_time_varying_network():
    solver = dsbo.Federated(dsbo.DSBO(0.1, 0.1))
    with pytest.raises(ValueError, match="server"):
        dsbo.solve(PROBLEM, networks.failing(RING, 0.3), solver, steps=1, key=KEY)
