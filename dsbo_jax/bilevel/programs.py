"""The jaxpr of a problem's loss, and an estimate of its work per row."""

import dataclasses
import math
from typing import Any

import jax
from jax.extend import core

from ..common.checks import create_key
from ..common.jaxprs import walk_equations
from ..common.vectors import Vector
from .data.row_range import RowRange
from .data.sparse import is_sparse
from .losses import Level

# Identifies the row axis in a jaxpr, since no axis of a model is likely to have this length.
_PROBE_ROW_COUNT = 1009


def trace_loss(level: Level, row_count: int) -> core.Jaxpr:
    """Return the jaxpr of one agent's loss on `row_count` rows, with inputs x, y and the batch."""

    def read_batch() -> Any:
        rows = RowRange(create_key(), 0, row_count, size=row_count, allows_repeats=True)
        return level.data.read_rows(rows, level.data.padded_agent_count).select_first_agent()

    return jax.make_jaxpr(level.compute_agent_loss)(
        *_create_zeros(level), jax.eval_shape(read_batch)
    )


def supports_forward_mode(level: Level) -> bool:
    """Return whether the loss of `level` is free of `custom_vjp`, which needs reverse mode."""
    equations = walk_equations(trace_loss(level, 1).eqns)
    return not any(equation.primitive.name == "custom_vjp_call" for equation in equations)


def estimate_floats_per_row(level: Level) -> int:
    """Return the floats in a row of `level`, or if more an eighth of the loss's intermediates."""
    # The estimate must be the same on all platforms, and the CPU rewrite has most intermediates.
    jaxpr = trace_loss(dataclasses.replace(level, is_on_cpu=True), _PROBE_ROW_COUNT)
    outputs: list[Any] = [v for equation in walk_equations(jaxpr.eqns) for v in equation.outvars]
    shapes = [v.aval.shape for v in outputs]
    intermediate_size = sum(math.prod(shape) for shape in shapes if _PROBE_ROW_COUNT in shape)
    batch_size = sum(v.size for v in jaxpr.in_avals[len(jax.tree.leaves(_create_zeros(level))) :])
    sample = jax.tree.leaves(level.data.get_sample_shapes(), is_leaf=is_sparse)
    sparse_size = sum(2 * v.table.row_length * v.spans.starts.size for v in sample if is_sparse(v))
    return max(1, max(batch_size, intermediate_size // 8) // _PROBE_ROW_COUNT) + sparse_size


def _create_zeros(level: Level) -> list[Vector]:
    return [space.zeros() for space in level.spaces]
