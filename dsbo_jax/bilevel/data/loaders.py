"""Samples from Python iterators, such as the data loaders of Grain and PyTorch."""

import collections
import itertools
import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, PRNGKeyArray, PyTree

from ...common.checks import validate_integer
from .epoch_reader import EpochReader
from .host import call_host, get_batch_shapes
from .row_range import RowRange
from .source import Batch, BatchDraw, UnboundedSource
from .validation import validate_arrays

_PREFETCH_BYTES, _MAX_PREFETCHED_BATCHES = 2**24, 64
# The capacity of the cache for the batches of recent steps.
_STEP_CACHE_BYTES = 2**26
# The memory of the Python objects of one cache entry.
_ENTRY_OVERHEAD_BYTES = 1000
_INSTANCE_IDS = itertools.count()


class Loaders(UnboundedSource):
    """An iterable for each agent, from which a thread prefetches batches.

    An item is a pytree of arrays with any number of rows on the first axis, as a loader yields it.
    A loader that ends is restarted. Its rows are treated as independent samples, so it must
    shuffle.

    Args:
        loaders: A list with one iterable for each agent.
        batch_size: The number of rows that an agent takes for each batch.
        memory: The bytes of rows that are cached for `evaluate` and the default solver, which pass
            over a sample many times.
    """

    _read: Partial
    # Makes the jaxpr and the fingerprint of a problem depend on the instance.
    _instance_id: np.ndarray

    def __init__(
        self,
        loaders: "Sequence[Iterable[PyTree]] | _RowServer",
        batch_size: int,
        *,
        memory: int = 2**30,
    ):
        self.batch_size = validate_integer(batch_size, "batch_size")
        if not isinstance(loaders, _RowServer):
            if not isinstance(loaders, list | tuple) or not loaders:
                raise ValueError(
                    "loaders must be a nonempty list with one iterable for each agent, but is "
                    f"{loaders!r:.40}. For one loader, use Loaders.split."
                )
            names = [f"agent {agent}'s loader" for agent in range(len(loaders))]
            readers = list(map(_create_reader, loaders, names))
            per_agent = map(_generate_batches, readers, names, itertools.repeat(self.batch_size))
            loaders = _RowServer(map(_stack_batches, zip(*per_agent, strict=True)), memory, readers)
        self.agents, self._read = loaders.agents, Partial(loaders.read_rows)
        self._instance_id = np.array([next(_INSTANCE_IDS)], np.int32)

    @classmethod
    def split(
        cls, loader: Iterable[PyTree], agents: int, batch_size: int, *, memory: int = 2**30
    ) -> Self:
        """Distribute the rows of `loader` to `agents` agents in turn, `batch_size` at a time."""
        shape = validate_integer(agents, "agents"), validate_integer(batch_size, "batch_size")
        reader = _create_reader(loader, "the loader")
        batches = (
            jax.tree.map(lambda v: v.reshape(shape + v.shape[1:]), rows)
            for rows in _generate_batches(reader, "the loader", math.prod(shape))
        )
        return cls(_RowServer(batches, memory, [reader]), batch_size)

    @property
    def is_on_host(self) -> bool:
        return True

    def draw(self, key: PRNGKeyArray, agent_count: int) -> BatchDraw:
        return BatchDraw(key_data=jnp.broadcast_to(jax.random.key_data(key), (agent_count, 2)))

    def fetch(self, drawn: BatchDraw) -> Batch:
        key_data = drawn.key_data
        return self._request_rows(key_data[0], self.batch_size, len(key_data), is_chunk=False)

    def read_rows(self, rows: RowRange, agent_count: int) -> Batch:
        key_data = jax.random.key_data(jax.random.fold_in(rows.key, rows.offset))
        samples, weights, _ = self._request_rows(key_data, rows.count, agent_count, is_chunk=True)
        return Batch(samples, weights * rows.count * rows.compute_uniform_weights(agent_count))

    def check_can_average(self, samples: int | None, key: PRNGKeyArray | None) -> None:
        super().check_can_average(samples, key)
        if 2 * (samples or 0) * self._server.row_bytes > self._server.memory:
            raise ValueError(
                f"samples={samples} for each agent do not fit in half of the cache of these "
                f"Loaders, memory={self._server.memory}. Lower samples=, or raise their memory=."
            )

    def reserve_batches(self, count: int) -> None:
        cache = self._server.step_cache
        cache.min_entries = max(cache.min_entries, count)

    def check_can_resume(self) -> None:
        raise ValueError(
            "A run on Loaders cannot resume from a checkpoint, because the position of an iterator "
            "cannot be restored. Use Shards with on_host=True, or pass checkpoint=None."
        )

    def count_ordered_rows(self) -> int:
        return self._server.count_ordered_rows()

    def get_error(self) -> Exception | None:
        return self._server.error

    @property
    def _server(self) -> "_RowServer":
        return self._read.func.__self__  # type: ignore[attr-defined]

    def _request_rows(
        self, key_data: Array, row_count: int, agent_count: int, is_chunk: bool
    ) -> Batch:
        """Return `row_count` rows for each agent. Equal arguments give the same cached rows."""
        shapes = get_batch_shapes(self._server.first_row, self.agents, row_count)
        request = jnp.concatenate([key_data, jnp.array([row_count, is_chunk], jnp.uint32)])
        samples, is_valid = call_host(
            self._read, (shapes, jax.ShapeDtypeStruct((), bool)), request, self._instance_id
        )
        if agent_count > self.agents:
            indices = np.minimum(np.arange(agent_count), self.agents - 1)
            samples = jax.tree.map(lambda leaf: leaf[indices], samples)
        # An exception in the callback would lose the state of the run. A status flag cannot leave
        # a solver's own loops, nor reach the caller of a jitted `evaluate`, but NaN does: the run
        # stops at its last valid state, and the host then raises `get_error()`.
        weight = jnp.where(is_valid, 1 / row_count, jnp.nan)
        return Batch(samples, jnp.full((agent_count, row_count), weight))


