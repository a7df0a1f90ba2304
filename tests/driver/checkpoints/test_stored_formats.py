"""What a release stored opens whole. `stored_runs.py` defines the fixtures' runs."""

import dataclasses
import json
import shutil
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pandas as pd
import pytest

import dsbo_jax as dsbo
from dsbo_jax.driver import chunks
from dsbo_jax.driver.checkpoints import sweeps
from tests.long_run import lower
from tests.reference import assert_identical
from tests.stored_runs import PRESET_NAMES, STORED_STEP, build_solve_arguments, run_sweep

FIXTURES = Path(__file__).parents[2] / "checkpoints"
COSTS = ["samples", "hvps", "rounds", "floats_sent", "bits_sent", "busiest_link_bits"]

pytestmark = pytest.mark.filterwarnings("ignore::dsbo_jax.ConvergenceWarning")


def copy_fixture(name, tmp_path):
    return shutil.copytree(FIXTURES / name, tmp_path / "copy")


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def assert_history_extends(history, stored_history):
    row_count = len(stored_history["step"])
    assert_identical({name: v[:row_count] for name, v in history.items()}, stored_history)
    for name in COSTS:
        assert (np.diff(history[name]) >= 0).all()


def assert_table_matches_csv(table, name):
    assert table.to_csv(index=False) == (FIXTURES / "sweeps" / f"{name}.csv").read_text()


def increment_state_version():
    return mock.patch.object(dsbo.SelfTuning, "state_version", dsbo.SelfTuning.state_version + 1)


@pytest.mark.parametrize(
    ("name", "device_count"), [("default", 0), ("default-stream", 0), ("default-private", 4)]
)
def test_default_solver_restarts_from_stored_answer(tmp_path, name, device_count):
    directory = copy_fixture(f"format-2/{name}", tmp_path)
    stored = dsbo.load_checkpoint(directory)
    record = json.loads((directory / f"step_{STORED_STEP}/record/metadata").read_text())
    assert (stored.step, stored.converged) == (STORED_STEP, record["converged"])
    assert {name: stored.history[name][-1] for name in COSTS} == record["spent"]

    mesh = dsbo.device_mesh(device_count) if device_count else None
    arguments = build_solve_arguments(name) | {"checkpoint": directory, "mesh": mesh}
    restarted = dsbo.solve(**arguments, steps=STORED_STEP)
    assert_identical((restarted.x, restarted.y), (stored.x, stored.y))
    assert_identical(restarted.history, stored.history)

    dsbo.solve(**arguments, steps=STORED_STEP + 20)
    resumed = dsbo.solve(**arguments, steps=STORED_STEP + 40)
    assert_history_extends(resumed.history, stored.history)
    assert resumed.history["samples"][-1] > record["spent"]["samples"]
    assert sorted(path.name for path in directory.iterdir()) == ["step_100", "step_80"]


def test_stored_convergence_status_is_tested_again(tmp_path):
    directory = copy_fixture("format-2/default", tmp_path)
    path = directory / f"step_{STORED_STEP}/record/metadata"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"converged": True}))
    assert dsbo.load_checkpoint(directory).converged
    resumed = dsbo.solve(**build_solve_arguments("default"), checkpoint=directory)
    assert resumed.converged
    assert resumed.state.step > STORED_STEP
    np.testing.assert_allclose(resumed.x, 1, rtol=1e-2)


def test_checkpoint_of_another_run_is_rejected(tmp_path):
    directory = copy_fixture("format-2/default", tmp_path)
    arguments = build_solve_arguments("default") | {"checkpoint": directory}
    problem = dataclasses.replace(arguments["problem"], lower=lambda *args: 2 * lower(*args))
    path = directory / f"step_{STORED_STEP}/record/metadata"
    files = read_files(directory)
    for change, difference in [
        ({"key": jax.random.key(4)}, "the key"),
        ({"problem": problem}, "the lower loss"),
    ]:
        with pytest.raises(ValueError, match=rf"differs in {difference}\. "):
            dsbo.solve(**arguments | change)
    assert read_files(directory) == files

    record = json.loads(path.read_text())
    variables = record["identity"]["the variables"]
    record["identity"]["the variables"] = variables.replace("float32", "float64")
    path.write_text(json.dumps(record))
    with pytest.raises(ValueError, match=r"differs in the variables\. "):
        dsbo.solve(**arguments)


