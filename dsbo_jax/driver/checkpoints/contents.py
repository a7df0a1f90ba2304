"""The contents of a checkpoint of `solve`, in formats 2 and 3."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ...common.checks import unwrap_key
from .directory import Arrays, CheckpointDirectory, Metadata

FORMAT = 3


class Checkpoint:
    """A reader of the checkpoint of `step`, whose JSON is `metadata`."""

    def __init__(self, directory: CheckpointDirectory, step: int, metadata: Metadata):
        self.directory, self.step, self.metadata = directory, step, metadata

    def get_identity(self, current: dict[str, Any]) -> dict[str, Any]:
        """Return the identity of the stored run, for comparison with `current`."""
        return self.metadata["identity"]

    def read_history(self) -> Arrays:
        """Return the history's columns, keyed by `encode_path`."""
        return self._read_item("history")

    def read_answer(self) -> list[tuple[list[Any], np.ndarray]]:
        """Return the path and the value of each array of (x, y)."""
        arrays = self._read_item("answer")
        if name := self.metadata.get("constants"):
            arrays |= self.directory.read_constants(name)
        # Format 2 does not store the shape of an empty array.
        paths = enumerate(self.metadata["answer"])
        return [(path, arrays.get(str(index), np.zeros(0))) for index, path in paths]

    def read_variables(self, like: Any, restart: Callable[..., Any]) -> Any:
        """Return the solver's state, on the devices of `like` and with keys as integers.

        `restart(x, y)` returns an initial state, for a stored state that cannot be continued.
        """
        return self._read_like(like, [str(n) for n in range(len(jax.tree.leaves(like)))])

    def _read_like(self, like: Any, names: list[str]) -> Any:
        leaves, structure = jax.tree.flatten(jax.tree.map(unwrap_key, like))
        templates = dict(zip(names, leaves, strict=True))
        stored = self.directory.read_arrays(self.step, "variables", drop_empty(templates))
        return jax.tree.unflatten(structure, map(place_like, leaves, (templates | stored).values()))

    def _read_item(self, item: str) -> Arrays:
        empty = self.metadata.get("empty", {}).get(item, {})
        arrays = {name: np.zeros(shape, jnp.dtype(dtype)) for name, (shape, dtype) in empty.items()}
        return arrays | self.directory.read_arrays(self.step, item)


def place_like(like: jax.Array, array: Any) -> jax.Array:
    """Put `array` on the devices of `like`. Committing it only if `like` is avoids a recompile."""
    return jax.device_put(array, like.sharding) if like.committed else jnp.asarray(np.array(array))


def encode_path(path: Any) -> str:
    """Return a name for the leaf at `path` that is safe in a file name."""
    text = jax.tree_util.keystr(path, simple=True, separator="-")
    return "".join(c if c.isalnum() or c in "-_" else f"%{ord(c):x}" for c in text)


def name_leaves(tree: PyTree) -> Arrays:
    """Return the leaves of `tree`, keyed by `encode_path`."""
    return {encode_path(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def number_leaves(tree: PyTree) -> Arrays:
    """Return the arrays of `tree`, keyed by index and with keys as integers."""
    arrays = filter(eqx.is_array, jax.tree.leaves(tree))
    return {str(index): unwrap_key(array) for index, array in enumerate(arrays)}


def drop_empty(arrays: Arrays) -> Arrays:
    """Return the `arrays` that have entries. Orbax cannot store the others."""
    return {name: array for name, array in arrays.items() if array.size}


def describe_empty(arrays: Arrays) -> dict[str, Any]:
    """Return the shape and dtype of each of `arrays` that has no entries."""
    return {name: (v.shape, str(v.dtype)) for name, v in arrays.items() if not v.size}


def list_array_paths(tree: PyTree) -> list[list[Any]]:
    """Return the path of each array of `tree`, for JSON. `build_tree` reverses it."""

    def encode_key(key: Any) -> Any:
        if isinstance(key, jax.tree_util.SequenceKey):
            return key.idx
        if isinstance(key, jax.tree_util.DictKey) and isinstance(key.key, int):
            return {"key": key.key}
        return jax.tree_util.keystr((key,), simple=True)

    leaves = jax.tree.leaves_with_path(eqx.filter(tree, eqx.is_array))
    return [list(map(encode_key, path)) for path, _ in leaves]


def build_tree(leaves: list[tuple[list[Any], Any]]) -> PyTree:
    """Return nested dictionaries and tuples that hold each of `leaves` at its path."""
    if not leaves[0][0]:
        return leaves[0][1]
    children: dict[Any, list[Any]] = {}
    for (key, *rest), leaf in leaves:
        children.setdefault(key["key"] if isinstance(key, dict) else key, []).append((rest, leaf))
    nodes = {key: build_tree(child) for key, child in children.items()}
    is_sequence = isinstance(leaves[0][0][0], int)
    return tuple(map(nodes.get, range(max(nodes) + 1))) if is_sequence else nodes
