"""Finite data sets, one for each agent."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray, PyTree

from ...common.checks import validate_integer
from ...common.devices import Layout, device_mesh
from ...common.trees import replace_fields
from . import splits
from .row_range import RowRange, wrap_key_data
from .shuffles import draw_epoch_indices
from .source import Batch, BatchDraw, BatchId, Groups, derive_sample_keys
from .stacks import Stack, load_local_shards, stack_arrays, stack_partition, stack_shards
from .stored import DeferredRows, StoredRows
from .validation import validate_labels


class Shards(StoredRows):
    """The rows of each agent, from which batches are drawn uniformly.

    Args:
        rows: A list with one pytree of arrays for each agent, with rows on the leading axis. An
            array may be sparse, and agents may have different numbers of rows.
        batch_size: The number of rows that an agent draws for each batch. None uses every row.
        weights: "agents" weights all agents equally, as the paper does. "rows" weights all rows
            equally, so that the solution does not depend on the partition.
        keyed: Whether a sample is the pair (row, key), for losses with dropout.
        replace: Whether rows are drawn with replacement. If not, an agent iterates over its rows
            in epochs, each in a new random order.
        on_host: Whether the arrays, such as memmaps, stay on the host and are read on demand.

    Attributes:
        sizes: The number of rows of each agent.

    Examples:
        >>> shards = Shards([np.zeros((3, 2)), np.ones((5, 2))], batch_size=4)
        >>> shards.agents, shards.sizes.tolist()
        (2, [3, 5])
    """

    batch_size: int | None = eqx.field(static=True)
    keyed: bool = eqx.field(static=True)
    replace: bool = eqx.field(static=True)
    # Static because they determine shapes: the first without a batch size, the second with one.
    static_sizes: tuple[int, ...] = eqx.field(static=True)
    batches_per_pass: int = eqx.field(static=True)

    def __init__(
        self,
        rows: Sequence[PyTree] | Stack,
        batch_size: int | None = 1,
        *,
        weights: Literal["agents", "rows"] = "agents",
        keyed: bool = False,
        replace: bool = True,
        on_host: bool = False,
    ):
        if weights not in ("agents", "rows"):
            raise ValueError(f'weights must be "agents" or "rows", but is {weights!r}.')
        if on_host and batch_size is None:
            raise ValueError(
                "batch_size=None needs every row on the device, but on_host=True. "
                "Give a batch_size."
            )
        size = None if batch_size is None else validate_integer(batch_size, "batch_size")
        self.batch_size, self.keyed, self.replace = size, keyed, replace
        stack = rows if isinstance(rows, Stack) else stack_shards(rows, on_host)
        self._rows, self._segments, self._tables = stack.rows, stack.segments, stack.tables
        self._read, self._checksums, self._mesh = stack.read, stack.checksums, stack.mesh
        sizes = stack.sizes
        self.sizes, self.agents, self.max_shard_size = (
            sizes.astype(np.int32),
            len(sizes),
            int(sizes.max()),
        )
        self._agent_weights = sizes / sizes.mean() if weights == "rows" else np.ones(len(sizes))
        self.static_sizes = () if size else tuple(sizes.tolist())
        regular_count, _, tail_count = partition_pass(sizes, size or 1)
        self.batches_per_pass = int(np.max(regular_count + tail_count)) if size else 1

    @classmethod
    def stacked(cls, rows: PyTree, batch_size: int | None = 1, **options: Any) -> Self:
        """Create equal shards from `rows`, whose arrays have the shape (agents, rows, ...)."""
        if not options.get("on_host"):
            return cls(stack_arrays(rows), batch_size, **options)
        leaves, structure = jax.tree.flatten(rows)
        shards = [jax.tree.unflatten(structure, arrays) for arrays in zip(*leaves, strict=True)]
        return cls(shards, batch_size, **options)

    @classmethod
    def dealt(
        cls, data: PyTree, parts: splits.Parts, batch_size: int | None = 1, **options: Any
    ) -> Self:
        """Give agent k the rows `parts[k]` of `data`. `weights` defaults to "rows"."""
        return cls._from_partition(data, lambda _: parts, batch_size, options)

    @classmethod
    def split(
        cls, data: PyTree, agents: int, batch_size: int | None = 1, *, seed: int = 0, **options: Any
    ) -> Self:
        """Partition `data` among `agents` with `splits.at_random`. `weights` defaults to "rows"."""
        return cls._from_partition(
            data, lambda row_count: splits.at_random(row_count, agents, seed), batch_size, options
        )

    @classmethod
    def by_label(
        cls,
        data: PyTree,
        labels: ArrayLike,
        agents: int,
        batch_size: int | None = 1,
        **options: Any,
    ) -> Self:
        """Partition `data` with `splits.by_label`, so that most `agents` have one of the `labels`.

        `weights` defaults to "rows".
        """

        def partition_rows(row_count: int) -> splits.Parts:
            return splits.by_label(validate_labels(labels, data, row_count), agents)

        return cls._from_partition(data, partition_rows, batch_size, options)

    @classmethod
    def dirichlet(
        cls,
        data: PyTree,
        labels: ArrayLike,
        agents: int,
        batch_size: int | None = 1,
        *,
        concentration: float = 0.5,
        seed: int = 0,
        **options: Any,
    ) -> Self:
        """Partition `data` among `agents` by its `labels`, with `splits.dirichlet`.

        `weights` defaults to "rows".
        """

        def partition_rows(row_count: int) -> splits.Parts:
            label_sets = [validate_labels(labels, data, row_count)]
            return splits.dirichlet(label_sets, agents, concentration, seed)[0]

        return cls._from_partition(data, partition_rows, batch_size, options)

    @classmethod
    def local(
        cls,
        load: Callable[[int], PyTree],
        agents: int,
        mesh: Mesh | None = None,
        batch_size: int | None = 1,
        **options: Any,
    ) -> Self:
        """Create shards on several hosts. Each process calls `load(k)` only for its own agents.

        A process whose devices hold only padding loads the last agent. Every process must make
        this call. With `mesh=None`, the agents are distributed over all devices.
        """
        if options.get("on_host"):
            raise ValueError(
                "Shards.local stores the rows on their devices, but on_host=True. Omit on_host."
            )
        layout = Layout.from_mesh(mesh or device_mesh(), validate_integer(agents, "agents"))
        return cls(load_local_shards(load, layout), batch_size, **options)

    @classmethod
    def _from_partition(
        cls,
        data: PyTree,
        partition_rows: Callable[[int], splits.Parts],
        batch_size: int | None,
        options: dict[str, Any],
    ) -> Self:
        stack = stack_partition(data, partition_rows, options.get("on_host", False))
        return cls(stack, batch_size, **{"weights": "rows", **options})

    def numbered(self) -> Self:
        """Return shards in which each row is the pair (row, its index in its agent's shard)."""
        indices = np.tile(np.arange(self.length, dtype=np.int32), (self._list_count, 1))
        if (segments := self._segments) is not None:
            starts = self.length * np.arange(self._list_count) - segments.offsets[segments.agents]
            indices = (indices % segments.lengths[:, None] + starts[:, None]).astype(np.int32)
        return replace_fields(self, _rows=(self._rows, indices))

    @property
    def is_random(self) -> bool:
        return self.keyed

    @property
    def fixed_batch_count(self) -> int:
        return -(-self.max_shard_size // (self.batch_size or self.max_shard_size))

    def draw(self, key: PRNGKeyArray, agent_count: int) -> BatchDraw:
        if not self.batch_size:
            return BatchDraw(key_data=self.draw_key_data(key, self._list_count, self.length))
        key_data = jax.random.key_data(derive_sample_keys(key, agent_count, self.batch_size))
        # One remainder has a bias of sizes / 2^32 toward low indices; a sum of two, its square.
        sizes = jnp.asarray(self.sizes, jnp.uint32)[:, None]
        total = jax.lax.rem(key_data[..., 0], sizes) + jax.lax.rem(key_data[..., 1], sizes)
        indices = jnp.where(total < sizes, total, total - sizes).astype(jnp.int32)
        return BatchDraw(indices, key_data if self.keyed else None)

    def draw_batch(self, batch_id: BatchId, agent_count: int) -> BatchDraw:
        drawn = self.draw(batch_id.batch_key, agent_count)
        if self.replace or not self.batch_size:
            return drawn
        indices = draw_epoch_indices(batch_id.epoch_key, batch_id.step, self.sizes, self.batch_size)
        return drawn._replace(indices=indices)

    def select_epoch_batch(self, drawn: BatchDraw, batch_id: BatchId) -> BatchDraw:
        if not (size := self.batch_size):
            return drawn
        index = draw_epoch_indices(batch_id.epoch_key, batch_id.step, -(-self.sizes // size), 1)
        # The first row selects the fixed batch.
        return drawn._replace(indices=drawn.indices.at[:, :1].set(index * size))

    def load_block(self, drawn: BatchDraw, draw_next: Callable[[], BatchDraw]) -> BatchDraw:
        if not self.is_on_host:
            return drawn
        gather = jax.vmap(self._gather_stored)
        rows = self._read_host_rows(gather(drawn.indices), lambda: gather(draw_next().indices))
        return drawn._replace(rows=rows)

    def count_deferrable_entries(self) -> int:
        row_size = sum(math.prod(leaf.shape[2:]) for leaf in jax.tree.leaves(self._rows))
        # A subclass may override the methods that deferred rows bypass.
        is_supported = type(self) is Shards and not self.is_on_host
        return row_size * (self.batch_size or 0) if is_supported else 0

    def defer_rows(self, drawn: BatchDraw) -> BatchDraw:
        return drawn._replace(rows=DeferredRows(self._offsets[:, None] + drawn.indices))

    def fetch(self, drawn: BatchDraw) -> Batch:
        if drawn.indices is None:
            return self._build_list_batch(self._rows, jnp.arange(self.length), 0, drawn.key_data)
        weights = jnp.full(drawn.indices.shape, 1 / drawn.indices.shape[1])
        return self.build_batch(self.get_drawn_rows(drawn), weights, drawn.key_data)

    def fetch_fixed_batch(
        self, drawn: BatchDraw, agent_count: int
    ) -> tuple[Array, Array, Batch | Groups]:
        if not (size := self.batch_size):
            return super().fetch_fixed_batch(drawn, agent_count)
        # Select the batch that contains a random row. The last batch may have fewer rows.
        batch_index, sizes = drawn.indices[:, :1] // size, self.sizes[:, None]
        indices = batch_index * size + jnp.arange(size, dtype=jnp.int32)[None]
        row_count = jnp.minimum(size, sizes - batch_index * size).astype(float)
        rows = self.gather_rows(jnp.minimum(indices, sizes - 1))
        batch = self.build_batch(rows, (indices < sizes) / row_count, drawn.key_data)
        return batch_index[:, 0], (row_count / sizes)[:, 0], batch

    def read_rows(self, rows: RowRange, agent_count: int) -> Batch:
        if rows.size is not None:
            indices, weights = rows.select_stratified(self.sizes)
            key_data = self.derive_key_data(rows, agent_count)
            return self.build_batch(self.gather_rows(indices), weights, key_data)

        def slice_rows(chunk: RowRange) -> PyTree:
            return jax.tree.map(
                lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, chunk.offset, chunk.count, axis=1),
                self._rows,
            )

        samples = self._read_host_rows(
            self._rows if rows.count == self.length else slice_rows(rows),
            lambda: slice_rows(rows.advance_cyclically(self.length)),
        )
        # The last chunk is shifted back to fit. The rows that it then repeats get the weight 0.
        clamped = rows._replace(offset=jnp.minimum(rows.offset, self.length - rows.count))
        key_data = self.derive_key_data(clamped, self._list_count)
        return self._build_list_batch(samples, clamped.positions[0], rows.offset, key_data)

    def get_indices(self, drawn: BatchDraw) -> Int[Array, "agents batch"]:
        return self._get_padded_indices() if drawn.indices is None else drawn.indices

    def count_batch_samples(self) -> int:
        return self.agents * self.batch_size if self.batch_size else sum(self.static_sizes)

    def count_agent_samples(self, is_full_pass: bool) -> Any:
        return self.sizes if is_full_pass or not self.batch_size else self.batch_size

    def count_samples(self, row_count: Any, agents: int) -> Any:
        return jnp.minimum(row_count, self.sizes[:agents]).sum()

    def check_can_average(self, samples: int | None, key: PRNGKeyArray | None) -> None:
        if self.keyed and key is None:
            raise ValueError("keyed=True makes the loss random, but key is None. Pass key=.")

    def get_drawn_rows(self, drawn: BatchDraw) -> PyTree:
        """Return the rows that `drawn` selects."""
        return self.gather_rows(drawn.indices) if drawn.rows is None else drawn.rows

    def draw_key_data(self, key: PRNGKeyArray, list_count: int, row_count: int) -> Array | None:
        """Return the integers of `list_count` by `row_count` keys, or None unless `keyed`."""
        if not self.keyed:
            return None
        return jax.random.key_data(derive_sample_keys(key, list_count, row_count))

    def derive_key_data(self, rows: RowRange, list_count: int) -> Array | None:
        """Return the integers of the key of each row in `rows`, or None unless `keyed`."""
        return rows.derive_key_data(list_count) if self.keyed else None

    def build_batch(
        self, rows: PyTree, weights: Array, key_data: Array | None, agent_indices: Any = None
    ) -> Batch:
        """Return the batch of `rows` and their keys, with `weights` scaled by the agent weights."""
        scales: Any = self._agent_weights
        scales = scales if agent_indices is None else jnp.asarray(scales)[agent_indices]
        samples = rows if key_data is None else (rows, wrap_key_data(key_data))
        return Batch(samples, scales[:, None] * weights, agent_indices)

    def _build_list_batch(
        self, rows: PyTree, positions: Int[Array, " batch"], start: Any, key_data: Array | None
    ) -> Batch:
        """Return the batch of `rows`, which are at `positions` in every stored list.

        Padding and positions before `start` get the weight 0.
        """
        lengths = sizes = jnp.asarray(self.sizes)
        agent_indices = None
        if self._segments is not None:
            agent_indices = jnp.asarray(self._segments.agents)
            lengths, sizes = self._segments.lengths, sizes[agent_indices]
        is_used = (start <= positions[None]) & (positions[None] < lengths[:, None])
        weights = is_used / sizes.astype(float)[:, None]
        return self.build_batch(rows, weights, key_data, agent_indices)


def partition_pass(sizes: Any, batch_size: int) -> tuple[Any, Any, Any]:
    """Partition shards of `sizes` rows into full batches in which all rows have equal weight.

    The last full batch and the remaining rows form the tail, which is repeated cyclically until
    it fills an integer number of batches.

    Returns:
        The number of batches before the tail, the rows in the tail, and the batches of the tail.
    """
    regular_count = (sizes // batch_size - 1).clip(min=0)
    tail_size = sizes - regular_count * batch_size
    gcd = np.gcd if isinstance(sizes, np.ndarray) else jnp.gcd
    return regular_count, tail_size, tail_size // gcd(tail_size, batch_size)
