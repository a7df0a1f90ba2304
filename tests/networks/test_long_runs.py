"""The stability of dual variables over many steps."""

import numpy as np
import pytest

import dsbo_jax as dsbo
from dsbo_jax import networks
from tests.reference import KEY, compute_relative_error

pytestmark = pytest.mark.optimized


@pytest.mark.parametrize("correction", ["exact_diffusion", "extra"])
def test_duals_are_stable_under_long_outages(correction):
    problem, minimizer, _ = dsbo.problems.quadratic(9, heterogeneity=2)
    network = networks.offline(networks.ring(9), 0.2, duration=50)
    solver = dsbo.Sparkle(0.01, 0.01, correction=correction)
    solution = dsbo.solve(problem, network, solver, steps=30_000, key=KEY)
    assert compute_relative_error(solution.x, minimizer) < 1e-4


@pytest.mark.parametrize(
    "network",
    [networks.ring(4), networks.failing(networks.ring(4), 0.3)],
    ids=["fixed", "failing"],
)
def test_exact_diffusion_does_not_drift_in_a_million_float32_steps(network):
    problem, minimizer, _ = dsbo.problems.quadratic(4, heterogeneity=2)
    solution = dsbo.solve(problem, network, dsbo.Sparkle(0.05, 0.1), steps=1_000_000, key=KEY)
    assert solution.x.dtype == np.float32
    assert compute_relative_error(solution.x, minimizer) < 1e-4
