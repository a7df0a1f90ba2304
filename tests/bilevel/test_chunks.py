"""Chunked passes, stratified samples and the control variate."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import dsbo_jax as dsbo
from dsbo_jax.bilevel import chunks
from dsbo_jax.bilevel.data.row_range import RowRange
from dsbo_jax.bilevel.passes import Passes
from dsbo_jax.common.consensus import ConsensusVector
from dsbo_jax.common.devices import Layout
from dsbo_jax.solvers.self_tuning.points import Point
from dsbo_jax.solvers.self_tuning.sampling import ControlVariate, SampleSizes

SHARD_SIZES = st.lists(st.integers(1, 30), min_size=3, max_size=3).map(np.array)
ROWS = np.random.default_rng(0).normal(size=(41, 3)).astype(np.float32)
ROWS[ROWS < -0.5] = 0
UNEVEN = np.split(ROWS, [23, 36])
X, Y, Z = np.random.default_rng(1).normal(size=(3, 3)).astype(np.float32)


@jax.jit(static_argnames=("count", "allows_repeats"))
def select_rows(seed, shard_sizes, size, offset=0, count=64, allows_repeats=False):
    rows = RowRange(jax.random.key(seed), offset, count, size, allows_repeats=allows_repeats)
    return rows.select_stratified(shard_sizes)


def draw_samples(sample_count, shard_sizes, size):
    """Return the indices and weights for keys that are derived as a reader derives them."""

    def select_sample(sample_id):
        key = jax.random.fold_in(jax.random.key(0), sample_id)
        return RowRange(key, 0, size, size).select_stratified(shard_sizes)

    return map(np.asarray, jax.jit(jax.vmap(select_sample))(jnp.arange(sample_count)))


class TestStratifiedSample:
    @given(SHARD_SIZES, st.integers(1, 64))
    def test_each_stratum_gives_one_row_weighted_by_its_width(self, shard_sizes, size):
        indices, weights = map(np.asarray, select_rows(0, shard_sizes, size))
        assert_allclose(weights.sum(axis=1), 1, rtol=1e-5)
        assert np.all((indices >= 0) & (indices < shard_sizes[:, None]))
        for agent, shard_size in enumerate(shard_sizes):
            strata = np.array_split(np.arange(shard_size), min(size, shard_size))
            assert all(map(np.isin, indices[agent], strata))
            expected = [len(stratum) / shard_size for stratum in strata]
            assert_allclose(weights[agent], np.pad(expected, (0, 64 - len(strata))), rtol=1e-6)

    @given(SHARD_SIZES, st.integers(30, 64), st.booleans())
    def test_large_sample_is_the_whole_shard(self, shard_sizes, size, allows_repeats):
        sample = select_rows(0, shard_sizes, size, allows_repeats=allows_repeats)
        for indices, weights, shard_size in zip(*map(np.asarray, sample), shard_sizes, strict=True):
            assert_allclose(np.bincount(indices, weights), [1 / shard_size] * shard_size, rtol=1e-5)
            assert np.count_nonzero(weights) == (size if allows_repeats else shard_size)

    @given(SHARD_SIZES, st.integers(1, 64), st.integers(0, 59))
    def test_chunk_is_a_slice_of_the_sample(self, shard_sizes, size, offset):
        chunk = select_rows(0, shard_sizes, size, offset, count=5)
        for actual, whole in zip(chunk, select_rows(0, shard_sizes, size), strict=True):
            assert_array_equal(actual, np.asarray(whole)[:, offset : offset + 5])

    def test_rows_have_equal_expected_weights_and_agents_are_independent(self):
        indices, weights = draw_samples(20_000, np.array([11, 11]), 3)
        for agent in range(2):
            totals = np.bincount(indices[:, agent].ravel(), weights[:, agent].ravel())
            assert_allclose(totals / 20_000, np.full(11, 1 / 11), rtol=0.05)
        assert_allclose(np.corrcoef(indices.reshape(-1, 6).T), np.eye(6), atol=0.03)

    def test_largest_int32_shard_does_not_overflow(self):
        shard_size = 2**31 - 1
        indices, weights = map(np.asarray, select_rows(0, np.array([shard_size] * 3), 64))
        assert_array_equal(indices // 2**25, np.tile(np.arange(64), (3, 1)))
        assert_allclose(weights, 1 / 64, rtol=1e-6)


def compute_row_loss(x, y, row):
    return (row @ y - 1) ** 2 / 2 + (row @ x) * (row @ y)


def compute_keyed_loss(x, y, sample):
    return compute_row_loss(x, y, sample[0]) * (1 + jax.random.uniform(sample[1]))


def compute_batch_loss(x, y, rows):
    return jnp.var(rows @ y) + compute_row_loss(x, y, rows.mean(axis=0))


def draw_row(key, mean):
    return mean + jax.random.uniform(key, (3,))


def build_problem(name):
    loss, build_data = {
        "uneven": (compute_row_loss, lambda: dsbo.Shards(UNEVEN)),
        "keyed": (compute_keyed_loss, lambda: dsbo.Shards(UNEVEN, keyed=True)),
        "sparse": (compute_row_loss, lambda: dsbo.Shards([*map(scipy.sparse.csr_array, UNEVEN)])),
        "on_host": (compute_row_loss, lambda: dsbo.Shards(UNEVEN, on_host=True)),
        "batched": (compute_batch_loss, lambda: dsbo.Shards(UNEVEN, batch_size=2)),
        "stream": (compute_row_loss, lambda: dsbo.Stream(draw_row, ROWS[:3])),
    }[name]
    data = build_data()
    return dsbo.Problem(loss, loss, X, Y, data, data, batched=name == "batched")


def build_passes(problem):
    return Passes.from_problem(problem, problem.layout(None, 3), jax.random.key(0), 23)


def compute_derivatives(passes):
    """Return f, its gradients in x and y, H z and J z."""
    x, y, z = (ConsensusVector(jnp.asarray(v), None) for v in (X, Y, Z))
    upper = passes.compute_upper(x, y)
    products = passes.linearize_lower(x, y)(z), passes.compute_coupling(x, y, z)
    return jnp.hstack(jax.tree.leaves((upper.value, upper.grad_x, upper.grad_y, products)))


def compute_dense_derivatives():
    moment = np.mean([rows.T @ rows / len(rows) for rows in UNEVEN], axis=0)
    mean = np.mean([rows.mean(axis=0) for rows in UNEVEN], axis=0)
    value = np.mean([np.mean((v @ Y - 1) ** 2 / 2 + (v @ X) * (v @ Y)) for v in UNEVEN])
    return np.hstack([value, moment @ Y, moment @ (X + Y) - mean, moment @ Z, moment @ Z])


@pytest.mark.parametrize("is_sampled", [False, True])
@pytest.mark.parametrize("name", ["uneven", "keyed", "sparse", "on_host", "batched", "stream"])
def test_chunk_size_changes_no_result(monkeypatch, name, is_sampled):
    problem = build_problem(name)

    def run_passes():
        passes = build_passes(problem)
        if is_sampled:
            reader = passes.upper.select_sample(5, 7)
            passes = dataclasses.replace(passes, upper=reader, lower=reader)
        return np.asarray(jax.jit(lambda: compute_derivatives(passes))()), passes.upper

    expected, whole_reader = run_passes()
    monkeypatch.setattr(chunks, "HOST_CHUNK_FLOATS", 3 * whole_reader.row_floats)
    actual, reader = run_passes()
    assert whole_reader.chunk_count == 1 < reader.chunk_count
    assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)
    assert reader.count_samples() == whole_reader.count_samples()
    if name in ("uneven", "sparse", "on_host"):
        assert reader.count_samples() == (7 + 7 + 5 if is_sampled else len(ROWS))
        assert np.allclose(actual, compute_dense_derivatives(), atol=1e-5) != is_sampled


@pytest.mark.parametrize(
    ("statistics", "expected"),
    [
        ({"bytes_limit": 2**36}, 2**28),
        ({"bytes_limit": 2**36 + 10**9}, 2**28),
        ({"bytes_limit": 2**36 - 1}, 2**27),
        ({}, 2**26),
        (None, 2**26),
    ],
)
def test_chunk_floats_follow_the_device_memory(monkeypatch, statistics, expected):
    mesh, device = dsbo.device_mesh(2), types.SimpleNamespace(memory_stats=lambda: statistics)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert chunks.get_chunk_floats(Layout(3, None, "gpu")) == expected
    assert chunks.get_chunk_floats(Layout(3, mesh, "gpu")) == 2 * expected
    assert chunks.get_chunk_floats(Layout(3, None, "cpu")) == chunks.HOST_CHUNK_FLOATS


def test_control_variate_gives_the_small_sample_the_derivatives_of_the_large_one():
    passes, sizes = build_passes(build_problem("uneven")), SampleSizes(2, 2, 6, 12, 1, 1.0)
    x, y, z = (ConsensusVector(jnp.asarray(v), None) for v in (X, Y, Z))
    anchor = Point(x, y, z, y.full(1), *jnp.zeros(4), x.full(0), x.full(0), None)

    @jax.jit
    def measure_slice(variate, large_size):
        sample = types.SimpleNamespace(sample_id=3, size=jnp.int32(1), large_size=large_size)
        return variate.measure_slice(passes, sizes, sample, y.full(0))

    @jax.jit
    def compute_small_residuals(terms):
        small = sizes.select_sample(passes, 3, jnp.int32(1)).add_terms(terms)
        _, grad_x, grad_y, product, coupling = jnp.split(compute_derivatives(small), [1, 4, 7, 10])
        lower = small.compute_lower(x, y).grad_y.shared
        return jnp.stack([grad_x - coupling, grad_y - product, lower])

    def run_measurement(large_size):
        variate = ControlVariate.init(anchor)
        while variate.is_measuring(1, large_size):
            variate = measure_slice(variate, large_size)
        return compute_small_residuals(variate.terms), variate.slice_count

    _, grad_x, grad_y, product, coupling = np.split(compute_dense_derivatives(), [1, 4, 7, 10])
    expected = [grad_x - coupling, grad_y - product, grad_y]
    uncorrected = compute_small_residuals(ControlVariate.init(anchor).terms)
    assert not np.allclose(uncorrected, expected, atol=0.01)
    # A slice has at most 32 times the smallest sample, and from 12 times on it holds every row.
    for large_size, slice_count, residuals in (
        (1, 1, uncorrected),
        (12, 2, expected),
        (96, 4, expected),
    ):
        actual, actual_count = run_measurement(large_size)
        assert_allclose(actual, residuals, atol=1e-5)
        assert actual_count == slice_count
