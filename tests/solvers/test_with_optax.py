"""Optax transformations and projections."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib
from scipy.optimize import lsq_linear

import dsbo_jax as dsbo
from dsbo_jax.schedules import PolynomialDecay
from dsbo_jax.solvers.optimizer_checks import can_cancel_gossip, check_upper_optimizer
from tests.reference import KEY, compute_relative_error

PROBLEM, EXPECTED_X, _ = dsbo.problems.quadratic(heterogeneity=2)
RING = dsbo.networks.ring(8)


def test_adam_solves_heterogeneous_quadratic():
    solver = dsbo.WithOptax(optax.adam(PolynomialDecay(0.03, 100, 1)), lower_step=0.1)
    assert (
        compute_relative_error(
            dsbo.solve(PROBLEM, RING, solver, steps=20_000, every=40, key=KEY).x, EXPECTED_X
        )
        < 1e-3
    )


def test_multi_steps_wrapper_is_accepted():
    solver = dsbo.WithOptax(optax.MultiSteps(optax.sgd(0.05), 3), lower_step=0.1)
    assert (
        compute_relative_error(
            dsbo.solve(PROBLEM, RING, solver, steps=20_000, every=40, key=KEY).x, EXPECTED_X
        )
        < 1e-3
    )


def build_dual_averaging(learning_rate):
    """Return an optimizer that overwrites its parameters, but does not store them in `init`."""

    def update(gradient, total, params):
        total = optax.tree.add(total, jax.tree.map(jnp.tanh, gradient))
        return optax.tree.sub(optax.tree.scale(-learning_rate, total), params), total

    return optax.GradientTransformation(optax.tree.zeros_like, update)


@pytest.mark.parametrize("optimizer", [contrib.cocob(), build_dual_averaging(0.03)])
def test_optimizer_that_overwrites_parameters_converges_on_ring(optimizer):
    sol = dsbo.solve(PROBLEM, RING, dsbo.WithOptax(optimizer, 0.1), steps=4000, every=40, key=KEY)
    assert compute_relative_error(sol.x, EXPECTED_X) < 1e-3
    assert sol.history["consensus_error"][-1] == 0
    # One round tracks the hypergradient, one mixes y and z, and the ring's tree has depth 4.
    assert sol.history["rounds"][-1] == 4000 * (2 + 2 * 4)


def test_sweep_classifies_optimizer_with_traced_hyperparameter():
    """lr * weight_decay = 1 overwrites x, so only that cell takes the exact mean."""

    def build_solver(weight_decay):
        return dsbo.WithOptax(optax.adamw(0.1, weight_decay=weight_decay), 0.1)

    table = dsbo.sweep(PROBLEM, RING, build_solver, {"weight_decay": [0.1, 10]}, steps=1, key=KEY)
    assert table.query("step == 1")["rounds"].tolist() == [3, 10]


DECAY = optax.cosine_decay_schedule(1.0, 1000)
ADDITIVE_OPTIMIZERS = {
    "adam": optax.adam(0.01),
    "adamw": optax.adamw(0.1, weight_decay=1.0),
    "momentum": optax.sgd(0.01, momentum=0.9),
    "coupled decay": optax.chain(optax.add_decayed_weights(0.1), optax.adam(0.01)),
    "lamb": optax.lamb(0.1),
    "adafactor": optax.adafactor(),
    "nonnegative": optax.chain(optax.sgd(0.1), optax.keep_params_nonnegative()),
}
STORING_OPTIMIZERS = {
    "madgrad": contrib.madgrad(0.01, momentum=0.99),
    "schedule-free": contrib.schedule_free_adamw(0.01, warmup_steps=100),
    "sam": contrib.sam(optax.sgd(0.02), optax.sgd(0.01), sync_period=3),
    "decayed prodigy": contrib.prodigy(DECAY),
}


@pytest.mark.parametrize("name", ADDITIVE_OPTIMIZERS | STORING_OPTIMIZERS)
def test_only_optimizers_that_store_parameters_need_exact_mean(name):
    solver = dsbo.WithOptax((ADDITIVE_OPTIMIZERS | STORING_OPTIMIZERS)[name], 0.1)
    assert check_upper_optimizer(solver.optimizer, PROBLEM.spaces[0], "optimizer") is False
    assert can_cancel_gossip(solver.optimizer, PROBLEM.spaces[0]) is (name in STORING_OPTIMIZERS)


@pytest.mark.parametrize(
    ("optimizer", "reason"),
    [
        (optax.lbfgs(), "'value', 'grad', and 'value_fn'.*no agent can evaluate F"),
        (optax.polyak_sgd(), "'value'.*no agent can evaluate F"),
        (optax.chain(optax.adam(0.1), contrib.reduce_on_plateau()), "'value'"),
        (contrib.sam(optax.sgd(0.1), optax.sgd(0.1), opaque_mode=True), "grad_fn must be"),
        (contrib.sophia(0.1), "obj_fn"),
        (optax.lookahead(optax.sgd(0.1), 5, 0.5), "fast.*needs other params"),
        (contrib.dpsgd(0.1, 1.0, 0.1, 0), "per-example gradients"),
        (contrib.dog(), "distance of x from x0"),
        (contrib.dowg(), "distance of x from x0"),
        (contrib.prodigy(), "distance of x from x0"),
        (contrib.mechanize(optax.adam(1.0)), "distance of x from x0"),
        (optax.adam, "must be an optax.GradientTransformation"),
    ],
)
def test_unsupported_optimizer_is_rejected_with_reason(optimizer, reason):
    with pytest.raises(ValueError, match=f"^optimizer.*{reason}"):
        dsbo.solve(PROBLEM, RING, dsbo.WithOptax(optimizer, 0.1), steps=1, key=KEY)


def test_optimizer_receives_user_pytree():
    problem = dsbo.Problem(
        upper=lambda x, y, _: (y - 1) ** 2 + (x["fixed"] - 1) ** 2,
        lower=lambda x, y, _: (y - x["free"] * x["count"]) ** 2 / 2,
        x0={"free": 0.0, "fixed": 0.0, "count": dsbo.Frozen(2)},
        y0=0.0,
    )
    labels = {"free": "a", "fixed": "b", "count": None}
    optimizer = optax.partition({"a": optax.sgd(0.01), "b": optax.set_to_zero()}, labels)
    x = dsbo.solve(problem, RING, dsbo.WithOptax(optimizer, 0.5), steps=500, every=4, key=KEY).x
    assert x == pytest.approx({"free": 0.5, "fixed": 0, "count": 2}, abs=1e-4)


@pytest.mark.parametrize(
    ("solver", "tolerance"),
    [
        (None, 1e-5),
        (dsbo.Sparkle(0.05, 0.1), 1e-5),
        (dsbo.Sparkle(0.02, 0.05, correction="tracking"), 1e-5),
        (dsbo.DSBO(*[PolynomialDecay(0.1, 200, 1)] * 3), 2e-2),
    ],
    ids=["default", "exact diffusion", "tracking", "DSBO"],
)
def test_solver_satisfies_active_box_constraint(solver, tolerance):
    (a, b, c), (d, e) = (
        [np.mean(leaf, axis=(0, 1), dtype=float) for leaf in data.rows]
        for data in (PROBLEM.lower_data, PROBLEM.upper_data)
    )
    matrix = np.vstack([np.linalg.solve(a, b), 0.1**0.5 * np.eye(4)])
    target = np.append(e - np.linalg.solve(a, c), 0.1**0.5 * d)
    expected = lsq_linear(matrix, target, bounds=(0.1, 2), method="bvls")
    assert 0 < np.count_nonzero(expected.active_mask) < 4

    problem = dataclasses.replace(PROBLEM, projection=project_onto_box)
    sol = dsbo.solve(problem, RING, solver, steps=20_000, every=40, key=KEY, metrics={"x": get_x})
    assert compute_relative_error(sol.x, expected.x) < tolerance
    assert 0.1 - 1e-6 < sol.history["x"].min() <= sol.history["x"].max() < 2 + 1e-6


def project_onto_box(x):
    return optax.projections.projection_box(x, 0.1, 2.0)


def get_x(x, y):
    return x
