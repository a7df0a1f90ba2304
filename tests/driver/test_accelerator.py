"""JAX's default device against a CPU. Where that is a CPU too, another one stands in."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import dsbo_jax as dsbo
from tests.long_run import build_arguments
from tests.reference import KEY


@pytest.mark.parametrize("graph", [dsbo.networks.ring, dsbo.networks.complete])
def test_default_device_agrees_with_cpu(graph):
    problem, cpu = dsbo.problems.quadratic(noise=0.1).problem, jax.devices("cpu")[-1]

    def run_solver(**options):
        return dsbo.solve(
            problem, graph(8), dsbo.Sparkle(0.05, 0.1), steps=2000, key=KEY, **options
        )

    default_result, cpu_result = (
        run_solver(),
        run_solver(mesh=jax.sharding.Mesh([cpu], ("agents",))),
    )
    assert cpu_result.x.devices() == {cpu} != default_result.x.devices()
    np.testing.assert_allclose(default_result.x, cpu_result.x, rtol=1e-4)


def run_as_platform(platform, run, monkeypatch):
    """Trace `run` for `platform`, and return its StableHLO and its result on this device."""
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    lowered = jax.jit(lambda: run()).lower()
    return lowered.as_text(), lowered.compile()()


def assert_close(actual, expected):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6), actual, expected
    )


def test_accelerator_loop_has_no_branch_and_same_result(monkeypatch):
    problem, solver = build_arguments()["problem"], dsbo.DSBO(0.05, 0.1)

    def run_solver():
        sol = dsbo.solve(problem, dsbo.networks.ring(5), solver, steps=130, every=3, key=KEY)
        return sol.x, sol.history

    (cpu_text, expected), (gpu_text, actual) = (
        run_as_platform(name, run_solver, monkeypatch) for name in ("cpu", "gpu")
    )
    assert "stablehlo.case" in cpu_text
    assert "stablehlo.case" not in gpu_text
    assert_close((actual, run_solver()), (expected, expected))


@pytest.mark.filterwarnings("ignore::dsbo_jax.ConvergenceWarning")
def test_default_solver_has_same_costs_and_result_on_accelerator(monkeypatch):
    def upper(x, y, row):
        return jnp.sum((y - row) ** 2) + x**2

    def lower(x, y, row):
        return jnp.sum((y - x * row) ** 2)

    # Shards this uneven are stored in segments, whose sums are scattered.
    data = dsbo.Shards([np.arange(2.0 * n).reshape(n, 2) / n for n in (1, 2, 12)])
    problem = dsbo.Problem(upper, lower, 0.0, dsbo.Private(np.zeros(2)), data, data)

    def run_solver():
        sol = dsbo.solve(problem, dsbo.networks.ring(3), steps=25, every=5, key=KEY)
        return sol.x, sol.y, sol.history["rounds"], sol.history["samples"]

    (_, expected), (program, actual) = (
        run_as_platform(name, run_solver, monkeypatch) for name in ("cpu", "gpu")
    )
    assert_close(actual, expected)
    assert abs(actual[0]) > 0.1
    assert not find_unordered_scatters(program)


def test_default_solver_uses_highest_matmul_precision(monkeypatch):
    times = jax.custom_vjp(lambda a, y: a @ y)
    times.defvjp(lambda a, y: (a @ y, a), lambda a, cotangent: (None, cotangent @ a))

    def upper(x, y, row):
        return jnp.sum(times(row, y) ** 2) + x @ x

    data = dsbo.Shards.stacked(np.ones((3, 2, 4, 4)))
    problem = dsbo.Problem(upper, lambda x, y, row: (y - x) @ row @ y, *np.ones((2, 4)), data, data)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    run = jax.jit(lambda: dsbo.solve(problem, dsbo.networks.ring(3), steps=9, key=KEY).x)
    products = re.findall(r"stablehlo\.dot_general.*", run.lower().as_text())
    assert products
    assert all("[HIGHEST, HIGHEST]" in product for product in products)


def find_unordered_scatters(program):
    """Return the float scatter-adds in `program` whose indices may repeat."""
    scatters = re.findall(r'"stablehlo.scatter".*?stablehlo.return', program, re.S)
    return [v for v in scatters if "unique_indices = false" in v and re.search("add .*f32", v)]


def test_hubs_and_sparse_rows_are_summed_deterministically(monkeypatch):
    features = scipy.sparse.random(60, 7, density=0.5, random_state=0, format="csr")
    data = dsbo.Shards.split((features, np.tile([-1, 1], 30)), 20, 3)
    problem, star = dsbo.problems.hyperparameters(data, data), dsbo.networks.star(20)

    def run_solver():
        return dsbo.solve(problem, star, dsbo.DSBO(1.0, 0.2), steps=4, every=1, key=KEY).state.y

    (plain, expected), (program, actual) = (
        run_as_platform(name, run_solver, monkeypatch) for name in ("cpu", "gpu")
    )
    assert find_unordered_scatters(plain)
    assert not find_unordered_scatters(program)
    assert_close(actual, expected)
