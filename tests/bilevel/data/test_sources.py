import dataclasses
import itertools
import tracemalloc

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental.sparse import BCOO
from scipy import sparse, stats

import dsbo_jax as dsbo
from dsbo_jax.bilevel.data.row_range import RowRange
from dsbo_jax.bilevel.data.shuffles import draw_epoch_indices
from tests.reference import KEY

SPLITS = {
    "random": lambda data, labels, agents, **options: dsbo.Shards.split(data, agents, **options),
    "by label": dsbo.Shards.by_label,
    "dirichlet": lambda *args, **kw: dsbo.Shards.dirichlet(*args, concentration=0.05, **kw),
}


def get_agent_rows(shards):
    return [rows[:size] for rows, size in zip(shards.rows, shards.sizes, strict=True)]


@pytest.mark.parametrize("split", SPLITS)
@given(labels=st.lists(st.sampled_from("abc"), min_size=1, max_size=40), data=st.data())
def test_splits_partition_the_rows_into_nonempty_shards(split, labels, data):
    agents = data.draw(st.integers(1, len(labels)))
    parts = get_agent_rows(SPLITS[split](np.arange(len(labels)), labels, agents))
    assert len(parts) == agents
    assert min(map(len, parts)) >= 1
    assert sorted(np.concatenate(parts)) == list(range(len(labels)))


def test_label_splits_give_heterogeneous_shards():
    labels = np.arange(1000) % 2

    def compute_purity(split):
        parts = get_agent_rows(SPLITS[split](labels, labels, 10))
        return np.mean([max(part.mean(), 1 - part.mean()) for part in parts])

    assert compute_purity("random") < 0.6
    assert 0.9 < compute_purity("dirichlet") <= compute_purity("by label") == 1


def build_mean_problem(shards):
    """Return a problem whose y* is the mean logarithm, which zero padding would make infinite."""
    return dsbo.Problem(compute_upper_loss, compute_lower_loss, 0.0, 0.0, lower_data=shards)


def compute_upper_loss(x, y, _):
    return (x - y) ** 2


def compute_lower_loss(x, y, row):
    return (y - jnp.log(row)) ** 2 / 2


@pytest.mark.parametrize("split", SPLITS)
def test_every_split_has_the_same_solution(split):
    rows = np.arange(1.0, 24)
    problem = build_mean_problem(SPLITS[split](rows, rows > 5, 4))
    assert dsbo.evaluate(problem, 0.0).y == pytest.approx(np.log(rows).mean(), rel=1e-5)


@pytest.mark.parametrize(("weights", "mean"), [("agents", 2.0), ("rows", 2.5)])
@pytest.mark.parametrize("batch_size", [None, 8])
def test_weights_option_selects_equal_agents_or_equal_rows(weights, mean, batch_size):
    shards = dsbo.Shards([np.exp([1.0]), np.exp([2.0, 3, 4])], batch_size, weights=weights)
    solver = dsbo.DSBO(0, 0.002)
    sol = dsbo.solve(build_mean_problem(shards), dsbo.networks.ring(2), solver, steps=8000, key=KEY)
    assert sol.y == pytest.approx(mean, abs=0.03)
    assert sol.history["samples"][-1] == 8000 * (16 if batch_size else 4)


@eqx.filter_jit
def draw_samples(source):
    return source.fetch(source.draw(KEY, source.agents)).samples


def test_batches_are_uniform_and_independent():
    shards = dsbo.Shards([np.arange(3), np.arange(7)], batch_size=21_000)
    first, second = np.asarray(draw_samples(shards))
    assert first.max() == 2
    assert stats.chisquare(np.bincount(7 * first + second)).pvalue > 0.01


def test_stream_samples_are_independent_and_follow_the_agent_distribution():
    stream = dsbo.Stream(lambda key, mean: mean + jax.random.normal(key), np.array([0.0, 5]), 2000)
    noise = np.asarray(draw_samples(stream)) - [[0], [5]]
    assert stats.kstest(noise.ravel(), "norm").pvalue > 0.01
    assert abs(np.corrcoef(noise)[0, 1]) < 0.06


def test_memmap_is_copied_exactly_once(tmp_path):
    rows = np.memmap(tmp_path / "rows", np.float32, "w+", shape=(4000, 1000))
    tracemalloc.start()
    shards = dsbo.Shards.split(rows, 7)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.2 * rows.nbytes
    stacked = dsbo.Shards.stacked(rows)
    rows[:] = 1
    assert shards.rows.max() == stacked.rows.max() == 0


def test_distinguishable_large_values_and_constant_streams_are_accepted():
    years = 1.7e9 + 3e7 * np.arange(4.0)
    assert (
        np.unique(dsbo.Shards.split(np.column_stack([years, np.full(4, 1e12)]), 2).rows).size == 5
    )
    assert dsbo.Stream(lambda key, mean: mean + np.ones(2), ONES).agents == 3


