"""Recursive variance reduction: the estimate is updated by the change of one batch's direction."""

from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int
from optax import tree

from ...bilevel.problem import Problem
from ...common.checks import validate_integer
from ...common.trees import replace_fields
from ...schedules import Schedule, Setting, as_schedule
from ..parts import Estimator, Sampler, Vectors, scale_vectors


class Memory(NamedTuple):
    """The previous estimate, the point w at which it was computed, and whether one exists."""

    estimate: Vectors
    point: Vectors
    has_begun: Bool[Array, " agents"]


class _Recursive(Estimator):
    def init(self, w: Vectors) -> Memory:
        return Memory(tree.zeros_like(w), w, jnp.zeros(len(jax.tree.leaves(w)[0]), bool))


class Storm(_Recursive):
    """STORM: e+ = D(w) + (1 - b)(e - D(w_previous)), with one batch at both points, from e = D.

    Args:
        averaging: b, a number or a schedule, at most 1.
    """

    averaging: Schedule

    def __init__(self, averaging: Setting = 0.1):
        self.averaging = as_schedule(averaging, "averaging", most=1)

    def __call__(self, w: Vectors, memory: Memory, sampler: Sampler) -> tuple[Vectors, Memory]:
        e = _update_estimate(w, memory, 1 - self.averaging(sampler.t), sampler)
        return e, Memory(e, w, jnp.ones_like(memory.has_begun))


class Sarah(_Recursive):
    """SARAH: e+ = e + D(w) - D(w_previous), except that every `period` steps e is D on all rows.

    It requires `Shards`, and is then exact with constant step sizes.

    Args:
        period: The default is half an epoch: half the number of batches in the largest upper shard
            and the largest lower shard together.
    """

    # The checkpoints of version 0.2 store the default period as 100.
    period: Int[np.ndarray, ""] | None = eqx.field(metadata={"identity_default": np.int32(100)})

    def __init__(self, period: int | None = None):
        self.period = (
            None if period is None else np.asarray(validate_integer(period, "period"), np.int32)
        )

    def for_problem(self, problem: Problem) -> Self:
        check_finite_data(problem, "Sarah")
        if self.period is not None:
            return self
        batch_count = problem.upper_data.fixed_batch_count + problem.lower_data.fixed_batch_count
        return replace_fields(self, period=np.asarray(batch_count // 2, np.int32))

    def __call__(self, w: Vectors, memory: Memory, sampler: Sampler) -> tuple[Vectors, Memory]:
        assert self.period is not None, "for_problem sets the default period."
        e = jax.lax.cond(
            sampler.t % self.period == 0,
            lambda: sampler(w, "all"),
            lambda: _update_estimate(w, memory, 1.0, sampler),
        )
        return e, Memory(e, w, jnp.ones_like(memory.has_begun))


def _update_estimate(w: Vectors, memory: Memory, momentum: Any, sampler: Sampler) -> Vectors:
    """Return D(w) + momentum (e - D(w_previous)), with both terms on the same batch."""
    direction = sampler(w)
    correction = tree.sub(memory.estimate, sampler(memory.point))
    return tree.add(direction, scale_vectors(momentum * memory.has_begun, correction))


def check_finite_data(problem: Problem, estimator_name: str) -> None:
    """Raise ValueError, naming `estimator_name`, if a source of `problem` has no finite length."""
    for name, data in zip(("upper_data", "lower_data"), problem.sources, strict=True):
        if data.length is None:
            raise ValueError(
                f"{estimator_name} reads the same rows repeatedly, so it needs Shards, but {name} "
                f"is a {type(data).__name__} with no finite length. Use estimators.Storm."
            )
