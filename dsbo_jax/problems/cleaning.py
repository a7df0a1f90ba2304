"""Data cleaning: learning a weight for each training row."""

import operator
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float

from ..bilevel.data import Shards
from ..bilevel.problem import Problem
from ..bilevel.variables import Private, strip_markers
from ..common.checks import validate_integer, validate_scalar
from .linear import Linear, compute_cross_entropy, count_features, validate_labelled_rows

Classifier = Callable[[Array], Float[Array, " classes"]]


def cleaning(
    training: Shards,
    validation: Shards,
    classes: int,
    *,
    ridge: float | None = None,
    model: Classifier | None = None,
) -> Problem:
    """Weight each training row so that a classifier y minimizes a clean validation loss.

        g = sigmoid(x_i) cross-entropy(y; row i) + ridge |y|^2 / 2
        f = cross-entropy(y; validation row)

    The weights are private. In a solution, `x[k, i]` belongs to row i of agent k, which is
    `training.rows[0][k, i]`. Entries from index `training.sizes[k]` on are padding.

    Args:
        training: Rows `(features, label)`, some of them mislabelled.
        validation: Rows `(features, label)` with correct labels.
        classes: The number of classes. Labels start at 0.
        ridge: The weight of the penalty on the linear classifier, by default 1e-3.
        model: The initial y, in place of the linear classifier: an Equinox or Flax NNX module from
            one row's features to its logits. It has no penalty: use the optimizer's weight decay.
    """
    labels = np.arange(validate_integer(classes, "classes", 2))
    y0: Any = model
    if model is None:
        y0 = Linear.zeros(count_features(training, validation, labels), classes)
        penalty_weight = validate_scalar(1e-3 if ridge is None else ridge, "ridge", positive=True)
        lower = Partial(_compute_penalized_loss, penalty_weight)
    elif ridge is not None:
        raise ValueError(
            f"ridge={ridge} applies only to the linear classifier. With model=, omit it and use "
            "the weight decay of the lower optimizer, such as optax.adamw."
        )
    else:
        lower = Partial(_compute_weighted_loss)
        for name, shards in (("training", training), ("validation", validation)):
            validate_labelled_rows(shards, name, labels)
            logits = eqx.filter_eval_shape(operator.call, strip_markers(model), shards.row[0])
            if logits.shape != (classes,):
                raise ValueError(
                    f"model must return {classes} logits for one row of {name}, but returns the "
                    f"shape {logits.shape}."
                )
    x0 = Private(np.zeros(training.max_shard_size))
    return Problem(_compute_upper_loss, lower, x0, y0, validation, training.numbered())


def _compute_upper_loss(x: Array, y: Classifier, row: tuple[Array, Array]) -> Array:
    return compute_cross_entropy(y(row[0]), row[1])


def _compute_weighted_loss(
    x: Array, y: Classifier, sample: tuple[tuple[Array, Array], Array]
) -> Array:
    row, row_index = sample
    return jax.nn.sigmoid(x[row_index]) * _compute_upper_loss(x, y, row)


def _compute_penalized_loss(
    ridge: Array, x: Array, y: Any, sample: tuple[tuple[Array, Array], Array]
) -> Array:
    return _compute_weighted_loss(x, y, sample) + ridge * y.penalty()
