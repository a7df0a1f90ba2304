"""The oracle and the network as a custom solver uses them, and the costs that they record."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.tree_util import Partial

import dsbo_jax as dsbo
from dsbo_jax.solvers.base import Pair
from tests.reference import COSTS, KEY

ROWS = [np.array([1.0, 2, 3]), np.array([10.0]), np.array([100.0, 200])]
SHARDS = dsbo.Shards(ROWS, batch_size=4)
PROBLEM = dsbo.Problem(
    lambda x, y, row: row * y, lambda x, y, row: row * (y - x) ** 2, 0.0, 1.0, SHARDS, SHARDS
)


class Rule(dsbo.Solver):
    """A solver whose new x is the per-agent result of `rule`."""

    rule: Partial

    def init(self, x, y):
        return Pair(x, y)

    def step(self, state, t, oracle, network):
        result = self.rule(state.x.zeros(), state.y, t, oracle, network)
        x = result if isinstance(result, dsbo.Vector) else dsbo.Vector(result[:, None])
        return Pair(x, state.y)


def run_rule(rule, steps=1, network=None):
    network = network or dsbo.networks.path(3)
    sol = dsbo.solve(PROBLEM, network, Rule(Partial(rule)), steps=steps, key=KEY)
    return np.asarray(sol.state.x), [int(sol.history[cost][-1]) for cost in COSTS]


def test_indices_and_values_use_the_same_batch():
    table = jnp.array([np.resize(rows, 3) for rows in ROWS])

    def compute_result(x, y, t, oracle, network):
        rows = jnp.take_along_axis(table, oracle.lower_indices(draw=2), axis=1)
        return oracle.lower_values(x, y, draw=2) / rows.mean(axis=1)

    actual, (samples, *_) = run_rule(compute_result)
    np.testing.assert_allclose(actual, 1)
    assert samples == 3 * 4


def test_full_pass_and_network_mean_have_exact_values_and_costs():
    def compute_result(x, y, t, oracle, network):
        values = oracle.upper_values(x, y, draw="all")
        return values - network.mean(values)

    actual, costs = run_rule(compute_result)
    np.testing.assert_allclose(actual, np.array([2, 10, 150]) - 54, rtol=1e-6)
    # Both end agents send to the middle agent, which replies.
    assert costs == [6, 0, 2, 3]


def test_oracle_key_differs_between_steps():
    def compute_result(x, y, t, oracle, network):
        return jax.random.uniform(oracle.key, (3,))

    assert len(np.unique([run_rule(compute_result, steps)[0] for steps in (1, 2, 3)])) == 9


def mix_in_cond(x, y, t, oracle, network):
    return lax.cond(t % 7 == 0, lambda: network.mix(oracle.lower_products(x, y, y)[2]), lambda: x)


def mix_in_nested_loops(x, y, t, oracle, network):
    def run_iteration(i, v):
        return (
            lax.scan(lambda v, _: (network.mix(v), None), v, length=3)[0]
            + oracle.upper_gradients(x, y, i)[0]
        )

    return lax.fori_loop(0, t, run_iteration, x)


def mix_in_while_loop(x, y, t, oracle, network):
    return lax.while_loop(
        lambda v: network.mix(v).shared.max() > 0.1, lambda v: 0.5 * network.mix(v), y
    )


def evaluate_under_vmap(x, y, t, oracle, network):
    return jax.vmap(lambda draw: oracle.lower_values(x, y, draw))(jnp.arange(5)).sum(axis=0)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (mix_in_cond, [3 * 12, 3 * 3, 3, 3 * 3]),
        (mix_in_nested_loops, [190 * 12, 0, 190 * 3, 190 * 9]),
        (mix_in_while_loop, [0, 0, 20 * 9, 20 * 27]),
        (evaluate_under_vmap, [20 * 5 * 12, 0, 0, 0]),
    ],
)
def test_costs_follow_control_flow(rule, expected):
    assert run_rule(rule, steps=20)[1] == expected


def test_mean_counts_rounds_in_which_a_link_is_down():
    """The two links alternate. The last agent sends in round 1 and receives in round 3."""
    matrices = [np.array([[1, 1, 0], [1, 1, 0], [0, 0, 2]]) / 2]
    network = dsbo.networks.periodic([*matrices, matrices[0][::-1, ::-1]])
    assert run_rule(lambda x, y, t, oracle, network: network.mean(y), network=network)[1][2] == 4


def test_solve_rejects_step_that_changes_a_shape():
    with pytest.raises(ValueError, match=r"Rule\.step must keep the shapes"):
        run_rule(lambda x, y, t, oracle, network: jnp.ones(2))


def test_oracle_rejects_unknown_draw():
    with pytest.raises(ValueError, match=r"draw must be an integer.*'every' for the lower data"):
        run_rule(lambda x, y, t, oracle, network: oracle.lower_values(x, y, draw="every"))
