"""Iteration over the epochs of a loader, and a test of its order that loses no items."""

import collections
import hashlib
import inspect
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from .drift import RowSample, has_drift

# A loader with no length counts as endless if an epoch exceeds one of these.
MAX_SCANNED_ITEMS, MAX_SCANNED_BYTES = 2**17, 2**30
# The number of leading items in which two iterations are compared.
_HEAD_ITEMS = 8
# The number of identical leading items after which a loader counts as constant.
_MAX_CONSTANT_ITEMS = 2**14
# The number of leading rows that are compared one by one.
_HEAD_ROWS = 4096


class EpochReader:
    """Iterates over one epoch of `loader` at a time. It is not thread-safe."""

    def __init__(self, loader: Iterable[PyTree]):
        self._loader = loader
        self._iterator: Iterator[PyTree] | None = None
        # The items taken from `_iterator`, and those among them that are not yet delivered.
        self._item_count, self._pending = 0, collections.deque[PyTree]()
        self._head = _HeadHashes()
        self._first_item: PyTree = None
        self._is_constant = True
        self._next_epoch: Iterator[PyTree] | None = None

    def read_epoch(self) -> Iterator[PyTree]:
        """Yield the items of the next epoch as pytrees of NumPy arrays."""
        self._iterator = self._next_epoch or self._open_iterator()
        self._item_count, self._next_epoch = 0, None
        while self._pending or self._prefetch_item():
            yield self._pending.popleft()
        self._head.is_complete = True

    def count_ordered_rows(self) -> int:
        """Return the rows of an epoch if the order repeats and the rows drift, or else 0."""
        # Generators and built-in iterators cannot restart.
        restart = getattr(type(self._loader), "__iter__", None)
        if isinstance(self._loader, Iterator) and not inspect.isfunction(restart):
            return 0
        try:
            while self._needs_more_items() and self._prefetch_item():
                pass
        except Exception as error:
            self._iterator = _raise_on_next(error)
            return 0
        # Identical items cannot show whether a second iterator restarts or continues the first.
        if self._is_constant and _get_length(self._loader) is None:
            return 0
        try:
            return self._scan_second_iteration()
        except Exception:
            # The run reports the error if it reads that far.
            return 0

    def _needs_more_items(self) -> bool:
        may_vary = self._is_constant and self._item_count < _MAX_CONSTANT_ITEMS
        return may_vary or not self._head.is_complete

    def _scan_second_iteration(self) -> int:
        """Compare a second iteration with the first, and count its rows if the order repeats."""
        iterator, head, items = self._open_iterator(), _HeadHashes(), list[PyTree]()
        is_sized = _get_length(self._loader) is not None
        for item in itertools.islice(iterator, _HEAD_ITEMS):
            head.add_item(item)
            items.append(item)
        epoch = itertools.chain(items, iterator)
        if head.digests == self._head.digests:
            # The two iterators may share a cursor, so the first is replaced by an equivalent one.
            self._iterator = self._reopen_iterator(self._item_count)
            return _count_drifting_rows(epoch, is_sized)
        if len(items) == _HEAD_ITEMS and head.has_overlap(self._head):
            return _count_drifting_rows(epoch, is_sized)
        if is_sized:
            self._next_epoch = epoch
        else:
            # The items may be of a stream that both iterators share, whose epoch never ends.
            self._pending.extend(items)
            self._next_epoch = itertools.chain(iterator, self._reopen_iterator(0))
        return 0

    def _open_iterator(self) -> Iterator[PyTree]:
        return map(_convert_to_arrays, self._loader)

    def _reopen_iterator(self, skipped_count: int) -> Iterator[PyTree]:
        yield from itertools.islice(self._open_iterator(), skipped_count, None)

    def _prefetch_item(self) -> bool:
        """Append the next item of the epoch to `_pending`. Return False if there is none."""
        for item in self._iterator or ():
            self._item_count += 1
            self._head.add_item(item)
            if self._is_constant:
                self._first_item = item if self._first_item is None else self._first_item
                self._is_constant = _hash_item(item) == self._head.digests[0]
            # Identical items share their memory.
            self._pending.append(self._first_item if self._is_constant else item)
            return True
        return False


class _HeadHashes:
    """Hashes of the first items and of the first rows of an iteration."""

    def __init__(self) -> None:
        self.digests: list[bytes] = []
        self.is_complete = False
        self._row_hashes: list[int] = []

    def add_item(self, item: PyTree) -> None:
        if self.is_complete:
            return
        arrays = [np.atleast_1d(array) for array in jax.tree.leaves(item)]
        self.digests.append(_hash_item(item))
        rows = itertools.islice(zip(*arrays, strict=False), _HEAD_ROWS - len(self._row_hashes))
        self._row_hashes += [hash(b"".join(v.tobytes() for v in row)) for row in rows]
        self.is_complete = len(self.digests) == _HEAD_ITEMS

    def has_overlap(self, other: "_HeadHashes") -> bool:
        """Return whether many rows are also in `other`, as they are with a small shuffle buffer."""
        first, second = set(self._row_hashes), set(other._row_hashes)
        # Independent samples share about as many rows as they have duplicates in total.
        duplicate_count = len(self._row_hashes) + len(other._row_hashes) - len(first) - len(second)
        return len(first & second) > max(20 + 5 * duplicate_count, len(first) // 10)


def _count_drifting_rows(items: Iterable[PyTree], is_sized: bool) -> int:
    sample, byte_count = RowSample(), 0
    for item_count, item in enumerate(items, 1):
        arrays = jax.tree.leaves(item)
        sample.add_rows(arrays)
        byte_count += sum(array.nbytes for array in arrays)
        if not is_sized and (item_count > MAX_SCANNED_ITEMS or byte_count > MAX_SCANNED_BYTES):
            return 0
    return sample.row_count if has_drift(sample.get_rows()) else 0


def _hash_item(item: PyTree) -> bytes:
    layout = str(jax.tree.map(lambda array: f"{array.dtype}{array.shape}", item)).encode()
    return hashlib.sha256(layout + b"".join(v.tobytes() for v in jax.tree.leaves(item))).digest()


def _get_length(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def _raise_on_next(error: Exception) -> Iterator[PyTree]:
    yield from ()
    raise error


def _convert_to_arrays(item: Any) -> PyTree:
    """Copy the arrays of `item`, whose memory the loader may reuse."""
    # PyTorch yields the fields of a batch as a list.
    if isinstance(item, list) and len({np.shape(v)[:1] for v in item}) == 1:
        item = tuple(item)
    return jax.tree.map(lambda v: np.asanyarray(v).copy(), item)
