"""Variance reduction with a table of every batch's most recent direction."""

from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ...bilevel.oracle import LOWER, UPPER
from ...bilevel.problem import Problem
from ...common.trees import replace_fields
from ...common.vectors import take_rows
from ..parts import Estimator, Sampler, Vectors
from .recursive import check_finite_data

MAX_FLOATS = 2**31


class Table(NamedTuple):
    """One level's most recent term for each fixed batch, and the terms' mean over the rows."""

    terms: Float[Array, "agents batches entries"]
    mean: Float[Array, "agents entries"]


class Saga(Estimator):
    """SAGA: e = D_i - T_i + mean T, then T_i = D_i, with a table T for f and one for g, from 0.

    Each shard is partitioned into fixed batches, and each batch has a table row of the size of
    (x, y, z). It requires `Shards`, and is then exact with constant step sizes.

    Args:
        reshuffle: Whether each agent visits its batches in epochs, each in a new random order. If
            false, it draws a batch at random at each step.
    """

    # A table row is the concatenation of all variables.
    supports_blocks: ClassVar[bool] = False
    _batches: tuple[int, ...] = eqx.field(static=True, init=False)
    # The checkpoints of version 0.2 have no entry for this field.
    reshuffle: bool = eqx.field(static=True, metadata={"in_identity": False})

    def __init__(self, *, reshuffle: bool = False):
        self._batches, self.reshuffle = (), bool(reshuffle)

    @property
    def reshuffles_batches(self) -> bool:
        return self.reshuffle

    def for_problem(self, problem: Problem) -> Self:
        check_finite_data(problem, "Saga")
        batch_counts = tuple(data.fixed_batch_count for data in problem.sources)
        p, q = (space.entry_count for space in problem.spaces)
        if (float_count := (problem.agents or 1) * sum(batch_counts) * (p + 2 * q)) > MAX_FLOATS:
            raise ValueError(
                f"Saga's tables would hold {float_count:,} numbers, and the limit is "
                f"{MAX_FLOATS:,}. Increase batch_size, or use estimators.Sarah."
            )
        return replace_fields(self, _batches=batch_counts)

    def init(self, w: Vectors) -> tuple[Table, ...]:
        mean = jnp.zeros_like(_concatenate_vectors(w))
        return tuple(Table(jnp.repeat(mean[:, None], n, axis=1), mean) for n in self._batches)

    def __call__(self, w: Vectors, tables: Any, sampler: Sampler) -> tuple[Vectors, Any]:
        direction, t, oracle = sampler

        def update_table(level: int, term: Vectors) -> tuple[Array, Table]:
            (terms, mean), (batch_index, row_fraction) = tables[level], oracle.fixed_batch(level)
            change = _concatenate_vectors(term) - jax.vmap(take_rows)(terms, batch_index)
            terms = jax.vmap(_add_to_row)(terms, batch_index, change)
            weight = row_fraction[:, None].astype(mean.dtype)
            return mean + change, Table(terms, mean + weight * change)

        upper, upper_table = update_table(UPPER, direction.upper(w, t, oracle, "fixed"))
        lower, lower_table = update_table(LOWER, direction.lower(w, t, oracle, "fixed"))
        leaves, structure = jax.tree.flatten(w)
        ends = np.cumsum([leaf.shape[1] for leaf in leaves])[:-1]
        e = jax.tree.unflatten(structure, jnp.split(upper + lower, ends, axis=1))
        return e, (upper_table, lower_table)


def _add_to_row(rows: Array, index: Array, change: Array) -> Array:
    return rows.at[index].add(change, mode="promise_in_bounds", unique_indices=True)


def _concatenate_vectors(vectors: Vectors) -> Float[Array, "agents entries"]:
    return jnp.concatenate(jax.tree.leaves(vectors), axis=1)
