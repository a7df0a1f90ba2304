"""Gossip with the dense mixer, with neighbor lists, and with Chebyshev rounds."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.polynomial.chebyshev import chebval

import dsbo_jax as dsbo
from dsbo_jax import networks
from dsbo_jax.networks.mixing import Dense, Lists, build_list_mixer
from tests.reference import KEY


def build_both_layouts(network):
    """Return a copy of `network` with the dense mixer, and one with neighbor lists."""
    dense = Dense(network.W - np.diag(network.W.diagonal()))
    lists = build_list_mixer(
        network.mixer.get_edges(), network.agents, 2 if network.agents < 30 else 12
    )
    return [eqx.tree_at(lambda n: n.mixer, network, mixer) for mixer in (dense, lists)]


@pytest.mark.parametrize(
    "network",
    [networks.ring(1), networks.path(5), networks.star(9), networks.random(30, 0.5)],
    ids=["one agent", "path", "star", "random"],
)
def test_both_layouts_apply_w(network):
    values = np.random.default_rng(0).normal(size=(network.agents, 2, 3)).astype(np.float32)
    is_neighbor = (network.W > 0)[:, :, None, None]

    @jax.jit
    def run_rounds(networks, values):
        gossips = (dsbo.Gossip(network, 0, KEY) for network in networks)
        return [(g.mix(values), g.pull(values), g.neighbour_max(values)) for g in gossips]

    for mixed, pulled, maximum in jax.device_get(run_rounds(build_both_layouts(network), values)):
        np.testing.assert_allclose(mixed, np.tensordot(network.W, values, 1), atol=1e-6)
        np.testing.assert_allclose(pulled, mixed - values, atol=1e-6)
        np.testing.assert_array_equal(maximum, np.where(is_neighbor, values, -np.inf).max(axis=1))


def test_100_000_rounds_preserve_the_mean():
    values = 1 + np.random.default_rng(0).normal(size=(12, 8)).astype(np.float32)

    @jax.jit
    def run_rounds(network):
        gossip = dsbo.Gossip(network, 0, KEY)
        return jax.lax.fori_loop(0, 100_000, lambda _, v: gossip.mix(v), values)

    for network in build_both_layouts(networks.ring(12)):
        np.testing.assert_allclose(run_rounds(network), np.tile(values.mean(0), (12, 1)), atol=3e-6)


def test_sparse_graphs_use_memory_linear_in_edges():
    assert isinstance(networks.complete(30).mixer, Dense)
    for network in (networks.ring(100_000), networks.star(100_000)):
        assert isinstance(network.mixer, Lists)
        assert sum(leaf.size for leaf in jax.tree.leaves(network)) < 11 * network.agents


def test_chebyshev_rounds_apply_their_polynomial():
    ring = networks.ring(32)
    network, (eigenvalues, basis) = networks.chebyshev(ring, 10), np.linalg.eigh(ring.W)
    radius = eigenvalues[-2]
    at_eigenvalues, at_one = (chebval(v / radius, [0] * 10 + [1]) for v in (eigenvalues, 1))
    expected = basis * (1 + at_eigenvalues) / (1 + at_one) @ basis.T
    actual = jax.jit(lambda: dsbo.Gossip(network, 0, KEY).mix(jnp.eye(32)))()
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert network.spectral_gap == pytest.approx(1 - np.linalg.norm(expected - 1 / 32, 2))
    assert network.spectral_gap > 3 * (1 - radius**10)
