"""The applications, run through `dsbo run` and compared with their baselines."""

import itertools
import zipfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.datasets import dump_svmlight_file
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from dsbo_jax import problems
from dsbo_jax.bilevel.data.row_range import RowRange
from dsbo_jax.experiments.files.omniglot import read_omniglot
from dsbo_jax.experiments.tasks import characters, cleaning, few_shot, images, representation
from tests.reference import KEY


def test_cleaning_downweights_wrong_labels(run_application, tmp_path, figures):
    results = run_application("cleaning")
    accuracy = results["test_accuracy"]
    assert accuracy > results["accuracy_no_cleaning"] + 0.04
    assert accuracy > results["accuracy_validation_rows_alone"] > 0.9
    assert accuracy > results["accuracy_clean_rows_alone"] - 0.03

    rows = pd.read_csv(tmp_path / "distrusted.csv")
    is_wrong = rows["label"] != rows["true_label"]
    assert is_wrong.mean() == pytest.approx(0.45, abs=0.03)
    assert is_wrong[rows["weight"].nsmallest(100).index].mean() > 0.85
    assert (rows["weight"][is_wrong] < 0.5).mean() == results["wrong_rows_distrusted"] > 0.9
    assert (rows["weight"][~is_wrong] < 0.5).mean() == results["clean_rows_distrusted"] < 0.15
    # The history has the solver's own classifier, which is fitted less accurately.
    recorded = pd.read_csv(tmp_path / "history.csv")["test_accuracy"].iloc[-1]
    assert recorded == pytest.approx(accuracy, abs=0.005)
    assert figures["history"].axes[1].lines[0].get_ydata()[-1] == pytest.approx(recorded)
    bars = [
        sum(bar.get_height() for bar in bars) for bars in figures["distrusted"].axes[0].containers
    ]
    assert bars == [(~is_wrong).sum(), is_wrong.sum()]

    # With the learned weights, scikit-learn must reach the same objective.
    data = images.load_images(None)
    validation_count = len(data.pool.labels) // 5
    features = np.column_stack([data.pool.features, np.ones(len(data.pool.labels))])
    model = LogisticRegression(fit_intercept=False, tol=1e-8)
    model.fit(
        features[validation_count:], rows["label"], rows["weight"] / (len(rows) * cleaning.RIDGE)
    )
    expected = log_loss(
        data.pool.labels[:validation_count], model.predict_proba(features[:validation_count])
    )
    assert results["objective"] == pytest.approx(expected, rel=1e-3)


def test_cleaning_with_an_mlp_beats_no_cleaning(run_application, tmp_path, figures):
    results = run_application("cleaning", "--model", "mlp", "--agents", 2, "--steps", 300)
    assert results["solver"] == "alternating"
    assert results["test_accuracy"] > results["accuracy_no_cleaning"] + 0.02
    assert results["accuracy_validation_rows_alone"] > 0.9
    rows = pd.read_csv(tmp_path / "distrusted.csv")
    is_clean = rows["label"] == rows["true_label"]
    pairs = np.subtract.outer(*(rows["weight"][mask].to_numpy() for mask in (is_clean, ~is_clean)))
    assert np.mean(pairs > 0) == pytest.approx(results["weights_auc"], abs=1e-3)
    assert results["weights_auc"] > 0.9

    # Early stopping selects by the validation rows, and not by the test rows.
    curve = pd.read_csv(tmp_path / "baselines.csv").query("run == 'no_cleaning'")
    best = curve.loc[curve["validation_accuracy"].idxmax()]
    assert results["accuracy_early_stopping_alone"] == pytest.approx(best["test_accuracy"])
    assert results["accuracy_no_cleaning"] == pytest.approx(curve["test_accuracy"].iloc[-1])
    assert best["step"] < curve["step"].iloc[-1] == 300
    assert figures["baselines"].axes[0].lines[0].get_ydata()[0] == results["test_accuracy"]


def test_representation_outperforms_local_training(run_application, tmp_path, figures):
    results = run_application("representation")
    assert results["test_accuracy"] > results["accuracy_alone"] + 0.015
    assert results["accuracy_alone"] > 0.88
    assert results["hypergradient_norm"] < 0.02
    means = pd.read_csv(tmp_path / "agents.csv")[["shared", "alone"]].mean().tolist()
    assert means == pytest.approx([results["test_accuracy"], results["accuracy_alone"]])
    assert [line.get_ydata().mean() for line in figures["agents"].axes[0].lines] == pytest.approx(
        means
    )


