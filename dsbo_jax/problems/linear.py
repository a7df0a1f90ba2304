"""Linear models, their losses, and the validation of labelled data."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from ..bilevel.data import Shards
from ..common.checks import is_traced, validate_integer

Row = tuple[Float[Array, " features"], Float[Array, ""]]
RowLoss = Callable[[Array, Array], Array]


class Linear(NamedTuple):
    """A linear model. Calling it on features returns the logits of the classes, or a prediction."""

    weights: Float[Any, "features *classes"]
    biases: Float[Any, "*classes"]

    @classmethod
    def zeros(cls, features: int, classes: int) -> "Linear":
        """Return a classifier for `features` inputs and `classes` classes, initialized to 0."""
        shape = validate_integer(features, "features"), validate_integer(classes, "classes", 2)
        return cls(jnp.zeros(shape), jnp.zeros(classes))

    def __call__(self, features: Float[Array, "... features"]) -> Float[Array, "... classes"]:
        logits = apply_weights(features, self.weights)
        return logits + jnp.broadcast_to(self.biases, logits.shape)

    def loss(self, features: Float[Array, " features"], label: Int[Array, ""]) -> Float[Array, ""]:
        """Return the cross-entropy of one row with these `features` and `label`."""
        return compute_cross_entropy(self(features), label)

    def penalty(self) -> Float[Array, ""]:
        """Return half the squared norm. Including the biases makes the loss strongly convex."""
        return (jnp.sum(self.weights**2) + jnp.sum(self.biases**2)) / 2


def compute_cross_entropy(logits: Array, label: Array) -> Float[Array, ""]:
    """Return the softmax cross-entropy of one row's `logits` for the class index `label`."""
    log_probabilities = jax.nn.log_softmax(logits)
    one_hot = jax.nn.one_hot(label, len(logits), dtype=log_probabilities.dtype)
    return -jnp.sum(log_probabilities * one_hot)


def select_row_loss(classes: int | None) -> tuple[RowLoss, np.ndarray | None, tuple[int, ...]]:
    """Return the loss of an output and a label, the valid labels, and the output's shape.

    `classes` is the number of classes, or None for real labels.
    """
    if classes is None:
        return Partial(_compute_squared_error), None, ()
    if validate_integer(classes, "classes", min_value=2) == 2:
        return Partial(_compute_logistic_loss), np.array([-1, 1]), ()
    return Partial(compute_cross_entropy), np.arange(classes), (classes,)


def _compute_logistic_loss(logit: Array, label: Array) -> Array:
    return jax.nn.softplus(-label * logit)


def _compute_squared_error(prediction: Array, target: Array) -> Array:
    return (prediction - target) ** 2 / 2


def apply_weights(features: Any, weights: Any) -> Array:
    """Multiply dense or sparse `features` by `weights` at the highest precision."""
    with jax.default_matmul_precision("highest"):
        return features @ jnp.asarray(weights)


def validate_labelled_rows(
    shards: Shards, name: str, valid_labels: np.ndarray | None
) -> tuple[int, ...]:
    """Check that `shards` holds pairs (features, label), and return the shape of the features.

    `name` is the parameter that errors mention. `valid_labels=None` accepts any label.
    """
    row = shards.row if isinstance(shards, Shards) else None
    if not isinstance(row, tuple | list) or len(row) != 2 or getattr(row[1], "shape", None) != ():
        actual = f"has the type {type(shards).__name__}" if row is None else f"has the rows {row}"
        raise ValueError(
            f"{name} must be Shards whose rows are pairs (features, scalar label), but {actual}."
        )
    labels = shards.get_entries(lambda row: row[1])
    if valid_labels is not None and not is_traced(labels):
        with jax.ensure_compile_time_eval():
            is_valid = jnp.isin(labels, valid_labels).all()
        if not is_valid:
            expected = (
                "-1 or +1" if -1 in valid_labels else f"integers from 0 to {valid_labels[-1]}"
            )
            raise ValueError(
                f"Labels must be {expected}, but those of {name} range from {labels.min()} to "
                f"{labels.max()}. Encode the labels, or change the number of classes."
            )
    return row[0].shape


def count_features(training: Shards, validation: Shards, valid_labels: np.ndarray | None) -> int:
    """Validate the rows of `training` and `validation`, and return their number of features."""
    training_shape = validate_labelled_rows(training, "training", valid_labels)
    validation_shape = validate_labelled_rows(validation, "validation", valid_labels)
    if training_shape != validation_shape or len(training_shape) != 1:
        raise ValueError(
            f"The features must be vectors of one length, but have the shape {training_shape} for "
            f"training and {validation_shape} for validation."
        )
    return training_shape[0]
