import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Lasso

from dsbo_jax import Shards, problems

ROW_COUNT, FEATURE_COUNT = 24, 5


def build_problem(features, labels, **options):
    shards = Shards.split((features, np.asarray(labels, float)), 2)
    return problems.lasso(shards, shards, **options)


@given(st.integers(0, 1000), st.integers(0, FEATURE_COUNT - 1))
def test_start_selects_a_feature_in_any_units(seed, zero_count):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(ROW_COUNT, FEATURE_COUNT))
    features[:, :zero_count] = 0
    features *= 10 ** rng.uniform(-4, 4, FEATURE_COUNT)
    targets = rng.normal(2, 1, ROW_COUNT) * 10 ** rng.uniform(-3, 3)
    problem = build_problem(features, targets)
    penalty = float(np.exp(problem.x0.l1))
    assert Lasso(penalty, max_iter=10**5).fit(features, targets).coef_.any()
    assert problem.y0.biases == pytest.approx(targets.mean(), rel=1e-5)
    covariances = np.abs(features.T @ (targets - targets.mean())) / ROW_COUNT
    assert penalty > covariances[zero_count:].min() / 11


def test_two_classes_start_at_the_log_odds():
    features = np.random.default_rng(0).normal(size=(ROW_COUNT, FEATURE_COUNT))
    labels = np.resize([1, 1, 1, -1], ROW_COUNT)
    problem = build_problem(features, labels, classes=2, private=True)
    assert problem.y0.value.biases == pytest.approx(np.log(3), rel=1e-5)
    gradient = features.T @ ((labels > 0) - 0.75) / ROW_COUNT
    assert np.exp(problem.x0.l1) == pytest.approx(np.median(np.abs(gradient)) / 10, rel=1e-4)


@pytest.mark.parametrize(
    ("scale", "labels", "classes"),
    [(1, [0.1, 0.1], None), (0, [0, 1], None), (np.nan, [0, 1], None), (1, [0, 2], 3)],
    ids=["one label value", "zero features", "NaN features", "missing class"],
)
def test_rows_without_a_solution_are_rejected(scale, labels, classes):
    features = scale * np.random.default_rng(0).normal(size=(ROW_COUNT, FEATURE_COUNT))
    with pytest.raises(ValueError, match="finite"):
        build_problem(features, np.resize(labels, ROW_COUNT), classes=classes)
