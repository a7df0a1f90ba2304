"""The effective epsilon follows the precision that a loss requests for its products."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import dsbo_jax as dsbo
from dsbo_jax.bilevel.rounding import EffectiveEpsilon

FEATURES = np.float32([[0.3, 1.1], [-0.7, 0.9], [1.3, 0.1]])


def build_problem(precision):
    def compute_lower_loss(x, y, row):
        return (jnp.dot(row, y, precision=precision) - x) ** 2 + 0.1 * y @ y

    shards = dsbo.Shards.stacked(FEATURES[None])
    return dsbo.Problem(lambda x, y, row: y @ y, compute_lower_loss, 1.0, np.ones(2), None, shards)


@pytest.mark.parametrize(
    ("precision", "mantissa_bits"),
    [
        ("highest", 23),
        ("F32_F32_F32", 23),
        ("F64_F64_F64", 23),
        ("TF32_TF32_F32", 10),
        ("TF32_TF32_F32_X3", 20),
        ("F16_F16_F32", 10),
        ("BF16_BF16_F32", 7),
        ("BF16_BF16_F32_X3", 14),
        ("BF16_BF16_F32_X6", 21),
        (lax.DotAlgorithm(jnp.float16, jnp.bfloat16, jnp.float32), 7),
        (lax.DotAlgorithm(jnp.float32, jnp.float32, jnp.float16), 10),
    ],
)
def test_epsilon_is_that_of_the_dot_algorithm(precision, mantissa_bits):
    assert EffectiveEpsilon.from_problem(build_problem(precision)).y == 2.0**-mantissa_bits


def test_float32_algorithm_sets_the_epsilon_of_a_float64_problem(float64):
    assert EffectiveEpsilon.from_problem(build_problem("F32_F32_F32")).y == 2.0**-23


def test_evaluate_converges_with_a_bfloat16_algorithm():
    evaluation = dsbo.evaluate(build_problem("BF16_BF16_F32"), 1.0)
    expected = np.linalg.solve(FEATURES.T @ FEATURES / 3 + 0.1 * np.eye(2), FEATURES.mean(axis=0))
    assert evaluation.converged
    np.testing.assert_allclose(evaluation.y, expected, atol=0.03)
