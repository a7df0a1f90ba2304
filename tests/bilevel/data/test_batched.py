import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import dsbo_jax as dsbo
from dsbo_jax.bilevel.data.row_range import RowRange
from dsbo_jax.bilevel.data.views import group_into_batches
from tests.reference import KEY

RNG, RING = np.random.default_rng(0), dsbo.networks.ring(3)
UNEVEN = [RNG.normal(size=size) for size in (40, 3, 5)]


def build_statistic_problem(statistic, data, y0=0.0):
    """Return a problem whose y* is the mean of `statistic` over the batches of `data`."""

    def lower(x, y, batch):
        return jnp.sum((y - statistic(batch)) ** 2) / 2

    return dsbo.Problem(lambda x, y, _: x**2, lower, 0.0, y0, None, data, batched=True)


@pytest.mark.parametrize(("devices", "keyed"), [(None, True), (2, False)])
def test_loss_on_full_shards_receives_no_padding_and_one_key(devices, keyed):
    def compute_statistics(batch):
        rows, noise = (batch[0], jax.random.normal(batch[1])) if keyed else (batch, 0)
        return jnp.stack([rows.var(), rows.max() + 0 * noise])

    mesh, shards = devices and dsbo.device_mesh(devices), dsbo.Shards(UNEVEN, None, keyed=keyed)
    problem = build_statistic_problem(compute_statistics, shards, dsbo.Private(np.zeros(2)))
    sol = dsbo.solve(problem, RING, dsbo.DSBO(0, 1), steps=2, key=KEY, mesh=mesh)
    for result in (sol, dsbo.evaluate(problem, 0.0, key=KEY if keyed else None, mesh=mesh)):
        assert_allclose(result.y, [(rows.var(), rows.max()) for rows in UNEVEN], rtol=1e-5)
    assert sol.history["samples"][-1] == 2 * 48


@given(st.integers(1, 40), st.sampled_from([1, 6, 7]))
def test_pass_has_full_batches_and_equal_row_weights(size, batch):
    shards = group_into_batches(dsbo.Shards([np.arange(size), np.arange(41)], batch))
    chunks = [
        jax.device_get(read_chunk(shards.source.sizes, batch, np.int32(index)))
        for index in range(3)
    ]
    rows, weights = (np.concatenate([part[n][0] for part in chunks]) for n in range(2))
    assert_allclose(
        np.bincount(rows.ravel(), np.repeat(weights, batch)) / batch, 1 / size, rtol=1e-5
    )
    assert all(len(set(indices)) == min(size, batch) for indices in rows[weights > 0])
    assert not weights[shards.length :].any()


@eqx.filter_jit
def read_chunk(sizes, batch, index):
    shards = eqx.tree_at(lambda s: s.sizes, dsbo.Shards([np.arange(41)] * 2, batch), sizes)
    chunk = group_into_batches(shards).read_rows(RowRange(KEY, 15 * index, 15), 2)
    return chunk.samples, chunk.weights


def test_mean_over_sparse_rows_is_exact_if_batch_size_does_not_divide_the_shards():
    shards = dsbo.Shards([scipy.sparse.csr_array(rows[:, None]) for rows in UNEVEN], 6)
    problem = build_statistic_problem(lambda rows: jnp.mean(rows @ jnp.ones(1)), shards)
    assert_allclose(dsbo.evaluate(problem, 0.0).y, np.mean(list(map(np.mean, UNEVEN))), rtol=1e-5)


def test_host_shards_and_streams_give_batches_of_their_batch_size():
    """The variance of 4 standard normal numbers has the mean 3/4."""
    shards = dsbo.Shards.stacked(RNG.normal(size=(3, 4000)), 4, on_host=True)
    stream = dsbo.Stream(lambda key, _: jax.random.normal(key), np.zeros(3), 4)
    losses = (lambda x, y, rows: x**2 + rows.var()), (lambda x, y, rows: (y - rows.var()) ** 2 / 2)
    problem = dsbo.Problem(*losses, 0.0, 0.0, shards, stream, batched=True)
    result = dsbo.evaluate(problem, 0.0, samples=4000, key=KEY)
    assert_allclose([result.value, result.y], 0.75, atol=0.03, rtol=0)
    assert [source.is_on_host for source in problem.sources] == [True, False]
    problem = build_statistic_problem(jnp.var, stream)
    sol = dsbo.solve(problem, RING, dsbo.DSBO(0, 0.005), steps=2000, key=KEY)
    assert sol.y == pytest.approx(0.75, abs=0.05)


# Features that are not standardized, with the same distribution for all agents.
FEATURES = RNG.normal(size=(3, 200, 2)) * [1, 10] + [5, -20]
LINE = dsbo.Shards.stacked((FEATURES, (FEATURES[..., 0] - 5) - (FEATURES[..., 1] + 20) / 10), 32)
PROBE, EXPECTED = np.array([[6.0, -20], [5, -10]], np.float32), [1, -1]


