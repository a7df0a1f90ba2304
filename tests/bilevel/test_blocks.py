"""Large leaves stored as blocks, compared with the same problem on one flat leaf."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import dsbo_jax as dsbo
from dsbo_jax import compressors, directions, estimators, exchanges
from dsbo_jax.bilevel.variables import LARGE_LEAF_SIZE
from dsbo_jax.common.vectors import BlockVector, accepts_blocks, pack_vectors
from dsbo_jax.solvers.base import Pair
from tests.reference import COSTS, KEY, assert_identical

AGENTS = 3
RING = dsbo.networks.ring(AGENTS)
SHARDS = dsbo.Shards.stacked(np.random.default_rng(0).normal(size=(AGENTS, 4)), batch_size=2)
# The large leaf has an odd size, so that a mesh's second axis must pad it.
SHAPES = [(2,), (), (3, LARGE_LEAF_SIZE // 3 + 1), (0,), (3,)]
SIZES = [int(np.prod(shape)) for shape in SHAPES]
FLAT_VALUE = np.cos(np.arange(sum(SIZES), dtype=np.float32))
LEAVES = list(map(np.reshape, np.split(FLAT_VALUE, np.cumsum(SIZES)[:-1]), SHAPES))


def flatten_variable(variable):
    return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(variable)])


def compute_upper_loss(x, y, row):
    return jnp.sum((flatten_variable(y) - row) ** 2 + jnp.sin(flatten_variable(x))) / 2


def compute_lower_loss(x, y, row):
    return jnp.sum((flatten_variable(y) - row * flatten_variable(x)) ** 2) / 2


def clip_leaves(x):
    return jax.tree.map(lambda leaf: jnp.clip(leaf, -0.9, 0.9), x)


def build_problem(shared):
    initial = shared, dsbo.Private(np.ones(2))
    return dsbo.Problem(
        compute_upper_loss, compute_lower_loss, initial, initial, SHARDS, SHARDS, clip_leaves
    )


BLOCK_PROBLEM, FLAT_PROBLEM = build_problem(LEAVES), build_problem(FLAT_VALUE)


def run_solver(problem, solver, steps=3, **options):
    return dsbo.solve(problem, RING, solver, steps=steps, every=1, key=KEY, **options)


def assert_close(actual, expected):
    assert jax.tree.structure(actual.state.variables) == jax.tree.structure(
        expected.state.variables
    )
    pairs = [(actual.state.variables.x.shared, expected.state.variables.x.shared)]
    pairs += [(flatten_variable(actual.x), flatten_variable(expected.x))]
    pairs += [(flatten_variable(actual.y), flatten_variable(expected.y))]
    for pair in pairs:
        np.testing.assert_allclose(pair[0][: len(pair[1])], pair[1], atol=1e-5)
    for name in ("consensus_error", *COSTS):
        np.testing.assert_allclose(actual.history[name][-1], expected.history[name][-1], rtol=1e-4)


@pytest.fixture(scope="module")
def vectors():
    """Random values in the block layout of x, and the same values as a flat vector."""
    rng = np.random.default_rng(1)
    flat = dsbo.Vector(*(jnp.float32(rng.normal(size=(AGENTS, n))) for n in (sum(SIZES), 2)))
    return BLOCK_PROBLEM.spaces[0].split_blocks(flat), flat


def test_only_small_leaves_are_packed(vectors):
    blocks, flat = vectors
    assert [leaf.shape[1] for leaf in jax.tree.leaves(blocks)] == [3, SIZES[2], 3, 2]
    assert_identical(pack_vectors(blocks), flat)
    assert_identical(*map(BLOCK_PROBLEM.spaces[0].unpack, vectors))
    assert type(FLAT_PROBLEM.spaces[0].split_blocks(flat)) is dsbo.Vector


def test_operators_accept_mixed_layouts(vectors):
    blocks, flat = vectors
    for difference in (3 * blocks - flat, 3 * flat - blocks):
        assert isinstance(difference, BlockVector)
        np.testing.assert_allclose(difference.shared, 2 * np.asarray(flat.shared), rtol=1e-6)
    expected = np.square(flat.shared).sum(axis=1) + np.square(flat.private).sum(axis=1)
    np.testing.assert_allclose(blocks.dot(flat), expected, rtol=1e-5)
    maxima = blocks.map(lambda rows: rows.max(axis=1))
    np.testing.assert_array_equal(maxima.shared, np.max(flat.shared, axis=1))


def test_losses_do_not_copy_a_large_leaf():
    def compute_loss(x, y, row):
        return sum(jnp.sum((row * leaf) ** 2) for leaf in jax.tree.leaves((x, y)))

    problem = dsbo.Problem(compute_loss, compute_loss, LEAVES, LEAVES, SHARDS, SHARDS)
    stepper = dsbo.Stepper(problem, RING, dsbo.DSBO(0.1, 0.1), key=KEY)
    jaxpr = str(jax.make_jaxpr(stepper.step)(stepper.init()))
    assert f"[{AGENTS},{SIZES[2]}]" in jaxpr
    assert f"{sum(SIZES)}]" not in jaxpr


def compose(**parts):
    return dsbo.Composed(0.1, 0.1, **parts)


SOLVERS = {
    "DSBO": dsbo.DSBO(0.1, 0.1),
    "Federated": dsbo.Federated(dsbo.DSBO(0.1, 0.1)),
    "DBSA": dsbo.DBSA(0.1, 0.1),
    "DSGD": dsbo.DSGD(0.1),
    "MADSBO": dsbo.MADSBO(0.1, 0.1),
    "FedNest": dsbo.FedNest(0.1, 0.1, 1.2, 3, 2),
    "WithOptax": dsbo.WithOptax(optax.sgd(0.1), 0.1),
    "Sarah and Local": compose(estimator=estimators.Sarah(2), exchange=exchanges.Local(2)),
    "Penalty and ByLevel": compose(
        direction=directions.Penalty(2.0),
        estimator=estimators.Storm(),
        exchange=exchanges.ByLevel(exchanges.Tracking(), exchanges.On(RING, exchanges.PushPull())),
    ),
    "Saga": compose(estimator=estimators.Saga()),
    "Beer": compose(exchange=exchanges.Beer(compressors.RandomK(0.5))),
    "Server": compose(exchange=exchanges.Server()),
}
FLAT_SOLVERS = "Saga", "Beer", "Server"


@pytest.mark.parametrize("name", FLAT_SOLVERS)
def test_parts_that_need_whole_rows_receive_flat_vectors(name):
    assert not accepts_blocks(SOLVERS[name])


@pytest.mark.parametrize("name", [name for name in SOLVERS if name not in FLAT_SOLVERS])
def test_solver_step_traces_with_blocks(name):
    stepper = dsbo.Stepper(BLOCK_PROBLEM, RING, SOLVERS[name], key=KEY)
    state = jax.eval_shape(lambda: stepper.step(stepper.init()))
    assert (AGENTS, SIZES[2]) in [leaf.shape for leaf in jax.tree.leaves(state)]


@pytest.mark.parametrize("name", ["DSBO", "Penalty and ByLevel"])
def test_solver_gives_same_result_in_both_layouts(name):
    assert_close(run_solver(BLOCK_PROBLEM, SOLVERS[name]), run_solver(FLAT_PROBLEM, SOLVERS[name]))


def test_blocks_support_a_mesh_with_two_axes_and_checkpoints(tmp_path):
    solver, mesh = SOLVERS["DSBO"], dsbo.device_mesh(4, per_agent=2)
    run_solver(BLOCK_PROBLEM, solver, steps=1, checkpoint=tmp_path)
    resumed = run_solver(BLOCK_PROBLEM, solver, steps=2, checkpoint=tmp_path, mesh=mesh)
    continued = run_solver(BLOCK_PROBLEM, solver, steps=3, state=resumed.state, mesh=mesh)
    assert_close(continued, run_solver(FLAT_PROBLEM, solver))


class RowwiseSolver(dsbo.DSBO):
    """A user's subclass that is correct only for flat vectors."""

    def step(self, state, t, oracle, network):
        state = super().step(state, t, oracle, network)
        x = jax.tree.map(lambda rows: rows / jnp.abs(rows).max(axis=1, keepdims=True), state.x)
        y = lax.cond(t == 1, lambda y: dsbo.Vector(y.shared, y.private), lambda y: y / 2, state.y)
        return state._replace(x=x, y=y)


