"""Representation learning on images, where each agent classifies its own subset of classes."""

import functools
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from jaxtyping import Array, Float, Int

from ... import problems
from ...bilevel.data import Shards
from ...problems import Linear
from ...problems.representation import Body
from ..figures import save_figure
from .application_figures import plot_agent_accuracies
from .images import Images, Rows
from .task import Task

Classes = Int[np.ndarray, "... classes"]

_CLASS_COUNT = 5
# An agent has this many training rows of each of its classes, and as many validation rows.
_SHOTS = 2
_HIDDEN_SIZE, _FEATURE_COUNT = 32, 16
_LOCAL_STEP_COUNT = 300
_LOCAL_WEIGHT_DECAYS = np.array([1e-3, 1e-2, 3e-2])


def build_task(data: Images, agents: int, seed: int = 0) -> Task:
    """Give each agent five random classes of `data`, and four rows of each that no other has."""
    labels = np.intersect1d(data.pool.labels, data.test.labels)
    if len(labels) < _CLASS_COUNT:
        raise ValueError(
            f"{data.name} has {len(labels)} classes. Pass --data with at least {_CLASS_COUNT}."
        )
    if agents * _CLASS_COUNT * 2 * _SHOTS > len(data.pool.labels):
        raise ValueError(
            f"{data.name} has too few rows ({len(data.pool.labels):,}) for {agents:,} agents. "
            "Lower --agents."
        )
    rng = np.random.default_rng([seed, 1])
    classes = np.array([rng.permutation(labels)[:_CLASS_COUNT] for _ in range(agents)])
    rows = partition_by_class(data.pool, classes)
    training, validation = (Shards.stacked(rows.at(np.s_[:, i::2]), None) for i in range(2))
    body = eqx.nn.MLP(
        data.mean.size,
        _FEATURE_COUNT,
        _HIDDEN_SIZE,
        1,
        final_activation=jnp.tanh,
        key=jax.random.key(seed),
    )
    title = f"Representation learning on {data.name}"

    @functools.cache
    def run_baseline() -> np.ndarray:
        """Train locally. Choosing the decay by test accuracy can only favor this baseline."""
        trials = [
            _train_locally(body, rows, classes, data.test, np.asarray(d))
            for d in _LOCAL_WEIGHT_DECAYS
        ]
        return max(map(np.asarray, trials), key=np.mean)

    def build_table(x: Body, y: Linear) -> pd.DataFrame:
        shared = _compute_shared_accuracies(x, y, classes, data.test)
        return pd.DataFrame({"agent": range(agents), "shared": shared, "alone": run_baseline()})

    def compute_scores(x: Body, y: Linear) -> dict[str, float]:
        shared, alone = build_table(x, y)[["shared", "alone"]].to_numpy().T
        return {
            "test_accuracy": float(shared.mean()),
            "accuracy_alone": float(alone.mean()),
            "agents_that_gain": int(np.sum(shared > alone)),
        }

    def save_figures(x: Body, y: Linear, output_directory: Path) -> None:
        table = build_table(x, y)
        save_figure(plot_agent_accuracies(table, title), table, output_directory / "agents")

    return Task(
        title=title,
        problem=problems.representation(body, training, validation, _CLASS_COUNT),
        steps=2000,
        self_tuning_steps=30,
        stops_early=True,
        upper_step=0.1,
        lower_step=0.2,
        compute_scores=compute_scores,
        save_figures=save_figures,
    )


def partition_by_class(pool: Rows, classes: Classes) -> Rows:
    """Return disjoint rows of `pool` for each agent, labelled by index in its row of `classes`."""
    indices = np.empty((*classes.shape, 2 * _SHOTS), int)
    for label in np.unique(classes):
        members, required = np.flatnonzero(pool.labels == label), indices[classes == label].size
        if required > len(members):
            raise ValueError(
                f"The agents need {required:,} rows of class {label}, which has {len(members):,}. "
                "Lower --agents."
            )
        indices[classes == label] = members[:required].reshape(-1, 2 * _SHOTS)
    labels = np.indices(indices.shape)[1].reshape(len(classes), -1)
    return Rows(pool.features[indices.reshape(labels.shape)], labels)


def _compute_accuracy(body: Body, head: Linear, classes: Classes, test: Rows) -> Float[Array, ""]:
    """Return one agent's accuracy on the rows of `test` that belong to its `classes`."""
    predictions = classes[head(jax.vmap(body)(jnp.asarray(test.features))).argmax(axis=1)]
    return jnp.sum(predictions == test.labels) / jnp.isin(test.labels, classes).sum()


@eqx.filter_jit
def _compute_shared_accuracies(
    body: Body, heads: Linear, classes: Classes, test: Rows
) -> Float[Array, " agents"]:
    """Return each agent's test accuracy with the shared `body` and its entry of `heads`."""
    return jax.vmap(functools.partial(_compute_accuracy, body, test=test))(heads, classes)


@eqx.filter_jit
def _train_locally(
    body: Body, rows: Rows, classes: Classes, test: Rows, decay: np.ndarray
) -> Float[Array, " agents"]:
    """Train `body` and a head on each agent's `rows` with Adam, and return the test accuracies."""
    initial, static = eqx.partition(
        (body, Linear.zeros(_FEATURE_COUNT, _CLASS_COUNT)), eqx.is_inexact_array
    )
    optimizer = optax.chain(optax.add_decayed_weights(decay), optax.adam(1e-2))

    def compute_loss(weights: tuple, agent_rows: Rows) -> Array:
        body, head = eqx.combine(weights, static)
        return jax.vmap(head.loss)(jax.vmap(body)(agent_rows.features), agent_rows.labels).mean()

    def train_agent(agent_rows: Rows, agent_classes: Classes) -> Array:
        def step(_: Array, carry: tuple) -> tuple:
            weights, state = carry
            updates, state = optimizer.update(
                jax.grad(compute_loss)(weights, agent_rows), state, weights
            )
            return optax.apply_updates(weights, updates), state

        weights, _ = jax.lax.fori_loop(
            0, _LOCAL_STEP_COUNT, step, (initial, optimizer.init(initial))
        )
        body, head = eqx.combine(weights, static)
        return _compute_accuracy(body, head, agent_classes, test)

    return jax.vmap(train_agent)(rows, classes)
