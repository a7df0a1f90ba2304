"""`dataclasses.replace` on solvers and estimators."""

import dataclasses

import equinox as eqx
import optax
import pytest

from dsbo_jax import Alternating, FedNest, SelfTuning
from dsbo_jax.solvers.estimators import Saga, Sarah

OPTIMIZERS = {"upper_optimizer": optax.adam(0.1), "lower_optimizer": optax.sgd(0.1)}


@pytest.mark.parametrize(
    ("constructor", "settings", "changes"),
    [
        (FedNest, {"upper_step": 0.1, "lower_step": 0.1, "smoothness": 1.0}, {"depth": 3}),
        (
            FedNest,
            {"upper_step": 0.1, "lower_step": 0.1, "smoothness": 1, "full_passes": False},
            {},
        ),
        (Alternating, OPTIMIZERS, {"lower_steps": 3}),
        (Alternating, OPTIMIZERS | {"drift_correction": 0}, {"local_steps": 2}),
        (SelfTuning, {}, {"tolerance": 0.01}),
        (Sarah, {"period": 5}, {"period": 3}),
        (Sarah, {"period": 5}, {}),
        (Sarah, {}, {"period": 3}),
        (Sarah, {}, {}),
        (Saga, {}, {"reshuffle": True}),
        (Saga, {"reshuffle": True}, {}),
    ],
)
def test_replace_keeps_the_other_settings(constructor, settings, changes):
    actual = dataclasses.replace(constructor(**settings), **changes)
    assert eqx.tree_equal(actual, constructor(**settings | changes))
