"""A model with large leaves gives the same results as that model stored in one flat array."""

import jax.numpy as jnp
import numpy as np
import pytest

import dsbo_jax as dsbo
from dsbo_jax import compressors, directions, estimators, exchanges, networks
from dsbo_jax.bilevel.variables import LARGE_LEAF_SIZE
from dsbo_jax.common.costs import COSTS
from tests.reference import KEY

RING = networks.ring(4)
RNG = np.random.default_rng(0)
SIZES = LARGE_LEAF_SIZE, 3, LARGE_LEAF_SIZE
# The leaves have different scales, so compressing each leaf separately would change the result.
INITIAL_LEAVES = [scale * RNG.normal(size=n) for scale, n in zip((1, 9, 3), SIZES, strict=True)]
ROWS = RNG.uniform(1, 2, size=(4, 4, 2))
COMBINATIONS = {
    "compressed gossip": {
        "estimator": estimators.Saga(),
        "exchange": exchanges.ByLevel(
            exchanges.Beer(compressors.TopK(0.1)), exchanges.Lead(compressors.Quantise(3))
        ),
    },
    "compressed uploads": {"exchange": exchanges.Server(0.5, compressor=compressors.RandomK(0.5))},
    "uncompressed": {
        "direction": directions.Implicit(radius=0.5),
        "estimator": estimators.Storm(0.5),
        "exchange": exchanges.ByLevel(exchanges.Local(2), exchanges.PushPull()),
    },
}


def compute_upper_loss(x, y, row):
    return jnp.sum((jnp.concatenate(y) - row[0]) ** 2 + jnp.concatenate(x) ** 2) / 2


def compute_lower_loss(x, y, row):
    return jnp.sum((jnp.concatenate(y) - row[1] * jnp.concatenate(x)) ** 2) / 2


def run_solver(solver, leaves):
    data = dsbo.Shards.stacked(ROWS, 2)
    problem = dsbo.Problem(compute_upper_loss, compute_lower_loss, leaves, leaves, data, data)
    return dsbo.solve(problem, RING, solver, steps=4, key=KEY)


@pytest.mark.parametrize("name", COMBINATIONS)
def test_large_leaves_match_flat_array(name, float64):
    solver = dsbo.Composed(0.1, 0.2, **COMBINATIONS[name])
    actual = run_solver(solver, INITIAL_LEAVES)
    expected = run_solver(solver, [np.concatenate(INITIAL_LEAVES)])
    np.testing.assert_allclose(np.hstack(actual.state.x), expected.state.x[0], atol=1e-12)
    np.testing.assert_allclose(np.hstack(actual.state.y), expected.state.y[0], atol=1e-12)
    for cost in COSTS:
        np.testing.assert_array_equal(actual.history[cost], expected.history[cost])