def test_fit_classifier_matches_scikit_learn():
    data = images.load_images(None)
    row_count = 200
    rows = data.pool.at(slice(row_count))
    reference = LogisticRegression(fit_intercept=False, tol=1e-8)
    reference.fit(
        np.column_stack([rows.features, np.ones(row_count)]).astype(float),
        rows.labels,
        1 / (row_count * cleaning.RIDGE),
    )
    actual = cleaning.fit_classifier(rows, problems.Linear.zeros(64, 10))
    np.testing.assert_allclose(np.vstack(actual), reference.coef_.T, atol=5e-3)


def test_partition_by_class_gives_agents_disjoint_rows_of_their_classes():
    labels = np.arange(120) % 3
    pool = images.Rows(np.arange(120)[:, None], labels)
    classes = np.array([[2, 0], [0, 1], [1, 2]])
    rows = representation.partition_by_class(pool, classes)
    indices = rows.features[..., 0]
    assert len(np.unique(indices)) == indices.size == 24
    np.testing.assert_array_equal(labels[indices], np.take_along_axis(classes, rows.labels, axis=1))


def test_informative_words_get_lower_penalties(run_application, tmp_path, figures):
    rng, labels = np.random.default_rng(0), np.arange(600) % 3
    counts = rng.poisson(0.2, (600, 200))
    counts[np.arange(600), labels] += rng.poisson(1.5, 600)
    dump_svmlight_file(counts, labels, str(tmp_path / "counts"), zero_based=False)
    results = run_application("words", "--data", tmp_path / "counts")
    assert results["validation_loss"] < results["validation_loss_single_penalty"] - 0.02
    assert results["test_loss"] < results["test_loss_single_penalty"]
    table = pd.read_csv(tmp_path / "penalties.csv")
    assert set(table.nsmallest(3, "log_penalty")["word"]) == {1, 2, 3}
    points = figures["penalties"].axes[0].collections[0].get_offsets()
    np.testing.assert_allclose(points, table[["documents", "log_penalty"]], rtol=1e-5)


def test_tuned_loss_improves_balanced_accuracy(run_application, tmp_path, figures):
    results = run_application("long-tail")
    assert results["balanced_accuracy"] > results["balanced_accuracy_plain"] + 0.03
    table = pd.read_csv(tmp_path / "classes.csv")
    assert table["rows"].is_monotonic_decreasing
    line = figures["classes"].axes[0].lines[0]
    np.testing.assert_allclose(line.get_xydata(), table[["rows", "tuned"]])


def write_omniglot(path, alphabets, drawings=4):
    """Write an archive in which character c of each alphabet has c + 1 black columns."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("__MACOSX/set/a/c/._0.png", "")
        for name, c, n in itertools.product(alphabets, range(6), range(drawings)):
            image = Image.fromarray(np.tile(np.arange(24) > c, (24, 1)))
            with archive.open(f"set/{name}/character{c}/{n}.PNG", "w") as file:
                image.save(file, "png")
    return path


def test_few_shot_tasks_are_sampled_from_one_alphabet(tmp_path):
    alphabets = read_omniglot(write_omniglot(tmp_path / "a.zip", "ab"), 24)
    assert alphabets["b"].sum(axis=(2, 3)).tolist() == [[24 * c] * 4 for c in range(1, 7)]
    numbers = np.broadcast_to(np.arange(48.0).reshape(12, 4, 1, 1), (12, 4, 2, 2))
    stream = characters.build_task_stream(numbers, [[[0, 6]], [[6, 6]]])
    (support, _), (queries, labels) = jax.device_get(
        stream.read_rows(RowRange(KEY, 0, 50, 50), 2).samples
    )
    support, queries = support[..., 0, 0], queries[..., 0, 0]
    assert [set(drawings.ravel() // 4) for drawings in support] == [
        set(range(6)),
        set(range(6, 12)),
    ]
    np.testing.assert_array_equal(queries // 4, np.take_along_axis(support, labels, 2) // 4)
    assert all(len(set(row)) == 20 for row in np.concatenate([support, queries], 2).reshape(-1, 20))


def test_few_shot_task_validates_its_archives(tmp_path):
    write_omniglot(tmp_path / "a.zip", "ab")
    task = few_shot.build_task(tmp_path / "a.zip", write_omniglot(tmp_path / "b.zip", "bc"), None)
    assert task.problem.agents == 2
    with pytest.raises(ValueError, match="Every alphabet of --test"):
        few_shot.build_task(tmp_path / "a.zip", tmp_path / "a.zip", None)
    with pytest.raises(ValueError, match="a task needs 5 of 4"):
        few_shot.build_task(write_omniglot(tmp_path / "c.zip", "a", 3), tmp_path / "b.zip", None)
    with pytest.raises(ValueError, match="Omniglot"):
        read_omniglot(Path(__file__), 24)
