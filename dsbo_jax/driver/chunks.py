"""A batch of runs that share an executable, vmapped in chunks that fit in memory."""

import dataclasses
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from ..common.compilation import Compiled, Flattened
from ..solvers import Solver
from .checkpoints.sweeps import Point, ResumedChunk, SweepSaver
from .continuation import init_unpadded_carry
from .host_loop import HostLoop
from .plan import Plan, count_bytes
from .run import Carry, Run, prepare_solver
from .scan import SegmentResult, StepRange, run_segment

MakeSolver = Callable[..., Solver]
# The column for the index of each row's run. No metric can have this name.
RUN_INDEX: Any = 0
# A vector metric with this name stays one column, whose entries are arrays.
POINT = "_point"
# The memory of each compiled chunk, by its jaxpr. XLA's analysis takes as long as a short sweep.
_CHUNK_BYTES = weakref.WeakKeyDictionary[Any, int]()


class RunBatch(NamedTuple):
    """Runs that differ from `run` only in their seed and in the solver's swept settings."""

    run: Run
    make_solver: MakeSolver
    fixed_settings: dict[str, Any]
    swept_settings: dict[str, np.ndarray]
    seeds: np.ndarray
    make_solver_hash: str

    def select_chunk(self, first: int, size: int) -> "RunBatch":
        """Return `size` runs from `first` on. Repeats pad the last chunk, to avoid a recompile."""
        indices = np.minimum(first + np.arange(size), len(self.seeds) - 1)
        settings = {name: values[indices] for name, values in self.swept_settings.items()}
        return self._replace(swept_settings=settings, seeds=self.seeds[indices])

    def map_runs(self, function: Callable[..., Any], *batched: Any) -> Any:
        """Return `function(run, *arguments)`, vmapped over the runs and `batched`."""

        def call_function(settings: dict[str, Any], seed: Any, *arguments: Any) -> Any:
            solver = self.make_solver(**self.fixed_settings, **settings)
            solver = prepare_solver(solver, self.run.problem, self.run.layout)
            key = jax.random.fold_in(self.run.key, seed)
            return function(dataclasses.replace(self.run, solver=solver, key=key), *arguments)

        arguments: Any = self.swept_settings, self.seeds, *batched
        if len(self.seeds) == 1 and self.run.layout.mesh is None:
            # Without vmap the branches stay branches, and compilation takes half the time.
            return jax.lax.map(lambda v: call_function(*v), arguments)
        return jax.vmap(call_function)(*arguments)


@Compiled
def _init_carries(batch: RunBatch, points: Point | None = None) -> Carry:
    return batch.map_runs(Run.init_carry, points)


@Compiled
def _get_solver_field(batch: RunBatch, name: str) -> Any:
    return batch.map_runs(lambda run: getattr(run.solver, name))


@functools.partial(Compiled, donate=True)
def _run_segments(
    carries: Carry, batch: RunBatch, steps: StepRange, plan: Plan
) -> tuple[Carry, SegmentResult]:
    carries, results = batch.map_runs(lambda run, c: run_segment(c, run, steps, plan), carries)
    return carries, batch.run.layout.constrain_replicated(results._replace(answer=None))


