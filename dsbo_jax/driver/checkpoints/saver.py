"""Resuming a run of `solve` from a checkpoint directory, and saving into it."""

import dataclasses
import itertools
import os
import signal
import time
import zlib
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import reached_preemption_sync_point
from jaxtyping import Array

from ...bilevel.problem import Problem
from ...callbacks import Callback
from ...common.checks import unwrap_key, validate_scalar, wrap_key_like
from ...common.compilation import Compiled
from ...common.costs import COSTS, decode_counts, encode_counts
from ...common.devices import remove_padding
from ...common.vectors import (
    BlockVector,
    Vector,
    get_agent_mask,
    is_vector,
    pack_vectors,
    split_vectors_like,
)
from ...networks import Network
from ...solvers import Solver
from ..run import Carry, Run
from ..segment_callbacks import RecordCallbacks
from ..solution import Solution
from . import contents
from .directory import Arrays, CheckpointDirectory
from .identity import STATE_LAYOUT, RunIdentity, hash_json, select_exact_entries
from .loading import fill_template, open_checkpoint

# A constant of x or y with this many bytes is stored once, beside the steps.
_MIN_CONSTANT_BYTES = 2**16
# JAX requires every host to number its preemption queries consecutively.
_PREEMPTION_QUERIES = itertools.count()


