"""Running a solver for a number of steps, or until it converges."""

import contextlib
import os
import signal
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import ArrayLike, PRNGKeyArray

from ..bilevel.problem import Problem
from ..callbacks import Record
from ..common.checks import is_under_transformation, validate_integer
from ..common.compilation import Compiled
from ..common.devices import device_mesh, remove_padding
from ..common.errors import ConvergenceWarning
from ..common.explicit_axes import restore_explicit_axes
from ..networks import Network
from ..solvers import Solver
from .checkpoints import RunSaver
from .default_solver import choose_solver
from .host_loop import HostLoop, SegmentCallback
from .plan import Plan
from .run import Carry, Metrics, Run
from .scan import StepRange, run_segment, run_static_range
from .segment_callbacks import RecordCallbacks, create_signal_callback, show_progress
from .signals import DeferredSignals
from .solution import Solution, State, build_solution
from .stepper import Stepper

MAX_STEPS = 2_000_000_000
# With no `steps`: the most steps that a call adds, and the steps between two records.
_DEFAULT_STEP_LIMIT, _DEFAULT_EVERY = 20_000, 10
_DEFAULT_RECORD_COUNT = 100

_run_segment = Compiled(run_segment, donate=True)
_run_static_range = Compiled(run_static_range)


def solve(
    problem: Problem,
    network: Network,
    solver: Solver | None = None,
    *,
    key: PRNGKeyArray,
    steps: int | None = None,
    tolerance: ArrayLike | None = None,
    every: int | None = None,
    metrics: Metrics | None = None,
    callbacks: Sequence[Callable[[Record], Any]] = (),
    state: State | None = None,
    mesh: Mesh | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float = 60,
    progress: bool = False,
) -> Solution:
    """Run `solver` on `problem`, with agents that communicate over `network`.

    The call can be jitted and vmapped, with `steps` and `every` static. For a solver other than
    the default it can also be differentiated. An exception that is raised between two steps, by
    Ctrl-C, a callback, a loader or a failed save, has the work so far as its attribute `solution`.

    Args:
        problem: The problem to solve.
        network: The agents' communication graph.
        solver: The method and its step sizes. The default needs no settings: it is
            `SelfTuning`, or for a neural y `Alternating`, with a warning that says so.
        key: The source of all randomness.
        steps: The total number of steps, counted from 0, also when a run is continued. With None
            the default solver runs until it has converged, or on a neural y until the upper loss
            stops improving, but for at most 20,000 more steps.
        tolerance: For the default solver, the fraction of the decrease of F that may remain.
        every: The number of steps between two records. The default gives about 100 records, or
            is 10 if `steps` is None.
        metrics: JAX functions `fn(x, y)` by name, evaluated on the answer at each record.
        callbacks: Host functions `fn(record)`, called at each record. If one returns True, the
            run ends at that step.
        state: The `state` of an earlier solution with the same key, to continue from.
        mesh: The devices to distribute the agents over. A second axis shards each agent's
            variables.
        checkpoint: A directory to save in: periodically, at the end, and on Ctrl-C or SIGTERM. If
            it holds a checkpoint of this run, the run resumes from there and ignores `state`.
        checkpoint_seconds: The time between two saves.
        progress: Whether to show a progress bar.

    Raises:
        DivergenceError: If the run diverges. Under `jit` or `vmap`, `diverged` is set instead.

    Warns:
        ConvergenceWarning: If the answer has not passed the solver's convergence test, unless a
            callback ended the run.
    """
    steps, every = validate_lengths(steps, every)
    if checkpoint is not None and jax.process_count() > 1 and isinstance(problem, Problem):
        # All processes write a checkpoint together, so they must share the run.
        mesh = problem.layout(mesh, 1).mesh or device_mesh()
    if solver is None:
        solver = choose_solver(problem, network, mesh, state, checkpoint)
    if tolerance is not None and isinstance(solver, Solver):
        solver = solver.with_tolerance(tolerance)
    stepper = Stepper(problem, network, solver, key=key, metrics=metrics, mesh=mesh)
    run = stepper.run
    has_no_test = type(solver).verdict is Solver.verdict
    if steps is None and has_no_test and type(solver).is_finished is Solver.is_finished:
        raise ValueError(f"{type(solver).__name__} has no convergence test. Pass steps=.")
    if is_under_transformation() and (checkpoint is not None or callbacks):
        argument = f"callbacks={callbacks!r}" if callbacks else f"checkpoint={str(checkpoint)!r}"
        raise ValueError(
            f"{argument} is not supported under jax.jit or jax.vmap. Call solve outside the "
            "transformation, or omit that argument."
        )

    record_callbacks = RecordCallbacks(callbacks or (), run)
    with _restore_axes_on_error(), run.layout.enter_mesh(), contextlib.ExitStack() as stack:
        carry, start = stepper.create_carry(state), 0 if state is None else int(state.step)
        saver = None
        if checkpoint is not None:
            saver = RunSaver(checkpoint, checkpoint_seconds, run, (problem, network, solver))
            stack.enter_context(saver.directory.lock(run.layout))
            carry, start = saver.resume_run(carry, start)
        step_range = _create_step_range(start, steps, every)
        if is_under_transformation():
            carry, result = _run_static_range(carry, run, step_range)
            solution = build_solution(run, carry, result, result.rows, step_range.last)
        else:
            bar = [stack.enter_context(show_progress(step_range))] if progress else []
            solution = _run_host_loop(stepper, carry, step_range, bar, record_callbacks, saver)
    return restore_explicit_axes(solution)


