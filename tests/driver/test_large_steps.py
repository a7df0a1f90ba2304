"""The plans and rewrites for large states and batches, each against the general code."""

import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dsbo_jax as dsbo
from dsbo_jax.common import cpu
from dsbo_jax.driver import plan
from dsbo_jax.networks import halo
from tests.reference import KEY

ROWS = np.random.default_rng(0).normal(size=(4, 12, 3)).astype("f4")


def solve_ridge(solver=None, batched=False, keyed=False, **options):
    """The losses are new functions in each call, so no call reuses another's executable."""

    def upper(x, y, sample):
        row, key = sample if keyed else (sample, KEY)
        return jnp.mean((row @ y - jax.random.uniform(key)) ** 2)

    def lower(x, y, sample):
        return upper(x, y, sample) + jnp.exp(x) * jnp.sum(y**2)

    shards = dsbo.Shards([rows[k:] for k, rows in enumerate(ROWS)], 8, keyed=keyed, weights="rows")
    problem = dsbo.Problem(upper, lower, 0.0, np.ones(3), shards, shards, batched=batched)
    solver, options = solver or dsbo.DSBO(0.1, 0.1), {"steps": 53, "every": 45} | options
    return dsbo.solve(problem, dsbo.networks.ring(4), solver, key=KEY, **options)


def assert_same_solution(actual, expected):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6),
        *((v.x, v.y, v.history) for v in (actual, expected)),
    )


def record_calls(monkeypatch, owner, name):
    results, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *v: results.append(function(*v)) or results[-1])
    return results


@pytest.mark.parametrize("options", [{}, {"batched": True, "keyed": True}], ids=["rows", "batches"])
def test_loop_over_agents_equals_vmap(options, monkeypatch):
    expected = solve_ridge(**options)
    monkeypatch.setattr(cpu, "prefers_loop", lambda *_: True)
    deferred = record_calls(monkeypatch, dsbo.Shards, "defer_rows")
    assert_same_solution(solve_ridge(**options), expected)
    assert deferred


def test_masked_heavy_blocks_equal_branches(monkeypatch):
    expected = solve_ridge()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(plan, "_LIGHT_STATE_BYTES", 0)
    plans = record_calls(monkeypatch, plan.Plan, "from_run")
    assert_same_solution(solve_ridge(), expected)
    assert (plans[0].block_length, plans[0].is_masked) == (23, True)
    with pytest.raises(dsbo.DivergenceError) as error:
        solve_ridge(dsbo.DSBO(0.1, 3.0))
    assert np.isfinite(error.value.solution.y).all()


def test_wide_arrays_are_exchanged_separately(monkeypatch):
    monkeypatch.setattr(halo, "_MIN_SEPARATE_WIDTH", 3)
    options = {"mesh": dsbo.device_mesh(), "steps": 3, "every": 1}
    text = str(jax.make_jaxpr(lambda: solve_ridge(**options).x)())
    # y and z have their own messages to each of two neighbors. x and m share theirs.
    assert len(re.findall(r"ppermute\[", text)) == 6
    assert_same_solution(solve_ridge(**options), solve_ridge(steps=3, every=1))


def test_optimizer_probe_captures_no_copy_of_y():
    def loss(x, y, _):
        return jnp.sum(x * y**2)

    problem = dsbo.Problem(loss, loss, 0.0, np.ones(50_000))
    solver = dsbo.Alternating(optax.adam(0.1), optax.adamw(0.1))
    previous = jax.config.jax_captured_constants_warn_bytes
    jax.config.update("jax_captured_constants_warn_bytes", 100_000)
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            solver.check(problem, dsbo.networks.ring(2))
    finally:
        jax.config.update("jax_captured_constants_warn_bytes", previous)
    assert not caught