class RunSaver:
    """The checkpoints of one run. The caller must hold `directory.lock`.

    Args:
        path: The checkpoint directory.
        interval: The seconds between two saves.
        run: The run.
        arguments: Its problem, network and solver as the user passed them, before any sharding.

    Attributes:
        signals: The signals besides SIGINT that must be deferred until after a save.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        interval: float,
        run: Run,
        arguments: tuple[Problem, Network, Solver],
    ):
        self._interval = float(validate_scalar(interval, "checkpoint_seconds"))
        self.directory, self._run = CheckpointDirectory(path), run
        self._identity = RunIdentity.from_run(run, *arguments)
        self._check_hosts_agree()
        self._resumed: contents.Checkpoint | None = None
        self._saved_step, self._save_time, self._stored_history = -1, -np.inf, Arrays()
        # On several hosts, JAX's own handler notifies all of them of a SIGTERM.
        has_service = jax.config.values["jax_enable_preemption_service"]
        self._uses_preemption_service = jax.distributed.is_initialized() and has_service
        self.signals = () if self._uses_preemption_service else (signal.SIGTERM,)

    def resume_run(self, carry: Carry, step: int) -> tuple[Carry, int]:
        """Return the carry and step of the newest checkpoint, or the arguments if there is none."""
        directory, run, steps = self.directory, self._run, self.directory.list_steps()
        step = max(steps, default=step)
        if conflicts := [n for n in directory.list_steps(foreign=True) if n >= step]:
            raise ValueError(
                f"{directory.get_step_path(conflicts[0])} is no checkpoint of dsbo_jax, and this "
                "run may need that name. Move it away, or use another directory."
            )
        if not steps:
            return carry, step

        self._resumed = checkpoint = open_checkpoint(directory, step)
        self._raise_if_different(self._find_differences(checkpoint))
        self._saved_step, self._stored_history = step, checkpoint.read_history()
        monitor = carry.monitor._replace(
            last_valid_step=np.int32(step), divergence_step=np.int32(-1)
        )
        current = self._identity.entries
        if checkpoint.get_identity(current).get(STATE_LAYOUT) == current.get(STATE_LAYOUT):
            variables = self._restore_variables(checkpoint, carry.variables)
            if (scales := checkpoint.metadata["scales"]) is not None:
                monitor = monitor._replace(scales=np.array(scales, monitor.scales.dtype))
        else:
            variables = _restart_from_answer(run, self._read_answer(checkpoint))
        counts = encode_counts([checkpoint.metadata["spent"][cost] for cost in COSTS])
        model_state = carry.model_state and run.problem.extract_model_state(
            self._read_answer(checkpoint)
        )
        carry = Carry(variables, *run.layout.replicate((counts, monitor, model_state)))
        # The loop donates its carry, which must therefore own its memory.
        return jax.tree.map(jnp.copy, carry), step

    def resume_callbacks(self, callbacks: RecordCallbacks) -> None:
        """Restore the state of `callbacks`, and skip a first record that the history will omit."""
        if (checkpoint := self._resumed) is None:
            return
        if checkpoint.step != self._stored_history["step"][-1]:
            callbacks.last_step = checkpoint.step
        stored_labels = checkpoint.metadata.get("callbacks", [])
        for label, callback in _label_callbacks(callbacks.stateful).items():
            if label in stored_labels:
                stored = self.directory.read_arrays(checkpoint.step, "callbacks")
                index, (leaves, structure) = (
                    stored_labels.index(label),
                    jax.tree.flatten(callback.state),
                )
                leaves = [
                    _restore_leaf(v, stored.get(f"{index}-{n}")) for n, v in enumerate(leaves)
                ]
                callback.state = jax.tree.unflatten(structure, leaves)

    def is_due(self) -> bool:
        """Return whether the interval has passed or a preemption is announced, on any host."""
        is_due = time.monotonic() - self._save_time >= self._interval
        if self._uses_preemption_service:
            is_due |= reached_preemption_sync_point(next(_PREEMPTION_QUERIES))
        return bool(self._run.layout.all_reduce_max(is_due))

    def prepend_history(self, solution: Solution, last_step: int) -> Solution:
        """Give `solution` the history of an uninterrupted run that ends at `last_step`."""
        if (checkpoint := self._resumed) is None:
            return solution
        stored_steps, first_step = self._stored_history["step"], solution.history["step"][0]
        is_repeat = first_step == stored_steps[-1]
        skip_count = int(is_repeat or first_step < min(last_step, solution.state.step))
        verified = self._identity.list_comparable_traces(checkpoint.metadata["traces"])

        def join_column(path: Any, new: np.ndarray) -> np.ndarray:
            old = self._stored_history.get(contents.encode_path(path))
            if old is None:
                old = np.zeros((len(stored_steps), *new.shape[1:]), new.dtype)
            label = f"the metric {path[0].key!r}"
            needs_check = is_repeat and path[0].key in self._run.metrics and label not in verified
            if needs_check and not _matches_last_row(old, new[0]):
                self._raise_if_different([label])
            return np.concatenate([old, new[skip_count:]])

        history = jax.tree.map_with_path(join_column, solution.history)
        return dataclasses.replace(solution, history={n: history[n] for n in solution.history})

    def save_solution(self, solution: Solution, callbacks: list[Callback]) -> None:
        """Write a checkpoint of `solution` and `callbacks`, unless its step has one."""
        if solution.state.step > self._saved_step:
            self._write_checkpoint(solution, callbacks)
            self._saved_step = solution.state.step
        self._save_time = time.monotonic()

    def _write_checkpoint(self, solution: Solution, callbacks: list[Callback]) -> None:
        run, carry, point = self._run, solution.state.carry, (solution.x, solution.y)
        constant_ids = {id(array) for space in run.problem.spaces for array in space.constants}
        answer, constants = contents.number_leaves(point), Arrays()
        for name, array in list(answer.items()):
            if id(array) in constant_ids and array.nbytes >= _MIN_CONSTANT_BYTES:
                constants[name] = answer.pop(name)
        labelled = _label_callbacks(callbacks)
        items = {
            "answer": answer,
            "variables": contents.number_leaves(_get_stored_state(run, carry.variables)),
            "history": contents.name_leaves(solution.history),
            "callbacks": {
                f"{index}-{n}": unwrap_key(
                    leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
                )
                for index, callback in enumerate(labelled.values())
                for n, leaf in enumerate(jax.tree.leaves(callback.state))
                if eqx.is_array_like(leaf) and id(leaf) not in constant_ids
            },
        }
        metadata = self._identity.to_metadata() | {
            "step": solution.state.step,
            "converged": solution.converged,
            "spent": {cost: int(total) for cost, total in decode_counts(carry.counts).items()},
            "scales": carry.monitor.scales.tolist(),
            "columns": list(solution.history),
            "answer": contents.list_array_paths(point),
            "empty": {name: contents.describe_empty(items[name]) for name in ("answer", "history")},
            "callbacks": list(labelled) if contents.drop_empty(items["callbacks"]) else [],
        }
        if constants:
            dtypes = {name: str(array.dtype) for name, array in constants.items()}
            digest = hash_json([self._identity.entries["x0"], self._identity.entries["y0"], dtypes])
            metadata["constants"] = name = f"constants_{digest[:32]}"
            self.directory.write_constants(name, constants, run.layout)
        items = {name: contents.drop_empty(arrays) for name, arrays in items.items()}
        self.directory.write_step(solution.state.step, metadata, items, self._is_own_checkpoint)

    def _restore_variables(self, checkpoint: contents.Checkpoint, initial: Any) -> Any:
        run = self._run

        def restore_padding(initial: Array, stored: Array) -> Array:
            # Another device count needs other padding rows, which Orbax would fill with zeros.
            if len(stored) > run.layout.agents:
                mask = get_agent_mask(stored, run.layout.agents)
                stored = jnp.where(mask, stored, unwrap_key(initial))
            return wrap_key_like(initial, stored)

        packed = _get_stored_state(run, initial)
        stored = checkpoint.read_variables(packed, lambda *point: _restart(run, *point))
        stored = run.solver.state_sharding.map_state(restore_padding, wrap_key_like, packed, stored)
        return stored if packed is initial else _split_state(run, stored, initial)

    def _read_answer(self, checkpoint: contents.Checkpoint) -> Any:
        problem = self._run.problem
        return fill_template((problem.x0, problem.y0), [v for _, v in checkpoint.read_answer()])

    def _check_hosts_agree(self) -> None:
        checksum = zlib.crc32(str(select_exact_entries(self._identity.entries)).encode()) >> 1
        if self._run.layout.all_reduce_max([checksum, -checksum]).sum():
            raise ValueError(
                "The processes were given different runs, but would write one checkpoint. Give "
                "them all the same problem, network, solver and key."
            )

    def _is_own_checkpoint(self, step: int) -> bool:
        try:
            return not self._find_differences(open_checkpoint(self.directory, step))
        except ValueError:
            return False

    def _find_differences(self, checkpoint: contents.Checkpoint) -> list[str]:
        entries = checkpoint.get_identity(self._identity.entries)
        return self._identity.find_differences(entries, checkpoint.metadata["traces"])

    def _raise_if_different(self, differences: list[str]) -> None:
        if differences:
            raise ValueError(
                f"The checkpoint in {self.directory.path} is of another run. It differs in "
                f"{', '.join(differences)}. It is unchanged: use another directory, or delete it."
            )


def _get_stored_state(run: Run, variables: Any) -> Any:
    """Return a solver's state with flat vectors, as checkpoints store it."""
    nodes = jax.tree.leaves(variables, is_leaf=is_vector)
    has_blocks = any(isinstance(node, BlockVector) for node in nodes)
    return _pack_state(run, variables) if has_blocks else variables


