import json
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer

from dsbo_jax import networks, problems
from dsbo_jax.experiments import comparison, names
from dsbo_jax.experiments.choices import NETWORKS, SOLVERS
from dsbo_jax.experiments.cli import main
from dsbo_jax.experiments.tasks import catalogue
from dsbo_jax.experiments.tasks.task import Task

# The portfolio tests use one number of agents, so that they share executables.
AGENT_COUNT = 20
PORTFOLIO = "portfolio", "--agents", AGENT_COUNT


@pytest.fixture
def run_cli(capfd):
    """Return a function that runs the command, checks its exit status and returns its output."""

    def run_arguments(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([*map(str, arguments)])
        assert not exit_info.value.code
        return capfd.readouterr()

    return run_arguments


@pytest.fixture
def get_report(run_cli):
    """Return a function that runs `dsbo run --json` and parses the report."""
    return lambda *arguments: json.loads(run_cli("run", *arguments, "--json").out)


def test_demo_tunes_a_classifier_and_plots_the_baseline(get_report, tmp_path, figures):
    report = get_report("hyperparameters", "--beside", "dsbo", "--out", tmp_path)
    assert report["converged"] is True
    assert report["objective"] < report["objective_of_dsbo"] < report["initial_objective"] / 3
    assert report["hypergradient_norm"] < 1e-3
    assert report["test_accuracy"] > 0.94
    history = pd.read_csv(tmp_path / "history.csv").groupby("solver", sort=False)
    expected = [report["objective"], report["objective_of_dsbo"]]
    assert history["objective"].last().tolist() == pytest.approx(expected)
    for line, (_, rows) in zip(figures["history"].axes[0].lines, history, strict=True):
        np.testing.assert_allclose(line.get_xydata(), rows[["samples", "objective"]])


def test_short_run_warns_and_keeps_the_file_name_as_text(run_cli, tmp_path, figures):
    # The name is invalid as Matplotlib's mathtext. The rows are the demo's, to share executables.
    path = tmp_path / r"$\frac{$.txt"
    np.savetxt(path, np.column_stack(load_breast_cancer(return_X_y=True)))
    output = run_cli("run", "hyperparameters", "--data", path, "--steps", 3, "--out", tmp_path)
    assert re.search(r"^converged +no$", output.out, flags=re.M)
    assert re.fullmatch(r"dsbo: The run has not converged .* Raise --steps\.\n", output.err)
    assert path.name in output.out
    assert path.name in figures["history"].get_suptitle()


def test_public_files_run_with_default_options(get_report, data_directory):
    files = "--data", data_directory / "a9a", "--test", data_directory / "a9a.t"
    report = get_report("hyperparameters", *files)
    assert report["hypergradient_norm"] < 5e-3
    assert report["test_accuracy"] > 0.84


def test_table_is_solved_as_regression_or_multiclass(get_report, tmp_path):
    rng = np.random.default_rng(0)
    for name, row_count in (("training", 300), ("test", 100)):
        table = pd.DataFrame({"a": rng.normal(size=row_count)})
        table["hue"] = rng.choice(list("rgb"), row_count)
        table["size"] = 500 + 30 * table["a"] + 50 * (table["hue"] == "r")
        table.to_csv(tmp_path / f"{name}.csv.gz")
    arguments = "hyperparameters", "--data", tmp_path / "training.csv.gz", "--agents", 3
    assert get_report(*arguments, "--test", tmp_path / "test.csv.gz")["test_r_squared"] > 0.999
    report = get_report(*arguments, "--label", "hue")
    # The size identifies red, and no feature distinguishes the other two classes.
    assert report["classes"] == 3
    assert 0.5 < report["test_accuracy"] < 0.8


def test_help_lists_every_name_without_importing_jax():
    choices = catalogue.PROBLEMS, NETWORKS, SOLVERS, comparison.COSTS
    listed = names.PROBLEMS, names.NETWORKS, names.SOLVERS, names.COSTS
    assert tuple(map(", ".join, choices)) == listed
    command = [sys.executable, "-X", "importtime", "-m", "dsbo_jax", "run", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "few-shot" in result.stdout
    assert not re.search(r"\| +(jax|numpy)$", result.stderr, flags=re.M)


def test_policy_evaluation_reaches_the_closed_form(get_report):
    report = get_report("policy-evaluation", "--agents", 5, "--network", "Random")
    assert report["squared_distance"] < 1e-5


def test_portfolio_reaches_a_stationary_point(get_report):
    assert get_report(*PORTFOLIO, "--solver", "federated")["hypergradient_norm"] < 0.03


def test_checkpoint_and_devices_do_not_change_the_result(get_report, tmp_path):
    arguments = *PORTFOLIO, "--solver", "sparkle", "--steps"
    expected = get_report(*arguments, 50)
    get_report(*arguments, 20, "--checkpoint", tmp_path)
    resumed = get_report(*arguments, 50, "--checkpoint", tmp_path)
    assert resumed["objective"] == expected["objective"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step_20", "step_50"]
    sharded = get_report(*arguments, 50, "--devices", 4)
    assert (expected["devices"], sharded["devices"]) == (1, 4)
    assert sharded["objective"] == pytest.approx(expected["objective"], rel=1e-5)


def test_compare_ranks_solvers_at_an_equal_budget(run_cli, tmp_path, figures):
    solvers = [f"--solver={name}" for name in ("dbsa", "DSBO", "dsgda-gt", "ma-dsbo")]
    options = ["--budget=hvps", "--steps=120", "--seeds=1", f"--out={tmp_path}"]
    output = run_cli("compare", *PORTFOLIO, *solvers, *options)
    assert "dsgda-gt is skipped. It uses no hvps" in output.out
    ranking = pd.read_csv(tmp_path / "ranking.csv")
    assert ranking.set_index("solver")["step"].to_dict() == {"dsbo": 120, "ma-dsbo": 20}
    assert ranking["hvps"].tolist() == [AGENT_COUNT * 120] * 2
    assert ranking["objective"].is_monotonic_increasing
    ends = sorted(line.get_xydata()[-1].tolist() for line in figures["comparison"].axes[0].lines)
    np.testing.assert_allclose(ends, sorted(ranking[["hvps", "error"]].values.tolist()))


def test_compare_shifts_the_grid_and_ranks_by_cost_to_accuracy():
    noisy, noiseless = (problems.quadratic(4, noise=noise).problem for noise in (0.1, 0))
    # The initial step sizes are 100 times too small.
    task = Task(title="", problem=noisy, exact_problem=noiseless, upper_step=1e-3, lower_step=1e-3)
    target = "seconds", 0.01
    setup = comparison.Comparison(task, networks.ring(4), "samples", 400, 2, 0, target, 0.5, 1e9)
    (row,) = comparison.compare_solvers(setup, ["sparkle"], None)[0].to_dict("records")
    assert min(row["alpha"], row["gamma"]) > 0.02
    assert row["error"] < 0.01
    assert 0 < row["least"] <= row["seconds_needed"] <= row["most"] < 0.5 * 200


def test_survey_plots_errors_against_samples_and_bits(run_cli, tmp_path, figures):
    run_cli("survey", "--solver=lead", "--steps=20", "--agents=3", f"--out={tmp_path}")
    table = pd.read_csv(tmp_path / "survey.csv")
    for ax, cost in zip(figures["survey"].axes, ["samples", "bits_sent"], strict=True):
        np.testing.assert_allclose(ax.lines[0].get_xydata(), table[[cost, "error"]])
    assert table["error"].iloc[0] == pytest.approx(1, abs=1e-4)
    assert table["bits_sent"].iloc[-1] == 20 * 3 * 3 * (31 * 3 + 32)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--network mesh", "no network 'mesh'"),
        ("--solver adam", "no solver 'adam'"),
        ("--agents 500", "empty shard"),
        ("--agents 0", "--agents"),
        ("--agents 1000000000", "--agents"),
        ("--label y", "--label needs a file.*--data"),
        ("--summary-rows skip", "--summary-rows needs a file"),
        ("--data nowhere.csv", "no such file"),
        (f"--out {__file__}", "exists"),
    ],
)
def test_invalid_option_gives_one_line(arguments, cause):
    with pytest.raises(SystemExit, match=cause) as exit_info:
        main(["run", "hyperparameters", *arguments.split(maxsplit=1)])
    assert "\n" not in exit_info.value.code


@pytest.mark.parametrize("command", ["run hyperparameters", "compare hyperparameters", "reproduce"])
def test_table_options_reach_the_reader(tmp_path, command):
    (path := tmp_path / "rows.csv").write_text(
        "grade;id;rent;note;y\n# 1;1;1.200;;0\nlow;2;950;;1\nlow;3;875;;1\nTotal;;3.025;;2\n"
    )
    options = "--ignore grade --ignore note --keep id --decimal , --no-comments --summary-rows skip"
    # This error follows a successful read, so nothing is compiled.
    with pytest.raises(SystemExit, match="has 3 rows, too few"):
        main([*command.split(), "--data", str(path), *options.split()])


def test_missing_cell_exits_the_process_with_one_line(tmp_path):
    (path := tmp_path / "rows.csv").write_text("1,2,0\n3,,1\n5,6,0\n7,8,1\n")
    command = [sys.executable, "-m", "dsbo_jax", "run", "hyperparameters", "--data", path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert "line 2, column 2" in result.stderr
