import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.sparse import BCOO, BCSR
from numpy.testing import assert_allclose, assert_array_equal

import dsbo_jax as dsbo
from dsbo_jax.bilevel.data.row_range import RowRange
from tests.reference import KEY

RNG = np.random.default_rng(0)
# The density decreases from a full first row to an empty last row.
DENSE = RNG.normal(size=(24, 40)) * (RNG.random((24, 40)) < np.linspace(1, 0, 24)[:, None] ** 3)
TARGETS = RNG.normal(size=(24, 2))
RING = dsbo.networks.ring(3)
UNEVEN = [slice(20), slice(20, 23), slice(23, 24)]


def compute_error(x, y, row):
    return jnp.sum((row[0] @ y - row[1]) ** 2)


def compute_penalized_error(x, y, row):
    return compute_error(x, y, row) + jnp.exp(x) * jnp.sum(y**2)


def build_ridge_problem(shards):
    return dsbo.Problem(
        compute_error, compute_penalized_error, -1.0, np.zeros((40, 2)), shards, shards
    )


def solve_closed_form(x):
    y = np.linalg.solve(DENSE.T @ DENSE / 24 + np.exp(x) * np.eye(40), DENSE.T @ TARGETS / 24)
    return np.sum((DENSE @ y - TARGETS) ** 2) / 24, y


@eqx.filter_jit
def read_all_rows(shards):
    """Return the rows of all agents as one decoded batch, and their weights."""
    batch = shards.read_rows(RowRange(KEY, 0, shards.length), shards.padded_agent_count)
    return shards.decode_sample(jax.tree.map(jnp.ravel, batch.samples)), jnp.ravel(batch.weights)


@eqx.filter_jit
def compute_gram_matrix(shards):
    rows, weights = read_all_rows(shards)
    dense = rows @ np.eye(40)
    return jnp.matmul(dense.T, weights[:, None] * dense, precision="highest") / shards.agents


def build_batch(dense):
    """Return the rows of `dense` as one `SparseRows` batch."""
    shards = dsbo.Shards([scipy.sparse.csr_array(dense)])
    return shards.decode_sample(jax.tree.map(lambda leaf: leaf[0], shards.rows))


def split_unevenly(matrix, convert):
    return [convert(matrix[part]) for part in UNEVEN]


def convert_to_bcoo(dense, padding=0):
    """Convert `dense` with `padding` unused entries. `BCOO.fromdense` compiles for each shape."""
    indices = np.concatenate([np.argwhere(dense), np.full((padding, 2), dense.shape)])
    return BCOO((np.pad(dense[dense != 0], (0, padding)), indices), shape=dense.shape)


