"""Resuming and saving a sweep. Each chunk of runs has its own checkpoint directory."""

import contextlib
import functools
import math
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from ...bilevel.problem import Problem
from ...common.checks import unwrap_key, validate_scalar, wrap_key_like
from ...common.compilation import Compiled
from ...common.devices import remove_padding
from ...common.vectors import Vector, pack_vectors, split_vectors_like
from ...networks import Network
from ...solvers import Solver
from ..host_loop import HostLoop
from ..run import Carry, Run
from .contents import drop_empty, number_leaves, place_like
from .directory import CheckpointDirectory
from .identity import STATE_LAYOUT, RunIdentity, hash_json, hash_tree, select_exact_entries
from .loading import read_supported_metadata
from .sweep_archives import ChunkContents, StoredChunk, find_archives

Point = tuple[Vector, Vector]


class ResumedChunk(NamedTuple):
    """The progress of a chunk of runs.

    Attributes:
        carry: The carry at `step`.
        step: The number of steps taken.
        rows: The leaves of the records up to `step`, if any are stored.
        converged: Each run's stored convergence status, if `carry` was restarted and lacks it.
    """

    carry: Carry
    step: int = 0
    rows: list[np.ndarray] | None = None
    converged: np.ndarray | None = None


class SweepSaver:
    """The checkpoints of a batch of runs that share an executable.

    Args:
        path: The checkpoint directory, which other sweeps may share.
        interval: The seconds between two saves of a chunk.
        run: The first run of the batch.
        arguments: The problem and network as the user passed them, and every cell's solver.
        description: Any other JSON values that distinguish this batch from others.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        interval: float,
        run: Run,
        arguments: tuple[Problem, Network, list[Solver]],
        description: Any,
    ):
        if run.layout.spans_hosts:
            raise ValueError(f"checkpoint={str(path)!r}: a sweep can save from one process only.")
        self._interval = float(validate_scalar(interval, "checkpoint_seconds"))
        self._root, self._run = CheckpointDirectory(path).path, run
        problem, network, solvers = arguments
        self._identity = RunIdentity.from_run(run, problem, network, solvers[0])
        padding = run.layout.padded_agent_count, run.layout.model_axis_size
        self._key = [hash_tree(solvers), *padding, description]
        digest = hash_json([select_exact_entries(self._identity.entries), self._key])
        self._path = self._root / f"sweep_{digest[:32]}"
        self._stored: list[StoredChunk] = []

    def select_chunk_size(self, run_count: int, max_size: int) -> int:
        """Find the stored chunks, and return a chunk size up to `max_size` that divides theirs."""
        archives = find_archives(self._root, self._identity.entries, self._key, run_count)
        self._stored = sorted([*archives, *self._find_chunks()], key=lambda chunk: -chunk.step)
        stored_size = math.gcd(*(chunk.size for chunk in self._stored)) or max_size
        return next(size for size in range(max_size, 0, -1) if stored_size % size == 0)

    def resume_chunk(
        self,
        first: int,
        initial: Carry,
        restart: Callable[[Point], Carry],
        get_field: Callable[[str], Any],
    ) -> ResumedChunk:
        """Return the stored progress of the chunk whose first run has the index `first`.

        Args:
            first: The index of the chunk's first run.
            initial: Its carry at step 0.
            restart: Returns its carry at step 0 from another (x, y) for each run.
            get_field: Returns a field, by name, of each run's solver.
        """
        size = len(initial.counts)
        chunk = next((v for v in self._stored if 0 <= first - v.first <= v.size - size), None)
        if chunk is None:
            return ResumedChunk(initial)
        runs = slice(first - chunk.first, first - chunk.first + size)
        metadata, stored = chunk.metadata, chunk.read_contents(runs, self._run, get_field)
        if differences := self._identity.find_differences(metadata["identity"], metadata["traces"]):
            raise ValueError(
                f"{chunk.path} is of another sweep. It differs in {', '.join(differences)}. It is "
                "unchanged: use another directory, or delete it."
            )
        if metadata["identity"].get(STATE_LAYOUT) == self._identity.entries.get(STATE_LAYOUT):
            packed = _pack_states(self._run, initial.variables)
            variables = _split_states(
                self._run, _restore_like(packed, stored.variables), initial.variables
            )
            converged = None
        else:
            templates = tuple(space.zeros() for space in self._run.problem.spaces)
            point = jax.tree.unflatten(jax.tree.structure(templates), stored.answer)
            variables, converged = restart(point).variables, stored.converged
        if converged is not None:
            # The stored magnitudes are those of another state.
            stored.progress[1], stored.progress[4] = None, None
        counts, monitor, model_state = _restore_like(initial[1:], stored.progress)
        carry = Carry(variables, counts, monitor, model_state)
        return ResumedChunk(carry, chunk.step, stored.rows, converged)

    @contextlib.contextmanager
    def save_chunk(self, first: int, loop: HostLoop) -> Iterator[Callable[[HostLoop], None]]:
        """Lock the chunk's directory, and yield a callback that saves it. Also save at exit."""
        directory = CheckpointDirectory(self._path / f"runs_{first}_{len(loop.carry.counts)}")
        saved_step, save_time = loop.step, time.monotonic()

        def save_if_due(loop: HostLoop, interval: float = self._interval) -> None:
            nonlocal saved_step, save_time
            if loop.step > saved_step and time.monotonic() - save_time >= interval:
                self._write_chunk(directory, loop)
                saved_step, save_time = loop.step, time.monotonic()

        with directory.lock(self._run.layout):
            yield save_if_due
            save_if_due(loop, interval=0)

    def _write_chunk(self, directory: CheckpointDirectory, loop: HostLoop) -> None:
        run, carry = self._run, loop.carry
        has_version = STATE_LAYOUT in self._identity.entries
        parts = ChunkContents(
            jax.tree.leaves(_pack_states(run, carry.variables)),
            jax.tree.leaves(carry[1:]),
            jax.tree.leaves(loop.concatenate_rows()),
            # A version with another state layout restarts from these.
            jax.tree.leaves(_compute_answers(run, carry.variables)) if has_version else [],
            loop.result.converged,
        )
        arrays = number_leaves(parts)
        metadata = self._identity.to_metadata() | {
            "leaf_counts": [len(jax.tree.leaves(part)) for part in parts],
            "shapes": [array.shape for array in arrays.values()],
        }
        items = {"variables": jax.device_get(drop_empty(arrays))}
        directory.write_step(loop.step, metadata, items, lambda _: True)

    def _find_chunks(self) -> Iterator[StoredChunk]:
        for path in self._path.glob("runs_*"):
            directory, name = (
                CheckpointDirectory(path),
                re.fullmatch(r"runs_(\d+)_(\d+)", path.name),
            )
            if name and (steps := directory.list_steps()):
                metadata = read_supported_metadata(directory, steps[-1])
                read = functools.partial(_read_chunk, directory, steps[-1], metadata)
                yield StoredChunk(int(name[1]), int(name[2]), steps[-1], path, metadata, read)


