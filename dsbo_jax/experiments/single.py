"""The implementation of `dsbo run`: one solver on one task, and optionally a baseline."""

import dataclasses
import functools
import sys
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import jax
import pandas as pd
from jax.sharding import Mesh
from jaxtyping import PyTree

from ..bilevel.variables import build_optimized_mask
from ..common.errors import ConvergenceWarning
from ..driver.solution import Solution
from ..driver.solve import solve
from ..networks import Network
from ..plotting import plot
from ..solvers import Solver
from .choices import build_network, build_solver, compute_default_steps
from .figures import create_figure, save_figure
from .tasks.task import MetricsFunction, Task

# The steps between two records, if the run ends at a tolerance instead of a step count.
_DEFAULT_RECORD_INTERVAL = 5


@dataclasses.dataclass(frozen=True)
class RunOptions:
    """The options of `dsbo run` that apply to every task."""

    network: str
    solver: str | None
    baseline_solver: str | None
    steps: int | None
    seed: int
    mesh: Mesh | None
    checkpoint: Path | None
    output_directory: Path | None


class _TimedRun(NamedTuple):
    initial: Solution
    final: Solution
    timings: dict[str, float]


def run_task(task: Task, options: RunOptions) -> dict[str, Any]:
    """Solve `task`, write the output files that `options` requests, and return the report."""
    agent_count, directory = task.problem.agents or 1, options.output_directory
    network = build_network(options.network, agent_count, options.seed)
    solver_name = options.solver or task.default_solver
    primary, other = solver_name.lower(), (options.baseline_solver or solver_name).lower()
    solver = build_solver(primary, task, options.steps)
    baseline_solvers = {} if other == primary else {other: build_solver(other, task)}
    if directory:
        directory.mkdir(parents=True, exist_ok=True)
    initial, final, timings = _time_run(task, network, primary, solver, options)
    if directory:
        # This comes first, so that an interrupted baseline does not lose the result.
        task.save_figures(final.x, final.y, directory)
    baseline_options = dataclasses.replace(options, steps=None, checkpoint=None)
    baselines = {
        name: _time_run(task, network, name, baseline, baseline_options).final
        for name, baseline in baseline_solvers.items()
    }
    baseline_options = dataclasses.replace(options, checkpoint=None)
    for name, variant in task.baselines.items():
        solver = build_solver(variant.default_solver, variant, options.steps)
        run = _time_run(variant, network, variant.default_solver, solver, baseline_options)
        baselines[name] = run.final

    compute_metrics: MetricsFunction = functools.partial(task.evaluate_objective, mesh=options.mesh)
    if task.build_neural_solver and task.compute_history_metrics:
        compute_metrics = task.compute_history_metrics
    objective_name, initial_objective = next(iter(compute_metrics(initial.x, initial.y).items()))
    if directory:
        histories = {
            name: _build_history(solution, task.compute_history_metrics or compute_metrics)
            for name, solution in ({primary: final} | baselines).items()
        }
        title = f"{task.title}: {agent_count} agents, {options.network}"
        _write_histories(histories, title, directory, has_one_solver=not baseline_solvers)
    return {
        "problem": task.title,
        "agents": agent_count,
        "network": options.network,
        "solver": solver_name,
        "steps": final.state.step,
        "converged": final.converged,
        "seed": options.seed,
        "device": jax.devices()[0].device_kind,
        "devices": options.mesh.size if options.mesh else 1,
        f"initial_{objective_name}": initial_objective,
        **compute_metrics(final.x, final.y),
        **{
            f"{key}_of_{name}": value
            for name, solution in baselines.items()
            for key, value in compute_metrics(solution.x, solution.y).items()
        },
        **task.compute_scores(final.x, final.y),
        "consensus_error": float(final.history["consensus_error"][-1]),
        **timings,
    }


def _time_run(
    task: Task, network: Network, name: str, solver: Solver, options: RunOptions
) -> _TimedRun:
    """Run `solver`, whose name is `name`, and time the compilation and the run separately."""
    steps = options.steps
    if steps is None:
        steps = (
            task.self_tuning_steps
            if name == "self-tuning"
            else compute_default_steps(name, task.steps)
        )
    # A record omits the constant leaves, such as a frozen backbone.
    is_recorded = build_optimized_mask((task.problem.x0, task.problem.y0))
    solve_task = functools.partial(
        solve,
        task.problem,
        network,
        solver,
        key=jax.random.key(options.seed),
        every=_DEFAULT_RECORD_INTERVAL if steps is None else max(1, steps // task.record_count),
        mesh=options.mesh,
        metrics={"point": jax.tree_util.Partial(_select_leaves, is_recorded)},
    )
    # A run of zero steps compiles the executable that a run of any length uses.
    start_time = time.perf_counter()
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        initial = solve_task(steps=0)
    compiled_time = time.perf_counter()
    action: Any = "ignore" if task.stops_early and options.steps is None else None
    with warnings.catch_warnings(action=action, category=ConvergenceWarning):
        final = solve_task(steps=steps, checkpoint=options.checkpoint, progress=sys.stderr.isatty())
    timings = {
        "compile_seconds": compiled_time - start_time,
        "run_seconds": time.perf_counter() - compiled_time,
    }
    return _TimedRun(initial, final, timings)


def _select_leaves(mask: PyTree, x: PyTree, y: PyTree) -> PyTree:
    return eqx.filter((x, y), mask)


def _build_history(solution: Solution, compute_metrics: MetricsFunction) -> pd.DataFrame:
    """Return the history, with the results of `compute_metrics` as its last two columns.

    The metrics are computed from the recorded points, so that they do not slow the timed run.
    """
    columns = dict(solution.history)
    points = columns.pop("point")

    def compute_row(row: int) -> dict[str, float]:
        point = jax.tree.map(lambda rows: rows[row], points)
        return compute_metrics(*eqx.combine(point, (solution.x, solution.y)))

    table = pd.DataFrame(columns)
    return pd.concat([table, pd.DataFrame(map(compute_row, table.index))], axis=1)


def _write_histories(
    histories: dict[str, pd.DataFrame], title: str, directory: Path, has_one_solver: bool
) -> None:
    """Write history.csv and history.png for `histories`, which is keyed by run name."""
    (name, table), is_single = next(iter(histories.items())), len(histories) == 1
    # The consensus error is always zero if x is all private, or if all agents hold the same x.
    columns = [key for key in (*table.columns[-2:], "consensus_error") if table[key].any()]
    if not is_single:
        table = pd.concat(history.assign(solver=key) for key, history in histories.items())
    figure, axes = create_figure(f"{title}, {name}" if is_single else title, len(columns))
    for column, ax in zip(columns, axes, strict=True):
        log = "y" if column.endswith(("_norm", "_error")) else ""
        if has_one_solver:
            plot(table, column, by=[] if is_single else "solver", log=log, ax=ax)
        else:
            # The cost of a step differs between solvers, so the x-axis counts samples.
            plot(table, column, "samples", by="solver", log=f"x{log}", ax=ax)
    save_figure(figure, table, directory / "history")
