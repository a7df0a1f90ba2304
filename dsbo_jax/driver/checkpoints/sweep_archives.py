"""Reading the sweep archives of version 0.2: one file `sweep-HASH.npz` for each chunk of runs.

An archive holds its JSON, its step, the leaves of the carry, and the leaves of the records.
For the default solver, x, y and the convergence status are found by leaf index. A variable has one
leaf for its shared part and one for its private part, if it has that part. That solver's leaves are
in this order, where brackets mark optional groups:

| Group | Leaves |
|---|---|
| best point | x, y, 2 like y, 3 scalars, 2 like x |
| quasi-Newton model | 4 like x, 3 others |
| probes | 10 like x, 3 scalars |
| descent | 1 like x, `purpose`, 10 scalars |
| [sample], [control variate] | none is boolean |
| convergence status | `error`, 2 scalars, the boolean `is_final` |
| [warm-up] | 3 like x, 8 scalars; the first is floating-point |
| lower-level search | the integer `phase`, 6 scalars, y, ... |
"""

import functools
import hashlib
import json
import warnings
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from ..run import Run
from .directory import Metadata, wrap_read_errors
from .identity import Entries, find_different_entries, select_exact_entries

_ARCHIVE_FORMAT = 1
# The counts, and the monitor's scales, last valid step, divergence step and magnitudes.
_PROGRESS_LEAF_COUNT = 5
# While `purpose` has this value, the answer's y is the iterate of the lower-level search.
_EVALUATING_BEST_POINT = 0


class ChunkContents(NamedTuple):
    """The stored leaves of a chunk. Runs are on the second axis of `rows`, and else on the first.

    Attributes:
        variables: The leaves of the solver's state.
        progress: The other leaves of the carry.
        rows: The leaves of the records.
        answer: The leaves of the flat x and y, for a solver that can restart from them.
        converged: The convergence status, if the solver has a test.
    """

    variables: list[Any]
    progress: list[Any]
    rows: list[Any]
    answer: list[Any]
    converged: Any

    def select_runs(self, runs: slice) -> "ChunkContents":
        """Return the contents for a slice of the runs."""
        selected = jax.tree.map(lambda array: array[runs], self._replace(rows=[]))
        return selected._replace(rows=[array[:, runs] for array in self.rows])


class StoredChunk(NamedTuple):
    """`size` runs from the index `first` on, which are stored at `path` up to `step`."""

    first: int
    size: int
    step: int
    path: Path
    metadata: Metadata
    read_contents: Callable[..., ChunkContents]


def find_archives(
    directory: Path, current: Entries, batch_key: list[Any], run_count: int
) -> Iterator[StoredChunk]:
    """Yield the archives in `directory` that match the identity `current` and `batch_key`."""
    for path in directory.glob("sweep-*.npz"):
        try:
            with path.open("rb") as file, np.load(file) as archive:
                metadata = json.loads(str(archive["arr_0"]))
                step, size = int(archive["arr_1"]), len(archive["arr_2"])
        except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile) as error:
            # The file may be of any sweep, so it must not stop this one.
            warnings.warn(f"Skipping the unreadable archive {path} ({error}).", stacklevel=1)
            continue
        stored = select_exact_entries(metadata["identity"])
        if find_different_entries(
            stored, {n: v for n, v in current.items() if type(v) is not list}
        ):
            continue
        prefix = json.dumps([_ARCHIVE_FORMAT, stored, *batch_key])
        for first in range(0, run_count, size):
            digest = hashlib.sha256(f"{prefix} {first, size}".encode()).hexdigest()
            if path.name == f"sweep-{digest[:32]}.npz":
                read = functools.partial(_read_archive, path, metadata)
                yield StoredChunk(first, size, step, path, metadata, read)


def _read_archive(
    path: Path, metadata: Metadata, runs: slice, run: Run, get_field: Callable[[str], Any]
) -> ChunkContents:
    with wrap_read_errors(path), path.open("rb") as file, np.load(file) as archive:
        arrays = [archive[f"arr_{index}"] for index in range(2, len(archive))]
    state_end = metadata["identity"]["the variables"].count("[")
    monitor_end = state_end + _PROGRESS_LEAF_COUNT
    carry_end = monitor_end + len(run.problem.model_state)
    # The monitor's error code is not stored.
    progress = [*arrays[state_end:monitor_end], None, *arrays[monitor_end:carry_end]]
    stored = ChunkContents(arrays[:state_end], progress, arrays[carry_end:], [], None)
    stored = stored.select_runs(runs)
    if run.solver.state_version is None:
        return stored
    templates = [space.zeros() for space in run.problem.spaces]
    answer, error = _extract_answer(stored.variables, *(len(jax.tree.leaves(v)) for v in templates))
    for index, template in enumerate(jax.tree.leaves(templates)):
        array = answer[index][..., : len(template)]
        answer[index] = array[:, : run.layout.agents] if array.ndim == 3 else array
    has_diverged = stored.progress[3] >= 0
    converged = (error <= np.asarray(get_field("tolerance"), error.dtype)) & ~has_diverged
    return stored._replace(answer=answer, converged=converged)


def _extract_answer(
    leaves: list[np.ndarray], x_leaf_count: int, y_leaf_count: int
) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the leaves of (x, y) and the smallest tolerance that they are known to meet."""
    purpose_index = 18 * x_leaf_count + 3 * y_leaf_count + 9
    is_final_index = next(
        index for index in range(purpose_index + 11, len(leaves)) if leaves[index].dtype == bool
    )
    search_index = is_final_index + 1
    if leaves[search_index].dtype.kind == "f":
        search_index += 3 * x_leaf_count + 8

    is_evaluating = leaves[purpose_index] == _EVALUATING_BEST_POINT
    best_y = leaves[x_leaf_count:][:y_leaf_count]
    search_y = leaves[search_index + 7 :][:y_leaf_count]
    y = [
        np.where(is_evaluating.reshape(-1, *[1] * (best.ndim - 1)), iterate, best)
        for best, iterate in zip(best_y, search_y, strict=True)
    ]
    return leaves[:x_leaf_count] + y, leaves[is_final_index - 3]
