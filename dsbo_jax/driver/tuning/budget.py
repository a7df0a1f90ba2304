"""The number of steps that a budget of costs allows."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from ...common.branching import assume_no_derivative, is_true_in_any_run, select_tree
from ...common.compilation import Compiled, evaluate_shapes
from ...common.costs import CostCounter, Counts, decode_counts
from ...common.devices import remove_padding
from ..cell_runner import Cell, CellRunner
from ..chunks import RunBatch, start_loop
from ..host_loop import HostLoop
from ..plan import count_bytes
from ..run import Run
from ..scan import StepRange
from ..solve import MAX_STEPS

CostFunctions = dict[str, Callable[[Any], Any]]

# A run whose costs are constant for this many steps is assumed never to reach the budget.
_MAX_ZERO_COST_STEPS = 10_000
# Costs are compared in float32, whose rounding must not remove a step.
_RELATIVE_TOLERANCE = 5e-7


class Budget(NamedTuple):
    """The limit of each cost by name, the functions of derived costs, and a limit on the steps."""

    limits: dict[str, Any]
    cost_functions: CostFunctions
    max_steps: np.int32

    def compute_fractions(self, step: Any, counts: Counts) -> Array:
        """Return the fraction of each limit that is used at `step`, sorted by the costs' names."""
        row = {"step": step, **decode_counts(counts)}
        row |= {name: function(row) for name, function in self.cost_functions.items()}
        return jnp.array([row[name] / limit for name, limit in sorted(self.limits.items())], float)


class _Usage(NamedTuple):
    """A run's use of the budget, up to the step at which it exceeds a limit or finishes.

    Attributes:
        steps: The last step within the limits, or if none is exceeded the last step with a cost.
        fractions: The fraction of each limit that is used.
        is_finished: Whether the solver has ended the run.
    """

    steps: Any
    fractions: Any
    is_finished: Any

    @property
    def is_exceeded(self) -> Any:
        return (self.fractions > 1 + _RELATIVE_TOLERANCE).any(axis=-1)


@dataclasses.dataclass
class StepCounter:
    """Counts the steps that `budget` allows the cells of `runner`, within `memory` bytes."""

    runner: CellRunner
    budget: Budget
    memory: int
    _chunk_size: int = 0

    def count_steps(self, cells: list[Cell], seeds: list[int]) -> list[int | str]:
        """Return the steps that each of `cells` can take with all `seeds`, or why it takes none."""
        batch, run = self.runner.build_batch(cells, seeds), self.runner.run
        is_synchronous, run_count = run.solver.state_sharding.is_synchronous, len(batch.seeds)
        if not (self.budget.limits or is_synchronous):
            return [int(self.budget.max_steps)] * len(cells)
        with run.layout.enter_mesh():
            if not self._chunk_size:
                capacity = self.memory // (2 * count_bytes(evaluate_shapes(Run.init_carry, run)))
                self._chunk_size = 1 if is_synchronous else max(1, min(run_count, capacity))
            measure_usage = self._run_with_records if is_synchronous else _count_costs
            chunks = [
                measure_usage(batch.select_chunk(first, self._chunk_size), self.budget)
                for first in range(0, run_count, self._chunk_size)
            ]
        columns = (np.concatenate(v)[:run_count] for v in zip(*chunks, strict=True))
        usages = map(_Usage, *(np.split(column, len(cells)) for column in columns))
        return list(map(self._select_steps, usages))

    def _run_with_records(self, chunk: RunBatch, budget: Budget) -> _Usage:
        """Measure one run with the search's own executable.

        The costs of a synchronous solver depend on its variables, so `_count_costs` would compile
        the whole solver again.
        """

        def get_usage(loop: HostLoop) -> _Usage:
            fractions = budget.compute_fractions(loop.step, loop.carry.counts[0])
            usage = _Usage(loop.step, np.asarray(fractions), True)
            return usage._replace(steps=loop.step - usage.is_exceeded)

        last = int(budget.max_steps)
        steps = StepRange(0, last, last, 1, may_finish=True)
        loop = start_loop(chunk, steps, self.runner.plan_chunks(chunk, 1).loop)
        loop.run([lambda loop: get_usage(loop).is_exceeded], stops_at_records=True)
        return _Usage._make(np.expand_dims(value, 0) for value in get_usage(loop))

    def _select_steps(self, usage: _Usage) -> int | str:
        """Return the steps of a cell from the `usage` of each of its runs."""
        limits, max_steps = self.budget.limits, int(self.budget.max_steps)
        if not usage.is_exceeded.any():
            if max_steps < MAX_STEPS and not usage.is_finished.all():
                return max_steps
            if limits and not usage.fractions.any():
                return f"It uses no {' or '.join(limits)}. Choose another budget to include it."
            return max(1, int(usage.steps.max()))
        index = np.where(usage.is_exceeded, usage.steps, MAX_STEPS).argmin()
        fraction, name = max(zip(usage.fractions[index], sorted(limits), strict=True))
        return int(usage.steps[index]) or (
            f"One step uses {fraction * limits[name]:g} {name}, and the budget is "
            f"{limits[name]:g}. Raise the budget to include it."
        )


@Compiled
@assume_no_derivative()
def _count_costs(batch: RunBatch, budget: Budget) -> _Usage:
    """Step each run of `batch` until it exceeds `budget`, finishes, or stops incurring costs.

    No result depends on the variables unless the costs do, so XLA removes the solver's arithmetic.
    """

    def count_run_costs(run: Run) -> _Usage:
        def is_running(state: Any) -> Array:
            t, usage, *_ = state
            has_recent_cost = t - usage.steps < _MAX_ZERO_COST_STEPS
            return ~(usage.is_exceeded | usage.is_finished) & has_recent_cost

        def take_step(state: Any) -> Any:
            (t, usage, solver_state, counts), counter = state, CostCounter()
            drawn = jax.tree.map(lambda v: v[0], run.draw_block(t, t + 1, 1))
            solver_state, counts = counter.trace_body(
                lambda: run.advance_state(solver_state[0], solver_state[1], t, drawn), counts
            )
            counts = counter.add_static_costs(1, counts)
            is_finished = jnp.asarray(run.solver.get_status(solver_state[0]).is_finished)
            new = _Usage(usage.steps, budget.compute_fractions(t + 1, counts), is_finished)
            has_cost = (new.fractions > usage.fractions).any()
            new = new._replace(steps=jnp.where(has_cost, t + 1 - new.is_exceeded, usage.steps))
            return t + 1, select_tree(is_running(state), new, usage), solver_state, counts

        carry, zero = remove_padding(run.init_carry()), jnp.int32(0)
        usage = _Usage(zero, jnp.zeros(len(budget.limits)), jnp.bool_(False))
        return lax.while_loop(
            lambda state: is_true_in_any_run(is_running(state)) & (state[0] < budget.max_steps),
            take_step,
            (zero, usage, (carry.variables, carry.model_state), carry.counts),
        )[1]

    return batch.run.layout.constrain_replicated(batch.map_runs(count_run_costs))
