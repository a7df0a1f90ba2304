"""Lasso and elastic-net tuning on a data file."""

import dataclasses
import functools
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.datasets import load_diabetes

from ... import problems
from ...bilevel.evaluation import evaluate
from ...bilevel.problem import Problem
from ...common.errors import ConvergenceWarning
from ...problems import Linear, LogPenalties
from ..classification import (
    DataSet,
    Scaling,
    estimate_smoothness,
    partition_rows,
    score_logits,
    standardize_data,
)
from ..figures import escape_formulas, save_figure
from ..files import Data
from ..files.cells import quote_cell
from ..files.labelled import ColumnNames
from .application_figures import plot_lasso
from .task import Task

DEMO = "diabetes", functools.partial(load_diabetes, scaled=False)
_DEFAULT_AGENTS, _BATCH_SIZE = 10, 32
# The baseline's penalties, relative to the smallest one at which all weights are zero.
_GRID_RATIOS = np.geomspace(1, 1e-4, 17)
# Small penalties on many features are slow to fit. With more selected features than this, the
# grid search ends after this many consecutive increases of the validation error.
_LARGE_SUPPORT_SIZE, _MAX_INCREASE_COUNT = 100, 3
# This L2 penalty is below any rounding error, so the elastic net's executable fits the lasso.
_NEGLIGIBLE_LOG_L2 = -70.0


def build_task(
    name: str,
    data: Data,
    names: ColumnNames,
    agents: int | None = None,
    seed: int = 0,
    *,
    by_label: bool = False,
    per_feature: bool = False,
    elastic_net: bool = False,
) -> Task:
    """Return the task of tuning a sparse linear model on `data`, whose file is called `name`."""
    rows, scaling = standardize_data(data, name, seed)
    classes = [f"{v:.15g}" if isinstance(v, float) else v for v in data.classes or ()]
    indicators = _encode_targets(rows)
    if classes and not (is_present := indicators.any(axis=0)).all():
        raise ValueError(
            f"{name} has no training row of the class {quote_cell(classes[is_present.argmin()])}. "
            "Add rows of that class, or delete its rows."
        )
    agents = agents or min(_DEFAULT_AGENTS, len(rows.validation.labels))
    problem = problems.lasso(
        *partition_rows(rows, agents, _BATCH_SIZE, seed, by_label),
        classes=rows.classes,
        per_feature=per_feature,
        elastic_net=elastic_net,
        # f is a mean over the rows, so this prior has a standard deviation of about 1.
        prior_weight=1 / len(rows.validation.labels),
    )
    grid, best_model = _search_grid(problem, rows, scaling)
    # The validation error can have several local minima, so the run starts in the best one's basin.
    best = grid.iloc[:, 1].argmin()
    start = np.log(grid["l1_penalty"][best] / scaling.target_scale)
    x0 = problem.x0._replace(l1=np.full(np.shape(problem.x0.l1), start))
    problem = dataclasses.replace(problem, x0=x0, y0=best_model)
    title = f"{'Elastic net' if elastic_net else 'Lasso'} on {name}"
    title += per_feature * ", a penalty for each feature" + by_label * ", sorted by label"

    def describe_model(x: LogPenalties, y: Linear) -> tuple[dict[str, Any], pd.DataFrame]:
        # A gossip solver's y is only close to the solution, and has fewer zeros.
        model = evaluate(problem, x, y=y).y
        weights, biases = (np.asarray(v, float) for v in model)
        coefficients = (scaling.target_scale * weights.T / scaling.scales).T
        intercept = scaling.target_offset + scaling.target_scale * biases
        intercept -= scaling.offsets @ coefficients
        penalties = scaling.target_scale * np.exp(np.asarray(x.l1, float))

        table = pd.DataFrame({"feature": names.features[scaling.columns].astype(str)})
        table["l1_penalty"] = penalties
        table["effect"] = weights if weights.ndim == 1 else np.linalg.norm(weights, axis=1)
        columns = [f"coefficient_{v}" for v in classes] if weights.ndim > 1 else ["coefficient"]
        table = table.join(pd.DataFrame(coefficients, columns=columns))
        table = table.sort_values("effect", key=np.abs, ascending=False, kind="stable")
        selected = table[table["effect"] != 0]

        def get_selected(values: np.ndarray) -> dict[str, Any]:
            return dict(zip(selected["feature"], values[selected.index].tolist(), strict=True))

        scores = {k: v for k, v in {"label": names.label, "classes": classes}.items() if v}
        scores["l1_penalty"] = get_selected(penalties) if per_feature else float(penalties)
        scores |= {} if x.l2 is None else {"l2_penalty": float(np.exp(x.l2))}
        scores |= {"features": len(names.features), "selected_features": len(selected)}
        scores |= {"intercept": intercept.tolist(), "coefficients": get_selected(coefficients)}
        return scores | _score_model(model, rows, scaling), table

    def compute_scores(x: LogPenalties, y: Linear) -> dict[str, Any]:
        searched = grid.iloc[[best]].add_suffix("_of_grid_search").to_dict("records")[0]
        constant = grid.iloc[0, 1:-1].add_suffix("_of_intercept_only").to_dict()
        return describe_model(x, y)[0] | searched | constant

    def save_figures(x: LogPenalties, y: Linear, output_directory: Path) -> None:
        scores, table = describe_model(x, y)
        figure = plot_lasso(grid, table, scores, title)
        table["feature"] = escape_formulas(table["feature"])
        save_figure(figure, table, output_directory / "coefficients")
        grid.to_csv(output_directory / "grid.csv", index=False)

    smoothness = estimate_smoothness(rows, _BATCH_SIZE)
    return Task(
        title=title,
        problem=problem,
        upper_step=5 / smoothness,
        lower_step=0.5 / smoothness,
        curvature=(0.05, smoothness),
        compute_scores=compute_scores,
        save_figures=save_figures,
    )


