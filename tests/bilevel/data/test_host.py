import gc
import itertools
import threading
import tracemalloc
import weakref

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import dsbo_jax as dsbo
from tests.reference import KEY

RING = dsbo.networks.ring(3)
ROWS = np.random.default_rng(0).normal(size=(600, 4)) + np.arange(4)


def compute_lower_loss(x, y, row):
    return jnp.sum((y - x - row) ** 2) / 2


def compute_upper_loss(x, y, _):
    return 1 + jnp.sum(y**2) / 2


def build_centering_problem(data):
    """Return a problem whose x* is minus the mean row of `data`."""
    return dsbo.Problem(
        compute_upper_loss, compute_lower_loss, np.zeros(4), np.zeros(4), None, data
    )


def run_solver(data, steps, solver=None, **options):
    solver = solver or dsbo.DSBO(0.05, 0.2)
    return dsbo.solve(build_centering_problem(data), RING, solver, steps=steps, key=KEY, **options)


class RecordingArray:
    """An array that requires increasing indices, as HDF5 does, and records the reading threads."""

    def __init__(self, array):
        self.array, self.shape, self.threads = array, array.shape, []

    def __getitem__(self, rows):
        if not isinstance(rows, slice):
            assert (np.diff(rows) > 0).all()
            self.threads.append(threading.current_thread().name)
        return self.array[rows]


def test_host_run_matches_device_run_and_prefetches(tmp_path):
    recording, options = RecordingArray(ROWS), {"batch_size": 5, "replace": False}
    on_host = dsbo.Shards.split(recording, 3, on_host=True, **options)
    expected = run_solver(dsbo.Shards.split(ROWS, 3, **options), 900, every=100)
    assert_allclose(run_solver(on_host, 900, every=100).x, expected.x, atol=1e-6)
    assert [name.startswith("ThreadPool") for name in recording.threads].count(False) == 1

    run_solver(on_host, 450, every=100, checkpoint=tmp_path)
    assert_allclose(
        run_solver(on_host, 900, every=100, checkpoint=tmp_path).x, expected.x, atol=1e-6
    )
    other = dsbo.Shards.split(np.where(ROWS.max() == ROWS, 0, ROWS), 3, on_host=True, **options)
    with pytest.raises(ValueError, match="differs in the lower data"):
        run_solver(other, 1000, checkpoint=tmp_path)