@pytest.mark.parametrize("split", ["at_random", "by_label", "dirichlet"])
def test_split_functions_match_the_shards_constructors(split):
    labels = np.arange(50) % 3
    parts, shards = {
        "at_random": (dsbo.splits.at_random(50, 4), dsbo.Shards.split(np.arange(50), 4)),
        "by_label": (
            dsbo.splits.by_label(labels, 4),
            dsbo.Shards.by_label(np.arange(50), labels, 4),
        ),
        "dirichlet": (
            dsbo.splits.dirichlet([labels], 4)[0],
            dsbo.Shards.dirichlet(np.arange(50), labels, 4),
        ),
    }[split]
    for actual in (shards, dsbo.Shards.dealt(np.arange(50), parts)):
        assert [rows.tolist() for rows in get_agent_rows(actual)] == [
            part.tolist() for part in parts
        ]


def test_dirichlet_uses_the_same_class_proportions_in_all_sets():
    sets = [np.arange(40_000) % 4, np.sort(np.arange(20_000) % 4)]
    training, validation = (
        np.array([np.bincount(labels[part], minlength=4) for part in parts]) / (len(labels) / 4)
        for labels, parts in zip(sets, dsbo.splits.dirichlet(sets, 5, 0.2), strict=True)
    )
    assert np.abs(training - validation).max() < 0.03 < 0.5 < training.max()


@given(st.lists(st.integers(1, 30), min_size=2, max_size=2), st.sampled_from([0, 10**9]))
def test_epoch_contains_every_row_once(sizes, first_step):
    first_step -= first_step % np.prod(sizes)
    drawn = draw_epochs(np.array(sizes, np.int32), np.int32(first_step))
    for rows, size in zip(np.asarray(drawn), sizes, strict=True):
        epochs = rows[: len(rows) // size * size].reshape(-1, size)
        assert (np.sort(epochs) == np.arange(size)).all()
        assert size < 10 or len(np.unique(epochs, axis=0)) == len(epochs)


@jax.jit
def draw_epochs(sizes, first_step):
    batches = jax.vmap(lambda t: draw_epoch_indices(KEY, t, sizes, 7), out_axes=1)(
        first_step + jnp.arange(20)
    )
    return batches.reshape(2, -1)


def test_epoch_permutations_are_uniform():
    indices = jax.jit(draw_epoch_indices, static_argnums=3)(KEY, 0, np.array([6]), 60_000)
    leading_pairs = np.asarray(indices).reshape(-1, 6)[:, :2]
    counts = np.unique(leading_pairs, axis=0, return_counts=True)[1]
    assert len(counts) == 30
    assert stats.chisquare(counts).pvalue > 0.01


def test_run_without_replacement_uses_every_row_equally_often():
    shards = dsbo.Shards([np.eye(6)], 4, replace=False)
    problem = dsbo.Problem(
        lambda x, y, _: x**2, lambda x, y, row: -row @ y, 0.0, np.zeros(6), None, shards
    )
    sol = dsbo.solve(problem, dsbo.networks.ring(1), dsbo.DSBO(0, 4), steps=9, key=KEY)
    assert sol.y.tolist() == [6] * 6


VERY_UNEVEN = [np.arange(1.0, 200), *(np.array([k, 2.0 * k]) for k in range(1, 8))]


def test_very_uneven_shards_are_segmented_instead_of_padded():
    shards = dsbo.Shards(VERY_UNEVEN)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(shards)) < 3 * 4 * shards.sizes.sum()
    batch = jax.eval_shape(lambda: shards.read_rows(RowRange(KEY, 0, shards.length), 8))
    assert batch.weights.size < 1.6 * shards.sizes.sum()
    assert [rows.tolist() for rows in get_agent_rows(shards)] == [
        rows.tolist() for rows in VERY_UNEVEN
    ]
    assert shards.numbered().rows[1][0].tolist() == list(range(199))


@pytest.mark.parametrize("batch_size", [None, 3])
def test_segmented_shards_assign_each_row_to_its_agent(batch_size, tmp_path):
    problem = build_mean_problem(dsbo.Shards(VERY_UNEVEN, batch_size))
    problem = dataclasses.replace(problem, y0=dsbo.Private(0.0))
    means = [np.log(rows).mean() for rows in VERY_UNEVEN]
    np.testing.assert_allclose(dsbo.evaluate(problem, 0.0).y, means, rtol=1e-5)

    def run_solver(steps, **options):
        network, solver = dsbo.networks.ring(8), dsbo.DSBO(0.1, 0.3)
        return dsbo.solve(problem, network, solver, steps=steps, key=KEY, **options)

    # A mesh pads the segmented shards, which must not change their digest.
    run_solver(20, checkpoint=tmp_path)
    resumed = run_solver(40, checkpoint=tmp_path, mesh=dsbo.device_mesh(2))
    expected = run_solver(40)
    np.testing.assert_allclose(resumed.y, expected.y, rtol=1e-5)
    assert expected.history["samples"][-1] == 40 * (24 if batch_size else 213)


