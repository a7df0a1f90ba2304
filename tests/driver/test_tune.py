"""`tune` on real runs, compared with `solve`. `test_moving_grid.py` tests the search itself."""

import dataclasses
import functools
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from matplotlib.figure import Figure

import dsbo_jax as dsbo
from dsbo_jax.driver import chunks
from dsbo_jax.driver.cell_runner import CellRunner
from dsbo_jax.driver.host_loop import HostLoop
from dsbo_jax.driver.tuning.search import Search
from dsbo_jax.driver.tuning.tune import _name_solvers
from dsbo_jax.plotting import plot
from tests.reference import KEY

AGENT_COUNT = 3
PROBLEM, OPTIMUM, _ = dsbo.problems.quadratic(agents=AGENT_COUNT, noise=0.5)
RING = dsbo.networks.ring(AGENT_COUNT)
# With no data to draw, it compiles faster.
EMPTY_PROBLEM = dsbo.Problem(lambda x, y, _: x @ y, lambda x, y, _: y @ y, np.zeros(1), np.zeros(1))


def compute_error(x, y):
    return jnp.sum((x - OPTIMUM) ** 2)


class Point(NamedTuple):
    x: dsbo.Vector
    y: dsbo.Vector


class Contraction(dsbo.Solver):
    """Multiplies 1 - x by 1 - `rate` at each step, and gossips `round_count` times."""

    rate: jax.Array = eqx.field(converter=jnp.float32)
    round_count: int = 1

    def init(self, x, y):
        return Point(x.zeros(), y)

    def step(self, state, t, oracle, network):
        x = state.x + self.rate * jax.tree.map(lambda v: 1 - v, state.x)
        for _ in range(self.round_count):
            x = network.mix(x)
        return Point(x, state.y)


class SynchronousContraction(Contraction):
    state_sharding: ClassVar = dataclasses.replace(Contraction.state_sharding, is_synchronous=True)

    def verdict(self, state):
        return state.x.norm()[0] > 0.99

    def report(self, state):
        return {"rate": state.x.norm()}


def compute_distance(x, y):
    return jnp.abs(1 - x[0])


def tune_contraction(grid, solvers=Contraction, problem=EMPTY_PROBLEM, network=RING, **options):
    options = {"metric": compute_distance, "steps": 10, "seeds": 1, "every": 1} | options
    return dsbo.tune(problem, network, solvers, grid, key=KEY, **options)


def test_optax_grid_moves_without_recompiling_and_best_cell_equals_solve_on_new_seeds():
    solvers = {
        "sgd": lambda rate: dsbo.Alternating(optax.sgd(rate), optax.sgd(0.2), lower_steps=1),
        "SABA": dsbo.SABA(0.1, 0.1),
    }
    options = {"steps": 30, "every": 30, "metrics": {"error": compute_error}}
    grid, executables = {"rate": [1e-5, 1e-4]}, set(chunks._run_segments._cache)
    with pytest.warns(RuntimeWarning, match="SABA is skipped. Saga reads"):
        table = dsbo.tune(PROBLEM, RING, solvers, grid, metric="error", key=KEY, **options)
    (new_key,) = set(chunks._run_segments._cache) - executables
    assert chunks._run_segments._cache[new_key].state.trace_count == 1

    (row,) = table.to_dict("records")
    assert row["rate"] > 1e-3
    assert (row["solver"], row["at_edge"], row["held_out"]) == ("sgd", False, True)
    best_trial = table.trials.loc[table.trials["error"].idxmin()]
    assert best_trial["rate"] == row["rate"]
    assert row["trial_count"] == len(table.trials) > 2
    keys = [jax.random.fold_in(KEY, seed) for seed in range(6)]
    solutions = [dsbo.solve(PROBLEM, RING, table.solvers["sgd"], key=k, **options) for k in keys]
    search, test = np.reshape([v.history["error"][-1] for v in solutions], (2, 3))
    expected = [search.mean(), test.mean(), test.std(ddof=1), test.min(), test.max()]
    actual = [best_trial["error"], *table.loc[0, ["error", "std", "min", "max"]]]
    np.testing.assert_allclose(actual, expected, rtol=1e-3)
    assert table.history["seed"].unique().tolist() == [3, 4, 5]


def test_grid_of_diverged_runs_moves_down():
    table = tune_contraction({"rate": [1e4, 1e5]}, test_seeds=0)
    assert table.loc[0, ["rate", "metric", "diverged", "held_out"]].tolist() == [1, 0, 0, False]


def test_expansions_do_not_count_as_shifts():
    table = tune_contraction({"rate": [1e6, 1e7]}, max_shifts=4, test_seeds=0)
    assert table.loc[0, ["rate", "at_edge"]].tolist() == [1, False]


def test_solvers_are_named_by_class_or_function():
    solvers = dsbo.DSBO, functools.partial(dsbo.FedNest, depth=2), compute_error, None
    assert list(_name_solvers(solvers)) == ["DSBO", "FedNest", "compute_error", "default"]


