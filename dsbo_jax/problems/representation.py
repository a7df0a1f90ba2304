"""Representation learning: a shared network with a private head for each agent."""

from collections.abc import Callable

import equinox as eqx
import numpy as np
import optax
from jax.tree_util import Partial
from jaxtyping import Array

from ..bilevel.data import Shards
from ..bilevel.problem import Problem
from ..bilevel.variables import Private
from ..common.checks import validate_scalar
from .linear import Linear, validate_labelled_rows

Body = Callable[[Array], Array]


def representation(
    body: Body,
    training: Shards,
    validation: Shards,
    classes: int,
    *,
    ridge: float = 0.1,
    decay: float = 3e-3,
) -> Problem:
    """Train a shared network x so that each agent's linear head y generalizes.

        g = cross-entropy(y; x(training row)) + ridge |y|^2 / 2
        f = cross-entropy(y; x(validation row)) + decay |x|^2 / 2

    The heads are private, so the meaning of a label may differ between agents.

    Args:
        body: An Equinox module from one row's features to a vector.
        training: Rows `(features, label)` to fit the heads on.
        validation: Rows `(features, label)` to evaluate the heads on.
        classes: The number of classes in each agent's task. Labels start at 0.
        ridge: The weight of the penalty on a head.
        decay: The weight of the penalty on x, which limits overfitting to a few rows.
    """
    shape = validate_labelled_rows(training, "training", np.arange(classes))
    validate_labelled_rows(validation, "validation", np.arange(classes))
    output = eqx.filter_eval_shape(body, np.zeros(shape, training.row[0].dtype))
    if output.ndim != 1:
        raise ValueError(
            f"body must return a vector for one row, but returns the shape {output.shape}."
        )
    upper = Partial(_compute_upper_loss, validate_scalar(decay, "decay"))
    lower = Partial(_compute_lower_loss, validate_scalar(ridge, "ridge", positive=True))
    y0 = Private(Linear.zeros(output.size, classes))
    return Problem(upper, lower, body, y0, validation, training)


def _compute_upper_loss(decay: Array, x: Body, y: Linear, row: tuple[Array, Array]) -> Array:
    weights = eqx.filter(x, eqx.is_inexact_array)
    return y.loss(x(row[0]), row[1]) + decay * optax.tree.norm(weights, squared=True) / 2


def _compute_lower_loss(ridge: Array, x: Body, y: Linear, row: tuple[Array, Array]) -> Array:
    return y.loss(x(row[0]), row[1]) + ridge * y.penalty()
