"""Data cleaning on images, half of which are relabelled at random."""

import functools
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax
import pandas as pd
from jaxtyping import Array
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from ... import problems
from ...bilevel.data import Shards
from ...bilevel.evaluation import evaluate
from ...problems import Linear
from ...solvers import Alternating
from ..choices import get_choice
from ..figures import save_figure
from .application_figures import plot_baseline_accuracies, plot_row_weights
from .images import Images, Rows
from .task import Task

RIDGE = 1e-3
_BATCH_SIZE, _TOLERANCE = 32, 1e-2
# The classifiers whose accuracies are compared are all fitted to this tighter tolerance.
_FIT_TOLERANCE = 2e-3
# Enough for about eight iterations of x. After those, F decreases only as the weights saturate and
# overfit the validation rows.
_STEP_COUNT = 10
# The sigmoid of this logit rounds to 1.
_SATURATED_LOGIT = 20.0
_MLP_WIDTH, _MLP_DEPTH, _MLP_BATCH_SIZE, _MLP_STEP_COUNT = 128, 2, 128, 600


def build_task(
    data: Images, agents: int, seed: int = 0, model: str = "linear", steps: int | None = None
) -> Task:
    """Build the task for the classifier `model`. An MLP's baselines train for `steps` steps."""
    batch_size = get_choice({"linear": _BATCH_SIZE, "mlp": _MLP_BATCH_SIZE}, model, "model")
    noisy = NoisyImages(data, agents, batch_size, seed)
    return _build_linear_task(noisy) if model == "linear" else _build_mlp_task(noisy, seed, steps)


