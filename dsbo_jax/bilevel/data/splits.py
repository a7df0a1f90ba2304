"""Partitions of one data set among agents, as lists of row indices for `Shards.dealt`.

Every row belongs to exactly one agent, and every agent has at least one row.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import ArrayLike, Int

from ...common.checks import validate_integer, validate_scalar

Parts = list[Int[np.ndarray, " rows"]]


def at_random(rows: int, agents: int, seed: int = 0) -> Parts:
    """Shuffle `range(rows)` with `seed`, and split it into `agents` parts of almost equal size."""
    order = np.random.default_rng(seed).permutation(rows)
    return np.array_split(order, _validate_agents(agents, rows))


def by_label(labels: ArrayLike, agents: int) -> Parts:
    """Sort the rows by `labels` and split them into `agents` parts, most with only one label."""
    order = np.argsort(_encode_labels(labels), kind="stable")
    return np.array_split(order, _validate_agents(agents, len(order)))


def dirichlet(
    label_sets: Sequence[ArrayLike], agents: int, concentration: float = 0.5, seed: int = 0
) -> list[Parts]:
    """Partition each set of labels, with Dirichlet-distributed proportions of each class.

    The proportions are the same in all sets, so an agent has the same class distribution in each.

    Args:
        label_sets: A list, such as `[training_labels, validation_labels]`.
        agents: The number of agents.
        concentration: The parameter of the Dirichlet distribution. With a lower value the agents
            differ more, in labels and in size.
        seed: The seed of the proportions and of the assignment of rows.
    """
    if not isinstance(label_sets, list | tuple) or {np.ndim(v) for v in label_sets} != {1}:
        raise ValueError(
            "label_sets must be a list of arrays, each with one label per row, but is "
            f"{label_sets!r:.40}."
        )
    sizes = [np.size(labels) for labels in label_sets]
    classes = _encode_labels(np.concatenate(label_sets))
    agents = _validate_agents(agents, min(sizes))
    alpha = np.full(agents, validate_scalar(concentration, "concentration", positive=True))
    rng = np.random.default_rng(seed)
    assignments = np.empty(len(classes), dtype=np.int64)
    for label in range(classes.max() + 1):
        is_member = classes == label
        assignments[is_member] = rng.choice(agents, size=is_member.sum(), p=rng.dirichlet(alpha))
    return [_group_rows(v, agents, rng) for v in np.split(assignments, np.cumsum(sizes)[:-1])]


def _group_rows(assignments: np.ndarray, agents: int, rng: np.random.Generator) -> Parts:
    """Return the row indices of each agent. `assignments` has the agent of each row."""
    # An agent with no row takes a random one from another agent, which keeps at least one.
    order = rng.permutation(len(assignments))
    nonempty_agents, first_indices = np.unique(assignments[order], return_index=True)
    empty_agents = np.setdiff1d(np.arange(agents), nonempty_agents)
    assignments[np.delete(order, first_indices)[: len(empty_agents)]] = empty_agents
    return np.split(np.argsort(assignments, kind="stable"), np.bincount(assignments).cumsum()[:-1])


def _validate_agents(agents: int, row_count: int) -> int:
    agents = validate_integer(agents, "agents")
    if agents > row_count:
        raise ValueError(
            f"{row_count:,} rows cannot be split among {agents:,} agents: a shard would be empty. "
            "Use fewer agents."
        )
    return agents


def _encode_labels(labels: ArrayLike) -> Int[np.ndarray, " rows"]:
    """Return the index of each of `labels` among their sorted distinct values."""
    labels = np.asarray(labels)
    if labels.ndim != 1:
        raise ValueError(f"labels must have one label per row, but has the shape {labels.shape}.")
    if np.any(is_nan := labels != labels):
        raise ValueError(
            f"The label of row {np.argmax(is_nan)} is missing (NaN). Drop or label that row."
        )
    return np.unique(labels, return_inverse=True)[1]
