"""Choosing the block length and the form of the compiled loop for a device and a state size."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from ..bilevel.data.sparse import Table
from .run import Run

BLOCK_LENGTH = 100
# The memory for a block's random choices, and for its rows from the host.
_MAX_DRAWN_BYTES, _MAX_LOADED_BYTES = 2**22, 2**24
_SMALL_STATE_BYTES, _LIGHT_STATE_BYTES, _LARGE_STATE_BYTES = 2**16, 2**22, 2**25
# The samples of a step times the entries of x and y, up to which the step is launch-bound.
_MAX_LIGHT_WORK = 2**24
_MIN_STEPS_PER_SYNC = 50
# On an accelerator, heavier steps get masked blocks of about this length, if the last valid state
# is affordable as a third copy. A run discards about three blocks.
_HEAVY_BLOCK_LENGTH, _MAX_MASKED_STATE_BYTES = 20, 2**31
# A shorter record interval suggests a short run, for which the discarded steps would matter.
_MIN_MASKED_INTERVAL = 10
# Unrolling multiplies the compile time, which grows with the number of arrays in the state.
_MAX_UNROLLED_ARRAYS = 32
# The entries of x and y times an agent's samples, up to which rows count as narrow.
_MAX_NARROW_WORK = 2**7
# A CPU compiles a small loop as one kernel. A synchronous solver's inner loops then run on one
# core, and with a simulator take three times as long to compile.
_SEPARATE_KERNELS = (("xla_disable_hlo_passes", "small-while-loop-hoisting"),)
# A CPU's library kernels absorb the operations around a reduction, and are slow on short axes.
_NO_LIBRARY_KERNELS = (("xla_disable_hlo_passes", "dot-library-rewriter"),)


@dataclasses.dataclass(frozen=True)
class Plan:
    """The static parameters of a compiled loop.

    Attributes:
        block_length: The number of steps in a block.
        unroll: The number of unrolled steps, which share launches and do not copy the state.
        is_masked: Whether steps past the end are computed and discarded instead of skipped. On an
            accelerator a branch synchronizes with the host, which takes longer than a light step.
        blocks_per_sync: The number of blocks between two evaluations of the loop condition.
        always_records: Whether every block computes a record, which also avoids a branch.
        in_place_fields: The fields of the solver's state that a failed block does not restore.
        compiler_options: XLA options, for an executable that the host calls.
    """

    block_length: int
    unroll: int = 1
    is_masked: bool = False
    blocks_per_sync: int = 1
    always_records: bool = False
    in_place_fields: tuple[str, ...] = ()
    compiler_options: tuple[tuple[str, str], ...] = ()

    @classmethod
    def from_run(
        cls, run: Run, variables: Any, every: int, steps: int | None = None, is_exact: bool = False
    ) -> "Plan":
        """Choose the plan for a solver's state with the shapes of `variables`.

        Args:
            run: The run.
            variables: The solver's state, or its shapes.
            every: The number of steps between two records.
            steps: The static length of a run that may be differentiated. A gradient stores the
                state of each block and recomputes its steps, so blocks of sqrt(steps) steps take
                the least memory.
            is_exact: Whether to fit the blocks to `every`. No step is then skipped, but each value
                of `every` compiles.
        """
        byte_count, is_cpu = count_bytes(variables), run.layout.platform == "cpu"
        is_synchronous = run.solver.state_sharding.is_synchronous
        is_masked = not is_cpu and byte_count <= _LIGHT_STATE_BYTES and _has_light_steps(run)
        device_bytes = byte_count / run.layout.agent_axis_size
        is_large = device_bytes > _LARGE_STATE_BYTES
        if steps is not None:
            interval = max(1, min(every, steps))
            length = _divide_interval(interval, max(BLOCK_LENGTH, math.isqrt(steps)))
        elif is_large and run.solver.guarded_fields and not is_exact:
            return cls(1, in_place_fields=run.solver.guarded_fields)
        elif not (is_cpu or is_masked) and _can_mask_heavy_steps(run, device_bytes, every):
            length = _divide_interval(every, _HEAVY_BLOCK_LENGTH)
            unroll = 2 if len(jax.tree.leaves(variables)) <= _MAX_UNROLLED_ARRAYS else 1
            return cls(length, unroll, is_masked=True, always_records=length == every)
        elif is_large and not (is_synchronous or run.has_host_data):
            # A longer block would need a copy of the last valid state.
            length = 1
        elif is_masked or is_exact or (run.has_host_data and every < 5):
            length = _divide_interval(every, BLOCK_LENGTH)
        else:
            # Each length compiles separately, so there are few.
            length = BLOCK_LENGTH if every >= 50 else 10 if every >= 5 else 4 if every > 1 else 1

        is_small = byte_count <= _SMALL_STATE_BYTES and not is_synchronous
        if is_masked:
            return cls(
                length,
                unroll=1 if is_synchronous else 10 if is_small else 5,
                is_masked=True,
                blocks_per_sync=-(-_MIN_STEPS_PER_SYNC // length),
                always_records=length == every,
            )
        if is_synchronous:
            return cls(length, compiler_options=_SEPARATE_KERNELS if is_cpu else ())
        if is_small:
            return cls(length, 2 if length >= BLOCK_LENGTH else 1)
        options = _NO_LIBRARY_KERNELS if is_cpu and _has_narrow_rows(run) else ()
        return cls(length, compiler_options=options)

    def limit_memory(self, run: Run) -> "Plan":
        """Shorten the blocks if their random choices or host rows would exceed the limits."""
        drawn_bytes, loaded_bytes = count_batch_bytes(run)
        limit = max(1, min(_MAX_DRAWN_BYTES // drawn_bytes, _MAX_LOADED_BYTES // loaded_bytes))
        if self.block_length <= limit:
            return self
        step_count = min(self.blocks_per_sync * self.block_length, _MIN_STEPS_PER_SYNC)
        block_count = -(-step_count // limit) if self.is_masked else 1
        return dataclasses.replace(
            self, block_length=limit, blocks_per_sync=block_count, always_records=False
        )


def count_bytes(tree: PyTree) -> int:
    """Return the bytes in the arrays of `tree`, or 1 if there are none."""
    return max(1, sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree)))


def count_batch_bytes(run: Run) -> tuple[int, int]:
    """Return the bytes of one step's random choices, without and with any rows from the host."""
    drawn, loaded = jax.eval_shape(
        lambda t: (run.draw_step(t), run.draw_block(t, t, 1)), np.int32(0)
    )
    return count_bytes(drawn), count_bytes(loaded)


