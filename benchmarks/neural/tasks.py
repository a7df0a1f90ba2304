"""The bilevel problems: a data mixture for a transformer, and data cleaning for an MLP."""

import dataclasses
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from sklearn.metrics import roc_auc_score

import dsbo_jax as dsbo
from dsbo_jax.experiments.files.idx import read_idx

from .transformer import VOCABULARY_SIZE, Transformer, compute_cross_entropy, draw_matrices

AGENT_COUNT = 4
# The number of steps of y for each step of x.
LOWER_STEPS = 5
ADAM_B2, WEIGHT_DECAY, MAX_GRADIENT_NORM, UPPER_EPSILON = 0.99, 0.01, 1.0, 1e-11

_DOMAIN_COUNT, _ROWS_PER_DOMAIN, _TEST_SEQUENCE_COUNT = 6, 2048, 512
_MAX_FILES, _MAX_BYTES_PER_FILE = 600, 40_000
_TRAINING_IMAGE_COUNT, _VALIDATION_IMAGE_COUNT, _TEST_IMAGE_COUNT = 10_000, 400, 4000
_CLASS_COUNT, _MEAN_PIXEL = 10, 0.29

Loss = Callable[[Any, Any, Any], jax.Array]


@dataclasses.dataclass(frozen=True)
class Task:
    """A problem and its training settings.

    The losses take a whole batch. The arrays of `validation` and `training` have the leading
    axes (agents, rows). `compute_scores(x, y)` evaluates a result on held-out data.
    """

    upper_loss: Loss
    lower_loss: Loss
    x0: np.ndarray
    y0: Any
    validation: tuple[np.ndarray, ...]
    training: tuple[np.ndarray, ...]
    batch_size: int
    steps: int
    upper_learning_rate: float
    lower_learning_rate: float
    is_x_private: bool = False
    compute_scores: Callable[[Any, Any], dict[str, float]] | None = None

    def build_network(self) -> dsbo.networks.Network:
        return dsbo.networks.ring(len(self.training[0]))

    def build_problem(self) -> dsbo.Problem:
        return dsbo.Problem(
            self.upper_loss,
            self.lower_loss,
            dsbo.Private(self.x0) if self.is_x_private else self.x0,
            self.y0,
            dsbo.Shards.stacked(self.validation, self.batch_size),
            dsbo.Shards.stacked(self.training, self.batch_size),
            batched=True,
        )

    def build_upper_optimizer(self) -> optax.GradientTransformation:
        return optax.adam(self.upper_learning_rate, eps=UPPER_EPSILON)

    def build_lower_optimizer(self) -> optax.GradientTransformation:
        """Return AdamW with clipping, a warm-up of 5% and a cosine decay to a tenth."""
        schedule = optax.warmup_cosine_decay_schedule(
            init_value=0,
            peak_value=self.lower_learning_rate,
            warmup_steps=1 + self.steps // 20,
            decay_steps=2 + self.steps,
            end_value=0.1 * self.lower_learning_rate,
        )
        adamw = optax.adamw(schedule, b2=ADAM_B2, weight_decay=WEIGHT_DECAY)
        return optax.chain(optax.clip_by_global_norm(MAX_GRADIENT_NORM), adamw)


