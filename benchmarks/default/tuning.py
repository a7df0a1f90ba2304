"""Tuning the log-penalties of a linear model, for several losses."""

import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial

from .reference import ReferenceProblem

LOSSES = {
    "squares": lambda score, target: (score - target) ** 2,
    "logistic": lambda score, label: jax.nn.softplus(-label * score),
    "weighted": lambda score, label: (1 + 79 * (label > 0)) * jax.nn.softplus(-label * score),
    "hinge": lambda score, label: jax.nn.softplus(25 * (1 - label * score)) / 25,
    "huber": optax.huber_loss,
    "poisson": lambda score, count: jnp.exp(score) - count * score,
    "quantile": lambda score, target: jax.nn.softplus(target - score) - 0.2 * (target - score),
}


def _compute_upper_loss(loss: Any, prior_weight: Any, x: Any, y: Any, row: Any) -> Any:
    return loss(jnp.dot(row[0], y), row[1]) + prior_weight * jnp.sum((x + 3) ** 2)


def _compute_lower_loss(loss: Any, x: Any, y: Any, row: Any) -> Any:
    return loss(jnp.dot(row[0], y), row[1]) + jnp.sum(jnp.exp(x) * y**2) / 2


def build_tuning_problem(
    loss_name: str,
    features: Any,
    targets: Any,
    agent_count: int,
    *,
    per_feature: bool = False,
    start: float = 0.0,
    prior_weight: float | None = None,
) -> ReferenceProblem:
    """Return a problem that trains on the first half of the rows and validates on the second.

    x is one log-penalty or, with `per_feature`, one for each feature under a weak prior. Every
    entry of x0 is `start`.
    """
    features, targets = np.asarray(features, float), np.asarray(targets, float)
    half, feature_count = len(targets) // 2 // agent_count * agent_count, features.shape[1]
    tables = [(features[rows], targets[rows]) for rows in (np.s_[half : 2 * half], np.s_[:half])]
    if prior_weight is None:
        prior_weight = 5e-4 if per_feature else 0
    loss = Partial(LOSSES[loss_name])
    upper = Partial(_compute_upper_loss, loss, np.float32(prior_weight))
    lower = Partial(_compute_lower_loss, loss)
    x0, y0 = np.full(feature_count if per_feature else 1, float(start)), np.zeros(feature_count)
    return ReferenceProblem(upper, lower, x0, y0, *tables, agent_count)


def shuffle_rows(features: Any, targets: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return `features` and `targets` in one fixed random order."""
    order = np.random.default_rng(5).permutation(len(targets))
    return np.asarray(features)[order], np.asarray(targets)[order]


def get_data_path(name: str) -> Path:
    """Return the path of the file `name` in the directory DSBO_TEST_DATA."""
    if "DSBO_TEST_DATA" not in os.environ:
        raise FileNotFoundError(f"Set DSBO_TEST_DATA to a directory that contains {name}.")
    return Path(os.environ["DSBO_TEST_DATA"], name)