def _divide_interval(interval: int, length: int) -> int:
    """Return the length of equal blocks that cover `interval`: at least `length` if it fits."""
    return -(-interval // max(1, interval // length))


def _count_work(run: Run) -> int:
    """Return the samples of a step times the entries of x and y."""
    spaces, sources = run.problem.spaces, (run.problem.upper_data, run.problem.lower_data)
    entry_count = sum(space.entry_count for space in spaces)
    return entry_count * sum(data.count_batch_samples() for data in sources)


def _has_light_steps(run: Run) -> bool:
    return _count_work(run) <= _MAX_LIGHT_WORK and not run.has_host_data


def _has_narrow_rows(run: Run) -> bool:
    """Return whether a step is short reductions, with no dense product that is worth a library."""
    nodes = jax.tree.leaves(run.problem.lower_data, is_leaf=lambda node: isinstance(node, Table))
    is_sparse = any(isinstance(node, Table) for node in nodes)
    return is_sparse or _count_work(run) <= _MAX_NARROW_WORK * run.layout.agents


def _can_mask_heavy_steps(run: Run, device_bytes: float, every: int) -> bool:
    solver = run.solver
    has_branches = solver.state_sharding.is_synchronous or solver.guarded_fields
    is_affordable = device_bytes <= _MAX_MASKED_STATE_BYTES and every >= _MIN_MASKED_INTERVAL
    return is_affordable and not (has_branches or run.has_host_data)
