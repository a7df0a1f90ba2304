import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.datasets import dump_svmlight_file
from sklearn.linear_model import Lasso
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.preprocessing import StandardScaler

from dsbo_jax.experiments import classification, cli
from dsbo_jax.experiments.files import Data, Rows, read_data
from dsbo_jax.experiments.files.labelled import ColumnNames
from dsbo_jax.experiments.tasks import catalogue, lasso
from dsbo_jax.problems import LogPenalties

# This name is a spreadsheet formula, and invalid as Matplotlib's mathtext.
FORMULA = r"=$\frac{$"


def test_regression_matches_scikit_learn_in_the_units_of_the_file(
    run_application, tmp_path, figures
):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(80, 12)) * np.geomspace(1e-4, 1e5, 12)).add_prefix("v")
    table[FORMULA], table["constant"] = rng.integers(1950, 2020, 80), 7
    table["rent"] = 2e5 * table["v0"] - 3e-4 * table["v11"] + table[FORMULA] + rng.normal(0, 20, 80)
    table.to_csv(path := tmp_path / "rents.csv", index=False)
    # The manual's example of cross-validation runs the default solver, which compiles far longer.
    report = run_application("lasso", "--data", path, "--agents", 2, "--solver", "sparkle")
    assert report["label"] == "rent"

    training, validation, test = classification.split_data(read_data(path), "", seed=0)
    scaler = StandardScaler().fit(training.features)

    def fit_reference(penalty):
        return Lasso(penalty, tol=1e-10).fit(scaler.transform(training.features), training.labels)

    def compute_error(penalty, rows):
        predictions = fit_reference(penalty).predict(scaler.transform(rows.features))
        return root_mean_squared_error(rows.labels, predictions)

    penalty = report["l1_penalty"]
    expected = pd.Series(fit_reference(penalty).coef_ / scaler.scale_, table.columns[:-1])
    assert report["coefficients"] == pytest.approx(expected[expected != 0].to_dict(), rel=5e-3)
    assert 3 <= report["selected_features"] < 12
    coefficients = [report["coefficients"].get(name, 0) for name in expected.index]
    test_error = root_mean_squared_error(
        test.labels, test.features @ coefficients + report["intercept"]
    )
    assert report["test_rmse"] == pytest.approx(test_error)
    assert test_error == pytest.approx(compute_error(penalty, test), rel=1e-4)
    path_errors = [compute_error(v, validation) for v in np.geomspace(0.03, 30, 60)]
    assert report["validation_rmse"] == pytest.approx(min(path_errors), rel=1e-3)
    for baseline, penalty in (
        ("grid_search", report["l1_penalty_of_grid_search"]),
        ("intercept_only", 1e9),
    ):
        assert report[f"test_rmse_of_{baseline}"] == pytest.approx(
            compute_error(penalty, test), rel=1e-4
        )

    saved = pd.read_csv(tmp_path / "coefficients.csv", index_col="feature")
    assert saved["coefficient"]["'" + FORMULA] == pytest.approx(report["coefficients"][FORMULA])
    assert saved["coefficient"]["constant"] == 0
    labels = figures["coefficients"].axes[1].get_yticklabels()
    assert [label.get_text() for label in labels] == [*report["coefficients"]]


def test_multiclass_elastic_net_meets_the_optimality_conditions(tmp_path):
    counts = np.random.default_rng(0).poisson(2, (60, 4))
    data = Data([Rows(counts, counts[:, [0, 3, 1]].argmax(axis=1))], [0, 1, 2])
    dump_svmlight_file(*data.files[0], str(path := tmp_path / "words"), zero_based=False)
    options = catalogue.TaskOptions(path, *[None] * 4, 2, 0, per_feature=True, elastic_net=True)
    task, penalties = catalogue.build_task("lasso", options), np.array([0.01, 1, 0.2, 0.02])
    scores = task.compute_scores(LogPenalties(np.log(penalties), np.log(0.03)), task.problem.y0)
    assert scores["l1_penalty"] == pytest.approx({"1": 0.01, "4": 0.02})

    (features, labels), _, test = classification.split_data(data, "", seed=0)
    coefficients = np.array([scores["coefficients"].get(v, [0] * 3) for v in "1234"])
    residuals = softmax(features @ coefficients + scores["intercept"], axis=1) - np.eye(3)[labels]
    scales = features.std(axis=0)[:, None]
    weights = coefficients * scales
    gradient = (features - features.mean(axis=0)).T @ residuals / scales / len(
        labels
    ) + 0.03 * weights
    directions = weights[::3] / np.linalg.norm(weights[::3], axis=1, keepdims=True)
    np.testing.assert_allclose(gradient[::3], -penalties[::3, None] * directions, atol=1e-4)
    np.testing.assert_array_less(np.linalg.norm(gradient[1:3], axis=1), penalties[1:3])
    np.testing.assert_allclose(residuals.mean(axis=0), 0, atol=1e-4)
    probabilities = softmax(test.features @ coefficients + scores["intercept"], axis=1)
    assert scores["test_loss"] == pytest.approx(log_loss(test.labels, probabilities))


def test_class_without_training_rows_is_named():
    rows = [Rows(np.eye(6), np.arange(6) % class_count) for class_count in (2, 3)]
    with pytest.raises(ValueError, match="no training row of the class 'c'"):
        lasso.build_task("", Data(rows, [*"abc"]), ColumnNames(pd.RangeIndex(6)))


def test_other_problems_reject_the_options():
    with pytest.raises(SystemExit, match="tolls does not take --per-feature or --elastic-net"):
        cli.main(["run", "tolls", "--per-feature", "--elastic-net"])


def test_text_report_lists_the_first_coefficients():
    coefficients = {f"a_\x1b{index}": [index / 3, 1.0] for index in range(32)}
    lines = cli._format_report({"converged": True, "coefficients": coefficients}).splitlines()
    assert lines[3].split() == [r"'a_\x1b1'", "0.333333,", "1"]
    assert len(lines) == 33
    assert "2 more" in lines[-1]
