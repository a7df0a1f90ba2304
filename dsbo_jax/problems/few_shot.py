"""Few-shot learning: features on which a new task needs only a few rows."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from ..bilevel.data import Shards, Source
from ..bilevel.episodic import Episodic
from ..common.checks import validate_scalar
from .linear import Linear

Body = Callable[[Array], Float[Array, "rows features"]]
Rows = tuple[Array, Int[Array, " rows"]]


def few_shot(body: Body, tasks: Source, classes: int, *, ridge: float = 0.1) -> Episodic:
    """Train a shared network x so that a linear head y, refitted for each task, generalizes.

        g = mean cross-entropy(y; x(support rows)) + ridge |y|^2 / 2
        f = mean cross-entropy(y; x(query rows))

    This is ANIL with the head solved exactly. `problem.adapt(x, task)` returns a task's head.

    Args:
        body: A module that maps a batch of rows to a vector per row. It may normalize by batch.
        tasks: Samples `((support inputs, labels), (query inputs, labels))`.
        classes: The number of classes in a task. Labels start at 0.
        ridge: The weight of the penalty on a head.
    """
    task = tasks.row if isinstance(tasks, Shards) else tasks.get_sample_shapes()
    if jax.tree.map(lambda _: 0, task) != ((0, 0), (0, 0)):
        raise ValueError(
            "A sample of tasks must be ((support inputs, labels), (query inputs, labels)), but has "
            f"the structure {jax.tree.structure(task)}."
        )
    output = eqx.filter_eval_shape(lambda body, rows: body(rows), body, task[0][0])
    if output.ndim != 2:
        raise ValueError(f"body must return a vector per row, not the shape {output.shape}.")
    lower = Partial(_compute_lower_loss, validate_scalar(ridge, "ridge", positive=True))
    return Episodic(_compute_upper_loss, lower, body, Linear.zeros(output.shape[1], classes), tasks)


def _compute_mean_loss(x: Body, y: Linear, rows: Rows) -> Array:
    # A label out of range has an all-zero one-hot vector, which would silently give a loss of 0.
    is_valid = (rows[1] >= 0) & (rows[1] < len(y.biases))
    return jnp.where(is_valid, jax.vmap(y.loss)(x(rows[0]), rows[1]), jnp.nan).mean()


def _compute_upper_loss(x: Body, y: Linear, task: tuple[Rows, Rows]) -> Array:
    return _compute_mean_loss(x, y, task[1])


def _compute_lower_loss(ridge: Array, x: Body, y: Linear, task: tuple[Rows, Rows]) -> Array:
    return _compute_mean_loss(x, y, task[0]) + ridge * y.penalty()