class ChunkPlan(NamedTuple):
    """The executable for chunks of `size` runs, and the number of threads that call it."""

    loop: Plan
    size: int
    worker_count: int

    @classmethod
    def from_batch(
        cls, batch: RunBatch, every: int, memory: int, size_limit: int | None
    ) -> "ChunkPlan":
        """Compile for the largest chunks of `batch` within `memory` bytes and `size_limit` runs."""
        run_count, layout = len(batch.seeds), batch.run.layout
        carry_shapes = init_unpadded_carry.trace(batch.run).out_info
        plan = Plan.from_run(batch.run, carry_shapes.variables, every, is_exact=True)
        # XLA parallelizes one small computation poorly on a CPU, so each core gets its own chunk.
        is_single_cpu = layout.platform == "cpu" and layout.mesh is None
        worker_count = min(run_count, os.cpu_count() or 1) if is_single_cpu else 1
        max_size = memory // count_bytes(carry_shapes) * layout.agent_axis_size
        size = max(1, min(-(-run_count // worker_count), max_size, size_limit or max_size))
        capacity = max(1, memory // _compile_chunk(batch, plan, size))
        chunks = cls(plan, size, min(worker_count, capacity))
        if capacity < worker_count * size:
            size = -(-run_count // -(-run_count // (capacity // chunks.worker_count)))
        return chunks.with_size(batch, size)

    def with_size(self, batch: RunBatch, size: int) -> "ChunkPlan":
        """Return the plan for chunks of `size` runs of `batch`."""
        if size != self.size:
            _compile_chunk(batch, self.loop, size)
        return self._replace(size=size)


def _compile_chunk(batch: RunBatch, plan: Plan, size: int) -> int:
    """Compile for `size` runs before any thread needs it, and return the bytes per run."""
    chunk, steps = batch.select_chunk(0, size), StepRange(0, 0, 0, 1).to_arrays()
    traced = _run_segments.trace(_init_carries(chunk), chunk, steps, plan)
    if traced.jaxpr not in _CHUNK_BYTES:
        usage: Any = traced.lower().compile().memory_analysis()
        _CHUNK_BYTES[traced.jaxpr] = usage.temp_size_in_bytes + usage.output_size_in_bytes
    return -(-_CHUNK_BYTES[traced.jaxpr] // size)


def start_loop(
    chunk: RunBatch, steps: StepRange, plan: Plan, resumed: ResumedChunk | None = None
) -> HostLoop:
    """Return the host loop of `chunk`, at step 0 or where it was `resumed`."""
    flat: Any = Flattened(chunk)
    resumed = resumed or ResumedChunk(_init_carries(flat))
    return HostLoop(
        lambda carry, *arguments: _run_segments(carry, flat, *arguments),
        resumed.carry,
        steps._replace(start=resumed.step),
        plan,
        chunk.run.layout,
        resumed.rows,
    )


def run_chunks(
    batch: RunBatch,
    steps: StepRange,
    chunks: ChunkPlan,
    is_interrupted: Callable[..., bool],
    saver: SweepSaver | None,
) -> Iterator[dict[str, Any]]:
    """Yield the table's columns for each chunk of `batch`, until `is_interrupted()` is true."""
    run_count, layout = len(batch.seeds), batch.run.layout
    if saver is not None:
        chunks = chunks.with_size(batch, saver.select_chunk_size(run_count, chunks.size))
    plan, size, worker_count = chunks

    # A new thread does not inherit this setting.
    x64 = jax.enable_x64.value
    write_errors: list[OSError] = []

    def run_and_save(first: int, loop: HostLoop) -> None:
        if saver is None or loop.step == steps.last:
            loop.run([is_interrupted])
            return
        try:
            with saver.save_chunk(first, loop) as save_if_due:
                loop.run([is_interrupted, save_if_due])
        except OSError as error:
            # It is raised after the rows so far have been yielded.
            write_errors.append(error)

    def run_chunk(first: int) -> dict[str, Any] | None:
        if first and (is_interrupted() or write_errors):
            return None
        with jax.enable_x64(x64), layout.enter_mesh():
            chunk = batch.select_chunk(first, size)
            resumed = ResumedChunk(_init_carries(chunk))
            if saver is not None:
                restart, get_field = (
                    functools.partial(fn, chunk) for fn in (_init_carries, _get_solver_field)
                )
                resumed = saver.resume_chunk(first, resumed.carry, restart, get_field)
            loop = start_loop(chunk, steps, plan, resumed)
            run_and_save(first, loop)
            is_unchanged = resumed.converged is not None and loop.step == resumed.step
            converged = resumed.converged if is_unchanged else loop.result.converged
            return _build_columns(loop, first, min(size, run_count - first), converged)

    with ThreadPoolExecutor(worker_count) as pool:
        map_chunks = pool.map if worker_count > 1 else map
        yield from filter(None, map_chunks(run_chunk, range(0, run_count, size)))
    if write_errors:
        raise write_errors[0]


def _build_columns(loop: HostLoop, first: int, run_count: int, converged: Any) -> dict[str, Any]:
    """Return the columns for the first `run_count` runs of a chunk, one run after another."""
    if loop.has_diverged:
        # The last record may precede the divergence, so the missing rows repeat a new one.
        loop.record_current_step()
    rows = loop.concatenate_rows()
    if loop.has_diverged:
        steps = np.union1d(np.arange(0, loop.steps.last, loop.steps.every), loop.steps.last)
        rows = jax.tree.map(lambda v: v[np.minimum(np.arange(len(steps)), len(v) - 1)], rows)
        rows = rows._replace(step=np.broadcast_to(steps[:, None], rows.step.shape))
    rows = jax.tree.map(lambda v: v[:, :run_count].swapaxes(0, 1), rows)
    row_count, is_valid = rows.step.shape[1], rows.is_valid.ravel()

    metrics: dict[str, Any] = {}
    if POINT in rows.metrics:
        pairs = zip(np.concatenate(rows.metrics.pop(POINT)), is_valid, strict=True)
        metrics[POINT] = [point if has_point else None for point, has_point in pairs]
    for path, column in jax.tree.leaves_with_path(rows.metrics):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        for index in np.ndindex(column.shape[2:]):
            values = column[:, :, *index].ravel()
            values = values if is_valid.all() else np.where(is_valid, values, np.nan)
            metrics[f"{name}{list(index) or ''}"] = values

    def repeat_per_row(values: Any) -> np.ndarray:
        return np.repeat(np.asarray(values)[:run_count], row_count)

    rows = rows._replace(
        step=rows.step.ravel(), counts=np.concatenate(rows.counts), metrics=metrics
    )
    return rows.to_columns() | {
        "diverged": repeat_per_row(np.asarray(loop.carry.monitor.divergence_step) >= 0),
        "converged": None if converged is None else repeat_per_row(converged),
        RUN_INDEX: repeat_per_row(first + np.arange(run_count)),
    }