def test_list_of_solvers_runs_with_a_numpy_metric_and_no_grid_or_key():
    solvers = [Contraction(0.25), Contraction(0.5)]
    options = {"steps": 10, "seeds": 1, "every": 1, "target": 1e-9}
    with pytest.warns(dsbo.ConvergenceWarning, match="No solver reached target=1e-09"):
        table = dsbo.tune(
            EMPTY_PROBLEM, RING, solvers, None, metric=lambda x, y: 1 - np.asarray(x)[0], **options
        )
    assert table["solver"].tolist() == ["Contraction[1]", "Contraction[0]"]
    np.testing.assert_allclose(table["metric"], [0.5**10, 0.75**10], rtol=1e-4)


def test_best_cell_that_diverges_with_a_new_seed_is_replaced(monkeypatch):
    build_batch = CellRunner.build_batch

    def destabilize_best_cell(runner, cells, seeds):
        is_unstable = seeds == [1] and cells == [{"rate": 1}]
        return build_batch(runner, [{"rate": 1e20}] if is_unstable else cells, seeds)

    monkeypatch.setattr(CellRunner, "build_batch", destabilize_best_cell)
    with pytest.warns(RuntimeWarning, match="'rate': 1.0.*diverged with a new seed"):
        table = tune_contraction({"rate": [0.5, 1.0]})
    assert table.loc[0, ["rate", "diverged", "at_edge"]].tolist() == [0.5, 0, False]
    assert table.trials["rate"].tolist() == [0.25, 0.5, 1, 2]


def test_remaining_edge_and_divergence_are_reported():
    solvers = {"unstable": Contraction, "slow": Contraction}
    grid = {"rate": [1e-4, 1e-3], "unstable": {"rate": [1e20, 1e21]}}
    with pytest.warns(dsbo.ConvergenceWarning) as caught:
        table = tune_contraction(grid, solvers, max_shifts=1)
    assert "unstable diverged in every cell, of 4" in str(caught[0].message)
    assert "is best" not in str(caught[0].message)
    assert "slow is best at rate=0.01, on the edge" in str(caught[1].message)
    assert table[["solver", "at_edge", "diverged"]].values.tolist() == [
        ["slow", True, 0],
        ["unstable", True, 1],
    ]
    np.testing.assert_allclose(table["metric"], [0.99**10, np.nan], rtol=1e-5)
    ax = plot(table.history, "metric", ax=Figure().add_subplot())
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [
        "unstable, rate = 1e+18 (1 of 1 diverged)",
        "slow, rate = 0.01",
    ]


def test_budget_gives_each_cell_its_own_steps_and_skips_solvers_that_exceed_it():
    solvers = {"tuned": Contraction, "silent": Contraction(0.1, 0), "costly": Contraction(0.1, 14)}
    grid = {"rate": [0.1], "round_count": [1, 2]}
    with pytest.warns(RuntimeWarning, match="is skipped"):
        table = tune_contraction(grid, solvers, steps=None, budget={"rounds": 13})
    assert table.loc[0, ["round_count", "step", "rounds", "at_edge"]].tolist() == [1, 13, 13, False]
    assert table.trials["round_count"].tolist() == [1, 2]
    np.testing.assert_allclose(table.trials["metric"], 0.9 ** np.array([13, 6]), rtol=1e-5)
    assert [message.partition(" budget")[0] for message in table.skipped] == [
        "silent is skipped. It uses no rounds. Choose another",
        "costly is skipped. One step uses 14 rounds, and the",
    ]


@pytest.mark.parametrize(
    ("options", "expected_steps"),
    [({"steps": 1000}, 7), ({"steps": 3}, 3), ({"steps": None, "budget": {"rounds": 5.5}}, 5)],
)
def test_synchronous_solver_stops_at_convergence_or_at_a_limit(options, expected_steps):
    table = tune_contraction({}, SynchronousContraction(0.5), **options)
    assert table.loc[0, ["step", "metric"]].tolist() == [expected_steps, 0.5**expected_steps]


def test_reported_column_does_not_mix_with_a_setting_of_another_solver():
    solvers = {"reporting": SynchronousContraction(0.5), "tuned": Contraction}
    history = tune_contraction({"rate": [0.5, 1.0]}, solvers).history.set_index("solver")
    assert history.loc["reporting", "rate"].isna().all()
    assert history.loc["reporting", "reported_rate"].iloc[:3].tolist() == [0, 0.5, 0.75]


def test_target_ranks_by_a_derived_cost_for_a_maximized_host_metric():
    # The faster solver per step is the slower per round.
    solvers = {"fast": Contraction(0.5, 4), "cheap": Contraction(0.3), "slow": Contraction(0.01)}
    table = tune_contraction(
        {},
        solvers,
        metric="score",
        mode="max",
        target=0.9,
        cost="seconds",
        costs={"seconds": lambda history: 0.5 * history["rounds"]},
        host_metrics=lambda x, y: {"score": float(np.asarray(x)[0])},
    )
    assert table["solver"].tolist() == ["cheap", "fast", "slow"]
    assert table["seconds_needed"].tolist() == [0.5 * 7, 0.5 * 4 * 4, np.inf]
    np.testing.assert_allclose(table["score"], 1 - np.array([0.7, 0.5, 0.99]) ** 10, rtol=1e-5)


