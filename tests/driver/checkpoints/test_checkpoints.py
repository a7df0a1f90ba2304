import contextlib
import dataclasses
import functools
import json
import resource
import shutil
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.tree_util import Partial, keystr

import dsbo_jax as dsbo
from tests.long_run import build_arguments, lower
from tests.reference import assert_identical

pytestmark = pytest.mark.optimized

PROBLEM = build_arguments()["problem"]
FORMAT_1 = Path(__file__).parents[2] / "checkpoints" / "format-1"


def run_solve(steps, directory=None, every=10, **changes):
    return dsbo.solve(**build_arguments(**changes), steps=steps, every=every, checkpoint=directory)


def get_results(solution):
    return solution.x, solution.state.variables, solution.history


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def find_newest_step(directory):
    return max(
        (int(p.name[5:]) for p in directory.glob("step_*") if p.name[5:].isdigit()), default=-1
    )


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved")
    run_solve(30, directory)
    return directory


@pytest.fixture
def directory(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


def test_same_call_resumes_and_more_steps_extend(directory):
    (directory / "2024").mkdir()
    assert_identical(get_results(run_solve(30, directory)), get_results(run_solve(30)))
    assert_identical(
        get_results(run_solve(70, directory, state=run_solve(50).state)), get_results(run_solve(70))
    )
    assert sorted(path.name for path in directory.iterdir()) == ["2024", "step_30", "step_70"]
    with pytest.raises(ValueError, match="less than the 70"):
        run_solve(50, directory)


def test_checkpoint_resumes_on_other_devices(directory):
    run_solve(60, directory, mesh=dsbo.device_mesh(4))
    moved = run_solve(90, directory)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-6),
        *map(get_results, (moved, run_solve(90))),
    )


def compute_scaled_lower(x, y, row):
    return 1.001 * lower(x, y, row)


def replace_problem(**parts):
    return {"problem": dataclasses.replace(PROBLEM, **parts)}


OTHER_ROWS = PROBLEM.upper_data.rows.copy()
OTHER_ROWS[4, 2, 1] += 1e-6


@pytest.mark.parametrize(
    ("changes", "difference"),
    [
        ({"key": jax.random.key(4)}, "the key"),
        ({"network": dsbo.Network((dsbo.networks.ring(5).W + np.eye(5)) / 2)}, "the network"),
        (
            {"solver": dsbo.DSBO(dsbo.schedules.PolynomialDecay(0.05, 999), 0.25)},
            "the solver's upper_step",
        ),
        ({"solver": dsbo.DSOBA(dsbo.schedules.PolynomialDecay(0.05), 0.25)}, "the solver"),
        (replace_problem(upper_data=dsbo.Shards.stacked(OTHER_ROWS)), "the upper data"),
        (replace_problem(lower=compute_scaled_lower), "the lower loss"),
        ({"metrics": None}, "the metrics"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_checkpoint_of_another_run_is_rejected_and_unchanged(saved, changes, difference):
    before = read_files(saved)
    with pytest.raises(ValueError, match=f"differs in {difference}\\. "):
        run_solve(40, saved, **changes)
    assert read_files(saved) == before


def test_optimizer_is_saved_and_compared(tmp_path):
    def build_solver(decay_steps):
        schedule = optax.piecewise_constant_schedule(0.01, {decay_steps: 0.5})
        return dsbo.WithOptax(optax.chain(optax.add_noise(0.1, 0.5, 0), optax.adam(schedule)), 0.25)

    same = build_solver(5000)
    run_solve(20, tmp_path, solver=same)
    assert_identical(
        run_solve(40, tmp_path, solver=same).history, run_solve(40, solver=same).history
    )
    with pytest.raises(ValueError, match="differs in the solver's optimizer"):
        run_solve(50, tmp_path, solver=build_solver(50_000))


def test_later_format_and_corrupt_file_raise_with_cause(directory):
    path = directory / "step_30" / "record" / "metadata"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 4}))
    with pytest.raises(ValueError, match="has format 4"):
        run_solve(40, directory)
    path.write_text("")
    with pytest.raises(ValueError, match=r"Cannot read .*step_30"):
        run_solve(40, directory)


def test_last_checkpoint_opens_after_failed_write(directory):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="Cannot write a checkpoint"):
            run_solve(50, directory)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert find_newest_step(directory) == 30
    assert_identical(get_results(run_solve(50, directory)), get_results(run_solve(50)))