def _encode_targets(rows: DataSet) -> np.ndarray:
    """Return the training labels as a matrix: one column of targets, or one for each class."""
    labels = rows.training.labels[:, None]
    if rows.classes is None:
        return labels
    return labels == ([-1, 1] if rows.classes == 2 else np.arange(rows.classes))


def _search_grid(problem: Problem, rows: DataSet, scaling: Scaling) -> tuple[pd.DataFrame, Linear]:
    """Fit the lasso at decreasing penalties, and return a table of the fits and the best model.

    The columns are the penalty, the results of `_score_model`, and the number of selected features.
    The first row is the model with only the intercept.
    """
    targets = _encode_targets(rows)[:, int(rows.classes == 2) :]
    gradient = rows.training.features.T @ (targets - targets.mean(axis=0)) / len(targets)
    model = best_model = problem.y0
    records, errors = list[dict[str, float]](), list[float]()
    l2 = None if problem.x0.l2 is None else np.asarray(_NEGLIGIBLE_LOG_L2)
    for penalty in np.linalg.norm(gradient, axis=1).max() * _GRID_RATIOS:
        if records:
            x = LogPenalties(np.full(np.shape(problem.x0.l1), np.log(penalty)), l2)
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                result = evaluate(problem, x, y=model)
            if not result.converged:
                break
            model = result.y
        scores = _score_model(model, rows, scaling)
        count = int(np.asarray(model.weights).reshape(gradient.shape).any(axis=1).sum())
        records.append(
            {"l1_penalty": scaling.target_scale * penalty, **scores, "selected_features": count}
        )
        errors.append(next(iter(scores.values())))
        best_model = model if errors[-1] == min(errors) else best_model
        increase_count = np.sum(np.diff(errors)[-_MAX_INCREASE_COUNT:] > 0)
        if count > _LARGE_SUPPORT_SIZE and increase_count == _MAX_INCREASE_COUNT:
            break
    return pd.DataFrame(records), best_model


def _score_model(model: Linear, rows: DataSet, scaling: Scaling) -> dict[str, float]:
    """Return the validation error, the test error, and for classes the test accuracy."""
    weights, biases = (np.asarray(v, float) for v in model)
    scores = {}
    for name, (features, labels) in ("validation", rows.validation), ("test", rows.test):
        outputs = features @ weights + biases
        if rows.classes is None:
            squared_error = float(np.mean((outputs - labels) ** 2))
            scores[f"{name}_rmse"] = scaling.target_scale * squared_error**0.5
        else:
            scores[f"{name}_loss"], accuracy = score_logits(outputs, labels)
    return scores | {"test_accuracy": accuracy} if rows.classes else scores
