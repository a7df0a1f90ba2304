"""A penalty for each word of a text classifier."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
from jaxtyping import Array
from scipy.interpolate import CubicHermiteSpline
from sklearn.feature_extraction.text import TfidfTransformer

from ... import problems
from ...bilevel.evaluation import evaluate
from ...bilevel.problem import Problem
from ..classification import DataSet, partition_rows, score_logits, split_data
from ..figures import save_figure
from ..files import Data, Rows
from .application_figures import plot_word_penalties
from .task import Task

_BATCH_SIZE, _TOLERANCE, _STEPS = 32, 1e-2, 12
# The search for one log-penalty takes steps of this length, up to this number.
_SEARCH_STEP, _MAX_SEARCH_STEPS = 2.0, 8


class _SinglePenalty(NamedTuple):
    """One log-penalty `x` for all words, the validation loss, its derivative, and the weights."""

    x: float
    loss: float
    derivative: float
    y: Array


def build_task(data: Data, name: str, agents: int, seed: int = 0) -> Task:
    """Return the task for the word counts in `data`, which are converted to tf-idf.

    The run starts from the best single penalty, which is also the centre of the prior.
    """
    rows = _apply_tf_idf(data, name, seed)
    shards = partition_rows(rows, agents, _BATCH_SIZE, seed)
    without_prior = problems.hyperparameters(*shards, classes=rows.classes, prior_weight=0)
    single = _search_single_penalty(without_prior, -np.log(len(rows.training.labels)) - 4)
    # F is a mean over the rows, so this prior is Gaussian with a standard deviation of 1.
    prior: Any = {"prior_weight": 1 / len(rows.validation.labels), "prior_centre": single.x}
    problem = problems.hyperparameters(*shards, classes=rows.classes, start=single.x, **prior)
    title = f"A penalty for each word of {name}"

    def compute_history_metrics(x: Array, y: Array) -> dict[str, float]:
        loss, accuracy = (
            _compute_loss_and_accuracy(y, rows.validation)[0],
            _compute_loss_and_accuracy(y, rows.test)[1],
        )
        return {"validation_loss": loss, "test_accuracy": accuracy}

    def compute_scores(x: Array, y: Array) -> dict[str, float]:
        def score_weights(y: Array) -> dict[str, float]:
            return compute_history_metrics(x, y) | {
                "test_loss": _compute_loss_and_accuracy(y, rows.test)[0]
            }

        baseline = {
            f"{key}_single_penalty": value for key, value in score_weights(single.y).items()
        }
        return {"words": len(x), **score_weights(y), "single_log_penalty": single.x, **baseline}

    def save_figures(x: Array, y: Array, output_directory: Path) -> None:
        documents = np.bincount(rows.training.features.indices, minlength=len(x))
        table = pd.DataFrame({"word": 1 + np.arange(len(x)), "documents": documents})
        table["log_penalty"] = np.asarray(x)
        save_figure(
            plot_word_penalties(table, single.x, title), table, output_directory / "penalties"
        )

    return Task(
        title=title,
        problem=dataclasses.replace(problem, y0=single.y),
        steps=2000,
        self_tuning_steps=_STEPS,
        stops_early=True,
        upper_step=100,
        lower_step=5,
        compute_scores=compute_scores,
        save_figures=save_figures,
        tolerance=_TOLERANCE,
        compute_history_metrics=compute_history_metrics,
        record_count=10,
    )


def _apply_tf_idf(data: Data, name: str, seed: int) -> DataSet:
    parts = split_data(data, name, seed)
    counts = [scipy.sparse.csr_array(part.features) for part in parts]
    if min(part.min() for part in counts) < 0:
        raise ValueError(
            f"{name} has negative features, but this task needs counts of words. Pass nonnegative "
            "counts, or use the task hyperparameters."
        )
    # The logarithm of a count below 1 would be negative.
    are_counts = all(np.all(part.data % 1 == 0) and part.data.all() for part in counts)
    transform = TfidfTransformer(sublinear_tf=bool(are_counts)).fit(counts[0]).transform
    classes = len(data.classes or ())
    labels = [2 * part.labels - 1 if classes == 2 else part.labels for part in parts]
    training, validation, test = map(Rows, map(transform, counts), labels)
    return DataSet(name, training, validation, test, classes)


def _search_single_penalty(problem: Problem, start: float) -> _SinglePenalty:
    """Bracket the best single log-penalty from `start`, then refine it by cubic interpolation."""

    def evaluate_penalty(x: float, guess: Any) -> _SinglePenalty:
        result = evaluate(problem, np.full(len(problem.x0), x), y=guess, tolerance=_TOLERANCE)
        return _SinglePenalty(
            float(x), float(result.value), float(result.hypergradient.sum()), result.y
        )

    last = evaluate_penalty(start, None)
    for _ in range(_MAX_SEARCH_STEPS):
        previous, last = (
            last,
            evaluate_penalty(last.x - np.copysign(_SEARCH_STEP, last.derivative), last.y),
        )
        if previous.derivative * last.derivative <= 0:
            ends = sorted((previous, last), key=lambda end: end.x)
            cubic = CubicHermiteSpline(*zip(*(end[:3] for end in ends), strict=True))
            grid = np.linspace(ends[0].x, ends[1].x, 201)
            return evaluate_penalty(
                grid[cubic(grid).argmin()], min(ends, key=lambda end: end.loss).y
            )
    return last


def _compute_loss_and_accuracy(y: Array, rows: Rows) -> tuple[float, float]:
    """Return the mean loss and the accuracy of the weights `y` on `rows`."""
    return score_logits(rows.features @ np.asarray(y), rows.labels)