def _read_chunk(
    directory: CheckpointDirectory, step: int, metadata: Any, runs: slice, *_: Any
) -> ChunkContents:
    stored = directory.read_arrays(step, "variables")
    shapes = enumerate(metadata["shapes"])
    arrays = (stored[str(n)] if all(shape) else np.zeros(shape, np.uint8) for n, shape in shapes)
    variables, progress, rows, answer, converged = (
        [next(arrays) for _ in range(count)] for count in metadata["leaf_counts"]
    )
    contents = ChunkContents(variables, progress, rows, answer, next(iter(converged), None))
    return contents.select_runs(runs)


def _restore_like(template: Any, arrays: list[Any]) -> Any:
    """Return `arrays` with the structure, dtypes and shardings of `template`.

    An array that is None or empty keeps the value of the template.
    """

    def restore_leaf(like: Any, array: np.ndarray | None) -> Any:
        if array is None or not array.size:
            return like
        data = unwrap_key(like)
        return wrap_key_like(like, place_like(data, array.view(data.dtype)).copy())

    leaves, structure = jax.tree.flatten(template)
    return jax.tree.unflatten(structure, map(restore_leaf, leaves, arrays))


@Compiled
def _pack_states(run: Run, states: Any) -> Any:
    return jax.vmap(lambda v: run.constrain_variables(pack_vectors(remove_padding(v))))(states)


@Compiled
def _split_states(run: Run, packed: Any, like: Any) -> Any:
    def split_state(*states: Any) -> Any:
        return run.constrain_variables(split_vectors_like(*remove_padding(states)))

    return jax.vmap(split_state)(packed, like)


@Compiled
def _compute_answers(run: Run, states: Any) -> Point:
    return jax.vmap(lambda v: pack_vectors(run.compute_answer(remove_padding(v))))(states)
