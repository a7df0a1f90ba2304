"""Sums over one level's rows, in chunks that fit the device's memory."""

import copy
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from ..common.consensus import ConsensusVector
from ..common.devices import Layout
from ..common.vectors import Vector, get_agent_mask
from .data.row_range import RowRange
from .data.source import Batch, Groups
from .losses import Level
from .programs import estimate_floats_per_row

# On a CPU a chunk stays in the last-level cache, which makes a pass up to 1.5 times faster.
# Rows on the host come in chunks of this size on any device, so that reads overlap computation.
HOST_CHUNK_FLOATS = 2**21
# An accelerator's chunk takes this fraction of its memory. Derivatives need about 16 times more.
_DEVICE_MEMORY_FRACTION = 1 / 64
# The memory of an accelerator that reports none, as when a program is compiled without the card.
_ASSUMED_DEVICE_BYTES = 2**34
# An accelerator computes this many floats in about the time of one kernel launch.
_LAUNCH_FLOATS = 2**18


def get_chunk_floats(layout: Layout) -> int:
    """Return the floats of rows that one chunk may hold, on all devices of `layout` together."""
    if layout.platform == "cpu":
        return HOST_CHUNK_FLOATS
    statistics = jax.local_devices()[0].memory_stats() or {}
    device_bytes = statistics.get("bytes_limit", _ASSUMED_DEVICE_BYTES)
    # Rounded, so that processes whose free memory differs a little compile the same program.
    return layout.agent_axis_size * 2 ** (
        int(device_bytes * _DEVICE_MEMORY_FRACTION / 4).bit_length() - 1
    )


