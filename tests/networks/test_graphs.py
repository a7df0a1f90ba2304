"""Fixed networks: their weights, spectra and validation."""

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import dsbo_jax as dsbo
from dsbo_jax import networks
from tests.reference import KEY

GRAPHS = {
    networks.ring: nx.cycle_graph,
    networks.complete: nx.complete_graph,
    networks.path: nx.path_graph,
    networks.star: lambda k: nx.star_graph(k - 1),
    networks.exponential: lambda k: nx.circulant_graph(k, [h for h in (1, 2, 4, 8) if h < k]),
}


def compute_metropolis_matrix(graph):
    graph = nx.Graph(graph)
    graph.remove_edges_from(list(nx.selfloop_edges(graph)))
    indices = {node: index for index, node in enumerate(graph)}
    w = np.zeros((len(graph), len(graph)))
    for a, b in graph.edges:
        weight = 1 / (1 + max(graph.degree[a], graph.degree[b]))
        w[indices[a], indices[b]] = w[indices[b], indices[a]] = weight
    return w + np.diag(1 - w.sum(axis=1))


@pytest.mark.parametrize("agent_count", [1, 2, 3, 4, 5, 8, 12])
@pytest.mark.parametrize("builder", GRAPHS)
def test_named_graphs_have_metropolis_weights(builder, agent_count):
    expected = compute_metropolis_matrix(GRAPHS[builder](agent_count))
    np.testing.assert_allclose(builder(agent_count).W, expected, atol=1e-15)


@pytest.mark.parametrize("shape", [(1, 1), (1, 2), (1, 3), (2, 2), (2, 3), (3, 4)])
def test_torus_matches_periodic_grid(shape):
    expected = compute_metropolis_matrix(nx.grid_2d_graph(*shape, periodic=True))
    np.testing.assert_allclose(networks.torus(*shape).W, expected, atol=1e-15)
    np.testing.assert_allclose(networks.torus(np.prod(shape)).W, expected, atol=1e-15)


@given(agent_count=st.integers(1, 30), seed=st.integers(0, 1000))
def test_random_graphs_are_connected_and_reproducible(agent_count, seed):
    w = networks.random(agent_count, seed=seed).W
    graph = nx.from_numpy_array(w)
    assert nx.is_connected(graph)
    np.testing.assert_allclose(w, compute_metropolis_matrix(graph), atol=1e-15)
    np.testing.assert_array_equal(w, networks.random(agent_count, seed=seed).W)


def test_random_graphs_have_requested_density():
    assert np.mean(networks.random(200, 0.3).W > 0) == pytest.approx(0.3, abs=0.02)


def test_integer_nodes_are_agent_indices_and_zero_weight_edges_are_dropped():
    graph = nx.Graph([(2, 1), (1, 0, {"weight": 7}), (2, 3), (3, 0, {"weight": 0})])
    for network in (networks.from_graph(graph), networks.periodic([graph])):
        np.testing.assert_allclose(network.W, networks.path(4).W)


def test_multigraphs_and_sparse_matrices_are_accepted():
    graph = nx.MultiGraph([("b", "a"), ("a", "b"), ("a", "a"), ("a", (1, 2)), ("c", "a")])
    expected = compute_metropolis_matrix(graph)
    np.testing.assert_allclose(networks.from_graph(graph).W, expected)
    np.testing.assert_allclose(dsbo.Network(sparse.csr_matrix(expected)).W, expected)


def test_odd_cycle_with_zero_diagonal_is_accepted():
    assert dsbo.Network((1 - np.eye(3, dtype=np.float32)) / 2).spectral_gap == pytest.approx(0.5)


def test_directed_ring_follows_edge_directions():
    ring = networks.directed(nx.cycle_graph(6, nx.DiGraph))
    # An all-reduce traverses five edges to the root, and five more from it.
    assert ring.compute_all_reduce_cost(0, KEY) == (10, 10)
    assert ring.W[1].tolist() == [0.5, 0.5, 0, 0, 0, 0]
    assert ring.spectral_gap == pytest.approx(1 - np.cos(np.pi / 6))


@pytest.mark.parametrize(
    ("build_network", "expected"),
    [
        (lambda: networks.ring(1), 1),
        (lambda: networks.complete(7), 1),
        (lambda: networks.ring(20), 2 * (1 - np.cos(2 * np.pi / 20)) / 3),
        (lambda: networks.ring(5000), 2 * (1 - np.cos(2 * np.pi / 5000)) / 3),
        (lambda: networks.star(5000), 1 / 5000),
        (lambda: networks.from_graph(nx.hypercube_graph(11)), 2 / 12),
        (lambda: dsbo.Network([[0.1, 0.9], [0.9, 0.1]]), 0.2),
    ],
)
def test_spectral_gap_matches_closed_form(build_network, expected):
    assert build_network().spectral_gap == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("build_network", "message"),
    [
        (
            lambda: dsbo.Network([[0.5, 0.5], [0.7, 0.3]]),
            "not doubly stochastic: column 0 sums to 1.2",
        ),
        (lambda: dsbo.Network([[1.5, -0.5], [-0.5, 1.5]]), r"W\[0, 1\] is -0.5"),
        (lambda: dsbo.Network([[np.nan]]), r"W\[0, 0\] is nan"),
        (lambda: dsbo.Network(np.ones((2, 3))), r"square .* shape \(2, 3\)"),
        (
            lambda: dsbo.Network((np.eye(3) + np.roll(np.eye(3), 1, 0)) / 2),
            r"not symmetric: W\[0, 1\] is 0, but W\[1, 0\] is 0.5",
        ),
        (lambda: dsbo.Network(np.eye(3)), "disconnected"),
        (lambda: dsbo.Network([[0, 1], [1, 0]]), "periodic"),
        (lambda: networks.from_graph(nx.DiGraph([(0, 1)])), "directed"),
        (lambda: networks.directed(nx.path_graph(3, nx.DiGraph)), "not strongly connected"),
        (lambda: networks.directed(np.eye(3)), "NetworkX DiGraph"),
        (lambda: networks.random(50, 0.001), "all disconnected"),
        (lambda: networks.ring(0), "agents must be at least 1"),
        (lambda: networks.ring(2.5), "whole number"),
    ],
)
def test_invalid_network_is_rejected_with_its_cause(build_network, message):
    with pytest.raises(ValueError, match=message):
        build_network()