def test_partial_checkpoint_is_deleted_once_on_slow_disk(directory, monkeypatch):
    leftover = shutil.copytree(directory / "step_30", directory / "step_50.orbax-checkpoint-tmp")
    remove, removed = shutil.rmtree, []

    def remove_slowly(path, **options):
        removed.append(Path(path))
        time.sleep(1)
        remove(path)

    monkeypatch.setattr(shutil, "rmtree", remove_slowly)
    run_solve(30, directory)
    run_solve(50, directory)
    assert removed.count(leftover) == 1
    assert sorted(path.name for path in directory.iterdir()) == ["step_30", "step_50"]


def read_item(directory, item):
    with ocp.PyTreeCheckpointer() as reader, warnings.catch_warnings(action="ignore"):
        return reader.restore(directory / "step_30" / item)


def test_format_1_still_opens_whole(tmp_path):
    directory = shutil.copytree(FORMAT_1 / "dsbo", tmp_path / "copy")
    leaves = jax.tree.leaves_with_path(run_solve(30, directory).state.variables)
    opened = {keystr(path, simple=True, separator="-"): v for path, v in leaves}
    assert_identical(opened, read_item(directory, "variables"))

    resumed, uninterrupted = run_solve(40, directory, every=7), run_solve(40)
    assert resumed.history["step"].tolist() == [0, 10, 20, 30, 35, 40]
    np.testing.assert_allclose(resumed.x, uninterrupted.x, rtol=1e-4)
    for name, column in uninterrupted.history.items():
        np.testing.assert_allclose(np.delete(resumed.history[name], 4), column, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "solver"),
    [("dsoba", dsbo.DSOBA(0.05, 0.1)), ("dsgda-gt", dsbo.DSGDAGT(0.05, 0.1, 10))],
)
def test_format_1_resumes_composed_solver(tmp_path, name, solver):
    directory = shutil.copytree(FORMAT_1 / name, tmp_path / "copy")
    resumed, uninterrupted = run_solve(40, directory, solver=solver), run_solve(40, solver=solver)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-5),
        *map(get_results, (resumed, uninterrupted)),
    )


def test_format_1_default_solver_restarts_from_answer_and_history(tmp_path):
    directory = shutil.copytree(FORMAT_1 / "default", tmp_path / "copy")
    history, loaded = read_item(directory, "history"), dsbo.load_checkpoint(directory)
    assert loaded.x[0] == pytest.approx(history["x%2ffirst"][-1], rel=1e-5)
    with pytest.warns(dsbo.ConvergenceWarning):
        opened = run_solve(30, directory, solver=None)
    np.testing.assert_allclose([opened.x, opened.y], [loaded.x, loaded.y])

    resumed = run_solve(None, directory, solver=None)
    for name in ("step", "samples", "upper_step"):
        np.testing.assert_array_equal(resumed.history[name][:4], history[name])
    assert resumed.converged
    np.testing.assert_allclose(resumed.x, 1, rtol=1e-2)
    assert_identical(get_results(run_solve(None, directory, solver=None)), get_results(resumed))
    assert dsbo.load_checkpoint(directory).converged


def test_format_1_rejects_changed_metric(tmp_path):
    directory = shutil.copytree(FORMAT_1 / "dsbo", tmp_path / "copy")
    with pytest.raises(ValueError, match="differs in the metric 'x/first'"):
        run_solve(40, directory, metrics={"x/first": lambda x, y: 2 * x[0]})


def test_format_2_still_opens_whole(tmp_path):
    directory = shutil.copytree(FORMAT_1.with_name("format-2") / "dsbo", tmp_path / "copy")
    resumed, uninterrupted = run_solve(40, directory), run_solve(40)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3),
        *map(get_results, (resumed, uninterrupted)),
    )


def compute_capped_lower(limit, x, y, row):
    """No probe is far enough from the start to see the limit."""
    return lower(x, y, row) + jax.nn.relu(y[0] - limit) ** 3


class Tuned(dsbo.DSBO):
    options: tuple

    def __init__(self, *options):
        super().__init__(0.1, 0.1)
        self.options = options


@pytest.mark.parametrize(
    ("make", "difference"),
    [
        (
            lambda n: replace_problem(lower=functools.partial(compute_capped_lower, 50.0 + n)),
            "the lower loss",
        ),
        (
            lambda n: replace_problem(lower=Partial(compute_capped_lower, np.full((), 50.0 + n))),
            "the lower loss",
        ),
        (lambda n: replace_problem(projection=lambda x: x.clip(max=50 + n)), "the projection"),
        (lambda n: {"metrics": {"m": lambda x, y: x.clip(max=50 + n)}}, "the metric 'm'"),
        (lambda n: {"solver": Tuned("a", {"b": n})}, "the values in the solver's options"),
        (lambda n: {"solver": dsbo.DSBO(lambda t: 0.1 * (t != 77 + n), 0.1)}, "the solver's step"),
    ],
)
def test_change_that_no_probe_detects_is_rejected(tmp_path, make, difference):
    run_solve(0, tmp_path, **make(0))
    with pytest.raises(ValueError, match=f"differs in {difference}\\. "):
        run_solve(1, tmp_path, **make(1))