def validate_lengths(steps: int | None, every: int | None) -> tuple[Any, int]:
    """Return `steps` and `every` as integers, with the default for `every`."""
    if steps is not None and (steps := validate_integer(steps, "steps", min_value=0)) > MAX_STEPS:
        raise ValueError(f"steps is {steps:,}, and the limit is {MAX_STEPS:,}.")
    if every is None:
        every = _DEFAULT_EVERY if steps is None else max(1, -(-steps // _DEFAULT_RECORD_COUNT))
    return steps, min(validate_integer(every, "every"), MAX_STEPS + 1)


@contextlib.contextmanager
def _restore_axes_on_error() -> Iterator[None]:
    """Apply `restore_explicit_axes` to the solution that an exception holds."""
    try:
        yield
    except BaseException as error:
        if isinstance(solution := vars(error).get("solution"), Solution):
            vars(error)["solution"] = restore_explicit_axes(solution)
        raise


def _create_step_range(start: int, steps: int | None, every: int) -> StepRange:
    last = min(start + _DEFAULT_STEP_LIMIT, MAX_STEPS) if steps is None else steps
    if last < start:
        raise ValueError(
            f"steps is the total from step 0, but {last:,} is less than the {start:,} that "
            f"the run has taken. For {last:,} more, pass steps={start + last}."
        )
    return StepRange(start, last, last, every, may_finish=steps is None)


def _run_host_loop(
    stepper: Stepper,
    carry: Carry,
    steps: StepRange,
    progress_callbacks: list[SegmentCallback],
    record_callbacks: RecordCallbacks,
    saver: RunSaver | None,
) -> Solution:
    """Run `steps` from `carry` in segments, with the callbacks between them."""
    run, flat = stepper.run, stepper.flat_run
    plan = Plan.from_run(run, carry.variables, steps.every)
    loop = HostLoop(lambda c, *rest: _run_segment(c, flat, *rest), carry, steps, plan, run.layout)
    has_host_data = run.has_host_data

    def get_solution() -> Solution:
        solution = _build_last_valid_solution(run, loop)
        return solution if saver is None else saver.prepend_history(solution, steps.last)

    def raise_data_error(_: HostLoop) -> None:
        if has_host_data and (error := run.problem.get_data_error()) is not None:
            raise error

    def save_run(_: HostLoop) -> None:
        if saver is not None:
            saver.save_solution(get_solution(), record_callbacks.stateful)

    def save_if_due(loop: HostLoop) -> None:
        if saver is not None and saver.is_due():
            save_run(loop)

    record_callbacks.start_run(loop)
    if saver is not None:
        # This rejects a metric that has changed, before any callback sees it.
        get_solution()
        saver.resume_callbacks(record_callbacks)
    try:
        with DeferredSignals(signal.SIGINT, *(saver.signals if saver else ())) as signals:
            deliver_signal = create_signal_callback(signals, run.layout, save_run)
            was_stopped = loop.run(
                [
                    raise_data_error,
                    *progress_callbacks,
                    record_callbacks,
                    save_if_due,
                    deliver_signal,
                ],
                stops_at_records=record_callbacks.has_callbacks,
            )
            # A failed read also ends the run as a divergence, so this check comes first.
            raise_data_error(loop)
            if not loop.has_diverged:
                save_run(loop)
    except BaseException as error:
        # An interrupt during a segment leaves only the donated carry.
        if not loop.carry.counts.is_deleted():  # type: ignore[union-attr]
            attach_result(error, "solution", get_solution())
        raise
    solution = get_solution()
    if loop.has_diverged:
        raise loop.carry.monitor.build_error(
            run.solver, remove_padding(loop.carry.variables), solution
        )
    if solution.converged is False and not was_stopped:
        reason = run.solver.shortfall(solution.state.variables)
        message = f"The run has not converged after {solution.state.step:,} steps: {reason}."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    for callback in record_callbacks.stateful:
        solution = callback.finish_run(solution)
    return solution


def attach_result(error: BaseException, name: str, value: Any) -> None:
    """Store the work so far as the attribute `name` of `error`, and say so in its traceback."""
    vars(error)[name] = value
    error.add_note(f"The partial result is in its .{name}, interactively sys.last_value.{name}.")


def _build_last_valid_solution(run: Run, loop: HostLoop) -> Solution:
    """Return the solution at the last valid step of `loop`, in a form that can be continued."""
    carry, rows, step, start = loop.carry, loop.concatenate_rows(), loop.step, loop.steps.start
    if loop.has_diverged:
        step = max(start, carry.monitor.last_valid_step.item())
        is_kept = (rows.step <= step) & (rows.is_valid | (rows.step == start))
        rows = jax.tree.map(lambda column: column[is_kept], rows)
        carry = carry._replace(monitor=carry.monitor._replace(divergence_step=jnp.int32(-1)))
    return build_solution(run, carry, loop.result, rows, step)
