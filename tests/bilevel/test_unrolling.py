"""`Episodic` with unrolled steps, against the closed form of MAML and finite differences."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import dsbo_jax as dsbo
from dsbo_jax.bilevel.unrolling import guard_square_roots, unroll_optimizer
from tests.bilevel.test_episodic import INPUTS, RING, TARGETS, TASKS, compute_query_loss
from tests.reference import KEY

X, TASK = np.array([0.5, 1, -1]), (INPUTS[7], TARGETS[7])


def compute_support_loss(x, y, task):
    return jnp.mean((task[0][0] @ y - task[1][0]) ** 2)


def get_x(x):
    return x


def build_maml(optimizer=None, steps=3, x0=X, y0=get_x, **options):
    arguments = compute_query_loss, compute_support_loss, x0, y0, TASKS
    optimizer = optax.sgd(0.1) if optimizer is None else optimizer
    return dsbo.Episodic(*arguments, lower_optimizer=optimizer, lower_steps=steps, **options)


def compute_closed_form(x, rate=0.1, steps=3):
    """Return each task's y after gradient descent from x, and its Jacobian dy/dx."""
    hessians = INPUTS[:, 0].mT @ INPUTS[:, 0] / 2
    optima = (np.linalg.pinv(INPUTS[:, 0]) @ TARGETS[:, 0, :, None])[..., 0]
    jacobians = np.linalg.matrix_power(np.eye(3) - rate * hessians, steps)
    return optima + np.einsum("tij,tj->ti", jacobians, x - optima), jacobians


def compute_query_errors(y):
    return np.einsum("tri,ti->tr", INPUTS[:, 1], y) - TARGETS[:, 1]


def compute_optimum():
    y, jacobians = compute_closed_form(np.zeros(3))
    matrix = (INPUTS[:, 1] @ jacobians).reshape(-1, 3)
    return np.linalg.lstsq(matrix, -compute_query_errors(y).ravel())[0]


MAML = build_maml()


@pytest.mark.parametrize(("steps", "first_order"), [(1, False), (3, False), (3, True)])
def test_gradient_matches_the_closed_form(steps, first_order):
    problem = build_maml(steps=steps, first_order=first_order)
    y, jacobians = compute_closed_form(X, steps=steps)
    errors = compute_query_errors(y)
    gradients = np.einsum("tri,tr->ti", INPUTS[:, 1], errors) / 2
    expected = gradients if first_order else np.einsum("tij,ti->tj", jacobians, gradients)
    value, gradient = jax.jit(jax.value_and_grad(problem.upper))(X, 0.0, TASK)
    assert_allclose(value, np.mean(errors[7] ** 2), rtol=1e-5)
    assert_allclose(gradient, expected[7], rtol=1e-4)


def test_evaluate_averages_over_the_tasks():
    expected = np.mean(compute_query_errors(compute_closed_form(X)[0]) ** 2)
    assert_allclose(dsbo.evaluate(MAML, X).value, expected, rtol=1e-5)


LEARNED_RATE = build_maml(lambda x: optax.sgd(x[1]), x0=(X, 0.1), y0=lambda x: x[0])


@given(st.lists(st.floats(-3, 3), min_size=3, max_size=3), st.floats(0, 0.2), st.integers(0, 29))
def test_adapt_matches_the_closed_form(x, rate, index):
    actual = LEARNED_RATE.adapt((np.array(x), rate), (INPUTS[index], TARGETS[index]))
    assert_allclose(actual, compute_closed_form(np.array(x), rate)[0][index], atol=1e-5)