def test_only_this_runs_checkpoints_are_deleted(directory):
    shutil.copytree(FORMAT_1 / "default" / "step_30", directory / "step_7")
    user_files = [
        directory / name
        for name in ("step_3/a", "step_0/b", "step_007/c", "x.orbax-checkpoint-tmp/d")
    ]
    for path in user_files:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    others = read_files(directory / "step_7")
    run_solve(40, directory)
    assert all(path.exists() for path in user_files)
    assert read_files(directory / "step_7") == others
    assert sorted(path.name for path in directory.glob("step_?0")) == ["step_30", "step_40"]

    (directory / "step_50").mkdir()
    with pytest.raises(ValueError, match="step_50 is no checkpoint"):
        run_solve(60, directory)


@pytest.mark.parametrize("url", ["nosuch://bucket/run", Path("nosuch://bucket/run")])
def test_url_is_rejected(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="is a URL"):
        run_solve(1, url)
    assert not list(tmp_path.iterdir())


def test_solution_loads_without_problem(tmp_path):
    x0 = {
        "net": eqx.nn.Linear(2, 1, key=jax.random.key(0)),
        "own": dsbo.Private(0.0),
        "n": dsbo.Frozen(2),
    }
    problem = dsbo.Problem(
        lambda x, y, _: x["net"](y[0])[0] + x["own"],
        lambda x, y, _: jnp.sum((y[0] - 1) ** 2),
        x0,
        [np.zeros(2)],
    )
    sol = run_solve(
        20, tmp_path, problem=problem, metrics={"both": lambda x, y: {"a": y[0], "b": 1}}
    )
    before, plain = read_files(tmp_path), dsbo.load_checkpoint(tmp_path)
    assert (plain.step, plain.converged) == (20, None)
    assert_identical(plain.history, sol.history)
    assert_identical((plain.x["net"]["weight"], plain.y), (sol.x["net"].weight, tuple(sol.y)))
    assert_identical(dsbo.load_checkpoint(tmp_path, like=(x0, problem.y0))[:2], (sol.x, sol.y))
    assert read_files(tmp_path) == before
    with pytest.raises(ValueError, match="like has"):
        dsbo.load_checkpoint(tmp_path, like=(0.0, 0.0))
    with pytest.raises(ValueError, match="holds no checkpoint"):
        dsbo.load_checkpoint(tmp_path / "step_20")


def test_saving_under_jit_is_rejected(tmp_path):
    with pytest.raises(ValueError, match=r"checkpoint=.* is not supported under jax.jit"):
        jax.jit(lambda: run_solve(1, tmp_path))()


@contextlib.contextmanager
def start_process(directory, seconds):
    """Start a run in another process, and yield it once it has saved a new step."""
    command = [sys.executable, "-m", "tests.long_run", directory, str(seconds), str(10**8)]
    before, process = (
        find_newest_step(directory),
        subprocess.Popen(command, stderr=subprocess.DEVNULL),
    )
    try:
        wait_until(lambda: find_newest_step(directory) > before, process)
        yield process
    finally:
        process.kill()
        process.wait()


def wait_until(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.001)


def assert_matches_uninterrupted_run(directory):
    steps = find_newest_step(directory) + 2500
    assert_identical(
        get_results(run_solve(steps, directory, every=997)),
        get_results(run_solve(steps, every=997)),
    )


def test_killed_run_resumes_bitwise(tmp_path):
    for delay in np.random.default_rng(0).uniform(0, 1, size=1):
        with start_process(tmp_path, seconds=0):
            time.sleep(delay)
    with start_process(tmp_path, seconds=0) as process:
        wait_until(lambda: any(tmp_path.glob("*tmp*/variables*")), process)
    assert_matches_uninterrupted_run(tmp_path)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_locked_directory_is_rejected_and_signal_saves_first(tmp_path, number):
    with start_process(tmp_path, seconds=1e6) as process:
        with pytest.raises(ValueError, match="in use by another run"):
            run_solve(10, tmp_path)
        time.sleep(0.5)
        process.send_signal(number)
        assert process.wait(timeout=100) == -number
    assert find_newest_step(tmp_path) > 0
    assert_matches_uninterrupted_run(tmp_path)
