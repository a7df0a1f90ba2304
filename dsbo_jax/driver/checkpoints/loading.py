"""Opening a checkpoint of `solve`, in any format."""

import os
from typing import Any, NamedTuple

import equinox as eqx
import jax
from jaxtyping import PyTree

from ...bilevel.variables import convert_scalars, strip_markers
from ...common.checks import unwrap_key, wrap_key_like
from .contents import FORMAT, Checkpoint, build_tree, encode_path
from .directory import CheckpointDirectory, Metadata, wrap_read_errors
from .format_1 import Format1


class SavedSolution(NamedTuple):
    """The result of `load_checkpoint`, with NumPy arrays.

    Attributes:
        x: The answer for x at `step`. Dictionaries and tuples keep their type, and any other
            container, such as a module, becomes a dictionary of its arrays.
        y: The answer for y at `step`, converted like `x`.
        history: The history up to `step`.
        step: The number of steps taken.
        converged: The convergence status at `step`, or None if the solver has no test.
    """

    x: PyTree
    y: PyTree
    history: dict[str, Any]
    step: int
    converged: bool | None


def load_checkpoint(
    folder: str | os.PathLike[str], like: tuple[PyTree, PyTree] | None = None
) -> SavedSolution:
    """Read the newest solution in a checkpoint directory, without its problem.

    Args:
        folder: The directory that `solve` was given as `checkpoint`. It is not modified.
        like: The pair (x0, y0), or any with that structure, to get x and y back as modules.
    """
    directory = CheckpointDirectory(folder)
    if not (steps := directory.list_steps()):
        raise ValueError(
            f"{directory.path} holds no checkpoint. Pass the directory that solve was given."
        )
    checkpoint = open_checkpoint(directory, steps[-1])
    answer, arrays = checkpoint.read_answer(), checkpoint.read_history()
    x, y = build_tree(answer) if like is None else fill_template(like, [v for _, v in answer])

    def get_column(name: str) -> Any:
        prefix = encode_path([jax.tree_util.DictKey(name)]) + "-"
        nested = {n.removeprefix(prefix): v for n, v in arrays.items() if n.startswith(prefix)}
        return arrays.get(prefix[:-1], nested)

    history = {name: get_column(name) for name in checkpoint.metadata["columns"]}
    return SavedSolution(x, y, history, checkpoint.step, checkpoint.metadata["converged"])


def read_solver_name(path: str | os.PathLike[str]) -> str | None:
    """Return the class name of the solver in the newest checkpoint of `path`, if there is one."""
    directory = CheckpointDirectory(path)
    if not (steps := directory.list_steps()):
        return None
    return open_checkpoint(directory, steps[-1]).metadata["identity"].get("the solver")


def read_supported_metadata(directory: CheckpointDirectory, step: int) -> Metadata:
    """Return the JSON of the checkpoint of `step`, if this version can read its format."""
    metadata = directory.read_metadata(step)
    if metadata.get("format") not in range(1, FORMAT + 1):
        raise ValueError(
            f"The checkpoint in {directory.path} has format {metadata.get('format')}, and this "
            f"version of dsbo_jax reads formats up to {FORMAT}. Upgrade, or use another directory."
        )
    return metadata


def open_checkpoint(directory: CheckpointDirectory, step: int) -> Checkpoint:
    """Return a reader for the checkpoint of `step`."""
    metadata = read_supported_metadata(directory, step)
    with wrap_read_errors(directory.get_step_path(step)):
        return (Format1 if metadata["format"] == 1 else Checkpoint)(directory, step, metadata)


def fill_template(like: PyTree, arrays: list[Any]) -> PyTree:
    """Return the pair `like`, without markers and with `arrays` in place of its arrays."""
    template, rest = eqx.partition(strip_markers(convert_scalars(tuple(like))), eqx.is_array)
    leaves, structure = jax.tree.flatten(template)
    # Format 2 does not store the shape of an empty array.
    pairs = zip(arrays, map(unwrap_key, leaves), strict=False)
    arrays[: len(leaves)] = [v if v.size or t.size or v.ndim > 1 else t for v, t in pairs]
    actual, expected = ([unwrap_key(v).shape for v in part] for part in (arrays, leaves))
    # A private part has gained an agent axis.
    matches = (
        shape in (stored, stored[1:]) for stored, shape in zip(actual, expected, strict=True)
    )
    if len(arrays) != len(leaves) or not all(matches):
        raise ValueError(
            f"The checkpoint's x and y have the shapes {actual}, but like has {expected}."
        )
    return eqx.combine(jax.tree.unflatten(structure, map(wrap_key_like, leaves, arrays)), rest)