class BlockSolver(dsbo.Solver):
    """A user's solver that declares support for blocks, and mixes the two layouts."""

    supports_blocks = True

    def init(self, x, y):
        return Pair(x, y)

    def step(self, state, t, oracle, network):
        y = oracle.repeat(lambda i, y: dsbo.Vector(y.shared / 2, y.private), state.y, times=2)
        dx, dy, _ = oracle.directions(state.x, y, z=y.map(jnp.sin))
        return network.mix(Pair((state.x - 0.1 * dx).map(jnp.sin), y - 0.1 * dy))


class UserEstimator(estimators.Plain):
    pass


@pytest.mark.parametrize("solver", [RowwiseSolver(0.1, 0.1), BlockSolver()], ids=["flat", "blocks"])
def test_user_solver_gives_same_result_with_large_leaves(solver):
    assert_close(run_solver(BLOCK_PROBLEM, solver), run_solver(FLAT_PROBLEM, solver))


def test_user_code_receives_blocks_only_if_it_declares_support():
    assert accepts_blocks(BlockSolver())
    assert not accepts_blocks(RowwiseSolver(0.1, 0.1))
    assert not accepts_blocks(dsbo.Federated(RowwiseSolver(0.1, 0.1)))
    assert not accepts_blocks(compose(estimator=UserEstimator()))
