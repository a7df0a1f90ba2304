"""Tuning a training loss for imbalanced classes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float

from ..bilevel.data import Shards
from ..bilevel.problem import Problem
from ..common.checks import validate_scalar
from .linear import Linear, count_features


class ClassLoss(NamedTuple):
    """A cross-entropy with a log-weight and a logit offset for each class."""

    log_weights: Float[Array, " classes"]
    offsets: Float[Array, " classes"]

    def __call__(self, model: Linear, features: Array, label: Array) -> Float[Array, ""]:
        """Return the training loss of `model` on one row. Predictions do not use the offsets."""
        shifted = model._replace(biases=model.biases + self.offsets)
        return _select_entry(jnp.exp(self.log_weights), label) * shifted.loss(features, label)


def loss_tuning(
    training: Shards,
    validation: Shards,
    counts: np.ndarray,
    *,
    ridge: float = 1e-3,
    prior_weight: float = 1e-3,
) -> Problem:
    """Choose the training loss x that minimizes a linear classifier's balanced validation loss.

        g = exp(log_weights[c]) cross-entropy(y's logits + offsets; class c) + ridge |y|^2 / 2
        f = cross-entropy(y's logits; class c) / (classes * frequency of c) + prior_weight |x|^2 / 2

    x is a `ClassLoss`, and starts as the plain cross-entropy. The idea is that of AutoBalance
    (Li, Zhang, Thrampoulidis, Chen and Oymak, 2021).

    Args:
        training: Rows `(features, label)`, with labels that start at 0.
        validation: Rows `(features, label)`, all with equal weight: `weights="rows"`.
        counts: The number of validation rows of each class, summed over the agents.
        ridge: The weight of the penalty on y.
        prior_weight: The weight of the penalty on x.
    """
    counts = np.asarray(counts, float)
    if counts.ndim != 1 or not np.all(counts > 0):
        raise ValueError(
            f"counts must have a positive entry for each class, but is {counts.tolist()}. Give "
            "every class a validation row."
        )
    classes = len(counts)
    y0 = Linear.zeros(count_features(training, validation, np.arange(classes)), classes)
    upper = Partial(
        _compute_upper_loss, counts.mean() / counts, validate_scalar(prior_weight, "prior_weight")
    )
    lower = Partial(_compute_lower_loss, validate_scalar(ridge, "ridge", positive=True))
    x0 = ClassLoss(jnp.zeros(classes), jnp.zeros(classes))
    return Problem(upper, lower, x0, y0, validation, training)


def _select_entry(values: Array, label: Array) -> Array:
    # The derivative of indexing is a scatter, which is slow, and nondeterministic on a GPU.
    return jnp.sum(values * jax.nn.one_hot(label, len(values)))


def _compute_upper_loss(
    class_weights: Array, prior_weight: Array, x: ClassLoss, y: Linear, row: tuple
) -> Array:
    squared_norm = jnp.sum(x.log_weights**2 + x.offsets**2)
    return _select_entry(class_weights, row[1]) * y.loss(*row) + prior_weight * squared_norm / 2


def _compute_lower_loss(ridge: Array, x: ClassLoss, y: Linear, row: tuple) -> Array:
    return x(y, *row) + ridge * y.penalty()