def test_model_state_is_updated_and_saved_but_not_trained(tmp_path):
    def lower(x, y, rows):
        weight, (mean, count) = y
        return (weight - mean) ** 2 / 2, (0.9 * mean + 0.1 * rows.mean(), count + 1)

    y0 = 0.0, dsbo.ModelState((0.0, np.int32(0)))
    shards = dsbo.Shards([np.ones(2) * k for k in (1, 2, 6)], 2)
    problem = dsbo.Problem(lambda x, y, _: x**2, lower, 0.0, y0, None, shards, batched=True)
    metrics = {"mean": lambda x, y: y[1][0]}

    def run_solver(steps, **options):
        return dsbo.solve(
            problem,
            RING,
            dsbo.DSBO(0, 1),
            steps=steps,
            every=10,
            key=KEY,
            metrics=metrics,
            **options,
        )

    first = run_solver(10, checkpoint=tmp_path)
    for sol in (
        run_solver(20),
        run_solver(20, state=first.state),
        run_solver(20, checkpoint=tmp_path),
    ):
        assert_allclose([sol.y[0], *sol.y[1]], [3 - 3 * 0.9**19, 3 - 3 * 0.9**20, 20], rtol=1e-5)
        assert sol.history["mean"][-1] == sol.y[1][0]
    assert_allclose(dsbo.evaluate(problem, sol.x, y=sol.y).y[0], sol.y[1][0], rtol=1e-5)
    with pytest.raises(ValueError, match="depends on running statistics"):
        dsbo.solve(problem, RING, key=KEY)


class NormalizedLinear(eqx.Module):
    norm: eqx.nn.BatchNorm
    linear: eqx.nn.Linear

    def __init__(self, mode):
        self.norm = eqx.nn.BatchNorm(2, "batch", channelwise_affine=False, mode=mode)
        self.linear = eqx.nn.Linear(2, "scalar", key=KEY)

    def __call__(self, features, state):
        features, state = self.norm(features, state)
        return self.linear(features), state


def predict_batch(model, state, features):
    return jax.vmap(model, (0, None), (0, None), axis_name="batch")(features, state)


@pytest.mark.parametrize(("mode", "solver"), [("batch", None), ("ema", dsbo.DSBO(0.1, 0.02))])
def test_equinox_batch_norm_converges_to_the_data_statistics(mode, solver):
    def lower(x, y, batch):
        outputs, state = predict_batch(*y, batch[0])
        return jnp.mean((outputs - batch[1]) ** 2), state

    y0 = eqx.nn.make_with_state(NormalizedLinear)(mode)
    problem = dsbo.Problem(lambda x, y, _: x**2, lower, 1.0, y0, None, LINE, batched=True)
    model, state = dsbo.solve(problem, RING, solver, steps=solver and 500, key=KEY).y
    assert_allclose(
        predict_batch(eqx.nn.inference_mode(model), state, PROBE)[0], EXPECTED, atol=0.12
    )


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx")


def build_flax_model(nnx, rate=0.0):
    rngs = nnx.Rngs(0)
    norm = nnx.BatchNorm(2, use_scale=False, use_bias=False, rngs=rngs)
    return nnx.Sequential(norm, nnx.Dropout(rate, rngs=rngs), nnx.Linear(2, 1, rngs=rngs))


def compute_squared_error(x, model, batch):
    return jnp.mean((model(batch[0])[:, 0] - batch[1]) ** 2)


def test_flax_model_is_trained_without_conversion_or_mutation(nnx):
    model = build_flax_model(nnx)
    problem = dsbo.Problem(
        lambda x, y, _: x**2, compute_squared_error, 1.0, model, None, LINE, batched=True
    )
    sol = dsbo.solve(problem, RING, key=KEY)
    assert sol.converged
    sol.y.eval()
    assert_allclose(sol.y.layers[0].mean[...], FEATURES.mean(axis=(0, 1)), rtol=0.02)
    assert_allclose(sol.y(PROBE)[:, 0], EXPECTED, atol=0.12)
    assert_array_equal(model.layers[0].mean[...], 0)


def test_flax_dropout_gets_new_masks_and_upper_loss_may_use_eval_mode(nnx, tmp_path):
    """Dropping half of the inputs halves the best weights. A fixed mask would not."""

    def upper(x, model, batch):
        model.eval()
        return compute_squared_error(x, model, batch) + x**2

    model = build_flax_model(nnx, 0.5)
    problem = dsbo.Problem(upper, compute_squared_error, 1.0, model, LINE, LINE, batched=True)
    sol = dsbo.solve(problem, RING, dsbo.DSBO(0.1, 0.02), steps=800, key=KEY, checkpoint=tmp_path)
    for fitted in (sol.y, dsbo.load_checkpoint(tmp_path, (1.0, model)).y):
        fitted.eval()
        assert_allclose(fitted(PROBE)[:, 0], [0.5, -0.5], atol=0.1)
    with pytest.raises(ValueError, match="Pass key="):
        dsbo.evaluate(problem, 0.0)


def test_ambiguous_flax_state_is_rejected(nnx):
    def build_problem(model, **options):
        return dsbo.Problem(
            compute_squared_error, compute_squared_error, 0.0, model, LINE, LINE, **options
        )

    def compute_row_loss(x, model, row):
        return model(row[0][None])[0, 0]

    with pytest.raises(ValueError, match="sees one row at a time"):
        dsbo.Problem(compute_row_loss, compute_row_loss, 0.0, build_flax_model(nnx), LINE, LINE)
    with pytest.raises(ValueError, match="Move it out of Private"):
        build_problem(dsbo.Private(build_flax_model(nnx)), batched=True)
    with pytest.raises(ValueError, match=r"one nnx\.Param in two places"):
        build_problem(nnx.Sequential(*[nnx.Linear(2, 2, rngs=nnx.Rngs(0))] * 2))
