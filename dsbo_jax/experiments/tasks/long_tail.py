"""Loss tuning on images with a long-tailed class distribution."""

import functools
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd

from ... import problems
from ...bilevel.data import Shards, splits
from ...bilevel.evaluation import evaluate
from ...problems import ClassLoss, Linear
from ..figures import save_figure
from .application_figures import plot_class_accuracies
from .images import Images, Rows
from .task import Task

# The row count of the first class over that of the last.
IMBALANCE_RATIO = 100
_BATCH_SIZE, _TOLERANCE, _STEP_COUNT = 32, 1e-2, 30


def build_task(data: Images, agents: int, seed: int = 0) -> Task:
    """Subsample `data` to a long tail, and partition it among `agents` by a Dirichlet law."""
    training, validation = subsample_classes(data)
    parts = splits.dirichlet([training.labels, validation.labels], agents, seed=seed)
    lower, upper = map(Shards.dealt, (training, validation), parts, (_BATCH_SIZE, _BATCH_SIZE))
    problem = problems.loss_tuning(lower, upper, np.bincount(validation.labels))
    counts, title = np.bincount(training.labels), f"Loss tuning on long-tailed {data.name}"

    def compute_recalls(y: Linear) -> np.ndarray:
        """Return the test accuracy of `y` on each class, or NaN for a class with no test row."""
        is_correct = pd.Series(data.predict_test_labels(y) == data.test.labels)
        return is_correct.groupby(data.test.labels).mean().reindex(range(data.classes)).to_numpy()

    @functools.cache
    def run_baselines() -> dict[str, np.ndarray]:
        log_inverse_frequency, zeros = jnp.log(counts.mean() / counts), jnp.zeros(data.classes)
        losses = {
            "plain": ClassLoss(zeros, zeros),
            "inverse_frequency": ClassLoss(log_inverse_frequency, zeros),
            "logit_adjustment": ClassLoss(zeros, -log_inverse_frequency),
        }
        return {
            name: compute_recalls(evaluate(problem, x, tolerance=_TOLERANCE).y)
            for name, x in losses.items()
        }

    def compute_history_metrics(x: ClassLoss, y: Linear) -> dict[str, float]:
        recalls = compute_recalls(y)
        return {
            "rarest_class_accuracy": float(recalls[-1]),
            "balanced_accuracy": float(np.nanmean(recalls)),
        }

    def compute_scores(x: ClassLoss, y: Linear) -> dict[str, float]:
        return compute_history_metrics(x, y) | {
            f"balanced_accuracy_{name}": float(np.nanmean(recalls))
            for name, recalls in run_baselines().items()
        }

    def save_figures(x: ClassLoss, y: Linear, output_directory: Path) -> None:
        recalls = {"tuned": compute_recalls(y), **run_baselines()}
        table = pd.DataFrame({"class": range(data.classes), "rows": counts, **recalls})
        table = table.assign(weight=np.exp(x.log_weights), offset=np.asarray(x.offsets))
        figure = plot_class_accuracies(table, list(recalls), title)
        save_figure(figure, table, output_directory / "classes")

    return Task(
        title=title,
        problem=problem,
        steps=4000,
        self_tuning_steps=_STEP_COUNT,
        stops_early=True,
        upper_step=0.03,
        lower_step=0.05,
        compute_scores=compute_scores,
        save_figures=save_figures,
        tolerance=_TOLERANCE,
        compute_history_metrics=compute_history_metrics,
    )


def subsample_classes(data: Images) -> tuple[Rows, Rows]:
    """Return training and validation rows of `data.pool`, with geometrically shrinking classes.

    A fifth of each class is for validation, and each class has at least one row in both sets.
    """
    class_indices = [np.flatnonzero(data.pool.labels == label) for label in range(data.classes)]
    if (count := min(map(len, class_indices))) < 2:
        raise ValueError(f"A class of {data.name} has {count} training images, and each needs 2.")
    sizes = np.geomspace(count, count / IMBALANCE_RATIO, data.classes).round().clip(2).astype(int)
    parts = [
        np.split(indices[:size], [-(-size // 5)])
        for indices, size in zip(class_indices, sizes, strict=True)
    ]
    validation, training = (data.pool.at(np.concatenate(part)) for part in zip(*parts, strict=True))
    return training, validation
