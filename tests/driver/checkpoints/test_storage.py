"""A checkpoint loses no work and no metadata, and stores constants once."""

import contextlib
import dataclasses
import resource
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import dsbo_jax as dsbo
from tests.long_run import build_arguments, lower, upper
from tests.reference import assert_identical

ARGUMENTS = build_arguments()
BACKBONE = np.random.default_rng(0).standard_normal(200_000, np.float32)
Y0 = {
    "weights": np.zeros(2),
    "backbone": dsbo.Frozen(BACKBONE),
    "empty": np.zeros((3, 0), np.float32),
    "key": jax.random.key(1, impl="rbg"),
    "layers": {3: jnp.ones(2, jnp.bfloat16), 7: np.zeros((0, 2), np.int32)},
}
PROBLEM = dataclasses.replace(
    ARGUMENTS["problem"],
    upper=lambda x, y, row: upper(x, y["weights"], row),
    lower=lambda x, y, row: lower(x, y["weights"], row),
    y0=Y0,
)


@contextlib.contextmanager
def limit_file_size(byte_count):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def list_temporary_paths(directory):
    return [path for path in directory.rglob("*") if "tmp" in path.name]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved")
    arguments = ARGUMENTS | {"problem": PROBLEM, "metrics": {"empty": lambda x, y: y["empty"]}}
    callbacks = [dsbo.callbacks.EarlyStopping("consensus_error")]
    for steps in (5, 10):
        options = {"checkpoint": directory, "every": 5, "callbacks": callbacks}
        solution = dsbo.solve(**arguments, steps=steps, **options)
    return directory, dsbo.solve(**arguments, steps=10, every=5), solution


def test_frozen_array_is_stored_once(saved):
    directory, *_ = saved
    byte_count = sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
    assert byte_count < 1.2 * BACKBONE.nbytes
    np.testing.assert_array_equal(dsbo.load_checkpoint(directory).y["backbone"], BACKBONE)


def test_missing_constants_are_named(saved, tmp_path):
    shutil.copytree(saved[0] / "step_10", tmp_path / "step_10")
    with pytest.raises(ValueError, match=r"constants_\w+ is missing"):
        dsbo.load_checkpoint(tmp_path)


def test_load_preserves_shapes_dtypes_and_dictionary_keys(saved):
    directory, expected, _ = saved
    loaded = dsbo.load_checkpoint(directory)
    assert_identical(loaded.history, expected.history)
    expected_y = expected.y | {"key": jax.random.key_data(expected.y["key"])}
    jax.tree.map(
        lambda a, b: np.testing.assert_array_equal(a, b, strict=True), loaded.y, expected_y
    )


def test_load_with_template_preserves_key_implementation(saved):
    assert dsbo.load_checkpoint(saved[0], like=(np.zeros(2), Y0)).y["key"] == Y0["key"]


def test_resumed_best_point_keeps_constants(saved):
    best = saved[2]
    assert (best.x == 0).all()
    assert best.y["key"] == Y0["key"]
    np.testing.assert_array_equal(best.y["backbone"], BACKBONE)


def test_failed_write_holds_solution(tmp_path):
    dsbo.solve(**ARGUMENTS, steps=10, every=10, checkpoint=tmp_path)
    with limit_file_size(1000), pytest.raises(OSError, match="Cannot write") as raised:
        dsbo.solve(**ARGUMENTS, steps=50, every=10, checkpoint=tmp_path)
    actual, expected = raised.value.solution, dsbo.solve(**ARGUMENTS, steps=50, every=10)
    assert_identical((actual.x, actual.history), (expected.x, expected.history))
    dsbo.solve(**ARGUMENTS, steps=50, every=10, checkpoint=tmp_path)
    assert not list_temporary_paths(tmp_path)


def test_failed_sweep_write_holds_table_and_resumes_in_other_chunks(tmp_path, monkeypatch):
    def run_sweep(core_count, **options):
        monkeypatch.setattr("os.cpu_count", lambda: core_count)
        arguments = ARGUMENTS["problem"], ARGUMENTS["network"], dsbo.DSBO
        grid = {"upper_step": [0.02, 0.05], "lower_step": [0.25]}
        return dsbo.sweep(*arguments, grid, key=ARGUMENTS["key"], steps=20, every=5, **options)

    expected = run_sweep(1)
    with limit_file_size(1000), pytest.raises(OSError, match="Cannot write") as raised:
        run_sweep(1, checkpoint=tmp_path)
    pd.testing.assert_frame_equal(raised.value.table, expected)
    run_sweep(1, checkpoint=tmp_path)
    assert not list_temporary_paths(tmp_path)
    paths = set(tmp_path.rglob("*"))
    pd.testing.assert_frame_equal(run_sweep(2, checkpoint=tmp_path), expected)
    assert set(tmp_path.rglob("*")) == paths