class _RowServer:
    """Answers a new request with the next rows, and a recent request with its cached rows.

    Args:
        batches: An endless iterator of pytrees with the shape (agents, batch size, ...).
        memory: The capacity of the cache for the chunks of passes, in bytes.
        readers: The readers that `batches` consumes.
    """

    def __init__(self, batches: Iterator[PyTree], memory: int, readers: list[EpochReader]):
        first_batch = next(batches)
        self.agents, batch_size = jax.tree.leaves(first_batch)[0].shape[:2]
        self.first_row = jax.tree.map(lambda leaf: leaf[0, 0], first_batch)
        self.row_bytes = self.agents * _count_bytes(self.first_row)
        self.memory = validate_integer(memory, "memory")
        self.error: Exception | None = None
        self._executor = executor = ThreadPoolExecutor(1)
        depth = _PREFETCH_BYTES // max(1, self.row_bytes * batch_size)
        futures = collections.deque(
            executor.submit(next, batches)
            for _ in range(np.clip(depth, 2, _MAX_PREFETCHED_BATCHES))
        )

        def generate_prefetched() -> Iterator[PyTree]:
            yield first_batch
            while True:
                futures.append(executor.submit(next, batches))
                yield futures.popleft().result()

        self._queue = _RowQueue(generate_prefetched(), axis=1)
        self.step_cache = _LruCache(_STEP_CACHE_BYTES)
        self._caches = self.step_cache, _LruCache(self.memory)
        self._readers, self._lock = readers, threading.Lock()
        self._ordered_row_count: int | None = None

    def count_ordered_rows(self) -> int:
        """Return the readers' largest count of ordered rows per agent. Only one call scans."""
        with self._lock:
            if self._ordered_row_count is None:
                # Only the prefetch thread may advance the readers.
                scans = (self._executor.submit(v.count_ordered_rows) for v in self._readers)
                row_count = max(scan.result() for scan in scans)
                self._ordered_row_count = -(-row_count * len(self._readers) // self.agents)
            return self._ordered_row_count

    def read_rows(self, request: np.ndarray, instance_id: Any) -> PyTree:
        """Return the rows for `request` and True, or zeros and False if a loader has failed."""
        if request.ndim > 1:
            return _stack_batches([self.read_rows(member, instance_id) for member in request])
        *_, row_count, is_chunk = cache_key = tuple(request.tolist())
        with self._lock:
            rows = self._caches[is_chunk].get_rows(cache_key)
            if rows is None and self.error is None:
                try:
                    rows = self._queue.pop_rows(row_count)
                    self._caches[is_chunk].put_rows(cache_key, rows)
                except Exception as error:
                    self.error = error
        if rows is None:
            shapes = get_batch_shapes(self.first_row, self.agents, row_count)
            return jax.tree.map(lambda v: np.zeros(v.shape, v.dtype), shapes), np.False_
        return rows, np.True_


class _RowQueue:
    """Regroups `items`, an endless iterator of pytrees with any number of rows on `axis`."""

    def __init__(self, items: Iterator[PyTree], axis: int):
        self._items, self._axis, self._row_count = items, axis, 0
        self._pending: list[PyTree] = []

    def pop_rows(self, count: int) -> PyTree:
        """Remove and return the next `count` rows."""
        while self._row_count < count:
            self._pending.append(next(self._items))
            self._row_count += jax.tree.leaves(self._pending[-1])[0].shape[self._axis]
        rows = jax.tree.map(
            lambda *v: np.concatenate(v, self._axis) if len(v) > 1 else v[0], *self._pending
        )
        self._row_count -= count
        self._pending = [self._slice_rows(rows, count, None)] if self._row_count else []
        return self._slice_rows(rows, 0, count)

    def _slice_rows(self, rows: PyTree, start: int, stop: int | None) -> PyTree:
        index = *[slice(None)] * self._axis, slice(start, stop)
        return jax.tree.map(lambda leaf: leaf[index], rows)


class _LruCache:
    """The most recently requested rows, up to about `capacity` bytes but at least `min_entries`."""

    def __init__(self, capacity: int):
        self._free_bytes, self._entries = capacity, collections.OrderedDict[Any, PyTree]()
        self.min_entries = 3

    def get_rows(self, key: Any) -> PyTree:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def put_rows(self, key: Any, rows: PyTree) -> None:
        while self._free_bytes < 0 and len(self._entries) >= self.min_entries:
            _, evicted = self._entries.popitem(last=False)
            self._free_bytes += _ENTRY_OVERHEAD_BYTES + _count_bytes(evicted)
        self._free_bytes -= _ENTRY_OVERHEAD_BYTES + _count_bytes(rows)
        self._entries[key] = rows


def _count_bytes(tree: PyTree) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def _create_reader(loader: Iterable[PyTree], name: str) -> EpochReader:
    if not np.iterable(loader) or eqx.is_array(loader):
        raise ValueError(
            f"{name} must be an iterable of batches, but has the type {type(loader).__name__}. "
            "For arrays, use Shards."
        )
    return EpochReader(loader)


def _generate_batches(reader: EpochReader, name: str, batch_size: int) -> Iterator[PyTree]:
    """Return an endless iterator over the rows of `reader`, in batches of `batch_size`."""
    return map(_RowQueue(_generate_items(reader, name), 0).pop_rows, itertools.repeat(batch_size))


def _generate_items(reader: EpochReader, name: str) -> Iterator[PyTree]:
    """Yield the validated items of `reader`, epoch after epoch. `name` is for error messages."""
    expected = None
    while True:
        row_count = 0
        for item in reader.read_epoch():
            rows, length = validate_arrays(item, f"an item of {name}")
            signature = jax.tree.map(lambda v: f"{v.dtype}{list(v.shape[1:])}", rows)
            if signature != (expected := expected or signature):
                raise ValueError(
                    f"The rows of {name} were {expected}, but are now {signature}. "
                    "Yield the same dtypes and row shapes in every item."
                )
            row_count += length
            yield rows
        if not row_count:
            raise ValueError(
                f"No more rows come from {name}. Pass one that can be iterated repeatedly, such as "
                "a DataLoader, or an endless iterator."
            )


def _stack_batches(batches: Sequence[PyTree]) -> PyTree:
    try:
        return jax.tree.map(lambda *leaves: np.stack(leaves), *batches)
    except ValueError:
        shapes = [jax.tree.map(np.shape, batch) for batch in batches]
        raise ValueError(
            f"The batches of all loaders must have the same structure and shapes, but are {shapes}."
        ) from None