BUILDERS = {
    "csr": lambda: dsbo.Shards.split(scipy.sparse.csr_array(DENSE), 3),
    "csc matrix": lambda: dsbo.Shards.by_label(scipy.sparse.csc_matrix(DENSE), DENSE[:, 0] > 0, 5),
    "lil": lambda: dsbo.Shards.dirichlet(scipy.sparse.lil_array(DENSE), DENSE[:, 0] > 0, 5),
    "padded BCOO": lambda: dsbo.Shards.split(convert_to_bcoo(DENSE, padding=600), 3),
    "BCSR": lambda: dsbo.Shards.split(BCSR.from_scipy_sparse(scipy.sparse.csr_array(DENSE)), 3),
    "list": lambda: dsbo.Shards(split_unevenly(DENSE, scipy.sparse.coo_array), weights="rows"),
    "list of BCOO": lambda: dsbo.Shards(split_unevenly(DENSE, convert_to_bcoo), weights="rows"),
    "stacked": lambda: dsbo.Shards.stacked(
        jax.jit(lambda v: BCOO.fromdense(v, nse=8 * 40, n_batch=1))(DENSE.reshape(3, 8, 40))
    ),
    "local": lambda: dsbo.Shards.local(
        split_unevenly(DENSE, scipy.sparse.csr_array).__getitem__,
        3,
        dsbo.device_mesh(min(3, jax.device_count())),
        weights="rows",
    ),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_every_constructor_preserves_all_entries(name):
    shards = BUILDERS[name]()
    assert_allclose(compute_gram_matrix(shards), DENSE.T @ DENSE / 24, atol=1e-5)
    assert shards.row.shape == (40,)


@jax.jit
def compute_derivatives(rows, ys):
    """Return the gradient of sum(sin(2 rows y)) and its derivative along y, for each y in `ys`."""
    gradient = jax.grad(lambda y: jnp.sum(jnp.sin(2 * rows @ y)))
    return jax.vmap(lambda y: jax.jvp(gradient, (y,), (y,)))(ys)


@settings(max_examples=6)
@given(st.integers(0, 999), st.sampled_from([0.0, 0.05, 0.9]))
def test_product_derivatives_match_the_dense_formulas(seed, density):
    rng = np.random.default_rng(seed)
    dense = rng.normal(size=(6, 30)) * (rng.random((6, 30)) < density)
    rows, ys = build_batch(dense), rng.normal(size=(2, 30, 3)).astype(np.float32)
    # Tables of one length share an executable.
    table = jax.tree.map(lambda v: np.pad(v, (0, dense.size + 1 - len(v))), rows.table)
    products = 2 * dense @ ys
    expected = 2 * dense.T @ np.cos(products), -2 * dense.T @ (np.sin(products) * products)
    assert_allclose(
        compute_derivatives(dsbo.SparseRows(rows.spans, table), ys), expected, atol=2e-3
    )


def test_sparse_row_supports_the_documented_operations():
    shards = dsbo.Shards([scipy.sparse.csr_array(DENSE > 0)])
    row, dense = shards.decode_sample(jax.tree.map(lambda v: v[0, 5], shards.rows)), DENSE[5] > 0
    assert_array_equal(row.todense(), dense)
    assert (row / 2).sum() == dense.sum() / 2
    assert_allclose(jnp.asarray(DENSE) @ row, DENSE @ dense, atol=1e-5)
    assert row @ np.where(dense, 1, np.nan) == dense.sum()
    with pytest.raises(ValueError, match=r"40 columns.*shape \(39,\)"):
        row @ np.ones(39)


def test_evaluate_and_entry_gradients_match_the_closed_form():
    parts = [(scipy.sparse.csr_array(DENSE[part]), TARGETS[part]) for part in UNEVEN]
    problem = build_ridge_problem(dsbo.Shards(parts, weights="rows"))
    exact, (value, y) = dsbo.evaluate(problem, -1.0), solve_closed_form(-1.0)
    assert_allclose(exact.value, value, rtol=1e-5)
    assert_allclose(exact.y, y, atol=1e-5)
    derivative = (solve_closed_form(-0.999)[0] - solve_closed_form(-1.001)[0]) / 0.002
    assert_allclose(exact.hypergradient, derivative, rtol=1e-3)

    rows = build_batch(DENSE)
    gradients = jax.grad(lambda rows: jnp.sum(rows @ y[:, 0]), allow_int=True)(rows)
    assert_allclose(gradients.table.values[:-1], y[np.nonzero(DENSE)[1], 0], atol=1e-6)


def run_solver(features, solver, steps=50, **options):
    problem = build_ridge_problem(dsbo.Shards.split((features, TARGETS), 3, 4))
    return dsbo.solve(problem, RING, solver, steps=steps, key=KEY, **options)


def test_sparse_run_on_a_mesh_matches_dense_run():
    solver = dsbo.DSBO(0.01, 0.01)
    actual = run_solver(scipy.sparse.csr_array(DENSE), solver, mesh=dsbo.device_mesh(2))
    assert_allclose(actual.y, run_solver(DENSE, solver).y, atol=1e-5)


def test_sparse_run_matches_dense_run_and_its_checkpoint_detects_changed_entries(tmp_path):
    solver = dsbo.DSGDAGT(0.01, 0.001)
    actual = run_solver(scipy.sparse.csr_array(DENSE), solver, checkpoint=tmp_path)
    assert_allclose(actual.y, run_solver(DENSE, solver).y, atol=1e-5)
    changed = scipy.sparse.csr_array(np.nextafter(DENSE, 2 * DENSE, dtype=np.float32))
    with pytest.raises(ValueError, match="differs in the upper data"):
        run_solver(changed, solver, steps=100, checkpoint=tmp_path)


def test_memory_scales_with_the_entry_count_and_not_the_maximum_row_length():
    lengths = np.append(np.ones(4999, int), 200_000)
    columns = np.concatenate([np.arange(length) for length in lengths])
    matrix = scipy.sparse.csr_array(
        (np.ones(len(columns)), columns, np.append(0, lengths.cumsum()))
    )
    shards = dsbo.Shards.split(matrix, 2, None)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(shards)) < 9 * matrix.nnz
    rows, _ = read_all_rows(shards)
    product = jax.jit(jax.grad(lambda y, rows: jnp.sum((rows @ y) ** 2) / 2))
    y = np.ones(200_000, np.float32)
    compiled = product.lower(y, rows).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**23
    assert_allclose(compiled(y, rows), matrix.T @ (matrix @ y))