def build_mixture_task() -> Task:
    """Return the mixture of six domains, from the files of installed packages.

    They are Python (the target), C headers, package metadata, file hashes, random bytes, and
    Python with its bytes shuffled.
    """
    model, rng = Transformer(block_count=2, width=64, sequence_length=64), np.random.default_rng(0)
    shape = _ROWS_PER_DOMAIN, model.sequence_length + 1
    python = _read_installed_files("scipy/**/*.py", (2 * shape[0], shape[1]))
    python, validation, test = np.split(rng.permutation(python), [shape[0], 3 * shape[0] // 2])
    domains = [
        python,
        _read_installed_files("numpy/**/*.h", shape),
        _read_installed_files("*.dist-info/METADATA", shape),
        _read_installed_files("*.dist-info/RECORD", shape),
        rng.integers(VOCABULARY_SIZE, size=shape),
        rng.permutation(python.ravel()).reshape(shape),
    ]
    sequences = np.concatenate(domains, dtype=np.int32)
    domain_indices = np.arange(len(sequences), dtype=np.int32) // _ROWS_PER_DOMAIN
    # Sorting by a perturbed domain index makes the agents' shards heterogeneous.
    order = np.argsort(rng.normal(domain_indices, 1.5))

    def compute_scores(x: Any, y: Any) -> dict[str, float]:
        losses = jax.jit(model.compute_losses)(y, test[:_TEST_SEQUENCE_COUNT])
        return {"test_loss": float(losses.mean())}

    training = _split_among_agents(sequences[order], domain_indices[order])
    task = _build_transformer_task(model, _split_among_agents(validation), training, batch_size=8)
    return dataclasses.replace(task, compute_scores=compute_scores)


def build_synthetic_task(model: Transformer, agent_count: int, batch_size: int) -> Task:
    """Return the mixture problem for `model` on random tokens, to measure time and memory."""
    rng, shape = np.random.default_rng(0), (agent_count, 256)
    validation, training = rng.integers(
        VOCABULARY_SIZE, size=(2, *shape, model.sequence_length + 1), dtype=np.int32
    )
    domain_indices = rng.integers(_DOMAIN_COUNT, size=shape, dtype=np.int32)
    return _build_transformer_task(model, (validation,), (training, domain_indices), batch_size)


def build_cleaning_task(directory: Path) -> Task:
    """Return the cleaning of Fashion-MNIST in `directory`, with half of the labels redrawn.

    x is a private logit for each training row, and y is an MLP with two hidden ReLU layers.
    """
    offsets = np.cumsum([_TRAINING_IMAGE_COUNT, _VALIDATION_IMAGE_COUNT, _TEST_IMAGE_COUNT])
    images, labels = (array[: offsets[-1]] for array in read_idx(directory, "train"))
    features = images.reshape(len(images), -1).astype(np.float32) / 255 - _MEAN_PIXEL
    (training_features, true_labels), validation, (test_features, test_labels) = zip(
        np.split(features, offsets[:-1]),
        np.split(labels.astype(np.int32), offsets[:-1]),
        strict=True,
    )
    rng, rows_per_agent = np.random.default_rng(0), _TRAINING_IMAGE_COUNT // AGENT_COUNT
    is_redrawn = rng.random(len(true_labels)) < 0.5
    random_labels = rng.integers(_CLASS_COUNT, size=len(true_labels)).astype(np.int32)
    noisy_labels = np.where(is_redrawn, random_labels, true_labels)
    row_indices = np.arange(len(true_labels), dtype=np.int32) % rows_per_agent

    def compute_logits(y: Any, features: Any) -> jax.Array:
        hidden = jax.nn.relu(features @ y["input"])
        return jax.nn.relu(hidden @ y["hidden"]) @ y["output"]

    def compute_upper_loss(x: Any, y: Any, batch: Any) -> jax.Array:
        features, labels = batch
        return compute_cross_entropy(compute_logits(y, features), labels).mean()

    def compute_lower_loss(x: Any, y: Any, batch: Any) -> jax.Array:
        features, labels, row_indices = batch
        losses = compute_cross_entropy(compute_logits(y, features), labels)
        return (jax.nn.sigmoid(x[row_indices]) * losses).mean()

    def compute_scores(x: Any, y: Any) -> dict[str, float]:
        predictions = np.argmax(compute_logits(y, test_features), axis=1)
        return {
            "test_accuracy": float(np.mean(predictions == test_labels)),
            "auc": float(roc_auc_score(noisy_labels == true_labels, np.ravel(x))),
        }

    return Task(
        compute_upper_loss,
        compute_lower_loss,
        x0=np.zeros(rows_per_agent, np.float32),
        y0=draw_matrices(
            input=(features.shape[1], 256), hidden=(256, 256), output=(256, _CLASS_COUNT)
        ),
        validation=_split_among_agents(*validation),
        training=_split_among_agents(training_features, noisy_labels, row_indices),
        batch_size=64,
        steps=4000,
        upper_learning_rate=0.1,
        lower_learning_rate=1e-3,
        is_x_private=True,
        compute_scores=compute_scores,
    )


def _build_transformer_task(
    model: Transformer, validation: Any, training: Any, batch_size: int
) -> Task:
    def compute_upper_loss(x: Any, y: Any, batch: Any) -> jax.Array:
        return model.compute_losses(y, *batch).mean()

    def compute_lower_loss(x: Any, y: Any, batch: Any) -> jax.Array:
        sequences, domain_indices = batch
        domain_weights = _DOMAIN_COUNT * jax.nn.softmax(x)
        return (domain_weights[domain_indices] * model.compute_losses(y, sequences)).mean()

    return Task(
        compute_upper_loss,
        compute_lower_loss,
        x0=np.zeros(_DOMAIN_COUNT, np.float32),
        y0=model.init_parameters(),
        validation=validation,
        training=training,
        batch_size=batch_size,
        steps=1500,
        upper_learning_rate=0.02,
        lower_learning_rate=3e-3,
    )


def _read_installed_files(pattern: str, shape: tuple[int, int]) -> np.ndarray:
    """Return the leading bytes of the files that match `pattern`, repeated or cut to `shape`."""
    site_packages = Path(sysconfig.get_path("purelib"))
    if not (paths := sorted(site_packages.glob(pattern))):
        raise FileNotFoundError(f"No file in {site_packages} matches {pattern!r}.")
    chunks = [np.fromfile(path, np.uint8, _MAX_BYTES_PER_FILE) for path in paths[:_MAX_FILES]]
    return np.resize(np.concatenate(chunks), shape).astype(np.int32)


def _split_among_agents(*arrays: np.ndarray) -> tuple[np.ndarray, ...]:
    return tuple(np.stack(np.split(array, AGENT_COUNT)) for array in arrays)
