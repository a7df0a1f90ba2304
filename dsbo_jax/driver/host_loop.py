"""The host's loop around the compiled loop: short segments, with callbacks between them."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ..common.devices import Layout
from .divergence import CALIBRATION_STEPS
from .plan import Plan
from .run import Carry
from .scan import HistoryRows, SegmentResult, StepRange

SegmentFunction = Callable[[Carry, StepRange, Plan], tuple[Carry, SegmentResult]]
# It is called after every segment, and returns True to end the run.
SegmentCallback = Callable[["HostLoop"], bool | None]

_MAX_SEGMENT_GROWTH = 256
_MIN_SEGMENT_SECONDS, _MAX_SEGMENT_SECONDS = 0.25, 4.0


class HostLoop:
    """A run, or a batch of runs, as a sequence of calls of `run_segment`.

    Each segment donates the carry of the one before, so `carry` is valid only until the next.
    For a resumed batch, `stored_rows` holds the leaves of the records up to `steps.start`.

    Attributes:
        carry: The carry at `step`.
        result: The result of the last segment.
        step: The number of steps taken.
        has_diverged: Whether every run has diverged.
        segment_rows: The records of each segment that has any.
    """

    def __init__(
        self,
        run_segment: SegmentFunction,
        carry: Carry,
        steps: StepRange,
        plan: Plan,
        layout: Layout,
        stored_rows: list[np.ndarray] | None = None,
    ):
        self._segment_function, self._plan, self._layout = run_segment, plan, layout
        self.carry, self.steps, self.step = carry, steps, steps.start
        self.segment_rows: list[HistoryRows] = []
        self._run_segment(steps.start, records_start=stored_rows is None)
        if stored_rows is not None:
            templates, structure = jax.tree.flatten(self.result.rows)
            pairs = zip(stored_rows, templates, strict=True)
            self.segment_rows.append(
                jax.tree.unflatten(structure, [v.view(t.dtype) for v, t in pairs])
            )

    def run(self, callbacks: Sequence[SegmentCallback], *, stops_at_records: bool = False) -> bool:
        """Run the remaining steps, and return whether one of `callbacks` ended the run.

        The callbacks are called at the start and after each segment, unless every run has
        diverged. With `stops_at_records`, no segment extends past a record.
        """
        for _ in self._iterate_segments(stops_at_records):
            if not self.has_diverged and any(callback(self) for callback in callbacks):
                return True
        return False

    def concatenate_rows(self) -> HistoryRows:
        """Return all records so far. For a batch, the second axis indexes the runs."""
        return jax.tree.map(lambda *parts: np.concatenate(parts), *self.segment_rows)

    def record_current_step(self) -> None:
        """Append a record of `carry`."""
        self._run_segment(self.step, records_start=True)

    def _iterate_segments(self, stops_at_records: bool) -> Iterator[None]:
        length, target_seconds, every = CALIBRATION_STEPS, 0.0, self.steps.every
        block_length = min(every, self._plan.block_length)
        yield
        while self.step < self.steps.last and not (self.has_diverged or self._is_finished):
            start, start_time = self.step, time.perf_counter()
            stop = start + length
            if length >= block_length:
                # A segment that ends with a block adds no check, so timing cannot change a result.
                stop -= stop % every % self._plan.block_length
            if stops_at_records:
                stop = min(stop, start - start % every + every)
            self._run_segment(min(stop, self.steps.last))
            seconds = time.perf_counter() - start_time
            if self._is_finished and self.segment_rows[-1].step[-1] < self.step:
                self.record_current_step()
            # Each segment copies and checks the whole state, so a large state gets long segments.
            target_seconds = target_seconds or min(
                max(20 * seconds, _MIN_SEGMENT_SECONDS), _MAX_SEGMENT_SECONDS
            )
            rate = (self.step - start) / seconds
            # A masked block computes all its steps, so a shorter segment would take no less time.
            has_whole_blocks = self._plan.is_masked or rate * _MAX_SEGMENT_SECONDS >= block_length
            min_length = block_length if has_whole_blocks else 1
            length = max(min_length, min(int(rate * target_seconds), length * _MAX_SEGMENT_GROWTH))
            length = int(self._layout.all_reduce_max(length))
            yield

    def _run_segment(self, stop: int, records_start: bool = False) -> None:
        steps = self.steps._replace(start=self.step, stop=stop, records_start=records_start)
        carry, result = self._segment_function(self.carry, steps.to_arrays(), self._plan)
        scalars = result.step, result.row_count, carry.monitor.divergence_step, result.is_finished
        step, row_count, divergence_step, is_finished = map(np.asarray, scalars)
        if row_count.any():
            self.segment_rows.append(jax.tree.map(lambda v: _copy_rows(v, row_count), result.rows))
        # `carry` is assigned last, so that a valid carry implies a consistent loop.
        self.step, self._is_finished = int(step.max()), bool(is_finished.all())
        self.has_diverged, self.result, self.carry = bool(divergence_step.min() >= 0), result, carry


def _copy_rows(buffer: Any, row_count: np.ndarray) -> np.ndarray:
    """Copy the filled rows of `buffer` to the host, with any batch axis second."""
    return np.asarray(buffer).swapaxes(0, row_count.ndim)[: row_count.max()].copy()