@pytest.mark.usefixtures("float64")
def test_gradient_through_adam_matches_finite_differences():
    def compute_loss(y, inputs, targets):
        # The last hidden unit is inactive, so Adam's second moment is 0 for its weights.
        hidden = jax.nn.relu(inputs @ y[:9].reshape(3, 3) - np.array([[0, 0, 100]]))
        return jnp.mean((hidden @ y[9:] - targets) ** 2)

    problem = dsbo.Episodic(
        lambda x, y, task: compute_loss(y, task[0][1], task[1][1]),
        lambda x, y, task: compute_loss(y, task[0][0], task[1][0]),
        (x := np.random.default_rng(1).normal(size=14)),
        lambda x: x[:12],
        TASKS,
        lower_optimizer=lambda x: optax.chain(
            optax.clip_by_global_norm(1.0), optax.adamw(0.1 * x[12] ** 2, weight_decay=x[13] ** 2)
        ),
        lower_steps=4,
    )
    compute = jax.jit(jax.value_and_grad(lambda x: problem.upper(x, 0.0, TASK)))
    expected = [(compute(x + h)[0] - compute(x - h)[0]) / 2e-6 for h in 1e-6 * np.eye(14)]
    assert np.count_nonzero(expected) == 10
    assert_allclose(compute(x)[1], expected, rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize(
    "optimizer",
    [optax.adafactor(0.1), optax.apply_if_finite(optax.adam(0.1), 3), optax.lamb(0.1)],
    ids=["power", "branch", "norm"],
)
def test_guard_keeps_the_update_and_makes_its_gradient_finite(optimizer):
    def compute_update(update, gradient):
        return update(gradient, optimizer.init(jnp.ones(3)), jnp.ones(3))[0].sum()

    compute = jax.jit(jax.value_and_grad(compute_update, 1), static_argnums=0)
    gradient = jnp.array([0, 1e-3, -2.0])
    plain, guarded = (
        compute(update, gradient)
        for update in (optimizer.update, guard_square_roots(optimizer.update))
    )
    assert np.isnan(plain[1]).any()
    assert np.isfinite(guarded[1]).all()
    assert_allclose(guarded[0], plain[0], rtol=1e-6)


def test_backward_pass_stores_no_activations():
    def compute_result(params):
        compute_gradient = jax.value_and_grad(lambda v, _: jnp.tanh(jnp.arange(1000) * v).mean())
        return unroll_optimizer(compute_gradient, params, optax.sgd(0.1), 50)

    residuals = jax.eval_shape(lambda params: jax.vjp(compute_result, params)[1], 1.0)
    assert sum(leaf.size for leaf in jax.tree.leaves(residuals)) < 2000


def test_frozen_parts_of_x0_and_y0_are_not_adapted():
    def compute_loss(x, y, task):
        return compute_support_loss(x, y["free"] + y["frozen"] + y["inherited"], task)

    problem = dsbo.Episodic(
        compute_loss,
        compute_loss,
        {"free": X, "inherited": dsbo.Frozen(X)},
        lambda x: x | {"frozen": dsbo.Frozen(-x["free"])},
        TASKS,
        lower_optimizer=optax.sgd(0.1),
        lower_steps=3,
    )
    y = problem.adapt(problem.x0, TASK)
    assert_allclose([y["frozen"], y["inherited"]], [-X, X])
    assert_allclose(y["free"], compute_closed_form(X)[0][7], rtol=1e-5)


def test_hash_covers_the_optimizer_and_its_settings():
    config = {"rate": 0.1}
    optimizer = optax.sgd(lambda step: config["rate"])
    problems = [MAML, build_maml(steps=4), build_maml(first_order=True)]
    problems += [build_maml(optax.sgd(0.11)), build_maml(optax.adam(0.1))]
    for config["rate"] in (0.05, 0.2):
        problems.append(build_maml(optimizer))
        expected = compute_closed_form(X, config["rate"])[0][7]
        assert_allclose(problems[-1].adapt(X, TASK), expected, rtol=1e-4)
    assert len({problem.program_hash.digest for problem in problems}) == len(problems)
    assert build_maml().program_hash == MAML.program_hash


def test_checkpoint_resumes_only_with_the_same_learning_rate(tmp_path):
    solver = dsbo.WithOptax(optax.adam(optax.cosine_decay_schedule(0.1, 400)), 0.1)

    def solve_maml(problem, steps):
        return dsbo.solve(problem, RING, solver, steps=steps, key=KEY, checkpoint=tmp_path)

    solve_maml(MAML, 200)
    with pytest.raises(ValueError, match="the upper loss"):
        solve_maml(build_maml(optax.sgd(0.1000001)), 400)
    assert_allclose(solve_maml(MAML, 400).x, compute_optimum(), atol=0.1)


def test_equinox_module_is_adapted():
    def compute_loss(x, model, task):
        return jnp.mean((jax.vmap(model)(task[0][0]) - task[1][0]) ** 2)

    model = eqx.nn.MLP(3, "scalar", 1, 0, use_final_bias=False, key=KEY)
    problem = dsbo.Episodic(
        compute_loss,
        compute_loss,
        model,
        get_x,
        TASKS,
        lower_optimizer=optax.sgd(0.1),
        lower_steps=3,
    )
    expected = compute_closed_form(np.array(model.layers[0].weight[0]))[0][7]
    assert_allclose(problem.adapt(model, TASK).layers[0].weight[0], expected, rtol=1e-5)


def test_flax_module_draws_a_mask_per_step_and_updates_its_statistics():
    nnx = pytest.importorskip("flax.nnx")

    def compute_upper_loss(x, model, task):
        return jnp.mean(model(task[0][1] + 7) ** 2)

    def compute_lower_loss(x, model, task):
        # A step adds 1 to each scale that the dropout mask keeps.
        return -jnp.sum(model.layers[1](model.layers[0].scale[...])) / 2

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.BatchNorm(3, momentum=0.9, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    arguments = compute_upper_loss, compute_lower_loss, model, get_x, TASKS
    problem = dsbo.Episodic(*arguments, lower_optimizer=optax.sgd(1.0), lower_steps=100)
    assert_allclose(problem.adapt(model, TASK).layers[0].scale[...], 51, atol=15)
    solver = dsbo.Alternating(optax.adam(0.01), optax.set_to_zero(), lower_steps=1)
    sol = dsbo.solve(problem, RING, solver, steps=100, key=KEY)
    # The upper loss is lowest if the scale starts at minus the sum of its updates.
    assert (sol.x.layers[0].scale[...] < 0.5).all()
    assert_allclose(sol.x.layers[0].mean[...], 7 + INPUTS[:, 1].mean(axis=(0, 1)), atol=0.1)
    assert_allclose(model.layers[0].mean[...], 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": None}, "With lower_optimizer, lower_steps must be an integer"),
        ({"steps": 0}, "lower_steps must be at least 1"),
        ({"optimizer": 0.1}, "must be an optax optimizer"),
        ({"optimizer": optax.sgd}, "must be an optax optimizer"),
        ({"optimizer": get_x}, r"result of lower_optimizer\(x\)"),
        ({"optimizer": optax.lbfgs()}, "no line search"),
        ({"x0": (dsbo.Frozen(X), 0.1), "y0": lambda x: x[0]}, "y0 holds no floating-point"),
    ],
)
def test_invalid_arguments_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        build_maml(**options)


def test_first_order_needs_an_optimizer():
    with pytest.raises(ValueError, match="needs a lower_optimizer"):
        dsbo.Episodic(compute_query_loss, compute_support_loss, X, X, TASKS, first_order=True)
