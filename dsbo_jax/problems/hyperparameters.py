"""Tuning a penalty for each feature of a linear model."""

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Float

from ..bilevel.data import Shards
from ..bilevel.problem import Problem
from ..common.checks import validate_scalar
from .linear import Row, RowLoss, apply_weights, count_features, select_row_loss


def hyperparameters(
    training: Shards,
    validation: Shards,
    *,
    classes: int | None = 2,
    prior_weight: float = 1e-3,
    prior_centre: float = -3.0,
    start: float = 0.0,
) -> Problem:
    """Choose the log-penalties x so that the fitted weights y minimize the validation loss.

        g = loss(a.y, label) + sum_i exp(x_i) |y_i|^2 / 2
        f = loss(a.y, label) + prior_weight |x - prior_centre|^2 / 2

    This differs from the paper's form. A penalty linear in x would lose convexity at x <= 0, and
    with no prior x would diverge to infinity. y starts at 0, and there is no intercept.

    Args:
        training: Rows `(features, label)` for g. The features may be sparse.
        validation: Rows `(features, label)` for f.
        classes: With 2, labels are -1 and +1 and the loss is logistic. With more, labels start
            at 0, y has a column per class, and the loss is the cross-entropy. With None, labels
            are real and the loss is half the squared error.
        prior_weight: The weight of the Gaussian prior on x.
        prior_centre: The mean of the prior: the log-penalty of a feature that no row has.
        start: The initial value of every log-penalty.
    """
    loss, labels, class_axis = select_row_loss(classes)
    feature_count = count_features(training, validation, labels)
    prior = validate_scalar(prior_weight, "prior_weight"), np.asarray(float(prior_centre))
    upper = Partial(_compute_upper_loss, loss, *prior)
    lower = Partial(_compute_lower_loss, loss)
    x0, y0 = np.full(feature_count, float(start)), np.zeros((feature_count, *class_axis))
    return Problem(upper, lower, x0, y0, validation, training)


def accuracy(y: ArrayLike, features: ArrayLike, labels: ArrayLike) -> Float[Array, ""]:
    """Return the fraction of `labels` that the weights `y` predict from the dense `features`."""
    logits = apply_weights(jnp.asarray(features), y)
    predictions = logits.argmax(axis=-1) if jnp.ndim(y) > 1 else jnp.where(logits > 0, 1, -1)
    return jnp.mean(predictions == labels)


def _compute_lower_loss(loss: RowLoss, x: Array, y: Array, row: Row) -> Array:
    penalties = jnp.expand_dims(jnp.exp(x), range(1, y.ndim))
    return loss(apply_weights(row[0], y), row[1]) + jnp.sum(penalties * y**2) / 2


def _compute_upper_loss(
    loss: RowLoss, weight: Array, center: Array, x: Array, y: Array, row: Row
) -> Array:
    return loss(apply_weights(row[0], y), row[1]) + weight * jnp.sum((x - center) ** 2) / 2
