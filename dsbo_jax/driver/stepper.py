"""A run that the caller advances one step at a time."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from ..bilevel.problem import Problem
from ..common.branching import update_if
from ..common.checks import is_under_transformation, validate_type
from ..common.compilation import Compiled, Flattened
from ..common.costs import CostCounter
from ..common.devices import remove_padding
from ..common.explicit_axes import restore_explicit_axes
from ..common.vectors import take_rows
from ..networks import Network
from ..solvers import Solver
from .continuation import restore_carry
from .default_solver import choose_solver
from .divergence import CALIBRATION_STEPS
from .plan import BLOCK_LENGTH, count_batch_bytes
from .run import Carry, Metrics, Run
from .scan import HistoryRows, SegmentResult
from .solution import Solution, State, build_solution

# A call of a jitted step copies the prefetched random choices, so they must be small.
_MAX_PREFETCHED_BYTES = 2**16

_init_carry = Compiled(Run.init_carry)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StepperState:
    """The state of a `Stepper`: a pytree of arrays, flat so that a jitted call is cheap.

    Attributes:
        step: The number of steps taken, as an array.
    """

    step: Int[Array, ""]
    leaves: list[Array]
    structure: Any = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_pytree_node_class
class Stepper:
    """A run as a pure step function, for use in your own training loop.

    n calls of `step` give the solution of `solve(..., steps=n)`. A stepper is a pytree: pass it as
    an argument of `jax.jit` to keep large data from becoming constants of the executable.

    Args:
        problem: The problem to solve.
        network: The agents' communication graph.
        solver: The method and its step sizes. The default is chosen as `solve` does at step 0.
        key: The source of all randomness.
        metrics: Functions `fn(x, y)` by name, which `get_solution` evaluates.
        mesh: The devices to distribute the agents over.
    """

    def __init__(
        self,
        problem: Problem,
        network: Network,
        solver: Solver | None = None,
        *,
        key: PRNGKeyArray,
        metrics: Metrics | None = None,
        mesh: Mesh | None = None,
    ):
        solver = choose_solver(problem, network, mesh) if solver is None else solver
        self.run = Run.from_arguments(problem, network, solver, key, metrics, mesh)

    @functools.cached_property
    def flat_run(self) -> Any:
        """`run` as an argument of a compiled function, which no call needs to flatten."""
        return Flattened(self.run)

    def init(self, state: State | None = None) -> StepperState:
        """Return the state at step 0, or continue from `state`, the `.state` of a solution."""
        with self.run.layout.enter_mesh():
            initial = _init_state(self.create_carry(state), self.flat_run)
        return _restore_step_axes(initial)

    def step(self, state: StepperState) -> StepperState:
        """Return the state one step after `state`. The call is pure and can be transformed."""
        validate_type(state, StepperState, "state", "Get one from Stepper.init.")
        with self.run.layout.enter_mesh():
            state = _advance_state(state, self.flat_run)
        return _restore_step_axes(state)

    def get_solution(self, state: StepperState) -> Solution:
        """Return the solution at `state`. Its history has one row, and it never warns.

        Raises:
            DivergenceError: If the run has diverged. Under `jit` or `vmap`, `diverged` is set.
        """
        validate_type(state, StepperState, "state", "Get one from Stepper.init.")
        run = self.run
        with run.layout.enter_mesh():
            carry, result = _finalize_state(state, self.flat_run)
            step, rows = None, result.rows
            if not is_under_transformation():
                if (error := run.problem.get_data_error()) is not None:
                    raise error
                if carry.monitor.diverged:
                    variables = remove_padding(carry.variables)
                    raise carry.monitor.build_error(run.solver, variables, None)
                step, rows = int(result.step), jax.device_get(rows)
            solution = build_solution(run, carry, result, rows, step)
        return restore_explicit_axes(solution)

    def create_carry(self, state: State | None) -> Carry:
        """Return the carry of the compiled loop at step 0, or at `state`."""
        return _init_carry(self.flat_run) if state is None else restore_carry(state, self.run)

    def tree_flatten(self) -> tuple[tuple[Run], None]:
        return (self.run,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[Run]) -> "Stepper":
        stepper = object.__new__(cls)
        (stepper.run,) = children
        return stepper


class _Block(NamedTuple):
    """The random choices for the steps from `start` to `stop`, as a block of `solve` draws them."""

    start: Int[Array, ""]
    stop: Int[Array, ""]
    drawn: PyTree


def _restore_step_axes(state: StepperState) -> StepperState:
    return StepperState(restore_explicit_axes(state.step), state.leaves, state.structure)


def _choose_block_length(run: Run) -> int:
    # On an accelerator, the branch that draws a block would synchronize with the host.
    if run.layout.platform != "cpu":
        return 1
    return max(1, min(BLOCK_LENGTH, _MAX_PREFETCHED_BYTES // count_batch_bytes(run)[1]))


def _draw_block(run: Run, start: Array, length: int) -> _Block:
    stop = start + length
    stop = jnp.where(start < CALIBRATION_STEPS, jnp.minimum(stop, CALIBRATION_STEPS), stop)
    return _Block(start, stop, run.draw_block(start, stop, length))


def _flatten_state(run: Run, step: Array, carry: Carry, block: _Block | None) -> StepperState:
    contents = run.constrain_carry(carry), run.layout.constrain_replicated(block)
    return StepperState(run.layout.constrain_replicated(step), *jax.tree.flatten(contents))


@Compiled
def _init_state(carry: Carry, run: Run) -> StepperState:
    step, length = jnp.maximum(carry.monitor.last_valid_step, 0), _choose_block_length(run)
    return _flatten_state(run, step, carry, _draw_block(run, step, length) if length > 1 else None)


@Compiled
def _advance_state(state: StepperState, run: Run) -> StepperState:
    carry, block = remove_padding(state.structure.unflatten(state.leaves))
    t, counter = state.step, CostCounter()
    start, _, drawn = block or _draw_block(run, t, 1)
    drawn = jax.tree.map(lambda v: take_rows(v, t - start), drawn)
    advance = functools.partial(run.advance_state, carry.variables, carry.model_state, t, drawn)
    (variables, model_state), counts = counter.trace_body(advance, carry.counts)

    def finish_block(_: Any = None) -> Any:
        monitor = carry.monitor.update(run.solver, variables, t + 1)
        return monitor, block and _draw_block(run, t + 1, _choose_block_length(run))

    if block is None:
        monitor, block = finish_block()
    else:
        monitor, block = update_if(t + 1 == block.stop, finish_block, (carry.monitor, block))
    carry = Carry(variables, counter.add_static_costs(1, counts), monitor, model_state)
    return _flatten_state(run, t + 1, carry, block)


@Compiled
def _finalize_state(state: StepperState, run: Run) -> tuple[Carry, SegmentResult]:
    carry, _ = remove_padding(state.structure.unflatten(state.leaves))
    carry = carry._replace(monitor=carry.monitor.update(run.solver, carry.variables, state.step))
    metrics = run.with_model_state(carry.model_state).compute_metrics(carry.variables)
    rows = jax.tree.map(lambda v: v[None], HistoryRows.from_carry(carry, state.step, metrics))
    return run.constrain_carry(carry), SegmentResult.from_carry(run, carry, state.step, rows, 1)
