import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsbo_jax import networks, solve
from dsbo_jax.experiments.choices import build_solver
from dsbo_jax.experiments.tasks import catalogue
from dsbo_jax.experiments.tasks.tolls import ROADS, ROUTE_NAMES, solve_equilibria
from tests.reference import KEY


def compute_route_costs(flows, tolls, slope_factor=1):
    times = ROADS.free_times + slope_factor * ROADS.slopes * (flows @ ROADS.routes)
    return (times + np.array([tolls[0], 0, 0, 0, tolls[1], 0])) @ ROADS.routes.T


@given(st.floats(0.1, 20), st.tuples(st.floats(0, 40), st.floats(0, 40)), st.sampled_from([1, 2]))
def test_reference_uses_only_the_cheapest_routes(demand, tolls, slope_factor):
    (flows,) = solve_equilibria(np.array([demand]), tolls, slope_factor)
    costs = compute_route_costs(flows, tolls, slope_factor)
    assert flows.min() >= 0
    assert flows.sum() == pytest.approx(demand)
    assert costs[flows > 1e-9] == pytest.approx(costs.min())


def test_task_reaches_the_optimum_of_scipy(tmp_path, figures):
    task = catalogue.build_task("tolls", catalogue.TaskOptions(*[None] * 5, agents=6, seed=0))
    solution = solve(
        task.problem, networks.ring(6), build_solver("sparkle", task), key=KEY, steps=task.steps
    )
    task.save_figures(solution.x, solution.y, tmp_path)
    report = task.compute_scores(solution.x, solution.y)
    assert report["minutes"] == pytest.approx(report["minutes_of_scipy"], abs=1e-4)
    assert report["tolls"] == pytest.approx(report["tolls_of_scipy"], abs=0.02)
    objectives = [task.problem.upper(solution.x, flows, None) for flows in solution.y]
    assert np.mean(objectives) == pytest.approx(report["minutes"], rel=1e-5)
    names = "_of_system_optimum", "", "_of_marginal_cost_tolls", "_of_no_tolls"
    assert np.diff([report[f"minutes{name}"] for name in names]).min() > 0.1

    table, tolls = pd.read_csv(tmp_path / "flows.csv"), [*report["tolls"].values()]
    flows, expected = (
        table[[*ROUTE_NAMES]].to_numpy(),
        solve_equilibria(table["demand"].values, tolls),
    )
    np.testing.assert_allclose(flows, expected, atol=1e-3)
    np.testing.assert_array_equal(flows == 0, expected == 0)
    assert report["unused_routes"] == np.sum(expected == 0) > 0
    assert figures["flows"].axes[0].lines[1].get_xydata().tolist() == [tolls]
