"""The compiled loop: a sequence of blocks, each of which is a scan over steps.

A block draws all its batches, runs its steps, checks for divergence, and writes a record if one is
due. Blocks end at records, so a block may skip its last steps.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from ..bilevel.variables import Space
from ..common.branching import assume_no_derivative, is_true_in_any_run, select_tree
from ..common.costs import CostCounter, Counts, decode_counts
from ..common.devices import remove_padding
from ..common.trees import replace_fields
from ..common.vectors import take_rows
from .divergence import CALIBRATION_STEPS
from .plan import Plan, count_bytes
from .run import Carry, Run

# The limits of one segment's record buffer.
_MAX_RECORDS, _MAX_RECORD_BYTES = 256, 2**24


class StepRange(NamedTuple):
    """The steps of a segment. They are traced arguments, so other values do not recompile.

    Attributes:
        start: The first step.
        stop: The step at which the segment ends, unless its record buffer fills first.
        last: The last step of the run, which is recorded.
        every: The number of steps between two records.
        records_start: Whether to record `start`.
        may_finish: Whether to end when the solver is finished.
    """

    start: Int[Any, ""]
    stop: Int[Any, ""]
    last: Int[Any, ""]
    every: Int[Any, ""]
    records_start: Bool[Any, ""] = True
    may_finish: Bool[Any, ""] = False

    def to_arrays(self) -> "StepRange":
        """Return the range with the dtypes that the compiled loop takes."""
        return StepRange._make([*map(np.int32, self[:4]), *map(np.bool_, self[4:])])


class HistoryRows(NamedTuple):
    """One row of the history, or several. `is_valid` is false after a divergence."""

    step: Int[Any, "..."]
    counts: Counts
    is_valid: Bool[Any, "..."]
    metrics: dict[str, Any]

    @classmethod
    def from_carry(cls, carry: Carry, step: Array, metrics: dict[str, Any]) -> "HistoryRows":
        """Return the row for `carry`, which is at `step`."""
        return cls(step, carry.counts, ~carry.monitor.diverged, metrics)

    def to_columns(self) -> dict[str, Any]:
        """Return the columns by name, as in `Solution.history`."""
        step = self.step.astype(np.int64) if isinstance(self.step, np.ndarray) else self.step
        return {"step": step, **self.metrics, **decode_counts(self.counts)}


class SegmentResult(NamedTuple):
    """The outputs of one call of the compiled loop, except its carry.

    Attributes:
        step: The step that it reached.
        rows: A buffer whose first `row_count` rows are its records.
        row_count: The number of records.
        answer: The optimized arrays of x and of y, at the last valid step.
        converged: The solver's convergence status, if it has a test.
        is_finished: Whether the solver has ended the run.
    """

    step: Int[Array, ""]
    rows: HistoryRows
    row_count: Int[Any, ""]
    answer: tuple[list[Array], list[Array]]
    converged: Bool[Array, ""] | None
    is_finished: Bool[Any, ""]

    @classmethod
    def from_carry(
        cls, run: Run, carry: Carry, step: Array, rows: HistoryRows, row_count: Any
    ) -> "SegmentResult":
        """Return the result of a segment that ended at `step` with `carry`."""
        arrays = map(Space.extract_arrays, run.problem.spaces, run.compute_answer(carry.variables))
        x, y = map(run.layout.shard_large_leaves, arrays)
        converged, is_finished, _ = run.solver.get_status(carry.variables)
        converged = None if converged is None else converged & ~carry.monitor.diverged
        rows = run.layout.constrain_replicated(rows)
        return cls(step, rows, row_count, (x, y), converged, is_finished)


@assume_no_derivative()
def run_segment(
    carry: Carry, run: Run, steps: StepRange, plan: Plan
) -> tuple[Carry, SegmentResult]:
    """Run part of a run, for a host loop that calls again until the run ends."""
    row = jax.eval_shape(run.compute_metrics, remove_padding(carry.variables))
    capacity = max(1, min(_MAX_RECORDS, _MAX_RECORD_BYTES // count_bytes(row)))
    loop = _BlockLoop(run, steps, plan.limit_memory(run), capacity)
    block_count = min(loop.plan.blocks_per_sync, capacity)

    def should_continue(state: _LoopState) -> Bool[Array, ""]:
        is_running = (state.step < steps.stop) & is_true_in_any_run(loop.is_running(state.carry))
        return (state.is_start | is_running) & (state.row_count + block_count <= capacity)

    state = lax.while_loop(
        should_continue, lambda state: loop.run_blocks(state, block_count), loop.init(carry)
    )
    return loop.finalize(state)


def run_static_range(carry: Carry, run: Run, steps: StepRange) -> tuple[Carry, SegmentResult]:
    """Run all of the static `steps` in a scan, which `jit`, `vmap` and `grad` can transform."""
    start, stop, _, every, *_ = steps
    plan = Plan.from_run(run, carry.variables, every, stop - start).limit_memory(run)
    interval = max(1, min(every, stop - start))
    row_count = 1 + (-(-stop // every) - start // every if stop > start else 0)
    # The first record and the calibration steps have their own blocks.
    block_count = 2 + (row_count - 1) * (-(-interval // plan.block_length) + (interval < every))
    loop = _BlockLoop(run, steps.to_arrays(), plan, row_count)
    return loop.finalize(loop.run_blocks(loop.init(carry), block_count))


class _LoopState(NamedTuple):
    carry: Carry
    step: Int[Array, ""]
    rows: HistoryRows
    row_count: Int[Array, ""]
    is_start: Bool[Array, ""]


@dataclasses.dataclass
class _BlockLoop:
    """The loop over the blocks of `steps`, with a buffer for `capacity` records."""

    run: Run
    steps: StepRange
    plan: Plan
    capacity: int

    def __post_init__(self) -> None:
        run = self.run
        # The jit lets the shape evaluation and the loop body share one trace of the metrics.
        self._compute_metrics = jax.jit(
            lambda variables, state: run.with_model_state(state).compute_metrics(variables)
        )

    def init(self, carry: Carry) -> _LoopState:
        step, is_start = jnp.asarray(self.steps.start), jnp.asarray(self.steps.records_start)
        carry = remove_padding(carry)
        row = jax.eval_shape(self._compute_row, carry, step)
        rows = jax.tree.map(lambda v: jnp.zeros((self.capacity + 1, *v.shape), v.dtype), row)
        return _LoopState(carry, step, rows, jnp.int32(0), is_start)

    def run_blocks(self, state: _LoopState, block_count: int) -> _LoopState:
        if block_count == 1:
            return self._run_block(state)
        return lax.scan(lambda v, _: (self._run_block(v), None), state, length=block_count)[0]

    def is_running(self, carry: Carry) -> Bool[Array, ""]:
        is_finished = self.run.solver.get_status(carry.variables).is_finished
        return ~carry.monitor.diverged & ~(self.steps.may_finish & is_finished)

    def finalize(self, state: _LoopState) -> tuple[Carry, SegmentResult]:
        rows = jax.tree.map(lambda buffer: buffer[: self.capacity], state.rows)
        result = SegmentResult.from_carry(self.run, state.carry, state.step, rows, state.row_count)
        result = result._replace(is_finished=self.steps.may_finish & result.is_finished)
        return self.run.constrain_carry(state.carry), result

    def _compute_row(self, carry: Carry, step: Array) -> HistoryRows:
        metrics = self._compute_metrics(carry.variables, carry.model_state)
        return HistoryRows.from_carry(carry, step, metrics)

    def _run_block(self, state: _LoopState) -> _LoopState:
        (old_carry, t, rows, row_count, is_start), length = state, self.plan.block_length
        _, stop, last, every, *_ = self.steps
        offset = t % every
        count = jnp.minimum(length - offset % length, jnp.minimum(every - offset, stop - t))
        count = jnp.where(t < CALIBRATION_STEPS, jnp.minimum(count, CALIBRATION_STEPS - t), count)
        end = t + jnp.where(is_start, 0, count)
        is_active = (end > t) & self.is_running(old_carry)

        def run_steps() -> Carry:
            return self._run_steps(old_carry, is_active, t, end)

        if self.plan.is_masked:
            carry = run_steps()
        else:
            # Under vmap, a condition that differed between runs would copy the data for each.
            carry = lax.cond(is_true_in_any_run(is_active), run_steps, lambda: old_carry)

        def make_zero_row(*_: Any) -> HistoryRows:
            return jax.tree.map(lambda buffer: jnp.zeros_like(buffer[0]), rows)

        is_due = is_start | (end > t) & ((end % every == 0) | (end == last))
        if self.plan.always_records:
            row = self._compute_row(carry, end)
        else:
            row = lax.cond(is_due, self._compute_row, make_zero_row, carry, end)
        # A row that is not due is written to the spare index at the end.
        index = jnp.where(is_due, row_count, self.capacity)
        rows = jax.tree.map(lambda buffer, value: buffer.at[index].set(value), rows, row)
        return _LoopState(carry, end, rows, row_count + is_due, jnp.bool_(False))

    def _run_steps(self, carry: Carry, is_active: Array, start: Array, stop: Array) -> Carry:
        """Return the carry at `stop`, or that at `start` if the steps diverge or are inactive."""
        run, plan, counter, step_count = self.run, self.plan, CostCounter(), stop - start

        @jax.checkpoint
        def scan_steps(state: tuple[Any, Counts]) -> tuple[Any, Counts]:
            block = run.draw_block(start, stop, plan.block_length)

            def scan_step(state: tuple[Any, Counts], index: Array) -> tuple[Any, None]:
                is_in_range = index < step_count
                guarded = None if carry.model_state else run.solver.only_if(is_in_range)
                step_run = run if guarded is None else replace_fields(run, solver=guarded)

                def advance_state() -> Any:
                    drawn = jax.tree.map(lambda v: take_rows(v, index), block)
                    variables, model_state = state[0]
                    return step_run.advance_state(variables, model_state, start + index, drawn)

                def advance_and_count() -> tuple[Any, Counts]:
                    return counter.trace_body(advance_state, state[1])

                if plan.block_length == 1 or guarded is not None:
                    return advance_and_count(), None
                if plan.is_masked:
                    return select_tree(is_in_range, advance_and_count(), state), None
                return lax.cond(is_in_range, advance_and_count, lambda: state), None

            indices = jnp.arange(plan.block_length, dtype=jnp.int32)
            return lax.scan(scan_step, state, indices, unroll=plan.unroll)[0]

        old = (carry.variables, carry.model_state), carry.counts
        (variables, model_state), counts = scan_steps(old)
        new = (variables, model_state), counter.add_static_costs(step_count, counts)
        if plan.in_place_fields:
            updated = {name: getattr(variables, name) for name in plan.in_place_fields}
            old = (carry.variables._replace(**updated), carry.model_state), carry.counts
        monitor = carry.monitor.update(run.solver, variables, stop)
        monitor = select_tree(is_active, monitor, carry.monitor)
        (variables, model_state), counts = select_tree(is_active & ~monitor.diverged, new, old)
        return Carry(variables, counts, monitor, model_state)
