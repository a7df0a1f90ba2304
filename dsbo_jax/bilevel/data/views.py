"""Views of a source that change its samples: to entire batches, or to pairs with a key."""

import operator
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from .row_range import RowRange, wrap_key_data
from .shards import Shards, partition_pass
from .shuffles import draw_epoch_indices, permute_indices
from .source import (
    Batch,
    BatchDraw,
    BatchId,
    Groups,
    Source,
    UnboundedSource,
    derive_sample_keys,
)

# Each distinct shard size compiles another copy of the loss.
_MAX_DISTINCT_SIZES = 64


def group_into_batches(source: Source) -> Source:
    """Return a view of `source` in which each sample is a batch of rows without padding."""
    if isinstance(source, UnboundedSource):
        return _UnboundedBatches(source)
    if not isinstance(source, Shards):
        return source
    if source.batch_size:
        return _ShardBatches(source)
    if (size_count := len(set(source.static_sizes))) > _MAX_DISTINCT_SIZES:
        raise ValueError(
            "With batched=True and batch_size=None the loss is compiled for each shard size, but "
            f"the shards have {size_count:,} sizes and the limit is {_MAX_DISTINCT_SIZES}. "
            "Pass a batch_size."
        )
    return _FullShards(source)


def _delegate_attribute(name: str) -> Any:
    """Return a property that reads the attribute or method `name` of `self.source`."""
    return property(operator.attrgetter(f"source.{name}"))


class _View(Source):
    """The base of views, which are built from a source that is already on its devices."""

    source: Source
    agents: int | None = eqx.field(static=True, init=False)

    def __post_init__(self) -> None:
        self.agents = self.source.agents

    has_batched_samples = True
    is_random = _delegate_attribute("is_random")
    is_on_host = _delegate_attribute("is_on_host")
    padded_agent_count = _delegate_attribute("padded_agent_count")
    draw = _delegate_attribute("draw")
    draw_batch = _delegate_attribute("draw_batch")
    load_block = _delegate_attribute("load_block")
    count_deferrable_entries = _delegate_attribute("count_deferrable_entries")
    defer_rows = _delegate_attribute("defer_rows")
    get_indices = _delegate_attribute("get_indices")
    decode_sample = _delegate_attribute("decode_sample")
    count_batch_samples = _delegate_attribute("count_batch_samples")
    count_agent_samples = _delegate_attribute("count_agent_samples")
    check_can_average = _delegate_attribute("check_can_average")


