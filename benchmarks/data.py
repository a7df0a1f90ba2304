"""The cost of `solve` and `evaluate` on a ridge regression, for each kind of data source."""

import itertools
import resource
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import dsbo_jax as dsbo

from .timing import Rows, measure_seconds
from .workloads import draw_sparse_features

AGENT_COUNT, BATCH_SIZE, FEATURE_COUNT = 10, 32, 100
KINDS = "dense", "epochs", "uneven", "sparse", "memmap", "loaders", "batched", "episodic"


def _compute_upper_loss(x: Any, y: Any, row: Any) -> Any:
    return jnp.mean((row[0] @ y - row[1]) ** 2)


def _compute_lower_loss(x: Any, y: Any, row: Any) -> Any:
    return _compute_upper_loss(x, y, row) + jnp.exp(x) * y @ y


def _draw_features(kind: str, row_count: int, directory: str) -> Any:
    """Return a feature matrix of the given `kind`. The file of a memmap goes in `directory`."""
    rng = np.random.default_rng(0)
    if kind == "sparse":
        return draw_sparse_features(row_count)
    features = rng.standard_normal((row_count, FEATURE_COUNT), np.float32) / np.float32(10)
    if kind == "memmap":
        np.save(Path(directory, "rows.npy"), features)
        return np.load(Path(directory, "rows.npy"), "r")
    return features


def _build_problem(kind: str, features: Any) -> dsbo.Problem:
    row_count, feature_count = features.shape
    data = features, np.float32(features @ np.ones(feature_count, np.float32))
    arguments = _compute_upper_loss, _compute_lower_loss, -3.0, np.zeros(feature_count)
    if kind == "episodic":
        tasks = [array.reshape(-1, BATCH_SIZE, *array.shape[1:]) for array in data]
        return dsbo.Episodic(*arguments, dsbo.Shards.split(tasks, AGENT_COUNT))
    if kind == "loaders":
        items = [tuple(array[i : i + 256] for array in data) for i in range(0, row_count, 256)]
        source = dsbo.Loaders.split(itertools.cycle(items), AGENT_COUNT, BATCH_SIZE)
    elif kind == "uneven":
        # The last agent holds 90% of the rows.
        offsets = np.arange(1, AGENT_COUNT) * row_count // (10 * (AGENT_COUNT - 1))
        source = dsbo.Shards.dealt(data, np.split(np.arange(row_count), offsets), BATCH_SIZE)
    else:
        options = {"on_host": kind == "memmap", "replace": kind != "epochs"}
        source = dsbo.Shards.split(data, AGENT_COUNT, BATCH_SIZE, **options)
    return dsbo.Problem(*arguments, source, source, batched=kind == "batched")


def measure_source(kind: str, row_count: int) -> Rows:
    """Measure building the problem, a step of `DSBO`, `evaluate`, and the peak memory."""
    key, network = jax.random.key(0), dsbo.networks.ring(AGENT_COUNT)
    solver, steps = dsbo.DSBO(0.01, 0.1), 100 if kind == "episodic" else 1000
    with tempfile.TemporaryDirectory() as directory:
        features = _draw_features(kind, row_count, directory)
        start_time = time.perf_counter()
        problem = _build_problem(kind, features)
        build_seconds = time.perf_counter() - start_time
        sample_count = row_count // AGENT_COUNT
        calls = (
            partial(dsbo.solve, problem, network, solver, steps=steps, every=100, key=key),
            partial(dsbo.evaluate, problem, -3.0, tolerance=1e-2, samples=sample_count, key=key),
        )
        solve_seconds, evaluate_seconds = (
            min(measure_seconds(call) for _ in range(2)) for call in calls
        )
    return [
        {
            "data": kind,
            "rows": row_count,
            "build_s": build_seconds,
            "step_us": 1e6 * solve_seconds / steps,
            "evaluate_s": evaluate_seconds,
            "peak_MiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        }
    ]