ONES, SERIES, RNG = np.ones((3, 2)), pd.Series([0.0, 1, 1]), np.random.default_rng(0)
CYCLIC_VALUES = itertools.cycle([0.0, 0, 0, 1])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: dsbo.Shards([ONES, ONES[:0]]), "Agent 1's shard is empty"),
        (lambda: dsbo.Shards([ONES, ONES * [[1], [1], [np.nan]]]), "agent 1.*NaN in row 2"),
        (lambda: dsbo.Shards([ONES * 1e300]), "float32 cannot hold"),
        (lambda: dsbo.Shards([np.array([2**40])]), "int32 cannot hold"),
        (lambda: dsbo.Shards([np.array(["a"])]), "dense array of numbers"),
        (lambda: dsbo.Shards([(ONES, ONES[:2])]), r"number of rows: \[3, 2\]"),
        (lambda: dsbo.Shards([ONES, ONES.T]), r"Agent 1's rows have the shape \[3\]"),
        (lambda: dsbo.Shards([ONES * [1, 2e9] + [[0], [5], [9]]]), "2000000000 to 2000000009"),
        (lambda: dsbo.Shards([np.ma.masked_less(ONES, 2)]), "masked"),
        (lambda: dsbo.Shards([{"a": SERIES, "b": SERIES[::-1]}]), "differ in their index"),
        (lambda: dsbo.Shards.by_label(SERIES, SERIES[::-1], 2), "differ in their index"),
        (lambda: dsbo.Shards.split((list(np.eye(3)), ONES), 1), "list of 3 items"),
        (lambda: dsbo.Shards.split([(row, row) for row in ONES], 1), "list of 3 items"),
        (lambda: dsbo.Shards([sparse.csr_array(ONES * [[0], [np.inf], [1]])]), "inf in row 1"),
        (lambda: dsbo.Shards([sparse.csr_array(ONES), ONES]), "same structure"),
        (
            lambda: dsbo.Shards([BCOO((np.ones(1), np.zeros((1, 3), np.int32)), shape=(2, 2, 2))]),
            "must be vectors",
        ),
        (lambda: dsbo.Stream(print, sparse.csr_array(ONES)), "only Shards take"),
        (lambda: dsbo.Shards.dealt(ONES, [[0], [3]]), "Agent 1's part.*from 0 to 2"),
        (lambda: dsbo.Shards.dealt(ONES, [[True, False, True]]), "must list row indices"),
        (lambda: dsbo.Shards.by_label(ONES, [0, np.nan, 1], 2), "row 1 is missing"),
        (lambda: dsbo.splits.dirichlet(np.arange(5), 2), "list of arrays"),
        (
            lambda: dsbo.Stream(lambda key, _: next(CYCLIC_VALUES), ONES),
            "different results for the same key",
        ),
        (
            lambda: dsbo.Stream(
                lambda key, _: jax.random.normal(key, (2,)) + RNG.normal(size=2), ONES
            ),
            "different results for the same key",
        ),
        (lambda: dsbo.Problem(min, min, (0.0, np.int64(2**31)), 0.0), r"x0\[1\].*int32 cannot"),
        (lambda: dsbo.Shards(ONES), "Shards.stacked"),
        (lambda: dsbo.Shards([ONES], batch_size=0), "batch_size must be at least 1"),
        (lambda: dsbo.Shards([ONES], weights="equal"), "weights must be"),
        (lambda: dsbo.Shards.stacked(np.ones(3)), r"begin \(agents, rows\)"),
        (lambda: dsbo.Shards.stacked(np.ones((3, 0))), "empty"),
        (lambda: dsbo.Shards.split(ONES, 4), "3 rows cannot be split among 4"),
        (lambda: dsbo.Shards.by_label(ONES, [0, 1], 2), "one label per row"),
        (lambda: dsbo.Stream(print, np.array([1, np.inf])), "inf in agent 1"),
        (lambda: dsbo.Stream(ONES, ONES), "sample must be a function"),
        (lambda: dsbo.Problem(min, min, 0, 0.0), "x0 holds no floating-point"),
        (lambda: dsbo.Problem(min, min, 0.0, {"w": np.nan}), r"y0\['w'\] holds NaN"),
        (lambda: dsbo.Problem(min, min, 0.0, 0.0, [ONES]), "upper_data must be Shards"),
        (
            lambda: dsbo.Problem(min, min, 0.0, 0.0, dsbo.Shards([ONES]), dsbo.Shards([ONES] * 2)),
            "upper_data has 1 agents, but lower_data has 2",
        ),
        (
            lambda: dsbo.problems.hyperparameters(*[dsbo.Shards([(ONES, np.zeros(3))])] * 2),
            r"Labels must be -1 or \+1",
        ),
    ],
)
def test_invalid_input_is_rejected(build, message):
    with pytest.raises(ValueError, match=message):
        build()
