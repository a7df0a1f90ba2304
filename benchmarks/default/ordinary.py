"""Ordinary problems, of the kinds that the default solver was designed on."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.tree_util import Partial
from scipy.io import loadmat
from scipy.stats import ortho_group
from sklearn.datasets import load_svmlight_file

from .reference import ReferenceProblem
from .tuning import build_tuning_problem, get_data_path, shuffle_rows


def draw_regression(
    row_count: int, feature_count: int, seed: int = 0, degrees_of_freedom: float = 1000
) -> tuple[np.ndarray, np.ndarray]:
    """Return features and targets, with two relevant features and a signal-to-noise ratio of 1.

    Features and noise follow Student's t, so few `degrees_of_freedom` give outliers.
    """
    rng = np.random.default_rng(seed)
    features = rng.standard_t(degrees_of_freedom, (row_count, feature_count))
    return features, features[:, :2] @ [0.8, -0.6] + rng.standard_t(degrees_of_freedom, row_count)


def build_ridge(index: Any = 0, factor: float = 1, start: float = 0.0) -> ReferenceProblem:
    """Return a ridge regression whose `features[index]` are multiplied by `factor`."""
    features, targets = draw_regression(800, 40)
    features[index] *= factor
    return build_tuning_problem("squares", features, targets, 16, start=start)


def build_classification(
    loss_name: str, row_count: int, positive_fraction: float, agent_count: int
) -> ReferenceProblem:
    """Return a binary classification with an intercept."""
    features, scores = draw_regression(row_count, 16, seed=1)
    labels = np.sign(scores - np.quantile(scores, 1 - positive_fraction))
    features = np.column_stack([np.ones(row_count), features])
    return build_tuning_problem(loss_name, features, labels, agent_count)


def build_huber() -> ReferenceProblem:
    features, targets = draw_regression(480, 12, seed=3)
    return build_tuning_problem("huber", features, 2500 * targets, 8)


def _compute_quadratic_upper(units: Any, x: Any, y: Any, row: Any) -> Any:
    return jnp.sum((y - row[0]) ** 2) + jnp.sum((x / units) ** 2) / 10


def _compute_quadratic_lower(units: Any, x: Any, y: Any, row: Any) -> Any:
    return jnp.sum(y * jnp.dot(row[0], y / 2 - jnp.dot(row[1], x / units)))


def build_quadratic(condition: float, units: Any = (1, 1, 1)) -> ReferenceProblem:
    """Return a quadratic in x / `units` with one row per agent.

    The lower Hessian is rotated, so that no diagonal scaling lowers its `condition` number.
    """
    rng, units = np.random.default_rng(2), np.float32(units)
    basis = ortho_group.rvs(9, random_state=rng)
    eigenvalues = np.logspace(0, -np.log10(condition), 9)
    hessians = basis * eigenvalues * rng.uniform(0.3, 1.7, (6, 1, 9)) @ basis.T
    tables = (rng.normal(1, 1, (6, 9)),), (hessians, rng.normal(0.3, 1, (6, 9, 3)))
    losses = Partial(_compute_quadratic_upper, units), Partial(_compute_quadratic_lower, units)
    return ReferenceProblem(*losses, np.zeros(3), np.zeros(9), *tables, 6)


def load_libsvm(name: str, agent_count: int = 20) -> ReferenceProblem:
    """Return logistic regression with a penalty per feature, on the LIBSVM file `name`."""
    features, labels = load_svmlight_file(get_data_path(name))
    rows = shuffle_rows(features.toarray(), labels)
    return build_tuning_problem("logistic", *rows, agent_count, per_feature=True)


def load_sonar() -> ReferenceProblem:
    table = pd.read_csv(get_data_path("sonar.csv"), header=None)
    labels = 2 * (table.pop(60) == "M") - 1
    rows = shuffle_rows((table - table.mean()) / table.std(), labels)
    return build_tuning_problem("logistic", *rows, 13, per_feature=True)


def load_ijcnn1() -> ReferenceProblem:
    """Return the field's usual benchmark, which has no prior."""
    arrays = loadmat(get_data_path("ijcnn1.mat"))
    rows = shuffle_rows(arrays["X"], arrays["y"].ravel())
    return build_tuning_problem("logistic", *rows, 8, per_feature=True, start=-2, prior_weight=0)


PROBLEMS: dict[str, Callable[[], ReferenceProblem]] = {
    "ridge": build_ridge,
    "a column times 30": lambda: build_ridge(np.s_[:, 3], 30),
    "a column times 1,000": lambda: build_ridge(np.s_[:, 3], 1000),
    "a start at 8": lambda: build_ridge(start=8),
    "a start at -12": lambda: build_ridge(start=-12),
    "a cell times 10,000": lambda: build_ridge(np.s_[9, 3], 10_000),
    "an agent's rows times 10": lambda: build_ridge(np.s_[:25], 10),
    "few rows": lambda: build_tuning_problem(
        "squares", *draw_regression(100, 32), 5, per_feature=True
    ),
    "heavy tails": lambda: build_tuning_problem(
        "squares", *draw_regression(720, 18, degrees_of_freedom=2.5), 12, per_feature=True
    ),
    "Huber, large targets": build_huber,
    "a rare class": lambda: build_classification("weighted", 4800, 0.0125, 6),
    "a rounded hinge": lambda: build_classification("hinge", 240, 0.5, 12),
    "condition 100": lambda: build_quadratic(100),
    "condition 1,000": lambda: build_quadratic(1000),
    "x in mixed units": lambda: build_quadratic(4, (0.01, 1, 100)),
    "sonar": load_sonar,
    "australian, scaled": lambda: load_libsvm("australian_scale"),
    "australian, raw": lambda: load_libsvm("australian"),
    "ijcnn1": load_ijcnn1,
}
