"""Policy evaluation and risk-averse optimization, and the rates that the paper proves."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy.optimize import minimize

import dsbo_jax as dsbo
from dsbo_jax import problems, schedules
from tests.reference import KEY, compute_relative_error


def test_tabular_solution_is_the_value_function(float64):
    chain = np.array([[0.9, 0.1, 0], [0, 0.5, 0.5], [1, 0, 0]])
    rewards = np.array([[1.0, 0, 2], [3, -2, 0]])
    values = np.linalg.solve(np.eye(3) - 0.8 * chain, rewards.mean(axis=0))
    problem, x, y = problems.policy_evaluation(chain, np.eye(3), rewards, discount=0.8, ridge=0)
    np.testing.assert_allclose([x, y], [values, values])
    sampled = dsbo.evaluate(problem, x, samples=20_000, key=KEY)
    np.testing.assert_allclose(sampled.y, values, atol=0.02)


def test_closed_form_solution_is_stationary(float64):
    problem, x, _ = problems.policy_evaluation(*problems.random_chain(3), batch_size=None)
    assert dsbo.evaluate(problem, x).hypergradient_norm < 1e-12 < np.linalg.norm(x)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ((np.eye(2), np.ones((3, 1)), np.ones((4, 2))), "transitions must be"),
        ((np.ones((2, 2)), np.ones((2, 1)), np.ones((4, 2))), "Row 0 of transitions sums to 2"),
        ((np.eye(2), np.ones((2, 1)), np.full((4, 2), np.nan)), "rewards contains NaN"),
    ],
)
def test_invalid_chain_reports_its_cause(arrays, cause):
    with pytest.raises(ValueError, match=cause):
        problems.policy_evaluation(*arrays)


@pytest.mark.parametrize(
    ("order", "utility"), [(2.0, None), (1.5, lambda gain: -jnp.exp(-gain / 2))]
)
def test_risk_averse_matches_scipy_on_the_original_objective(order, utility):
    returns = problems.random_returns(5, assets=4, periods=60)
    shards = dsbo.Shards.stacked(returns, batch_size=16)
    if utility is None:
        problem = problems.portfolio(shards, 4)
    else:
        problem = problems.risk_averse(
            lambda x, r: utility(x @ r), np.ones(4) / 4, shards, order=order
        )

    def compute_objective(x):
        gains = returns @ x if utility is None else -np.exp(-returns @ x / 2)
        risk = np.mean(np.maximum(gains.mean() - gains, 0) ** order) ** (1 / order)
        return -(gains.mean() - 0.5 * risk - x @ x / 2)

    optimum = minimize(compute_objective, np.ones(4))
    solver = dsbo.DSBO(*(schedules.PolynomialDecay(a, 1500, 1) for a in (0.05, 0.3, 0.5)))
    solution = dsbo.solve(problem, dsbo.networks.ring(5), solver, steps=40_000, key=KEY)
    assert compute_relative_error(solution.x.decision, optimum.x) < 0.02
    assert dsbo.evaluate(problem, solution.x).value == pytest.approx(optimum.fun, abs=1e-4)


def compute_squared_distance(optimum, x, y):
    return jnp.sum((x - optimum) ** 2)


def run_mean_history(agents, seeds, steps):
    problem, optimum, _ = problems.policy_evaluation(*problems.random_chain(agents, states=3))
    table = dsbo.sweep(
        problem,
        dsbo.networks.ring(agents),
        lambda: dsbo.DSBO(**schedules.polyak_lojasiewicz(1.0, 20)),
        {},
        seeds=seeds,
        steps=steps,
        key=KEY,
        metrics={"error": Partial(compute_squared_distance, optimum)},
    )
    return table.groupby("step").mean().loc[steps // 8 :]


def test_error_decays_as_one_over_agents_times_steps():
    histories = {agents: run_mean_history(agents, seeds=40, steps=2000) for agents in (5, 10, 20)}
    scaled = [np.mean(k * h.index * h["error"]) for k, h in histories.items()]
    assert max(scaled) < 1.5 * min(scaled)
    history = histories[5]
    log_t = np.log(history.index + 20)
    assert np.polyfit(log_t, np.log(history["error"]), 1)[0] == pytest.approx(-1, abs=0.2)
    # The step of x and the disagreement about its direction both decay as 1 / t.
    assert np.polyfit(log_t, np.log(history["consensus_error"]), 1)[0] == pytest.approx(-4, abs=0.4)


def test_consensus_error_scales_as_the_step_size_squared():
    problem, steps = problems.quadratic(noise=0.3).problem, [0.0025, 0.005, 0.01, 0.02]
    grid = {"upper_step": steps, "lower_step": [0.05]}
    table = dsbo.sweep(problem, dsbo.networks.ring(8), dsbo.DSBO, grid, steps=20_000, key=KEY)
    errors = table.query("step > 15_000").groupby("upper_step")["consensus_error"].mean()
    assert np.polyfit(np.log(steps), np.log(errors), 1)[0] == pytest.approx(2, abs=0.1)