def test_memmap_is_read_in_blocks_and_every_row_is_used(tmp_path):
    rows = np.lib.format.open_memmap(tmp_path / "rows.npy", "w+", np.float64, (40_000, 200))
    rows[:] = np.arange(len(rows))[:, None] / len(rows)
    tracemalloc.start()
    shards = dsbo.Shards(
        [rows[:30_000], rows[30_000:39_000], rows[39_000:]], on_host=True, weights="rows"
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.nbytes / 3
    problem = dsbo.Problem(compute_upper_loss, compute_lower_loss, 0.0, 0.0, None, shards)
    assert dsbo.evaluate(problem, 0.0).y == pytest.approx(0.5, abs=1e-4)


def test_sweep_on_a_mesh_reads_from_the_host():
    stacked = ROWS.reshape(3, -1, 4)
    on_host, on_device = (dsbo.Shards.stacked(stacked, 2, on_host=flag) for flag in (True, False))
    options = {"steps": 30, "key": KEY, "metrics": {"x": lambda x, y: x[3]}, "seeds": 4}
    tables = [
        dsbo.sweep(
            build_centering_problem(data),
            RING,
            lambda: dsbo.MADSBO(0.1, 0.1),
            {},
            mesh=mesh,
            **options,
        )
        for data, mesh in ((on_host, dsbo.device_mesh(2)), (on_device, None))
    ]
    assert_allclose(tables[0]["x"], tables[1]["x"], atol=1e-5)


def build_sum_problem(data):
    """Return a problem in which DSBO(0, batch size) makes y the sum of each agent's rows."""
    return dsbo.Problem(
        compute_upper_loss, lambda x, y, row: -row[0] * y, 0.0, dsbo.Private(0.0), None, data
    )


def generate_ragged_items(values, lengths=(3, 1, 7)):
    """Yield lists of `values` with varying `lengths` from a reused buffer, as PyTorch may."""
    ends, buffer = itertools.accumulate(itertools.cycle(lengths), initial=0), np.zeros(7)
    for start, stop in itertools.pairwise(ends):
        if not len(part := values[start:stop]):
            return
        buffer[: len(part)] = part
        yield [buffer[: len(part)], part, part]


def test_loaders_yield_each_row_once_and_restart():
    values = np.arange(1000.0)
    loaders = dsbo.Loaders(
        [
            generate_ragged_items(values),
            generate_ragged_items(-values),
            list(generate_ragged_items(np.ones(2))),
        ],
        4,
    )
    sol = dsbo.solve(build_sum_problem(loaders), RING, dsbo.DSBO(0, 4), steps=25, key=KEY)
    assert_array_equal(sol.y, [4950, -4950, 100])
    assert sol.history["samples"][-1] == 300


def test_exhausted_loader_raises_with_the_last_valid_solution():
    loaders = dsbo.Loaders.split(generate_ragged_items(np.ones(3 * 4 * 25)), 3, 4)
    with pytest.raises(ValueError, match="No more rows come from the loader") as caught:
        dsbo.solve(build_sum_problem(loaders), RING, dsbo.DSBO(0, 4), steps=50, every=10, key=KEY)
    assert_array_equal(caught.value.solution.y, [80] * 3)


def test_evaluate_raises_the_error_of_an_exhausted_loader():
    problem = build_centering_problem(dsbo.Loaders.split(iter([ROWS]), 3, 4))
    with pytest.raises(ValueError, match="No more rows come from the loader"):
        dsbo.evaluate(problem, ROWS[0], samples=len(ROWS), key=KEY)


def generate_noisy_items(rng):
    while True:
        yield rng.normal(size=(500, 4)) + np.arange(4)


def test_default_solver_and_evaluate_use_and_release_loaders():
    loader = generate_noisy_items(np.random.default_rng(0))
    problem, reference = (
        build_centering_problem(dsbo.Loaders.split(loader, 3, 256)),
        weakref.ref(loader),
    )
    sol = dsbo.solve(problem, RING, key=KEY, tolerance=0.01)
    assert sol.converged
    assert_allclose(sol.x, -np.arange(4), atol=0.15)
    assert_allclose(dsbo.evaluate(problem, sol.x, samples=3000, key=KEY).y, 0, atol=0.2)
    del loader, problem, sol
    gc.collect()
    assert reference() is None


def build_loaders(*items, **options):
    return dsbo.Loaders([items] * 3, 2, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: run_solver(build_loaders(ROWS), 5, checkpoint="unused"),
            "iterator cannot be restored",
        ),
        (
            lambda: run_solver(build_loaders(ROWS[:8], ROWS * np.nan), 9),
            "agent 0's loader holds NaN",
        ),
        (
            lambda: build_loaders(ROWS[:1], ROWS[:, :2]),
            r"were float32\[4\], but are now float32\[2\]",
        ),
        (lambda: dsbo.Loaders([[ROWS], [ROWS[:, :2]]], 2), "same structure and shapes"),
        (lambda: dsbo.Loaders([ROWS], 2), "For arrays, use Shards"),
        (lambda: dsbo.Loaders(iter([ROWS]), 2), "Loaders.split"),
        (lambda: dsbo.evaluate(build_centering_problem(build_loaders(ROWS)), ROWS[0]), "samples="),
        (
            lambda: dsbo.evaluate(
                build_centering_problem(build_loaders(ROWS, memory=999)),
                ROWS[0],
                samples=99,
                key=KEY,
            ),
            "raise their memory=",
        ),
        (lambda: dsbo.Shards([ROWS], None, on_host=True), "Give a batch_size"),
        (lambda: dsbo.Shards([(ROWS, ROWS[1:])], on_host=True), r"rows: \[600, 599\]"),
        (lambda: dsbo.Shards([ROWS, ROWS[:, 1:]], on_host=True), "same structure"),
        (lambda: dsbo.Shards([np.append(np.ones(2**21), np.nan)], on_host=True), "row 2097152"),
        (lambda: dsbo.Shards([scipy.sparse.csr_array(ROWS)], on_host=True), "sparse"),
    ],
)
def test_invalid_input_is_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()