class ChunkReader:
    """Reads a sample of one level's rows. At first the sample is all rows.

    Args:
        level: The loss and its data.
        layout: The placement of the agents on devices.
        key: The randomness of simulated and keyed samples.
        sample_count: The samples of each agent that are drawn from an unbounded source.

    Attributes:
        row_floats: The floats in one row of every agent, the measure of the work on it.
        rows: The first chunk of the sample.
    """

    def __init__(self, level: Level, layout: Layout, key: PRNGKeyArray, sample_count: int = 1):
        self.level, self.layout, data = level, layout, level.data
        self.row_floats = data.count_sample_lists(layout.agents) * estimate_floats_per_row(level)
        size = None if data.length else -(-sample_count // data.rows_per_sample)
        self._key = jax.random.fold_in(key, level.name == "lower")
        self.rows = RowRange(self._key, 0, self._choose_chunk_rows(size or data.length or 1), size)

    def select_sample(
        self, sample_id: Any, size: Any = None, min_size: int | None = None, copy_count: int = 1
    ) -> Self:
        """Return a reader of another sample.

        Args:
            sample_id: Selects one of many independent samples. None keeps the sample.
            size: The rows of the sample for each agent, which may be traced. None keeps the size.
            min_size: The minimum value of a traced `size`.
            copy_count: The vectors that a product is taken with at once.
        """
        reader, data = copy.copy(self), self.level.data
        rows = self.rows
        if sample_id is not None:
            rows = rows._replace(key=jax.random.fold_in(self._key, sample_id), shuffle=sample_id)
        if size is not None:
            rows = rows._replace(size=size, allows_repeats=data.is_random)
        if min_size is not None and self.layout.platform != "cpu" and not data.is_on_host:
            min_size = max(min_size, _LAUNCH_FLOATS // self.row_floats)
        row_count = min_size or rows.size or data.length or 1
        if size is not None or copy_count > 1:
            rows = rows._replace(count=self._choose_chunk_rows(row_count, copy_count))
        reader.rows = rows
        return reader

    def limit_sample(self, max_size: int, copy_count: int) -> Self:
        """Return a reader of at most `max_size` rows an agent, for blocks of `copy_count`."""
        rows, size = self.rows, self.size
        if isinstance(size, int) and self.level.data.length:
            smaller_size = max_size if max_size < size else rows.size
            return self.select_sample(None, smaller_size, copy_count=copy_count)
        # The chunks stay the same, because a loader gives new rows for each distinct chunk.
        reader, max_size = copy.copy(self), -(-max_size // rows.count) * rows.count
        limit: Any = min if isinstance(size, int) else jnp.minimum
        reader.rows = rows._replace(size=limit(size, max_size))
        return reader

    @property
    def size(self) -> Any:
        """The rows in the largest agent's sample."""
        return self.level.data.length if self.rows.size is None else self.rows.size

    @property
    def chunk_count(self) -> Any:
        """The chunks in a pass. It is an `int` unless the size is traced."""
        return -(-self.size // self.rows.count)

    def count_samples(self) -> Any:
        """Return the samples that all agents together read in a pass."""
        data, agents = self.level.data, self.layout.agents
        if self.rows.allows_repeats and data.length:
            return self.size * data.count_samples(1, agents)
        return data.count_samples(2**31 - 1 if self.rows.size is None else self.size, agents)

    def read_chunk(self, index: Any) -> Batch | Groups:
        """Return chunk number `index`."""
        rows = self.rows._replace(offset=index * self.rows.count)
        batch = self.level.data.read_rows(rows, self.layout.padded_agent_count)
        return batch if isinstance(batch, Groups) else self.layout.constrain_by_agent(batch)

    def sum_chunks(self, function: Callable[[Any], Any]) -> Any:
        """Return the sum of `function` over the chunks. Its derivative needs a chunk's memory."""
        count = self.chunk_count
        if isinstance(count, int) and count == 1:
            return function(self.read_chunk(0))
        evaluate_chunk = jax.checkpoint(lambda index: function(self.read_chunk(index)))

        def add_chunk(index: Array, total: Any) -> Any:
            return jax.tree.map(jnp.add, total, evaluate_chunk(jnp.int32(index)))

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(evaluate_chunk, jnp.int32(0)))
        return lax.fori_loop(0, count, add_chunk, zeros)

    def compute_loss(
        self, x: ConsensusVector, y: ConsensusVector, batch: Batch | Groups
    ) -> tuple[Array, Array]:
        """Return a chunk's terms of the agents' mean loss, and of the mean of its magnitude."""

        def sum_losses(private_x: Any, private_y: Any, batch: Batch) -> tuple[Array, Array]:
            point = Vector(x.shared, private_x), Vector(y.shared, private_y)
            losses = self.level.compute_sample_losses(*point, batch)
            return losses.sum(), jnp.abs(losses).sum()

        agents, has_private = self.layout.agents, x.private is not None or y.private is not None
        is_stored = self.level.data.length is not None and self.layout.mesh is None
        if isinstance(batch, Batch) and is_stored and not has_private:
            # With agents and rows on one axis, products need no transposed copy of the chunk.
            merge_axes = functools.partial(lax.collapse, start_dimension=0, stop_dimension=2)
            sums = sum_losses(None, None, jax.tree.map(merge_axes, Batch(*batch[:2])))
        else:
            sums = batch.map_agents(
                sum_losses, self.layout.padded_agent_count, x.private, y.private
            )
        if self.layout.padded_agent_count > agents:
            sums = jax.tree.map(lambda v: jnp.where(get_agent_mask(v, agents), v, 0), sums)
        return sums[0].sum() / agents, sums[1].sum() / agents

    def _choose_chunk_rows(self, row_count: int, copy_count: int = 1) -> int:
        """Return the rows in a chunk that cuts `row_count` rows evenly and fits the memory."""
        data = self.level.data
        floats = HOST_CHUNK_FLOATS if data.is_on_host else get_chunk_floats(self.layout)
        # Each chunk also reads x and y whole, which must not outweigh its rows.
        variable_floats = sum(space.size(private=False) for space in self.level.spaces)
        max_rows = max(1, max(floats // copy_count, variable_floats) // self.row_floats)
        return 1 if data.length == 1 else -(-row_count // -(-row_count // max_rows))
