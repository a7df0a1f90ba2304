import dataclasses
import os

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from matplotlib.figure import Figure

import dsbo_jax as dsbo
from dsbo_jax.driver.host_loop import HostLoop
from dsbo_jax.plotting import plot
from tests.reference import KEY

PROBLEM = dsbo.problems.quadratic(agents=5, noise=0.5).problem
RING = dsbo.networks.ring(5)
OPTIONS = {"steps": 300, "every": 100, "metrics": {"x": lambda x, y: x}}
GRID = {"upper_step": [0.01, 0.05], "lower_step": [0.1, 3]}
X = [f"x[{n}]" for n in range(4)]


@pytest.fixture(scope="module")
def table():
    return dsbo.sweep(PROBLEM, RING, dsbo.DSBO, GRID, seeds=[0, 5, 6], key=KEY, **OPTIONS)


def test_cell_equals_solve_although_others_diverge(table):
    assert list(table)[:4] == ["upper_step", "lower_step", "seed", "step"]
    assert len(table) == 2 * 2 * 3 * 4
    assert table["diverged"].equals(table["lower_step"] == 3)
    assert table[X[0]].isna().equals(table["diverged"] & (table["step"] > 0))
    for (upper, seed), cell in table[~table["diverged"]].groupby(["upper_step", "seed"]):
        key = jax.random.fold_in(KEY, seed)
        expected = dsbo.solve(PROBLEM, RING, dsbo.DSBO(upper, 0.1), key=key, **OPTIONS).history
        np.testing.assert_allclose(cell[X], expected["x"], atol=1e-5)
        np.testing.assert_array_equal(cell["floats_sent"], expected["floats_sent"], strict=True)


def test_chunks_give_the_same_table(table):
    chunked = dsbo.sweep(
        PROBLEM, RING, dsbo.DSBO, GRID, seeds=[0, 5, 6], key=KEY, memory=200_000, **OPTIONS
    )
    pd.testing.assert_frame_equal(chunked, table, atol=1e-5)


def test_chunk_that_diverges_before_first_record_has_nan_rows():
    grid = {"upper_step": [0.01], "lower_step": [1e30]}
    diverged = dsbo.sweep(PROBLEM, RING, dsbo.DSBO, grid, key=KEY, **OPTIONS)
    assert diverged["step"].tolist() == [0, 100, 200, 300]
    assert diverged[X[0]].isna().tolist() == [False, True, True, True]


def test_runs_under_vmap_share_one_copy_of_the_data():
    rows = dsbo.Shards.stacked((np.ones((5, 4000, 3)), np.ones((5, 4000))))
    problem = dsbo.problems.hyperparameters(rows, rows)

    def compute_x(problem, step):
        return dsbo.solve(problem, RING, dsbo.DSBO(step, 0.1), steps=100, key=KEY).x

    program = jax.make_jaxpr(jax.vmap(compute_x, (None, 0)))(problem, np.ones(7))
    assert "[5,4000,3]" in str(program)
    assert "[7,5,4000,3]" not in str(program)


def test_only_static_settings_recompile():
    traces = []

    def make_solver(rate, depth):
        def compute_lower_step(t):
            traces.append(depth)
            return optax.cosine_decay_schedule(rate / 100, 10)(t)

        return dsbo.DenseDSBO(0.1, compute_lower_step, 1, depth, 5, 1)

    table = dsbo.sweep(
        PROBLEM, RING, make_solver, {"rate": [1, 2, 3], "depth": [1, 2]}, steps=1, key=KEY
    )
    assert traces == [1, 2]
    last = table[table["step"] == 1]
    assert last[["rate", "depth"]].values.tolist() == [[r, d] for r in (1, 2, 3) for d in (1, 2)]
    assert last["hvps"].tolist() == [5 * 6 * (1 + depth) for depth in last["depth"]]


@pytest.mark.parametrize(
    ("grid", "cause"),
    [
        ({"upper_step": [], "lower_step": [1]}, "one value or more"),
        ({"upper_step": 0.1, "lower_step": [1]}, "must be a list"),
        ({"upper_step": [0.1, -1], "lower_step": [1]}, "upper_step must be at least 0"),
    ],
)
def test_invalid_grid_raises_with_cause(grid, cause):
    with pytest.raises(ValueError, match=cause):
        dsbo.sweep(PROBLEM, RING, dsbo.DSBO, grid, steps=1, key=KEY)


def test_metric_of_any_dtype_is_nan_after_divergence():
    metrics = {"count": lambda x, y: (x > 0).sum(), "flag": lambda x, y: x[0] > 0}
    table = dsbo.sweep(PROBLEM, RING, dsbo.DSBO, GRID, key=KEY, **OPTIONS | {"metrics": metrics})
    last = table[table["step"] == 300]
    assert last["diverged"].tolist() == [False, True] * 2
    assert all(last[name].isna().equals(last["diverged"]) for name in metrics)


