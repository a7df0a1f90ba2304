"""Tuning the penalties of the lasso or the elastic net."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float

from ..bilevel import prox
from ..bilevel.data import Shards
from ..bilevel.passes import LossValue, Passes
from ..bilevel.problem import Problem
from ..bilevel.variables import Private
from ..common.checks import is_traced, validate_scalar
from ..common.compilation import Compiled
from ..common.consensus import ConsensusVector
from ..common.devices import Layout
from ..common.vectors import Vector
from .linear import Linear, Row, RowLoss, count_features, select_row_loss

# The L1 penalty starts at this fraction of one feature's gradient at zero weights. It is the median
# feature, because the largest gradients belong to the columns with the largest values. Its rank is
# limited, so that the first model on wide data is sparse.
_START_FRACTION, _MAX_START_RANK = 0.1, 20
# Smaller gradients do not count toward the median. That of a constant column is a rounding error.
_MIN_RELATIVE_GRADIENT = 1e-5


class LogPenalties(NamedTuple):
    """The x of `lasso`: the natural logarithms of the penalties.

    Attributes:
        l1: A scalar, or a vector with an entry for each feature.
        l2: A scalar for the elastic net, and None for the lasso.
    """

    l1: Float[Any, "*features"]
    l2: Float[Any, ""] | None = None


def lasso(
    training: Shards,
    validation: Shards,
    *,
    classes: int | None = None,
    per_feature: bool = False,
    elastic_net: bool = False,
    private: bool = False,
    prior_weight: float = 0.0,
) -> Problem:
    """Choose the `LogPenalties` x so that the sparse `Linear` model y validates best.

        g = loss(y(a), label) + sum_i exp(x.l1_i) |w_i| + exp(x.l2) |w|^2 / 2
        f = loss(y(a), label) + prior_weight |x.l1 - mean(x.l1)|^2 / 2

    w is `y.weights`, and the intercept `y.biases` has no penalty. The features are not rescaled,
    so with real labels exp(x.l1) is the `alpha` of scikit-learn's `Lasso`. It starts well below
    the penalty at which w is zero, and finding that start takes two passes over the training rows.

    Args:
        training: Rows `(features, label)` for g. The features may be sparse.
        validation: Rows `(features, label)` for f.
        classes: With None, labels are real and the loss is half the squared error. With 2, they
            are -1 and +1 and the loss is logistic. With more, they start at 0, the loss is the
            cross-entropy, and |w_i| is the Euclidean norm of a feature's weights for all classes.
        per_feature: Whether each feature has its own L1 penalty.
        elastic_net: Whether g has the L2 term.
        private: Whether each agent fits its own y, as a fold of cross-validation does.
        prior_weight: The weight of a Gaussian prior that keeps the features' penalties similar.
    """
    loss, labels, class_axis = select_row_loss(classes)
    feature_count = count_features(training, validation, labels)
    upper = Partial(_compute_upper_loss, loss, validate_scalar(prior_weight, "prior_weight"))
    lower = Partial(_compute_lower_loss, loss)
    zeros = Linear(np.zeros((feature_count, *class_axis)), np.zeros(class_axis))

    unpenalized = Problem(lower, lower, LogPenalties(np.zeros(())), zeros, training, training)
    layout = unpenalized.layout(None, training.agents)
    with layout.enter_mesh():
        sharded = layout.replicate(unpenalized.shard_by_agent(layout))
        biases, l1, l2 = _compute_start(sharded, layout, classes)
    if not is_traced(l1):
        actual = training.get_entries(lambda row: row[1])
        has_all_classes = labels is None or jnp.isin(labels, actual).all()
        if not (has_all_classes and actual.min() < actual.max() and jnp.isfinite(l1)):
            raise ValueError(
                "The training rows need two label values, every class, and a feature that varies "
                "with the label, and their values must be finite. Use other training rows."
            )
    x0 = LogPenalties(
        jnp.full(feature_count, l1) if per_feature else l1, l2 if elastic_net else None
    )
    y0 = zeros._replace(biases=biases)
    term = Linear((prox.GroupL2 if class_axis else prox.L1)(_compute_l1_weight), None)
    return Problem(
        upper, lower, x0, Private(y0) if private else y0, validation, training, lower_prox=term
    )


@Compiled
def _compute_start(problem: Problem, layout: Layout, classes: int | None) -> tuple[Array, ...]:
    """Return the best intercept for zero weights, and the initial log-penalties L1 and L2."""
    passes, (x_space, y_space) = (
        Passes.from_problem(problem, layout, jax.random.key(0)),
        problem.spaces,
    )

    def compute_loss(biases: Array) -> tuple[LossValue, Linear]:
        y = y_space.pack(problem.y0._replace(biases=biases), layout.agents, "y")
        loss = passes.compute_lower(
            *(ConsensusVector(v.shared, None) for v in (x_space.zeros(), y))
        )
        return loss, y_space.unpack(Vector(loss.grad_y.shared, None))

    # At y = 0, the intercept's gradient is a constant minus the mean label or the class frequency.
    residual = -compute_loss(problem.y0.biases)[1].biases
    if classes is None:
        biases = residual
    elif classes == 2:
        biases = 2 * jnp.arctanh(2 * residual)
    else:
        biases = jnp.log(1 / classes + residual)
        biases -= biases.mean()
    loss, gradient = compute_loss(biases)
    norms = jnp.linalg.norm(gradient.weights.reshape(len(gradient.weights), -1), axis=1)
    largest = jax.lax.top_k(norms, min(len(norms), 2 * _MAX_START_RANK))[0]
    scale = largest[jnp.sum(largest > _MIN_RELATIVE_GRADIENT * largest[0]) // 2]
    l1 = jnp.log(_START_FRACTION * scale)
    # The L2 penalty has the unit of a squared feature.
    return biases, l1, l1 + jnp.log(scale / (2 * loss.value))


def _compute_l1_weight(x: LogPenalties) -> Array:
    return jnp.exp(x.l1)


def _compute_lower_loss(loss: RowLoss, x: LogPenalties, y: Linear, row: Row) -> Array:
    value = loss(y(row[0]), row[1])
    if y.biases.ndim:
        # The softmax is invariant to a common shift of the intercepts, so this makes y* unique.
        value += y.biases.mean() ** 2 / 2
    return value if x.l2 is None else value + jnp.exp(x.l2) * jnp.sum(y.weights**2) / 2


def _compute_upper_loss(
    loss: RowLoss, prior_weight: Array, x: LogPenalties, y: Linear, row: Row
) -> Array:
    return loss(y(row[0]), row[1]) + prior_weight * jnp.sum((x.l1 - x.l1.mean()) ** 2) / 2
