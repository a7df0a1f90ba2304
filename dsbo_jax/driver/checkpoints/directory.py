"""The checkpoint store: a locked directory of steps, which Orbax's manager writes and prunes."""

import contextlib
import importlib
import json
import os
import re
import shutil
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ...common.devices import Layout

Arrays = dict[str, Any]
Metadata = dict[str, Any]

_RETAINED_COUNT = 2
# Any other entry in the directory of a step is the user's.
_STEP_ENTRIES = {
    *("record", "answer", "variables", "history", "callbacks"),
    *("_CHECKPOINT_METADATA", "commit_success.txt"),
}
_TEMPORARY_NAME = r"(step_\d+|constants_[0-9a-f]+)\.orbax-checkpoint-tmp"
# Orbax numbers its operations in global state, and a sweep saves from several threads.
_ORBAX_LOCK = threading.RLock()


class CheckpointDirectory:
    """The checkpoints `step_N` in a directory, which may also hold the user's files."""

    def __init__(self, path: str | os.PathLike[str]):
        if re.match(r"[a-zA-Z][\w+.-]+:/", os.fspath(path)):
            raise ValueError(
                f"checkpoint={str(path)!r} is a URL, but a checkpoint needs a directory that it "
                "can lock. Mount the bucket, and pass a path on it."
            )
        self.path, self._ocp = Path(path).expanduser().absolute(), _import_extra("orbax.checkpoint")

    def get_step_path(self, step: int) -> Path:
        """Return the directory of the checkpoint of `step`."""
        return self.path / f"step_{step}"

    def list_steps(self, *, foreign: bool = False) -> list[int]:
        """Return the steps with a checkpoint or, if `foreign`, with any other entry."""
        names = (re.fullmatch(r"step_(0|[1-9]\d*)", path.name) for path in self.path.glob("step_*"))
        steps = sorted(int(name[1]) for name in names if name)
        return [n for n in steps if (self.get_step_path(n) / "record").exists() != foreign]

    @contextlib.contextmanager
    def lock(self, layout: Layout) -> Iterator[None]:
        """Exclude other runs. The operating system releases the lock when its process ends."""
        filelock, lock_path, is_busy = _import_extra("filelock"), self.path / ".lock", False
        with contextlib.ExitStack() as stack:
            if jax.process_index() == 0:
                with self._wrap_write_errors():
                    self.path.mkdir(parents=True, exist_ok=True)
                    try:
                        stack.enter_context(filelock.FileLock(lock_path, timeout=0))
                        stack.callback(_unlink_if_permitted, lock_path)
                    except filelock.Timeout:
                        is_busy = True
            if layout.all_reduce_max(is_busy):
                raise ValueError(
                    f"{self.path} is in use by another run. Wait for it, or use another directory."
                )
            yield

    def read_metadata(self, step: int) -> Metadata:
        """Return the JSON of the checkpoint of `step`."""
        with wrap_read_errors(path := self.get_step_path(step)):
            return dict(json.loads((path / "record" / "metadata").read_bytes()))

    def read_arrays(self, step: int, item: str, like: Arrays | None = None) -> Arrays:
        """Return the arrays of `item`: on the host, or with the shapes and shardings of `like`."""
        with wrap_read_errors(path := self.get_step_path(step)):
            return self._restore_item(path / item, like)

    def read_constants(self, name: str) -> Arrays:
        """Return the arrays that `write_constants` stored under `name`."""
        if not (path := self.path / name).exists():
            raise ValueError(f"{path} is missing. It holds the checkpoint's frozen arrays.")
        with wrap_read_errors(path):
            return self._restore_item(path, None)

    def write_constants(self, name: str, arrays: Arrays, layout: Layout) -> None:
        """Store `arrays` beside the steps, unless `name` exists."""
        if not layout.all_reduce_max((self.path / name).exists()):
            with self._write_atomically(), self._ocp.PyTreeCheckpointer() as writer:
                writer.save(self.path / name, arrays)

    def write_step(
        self, step: int, metadata: Metadata, items: dict[str, Arrays], is_own: Callable[[int], bool]
    ) -> None:
        """Add a checkpoint, and keep only the newest two of the steps that `is_own` accepts."""
        ocp, policies = self._ocp, self._ocp.checkpoint_managers
        protected = [n for n in self.list_steps() if self._has_user_files(n) or not is_own(n)]
        protected += self.list_steps(foreign=True)
        options = ocp.CheckpointManagerOptions(
            step_prefix="step",
            enable_async_checkpointing=False,
            preservation_policy=policies.AnyPreservationPolicy(
                [policies.LatestN(_RETAINED_COUNT), policies.CustomSteps(protected)]
            ),
        )
        arguments = {name: ocp.args.PyTreeSave(arrays) for name, arrays in items.items() if arrays}
        composite = ocp.args.Composite(record=ocp.args.JsonSave(metadata), **arguments)
        with self._write_atomically(), ocp.CheckpointManager(self.path, options=options) as manager:
            manager.save(step, args=composite, force=True)

    def _has_user_files(self, step: int) -> bool:
        path = self.get_step_path(step)
        return path.is_symlink() or not {entry.name for entry in path.iterdir()} <= _STEP_ENTRIES

    def _restore_item(self, path: Path, like: Arrays | None) -> Arrays:
        ocp = self._ocp
        with _ORBAX_LOCK, ocp.PyTreeCheckpointer() as reader:
            if like is None:
                names = reader.handler.metadata(_import_extra("etils.epath").Path(path))
                arguments = dict.fromkeys(names, ocp.RestoreArgs(restore_type=np.ndarray))
            else:
                arguments = {
                    n: ocp.ArrayRestoreArgs(sharding=v.sharding, global_shape=v.shape, strict=False)
                    for n, v in like.items()
                }
            return reader.restore(path, restore_args=arguments)

    @contextlib.contextmanager
    def _write_atomically(self) -> Iterator[None]:
        """Delete temporary paths before and after a write.

        After a failure, Orbax's threads may still create one, which the next write deletes.
        """
        with _ORBAX_LOCK, self._wrap_write_errors():
            self._delete_temporary_paths()
            try:
                yield
            finally:
                self._delete_temporary_paths()

    def _delete_temporary_paths(self) -> None:
        # Orbax's own cleanup would also delete a user's directory that has its suffix.
        for path in self.path.iterdir() if jax.process_index() == 0 else ():
            if re.fullmatch(_TEMPORARY_NAME, path.name):
                shutil.rmtree(path, ignore_errors=True)

    @contextlib.contextmanager
    def _wrap_write_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise OSError(
                f"Cannot write a checkpoint to {self.path}: {_get_first_line(error)}. "
                "Any earlier checkpoint is intact."
            ) from error


@contextlib.contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Convert any exception into a ValueError that names the checkpoint at `path`."""
    try:
        yield
    except Exception as error:
        raise ValueError(
            f"Cannot read {path} as a checkpoint: {_get_first_line(error)}. "
            "Move it away to resume from an earlier one."
        ) from error


def _import_extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        message = f"Checkpoints need {module}. Install dsbo-jax with its extra, [checkpoint]."
        raise ModuleNotFoundError(message) from error


def _unlink_if_permitted(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _get_first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:200].rstrip(".")
