"""The tables, statistics and figures of `dsbo reproduce`."""

import jax
import numpy as np
import pandas as pd
import pytest

import dsbo_jax as dsbo
from dsbo_jax.experiments import paper
from dsbo_jax.experiments.cli import main
from dsbo_jax.experiments.paper import accuracy, nonconvex, policy, rates
from tests.test_notebooks import run_notebook

# Except in tuning, these are the quick sizes of the paper's notebook, so executables are shared.
TINY = paper.Scale(
    agents=(3,),
    more_agents=(),
    dense_agents=0,
    tuning_steps=400,
    policy_steps=450,
    nonconvex_steps=(2000, 4000),
    records=4,
    runs=2,
    rate_runs=2,
)


def write_rows(path, rows):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(rows, 2))
    labels = features[:, 0] + rng.normal(size=rows) > 0
    pd.DataFrame({"sick": labels.astype(int), "a": features[:, 0], "b": features[:, 1]}).to_csv(
        path, index=False
    )
    return str(path)


@pytest.fixture(scope="module")
def results_directory(tmp_path_factory, figures):
    directory = tmp_path_factory.mktemp("paper")
    options = ["--data", write_rows(directory / "rows.csv", 80), "--label", "sick"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(paper, "QUICK", TINY)
        with pytest.raises(SystemExit) as exit_info:
            main(["reproduce", "--quick", *options, "--out", str(directory / "new")])
    assert not exit_info.value.code
    return directory / "new"


@pytest.mark.parametrize(
    "name", ["tuning-ring", "tuning-complete", "tuning-random", "policy-evaluation", "rates"]
)
def test_figure_plots_the_medians_of_its_table(results_directory, figures, name):
    table = pd.read_csv(results_directory / f"{name}.csv")
    assert set(table["K"]) == {3}
    keys = [key for key in ("method", "schedule", "upper_step", "step") if key in table]
    medians = table.groupby(keys, dropna=False).median(numeric_only=True).to_numpy()
    for ax in figures[name].axes[: 1 if name == "rates" else 3]:
        assert np.isclose(medians, ax.lines[0].get_ydata()[-1], rtol=1e-5, atol=0).any()


@pytest.mark.parametrize(("name", "methods"), [("tuning-ring", 2), ("policy-evaluation", 3)])
def test_baselines_use_equal_samples_within_one_step(results_directory, name, methods):
    final = (
        pd.read_csv(results_directory / f"{name}.csv").groupby("method")[["step", "samples"]].max()
    )
    assert len(final) == methods
    for steps, samples in final.drop("DSBO").to_numpy():
        # The inner loops grow, so the last step takes the fraction 2 / steps of all samples.
        assert samples == pytest.approx(final.at["DSBO", "samples"], rel=2 / steps)
        assert steps < final.at["DSBO", "step"] / 5


def test_losses_and_objective_are_aligned_by_record(results_directory):
    table = pd.read_csv(results_directory / "tuning-ring.csv").query("method == 'DSBO'")
    start, end = table.query("step == 0"), table.query("step == 400")
    np.testing.assert_allclose(start[["training_loss", "validation_loss"]], np.log(2), rtol=1e-5)
    # F is the validation loss at y*(x), plus a prior that is 0.0135 at the start.
    np.testing.assert_allclose(end["objective"], end["validation_loss"], atol=0.03)
    assert end["objective"].max() < start["objective"].min()


def test_nonconvex_gradient_is_exact_and_decays_at_the_proven_rate(results_directory):
    x, options = np.linspace(-2, 2, 5), {"samples": 100_000, "key": jax.random.key(0)}
    expected = dsbo.evaluate(nonconvex.build_problem(3), x, **options).hypergradient_norm ** 2
    np.testing.assert_allclose(
        nonconvex.compute_squared_gradient_norm(x, None), expected, rtol=0.03
    )
    exponents = nonconvex.summarise(pd.read_csv(results_directory / "nonconvex-rate.csv"))["slope"]
    assert exponents[0] == pytest.approx(-0.5, abs=0.15)


def test_paper_notebook_runs_and_computes_results(monkeypatch):
    namespace = run_notebook("paper", monkeypatch)
    assert not any(namespace[table].empty for table in ("tuning", "policy", "rates"))


def test_samples_to_accuracy_on_a_known_curve():
    samples = np.arange(100, 20_001, 100)
    runs = [
        pd.DataFrame({"method": "DSBO", "K": 5, "seed": seed, "samples": samples}).assign(
            error=level / (samples + 50), offset=(-1) ** seed + (0.002 / (samples + 50)) ** 0.5
        )
        for seed, level in enumerate([0.003, 0.009])
    ]
    table = accuracy.measure(pd.concat(runs))
    assert table["samples"].tolist() == [7500, 4000, 3000]
    assert table["start_alone"].tolist() == [2500, 1300, 1000]
    assert table[["low", "high"]].iloc[-1].tolist() == [1500, 4500]
    plotted = [line.get_xydata().tolist() for line in accuracy.draw(table).axes[0].lines[::2]]
    assert plotted == [[[5, 7500]], [[5, 4000]], [[5, 3000]]]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([9, 0, 9, 0], [9, 0, 9, 0], 40),  # a temporary crossing does not count
        ([9, 0, 0, 0], [9, 3, 2, 1], 30),  # a single run below the target does not count
        ([0, 0, 0, 0], [1, 1, 1, 1], 10),
        ([9, 0, 0, 9], [9, 0, 0, 9], np.inf),
        ([9, 0, 0, 0], [9, 0, np.nan, np.nan], np.inf),  # a diverged run is included
    ],
)
def test_mean_error_must_stay_below_the_target(first, second, expected):
    samples, errors = np.array([10, 20, 30, 40]), np.column_stack([first, second])
    assert accuracy.count_samples_to_target(samples, errors, target=1) == expected


def test_summary_includes_diverged_runs():
    table = pd.DataFrame({"seed": [0, 1], "error": [1, np.nan]})
    final = policy.summarise(table.assign(method="DSBO", K=5, step=1, samples=5))
    assert final["error"].isna().all()


def test_fits_recover_power_laws_and_skip_the_transient():
    t = np.arange(1.0, 601)
    transient = np.where(t < 100, 50, 1)
    decaying = {"schedule": "PL", "error": transient * 0.007 / (5 * t), "consensus_error": t**-4}
    constant = [
        {"schedule": "constant", "upper_step": alpha, "consensus_error": transient * alpha**2}
        for alpha in (0.1, 0.2)
    ]
    table = pd.concat(pd.DataFrame({"K": 5, "step": t, **part}) for part in [decaying, *constant])
    np.testing.assert_allclose(rates.summarise(table), [[5, 0.007, -1, -4, 2]])


def test_reproduce_rejects_too_few_rows_before_writing(tmp_path):
    options = ["--data", write_rows(tmp_path / "rows.csv", 80), "--label", "sick"]
    with pytest.raises(SystemExit, match="20 validation rows, too few for 100 agents"):
        main(["reproduce", *options, "--out", str(tmp_path / "new")])
    assert not (tmp_path / "new").exists()