def test_only_another_state_layout_causes_a_restart(tmp_path):
    def compute_lower_loss(x, y, rows):
        weights, step_count = y
        return lower(x, weights, rows.mean(0)), step_count + 1

    arguments = build_solve_arguments("default") | {"checkpoint": tmp_path}
    arguments["problem"] = dsbo.Problem(
        lambda x, y, _: ((y[0] - 1) ** 2).sum(),
        compute_lower_loss,
        np.zeros(2),
        (np.zeros(2), dsbo.ModelState(np.int32(0))),
        lower_data=arguments["problem"].lower_data,
        projection=lambda x: x.clip(max=0.5),
        batched=True,
    )
    stored = dsbo.solve(**arguments)
    assert stored.y[1] > 0
    assert dsbo.solve(**arguments, steps=stored.state.step).converged
    with increment_state_version():
        restarted = dsbo.solve(**arguments, steps=stored.state.step)
    assert not restarted.converged
    assert_identical((restarted.x, restarted.y), (stored.x, stored.y))
    assert_identical(restarted.history, stored.history)


@pytest.mark.parametrize("name", PRESET_NAMES)
def test_stored_preset_continues_to_solution(tmp_path, name):
    directory = copy_fixture(f"format-2/{name}", tmp_path)
    stored = dsbo.load_checkpoint(directory)
    resumed = dsbo.solve(**build_solve_arguments(name), steps=1000, checkpoint=directory)
    assert_history_extends(resumed.history, stored.history)
    assert np.abs(stored.x - 1).max() > 1e-3
    np.testing.assert_allclose(resumed.x, 1, atol=1e-4)


def test_composed_solver_on_failing_network_matches_unbroken_run(tmp_path):
    directory = copy_fixture("format-2/composed-failing", tmp_path)
    arguments = build_solve_arguments("composed-failing") | {"steps": STORED_STEP + 40}
    stored = dsbo.load_checkpoint(directory)
    resumed, uninterrupted = dsbo.solve(**arguments, checkpoint=directory), dsbo.solve(**arguments)
    assert_history_extends(resumed.history, stored.history)
    # The fixture's machine code may round differently from this process's.
    jax.tree.map(
        lambda actual, expected: np.testing.assert_allclose(actual, expected, 1e-4, 1e-6),
        *((solution.state.variables, solution.history) for solution in (resumed, uninterrupted)),
    )
    for name in COSTS:
        np.testing.assert_array_equal(resumed.history[name], uninterrupted.history[name])


@pytest.mark.parametrize("name", ["dsbo", "default"])
def test_finished_sweep_returns_stored_table(tmp_path, name):
    directory = copy_fixture(f"sweeps/{name}", tmp_path)
    files = read_files(directory)
    assert_table_matches_csv(run_sweep(name, directory), name)
    assert read_files(directory) == files


def test_stored_chunk_is_split_for_a_smaller_chunk_size(tmp_path):
    directory, select = (
        copy_fixture("sweeps/default", tmp_path),
        sweeps.SweepSaver.select_chunk_size,
    )
    with mock.patch.object(
        sweeps.SweepSaver, "select_chunk_size", lambda self, count, _: select(self, count, 3)
    ):
        assert_table_matches_csv(run_sweep("default", directory), "default")


def test_interrupted_sweep_restarts_from_stored_answers(tmp_path):
    directory = copy_fixture("sweeps/default-interrupted", tmp_path)
    files = read_files(directory)
    with mock.patch.object(chunks, "_init_carries", wraps=chunks._init_carries) as restart:
        table = run_sweep("default-interrupted", directory)
    expected = pd.read_csv(FIXTURES / "sweeps/default.csv").astype(table.dtypes)
    is_stored = expected["step"] <= STORED_STEP
    pd.testing.assert_frame_equal(table[is_stored], expected[is_stored], check_exact=True)
    x, _ = restart.call_args.args[1]
    np.testing.assert_array_equal(x.shared[:, 0], table.query("step == @STORED_STEP")["x/first"])
    assert (table.groupby(["tolerance", "seed"])[COSTS].diff().dropna() >= 0).all(axis=None)
    assert table["converged"].all()
    np.testing.assert_allclose(table.query("step == 600")["x/first"], 1, rtol=0.1)
    assert read_files(directory).items() > files.items()

    pd.testing.assert_frame_equal(run_sweep("default-interrupted", directory), table)
    with increment_state_version():
        pd.testing.assert_frame_equal(run_sweep("default-interrupted", directory), table)


def test_unreadable_archive_is_skipped_with_a_warning(tmp_path):
    directory = copy_fixture("sweeps/default", tmp_path)
    (directory / "sweep-0.npz").touch()
    with pytest.warns(UserWarning, match=r"unreadable archive .*sweep-0\.npz"):
        assert_table_matches_csv(run_sweep("default", directory), "default")