class _UnboundedBatches(_View):
    """Consecutive samples of an unbounded source, grouped into batches."""

    rows_per_sample = _delegate_attribute("batch_size")

    def fetch(self, drawn: BatchDraw) -> Batch:
        return self._group_samples(self.source.fetch(drawn))

    def read_rows(self, rows: RowRange, agent_count: int) -> Batch:
        offset, count, size = (
            self.rows_per_sample * n for n in (rows.offset, rows.count, rows.size)
        )
        ungrouped = rows._replace(offset=offset, count=count, size=size)
        return self._group_samples(self.source.read_rows(ungrouped, agent_count))

    def _group_samples(self, batch: Any) -> Batch:
        size = self.rows_per_sample
        grouped = jax.tree.map(
            lambda v: v.reshape(len(v), v.shape[1] // size, size, *v.shape[2:]), batch
        )
        return grouped._replace(weights=grouped.weights.sum(axis=2))


class _ShardBatches(_View):
    """Batches of finite shards. A pass takes a fixed set in which all rows have equal weight.

    The rows are shuffled and grouped as `partition_pass` describes, so a loss that is a mean over
    rows is exact.
    """

    source: Shards

    rows_per_sample = _delegate_attribute("batch_size")
    length = _delegate_attribute("batches_per_pass")
    fixed_batch_count = _delegate_attribute("batches_per_pass")
    has_fixed_batches = True

    def fetch(self, drawn: BatchDraw) -> Batch:
        rows = jax.tree.map(lambda leaf: leaf[:, None], self.source.get_drawn_rows(drawn))
        return self._build_single_sample(rows, drawn)

    def select_epoch_batch(self, drawn: BatchDraw, batch_id: BatchId) -> BatchDraw:
        size, batch_counts = self.rows_per_sample, self._count_batches()[:, 0]
        regular_count, tail_size, tail_count = partition_pass(self._sizes, size)
        index = draw_epoch_indices(batch_id.epoch_key, batch_id.step, batch_counts, 1)
        tail_index = jnp.maximum(index - regular_count, 0)
        row = (index - tail_index) * size + tail_index * (tail_size // tail_count)
        return drawn._replace(indices=drawn.indices.at[:, :1].set(row))

    def fetch_fixed_batch(self, drawn: BatchDraw, agent_count: int) -> tuple[Array, Array, Batch]:
        size, row = self.rows_per_sample, drawn.indices[:, :1]
        regular_count, tail_size, tail_count = partition_pass(self._sizes, size)
        tail_row = row - regular_count * size
        tail_index = regular_count + tail_row // (tail_size // tail_count)
        batch_index = jnp.where(tail_row < 0, row // size, tail_index)
        indices, probabilities = self._locate_batches(batch_index)
        batch = self._build_single_sample(self.source.gather_rows(indices), drawn)
        return batch_index[:, 0], probabilities[:, 0], batch

    def read_rows(self, rows: RowRange, agent_count: int) -> Batch:
        indices, weights = self._select_rows(rows)
        samples = self.source.gather_rows(
            indices, lambda: self._select_rows(rows.advance_cyclically(self.length))[0]
        )
        key_data = self.source.derive_key_data(rows, agent_count)
        return self.source.build_batch(samples, weights, key_data)

    def count_samples(self, row_count: Any, agents: int) -> Any:
        return self.rows_per_sample * jnp.minimum(row_count, self._count_batches()[:agents]).sum()

    @property
    def _sizes(self) -> Int[Array, "agents 1"]:
        return jnp.asarray(self.source.sizes)[:, None]

    def _count_batches(self) -> Int[Array, "agents 1"]:
        regular_count, _, tail_count = partition_pass(self._sizes, self.rows_per_sample)
        return regular_count + tail_count

    def _build_single_sample(self, rows: Any, drawn: BatchDraw) -> Batch:
        key_data = None if drawn.key_data is None else drawn.key_data[:, :1]
        return self.source.build_batch(rows, jnp.ones((1, 1)), key_data)

    def _select_rows(self, rows: RowRange) -> tuple[Array, Array]:
        """Return the row indices and the weight of each batch in the chunk `rows`."""
        if rows.size is None:
            return self._locate_batches(rows.positions, rows.shuffle)
        batch_indices, weights = rows.select_stratified(self._count_batches()[:, 0])
        indices, fractions = self._locate_batches(batch_indices, rows.shuffle)
        return indices, weights * fractions * self._count_batches()

    def _locate_batches(self, batch_indices: Array, seed: Any = 0) -> tuple[Array, Array]:
        """Return the row indices of the batches `batch_indices`, and their weights in a pass."""
        size, sizes = self.rows_per_sample, self._sizes
        regular_count, tail_size, tail_count = partition_pass(sizes, size)
        batch_count = regular_count + tail_count
        tail_weights = (batch_indices < batch_count) * (tail_size // tail_count)
        weights = jnp.where(batch_indices < regular_count, size, tail_weights).astype(float) / sizes
        starts = jnp.minimum(batch_indices, batch_count)[..., None] * size
        positions = starts + jnp.arange(size)[None, None]
        tail_start = (regular_count * size)[..., None]
        wrapped = tail_start + (positions - tail_start) % tail_size[..., None]
        positions = jnp.where(positions < tail_start, positions, wrapped)
        return permute_indices(positions, sizes[..., None], jnp.uint32(seed)), weights


class _FullShards(_View):
    """All rows of an agent as one sample. Agents with equal shard sizes form a group."""

    source: Shards

    length = 1

    def draw(self, key: PRNGKeyArray, agent_count: int) -> BatchDraw:
        return BatchDraw(key_data=self.source.draw_key_data(key, agent_count, 1))

    def draw_batch(self, batch_id: BatchId, agent_count: int) -> BatchDraw:
        return self.draw(batch_id.batch_key, agent_count)

    def fetch(self, drawn: BatchDraw) -> Batch | Groups:
        shards, sizes = self.source, np.array(self.source.static_sizes)
        if sizes.min() == sizes.max():
            rows = jax.tree.map(lambda leaf: leaf[:, None], shards.rows)
            return shards.build_batch(rows, jnp.ones((1, 1)), drawn.key_data)

        def build_group(size: int) -> Batch:
            agents = np.flatnonzero(sizes == size)
            rows = jax.tree.map(lambda leaf: leaf[:, None], shards.gather_first_rows(agents, size))
            key_data = None if drawn.key_data is None else drawn.key_data[agents]
            return shards.build_batch(rows, jnp.ones((1, 1)), key_data, jnp.asarray(agents))

        return Groups(tuple(map(build_group, np.unique(sizes).tolist())))

    def read_rows(self, rows: RowRange, agent_count: int) -> Batch | Groups:
        size = 1 if rows.size is None else rows.size
        return jax.tree.map(
            lambda batch: batch._replace(weights=batch.weights / size),
            self.fetch(self.draw(jax.random.fold_in(rows.key, rows.offset), agent_count)),
            is_leaf=lambda node: isinstance(node, Batch),
        )

    def count_samples(self, row_count: Any, agents: int) -> Any:
        return self.count_batch_samples()


class KeyedView(_View):
    """Each sample as the pair (sample, key), for a model that has its own random generators.

    The keys are derived with the largest 32-bit integers, because sources use the smallest.
    """

    is_random = True
    has_batched_samples = _delegate_attribute("has_batched_samples")
    length = _delegate_attribute("length")
    rows_per_sample = _delegate_attribute("rows_per_sample")
    fixed_batch_count = _delegate_attribute("fixed_batch_count")
    has_fixed_batches = _delegate_attribute("has_fixed_batches")
    select_epoch_batch = _delegate_attribute("select_epoch_batch")
    count_samples = _delegate_attribute("count_samples")
    count_sample_lists = _delegate_attribute("count_sample_lists")

    def draw(self, key: PRNGKeyArray, agent_count: int) -> BatchDraw:
        return _add_model_key(self.source.draw(key, agent_count), key, agent_count)

    def draw_batch(self, batch_id: BatchId, agent_count: int) -> BatchDraw:
        drawn = self.source.draw_batch(batch_id, agent_count)
        return _add_model_key(drawn, batch_id.batch_key, agent_count)

    def fetch(self, drawn: BatchDraw) -> Batch | Groups:
        return _attach_drawn_keys(self.source.fetch(drawn), drawn)

    def fetch_fixed_batch(
        self, drawn: BatchDraw, agent_count: int
    ) -> tuple[Array, Array, Batch | Groups]:
        index, probability, batch = self.source.fetch_fixed_batch(drawn, agent_count)
        return index, probability, _attach_drawn_keys(batch, drawn)

    def read_rows(self, rows: RowRange, agent_count: int) -> Batch | Groups:
        def derive_keys(group_index: int, shape: tuple[int, ...]) -> Array:
            key = jax.random.fold_in(rows.key, np.uint32(2**32 - 1 - group_index))
            return wrap_key_data(rows._replace(key=key).derive_key_data(shape[0]))

        return _attach_keys(self.source.read_rows(rows, agent_count), derive_keys)

    def check_can_average(self, samples: int | None, key: PRNGKeyArray | None) -> None:
        self.source.check_can_average(samples, key)
        if key is None:
            raise ValueError("The model draws random numbers, but key is None. Pass key=.")


def _add_model_key(drawn: BatchDraw, key: PRNGKeyArray, agent_count: int) -> BatchDraw:
    key_data = jax.random.key_data(jax.random.fold_in(key, np.uint32(2**32 - 1)))
    return drawn._replace(model_key_data=jnp.broadcast_to(key_data, (agent_count, 2)))


def _attach_drawn_keys(batches: Batch | Groups, drawn: BatchDraw) -> Batch | Groups:
    key = wrap_key_data(drawn.model_key_data[0])
    return _attach_keys(
        batches, lambda index, shape: derive_sample_keys(jax.random.fold_in(key, index), *shape)
    )


def _attach_keys(batches: Batch | Groups, derive_keys: Callable[..., Array]) -> Batch | Groups:
    """Pair each sample of `batches` with its key from `derive_keys(group_index, weights_shape)`."""
    keyed = tuple(
        batch._replace(samples=(batch.samples, derive_keys(index, batch.weights.shape)))
        for index, batch in enumerate([batches] if isinstance(batches, Batch) else batches.batches)
    )
    return keyed[0] if isinstance(batches, Batch) else Groups(keyed)
