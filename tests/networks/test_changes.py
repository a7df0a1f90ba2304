"""The mixing matrices of time-varying networks."""

import functools

import jax
import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dsbo_jax as dsbo
from dsbo_jax import networks
from dsbo_jax.common.devices import Layout
from dsbo_jax.networks.halo import shard_network
from tests.reference import KEY

AGENT_COUNT = 9
RING, STAR, COMPLETE = (
    build(AGENT_COUNT) for build in (networks.ring, networks.star, networks.complete)
)
DIRECTED = networks.directed(nx.DiGraph([(0, 1), (1, 2), (2, 0), (0, 2)]))


def build_ring_phases(agent_count):
    """Return three disconnected graphs, each with every third edge of a ring."""
    graphs = [nx.empty_graph(agent_count) for _ in range(3)]
    for agent in range(agent_count):
        graphs[agent % 3].add_edge(agent, (agent + 1) % agent_count)
    return graphs


NETWORKS = {
    "periodic": networks.periodic(build_ring_phases(AGENT_COUNT)),
    "pairwise": networks.pairwise(COMPLETE),
    "failing": networks.failing(RING, 0.3),
    "offline": networks.offline(RING, 0.2, duration=50),
    "combined": networks.offline(networks.failing(networks.pairwise(STAR), 0.2), 0.2, 5),
}


@functools.partial(jax.jit, static_argnames="steps")
def mix_at_each_step(network, values, steps):
    return jax.vmap(lambda t: dsbo.Gossip(network, t, KEY).mix(values))(np.arange(steps))


def compute_matrices(network, steps, mesh=None):
    """Return the W of each step, by mixing the identity."""
    layout = Layout.from_mesh(mesh, network.agents)
    identity = layout.shard_by_agent(np.eye(network.agents))
    matrices = mix_at_each_step(shard_network(network, layout), identity, steps)
    return np.asarray(matrices)[:, : network.agents]


@pytest.mark.parametrize("name", NETWORKS)
def test_every_w_is_symmetric_doubly_stochastic_and_independent_of_mesh(name):
    w = compute_matrices(NETWORKS[name], 300)
    np.testing.assert_allclose(w, w.mT, atol=1e-6)
    np.testing.assert_allclose(w.sum(axis=2), 1, atol=1e-6)
    assert w.min() >= 0
    assert w.std(axis=0).max() > 0.05
    sharded_w = compute_matrices(NETWORKS[name], 300, dsbo.device_mesh())
    np.testing.assert_allclose(sharded_w, w, atol=1e-6)


def test_periodic_cycles_through_its_graphs():
    w = compute_matrices(networks.periodic([RING, STAR.W, nx.complete_graph(AGENT_COUNT)]), 6)
    np.testing.assert_allclose(w, [RING.W, STAR.W, COMPLETE.W] * 2, atol=1e-6)


def test_pairwise_averages_pairs_and_uses_every_edge():
    w = compute_matrices(NETWORKS["pairwise"], 300)
    assert set(np.unique(w)) == {0, 0.5, 1}
    assert w.mean(axis=0).min() > 0


def test_edges_fail_independently_with_requested_probability():
    has_failed = compute_matrices(NETWORKS["failing"], 3000)[:, range(8), range(1, 9)] == 0
    assert has_failed.mean() == pytest.approx(0.3, abs=0.01)
    assert (has_failed[:, 0] & has_failed[:, 1]).mean() == pytest.approx(0.09, abs=0.02)
    assert (has_failed[1:] & has_failed[:-1]).mean() == pytest.approx(0.09, abs=0.01)


def test_agents_are_offline_for_whole_intervals():
    w = compute_matrices(networks.offline(COMPLETE, 0.2, 10), 5000)
    is_offline = np.diagonal(w, axis1=1, axis2=2) == 1
    assert is_offline.mean() == pytest.approx(0.2, abs=0.02)
    assert all(len(set(np.flatnonzero(np.diff(agent)) % 10)) == 1 for agent in is_offline.T)


@given(st.integers(2, 70))
def test_base_two_has_one_peer_and_gives_exact_mean(agent_count):
    targets, sources, edges = networks.base_two(agent_count).mixer.get_edges()
    w = np.zeros((edges.schedule.shape[-1], agent_count, agent_count))
    w[:, targets, sources] = edges.schedule.T
    w += np.eye(agent_count) * (1 - w.sum(axis=2, keepdims=True))
    assert len(w) <= 2 * np.log2(agent_count) + 1
    assert np.count_nonzero(w, axis=2).max() == 2
    np.testing.assert_allclose(functools.reduce(np.matmul, w[::-1]), 1 / agent_count)


@pytest.mark.parametrize("agent_count", [2, 6, 8])
def test_one_peer_exponential_matches_its_formula(agent_count):
    identity, period = np.eye(agent_count), int(np.ceil(np.log2(agent_count)))
    expected = [(identity + np.roll(identity, 2 ** (t % period), 1)) / 2 for t in range(5)]
    actual = compute_matrices(networks.one_peer_exponential(agent_count), 5)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("build_network", "message"),
    [
        (lambda: networks.periodic([]), "graphs must be a list .* empty"),
        (lambda: networks.periodic(build_ring_phases(AGENT_COUNT)[:2]), "disconnected"),
        (lambda: networks.periodic([RING, networks.ring(3)]), r"number of agents, not \[3, 9\]"),
        (lambda: networks.periodic([nx.path_graph(2), nx.path_graph("ab")]), "same nodes"),
        (lambda: networks.periodic([DIRECTED]), "both ways.* is_directed=True"),
        (lambda: networks.pairwise(NETWORKS["failing"]), "takes a fixed network"),
        (lambda: networks.chebyshev(networks.base_two(6), 2), "fixed network"),
        (lambda: networks.failing(RING, 1), "disconnected"),
        (lambda: networks.failing(DIRECTED, 0.1), "cannot fail"),
        (lambda: networks.offline(networks.chebyshev(RING, 3), 0.1), "cannot fail.* rounds=3"),
        (lambda: networks.offline(RING, 30), "at most 1"),
    ],
)
def test_invalid_change_is_rejected_with_its_cause(build_network, message):
    with pytest.raises(ValueError, match=message):
        build_network()