@Compiled
def _pack_state(run: Run, variables: Any) -> Any:
    return run.constrain_variables(pack_vectors(remove_padding(variables)))


@Compiled
def _split_state(run: Run, packed: Any, like: Any) -> Any:
    return run.constrain_variables(split_vectors_like(*remove_padding((packed, like))))


@Compiled
def _restart(run: Run, x: Vector, y: Vector) -> Any:
    return run.init_carry((x, y)).variables


@Compiled
def _restart_from_answer(run: Run, answer: Any) -> Any:
    """Return the solver's initial state at `answer`, the pair of pytrees (x, y)."""
    (x_space, y_space), (x, y), agents = run.problem.spaces, answer, run.layout.agents
    return run.init_carry((x_space.pack(x, agents, "x"), y_space.pack(y, agents, "y"))).variables


def _label_callbacks(callbacks: list[Callback]) -> dict[str, Callback]:
    """Key each of `callbacks` by its name, and by the number of earlier ones with that name."""
    names = [callback.name or type(callback).__name__ for callback in callbacks]
    return {f"{n} {names[:i].count(n)}": callbacks[i] for i, n in enumerate(names)}


def _restore_leaf(initial: Any, stored: np.ndarray | None) -> Any:
    if stored is None:
        return initial
    if isinstance(initial, jax.Array):
        return wrap_key_like(initial, jnp.asarray(stored))
    # A Python scalar may be a module's static setting, which must not become an array.
    return stored[()] if eqx.is_array(initial) else stored.item()


def _matches_last_row(column: np.ndarray, row: np.ndarray) -> bool:
    """Return whether `row` equals the last row of a metric's `column`, up to rounding."""
    column = column.astype(float)
    scale = np.abs(column[np.isfinite(column)]).max(initial=0)
    return np.allclose(column[-1], row, rtol=1e-2, atol=1e-3 * scale, equal_nan=True)
