"""Models as variables, constant leaves, and private variables."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dsbo_jax as dsbo
from tests.reference import KEY, compute_relative_error

AGENTS = 5
RING = dsbo.networks.ring(AGENTS)
INPUTS = np.random.default_rng(0).normal(size=(AGENTS, 20, 2))
LINE = dsbo.Shards.stacked((INPUTS, INPUTS @ [1.0, -2.0]), batch_size=4)


class Body(eqx.Module):
    first: eqx.nn.Linear
    second: eqx.nn.Linear
    dropout: eqx.nn.Dropout
    order: jax.Array
    activation: object

    def __call__(self, inputs, key=None):
        hidden = self.dropout(self.first(inputs[self.order]), key=key, inference=key is None)
        return self.second(self.activation(hidden))


def test_equinox_module_supports_frozen_parts_integers_and_dropout():
    keys = jax.random.split(KEY, 3)
    layers = eqx.nn.Linear(2, 16, key=keys[0]), eqx.nn.Linear(16, 3, key=keys[1])
    body = Body(
        dsbo.Frozen(layers[0]), layers[1], eqx.nn.Dropout(0.02), jnp.array([1, 0]), jax.nn.relu
    )

    def compute_upper_loss(x, y, row):
        return (y(x(row[0])) - row[1]) ** 2

    def compute_lower_loss(x, y, sample):
        (inputs, target), key = sample
        return (y(x(inputs, key)) - target) ** 2 + 0.1 * (jnp.sum(y.weight**2) + jnp.sum(y.bias**2))

    keyed = dsbo.Shards.stacked(LINE.rows, batch_size=4, keyed=True)
    problem = dsbo.Problem(
        compute_upper_loss,
        compute_lower_loss,
        body,
        eqx.nn.Linear(3, "scalar", key=keys[2]),
        LINE,
        keyed,
    )
    solution = dsbo.solve(problem, RING, tolerance=0.1, key=KEY)
    predictions = jax.vmap(lambda inputs: solution.y(solution.x(inputs)))(INPUTS[0])
    assert compute_relative_error(predictions, LINE.rows[1][0]) < 0.1
    assert eqx.tree_equal(solution.x.first, layers[0])
    assert (solution.x.order.tolist(), solution.x.dropout.p) == ([1, 0], 0.02)
    assert solution.state.variables.x.shared.shape == (51,)
    with pytest.raises(ValueError, match="Pass key="):
        dsbo.evaluate(problem, solution.x)


def test_keyed_samples_have_distinct_keys():
    keyed = dsbo.Shards.stacked(INPUTS, batch_size=None, keyed=True)
    keys = [
        jax.random.key_data(keyed.fetch(keyed.draw(key, AGENTS)).samples[1])
        for key in jax.random.split(KEY)
    ]
    assert len(np.unique(np.reshape(keys, (-1, 2)), axis=0)) == 2 * AGENTS * 20


@jax.custom_vjp
def compute_half_square(v):
    return v**2 / 2


compute_half_square.defvjp(
    lambda v: (compute_half_square(v), v), lambda v, cotangent: (v * cotangent,)
)


def test_custom_vjp_and_bfloat16_leaves_converge_with_small_steps():
    def compute_lower_loss(x, y, _):
        assert (x["low"].dtype, x["half"].dtype, y.dtype) == (
            jnp.bfloat16,
            jnp.float16,
            jnp.bfloat16,
        )
        return compute_half_square(y.astype(jnp.float32) - x["low"].astype(jnp.float32))

    def compute_upper_loss(x, y, _):
        return compute_half_square(y - 2) + (x["half"].astype(jnp.float32) - 3) ** 2

    problem = dsbo.Problem(
        compute_upper_loss,
        compute_lower_loss,
        {"low": jnp.bfloat16(1), "half": jnp.float16(0)},
        jnp.bfloat16(1),
    )
    solution = dsbo.solve(problem, RING, dsbo.DSBO(1e-3, 0.1), steps=10_000, key=KEY)
    assert {leaf.dtype for leaf in jax.tree.leaves(solution.state.variables)} == {
        np.dtype("float32")
    }
    assert (solution.x["low"].dtype, solution.x["half"].dtype, solution.y.dtype) == (
        jnp.bfloat16,
        jnp.float16,
        jnp.bfloat16,
    )
    assert (float(solution.x["low"]), float(solution.x["half"])) == pytest.approx((2, 3), abs=0.02)
    assert float(dsbo.evaluate(problem, problem.x0).hypergradient["low"]) == pytest.approx(
        -1, abs=0.01
    )


SLOPES, TARGETS = np.array([1.0, 2, -1, 0.5, 3]), np.array([2.0, 1, 0, -1, 4])


def compute_private_upper_loss(x, y, row):
    return (y["private"] + y["shared"] - row[1]) ** 2 / 2


def compute_private_lower_loss(x, y, row):
    return (y["private"] - row[0] * x) ** 2 / 2 + (y["shared"] - row[0] * x) ** 2 / 2


DECAYING_DSBO = dsbo.DSBO(*(dsbo.schedules.PolynomialDecay(a, 100, 1) for a in (0.005, 0.2)))
ROWS = dsbo.Shards.stacked((SLOPES[:, None], TARGETS[:, None]))
PRIVATE_Y = dsbo.Problem(
    compute_private_upper_loss,
    compute_private_lower_loss,
    0.0,
    {"private": dsbo.Private(TARGETS, stacked=True), "shared": 0.0},
    ROWS,
    ROWS,
)


@pytest.mark.parametrize(
    ("solver", "devices"),
    [
        (None, 4),
        (dsbo.Sparkle(0.01, 0.3), 4),
        (DECAYING_DSBO, None),
    ],
    ids=["default on a mesh", "Sparkle on a mesh", "DSBO"],
)
def test_private_y_matches_closed_form_and_is_not_sent(solver, devices):
    gain = SLOPES + SLOPES.mean()
    expected, mesh = gain @ TARGETS / (gain @ gain), devices and dsbo.device_mesh(devices)
    steps = 60_000 if isinstance(solver, dsbo.DSBO) else 4000
    solution = dsbo.solve(PRIVATE_Y, RING, solver, steps=steps, key=KEY, mesh=mesh)
    assert solution.x == pytest.approx(expected, rel=2e-3)
    np.testing.assert_allclose(solution.y["private"], SLOPES * expected, rtol=2e-3)
    exact = dsbo.evaluate(PRIVATE_Y, expected, mesh=mesh)
    np.testing.assert_allclose(exact.y["private"], SLOPES * expected, rtol=1e-5)
    assert exact.hypergradient_norm < 1e-5
    if solver is not None:
        variable_count = 4 if isinstance(solver, dsbo.DSBO) else 3
        assert solution.history["floats_sent"][-1] == steps * AGENTS * variable_count


def test_stacked_private_value_initializes_each_agent():
    solution = dsbo.solve(PRIVATE_Y, RING, DECAYING_DSBO, steps=0, every=600, key=KEY)
    np.testing.assert_array_equal(solution.y["private"], TARGETS)


def test_evaluate_infers_agent_count_from_private_parts():
    problem = dsbo.Problem(
        lambda x, y, _: y**2, lambda x, y, _: (y - x) ** 2, *[dsbo.Private(0.0)] * 2
    )
    exact = dsbo.evaluate(problem, TARGETS)
    np.testing.assert_allclose(exact.y, TARGETS, atol=1e-6)
    np.testing.assert_allclose(exact.hypergradient, 2 * TARGETS / AGENTS, atol=1e-6)


def compute_weighted_lower_loss(x, y, sample):
    row, index = sample
    return jax.nn.sigmoid(x["weights"][index]) * (y - row) ** 2 + jnp.exp(x["ridge"]) * y**2


def compute_weighted_upper_loss(x, y, _):
    return (y - 1) ** 2 + 0.05 * jnp.sum(x["weights"] ** 2) + 0.05 * x["ridge"] ** 2


def test_private_x_hypergradient_matches_finite_differences(float64):
    rows = [np.random.default_rng(k).normal(1, 2, size=1 + k % 3) for k in range(AGENTS)]
    x0 = {"weights": dsbo.Private(np.zeros(3)), "ridge": 0.0}
    data = dsbo.Shards(rows, batch_size=None).numbered()
    problem = dsbo.Problem(
        compute_weighted_upper_loss, compute_weighted_lower_loss, x0, 0.0, lower_data=data
    )

    def compute_objective(flat):
        weights = flat[1:].reshape(AGENTS, 3)
        row_weights = [
            1 / (1 + np.exp(-w[: len(r)])) / len(r) for w, r in zip(weights, rows, strict=True)
        ]
        row_weights = np.concatenate(row_weights) / AGENTS
        y = row_weights @ np.concatenate(rows) / (row_weights.sum() + np.exp(flat[0]))
        return (y - 1) ** 2 + 0.05 * np.sum(weights**2) / AGENTS + 0.05 * flat[0] ** 2

    def estimate_gradient(x):
        flat = np.append(x["ridge"], x["weights"])
        return [
            (compute_objective(flat + h) - compute_objective(flat - h)) / 2e-6
            for h in 1e-6 * np.eye(len(flat))
        ]

    x = {"weights": np.random.default_rng(9).normal(size=(AGENTS, 3)), "ridge": -1.0}
    actual = dsbo.evaluate(problem, x).hypergradient
    np.testing.assert_allclose(
        np.append(actual["ridge"], actual["weights"]), estimate_gradient(x), atol=1e-8
    )
    solution = dsbo.solve(problem, RING, steps=6000, key=KEY)
    assert solution.x["weights"].shape == (AGENTS, 3)
    assert np.abs(estimate_gradient(solution.x)).max() < 1e-5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: dsbo.solve(PRIVATE_Y, RING, dsbo.DenseDSBO(1, 1, 1, 1, 1, 1), steps=1, key=KEY),
            "Private",
        ),
        (
            lambda: dsbo.Problem(min, min, 0.0, dsbo.Private(np.ones(3), stacked=True), ROWS),
            "the 5 agents",
        ),
        (lambda: dsbo.Problem(min, min, dsbo.Frozen(1.0), 0.0), "no floating-point number"),
        (
            lambda: dsbo.evaluate(PRIVATE_Y, np.ones(2)),
            r"shape \(2,\), but its expected shape is \(\)",
        ),
    ],
)
def test_invalid_input_is_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()