class NoisyImages:
    """Uses a fifth of `images.pool` for validation, and relabels half of the rest at random.

    Attributes:
        shards: The agents' training rows and validation rows.
        baseline_rows: The rows on which each baseline is trained, by its name.
    """

    def __init__(self, images: Images, agents: int, batch_size: int, seed: int):
        validation_count = len(images.pool.labels) // 5
        if agents > validation_count:
            raise ValueError(
                f"{images.name} has {validation_count:,} validation rows, so some of {agents:,} "
                "agents would have an empty shard. Lower --agents."
            )
        self.images, self.validation = images, images.pool.at(slice(validation_count))
        features, self.true_labels = images.pool.at(slice(validation_count, None))
        labels, rng = self.true_labels.copy(), np.random.default_rng([seed, 1])
        labels[1::2] = rng.integers(images.classes, size=len(labels) // 2)
        self.training, self.is_wrong = Rows(features, labels), labels != self.true_labels

        # Contiguous shards keep the rows in the order of the weights in x.
        parts = np.array_split(np.arange(len(labels)), agents)
        shards = Shards([self.training.at(part) for part in parts], batch_size, weights="rows")
        self.shards = shards, Shards.split(self.validation, agents, batch_size, seed=seed)
        self._is_row = np.arange(shards.sizes.max()) < shards.sizes[:, None]
        self.baseline_rows = {
            "no_cleaning": self.training,
            "validation_rows_alone": self.validation,
            "clean_rows_alone": self.training.at(~self.is_wrong),
        }

    def score_weights(self, x: Array) -> dict[str, float]:
        """Return how well the logits `x` separate the mislabelled rows from the clean ones."""
        logits = np.asarray(x)[self._is_row]
        return {
            "wrong_rows_distrusted": float(np.mean(logits[self.is_wrong] < 0)),
            "clean_rows_distrusted": float(np.mean(logits[~self.is_wrong] < 0)),
            "weights_auc": float(roc_auc_score(~self.is_wrong, logits)),
        }

    def save_weights(self, x: Array, title: str, output_directory: Path) -> None:
        """Write the weights for the logits `x` to distrusted.csv and distrusted.png."""
        (agent, row), weight = np.nonzero(self._is_row), expit(np.asarray(x)[self._is_row])
        table = pd.DataFrame({"agent": agent, "row": row, "weight": weight})
        table = table.assign(label=self.training.labels, true_label=self.true_labels)
        images = self.training.features.reshape(-1, *self.images.mean.shape) + self.images.mean
        save_figure(plot_row_weights(table, images, title), table, output_directory / "distrusted")


def _build_linear_task(data: NoisyImages) -> Task:
    images, title = data.images, f"Data cleaning on {data.images.name}"
    problem = problems.cleaning(*data.shards, images.classes, ridge=RIDGE)

    def compute_accuracy(y: Linear) -> float:
        return float(np.mean(images.predict_test_labels(y) == images.test.labels))

    def compute_history_metrics(x: Array, y: Linear) -> dict[str, float]:
        loss = jax.vmap(y.loss)(*jax.device_put(data.validation)).mean()
        return {"validation_loss": float(loss), "test_accuracy": compute_accuracy(y)}

    def compute_scores(x: Array, y: Linear) -> dict[str, float]:
        """Return the accuracies of y*(x) and of the baselines, and the scores of the weights."""
        y = evaluate(problem, x, y=y, tolerance=_FIT_TOLERANCE).y
        baselines = {
            f"accuracy_{name}": compute_accuracy(fit_classifier(rows, y))
            for name, rows in data.baseline_rows.items()
        }
        return {"test_accuracy": compute_accuracy(y), **baselines, **data.score_weights(x)}

    return Task(
        title=title,
        problem=problem,
        steps=4000,
        self_tuning_steps=_STEP_COUNT,
        stops_early=True,
        upper_step=30,
        lower_step=0.3,
        compute_scores=compute_scores,
        save_figures=lambda x, y, directory: data.save_weights(x, title, directory),
        tolerance=_TOLERANCE,
        compute_history_metrics=compute_history_metrics,
    )


def fit_classifier(rows: Rows, initial: Linear) -> Linear:
    """Fit a linear classifier to `rows`, each with the weight 1, starting from `initial`."""
    training, unused_validation = Shards([rows], None), Shards([rows.at(slice(1))], None)
    problem = problems.cleaning(training, unused_validation, len(initial.biases), ridge=RIDGE)
    logits = np.full(len(rows.labels), _SATURATED_LOGIT)
    return evaluate(problem, logits, y=initial, tolerance=_FIT_TOLERANCE).y


def _build_mlp_task(data: NoisyImages, seed: int, steps: int | None) -> Task:
    images, title = data.images, f"Data cleaning with an MLP on {data.images.name}"
    shape = images.mean.size, images.classes, _MLP_WIDTH, _MLP_DEPTH
    model = eqx.nn.MLP(*shape, key=jax.random.key(seed))
    validation, test = jax.device_put((data.validation, images.test))
    step_count = _MLP_STEP_COUNT if steps is None else steps

    def compute_history_metrics(x: Array, y: eqx.nn.MLP) -> dict[str, float]:
        loss, accuracy = _score_model(y, validation)[0], _score_model(y, test)[1]
        return {"validation_loss": float(loss), "test_accuracy": float(accuracy)}

    @functools.cache
    def train_baselines() -> pd.DataFrame:
        """Train `model` centrally on each baseline's rows, with the agents' total batch size."""
        optimizer, rng = _build_lower_optimizer(step_count), np.random.default_rng([seed, 2])
        batch_size, records = _MLP_BATCH_SIZE * data.shards[0].agents, []
        recorded_steps = set(np.linspace(0, step_count, Task.record_count + 1, dtype=int))
        for name, rows in data.baseline_rows.items():
            y, state = model, optimizer.init(eqx.filter(model, eqx.is_array))
            for step in range(step_count + 1):
                if step in recorded_steps:
                    accuracies = (float(_score_model(y, v)[1]) for v in (validation, test))
                    records.append((name, step, *accuracies))
                batch = rows.at(rng.integers(len(rows.labels), size=batch_size))
                y, state = _take_training_step(optimizer, y, state, batch)
        table = pd.DataFrame(records, None, ["run", "step", "validation_accuracy", "test_accuracy"])
        best_index = table["validation_accuracy"][table["run"] == "no_cleaning"].idxmax()
        return pd.concat([table.loc[[best_index]].assign(run="early_stopping_alone"), table])

    def compute_scores(x: Array, y: eqx.nn.MLP) -> dict[str, float]:
        accuracies = train_baselines().groupby("run", sort=False)["test_accuracy"].last()
        return accuracies.add_prefix("accuracy_").to_dict() | data.score_weights(x)

    def save_figures(x: Array, y: eqx.nn.MLP, output_directory: Path) -> None:
        data.save_weights(x, title, output_directory)
        table, accuracy = train_baselines(), float(_score_model(y, test)[1])
        figure = plot_baseline_accuracies(table, accuracy, title)
        save_figure(figure, table, output_directory / "baselines")

    def build_solver(steps: int) -> Alternating:
        # A row's hypergradient can be below Adam's default epsilon. All shards have one
        # distribution, so y needs no drift correction.
        optimizers = optax.adam(0.1, eps=1e-11), _build_lower_optimizer(steps)
        return Alternating(*optimizers, lower_steps=2, drift_correction=0)

    return Task(
        title=title,
        problem=problems.cleaning(*data.shards, images.classes, model=model),
        steps=_MLP_STEP_COUNT,
        build_neural_solver=build_solver,
        upper_step=30,
        lower_step=0.1,
        compute_scores=compute_scores,
        save_figures=save_figures,
        compute_history_metrics=compute_history_metrics,
    )


def _build_lower_optimizer(step_count: int) -> optax.GradientTransformation:
    return optax.adamw(optax.cosine_decay_schedule(2e-3, max(step_count, 1)), weight_decay=0.01)


@eqx.filter_jit
def _score_model(model: eqx.nn.MLP, rows: Any) -> tuple[Array, Array]:
    """Return the mean cross-entropy and the accuracy of `model` on `rows`."""
    logits = jax.vmap(model)(rows.features)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, rows.labels)
    return losses.mean(), (logits.argmax(axis=1) == rows.labels).mean()


@eqx.filter_jit
def _take_training_step(
    optimizer: optax.GradientTransformation, model: Any, state: optax.OptState, batch: Rows
) -> tuple[Any, optax.OptState]:
    gradient, _ = eqx.filter_grad(_score_model, has_aux=True)(model, batch)
    updates, state = optimizer.update(gradient, state, eqx.filter(model, eqx.is_array))
    return eqx.apply_updates(model, updates), state