def test_convergence_status_is_a_column():
    problem, grid = dsbo.problems.quadratic(agents=5).problem, {"tolerance": [1e-2, 1e-5]}
    short, long = (
        dsbo.sweep(problem, RING, dsbo.SelfTuning, grid, steps=n, every=1000, key=KEY)
        for n in (5, 2000)
    )
    assert not short["converged"].any()
    assert long["converged"].all()


def test_plot_does_not_merge_settings(table):
    ax = plot(table, "consensus_error", by="lower_step", ax=Figure().add_subplot())
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    assert labels[::2] == [f"lower step = 0.1, upper step = {upper}" for upper in (0.01, 0.05)]


def test_plot_draws_median_and_band_and_labels_divergences(table):
    ax = plot(table, "consensus_error", "samples", band=1, ax=Figure().add_subplot())
    runs = table.query("upper_step == 0.01 and lower_step == 0.1").groupby("samples")
    errors = runs["consensus_error"]
    np.testing.assert_allclose(ax.lines[0].get_xydata(), errors.median().reset_index())
    assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == errors.max().max()
    assert np.isnan(ax.lines[1].get_ydata()[1:]).all()
    label = ax.get_legend().get_texts()[1].get_text()
    assert label == "upper step = 0.01, lower step = 3.0 (3 of 3 diverged)"
    with pytest.raises(ValueError, match="no column 'loss'"):
        plot(table, "loss")


def test_sweep_varies_problems_networks_and_solvers():
    problems = {agents: dsbo.problems.quadratic(agents=agents).problem for agents in (3, 5)}
    networks = {"ring": RING, "path": dsbo.networks.path(3)}
    solvers = {"DSBO": dsbo.DSBO, "fixed": dsbo.Sparkle(0.01, 0.1)}
    grid = {"upper_step": [0.01, 0.05], "lower_step": [0.1]}
    table = dsbo.sweep(problems, networks, solvers, grid, key=KEY, **OPTIONS)
    last = table[table["step"] == 300]
    assert last.iloc[:, :4].fillna(0).values.tolist() == [
        [agents, network, *solver]
        for agents, network in ((3, "path"), (5, "ring"))
        for solver in (("DSBO", 0.01), ("DSBO", 0.05), ("fixed", 0))
    ]
    key = jax.random.fold_in(KEY, 0)
    expected = dsbo.solve(problems[5], RING, solvers["fixed"], key=key, **OPTIONS)
    np.testing.assert_allclose(list(last.iloc[-1][X]), expected.x, atol=1e-5)
    seconds = dsbo.modelled_seconds(last, latency=0.01, bandwidth=32).iloc[-1]
    assert seconds == pytest.approx(300 * (0.01 + 4 + 2 * 6))
    with pytest.raises(ValueError, match="No solver takes the setting 'rate'"):
        dsbo.sweep(PROBLEM, RING, solvers, grid | {"rate": [1]}, key=KEY, **OPTIONS)
    with pytest.raises(ValueError, match="data for 3 agents"):
        dsbo.sweep(problems, RING, solvers, grid, key=KEY, **OPTIONS)


def test_killed_sweep_resumes_from_checkpoint(table, tmp_path, monkeypatch):
    def run_sweep(problem=PROBLEM):
        options = {"seeds": [0, 5, 6], "key": KEY, "checkpoint": tmp_path, "checkpoint_seconds": 0}
        return dsbo.sweep(problem, RING, dsbo.DSBO, GRID, **options, **OPTIONS)

    starts, call, limit = [], HostLoop._run_segment, 100

    def run_segment_or_exit(loop, stop, records_start=False):
        if loop.step >= limit:
            raise SystemExit
        starts.append(loop.step)
        call(loop, min(stop, loop.step // 100 * 100 + 100), records_start)

    monkeypatch.setattr(HostLoop, "_run_segment", run_segment_or_exit)
    # Each of two chunks then has a run that does not diverge.
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    with pytest.raises(SystemExit):
        run_sweep()
    starts, limit = [], 1000
    pd.testing.assert_frame_equal(run_sweep(), table, atol=1e-5)
    assert min(starts) == 100
    starts = []
    pd.testing.assert_frame_equal(run_sweep(), table, atol=1e-5)
    assert set(starts) == {300}
    with pytest.raises(ValueError, match=r"another sweep\. It differs in the upper loss"):
        run_sweep(dataclasses.replace(PROBLEM, upper=lambda *at: 2 * PROBLEM.upper(*at)))