def test_each_problem_and_network_has_its_own_row_and_metric():
    metrics = {"one": compute_distance, "half": lambda x, y: jnp.abs(0.5 - x[0])}
    problems, networks = dict.fromkeys(metrics, EMPTY_PROBLEM), {"a": RING, "b": RING}
    table = tune_contraction(
        {"rate": [0.125, 0.25]}, Contraction, problems, networks, metric=metrics, steps=1
    )
    assert table[["problem", "network", "rate"]].values.tolist() == [
        [problem, network, rate]
        for problem, rate in [("one", 1), ("half", 0.5)]
        for network in networks
    ]
    assert table.solvers["half", "b", "Contraction"].rate == 0.5


def test_interrupted_search_keeps_its_rows_and_resumes(tmp_path, monkeypatch):
    grid, solvers = {"rate": [0.5, 1.0]}, {"first": Contraction, "second": Contraction}
    run_loop, find_best_settings, step_counts = HostLoop.run, Search.find_best_settings, []

    def run_and_count(loop, *arguments):
        step_counts.append(loop.steps.last - loop.step)
        return run_loop(loop, *arguments)

    def interrupt_second_solver(search):
        if step_counts:
            raise KeyboardInterrupt
        return find_best_settings(search)

    monkeypatch.setattr(HostLoop, "run", run_and_count)
    with monkeypatch.context() as patch:
        patch.setattr(Search, "find_best_settings", interrupt_second_solver)
        with pytest.raises(KeyboardInterrupt) as error:
            tune_contraction(grid, solvers, checkpoint=tmp_path)
    assert error.value.table["solver"].tolist() == ["first"]
    first_counts = step_counts.copy()
    step_counts.clear()
    table = tune_contraction(grid, solvers, checkpoint=tmp_path)
    assert step_counts == [0] * len(first_counts) + first_counts
    pd.testing.assert_frame_equal(table[:1], error.value.table[:1])
    assert table["rate"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"steps": None}, "Pass steps, or a budget"),
        ({"budget": 100}, "Name the cost"),
        ({"budget": {"bits": 1}}, "unknown cost 'bits'.*bits_sent"),
        ({"budget": {"rounds": 0}}, "must be positive"),
        ({"cost": "rounds"}, "Pass target"),
        ({"target": np.nan}, "target must be finite"),
        ({"mode": "maximize"}, "mode must be"),
        ({"metric": "eror"}, "one of .*consensus_error.*'eror'"),
        ({"metric": lambda x, y: x}, "not a scalar"),
        ({"metric": {"error": compute_error}}, "name of each problem"),
        ({"metrics": {"std": compute_error}}, "two columns 'std'"),
        ({"host_metrics": compute_error}, "must return a dictionary"),
        ({"bounds": {"rate": (0.5, 1)}}, "contains the grid's values"),
        ({"bounds": {"speed": (0, 1)}}, "not a numeric setting"),
        ({"grid": {"rate": [0.1], "speed": [1]}}, "No solver takes the setting 'speed'"),
        ({"grid": {"DSBO": {"rate": [0.1]}}}, "no solver has that name"),
        ({"solvers": ["DSBO"]}, "dictionary of those by name"),
        ({"solvers": []}, "one value or more"),
        ({"solvers": Contraction(0.1)}, "'rate'. A solver that is already constructed"),
        ({"solvers": [Contraction, dsbo.FedNest]}, "FedNest requires .*'smoothness'"),
        ({"grid": None}, "Contraction requires .*'rate'"),
        ({"metric": lambda x, y: np.asarray(x)}, "must be a scalar, but has shape"),
        ({"solvers": {"a": Contraction(0.1)}, "grid": {"a": {"rate": [1]}}}, "already constructed"),
    ],
)
def test_invalid_argument_is_rejected(options, cause):
    with pytest.raises(ValueError, match=cause):
        tune_contraction(**{"grid": {"rate": [0.1]}} | options)


def test_plot_counts_a_diverged_run_as_worst_for_a_maximized_metric():
    table = pd.DataFrame(
        {"rate": np.nan, "seed": range(3), "step": 1, "accuracy": [0.5, 0.9, np.nan]}
    )
    ax = plot(table, "accuracy", mode="max", ax=Figure().add_subplot())
    assert ax.lines[0].get_ydata().tolist() == [0.5]
    assert ax.get_legend() is None


def test_budget_accounts_for_a_growing_inner_loop():
    batch_samples = AGENT_COUNT * PROBLEM.lower_data.batch_size
    budget = {"samples": 1000 * batch_samples}
    table = tune_contraction({}, dsbo.DBSA(0.01, 0.1), PROBLEM, steps=None, budget=budget)
    # n steps of DBSA draw n (n + 3) / 2 batches.
    assert table.loc[0, "step"] == max(n for n in range(200) if n * (n + 3) <= 2000)
